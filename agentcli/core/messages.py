"""A conversation, in the one form that is stored and that every provider translates."""

import json
import os
import re
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, get_args

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
_ROLES = get_args(Role)
JOB_RESULTS = "job-results"  # the `kind` of a message that delivers them
EVENT = "event"  # the `kind` of a message that was sent from outside, and is not the user's word
FinishReason = Literal["stop", "tool-calls", "length", "content-filter", "error", "aborted"]


def new_id() -> str:
    return os.urandom(6).hex()


def timestamp(seconds: float | None = None) -> str:
    """Formats a time, by default now, as ISO 8601 in UTC, to the millisecond."""
    seconds = time.time() if seconds is None else seconds
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{int(seconds % 1 * 1000):03}Z"


def to_json(value: object) -> str:
    """Encodes JSON as one compact line, with text left readable for `grep`. NaN and infinity become null."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))


def check_fields(data: Any, kinds: Mapping[str, Any]) -> None:
    """Raises `TypeError`, naming the key, unless each value is of its type. A missing one counts as None."""
    if not isinstance(data, dict):
        raise TypeError(f"{to_json(data)[:40]} is not an object")
    for key, kind in kinds.items():
        if not isinstance(data.get(key), kind):
            raise TypeError(
                f"{key} cannot be {to_json(data[key])[:40]}" if key in data else f"{key} is missing"
            )


def check_times(data: Json, *keys: str) -> None:
    """Raises `TypeError`, naming the key, for a number of seconds that `timestamp` could not show."""
    for key in keys:
        if data.get(key) is not None and not 0 <= data[key] < 1e11:
            raise TypeError(f"{key} cannot be {data[key]}")


def encode(text: str) -> bytes:
    """Encodes text as UTF-8. A lone surrogate, which JSON and `argv` can both carry, becomes a question mark."""
    return text.encode(errors="replace")


def as_text(result: object) -> str:
    """Returns a tool's result as the text that a model reads."""
    return result if isinstance(result, str) else to_json(result)


def fenced(text: str) -> str:
    """Puts text in a Markdown fence that it cannot close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence, text.removesuffix("\n"), fence])


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str, allow_nan=False)


@dataclass
class Text:
    """Words that the user or the model wrote."""

    type: ClassVar = "text"
    text: str
    native: Json | None = None  # the provider's own extras (signatures, ids), replayed only to it


@dataclass
class Reasoning:
    """What the model thought before it answered."""

    type: ClassVar = "reasoning"
    text: str
    native: Json | None = None


@dataclass
class File:
    """An attachment of any kind. It is held whole, so that it outlasts the original."""

    type: ClassVar = "file"
    name: str
    media_type: str
    data: str = field(repr=False)  # base64

    @classmethod
    def of(cls, name: str, media_type: str, content: bytes) -> Self:
        return cls(name, media_type, b2a_base64(content, newline=False).decode())

    @property
    def content(self) -> bytes:
        return a2b_base64(self.data)

    @property
    def is_text(self) -> bool:
        return self.media_type.startswith("text/")

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"

    def as_text(self) -> str:
        """Describes the file to a model that takes only text."""
        if self.is_text:
            return f"{self.name}:\n{fenced(self.content.decode(errors='replace'))}"
        return f"[The attachment {self.name} ({self.media_type}) cannot be shown to you.]"


@dataclass
class ToolCall:
    """The model's request to run a tool."""

    type: ClassVar = "tool-call"
    id: str
    name: str
    args: Json
    native: Json | None = None
    malformed: str | None = None  # what is wrong, when the arguments were no JSON object

    def describe(self) -> Json:
        return {"toolCallId": self.id, "toolName": self.name, "args": self.args}


@dataclass
class ToolResult:
    """The answer to the call with the same id."""

    type: ClassVar = "tool-result"
    id: str
    name: str
    result: Any
    failed: bool = False


Part = Text | Reasoning | File | ToolCall | ToolResult
_PARTS: dict[str, type[Part]] = {kind.type: kind for kind in get_args(Part)}

# What stored data must hold, since a person may have edited it.
_PART_FIELDS: dict[str, Json] = {
    "text": {"text": str, "native": dict | None},
    "reasoning": {"text": str, "native": dict | None},
    "file": {"name": str, "media_type": str, "data": str},
    "tool-call": {"id": str | int, "name": str, "args": dict, "native": dict | None, "malformed": str | None},
    "tool-result": {"id": str | int, "name": str},
}
_MESSAGE_FIELDS: Json = {"id": str, "createdAt": str, "role": str, "parts": list}
_MESSAGE_FIELDS |= dict.fromkeys(["kind", "agent", "model", "finish"], str | None)
_USAGE_FIELDS: Json = {
    "cost": int | float | None,
    "cacheWriteTokens": int | None,
    "cacheWrite1hTokens": int | None,
}
_USAGE_FIELDS |= dict.fromkeys(
    ["inputTokens", "outputTokens", "reasoningTokens", "cachedInputTokens"], int | float
)


@dataclass(frozen=True)
class Usage:
    """Token counts. Input includes cached tokens, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cached_input_tokens: int = 0
    cost: float | None = None  # dollars, for the requests whose price is known
    cache_write_tokens: int = 0  # input that was written to the cache, which has a price of its own
    cost_is_estimate: bool = False
    cache_write_1h_tokens: int = 0  # the part of the cache writes that is kept for an hour, at a higher price

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            round(sum(costs), 10) if costs else None,
            self.cache_write_tokens + other.cache_write_tokens,
            self.cost_is_estimate or other.cost_is_estimate,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
        )

    def __sub__(self, part: "Usage") -> "Usage":
        """What is left without a part of it. Nothing goes below zero."""
        return Usage(
            max(0, self.input_tokens - part.input_tokens),
            max(0, self.output_tokens - part.output_tokens),
            max(0, self.reasoning_tokens - part.reasoning_tokens),
            max(0, self.cached_input_tokens - part.cached_input_tokens),
            max(0, round((self.cost or 0) - (part.cost or 0), 10)) or None,
            max(0, self.cache_write_tokens - part.cache_write_tokens),
            cache_write_1h_tokens=max(0, self.cache_write_1h_tokens - part.cache_write_1h_tokens),
        )

    def dump(self) -> Json:
        rare = {
            "cacheWriteTokens": self.cache_write_tokens,
            "cacheWrite1hTokens": self.cache_write_1h_tokens,
            "costIsEstimate": self.cost_is_estimate,
        }
        counts = {
            "inputTokens": self.input_tokens,
            "outputTokens": self.output_tokens,
            "totalTokens": self.total_tokens,
            "reasoningTokens": self.reasoning_tokens,
            "cachedInputTokens": self.cached_input_tokens,
        }
        cost = {} if self.cost is None else {"cost": self.cost}
        return counts | cost | {key: value for key, value in rare.items() if value}

    @classmethod
    def load(cls, data: Json) -> Self:
        check_fields(data, _USAGE_FIELDS)
        return cls(
            data["inputTokens"],
            data["outputTokens"],
            data["reasoningTokens"],
            data["cachedInputTokens"],
            data.get("cost"),
            data.get("cacheWriteTokens") or 0,
            data.get("costIsEstimate", False),
            data.get("cacheWrite1hTokens") or 0,
        )


@dataclass
class Message:
    """One entry of a conversation."""

    role: Role
    parts: list[Part]
    id: str = field(default_factory=new_id)
    created_at: str = field(default_factory=timestamp)
    kind: str | None = None  # marks a user-role message that no person wrote, such as "job-results"
    agent: str | None = None
    model: str | None = None  # PROVIDER/NAME of the model that wrote it
    finish: FinishReason | None = None
    usage: Usage | None = None
    metadata: Json = field(default_factory=dict)

    @classmethod
    def user(cls, text: str, kind: str | None = None) -> Self:
        return cls("user", [Text(text)], kind=kind)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def files(self) -> list[File]:
        return [part for part in self.parts if isinstance(part, File)]

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def results(self) -> list[ToolResult]:
        return [part for part in self.parts if isinstance(part, ToolResult)]

    def dump(self) -> Json:
        optional = {
            "kind": self.kind,
            "agent": self.agent,
            "model": self.model,
            "finish": self.finish,
            "usage": self.usage and self.usage.dump(),
            "metadata": self.metadata,
        }
        return {
            "id": self.id,
            "createdAt": self.created_at,
            "role": self.role,
            "parts": [_dump_part(part) for part in self.parts],
        } | {key: value for key, value in optional.items() if value}

    @classmethod
    def load(cls, data: Json) -> Self:
        """Raises `TypeError` if a field is missing, unknown or of the wrong type."""
        check_fields(data, _MESSAGE_FIELDS | {"metadata": dict} if "metadata" in data else _MESSAGE_FIELDS)
        if data["role"] not in _ROLES:
            raise TypeError(f"unknown role {data['role'][:40]!r}")
        return cls(
            role=data["role"],
            parts=[_load_part(part) for part in data["parts"]],
            id=data["id"],
            created_at=data["createdAt"],
            kind=data.get("kind"),
            agent=data.get("agent"),
            model=data.get("model"),
            finish=data.get("finish"),
            usage=Usage.load(data["usage"]) if "usage" in data else None,
            metadata=data.get("metadata", {}),
        )


def _dump_part(part: Part) -> Json:
    values = ((spec, getattr(part, spec.name)) for spec in fields(part))
    return {"type": part.type} | {spec.name: value for spec, value in values if value is not spec.default}


def _load_part(data: Json) -> Part:
    check_fields(data, {"type": str})
    if (kind := data["type"]) not in _PARTS:
        raise TypeError(f"unknown part type {kind[:40]!r}")
    check_fields(data, _PART_FIELDS.get(kind, {}))
    values = {key: value for key, value in data.items() if key != "type"}
    if stray := values.keys() - _PARTS[kind].__dataclass_fields__.keys():
        raise TypeError(f"unknown key {min(stray)[:40]!r} in a {kind} part")
    return _PARTS[kind](**values)


def open_calls(messages: list[Message]) -> list[ToolCall]:
    """Returns the calls at the end of a conversation that still lack a result."""
    answered: set[str] = set()
    for message in reversed(messages):
        if message.role != "tool":
            return [call for call in message.calls if call.id not in answered]
        answered.update(result.id for result in message.results)
    return []
