"""Landing: commit the work, put it on the branch's head, check exactly that, and only then move the branch.

A branch takes one landing at a time. Whatever goes wrong in the files goes back to the agent, as a failed try of the
check. Each step can be repeated, and the last is a transaction, so a kill leaves the work landed once or not at all.
"""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from shlex import quote

from agentcli.core.concurrency import in_thread, uninterrupted
from agentcli.core.errors import AgentError
from agentcli.core.events import Landed, Notice
from agentcli.core.files import file_name, try_lock
from agentcli.core.messages import timestamp
from agentcli.loop.check import Check
from agentcli.loop.committing import Committer, NeedsMending
from agentcli.loop.run_context import RunContext
from agentcli.threads.replay import is_prompt
from agentcli.threads.thread import Thread
from agentcli.workspace.branches import BranchMoved, FollowBranch, MoveBranch, move_branch, target_branch
from agentcli.workspace.commits import adopt, message_for
from agentcli.workspace.file_versions import Change, read_raw_diff
from agentcli.workspace.file_writer import FilesChanged
from agentcli.workspace.git import Git
from agentcli.workspace.landing_record import NOT_DONE, LandingRecord
from agentcli.workspace.setup_record import SetupRecord
from agentcli.workspace.transactions import WriteRecord
from agentcli.workspace.worktrees import Worktree

_LOCK_POLL = 0.1
_MAX_REPEATS = 10  # of a check that passed, because the branch or the files changed meanwhile


class Landing:
    def __init__(self, context: RunContext, check: Check, thread: Thread, worktree: Worktree) -> None:
        self.failure: str | None = None  # why the work has not landed, if the agent cannot help
        self._context = context
        self._check = check
        self._thread = thread
        self._worktree = worktree
        self._git = Git(worktree.checkout)
        self._lock: int | None = None
        self._repeats = 0
        self._finished_after: str | None = None  # the id of the thread's last message at that time

    def is_wanted(self, *, has_taken_turns: bool) -> bool:
        """A run without a turn cannot tell whether the work is finished, so it lands only what was asked for."""
        return bool((self._context.settings.land and has_taken_turns) or self._load().goal)

    async def recover(self) -> None:
        """Puts the files right before the agent sees them, if a kill cut a rebase short."""
        await Committer(self._context, self._worktree, self._load()).recover()

    async def advance(self) -> bool:
        """Takes the work as far as it can go now. Returns whether there is then a check or a failure to wait for."""
        if self._finished_after == self._check.last_message():
            return False
        record = self._load()
        record.goal = record.goal or "land"
        try:
            self._save(record)
            while self._repeats <= _MAX_REPEATS:
                with suppress(BranchMoved, FilesChanged):
                    if await self._try(record):
                        return True
                    break
                self._repeats += 1
            else:
                raise AgentError(f"the branch or the files changed during each of {_MAX_REPEATS} checks")
        except NeedsMending as problem:
            self.release()
            await self._check.fail(str(problem))
            return True
        except AgentError as error:
            command = {"commit": "pr", "update": "update", "land": "land"}[record.goal]
            again = f"agentcli threads {command} {quote(self._thread.id)}"
            self.failure = (
                f"{NOT_DONE[record.goal]}: {str(error).rstrip()}\nWhen that is mended, run: {again}"
            )
        self._finished_after = self._check.last_message()
        self.end(self.failure)
        return False

    async def before_other_check(self) -> None:
        """Notes the files, for `after_check`, when a check starts that is not to land them."""
        tree = await in_thread(self._worktree.tree)
        self._save(replace(self._load(), tip="", tree=tree, check=None, after=self._check.last_message()))

    async def after_check(self) -> None:
        """Keeps a check's own output out of the commit."""
        record, worktree = self._load(), self._worktree
        if record.tree and record.after == self._check.last_message():
            changes = await in_thread(lambda: self._differences(record.tree, worktree.tree()))
            SetupRecord(worktree).note_check(changes)
            self._save(replace(record, check=last.chunk().payload if (last := self._check.last) else None))

    def release(self) -> None:
        """Lets others land, while the agent works or somebody is asked."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def end(self, failure: str | None) -> None:
        """Notes that nothing is asked for any more."""
        self.release()
        self._save(replace(self._load(), goal=None, failure=failure or ""))

    async def _try(self, record: LandingRecord) -> bool:
        """Returns whether it has started the check. If not, the goal is reached."""
        branch = await in_thread(partial(target_branch, self._worktree))
        if record.goal == "land":
            await self._take_lock(branch)
        head = await in_thread(partial(self._git.commit, f"refs/heads/{branch}"))
        record.message = record.message or self._message(record)
        committer = Committer(self._context, self._worktree, record)
        if not await self._is_checked(record, committer, head):
            tip = await committer.commit(head)
            if record.goal == "commit":
                return False
            tip = await committer.rebase(tip, head, branch)
            if record.goal == "update":
                self._context.emit(Notice("info", f"the work is now on top of {branch}"))
                return False
            if not await in_thread(partial(self._git.text, "diff-tree", head, tip)):
                self._context.emit(Notice("info", f"there is nothing to land: {branch} has all of the work"))
                self._save(replace(record, message=""))
                return False
            record.tip, record.onto, record.after = tip, head, self._check.last_message()
            record.tree = await in_thread(partial(self._tree_of, tip))
            self._save(record)
            if self._context.settings.check:
                self._repeats += self._check.has_passed
                await self._check.start()
                return True
        commit = await in_thread(partial(adopt, self._worktree.checkout, head, record.tip))
        files = await self._file_changes(record, committer)
        await uninterrupted(partial(self._move, record, branch, commit, files))
        self._context.emit(Landed(branch, commit))
        await committer.tip()
        return False

    async def _is_checked(self, record: LandingRecord, committer: Committer, head: str) -> bool:
        """Tells whether the check has passed on the work as it is now, on this head."""
        if not (record.goal == "land" and self._check.has_passed and record.onto == head):
            return False
        is_same = record.after == self._check.last_message() and record.tip == await committer.tip()
        return is_same and not await in_thread(
            lambda: self._changed_since(record.tree, self._worktree.tree())
        )

    def _tree_of(self, tip: str) -> str:
        """Returns the worktree's files, after making sure that a commit holds just those."""
        paths = self._changed_since(tip, tree := self._worktree.tree())
        if paths := paths - self._git.filtered(paths):
            named = "\n".join(sorted(paths)[:20])
            raise NeedsMending(
                f"These files are not as the commit has them, so the check would prove nothing:\n{named}"
            )
        return tree

    def _changed_since(self, old: str, tree: str) -> set[str]:
        paths = {each.path for each in self._differences(old, tree)}
        return paths and paths - SetupRecord(self._worktree).leftovers()

    def _differences(self, old: str, new: str) -> list[Change]:
        return read_raw_diff(self._worktree.reader.output("diff-tree", "-r", "--raw", "-z", old, new))

    async def _file_changes(self, record: LandingRecord, committer: Committer) -> list[Change]:
        """Returns the work's changes as a checkout is to have them, with filtered files in their working form."""
        changes = await in_thread(partial(self._differences, record.onto, record.tip))
        if not (filtered := await in_thread(partial(self._git.filtered, [each.path for each in changes]))):
            return changes
        old = await committer.smudged(
            record.onto, [each.path for each in changes if each.before and each.path in filtered]
        )
        new = {
            each.path: each.after
            for each in await in_thread(partial(self._differences, record.tip, record.tree))
        }
        return [
            Change(
                path,
                f"{before.split()[0]} {old[path]}" if before and path in old else before,
                new.get(path, after),
            )
            for path, before, after in changes
        ]

    def _move(self, record: LandingRecord, branch: str, commit: str, files: list[Change]) -> None:
        worktree, top = self._worktree, str(self._worktree.checkout)
        done = LandingRecord(
            branch=branch,
            landed=commit,
            landed_on=record.onto,
            landed_at=time.time(),
            pushed=record.pushed,
            pushed_at=record.pushed_at,
        )
        reason = f"agentcli: land {self._thread.id}"
        finish = [
            WriteRecord.of(LandingRecord.path(worktree.state_folder), done.encoded()),
            FollowBranch(top, worktree.state.branch, record.tip, commit, reason),
        ]
        move = MoveBranch(top, branch, record.onto, commit, reason)
        move_branch(self._thread.root, worktree.reader, move, files, finish)

    async def _take_lock(self, branch: str) -> None:
        name = file_name(f"{self._worktree.state.objects} {branch}")
        while self._lock is None:
            self._lock = try_lock(self._thread.root / "locks" / f"{name}.land")
            await asyncio.sleep(_LOCK_POLL if self._lock is None else 0)

    def _message(self, record: LandingRecord) -> str:
        """The first request since the last landing says what the work is for, and the last answer what was done."""
        since = timestamp(record.landed_at)
        recent = list(takewhile(lambda each: each.created_at >= since, self._thread.newest_first()))
        task = next((each.text for each in reversed(recent) if is_prompt(each)), "")
        report = next((each.text for each in recent if each.role == "assistant" and each.text), "")
        return message_for(task, report)

    def _load(self) -> LandingRecord:
        return LandingRecord.load(self._worktree.state_folder)

    def _save(self, record: LandingRecord) -> None:
        record.save(self._worktree.state_folder)
