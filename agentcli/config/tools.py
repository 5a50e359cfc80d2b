"""The `[tools.NAME]` and `[jobs]` tables."""

import re
from math import prod
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from agentcli.config.base import Duration, Table
from agentcli.core.patterns import check_alternatives

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
TOOL_NAME = r"[a-zA-Z0-9_-]{1,64}"
TOOL_NAME_RULE = "providers accept only up to 64 letters, digits, _ and - as a name"
AGENT_PREFIX = "agent-"
BUILT_IN = (
    "shell",
    "read_file",
    "write_file",
    "edit_file",
    "grep",
    "glob",
    "web_fetch",
    "wake_me",
    "ask_user",
    "explore",
)
_LONGEST_PATTERN = 10_000
_LONGEST_UNROLLED_PATTERN = 200_000
_SHELLS = {"sh", "bash", "zsh", "dash", "ash", "ksh", "fish", "csh", "tcsh"}

Background = bool | Literal["optional", "auto"]
Command = Annotated[list[str], Field(min_length=1)]


def _background(value: object) -> object:
    if isinstance(value, bool) or value in ("optional", "auto"):
        return value
    raise ValueError(f'should be true, false, "optional" or "auto", not {value!r}')


def _function_reference(text: str) -> str:
    if not re.fullmatch(r".+:\w+", text):
        raise ValueError(f'write "package.module:name" or "file.py:name", not {text!r}')
    return text


FunctionReference = Annotated[str, AfterValidator(_function_reference)]


def wake_pattern(pattern: str) -> str:
    """Returns a pattern for `wake_on`, or raises `ValueError`."""
    if len(pattern) > _LONGEST_PATTERN:
        raise ValueError(f"a pattern may have {_LONGEST_PATTERN:,} characters at most")
    check_alternatives(pattern)
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    # Compiling has no timeout, and writes out each required repeat. This takes all repeated groups to be nested.
    repeats = re.findall(r"(\)?)(?:\+|\{(\d{1,12}))", re.sub(r"\s", "", pattern))
    size = len(pattern) + sum(int(count or 1) for group, count in repeats if not group)
    if size * prod(int(count or 1) + 1 for group, count in repeats if group) > _LONGEST_UNROLLED_PATTERN:
        raise ValueError("the pattern repeats too much; use smaller counts and fewer repeated groups")
    return pattern


class Policy(Table):
    """How the calls of a tool or a sub-agent are run."""

    background: Annotated[Background, PlainValidator(_background)] = False
    timeout: Duration = Field(3600, gt=0)
    max_retries: int = Field(0, ge=0)
    approval: bool = False
    wake_on: Annotated[str, AfterValidator(wake_pattern)] | None = None
    wait: bool = True
    runner: str | None = None

    @property
    def seconds(self) -> float:
        """The timeout of one attempt. A tool with `wait = false` has none unless it is given one."""
        return self.timeout if self.wait or "timeout" in self.model_fields_set else float("inf")


class ToolConfig(Policy):
    """A `[tools.NAME]` table. With neither a command nor a function, it adjusts the built-in tool of its name."""

    description: str = ""
    command: Command | None = None
    function: FunctionReference | None = None
    parameters: dict[str, dict[str, Any]] = {}
    pass_env: list[str] = []  # provider keys that this tool may see
    sandbox: bool = True  # whether a command runs in the sandbox of a thread that has one

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if self.command and self.function:
            raise ValueError("give a command or a function, not both")
        if self.parameters and not self.command:
            raise ValueError("parameters: only a command takes these; a function's come from its signature")
        if "sandbox" in self.model_fields_set and not self.command:
            raise ValueError("sandbox: only a command takes this")
        for name in PLACEHOLDER.findall(_shell_script(self.command or [])):
            if name in self.parameters:
                raise ValueError(
                    f"command: {{{name}}} is inside a shell script, where the model's text would run as code. "
                    f"""Pass it as an argument: ["sh", "-c", 'echo "$1"', "sh", "{{{name}}}"]"""
                )
        return self


def _shell_script(command: list[str]) -> str:
    """Finds the script of `sh -c SCRIPT`, also behind a wrapper such as `env` or `timeout`."""
    words = iter(command)
    if any(PurePath(word).name in _SHELLS for word in words) and any(
        re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", word) for word in words
    ):
        return next((word for word in words if not re.fullmatch(r"[-+][\w-]*|pipefail", word)), "")
    return ""


def _hook(value: object) -> object:
    if isinstance(value, str):
        return _function_reference(value)
    if isinstance(value, list) and value and all(isinstance(word, str) for word in value):
        return value
    raise ValueError(f'should be a command, such as ["./policy.sh"], or "file.py:name", not {value!r}')


class HookConfig(Table):
    before_tool_call: Annotated[list[str] | str | None, PlainValidator(_hook)] = None
    after_tool_call: Annotated[list[str] | str | None, PlainValidator(_hook)] = None


class JobLimits(Table):
    global_concurrency: int = Field(10, gt=0)
    per_agent_concurrency: int = Field(5, gt=0)
    backpressure: Literal["queue", "reject", "fallback-sync"] = "queue"
    auto_after: Duration = 10  # how long a call of an "auto" tool stays in the foreground
    max_depth: int = Field(3, gt=0)  # of sub-agents
