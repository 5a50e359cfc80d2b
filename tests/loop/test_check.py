"""`--check`: the run is done when a command says so."""

from support.home import wait_for
from support.server import call, say

CHECK = "echo try >> tries; test -e fixed || { echo BROKEN-$((1+1)); exit 7; }"


def tries(home):
    return len((home.dir / "tries").read_text().split())


def test_a_failure_starts_a_follow_up_turn_until_it_passes(home, server):
    home.configure(tools=["shell"])
    server.script(say("Done?"), call("shell", command="touch fixed"), say("Done."))
    outcome = home.run("run", "--jsonl", "-y", "--check", CHECK, "go")
    checks = [(each["passed"], each["exitCode"], each["attempt"]) for each in outcome.payloads("check")]
    assert checks == [(False, 7, 1), (True, 0, 2)] and outcome.end["check"] == outcome.payloads("check")[-1]
    assert "BROKEN-2" in server.requests[1].last and "try 1 of 5" in server.requests[1].last
    assert len(server.requests) == 3 and outcome.end["pendingTaskIds"] == []


def test_running_out_of_tries_is_exit_3_and_status_shows_it(home, server):
    home.configure(agent=f"check = '{CHECK}'\nmax_checks = 2")
    assert "still fails after 2 tries" in home.run("run", "go", code=3).err
    assert (tries(home), len(server.requests)) == (2, 2)
    home.run("run", "--detach", "--thread", "t", "go")
    line = home.wait_for_state("t", "incomplete")
    assert (line["check"]["passed"], line["check"]["attempt"]) == (False, 2)

    (home.dir / "fixed").touch()
    home.run("send", "--thread", "t", "I have fixed it")
    assert home.run("attach", "--thread", "t", "--json").chunks[0]["check"]["passed"]


def test_a_pass_does_not_count_if_a_turn_came_after_its_start(home, server):
    check = "echo try >> tries; until [ -e gate-a ]; do sleep 0.1; done"
    run = home.start("run", "--thread", "t", "--jsonl", "--check", check, "go")
    wait_for((home.dir / "tries").exists)
    home.run("send", "--thread", "t", "one more change")
    run.wait_for_turns(2)
    home.open_gate("a")
    assert len(run.finish().payloads("check")) == 1 and tries(home) == 2


def test_the_check_of_a_killed_run_is_judged_by_the_next(home, server):
    home.run(
        "run",
        "--detach",
        "--thread",
        "t",
        "--check",
        "echo try >> tries; until [ -e gate-a ]; do sleep 0.1; done",
        "go",
    )
    wait_for((home.dir / "tries").exists)
    home.kill_detached()
    home.open_gate("a")
    assert home.run("attach", "--json").chunks[0]["check"]["passed"] and tries(home) == 1


def test_it_is_refused_where_it_could_not_run(home, server):
    assert "needs a thread" in home.run("run", "--no-memory", "--check", "true", "go", code=2).err
    assert "not empty" in home.run("run", "--check", "", "go", code=2).err
    assert not server.requests
