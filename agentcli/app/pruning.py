"""`threads prune`: freeing the disk that taken work holds. Conversations stay."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agentcli.app.erase import describe_unapplied
from agentcli.app.pending import Pending
from agentcli.app.untaken import checkout_lacks_work, describe_dropped_landing, measure
from agentcli.app.wake import is_leased
from agentcli.app.worktrees import threads_with_worktrees, worktree_of
from agentcli.core.concurrency import in_thread, uninterrupted
from agentcli.core.errors import AgentError, explain
from agentcli.core.files import is_locked, remove_tree
from agentcli.threads import state_files, work
from agentcli.threads.tasks import QueueFiles
from agentcli.threads.thread import Thread
from agentcli.workspace.checkpoints import Checkpoints
from agentcli.workspace.landing_record import LandingRecord
from agentcli.workspace.sandbox.lease import is_held
from agentcli.workspace.sandbox.state import SandboxFolder
from agentcli.workspace.worktrees import Worktree


class Pruning(NamedTuple):
    freed: dict[str, int]  # bytes, by the id of each thread that was pruned
    kept: dict[str, str]  # why, for each other thread that has a worktree


async def prune(root: Path) -> Pruning:
    """Removes the worktree, sandbox and checkpoints of each idle thread whose work has been taken."""
    result = Pruning({}, {})
    for thread in threads_with_worktrees(root):
        try:
            result.freed[thread.id] = await _prune(thread)
        except (AgentError, OSError) as error:
            result.kept[thread.id] = str(explain(error))
    return result


async def _prune(thread: Thread) -> int:
    """Raises `AgentError` with the reason if the thread is to stay as it is."""
    _require_idle(thread)
    async with (
        thread.locked(partial(_require_idle, thread)),
        state_files.locked(thread.root, thread.id, "wake"),
    ):
        if not (worktree := worktree_of(thread)):
            raise AgentError("it has just been pruned")
        if goal := LandingRecord.load(worktree.state_folder).goal:
            raise AgentError(f"its {goal} was cut off")
        await in_thread(partial(measure, thread, worktree))
        if untaken := await in_thread(partial(describe_unapplied, thread)):
            raise AgentError(untaken.replace(f"thread {thread.id!r}", "it", 1))
        if dropped := await in_thread(partial(describe_dropped_landing, worktree)):
            raise AgentError(dropped)
        if is_leased(thread):
            raise AgentError("it is in use")
        return await uninterrupted(partial(_remove, thread, worktree))


def _require_idle(thread: Thread) -> None:
    if is_leased(thread) or is_locked(thread.path) or is_held(SandboxFolder(thread.root, thread.id).path):
        raise AgentError("it is in use")
    if Pending.of(thread) or QueueFiles(thread.root).has(thread):
        raise AgentError("it has a job, a question or a turn to finish")


def _remove(thread: Thread, worktree: Worktree) -> int:
    """The note comes first, so that the thread is never without a worktree and free to work in the checkout."""
    record = LandingRecord.load(worktree.state_folder)
    pruned = work.Pruned(str(worktree.checkout / worktree.state.subdirectory), record.branch)
    if record.pushed_at > record.landed_at and checkout_lacks_work(worktree):
        pruned = pruned._replace(pushed=record.pushed, base=worktree.last_met())
    pruned.save(thread)
    sandbox = SandboxFolder(thread.root, thread.id)
    # Checkpoints of other folders are the only way to take back what the agent did there.
    checkpoints = Checkpoints.all(thread.root, thread.id)
    folders = [each.path for each in checkpoints if each.is_worktree]
    folders += sandbox.files_of_commands()
    size = sum(map(_disk_use, [*folders, worktree.path, worktree.state_folder]))
    for folder in folders:
        remove_tree(folder)
    worktree.remove()
    work.mark_taken(thread)
    return size


def _disk_use(top: Path) -> int:
    """Counts the bytes that removing a folder frees, and so leaves out files that have another link."""
    total = 0
    for folder, _, names in os.walk(top):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                total += status.st_blocks * 512 if status.st_nlink == 1 else 0
    return total
