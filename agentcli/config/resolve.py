"""The one place where options are merged.

From the weakest to the strongest: the front end's defaults, the agent's table, the project's table, the
environment, the caller's options, and what the front end cannot work without.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, Literal, Protocol

from agentcli.config.file import Config
from agentcli.config.mcp import GivenMcpConfig
from agentcli.config.providers import ProviderConfig
from agentcli.config.settings import AgentConfig, Settings
from agentcli.core.launch import Delegation
from agentcli.core.messages import Json

Function = Callable[..., Any]
Mode = Literal["run", "attach", "session", "chat", "detached", "sub-agent", "legacy"]

_DEFAULTS: dict[Mode, Json] = {
    "detached": {"max_idle": inf},
    "sub-agent": {"max_idle": inf},  # its job's timeout is the limit
    "legacy": {"max_steps": 5},
}
_REQUIRED: dict[Mode, Json] = {
    "run": {},
    "chat": {"until_idle": True, "max_idle": inf, "timeout": inf},
    "legacy": {"until_idle": False},
}
# A later run takes over the flags of the one before, except these. Waiting and approving are each caller's own
# choice, and headers and context are never stored.
_NOT_INHERITED = {
    *("until_idle", "max_idle", "timeout", "allow", "auto", "no_auto", "no_deny", "headers", "context"),
    *("thread", "here", "anywhere", "resource", "title", "metadata", "run_id", "tool_choice"),
}
_NO_ADDRESS: Json = {"base_url": None, "headers": {}}  # these may hold a key that is meant for one provider
# Whoever chooses a private model does not expect the conversation to fall back to a vendor's.
_ELSEWHERE: Json = _NO_ADDRESS | {"fallback_models": []}


class ModelCatalog(Protocol):
    """What merging needs to know of providers, which are a layer above the config."""

    def default_model(self, providers: Mapping[str, ProviderConfig], /) -> str: ...

    def has_other_provider(
        self, name: str, home: str, providers: Mapping[str, ProviderConfig], /
    ) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class PythonOptions:
    """The options that are Python objects and not data. Each beats the setting of the same name."""

    instructions: Function | None = None
    functions: dict[str, Function] = field(default_factory=dict)
    hooks: dict[str, Function] = field(default_factory=dict)
    output_processors: list[Function] | None = None
    output_type: Any = None

    def callables(self) -> list[Function]:
        named = [self.instructions, *self.functions.values(), *self.hooks.values(), self.output_type]
        return [*filter(None, named), *(self.output_processors or ())]


@dataclass(frozen=True)
class Options:
    """What a caller asks for, from flags or from Python."""

    settings: Settings = field(default_factory=Settings.model_construct)
    python: PythonOptions = field(default_factory=PythonOptions)
    callbacks: Json = field(default_factory=dict)
    cwd: str | None = None
    mcp_servers: dict[str, GivenMcpConfig] = field(default_factory=dict)  # beside the agent's; never stored

    def overlaid(self, other: "Options") -> "Options":
        """Adds stronger options. Each replaces ours of the same name, whether as data or as a Python object."""
        old, new, given = self.python, other.python, other.settings.model_fields_set
        kept_hooks = {key: hook for key, hook in old.hooks.items() if not getattr(other.settings.hooks, key)}
        keeps_processors = new.output_processors is None and "output_processors" not in given
        python = PythonOptions(
            instructions=new.instructions or (None if "instructions" in given else old.instructions),
            functions=old.functions | new.functions,
            hooks=kept_hooks | new.hooks,
            output_processors=(old if keeps_processors else new).output_processors,
            output_type=(new if "output_schema" in given else old).output_type,
        )
        settings = _with_implied_waiting(self.settings).overlaid(_with_implied_waiting(other.settings))
        servers = self.mcp_servers | other.mcp_servers
        return Options(settings, python, self.callbacks | other.callbacks, other.cwd or self.cwd, servers)


def in_project(
    config: Config,
    name: str,
    directory: Path,
    given: Settings,
    mode: Mode,
    catalog: ModelCatalog,
    *,
    has_thread: bool,
) -> Config:
    """Lays the table of the nearest project around `directory` over an agent's, less what this run cannot use."""
    tables, agent = config.projects_around(directory), config.own_tables.get(name)
    if not (tables and agent):
        return config
    keys = set(tables[-1].model_fields_set) if mode != "sub-agent" else set()
    if not has_thread and tables[-1].worktree:
        keys -= {"worktree", "auto"}  # `auto` was meant for a worktree, and not for the user's own files
    if not has_thread or mode == "legacy" or _refuses_to_wait(agent.overlaid(tables[-1]).overlaid(given)):
        keys -= {"check"}
    project = AgentConfig.model_construct(
        None,
        **{key: getattr(tables[-1], key) for key in keys}
        | {"allow": tables[-1].allow, "deny": [rule for table in tables for rule in table.deny]},
    )
    if _moves(agent, project.model, project.base_url, config, catalog):
        agent = agent.model_copy(update=_ELSEWHERE)
    return config.with_project(name, _allowing(agent.overlaid(project), agent.allow), project)


def resolve(
    config: Config, agent: AgentConfig, given: Settings, mode: Mode, catalog: ModelCatalog
) -> Settings:
    """Returns the settings that a run goes by."""
    model = given.model or os.environ.get("AGENTCLI_MODEL") or agent.model
    if _moves(agent, model, given.base_url, config, catalog):
        agent = agent.model_copy(update=_ELSEWHERE)
    settings = agent.overlaid(_with_implied_waiting(given))
    if given.allow:
        settings = _allowing(settings, config.project.allow)
    if settings.no_check and not given.check:
        settings = settings.model_copy(update={"check": None})
    if settings.plan:
        settings = settings.model_copy(update={"check": None, "land": False})
    is_checked = settings.check and "until_idle" not in settings.model_fields_set
    return settings.model_copy(
        update=unset_defaults(settings, mode)
        | ({"until_idle": True} if is_checked else {})
        | ({"auto": False} if settings.no_auto and not given.auto else {"no_auto": False})
        | {
            "model": model or catalog.default_model(config.providers),
            "on_idle": settings.on_idle or config.on_idle,
        }
        | _REQUIRED.get(mode, {"until_idle": True})
    )


def unset_defaults(settings: Settings, mode: Mode) -> Json:
    """Returns the front end's defaults for what `settings` leaves open."""
    return {
        key: value for key, value in _DEFAULTS.get(mode, {}).items() if key not in settings.model_fields_set
    }


def for_other_model(
    given: Settings, first: str, model: str, config: Config, catalog: ModelCatalog
) -> Settings:
    """Drops the caller's address and headers if `model` is not at the provider of the `first` one."""
    return (
        given.model_copy(update=_NO_ADDRESS)
        if catalog.has_other_provider(model, first, config.providers)
        else given
    )


def for_sub_agent(
    agent: AgentConfig, delegation: Delegation, callers_model: Json, request_context: Json
) -> Settings:
    """A sub-agent adds its caller's rules to its own, and takes the hooks and the model that it lacks."""
    hooks = {key: hook for key, hook in delegation.get("hooks", {}).items() if not getattr(agent.hooks, key)}
    given = {
        "request_context": request_context,
        "allow": [*agent.allow, *delegation["allow"]],
        "deny": delegation.get("deny", []),
        "auto": agent.auto or delegation.get("auto", False),
        "plan": agent.plan or delegation.get("plan", False),
        "hooks": hooks,
    }
    return Settings.parse(given | ({"model": agent.model} if agent.model else callers_model), "sub-agent")


def inheritable(given: Settings, agent: AgentConfig, model: str | None) -> Json:
    """Returns what to store of a caller's settings, so that a later run can go on with them."""
    has_any = given.model_fields_set - _NOT_INHERITED
    stored = given.model_dump(exclude=_NOT_INHERITED, exclude_unset=True, by_alias=True) if has_any else {}
    if given.base_url:
        stored["base_url"] = given.storable_base_url
    return stored | ({} if model == agent.model else {"model": model})


def with_inherited(stored: Json, given: Settings, source: str) -> Settings:
    """Puts a caller's settings over those of an earlier run. A new model does not inherit the old address."""
    is_dropped = {"base_url": given.model, "check": given.no_check, "deny": given.no_deny}
    kept = {key: value for key, value in stored.items() if not is_dropped.get(key)}
    return Settings.parse(kept, source).overlaid(given)


def _moves(
    agent: AgentConfig, model: str | None, base_url: str | None, config: Config, catalog: ModelCatalog
) -> bool:
    """Tells whether a stronger source sends an agent's requests to another provider or server."""
    is_other = model and agent.model and catalog.has_other_provider(model, agent.model, config.providers)
    return bool(is_other) or base_url not in (None, agent.base_url)


def _allowing(table: AgentConfig, rules: list[str]) -> AgentConfig:
    return table.model_copy(update={"allow": list(dict.fromkeys([*rules, *table.allow]))}) if rules else table


def _refuses_to_wait(settings: Settings) -> bool:
    return "until_idle" in settings.model_fields_set and not settings.until_idle


def _with_implied_waiting(given: Settings) -> Settings:
    """Asking for `max_idle` or a check also asks for `until_idle`, unless the same caller says otherwise."""
    asked = given.model_fields_set
    implied = ("max_idle" in asked or given.check) and "until_idle" not in asked
    return given.model_copy(update={"until_idle": True}) if implied else given
