"""The one waiting loop. A run waits in it between turns, and a session between runs.

A supervisor saves each change to a job and writes the job's id to a FIFO. `JobWatcher` reads the id, reloads the job,
and ends the `next_change` below. The loop then finds the job's inbox entry ready, and returns "ready". A sent
message and an answer to a question are announced through the same FIFO.
"""

import asyncio
import time
from collections.abc import Callable, Set
from math import inf
from typing import Literal

from agentcli.jobs.events import JobsRunning
from agentcli.jobs.job import Job
from agentcli.jobs.watcher import JobWatcher
from agentcli.loop.run_context import RunContext
from agentcli.threads.sent import SentMessage, SentMessages

_HEARTBEAT = 5
# While queued jobs drain, results come faster than turns, and a turn for each would use up the turn limit.
# So a burst is gathered until it pauses. When no job is queued there is no delay.
_BURST_GAP = 0.05
_BURST_LIMIT = 2

WaitResult = Literal["ready", "idle", "idle-timeout", "interrupted"]


async def wait_for_inbox(
    context: RunContext,
    interrupted: Callable[[], bool],
    *,
    forever: bool = False,
    ignored: Set[str] = frozenset(),
) -> WaitResult:
    """Waits until the thread has something to answer, other than the inbox entries that are `ignored`.

    It also returns when `interrupted` says so and, unless it waits `forever`, when no job is left to wait for or the
    jobs have been silent for `max_idle`.
    """
    jobs, watcher = context.jobs, context.jobs.watcher
    max_idle = inf if forever else context.settings.max_idle
    began = idle_since = heartbeat_at = time.monotonic()
    has_synced = True
    while not interrupted():
        while watcher.inbox_changed:
            await watcher.sync_with_inbox()
            has_synced = True
        if has_synced and await _has_word_from_outside(context, ignored, must_wake=forever):
            return "ready"
        has_synced = False
        if any(entry.key not in ignored for entry in jobs.ready()):
            await _let_burst_pass(watcher)
            return "ready"
        if job := next((job for job in watcher.jobs if jobs.has_new_question(job)), None):
            is_answered = await answer_suspended(context, job, may_ask=context.frontend.answers_jobs)
            if not is_answered:
                context.asker.announce(job.open_question())
            if not is_answered and context.asker.on_waiting:
                context.asker.on_waiting(job.open_question())
            idle_since = time.monotonic()
            continue
        if not (forever or _has_job_to_wait_for(context)):
            await watcher.sync_with_inbox()  # another process may have started one on this thread
            has_synced = True
            if not (_has_job_to_wait_for(context) or jobs.ready() or _messages(context, ignored)):
                return "idle"
            continue
        now, last_event = time.monotonic(), watcher.last_event
        if now >= heartbeat_at + _HEARTBEAT:
            heartbeat_at, watcher.inbox_changed = now, True  # in case a wake-up was missed
            if running := [job.id for job in watcher.jobs if job.status == "running"]:
                context.emit(JobsRunning(running, now - began))
        expiry = max(idle_since, last_event) + max_idle
        if now >= expiry:
            watcher.reload()  # this process may have been suspended while its jobs went on
            if watcher.last_event == last_event:
                return "idle-timeout"
        elif not interrupted():
            if context.frontend.place and not any(map(_is_at_work, watcher.jobs)):
                context.frontend.place.give_up()
            await watcher.next_change(min(expiry, heartbeat_at + _HEARTBEAT) - now)
    return "interrupted"


async def answer_suspended(context: RunContext, job: Job, *, may_ask: bool) -> bool:
    """Gets a suspended job's question answered. Returns False if the job stays suspended."""
    jobs = context.jobs
    jobs.asked.add((job.id, job.resumes))
    asking = asyncio.create_task(
        context.permissions.answer_job(job.open_question(), is_remote=bool(job.runner), may_ask=may_ask)
    )
    # Somebody may answer or cancel the job from another terminal while the question is open here.
    moving_on = asyncio.create_task(
        jobs.watcher.until(job.id, lambda now: now.ended or now.resumes > job.resumes)
    )
    try:
        await asyncio.wait([asking, moving_on], return_when=asyncio.FIRST_COMPLETED)
    finally:
        asking.cancel()
        moving_on.cancel()
        await asyncio.wait([asking, moving_on])
    if asking.cancelled():
        await context.asker.drop(job.open_question())
        now = moving_on.result()
        is_approved = now.resumes > job.resumes and bool(now.answer and now.answer["approved"])
        context.asker.announce_answer(job.open_question(), approved=is_approved)
        return True
    if answer := asking.result():
        await jobs.answer_if_suspended(job, answer)
    return answer is not None


async def _has_word_from_outside(context: RunContext, ignored: Set[str], *, must_wake: bool) -> bool:
    """Passes stored answers on to suspended jobs, and tells whether a message or an answer calls for a turn."""
    jobs = context.jobs
    for job in jobs.watcher.jobs:
        if job.status == "suspended" and (answer := await context.asker.take_job_answer(job.open_question())):
            await jobs.answer_if_suspended(job, answer)
    if any(each.wakes or not must_wake for each in _messages(context, ignored)):
        return True
    return any(each.answer and each.key not in ignored for each in context.progress.state.questions)


def _messages(context: RunContext, ignored: Set[str]) -> list[SentMessage]:
    waiting = SentMessages(context.thread).waiting() if context.thread else []
    return [each for each in waiting if each.key not in ignored]


def _has_job_to_wait_for(context: RunContext) -> bool:
    waits_for_answers = context.asker.on_waiting is not None
    return any(
        (job.active and job.waited_for) or (waits_for_answers and job.status == "suspended")
        for job in context.jobs.watcher.jobs
    )


def _is_at_work(job: Job) -> bool:
    return job.active and job.waited_for and not job.due_at


async def _let_burst_pass(watcher: JobWatcher) -> None:
    limit = time.monotonic() + _BURST_LIMIT
    while any(job.status == "pending" for job in watcher.jobs):
        if time.monotonic() >= min(watcher.last_event + _BURST_GAP, limit):
            return
        await asyncio.sleep(_BURST_GAP / 5)
