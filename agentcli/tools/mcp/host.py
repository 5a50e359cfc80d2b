"""The process in which one background call to an MCP server runs, on a connection of its own."""

import asyncio
import os
import signal
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from agentcli.config.file import load_config
from agentcli.core.errors import UsageError, unknown
from agentcli.core.launch import Channel
from agentcli.core.messages import Json
from agentcli.tools.mcp.client import McpClient
from agentcli.tools.tool import ToolContext, outcome_of
from agentcli.workspace.workspace import Workspace


async def main(channel: Channel) -> None:
    request = channel.request

    async def execute(args: Json, context: ToolContext) -> Any:
        # The table is read here because a launch is stored, and the table may hold secrets.
        config, path = load_config(Path(request["config"]))
        name, workspace = (
            request["server"],
            Workspace(context.directory, frozenset(request.get("secrets", ()))),
        )
        if name not in config.mcp:
            raise UsageError(f"{path}: {unknown('MCP server', name, config.mcp)}")
        client = McpClient(name, config.mcp[name], path, workspace, partial(os.write, 2))
        async with aclosing(client):
            return await client.call(request["tool"], args, context)

    call = asyncio.create_task(outcome_of(execute, request["args"], channel.context, channel.write_output))
    # A remote server is not stopped with this job's processes: it has to be told.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, call.cancel)
    with suppress(asyncio.CancelledError):
        channel.finish(await call)


if __name__ == "__main__":
    asyncio.run(main(Channel()))
