"""Whatever a server sends without end is refused as its limit is crossed."""

import asyncio
import itertools
import tracemalloc
from itertools import chain, repeat

import pytest

from agentcli.config.providers import ProviderConfig
from agentcli.core.errors import ProviderError
from agentcli.core.messages import Message
from agentcli.providers import limits, queries
from agentcli.providers.catalog import list_models
from agentcli.providers.sse import EventParser

from support.model import ask, converse, model_at, no_keys, request, run_steps  # noqa: F401
from support.protocols import candidate, event
from support.server import Reply, calls, delta, response, say

pytestmark = pytest.mark.usefixtures("no_keys")

HI = Message.user("Hi")
PIECE = "x" * 2**18


def endless(start, piece):
    return lambda _: Reply(chain(filter(None, [start]), repeat(piece)))


def claude_block(start, **fields):
    opening = event("content_block_start", index=0, content_block=start)
    return endless(opening, event("content_block_delta", index=0, delta=fields))


def fragment(**function):
    return delta(tool_calls=[{"index": 0, "function": function}])


ARGUMENTS = {
    "openai-chat": endless(fragment(name="a"), fragment(arguments=PIECE)),
    "openai-responses": endless(
        event("response.output_item.added", item={"type": "function_call", "name": "a"}),
        event("response.function_call_arguments.delta", delta=PIECE),
    ),
    "anthropic": claude_block({"type": "tool_use", "id": "t", "name": "a"}, partial_json=PIECE),
}


@pytest.mark.parametrize("api", ARGUMENTS)
def test_endless_arguments_are_the_models_to_correct_once(server, api):
    server.script(ARGUMENTS[api])
    model = model_at(server, api=api)
    [call] = converse(model, HI).calls
    assert (call.args, call.malformed) == ({}, "they are larger than 16 MiB")
    assert "tool arguments of more than 16 MiB" in run_steps(model, request())[0].error


def test_arguments_just_under_the_limit_may_hold_raw_newlines(server):
    text = "a\n\tb".ljust(2**24 - 12, "x")
    server.script(calls(("a", f'{{"text": "{text}"}}')))
    assert converse(model_at(server), HI).calls[0].args == {"text": text}


TEXT, PARTS, RESPONSE = (
    "16 MiB of text and reasoning",
    "more than 64 calls or other parts",
    "a response of more",
)
CALL = {"id": "", "function": {"name": "a", "arguments": "{}"}}
ENDLESS = {
    "text": ("openai-chat", endless(b"", delta(content=PIECE)), TEXT),
    "blank text": ("openai-chat", endless(b"", delta(content=" " * 2**18)), TEXT),
    "signed reasoning": ("openai-chat", endless(b"", delta(reasoning_details=[{"text": PIECE}])), TEXT),
    "Responses text": ("openai-responses", endless(b"", event("response.output_text.delta", delta=PIECE)), TEXT),
    "thinking": ("anthropic", claude_block({"type": "thinking"}, thinking=PIECE), TEXT),
    "Gemini text": ("gemini", endless(b"", candidate({"text": PIECE})), TEXT),
    "a call with no name": ("openai-chat", endless(b"", fragment(arguments=PIECE)), "a call with no name"),
    "calls": ("openai-chat", endless(b"", delta(tool_calls=[CALL])), PARTS),
    "Gemini calls": ("gemini", endless(b"", candidate({"functionCall": {"name": "a"}})), PARTS),
    "items": ("openai-responses", endless(b"", event("response.output_item.added", item={"type": "new"})), PARTS),
    "blocks": ("anthropic", endless(b"", event("content_block_start", index=0, content_block={"type": "text"})), PARTS),
    "citations": ("anthropic", claude_block({"type": "text"}, citation={"url": "https://a.example"}), PARTS),
    "passages": ("openai-chat", endless(b"", delta(reasoning="a", content="b")), PARTS),
    "a signature": ("anthropic", claude_block({"type": "thinking"}, signature=PIECE), RESPONSE),
    "comments": ("openai-chat", endless(b"", f": {PIECE}\n\n".encode()), RESPONSE),
    "an error": ("openai-chat", lambda _: Reply(repeat(PIECE.encode()), 400), "HTTP 400: xxx"),
}  # fmt: skip


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_stream_is_refused(server, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_PARTS", 64)
    monkeypatch.setattr(limits, "MAX_RESPONSE_BYTES", 20 << 20)
    api, reply, words = ENDLESS[name]
    server.script(reply)
    assert words in ask(server, provider="vllm", config={"api": api}, retries_through_outages=True).error
    assert len(server.requests) == 1


def test_an_event_of_many_short_lines_takes_about_its_own_size():
    parser = EventParser()
    tracemalloc.start()
    for _ in range(20):
        assert parser.feed(b"data:xy\n" * 2000) == []
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 20 * 2000 * len(b"data:xy\n")
    assert parser.flush() == ["\n".join(["xy"] * 40_000)]


def test_text_up_to_the_limit_is_taken(server):
    server.script(say(*[PIECE] * 64))
    assert ask(server).finish.reason == "stop"


def test_an_endless_list_of_models_is_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE_BYTES", 1 << 20)
    monkeypatch.setattr(queries, "_MAX_PAGES", 5)
    monkeypatch.setattr(queries, "_MAX_MODELS", 9)
    one_long_page = response(200, {"data": [{"id": name} for name in "0123456789"]})
    names = map(str, itertools.count())

    def page(_):
        return response(200, {"data": [{"id": next(names)}], "has_more": True, "last_id": "x"})

    for reply, words in [
        (page, "without end"),
        (one_long_page, "more than 9 models"),
        (endless(b"[", PIECE.encode()), RESPONSE),
    ]:
        server.script(reply)
        with pytest.raises(ProviderError, match=words):
            asyncio.run(list_models("mock", {"mock": ProviderConfig(base_url=server.url)}))
