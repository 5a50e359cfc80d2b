"""An upgrade in the middle of work: the released version starts the jobs, and today's version finishes them.

These tests use only the command, so they hold however the source is arranged.
"""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from support.home import REPOSITORY, Running, script_tool, wait_for
from support.server import call, calls, refuse, say

RELEASE = "2da8221"

# Each call notes in `ran` which version ran it.
FUNCTIONS = """
import agentcli

def note(name):
    version = "old" if agentcli.__file__.startswith({release!r}) else "new"
    with open("ran", "a") as ran:
        print(name, version, file=ran)

def deploy(ctx):
    note("deploy")
    if not ctx.resumed:
        ctx.suspend("Which region?")
    return f"RESULT-deploy-{{ctx.resume_data}}-END"

def report(ctx):
    note("report")
    ctx.write("reporting")
    return f"RESULT-report-{{ctx.request_context['user']}}-END"
"""
BUILD = (
    'gate() { until [ -e "gate-$1" ]; do sleep 0.1; done; }; echo build >> ran; '
    "gate first; echo MATCH-first; gate second; echo MATCH-second; gate build; echo RESULT-build-END"
)
RESULTS = ["build", "report-ada", "deploy-north", "helper-[slow]", "helper-[queued]", "helper-risky"]
ONE_AT_A_TIME = "[jobs]\nglobal_concurrency = 1\n"
TABLES = """
[tools.deploy]
function = "functions.py:deploy"
background = true

[tools.report]
function = "functions.py:report"
background = true

[agents.helper]
instructions = "HELPER"
tools = ["risky", "echo"]
background = true
"""


class Release:
    """The released package, unpacked in the home."""

    def __init__(self, home):
        self.home = home
        self.folder = home.dir / "release"
        if not shutil.which("git"):
            pytest.skip("git is not installed")
        git = ["git", "-C", REPOSITORY]
        if subprocess.run([*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"], capture_output=True).returncode:
            pytest.skip(f"this copy of the repository lacks commit {RELEASE}")
        self.folder.mkdir()
        archive = subprocess.check_output([*git, "archive", RELEASE, "agentcli"])
        subprocess.run(["tar", "-x"], input=archive, cwd=self.folder, check=True)

    def run(self, *args, code=0):
        env = self.home.env | {"PYTHONPATH": str(self.folder)}
        outcome = Running(self.home, [sys.executable, "-P", "-m", "agentcli", *args], env=env).finish()
        assert outcome.code == code, outcome.err
        return outcome

    def upgrade(self):
        """A supervisor that is running keeps the old code, but what it starts from now on imports today's."""
        shutil.rmtree(self.folder)


@pytest.fixture
def release(home):
    return Release(home)


def delegate(prompt):
    return "agent-helper", {"prompt": prompt}


def script(home, *replies):
    """The main agent gives these replies. A sub-agent makes one call, and answers with its result."""
    main = iter(replies)

    def reply(request):
        if request.messages[0]["content"] != "HELPER":
            return next(main, say("Noted."))
        if request.tool_results:
            return say(f"RESULT-helper-{request.last.strip()}-END")
        if request.last == "slow":
            wait_for((home.dir / "gate-build").exists, seconds=120)
        return call("risky") if request.last == "risky" else call("echo", text=request.last)

    home.server.script(reply)


def named_jobs(home):
    """Each job by its tool's name, or by its prompt if it is a sub-agent."""
    return {job["args"].get("prompt", job["toolName"]): job for job in home.jobs()}


def statuses(jobs):
    return {name: job["status"] for name, job in jobs.items()}


def test_running_queued_and_suspended_jobs_survive_an_upgrade(home, server, release):
    (home.dir / "functions.py").write_text(FUNCTIONS.format(release=str(release.folder)))
    build = script_tool("build", BUILD, 'background = true\nwake_on = "^MATCH"')
    risky = script_tool("risky", "echo risky | tee -a ran", "approval = true")
    home.configure(
        TABLES + build + risky + ONE_AT_A_TIME, ["build", "deploy", "report"], 'agents = ["helper"]'
    )
    script(home, calls(("deploy", {}), delegate("risky")))
    release.run("run", "--until-idle", "--thread", "t", "--title", "Before", "ask", code=4)
    # Sub-agents have slots of their own, so it takes a slow one to keep another in the queue.
    script(home, calls(("build", {}), delegate("slow")), calls(("report", {}), delegate("queued")))
    release.run("run", "--thread", "t", "--request-context", "user=ada", "work", code=4)
    wait_for(lambda: any(request.last == "slow" for request in server.requests), "the slow sub-agent")
    home.open_gate("first")
    wait_for(lambda: list(home.data.glob("inbox/t/[!.]*-*[0-9]")), "the first match")
    history = release.run("threads", "show", "t", "--jsonl").chunks
    old_request = [request for request in server.requests if "HELPER" not in request.text][-1]

    release.upgrade()

    jobs = named_jobs(home)
    assert statuses(jobs) == {
        "build": "running",
        "slow": "running",
        "report": "pending",
        "queued": "pending",
        "deploy": "suspended",
        "risky": "suspended",
    }
    [supervisor] = {jobs[name]["supervisorPid"] for name in ("build", "slow", "report", "queued")}
    assert psutil.Process(supervisor).environ()["PYTHONPATH"] == str(release.folder)
    [thread] = home.run("threads", "list", "--jsonl").chunks
    assert (thread["threadId"], thread["title"], thread["messages"]) == ("t", "Before", len(history))
    assert "Which region?" in home.run("jobs", "show", jobs["deploy"]["taskId"]).out
    home.run("jobs", "resume", jobs["deploy"]["taskId"], "north")
    home.run("jobs", "resume", jobs["risky"]["taskId"], "--approve")

    attached = home.start("attach", "--jsonl")
    attached.wait_for_turns(1)
    assert "MATCH-first" in server.requests[-1].last
    home.open_gate("second")
    attached.wait_for_turns(2)
    assert "MATCH-second" in server.requests[-1].last
    # The resumed jobs wait for the slots that the old supervisor holds.
    assert (home.dir / "ran").read_text() == "deploy old\nbuild\n"
    home.open_gate("build")
    outcome = attached.finish()

    assert (outcome.code, outcome.end["pendingTaskIds"]) == (0, []), outcome.err
    assert statuses(named_jobs(home)) == dict.fromkeys(jobs, "completed")
    ran = (home.dir / "ran").read_text().splitlines()
    assert sorted(ran) == ["build", "deploy new", "deploy old", "report new", "risky"]
    assert [
        [request.last for request in server.requests].count(name) for name in ("slow", "queued", "risky")
    ] == [1, 1, 1]
    assert {"type": "output", "text": "reporting"} in [
        each["payload"] for each in outcome.payloads("background-task-output")
    ]
    assert "nothing is outstanding" in home.run("attach").err

    messages = home.run("threads", "show", "t", "--jsonl").chunks
    assert len(messages) > len(history)
    for old, new in zip(history, messages, strict=False):
        assert new.items() >= old.items()
    assert server.requests[-1].messages[1 : len(old_request.messages)] == old_request.messages[1:]
    for text in (json.dumps([message["parts"] for message in messages]), server.requests[-1].text):
        for result in RESULTS:
            assert text.count(f"RESULT-{result}-END") == 1, result
        # Each line comes once as a match, and once more as part of the job's whole output.
        assert (text.count("MATCH-first"), text.count("MATCH-second")) == (2, 2)
    wait_for(lambda: not home.processes(), "every process gone")


def test_status_lists_the_released_versions_threads_and_send_wakes_them(home, server, release):
    replies = {
        "waiting": call("job", name="a"),
        "owed": call("job", name="b"),
        "failed": refuse(400, "Broken."),
    }
    server.script(lambda request: replies.get(request.last, say("Fine.")))
    for name in ("old", "owed"):
        release.run("run", "--thread", name, name)
    for name in ("done", "failed", "waiting"):
        release.run("run", "--detach", "--thread", name, name)
    home.wait_for_text("waiting", "Fine.")
    wait_for(lambda: len(home.processes("--detach")) == 1, "two detached runs to end")

    release.upgrade()

    lines = home.status()
    assert {name: line["state"] for name, line in lines.items()} == {
        "owed": "unattended",
        "failed": "failed",
        "done": "done",
        "waiting": "waiting",
    }
    assert "Broken." in lines["failed"]["detail"] and lines["owed"]["directory"] == str(home.dir)
    old = home.status("--all")["old"]
    assert (old["state"], old["title"], old["detail"]) == ("done", "old", "Fine.")

    for name in ("old", "waiting"):
        home.run("send", "--thread", name, "still there?")
    home.open_gate("a", "b")
    home.run("attach", "--all", "--detach")
    home.wait_until_quiet()
    assert {line["state"] for line in home.status().values()} == {"done", "failed"}
    for name, text in [("old", "still there?"), ("waiting", "still there?"), ("waiting", "RESULT-a-END")]:
        assert home.thread_file(name).read_text().count(text) == 1


@pytest.mark.skipif(not find_spec("mcp"), reason="needs the mcp extra")
def test_an_old_supervisor_obeys_a_cancel_and_then_starts_a_queued_mcp_call(home, server, release):
    command = [sys.executable, "-P", str(REPOSITORY / "tests" / "support" / "plain_mcp_server.py")]
    mcp = f'[mcp.s]\ncommand = {json.dumps(command)}\ninclude = ["slow"]\nbackground = true\n'
    home.configure(mcp + ONE_AT_A_TIME, ["job"], 'mcp = ["s"]')
    home.open_gate("a")
    server.script(call("job", name="never"), call("s_slow", text="a"), say("Noted."))
    release.run("run", "--thread", "t", "go")

    release.upgrade()

    jobs = named_jobs(home)
    assert statuses(jobs) == {"job": "running", "s_slow": "pending"}
    home.run("jobs", "cancel", jobs["job"]["taskId"])
    tasks = home.run("attach", "--jsonl").end["tasks"]
    assert sorted(task["status"] for task in tasks) == ["cancelled", "completed"]
    assert server.requests[-1].text.count("RESULT-a-END") == 1
    wait_for(lambda: not home.processes(), "every process gone")
