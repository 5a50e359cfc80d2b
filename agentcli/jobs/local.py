"""The runner for this machine: it hands jobs to a detached supervisor, and notices when one has died."""

import asyncio
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse

from agentcli.core import wakeup
from agentcli.core.errors import explain
from agentcli.core.files import try_lock
from agentcli.core.launch import Outcome, module_command
from agentcli.core.messages import new_id
from agentcli.jobs.job import FORMAT, Job
from agentcli.jobs.output_reader import read_at, size_of
from agentcli.jobs.stopping import cannot_stop, stop_processes
from agentcli.jobs.store import JobStore
from agentcli.workspace import processes

_LOST = "lost: its supervisor died, or the machine restarted"
_AWAITS_RETRY = "its supervisor died; `agentcli attach` runs it again, in the environment of that command"
_LAST_WORDS = 500


class LocalRunner:
    def __init__(self, store: JobStore) -> None:
        self.environment: dict[str, str] = {}  # for the supervisor, besides our own
        self._store = store
        self._name = ""
        self._own_jobs: set[str] = set()  # those with retries that were started from here
        self._supervisor: subprocess.Popen[bytes] | None = None

    def prepare(self) -> None:
        """Starts the supervisor if none is running. Calling this early hides its start-up time."""
        if self._supervisor and self._store.is_alive(self._name):
            return
        self.dismiss()
        self._name = new_id()
        # The lock is taken before the process exists and is inherited, so the supervisor never looks dead.
        lock = try_lock(self._store.supervisor_lock(self._name))
        assert lock is not None
        try:
            self._supervisor = subprocess.Popen(
                [*module_command("agentcli.jobs.supervisor"), self._store.root, self._name],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=lock,
                bufsize=0,
                cwd="/",
                env=os.environ | self.environment,
                start_new_session=True,
            )
        finally:
            os.close(lock)
        threading.Thread(target=self._supervisor.wait, daemon=True).start()  # leaves no zombie

    async def start(self, job: Job) -> None:
        self._submit(job)

    def _submit(self, job: Job) -> None:
        self.prepare()
        assert self._supervisor and self._supervisor.stdin
        job.supervisor, job.supervisor_pid = self._name, self._supervisor.pid
        job.status, job.pid, job.admitted = "pending", None, False
        job.format, job.leader, job.is_lost, job.note = FORMAT, [], False, None
        if job.max_retries:
            self._own_jobs.add(job.id)
        self._store.save(job)
        with suppress(BrokenPipeError):  # it has just died, which `refresh` will find
            self._supervisor.stdin.write(f"{job.id}\n".encode())

    async def refresh(self, jobs: Sequence[Job]) -> None:
        """Marks the jobs of dead supervisors as failed, or as lost if they have retries left. It starts nothing."""
        jobs = [job for job in jobs if job.active and not job.is_lost]
        supervisors = {job.supervisor: job.supervisor_pid for job in jobs}
        if dead := set(filterfalse(self._store.is_alive, supervisors)):
            await asyncio.to_thread(self._recover, [job.id for job in jobs if job.supervisor in dead], dead)
        for name, pid in supervisors.items():
            if pid and name not in dead and (suspension := processes.describe_suspended([pid], "runs jobs")):
                self._store.report_once(suspension)
        for job in jobs:
            if self._store.flagged(job.id, "unsaved"):
                self._store.report_once(
                    f"the disk of {self._store.root} is full; jobs' results are kept until you free some space"
                )

    def retry_lost(self, jobs: Sequence[Job]) -> None:
        """Runs the lost ones again. Only a run that waits for their results does this, never a command that looks."""
        if not (job_ids := [job.id for job in jobs if job.is_lost]):
            return
        with self._store.exclusive():
            for job in [job for job in self._store.load_all(job_ids) if job.is_lost]:
                if job.id not in self._own_jobs:
                    self._store.report_once(
                        f"{job.tool_name} (job {job.id}) lost its supervisor. Attempt {job.attempt + 1} gets the "
                        f"environment of this process (pid {os.getpid()}), and not of the one that started the job"
                    )
                job.may_queue = True
                try:
                    self._submit(job)
                except OSError as error:
                    job.fail(f"{_LOST}, and another could not start: {explain(error)}")
                    self._store.publish(job)

    def _recover(self, job_ids: list[str], dead: set[str]) -> None:
        with self._store.exclusive():
            # Read again: the supervisor may have ended them before it left, or another watcher since.
            current = self._store.load_all(job_ids)
            lost = [job for job in current if job.active and job.supervisor in dead and not job.is_lost]
            survivors = stop_processes(lost, grace=0.7)
            for job in lost:
                self._mark_lost(job, survivors.get(job.id))
                self._store.publish(job)
            for name in dead:
                self._store.supervisor_lock(name).unlink(missing_ok=True)

    def _mark_lost(self, job: Job, survivors: list[int] | None) -> None:
        # A supervisor that never got as far as the job uses up an attempt too, or we would start them for ever.
        job.attempt += not job.admitted
        may_run_again = job.launch and job.max_retries and job.may_retry
        if survivors:
            job.fail(f"{_LOST}; {cannot_stop(survivors)}")
        elif self._store.flagged(job.id, "cancel"):
            job.conclude(Outcome("cancelled"))
        elif may_run_again and not self._store.flagged(job.id, "foreground"):
            job.status, job.pid, job.is_lost, job.note = "pending", None, True, _AWAITS_RETRY
        else:
            job.fail(f"{_LOST}\n{self._last_words(job.supervisor)}".strip())

    def _last_words(self, supervisor: str) -> str:
        """Returns the last line of a dead supervisor's stderr, which is its lock file."""
        path = self._store.supervisor_lock(supervisor)
        words = read_at(path, max(0, size_of(path) - _LAST_WORDS)).decode(errors="replace")
        return words.strip().rpartition("\n")[2]

    async def cancel(self, job: Job) -> None:
        self._store.flag(job.id, "cancel")
        wakeup.notify(self._store.root, job.supervisor, job.id)
        pid = job.supervisor_pid
        if job.is_lost:
            await self.force_cancel([job])
        elif job.launch and pid and self._store.is_alive(job.supervisor) and processes.is_suspended(pid):
            self._store.report_once(
                f"the supervisor (pid {pid}) was suspended, and has been continued to stop the job"
            )
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGCONT)

    async def force_cancel(self, jobs: Sequence[Job]) -> list[Job]:
        """Cancels flagged jobs in their supervisor's place, and returns them. If it comes back, it accepts that."""
        return await asyncio.to_thread(self._force_cancel, [job.id for job in jobs])

    def _force_cancel(self, job_ids: list[str]) -> list[Job]:
        with self._store.exclusive():
            survivors = stop_processes(
                [job for job in self._store.load_all(job_ids) if job.active], grace=0.7
            )
            jobs = self._store.load_all(job_ids)
            for job in [job for job in jobs if job.active]:
                pids = survivors.get(job.id)
                job.conclude(Outcome("failed", error=cannot_stop(pids)) if pids else Outcome("cancelled"))
                with suppress(OSError):  # it is stopped even if the disk is full, and its flag stays
                    self._store.publish(job)
            return jobs

    def promote(self, job: Job) -> None:
        """Asks for the slots that a foreground call needs as a job. `promotion_pools` is emptied once it has them."""
        self._store.flag(job.id, "promote")
        wakeup.notify(self._store.root, job.supervisor, job.id)

    async def aclose(self) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        """Tells the supervisor that no more jobs will come. It stops foreground calls, and exits after the rest."""
        if self._supervisor and self._supervisor.stdin:
            self._supervisor.stdin.close()
        self._supervisor = None
