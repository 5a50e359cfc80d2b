"""Telling checkpoints when the agent was at work: during its calls, in any process, and while its jobs ran."""

import fcntl
import json
import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

from agentcli.core.errors import AgentError
from agentcli.core.files import is_locked, names_in, open_private, project_of
from agentcli.core.messages import new_id
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.workspace.attribution import CLOCK_TICK, JOB, QUICK_SECONDS, SLOW, UNWATCHED, Activity, cause_of
from agentcli.workspace.checkpoints import Checkpoints
from agentcli.workspace.coverage import MAX_FILE_BYTES, TOO_LARGE_FILE, TooLarge, stamp_of
from agentcli.workspace.file_versions import file_status, is_within
from agentcli.workspace.git import Git, GitError

_MAX_NAMED = 5
_MAX_QUICK_CALL = 5 * QUICK_SECONDS  # with the start of a supervisor and a sandbox


def folder_to_record(directory: Path) -> Path:
    """Returns the project's root, unless that is the home directory or ignores the directory."""
    top = project_of(directory)
    with suppress(GitError):
        if top != directory and (top == Path.home() or Git(directory).succeeds("check-ignore", "-q", ".")):
            return directory
    return top


class ChangeRecorder:
    """It reports what goes wrong to `warn`, since a call must run even with no checkpoint.

    From `begin` to `end`, a marker file lists the calls. It is locked for as long as its process lives, so whoever
    comes after a `kill -9` knows which calls nobody saw to their end. Methods that take a checkpoint block.
    """

    def __init__(self, checkpoints: Checkpoints, root: Path, warn: Callable[[str], object]) -> None:
        self.checkpoints = checkpoints
        self.failure: str | None = None  # why the last checkpoint was not taken
        self._jobs = JobStore(root)
        self._warn = warn
        self._has_warned = False
        self._markers = checkpoints.path / "calls"
        self._marker: Path | None = None
        self._descriptor: int | None = None
        self._calls: list[Activity] = []  # as in the marker
        self._tools: set[str] = set()
        self._named: set[str] = set()
        self._begun_at = -inf  # by the monotonic clock
        self._mutex = threading.Lock()  # a cancelled `begin` goes on in its thread, and `end` must follow it

    def why_unsaved(self, path: Path) -> str | None:
        """Says why no checkpoint can hold a file, if that is plain without taking one."""
        checkpoints, top = self.checkpoints, self.checkpoints.top
        if not path.is_relative_to(top):
            return f"it is not in {top}"
        name = str(path.relative_to(top))
        if ".git" in name.lower().split("/"):
            return "it is one of git's own files"
        if is_within(name, checkpoints.snapshots.private):
            return "no copy is made of keys or of agentcli's data"
        status = file_status(top, name)
        return TOO_LARGE_FILE if status and status.st_size > MAX_FILE_BYTES else None

    def covers(self, tool: str, named: Collection[str]) -> bool:
        """Tells whether a call can share the last checkpoint: it is recent, and holds the files that the call names."""
        if (
            self._descriptor is None
            or tool not in self._tools
            or time.monotonic() > self._begun_at + QUICK_SECONDS
        ):
            return False
        return all(map(self._is_current, named))

    def begin(self, thread_id: str, tool: str, named: Collection[str]) -> None:
        """Takes the checkpoint before a call, which puts the user's changes aside."""
        self._begun_at, self.failure = -inf, None
        with self._recording():
            if tool not in (tools := self.checkpoints.state.tools.setdefault(thread_id, [])):
                tools.append(tool)
            try:
                self._record(named)
            except TooLarge as error:
                self._report(error)
                self._record(named)
            if self._descriptor is None:
                self._marker = self._markers / new_id()
                self._descriptor = open_private(self._marker, os.O_WRONLY | os.O_APPEND)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._tools.update(tools)
            self._named.update(named)
            self._begun_at = time.monotonic()

    def note_unsaved(self, path: Path, why: str) -> None:
        top = self.checkpoints.top
        with self._recording():
            self.checkpoints.state.outside[
                str(path.relative_to(top) if path.is_relative_to(top) else path)
            ] = why

    def start_call(self, path: str | None) -> int | None:
        """Marks that a call may now change `path`, or else any file. Returns the number for `finish_call`."""
        if self.failure or self._descriptor is None or (self.checkpoints.state.is_too_large and not path):
            return None
        self._calls.append(Activity(time.time(), path=path, earliest=self._file_time()))
        self._write(number := len(self._calls) - 1)
        return number

    def finish_call(self, number: int, job: Job | None) -> None:
        """`job` is the call's as it is now, unless the call was interrupted."""
        call, now = self._calls[number], time.time()
        self._file_time()  # where the kernel can, it gives every later change a later time
        if call.path:
            status = file_status(self.checkpoints.top, call.path)
            # A tool that failed wrote nothing, so whatever is there now is somebody else's.
            has_written = status and not (job and job.status == "failed")
            call = call._replace(stamp=stamp_of(status) if status and has_written else "none")
        elif job and not job.ended:
            call = call._replace(doubt=JOB)
        elif _running_time(call, job, now) > QUICK_SECONDS or now - call.started_at > _MAX_QUICK_CALL:
            call = call._replace(doubt=SLOW)
        self._calls[number] = call._replace(ended_at=max(now, call.started_at))  # the clock may be set back
        self._write(number)

    def end(self) -> None:
        """Records what the calls since `begin` have changed. If that fails, the marker stays for a later try."""
        with self._recording():
            try:
                if self._marker and self._descriptor is not None:
                    if self._calls:
                        self._record()
                    self._marker.unlink(missing_ok=True)
            finally:
                if self._descriptor is not None:
                    os.close(self._descriptor)
                self._descriptor, self._calls, self._named = None, [], set()

    def catch_up(self, *, running_too: bool = False) -> None:
        """Records what was changed by jobs that have ended and by calls whose process was killed."""
        with self._recording():
            is_behind = any(running_too or each.ended_at < inf for each in self._activities())
            if is_behind and self.checkpoints.top.is_dir():
                self._record()

    def release(self) -> None:
        """Frees the copies that only a call or a job could need, if none is left."""
        with self._recording():
            if not (names_in(self._markers) or any(self._changing_jobs())):
                self.checkpoints.release()

    def may_be_behind(self) -> bool:
        """Tells, without running git, whether there may be changes that are not recorded yet."""
        return bool(self._activities())

    def _is_current(self, path: str) -> bool:
        """Tells whether a file is as the last checkpoint has it, or as a quick call has left it since."""
        checkpoints = self.checkpoints
        try:
            status = os.lstat(checkpoints.top / path)
        except OSError:
            return True
        is_folder = stat.S_ISDIR(status.st_mode)
        if path not in self._named and checkpoints.lacks_copy(path + "/" * is_folder):
            return False
        if is_folder or status.st_ctime < checkpoints.state.scanned_at - CLOCK_TICK:
            return True
        cause = cause_of(checkpoints.top, path, self._calls)
        return bool(cause and not cause.doubt)

    def _file_time(self) -> float:
        """Returns the time that a file would get now. Linux makes it exact for a file that was just looked at."""
        assert self._descriptor is not None
        with suppress(OSError):
            os.fstat(self._descriptor)
            os.utime(self._descriptor)
            return min(os.fstat(self._descriptor).st_ctime, time.time())
        return time.time() - CLOCK_TICK

    def _write(self, number: int) -> None:
        assert self._descriptor is not None
        with suppress(OSError):  # this process goes by its own list
            os.write(self._descriptor, f"\n{json.dumps([number, *self._calls[number]])}".encode())

    def _record(self, named: Collection[str] = ()) -> None:
        dead = [path for name in names_in(self._markers) if not is_locked(path := self._markers / name)]
        self.checkpoints.record(self._activities, named)
        for path in dead:
            path.unlink()

    def _activities(self) -> list[Activity]:
        """Lists those that the last record has not seen to their end."""
        state, now = self.checkpoints.state, time.time()
        own = self._marker if self._descriptor is not None else None
        others = [path for name in names_in(self._markers) if (path := self._markers / name) != own]
        found = [
            each._replace(doubt=SLOW)
            if each.ended_at == inf and now - each.started_at > QUICK_SECONDS
            else each
            for each in (*self._calls, *(call for path in others for call in _read_marker(path, now)))
        ]
        jobs = (job for job in self._changing_jobs() if job.started_at)
        found += [Activity(job.created_at, job.completed_at or inf, doubt=JOB) for job in jobs]
        return [
            each
            for each in found
            if each.ended_at > state.scanned_at and (each.path or not state.is_too_large)
        ]

    def _changing_jobs(self) -> Iterator[Job]:
        state = self.checkpoints.state
        for thread_id, tools in state.tools.items():
            for job in self._jobs.outstanding(thread_id):
                # A server may run for days, during which nearly every change is the user's.
                counts = job.tool_name in tools and job.waited_for and not job.runner
                if counts and (job.completed_at or inf) > state.scanned_at:
                    yield job

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Holds the locks, and warns once of a problem and of each file that has no checkpoint."""
        checkpoints = self.checkpoints
        try:
            with self._mutex, checkpoints.locked():
                state = checkpoints.state
                known = set(state.outside)
                try:
                    yield
                except (AgentError, OSError) as error:
                    self.failure = str(error)
                    self._report(error)
                for path in (new := sorted(state.outside.keys() - known))[:_MAX_NAMED]:
                    self._warn(describe_outside(path, state.outside[path]))
                if len(new) > _MAX_NAMED:
                    self._warn(f"and {len(new) - _MAX_NAMED:,} more changes have no checkpoint")
        except (AgentError, OSError) as error:
            self.failure = str(error)
            self._warn_once(f"no checkpoints, so changes cannot be taken back: {error}")

    def _report(self, error: Exception) -> None:
        state = self.checkpoints.state
        state.is_too_large |= isinstance(error, TooLarge)
        whose = "commands' " if isinstance(error, TooLarge) else ""
        problem = f"no checkpoints of {self.checkpoints.top}, so {whose}changes cannot be taken back: {error}"
        if problem != state.problem:
            self._warn_once(problem)
        state.problem = problem

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(problem)


def describe_outside(path: str, why: str) -> str:
    return f"{path} has no checkpoint, so its change cannot be shown or taken back: {why}"


def _running_time(call: Activity, job: Job | None, now: float) -> float:
    """Leaves out the time that it took to start the command, unless it was queued or retried."""
    if job and job.started_at and job.completed_at and job.attempt <= 1 and not job.pools:
        return job.completed_at - job.started_at
    return now - call.started_at


def _read_marker(path: Path, now: float) -> list[Activity]:
    """Returns the calls of another process. One that was killed may have left a command running until now."""
    calls: dict[float, Activity] = {}
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                match json.loads(line):
                    case [started_at, changed]:  # format 1
                        calls[started_at] = Activity(started_at, path=changed)
                    case [number, *fields]:
                        calls[number] = Activity(*fields)
    if is_locked(path):
        return list(calls.values())
    return [
        each._replace(ended_at=now, doubt=UNWATCHED) if each.ended_at == inf else each
        for each in calls.values()
    ]
