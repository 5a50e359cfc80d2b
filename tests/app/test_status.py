"""`status`, and threads that know their project."""

import shutil
import signal

from support.home import REPOSITORY, wait_for
from support.server import call, refuse, say


def by_prompt(request):
    prompt = request.messages[1]["content"].split()[0]
    if request.tool_results:
        return say("Started.")
    return {
        "ask": call("shell", command="make deploy"),
        "wait": call("job", name="a"),
        "fail": refuse(400, "Broken."),
        "work": say("Thinking", 600),
        "long": say("Cut", finish="length"),
    }.get(prompt, say("All is well.\x1b[31m"))


def test_six_tasks_next_morning_and_after_a_reboot(home, server):
    home.configure(tools=["shell", "job"])
    server.script(by_prompt)
    states = {
        "ask": "needs-input",
        "fail": "failed",
        "long": "incomplete",
        "ok": "done",
        "work": "working",
        "wait": "waiting",
    }
    for name in states:
        home.run("run", "--detach", "--thread", name, f"{name} " + "with a very long title " * 5)
    home.run("run", "--thread", "seen", "ok")
    wait_for(lambda: [(key, line["state"]) for key, line in home.status().items()] == list(states.items()))
    lines = home.status()
    assert lines["wait"]["detail"] == "job running: job a" and "Broken." in lines["fail"]["detail"]
    assert (lines["ok"]["directory"], lines["ok"]["usage"]["totalTokens"]) == (str(home.dir), 15)
    shown = home.run("status").out
    assert (
        max(map(len, shown.split("\n"))) <= 80
        and "\x1b" not in shown
        and f"agentcli approve {lines['ask']['question']['questionId']}" in shown
    )

    home.kill_all()
    home.run("attach", "--thread", "ok")
    after = {key: line["state"] for key, line in home.status().items()}
    assert after == {
        "ask": "needs-input",
        "wait": "unattended",
        "fail": "failed",
        "long": "incomplete",
        "work": "interrupted",
    }
    assert not home.processes() and (home.dir / "ran").read_text() == "a\n"
    assert set(home.status("--all")) == {*states, "seen"}


def test_a_refusal_and_a_closed_terminal_show_but_a_damaged_thread_hides_nothing(home, server):
    home.configure(tools=["shell"])
    server.script(by_prompt)
    home.run("run", "--thread", "ask", "ask", code=4)
    run = home.start("run", "--thread", "work", "work")
    run.wait_for("Thinking")
    run.signal(signal.SIGHUP)
    assert {key: line["state"] for key, line in home.status().items()} == {
        "ask": "needs-input",
        "work": "interrupted",
    }
    (home.data / "endings" / "unseen" / "work.json").write_text("")
    outcome = home.run("status")
    assert "work.json is damaged" in outcome.err and "--allow" in outcome.out
    (home.data / "paused" / "work.json").mkdir(parents=True)
    outcome = home.run("status")
    assert "work.json: Is a directory" in outcome.err and "--allow" in outcome.out


def test_threads_of_format_1_are_listed(home):
    shutil.copytree(REPOSITORY / "tests" / "fixtures" / "format-1", home.data)
    [line] = home.status("--all").values()
    assert line["title"] and line["state"] == "unattended"


def test_watch_prints_each_change_in_a_pipe(home, server):
    server.script(call("job", name="a"), say("Started."), say("Finished."))
    home.run("run", "--detach", "--thread", "t", "go")
    watching = home.start("status", "--watch", "--jsonl")
    watching.wait_for("job running")
    home.open_gate("a")
    watching.wait_for('"Finished."')
    watching.signal(signal.SIGINT)


def test_run_c_says_where_the_thread_was_and_here_stays_in_the_project(home, server):
    first, second = home.dir / "first", home.dir / "second"
    for project in (first, second):
        (project / ".git").mkdir(parents=True)
        home.run("run", "--thread", f"{project.name}-thread", "go", cwd=project)
    [line] = home.run("status", "--all", "--here", "--jsonl", cwd=first).chunks
    assert line["threadId"] == "first-thread"

    moved = home.run("run", "-c", "--anywhere", "--json", "again", cwd=home.dir)
    assert moved.chunks[0]["threadId"] == "second-thread" and f"last used in {second}" in moved.err
    assert f"is now {home.dir}. Earlier in this conversation it was {second}" in server.requests[-1].text
    here = home.run("run", "-c", "--here", "--json", "again", cwd=first)
    assert (here.chunks[0]["threadId"], here.err) == ("first-thread", "")
    assert (
        "this is a new thread, first; to go on with first-thread"
        in home.run("run", "--thread", "first", "go").err
    )
