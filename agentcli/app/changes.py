"""What a thread's agent has changed in files: showing it, taking it back, and applying it from a worktree."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import partial
from pathlib import Path
from shlex import quote

from agentcli.app.recovery import recover
from agentcli.app.run_notes import mark_all_seen
from agentcli.app.untaken import landed_patch, untaken_paths
from agentcli.app.worktrees import worktree_of
from agentcli.core.concurrency import in_thread, uninterrupted
from agentcli.core.diffstat import FileStat, diffstat
from agentcli.core.errors import UsageError
from agentcli.core.files import remove_tree
from agentcli.core.messages import Message, encode
from agentcli.jobs.store import JobStore
from agentcli.loop import wording
from agentcli.loop.change_recorder import ChangeRecorder, describe_outside
from agentcli.threads.notes import PendingNotes
from agentcli.threads.thread import Thread
from agentcli.workspace.checkpoints import Checkpoints, Restore
from agentcli.workspace.sandbox.state import SandboxFolder
from agentcli.workspace.secrets import looks_secret
from agentcli.workspace.transactions import Step, WriteRecord
from agentcli.workspace.worktrees import Worktree

_MAX_NAMED = 10


class Changes:
    """`warn` is told of whatever a result leaves out. It is called from the event loop's thread."""

    def __init__(self, thread: Thread, warn: Callable[[str], object] = lambda _: None) -> None:
        self._thread = thread
        self._warn = warn
        self._worktree = worktree_of(thread)

    async def diff(self, *, binary: bool = True, private: bool = False) -> bytes:
        """Returns a patch for `git apply`. Without `binary`, binary files are only named.

        Without `private`, files that look secret or that git ignores are left out, and named in a warning.
        """
        self._require_own_thread()
        patches, warnings = await in_thread(partial(self._patches, binary, private))
        if len(patches) > 1:
            warnings.append(
                f"the patch covers several folders, in this order: {', '.join(map(str, patches))}"
            )
        self._warn_of(warnings)
        return b"".join(patches.values())

    async def landed(self) -> bytes:
        """Returns what the last landing added to the branch, which `diff` no longer shows."""
        return await in_thread(partial(landed_patch, self._worktree)) if self._worktree else b""

    async def stat(self, *, private: bool = False) -> list[FileStat]:
        """Lists the files of `diff`, with the counts of their added and removed lines."""
        return diffstat(await self.diff(binary=False, private=private))

    async def restore(
        self, undone: list[Message] | None = None, *, dry_run: bool = False, unsure: bool = False
    ) -> Restore:
        """Takes back the agent's changes: all, or those of the turns that `undo` returned.

        A change that may be the user's is left, unless `unsure` is set.
        """
        self._require_own_thread()
        # A prompt's own time will not do, since one that was queued is older than the turn before it.
        callers = [datetime.fromisoformat(each.created_at).timestamp() for each in undone or () if each.calls]
        if undone is not None and not callers:
            return Restore()
        async with self._between_turns():
            result, warnings = await uninterrupted(
                partial(self._restore, min(callers, default=0), dry_run, unsure)
            )
        self._warn_of(warnings)
        if not dry_run:
            mark_all_seen(self._thread)
        return result

    async def apply(self) -> list[Path]:
        """Brings the worktree's changes into the checkout, and returns the changed files. Raises `Conflict`."""
        self._require_own_thread()
        if not (worktree := self._worktree):
            raise UsageError(
                f"thread {self._thread.id!r} has no worktree, so its changes are in place already"
            )
        async with self._between_turns():
            for checkpoints in self._checkpoints():  # or `status` would take a late record for new work
                await in_thread(partial(self._catch_up, checkpoints, []))
            paths = await uninterrupted(
                partial(worktree.apply, f"applying thread {self._thread.id!r}", self._tell_of_apply)
            )
        left = await in_thread(partial(self._never_applied, worktree))
        self._warn_of(
            [*self._running_jobs(), *(f"{worktree.path / path} stays there: {why}" for path, why in left)]
        )
        mark_all_seen(self._thread)
        return [worktree.checkout / path for path in paths]

    def unapplied(self) -> list[str]:
        """Names the untaken work, and what the agent made that cannot be taken. This runs git, and blocks."""
        if not (self._worktree and self._worktree.path.exists()):
            return []
        return sorted(
            {*untaken_paths(self._worktree), *(path for path, _ in self._never_applied(self._worktree))}
        )

    def may_exist(self) -> bool:
        """Tells whether there may be a diff to show. It goes by the checkpoints, and runs no git."""
        return any(
            ChangeRecorder(each, self._thread.root, self._warn).may_be_behind() or each.changes()
            for each in self._checkpoints()
        )

    def remove(self) -> None:
        """Deletes the checkpoints, and the worktree with whatever it holds."""
        if self._worktree:
            self._worktree.remove()
        remove_tree(Checkpoints.folder(self._thread.root, self._thread.id))

    def _note(self, text: str) -> WriteRecord:
        """Returns the last step of a `write_files`, by which the model is told at its next request."""
        return WriteRecord.of(PendingNotes(self._thread).new_path(), encode(text))

    def _tell_of_apply(self, paths: list[str]) -> list[Step]:
        return [self._note(wording.applied(paths))] if paths else []

    def _tell_of_restore(self, paths: list[str]) -> list[Step]:
        return [self._note(wording.restored(paths))]

    def _patches(self, binary: bool, private: bool) -> tuple[dict[Path, bytes], list[str]]:
        patches, warnings, worktree = {}, list[str](), self._worktree
        for checkpoints in self._checkpoints():
            if worktree and checkpoints.top.is_relative_to(worktree.path):
                continue
            self._catch_up(checkpoints, warnings)
            with checkpoints.locked():
                patches[checkpoints.top] = checkpoints.patch(binary=binary, private=private)
                hidden = {} if private else checkpoints.private_changes()
                doubts = checkpoints.doubts()
            warnings += [_left_out(path, why) for path, why in hidden.items()]
            warnings += [
                f"{path} is perhaps your own work: {why}"
                for path, why in doubts.items()
                if path not in hidden
            ]
        if worktree:

            def shows(path: str) -> bool:
                if is_hidden := looks_secret(path) and not private:
                    warnings.append(_left_out(path, "it looks secret"))
                return not is_hidden

            patches[worktree.path] = worktree.patch(binary=binary, shows=shows)
            warnings += [
                f"{worktree.path / path} is left out: {why}" for path, why in self._never_applied(worktree)
            ]
        return {folder: patch for folder, patch in patches.items() if patch}, warnings

    def _restore(self, since: float, dry_run: bool, unsure: bool) -> tuple[Restore, list[str]]:
        result, warnings = Restore(), list[str]()
        for checkpoints in self._checkpoints():
            self._catch_up(checkpoints, warnings)
            if not checkpoints.top.is_dir():
                warnings.append(f"{checkpoints.top} is gone, so nothing in it can be taken back")
                continue
            with checkpoints.locked():
                checkpoints.restore(
                    result, since, dry_run=dry_run, unsure=unsure, finish=self._tell_of_restore
                )
            if not dry_run:
                ChangeRecorder(checkpoints, self._thread.root, warnings.append).release()
        return result, warnings if since else warnings + self._running_jobs()

    def _catch_up(self, checkpoints: Checkpoints, warnings: list[str]) -> None:
        """Records what jobs have changed so far, and adds a warning for each thing that has no checkpoint."""
        problems: list[str] = []
        recorder = ChangeRecorder(checkpoints, self._thread.root, problems.append)
        recorder.catch_up(running_too=True)
        recorder.release()
        state = checkpoints.state
        outside = (describe_outside(path, why) for path, why in sorted(state.outside.items()))
        warnings += dict.fromkeys(filter(None, [*problems, state.problem, *outside]))

    def _never_applied(self, worktree: Worktree) -> Iterator[tuple[str, str]]:
        """Yields what the agent has put in the worktree and git does not follow, with the reason."""
        for path in worktree.inner_repositories():
            yield path, "it is a repository of its own"
        written = [
            each.top / path
            for each in self._checkpoints()
            for path in (*each.state.outside, *each.private_changes())
        ]
        # What the model wrote with a file tool is work, even among a build's products.
        calls = (call for message in self._thread.newest_first() for call in message.calls) if written else ()
        names = {
            Path(str(each.args.get("path"))).name
            for each in calls
            if each.name in ("write_file", "edit_file")
        }
        inside = [
            path
            for path in written
            if path.name in names and path.is_relative_to(worktree.path) and path.is_file()
        ]
        sandbox = SandboxFolder(self._thread.root, self._thread.id)
        made = worktree.ignored_work(lambda folder: sandbox.overlay(folder) / "upper")
        for path in sorted(
            {*made, *worktree.ignored([str(path.relative_to(worktree.path)) for path in inside])}
        ):
            yield path, "git ignores it"

    def _running_jobs(self) -> list[str]:
        jobs = JobStore(self._thread.root).outstanding(self._thread.id)
        return [
            f"its {job.tool_name} job {job.id} is still running, and may change more"
            for job in jobs
            if job.active and not job.due_at
        ]

    def _checkpoints(self) -> list[Checkpoints]:
        return Checkpoints.all(self._thread.root, self._thread.id)

    def _between_turns(self) -> AbstractAsyncContextManager[None]:
        def refuse() -> None:
            stop = f"agentcli stop --thread {quote(self._thread.id)}"
            raise UsageError(
                f"thread {self._thread.id!r} is in a turn; wait for its end, or end it with: {stop}"
            )

        recover(self._thread.root, self._warn)
        return self._thread.locked(refuse)

    def _require_own_thread(self) -> None:
        if parent := self._thread.parent:
            raise UsageError(f"thread {self._thread.id!r} is a sub-agent's; its changes belong to {parent!r}")

    def _warn_of(self, warnings: list[str]) -> None:
        for warning in warnings[:_MAX_NAMED]:
            self._warn(warning)
        if len(warnings) > _MAX_NAMED:
            self._warn(f"and {len(warnings) - _MAX_NAMED:,} more like these")


def _left_out(path: object, why: str) -> str:
    return f"{path} is left out, as {why}; `threads diff --private` shows it"
