"""`doctor`, and the Python function behind it."""

import asyncio

import pytest

import agentcli

from support.model import KEY, no_keys  # noqa: F401
from support.protocols import APIS, answer
from support.sandbox import needs_bubblewrap
from support.server import refuse


def findings(home, *flags, code=0):
    return {each["name"]: each for each in home.run("doctor", "--jsonl", *flags, code=code).chunks}


@needs_bubblewrap
def test_one_screen_says_which_model_and_why_and_sends_nothing(home, server):
    home.config.write_text("")
    home.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{server.url}?key={KEY}"}
    lines = home.run("doctor").out.splitlines()
    text = " ".join(" ".join(lines).split())
    assert "ok model openai/gpt-6.2-sol, the default of the first vendor with a key" in text
    assert "ok key in OPENAI_API_KEY" in text and "ok sandbox" in text and "warn provider not tried" in text
    assert len(lines) < 24 and KEY not in text and not server.requests
    home.wait_until_quiet()


def test_what_is_missing_comes_with_its_fix(home):
    home.env |= {"PATH": str(home.dir / "empty"), "AGENTCLI_MODEL": "groq/m"}
    found = findings(home, code=1)
    assert (found["git"]["fix"], found["sandbox"]["status"]) == ("Install git.", "warning")
    assert found["model"]["detail"] == "groq/m, from AGENTCLI_MODEL"
    assert found["key"]["status"] == "failed" and "GROQ_API_KEY" in found["key"]["detail"]
    home.config.write_text("[agents.main]\nmodle = 1")
    assert "modle" in findings(home, code=1)["config"]["detail"]


@pytest.mark.usefixtures("no_keys")
@pytest.mark.parametrize("api", APIS)
def test_live_tries_a_tool_call_and_its_result(home, server, monkeypatch, api):
    async def check():
        return {each.name: each async for each in agentcli.doctor("lab/m", config=home.config, live=True)}

    monkeypatch.setenv("HOME", str(home.dir))
    monkeypatch.setenv("AGENTCLI_HOME", str(home.data))
    home.configure(f'[providers.lab]\napi = "{api}"\nbase_url = "{server.url}"')
    server.script(answer(thought="Hm", calls=[("get_code", {})]), lambda seen: answer(seen.text)(seen))
    found = asyncio.run(check())
    assert [found[name].status for name in ("request", "tool call", "tool result", "usage")] == ["ok"] * 4
    assert (found["usage"].detail, len(server.requests)) == ("20 tokens in, 10 out", 2)


@pytest.mark.parametrize(
    ("replies", "stage"),
    [
        ([refuse(401, f"Bad key {KEY}")], "request"),
        ([answer("Hello")], "tool call"),
        ([answer(calls=[("get_code", {})]), refuse(400, "No results, please")], "tool result"),
    ],
)
def test_live_names_the_stage_that_fails_and_no_key(home, server, replies, stage):
    home.env["AGENTCLI_API_KEY"] = KEY
    server.script(*replies)
    found = findings(home, "--live", "-m", "m", "--base-url", server.url, code=1)
    assert [name for name, each in found.items() if each["status"] == "failed"] == [stage]
    assert KEY not in str(found)
