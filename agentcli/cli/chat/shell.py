"""The user's own commands: `!command`, whose output the agent sees, and `!!command`, which gets the terminal."""

import asyncio
import os

from agentcli.core.messages import File, encode
from agentcli.ui.chat.blocks import output_block
from agentcli.ui.chat.view import ChatView
from agentcli.workspace.commands import in_view, stream_command
from agentcli.workspace.workspace import Workspace

_KEPT = 32_000  # bytes, from the end


def _in_shell(command: str) -> list[str]:
    return [os.environ.get("SHELL") or "/bin/sh", "-c", command]


async def share(command: str, view: ChatView, workspace: Workspace) -> File:
    """Runs a command and returns its output as an attachment. That is stored, so the command sees no API key."""
    data, size = b"", 0

    def show(piece: bytes) -> None:
        nonlocal data, size
        data, size = (data + piece)[-_KEPT:], size + len(piece)
        row.output = data.decode(errors="replace")

    try:
        with view.running(command) as row:
            code = await stream_command(workspace, _in_shell(command), show)
    except asyncio.CancelledError:
        view.add(output_block(f"$ {command} · stopped", row.output))
        raise
    output = f"[{size - len(data):,} earlier bytes are left out]\n" * (size > len(data)) + row.output
    view.add(output_block(f"$ {command}" + f" · exit {code}" * bool(code), output))
    return File.of(f"$ {command}", "text/plain", encode(f"{output.rstrip()}\n[exit {code}]".lstrip("\n")))


async def run_in_terminal(command: str, view: ChatView, workspace: Workspace) -> None:
    view.show_info(f"$ {command}")
    view.flush()
    async with view.prompt.release_terminal():
        with in_view(workspace, _in_shell(command), os.environ | dict(workspace.variables)) as (
            argv,
            environment,
        ):
            process = await asyncio.create_subprocess_exec(*argv, cwd=workspace.directory, env=environment)
            await process.wait()
        # A line's worth of spaces wraps, and so starts a new line, only if the output did not end with one.
        print(" " * os.get_terminal_size().columns, end="\r", flush=True)
    view.refresh()
