"""The runner for a Temporal task queue. While it is open, a task follows each job's history by long poll."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from agentcli.config.runners import RunnerConfig
from agentcli.core.errors import ToolError
from agentcli.core.files import try_lock
from agentcli.core.messages import Json, new_id
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.jobs.temporal.connection import Connection, NoAnswer, NoSuchWorkflow, ServerError
from agentcli.jobs.temporal.execution import Execution, has_worker
from agentcli.jobs.temporal.mirror import Cursor, Ended, Mirror
from agentcli.jobs.temporal.protocol import AttemptResult

_RETRY_AFTER = 1
_WORKER_CHECK_INTERVAL = 2
_UNCLAIMED_TIMEOUT = 5
_CLOSE_TIMEOUT = 3
_PAUSE_PER_JOB = 0.01
_LONGEST_PAUSE = 2
_STILL_TRYING = "; still trying"


@dataclass
class _Follower:
    mirror: Mirror
    task: asyncio.Task[None] = field(init=False)
    caught_up: asyncio.Event = field(default_factory=asyncio.Event)  # also set if it cannot catch up
    outage: bool = False
    unclaimed_since: float | None = None


class TemporalRunner:
    def __init__(self, store: JobStore, table: Json) -> None:
        self._store = store
        self._name = table["name"]
        self._config = RunnerConfig.parse({key: table[key] for key in table.keys() - {"name"}}, self._name)
        self._connection = Connection(self._config)
        self._followers: dict[tuple[str, int], _Follower] = {}
        self._starting: set[str] = set()
        self._cleanups: set[asyncio.Task[None]] = set()
        self._workers_checked_at = self._last_event_at = float("-inf")
        # The runner holds a lock as a supervisor does, so that others can detect an abandoned foreground call.
        self._owner = new_id()
        self._owner_lock: int | None = None

    async def start(self, job: Job) -> None:
        earlier = self._store.load(job.id)
        if self._owner_lock is None and self._store.flagged(job.id, "foreground"):
            self._owner_lock = try_lock(self._store.supervisor_lock(self._owner))
        job.status, job.admitted, job.supervisor = "pending", False, self._owner
        mirror = Mirror(self._store, job)
        mirror.begin()  # store the job first, so that no workflow runs without a job folder
        self._starting.add(job.id)
        execution = self._execution(mirror)
        try:
            await execution.start()
        except ToolError as error:
            if earlier:
                self._store.save(earlier)  # it stays suspended
            else:
                self._store.remove(job.id)
                if isinstance(error, NoAnswer):
                    self._cleanups.add(asyncio.create_task(_stop_unwanted(execution)))
            raise
        finally:
            self._starting.discard(job.id)
        mirror.mark_admitted()
        self._follow(mirror).caught_up.set()

    async def refresh(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if (job.id, job.resumes) not in self._followers and job.id not in self._starting:
                mirror = Mirror(self._store, job)
                if mirror.reload():
                    self._follow(mirror)
        for key, follower in list(self._followers.items()):
            await follower.caught_up.wait()
            follower.mirror.flush_matches()
            if follower.task.done():
                self._followers.pop(key, None)
                follower.task.result()
        if time.monotonic() >= self._workers_checked_at + _WORKER_CHECK_INTERVAL:
            with suppress(ServerError):  # the followers report the outage
                await self._note_missing_workers()

    async def cancel(self, job: Job) -> None:
        foreground = self._store.flagged(job.id, "foreground")
        self._store.flag(job.id, "cancel")
        execution = self._execution(Mirror(self._store, job))
        try:
            await execution.stop(await execution.describe())
        except NoSuchWorkflow:
            pass  # the job's follower records how it ended
        except ServerError as error:
            if not foreground:
                raise ToolError(f"{error}; job {job.id} is cancelled once a command gets through") from None
        await self.refresh([job])

    async def aclose(self) -> None:
        mirrors = [follower.mirror for follower in self._followers.values()]
        mine = [mirror.job for mirror in mirrors if mirror.job.supervisor == self._owner and mirror.reload()]
        stops = [self.cancel(job) for job in mine if self._store.flagged(job.id, "foreground")]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*stops), _CLOSE_TIMEOUT)
        tasks = [*self._cleanups, *(follower.task for follower in self._followers.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._followers.clear()
        if self._owner_lock is not None:
            self._store.supervisor_lock(self._owner).unlink(missing_ok=True)
            os.close(self._owner_lock)
            self._owner_lock = None

    def _execution(self, mirror: Mirror) -> Execution:
        return Execution(self._connection, mirror.job, mirror.progress().queue)

    def _follow(self, mirror: Mirror) -> _Follower:
        follower = self._followers[mirror.job.id, mirror.job.resumes] = _Follower(mirror)
        follower.task = asyncio.create_task(self._keep_following(follower))
        return follower

    async def _keep_following(self, follower: _Follower) -> None:
        mirror = follower.mirror
        try:
            while mirror.reload():
                try:
                    await self._catch_up_and_listen(follower)
                    follower.caught_up.set()
                except NoSuchWorkflow:
                    error = (
                        f"lost: the Temporal server at {self._config.address} no longer knows it. "
                        "Either it ended longer ago than the namespace's retention, or the server lost its data"
                    )
                    mirror.apply([Ended(AttemptResult(status="failed", error=error))])
                except ServerError as error:
                    if not follower.outage:  # note only the first cause, since every change is a job event
                        mirror.set_note(f"{error}{_STILL_TRYING}")
                    follower.outage = True
                    follower.caught_up.set()
                    await asyncio.sleep(_RETRY_AFTER)
        finally:
            follower.caught_up.set()
            mirror.flush_matches(at_once=True)

    async def _catch_up_and_listen(self, follower: _Follower) -> None:
        """Mirrors the history so far, then long-polls for more. Returns when a poll brings nothing."""
        mirror, execution = follower.mirror, self._execution(follower.mirror)
        if self._is_abandoned(mirror.job):
            self._store.flag(mirror.job.id, "cancel")
        cancelled = self._store.flagged(mirror.job.id, "cancel")
        if not (mirror.job.admitted or cancelled):  # whoever stored it may have died before starting it
            await execution.start()
            mirror.mark_admitted()
        state = await execution.describe()
        if cancelled and not state.closed:
            with suppress(NoSuchWorkflow):  # it has just closed
                await execution.stop(state)
        if (mirror.job.note or "").endswith(_STILL_TRYING):  # an earlier process may have left it
            mirror.set_note(None)
        follower.outage, follower.unclaimed_since = False, state.unclaimed_since
        progress = mirror.progress()
        cursor = Cursor(progress.token, progress.event_id)
        while not mirror.finished:
            if cursor.event_id >= state.history_length and not state.closed:
                if state.next_attempt:
                    mirror.mark_retry_pending(state.next_attempt)
                follower.caught_up.set()
            if not (page := await execution.read(cursor)):
                return
            updates, cursor = page
            if updates:
                mirror.apply(updates, cursor)
            if cursor.event_id > state.history_length:
                follower.unclaimed_since, self._last_event_at = None, time.time()
            live = cursor.event_id >= state.history_length and follower.caught_up.is_set()
            if live and not mirror.finished:
                # Events come in bursts. With many jobs, fewer and fuller pages spare the server.
                await asyncio.sleep(min(_PAUSE_PER_JOB * len(self._followers), _LONGEST_PAUSE))

    def _is_abandoned(self, job: Job) -> bool:
        """Whether the process or parent job that waited for it is gone. A local job would have been stopped."""
        if self._store.flagged(job.id, "foreground"):
            return not self._store.is_alive(job.supervisor)
        parent = self._store.load(job.parent_id) if job.parent_id else job
        return parent is None or parent.ended

    async def _note_missing_workers(self) -> None:
        """Puts a note on each pending job whose task queue has no worker."""
        listening: dict[str, bool] = {}
        for follower in list(self._followers.values()):
            mirror = follower.mirror
            if mirror.finished or mirror.job.status != "pending" or follower.outage:
                continue
            self._workers_checked_at = time.monotonic()
            queue = mirror.progress().queue or self._config.task_queue
            if queue not in listening:
                listening[queue] = await has_worker(self._connection, queue)
            # A killed worker stays listed for a minute, so a task that stays unclaimed counts as no worker too.
            quiet = time.time() - max(follower.unclaimed_since or time.time(), self._last_event_at)
            note = None
            if not listening[queue] or quiet > _UNCLAIMED_TIMEOUT:
                note = (
                    f"no worker is listening on task queue {queue} at {self._config.address}; "
                    f"start one with `agentcli worker --runner {self._name}`"
                )
            if note != mirror.job.note and mirror.job.status == "pending":
                mirror.set_note(note)


async def _stop_unwanted(execution: Execution) -> None:
    """Stops a workflow whose start timed out. The model was told that it failed, but it may have started."""
    while True:
        try:
            return await execution.stop(await execution.describe())
        except NoSuchWorkflow:
            return None
        except ServerError:
            await asyncio.sleep(_RETRY_AFTER)
