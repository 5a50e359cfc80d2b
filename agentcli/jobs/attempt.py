"""One run of a job's process, from its start to its outcome."""

import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from agentcli.core.clipping import Excerpt
from agentcli.core.files import open_private
from agentcli.core.launch import END_OF_EVENTS, Outcome
from agentcli.core.messages import encode
from agentcli.jobs.job import Job
from agentcli.jobs.output import Output
from agentcli.jobs.stopping import cannot_stop, tree_of
from agentcli.jobs.store import JobStore
from agentcli.workspace.processes import Leader
from agentcli.workspace.sandbox.entering import Entrance
from agentcli.workspace.sandbox.hints import blocked_hosts
from agentcli.workspace.workspace import Workspace, start_process

_READ_SIZE = 1 << 16
_MAX_OUTCOME = 64 << 20
_STRAGGLERS = 0.25  # seconds in which what a command left behind may exit, before that becomes a job
_LEFTOVER_POLL = 1
_HOLDER_KILLED = Outcome("failed", error="the process that held its sandbox was killed")


class Attempt:
    """A job's process. If that exits and leaves others running, the attempt goes on as their job."""

    def __init__(self, store: JobStore, job: Job) -> None:
        """Starts the process in a session of its own. Raises OSError or ValueError if it cannot be started."""
        assert job.launch
        self.job = job
        self.deadline = time.monotonic() + job.timeout if job.timeout is not None else None
        self.output = Output(store, job)
        self.must_stop = False  # the supervisor is to stop its processes, and then set `survivors`
        self.survivors: list[int] | None = None
        self._launch = job.launch
        self._store = store
        self._folder = store.folder(job.id)
        self._printed = Excerpt()
        self._stdout = self._printed if job.launch.merges_output else Excerpt()
        self._report: bytearray | None = None  # the JSON of the outcome that one of our modules sends
        self._forced_outcome: Outcome | None = None
        self._check_at: float | None = None  # when to look again at what the process left running
        self._entrance: Entrance | None = None
        try:
            self._process = self._spawn()
        except (OSError, ValueError):
            self.output.close()
            self._leave_sandbox()
            raise
        self.pipes = [pipe for pipe in (self._process.stdout, self._process.stderr) if pipe]
        self.open_pipes = set(self.pipes)  # something may still write to these
        for pipe in self.pipes:
            os.set_blocking(pipe.fileno(), False)
        job.status, job.pid, job.started_at, job.note = "running", self._process.pid, time.time(), None
        job.leader = list(Leader.of(self._process.pid) or ())
        self._tree = tree_of([job])

    def _spawn(self) -> "subprocess.Popen[bytes]":
        job, launch, text = self.job, self._launch, self._launch.stdin
        variables = {} if launch.reports else {"AGENTCLI_REQUEST_CONTEXT": json.dumps(job.request_context)}
        if launch.reports:
            context = {**job.call_context(), **(job.delegation or {})}
            text = json.dumps({"request": text, "context": context, "folder": str(self._folder)})
        workspace = Workspace(Path(job.cwd), frozenset(launch.withheld), variables=launch.variables)
        argv, environment, kept = launch.command, workspace.environment(job.id) | variables, list[int]()
        if launch.view:
            entrance = self._entrance = Entrance(launch.view, workspace.directory, argv, environment)
            argv, environment, kept = entrance.argv, entrance.environment, entrance.descriptors
        # A file, unlike a pipe, cannot block us on a process that never reads its input.
        with open(open_private(self._folder / "stdin", os.O_RDWR | os.O_TRUNC), "r+b") as stdin:
            os.unlink(self._folder / "stdin")
            stdin.write(encode(text))
            stdin.seek(0)
            stderr = subprocess.STDOUT if launch.merges_output else subprocess.PIPE
            return start_process(
                argv, workspace.directory, environment, (stdin, subprocess.PIPE, stderr), kept
            )

    def _leave_sandbox(self) -> None:
        if self._entrance:
            self._entrance.close()

    @property
    def due(self) -> float | None:
        """When it next needs attention, on the monotonic clock."""
        moments = (self.deadline, self._check_at, self.output.matches.due)
        return min((moment for moment in moments if moment is not None), default=None)

    def read(self, pipe: IO[bytes]) -> bool:
        """Reads what a pipe holds. Returns False at its end, or when it is empty."""
        try:
            data = os.read(pipe.fileno(), _READ_SIZE)
        except BlockingIOError:
            return False
        if not data:
            self.open_pipes.discard(pipe)
        elif pipe is self._process.stdout and self._launch.reports:
            self._read_channel(data)
        else:
            self.output.write(data)
            self._printed.add(data)
            if pipe is self._process.stdout and self._stdout is not self._printed:
                self._stdout.add(data)
        return bool(data)

    def _read_channel(self, data: bytes) -> None:
        if self._report is None:
            events, has_ended, data = data.partition(END_OF_EVENTS)
            self._report = bytearray() if has_ended else None
            if events:
                self.output.write_events(events)
        if self._report is not None and len(self._report) <= _MAX_OUTCOME:
            self._report += data

    def stop(self, outcome: Outcome) -> None:
        """Has its processes stopped. One that had exited by itself keeps its own outcome."""
        if not self.must_stop and (self.job.left_by or self._process.poll() is None):
            self._forced_outcome = outcome
        self.must_stop, self.deadline, self._check_at = True, None, None

    def poll(self) -> bool:
        """Returns whether the attempt is over."""
        code = self._process.poll()
        if self.must_stop:
            return self.survivors is not None
        if self._entrance and self._entrance.lease.is_lost():
            self.stop(_HOLDER_KILLED)  # the next command gets new overlays, which these must not share
            return False
        if code is None:
            return False
        self.deadline, now = None, time.monotonic()
        if self.job.left_by:
            if self._check_at and now < self._check_at:
                return False
            self._check_at = now + _LEFTOVER_POLL
            return not (self.open_pipes or self._tree.is_alive())
        if code and (self.job.may_retry or self.job.is_agent):
            self.must_stop = True  # a failure's leftovers would run beside a retry, or report to nobody
            return False
        if self._check_at is None:
            self._drain()
            self._check_at = now + _STRAGGLERS
        return now >= self._check_at or not self._has_leftovers()

    def _has_leftovers(self) -> bool:
        """Tells whether something holds its output or, as after `server >log &`, is in a shell line's group."""
        if self.must_stop or self.job.left_by or self.job.is_agent:
            return False
        # A sandbox keeps the output open for as long as any process is inside.
        is_confined = self._entrance and self._entrance.is_confined
        if self._launch.merges_output and not (self.open_pipes or is_confined):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, 0)
                return self._tree.is_alive()  # the group may hold only zombies
        return bool(self.open_pipes)

    def _drain(self) -> None:
        for pipe in self.pipes:
            # The reads are limited, because a child that is left running may write to the pipe for ever.
            for _ in range(16):
                if not self.read(pipe):
                    break

    def finish(self) -> tuple[Outcome, Job | None]:
        """Returns the outcome, and the new job that the attempt has become if processes were left running."""
        self._drain()
        self.output.close()
        outcome = self._outcome()
        if hosts := self._entrance and self._entrance.lease.refused_hosts():
            outcome = self._with_note(outcome, blocked_hosts(hosts))
        if self._has_leftovers():
            with suppress(OSError):  # with no room for a job, nobody can read their output
                self._become(self.job.for_leftovers())
                note = (
                    f"[It left processes running. They are now job {self.job.id}, which logs their output.]"
                )
                return self._with_note(outcome, note), self.job
        self._leave_sandbox()
        return outcome, None

    def _become(self, job: Job) -> None:
        self._store.save(job)
        if self._store.has_thread(job.thread_id):
            self._store.inbox(job.thread_id).expect_result(job.id)
        self.job, self.output = job, Output(self._store, job)
        self._printed = self._stdout = Excerpt()

    def _with_note(self, outcome: Outcome, note: str) -> Outcome:
        if outcome.error:
            return replace(outcome, error=f"{outcome.error}\n{note}")
        if outcome.status == "completed" and not self._launch.reports:
            return replace(outcome, result=f"{outcome.result.rstrip()}\n{note}".lstrip("\n"))
        return outcome

    def _outcome(self) -> Outcome:
        code, log = self._process.returncode, self._store.log(self.job.id)
        reported = None if self.job.left_by else self._reported()
        if self.survivors:
            self.job.max_retries = 0
            cause = (
                f"{self._forced_outcome.error}; "
                if self._forced_outcome and self._forced_outcome.error
                else ""
            )
            outcome = Outcome("failed", error=cause + cannot_stop(self.survivors))
        elif reported and (reported.status == "completed" or not self._forced_outcome):
            return reported
        elif self._forced_outcome:
            outcome = replace(self._forced_outcome, usage=reported.usage if reported else None)
        elif self.job.left_by:
            ended = f"The processes that job {self.job.left_by} left running have exited."
            return Outcome("completed", f"{ended}\n{self._printed.text(log)}".strip())
        elif code == 0 and not self._launch.reports:
            return Outcome("completed", self._stdout.text(log))
        else:
            outcome = Outcome(
                "failed", error=f"killed by signal {-code}" if code < 0 else f"exit code {code}"
            )
        return replace(outcome, error=outcome.error and f"{outcome.error}\n{self._printed.text(log)}".strip())

    def _reported(self) -> Outcome | None:
        if self._report and len(self._report) > _MAX_OUTCOME:
            self.job.max_retries = 0  # it has done its work
            return Outcome(
                "failed", error=f"it ran, but what it returned is larger than {_MAX_OUTCOME >> 20} MiB"
            )
        with suppress(ValueError, TypeError, RecursionError):  # a process that was killed leaves half a line
            return Outcome(**json.loads((self._report or b"").partition(b"\n")[0]))
        return None
