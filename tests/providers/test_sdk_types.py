"""Request bodies fit the types in the vendors' own SDKs, unknown fields included.

The SDKs take seconds to import, so one test holds all of it and one worker pays.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin, get_type_hints

import pytest

from agentcli.config.providers import ProviderConfig
from agentcli.core.messages import File, Message, Text, ToolResult
from agentcli.providers.catalog import open_model
from agentcli.providers.model import ToolSpec
from agentcli.providers.vendors import VENDORS

from support.model import PDF, PNG, converse, model_at, no_keys  # noqa: F401
from support.protocols import APIS, answer
from support.searches import searched_answer

pytestmark = pytest.mark.usefixtures("no_keys")

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string"}},
    "required": ["a"],
    "additionalProperties": False,
}
PARAMETERS = {
    "type": "object",
    "properties": {"place": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}},
    "$defs": {"Place": SCHEMA},
}
SAMPLING = {"temperature": 0.5, "top_p": 0.5, "top_k": 3, "presence_penalty": 0.5, "frequency_penalty": 0.5}
VARIANTS = [
    {"settings": SAMPLING | {"seed": 1, "max_tokens": 9, "stop_sequences": ["x"]}, "tool_choice": "a"},
    {"settings": {"reasoning_effort": "high"}, "schema": SCHEMA},
    {"settings": {"reasoning_effort": "none"}, "tool_choice": "none"},
    {"tool_choice": "required"},
]
MODELS = [
    ("openai", "m", {"api": "openai-chat"}),
    ("openai", "m", {}),
    ("anthropic", "m", {"api_version": "2026-10-21"}),  # the version that the SDK describes
    ("anthropic", "claude-haiku-4-5", {"api_version": "2026-10-21"}),
    ("google", "m", {}),
]
CLOUD_MODELS = [
    *("bedrock/anthropic.claude-sonnet-5-6", "bedrock/openai.gpt-6.2-sol"),
    *("vertex/claude-sonnet-5-6", "vertex/gemini-3.8-flash"),
]


@cache
def fields_of(typed_dict):
    return get_type_hints(typed_dict, include_extras=True)


def fits(value, kind):
    """Pydantic would check the SDKs' `Iterable`s only lazily, and would let unknown keys through."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return fits(value, arguments[0])
    if origin in (Union, UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, Iterable, Sequence) or getattr(origin, "__name__", "") == "SequenceNotStr":
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict)
    if hasattr(kind, "__total__"):
        fields = fields_of(kind)
        required = {name for name, each in fields.items() if get_origin(each) is Required}
        known = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return known and all(fits(each, fields[name]) for name, each in value.items())
    return kind in (object, Any) or (kind in (str, int, float, bool, NoneType) and type(value) is kind)


def check_gemini(body, types):
    """The SDK gathers in one `config` what the wire spreads out. Its models refuse unknown fields."""
    for content in body.pop("contents"):
        types.Content.model_validate_json(json.dumps(content))
    types.GenerationConfig.model_validate(body.pop("generationConfig", {}))
    types.GenerateContentConfig.model_validate(body)


# Google's SDK only warns of an unknown enum value.
@pytest.mark.filterwarnings("error:.*is not a valid:UserWarning")
def test_every_kind_of_request_fits_its_sdk(server, monkeypatch):
    chat = pytest.importorskip("openai.types.chat.completion_create_params")
    responses = pytest.importorskip("openai.types.responses.response_create_params")
    messages = pytest.importorskip("anthropic.types.message_create_params")
    gemini = pytest.importorskip("google.genai.types")
    kinds = {
        "openai-chat": chat.CompletionCreateParamsStreaming,
        "openai-responses": responses.ResponseCreateParamsStreaming,
        "anthropic": messages.MessageCreateParamsStreaming,
    }
    files = [PNG, PDF, File.of("a.txt", "text/plain", b"Words")]
    opening = [Message("system", [Text("Be brief.")]), Message("user", [*files, Text("Hi")])]
    server.script(answer("On it", thought="Hm", calls=[("a", {"place": None}), ("a", {})]))
    for variant in VARIANTS:
        options = variant | {
            "thread_id": "t",
            "instructions": "Help.",
            "tools": [ToolSpec("a", "A tool.", PARAMETERS)],
        }
        history = list(opening)  # each model gets the others' answers, and then its own
        for provider, name, config in MODELS:
            for _ in range(2):
                message = converse(model_at(server, provider, name, **config), *history, **options)
                results = [
                    ToolResult(c.id, c.name, {"n": n}, failed=bool(n)) for n, c in enumerate(message.calls)
                ]
                history += [message, Message("tool", results)]

    for provider, name in [("openai", "m"), ("anthropic", "claude-sonnet-5-5"), ("google", "m")]:
        model, tools = model_at(server, provider, name), [ToolSpec("a", "A tool.", PARAMETERS)]
        server.script(searched_answer())
        message = converse(model, *opening, tools=tools, web_search=True)
        converse(model, *opening, message, Message.user("More"), tools=tools, web_search=True)
        converse(model, Message.user("Hi"), web_search=True)

    clouds = {"ANTHROPIC_BEDROCK_MANTLE_BASE_URL": server.url, "AWS_BEDROCK_BASE_URL": server.url}
    clouds |= {"ANTHROPIC_VERTEX_BASE_URL": server.url, "GOOGLE_VERTEX_BASE_URL": server.url, "TOKEN": "t"}
    for name, value in clouds.items():
        monkeypatch.setenv(name, value)
    server.script(answer("Hi"))
    providers = dict.fromkeys(["bedrock", "vertex"], ProviderConfig(api_key_env="TOKEN", project="shop"))
    for name in CLOUD_MODELS:
        converse(open_model(name, providers), *history, tools=tools, thread_id="t")
        if ":streamRawPredict" in (seen := server.requests[-1]).path:  # the SDK makes the same exchange
            seen.body["model"] = seen.body.pop("anthropic_version")

    assert VENDORS["openai"].default_model in get_args(pytest.importorskip("openai.types").ChatModel)
    assert VENDORS["anthropic"].default_model in str(pytest.importorskip("anthropic.types").Model)
    assert {request.api for request in server.requests} == set(APIS)
    for request in server.requests:
        if request.api == "gemini":
            check_gemini(request.body, gemini)
        else:
            assert fits(request.body, kinds[request.api]), request.body
            assert not fits(
                request.body | {"tools": [request.body["tools"][0] | {"extra": 1}]}, kinds[request.api]
            )
