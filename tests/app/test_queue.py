"""`start`, and the queue of tasks."""

import asyncio
import re
from pathlib import Path

import pytest

from agentcli import Threads
from agentcli.workspace.landing_record import LandingRecord

from support.home import REPOSITORY, wait_for
from support.project import PROVIDER, write
from support.sandbox import AutoCheckout, needs_bubblewrap
from support.served import Served
from support.server import call, refuse, say

pytestmark = needs_bubblewrap


def agent(request):
    """Task NAME makes the file NAME, once its gate is open. `ask` first wants to leave the sandbox."""
    name = re.search(r"Make (\w+)", request.text)[1]
    steps = [call("shell", command="true", outside_sandbox=True)] * (name == "ask")
    steps.append(call("shell", command=f"until [ -e ~/gates/{name} ]; do sleep 0.1; done; ls > {name}"))
    return steps[len(request.tool_results)] if len(request.tool_results) < len(steps) else say("Made.")


@pytest.fixture
def checkout(home, server):
    made = AutoCheckout(home)
    made.commit({"a.txt": "one\n"})
    made.git("config", "user.name", "User")
    made.git("config", "user.email", "user@example.com")
    (home.dir / "gates").mkdir()
    tables = '[sandbox]\nreadable = ["~/gates"]\n[jobs]\nauto_after = "5m"\n'
    home.config.write_text("max_tasks = 1\n" + PROVIDER.format(url=server.url) + tables)
    server.script(agent)
    return made


def open_gates(home, *names):
    write(home.dir / "gates", dict.fromkeys(names, ""))


def states(home):
    return {name.removeprefix("make-"): line["state"] for name, line in home.status("--all").items()}


def test_tasks_take_turns_and_each_starts_from_the_last_ones_commit(checkout, home):
    (backlog := home.dir / "backlog.md").write_text("# Tonight\n- Make one\n- [x] Make old\n- Make two\n")
    start = "start", "--check", "true", "--land", "--each", backlog
    outcome = checkout.run(*start)
    assert outcome.out == "make-one\nmake-two\n" and "Started 2 tasks, 1 at a time" in outcome.err
    assert states(home) == {"one": "working", "two": "queued"} and len(home.processes("--detach")) == 1
    assert not (home.data / "worktrees/make-two").exists()

    backlog.write_text("- Make one\n- Make two\n- Make three\n- Make four\n")
    assert checkout.run(*start).out == "make-three\nmake-four\n"
    home.run("stop", "--thread", "make-three")
    home.run("threads", "delete", "make-four", "--yes")
    checkout.git("switch", "-qc", "elsewhere")
    open_gates(home, "one", "two", "three")
    home.wait_until_quiet()
    assert checkout.git("log", "--format=%s", "trunk") == "Make two\nMake one\nStart\n"
    assert "one" in checkout.git("show", "trunk:two").split()

    home.run("send", "--thread", "make-three", "Go on")
    home.wait_until_quiet()
    assert checkout.git("log", "-1", "--format=%s", "trunk") == "Make three\n"


def test_one_that_waits_for_a_person_gives_up_its_place_and_then_waits_for_one(checkout, home):
    for name in ("ask", "two"):
        checkout.run("start", f"Make {name}")
    wait_for(lambda: states(home) == {"ask": "needs-input", "two": "working"})
    wait_for(lambda: len(home.processes("jobs.supervisor")) == 1, "the one that waits to be a single process")
    home.run("approve", "--thread", "make-ask")
    wait_for(lambda: states(home) == {"ask": "queued", "two": "working"})
    open_gates(home, "ask", "two")
    home.wait_until_quiet()
    assert set(states(home).values()) == {"done"}


def test_the_next_task_starts_when_the_working_one_is_deleted_or_stopped(checkout, home):
    for name in ("one", "two", "three"):
        checkout.run("start", f"Make {name}")
    wait_for(lambda: home.processes("gates/one"))
    home.run("threads", "delete", "make-one", "--yes", "--discard")
    wait_for(lambda: states(home) == {"two": "working", "three": "queued"})
    home.run("stop", "--thread", "make-two", "--jobs")
    wait_for(lambda: states(home)["three"] == "working")


def test_one_that_failed_before_its_first_turn_goes_back_into_the_queue(checkout, home):
    checkout.run("start", "Make one")
    checkout.run("start", "--check", "true", "--land", "Make two")
    checkout.run("start", "Make three")
    config = home.config.read_text()
    home.config.write_text("[broken")
    open_gates(home, "one", "two")
    home.wait_until_quiet()
    assert states(home)["two"] == "unattended"

    home.config.write_text(config)
    home.run("attach", "--thread", "make-three", "--detach")
    home.run("attach", "--all", "--detach")
    assert states(home)["two"] == "queued" and len(home.processes("--detach")) == 1
    open_gates(home, "three")
    home.wait_until_quiet()  # so it has asked nothing
    assert checkout.git("log", "-1", "--format=%s", "trunk") == "Make two\n"


def test_after_a_reboot_it_goes_on_with_each_tasks_own_environment(checkout, home, server):
    write(
        home.dir, {"tools/bin/own-check": '#!/bin/sh\n[ "$STAGE" = test ] && [ -z "$OTHER$DB_PASSWORD" ]\n'}
    )
    (home.dir / "tools/bin/own-check").chmod(0o700)
    home.config.write_text(home.config.read_text() + '[tools.shell]\npass_env = ["DB_PASSWORD"]\n')
    own = {"PATH": f"{home.dir}/tools/bin:{home.env['PATH']}", "STAGE": "test"}
    keys = {"OPENAI_API_KEY": "SECRET-1", "DB_PASSWORD": "SECRET-2", "ODD": "SECRET-a1b2c3d4e5f6g7h8i9j0"}
    for name in ("one", "two"):
        checkout.run("start", "--check", "own-check", "--land", f"Make {name}", env=home.env | own | keys)
    wait_for(lambda: home.processes("gates/one"))
    home.kill_all()
    assert b"SECRET-" not in home.stored()
    open_gates(home, "one", "two")
    home.run("attach", "--all", "--detach", env=home.env | {"OTHER": "project", "DB_PASSWORD": "anothers"})
    home.wait_until_quiet()
    assert set(states(home).values()) == {"done"} and (checkout.dir / "two").exists()


@pytest.mark.parametrize("refusal", [refuse(401, "Bad key."), refuse(429, "insufficient_quota")])
def test_a_bad_key_or_a_spent_quota_pauses_the_queue(checkout, home, server, refusal):
    server.script(refusal)
    (home.dir / "tasks").write_text("Make one\nMake two\n")
    checkout.run("start", "--each", home.dir / "tasks")
    home.wait_until_quiet()
    lines = home.status().values()
    assert len(server.requests) == 1 and [line["state"] for line in lines] == ["queued"] * 2
    assert all("paused" in line["detail"] and "attach --all --detach" in line["next"][0] for line in lines)
    server.script(agent)
    open_gates(home, "one", "two")
    home.run("attach", "--all", "--detach")
    home.wait_until_quiet()
    assert set(states(home).values()) == {"done"} and (home.data / "worktrees/make-one/one").exists()


def test_what_would_fail_every_task_is_refused_and_leaves_nothing(checkout, home, server):
    (home.dir / "tasks").write_text("Make one\nMake two\n")
    for flags, cause in (
        (["--check", "no-such-program"], "no-such-program"),
        (["--land"], "--check"),
        (["--land", "--check", "true", "--plan"], "--plan changes nothing"),
        (["--thread", "t"], "one task"),
        (["-m", "nobody/m"], "nobody"),
    ):
        assert cause in checkout.run("start", "--each", home.dir / "tasks", *flags, code=2).err
    assert "no repository" in home.run("start", "go", cwd=home.dir / "gates", code=2).err
    assert not (server.requests or home.status("--all")) and "agentcli/" not in checkout.git("branch")


def test_python_can_start_and_land(checkout, home, monkeypatch):
    for name in ("AGENTCLI_HOME", "AGENTCLI_CONFIG", "AGENTCLI_MODEL", "HOME"):
        monkeypatch.setenv(name, home.env[name])
    open_gates(home, "one")
    started = asyncio.run(Threads().start("Make one", cwd=checkout.dir, check="test -e one"))
    assert started.thread_ids == ["make-one"]
    home.wait_for_state("make-one", "done")
    home.wait_until_quiet()
    home.server.script(call("shell", command="touch more"), say("Done."))
    home.run("send", "--thread", "make-one", "More")  # it needs no --auto
    home.wait_until_quiet()
    assert (home.data / "worktrees/make-one/more").exists()
    assert asyncio.run(Threads().land("make-one")).commit == checkout.git("rev-parse", "trunk").strip()


def test_what_format_1_stored_goes_on(checkout, home, server):
    fixture = REPOSITORY / "tests/fixtures/tasks-1"
    for path in filter(Path.is_file, fixture.rglob("*")):
        write(home.data, {str(path.relative_to(fixture)): path.read_text().replace("/HOME", str(home.dir))})
    checkout.commit({"b.txt": "one\n"})
    checkout.write({"a.txt": "two\n"})  # as far as the killed `apply` had come
    assert "undone" in home.run("agents").err and checkout.read("a.txt") == "one\n"
    assert LandingRecord.load(home.data / "worktree").landed.startswith("1004dfe")
    assert "Bad key" in home.status()["weed-the-path"]["detail"]
    server.script(call("shell", command="touch weeded"), say("Done."))
    home.run("attach", "--all", "--detach")
    home.wait_until_quiet()
    assert (checkout.dir / "weeded").exists()


def test_no_prompt_takes_a_queued_task_out_of_its_turn_and_its_worktree(checkout, home):
    pytest.importorskip("uvicorn")
    checkout.run("start", "Make one")
    checkout.run("start", "Make two")
    served, body = Served(home), {"messages": "Now", "memory": {"thread": "make-two"}}
    assert "has not begun" in checkout.run("run", "--detach", "--thread", "make-two", "Now", code=2).err
    assert "has not begun" in served.post("/api/agents/default/stream", 400, **body)["error"]
    served.post("/api/agents/default/send-message", message="Be brief", threadId="make-two")
    served.stop()
    assert states(home) == {"one": "working", "two": "queued"}

    open_gates(home, "one", "two")
    home.wait_until_quiet()
    assert (home.data / "worktrees/make-two/two").exists() and checkout.git("status", "--short") == ""
    assert home.thread_file("make-two").read_text().count("Be brief") == 1
