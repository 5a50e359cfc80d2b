"""From an agent's name and a caller's options to a `LoadedAgent`, with every file and function that they name."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentcli.app.worktrees import owner_of, sandbox_of
from agentcli.config.file import Config
from agentcli.config.mcp import McpConfig
from agentcli.config.resolve import Function, Mode, Options, PythonOptions, in_project, inheritable, resolve
from agentcli.config.settings import AgentConfig, Settings
from agentcli.config.tools import BUILT_IN
from agentcli.core.errors import UsageError, unknown
from agentcli.core.events import Notice
from agentcli.core.messages import Message
from agentcli.core.text import read_json, read_text
from agentcli.loop.budget import require_prices
from agentcli.loop.run_context import Frontend, LoadedAgent
from agentcli.providers import catalog
from agentcli.threads.origin import Origin
from agentcli.threads.thread import Thread
from agentcli.tools.command import command_tool
from agentcli.tools.delegate import agent_tool
from agentcli.tools.hooks import Hook, load_hook
from agentcli.tools.setup import ToolSetup
from agentcli.tools.tool import Tool, ToolServer
from agentcli.workspace.workspace import Workspace, Workspaces

if TYPE_CHECKING:
    from agentcli.context.project import Project
    from agentcli.loop.structured import OutputSchema

_SMALL_MODEL_TOOLS = ("shell", "read_file", "write_file", "edit_file")


class AgentLoader:
    """Loads the agents of one config for one workspace. Each optional feature is imported only if it is used."""

    def __init__(
        self, config: Config, config_path: Path, workspace: Workspace, thread: Thread | None = None
    ) -> None:
        self.config = config
        self.config_path = config_path
        self.workspace = workspace
        self.workspaces = Workspaces(
            workspace, workspace, workspace
        )  # those of the agent that was loaded last
        self.notices: list[Notice] = []  # for the user, when the first run starts
        self._told: list[Notice] = []
        self._thread = thread
        self._servers: dict[str, ToolServer] = {}

    def config_for(self, name: str, given: Settings, mode: Mode) -> Config:
        """Returns the config with the table of this workspace's project laid over an agent's."""
        directory = self.workspace.source or self.workspace.directory
        return in_project(self.config, name, directory, given, mode, catalog, has_thread=bool(self._thread))

    def load(self, name: str, options: Options, frontend: Frontend) -> LoadedAgent:
        """Raises `UsageError` for whatever can be known to be wrong before anything is stored or sent."""
        config = self.config_for(name, options.settings, frontend.mode)
        python, agent = options.python, config.agent(name, self.config_path)
        settings = resolve(
            config, self._with_instructions_file(agent), options.settings, frontend.mode, catalog
        )
        assert settings.model
        if settings.worktree and not (self.workspace.source or (self._thread and self._thread.parent)):
            raise UsageError(
                f"{name} works in a worktree, which an open session cannot move to; start one with it"
            )
        # A table's `land` is for the runs that have a worktree.
        must_land = (
            settings.land and (options.settings.land or self.workspace.source) and not frontend.delegation
        )
        if must_land and not (self.workspace.source and settings.check):
            raise UsageError("--land needs --worktree and --check, which says whether the work may land")
        if options.settings.setup and not self.workspace.source:
            raise UsageError("--setup prepares a worktree, and this run has none; add --worktree")
        stored_config = str(self.config_path) if self.config_path.exists() else None
        inherited = inheritable(options.settings, agent, settings.model)
        # Without that variable, a later run would send the thread to the vendor itself.
        address = catalog.address_in_environment(settings.model, config.providers)
        if address and "@" not in address and not (settings.base_url or settings.headers):
            inherited["base_url"] = address
        self.workspaces = self._workspaces(settings)
        workspace = self.workspaces.tools
        model = catalog.open_model(
            settings.model,
            config.providers,
            base_url=settings.base_url,
            fallbacks=settings.fallback_models,
            defer_key_command=frontend.mode == "session",
        )
        require_prices(model.name, settings, agent.agents, config, frontend.delegation)
        servers = options.mcp_servers | {each: config.mcp[each] for each in agent.mcp}
        for each in sorted(options.mcp_servers.keys() & agent.mcp):
            self.notices.append(Notice("warning", f"MCP server {each} is left out: the agent has its own"))
        return LoadedAgent(
            name=name,
            config=config,
            config_path=self.config_path,
            settings=settings,
            workspace=workspace,
            check_workspace=self.workspaces.check,
            is_guided=agent.extends is not None,
            project=self._project(settings, workspace) if settings.project_context else None,
            origin=Origin(str(workspace.source or workspace.directory), stored_config, name, inherited),
            context_messages=self._context_messages(settings),
            model=model,
            tools=self._tools(config.own_tables[name], settings, python, workspace)
            if frontend.offers_tools
            else {},
            servers=[self._server(*each) for each in servers.items() if frontend.offers_tools],
            instructions=python.instructions,
            before_hook=self._hook("before_tool_call", settings, python),
            after_hook=self._hook("after_tool_call", settings, python),
            has_python_hook="before_tool_call" in python.hooks,
            processors=self._processors(settings, python),
            schema=self._schema(settings, python),
        )

    def check(self, agent: AgentConfig) -> None:
        """Loads every file and function that an agent names, and needs no model."""
        python = PythonOptions()
        self._with_instructions_file(agent)
        self._tools(agent, agent, python, self.workspace)
        self._context_messages(agent)
        self._processors(agent, python)
        self._schema(agent, python)
        for name in type(agent.hooks).model_fields:
            self._hook(name, agent, python)

    def tool(self, name: str, settings: Settings | None = None, workspace: Workspace | None = None) -> Tool:
        config = self.config.tools.get(name)
        if config is None or not (config.command or config.function):
            from agentcli.tools.builtin import builtin_tool
            from agentcli.tools.explore import explore_tool

            settings = settings or Settings.model_construct()
            readable = _skill_folders if settings.project_context else list
            setup = ToolSetup(workspace or self.workspace, settings, self._thread, config, readable)
            return explore_tool(setup, self.config_path) if name == "explore" else builtin_tool(name, setup)
        if config.command:
            workspace = workspace or self.workspace
            return command_tool(name, config, workspace if config.sandbox else workspace.outside_sandbox())
        from agentcli.tools.function import configured_function

        try:
            return configured_function(name, config, self.config_path.parent, self.workspaces.helpers)
        except UsageError as error:
            raise UsageError(f"{self.config_path}: {error}") from None

    def _workspaces(self, settings: Settings) -> Workspaces:
        """A thread that has worked under `auto` stays in its sandbox, until the user says `no_auto`."""
        base, folder = self.workspace, sandbox_of(owner_of(self._thread))
        if folder and settings.no_auto and folder.read().is_kept:
            with folder.editing() as state:
                state.is_kept = False
        is_confined = settings.auto or bool(folder and folder.read().is_kept)
        if not (
            is_confined or settings.plan or base.source or (settings.check and settings.check_in_sandbox)
        ):
            return Workspaces(base, base, base)
        from agentcli.app.workspaces import open_workspaces

        opened, notices = open_workspaces(
            base, self._thread, settings, self.config, self.config_path, is_confined=is_confined
        )
        self.notices += [each for each in notices if each not in self._told]
        self._told += notices
        return opened

    def _tools(
        self, agent: AgentConfig, settings: Settings, python: PythonOptions, workspace: Workspace
    ) -> dict[str, Tool]:
        """Makes the tools of an agent's own table. Each takes the place of an inherited one of its name."""
        names = list(agent.tools)
        for toolset in settings.toolsets:
            if toolset not in self.config.toolsets:
                raise UsageError(unknown("toolset", toolset, self.config.toolsets))
            names += self.config.toolsets[toolset]
        tools = [self.tool(name, settings, workspace) for name in dict.fromkeys(names)]
        tools += [
            agent_tool(name, self.config.agents[name], self.config_path, settings) for name in agent.agents
        ]
        if python.functions:
            from agentcli.tools.function import given_function

            tools += [given_function(each, name, self.workspace) for name, each in python.functions.items()]
        if settings.client_tools:
            from agentcli.tools.client import client_tools

            tools += client_tools(self._document(settings.client_tools))
        by_name = {tool.name: tool for tool in tools}
        if twice := [tool.name for tool in tools if by_name[tool.name] is not tool]:
            raise UsageError(f"two of this agent's tools are called {twice[0]}; rename one")
        is_small = catalog.is_embedded(settings.model or "", self.config.providers)
        inherited = () if agent.extends is None else _SMALL_MODEL_TOOLS if is_small else BUILT_IN
        return {
            name: by_name.get(name) or self.tool(name, settings, workspace) for name in inherited
        } | by_name

    def _with_instructions_file(self, agent: AgentConfig) -> AgentConfig:
        if agent.instructions_file is None:
            return agent
        try:
            text = read_text(self.config_path.parent / os.path.expanduser(agent.instructions_file)).strip()
        except (UsageError, ValueError) as error:
            raise UsageError(f"instructions_file: {error}") from None
        return agent.model_copy(
            update={"instructions": "\n\n".join(filter(None, [agent.instructions, text]))}
        )

    def _project(self, settings: Settings, workspace: Workspace) -> "Project":
        from agentcli.context.project import Project

        is_small = catalog.is_embedded(settings.model or "", self.config.providers)
        return Project(
            workspace, settings, self.config_path, is_small_model=is_small, threads_patch=self._threads_patch
        )

    async def _threads_patch(self) -> bytes:
        from agentcli.app.changes import Changes

        return (
            await Changes(self._thread).diff(binary=False)
            if self._thread and not self._thread.parent
            else b""
        )

    def _document(self, value: object) -> Any:
        return (
            read_json(self.config_path.parent / Path(value).expanduser()) if isinstance(value, str) else value
        )

    def _context_messages(self, settings: Settings) -> list[Message]:
        if settings.context is None:
            return []
        from agentcli.core.message_formats import read_messages

        return read_messages(self._document(settings.context), "context")

    def _hook(self, name: str, settings: Settings, python: PythonOptions) -> Hook | None:
        given = python.hooks.get(name) or getattr(settings.hooks, name)
        return load_hook(given, self.config_path.parent, self.workspaces.helpers) if given else None

    def _processors(self, settings: Settings, python: PythonOptions) -> list[Function]:
        if python.output_processors is not None or not settings.output_processors:
            return python.output_processors or []
        from agentcli.tools.function import referenced_function

        return [referenced_function(each, self.config_path.parent) for each in settings.output_processors]

    def _schema(self, settings: Settings, python: PythonOptions) -> "OutputSchema | None":
        if settings.output_schema is None:
            return None
        from agentcli.loop.structured import OutputSchema

        return OutputSchema.of(self._document(settings.output_schema), python.output_type)

    def _server(self, name: str, config: McpConfig) -> ToolServer:
        """Returns the same server each time, so that changing the model does not restart it."""
        from agentcli.tools.mcp.server import McpServer

        return self._servers.setdefault(
            name, McpServer(name, config, self.config_path, self.workspaces.helpers)
        )


def _skill_folders() -> list[Path]:
    from agentcli.context.skills import own_folders

    return own_folders()
