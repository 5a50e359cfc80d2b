"""Follows the folders of one thread's jobs, and turns their changes into events."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from agentcli.core.concurrency import Signal
from agentcli.core.errors import StorageError
from agentcli.core.events import Emit, Notice
from agentcli.core.wakeup import WakeupListener
from agentcli.jobs.events import JobChanged, JobOutput
from agentcli.jobs.job import Job
from agentcli.jobs.output_reader import OutputReader
from agentcli.jobs.runner import Runners
from agentcli.jobs.store import JobStore

_POLL = 0.5  # wake-ups come through a FIFO; polling covers a missed one, and finds a dead supervisor


@dataclass(eq=False)
class _Followed:
    """A job, with what has been read and reported of it."""

    job: Job
    output: OutputReader
    in_background: bool = False
    version: tuple[int, ...] = ()  # of job.json when it was last read
    reported: set[tuple[object, ...]] = field(default_factory=set)  # the events that have been emitted
    changed: Signal = field(default_factory=Signal)


class JobWatcher:
    def __init__(self, store: JobStore, runners: Runners, thread_id: str, emit: Emit) -> None:
        self.last_event = time.monotonic()
        self.inbox_changed = False  # another process may have added an entry since the last `sync_with_inbox`
        self.jobs_of_run: dict[str, Job] = {}  # those in the background, delivered or not
        self._store = store
        self._runners = runners
        self._thread_id = thread_id
        self._emit = emit
        self._followed: dict[str, _Followed] = {}
        self._changed = asyncio.Event()
        self._listener: WakeupListener | None = None
        self._poller: asyncio.Task[None] | None = None
        self._failure: Exception | None = None

    @property
    def jobs(self) -> list[Job]:
        """The background jobs whose results are still pending."""
        return [followed.job for followed in self._followed.values() if followed.in_background]

    @property
    def is_idle(self) -> bool:
        """Whether every call has ended, in the foreground too."""
        return all(followed.job.ended for followed in self._followed.values())

    def listen(self) -> None:
        """Starts listening for wake-ups, unless it already does."""
        if self._listener is None:
            self._listener = WakeupListener(self._store.root, self._thread_id)
            asyncio.get_running_loop().add_reader(self._listener, self._read_wakeups)
            self._poller = asyncio.create_task(self._poll())

    def begin_run(self) -> None:
        """Forgets the jobs that earlier runs delivered, and the error that ended the last one."""
        self.jobs_of_run, self._failure = {job.id: job for job in self.jobs}, None

    def follow(self, job: Job) -> None:
        """Starts following a call, as a foreground one until `move_to_background` is called."""
        self.listen()
        self._followed[job.id] = _Followed(job, OutputReader(self._store, job))

    def move_to_background(self, job_id: str) -> None:
        followed = self._followed[job_id]
        followed.in_background = True
        self._emit(JobChanged("started", followed.job))
        self._report(followed)

    def forget(self, job_id: str) -> None:
        self._followed.pop(job_id, None)

    async def sync_with_inbox(self) -> None:
        """Follows the jobs that other processes started, and forgets those that they delivered."""
        self.inbox_changed = False
        pending = set(self._store.inbox(self._thread_id).pending())
        for job in self.jobs:
            if job.id not in pending:
                self._update(job.id)
                self.forget(job.id)
        found = self._store.load_all(pending - self._followed.keys())
        for job in found:
            self.follow(job)
            followed = self._followed[job.id]
            followed.in_background = True
            followed.output.skip_to_end()  # what it printed before now is in its log
            followed.reported.add(("resumed", job.resumes))
            if not job.active:
                followed.reported.add(("running", job.started_at))
            self._report(followed)
            self._update(job.id)  # it may have changed before we were listening
        await self._refresh([job.id for job in found])

    async def next_change(self, seconds: float) -> None:
        """Returns at the next event of any job, at `wake`, or after `seconds`."""
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        if self._failure:
            raise self._failure

    async def until(self, job_id: str, condition: Callable[[Job], bool]) -> Job:
        followed = self._followed[job_id]
        await followed.changed.until(lambda: condition(followed.job) or self._failure)
        if self._failure and not condition(followed.job):
            raise self._failure
        return followed.job

    def wake(self) -> None:
        self._changed.set()

    def reload(self) -> None:
        """Reads the folder of every unfinished job now."""
        for job_id in list(self._followed):
            self._update(job_id)

    def close(self) -> None:
        if self._listener and self._poller:
            self._poller.cancel()
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL)
            try:
                self.reload()
                await self._refresh(list(self._followed))
            except Exception as error:
                self._fail(error)

    async def _refresh(self, job_ids: list[str]) -> None:
        """Has the runners check on jobs, and retries those that have lost their supervisor."""

        def current() -> list[Job]:
            return [self._followed[job_id].job for job_id in job_ids if job_id in self._followed]

        await self._runners.refresh(current())
        self._read_wakeups()
        self._runners.local.retry_lost(current())

    def _read_wakeups(self) -> None:
        try:
            for job_id in self._listener.read() if self._listener else ():
                self._update(job_id)
                if job_id not in self._followed and job_id not in self.jobs_of_run:
                    self.inbox_changed = True
                    self.wake()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Hands an error from a callback to whoever is waiting."""
        self._failure = error
        self.wake()
        for followed in self._followed.values():
            followed.changed.notify()

    def _update(self, job_id: str) -> None:
        followed = self._followed.get(job_id)
        if followed is None or followed.job.ended:
            return
        # The state is read before the output, so that all of a job's output comes ahead of its end.
        changed = self._read_state(followed)
        if followed.job.started_at:
            changed |= followed.output.log_grew()
        if self._report(followed) or changed or followed.job.wake_on:
            self.wake()
            followed.changed.notify()
        if changed:
            self.last_event = time.monotonic()

    def _read_state(self, followed: _Followed) -> bool:
        """Reads job.json again if it was replaced. Returns whether the job changed."""
        with suppress(FileNotFoundError):
            status = os.stat(self._store.folder(followed.job.id) / "job.json")
            version = (status.st_ino, status.st_ctime_ns, status.st_size)
            if version == followed.version:
                return False
            try:
                job = self._store.load(followed.job.id)
            except StorageError as error:
                return self._handle_damage(followed.job, error)
            followed.version = version
            if job:
                changed, followed.job = job != followed.job, job
                return changed
        if followed.version:  # otherwise its runner has yet to store it
            followed.job.fail("its folder was deleted")
        return bool(followed.version)

    def _handle_damage(self, job: Job, error: StorageError) -> bool:
        """Fails a job whose file cannot be read, unless its supervisor is there to write it anew."""
        self._store.report_once(str(error))
        if job.admitted and self._store.is_alive(job.supervisor) and job.active:
            return False
        job.fail(str(error))
        return True

    def _report(self, followed: _Followed) -> bool:
        """Emits the job's events that have not been emitted yet. Returns whether there was output."""
        job, has_output = followed.job, False

        def once(key: tuple[object, ...], event: JobChanged | Notice) -> None:
            if key not in followed.reported and (followed.in_background or isinstance(event, Notice)):
                followed.reported.add(key)
                self._emit(event)

        if job.resumes:
            once(("resumed", job.resumes), JobChanged("resumed", job))
        if job.started_at:
            once(("running", job.started_at), JobChanged("running", job))
            if followed.in_background or (job.has_events and self._store.flagged(job.id, "foreground")):
                for output in followed.output.read():
                    self._emit(JobOutput(job, output, followed.in_background))
                    self.last_event, has_output = time.monotonic(), True
        if job.note and not job.is_lost:
            once(("note", job.note), Notice("info", f"{job.tool_name} (job {job.id}): {job.note}"))
        if job.status != "pending" and job.status != "running":
            once((job.status, job.resumes), JobChanged(job.status, job))
        if followed.in_background:
            self.jobs_of_run[job.id] = job
        return has_output
