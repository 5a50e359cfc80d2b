"""Questions that wait: `approve`, `deny`, and `attach` on a run that needs an answer."""

import json
import re

import pytest

from support.home import kill, wait_for
from support.server import call, calls, say
from support.terminal import Terminal

ON_IDLE = 'on_idle = ["sh", "-c", "cat >> notified; echo >> notified"]'
HELPER = '[agents.helper]\ndescription = "Helps."\ntools = ["shell"]\nbackground = {background}\n'


def leave_asking(home, server, *replies, flags=()):
    server.script(*replies)
    home.run("run", "--detach", "--thread", "t", *flags, "go")
    return home.wait_for_question("t")


def ran(home):
    return (home.dir / "ran").read_text().split()


def test_a_detached_run_waits_and_one_of_two_approvals_counts(home, server):
    home.configure(tools=["shell"], top=ON_IDLE)
    asked = leave_asking(home, server, call("shell", command="echo once >> ran"), say("Done."))["questionId"]
    line = home.status()["t"]
    assert (line["state"], line["detail"]) == ("needs-input", "shell needs approval: echo once >> ran")
    assert line["next"] == [f"agentcli approve {asked}", f"agentcli deny {asked}"]
    assert f"agentcli approve {asked}" in home.run("attach", code=4).err
    told = json.loads(wait_for(lambda: (home.dir / "notified").read_text()))
    assert (told["reason"], told["question"]["args"]) == ("needs-input", {"command": "echo once >> ran"})
    assert len(server.requests) == 1

    outcomes = [each.finish() for each in [home.start("approve", "--thread", "t") for _ in range(2)]]
    assert sorted((each.code, each.out) for each in outcomes) == [
        (0, "Approved shell:\necho once >> ran\n"),
        (2, ""),
    ]
    assert home.run("attach", "--thread", "t").out == "Done.\n" and ran(home) == ["once"]


def wait_unseen(home, text):
    """Waits for a question without having it shown."""
    file = home.data / "paused" / "t.json"
    wait_for(lambda: file.exists() and text in file.read_text(), "the question")


def test_an_answer_takes_only_a_question_that_was_named_or_shown_in_full(home, server):
    home.configure(tools=["shell"])
    wide, tall = f"echo wide >> ran # {'x' * 300}; rm a.txt", "true\n" * 30 + "echo tall >> ran"
    commands = [wide, "echo unseen >> ran", tall, "echo last >> ran"]
    server.script(*(call("shell", command=each) for each in commands), say("Done."))
    home.run("run", "--detach", "--thread", "t", "go")
    wait_unseen(home, "wide")
    shown = home.run("status").out
    assert wide.replace(" ", "") in re.sub(r"[\s│]", "", shown)
    first = re.search(r"agentcli approve (\S+)", shown)[1]
    home.run("approve", "--thread", "t")

    wait_unseen(home, "unseen")
    assert "is no open question" in home.run("approve", first, code=2).err
    assert "│ echo unseen >> ran" in home.run("approve", "--thread", "t", code=4).err and ran(home) == [
        "wide"
    ]
    home.run("deny", "t", "not", "this")

    wait_unseen(home, "tall")
    shown = home.run("status").out
    assert "agentcli approve" not in shown and "agentcli attach --thread t" in shown
    with Terminal(home, "agentcli approve t") as terminal:
        terminal.wait_for("Allow shell?")
        assert "echo tall" in terminal.text
        terminal.send("y")
        terminal.finish()

    wait_unseen(home, "last")
    stored = json.loads((file := home.data / "paused" / "t.json").read_text())
    stored["questions"][0]["asked_at"] += 3600  # the clock has gone back since
    (home.dir / "draft").write_text(json.dumps(stored))
    (home.dir / "draft").replace(file)
    home.run("approve", home.status()["t"]["question"]["questionId"])
    replay = home.run("attach", "--thread", "t", "--jsonl")
    asked, answered = replay.payloads("question"), replay.payloads("question-answered")
    assert [each["preview"] for each in asked] == commands and asked[0]["questionId"] == first
    assert answered == [
        {"questionId": each["questionId"], "approved": "unseen" not in each["preview"]} for each in asked
    ]
    assert ran(home) == ["wide", "tall", "last"] and "not this" in server.requests[-1].tool_results[1]


def test_a_question_outlasts_kill_9_with_the_calls_behind_it_and_what_was_allowed(home, server):
    home.configure(tools=["shell"])
    commands = ["echo first >> ran", "touch asked", "echo last >> ran"]
    step = calls(*(("shell", {"command": each}) for each in commands))
    leave_asking(home, server, step, say("Done."))
    home.run("approve", "--thread", "t")
    wait_for(lambda: "touch asked" in str(home.status()["t"]["question"]))
    home.kill_detached()
    assert home.status()["t"]["state"] == "needs-input"
    assert "touch asked" in home.run("attach", "--thread", "t", code=4).err

    assert home.run("deny", "--thread", "t", "not", "that").out.startswith("Refused shell:")
    wait_for(lambda: "echo last" in str(home.status()["t"]["question"]))
    home.run("approve", "--thread", "t")
    home.wait_for_state("t", "done")
    assert ran(home) == ["first", "last"] and not (home.dir / "asked").exists()
    assert "not that" in server.requests[-1].tool_results[1] and len(server.requests) == 2
    shown = home.run("threads", "show", "t").out.splitlines()
    answers = ["Allowed shell once.", "Refused shell: not that", "Allowed shell once."]
    assert [line for line in shown if line.startswith(("Allowed", "Refused"))] == answers


def test_the_run_that_an_answer_starts_keeps_the_approvals_of_the_one_that_asked(home, server):
    home.configure(tools=["shell"])
    replies = call("shell", command="touch asked"), call("shell", command="mkdir free"), say("Done.")
    leave_asking(home, server, *replies, flags=["--allow", "shell(mkdir *)"])
    home.kill_detached()
    home.run("approve", "--thread", "t")
    assert home.run("attach", "--thread", "t").out == "Done.\n"
    assert (home.dir / "asked").exists() and (home.dir / "free").is_dir()


def test_an_edit_is_asked_again_if_it_would_now_do_something_else(home, server):
    home.configure(tools=["edit_file"])
    (file := home.dir / "a.txt").write_text("one\ntwo\n")
    leave_asking(home, server, call("edit_file", path="a.txt", old_text="two", new_text="TWO"), say("Done."))
    file.write_text("uno\ntwo\n")
    home.run("approve", "--thread", "t")
    wait_for(lambda: "uno" in (home.status()["t"]["question"] or {}).get("preview", ""))
    assert file.read_text() == "uno\ntwo\n"
    home.run("approve", "--thread", "t")
    home.wait_for_state("t", "done")
    assert file.read_text() == "uno\nTWO\n"


def answer_as_helper_or_caller(request):
    if "shell" in request.tool_names:
        return say("Helped.") if request.tool_results else call("shell", command="echo sub >> ran")
    if "Helped." in request.text:
        return say("Done.")
    return say("Started.") if request.tool_results else call("agent-helper", prompt="help")


def test_a_sub_agents_question_is_answered_through_its_callers_thread(home, server):
    server.script(answer_as_helper_or_caller)
    for thread, background in (("front", "false"), ("back", "true")):
        home.configure(HELPER.format(background=background), tools=[], agent='agents = ["helper"]')
        home.run("run", "--detach", "--thread", thread, "go")
        assert home.wait_for_state(thread, "needs-input")["detail"] == "shell needs approval: echo sub >> ran"
        if thread == "front":
            home.kill_detached()
        home.run("approve", home.status()[thread]["question"]["questionId"])
        assert home.run("attach", "--thread", thread).out.endswith("Done.\n")
    assert ran(home) == ["sub", "sub"]


def test_attach_on_a_terminal_answers(home, server):
    home.configure(tools=["shell"])
    leave_asking(home, server, call("shell", command="echo once >> ran"), say("Done."))
    with Terminal(home, "agentcli attach") as terminal:
        terminal.wait_for("Allow shell?")
        assert "attaching to thread t: go" in terminal.text
        terminal.send("y")
        terminal.finish()
        assert "Done." in terminal.text and ran(home) == ["once"]
        assert "shell was approved" in terminal.text and "another terminal" not in terminal.text


def test_stop_withdraws_the_question(home, server):
    home.configure(tools=["shell"])
    leave_asking(home, server, call("shell", command="echo never >> ran"), say("Fine."))
    home.run("stop", "--thread", "t")
    assert home.status()["t"]["state"] == "interrupted"
    assert "has no open question" in home.run("approve", "--thread", "t", code=2).err
    home.run("run", "--thread", "t", "and now?")
    assert "was not run" in server.requests[-1].tool_results[0] and not (home.dir / "ran").exists()


def test_a_message_behind_a_question_starts_no_chain_of_runs_that_time_out(home, server):
    home.configure(tools=["shell"])
    leave_asking(home, server, call("shell", command="echo once >> ran"), say("Done."))
    home.run("send", "--thread", "t", "Hurry")
    home.kill_detached()
    home.configure(tools=["shell"], agent='timeout = "1s"')
    home.run("attach", "--detach", "--thread", "t")
    home.wait_until_quiet()
    assert home.log("t").count("run-start") == 2 and home.status()["t"]["state"] == "needs-input"
    home.configure(tools=["shell"])
    home.run("approve", "--thread", "t")
    home.wait_for_state("t", "done")
    assert ran(home) == ["once"] and server.requests[-1].last == "Hurry"


def test_a_run_that_waits_behind_a_question_names_it(home, server):
    home.configure(tools=["shell"])
    leave_asking(home, server, call("shell", command="make deploy"), say("Refused."), say("Next."))
    run = home.start("run", "--thread", "t", "more")
    wait_for(lambda: "make deploy" in run.err)
    assert "agentcli approve --thread t" in run.err
    home.run("deny", "--thread", "t")
    assert run.finish().out == "Next.\n"


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_detached_prompt_that_waits_behind_a_question_is_stored_once_even_after_a_kill(
    home, server, is_killed
):
    home.configure(tools=["shell"])
    leave_asking(home, server, call("shell", command="make deploy"), say("Fine."))
    first = home.processes("--detach")
    home.run("run", "--detach", "--thread", "t", "-m", "mock/other", "next")
    if is_killed:
        [second] = set(home.processes("--detach")) - set(first)
        kill(second)
    home.run("deny", "--thread", "t")
    home.wait_until_quiet()
    last = server.requests[-1]
    assert (len(server.requests), last.last, last.body["model"]) == (3, "next", "m" if is_killed else "other")
    assert home.status()["t"]["state"] == "done"
