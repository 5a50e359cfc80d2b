"""Deleting a thread with everything that belongs to it."""

import shlex
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress

from agentcli.app.changes import Changes
from agentcli.app.run_log import RunLog
from agentcli.app.stopping import forget_runs
from agentcli.app.task_queue import refilling_places
from agentcli.app.untaken import describe_dropped_landing
from agentcli.app.upgrading import refuse_older_work
from agentcli.app.worktrees import worktree_of
from agentcli.core.concurrency import uninterrupted
from agentcli.core.errors import StorageError, ToolError, UsageError
from agentcli.core.messages import Message
from agentcli.jobs.control import JobControl
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.threads import prompt_history, records, state_files, work
from agentcli.threads.checks import CheckMemory
from agentcli.threads.index import Index
from agentcli.threads.notes import PendingNotes
from agentcli.threads.origin import Origin
from agentcli.threads.replay import is_prompt
from agentcli.threads.store import ThreadStore
from agentcli.threads.tasks import QueueFiles
from agentcli.threads.thread import Thread
from agentcli.threads.working_memory import WorkingMemoryFile
from agentcli.workspace.git import GitError
from agentcli.workspace.sandbox.state import SandboxFolder

_MAX_NAMED = 5


def describe_unapplied(thread: Thread) -> str | None:
    """Says what work would be lost with the thread's worktree, if any."""
    try:
        paths = Changes(thread).unapplied()
    except GitError as error:
        return f"thread {thread.id!r} may have unapplied work, as its worktree cannot be read: {error}"
    more = f", and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    return (
        f"thread {thread.id!r} has unapplied work: {', '.join(paths[:_MAX_NAMED])}{more}" if paths else None
    )


async def erase(
    threads: list[Thread], report: Callable[[str], None], discarding: Collection[str] = ()
) -> None:
    """Deletes threads and those of their sub-agents. Only those in `discarding` may have unapplied work."""
    for thread in threads:
        if thread.id not in discarding:
            _refuse_unapplied(thread)
    root = threads[0].root
    store, control = ThreadStore(root), JobControl(JobStore(root))
    erased = []
    try:
        while threads:
            async with refilling_places(threads):
                for thread in threads:
                    await _erase_one(thread, store, control, report, discards=thread.id in discarding)
                    erased.append(thread.path.name)
            # Sub-agents' threads are looked for only now, when the jobs that could make more have stopped.
            parents = {thread.id for thread in threads}
            threads = [thread for thread in store.newest_first() if thread.parent in parents]
    finally:
        await control.runners.aclose()
        Index(root).erase(erased)


async def _erase_one(
    thread: Thread, store: ThreadStore, control: JobControl, report: Callable[[str], None], *, discards: bool
) -> None:
    """Deletes one thread. Its file goes last, so that a deletion that was cut short can be repeated."""
    refuse_older_work(thread)
    await forget_runs(thread, report)
    async with (
        thread.locked(lambda: report(f"Waiting for a turn on thread {thread.id!r} to end.")),
        state_files.locked(thread.root, thread.id, "send"),
    ):
        jobs = _jobs_of(thread, control.store)
        try:
            await control.cancel(jobs)
        except ToolError as error:
            raise StorageError(
                f"{error}\nThread {thread.id!r} was kept; delete it once its jobs can be stopped."
            ) from None
        if not discards:  # its run may have written more before it stopped
            _refuse_unapplied(thread)
        await uninterrupted(Changes(thread).remove)
        # The inbox goes before the lock does, or a waiting run would deliver to the thread and so revive it.
        shutil.rmtree(control.store.inbox(thread.id).path, ignore_errors=True)
        for job in jobs:
            control.store.remove(job.id)
        for notes in WorkingMemoryFile.existing(thread.root, "thread", thread.id):
            notes.clear()
        PendingNotes(thread).remove()
        QueueFiles(thread.root).forget(thread)
        prompt_history.forget(thread.root, _prompts(thread))
        work.remove(thread)
        CheckMemory.path(thread).unlink(missing_ok=True)
        Origin.path(thread.root, thread.id).unlink(missing_ok=True)
        SandboxFolder(thread.root, thread.id).remove()
        store.remove(thread)
        RunLog(thread).remove()  # again, as a run that was waiting may have logged more


def _refuse_unapplied(thread: Thread) -> None:
    if untaken := describe_unapplied(thread):
        apply = f"agentcli threads apply {shlex.quote(thread.id)}"
        raise UsageError(f"{untaken}\nTake it with `{apply}`, or delete it too with --discard.")
    worktree = worktree_of(thread)
    if dropped := worktree and describe_dropped_landing(worktree):
        raise UsageError(f"thread {thread.id!r} was kept: {dropped}\nOr delete that work too with --discard.")


def _prompts(thread: Thread) -> set[str]:
    """Collects every prompt, undone ones too, from a file that may be damaged."""
    prompts = set()
    for record in records.of_type(thread.path, "message"):
        with suppress(KeyError, TypeError):
            if is_prompt(message := Message.load(record)):
                prompts.add(message.text)
    return prompts


def _jobs_of(thread: Thread, store: JobStore) -> list[Job]:
    jobs = []
    for job_id in store.ids():
        with suppress(StorageError):  # a damaged job's thread cannot be known, and `jobs list` reports it
            if (job := store.load(job_id)) and job.thread_id == thread.id:
                jobs.append(job)
    return jobs
