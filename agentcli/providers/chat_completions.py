"""OpenAI's Chat Completions protocol, with the variations of the many servers that copy it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from agentcli.core.messages import File, Json, Message, Reasoning, ToolCall, Usage, as_text, to_json
from agentcli.providers import limits, schemas, wire
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import Failure, body_failure
from agentcli.providers.model import MAX_ARGUMENTS, CallDelta, Delta, Event, PartEnd, Request
from agentcli.providers.quirks import Quirks
from agentcli.providers.think_tags import ThinkTagParser

_EARLY_STOPS: dict[str, wire.EarlyStop] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "content-filter",
    "sensitive": "content-filter",
}
_ERROR_REASONS = ("error", "insufficient_system_resource", "network_error", "model_context_window_exceeded")
_SEARCH_COUNTS = ("server_tool_use", "server_tool_use_details")


def build_request(request: Request, endpoint: Endpoint, options: Json, warnings: list[str]) -> wire.Post:
    quirks = endpoint.quirks
    caching = wire.gateway_cache_control(endpoint)
    marker = caching and wire.merge_patch(caching, options).get("cache_control")
    instructions = wire.cached_text(request.instructions, marker) if marker else request.instructions
    messages = [{"role": "system", "content": instructions}] if request.instructions.strip() else []
    messages += [sent for message in request.messages for sent in _convert_message(message, quirks)]
    body: Json = {"model": endpoint.model, "stream": True, "messages": messages}
    body |= _tools(request, quirks) | caching | wire.cache_key(request, endpoint)
    if quirks.ask_for_usage:
        body["stream_options"] = {"include_usage": True}
    if request.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": schemas.for_openai(request.schema)}
    body |= wire.map_settings(
        request.settings,
        warnings,
        top_k="top_k" if quirks.top_k else None,
        max_tokens=quirks.max_tokens_field,
        stop_sequences="stop",
        seed=quirks.seed_field,
    )
    options = wire.move_keys(options, text_verbosity="verbosity")
    return endpoint.url("/chat/completions"), wire.merge_patch(body, options)


def _convert_message(message: Message, quirks: Quirks) -> Iterator[Json]:
    if message.role == "tool":
        for result in message.results:
            yield {"role": "tool", "tool_call_id": result.id, "content": wire.result_text(result)}
        return
    sent: Json = {"role": message.role, "content": _content(message, quirks)}
    thoughts = [part for part in message.parts if isinstance(part, Reasoning)]
    if calls := message.calls:
        sent["tool_calls"] = [_call(call) for call in calls]
        if quirks.signs_calls:
            unsigned = {"google": {"thought_signature": wire.NO_SIGNATURE}}
            sent["tool_calls"][0].setdefault("extra_content", unsigned)
    # DeepSeek requires this field with every tool call, even one that another model made.
    if quirks.reasoning_field and (thoughts or calls):
        sent[quirks.reasoning_field] = "".join(part.text for part in thoughts)
    if details := [item for part in thoughts for item in wire.native(part, "reasoning_details") or ()]:
        sent["reasoning_details"] = details
    yield sent


def _content(message: Message, quirks: Quirks) -> str | list[Json]:
    """Returns a message's content, as a plain string if possible, since some servers accept nothing else."""
    if not message.files:
        return message.text
    return [
        _file(part, quirks) if isinstance(part, File) else {"type": "text", "text": part.text}
        for part in wire.content_parts(message)
    ]


def _file(file: File, quirks: Quirks) -> Json:
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": file.url}}
    if quirks.pdf_part == "document_url":
        return {"type": "document_url", "document_url": file.url}
    return {"type": "file", "file": {"filename": file.name, "file_data": file.url}}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": to_json(call.args)}
    extra = wire.non_empty(extra_content=wire.native(call, "extra_content"))
    return {"id": call.id, "type": "function", "function": function} | extra


def _tools(request: Request, quirks: Quirks) -> Json:
    tools, choice = request.tools, request.tool_choice
    sent: Json | str | None = {"type": "function", "function": {"name": choice}}
    if choice in ("auto", "none", "required"):
        sent = None if choice == "auto" else choice
    elif not quirks.named_tool_choice:
        tools, sent = [tool for tool in tools if tool.name == choice], "required"
    declared = [{"type": "function", "function": wire.declare_tool(tool)} for tool in tools]
    search = [{"type": quirks.search_tool}] if request.web_search else []
    return wire.non_empty(tools=[*declared, *search], tool_choice=sent)


@dataclass(eq=False)
class _Call:
    """A tool call whose fragments are arriving."""

    index: int | None
    server_id: str | None
    id: str = ""  # set once the call's name has arrived
    arguments: list[str] = field(default_factory=list)
    unnamed_size: int = 0  # the size of the arguments that came before its name


class _Detail:
    """Joins OpenRouter's reasoning fragments into the signed block that later requests must send back."""

    def __init__(self, first: Json) -> None:
        self._fields = dict(first)
        self._pieces: dict[str, list[str]] = {"text": [], "summary": []}

    def is_continued_by(self, item: Json) -> bool:
        return "data" not in item and all(self._fields.get(key) == item.get(key) for key in ("type", "index"))

    def extend(self, item: Json) -> None:
        for key, value in item.items():
            if value and key in self._pieces:
                self._pieces[key].append(value)
            elif value:
                self._fields[key] = value

    def whole(self) -> Json:
        return self._fields | {key: "".join(pieces) for key, pieces in self._pieces.items() if pieces}


class Reader(wire.Reader):
    def __init__(self, request: Request, endpoint: Endpoint) -> None:
        super().__init__(request, endpoint)
        self._calls: list[_Call] = []
        self._details: list[_Detail] = []
        self._tags = ThinkTagParser(enabled=endpoint.quirks.think_tags)

    def read(self, chunk: Json, out: list[Event]) -> None:
        choice = (chunk.get("choices") or [{}])[0]
        # Groq reports usage under `x_groq`, and Moonshot inside the choice.
        if usage := chunk.get("usage") or (chunk.get("x_groq") or choice).get("usage"):
            self.usage = _usage(usage)
            self.cache_writes = wire.tokens(usage, "prompt_tokens_details", "cache_write_tokens")
            if any((usage.get(key) or {}).get("web_search_requests") for key in _SEARCH_COUNTS):
                self.show_search(None, out)
        if not choice and chunk.get("object") == "error":
            raise body_failure(chunk)
        if delta := choice.get("delta"):
            self._read_delta(delta, out)
        for annotation in (delta or choice.get("message") or {}).get("annotations") or ():
            if page := annotation.get("url_citation"):
                self.show_search(None, out)  # OpenRouter does not say what was searched for
                self.show_source(page.get("url"), page.get("title"), out)
        if reason := choice.get("finish_reason"):
            if reason in _ERROR_REASONS:
                raise body_failure(choice.get("error") or f"it stopped with the reason {reason!r}")
            self.complete, self.stopped_early = True, _EARLY_STOPS.get(reason)
            self.filled_context = reason == "model_length"

    def done(self) -> None:
        self.complete = self.closed = True  # Snowflake gives no finish reason

    def flush(self, out: list[Event]) -> None:
        out += self._tags.flush()
        self._seal_reasoning(out)
        if not self.stopped_early and not all(call.id for call in self._calls):
            raise Failure("called a tool without naming it", fix="Try again.", retry=True)

    def _read_delta(self, delta: Json, out: list[Event]) -> None:
        # Servers that fill several of these fields repeat the same text in each.
        thought = delta.get("reasoning_content") or delta.get("reasoning") or delta.get("reasoning_text")
        if details := delta.get("reasoning_details"):
            thought = thought or "".join(item.get("text") or item.get("summary") or "" for item in details)
            for item in details:
                self._add_detail(item)
        if thought:
            out.append(Delta("reasoning", wire.require_str(thought)))
        if content := delta.get("content") or delta.get("refusal"):
            if self._details:
                self._seal_reasoning(out)
            out += self._tags.feed(content) if isinstance(content, str) else _typed_content(content)
        for fragment in delta.get("tool_calls") or ():
            out += self._tags.flush()
            self._seal_reasoning(out)
            self._read_call(fragment, out)

    def _add_detail(self, item: Json) -> None:
        if not self._details or not self._details[-1].is_continued_by(item):
            self.count_part()
            self._details.append(_Detail(item))
        self._details[-1].extend(item)

    def _seal_reasoning(self, out: list[Event]) -> None:
        if self._details:
            out.append(
                PartEnd("reasoning", {"reasoning_details": [detail.whole() for detail in self._details]})
            )
            self._details = []

    def _read_call(self, fragment: Json, out: list[Event]) -> None:
        function = fragment.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments")
        arguments = "" if arguments is None else as_text(arguments)  # some servers send an object
        index, server_id = fragment.get("index"), fragment.get("id")
        call = self._continued_call(index, server_id, name, arguments)
        if call is None:
            self.count_part()
            self._calls.append(call := _Call(index, server_id))
        if arguments:
            call.arguments.append(arguments)
        if name and not call.id:
            call.id = self.start_call(call.server_id, name, out)
            arguments = "".join(call.arguments)
        elif not call.id:
            call.unnamed_size += len(arguments)
            if call.unnamed_size > MAX_ARGUMENTS:
                raise limits.too_much(f"over {MAX_ARGUMENTS >> 20} MiB of arguments for a call with no name")
        extra = fragment.get("extra_content")  # Gemini's thought signature
        if call.id and (arguments or extra):
            out.append(CallDelta(call.id, arguments, {"extra_content": extra} if extra else None))

    def _continued_call(
        self, index: int | None, server_id: str | None, name: str | None, arguments: str
    ) -> _Call | None:
        """Returns the call that a fragment extends, if any. The index alone may be missing, or always 0."""
        candidates = [call for call in self._calls if index is None or call.index == index]
        if server_id and (same := [call for call in candidates if call.server_id == server_id]):
            candidates = same
        elif server_id and name and candidates and candidates[-1].id:
            return None
        if not candidates:
            return None
        call = candidates[-1]
        starts_again = name and call.id and (arguments.startswith("{") or (index is None and not server_id))
        may_be_whole = call.arguments and call.arguments[-1].rstrip()[-1:] in ("}", "")
        return None if starts_again and may_be_whole and _is_json("".join(call.arguments)) else call


def _typed_content(items: list[Json]) -> Iterator[Delta]:
    """Reads Mistral's content, which is a list of typed pieces where other servers send a string."""
    for item in items:
        if thinking := item.get("thinking"):
            pieces = [thinking] if isinstance(thinking, str) else [p.get("text", "") for p in thinking]
            yield Delta("reasoning", "".join(pieces))
        elif text := item.get("text"):
            yield Delta("text", wire.require_str(text))


def _usage(usage: Json) -> Usage:
    prompt, completion = wire.tokens(usage, "prompt_tokens"), wire.tokens(usage, "completion_tokens")
    reasoning = wire.tokens(usage, "completion_tokens_details", "reasoning_tokens")
    cached = wire.tokens(usage, "prompt_tokens_details", "cached_tokens")
    if usage.get("total_tokens") == prompt + completion + reasoning:
        completion += reasoning  # xAI does not include reasoning in completion_tokens
    cached = cached or wire.tokens(usage, "prompt_cache_hit_tokens")
    return Usage(prompt, completion, reasoning, cached, wire.reported_cost(usage))


def _is_json(text: str) -> bool:
    try:
        wire.decode(text)
    except ValueError:
        return False
    return True
