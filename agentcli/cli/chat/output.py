"""`/output`, for all that a call printed, and `/copy`, for the last answer."""

import asyncio

from agentcli.cli import user_programs
from agentcli.cli.chat.command import Command
from agentcli.cli.chat.current import CurrentSession
from agentcli.core.errors import UsageError
from agentcli.ui.chat.blocks import output_block
from agentcli.ui.chat.view import ChatView
from agentcli.ui.sanitize import strip_controls


def commands(current: CurrentSession, view: ChatView) -> dict[str, Command]:
    outputs = view.excerpts.outputs

    def choices() -> list[tuple[str, str]]:
        return [(str(number), title) for number, (title, _) in enumerate(reversed(outputs), 1)]

    async def show(number: str) -> None:
        if not outputs:
            raise UsageError("no call has printed anything yet; /logs shows a running job's output")
        if (number or "1") not in dict(choices()):
            raise UsageError(f"/output takes a number from 1, the latest, to {len(outputs)}")
        view.add(output_block(*outputs[-int(number or "1")]))

    async def copy(_: str) -> None:
        session = current.session
        answers = (each.text.strip() for each in session.newest_first() if each.role == "assistant")
        # An escape in the clipboard would act on the terminal that it is pasted into.
        if not (text := strip_controls(next(filter(None, answers), ""))):
            raise UsageError("there is no answer to copy yet")
        view.copy(text)
        if await asyncio.to_thread(user_programs.copy, text, session.loader.workspace.directory):
            view.show_info("Copied the last answer.")
        else:
            view.show_info("Sent the last answer to your terminal's clipboard, if it allows that (OSC 52).")

    return {
        "/output": Command(show, "Show all output of the last call, or the Nth last.", "N", choices),
        "/copy": Command(copy, "Copy the last answer."),
    }
