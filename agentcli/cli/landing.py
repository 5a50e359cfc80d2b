"""`threads land`, `threads update`, `threads pr` and `threads prune`."""

import asyncio
from typing import TYPE_CHECKING, Annotated

import typer

from agentcli.cli import complete
from agentcli.cli.changes import ThreadId, open_threads
from agentcli.cli.console import write
from agentcli.cli.options import argument, option
from agentcli.core.errors import EXIT_CODES, UsageError
from agentcli.ui.report import print_error, print_info

if TYPE_CHECKING:
    from agentcli.app.landing import Outcome


def land(
    thread_ids: Annotated[
        list[str] | None, argument("ID…", "The threads, in order.", complete.threads)
    ] = None,
    everything: Annotated[
        bool, option("--all", "Every thread of this project whose work was not taken.")
    ] = False,
) -> None:
    """Commit a thread's work on the branch that it started from, if the check passes there. Else exit 3."""
    if bool(thread_ids) == everything:
        raise UsageError("name the threads to land, or pass --all")

    async def land_each() -> list[bool]:
        threads = open_threads()
        if not (chosen := thread_ids or await threads.to_land(here=".")):
            print_info("There is nothing to land in this project.")
        return [_report(await threads.land(each)) for each in chosen]

    if not all(asyncio.run(land_each())):
        raise typer.Exit(EXIT_CODES["incomplete"])


def update(thread_id: ThreadId) -> None:
    """Move a thread's work onto the present head of the branch that it started from. Its agent mends conflicts."""
    if not _report(asyncio.run(open_threads().update(thread_id))):
        raise typer.Exit(EXIT_CODES["incomplete"])


def pr(thread_id: ThreadId) -> None:
    """Push a thread's branch, and open or update its pull request with gh."""
    request = asyncio.run(open_threads().pr(thread_id))
    if request.url:
        write(f"{request.url}\n")
    else:
        print_info(
            f"Pushed {request.branch} to {request.remote}. gh is not installed, so open the pull request yourself; "
            f"its text is in {request.text}"
        )


def prune() -> None:
    """Free the worktrees, sandboxes and checkpoints of work that was taken. Conversations stay."""
    from rich.filesize import decimal

    freed, kept = asyncio.run(open_threads().prune())
    for thread_id, why in kept.items():
        print_info(f"Kept {thread_id}: {why}")
    count = f"{len(freed):,} thread{'s' * (len(freed) > 1)}"
    print_info(
        f"Pruned {count}, which freed {decimal(sum(freed.values()))}."
        if freed
        else "There is nothing to prune."
    )


def _report(outcome: "Outcome") -> bool:
    (print_info if outcome.is_done else print_error)(f"{outcome.thread_id}: {outcome.detail}")
    return outcome.is_done
