"""Anthropic's Messages protocol."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from urllib.parse import quote

from agentcli.core.messages import (
    File,
    Json,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    as_text,
)
from agentcli.providers import wire
from agentcli.providers.anthropic_reader import Reader, text_blocks, thinking_block
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.fitting import without_sampling
from agentcli.providers.model import Request
from agentcli.providers.quirks import Quirks

__all__ = ["Reader", "build_request"]

_DEFAULT_MAX_TOKENS = 32_000  # the field is required, and every current model can write this much
_MIN_THINKING_BUDGET = 1024
_NO_SAMPLING_SINCE = "2026-10-21"
_VERTEX_VERSION = "vertex-2023-10-16"
_SEARCH_TOOL = {"type": "web_search_20250305", "name": "web_search"}  # later versions need a newer model
_UNSUPPORTED = dict.fromkeys(["presence_penalty", "frequency_penalty", "seed"])


def build_request(request: Request, endpoint: Endpoint, options: Json, warnings: list[str]) -> wire.Post:
    thinking, effort = _thinking(request, endpoint.quirks, options.get("thinking"), warnings)
    options = {key: value for key, value in options.items() if key != "thinking" or value is None}
    if (version := endpoint.all_headers()["anthropic-version"]) >= _NO_SAMPLING_SINCE:
        request = without_sampling(request, f" in API version {version}", warnings)
    elif thinking.get("type") in ("enabled", "adaptive"):
        request = without_sampling(request, " while it reasons", warnings)
    settings = request.settings.model_copy(update={"reasoning_effort": None})
    turns = [("assistant" if m.role == "assistant" else "user", list(_blocks(m))) for m in request.messages]
    if request.paused_answer:
        turns.append(("assistant", list(request.paused_answer)))
    body: Json = {
        "model": endpoint.model,
        "stream": True,
        "max_tokens": max(_DEFAULT_MAX_TOKENS, wire.tokens(thinking, "budget_tokens") + 4096),
        # With this top-level field, the cache breakpoint moves to the end of the conversation.
        "cache_control": {"type": "ephemeral"},
        "messages": wire.merge_turns(turns, "content"),
    }
    output_format = request.schema and {"type": "json_schema", "schema": request.schema}
    output = wire.non_empty(effort=effort, format=output_format)
    body |= wire.map_settings(settings, warnings, **_UNSUPPORTED)
    body |= wire.non_empty(system=request.instructions.strip(), thinking=thinking, output_config=output)
    body = _cache_opening(wire.merge_patch(body | _tools(request), options))
    if not endpoint.quirks.automatic_caching:
        body = _cache_last_block(body)
    if not endpoint.quirks.is_vertex:
        return endpoint.url("/messages"), body
    model = quote(body.pop("model"), safe="@", errors="replace")
    body["anthropic_version"] = endpoint.config.api_version or _VERTEX_VERSION
    return endpoint.url(f"/models/{model}:streamRawPredict"), body


def _cache_last_block(body: Json) -> Json:
    """Moves the breakpoint from the top level to the end of the conversation."""
    marker, (*earlier, last) = body.pop("cache_control", None), body["messages"]
    *blocks, block = last["content"]
    if not marker or "thinking" in block["type"]:
        return body
    return body | {"messages": [*earlier, last | {"content": [*blocks, block | {"cache_control": marker}]}]}


def _cache_opening(body: Json) -> Json:
    """Adds a breakpoint after the tools and instructions, which other threads and later summaries share."""
    marker, system, tools = body.get("cache_control"), body.get("system"), body.get("tools")
    if marker and isinstance(system, str):
        return body | {"system": wire.cached_text(system, marker)}
    if marker and tools and not system:
        return body | {"tools": [*tools[:-1], tools[-1] | {"cache_control": marker}]}
    return body


def _thinking(
    request: Request, quirks: Quirks, explicit: object, warnings: list[str]
) -> tuple[Json, str | None]:
    """Returns the `thinking` field and the effort to send. `explicit` is the user's own `thinking` option."""
    effort = request.settings.reasoning_effort
    thinking: Json = {}
    if isinstance(explicit, dict):
        thinking = explicit
    elif effort == "none" and quirks.thinking_off:
        thinking = {"type": quirks.thinking_off}
    elif effort == "none":
        warnings.append("always reasons; reasoning_effort was not sent")
    elif not quirks.thinking_budget and (
        effort or (quirks.reasons_by_default and not request.forces_tool_call)
    ):
        thinking = {"type": "adaptive"}
    elif effort:
        room = (request.settings.max_tokens or _DEFAULT_MAX_TOKENS) * 3 // 4  # the rest is for the answer
        if (budget := min(wire.THINKING_BUDGETS.get(effort, 0), room)) >= _MIN_THINKING_BUDGET:
            thinking = {"type": "enabled", "budget_tokens": budget}
        else:
            warnings.append(f"has no reasoning_effort {effort!r} within this max_tokens; it was not sent")
        effort = None
    if thinking.get("type") == "enabled" and (request.forces_tool_call or _lacks_reasoning(request.messages)):
        warnings.append(
            "cannot reason in a turn with a forced tool call, or one that began without reasoning"
        )
        thinking = {}
    if thinking.get("type") == "adaptive":
        # Newer models write their notes between tool calls as thinking, which is empty unless it is displayed.
        thinking = wire.merge_patch({"display": "summarized"}, thinking)
    return thinking, None if effort == "none" else effort


def _lacks_reasoning(messages: Sequence[Message]) -> bool:
    """Whether the current turn has begun, and its first message has no reasoning."""
    turn = list(takewhile(lambda message: message.role != "user", reversed(messages)))
    return bool(turn) and not any(isinstance(p, Reasoning) and not wire.search_of(p) for p in turn[-1].parts)


def _blocks(message: Message) -> Iterator[Json]:
    for part in message.parts:
        match part:
            case Text():
                yield from text_blocks(part)
            case Reasoning():
                yield wire.search_of(part) or thinking_block(part)
            case File() if message.role != "tool":
                yield _file(part)
            case ToolCall():
                yield {"type": "tool_use", "id": part.id, "name": part.name, "input": part.args}
            case ToolResult():
                yield _result(part, message.files)


def _file(file: File) -> Json:
    kind = {"type": "image"} if file.is_image else {"type": "document", "title": file.name}
    return kind | {"source": {"type": "base64", "media_type": file.media_type, "data": file.data}}


def _result(result: ToolResult, files: list[File]) -> Json:
    text = as_text(result.result)
    content: str | list[Json] = text if text.strip() else "(no output)"
    if files:
        content = [{"type": "text", "text": text}] if text.strip() else []
        content += map(_file, files)
    block = {"type": "tool_result", "tool_use_id": result.id, "content": content}
    return block | wire.non_empty(is_error=result.failed)


def _tools(request: Request) -> Json:
    tools = [wire.declare_tool(tool, "input_schema") for tool in request.tools]
    tools += [_SEARCH_TOOL] if request.web_search else []
    choices = {"auto": None, "none": {"type": "none"}, "required": {"type": "any"}}
    choice = choices.get(request.tool_choice, {"type": "tool", "name": request.tool_choice})
    return wire.non_empty(tools=tools, tool_choice=choice)
