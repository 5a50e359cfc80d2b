"""The tools of an MCP server. Foreground calls share one connection, and each job makes its own."""

import asyncio
import re
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from agentcli.config.file import Config
from agentcli.config.mcp import GivenMcpConfig, McpConfig, McpToolConfig
from agentcli.core.clipping import clip
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError, LoginRequired, UsageError, how_to_install, unknown
from agentcli.core.launch import Launch
from agentcli.core.messages import Json, fenced, to_json
from agentcli.tools.mcp.schema import usable_schema
from agentcli.tools.tool import Tool
from agentcli.workspace.workspace import Workspace

if TYPE_CHECKING:
    from agentcli.tools.mcp.client import Listed, McpClient
    from agentcli.tools.mcp.login import Login

MAX_TOOLS = 1_000
_MAX_NAME = 64


class McpServer:
    def __init__(self, name: str, config: McpConfig, config_path: Path, workspace: Workspace) -> None:
        if not find_spec("mcp"):
            raise UsageError(f"mcp.{name}: the MCP SDK is not installed; {how_to_install('mcp')}")
        self.name = name
        self.instructions = ""
        self._config = config
        self._config_path = config_path
        self._workspace = workspace
        self._client: McpClient | None = None
        self._warned: set[str] = set()

    async def tools(self, warn: Callable[[str], object] = lambda _: None) -> list[Tool]:
        """Lists the server's tools afresh, since a server's tools may change between the runs of a chat."""
        client = await self._get_client()
        try:
            listed = self._chosen({tool.name: tool for tool in await client.list_tools()})
        except AgentError as error:
            # An editor passes every server that it has, whether or not this agent needs it.
            if not isinstance(self._config, GivenMcpConfig):
                raise
            warn(f"going on without a server's tools: {error}")
            listed = []
        prefix = f"{self.name}_" if self._config.prefix is None else self._config.prefix
        names = portable_names([prefix + tool.name for tool in listed])
        schemas = await in_thread(lambda: [usable_schema(tool.schema) for tool in listed])
        tools = []
        for name, tool, (schema, problem) in zip(names, listed, schemas, strict=True):
            tools.append(self._tool(name, tool, schema, client))
            if problem and name not in self._warned:
                self._warned.add(name)
                warn(
                    f"MCP tool {name} is offered with a loose schema, and only its server checks it: {problem}"
                )
        self.instructions = ""
        if tools and self._config.instructions and (text := client.instructions.strip()):
            which = f" (those whose names start with {prefix})" if prefix else ""
            heading = f"The MCP server {self.name} gives this advice on using its tools{which}:"
            self.instructions = f"{heading}\n{fenced(clip(text))}"
        return tools

    async def describe(self) -> Json:
        """Connects, and returns the server's `status` (ok, needs-login or failed), its tools and any error."""
        warnings: list[str] = []
        tools, status, message = [], "ok", None
        try:
            tools = await self.tools(warnings.append)
        except AgentError as error:
            status, message = "needs-login" if isinstance(error, LoginRequired) else "failed", str(error)
        return {
            "name": self.name,
            "transport": "stdio" if self._config.command else "http",
            "status": status,
            "error": message,
            "warnings": warnings,
            "tools": [{"name": tool.name, "description": tool.description} for tool in tools],
        }

    async def login(self) -> "Login":
        """Returns the server's OAuth login, which may not have been made yet."""
        if not self._config.can_log_in:
            why = "is given its credentials by the config" if self._config.url else "is a command"
            raise UsageError(f"MCP server {self.name} {why}, so it has no login")
        login = (await self._get_client()).login
        assert login
        return login

    async def aclose(self) -> None:
        if self._client:
            await self._client.aclose()

    async def _get_client(self) -> "McpClient":
        # The SDK takes a second to import, during which the screen and Ctrl-C should work.
        module = await asyncio.to_thread(import_module, "agentcli.tools.mcp.client")
        self._client = self._client or module.McpClient(
            self.name, self._config, self._config_path, self._workspace
        )
        return self._client

    def _chosen(self, listed: dict[str, "Listed"]) -> list["Listed"]:
        config = self._config
        # A misspelt name must not pass: it would leave a tool on offer, or without its approval.
        named = {"include": config.include or [], "exclude": config.exclude, "tools": list(config.tools)}
        for key, names in named.items():
            for name in names:
                if name not in listed:
                    problem = unknown("tool", name, listed)
                    raise UsageError(f"{self._config_path}: mcp.{self.name}.{key}: {problem}")
        wanted = set(listed if config.include is None else config.include) - set(config.exclude)
        if len(wanted) > MAX_TOOLS:
            raise UsageError(
                f"MCP server {self.name} has {len(wanted):,} tools; choose up to {MAX_TOOLS:,} with `include`"
            )
        return [listed[name] for name in sorted(wanted)]  # in a steady order, for providers' caches

    def _tool(self, name: str, listed: "Listed", schema: Json, client: "McpClient") -> Tool:
        own = self._config.tools.get(listed.name) or McpToolConfig.model_construct()
        policy = self._config.overlaid(own)
        if "approval" not in policy.model_fields_set:
            policy = policy.model_copy(update={"approval": not listed.is_read_only})
        # A job's process needs the keys that the table names. It keeps them from the server, as we do.
        withheld = self._workspace.withheld(self._config.named_variables)
        where: Json = {"config": str(self._config_path), "server": self.name, "tool": listed.name}
        where["secrets"] = sorted(self._workspace.secrets.difference(withheld))
        return Tool(
            name=name,
            description=own.description or clip(listed.description),
            parameters=schema,
            policy=policy,
            suits_plan=listed.is_read_only,
            execute=partial(client.call, listed.name),
            launch=lambda args: Launch.of_module(
                "agentcli.tools.mcp.host", where | {"args": args}, withheld, self._workspace.variables
            ),
        )


def agents_using(config: Config, server: str) -> list[str]:
    return [name for name, agent in config.all_agents.items() if server in agent.mcp]


def config_warnings(config: Config) -> list[str]:
    """Says which servers no agent uses, and which lack or misspell a variable. Nothing is started."""
    warnings = []
    for name, table in config.mcp.items():
        if not agents_using(config, name):
            agent, line = config.default_agent_name, f"mcp = {to_json([name])}"
            if agent in config.agents:
                fix = f"add it to an agent's list, as in {line} under [agents.{agent}]"
            else:
                fix = f'to give them to the built-in agent, add:\n  [agents.main]\n  extends = "default"\n  {line}'
            warnings.append(f"mcp.{name}: no agent has its tools; {fix}")
        for variable in table.unbraced_variables:
            warnings.append(
                f"mcp.{name}: ${variable} is passed as it is spelled; for its value, write ${{{variable}}}"
            )
        try:
            table.expanded(name)
        except UsageError as error:
            warnings.append(str(error))
    return warnings


def portable_names(names: list[str]) -> list[str]:
    """Makes distinct names that every provider accepts. One that is acceptable stays as it is."""
    plain = [re.sub(r"[^a-zA-Z0-9_-]|^(?=[0-9-])", "_", name) for name in names]
    counts = Counter(plain)
    return [
        tidy
        if len(tidy) <= _MAX_NAME and (tidy == name or counts[tidy] == 1)
        else f"{tidy[: _MAX_NAME - 9]}_{zlib.crc32(name.encode()):08x}"
        for name, tidy in zip(names, plain, strict=True)
    ]
