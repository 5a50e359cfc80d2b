"""Jobs, retries, sub-agents and checks stay in the sandbox, and stop as they do outside it."""

import os
import signal

import pytest

from support.home import kill, wait_for
from support.sandbox import AutoCheckout, needs_bubblewrap, shell
from support.server import call, calls, say

pytestmark = needs_bubblewrap

# Its child leaves the session and drops the mark of its job.
STUBBORN = "trap 'touch cleaned; exit' TERM; setsid env -i HOME=$HOME sleep 600 & touch started; wait"
IGNORES_TERM = "(trap '' TERM; sleep 600) & "


@pytest.fixture
def checkout(home):
    return AutoCheckout(home)


@pytest.mark.parametrize(
    "how", ["cancel", "timeout", "kill the run", "kill the supervisor", "kill the holder"]
)
def test_stopping_leaves_nothing_running(checkout, home, server, how):
    checkout.configure('[tools.shell]\ntimeout = "2s"\n' if how == "timeout" else "")
    server.script(call("shell", command=IGNORES_TERM * (how == "cancel") + STUBBORN), say("Ok."))
    running = home.start("run", "--auto", "go", cwd=checkout.dir)
    wait_for((checkout.dir / "started").exists)
    if how == "cancel":
        home.run("jobs", "cancel", *os.listdir(home.data / "jobs"))
    elif how == "kill the run":
        running.signal(signal.SIGKILL)
    elif how == "kill the supervisor":
        home.processes("agentcli.jobs.supervisor")[0].kill()
    elif how == "kill the holder":
        home.processes("sandbox.holder")[0].kill()
    running.finish()
    home.wait_until_quiet()
    assert (checkout.dir / "cleaned").exists()


def test_a_retry_by_a_run_without_auto_stays_inside(checkout, home, server):
    checkout.configure("[tools.shell]\nbackground = true\nmax_retries = 1\n")
    checkout.results(shell("touch ../outside; test -e first && touch second || { touch first; sleep 600; }"))
    wait_for((checkout.dir / "first").exists)
    kill(home.processes("agentcli.jobs.supervisor")[0])
    checkout.run("attach")
    assert (checkout.dir / "second").exists() and not (home.dir / "outside").exists()
    home.wait_until_quiet()


def test_a_sub_agent_works_inside_without_asking(checkout, home, server):
    checkout.configure('[agents.default]\nagents = ["helper"]\n[agents.helper]\ntools = ["shell"]\n')
    server.script(call("agent-helper", prompt="Try."), calls(shell("touch inside ../outside")), say("Ok."))
    checkout.run("run", "--auto", "--until-idle", "go")
    assert (checkout.dir / "inside").exists() and not (home.dir / "outside").exists()


def test_a_check_stays_inside_when_send_wakes_the_thread_without_auto(checkout, home, server):
    check = "echo ran >> checks; touch ../outside; touch /outside || test -e pass"
    checkout.run("run", "--thread", "t", "--auto", "--check", check, "--max-checks", "2", "go", code=3)
    told = server.requests[-1].last
    assert "This ran in the sandbox" in told and "outside_sandbox" not in told
    checkout.write({"pass": ""})
    for runs in (3, 4):
        home.run("send", "--thread", "t", "again")
        home.wait_until_quiet()
        assert (checkout.dir / "checks").read_text() == "ran\n" * runs
    assert not (home.dir / "outside").exists()


def test_a_server_that_writes_to_its_own_log_lives_on_as_a_job(checkout, home):
    line = "exec > log 2>&1; (until test -e gate; do sleep 0.1; done; echo SERVING; sleep 600) &"
    [told] = checkout.results(shell(line))
    [job] = home.run("jobs", "list", "--jsonl").chunks
    checkout.write({"gate": ""})
    wait_for(lambda: (checkout.dir / "log").read_text() == "SERVING\n")
    assert job["taskId"] in told
    home.run("jobs", "cancel", job["taskId"])
    home.wait_until_quiet()
