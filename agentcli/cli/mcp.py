"""`mcp`: list MCP servers and their tools, and log in to them."""

import asyncio
from contextlib import aclosing
from typing import Annotated

import typer

from agentcli.app.runtime import Runtime
from agentcli.cli.console import show_listing
from agentcli.cli.options import ConfigFile, Jsonl, argument
from agentcli.core.errors import AgentError, UsageError, unknown
from agentcli.core.messages import Json
from agentcli.tools.mcp.server import McpServer, agents_using
from agentcli.ui.report import print_error, print_info

app = typer.Typer(no_args_is_help=True, help="List MCP servers and their tools, and log in to them.")

Name = Annotated[str, argument("NAME", "The name of an `mcp.NAME` table in the config.")]


@app.command("list")
def list_servers(
    name: Annotated[
        str | None, argument("NAME", "List this server's tools, with their descriptions.")
    ] = None,
    jsonl: Jsonl = False,
    config: ConfigFile = None,
) -> None:
    """Connect to each server, and show its status and tools. No tool is called."""
    runtime = Runtime.load(config)
    servers = [_server(runtime, each) for each in (runtime.config.mcp if name is None else [name])]

    async def describe_all() -> list[Json]:
        return await asyncio.gather(*map(_describe, servers))

    found: list[Json] = [
        each | {"agents": agents_using(runtime.config, each["name"])} for each in asyncio.run(describe_all())
    ]
    if name is None:
        columns = {
            "SERVER": lambda server: server["name"],
            "STATUS": lambda server: server["status"],
            "AGENTS": lambda server: ", ".join(server["agents"]) or "-",
            "TOOLS": lambda server: ", ".join(tool["name"] for tool in server["tools"]) or "-",
        }
        show_listing(
            found, jsonl, columns, f"No MCP servers. Add an [mcp.NAME] table to {runtime.config_path}"
        )
    elif error := found[0]["error"]:
        raise AgentError(error)
    else:
        columns = {"TOOL": lambda tool: tool["name"], "DESCRIPTION": lambda tool: tool["description"]}
        show_listing(found[0]["tools"], jsonl, columns, "No tools.")
    for server in found:
        for problem in filter(None, [server["error"], *server["warnings"]]):
            print_error(problem)


@app.command()
def login(name: Name, config: ConfigFile = None) -> None:
    """Log in to a server in the browser. Runs then refresh the token by themselves."""
    server = _server(Runtime.load(config), name)

    async def log_in() -> int:
        async with aclosing(server):
            await (await server.login()).log_in()
            return len(await server.tools())

    count = asyncio.run(log_in())
    print_info(f"Logged in to {name}, which has {count} {'tool' if count == 1 else 'tools'}.")


@app.command()
def logout(name: Name, config: ConfigFile = None) -> None:
    """Delete a server's tokens, and ask it to revoke them."""
    stored = asyncio.run(_server(Runtime.load(config), name).login())
    if not stored.is_stored:
        print_info(f"Not logged in to {name}.")
    elif asyncio.run(stored.log_out()):
        print_info(f"Logged out of {name}.")
    else:
        print_info(f"Logged out of {name}. The tokens are deleted here, but the server has not revoked them.")


def _server(runtime: Runtime, name: str) -> McpServer:
    if name not in runtime.config.mcp:
        raise UsageError(f"{runtime.config_path}: {unknown('MCP server', name, runtime.config.mcp)}")
    return McpServer(name, runtime.config.mcp[name], runtime.config_path, runtime.loader().workspace)


async def _describe(server: McpServer) -> Json:
    async with aclosing(server):
        return await server.describe()
