"""Leaving a chat and coming back to it, and typing while the agent works."""

import re
import threading

from support.disk import small_disk
from support.home import wait_for
from support.pty_chat import PtyChat
from support.server import DONE, Reply, call, delta, say, sse
from support.terminal import Chat

SLOW = "echo began >> ran; until [ -e gate-a ]; do sleep 0.1; done; echo OUT-$((1+1))"
NEVER_A_JOB = "[tools.shell]\nbackground = false"


def users(request):
    return [message["content"] for message in request.messages if message["role"] == "user"]


def test_a_closed_terminal_hands_over_the_command_the_messages_and_what_was_allowed(home, server):
    home.configure(NEVER_A_JOB, tools=["shell"])
    server.script(
        call("shell", command=SLOW), call("shell", command="touch second"), say("One."), say("Two.")
    )
    with Chat(home, "--thread t go") as chat:
        chat.wait_for("Allow shell?")
        assert chat.ask("window_bell_flag") == "1"
        chat.send("a")
        wait_for((home.dir / "ran").exists)
        chat.send("steer")
        chat.send("/queue later")
        chat.wait_for("queued", 2)
    wait_for(lambda: home.processes("--detach") and not home.processes("chat"))
    assert home.status()["t"]["state"] == "working"
    home.open_gate("a")
    assert home.run("attach").out == "One.\n\nTwo.\n"
    assert (home.dir / "ran").read_text() == "began\n" and (home.dir / "second").exists()
    assert server.requests[1].tool_results == ["OUT-2\n"]
    assert [users(each)[-1] for each in server.requests] == ["go", "steer", "steer", "later"]
    server.assert_each_request_extends_the_last()


def test_detach_hands_over_a_cut_answer_and_its_limits(home, server):
    server.script(call("echo", text="a"), say("Par", 600), call("echo", text="b"))
    with Chat(home, "--thread t --max-steps 3 --max-turns 1 go") as chat:
        chat.wait_for("Par")
        chat.send("/detach")
        chat.finish()
        assert "The work goes on" in chat.text
    assert "stopped after 3 steps" in home.run("attach", code=3).err
    assert "cut off" in server.requests[2].last and len(server.requests) == 4


def test_ctrl_d_asks_once_and_the_question_goes_along_to_a_chat_that_joins(home, server):
    home.configure(tools=["shell"])
    server.script(
        call("shell", command="echo once >> ran"), call("job_logs", taskId="x"), say("Done."), say("Mine.")
    )
    with Chat(home, "--thread t go") as chat:
        chat.wait_for("Allow shell?")
        chat.press("C-d")
        chat.wait_for("go on working after you leave?")
        chat.press("Escape")
        chat.wait_for("needs approval", 2)
        chat.press("C-d")
        chat.wait_for("go on working after you leave?", 2)
        chat.wait_for("Answer:")
        chat.send("y")
        chat.finish()
    assert home.status()["t"]["state"] == "needs-input"
    with Chat(home, "-c") as chat:
        chat.wait_for("Allow shell?")
        assert "A detached run is working" in chat.text
        chat.send("y")
        chat.wait_for("The detached run has ended.")
        chat.exchange("more", "Mine.")
        assert chat.text.count("Allowed shell once.") == 1
        assert chat.text.count("Done.") == 1 and (home.dir / "ran").read_text() == "once\n"
        chat.leave()
    home.wait_until_quiet()
    assert not home.status()


def test_a_chat_talks_to_the_run_that_it_joins_and_can_stop_it(home, server):
    home.configure("[agents.aide]\ndescription = 'Helps.'", agent="agents = ['aide']")
    home.run("run", "--thread", "t", "before the detached run")
    asking = [call("agent-aide", prompt="help"), say("Helped."), say("Heard.")]
    server.script(call("job", name="a"), say("Started."), *asking)
    home.run("run", "--detach", "--thread", "t", "go")
    home.wait_for_text("t", "Started.")
    with Chat(home, "-c") as chat:
        chat.wait_for("A detached run is working")
        chat.wait_for("Started.")
        chat.send("are you there?")
        chat.wait_for("Heard.")
        assert "Sent to the detached run" in chat.text and home.processes("--detach")
        chat.send("/usage")
        chat.wait_for("\ntotal")
        assert re.search(
            r"\n1 +20 +0 +10 .*\n2 +20 +0 +10 .*\nother +10 +0 +5 .*\ntotal +50 +0 +25", chat.text
        )
        chat.wait_for("75 tokens")
        chat.send("/stop")
        chat.wait_for("The detached run has ended.")
        wait_for(lambda: not home.processes("--detach"))


def test_an_idle_chat_leaves_nothing_and_on_hangup_can_say_stop(home, server):
    with Chat(home, "--thread idle go") as chat:
        chat.wait_for_answer("Hello.")
    home.wait_until_quiet()
    assert not home.status()
    home.configure('[chat]\non_hangup = "stop"', tools=["shell"])
    server.script(call("shell", command=SLOW))
    with Chat(home, "-y --thread t go"):
        wait_for((home.dir / "ran").exists)
    home.wait_until_quiet()
    assert len(server.requests) == 2


def test_typing_steers_and_a_slow_command_makes_way(home, server):
    home.configure('[jobs]\nauto_after = "1h"', tools=["shell"])
    server.script(call("shell", command=SLOW), say("Heard."), say("Done."), say("Again."))
    with Chat(home, "-y --thread t go") as chat:
        wait_for((home.dir / "ran").exists)
        chat.exchange("use the other file", "Heard.")
        assert (
            chat.text.count("› use the other file") == 1
            and users(server.requests[1])[-1] == "use the other file"
        )
        home.open_gate("a")
        chat.wait_for_answer("Done.")
        server.assert_each_request_extends_the_last()
        chat.exchange("/undo", "Took back “use the other file”")
        chat.press("C-u")
        chat.exchange("instead", "Again.")
        assert "other file" not in server.requests[-1].text and server.requests[-1].text.count("OUT-2") == 1


def test_an_open_chat_shows_sent_messages_and_the_turns_of_other_processes(home, server):
    gate = threading.Event()
    usage = sse({"choices": [], "usage": {"prompt_tokens": 700, "completion_tokens": 77}})
    elsewhere = Reply([gate.wait, delta("stop", content="Elsewhere."), usage, DONE])
    server.script(say("Hello."), say("Noted."), call("echo", text="x"), elsewhere, say("Here."))
    with Chat(home, "--thread t go") as chat:
        chat.wait_for_answer("Hello.")
        home.run("send", "--thread", "t", "--from", "ci", "The build is red")
        chat.wait_for_answer("Noted.")
        assert "The build is red" in chat.text and not home.processes("--detach")
        gate.set()
        home.run("run", "--thread", "t", "from a script")
        chat.wait_for("Elsewhere.")
        chat.wait_for("context 777")
        chat.exchange("and you?", "Here.")
        for each in ("from a script", "Elsewhere.", "Noted.", "Here."):
            assert chat.text.count(each) == 1


def test_chat_c_takes_this_projects_thread_and_resume_moves(home, server):
    home.configure(tools=["shell"])
    for name in ("first", "second"):
        (home.dir / name).mkdir()
        home.run("run", "--thread", name, f"in {name}", cwd=home.dir / name)
    server.script(call("shell", command="touch here"), say("Made."))
    with Chat(home, "-y -c", before="cd first;") as chat:
        chat.wait_for("in first")
        chat.exchange("/resume second", "Moved to")
        chat.exchange("make it", "Made.")
    assert (home.dir / "second" / "here").exists()


def test_it_offers_to_go_on_at_the_step_limit_and_changes_effort_and_check(home, server):
    server.script(call("echo", text="a"), say("Done."))
    with Chat(home, "--max-steps 1") as chat:
        chat.exchange("/effort high", "effort is high")
        chat.exchange("/check touch checked", "must pass")
        chat.send("go")
        chat.wait_for("Go on for 1 more?")
        chat.wait_for("Answer:")
        chat.send("y")
        chat.wait_for("passed")
        assert "Done." in chat.text and (home.dir / "checked").exists()
    assert server.requests[-1].body["reasoning_effort"] == "high"


def test_ctrl_d_asks_during_an_answer_and_steering_that_was_never_taken_is_shown(home, server):
    server.script(say("Par", 600))
    with Chat(home, "--thread t go") as chat:
        chat.wait_for("Par")
        chat.send("steer")
        chat.wait_for("queued")
        chat.press("C-d")
        chat.wait_for("go on working after you leave?")
        chat.press("C-d")
        chat.finish()
        assert "steer" in chat.text.partition("Not sent:")[2]


def test_a_joined_chat_does_not_go_on_with_what_was_stopped(home, server):
    home.configure(tools=["shell"])
    server.script(call("shell", command="touch never"), say("Fine."))
    home.run("run", "--detach", "--thread", "t", "go")
    home.wait_for_question("t")
    home.run("send", "--thread", "t", "hurry")
    with Chat(home, "-y --thread t") as chat:
        chat.wait_for("Allow shell?")
        assert "stopped" not in chat.text
        home.run("stop", "--thread", "t")
        chat.wait_for("The detached run has ended.")
        chat.exchange("and now?", "Fine.")
    assert [users(each) for each in server.requests] == [["go"], ["go", "hurry", "and now?"]]
    assert not (home.dir / "never").exists()


def test_a_chat_that_joins_during_an_answer_shows_it_once_and_not_as_interrupted(home, server):
    gate = threading.Event()
    server.script(call("echo", text="a"), say("Be", 0.7, "gun", gate.wait, " and ended."))
    home.run("run", "--detach", "--thread", "t", "go")
    home.wait_for_text("t", '"draft"')
    with Chat(home, "--thread t") as chat:
        chat.wait_for("A detached run is working")
        gate.set()
        chat.wait_for("Begun and ended.")
        assert (chat.text.count("Begun"), chat.text.count("✓ echo")) == (1, 1)
        assert "Interrupted" not in chat.text


def test_a_turn_that_a_full_disk_kept_from_being_handed_over_is_not_done(home, server):
    server.script(say("Par", 600))
    with small_disk(home) as disk:
        chat = PtyChat(home, "--thread", "t", "go")
        wait_for(lambda: server.requests)
        disk.fill()
        chat.hang_up()
        home.wait_until_quiet()
        assert home.status()["t"]["state"] == "interrupted"
