"""A run's settings, declared once: an agent's config sets them, and flags or Python override them."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator

from agentcli.config.base import Duration, Table
from agentcli.config.memory import MemoryOptions
from agentcli.config.providers import Headers, ModelSettings
from agentcli.config.rules import RuleText, joined_allow, joined_deny
from agentcli.config.telemetry import TelemetryOptions
from agentcli.config.tools import BUILT_IN, Command, FunctionReference, HookConfig, Policy

_BUILT_IN_DEFAULTS: dict[str, Any] = {"max_steps": 200, "project_context": True}


def _document(value: object) -> object:
    if isinstance(value, str | list | dict):
        return value
    raise ValueError(f"should be the path of a JSON file, or its content, not {value!r}")


def _shell_line(line: str) -> str:
    # An empty one, as from an unset variable, would let a run exit 0 with nothing checked.
    if not line.strip():
        raise ValueError("should be a shell line, and not empty; `true` always passes")
    return line


# JSON, or in a config the path of a file that holds it.
Document = Annotated[Any, PlainValidator(_document)]


class Settings(Table):
    never_merged = ("context", "output_schema", "client_tools")
    joined: ClassVar = {"allow": joined_allow, "deny": joined_deny}

    model: str | None = None
    base_url: str | None = None
    fallback_models: list[str] = []
    headers: Headers = {}
    provider_options: dict[str, dict[str, Any]] = {}
    instructions: str = ""
    project_context: bool = False
    context: Document = None
    thread: str | None = None
    here: bool = False  # in Python, a call with no thread takes this project's latest
    anywhere: bool = False  # the latest thread may be another project's
    resource: str | None = None
    title: str | None = None
    metadata: dict[str, Any] | None = None
    save_per_step: bool = False
    memory: MemoryOptions = MemoryOptions.model_construct()
    context_tokens: int | None = Field(None, gt=0)
    model_settings: ModelSettings = ModelSettings.model_construct()
    toolsets: list[str] = []
    web_search: bool = False
    client_tools: Document = None
    hooks: HookConfig = HookConfig.model_construct()
    output_schema: Document = Field(None, alias="schema")
    output_processors: list[FunctionReference] = []
    tool_choice: str = "auto"
    max_steps: int = Field(20, gt=0)
    max_turns: int = Field(50, gt=0)
    max_retries: int = Field(2, ge=0)
    until_idle: bool = False
    max_idle: Duration = 300
    timeout: Duration = float("inf")
    max_total_tokens: int | None = Field(None, gt=0)
    max_cost: float | None = Field(None, gt=0, allow_inf_nan=False)  # dollars
    check: Annotated[str, AfterValidator(_shell_line)] | None = None  # it must pass before a run is done
    no_check: bool = False  # drops the config's check, and the one that a thread has kept
    max_checks: int = Field(5, gt=0)
    check_in_sandbox: bool = False  # even without `auto`
    fail_on_job_error: bool = False
    on_idle: Command | None = None
    allow: list[RuleText] = []  # rules for the calls that need no approval; "*" is all
    deny: list[RuleText] = []
    no_deny: bool = False  # drops the rules that a thread has kept; the config's stay
    plan: bool = False  # look and propose, and change nothing
    auto: bool = False
    no_auto: bool = False  # turns `auto` off, and takes away the sandbox that a thread has kept
    worktree: bool = False
    land: bool = False  # the work goes onto the branch that it started from, once the check passes there
    setup: Annotated[str, AfterValidator(_shell_line)] | None = None  # it runs once in a new worktree
    run_id: str | None = None
    telemetry: TelemetryOptions = TelemetryOptions.model_construct()
    request_context: dict[str, Any] = {}

    @property
    def storable_base_url(self) -> str | None:
        """The base URL without the password that it may hold."""
        return self.base_url and re.sub(r"//[^/]*@", "//", self.base_url, count=1)


class AgentConfig(Settings, Policy):
    """An `[agents.NAME]` table, or a `[projects."PATH"]` table that lies over one."""

    description: str = ""
    extends: Literal["default"] | None = None
    instructions_file: str | None = None
    tools: list[str] = []
    agents: list[str] = []
    mcp: list[str] = []
    job_tools: bool = True

    def with_inherited(self) -> Self:
        """Adds the built-in agent's tools and defaults, if this one extends it. They do not count as set."""
        if self.extends is None:
            return self
        own = {key: getattr(self, key) for key in self.model_fields_set}
        values = _BUILT_IN_DEFAULTS | own | {"tools": list(dict.fromkeys([*BUILT_IN, *self.tools]))}
        return self.model_construct(set(own), **values)

    @property
    def sub_agent_policy(self) -> Policy:
        """How it runs as another agent's tool. Its `max_retries` counts model requests, so the job is not retried."""
        keys = self.model_fields_set & set(Policy.model_fields) - {"max_retries"}
        return Policy.model_construct(**{key: getattr(self, key) for key in keys})
