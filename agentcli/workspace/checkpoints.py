"""The record of what a thread's agent has changed in one folder. docs/changes.md says how changes are told apart."""

import fcntl
import json
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Self

from agentcli.core.errors import AgentError, StorageError
from agentcli.core.files import file_name, names_in, open_private, read_versioned, write_private
from agentcli.core.messages import new_id
from agentcli.workspace import transactions
from agentcli.workspace.attribution import MOVED_IN, QUICK_SECONDS, SLOW, Activity, Arrivals, cause_of
from agentcli.workspace.change_log import (
    RestorePlan,
    Step,
    as_lines,
    net_change,
    plan_restore,
    read_steps,
    runs_of,
    thinned,
)
from agentcli.workspace.coverage import CACHE, REPOSITORY, describe_skipped, parents_of, place_of
from agentcli.workspace.file_versions import (
    Change,
    file_status,
    is_folder,
    is_within,
    make_patch,
    object_id,
    versions_on_disk,
)
from agentcli.workspace.file_writer import write_files
from agentcli.workspace.secrets import looks_secret
from agentcli.workspace.snapshots import Scan, Snapshots

FORMAT = 2
_MAX_GARBAGE = 1 << 20  # bytes of copies that may be of no more use
_THINNED_FROM = 64 << 10


@dataclass
class Restore:
    """What taking the agent's changes back does. Paths are absolute."""

    restored: list[Path] = field(default_factory=list)
    unsure: list[Path] = field(
        default_factory=list
    )  # files, left or restored, that the user may have changed
    doubts: dict[Path, str] = field(default_factory=dict)  # why, for each of those
    left: dict[Path, str] = field(default_factory=dict)  # files that keep changes, and why
    absent: list[Path] = field(
        default_factory=list
    )  # files that lack the agent's change, as on another branch
    backups: dict[Path, Path] = field(default_factory=dict)  # for each folder, a patch of what was taken back


@dataclass
class State:
    top: str
    index_stamp: str | None = None
    first_scanned_at: float = 0
    scanned_at: float = 0
    skipped: dict[str, str] = field(default_factory=dict)  # what has no copy, as in `Coverage`
    ignored: dict[str, int] = field(default_factory=dict)  # the size of each ignored file that has one
    umask: int | None = None
    modes: dict[str, int] = field(
        default_factory=dict
    )  # of files and "folders/", where the umask does not give it
    garbage: int = 0  # bytes copied over earlier copies since the last pruning
    # What the agent changed with no checkpoint, and why.
    outside: dict[str, str] = field(default_factory=dict)
    tools: dict[str, list[str]] = field(default_factory=dict)  # by thread, those whose jobs change files
    problem: str | None = None  # why a checkpoint was last not taken
    is_too_large: bool = False  # so only the files that calls name are copied

    def mode_of(self, path: str, version: str | None) -> int | None:
        if not version or version.startswith("120000") or self.umask is None:
            return None
        return self.modes.get(path, (0o777 if version.startswith("100755") else 0o666) & ~self.umask)

    def set_mode(self, path: str, mode: int) -> None:
        usual = (0o777 if mode & stat.S_IXUSR else 0o666) & ~(self.umask or 0)
        if mode & 0o7777 == usual or stat.S_ISLNK(mode):
            self.modes.pop(path, None)
        else:
            self.modes[path] = mode & 0o7777


class Checkpoints:
    def __init__(self, path: Path, top: Path) -> None:
        self.path = path
        self.top = top
        self.state = State(str(top))
        self._root = path.parents[2]
        self.snapshots = Snapshots(path, top, self._root.resolve())
        self.is_worktree = top.is_relative_to(self._root.resolve() / "worktrees")
        self._log = path / "changes.jsonl"

    @staticmethod
    def folder(root: Path, thread_id: str) -> Path:
        return root / "checkpoints" / file_name(thread_id)

    @classmethod
    def of(cls, root: Path, thread_id: str, top: Path) -> Self:
        return cls(cls.folder(root.absolute(), thread_id) / file_name(str(top)), top)

    @classmethod
    def all(cls, root: Path, thread_id: str) -> list[Self]:
        """Returns those of each folder in which a thread has worked."""
        folder, found = cls.folder(root.absolute(), thread_id), []
        for name in sorted(names_in(folder)):
            if (folder / name).is_dir() and (state := _load_state(folder / name)):
                found.append(each := cls(folder / name, Path(state.top)))
                each.state = state
        return found

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out other processes, such as sub-agents. `state` is read at the start, and saved at the end."""
        with open(open_private(self.path / "lock"), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.state = _load_state(self.path) or self.state
            loaded = self._encoded_state()
            try:
                yield
            finally:
                if (data := self._encoded_state()) != loaded:
                    write_private(self.path / "state.json", data)

    def record(
        self, activities: Callable[[], Sequence[Activity]] = list, named: Collection[str] = ()
    ) -> None:
        """Logs what the activities can have changed since the last record. Every other change is the user's.

        The `named` files get a copy even in a folder that has none. The activities are asked for again after the
        look at the files, because another process may begin a call meanwhile.
        """
        state, now = self.state, time.time()
        try:
            if not (known := activities()) and not state.is_too_large:
                self._prepare()
            named = {*named, *(each.path for each in known if each.path)}
            with self.snapshots.scan(
                state.skipped, state.ignored, named, only_named=state.is_too_large
            ) as scan:
                state.ignored |= scan.ignored
                if known := activities():
                    self._append(self._steps_in(scan, known, now))
        except (AgentError, OSError):
            with suppress(AgentError, OSError):  # what was copied so far may be what fills the disk
                self._prune()
            raise
        self._remember(scan, now)
        if scan.overflow:
            raise scan.overflow

    def release(self) -> None:
        """Deletes the copies of ignored files that the agent has left alone. No call or job may be running."""
        if self.state.ignored and self.top.is_dir():
            self.snapshots.forget(self.state.ignored)
            self.state.ignored = {}
            self._prune()

    def lacks_copy(self, path: str) -> bool:
        """Tells whether the last record may have made no copy of a file."""
        state = self.state
        return path not in state.ignored and (state.is_too_large or bool(place_of(path, state.skipped)))

    def steps(self) -> list[Step]:
        steps = read_steps(self._log)
        return [self._from_format_1(step, steps) if isinstance(step.doubt, bool) else step for step in steps]

    def changes(self, since: float = 0, *, ignored: bool = True) -> dict[str, list[Change]]:
        """Returns the agent's net changes of each file: one, or several if the user changed it in between."""
        steps = (
            step for step in self.steps() if step.recorded_at >= since and (ignored or not step.is_ignored)
        )
        by_path = {path: list(map(net_change, runs)) for path, runs in runs_of(steps).items()}
        kept = {path: [each for each in net if each.before != each.after] for path, net in by_path.items()}
        return {path: changes for path, changes in kept.items() if changes}

    def patch(self, *, binary: bool, private: bool = False) -> bytes:
        """Without `private`, it leaves out the files that `private_changes` names."""
        hidden = {} if private else self.private_changes()
        changes = (each for path, each in self.changes().items() if path not in hidden)
        rounds = ([each for each in row if each] for row in zip_longest(*changes))
        return b"".join(make_patch(self.snapshots.git, each, binary=binary) for each in rounds)

    def private_changes(self) -> dict[str, str]:
        """Names the changed files that do not belong in a patch that is shared, each with the reason."""
        changed, steps = self.changes().keys(), self.steps()
        found = {step.path: "git ignores it" for step in steps if step.is_ignored}
        found |= {path: "it looks secret" for path in changed if looks_secret(path)}
        # A move would show the same content under another name.
        secrets = {object_id(step.before) for step in steps if step.before and looks_secret(step.path)}
        for step in steps:
            if step.moved_from and object_id(step.moved_from) in secrets:
                found.setdefault(step.path, "it was a file that looks secret")
        return {path: why for path, why in found.items() if path in changed}

    def doubts(self) -> dict[str, str]:
        """Names the changed files that the user may have changed, each with the reason."""
        changed = self.changes()
        return {step.path: step.doubt for step in self.steps() if step.doubt and step.path in changed}

    def restore(
        self,
        result: Restore,
        since: float,
        *,
        dry_run: bool,
        unsure: bool = False,
        finish: Callable[[list[str]], Sequence[transactions.Step]] = lambda _: (),
    ) -> None:
        """Takes back the changes from `since` on, and adds what happened to `result`.

        `finish` is given the files, and returns what must be done along with writing them.
        """
        steps, git = self.steps(), self.snapshots.git
        runs = runs_of(step for step in steps if step.started_at >= since)
        on_disk = versions_on_disk(git, {path: each[-1][-1].after for path, each in runs.items()})
        plan = plan_restore(self.top, runs, on_disk, unsure=unsure)
        result.restored += [self.top / path for path in sorted(plan.due)]
        result.unsure += [self.top / path for path in sorted(plan.unsure)]
        result.doubts |= {self.top / path: why for path, why in plan.unsure.items()}
        result.absent += [self.top / path for path in sorted(plan.absent)]
        result.left |= {self.top / path: why for path, why in sorted(plan.left.items())}
        if dry_run or not plan.due:
            return
        result.backups[self.top] = backup = self.path.parent / f"{new_id()}.patch"
        write_private(
            backup, make_patch(git, list(map(net_change, plan.due.values())), binary=True), sync=True
        )
        try:
            self._write(plan, steps, finish(sorted(plan.due)))
        except BaseException:
            backup.unlink()
            raise
        with suppress(AgentError, OSError):  # the files are restored, whatever becomes of this
            self.record(named=plan.due)  # or a job that still runs would be blamed for them

    def _write(self, plan: RestorePlan, steps: list[Step], finish: Sequence[transactions.Step]) -> None:
        top, taken = self.top, {step for run in plan.due.values() for step in run}
        back = [Change(path, run[-1].after, run[0].before) for path, run in plan.due.items()]
        modes = plan.modes({path: _permissions(file_status(top, path)) for path in plan.due})
        folders = {each for path in plan.due for each in parents_of(path) if each in self.state.modes}
        missing = [each for each in sorted(folders, reverse=True) if not is_folder(top / each)]
        log = transactions.WriteRecord.of(self._log, as_lines(step for step in steps if step not in taken))
        write_files(
            self._root,
            self.snapshots.git,
            back,
            f"restoring files in {top}",
            modes=modes,
            finish=[log, *finish],
        )
        for folder in (each for each in missing if is_folder(top / each)):
            (top / folder).chmod(self.state.modes[folder])

    def _prepare(self) -> None:
        state = self.state
        stamp = self.snapshots.prepare(state.index_stamp)
        if stamp != state.index_stamp:
            state.index_stamp, state.ignored = stamp, {}
            state.umask = _umask_in(self.path) if state.umask is None else state.umask
            self._note_modes(dict(self.snapshots.modes()))

    def _note_modes(self, modes: dict[str, int]) -> None:
        for path, mode in modes.items():
            self.state.set_mode(path, mode)
        nearest = {path[: path.rfind("/") + 1] for path in modes}
        for folder in {each for path in nearest for each in parents_of(f"{path}x")}:
            with suppress(OSError):
                self.state.set_mode(folder, os.lstat(f"{self.top}/{folder}").st_mode)

    def _remember(self, scan: Scan, now: float) -> None:
        state = self.state
        state.first_scanned_at = state.first_scanned_at or now
        state.scanned_at, state.skipped = now, scan.skipped
        self._note_modes({path: status.st_mode for path, status in scan.statuses.items()})
        for path, before, after in scan.changes:
            size = scan.statuses[path].st_size if after else 0
            state.garbage += max(size, state.ignored.get(path, 0)) if before and before != after else 0
            if path in state.ignored and after:
                state.ignored[path] = size
            elif path in state.ignored:
                del state.ignored[path]
        if state.garbage > _MAX_GARBAGE:
            self._prune()

    def _prune(self) -> None:
        steps = self.steps()
        unsure = {step.path: file_status(self.top, step.path) for step in steps if step.doubt}
        large = {path for path, status in unsure.items() if status and status.st_size > _THINNED_FROM}
        if len(kept := thinned(steps, large)) < len(steps):
            write_private(self._log, as_lines(kept), sync=True)
        self.snapshots.prune(version for step in kept for version in (step.before, step.after))
        self.state.garbage = 0

    def _steps_in(self, scan: Scan, activities: Sequence[Activity], now: float) -> list[Step]:
        state, steps = self.state, []
        self._name_unsaved(scan, activities)
        written = {each.path for each in activities}
        marks = (
            path for path, mark in scan.skipped.items() if mark == REPOSITORY and path not in state.skipped
        )
        new_repositories = {os.path.dirname(path.removesuffix("/")) for path in marks}
        arrivals = Arrivals(self.snapshots, scan, state.first_scanned_at, state.scanned_at)
        for change in scan.changes:
            path, before, after = change
            modes = (
                state.mode_of(path, before),
                _permissions(scan.statuses.get(path) if state.umask is not None else None),
            )
            if before == after and modes[0] == modes[1]:
                continue
            # Files that were there all along, though we had no copy, must not pass for the agent's new files.
            is_unseen = place_of(path, state.skipped) or (
                path in state.ignored and not state.first_scanned_at
            )
            if not before and (path in state.skipped or (is_unseen and path not in written)):
                continue
            if not before and path not in written and is_within(path, new_repositories):
                continue  # without its files, a new repository would be left broken
            if not (cause := cause_of(self.top, path, activities, unchanged_at=state.scanned_at)):
                continue
            arrival = arrivals.of(change)
            if arrival.was_there and not before:
                state.outside[path] = "it is older than the agent's work, and its earlier place is not known"
                continue
            doubt = "" if self.is_worktree else cause.doubt or (MOVED_IN if arrival.may_be_old else "")
            started_at, is_ignored = cause.activity.started_at, path in state.ignored
            steps.append(Step(*change, started_at, now, doubt, *modes, is_ignored, arrival.moved_from))
        lost = self.snapshots.keep(version for step in steps for version in (step.before, step.after))
        for step in steps:
            if step.before and object_id(step.before) in lost:
                state.outside[step.path] = "its old content went with the repository's objects"
        return [step for step in steps if not (step.before and object_id(step.before) in lost)]

    def _name_unsaved(self, scan: Scan, activities: Sequence[Activity]) -> None:
        """Notes what the activities may have changed among the things that have no copy."""
        state = self.state
        for path in scan.skipped.keys() | state.skipped.keys():
            old, new = state.skipped.get(path), scan.skipped.get(path)
            if old == new or CACHE in (old, new) or not state.first_scanned_at:
                continue
            is_named = not old and (self.lacks_copy(path) or path == ".git/")  # it has only now got a stamp
            why = None if is_named else describe_skipped(path, old, new)
            if why and cause_of(self.top, path.removesuffix("/"), activities):
                state.outside[path] = why

    def _from_format_1(self, step: Step, steps: list[Step]) -> Step:
        """That format doubted only jobs, and took a file that came from an ignored place for a new one."""
        doubt = SLOW if step.doubt or step.recorded_at - step.started_at > QUICK_SECONDS else ""
        status = None if step.before else file_status(self.top, step.path)
        if (
            status
            and status.st_mtime < step.started_at - 1
            and all(each.before != step.after for each in steps)
        ):
            doubt = MOVED_IN
        return step._replace(doubt="" if self.is_worktree else doubt)

    def _append(self, steps: list[Step]) -> None:
        if steps:
            with open(open_private(self._log, os.O_WRONLY | os.O_APPEND), "ab") as log:
                log.write(as_lines(steps))

    def _encoded_state(self) -> bytes:
        return json.dumps({"format": FORMAT} | vars(self.state)).encode()


def _load_state(folder: Path) -> State | None:
    path = folder / "state.json"
    try:
        data = read_versioned(path, FORMAT)
        if data.pop("format") == 1:  # its index has no permissions, and it skipped all of an inner repository
            skipped = {path: mark for path, mark in data["skipped"].items() if mark != REPOSITORY}
            data |= {"index_stamp": None, "skipped": skipped}
        return State(**data)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StorageError(f"{path} is damaged ({error}); delete its folder to go on without it") from None


def _permissions(status: os.stat_result | None) -> int | None:
    return stat.S_IMODE(status.st_mode) if status and stat.S_ISREG(status.st_mode) else None


def _umask_in(folder: Path) -> int:
    """Reads it from a file that we have made, as `os.umask` would change it for every thread."""
    return 0o777 & ~((mode := (folder / "HEAD").stat().st_mode & 0o666) | (mode & 0o444) >> 2)
