"""Going on after a kill, a shutdown or an outage, and staying stopped after `stop`."""

import json
import signal
import time
from datetime import datetime

import pytest

from support.home import script_tool, wait_for
from support.server import call, calls, refuse, say

PRICED = "[providers.mock.prices]\nm = { input = 100000, output = 0 }\n"  # a request costs one dollar


def ran(home):
    return (home.dir / "ran").read_text().split()


def note(word):
    return call("shell", command=f"echo {word} >> ran")


def change_saved_run(home, change):
    state = home.saved_state("t")
    change(state["run"])
    (home.data / "paused" / "t.json").write_text(json.dumps(state))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_cut_off_in_a_request_goes_on_with_its_permissions_and_its_check(home, server, number):
    home.configure(tools=["shell"])
    server.script(note("one"), say(600), note("two"), say("Done."))
    home.run("run", "--detach", "-y", "--thread", "t", "--check", "echo check >> ran", "go")
    wait_for(lambda: len(server.requests) == 2)
    home.processes("--detach")[0].send_signal(number)
    home.wait_until_quiet()
    assert home.status()["t"]["next"] == ["agentcli attach --thread t"]

    assert home.run("attach", "--all", "--detach").out == "t\n"
    assert home.run("attach", "--thread", "t").out == "Done.\n"
    assert ran(home) == ["one", "two", "check"] and not home.saved_state("t")


def test_a_call_that_was_cut_off_is_not_run_again_and_nor_is_the_one_behind_it(home, server):
    home.configure(tools=["shell"])
    commands = "echo first >> ran", "echo slow >> ran; sleep 600", "echo last >> ran"
    server.script(calls(*(("shell", {"command": each}) for each in commands)), say("Done."))
    home.run("run", "--detach", "-y", "--thread", "t", "go")
    wait_for(lambda: home.processes("sleep 600") and "slow" in ran(home))
    home.kill_all()
    home.run("attach", "--thread", "t")
    _, slow, last = server.requests[-1].tool_results
    assert ran(home) == ["first", "slow"] and "may have run in part" in slow and "was not run" in last


@pytest.mark.parametrize("limit", [("--max-steps", "4"), ("--max-total-tokens", "60"), ("--max-cost", "4")])
def test_limits_do_not_start_again_after_a_kill_at_a_question(home, server, limit):
    home.configure(PRICED, tools=["shell", "echo"])
    echo = lambda _: call("echo", text="x")  # noqa: E731
    server.script(echo, echo, note("asked"), echo)
    home.run("run", "--detach", "--thread", "t", *limit, "go")
    question = home.wait_for_question("t")
    home.kill_detached()
    home.run("approve", question["questionId"])
    assert limit[0] in home.wait_for_state("t", "incomplete")["detail"]
    assert len(server.requests) == 4 and ran(home) == ["asked"]


def test_neither_the_tries_of_the_check_nor_the_time_start_again(home, server):
    server.script(say("Done."), say(600), say("Fixed."))
    check = "--check", "echo check >> ran; false", "--max-checks", "2"
    home.run("run", "--detach", "--thread", "t", *check, "go")
    wait_for(lambda: len(server.requests) == 2)
    home.kill_all()
    assert "after 2 tries" in home.run("attach", "--thread", "t", code=3).err and len(ran(home)) == 2

    server.script(say(600))
    home.run("run", "--detach", "--thread", "t", "--timeout", "1h", "again")
    wait_for(lambda: len(server.requests) == 4)
    home.kill_all()
    change_saved_run(home, lambda run: run["budget"].update(deadline=run["budget"]["deadline"] - 3600))
    home.run("attach", "--thread", "t", code=124)
    assert len(server.requests) == 4 and not home.saved_state("t")


def test_a_foreground_run_that_is_killed_leaves_nothing_that_goes_on_by_itself(home, server):
    server.script(say(600))
    run = home.start("run", "-y", "--thread", "t", "go")
    wait_for(lambda: server.requests)
    run.signal(signal.SIGKILL)
    assert "nothing is waiting" in home.run("attach", "--all", "--detach").err


def test_a_long_rate_limit_is_waited_out_across_a_reboot(home, server):
    limited = refuse(429, "Slow down", retry_after="3600")
    server.script(limited, limited, say("Done."))
    home.run("run", "--detach", "--thread", "hurried", "--timeout", "30m", "go")
    assert "Slow down" in home.wait_for_state("hurried", "failed")["detail"]

    home.run("run", "--detach", "--thread", "t", "--max-steps", "1", "go")
    line = home.wait_for_state("t", "waiting")
    assert datetime.fromisoformat(line["retryAt"]).timestamp() == pytest.approx(
        server.requests[1].at + 3600, abs=30
    )
    assert f"trying again at {line['retryAt'][:10]}" in line["detail"] and "Slow down" in line["detail"]
    home.kill_all()
    due = time.time() + 3
    change_saved_run(home, lambda run: run["retry"].update(at=due))
    home.run("attach", "--all", "--detach")
    assert home.wait_for_state("t", "done")["detail"] == "Done."
    assert len(server.requests) == 3 and server.requests[2].at >= due


def test_a_stopped_thread_stays_stopped_until_the_user_speaks(home, server):
    server.script(call("job", name="a"), say(600), say("Fine."))
    home.run("run", "--detach", "--thread", "t", "go")
    wait_for(lambda: len(server.requests) == 2)
    home.run("run", "--detach", "--thread", "t", "a prompt that waits")
    home.run("stop", "--thread", "t", "--jobs")
    assert "nothing is waiting" in home.run("attach", "--all", "--detach").err
    assert "was stopped" in home.run("send", "--thread", "t", "--from", "ci", "It failed").err
    assert "was stopped" in home.run("attach", "--thread", "t", code=130).err
    home.wait_until_quiet()
    assert len(server.requests) == 2 and home.status()["t"]["state"] == "interrupted"

    home.run("send", "--thread", "t", "Go on")
    home.wait_for_state("t", "done")
    assert all(text in server.requests[-1].text for text in ("cancelled", "It failed", "Go on", "that waits"))


@pytest.mark.parametrize(
    ("tool", "number"), [("work", signal.SIGHUP), ("work", signal.SIGKILL), ("write_file", signal.SIGHUP)]
)
def test_a_foreground_result_outlasts_a_run_that_ends_before_storing_it(home, server, tool, number):
    hook = 'hooks.after_tool_call = ["sh", "-c", "[ -e hooked ] || { touch hooked; sleep 600; }"]'
    home.configure(script_tool("work", "echo once >> ran; echo RESULT"), [tool], agent=hook)
    args = {"path": "ran", "content": "once"} if tool == "write_file" else {}
    server.script(call(tool, **args), say("Done."))
    run = home.start("run", "-y", "--thread", "t", "go")
    wait_for((home.dir / "hooked").exists)
    run.signal(number)
    wait_for(lambda: not home.processes("agentcli."))
    home.run("jobs", "prune")
    home.run("run", "--thread", "t", "and?")
    [result] = server.requests[-1].tool_results
    assert ("RESULT" if tool == "work" else "ran") in result and "interrupted" not in result
    assert ran(home) == ["once"] and not list(home.data.glob("inbox/*/*"))


@pytest.mark.parametrize("flags", [(), ("--jobs",)])
def test_stop_ends_a_foreground_command_that_outlived_its_run_and_its_supervisor(home, server, flags):
    home.configure(tools=["shell"])
    server.script(call("shell", command="echo slow >> ran; sleep 600"), say("Done."))
    home.run("run", "--detach", "-y", "--thread", "t", "go")
    wait_for(lambda: home.processes("sleep 600") and (home.dir / "ran").exists())
    ours = home.processes("-m agentcli")
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither sees the other die
        for process in ours:
            process.send_signal(number)
    wait_for(lambda: not home.processes("-m agentcli"))
    assert home.processes("sleep 600")

    home.run("stop", "--thread", "t", *flags)
    assert not home.processes("sleep 600")
    home.run("run", "--thread", "t", "and?")
    assert "may have run in part" in server.requests[-1].tool_results[0] and ran(home) == ["slow"]


def test_stop_leaves_the_foreground_command_of_a_run_on_a_terminal(home, server):
    home.configure(
        script_tool("work", "touch ran; until [ -e gate-a ]; do sleep 0.1; done; echo RESULT"), ["work"]
    )
    server.script(call("work"), say("Done."))
    run = home.start("run", "-y", "--thread", "t", "go")
    wait_for((home.dir / "ran").exists)
    home.run("stop", "--thread", "t", "--jobs")
    home.open_gate("a")
    assert run.finish().code == 0 and "RESULT" in server.requests[-1].tool_results[0]
