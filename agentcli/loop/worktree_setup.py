"""`--setup`: a command that runs in a thread's worktree before any request, until it has once succeeded."""

import asyncio
import os
from functools import partial

from agentcli.core.concurrency import in_thread
from agentcli.core.errors import UsageError
from agentcli.core.events import Notice
from agentcli.core.files import try_lock
from agentcli.loop.own_commands import own_tool, run_in_foreground
from agentcli.loop.run_context import RunContext
from agentcli.workspace.setup_record import SetupRecord
from agentcli.workspace.worktrees import Worktree

_LOCK_POLL = 0.2
_SHOWN_LINES = 20
_IF_IN_THE_WAY = "The set-up runs there, as the thread's commands do."


def due_setup(context: RunContext) -> tuple[Worktree, str] | None:
    """Returns the worktree and the command, if one is due. A run that names none tries the one that has failed."""
    if not (worktree := context.thread and Worktree.of(context.thread.root, context.thread.id)):
        return None
    record = SetupRecord(worktree)
    command = context.settings.setup or record.command
    return (worktree, command) if command and not record.has_succeeded else None


async def set_up(context: RunContext, worktree: Worktree, command: str) -> None:
    """Raises `UsageError` if it fails."""
    context.emit(Notice("info", f"setting up the worktree: {command}"))
    while (lock := try_lock(worktree.state_folder / "setup.lock")) is None:  # another run is at it
        await asyncio.sleep(_LOCK_POLL)
    try:
        if (record := SetupRecord(worktree)).has_succeeded:
            return
        earlier, tool = await in_thread(record.changes_of_others), own_tool(context, "setup", _IF_IN_THE_WAY)
        has_succeeded = False
        try:
            job = await run_in_foreground(context, tool, command)
            has_succeeded = job.status == "completed"
        finally:
            await in_thread(partial(record.save, command, earlier, has_succeeded=has_succeeded))
    finally:
        os.close(lock)
    if not has_succeeded:
        cause, *output = tool.explain_failure(job.args, job.error or "it was cancelled").splitlines()
        fix = "Mend it and run again; the model was not asked."
        head = f"the set-up failed ({cause.rstrip(':')}): {command}"
        raise UsageError("\n".join([head, *output[-_SHOWN_LINES:], fix]))
