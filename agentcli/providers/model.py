"""The `Model` interface: the request that the loop sends, and the events that stream back."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from agentcli.config.providers import ModelSettings
from agentcli.core import tokens
from agentcli.core.events import Notice, SourceFound
from agentcli.core.messages import FinishReason, Json, Message, Usage, to_json

MAX_ARGUMENTS = 16 << 20  # characters in one tool call


class ToolSpec(NamedTuple):
    name: str
    description: str
    parameters: Json


@dataclass(frozen=True)
class Request:
    """What a model is asked in one step, in no protocol's form."""

    messages: Sequence[Message]
    settings: ModelSettings
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    tool_choice: str = "auto"  # auto, none, required, or a tool's name
    max_retries: int = 2
    retries_through_outages: bool = (
        False  # rate limits and outages are waited out for minutes, beyond `max_retries`
    )
    web_search: bool = False
    thread_id: str | None = None
    joins_deltas: bool = False  # those of one network read may come as one
    paused_answer: Sequence[Json] = ()  # what the provider wrote before it paused, in its own form
    schema: Json | None = None  # a JSON Schema that a final answer must fit
    headers: Mapping[str, str] = field(default_factory=dict)
    provider_options: Mapping[str, Json] = field(default_factory=dict)  # by provider name

    def estimated_tokens(self) -> int:
        tools = [(tool.name, tool.description, tool.parameters) for tool in self.tools]
        return tokens.tokens(self.instructions + to_json(tools)) + tokens.tokens_of(self.messages)

    @property
    def forces_tool_call(self) -> bool:
        return bool(self.tools) and self.tool_choice not in ("auto", "none")


@dataclass
class Delta:
    """More text or reasoning. A change of kind starts a new part."""

    kind: Literal["text", "reasoning"]
    text: str


@dataclass
class PartEnd:
    """Ends the open part of this kind (or makes an empty one) and attaches provider data, such as a signature."""

    kind: Literal["text", "reasoning"]
    native: Json | None = None


@dataclass
class CallStart:
    """Starts a tool call. The id is unique in the conversation, and is generated if the server sends none."""

    id: str
    name: str


@dataclass
class CallDelta:
    """More of a call's JSON arguments, or its provider data. Deltas of parallel calls may interleave."""

    id: str
    arguments: str
    native: Json | None = None


@dataclass
class SearchPart:
    """A search that the provider ran, or its result, in the provider's own form. Only it gets this back."""

    native: Json


@dataclass
class Restart:
    """The answer broke off and starts again, so everything before this event is void."""


@dataclass
class Finish:
    """The last event of every stream that does not raise."""

    reason: FinishReason
    usage: Usage
    filled_context: bool = False  # it is cut short because the window is full, and can go on after a summary


@dataclass
class Fallback:
    """Announces that another model answers this step. It comes before any of the answer."""

    model: str  # PROVIDER/NAME


Event = (
    Delta | PartEnd | CallStart | CallDelta | SearchPart | SourceFound | Notice | Restart | Fallback | Finish
)


class Warnings:
    """Reports each of a model's warnings once, however many steps repeat it."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._given: set[str] = set()

    def fresh(self, warnings: Iterable[str]) -> list[Notice]:
        """Returns notices for the new warnings. Each completes a sentence that starts with the model's name."""
        new = [warning for warning in dict.fromkeys(warnings) if warning not in self._given]
        self._given.update(new)
        return [Notice("warning", f"{self._model} {warning}") for warning in new]


class Model(Protocol):
    @property
    def name(self) -> str:
        """PROVIDER/NAME."""

    def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        """Streams one response, with retries. Raises `ProviderError`. Closing the generator ends the request."""

    async def context_window(self, needed: float) -> int | None:
        """The most tokens that it takes, if that is known. It is not looked up if `needed` tokens surely fit."""

    async def aclose(self) -> None:
        """Frees connections. The model may be used again afterwards."""
