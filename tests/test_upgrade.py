"""Upgrades: a released version stores work, and today's version goes on with it.

These tests use only the command, so they hold however the source is arranged.
"""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support.home import REPOSITORY, Running, script_tool, wait_for
from support.project import Checkout
from support.server import call, calls, refuse, say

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

    def __init__(self, home, commit):
        self.home = home
        self.folder = home.dir / "release"
        if not shutil.which("git"):
            pytest.skip("git is not installed")
        git = ["git", "-C", REPOSITORY]
        if subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"], capture_output=True).returncode:
            pytest.skip(f"this copy of the repository lacks commit {commit}")
        self.folder.mkdir()
        archive = subprocess.check_output([*git, "archive", commit, "agentcli"])
        subprocess.run(["tar", "-x"], input=archive, cwd=self.folder, check=True)

    def run(self, *args, code=0, **options):
        env = self.home.env | {"PYTHONPATH": str(self.folder)}
        outcome = Running(
            self.home, [sys.executable, "-P", "-m", "agentcli", *args], env=env, **options
        ).finish()
        assert outcome.code == code, outcome.err
        return outcome

    def upgrade(self):
        """A supervisor that is running keeps the old code, but what it starts from now on imports today's."""
        shutil.rmtree(self.folder)


@pytest.fixture
def release(home):
    return Release(home, "2da8221")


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
        return call("risky") if request.last == "risky" else call("echo", text=request.last)

    home.server.script(reply)


def named_jobs(home):
    """Each job by its tool's name, or by its prompt if it is a sub-agent."""
    return {job["args"].get("prompt", job["toolName"]): job for job in home.jobs()}


def statuses(jobs):
    return {name: job["status"] for name, job in jobs.items()}


def test_ended_and_suspended_jobs_go_on_under_the_present_installation(home, server, release):
    (home.dir / "functions.py").write_text(FUNCTIONS.format(release=str(release.folder)))
    risky = script_tool("risky", "echo risky | tee -a ran", "approval = true")
    home.configure(TABLES + risky, ["deploy", "report"], 'agents = ["helper"]')
    script(home, calls(("deploy", {}), delegate("risky")))
    release.run("run", "--until-idle", "--thread", "t", "--title", "Before", "ask", code=4)
    script(home, call("report"))
    release.run("run", "--thread", "t", "--request-context", "user=ada", "work", code=4)
    home.wait_until_quiet()
    history = release.run("threads", "show", "t", "--jsonl").chunks
    old_request = [request for request in server.requests if "HELPER" not in request.text][-1]

    release.upgrade()
    for path in home.data.glob("jobs/*/job.json"):  # as if the release had been in another environment
        path.write_text(path.read_text().replace(sys.executable, "/gone/bin/python"))

    jobs = named_jobs(home)
    assert statuses(jobs) == {"report": "completed", "deploy": "suspended", "risky": "suspended"}
    [thread] = home.run("threads", "list", "--jsonl").chunks
    assert (thread["threadId"], thread["title"], thread["messages"]) == ("t", "Before", len(history))
    assert "Which region?" in home.run("jobs", "show", jobs["deploy"]["taskId"]).out
    home.run("jobs", "resume", jobs["deploy"]["taskId"], "north")
    home.run("jobs", "resume", jobs["risky"]["taskId"], "--approve")

    assert home.run("attach", "--jsonl").end["pendingTaskIds"] == []
    assert statuses(named_jobs(home)) == dict.fromkeys(jobs, "completed")
    assert sorted((home.dir / "ran").read_text().splitlines()) == [
        "deploy new",
        "deploy old",
        "report old",
        "risky",
    ]
    messages = home.run("threads", "show", "t", "--jsonl").chunks
    assert len(messages) > len(history)
    for old, new in zip(history, messages, strict=False):
        assert new.items() >= old.items()
    assert server.requests[-1].messages[1 : len(old_request.messages)] == old_request.messages[1:]
    for text in (json.dumps([message["parts"] for message in messages]), server.requests[-1].text):
        for result in ("report-ada", "deploy-north", "helper-risky"):
            assert text.count(f"RESULT-{result}-END") == 1, result
    home.wait_until_quiet()


def test_work_that_is_still_running_is_named_and_left_alone(home, server, release):
    server.script(call("job", name="a"), say("Noted."))
    release.run("run", "--thread", "t", "go")
    release.upgrade()
    [job], stored = home.jobs(), home.stored()
    for command in (
        ["run", "--thread", "t", "more"],
        ["attach", "--thread", "t"],
        ["send", "--thread", "t", "more"],
        ["stop", "--thread", "t", "--jobs"],
        ["jobs", "cancel", job["taskId"]],
        ["threads", "delete", "t", "--yes"],
    ):
        assert f"kill {job['supervisorPid']}" in home.run(*command, code=2).err
    assert home.stored() == stored
    home.open_gate("a")
    home.wait_until_quiet()
    home.run("attach")
    assert server.requests[-1].text.count("RESULT-a-END") == 1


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
    home.kill_detached()
    home.open_gate("a", "b")
    home.wait_until_quiet()

    release.upgrade()

    lines = home.status()
    assert {name: line["state"] for name, line in lines.items()} == {
        "owed": "unattended",
        "failed": "failed",
        "done": "done",
        "waiting": "unattended",
    }
    assert "Broken." in lines["failed"]["detail"] and lines["owed"]["directory"] == str(home.dir)
    old = home.status("--all")["old"]
    assert (old["state"], old["title"], old["detail"]) == ("done", "old", "Fine.")

    for name in ("old", "waiting"):
        home.run("send", "--thread", name, "still there?")
    home.run("attach", "--all", "--detach")
    home.wait_until_quiet()
    assert {line["state"] for line in home.status().values()} == {"done", "failed"}
    for name, text in [("old", "still there?"), ("waiting", "still there?"), ("waiting", "RESULT-a-END")]:
        assert home.thread_file(name).read_text().count(text) == 1


@pytest.mark.skipif(not find_spec("mcp"), reason="needs the mcp extra")
def test_a_stored_mcp_call_can_be_run_again(home, server, release):
    command = [sys.executable, "-P", str(REPOSITORY / "tests" / "support" / "plain_mcp_server.py")]
    mcp = (
        f'[mcp.s]\ncommand = {json.dumps(command)}\ninclude = ["slow"]\nbackground = true\napproval = false\n'
    )
    home.configure(mcp, [], 'mcp = ["s"]')
    home.open_gate("a")
    server.script(call("s_slow", text="a"), say("Noted."))
    release.run("run", "--until-idle", "--thread", "t", "go")
    home.wait_until_quiet()

    release.upgrade()

    home.run("jobs", "retry", home.jobs()[0]["taskId"])
    home.run("attach")
    assert server.requests[-1].text.count("RESULT-a-END") == 2


@pytest.mark.skipif(not find_spec("pycurl"), reason="that release needs pycurl")
def test_a_store_with_a_worktree_a_checkpoint_a_question_a_message_and_a_timer_goes_on(home, server):
    release, checkout = Release(home, "1d22d23"), Checkout(home)
    checkout.commit({"a.txt": "one\n", "b.txt": "two\n"})
    replies = {
        "tree": call("shell", command="echo tree >> a.txt"),
        "place": call("write_file", path="b.txt", content="place\n"),
        "ask": call("shell", command="echo asked >> ran"),
        "timer": call("wake_me", after="1s", note="RING"),
    }
    server.script(lambda request: replies.get(request.last.rpartition("\n")[2], say("Fine.")))
    for name, *flags in (["tree", "-y", "--worktree"], ["place", "-y"], ["timer"], ["ask", "--detach"]):
        release.run("run", "--thread", name, *flags, name, cwd=checkout.dir)
    release.run("send", "--thread", "place", "--no-wake", "MESSAGE")
    home.wait_for_question("ask")
    home.kill_all()

    release.upgrade()

    assert home.status()["ask"]["question"]["args"] == {"command": "echo asked >> ran"}
    home.run("approve", "--thread", "ask")
    home.run("attach", "--all", "--detach")
    home.wait_until_quiet()
    assert checkout.read("ran") == "asked\n" and {line["state"] for line in home.status().values()} == {
        "done"
    }
    assert home.thread_file("place").read_text().count("MESSAGE") == 1
    assert sum("RING" in request.last for request in server.requests) == 1
    checkout.run("run", "--thread", "tree", "-y", "tree")
    home.run("threads", "apply", "tree")
    home.run("threads", "restore", "place", "--yes")
    assert (checkout.read("a.txt"), checkout.read("b.txt")) == ("one\ntree\ntree\n", "two\n")
