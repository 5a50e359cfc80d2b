"""The argument of beforeToolCall and afterToolCall."""

from dataclasses import dataclass
from typing import Any

from pydantic.alias_generators import to_camel

from agentcli.core.launch import field_values
from agentcli.core.messages import Json


@dataclass(frozen=True, kw_only=True)
class HookCall:
    """What a hook is told. `output` and `error` are only set after the call."""

    tool_name: str
    tool_call_id: str
    input: Json
    request_context: Json
    agent_id: str
    thread_id: str | None
    run_id: str
    output: Any = None
    error: str | None = None

    def dump(self) -> Json:
        return {to_camel(name): value for name, value in field_values(self).items()}
