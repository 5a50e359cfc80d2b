"""Ending a thread's detached runs."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path

from agentcli.app.old_journals import refuse_older_run, remove_journals
from agentcli.app.run_log import RunLog
from agentcli.app.run_notes import live_run
from agentcli.app.task_queue import refilling_places
from agentcli.app.upgrading import refuse_older_work
from agentcli.core.errors import AgentError, explain
from agentcli.core.files import is_locked
from agentcli.core.messages import Message, ToolResult, open_calls
from agentcli.jobs.control import JobControl
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.loop import wording
from agentcli.threads import endings
from agentcli.threads.inbox import Inbox
from agentcli.threads.leases import lease_holders
from agentcli.threads.state import StateFile
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread
from agentcli.workspace.processes import end_process

_GRACE = 6  # seconds in which a run can stop its commands and store what it has

Report = Callable[[str], None]


def detached_pids(root: Path, thread_id: str) -> set[int]:
    return {each.pid for each in lease_holders(root, thread_id) if each.mode == "detached"}


def latest_detached(root: Path) -> Thread | None:
    """Finds the thread of the latest detached run, or else of one that only stays for a server."""
    names = {each.name for each in lease_holders(root) if each.mode == "detached"}
    threads = filter(None, (ThreadStore(root).at(root / "threads" / f"{name}.jsonl") for name in names))
    return max(threads, key=lambda each: run.started_at if (run := live_run(each)) else 0, default=None)


async def stop_detached(thread: Thread, report: Report, *, with_jobs: bool = False) -> list[Job]:
    """Ends a thread's detached runs, its paused turn, and perhaps its jobs. Returns the jobs that go on."""
    if with_jobs:
        refuse_older_work(thread)
    # The mark comes first, or a run that waits for the thread would begin as soon as another has ended.
    if _has_work(thread):
        try:
            StateFile(thread).mark_stopped()
        except OSError as error:
            report(f"the stop could not be stored, so the thread may be woken again: {explain(error)}")
    async with refilling_places([thread]):
        await _end_processes(thread, report)
    control = JobControl(JobStore(thread.root, report))
    jobs = control.store.outstanding(thread.id)
    try:
        await _end_paused_turn(thread)
    finally:  # neither a damaged file nor a full disk may keep the jobs running
        async with aclosing(control.runners):
            await control.cancel([*control.store.orphaned_commands(thread.id), *(jobs if with_jobs else [])])
    return [] if with_jobs else [job for job in jobs if not job.ended]


async def forget_runs(thread: Thread, report: Report = lambda _: None) -> None:
    """Ends a thread's detached runs, and removes all that runs have recorded beside the thread."""
    await _end_processes(thread, report)
    RunLog(thread).remove()
    remove_journals(thread)
    StateFile(thread).remove()
    endings.remove(thread)


def collect_after_stop(thread: Thread) -> None:
    """Lifts the stop if the user has come for the results of jobs that it left running."""
    if any(job.status != "cancelled" for job in JobStore(thread.root).outstanding(thread.id)):
        StateFile(thread).lift_stop()


def _has_work(thread: Thread) -> bool:
    has_run = detached_pids(thread.root, thread.id) or StateFile(thread).path.exists()
    return bool(has_run or Inbox.of(thread.root, thread.id).entries())


async def _end_processes(thread: Thread, report: Report) -> None:
    refuse_older_run(thread)
    while pids := detached_pids(thread.root, thread.id):  # one may start another as it leaves
        pid = min(pids)
        match await asyncio.to_thread(end_process, pid, _GRACE):
            case "killed":
                report(f"the detached run (pid {pid}) had not ended after {_GRACE}s, so it was killed")
            case "survived":
                raise AgentError(f"the detached run (pid {pid}) could not be ended, even with SIGKILL")
        if pid in detached_pids(thread.root, thread.id):
            raise AgentError(f"the detached run (pid {pid}) is out of reach; stop it where it was started")


async def _end_paused_turn(thread: Thread) -> None:
    """Withdraws the question of a turn that nobody is taking, and tells the model which calls never ran."""
    file = StateFile(thread)
    if not file.path.exists() or is_locked(thread.path):
        return
    async with thread.locked(), file.editing() as state:
        calls = [call for call in open_calls(thread.messages()) if call.id in state.unstarted]
        for call in calls:
            thread.add(Message("tool", [ToolResult(call.id, call.name, wording.NOT_STARTED, failed=True)]))
        state.unstarted, state.run = [], None
        state.questions = [each for each in state.questions if each.question.task_id]
