"""Running an approved call: in this process, in the foreground under the supervisor, or as a background job."""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from math import inf

from agentcli.core.errors import ToolError
from agentcli.core.events import Notice
from agentcli.core.launch import Delegation
from agentcli.core.messages import ToolCall, as_text, new_id
from agentcli.jobs.events import JobOutput
from agentcli.jobs.job import Job, Status
from agentcli.loop.disposition import Disposition
from agentcli.loop.run_context import RunContext
from agentcli.loop.waiting import answer_suspended
from agentcli.tools.tool import Tool, outcome_of

_STOP_TIMEOUT = 8
_SLOW = 1  # seconds after which a call is in the way of a message


class Dispatcher:
    def __init__(self, context: RunContext) -> None:
        self.is_pausing = False  # the run is about to be stopped, and another process takes its calls
        self._context = context
        self._jobs = context.jobs
        # The waits of foreground calls that may become jobs, each with the time from which a message moves it.
        self._movable: dict[asyncio.Timeout, float] = {}
        self._undelivered: dict[str, Job] = {}  # foreground calls that have ended, by the call's id

    def prepare(self, tool: Tool) -> None:
        """Lets the supervisor start up while the arguments are checked."""
        if tool.launch and not (tool.execute or tool.policy.runner):
            self._jobs.control.runners.local.prepare()

    async def run(self, tool: Tool, call: ToolCall, how: Disposition, foreground_id: str = "") -> Job:
        """Returns the job as it ended or, if it goes on in the background, as it is now.

        The caller must `discard` or `keep` the call's result. `recover` finds one that is kept by `foreground_id`.
        """
        if how.mode in ("deferred", "awaited"):
            job = await self.start_in_background(self.make_job(tool, call, how))
            if not job.rejected:
                return await self._jobs.watcher.until(
                    job.id, lambda job: how.mode == "deferred" or not job.active
                )
            if self._context.agent.config.jobs.backpressure == "reject":
                raise ToolError(job.error)
        job = self.make_job(tool, call, how, foreground_id)
        if job.id in self._jobs.in_process and not (self._context.may_be_job(tool) or job.max_retries):
            await self._run_directly(job)
            if job.ended:
                self._undelivered[call.id] = job
                return job
        return await self._run_in_foreground(job, tool, how)

    def discard(self, call_id: str) -> None:
        """Removes the folder of a foreground call whose result has been stored."""
        if (job := self._undelivered.pop(call_id, None)) and self._jobs.store.exists(job.id):
            self._jobs.remove(job, keep_folder=self._points_into_folder(job))

    def keep(self, call_id: str) -> None:
        """Leaves the result of a foreground call on disk for the thread's next turn, as this one was cut off."""
        if not self._context.thread:
            self.discard(call_id)
        elif (job := self._undelivered.pop(call_id, None)) and not self._jobs.store.exists(job.id):
            with suppress(OSError):
                self._jobs.store.flag(job.id, "foreground")
                self._jobs.store.save(job)

    async def recover(self, foreground_ids: Iterable[str]) -> None:
        """Makes jobs of the foreground calls that outlasted their run, and stops those that still run."""
        store = self._jobs.store
        for job in store.load_all(each for each in foreground_ids if store.flagged(each, "foreground")):
            if job.status in ("completed", "failed", "suspended") or await self._stop(job) == "completed":
                store.move_to_background(job)
            elif all(each.ended for each in store.load_all([job.id])):
                store.remove(job.id)

    async def adopt(self, job: Job, tool: Tool, how: Disposition) -> Job:
        """Like `run`, for a call that another process started and handed over."""
        return job if how.mode == "deferred" else await self._wait_for_call(job, tool, how)

    def send_to_background(self, *, only_slow: bool = False) -> int:
        """Turns the foreground calls that may become jobs into jobs, and returns how many there were."""
        now = time.monotonic() if only_slow else inf
        waits = [wait for wait, slow_from in self._movable.items() if slow_from <= now]
        for wait in waits:
            del self._movable[wait]
            if not wait.expired():
                wait.reschedule(0)
        return len(waits)

    def make_job(self, tool: Tool, call: ToolCall, how: Disposition, job_id: str = "") -> Job:
        context, origin = self._context, self._context.agent.origin
        directory = context.workspace.require_directory()
        launch = (
            tool.launch(call.args)
            if tool.launch and not (tool.execute and how.mode == "foreground")
            else None
        )
        # On a worker, its own runner's tools run right there. A sub-agent would otherwise queue behind itself.
        runner = tool.policy.runner if tool.policy.runner != os.environ.get("AGENTCLI_WORKER") else None
        job = Job(
            id=job_id or new_id(),
            thread_id=self._jobs.thread_id,
            agent_id=context.agent.name,
            run_id=context.run_id,
            call_id=call.id,
            tool_name=tool.name,
            args=call.args,
            launch=None if runner or not launch else launch.with_network(*context.permissions.network()),
            runner={"name": runner} | context.agent.config.runners[runner].model_dump() if runner else None,
            cwd=str(directory),
            has_events=not launch or launch.reports,
            request_context=context.settings.request_context,
            delegation=self._delegation(how) if tool.is_agent else None,
            timeout=how.timeout,
            max_retries=how.max_retries,
            wake_on=how.wake_on,
            waited_for=how.waited_for,
            due_at=tool.due(call.args) if tool.due else None,
            depth=context.depth,
            parent_id=context.frontend.task_id,
            origin={"config": origin.config, "settings": origin.settings},
        )
        if tool.execute and not (launch or runner):
            self._jobs.in_process[job.id] = partial(outcome_of, tool.execute, call.args)
        return job

    def _delegation(self, how: Disposition) -> Delegation:
        context = self._context
        return Delegation(
            home=str(self._jobs.store.root),
            resourceId=context.thread.resource if context.thread else None,
            depth=context.depth + 1,
            allow=sorted(context.permissions.allowed),
            deny=context.settings.deny,
            auto=context.settings.auto,
            plan=context.settings.plan,
            hooks={key: hook for key, hook in context.settings.hooks if hook},
            hasPythonHook=context.permissions.must_see_sub_agents_calls,
            isPatient=context.retries_through_outages,
            budget=context.budget.share(with_deadline=context.settings.until_idle or how.mode != "deferred"),
        )

    def _pools(self, job: Job) -> dict[str, int]:
        if job.due_at or job.is_check or not job.waited_for:
            return {}  # a timer or a server could hold a slot for days, and the check must not wait for one
        # Each level of sub-agents has its own pools, so that one never holds the slot that its own jobs need.
        level = f"depth-{job.depth}" if job.is_agent else "tools"
        limits = self._context.agent.config.jobs
        return {f"{level}-of-{job.agent_id}": limits.per_agent_concurrency, level: limits.global_concurrency}

    async def start_in_background(self, job: Job) -> Job:
        jobs = self._jobs
        job.pools, job.may_queue = self._pools(job), self._context.agent.config.jobs.backpressure == "queue"
        jobs.inbox.expect_result(job.id)  # first, so that no job can run without an entry for its result
        jobs.watcher.follow(job)
        try:
            await jobs.start(job)
        except Exception:
            jobs.remove(job)
            raise
        except asyncio.CancelledError:
            jobs.forget(job)  # it may have been stored, in which case its inbox entry brings it back
            raise
        try:  # a job is admitted once its runner has started, queued or rejected it
            job = await jobs.watcher.until(job.id, lambda job: job.admitted)
        finally:
            if job.rejected:
                jobs.remove(job)
            else:
                jobs.watcher.move_to_background(job.id)
        return job

    async def _run_directly(self, job: Job) -> None:
        """Runs Python code that cannot become a job. It gets no folder unless it suspends or gives a huge result."""
        from agentcli.jobs import in_process

        jobs = self._jobs

        def write(text: str) -> None:
            self._context.emit(JobOutput(job, {"type": "output", "text": text}, in_background=False))

        work = jobs.in_process.pop(job.id)
        job.conclude(await in_process.run_once(jobs.store, job, work, write))
        if not job.ended:
            jobs.in_process[job.id] = work
        if self._points_into_folder(job) or not job.ended:
            jobs.store.flag(job.id, "foreground")
            jobs.store.save(job)

    async def _run_in_foreground(self, job: Job, tool: Tool, how: Disposition) -> Job:
        jobs = self._jobs
        jobs.store.flag(job.id, "foreground")
        job.promotion_pools = self._pools(job) if job.launch else {}
        jobs.watcher.follow(job)
        goes_on = has_result = False
        try:
            if job.status != "suspended":
                await jobs.start(job)
            job = await self._wait_for_call(job, tool, how)
            if not job.ended and not self._context.thread:
                raise ToolError("it suspended itself, and a run without memory cannot be resumed")
            goes_on, has_result = not job.ended, job.ended
        except asyncio.CancelledError:
            goes_on = self.is_pausing and job.id not in jobs.in_process
            has_result = not goes_on and await self._stop(job) in ("completed", "failed")
            raise
        finally:
            if goes_on:
                jobs.store.move_to_background(job)
                jobs.watcher.move_to_background(job.id)
            elif has_result:
                jobs.forget(job)
                self._undelivered[job.call_id] = job
            else:
                jobs.remove(job)
        return job

    async def _stop(self, job: Job) -> Status | None:
        """Returns how the job ended, as it may have done so by itself. That is None if it was never stored."""
        try:
            [job] = await asyncio.wait_for(self._jobs.control.cancel([job]), _STOP_TIMEOUT)
        except (ToolError, TimeoutError) as error:
            problem = str(error) or f"it has not ended in {_STOP_TIMEOUT}s. The request stands"
            self._context.emit(Notice("warning", f"{job.tool_name} may still be running: {problem}"))
        return job.status if self._jobs.store.exists(job.id) else None

    async def _wait_for_call(self, job: Job, tool: Tool, how: Disposition) -> Job:
        """Waits for a foreground call, and answers its questions, until it ends or should become a job."""
        context, watcher = self._context, self._jobs.watcher
        moves_by_itself = how.mode == "auto" and context.settings.until_idle
        seconds = context.agent.config.jobs.auto_after if moves_by_itself else inf
        slow_from = time.monotonic() + _SLOW if tool.policy.background == "auto" else inf
        while True:
            try:
                async with asyncio.timeout(seconds if seconds < inf else None) as wait:
                    if self._context.may_be_job(tool):
                        self._movable[wait] = slow_from
                    job = await watcher.until(job.id, lambda job: not job.active)
            except TimeoutError:
                if job.id in watcher.jobs_of_run:  # it was adopted, and so is a job already
                    return job
                if job.promotion_pools:
                    self._jobs.control.runners.local.promote(job)
                # The supervisor empties `promotion_pools` once it has found the job its slots.
                job = await watcher.until(job.id, lambda job: not (job.active and job.promotion_pools))
                if job.active:
                    return job
            finally:
                self._movable.pop(wait, None)
            may_ask = not job.ended and (
                job.open_question().kind == "approval" or context.frontend.answers_jobs
            )
            if job.ended or not await answer_suspended(context, job, may_ask=may_ask):
                return job

    def _points_into_folder(self, job: Job) -> bool:
        """Tells whether the model is sent to the job's folder for the rest of a long output, which must then stay."""
        points = str(self._jobs.store.folder(job.id)) in (job.error or as_text(job.result))
        self._jobs.has_kept_output |= points
        return points
