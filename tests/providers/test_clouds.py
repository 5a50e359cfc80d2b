"""Bedrock and Vertex AI by name. Addresses at the real clouds are only worked out, and never reached."""

import pytest

from agentcli.config.providers import ProviderConfig
from agentcli.core.errors import UsageError
from agentcli.core.messages import Usage
from agentcli.providers import prices
from agentcli.providers.endpoint import resolve

from support.model import no_keys  # noqa: F401
from support.protocols import answer
from support.server import refuse

pytestmark = pytest.mark.usefixtures("no_keys")

CLAUDE, GPT = "anthropic.claude-sonnet-5-6", "openai.gpt-6.2-sol"
AWS, GOOGLE = {"AWS_REGION": "eu-west-1"}, {"GOOGLE_CLOUD_PROJECT": "shop"}
RUNTIME, MANTLE = "bedrock-runtime.eu-west-1.amazonaws.com", "bedrock-mantle.eu-west-1.api.aws"
COUNTING = '#!/bin/sh\necho "$@" >> "$HOME/asked"; echo token-$(wc -l < "$HOME/asked" | tr -d " ")\n'


def resolved(monkeypatch, name, variables, **config):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    return resolve(name, {name.partition("/")[0]: ProviderConfig(**config)} if config else {})


@pytest.mark.parametrize(
    ("name", "variables", "address"),
    [
        (f"bedrock/{CLAUDE}", AWS, f"{MANTLE}/anthropic/v1"),
        (f"bedrock/eu.{CLAUDE}", {"AWS_DEFAULT_REGION": "eu-west-1"}, f"{RUNTIME}/anthropic/v1"),
        (f"bedrock/{GPT}", AWS, f"{MANTLE}/openai/v1"),
        (f"bedrock/global.{GPT}", AWS, f"{RUNTIME}/openai/v1"),
        (
            "vertex/gemini-3.8-flash",
            GOOGLE | {"ANTHROPIC_VERTEX_PROJECT_ID": "lab"},
            "aiplatform.googleapis.com/v1beta1/projects/shop/locations/global/publishers/google",
        ),
        (
            "vertex/claude-sonnet-5-6",
            GOOGLE | {"ANTHROPIC_VERTEX_PROJECT_ID": "lab", "CLOUD_ML_REGION": "us-east5"},
            "us-east5-aiplatform.googleapis.com/v1/projects/lab/locations/us-east5/publishers/anthropic",
        ),
        (
            "vertex/claude-sonnet-5-6",
            GOOGLE | {"GOOGLE_CLOUD_LOCATION": "eu"},
            "aiplatform.eu.rep.googleapis.com/v1/projects/shop/locations/eu/publishers/anthropic",
        ),
    ],
)
def test_the_address_is_that_of_the_vendors_sdk_and_the_model_has_a_price(
    monkeypatch, name, variables, address
):
    assert resolved(monkeypatch, name, variables).address == f"https://{address}"
    assert prices.estimate(Usage(1000, 1000), name) > 0
    assert prices.context_window(name) >= 1_000_000


@pytest.mark.parametrize(
    ("name", "variables", "error"),
    [
        (f"bedrock/{CLAUDE}", {}, "needs a region: set AWS_REGION"),
        (f"bedrock/{CLAUDE}", {"AWS_REGION": "model.test/"}, "AWS_REGION is not the id of a region"),
        (f"bedrock/{GPT}", {"AWS_BEDROCK_BASE_URL": "model.test"}, "AWS_BEDROCK_BASE_URL should be an http"),
        ("bedrock/claude-sonnet-5-6", AWS, "by its id, such as bedrock/global.anthropic"),
        ("vertex/gemini-3.8-flash", {}, "needs a project: set GOOGLE_CLOUD_PROJECT"),
        ("vertex/llama", GOOGLE, "name a Gemini or Claude model"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, name, variables, error):
    with pytest.raises(UsageError, match=error):
        resolved(monkeypatch, name, variables)


def test_the_config_outranks_the_environment_and_a_missing_key_is_named(monkeypatch, tmp_path):
    bedrock = resolved(monkeypatch, f"bedrock/{CLAUDE}", AWS, region="us-west-2")
    assert "us-west-2" in bedrock.address and "set AWS_BEARER_TOKEN_BEDROCK" in bedrock.missing_key
    vertex = resolved(monkeypatch, "vertex/gemini-3.8-flash", GOOGLE | {"PATH": str(tmp_path)}, project="lab")
    assert "/projects/lab/" in vertex.address and "install gcloud" in vertex.missing_key


def test_a_gateway_with_a_cloud_s_name_gets_no_credential_of_that_cloud(monkeypatch):
    variables, url = AWS | {"AWS_BEARER_TOKEN_BEDROCK": "secret"}, "http://model.test/v1"
    own = resolved(monkeypatch, f"bedrock/{CLAUDE}", variables, base_url=url)
    custom = resolve(f"bedrock/{CLAUDE}", {}, url)
    assert [(each.api, each.model, each.key.value) for each in (own, custom)] == [
        ("openai-chat", CLAUDE, ""),
        ("openai-chat", f"bedrock/{CLAUDE}", ""),
    ]


@pytest.mark.parametrize(
    ("model", "path"), [(f"us.{CLAUDE}", "/anthropic/v1/messages"), (GPT, "/openai/v1/responses")]
)
def test_a_run_on_bedrock(home, server, model, path):
    root = server.url.removesuffix("/v1")
    home.env |= {"ANTHROPIC_BEDROCK_BASE_URL": root, "AWS_BEDROCK_BASE_URL": f"{root}/openai/v1"}
    home.env["AWS_BEARER_TOKEN_BEDROCK"] = "secret"
    server.script(answer(thought="Hm", calls=[("echo", {"text": "a"})]), answer("Done."))
    assert home.run("run", "-m", f"bedrock/{model}", "--max-cost", "1", "go").out == "Done.\n"
    for seen in server.requests:
        assert (seen.path, seen.body["model"], seen.headers["authorization"]) == (
            path,
            model,
            "Bearer secret",
        )
        if model == GPT:
            assert seen.body["include"] == ["reasoning.encrypted_content"]
        else:
            assert "cache_control" not in seen.body and "cache_control" in seen.messages[-1]["content"][-1]


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("claude-haiku-4-5@20251001", "/v1/{}/anthropic/models/claude-haiku-4-5@20251001:streamRawPredict"),
        ("gemini-3.8-flash", "/v1beta1/{}/google/models/gemini-3.8-flash:streamGenerateContent?alt=sse"),
    ],
)
def test_a_run_on_vertex_outlives_its_token(home, server, model, path):
    (gcloud := home.dir / "bin" / "gcloud").parent.mkdir(exist_ok=True)
    gcloud.write_text(COUNTING)
    gcloud.chmod(0o755)
    home.env |= GOOGLE | {"PATH": f"{gcloud.parent}:{home.env['PATH']}"}
    home.env |= {"ANTHROPIC_VERTEX_BASE_URL": server.url, "GOOGLE_VERTEX_BASE_URL": server.url[:-3]}
    server.script(answer(calls=[("echo", {"text": "a"})]), refuse(401, "UNAUTHENTICATED"), answer("Done."))
    outcome = home.run("run", "-m", f"vertex/{model}", "--max-retries", "0", "go")
    assert (outcome.out, outcome.err) == ("Done.\n", "")
    assert [each.headers["authorization"] for each in server.requests] == [f"Bearer token-{n}" for n in "112"]
    assert (home.dir / "asked").read_text() == "auth application-default print-access-token\n" * 2
    seen = server.requests[-1]
    assert seen.path == path.format("projects/shop/locations/global/publishers") and "model" not in seen.body
    assert seen.body.get("anthropic_version") == ("vertex-2023-10-16" if "claude" in model else None)
