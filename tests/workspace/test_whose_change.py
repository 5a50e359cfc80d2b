"""A change is taken back only when it is known to be the agent's."""

import os
import shutil
import time

import pytest

from agentcli.workspace.change_log import Step, plan_restore, runs_of, thinned

from support.changes import after, diff, restore, work
from support.home import wait_for
from support.project import Checkout, files_in, write
from support.server import call, calls, say

START = {"a.txt": "one\n", "b.txt": "two\n", "c.txt": "three\n", ".gitignore": "/config/local.yml\n/data/\n"}
USERS = {"b.txt": "by the user\n", "mine.txt": "new\n"}
WAITING = "touch ../started; until [ -e ../gate-a ]; do sleep 0.05; done"


@pytest.fixture
def checkout(home):
    made = Checkout(home)
    made.commit(START)
    return made


def start(checkout, *replies, flags=()):
    checkout.home.server.script(*replies, say("Done."))
    running = checkout.home.start("run", "-y", *flags, "--thread", "t", "go", cwd=checkout.dir)
    wait_for((checkout.home.dir / "started").exists)
    return running


def assert_users_work_is_named_and_left(checkout, why):
    told = restore(checkout, code=1)
    for name, text in USERS.items():
        assert checkout.read(name) == text and f"{name} (perhaps yours: {why})" in told
    assert checkout.read("a.txt") == "one\n" and "threads restore t --unsure" in told


def test_edits_during_a_slow_command_are_left_and_a_quick_one_beside_it_is_taken_back(checkout, home):
    slow, quick = {"command": f"sleep 2.1; {WAITING}"}, {"command": "echo agent >> a.txt"}
    running = start(
        checkout, calls(("shell", slow), ("shell", quick)), call("shell", command="echo x >> b.txt")
    )
    checkout.write(USERS)
    (checkout.dir / "c.txt").unlink()
    home.open_gate("a")
    running.finish()
    assert "mine.txt is perhaps your own work" in checkout.run("threads", "diff", "t").err
    assert_users_work_is_named_and_left(checkout, "changed during a slow command")
    assert not (checkout.dir / "c.txt").exists()
    restore(checkout, "--unsure")
    assert checkout.git("status", "--short") == ""


def test_edits_between_the_calls_of_a_large_project_are_left(checkout):
    checkout.commit({f"many/{number % 50}/{number}": "" for number in range(5200)})
    work(
        checkout,
        "echo agent >> a.txt; rm many/0/0",
        call("write_file", path="many/0/new", content="x"),
        after(lambda: checkout.write({"c.txt": "user\n"}), call("shell", command="echo agent >> c.txt")),
        after(lambda: checkout.write(USERS), call("shell", command="true")),
    )
    checkout.write({"later.txt": "user\n"})
    told = restore(checkout, code=1)
    assert [checkout.read(name) for name in ("a.txt", "c.txt", *USERS)] == [
        "one\n",
        "user\n",
        *USERS.values(),
    ]
    assert "mine.txt (perhaps yours: changed just before or after a call)" in told and "later" not in told
    assert checkout.git("status", "--short", "many") == ""


def test_edits_after_a_reboot_that_killed_a_job_are_left(checkout, home):
    job = call("shell", command=WAITING, _background={"disposition": "deferred"})
    running = start(checkout, call("shell", command="echo agent >> a.txt"), job, flags=["--jsonl"])
    running.wait_for_turns(1)
    home.kill_all()
    checkout.write(USERS)
    assert_users_work_is_named_and_left(checkout, "changed while a job ran")


def test_a_slow_commands_changes_in_a_worktree_go_in_one_step(checkout, home):
    work(checkout, "echo agent >> a.txt; echo > new; sleep 2.1", flags=["-y", "--worktree"])
    assert "Restored 2 files" in restore(checkout) and diff(checkout) == ""


def test_a_moved_folder_goes_back_with_its_ignored_files(checkout):
    checkout.commit({"config/app.yml": "app\n"})
    checkout.write({"config/local.yml": "mine\n"})
    before = files_in(checkout.dir)
    work(
        checkout, "mv config settings; mv a.txt d.txt; echo more >> d.txt; cp -p b.txt e.txt; ln c.txt f.txt"
    )
    restore(checkout)
    assert files_in(checkout.dir) == before


def test_a_file_that_was_moved_in_from_where_there_is_no_copy_is_never_deleted(checkout, home):
    write(home.dir, {"notes": "outside\n", "draft": "only copy\n"})
    checkout.write({f"data/set/{number}": str(number) for number in range(1100)})
    time.sleep(0.05)
    outcome = work(checkout, "mv ../notes .; echo more >> notes; mv data/set .; mv ../draft a.txt")
    assert "notes has no checkpoint" in outcome.err
    assert "may have been moved here" in restore(checkout, code=1) and checkout.read("a.txt") == "only copy\n"
    restore(checkout, "--unsure")
    assert checkout.read("notes") == "outside\nmore\n" and len(os.listdir(checkout.dir / "set")) == 1100


def test_a_moved_file_stays_if_it_cannot_go_back(checkout):
    checkout.write({"draft": "only copy\n"})
    work(checkout, "mv draft final")
    checkout.write({"draft": "another\n"})
    assert "final (it was moved from draft" in restore(checkout, code=1)
    assert (checkout.read("draft"), checkout.read("final")) == ("another\n", "only copy\n")


def test_the_record_outlasts_a_restore_on_another_branch_and_the_model_is_told(checkout, server):
    checkout.git("switch", "-qc", "work")
    work(checkout, "echo agent | tee -a a.txt new")
    checkout.commit({})
    checkout.git("switch", "-q", "trunk")
    assert "another branch" in restore(checkout)
    checkout.git("switch", "-q", "work")
    assert "Restored 2 files" in restore(checkout) and checkout.read("a.txt") == "one\n"
    work(checkout)
    assert server.requests[-1].text.count("has taken back your changes") == 1


@pytest.mark.parametrize("is_repository", [True, False])
def test_modes_come_back_unless_the_user_has_set_them_since(checkout, is_repository):
    checkout.commit({"private/key": "k\n", "run": "r\n"})
    if not is_repository:
        shutil.rmtree(checkout.dir / ".git")
    for name, mode in {"private/key": 0o600, "private": 0o700, "run": 0o750, "b.txt": 0o640}.items():
        (checkout.dir / name).chmod(mode)
    time.sleep(1)  # git compares whole seconds, and nothing else shows it a change of mode
    work(checkout, "rm -r private run; chmod 666 b.txt; echo agent >> a.txt")
    (checkout.dir / "a.txt").chmod(0o600)
    restore(checkout)
    modes = [
        (checkout.dir / name).stat().st_mode & 0o777
        for name in ("private/key", "private", "run", "b.txt", "a.txt")
    ]
    assert modes == [0o600, 0o700, 0o750, 0o640, 0o600]


def test_write_file_is_refused_over_a_version_that_the_model_has_not_seen(checkout, server):
    def replace(name):
        return call("write_file", path=name, content="agent\n")

    work(
        checkout,
        "cat a.txt",
        after(lambda: checkout.write({"a.txt": "one\nuser\n", "mine": "user\n"}), replace("a.txt")),
        "wc a.txt; sed -i s/one/1/ a.txt",
        *map(replace, ["a.txt", "mine", "c.txt"]),
        "cat mine",
        replace("mine"),
        "echo made > made",
        replace("made"),
    )
    refused = ["has changed since you last saw it" in each for each in server.requests[-1].tool_results]
    assert [number for number, each in enumerate(refused) if each] == [1, 3, 4]
    assert [checkout.read(name) for name in ("a.txt", "mine", "made")] == ["1\nuser\n", "agent\n", "agent\n"]


def steps(text):
    """ "ab b?c" is a sure change from a to b, and an unsure one from b to c."""
    return [Step("f", f"100644 {each[0]}", f"100644 {each[-1]}", 0, 0, each[1:-1]) for each in text.split()]


@pytest.mark.parametrize(
    ("log", "on_disk", "unsure", "back_to", "is_left"),
    [
        ("ab bc", "c", False, "a", False),
        ("ab bc", "b", False, "a", False),
        ("ab bc", "a", False, None, False),
        ("ab bc", "x", True, None, True),
        ("ab b?c", "c", False, None, True),
        ("ab b?c", "c", True, "a", False),
        ("a?b bc", "c", False, "b", True),
        ("a?b ba", "a", False, "b", True),
        ("a?b b?a ac", "c", False, "a", False),
        ("ab xc", "c", True, "x", True),
    ],
)
def test_how_far_back_a_file_goes(tmp_path, log, on_disk, unsure, back_to, is_left):
    plan = plan_restore(tmp_path, runs_of(steps(log)), {"f": f"100644 {on_disk}"}, unsure=unsure)
    assert (plan.due["f"][0].before[-1] if plan.due else None, bool(plan.left)) == (back_to, is_left)


@pytest.mark.parametrize(
    ("log", "kept"),
    [("a?b b?c c?d d?e", "a?d d?e"), ("a?b c?d e?f g?h", "a?b g?h"), ("a?b bc c?d d?e", "a?b bc c?d d?e")],
)
def test_a_row_of_unsure_steps_is_thinned(log, kept):
    assert thinned(steps(log), {"f"}) == steps(kept)
