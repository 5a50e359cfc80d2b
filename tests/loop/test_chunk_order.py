"""Chunks come in the order in which @mastra/core 1.85 emits them."""

import itertools

import pytest

from support.home import script_tool
from support.server import call, delta, say

TEXT = "step-start text-start text-delta text-end step-finish finish"
CALL = (
    "start step-start tool-call-input-streaming-start tool-call-delta tool-call-input-streaming-end tool-call"
)
STARTED = f"{CALL} background-task-started background-task-running tool-result step-finish {TEXT}"
GATE = "until [ -e gate-a ]; do sleep 0.1; done; "


def order(outcome):
    """Types between our own first and last chunk, with repeats merged."""
    assert [chunk["seq"] for chunk in outcome.chunks] == list(range(len(outcome.chunks)))
    assert len({chunk["runId"] for chunk in outcome.chunks}) == 1
    first, *types, last = outcome.types
    assert (first, last) == ("run-start", "run-end")
    return " ".join(kind for kind, _ in itertools.groupby(types) if kind != "background-task-progress")


def test_plain(home, server):
    server.script(say("Hel", "lo"))
    outcome = home.run("run", "--jsonl", "--thread", "t", "--run-id", "r1", "go")
    assert order(outcome) == f"start {TEXT}"
    assert outcome.chunks[0] == {
        "type": "run-start",
        "runId": "r1",
        "from": "AGENT",
        "seq": 0,
        "payload": {
            "version": 1,
            "threadId": "t",
            "resourceId": "default",
            "agentId": "main",
            "model": "mock/m",
        },
    }
    assert [each["text"] for each in outcome.payloads("text-delta")] == ["Hel", "lo"]
    [finish] = outcome.payloads("finish")
    assert (finish["stepResult"]["reason"], finish["output"]["usage"]["inputTokens"]) == ("stop", 10)


def test_reasoning(home, server):
    server.script(say(delta(reasoning_content="Hm."), "Yes."))
    thinking = "step-start reasoning-start reasoning-delta reasoning-end"
    assert order(home.run("run", "--jsonl", "go")) == f"start {TEXT}".replace("step-start", thinking)


@pytest.mark.parametrize(("script", "result"), [("true", "tool-result"), ("false", "tool-error")])
def test_foreground(home, server, script, result):
    home.configure(script_tool("tool", script), tools=["tool"])
    server.script(call("tool"), say("Ok."))
    assert order(home.run("run", "--jsonl", "go")) == f"{CALL} {result} step-finish {TEXT}"


@pytest.mark.parametrize(
    ("script", "events"),
    [
        ("true", "background-task-completed"),
        ("false", "background-task-failed"),
        ("echo 1; echo 2 >&2", "background-task-output background-task-completed"),
    ],
)
def test_background(home, server, script, events):
    home.configure(script_tool("tool", GATE + script, "background = true"), tools=["tool"])
    server.script(call("tool"), say("Ok."))
    running = home.start("run", "--jsonl", "--until-idle", "go")
    running.wait_for_turns(1)
    home.open_gate("a")
    assert order(running.finish()) == f"{STARTED} {events} start {TEXT}"


def test_cancelled(home, server):
    home.configure(script_tool("tool", GATE, "background = true"), tools=["tool"])
    server.script(call("tool"), say("Ok."))
    running = home.start("run", "--jsonl", "--until-idle", "go")
    running.wait_for_turns(1)
    home.run("jobs", "cancel", home.jobs()[0]["taskId"])
    assert order(running.finish()) == f"{STARTED} background-task-cancelled start {TEXT}"


def test_awaited(home, server):
    home.configure(script_tool("tool", "true", "background = true"), tools=["tool"])
    server.script(call("tool", _background={"disposition": "awaited"}), say("Ok."))
    expected = STARTED.replace("tool-result", "background-task-completed tool-result")
    assert order(home.run("run", "--jsonl", "--until-idle", "go")) == expected
