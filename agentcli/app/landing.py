"""`threads land`, `update` and `pr`: asking a thread's own run to take its work further, and waiting for that."""

import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agentcli.app import wake
from agentcli.app.pending import Pending
from agentcli.app.run_notes import live_run, mark_all_seen
from agentcli.app.status import describe
from agentcli.app.untaken import describe_dropped_landing, measure
from agentcli.app.worktrees import sandbox_of, threads_with_worktrees, worktree_of
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError, UsageError, explain
from agentcli.core.files import is_locked, project_of
from agentcli.threads import endings
from agentcli.threads.endings import LastEnding
from agentcli.threads.state import StateFile
from agentcli.threads.thread import Thread
from agentcli.threads.work import Pruned
from agentcli.workspace.landing_record import Goal, LandingRecord
from agentcli.workspace.worktrees import Worktree

_POLL = 0.1


class Outcome(NamedTuple):
    thread_id: str
    is_done: bool
    detail: str  # what happened, or what is needed
    commit: str | None = None  # to which the branch was moved


async def land(thread: Thread) -> Outcome:
    """Commits a thread's work on the branch that it started from, if its check passes there."""
    if Pruned.load(thread) and not worktree_of(thread):
        return Outcome(thread.id, True, "its work was taken, and its worktree pruned")
    folder = require_worktree(thread).state_folder
    earlier = LandingRecord.load(folder).landed
    if problem := await reach(thread, "land"):
        return Outcome(thread.id, False, problem)
    record = LandingRecord.load(folder)
    if record.landed == earlier:
        return Outcome(thread.id, True, "its work is already in", record.landed or None)
    return Outcome(thread.id, True, f"landed on {record.branch} as {record.landed[:12]}", record.landed)


async def update(thread: Thread) -> Outcome:
    """Moves a thread's work onto the present head of the branch that it started from."""
    problem = await reach(thread, "update")
    return Outcome(thread.id, not problem, problem or "its work is on top of the branch")


async def with_work_to_land(root: Path, project: Path | None) -> list[Thread]:
    """Lists, oldest first, the threads that have stopped working and whose worktree has work that was not taken."""
    found = []
    for thread in threads_with_worktrees(root):
        worktree = worktree_of(thread)
        if worktree and project in (None, project_of(worktree.checkout)):
            found += [] if (await in_thread(partial(measure, thread, worktree))).taken else [thread]
    return sorted(found, key=lambda thread: thread.path.stat().st_mtime)


def require_worktree(thread: Thread) -> Worktree:
    if not (worktree := worktree_of(thread)):
        raise UsageError(f"thread {thread.id!r} has no worktree, so there is nothing to commit from one")
    return worktree


async def reach(thread: Thread, goal: Goal) -> str | None:
    """Has a detached run take the work to a goal. Returns what stands in the way, if it did not get there."""
    worktree = require_worktree(thread)
    folder = worktree.state_folder
    if Pending.of(thread).questions or is_locked(thread.path) or _is_at_work(thread):
        return _what_it_needs(thread)
    if wake.is_leased(thread):
        return "it is open in another process; leave that first"
    # A rebase leaves out what has landed before, and so would remove the last copy of that work.
    if goal != "commit" and (dropped := await in_thread(partial(describe_dropped_landing, worktree))):
        return dropped
    record, sandbox = LandingRecord.load(folder), sandbox_of(thread)
    replace(record, goal=goal, failure="").save(folder)
    StateFile(thread).lift_stop()
    try:
        # The agent may have to mend files, which it does unasked only in a sandbox.
        await wake.wake(thread, wake.as_settings({"auto": bool(sandbox and sandbox.read().is_kept)}))
    except (AgentError, OSError) as error:
        replace(LandingRecord.load(folder), goal=None).save(folder)
        return str(explain(error))
    while wake.is_leased(thread) and (
        LandingRecord.load(folder).goal or _is_at_work(thread) or live_run(thread)
    ):
        if Pending.of(thread).questions:
            return _what_it_needs(thread)
        await asyncio.sleep(_POLL)
    record = LandingRecord.load(folder)
    if not (record.goal or record.failure):
        mark_all_seen(thread)
        return None
    return record.failure or _what_it_needs(thread)


def _is_at_work(thread: Thread) -> bool:
    ending = LastEnding.load(thread)
    return bool(ending and ending.reason == endings.UNFINISHED and wake.is_leased(thread))


def _what_it_needs(thread: Thread) -> str:
    line = describe(thread)
    return f"it is {line['state']}: {line['detail']}" + "".join(
        f"\nNext: {each}" for each in line["next"][:1]
    )
