"""`--setup`: a command that runs once in a new worktree."""

import pytest

from support.project import Checkout
from support.server import call, say


@pytest.fixture
def checkout(home):
    checkout = Checkout(home)
    checkout.commit({"a": "a"})
    return checkout


def test_it_runs_once_before_the_check_is_looked_for(home, server, checkout):
    setup = "echo ran >> log; echo true > check; chmod +x check"
    command = "run", "-y", "--thread", "t", "--worktree", "--setup", setup, "--check", "./check", "go"
    assert "setting up the worktree" in checkout.run(*command).err
    checkout.run(*command)
    assert (home.data / "worktrees/t/log").read_text() == "ran\n" and not (checkout.dir / "log").exists()
    server.script(call("shell", command="echo : > check"), say("Done."))
    checkout.run(*command, code=4)


def test_a_failure_shows_the_end_of_its_output(server, checkout):
    outcome = checkout.run("run", "--worktree", "--setup", "seq 1000 1500; exit 7", "go", code=2)
    assert "exit code 7" in outcome.err and "\n1500\n" in outcome.err and "1100" not in outcome.err
    assert not server.requests


def test_only_the_flag_needs_a_worktree(checkout):
    assert "add --worktree" in checkout.run("run", "--setup", "true", "go", code=2).err
    checkout.configure('[projects."~/checkout"]\nsetup = "false"')
    checkout.run("run", "go")
    checkout.run("run", "--worktree", "go", code=2)


def test_a_long_one_keeps_no_caller_waiting_and_is_tried_again(home, server, checkout):
    setup = "until [ -e gate ]; do sleep 0.1; done; test -e mended"
    checkout.run("run", "--detach", "--thread", "t", "--worktree", "--setup", setup, "the task")
    assert home.status()["t"]["state"] == "working"
    (home.data / "worktrees/t/gate").touch()
    assert "the set-up failed" in home.wait_for_state("t", "failed")["detail"]
    checkout.run("run", "--thread", "t", "again", code=2)
    assert not server.requests
    (home.data / "worktrees/t/mended").touch()
    checkout.run("run", "--thread", "t", "go on")
    assert "the task" in str(server.requests[0].messages)
