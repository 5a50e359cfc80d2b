"""`Threads`: a program can do what `status`, `send`, `approve`, `deny`, `stop` and `attach --all` can."""

from asyncio import run

import pytest

from agentcli import Answer, Threads, UsageError

from support.server import call, say

pytestmark = pytest.mark.usefixtures("inside_the_home")


def states(**options):
    return {line["threadId"]: line["state"] for line in run(Threads().status(**options))}


def test_send_wakes_a_thread_and_answer_lets_it_go_on(home, server):
    home.configure(tools=["shell"])
    home.run("run", "--thread", "thread", "go")
    server.script(*(call("shell", command=each) for each in ("mkdir a", "touch b", "touch c")), say("Done."))
    warnings = []
    threads = Threads(warnings.append)
    receipt = run(threads.send("thr", "It failed", sender="ci", key="k", allow=["shell(mkdir *)"]))
    assert (receipt.thread_id, receipt.has_started_run, receipt.is_repeat) == ("thread", True, False)
    home.wait_for_question("thread")
    assert run(threads.status()) == list(home.status().values()) and states() == {"thread": "needs-input"}
    assert run(threads.send("thread", "It failed", key="k")).is_repeat

    run(threads.send("thread", "Later", queue=True))
    assert warnings[-1] == "the message waits behind a question: shell needs approval: touch b"
    assert run(threads.answer("thread", Answer())).args == {"command": "touch b"}
    home.wait_for_text("thread", "touch c")
    home.wait_for_question("thread")
    run(threads.answer("thread", Answer(approved=False, reason="Not that")))
    home.wait_until_quiet()
    assert [(home.dir / name).exists() for name in "abc"] == [True, True, False]
    last = server.requests[-1]
    assert (last.last, last.text.count("It failed"), last.text.count("Not that")) == ("Later", 1, 1)
    with pytest.raises(UsageError, match="has no open question"):
        run(threads.answer("thread", Answer()))
    with pytest.raises(UsageError, match="unknown thread"):
        run(threads.send("nope", "hi"))


def test_stop_leaves_or_cancels_jobs_and_wake_all_takes_what_is_pending_and_not_stopped(home, server):
    (project := home.dir / "project").mkdir()
    home.run("run", "--thread", "idle", "go")
    home.run("run", "--thread", "noted", "go", cwd=project)
    server.script(call("job", name="a"), say("Fine."))
    home.run("run", "--detach", "--thread", "busy", "go")
    [job] = home.wait_for_state("busy", "waiting")["jobs"]
    threads = Threads()
    assert run(threads.wake_all()) == []
    assert run(threads.stop("busy")) == [job["id"]] and not home.processes("--detach")
    assert not run(threads.send("noted", "a note", wake=False)).has_started_run
    assert states() == {"busy": "interrupted", "noted": "unattended"}
    assert states(here=project) == {"noted": "unattended"} and states(all=True)["idle"] == "done"

    assert run(threads.stop("busy", jobs=True)) == []
    assert run(threads.wake_all()) == ["noted"]
    assert run(threads.send("busy", "Go on")).has_started_run
    home.wait_until_quiet()
    assert states() == {"busy": "done", "noted": "done"}
    assert "cancelled" in home.thread_file("busy").read_text()
