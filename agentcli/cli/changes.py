"""`threads diff`, `threads restore` and `threads apply`."""

import asyncio
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from agentcli.cli import complete
from agentcli.cli.console import confirm, write
from agentcli.cli.options import argument, option
from agentcli.cli.user_programs import page
from agentcli.config.paths import data_directory
from agentcli.core.messages import encode
from agentcli.threads.store import ThreadStore
from agentcli.ui.report import print_error, print_info
from agentcli.workspace.workspace import Workspace

if TYPE_CHECKING:
    from agentcli.app.changes import Changes
    from agentcli.app.threads import Threads

ThreadId = Annotated[str, argument("ID", "The thread's id, or its start.", complete.threads)]


def diff(
    thread_id: ThreadId,
    stat: Annotated[bool, option("--stat", "Show only the files and their counts of lines.")] = False,
    private: Annotated[
        bool, option("--private", "Also show files that look secret or that git ignores.")
    ] = False,
) -> None:
    """Show what the agent has changed in files. In a pipe, it is a patch."""
    is_for_reading = stat or sys.stdout.isatty()
    if not (patch := asyncio.run(_changes(thread_id).diff(binary=not is_for_reading, private=private))):
        print_info("There are no changes by the agent to show.")
    elif is_for_reading:
        show_patch(patch, only_summary=stat)
    else:
        write(patch)


def show_patch(patch: bytes, *, only_summary: bool = False) -> None:
    """Shows a patch under its summary. One that does not fit the screen goes to the pager, and the summary stays."""
    from agentcli.ui.patch import review_lines, summary_lines
    from agentcli.ui.screen import Screen

    screen, summary = Screen(sys.stdout), summary_lines(patch)
    lines = summary if only_summary else review_lines(patch)
    if not (only_summary or screen.fits(lines)):
        before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is meant for the pager
        try:
            lines = summary if page(screen.render(lines), Workspace.at(None).directory) else lines
        finally:
            signal.signal(signal.SIGINT, before)
    write(encode(screen.render(lines)))


def restore(
    thread_id: ThreadId,
    yes: Annotated[bool, option("--yes -y", "Do not ask.")] = False,
    unsure: Annotated[bool, option("--unsure", "Also take back changes that may be yours.")] = False,
) -> None:
    """Take back the agent's changes to files. What you changed, or may have, is left, and the exit code is 1."""
    from agentcli.cli import restoring

    directory = Workspace.at(None).directory
    result = asyncio.run(_changes(thread_id).restore(dry_run=not yes, unsure=unsure))
    if not yes:
        if result.restored:
            confirm(restoring.question(result, directory))
        if not unsure and (question := restoring.unsure_question(result, directory)) and sys.stdin.isatty():
            unsure = typer.confirm(question, err=True)
        if result.restored or (unsure and result.unsure):
            result = asyncio.run(_changes(thread_id, warns=False).restore(unsure=unsure))
    print_info("\n".join(restoring.report(result, directory, thread_id)) or "There is nothing to take back.")
    if result.left:
        raise typer.Exit(1)


def apply(thread_id: ThreadId) -> None:
    """Bring the changes in a thread's worktree into your checkout, all or none."""
    from agentcli.ui.patch import count_files, list_files

    if paths := asyncio.run(_changes(thread_id).apply()):
        files = list_files(paths, {}, Workspace.at(None).directory)
        print_info(f"Applied the changes to {count_files(paths)}, and committed nothing:\n{files}")
    else:
        print_info("There is nothing to apply: the checkout has every change.")


def open_threads() -> "Threads":
    from agentcli.app.threads import Threads

    return Threads(lambda warning: print_error(f"warning: {warning}"))


def _changes(thread_id: str, *, warns: bool = True) -> "Changes":
    from agentcli.app.changes import Changes

    thread = ThreadStore(data_directory()).find(thread_id)
    return Changes(thread, lambda warning: print_error(f"warning: {warning}")) if warns else Changes(thread)
