"""Stop means stop, and nothing runs a second time by accident."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from agentcli.workspace.processes import Leader, Tree, end_process

from support.home import Running, is_gone, kill, script_tool, wait_for
from support.server import call, calls, say

SLOW = "echo $$ >> pids; exec sleep 600"


def pids(home, count=1):
    path = home.dir / "pids"
    wait_for(lambda: path.exists() and path.read_text().count("\n") >= count, f"{count} pids")
    return [int(line) for line in path.read_text().split()]


def start_job(home, script=SLOW, keys="", **options):
    home.configure(script_tool("tool", script, f"background = true\n{keys}"), ["tool"])
    home.server.script(call("tool"), say("Ok."))
    home.run("run", "--thread", "t", "go", **options)
    [path] = home.data.glob("jobs/*/job.json")
    return json.loads(path.read_text())


def test_ctrl_c_stops_a_foreground_command_whose_supervisor_is_suspended(home, server):
    home.configure(script_tool("tool", SLOW), ["tool"])
    server.script(call("tool"))
    running = home.start("run", "go")
    [pid] = pids(home)
    psutil.Process(pid).parent().suspend()
    assert running.signal(signal.SIGINT).code == 130
    assert is_gone(pid)


def test_term_stops_200_foreground_calls(home, server):
    home.configure(script_tool("tool", SLOW), ["tool"])
    server.script(calls(*[("tool", {})] * 200))
    running = home.start("run", "go")
    pids(home, 5)
    assert running.signal(signal.SIGTERM).code == 143
    wait_for(lambda: not home.processes(), "every process gone", 10)


def test_cancel_continues_a_suspended_supervisor_and_says_so(home):
    job = start_job(home)
    [pid] = pids(home)
    os.kill(job["supervisor_pid"], signal.SIGSTOP)
    assert f"kill -CONT {job['supervisor_pid']}" in home.run("jobs", "list").err
    said = home.run("jobs", "cancel", job["id"]).err
    assert "was suspended" in said and "is cancelled" in said and is_gone(pid)


def test_cancel_takes_over_from_a_supervisor_that_does_not_answer(home):
    job = start_job(home, keys="max_retries = 1")
    [pid], supervisor = pids(home), job["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)
    # Without its pid nobody can continue it, so it stands for one that hangs.
    path = home.data / "jobs" / job["id"] / "job.json"
    path.write_text(json.dumps(job | {"supervisor_pid": None}))
    said = home.run("jobs", "cancel", job["id"]).err
    assert "takes over" in said and "is cancelled" in said and is_gone(pid)

    cancelled = path.read_text()
    os.kill(supervisor, signal.SIGCONT)
    wait_for(lambda: is_gone(supervisor))
    assert (path.read_text(), pids(home)) == (cancelled, [pid])


def test_a_cancel_that_cannot_be_obeyed_fails_and_stands(home, server):
    program = """
import asyncio
from agentcli import Agent, tool

@tool(background=True)
async def slow():
    await asyncio.sleep(600)

async def main():
    await Agent("mock/m", tools=[slow]).stream("go", thread="t", until_idle=True).turns

asyncio.run(main())
"""
    server.script(call("slow"), say("Ok."))
    running = Running(home, [sys.executable, "-c", program])
    wait_for(lambda: len(server.requests) == 2 or running.err)
    [folder] = home.data.glob("jobs/[!.]*")
    running.process.send_signal(signal.SIGSTOP)
    assert "is not stopped" in home.run("jobs", "cancel", folder.name, code=1).err
    assert running.signal(signal.SIGCONT).code == 0 and "cancelled" in server.requests[-1].last


def test_deleting_a_jobs_folder_stops_it(home):
    job = start_job(home)
    [pid] = pids(home)
    shutil.rmtree(home.data / "jobs" / job["id"])
    wait_for(lambda: is_gone(pid) and is_gone(job["supervisor_pid"]))
    assert not list(home.data.glob("jobs/*/job.json"))


def test_only_a_run_retries_a_lost_job_after_stopping_it_and_says_in_whose_environment(home, server):
    script = (
        'echo $TARGET >> ran; [ $TARGET = production ] || exec env -i sh -c "echo \\$\\$ >> pids; sleep 600"'
    )
    job = start_job(home, script, "max_retries = 1", env=home.env | {"TARGET": "staging"})
    [pid] = pids(home)
    kill(psutil.Process(job["supervisor_pid"]))
    home.env["TARGET"] = "production"
    assert "agentcli attach" in home.run("jobs", "list").err and is_gone(pid)
    assert "pending" in home.run("jobs", "show", job["id"]).out
    assert "agentcli attach" in home.run("jobs", "wait", code=1).err
    assert (home.dir / "ran").read_text() == "staging\n" and not home.processes()

    assert "environment of this process" in home.run("attach").err
    assert (home.dir / "ran").read_text() == "staging\nproduction\n" and "completed" in server.requests[
        -1
    ].last


def test_a_supervisor_that_cannot_start_uses_up_attempts(home, server):
    (home.dir / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'agentcli.jobs.supervisor' in sys.orig_argv:\n"
        "    os.read(0, 1)\n"
        f"    print('x', file=open({str(home.dir / 'starts')!r}, 'a'), flush=True)\n"
        "    print('NO-SUCH-LIBRARY', file=sys.stderr, flush=True)\n"
        "    os._exit(1)\n"
    )
    home.env["PYTHONPATH"] = str(home.dir)
    home.configure(script_tool("tool", "true", "background = true\nmax_retries = 1"), ["tool"])
    server.script(call("tool"), say("Ok."))
    home.run("run", "--until-idle", "go")
    assert (home.dir / "starts").read_text() == "x\nx\n" and "NO-SUCH-LIBRARY" in server.requests[-1].text


def test_a_supervisor_imports_nothing_once_a_job_has_started(home, server):
    (home.dir / "sitecustomize.py").write_text(
        "import sys\n"
        "seen = set()\n"
        "def audit(event, args):\n"
        "    seen.add(event)\n"
        "    if event == 'import' and 'subprocess.Popen' in seen:\n"
        f"        print(args[0], file=open({str(home.dir / 'late')!r}, 'a'), flush=True)\n"
        "if 'agentcli.jobs.supervisor' in sys.orig_argv:\n"
        "    sys.addaudithook(audit)\n"
    )
    home.env["PYTHONPATH"] = str(home.dir)
    script = r"printf '\033[1mMATCH\n'; seq 50000; sleep 600"
    home.configure(
        script_tool("tool", script, 'background = true\nwake_on = "MATCH"\ntimeout = "0.3s"'), ["tool"]
    )
    server.script(call("tool"), say("Ok."))
    home.run("run", "--until-idle", "--thread", "Not A File Name", "go")
    assert "timed out" in server.requests[-1].last and not (home.dir / "late").exists()


def test_a_process_pool_keeps_neither_the_threads_lock_nor_its_workers(home, server):
    (home.dir / "pooled.py").write_text(
        "from concurrent.futures import ProcessPoolExecutor\n"
        "pool = ProcessPoolExecutor(1)\n"
        "def square(n: int):\n"
        "    return pool.submit(pow, n, 2).result()\n"
    )
    home.configure('[tools.hosted]\nfunction = "pooled.py:square"', ["hosted"])
    program = """
import asyncio
from agentcli import Agent
from pooled import square

async def main():
    for agent in Agent("mock/m", tools=[square]), Agent.from_config():
        await agent.stream("go", thread="t").text

asyncio.run(main())
"""
    server.script(call("square", n=7), say("Ok."), call("hosted", n=8), say("Ok."))
    outcome = Running(home, [sys.executable, "-c", program]).finish(seconds=20)
    assert (outcome.code, server.requests[-1].tool_results) == (0, ["49", "64"]), outcome.err
    wait_for(lambda: not home.processes(), "every process gone", 10)


@pytest.mark.parametrize(("trap", "took"), [("", "terminated"), ("trap '' TERM;", "killed")])
def test_end_process_says_what_it_took_even_of_a_suspended_one(trap, took):
    with subprocess.Popen(["sh", "-c", f"{trap} kill -STOP $$; exec sleep 600"]) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        assert end_process(process.pid, grace=5 if took == "terminated" else 0.1) == took
        assert process.wait(1) < 0


def test_a_process_that_only_has_a_jobs_pid_is_spared():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        leader = Leader.of(process.pid)
        for earlier in leader._replace(started=leader.started - 1), leader._replace(boot="another"):
            assert Tree([], [earlier]).stop(0) == [] and process.poll() is None
        assert Tree([], [leader]).stop(0) == [] and process.wait(1) < 0
