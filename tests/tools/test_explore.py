"""`explore` hands a question to a sub-agent that only reads."""

import threading

import pytest

from support.project import Checkout
from support.server import call, calls, say


@pytest.fixture
def checkout(home):
    return Checkout(home)


def is_explorer(request):
    return "another agent's question" in request.messages[0]["content"]


def test_several_read_at_once_and_only_their_findings_come_back(checkout, server):
    checkout.write({"AGENTS.md": "RULES", "a": "BULK", "denied": "NEVER"})
    both = threading.Barrier(2, timeout=60)

    def model(request):
        if not is_explorer(request):
            questions = (("explore", {"prompt": each}) for each in ("one", "two"))
            return say("Done.") if request.tool_results else calls(*questions)
        if request.tool_results:
            return say("FOUND")
        both.wait()
        reads = (("read_file", {"path": each}) for each in ("a", "denied"))
        return calls(
            *reads, ("shell", {"command": "touch made"}), ("write_file", {"path": "made", "content": ""})
        )

    server.script(model)
    outcome = checkout.run("run", "-y", "--deny", "read(denied)", "--max-turns", "1", "--json", "THE TASK")
    inner = [each for each in server.requests if is_explorer(each)][-1]
    assert inner.tool_names == ["read_file", "grep", "glob"] and not (checkout.dir / "made").exists()
    assert [each in inner.text for each in ("RULES", "BULK", "NEVER", "THE TASK")] == [
        True,
        True,
        False,
        False,
    ]
    assert server.requests[-1].tool_results == ["FOUND"] * 2 and "BULK" not in server.requests[-1].text
    assert outcome.chunks[0]["usage"]["totalTokens"] == 6 * 15
    assert len(checkout.run("threads", "list", "--jsonl").chunks) == 1


def test_it_spends_its_callers_tokens(checkout, server):
    server.script(
        lambda request: call("glob", pattern="*") if is_explorer(request) else call("explore", prompt="q")
    )
    assert "limit of 60 tokens" in checkout.run("run", "--max-total-tokens", "60", "go", code=3).err
    assert len(server.requests) == 4


def test_it_needs_no_config_and_no_memory_and_reads_no_secret_unasked(checkout, server):
    checkout.write({".env": "KEY=NEVER"})
    checkout.home.config.unlink()
    del checkout.home.env["AGENTCLI_CONFIG"], checkout.home.env["AGENTCLI_MODEL"]
    server.script(call("explore", prompt="q"), call("read_file", path=".env"), say("FOUND"), say("Done."))
    checkout.run("run", "--base-url", server.url, "-m", "m", "--no-memory", "go", code=4)
    assert server.requests[-1].tool_results == ["FOUND"] and not any(
        "NEVER" in each.text for each in server.requests
    )
