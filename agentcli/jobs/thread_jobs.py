"""One thread's jobs, as a session starts, follows and controls them."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentcli.core.errors import UsageError
from agentcli.core.events import Emit, Notice
from agentcli.core.questions import Answer
from agentcli.jobs.control import JobControl
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.jobs.watcher import JobWatcher
from agentcli.threads.inbox import Entry

if TYPE_CHECKING:
    from agentcli.jobs.in_process import Work

_REMEMBERED = 15


class ThreadJobs:
    """`list`, `cancel` and `resume` are the public `session.jobs`. An id may be shortened to a unique prefix."""

    def __init__(self, root: Path, thread_id: str, emit: Emit) -> None:
        self.thread_id = thread_id
        self.store = JobStore(root, lambda message: emit(Notice("info", message)))
        self.inbox = self.store.inbox(thread_id)
        self.control = JobControl(self.store)
        self.watcher = JobWatcher(self.store, self.control.runners, thread_id, emit)
        self.in_process: dict[str, Work] = {}  # the code of jobs that only this process can run
        self.asked: set[tuple[str, int]] = set()  # the id and `resumes` of each job whose question was put
        self.has_kept_output = False  # the model was told to find the rest of a long output in a job's folder
        self._earlier: deque[str] = deque(maxlen=_REMEMBERED)

    async def list(self) -> Sequence[Job]:
        """Returns the jobs that are outstanding, and the latest of those that this session saw end."""
        return await self.control.current(self.known())

    async def cancel(self, job_id: str) -> Job:
        """Stops a job and all that it started. The agent is told."""
        [job] = await self.control.cancel([await self.find(job_id)])
        return job

    async def resume(self, job_id: str, data: Any = None, *, approved: bool = True, reason: str = "") -> Job:
        """Answers a suspended job, with data or with a decision."""
        return await self.answer(await self.find(job_id), Answer(approved=approved, reason=reason, data=data))

    async def find(self, prefix: str) -> Job:
        return await self.control.find(prefix, self.thread_id)

    def known(self) -> Sequence[Job]:
        """Like `list`, without asking the runners."""
        latest = [*self._earlier, *self.watcher.jobs_of_run][-_REMEMBERED:]
        return self.store.load_all(self.inbox.job_ids().union(latest))

    def outstanding(self) -> Sequence[Job]:
        return self.store.outstanding(self.thread_id)

    def pending_ids(self) -> Sequence[str]:
        """Names the jobs whose results the model has not answered, except those that nobody waits for."""
        unawaited = {job.id for job in self.watcher.jobs if job.runs_unawaited}
        with suppress(OSError):  # this is also asked when the run failed because of the data directory
            return sorted(self.inbox.job_ids() - unawaited)
        return []

    def ready(self) -> Sequence[Entry]:
        """Returns the inbox entries that can be delivered now: matched lines first, then results as they ended."""
        jobs = self.watcher.jobs
        ended = sorted((job for job in jobs if job.ended), key=lambda job: job.completed_at or 0)
        matching = {job.id for job in jobs if job.wake_on}
        unclaimed = [entry for entry in self.inbox.entries() if not entry.claimed] if matching else []
        matches = [entry for entry in unclaimed if entry.kind == "match" and entry.job_id in matching]
        return [*matches, *(Entry.of(job.id) for job in ended)]

    def has_new_question(self, job: Job) -> bool:
        return job.status == "suspended" and (job.id, job.resumes) not in self.asked

    def ask_again(self, job: Job) -> None:
        """Has the question of a suspended job put to the front end once more."""
        self.asked.discard((job.id, job.resumes))
        self.watcher.wake()

    def discard_entries_without_job(self) -> None:
        """Drops the entries whose job was never stored, because its run was killed, or whose folder was deleted."""
        known = {job.id for job in self.watcher.jobs}
        of_jobs = (entry for entry in self.inbox.entries() if entry.kind != "message")
        unknown = [entry for entry in of_jobs if not entry.claimed and entry.job_id not in known]
        # `jobs retry` adds a result without the thread's lock, so it may be newer than the watcher's last look.
        stored = {entry.key for entry in unknown if entry.kind == "result" and self.store.exists(entry.key)}
        self.inbox.discard({entry.key for entry in unknown} - stored)

    def adopt(self, job_ids: Iterable[str]) -> None:
        """Turns foreground calls that a killed run left suspended into jobs. The caller holds the thread's lock."""
        for job in self.store.load_all(job_ids):
            if job.status == "suspended" and self.store.flagged(job.id, "foreground"):
                self.store.move_to_background(job)

    def forget(self, job: Job) -> None:
        """Stops following a job whose result has been taken."""
        self.watcher.forget(job.id)
        self.in_process.pop(job.id, None)

    def remove(self, job: Job, *, keep_folder: bool = False) -> None:
        """Removes every trace of a call that has nothing to deliver."""
        self.forget(job)
        self.inbox.discard([job.id])
        if not keep_folder:
            self.store.remove(job.id)

    def begin_run(self) -> None:
        self._earlier.extend(self.watcher.jobs_of_run)
        self.watcher.begin_run()

    async def start(self, job: Job) -> None:
        if job.id in self.in_process:
            from agentcli.jobs import in_process

            in_process.start(self.store, job, self.in_process[job.id])
        else:
            await self.control.runners.start(job)

    async def answer(self, job: Job, answer: Answer) -> Job:
        job = await self.control.resume(job, answer, self.start if job.id in self.in_process else None)
        self.watcher.reload()
        return job

    async def answer_if_suspended(self, job: Job, answer: Answer) -> None:
        try:
            await self.answer(job, answer)
        except UsageError:  # it was answered or cancelled from another terminal meanwhile
            self.watcher.reload()

    async def abandon(self) -> None:
        """Stops every job and empties the inbox, for a thread that nobody will come back to."""
        control = JobControl(self.store)  # the session's own has been closed
        await control.cancel(self.outstanding())
        await control.runners.aclose()
        self.inbox.discard(entry.key for entry in self.inbox.entries())

    async def aclose(self) -> None:
        self.watcher.close()
        await self.control.runners.aclose()
