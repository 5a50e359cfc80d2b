"""`agentcli jobs …`, process trees, dead supervisors and limits."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from support.home import script_tool, wait_for
from support.server import call, calls, say

# A child that ignores TERM, and one that has left the process group and its parent.
STUBBORN = (
    "(trap '' TERM; exec sleep 601) & (setsid sleep 602 &); echo up; touch up; while :; do sleep 0.05; done"
)


def sleepers(home):
    found = []
    for process in home.processes():
        try:
            found += [word for word in process.cmdline() if word in ("601", "602")]
        except psutil.Error:
            continue
    return sorted(found)


def test_show_logs_wait_retry_and_prune(home, server):
    server.script(call("job", name="a"), say("Ok."))
    job = home.run("run", "--json", "--thread", "t", "go").chunks[0]["tasks"][0]["id"]
    following = home.start("jobs", "logs", "-f", job[:5])
    assert (
        home.run("jobs", "wait", job, "--timeout", "10ms", "--jsonl", code=124).chunks[0]["status"]
        == "running"
    )
    assert "only one that has ended" in home.run("jobs", "retry", job, code=2).err
    home.open_gate("a")
    assert following.finish().out == "RESULT-a-END\n"
    assert "completed" in home.run("jobs", "wait").out
    assert home.run("jobs", "show", job[:5]).out.endswith("\n\nRESULT-a-END\n")
    assert "had already completed" in home.run("jobs", "cancel", job).err

    again = home.run("jobs", "retry", job).out.strip()
    home.run("jobs", "wait", again)
    assert "Removed 0 jobs" in home.run("jobs", "prune").err  # their results are still owed
    home.run("attach")
    assert server.requests[-1].text.count("RESULT-a-END") == 2
    assert "Removed 0 jobs" in home.run("jobs", "prune", "--older-than", "1h").err
    assert "Removed 2 jobs" in home.run("jobs", "prune").err
    assert "unknown job" in home.run("jobs", "show", job, code=2).err


@pytest.mark.parametrize("how", ["cancel", "timeout", "supervisor"])
def test_the_whole_tree_is_stopped_and_the_agent_told_once(home, server, how):
    limit = 'timeout = "2s"' if how == "timeout" else ""
    home.configure(script_tool("tool", STUBBORN, f"background = true\n{limit}"), tools=["tool"])
    server.script(call("tool"), say("Ok."))
    running = home.start("run", "--jsonl", "--until-idle", "--thread", "t", "go")
    running.wait_for_turns(1)
    if how != "timeout":
        wait_for(lambda: sleepers(home) == ["601", "602"])
        [job] = home.jobs()
        if how == "cancel":
            home.run("jobs", "cancel", job["taskId"])
            assert not sleepers(home)
        else:
            os.kill(job["supervisorPid"], signal.SIGKILL)
    outcome = running.finish()
    assert (outcome.code, outcome.end["turns"], sleepers(home)) == (0, 2, [])
    told = {"cancel": "cancelled", "timeout": "timed out after 2s", "supervisor": "its supervisor died"}[how]
    assert told in server.requests[-1].last
    assert [job["status"] for job in home.jobs()] == ["cancelled" if how == "cancel" else "failed"]
    assert home.thread_file("t").read_text().count('"job-results"') == 1


def test_after_a_reboot_jobs_are_failed_and_stay_so(home, server):
    server.script(call("job", name="a"), say("Ok."))
    home.run("run", "--thread", "t", "go")
    for process in home.processes("supervisor") + home.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    home.wait_for_jobs("failed")
    home.open_gate("a")
    assert "failed" in home.run("attach", "--fail-on-job-error", code=1).err
    assert "the machine restarted" in server.requests[-1].last
    assert "nothing is outstanding" in home.run("attach").err


def test_a_flood_of_output_is_capped_on_disk_and_in_memory(home, server):
    flood = "yes 0123456789abcdef | head -c 300000000; echo THE-END; touch done"
    gate = "until [ -e gate-a ]; do sleep 0.1; done"
    home.configure(script_tool("tool", f"{flood}; {gate}", "background = true"), tools=["tool"])
    server.script(call("tool"), say("Ok."))
    running = home.start("run", "--until-idle", "go")
    wait_for((home.dir / "done").exists, seconds=90)
    ours = home.processes("agentcli")
    assert len(ours) == 2 and all(process.memory_info().rss < 150e6 for process in ours)
    home.open_gate("a")
    assert running.finish().code == 0
    [log] = home.data.glob("jobs/*/log")
    assert log.stat().st_size < 11.1 * 2**20 and log.read_bytes().endswith(b"THE-END\n")
    assert len(server.requests[-1].last) < 40_000 and str(log) in server.requests[-1].last


def test_the_concurrency_limit_holds_across_processes_without_a_terminal(home, server):
    home.configure("[jobs]\nglobal_concurrency = 1")
    for name in "ab":
        server.script(call("job", name=name), say("Ok."))
        home.run("run", "--thread", name, "go")
    assert [job["status"] for job in home.jobs()] == ["running", "pending"]
    home.open_gate("a", "b")
    home.run("jobs", "wait")
    assert (home.dir / "ran").read_text() == "a\nb\n"


@pytest.mark.parametrize(
    ("mode", "expected"), [("reject", "too many jobs"), ("fallback-sync", "RESULT-b-END")]
)
def test_backpressure(home, server, mode, expected):
    home.configure(f'[jobs]\nper_agent_concurrency = 1\nbackpressure = "{mode}"')
    home.open_gate("b")
    server.script(call("job", name="a"), call("job", name="b"), say("Ok."))
    home.run("run", "go")
    assert expected in server.requests[-1].last
    assert [job["args"] for job in home.jobs()] == [{"name": "a"}]


def test_the_agent_reads_and_cancels_only_its_own_threads_jobs(home, server):
    home.configure(script_tool("tool", "echo LINE; touch up; sleep 600", "background = true"), tools=["tool"])
    server.script(call("tool"), say("Ok."))
    job = home.run("run", "--json", "--thread", "t", "go").chunks[0]["tasks"][0]["id"]
    assert server.requests[0].tool_names == ["tool", "job_logs", "job_cancel"]
    assert "Never poll" in json.dumps(server.requests[0].body["tools"])
    wait_for((home.dir / "up").exists)

    server.script(calls(("job_logs", {"taskId": job}), ("job_cancel", {"taskId": job})), say("Ok."))
    home.run("run", "--thread", "other", "go")
    assert all("unknown job" in result for result in server.requests[-1].tool_results)

    server.script(call("job_logs", taskId=job), call("job_cancel", taskId=job), say("Ok."))
    home.run("run", "--thread", "t", "--until-idle", "go")
    assert server.requests[-1].tool_results[1:] == ["tool is running.\nLINE\n", "tool is cancelled."]


def test_what_a_failure_leaves_running_is_stopped_before_a_retry_and_by_cancel(home, server):
    home.configure(
        script_tool("tool", "sleep 601 >/dev/null 2>&1 & exit 1", "background = true\nmax_retries = 1"),
        ["tool"],
    )
    server.script(call("tool"), say("Ok."))
    [task] = home.run("run", "--until-idle", "--json", "go").chunks[0]["tasks"]
    assert wait_for(lambda: sleepers(home)) == ["601"]  # its shell did not wait for it to start
    home.run("jobs", "cancel", task["id"])
    assert not sleepers(home)
