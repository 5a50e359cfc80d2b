"""The interface that each wire protocol implements, and the helpers that they share."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, Literal, Protocol

import pydantic_core

from agentcli.config.providers import ModelSettings
from agentcli.core.events import Notice, SourceFound
from agentcli.core.messages import (
    File,
    Json,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    as_text,
    encode,
    new_id,
)
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.limits import check_part_count
from agentcli.providers.model import CallStart, Event, Request, SearchPart, ToolSpec

NO_SIGNATURE = "skip_thought_signature_validator"  # Google's placeholder, for a call that Gemini did not make
THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24000, "max": 24000}

SEARCH_KEY = "search"  # a search is stored as reasoning with no text, and this key in its provider data

Post = tuple[str, Json]  # a URL and a body
EarlyStop = Literal["length", "content-filter"]


def decode(data: str) -> Any:
    try:
        return pydantic_core.from_json(data)  # three times as fast as json.loads
    except ValueError:  # some servers send a raw control character, or half of a surrogate pair
        return json.loads(data, strict=False)


class Reader(ABC):
    """Turns one response's SSE events into model events."""

    def __init__(self, request: Request, endpoint: Endpoint) -> None:
        self.complete = False  # a terminal marker was seen, though usage or an error may still follow
        self.closed = False  # no more events will follow
        self.stopped_early: EarlyStop | None = None
        self.filled_context = False  # it stopped early because the window is full
        self.has_calls = False
        self.usage = Usage()
        self.cache_writes = 0  # input tokens written to the cache, which have their own price
        self.paused_answer: Sequence[Json] = ()  # set if the provider waits to be asked for the rest
        self._parts = 0
        self._shown: set[Notice | SourceFound] = set()
        self._used_ids = {call.id for message in request.messages for call in message.calls}

    @abstractmethod
    def read(self, event: Json, out: list[Event], /) -> None:
        """Appends the model events for one SSE event to `out`. Raises `Failure` if the answer failed."""

    def done(self) -> None:
        """Handles the [DONE] marker, which gateways add to any protocol."""
        self.closed = True

    def flush(self, out: list[Event]) -> None:  # noqa: B027 - most readers buffer nothing
        """Appends any buffered events, once the stream is complete."""

    def start_call(self, server_id: object, name: object, out: list[Event]) -> str:
        """Starts a call and returns its unique id. Some servers send no ids, or reuse them in every response."""
        usable = isinstance(server_id, str) and server_id and server_id not in self._used_ids
        out.append(call := CallStart(str(server_id) if usable else new_id()[:9], require_str(name)))
        self._used_ids.add(call.id)
        self.has_calls = True
        return call.id

    def count_part(self) -> None:
        """Counts something that the reader holds on to, such as a call, against the limit for one answer."""
        self._parts += 1
        check_part_count(self._parts)

    def keep_search(self, part: Json, out: list[Event]) -> None:
        out.append(SearchPart({SEARCH_KEY: part}))

    def show_search(self, query: object, out: list[Event]) -> None:
        self._show_once(Notice("info", f"searched the web: {_one_line(query)}".removesuffix(": ")), out)

    def show_source(self, url: object, title: object, out: list[Event]) -> None:
        if isinstance(url, str) and re.match("https?://", url) and url.isprintable():
            # Gemini leaves spaces in its links to Google's search, where a terminal would end the link.
            self._show_once(SourceFound(url.replace(" ", "%20"), _one_line(title)), out)

    def _show_once(self, event: Notice | SourceFound, out: list[Event]) -> None:
        if event not in self._shown:
            self.count_part()
            self._shown.add(event)
            out.append(event)


def _one_line(text: object) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text or "")[:300]).split())


class ProtocolModule(Protocol):
    """What a protocol's module defines. Requests have already been through `fitting` and `history`."""

    Reader: type[Reader]

    def build_request(self, request: Request, endpoint: Endpoint, options: Json, warnings: list[str]) -> Post:
        """Builds the HTTP request. `options` are the user's extra body fields, in snake_case."""


def map_settings(settings: ModelSettings, warnings: list[str], **renamed: str | None) -> Json:
    """Returns the settings that are set, as body fields. One renamed to None is dropped with a warning."""
    chosen = {name: value for name, value in settings if value is not None and value != []}
    warnings += [f"has no {name}; it was not sent" for name in chosen if not renamed.get(name, name)]
    return {field: value for name, value in chosen.items() if (field := renamed.get(name, name))}


def declare_tool(tool: ToolSpec, schema_field: str = "parameters") -> Json:
    return {"name": tool.name, "description": tool.description, schema_field: tool.parameters}


def merge_patch(body: Json, patch: Json) -> Json:
    """Applies a JSON Merge Patch: objects merge, null removes, and anything else replaces."""
    result = dict(body)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merge_patch(result[key], value)
        else:
            result[key] = value
    return result


def move_keys(values: Json, **paths: str) -> Json:
    """Returns `values` with each named key moved to a path such as "reasoning.effort"."""
    result = {key: value for key, value in values.items() if key not in paths}
    for key in values.keys() & paths.keys():
        outer, _, inner = paths[key].partition(".")
        siblings = result[outer] if isinstance(result.get(outer), dict) else {}
        result[outer] = siblings | {inner: values[key]} if inner else values[key]
    return result


def non_empty(**values: Any) -> Json:
    return {key: value for key, value in values.items() if value}


def native(part: Text | Reasoning | ToolCall, key: str) -> Any:
    return (part.native or {}).get(key)


def search_of(part: Part) -> Json | None:
    """Returns the provider's record of a search or of its result, if that is what the part holds."""
    return native(part, SEARCH_KEY) if isinstance(part, Reasoning) else None


def split_spans(text: str, spans: Iterable[Sequence[Any]] | None) -> Iterator[tuple[str, Any]]:
    """Splits text at its `[start, end, value]` spans. What lies between them comes with the value None."""
    position = 0
    for start, end, value in spans or ():
        if between := text[position:start]:
            yield between, None
        yield text[start:end], value
        position = end
    if rest := text[position:]:
        yield rest, None


def gateway_cache_control(endpoint: Endpoint) -> Json:
    """Returns the field that makes a gateway cache a prompt for Claude, where one is needed."""
    is_needed = endpoint.quirks.forwards_cache_control and endpoint.quirks.needs_cache_control
    return {"cache_control": {"type": "ephemeral"}} if is_needed else {}


def cache_key(request: Request, endpoint: Endpoint) -> Json:
    """Returns the field that leads a thread's requests to one cache. It is a hash, as a thread's id is private."""
    if not (request.thread_id and endpoint.quirks.takes_cache_key):
        return {}
    return {"prompt_cache_key": sha256(encode(request.thread_id)).hexdigest()[:32]}


def cached_text(text: str, marker: Json) -> list[Json]:
    """Returns text as content that ends with a cache breakpoint."""
    return [{"type": "text", "text": text, "cache_control": marker}]


def content_parts(message: Message) -> list[Text | File]:
    """Returns a message's text and file parts, without blank text, which several providers reject."""
    return [p for p in message.parts if isinstance(p, File) or (isinstance(p, Text) and p.text.strip())]


def result_text(result: ToolResult) -> str:
    return f"{'Error: ' if result.failed else ''}{as_text(result.result)}" or "(no output)"


def merge_turns(turns: Iterable[tuple[str, list[Any]]], key: str) -> list[Json]:
    """Builds a message for each turn, with its pieces under `key`. Consecutive turns of one role are merged."""
    joined: list[Json] = []
    for role, pieces in turns:
        if joined and joined[-1]["role"] == role:
            joined[-1][key] += pieces
        else:
            joined.append({"role": role, key: pieces})
    return joined


def require_str(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def tokens(usage: Json, *path: str) -> int:
    """Returns the token count at `path`, or 0 if any step of the path is missing or null."""
    value: Any = usage
    for key in path:
        value = (value or {}).get(key)
    return int(value or 0)


def reported_cost(usage: Json) -> float | None:
    """Returns the reported cost in dollars. OpenRouter sends dollars, and xAI ten-billionths of a dollar."""
    cost = _amount(usage.get("cost"))
    if (
        usage.get("is_byok") is True
    ):  # the user's own account pays the vendor, and `cost` is only OpenRouter's fee
        upstream = _amount((usage.get("cost_details") or {}).get("upstream_inference_cost"))
        return None if upstream is None else round((cost or 0) + upstream, 10)
    if cost is None and (ticks := _amount(usage.get("cost_in_usd_ticks"))) is not None:
        return ticks / 1e10
    return cost


def _amount(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
