"""`run --detach`, and coming back to it."""

import json
import signal

from support.home import script_tool, wait_for
from support.server import call, refuse, say

ON_IDLE = 'on_idle = ["sh", "-c", "cat >> notified"]'


def test_the_whole_run_goes_on_alone_and_attach_replays_it_once(home, server):
    home.configure(top=ON_IDLE)
    server.script(call("job", name="a"), say("Started."), say("Finished."))
    thread = home.run("run", "--detach", "go").out.strip()
    assert '"go"' in home.thread_file(thread).read_text()
    home.open_gate("a")
    wait_for(lambda: (home.dir / "notified").exists() and not home.processes(), "the run's end")
    assert len(server.requests) == 3

    assert home.run("attach").out == "Started.\n\nFinished.\n"
    assert "nothing is outstanding" in home.run("attach").err
    end = json.loads((home.dir / "notified").read_text())
    assert (end["reason"], end["turns"], end["threadId"]) == ("done", 2, thread)


def test_leaving_does_not_stop_it(home, server):
    server.script(call("job", name="a"), say("Started."), say("Finished."))
    assert home.run("run", "--detach", "--json", "--thread", "t", "go").chunks[0]["threadId"] == "t"
    first = home.start("attach", "--jsonl")
    first.wait_for_turns(1)
    left = first.signal(signal.SIGINT)
    assert left.code == 130 and "agentcli stop --thread t" in left.err
    assert len(home.run("attach", "--max-idle", "200ms", "--json", code=124).chunks[0]["pendingTaskIds"]) == 1

    second = home.start("attach", "--jsonl")
    second.wait_for_turns(1)
    home.open_gate("a")
    outcome = second.finish()
    assert (outcome.code, outcome.end["text"], len(server.requests)) == (0, "Started.\n\nFinished.", 3)
    assert [chunk["seq"] for chunk in outcome.chunks] == list(range(len(outcome.chunks)))


def test_attach_takes_over_from_one_that_was_stopped_or_killed(home, server):
    for name in "ab":
        server.script(call("job", name=name), say("Started."), say("Finished."))
        home.run("run", "--detach", "--thread", name, "go")
        wait_for(lambda name=name: "Started." in home.thread_file(name).read_text())
        if name == "a":
            assert "Its jobs go on" in home.run("stop").err
        else:
            home.kill_detached()
        home.open_gate(name)
        outcome = home.run("attach", "--jsonl")
        assert outcome.types.count("run-start") == outcome.types.count("run-end") == 1
        assert outcome.end["text"].endswith("Finished.") and outcome.end["pendingTaskIds"] == []
        assert server.requests[-1].text.count(f"RESULT-{name}-END") == 1


def test_stop_can_cancel_the_jobs_too(home, server):
    server.script(call("job", name="a"), say("Started."))
    home.run("run", "--detach", "--thread", "t", "go")
    wait_for((home.dir / "ran").exists)
    assert "None of its jobs is running" in home.run("stop", "--thread", "t", "--jobs").err
    assert [job["status"] for job in home.jobs()] == ["cancelled"]
    wait_for(lambda: not home.processes(), "every process gone")


def test_a_run_that_cannot_begin_fails_in_front_of_its_caller(home, server):
    assert "unknown tool 'nope'" in home.run("run", "--detach", "--tool-choice", "nope", "go", code=2).err
    assert "cannot be combined" in home.run("run", "--detach", "--no-memory", "go", code=2).err
    assert not server.requests


def test_attach_exits_with_a_detached_failure_whatever_else_goes_on(home, server):
    home.configure(script_tool("serve", "sleep 600", "background = true\nwait = false"), tools=["serve"])
    server.script(call("serve"), refuse(400, "Broken."), say("Fine."))
    for runs in (1, 2):
        home.run("run", "--detach", "--thread", "t", "go")
        wait_for(lambda runs=runs: home.log("t").count("run-end") == runs)
    outcome = home.run("attach", code=1)
    assert "Broken." in outcome.err and outcome.out == "Fine.\n"


def test_attach_judges_a_detached_run_by_how_things_stand_now(home, server):
    home.configure(
        script_tool("tool", "until [ -e gate-a ]; do sleep 0.1; done; false", "background = true"), ["tool"]
    )
    server.script(call("tool"), say("Ok."))
    home.run("run", "--detach", "--max-idle", "10ms", "--thread", "t", "go")
    wait_for(lambda: "run-end" in home.log("t"))
    home.open_gate("a")
    home.run("run", "--until-idle", "--thread", "t", "and now?")
    [end] = home.run("attach", "--thread", "t", "--json", "--fail-on-job-error", code=1).chunks
    assert [task["status"] for task in end["tasks"]] == ["failed"] and end["pendingTaskIds"] == []
