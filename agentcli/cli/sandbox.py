"""`threads shell` and `threads forward`."""

import asyncio
import re
import sys
from typing import Annotated

import typer

from agentcli.cli.changes import ThreadId, open_threads
from agentcli.cli.console import write
from agentcli.cli.options import argument
from agentcli.core.errors import UsageError
from agentcli.ui.report import print_info


def shell(
    thread_id: ThreadId,
    command: Annotated[list[str] | None, argument("[-- COMMAND…]", "By default, your shell.")] = None,
) -> None:
    """Open a shell, or run a command, in a thread's sandbox."""
    raise typer.Exit(asyncio.run(open_threads().shell(thread_id, command or ())))


def forward(
    thread_id: ThreadId,
    ports: Annotated[str, argument("PORT[:LOCAL]", "LOCAL is the same by default; 0 is any.")],
) -> None:
    """Reach a server in a thread's sandbox from this machine, until Ctrl-C."""
    if not (match := re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", ports)):
        raise UsageError(f"{ports!r} is not a port; write it as in 3000 or 3000:8080")

    async def serve() -> None:
        async with open_threads().forward(thread_id, int(match[1]), int(match[2] or match[1])) as port:
            write(f"127.0.0.1:{port}\n")
            sys.stdout.flush()
            print_info(f"That leads to port {match[1]} of the thread's sandbox, until you press Ctrl-C.")
            await asyncio.Event().wait()

    asyncio.run(serve())
