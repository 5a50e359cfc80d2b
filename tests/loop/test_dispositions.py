"""Where a call runs, what wakes the agent, and the limits of a run."""

import pytest

from support.home import script_tool
from support.server import call, calls, refuse, say

GATED = "echo once >> ran; until [ -e gate-a ]; do sleep 0.1; done; echo DONE"


def background_offered(request):
    tools = [tool["function"] for tool in request.body["tools"]]
    return [tool["name"] for tool in tools if "_background" in tool["parameters"]["properties"]]


def test_the_model_chooses_only_for_eligible_tools(home, server):
    home.configure(
        script_tool("maybe", "echo MAYBE", 'background = "optional"') + script_tool("never", "echo NEVER"),
        tools=["job", "maybe", "never"],
    )
    home.open_gate("a")
    server.script(
        call("maybe"),
        call("never", _background={"disposition": "deferred"}),
        call("job", name="a", _background={"disposition": "foreground"}),
        call("job", name="a", _background={"disposition": "later"}),
        call("maybe", _background={"disposition": "deferred"}),
        say("Ok."),
    )
    home.run("run", "go")
    assert background_offered(server.requests[0]) == ["job", "maybe"]
    *inline, invalid, deferred = server.requests[-1].tool_results
    assert inline == ["MAYBE\n", "NEVER\n", "RESULT-a-END\n"]
    assert "invalid _background" in invalid and "started in the background" in deferred


@pytest.mark.parametrize(
    ("configured", "wish"),
    [
        ('timeout = "300ms"', {"timeoutMs": 600_000, "maxRetries": 5}),
        ("max_retries = 5", {"timeoutMs": 300, "maxRetries": 0}),
    ],
)
def test_the_model_can_lower_limits_and_never_raise_them(home, server, configured, wish):
    home.configure(script_tool("tool", GATED, f"background = true\n{configured}"), tools=["tool"])
    server.script(call("tool", _background=wish), say("Ok."))
    outcome = home.run("run", "--until-idle", "--jsonl", "go")
    assert "timed out after 0.3s" in server.requests[-1].last
    assert len(outcome.payloads("background-task-running")) == 1


def test_auto_becomes_a_job_without_restarting_only_when_somebody_waits(home, server):
    tool = script_tool("tool", f"sleep 0.3; {GATED}", 'background = "auto"')
    home.configure(f'{tool}[jobs]\nauto_after = "50ms"', tools=["tool"])
    server.script(call("tool"), say("Ok."))
    running = home.start("run", "--until-idle", "--jsonl", "go")
    running.wait_for_turns(1)
    home.open_gate("a")
    assert running.finish().end["turns"] == 2 and "DONE" in server.requests[-1].last
    assert (home.dir / "ran").read_text() == "once\n"

    server.script(call("tool"), say("Ok."))
    assert home.run("run", "--json", "go").chunks[0]["tasks"] == []
    assert server.requests[-1].last == "DONE\n"


def test_wake_on_reports_matching_lines_while_the_job_runs_on(home, server):
    script = f"echo noise; for n in $(seq 100); do echo ERROR $n; done; {GATED}"
    home.configure(script_tool("tool", script, 'background = true\nwake_on = "^ERROR"'), tools=["tool"])
    server.script(call("tool"), say("Ok."))
    running = home.start("run", "--until-idle", "--jsonl", "go")
    running.wait_for_turns(2)
    news = server.requests[2].last
    assert "still running" in news and "ERROR 1\n" in news and "noise" not in news
    home.open_gate("a")
    assert running.finish().end["turns"] <= 5 and "DONE" in server.requests[-1].last
    server.assert_each_request_extends_the_last()


def test_a_server_is_not_waited_for(home, server):
    home.configure(script_tool("serve", GATED, "background = true\nwait = false"), tools=["serve"])
    server.script(call("serve"), say("Ok."))
    outcome = home.run("run", "--until-idle", "--jsonl", "go")
    assert outcome.end["pendingTaskIds"] == [] and "serve goes on; stop it with" in outcome.err
    home.open_gate("a")
    home.wait_for_jobs("completed")
    home.run("attach")
    assert "DONE" in server.requests[-1].last


@pytest.mark.parametrize(
    ("flag", "limit", "requests"), [("--max-turns", "3", 6), ("--max-total-tokens", "50", 4)]
)
def test_limits_cover_follow_ups(home, server, flag, limit, requests):
    home.open_gate("a")
    server.script(
        lambda request: say("Ok.") if request.messages[-1]["role"] == "tool" else call("job", name="a")
    )
    outcome = home.run("run", "--until-idle", "--jsonl", flag, limit, "go", code=3)
    assert len(server.requests) == requests and flag in outcome.err
    assert len(outcome.end["pendingTaskIds"]) == 1


def test_three_failed_follow_ups_stop_the_waking_and_keep_the_results(home, server):
    server.script(calls(*(("job", {"name": name}) for name in "abcd")), say("Ok."), refuse(400, "Broken."))
    running = home.start("run", "--until-idle", "--jsonl", "go")
    running.wait_for_turns(1)
    for failures, name in enumerate("abc", 1):
        home.open_gate(name)
        running.wait_for('"type":"error"', failures)
    outcome = running.finish()
    assert outcome.code == 1 and "3 failed turns" in outcome.err

    home.open_gate("d")
    server.script(say("All in."))
    home.run("attach")
    assert [server.requests[-1].text.count(f"RESULT-{name}-END") for name in "abcd"] == [1, 1, 1, 1]


def test_progress_is_reported_while_waiting_and_is_no_sign_of_life(home, server):
    server.script(call("job", name="a"), say("Ok."))
    outcome = home.run("run", "--max-idle", "5.5s", "--jsonl", "go", code=124)
    [progress] = outcome.payloads("background-task-progress")
    assert progress["taskIds"] == outcome.end["pendingTaskIds"] and progress["runningCount"] == 1


def test_auto_calls_become_jobs_only_within_the_concurrency_limit(home, server):
    tool = script_tool("tool", GATED, 'background = "auto"')
    home.configure(f'{tool}[jobs]\nauto_after = "10ms"\nglobal_concurrency = 1', tools=["tool"])
    server.script(calls(("tool", {}), ("tool", {})), say("Ok."))
    running = home.start("run", "--until-idle", "--jsonl", "go")
    running.wait_for("when a slot is free")
    running.wait_for("background-task-started")
    assert [job["status"] for job in home.jobs()] == ["running"]
    home.open_gate("a")
    assert running.finish().code == 0 and server.requests[-1].text.count("DONE") == 2
