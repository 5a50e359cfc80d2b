"""`ask_user`: the agent's own question, whose result is the user's next message."""

import json

import pytest

from support.home import wait_for
from support.server import call, say
from support.terminal import Terminal

QUESTION = "Keep a fallback, or break old tokens?"
ON_IDLE = 'on_idle = ["sh", "-c", "cat >> notified; echo >> notified"]'


@pytest.fixture(autouse=True)
def asking(home, server):
    home.configure(tools=[], agent='extends = "default"', top=ON_IDLE)
    server.script(call("ask_user", question=QUESTION, options=["Keep it", "Break them"]), say("Done."))


def test_a_detached_run_needs_input_and_goes_on_with_its_permissions_at_the_next_message(home, server):
    server.script(
        call("ask_user", question=QUESTION), call("shell", command="echo work >> ran"), say("Done.")
    )
    home.run("run", "--detach", "-y", "--thread", "t", "--check", "echo check >> ran", "go")
    line = home.wait_for_state("t", "needs-input")
    assert (line["question"]["data"], line["next"][0]) == (QUESTION, "agentcli send --thread t TEXT")
    home.wait_until_quiet()
    assert json.loads((home.dir / "notified").read_text())["question"] == line["question"]
    assert "agentcli send" in home.run("approve", "t", code=2).err
    assert "behind a question" in home.run("send", "--thread", "t", "--from", "ci", "Build 7 is red").err
    assert len(server.requests) == 1 and not (home.dir / "ran").exists()

    home.run("send", "--thread", "t", "--key", "k", "Break them")
    assert home.wait_for_state("t", "done")["check"]["passed"]
    assert home.run("send", "--thread", "t", "--key", "k", "--json", "Break them").chunks[0]["repeat"]
    last = server.requests[-1]
    assert last.tool_results[0] == "Break them" and last.text.count("Break them") == 1
    assert "Build 7 is red" in last.text and (home.dir / "ran").read_text() == "work\ncheck\n"
    assert home.run("attach", "--thread", "t").out == "Done.\n"


def test_with_nobody_to_ask_a_run_exits_4_and_the_next_prompt_is_the_result(home, server):
    asked = home.run("run", "--thread", "t", "--jsonl", "go", code=4)
    assert QUESTION in asked.err and "2. Break them" in asked.err
    assert [asked.end["question"]] == asked.payloads("question")
    assert home.run("run", "--thread", "t", "2").out == "Done.\n"
    assert [each["role"] for each in server.requests[-1].messages[-2:]] == ["assistant", "tool"]
    assert server.requests[-1].last == "Break them" and not home.status()


def test_deny_declines_to_answer(home, server):
    home.run("run", "--thread", "t", "go", code=4)
    home.run("deny", "t", "your", "choice")
    home.wait_for_state("t", "done")
    assert server.requests[-1].last == "The user declined to answer: your choice"


def test_a_chat_that_opens_the_thread_asks(home, server):
    home.run("run", "--thread", "t", "go", code=4)
    with Terminal(home, "agentcli chat --thread t") as terminal:
        terminal.wait_for("Answer:")
        assert QUESTION in terminal.text
        terminal.send("no")
        wait_for(lambda: len(server.requests) == 2)
    assert server.requests[-1].last == "no"


def test_it_is_not_offered_where_no_answer_could_come(home, server):
    home.run("run", "--no-memory", "go")
    assert (
        "ask_user" not in server.requests[0].tool_names and "nobody can be asked" in server.requests[1].last
    )
