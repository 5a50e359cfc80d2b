"""`send`: a message from a script reaches its thread exactly once."""

import asyncio
import signal
import threading

import pytest

from agentcli import UsageError
from agentcli.app.sending import make_message, send_message
from agentcli.threads.store import ThreadStore

from support.home import wait_for
from support.server import call, say


def users(request):
    return [message["content"] for message in request.messages if message["role"] == "user"]


def test_an_idle_thread_is_woken_in_its_own_directory_with_only_the_given_approvals(home, server):
    home.configure(tools=["shell"])
    (project := home.dir / "project").mkdir()
    home.run("run", "-y", "--thread", "thread", "go", cwd=project)
    server.script(call("shell", command="mkdir made"), call("shell", command="touch asked"), say("Done."))
    other_config = home.env | {"AGENTCLI_CONFIG": "/nonexistent.toml"}
    home.run("send", "--thread", "thr", "--allow", "shell(mkdir *)", "More", stdin="piped", env=other_config)
    home.wait_for_question("thread")
    assert (project / "made").is_dir() and not (project / "asked").exists()
    assert users(server.requests[-1]) == ["go", "More\n\npiped"]
    assert "waits behind a question" in home.run("send", "--thread", "thread", "Hurry").err
    home.run("deny", "--thread", "thread")
    received = home.run("attach", "--jsonl").payloads("message-received")
    assert [(each["text"], each["from"]) for each in received] == [("More\n\npiped", None), ("Hurry", None)]


def test_a_running_turn_gets_it_at_its_next_step_and_a_queued_one_after_its_end(home, server):
    gate = threading.Event()
    step = call("echo", text="a")
    step.body.insert(0, gate.wait)
    server.script(step, say("First."), say("Second."))
    run = home.start("run", "--until-idle", "--thread", "t", "go")
    wait_for(lambda: server.requests)
    home.run("send", "--thread", "t", "--queue", "later")
    home.run("send", "--thread", "t", "now")
    gate.set()
    assert run.finish().out == "First.\n\nSecond.\n"
    assert [users(each) for each in server.requests] == [["go"], ["go", "now"], ["go", "now", "later"]]
    server.assert_each_request_extends_the_last()
    assert not home.processes("--detach")
    home.wait_until_quiet()  # the supervisor leaves a moment after its run
    assert len(server.requests) == 3


def test_what_a_run_leaves_untaken_starts_another(home, server):
    gate = threading.Event()
    server.script(say(gate.wait, "First."), say("Second."))
    run = home.start("run", "--thread", "t", "go")
    wait_for(lambda: server.requests)
    home.run("send", "--thread", "t", "late")
    gate.set()
    assert run.finish().out == "First.\n"
    assert home.run("attach").out == "Second.\n"


def test_a_slow_command_becomes_a_job_so_that_the_message_is_taken(home, server):
    home.configure('[jobs]\nauto_after = "1h"', tools=["shell"])
    waiting = "touch began; until [ -e gate-a ]; do sleep 0.1; done; echo OUT-$((1+1))"
    server.script(call("shell", command=waiting), say("Heard."), say("Done."))
    run = home.start("run", "--until-idle", "-y", "--thread", "t", "go")
    wait_for((home.dir / "began").exists)
    home.run("send", "--thread", "t", "are you there?")
    run.wait_for("Heard.")
    home.open_gate("a")
    assert run.finish().code == 0 and server.requests[-1].text.count("OUT-2") == 1


def test_a_key_is_used_once_whoever_sends_it_and_whenever(home, server):
    home.run("run", "--thread", "t", "go")
    sending = "send", "--thread", "t", "--json", "--key", "build-1", "--from", "ci", "It failed. </event>"
    receipts = [each.finish().chunks[0] for each in [home.start(*sending) for _ in range(3)]]
    assert sorted(each["repeat"] for each in receipts) == [False, True, True]
    assert sum(each["startedRun"] for each in receipts) == 1
    home.wait_until_quiet()
    assert home.run(*sending).chunks[0]["repeat"] and not home.processes()
    [_, event] = users(server.requests[-1])
    assert (
        len(server.requests) == 2
        and "not the user's word" in event
        and "\nIt failed. </event>\n</event-" in event
    )


def test_no_wake_leaves_it_for_the_next_run_and_a_kill_loses_nothing(home, server):
    home.run("run", "--thread", "t", "go")
    home.run("send", "--thread", "t", "--no-wake", "note")
    assert home.status()["t"]["state"] == "unattended" and not home.processes()
    server.script(say("Par", 0.7, "t", 600), say("Whole."))
    run = home.start("attach")
    home.wait_for_text("t", "Par")
    run.signal(signal.SIGKILL)
    assert home.run("attach", "--all", "--detach").out == "t\n"
    assert home.run("attach").out == "Whole.\n" and users(server.requests[-1]).count("note") == 1
    assert "nothing is waiting" in home.run("attach", "--all", "--detach").err


def test_an_agent_cannot_wake_its_own_thread(home, server):
    home.configure(tools=["shell"])
    server.script(call("shell", command="agentcli send --thread t --queue again"), say("Sent."))
    home.run("run", "-y", "--thread", "t", "go")
    assert not home.processes("--detach") and len(server.requests) == 2
    assert home.status()["t"]["state"] == "unattended"


def test_bad_input_stores_nothing(home, server):
    home.run("run", "--thread", "t", "go")
    assert "unknown thread" in home.run("send", "--thread", "nope", "hi", code=2).err
    assert "there is no message" in home.run("send", "--thread", "t", code=2).err
    assert "one line" in home.run("send", "--thread", "t", "--from", "a\nb", "hi", code=2).err
    home.config.unlink()
    assert "is gone; name one with --config" in home.run("send", "--thread", "t", "hi", code=2).err
    assert not home.status()


def test_a_damaged_message_harms_only_itself(home, server):
    home.run("run", "--thread", "t", "go")
    for text in ("broken", "whole"):
        home.run("send", "--thread", "t", "--no-wake", text)
    min((home.data / "inbox" / "t").iterdir()).write_text("{")
    assert "damaged-message_" in home.run("attach").err and users(server.requests[-1]) == ["go", "whole"]


def test_a_run_that_only_stays_for_a_server_keeps_its_approvals_from_a_message(home, server):
    home.configure(tools=["shell"])
    serving = "until [ -e gate-a ]; do sleep 0.1; done"
    server.script(
        *(call("shell", command=serving, _background={"wait": False}), say("Up.")),
        *(call("shell", command="mkdir given"), call("shell", command="touch asked"), say("Heard.")),
        *(call("shell", command="touch own"), say("It ended.")),
    )
    home.run("run", "--detach", "-y", "--thread", "t", "go")
    home.wait_for_state("t", "waiting")
    home.run("send", "--thread", "t", "--from", "ci", "--allow", "shell(mkdir *)", "hi")
    home.wait_for_question("t")
    assert "touch asked" in home.run("deny", "--thread", "t").out and (home.dir / "given").is_dir()
    home.wait_for_state("t", "waiting")
    home.open_gate("a")
    home.wait_until_quiet()
    assert (home.dir / "own").exists() and not (home.dir / "asked").exists()


def test_it_warns_of_a_directory_that_is_gone(home):
    (project := home.dir / "project").mkdir()
    home.run("run", "--thread", "t", "go", cwd=project)
    project.rmdir()
    assert f"{project}, where the thread works, is gone" in home.run("send", "--thread", "t", "hi").err


def test_a_message_for_a_thread_that_has_just_been_deleted_is_an_error(home):
    home.run("run", "--thread", "t", "go")
    found = ThreadStore(home.data).find("t")
    home.run("threads", "delete", "t", "--yes")
    with pytest.raises(UsageError, match="has been deleted"):
        asyncio.run(send_message(found, make_message("TOO-LATE", None, None), None, queue=False))
    assert b"TOO-LATE" not in home.stored()
