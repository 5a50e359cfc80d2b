"""The tools of one run, and which of them the model is offered."""

import asyncio

from agentcli.config.tools import BUILT_IN
from agentcli.core.errors import ToolError, UsageError, unknown
from agentcli.core.events import Notice
from agentcli.core.messages import ToolCall
from agentcli.loop import disposition
from agentcli.loop.job_tools import job_tools
from agentcli.loop.run_context import RunContext
from agentcli.providers import catalog
from agentcli.providers.model import ToolSpec
from agentcli.tools import rules
from agentcli.tools.tool import Tool


class Toolset:
    def __init__(self, context: RunContext) -> None:
        self.by_name = dict(context.agent.tools)
        self._context = context
        self.offered: list[Tool] = []
        self._left_for_later: list[str] = []  # by plan mode

    async def gather(self, memory_tools: list[Tool]) -> None:
        """Adds the tools of MCP servers, memory and job control, and checks the options that name a tool."""
        context, agent, tools = self._context, self._context.agent, self.by_name
        listings = (
            server.tools(lambda text: context.emit(Notice("warning", text))) for server in agent.servers
        )
        for served in await asyncio.gather(*listings):
            for tool in served:
                if tools.setdefault(tool.name, tool) is not tool:
                    raise UsageError(f"two of this agent's tools are called {tool.name}; leave one out")
        if agent.settings.plan:
            self._keep_only_readers()
        own = list(memory_tools) if context.frontend.offers_tools else []
        if self._needs_job_tools() and agent.config.all_agents[agent.name].job_tools:
            own += job_tools(context.jobs)
        tools |= {tool.name: tool for tool in own if tool.name not in tools}
        self.offered = [tool for tool in tools.values() if self._is_offered(tool)]
        self._check_options()
        if not context.depth:
            # A script may never need the built-in tools, but an MCP server was configured in order to be used.
            served_only = [tool for tool in tools.values() if tool.name not in agent.tools]
            self._report_withheld(
                list(tools.values()) if agent.settings.until_idle and not agent.settings.plan else served_only
            )

    def find(self, name: str) -> Tool:
        if name in self._left_for_later:
            raise ToolError(
                f"{name} is off in plan mode. Put the change in your plan, for the user to approve."
            )
        if name not in self.by_name:
            raise ToolError(unknown("tool", name, self.by_name))
        return self.by_name[name]

    def specs(self) -> list[ToolSpec]:
        may_be_job = self._context.may_be_job
        return [
            ToolSpec(tool.name, tool.description, disposition.parameters(tool, eligible=may_be_job(tool)))
            for tool in self.offered
        ]

    def is_for_client(self, call: ToolCall) -> bool:
        return call.name in self.by_name and self.by_name[call.name].is_client_tool

    def _keep_only_readers(self) -> None:
        self._left_for_later = [
            name for name, tool in self.by_name.items() if not (tool.suits_plan or tool.is_client_tool)
        ]
        for name in self._left_for_later:
            del self.by_name[name]
        if (
            own := [name for name in self._left_for_later if name not in BUILT_IN]
        ) and not self._context.depth:
            self._context.emit(
                Notice("info", f"plan mode goes without {', '.join(own)}, which may change things")
            )

    def _is_offered(self, tool: Tool) -> bool:
        """The built-in agent is not offered tools that nobody could approve, so that it stays quiet in scripts."""
        context = self._context
        if tool.due and not context.may_be_job(tool):
            return False
        if tool.asks_user and not self._can_reach_user():
            return False
        return not context.agent.is_guided or context.permissions.default_decision(tool) != "deny"

    def _can_reach_user(self) -> bool:
        """A sub-agent answers to its caller, and a later answer needs a thread to come to."""
        context = self._context
        return not context.depth and bool(context.thread or context.frontend.ask)

    def _needs_job_tools(self) -> bool:
        """They cost tokens in every request, so a timer alone, or the embedded model's short prompt, does without."""
        context, agent = self._context, self._context.agent
        if agent.is_guided and catalog.is_embedded(agent.settings.model or "", agent.config.providers):
            return False
        eligible = (
            tool for tool in self.by_name.values() if context.may_be_job(tool) and self._is_offered(tool)
        )
        return any(agent.settings.until_idle or not tool.due for tool in eligible)

    def _check_options(self) -> None:
        context, config = self._context, self._context.agent.config
        choice, choices = context.settings.tool_choice, ["auto", "none", "required", *self.by_name]
        if choice == "required" and not self.by_name:
            raise UsageError("--tool-choice required: this agent has no tools")
        if not context.depth:
            prefixes = [f"{name}_" if mcp.prefix is None else mcp.prefix for name, mcp in config.mcp.items()]
            context.permissions.check_names(
                {*self.by_name, *self._left_for_later, *config.tools, *BUILT_IN, "skill"}, prefixes
            )
        if choice not in choices:
            raise UsageError(f"--tool-choice: {unknown('tool', choice, choices)}")

    def _report_withheld(self, tools: list[Tool]) -> None:
        settings, offered = self._context.settings, {tool.name for tool in self.offered}
        withheld = [
            tool
            for tool in tools
            if not (
                tool.name in offered
                or tool.due
                or tool.asks_user
                or rules.names_tool(settings.deny, tool.name)
            )
        ]
        if withheld:
            names = ", ".join(tool.name for tool in withheld)
            auto = "--auto, or " if any(tool.changes_files for tool in withheld) else ""
            message = f"nobody can approve calls here, so the agent goes without {names}"
            message += f"; pass {auto}--allow {'NAME for each' if withheld[1:] else names}"
            self._context.emit(Notice("warning", message))
