"""What one vendor needs in a request, beyond its protocol."""

import json
import re
from types import SimpleNamespace

import pytest

from agentcli.config.providers import Prices
from agentcli.core.errors import ProviderError
from agentcli.core.messages import Message, ToolCall, ToolResult, Usage
from agentcli.providers import prices, schemas
from agentcli.providers.catalog import default_model, open_model
from agentcli.providers.model import ToolSpec

from support.model import KEY, ask, converse, model_at, no_keys, sent  # noqa: F401
from support.protocols import APIS, answer, event
from support.server import DONE, Reply, call, delta, refuse, say, sse

pytestmark = pytest.mark.usefixtures("no_keys")

HI = Message.user("Hi")
TOOLS = [ToolSpec(name, "A tool.", {"type": "object"}) for name in "ab"]
EPHEMERAL = {"type": "ephemeral"}
DISPLAYED = {"type": "adaptive", "display": "summarized"}


@pytest.fixture(autouse=True)
def _any_protocol(server):
    server.script(answer("Hi"))


def body_for(server, name, **options):
    provider, _, model = name.partition("/")
    return sent(server, provider=provider, config={"model": model}, **options).body


@pytest.mark.parametrize(
    ("model", "options", "thinking"),
    [
        ("claude-sonnet-5-5", {}, DISPLAYED),
        ("claude-opus-6", {}, DISPLAYED),
        ("claude-fable-5-2", {}, DISPLAYED),
        ("claude-sonnet-5-5", {"thinking": {"type": "adaptive"}}, DISPLAYED),
        (
            "claude-sonnet-5-5",
            {"thinking": DISPLAYED | {"display": "omitted"}},
            DISPLAYED | {"display": "omitted"},
        ),
        ("claude-sonnet-5-5", {"thinking": None}, None),
        ("claude-sonnet-4-6", {}, None),
    ],
)
def test_claude_is_asked_to_show_the_notes_that_it_writes_as_thinking(server, model, options, thinking):
    body = body_for(server, f"anthropic/{model}", provider_options={"anthropic": options})
    assert body.get("thinking") == thinking


@pytest.mark.parametrize("option", [{}, {"ttl": "1h"}, None])
def test_claude_caches_after_the_instructions_and_at_the_end(server, option):
    marker = None if option is None else EPHEMERAL | option
    for name in ("anthropic/m", "openrouter/anthropic/claude-sonnet-5.5"):
        options = {name.partition("/")[0]: {"cacheControl": option}}
        body = body_for(server, name, instructions="Be brief.", tools=TOOLS, provider_options=options)
        assert body.get("cache_control") == marker
        instructions = body.get("system") or body["messages"][0]["content"]
        cached = [{"type": "text", "text": "Be brief.", "cache_control": marker}]
        assert instructions == (cached if marker else "Be brief.")


def test_with_no_instructions_claude_caches_after_the_tools(server):
    tools = body_for(server, "anthropic/m", tools=TOOLS)["tools"]
    assert [tool.get("cache_control") for tool in tools] == [None, EPHEMERAL]


@pytest.mark.parametrize("name", ["openrouter/openai/gpt-5.5", "mock/claude-sonnet-5-5"])
def test_other_models_and_servers_get_no_cache_control(server, name):
    assert "cache_control" not in json.dumps(body_for(server, name, instructions="Be brief."))


def test_a_key_that_needs_a_workspace_is_told_where_to_name_it(server):
    complaint = refuse(
        400, "anthropic-workspace-id is required when authenticating with an identity-linked API key"
    )
    server.script(lambda got: answer("Hi")(got) if "anthropic-workspace-id" in got.headers else complaint)
    fix = 'under [providers.anthropic]: headers = { anthropic-workspace-id = "wrkspc_…" }'
    assert ask(server, provider="anthropic").error.endswith(fix)
    assert ask(server, provider="anthropic", config={"headers": {"anthropic-workspace-id": "w"}}).text == "Hi"


def test_an_answer_that_broke_claudes_schema_fails_and_its_calls_are_not_kept(server):
    server.script(answer("{", calls=[("a", {})], finish="schema_enforcement_failed"))
    with pytest.raises(ProviderError, match="does not fit its schema"):
        converse(model_at(server, "anthropic"), HI)


@pytest.mark.parametrize(
    ("path", "config", "api"),
    [
        ("/openai/v1", {}, "openai-responses"),
        ("/openai/v1", {"api": "openai-chat"}, "openai-chat"),
        ("/openai/v1/chat/completions", {}, "openai-chat"),
        ("/openai/deployments/mine", {"api_version": "2024-10-21"}, "openai-chat"),
        ("/models", {}, "openai-chat"),
    ],
)
def test_azure_speaks_responses_unless_its_address_or_table_says_otherwise(server, path, config, api):
    azure = SimpleNamespace(url=server.url.removesuffix("/v1") + path)
    assert ask(azure, provider="azure", config=config).text == "Hi"
    assert server.requests[0].api == api


@pytest.mark.parametrize("result", [{"schema": [{"$ref": "#/a"}]}, '{"$ref": "#/a"}'])
def test_a_result_with_a_ref_goes_to_gemini_as_a_string(server, result):
    step = Message("assistant", [ToolCall("1", "a", {})]), Message("tool", [ToolResult("1", "a", result)])
    [part] = sent(server, HI, *step, provider="google").body["contents"][-1]["parts"]
    assert '"#/a"' in part["functionResponse"]["response"]["output"]


PLAIN, LOOKAROUND = ({"type": "string", "pattern": pattern} for pattern in ("^(?:a|b)$", "^(?!x)"))
PATTERNS = {
    "type": "object",
    "properties": {
        "pattern": PLAIN,
        "a": LOOKAROUND,
        "b": {"type": "array", "prefixItems": [{"anyOf": [{"pattern": "(?<=a)b"}]}], "items": LOOKAROUND},
        "c": {"type": "object", "propertyNames": LOOKAROUND, "not": {"pattern": "(?=a)"}},
        "d": {"type": "object", "patternProperties": {"^(?!_)": PLAIN}, "additionalProperties": False},
    },
}


@pytest.mark.parametrize("api", APIS)
def test_a_lookaround_is_left_out_of_what_is_sent(server, api):
    body = json.dumps(sent(server, config={"api": api}, tools=[ToolSpec("a", "A tool.", PATTERNS)]).body)
    assert (PLAIN["pattern"] in body, body.count("(?")) == (True, 1)
    assert ask(server, config={"api": api}, schema=PATTERNS).error is None


def test_leaving_a_pattern_out_never_forbids_a_value():
    properties = schemas.parameters(PATTERNS)["properties"]
    assert ("not" in properties["c"], properties["d"]) == (False, {"type": "object"})


def test_a_lookaround_still_checks_the_arguments(home, server):
    parameters = '{ name = { type = "string", pattern = "^(?!x)" } }'
    table = f'[tools.named]\ndescription = "A tool."\ncommand = ["echo", "ran"]\nparameters = {parameters}\n'
    home.configure(table, tools=["named"])
    server.script(call("named", name="x"), say("Ok."))
    home.run("run", "go")
    assert "^(?!x)" in server.requests[-1].tool_results[0]


def test_togethers_default_model(monkeypatch):
    monkeypatch.setenv("TOGETHER_API_KEY", KEY)
    assert default_model({}) == "together/zai-org/GLM-5.3"


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 1.5}}, 1.5),
        ({"cost": 0.075, "is_byok": True, "cost_details": {"upstream_inference_cost": 1.5}}, 1.575),
        ({"cost": 1.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 1.5}}, 1.5),
        ({"cost": 0, "is_byok": True, "cost_details": None}, None),
    ],
)
def test_openrouter_s_cost_includes_what_the_user_s_own_key_pays(server, usage, cost):
    server.script(Reply([delta(content="Hi"), sse({"usage": {"prompt_tokens": 9} | usage}), DONE]))
    assert ask(server, provider="openrouter").finish.usage.cost == cost


def test_a_cache_that_is_kept_for_an_hour_costs_more(server):
    lifetimes = {"ephemeral_5m_input_tokens": 400_000, "ephemeral_1h_input_tokens": 600_000}
    usage = {"cache_creation_input_tokens": 1_000_000, "cache_creation": lifetimes}
    server.script(Reply([event("message_start", message={"usage": usage}), event("message_stop")]))
    config = {"prices": {"m": Prices(input=1, output=5, cache_write=1.25)}}
    assert ask(server, provider="anthropic", config=config).finish.usage.cost == 0.4 * 1.25 + 0.6 * 2
    stored = Usage.load(ask(server, provider="anthropic").finish.usage.dump())
    assert prices.estimate(stored, "anthropic/claude-haiku-4-5") == 0.4 * 1.25 + 0.6 * 2


def test_a_thread_has_one_cache_key_where_the_vendor_takes_one(home, server):
    def key(provider, thread):
        home.run("run", "-m", f"{provider}/m", "--base-url", server.url, "--thread", thread, "Hi")
        return server.requests[-1].body.get("prompt_cache_key")

    first = key("openai", "layoffs")
    assert re.fullmatch("[0-9a-f]{32}", first) and key("mistral", "layoffs") == first
    assert key("openrouter", "other") not in (first, None) and key("groq", "layoffs") is None
    server.script(refuse(400, "Unrecognized request argument supplied: prompt_cache_key"), answer("Hi"))
    assert key("azure", "layoffs") is None and server.requests[-2].body["prompt_cache_key"] == first


def test_anthropic_s_token_is_a_bearer_and_yields_to_its_key(server, monkeypatch):
    def credentials():
        converse(open_model(default_model({}), {}), Message.user("Hi"))
        return [server.requests[-1].headers.get(name) for name in ("authorization", "x-api-key")]

    server.script(answer("Hi"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    assert credentials() == ["Bearer token", None]
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    assert credentials() == [None, "key"]
