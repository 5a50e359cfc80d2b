"""What can be done to a job from outside its run: by a command, in chat, or by the agent."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count

from agentcli.core.errors import StorageError, ToolError, UsageError, explain, unknown
from agentcli.core.files import LOCK_TIMEOUT, try_lock
from agentcli.core.launch import Outcome, field_values
from agentcli.core.messages import open_calls
from agentcli.core.plain_text import plain
from agentcli.core.questions import Answer
from agentcli.jobs.job import Job
from agentcli.jobs.output_reader import modified_at, read_at
from agentcli.jobs.runner import Runners
from agentcli.jobs.stopping import CANNOT_STOP, cannot_stop, stop_processes
from agentcli.jobs.store import JobStore
from agentcli.threads.store import ThreadStore

_POLL = 0.1
_DAY = 86400
_REFRESH_EVERY = 5
_CANCEL_TIMEOUT = 3  # a supervisor gives a job two seconds between TERM and KILL
_REMOTE_CANCEL_TIMEOUT = 15  # in addition to the time after which its worker counts as dead
_RETRY_TIMEOUT = 2  # a waiting run has retried a lost job by then

Start = Callable[[Job], Awaitable[None]]


class JobControl:
    def __init__(self, store: JobStore) -> None:
        self.store = store
        self.runners = Runners(store)

    async def find(self, prefix: str, thread_id: str | None = None) -> Job:
        """Returns the current state of the one job whose id starts with `prefix`."""
        ids = [job_id for job_id in self.store.ids() if prefix and job_id.startswith(prefix)]
        if len(ids) == 1:
            self.store.load(ids[0])  # says so if it is damaged
        found = [job for job in self.store.load_all(ids) if thread_id in (None, job.thread_id)]
        if len(found) > 1:
            candidates = ", ".join(job.id for job in found[:10])
            raise UsageError(f"{prefix!r} could be any of {candidates}; give more of the id")
        if not found:
            raise UsageError(unknown("job", prefix, [job.id for job in self.store.outstanding(thread_id)]))
        return (await self.current(found))[0]

    async def current(self, jobs: Sequence[Job]) -> list[Job]:
        """Returns the same jobs after their runners have checked on them. No job is run again."""
        try:
            await self.runners.refresh(jobs)
        except OSError as error:  # they can still be shown where nothing can be written
            self.store.report_once(f"the jobs' states may be out of date: {explain(error)}")
        return [self._reload(job) for job in jobs]

    async def wait(self, jobs: Sequence[Job], seconds: float = float("inf")) -> list[Job]:
        """Waits until each has ended, is suspended or is lost with no run to retry it, or the time is up."""
        deadline, ticks = time.monotonic() + seconds, count(1)
        while time.monotonic() < deadline and any(map(self._makes_progress, jobs)):
            jobs = await self._poll(jobs, next(ticks))
        return list(jobs)

    async def read_log(self, job: Job, *, follow: bool) -> AsyncIterator[bytes]:
        """Yields the whole log and, with `follow`, what is added until the job is no longer active."""
        offset = 0
        for tick in count(1):
            while data := read_at(self.store.log(job.id), offset):
                offset += len(data)
                yield data
            if not (follow and self._makes_progress(job)):
                return
            [job] = await self._poll([job], tick)

    def log_tail(self, job: Job, lines: int, limit: int = 16_000) -> str:
        with suppress(FileNotFoundError), self.store.log(job.id).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - limit))
            return b"".join(plain(log.read(limit)).splitlines(keepends=True)[-lines:]).decode(
                errors="replace"
            )
        return ""

    async def cancel(self, jobs: Sequence[Job]) -> list[Job]:
        """Stops jobs and waits for that. A job that had ended keeps its outcome, but loses what it left running.

        Raises `ToolError` if something could not be stopped. The request then stands.
        """
        jobs = [self._reload(job) for job in jobs]
        self.store.refuse_older_work(jobs)
        ended = [job for job in jobs if job.ended and job.launch]
        active = {job.id for job in jobs if not job.ended}
        for job in jobs:
            if job.active:
                await self.runners.cancel(job)
        survivors = await asyncio.to_thread(stop_processes, ended) if ended else {}
        jobs = await self._wait_for_cancellation(jobs)
        jobs = [await self._cancel_suspended(job) if job.status == "suspended" else job for job in jobs]
        # A sub-agent's remote jobs are not in its process tree, so they are cancelled one by one.
        if agents := {job.id for job in jobs if job.is_agent}:
            remote = [job for job in self.store.outstanding() if job.runner and job.parent_id in agents]
            await self.cancel(remote)
        problems = [f"job {job_id}: {cannot_stop(pids)}" for job_id, pids in survivors.items()]
        for job in jobs:
            if job.active:
                owner = "its worker" if job.runner else f"process {job.supervisor_pid}, which runs it,"
                problems.append(f"job {job.id} is not stopped: {owner} does not answer. The request stands")
            elif job.id in active and CANNOT_STOP in (cause := (job.error or "").partition("\n")[0]):
                problems.append(f"job {job.id}: {cause}")
        if problems:
            raise ToolError("\n".join(problems))
        return jobs

    async def _wait_for_cancellation(self, jobs: Sequence[Job]) -> list[Job]:
        """Waits for the runners to obey, and stops the jobs of a supervisor that does not."""
        jobs = await self.wait(jobs, _CANCEL_TIMEOUT)
        if unstopped := [job for job in jobs if job.active and job.launch]:
            for job in unstopped:
                self.store.report_once(
                    f"job {job.id}: its supervisor (pid {job.supervisor_pid}) has not confirmed the stop "
                    f"in {_CANCEL_TIMEOUT}s, so this command takes over"
                )
            stopped = {job.id: job for job in await self.runners.local.force_cancel(unstopped)}
            jobs = [stopped.get(job.id) or self._reload(job) for job in jobs]
        if timeouts := [job.runner["heartbeat_timeout"] for job in jobs if job.active and job.runner]:
            jobs = await self.wait(jobs, max(timeouts) + _REMOTE_CANCEL_TIMEOUT)
        return jobs

    async def resume(self, job: Job, answer: Answer, start: Start | None = None) -> Job:
        """Answers a suspended job and starts it again. The process that owns an in-process job passes `start`."""
        if start is None:
            _require_detachable(job)
        async with self._locked(job) as job:  # of two who answer at once, one gets the error below
            if job.status != "suspended":
                raise UsageError(f"job {job.id} is {job.status}, not suspended")
            job.answer, job.resumes, job.attempt = field_values(answer), job.resumes + 1, 0
            job.status, job.admitted, job.may_queue = "pending", False, True
            if job.delegation:  # the deadline belonged to the run that started it
                job.delegation.get("budget", {}).pop("deadline", None)
            await (start or self.runners.start)(job)
            self.store.announce(job)
        return job

    async def retry(self, job: Job) -> Job:
        """Runs an ended job's call again, as a new job, because end states are final."""
        if not job.ended:
            raise UsageError(f"job {job.id} is {job.status}; only one that has ended can be retried")
        _require_detachable(job)
        again = job.again()
        # A run discards an inbox entry that has no job, so the job is started first. Until the entry exists the
        # job is a foreground call, which its supervisor stops if we are killed.
        self.store.flag(again.id, "foreground")
        await self.runners.start(again)
        self.store.move_to_background(again)
        self.store.announce(again)
        return again

    async def prune(self, older_than: float) -> list[Job]:
        """Removes ended jobs that their threads have answered, and what dead processes left behind."""
        jobs = await self.current(self.store.load_all(self.store.ids()))
        pending = {job.id for job in self.store.outstanding()}
        foreground = [job for job in jobs if self.store.flagged(job.id, "foreground")]
        pending |= {job.id for job in foreground if self._is_still_wanted(job)}
        cutoff = time.time() - older_than
        done = [
            job for job in jobs if job.ended and job.id not in pending and (job.completed_at or 0) <= cutoff
        ]
        for job in done:
            self.store.remove(job.id)
        for ledger in self.store.root.glob("budgets/*") if len(done) == len(jobs) else ():
            if ledger.stat().st_mtime < time.time() - _DAY:  # a newer one's run may be between two sub-agents
                ledger.unlink(missing_ok=True)
        return done

    def _is_still_wanted(self, job: Job) -> bool:
        """A foreground call's result is about to be read, or waits for the thread's next turn after a kill."""
        if self.store.is_alive(job.supervisor):
            return True
        threads = ThreadStore(self.store.root)
        thread = threads.at(threads.path(job.thread_id))
        return bool(thread and any(call.id == job.call_id for call in open_calls(thread.messages())))

    def _makes_progress(self, job: Job) -> bool:
        if not job.is_lost:
            return job.active
        return time.time_ns() - modified_at(self.store.folder(job.id) / "job.json") < _RETRY_TIMEOUT * 1e9

    async def _poll(self, jobs: Sequence[Job], tick: int) -> list[Job]:
        for job in jobs:
            if job.note:
                self.store.report_once(f"job {job.id}: {job.note}")
        await asyncio.sleep(_POLL)
        return await self.current(jobs) if tick % _REFRESH_EVERY == 0 else [self._reload(job) for job in jobs]

    def _reload(self, job: Job) -> Job:
        if job.ended:
            return job
        if current := self.store.load_all([job.id]):
            return current[0]
        job.fail("its job.json is damaged" if self.store.exists(job.id) else "its folder was deleted")
        return job

    async def _cancel_suspended(self, job: Job) -> Job:
        async with self._locked(job) as job:
            if job.status == "suspended":
                # A sub-agent's own jobs run on while it waits.
                pids = (await asyncio.to_thread(stop_processes, [job])).get(job.id)
                job.conclude(Outcome("failed", error=cannot_stop(pids)) if pids else Outcome("cancelled"))
                self.store.publish(job)
        return job

    @asynccontextmanager
    async def _locked(self, job: Job) -> AsyncIterator[Job]:
        """Locks and reloads a suspended job, which has no supervisor to keep changes to it in order."""
        deadline = time.monotonic() + LOCK_TIMEOUT
        while (lock := try_lock(self.store.folder(job.id) / ".lock")) is None:
            if time.monotonic() > deadline:
                raise StorageError(
                    f"another agentcli process keeps job {job.id} locked; continue or end that process"
                )
            await asyncio.sleep(_POLL)
        try:
            yield self._reload(job)
        finally:
            os.close(lock)


def _require_detachable(job: Job) -> None:
    if not (job.launch or job.runner):
        raise UsageError(
            f"job {job.id} ran inside the program that started it, and only that program can run it"
        )
