"""Long threads never dead-end."""

import asyncio
import itertools

import pytest

from agentcli.app.runtime import Runtime
from agentcli.config.resolve import Options
from agentcli.core.messages import Message, ToolCall, ToolResult
from agentcli.loop.run_context import Frontend

from support.home import script_tool
from support.server import call, refuse, say
from support.threads import contents, dialogue, seed


class SmallModel:
    """Refuses long requests, writes summaries, and otherwise follows a script."""

    def __init__(self, server, characters, *replies):
        self.read, self.answered = [], []
        self._characters = characters
        self._replies = itertools.chain(replies, itertools.repeat(say("Ok.")))
        server.script(self)

    def __call__(self, request):
        if len(request.text) > self._characters:
            return refuse(400, "This model's maximum context length is 1000 tokens.")
        if request.messages[0]["content"].startswith("Summarise"):
            self.read.append(request.last)
            return say(f"SUMMARY-{len(self.read)}")
        self.answered.append(request)
        return next(self._replies)


def long_thread(home, count=40):
    return seed(home.data, "t", *(f"fact-{number}. {'filler ' * 60}" for number in range(count)))


def test_an_overflow_is_summarised_in_pieces_that_fit_and_then_the_prefix_holds(home, server):
    thread = long_thread(home, 100)
    before = thread.path.read_text()
    model = SmallModel(server, 6_000)
    outcome = home.run("run", "--thread", "t", "--jsonl", "next")
    assert (outcome.end["text"], "full history stays on disk" in outcome.err) == ("Ok.", True)
    assert outcome.end["usage"]["totalTokens"] == 15 * (len(model.read) + 1)
    assert f"SUMMARY-{len(model.read)}" in contents(model.answered[0])[0] and "SUMMARY-1" in model.read[1]
    seen = "".join(model.read) + model.answered[0].text
    assert all(seen.count(f"fact-{number}.") == 1 for number in range(100))
    assert thread.path.read_text().startswith(before)

    server.requests[:] = model.answered
    home.run("run", "-c", "again")
    assert len(server.requests) == 2
    server.assert_each_request_extends_the_last()


def test_summaries_count_toward_the_token_limit(home, server):
    long_thread(home, 100)
    model = SmallModel(server, 6_000, call("echo", text="one"))
    outcome = home.run("run", "--thread", "t", "--max-total-tokens", "40", "next", code=3)
    assert "--max-total-tokens" in outcome.err and len(model.answered) == 1


def test_context_tokens_compacts_in_a_large_step_and_a_running_job_survives(home, server):
    long_thread(home)
    model = SmallModel(
        server, 99_999, call("job", name="a"), say("Started."), say("Ok.", lambda: home.open_gate("a"))
    )
    home.run("run", "--thread", "t", "go")
    seed(home.data, "t", *["padding " * 100] * 6)
    home.configure(agent="context_tokens = 2000")
    del server.requests[:]
    assert home.run("run", "-c", "--until-idle", "next").err.count("summarised") == 1
    assert max(len(request.text) for request in server.requests) < 2000 * 4
    compacted, follow_up = model.answered[-2:]
    assert len(compacted.text) < 2000 * 4 / 2 and 'job {"name":"a"} (job ' in contents(compacted)[0]
    assert follow_up.messages[: len(compacted.messages)] == compacted.messages
    assert follow_up.text.count("RESULT-a-END") == 1


def test_a_tool_result_that_cannot_fit_is_summarised_and_the_task_is_kept(home, server):
    home.configure(script_tool("dump", "seq 3000"), tools=["dump"])
    model = SmallModel(server, 6_000, call("dump"))
    assert home.run("run", "--no-memory", "Count for me").out == "Ok.\n"
    assert "\n3000" in model.read[-1] and model.answered[-1].last.endswith("request:\nCount for me")


def test_a_message_that_cannot_fit_is_an_error_and_leaves_the_thread_as_it_was(home, server):
    seed(home.data, "t", "one", "two")
    model = SmallModel(server, 6_000)
    assert "too long for mock/m" in home.run("run", "--thread", "t", "word " * 3000, code=1).err
    home.configure(agent="context_tokens = 1000")
    del server.requests[:]
    assert "context_tokens is 1,000" in home.run("run", "--thread", "t", "word " * 3000, code=1).err
    home.run("run", "--thread", "t", "three")
    assert [contents(request) for request in server.requests] == [["one", "two", "three"]]
    assert len(model.answered) == 1


def test_a_summary_that_fails_changes_nothing(home, server):
    thread = long_thread(home)
    server.script(refuse(400, "maximum context length exceeded"), refuse(400, "out of order"))
    assert "could not be summarised" in home.run("run", "--thread", "t", "next", code=1).err
    assert len(list(thread.entries())) == 41


def test_compacting_on_request_keeps_the_last_exchange(home, server):
    async def compact():
        async with Runtime.load(home.config).session(
            "main", Options(), thread, Frontend("session")
        ) as session:
            events = session.events()
            await session.compact()
        return [chunk.payload["message"] async for chunk in events if chunk.type == "notice"]

    thread = long_thread(home, 6)
    model = SmallModel(server, 99_999)
    assert asyncio.run(compact())[-1].startswith("summarised 4 earlier messages")
    home.run("run", "--thread", "t", "next")
    sent = contents(model.answered[0])
    assert "SUMMARY-1" in sent[0] and [text[:6] for text in sent[1:]] == ["fact-4", "fact-5", "next"]


def test_a_summary_that_is_cut_off_is_asked_for_again_or_changes_nothing(home, server):
    thread = long_thread(home, 6)
    overflow, cut_off = refuse(400, "maximum context length exceeded"), say("FRAGMENT", finish="length")
    server.script(overflow, cut_off)
    assert (
        "is unchanged: mock/m reached its output limit"
        in home.run("run", "--thread", "t", "next", code=1).err
    )
    assert len({request.messages[0]["content"] for request in server.requests[1:]}) == 3
    server.script(overflow, cut_off, say("RAMBLING " * 2_000), say("WHOLE"), say("Ok."))
    home.run("run", "--thread", "t", "again")
    assert contents(server.requests[-1])[0].endswith("\nWHOLE")
    assert "FRAGMENT" not in thread.path.read_text()


def step(name, size):
    return [
        Message("assistant", [ToolCall(name, "echo", {"text": name})]),
        Message("tool", [ToolResult(name, "echo", f"RESULT-{name} " + "filler " * size)]),
    ]


@pytest.mark.parametrize("kind", [None, "event"])
def test_a_message_inside_a_turn_costs_neither_the_task_nor_the_unread_results(home, server, kind):
    turn = [
        Message.user("TASK"),
        *step("a", 900),
        Message.user("EARLY", kind),
        *step("b", 900),
        *step("c", 200),
    ]
    seed(home.data, "t", *dialogue("OLD", "Ok."), *turn, Message.user("LATE", kind))
    model = SmallModel(server, 99_999)
    home.run("run", "--thread", "t", "--context-tokens", "1000", "NEWEST")
    summary, _, result, *latest = contents(model.answered[0])
    assert summary.endswith("request:\nTASK" if kind else "request:\nTASK\n\nEARLY")
    assert result.startswith("RESULT-c") and latest == ["LATE", "NEWEST"]
    assert ("(not the user): EARLY" in "".join(model.read)) == bool(kind)


def test_a_message_sent_during_a_summary_is_in_the_next_request_and_the_summary_is_paid_for(home, server):
    long_thread(home)
    model = SmallModel(server, 6_000)

    def reply(request):
        if request.messages[0]["content"].startswith("Summarise") and not model.read:
            home.run("send", "--thread", "t", "MEANWHILE")
        return model(request)

    server.script(reply)
    used = home.run("run", "--thread", "t", "--jsonl", "next").end["usage"]["totalTokens"]
    home.wait_until_quiet()
    assert [each.last.endswith("MEANWHILE") for each in model.answered] == [True]
    [listed] = home.run("threads", "list", "--jsonl").chunks
    assert home.status("--all")["t"]["usage"]["totalTokens"] == listed["usage"]["totalTokens"] == used > 15
