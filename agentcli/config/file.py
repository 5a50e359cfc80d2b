"""The config file as a whole: reading it, and checking that its names refer to something."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from agentcli.config.base import Table
from agentcli.config.mcp import McpConfig
from agentcli.config.paths import config_path, named_config
from agentcli.config.providers import ProviderConfig
from agentcli.config.runners import RunnerConfig
from agentcli.config.sandbox import SandboxConfig
from agentcli.config.settings import AgentConfig
from agentcli.config.tools import (
    AGENT_PREFIX,
    BUILT_IN,
    TOOL_NAME,
    TOOL_NAME_RULE,
    Command,
    JobLimits,
    ToolConfig,
)
from agentcli.core.errors import UsageError, unknown
from agentcli.core.text import read_text

DEFAULT_AGENT = "default"
_BUILT_IN_AGENT = AgentConfig.model_construct(description="The built-in agent.", extends="default")


class ChatOptions(Table):
    bell: bool = True  # rings when a job ends or needs an answer
    on_hangup: Literal["continue", "stop"] = "continue"


class Config(Table):
    default_agent: str | None = None
    on_idle: Command | None = None  # for agents that have none of their own
    max_tasks: PositiveInt | None = None  # of `start` that work at once; by default the cores, and at least 2
    providers: dict[str, ProviderConfig] = {}
    agents: dict[str, AgentConfig] = {}
    projects: dict[str, AgentConfig] = {}
    tools: dict[str, ToolConfig] = {}
    toolsets: dict[str, list[str]] = {}
    mcp: dict[str, McpConfig] = {}
    runners: dict[str, RunnerConfig] = {}
    chat: ChatOptions = ChatOptions.model_construct()
    jobs: JobLimits = JobLimits.model_construct()
    sandbox: SandboxConfig = SandboxConfig.model_construct()
    _project: AgentConfig | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        return self._with_names_checked()

    def with_agent(self, name: str, agent: AgentConfig) -> Self:
        try:
            return self.model_copy(update={"agents": self.agents | {name: agent}})._with_names_checked()
        except ValueError as error:
            raise UsageError(str(error)) from None

    def with_project(self, name: str, agent: AgentConfig, project: AgentConfig) -> Self:
        """Replaces an agent's table with one that `project` has been laid over."""
        config = self.model_copy(update={"agents": self.own_tables | {name: agent}})
        config._project = project
        return config

    @property
    def project(self) -> AgentConfig:
        """What a project's table has added to this config's agent. It is empty unless `with_project` made it."""
        return self._project or AgentConfig.model_construct()

    def projects_around(self, directory: Path) -> list[AgentConfig]:
        """Returns the tables of the projects that hold a directory, the nearest last."""
        tables = [
            (Path(os.path.realpath(os.path.expanduser(key))), each) for key, each in self.projects.items()
        ]
        tables.sort(key=lambda pair: len(pair[0].parts))
        return [table for path, table in tables if directory.is_relative_to(path)]

    @property
    def agent_tables(self) -> dict[str, AgentConfig]:
        """Every table with an agent's keys, by its place in the file."""
        agents = {f"agents.{name}": table for name, table in self.agents.items()}
        return agents | {f'projects."{path}"': table for path, table in self.projects.items()}

    def _with_names_checked(self) -> Self:
        for path in self.projects:
            if "\0" in path or not os.path.isabs(os.path.expanduser(path)):
                raise ValueError(f'projects."{path}": give the whole path of a folder, starting with / or ~/')
        for place, kind, names, known in self._references():
            for name in names:
                if name is not None and name not in known:
                    raise ValueError(f"{place}: {unknown(kind, name, known)}")
        for name, tool in self.tools.items():
            if not re.fullmatch(TOOL_NAME, name):
                raise ValueError(f"tools.{name}: {TOOL_NAME_RULE}")
            if not (tool.command or tool.function or name in BUILT_IN):
                raise ValueError(f"tools.{name}: needs a command or a function")
        for name in {name for agent in self.agent_tables.values() for name in agent.agents}:
            if not re.fullmatch(TOOL_NAME, AGENT_PREFIX + name):
                raise ValueError(
                    f"agents.{name}: it is offered as {AGENT_PREFIX}{name}, and {TOOL_NAME_RULE}"
                )
        return self

    def _references(self) -> Iterator[tuple[str, str, Sequence[str | None], Collection[str]]]:
        """Yields each key that holds names, the kind of thing that they name, the names, and the valid ones."""
        tools = {*self.tools, *BUILT_IN}
        yield "default_agent", "agent", [self.default_agent], self.agents
        for name, members in self.toolsets.items():
            yield f"toolsets.{name}", "tool", members, tools
        for name, tool in self.tools.items():
            yield f"tools.{name}.runner", "runner", [tool.runner], self.runners
        for place, agent in self.agent_tables.items():
            yield f"{place}.tools", "tool", agent.tools, tools
            yield f"{place}.toolsets", "toolset", agent.toolsets, self.toolsets
            yield f"{place}.agents", "agent", agent.agents, self.agents
            yield f"{place}.mcp", "MCP server", agent.mcp, self.mcp
            yield f"{place}.runner", "runner", [agent.runner], self.runners

    @property
    def own_tables(self) -> dict[str, AgentConfig]:
        """The configured agents as they were written, or else the built-in one."""
        return self.agents or {DEFAULT_AGENT: _BUILT_IN_AGENT}

    @property
    def all_agents(self) -> dict[str, AgentConfig]:
        """The same agents, with what they inherit through `extends`."""
        return {name: agent.with_inherited() for name, agent in self.own_tables.items()}

    def agent(self, name: str | None, path: Path) -> AgentConfig:
        """Returns an agent's table, by default that of the default agent. `path` is named in the error."""
        name = name or self.default_agent_name
        if name not in self.own_tables:
            raise UsageError(f"{path}: {unknown('agent', name, self.own_tables)}")
        return self.own_tables[name].with_inherited()

    @property
    def default_agent_name(self) -> str:
        return self.default_agent or next(iter(self.own_tables))


def load_config(flag: Path | None = None) -> tuple[Config, Path]:
    path = config_path(flag)
    if not path.exists():
        if named_config(flag):
            raise UsageError(f"{path}: no such config; `agentcli init` writes one there")
        return Config.model_construct(), path
    try:
        return Config.parse(tomllib.loads(read_text(path)), str(path)), path
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
