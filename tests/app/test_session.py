"""`Agent.session()`: a program can do what chat can."""

import asyncio
import gc
import itertools
import json
import os
import shutil
import sys
import threading

import pytest

from agentcli import Agent, AgentError, Answer, Chunk, ToolContext, UsageError

from support.home import wait_for
from support.server import call, calls, refuse, say
from support.threads import contents

pytestmark = pytest.mark.usefixtures("inside_the_home")


def in_session(scenario, agent=None, **options):
    async def main():
        async with (agent or Agent.from_config()).session(**{"thread": "t"} | options) as session:
            return await scenario(session)

    return asyncio.run(main())


async def until(events, chunk_type):
    async for chunk in events:
        if chunk.type == chunk_type:
            return chunk.payload
    raise AssertionError(f"the session closed before {chunk_type}")


def test_a_result_wakes_an_open_session_and_events_span_its_runs(home, server):
    server.script(call("job", name="a"), say("Begun."), say("Meanwhile."), say("Woken."))

    async def scenario(session):
        events = session.events()
        await session.send("go")
        await until(events, "finish")
        assert [job.tool_name for job in await session.jobs.list()] == ["job"]
        await session.send("chat", queue=True)
        await until(events, "run-start")
        await until(events, "finish")
        home.open_gate("a")
        end = await session.wait_idle()
        assert session.status()["state"] == "done"
        return end

    end = in_session(scenario)
    assert (end["reason"], end["text"], end["pendingTaskIds"]) == ("done", "Meanwhile.\n\nWoken.", [])
    assert server.requests[-1].text.count("RESULT-a-END") == 1
    server.assert_each_request_extends_the_last()


def test_a_message_steers_the_running_turn_unless_it_is_queued(server):
    gate = threading.Event()
    held = call("echo", text="x")
    held.body.insert(0, gate.wait)
    server.script(held, say("Steered."), say("Next."))

    async def scenario(session):
        await session.send("go")
        await asyncio.to_thread(wait_for, lambda: server.requests)
        await session.send("later", queue=True)
        await session.send("now")
        gate.set()
        await session.wait_idle()

    in_session(scenario)
    assert [request.last for request in server.requests] == ["go", "now", "later"]


@pytest.mark.parametrize("options", [{}, {"thread": None}])
def test_rewinding_to_an_earlier_prompt(server, options):
    async def scenario(session):
        for text in ("one", "two", "three"):
            await session.send(text)
            await session.wait_idle()
        third, second, _ = session.prompts()
        assert [each.text for each in await session.rewind(second.id)] == ["two", "Hello.", "three", "Hello."]
        with pytest.raises(UsageError, match="not the id of a prompt"):
            await session.rewind(third.id)
        await session.send("instead")
        await session.wait_idle()

    in_session(scenario, **options)
    assert [each["content"] for each in server.requests[-1].messages[1:]] == ["one", "Hello.", "instead"]


def test_abort_retry_and_undo(server):
    gate = threading.Event()
    server.script(say("Half", gate.wait), refuse(400, "broke"), say("Whole."), say("Other."))

    async def scenario(session):
        await session.send("one")
        await until(session.events(), "text-delta")
        session.abort()
        reasons = [(await session.wait_idle())["reason"]]
        for _ in range(2):
            await session.retry()
            reasons.append((await session.wait_idle())["reason"])
        assert [message.text for message in await session.undo()] == ["one", "Whole."]
        await session.send("two")
        await session.wait_idle()
        return reasons

    assert in_session(scenario) == ["aborted", "error", "done"]
    gate.set()
    assert [contents(request) for request in server.requests] == [["one"]] * 3 + [["two"]]


def test_jobs_can_be_resumed_and_cancelled(home, server):
    (home.dir / "f.py").write_text(
        "def ask(ctx):\n    return ctx.resume_data if ctx.resumed else ctx.suspend()"
    )
    home.configure('[tools.ask]\nfunction = "f.py:ask"\nbackground = true', tools=["ask", "job"])
    server.script(call("ask"), say("Asked."), call("job", name="a"), say("Ok."))

    async def scenario(session):
        await session.send("go")
        end = await session.wait_idle()
        assert end["reason"] == "needs-input"
        events = session.events()
        await session.jobs.resume(end["pendingTaskIds"][0][:6], "north")
        await session.jobs.cancel((await until(events, "background-task-started"))["taskId"])
        return await session.wait_idle()

    assert sorted(task["status"] for task in in_session(scenario)["tasks"]) == ["cancelled", "completed"]
    assert "north" in server.requests[2].last


def test_sessions_share_a_process_and_each_has_its_own_directory(home, server):
    def where(context: ToolContext):
        return context.directory.name

    def reply(request):
        steps = [call("shell", command="cat name"), call("read_file", path="name"), call("where")]
        return [*steps, say(" ".join(request.tool_results))][len(request.tool_results)]

    async def work(name):
        (folder := home.dir / name).mkdir()
        (folder / "name").write_text(name)
        agent = Agent("mock/m", tools=["shell", "read_file", where], allow=["shell"])
        async with agent.session(thread=name, cwd=folder) as session:
            await session.send("go")
            return (await session.wait_idle())["text"]

    async def main():
        return await asyncio.gather(*map(work, "abc"))

    server.script(reply)
    assert asyncio.run(main()) == ["a a a", "b b b", "c c c"]
    assert os.getcwd() == str(home.dir)
    assert json.loads((home.data / "origins/b.json").read_text())["directory"] == str(home.dir / "b")
    with pytest.raises(UsageError, match="cwd should be an existing directory"):
        Agent.from_config().stream("go", cwd=home.dir / "missing")


def test_it_keeps_no_chunk_that_nobody_will_read(server):
    server.script(say(*["word "] * 3000))

    async def scenario(session):
        session.events()  # a reader that was dropped
        await session.send("go")
        await session.wait_idle()
        gc.collect()
        return sum(
            isinstance(each, Chunk) and each.payload.get("text") == "word " for each in gc.get_objects()
        )

    assert in_session(scenario) == 0


def test_a_plain_call_makes_no_job_folder(home, server):
    server.script(call("read_file", path="config.toml"), say("Read."))
    home.configure(tools=["read_file"])
    home.run("run", "go")
    assert "default_agent" in server.requests[-1].last
    assert not any((home.data / name).exists() for name in ("jobs", "bells", "supervisors"))


def test_detach_lets_the_jobs_be_answered_with_nobody_there(home, server):
    server.script(call("job", name="a"), say("Begun."), say("Woken."))

    async def scenario(session):
        await session.send("go")
        await until(session.events(), "finish")
        await session.detach()

    in_session(scenario)
    home.open_gate("a")
    wait_for(lambda: len(server.requests) == 3)
    assert "Woken." in home.run("attach").out

    closure = Agent.from_config(hooks={"before_tool_call": lambda _: None})
    with pytest.raises(UsageError, match="cannot detach"):
        in_session(lambda session: session.detach(), closure)


def test_a_message_outlasts_a_detached_run_that_cannot_start(home, server, monkeypatch):
    server.script(say(600), say("Done."))
    busy = home.start("run", "--thread", "t", "first")
    wait_for(lambda: server.requests)

    async def scenario(session):
        sending = asyncio.create_task(session.send("second"))  # it waits for the thread
        await until(session.events(), "run-start")
        monkeypatch.setattr(sys, "executable", shutil.which("false"))
        with pytest.raises((AgentError, OSError)):
            await session.detach()
        await sending

    in_session(scenario)
    busy.signal(9)
    home.run("attach", "--thread", "t")
    assert server.requests[-1].text.count("second") == 1


def test_detach_does_not_wait_for_a_call_that_was_stopped_meanwhile(server):
    began = asyncio.Event()
    server.script(call("endless"), say("Gone on."))

    async def endless():
        began.set()
        await asyncio.Event().wait()

    async def scenario(session):
        await session.send("go")
        await began.wait()
        handing_over = asyncio.create_task(session.current_run.pause())
        await asyncio.sleep(0)
        assert not handing_over.done()
        session.abort()
        await asyncio.wait_for(handing_over, 10)

    in_session(scenario, Agent("mock/m", tools=[endless]))


def steered_twice(server, *replies):
    """Returns the start of a scenario: a turn of two calls, each of which is followed by a steering message."""
    gates = threading.Event(), threading.Event()
    steps = [call("echo", text=f"{word} " * 300) for word in ("first", "second")]
    for step, gate in zip(steps, gates, strict=True):
        step.body.insert(0, gate.wait)
    rest = itertools.chain(steps, replies)
    server.script(lambda request: say("SUMMARY") if is_for_summary(request) else next(rest))

    async def steer(session):
        await session.send("the task")
        for number, gate in enumerate(gates, 1):
            await asyncio.to_thread(wait_for, lambda number=number: len(answered(server)) == number)
            await session.send(f"steer {number}")
            gate.set()
        assert (await session.wait_idle())["reason"] == "done"

    return steer


def is_for_summary(request):
    return request.messages[0]["content"].startswith("Summarise")


def answered(server):
    return [request for request in server.requests if not is_for_summary(request)]


def test_undo_takes_back_one_steering_message_at_a_time(server):
    steer = steered_twice(server, say("Done."), say("Retried."), say("Anew."))

    async def scenario(session):
        await steer(session)
        await session.retry()
        await session.wait_idle()
        taken = [(await session.undo())[0].text for _ in range(2)]
        await session.send("instead")
        await session.wait_idle()
        return taken

    assert in_session(scenario) == ["steer 2", "steer 1"]
    _, once, twice, retried, instead = server.requests
    assert retried.messages == twice.messages
    assert instead.messages[:-1] == once.messages[:-1] and instead.last == "instead"


def test_compacting_after_steering_keeps_calls_with_their_results(server):
    steer = steered_twice(server, say("Done."), say("Next."), say("Other."))

    async def scenario(session):
        await steer(session)
        await session.compact()
        await session.send("next")
        await session.wait_idle()
        assert [(await session.undo())[0].text for _ in range(2)] == ["next", "steer 2"]
        await session.send("other")
        await session.wait_idle()

    in_session(scenario)
    [summarised] = filter(is_for_summary, server.requests)
    assert "the task" in summarised.last and "steer 1" in summarised.last
    (summary, *kept), after_undo = map(contents, answered(server)[-2:])
    assert "SUMMARY" in summary and kept == ["steer 2", "Done.", "next"]
    assert after_undo == [summary, "other"]


def test_a_summary_in_the_middle_of_a_turn_keeps_the_task_and_its_steering(server):
    in_session(steered_twice(server, say("Done.")), context_tokens=1200)
    last = answered(server)[-1]
    assert "SUMMARY" in contents(last)[0] and "first first" not in last.text
    assert [last.text.count(each) for each in ("the task", "steer 1", "steer 2")] == [1, 1, 1]


def test_a_program_is_asked_about_each_edit_and_its_open_question_can_be_approved(home, server):
    home.configure(tools=["write_file"])
    server.script(calls(*(("write_file", {"path": name, "content": "x"}) for name in "abc")), say("Done."))
    asked = []

    def ask(question):
        asked.append(question.args["path"])
        return Answer() if question.args["path"] == "a" else None

    async def scenario(session):
        await session.send("go")
        return await session.wait_idle()

    assert in_session(scenario, ask=ask)["reason"] == "needs-input" and asked[:2] == ["a", "b"]
    home.run("approve", "--thread", "t")
    wait_for((home.dir / "b").exists)
    assert not (home.dir / "c").exists()
    home.run("stop", "--thread", "t")
