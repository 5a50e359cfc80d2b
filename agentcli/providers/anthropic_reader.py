"""Reads an answer in Anthropic's Messages protocol, and turns its parts back into the blocks that they were."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentcli.core.events import Notice
from agentcli.core.messages import (
    Json,
    Reasoning,
    Text,
    Usage,
    to_json,
)
from agentcli.providers import wire
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import Failure
from agentcli.providers.model import CallDelta, Delta, Event, PartEnd, Request

_EARLY_STOPS: dict[str, wire.EarlyStop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "content-filter",
}


def thinking_block(part: Reasoning) -> Json:
    if data := wire.native(part, "data"):
        return {"type": "redacted_thinking", "data": data}
    return {"type": "thinking", "thinking": part.text, "signature": wire.native(part, "signature")}


def text_blocks(part: Text) -> list[Json]:
    """Splits text back into the blocks that had citations. A blank one is refused, so it joins the last."""
    blocks: list[Json] = []
    for text, citations in wire.split_spans(part.text, wire.native(part, "cited_spans")):
        if text.strip():
            blocks.append({"type": "text", "text": text} | wire.non_empty(citations=citations))
        elif blocks:
            blocks[-1]["text"] += text
    return blocks


@dataclass
class _Block:
    start: Json
    call_id: str = ""
    text: list[str] = field(default_factory=list)  # its thinking, or its arguments as JSON
    signature: list[str] = field(default_factory=list)
    citations: list[Json] = field(default_factory=list)
    text_offset: int = 0  # where it starts in the open text


class Reader(wire.Reader):
    def __init__(self, request: Request, endpoint: Endpoint) -> None:
        super().__init__(request, endpoint)
        self._blocks: dict[int, _Block] = {}
        self._counts: Json = {}
        self._is_paused = False
        self._content = list(request.paused_answer)  # the finished blocks, to send back after a pause
        # Each cited phrase is a block of its own, but together they are one passage for the user.
        self._text: list[str] = []
        self._text_length = 0
        self._cited_spans: list[list[Any]] = []

    def read(self, event: Json, out: list[Event]) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._extend_block(self._blocks[event["index"]], event["delta"], out)
            case "content_block_start":
                self._start_block(event["index"], event["content_block"], out)
            case "content_block_stop":
                self._stop_block(event["index"], out)
            case "message_start":
                self._update_usage(event["message"].get("usage"))
                for index, block in enumerate(event["message"].get("content") or ()):
                    self._start_block(index, block, out)
                    self._stop_block(index, out)
            case "message_delta":
                self._update_usage(event.get("usage"))
                if (reason := event["delta"].get("stop_reason")) == "schema_enforcement_failed":
                    raise Failure(
                        "gave an answer that does not fit its schema", reason, "Try again.", retry=True
                    )
                if reason:
                    self.complete, self.stopped_early = True, _EARLY_STOPS.get(reason)
                    self.filled_context = reason == "model_context_window_exceeded"
                    self._is_paused = reason == "pause_turn"
            case "message_stop":
                self.complete = self.closed = True

    def flush(self, out: list[Event]) -> None:
        for index in list(self._blocks):
            self._stop_block(index, out)
        self._end_text(out)
        if self._is_paused and self.has_calls:
            self.stopped_early = None  # the calls' results make it go on
        elif self._is_paused:
            self.paused_answer = self._content
        elif not any(block.get("citations") for block in self._content):
            for block in self._content:  # nothing is cited, so the sources are what the searches found
                for found in block["content"] if isinstance(block.get("content"), list) else ():
                    self.show_source(found.get("url"), found.get("title"), out)

    def _start_block(self, index: int, start: Json, out: list[Event]) -> None:
        self._stop_block(index, out)
        self.count_part()
        if start["type"] != "text":
            self._end_text(out)
        self._blocks[index] = block = _Block(start, text_offset=self._text_length)
        if start["type"] == "tool_use":
            block.call_id = self.start_call(start.get("id"), start["name"], out)
        elif start["type"] in ("text", "thinking"):
            self._extend_block(block, start, out)
            for citation in start.get("citations") or ():
                self._extend_block(block, {"citation": citation}, out)

    def _extend_block(self, block: _Block, delta: Json, out: list[Event]) -> None:
        if text := delta.get("text"):
            out.append(Delta("text", wire.require_str(text)))
            self._text.append(text)
            self._text_length += len(text)
        if thought := delta.get("thinking"):
            out.append(Delta("reasoning", wire.require_str(thought)))
            block.text.append(thought)
        if signature := delta.get("signature"):
            block.signature.append(wire.require_str(signature))
        if citation := delta.get("citation"):
            self.count_part()
            block.citations.append(citation)
            self.show_source(citation.get("url"), citation.get("title"), out)
        if arguments := delta.get("partial_json"):
            block.text.append(wire.require_str(arguments))
            if block.call_id:  # the provider's own tools stream arguments too, but we must not run them
                out.append(CallDelta(block.call_id, arguments))

    def _stop_block(self, index: int, out: list[Event]) -> None:
        if not (block := self._blocks.pop(index, None)):
            return
        start, kind = block.start, block.start["type"]
        if kind in ("thinking", "redacted_thinking"):
            signed = wire.non_empty(signature="".join(block.signature), data=start.get("data"))
            out.append(PartEnd("reasoning", signed or None))
            if signed:
                self._content.append(thinking_block(Reasoning("".join(block.text), signed)))
        elif block.citations:
            self._cited_spans.append([block.text_offset, self._text_length, block.citations])
        elif block.call_id and not block.text and (arguments := start.get("input")):
            out.append(CallDelta(block.call_id, to_json(arguments)))
        elif kind == "server_tool_use" and start.get("name") == "web_search":
            arguments = _search_arguments("".join(block.text)) or start.get("input") or {}
            self._keep_search(start | {"input": arguments}, out)
            self.show_search(arguments.get("query"), out)
        elif kind == "web_search_tool_result":
            self._keep_search(start, out)
            if isinstance(error := start.get("content"), dict):
                out.append(Notice("warning", f"a web search failed: {error.get('error_code')!r:.100}"))

    def _keep_search(self, block: Json, out: list[Event]) -> None:
        self._content.append(block := {key: value for key, value in block.items() if value is not None})
        self.keep_search(block, out)

    def _end_text(self, out: list[Event]) -> None:
        if self._text:
            cited = wire.non_empty(cited_spans=self._cited_spans) or None
            out.append(PartEnd("text", cited))
            self._content += text_blocks(Text("".join(self._text), cited))
        self._text, self._text_length, self._cited_spans = [], 0, []

    def _update_usage(self, usage: Json | None) -> None:
        """Merges token counts. They are running totals, and a later event may leave some out."""
        self._counts |= {key: value for key, value in (usage or {}).items() if value is not None}
        count = partial(wire.tokens, self._counts)
        cached, self.cache_writes = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
        prompt = count("input_tokens") + cached + self.cache_writes
        reasoning = count("output_tokens_details", "thinking_tokens")
        self.usage = Usage(
            prompt,
            count("output_tokens"),
            reasoning,
            cached,
            wire.reported_cost(self._counts),
            cache_write_1h_tokens=min(
                count("cache_creation", "ephemeral_1h_input_tokens"), self.cache_writes
            ),
        )


def _search_arguments(text: str) -> Any:
    try:
        return wire.decode(text)
    except ValueError:  # there were none, or the answer reached its limit inside them
        return None
