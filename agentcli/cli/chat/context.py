"""`/context`: what fills the model's window."""

from pathlib import Path

from agentcli.cli.chat.command import Command
from agentcli.cli.chat.current import CurrentSession
from agentcli.ui.chat.blocks import listing, token_shares
from agentcli.ui.chat.view import ChatView


def commands(current: CurrentSession, view: ChatView) -> dict[str, Command]:
    async def show(_: str) -> None:
        usage, directory = await current.session.context_usage(), current.session.loader.workspace.directory
        view.add(token_shares(usage.parts, usage.limit))
        rows = [
            (_short(each.path, directory), "; ".join(filter(None, [_outcome(each.tokens), each.note])))
            for each in usage.files
        ]
        if rows:
            view.add(listing(rows))
        else:
            view.show_info("No instruction file is read.")
        for warning in usage.warnings:
            if not any(
                each.note and each.note in warning and each.path.name in warning for each in usage.files
            ):
                view.show_error(warning)

    return {"/context": Command(show, "Show what fills the model's window.")}


def _outcome(tokens: int) -> str:
    return f"read, {tokens:,} tokens" if tokens else "left out"


def _short(path: Path, directory: Path) -> str:
    if path.is_relative_to(directory):
        return str(path.relative_to(directory))
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)
