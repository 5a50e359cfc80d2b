"""OpenAI's Responses protocol. Nothing is stored at the provider: history is replayed, reasoning included."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from agentcli.core.messages import File, Json, Message, Reasoning, Text, ToolCall, Usage, as_text, to_json
from agentcli.providers import schemas, wire
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import body_failure
from agentcli.providers.fitting import will_reason
from agentcli.providers.model import CallDelta, Delta, Event, PartEnd, Request
from agentcli.providers.quirks import Quirks

_UNSUPPORTED = dict.fromkeys(["top_k", "presence_penalty", "frequency_penalty", "stop_sequences", "seed"])
_DELTAS = {  # maps each delta event to the type of item that it extends
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_KINDS: dict[str, Literal["text", "reasoning"]] = {"message": "text", "reasoning": "reasoning"}
_FINAL_EVENTS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}


def build_request(request: Request, endpoint: Endpoint, options: Json, warnings: list[str]) -> wire.Post:
    items = [item for message in request.messages for item in _convert_message(message)]
    body: Json = {"model": endpoint.model, "stream": True, "store": False, "input": items}
    body |= wire.non_empty(instructions=request.instructions) | _tools(request, endpoint.quirks)
    body |= wire.gateway_cache_control(endpoint) | wire.cache_key(request, endpoint)
    settings = wire.map_settings(request.settings, warnings, max_tokens="max_output_tokens", **_UNSUPPORTED)
    body |= wire.move_keys(settings, reasoning_effort="reasoning.effort")
    if will_reason(request, endpoint.quirks):
        body["include"] = ["reasoning.encrypted_content"]
        if "reasoning" in body:
            body["reasoning"]["summary"] = "auto"  # otherwise no reasoning text is streamed
    if request.schema is not None:
        body["text"] = {"format": {"type": "json_schema"} | schemas.for_openai(request.schema)}
    options = wire.move_keys(options, reasoning_summary="reasoning.summary", text_verbosity="text.verbosity")
    return endpoint.url("/responses"), wire.merge_patch(body, options)


def _convert_message(message: Message) -> Iterator[Json]:
    if message.role == "tool":
        [result] = message.results
        text = wire.result_text(result)
        output = [_input_part(Text(text)), *map(_input_part, message.files)] if message.files else text
        yield {"type": "function_call_output", "call_id": result.id, "output": output}
    elif message.role == "assistant":
        yield from _assistant_items(message)
    elif message.files:
        yield {"role": message.role, "content": [_input_part(part) for part in wire.content_parts(message)]}
    else:
        yield {"role": message.role, "content": message.text}


def _input_part(part: Text | File) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.is_image:
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    return {"type": "input_file", "filename": part.name, "file_data": part.url}


def _assistant_items(message: Message) -> Iterator[Json]:
    thoughts = [wire.native(part, "item") for part in message.parts if isinstance(part, Reasoning)]
    # Reasoning without content cannot be sent back, since the provider stores nothing to look up by id.
    # When it is left out, the provider also rejects the ids of the items that followed it.
    replayable = all(item.get("encrypted_content") or item.get("content") for item in thoughts if item)
    for part in message.parts:
        if isinstance(part, Reasoning) and replayable and (item := wire.native(part, "item")):
            yield {key: value for key, value in item.items() if key != "status" and value is not None}
        elif replayable and (search := wire.search_of(part)):
            yield search
        elif isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": to_json(part.args)}
            item_id = replayable and wire.native(part, "item_id")
            yield {"type": "function_call"} | call | wire.non_empty(id=item_id)
        elif isinstance(part, Text) and part.text:
            phase = wire.non_empty(phase=wire.native(part, "phase"))
            sent = {"role": "assistant", "content": part.text} | phase
            if replayable and (item_id := wire.native(part, "item_id")):
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                sent |= {"type": "message", "id": item_id, "status": "completed", "content": content}
            yield sent


def _tools(request: Request, quirks: Quirks) -> Json:
    # Strict is the default here, and it would make every optional parameter a required one.
    tools = [{"type": "function"} | wire.declare_tool(tool) | {"strict": False} for tool in request.tools]
    tools += [{"type": quirks.search_tool or "web_search"}] if request.web_search else []
    choices = {"auto": None, "none": "none", "required": "required"}
    choice = choices.get(request.tool_choice, {"type": "function", "name": request.tool_choice})
    return wire.non_empty(tools=tools, tool_choice=choice)


@dataclass
class _Item:
    type: str
    id: str | None
    index: int | None
    native: Json
    call_id: str = ""
    streamed: bool = False  # some servers send an item's content only when it is done
    sealed: bool = False
    done: bool = False


class Reader(wire.Reader):
    def __init__(self, request: Request, endpoint: Endpoint) -> None:
        super().__init__(request, endpoint)
        self._items: list[_Item] = []
        self._found: list[Json] = []  # the pages that searches found, shown only if the answer cites none
        self._has_citations = False

    def read(self, event: Json, out: list[Event]) -> None:
        kind, index = event.get("type"), event.get("output_index")
        if kind in _DELTAS:
            item = self._find_item(_DELTAS[kind], event.get("item_id"), index)
            if item is None and _DELTAS[kind] != "function_call":  # a call cannot start without its name
                item = self._add_item({"type": _DELTAS[kind], "id": event.get("item_id")}, index, out)
            if item:
                self._extend(item, wire.require_str(event["delta"]), out)
        elif kind == "response.output_item.added":
            self._add_item(event["item"], index, out)
        elif kind == "response.output_item.done":
            self._finish_item(event["item"], index, out)
        elif kind == "response.function_call_arguments.done":
            item = self._find_item("function_call", event.get("item_id"), index)
            if item and not item.streamed:
                self._extend(item, as_text(event.get("arguments") or ""), out)
        elif kind == "response.output_text.annotation.added":
            self._cite(event.get("annotation") or {}, out)
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            out.append(PartEnd("reasoning"))  # each summary is a paragraph of its own
        elif kind in _FINAL_EVENTS:
            self._finish_response({"status": _FINAL_EVENTS[kind]} | event["response"], out)

    def _find_item(self, kind: str, item_id: str | None, index: int | None) -> _Item | None:
        """Finds an open item by id, else by index. Some servers change ids, and others repeat one index."""
        unfinished = [item for item in reversed(self._items) if item.type == kind and not item.done]
        by_id = [item for item in unfinished if item_id and item.id == item_id]
        by_index = [item for item in unfinished if index is None or item.index in (index, None)]
        return next(iter(by_id or by_index), None)

    def _add_item(self, data: Json, index: int | None, out: list[Event]) -> _Item:
        if self._items and self._items[-1].type == "reasoning":
            # OpenRouter ends reasoning after the answer. PartEnd it now to keep the order; it is filled in later.
            self._seal(self._items[-1], out)
        self.count_part()
        item = _Item(data["type"], data.get("id"), index, {"item_id": data.get("id")})
        self._items.append(item)
        if item.type == "function_call":
            item.call_id = self.start_call(data.get("call_id"), data["name"], out)
            out.append(CallDelta(item.call_id, "", item.native))
        return item

    def _extend(self, item: _Item, text: str, out: list[Event]) -> None:
        if text:
            item.streamed = True
            out.append(CallDelta(item.call_id, text) if item.call_id else Delta(_KINDS[item.type], text))

    def _finish_item(self, data: Json, index: int | None, out: list[Event]) -> None:
        item = self._find_item(data["type"], data.get("id"), index) or self._add_item(data, index, out)
        item.done = True
        if item.type == "function_call":
            if not item.streamed:
                self._extend(item, as_text(data.get("arguments") or ""), out)
        elif item.type.endswith(("web_search_call", ":web_search")):
            self._finish_search(data, out)
        elif item.type in _KINDS:  # other types are the provider's server-side tools
            for piece in data.get("content") or ():
                for annotation in piece.get("annotations") or ():
                    self._cite(annotation, out)
            if not item.streamed:
                for piece in [*(data.get("summary") or ()), *(data.get("content") or ())]:
                    self._extend(item, wire.require_str(piece.get("text") or piece.get("refusal") or ""), out)
            # Only the finished item has the complete encrypted content.
            extra = {"item": data} if item.type == "reasoning" else wire.non_empty(phase=data.get("phase"))
            item.native |= extra
            self._seal(item, out)

    def _finish_search(self, data: Json, out: list[Event]) -> None:
        action = dict(data.get("action") or {})
        self._found += action.pop("sources", None) or ()
        item = {"type": data["type"], "id": data.get("id"), "status": data.get("status"), "action": action}
        if data["type"] == "web_search_call":  # a gateway's own kind of item is only shown
            self.keep_search(wire.non_empty(**item), out)
        for query in action.get("queries") or [action.get("query") or action.get("url")]:
            self.show_search(query, out)

    def _cite(self, annotation: Json, out: list[Event]) -> None:
        if annotation.get("type") == "url_citation":
            self._has_citations = True
            self.show_source(annotation.get("url"), annotation.get("title"), out)

    def _seal(self, item: _Item, out: list[Event]) -> None:
        if not item.sealed:
            item.sealed = True
            out.append(PartEnd(_KINDS[item.type], item.native))

    def _finish_response(self, response: Json, out: list[Event]) -> None:
        if response.get("error") or response["status"] in ("failed", "cancelled"):
            raise body_failure(response.get("error") or f"its response ended as {response['status']!r}")
        announced = {item.type for item in self._items}
        for index, data in enumerate(response.get("output") or ()):  # items that were not streamed
            if data["type"] not in announced or self._find_item(data["type"], data.get("id"), index):
                self._finish_item(data, index, out)
        for page in () if self._has_citations else self._found:
            self.show_source(page.get("url"), page.get("title"), out)
        self.complete = self.closed = True
        reason = (response.get("incomplete_details") or {}).get("reason")
        if reason or response["status"] == "incomplete":
            self.stopped_early = "content-filter" if reason == "content_filter" else "length"
        usage = response.get("usage") or {}
        self.cache_writes = wire.tokens(usage, "input_tokens_details", "cache_write_tokens")
        self.usage = Usage(
            wire.tokens(usage, "input_tokens"),
            wire.tokens(usage, "output_tokens"),
            wire.tokens(usage, "output_tokens_details", "reasoning_tokens"),
            wire.tokens(usage, "input_tokens_details", "cached_tokens"),
            wire.reported_cost(usage),
        )
