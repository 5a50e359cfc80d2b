"""`/diff`, and taking files back after `/undo` or `/rewind`."""

from functools import partial

from agentcli.cli import user_programs
from agentcli.cli.chat.command import Command
from agentcli.cli.chat.current import CurrentSession
from agentcli.core.messages import Message
from agentcli.ui.chat.blocks import output_block
from agentcli.ui.chat.view import ChatView
from agentcli.ui.patch import review_lines, summary_lines


def commands(current: CurrentSession, view: ChatView) -> dict[str, Command]:
    async def show(_: str) -> None:
        if patch := await current.session.changes(view.show_error).diff(binary=False):
            lines, directory = review_lines(patch), current.session.loader.workspace.directory
            was_paged = await view.page(lines, partial(user_programs.page, directory=directory))
            view.add(lambda _: summary_lines(patch) if was_paged else lines)
        else:
            view.show_info("There are no changes by the agent to show.")

    return {"/diff": Command(show, "Show what the agent has changed in files.")}


async def offer_to_restore(current: CurrentSession, view: ChatView, undone: list[Message]) -> None:
    """Offers to take back the files that the undone messages' turns changed."""
    from agentcli.cli import restoring

    session, directory = current.session, current.session.loader.workspace.directory
    if not session.thread:
        return
    result = await session.changes(view.show_error).restore(undone, dry_run=True)
    if result.restored and not await view.confirm(restoring.question(result, directory)):
        view.show_info("The files stay as they are.")
        return
    question = restoring.unsure_question(result, directory)
    unsure = bool(question and await view.confirm(question))
    if result.restored or unsure:
        result = await session.changes(lambda _: None).restore(undone, unsure=unsure)
    if lines := restoring.report(result, directory, session.thread.id):
        view.add(output_block(lines[0], "\n".join(lines[1:])))
