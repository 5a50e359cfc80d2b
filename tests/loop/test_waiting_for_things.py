"""Timers, and the model's own `wakeOn` and `wait`."""

import json
import time

from support.home import wait_for
from support.server import call, calls, say

SERVER = (
    "until [ -e gate-a ]; do sleep 0.1; done; echo ERROR-$((1+1)); until [ -e gate-b ]; do sleep 0.1; done"
)


def test_a_timer_holds_no_process_and_fires_once_however_late(home, server):
    home.configure(tools=["wake_me"])
    server.script(call("wake_me", after="1h", note="look again"), say("Later."), say("Woken."))
    end = home.run("run", "--thread", "timer", "--json", "go").chunks[0]
    [job] = home.jobs()
    assert end["pendingTaskIds"] == [job["taskId"]] and job["dueAt"] and not home.processes()
    assert "look again" in home.status()["timer"]["detail"]
    assert "wake_me in 1h: look again" in home.run("jobs", "list", "--thread", "tim").out
    home.run("attach", "--max-idle", "100ms", code=124)

    file = home.data / "jobs" / job["taskId"] / "job.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"due_at": time.time() - 600}))
    assert sorted(each.finish().out for each in [home.start("attach") for _ in range(2)]) == ["", "Woken.\n"]
    assert "10 minutes late" in server.requests[-1].last and len(server.requests) == 3


def test_a_timer_is_cancelled_like_a_job_and_cannot_wake_for_ever(home, server):
    home.configure(tools=["wake_me"])
    server.script(call("wake_me", after="1h", note="never"), say("Later."))
    home.run("run", "--thread", "t", "go")
    home.run("jobs", "cancel", home.jobs()[0]["taskId"])
    home.run("attach")
    assert "cancelled" in server.requests[-1].last

    server.script(
        lambda request: (
            say("Set.") if request.messages[-1]["role"] == "tool" else call("wake_me", after="1ms", note="n")
        )
    )
    assert "after 2 turns" in home.run("run", "--until-idle", "--max-turns", "2", "go", code=3).err


def test_a_detached_run_reports_its_end_and_still_hears_its_server(home, server):
    home.configure(tools=["shell"], top='on_idle = ["sh", "-c", "echo end >> notified"]')
    watching = call("shell", command=SERVER, _background={"wakeOn": "ERROR", "wait": False})
    server.script(watching, say("Watching."), say("Saw it."), say("It ended."))
    home.run("run", "--detach", "-y", "--thread", "t", "go")
    assert home.run("attach").out == "Watching.\n"
    wait_for((home.dir / "notified").exists)
    line = home.status()["t"]
    assert (line["state"], [job["status"] for job in line["jobs"]]) == ("waiting", ["running"])

    home.open_gate("a")
    home.wait_for_text("t", "Saw it.")
    assert "ERROR-2" in server.requests[-1].last
    home.open_gate("b")
    home.wait_until_quiet()
    assert home.run("attach").out == "Saw it.\n\nIt ended.\n"


def test_its_limits_hold_after_its_end_and_stop_ends_it(home, server):
    home.configure(tools=["shell"])
    watching = call("shell", command=SERVER, _background={"wakeOn": "ERROR", "wait": False})
    for thread, flags in (("stopped", ()), ("limited", ("--max-turns", "1"))):
        server.script(watching, say("Watching."))
        home.run("run", "--detach", "-y", "--thread", thread, *flags, "go")
        home.run("attach", "--thread", thread)
    assert "Stopped the detached run" in home.run("stop", "--thread", "stopped").err
    home.open_gate("a")
    wait_for(lambda: not home.processes("--detach"))
    assert "after 1 turns" in home.status()["limited"]["detail"] and len(server.requests) == 4


def test_a_bad_pattern_fails_only_its_call_and_limits_are_told(home, server):
    home.configure(tools=["shell"])
    step = calls(
        ("shell", {"command": "touch never", "_background": {"wakeOn": "("}}),
        ("shell", {"command": "echo a", "_background": {"timeoutMs": 8 * 3600_000}}),
        ("shell", {"command": "echo b", "_background": {"timeoutMs": 48 * 3600_000}}),
    )
    server.script(step, say("Ok."))
    home.run("run", "-y", "go")
    bad, within, beyond = server.requests[-1].tool_results
    assert "wakeOn: not a regular expression" in bad and not (home.dir / "never").exists()
    assert within == "a\n" and "limit of 86400000" in beyond


def test_a_job_without_a_slot_is_called_queued_and_servers_and_timers_need_none(home, server):
    home.configure("[jobs]\nper_agent_concurrency = 1", tools=["job", "wake_me"])
    step = calls(
        ("job", {"name": "server", "_background": {"wait": False}}),
        ("wake_me", {"after": "1h", "note": "n"}),
        ("job", {"name": "a"}),
        ("job", {"name": "b"}),
    )
    server.script(step, say("Ok."))
    err = home.run("run", "go").err
    results = server.requests[-1].tool_results
    assert [
        sum(words in each for each in results) for words in ("has started", "set the timer", "is queued")
    ] == [2, 1, 1]
    assert "behind job (" in "".join(results) and "(job) queued" in err and "queued behind job (" in err


def test_built_in_calls_that_change_files_keep_their_order(home, server):
    home.configure(tools=["shell", "write_file", "read_file"])
    (home.dir / "a").write_text("old")
    step = calls(
        ("read_file", {"path": "a"}),
        ("shell", {"command": "sleep 0.3; cp a a.bak"}),
        ("write_file", {"path": "a", "content": "new"}),
        ("read_file", {"path": "a"}),
    )
    server.script(step, say("Ok."))
    home.run("run", "-y", "go")
    results = server.requests[-1].tool_results
    assert (home.dir / "a.bak").read_text() == "old" and "old" in results[0] and "new" in results[3]
