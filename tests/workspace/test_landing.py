"""`--land`, `threads land`, `update` and `pr`, with real git."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from agentcli.workspace.landing_record import LandingRecord

from support.home import wait_for
from support.project import files_in, write
from support.sandbox import AutoCheckout, needs_bubblewrap
from support.server import call, say

pytestmark = needs_bubblewrap

LINES = "".join(f"{number}\n" for number in range(1, 10))
CHECK = "date +%N > report; ! grep -rq BROKEN --exclude-dir=.git ."


@pytest.fixture
def checkout(home):
    made = AutoCheckout(home)
    made.commit({"a.txt": LINES, "b.txt": "two\n", "gone.txt": "three\n"})
    made.git("config", "user.name", "User")
    made.git("config", "user.email", "user@example.com")
    return made


def work(
    checkout, line, *flags, thread="t", check=CHECK, prompt="Change the ninth line. It is wrong.", **options
):
    checkout.home.server.script(call("shell", command=line), say("I changed it."))
    return checkout.run(
        "run", "--worktree", "--auto", "--check", check, "--thread", thread, *flags, prompt, **options
    )


def log(checkout, form="%s", branch="trunk"):
    return checkout.git("log", f"--format={form}", branch).splitlines()


def install(path, script):
    write(path.parent, {path.name: f"#!/bin/sh\n{script}\n"})
    path.chmod(0o700)


def test_it_lands_as_one_commit_and_keeps_the_users_own_changes(checkout, home):
    checkout.write({"b.txt": "staged\n", "draft.txt": "untracked\n"})
    checkout.git("add", "b.txt")
    checkout.write({"b.txt": "unstaged\n"})
    line = "sed -i s/9/nine/ a.txt; rm gone.txt; mkdir bin __pycache__; echo x | tee bin/new __pycache__/a"
    [landed] = work(checkout, line, "--land", "--jsonl").payloads("landed")
    assert landed == {"branch": "trunk", "commit": log(checkout, "%H")[0]}
    assert log(checkout, "%s|%an|%b")[0] == "Change the ninth line|User|I changed it."
    assert checkout.git("show", "--format=", "--name-status").split() == [
        "M",
        "a.txt",
        "A",
        "bin/new",
        "D",
        "gone.txt",
    ]
    assert (
        checkout.git("status", "-s") == "MM b.txt\n?? draft.txt\n"
        and checkout.git("show", ":b.txt") == "staged\n"
    )
    assert "nine" in checkout.read("a.txt") and not list((checkout.dir / ".git").glob("*agentcli*"))
    assert "already in" in home.run("threads", "land", "t").err and len(log(checkout)) == 2

    work(checkout, "echo more >> a.txt", "--land", prompt="Add more")
    assert log(checkout) == ["Add more", "Change the ninth line", "Start"]
    assert "nothing to land" in checkout.run("threads", "land", "--all").err


@pytest.mark.slow
def test_work_is_listed_until_it_is_taken_and_only_then_pruned(checkout, home):
    checkout.commit({".gitignore": "*.csv\n"})
    work(checkout, "sed -i s/9/nine/ a.txt; echo new > new.txt")
    work(checkout, "echo more >> b.txt", thread="untaken")
    work(checkout, "echo x > c.txt; echo 1,2 > result.csv", "--land", thread="ignored")
    lines, size = home.status(), {"files": 2, "added": 2, "removed": 1}
    assert set(lines) == {"t", "untaken"} and lines["t"]["changes"] == size | {"taken": False}
    assert (lines["t"]["branch"], lines["t"]["next"][1]) == ("agentcli/t", "agentcli threads land t")
    install(home.dir / "spy" / "git", f"touch {home.dir}/git-ran")
    assert "2 files +2 -1" in home.run("status", env=home.env | {"PATH": str(home.dir / "spy")}).out
    assert not (home.dir / "git-ran").exists()

    record = LandingRecord.load(folder := Path(lines["t"]["worktree"] + ".state"))
    replace(record, goal="land").save(folder)  # as a killed `threads land` leaves it
    line = home.status()["t"]
    assert (line["state"], line["next"][0]) == ("interrupted", "agentcli threads land t")
    home.run("threads", "land", "t")
    line = home.status("--all")["t"]
    assert line["changes"] == size | {"taken": True} and line["takenTo"].startswith("landed on trunk as ")
    assert list(home.status()) == ["untaken"] and len(list((home.data / "work/untaken").iterdir())) == 1

    said = home.run("threads", "prune").err
    assert "Pruned 1 thread, which freed" in said and not Path(lines["t"]["worktree"]).exists()
    assert "untaken: it has unapplied work: b.txt\n" in said and "unapplied work: result.csv\n" in said
    assert "pruned" in home.run("threads", "land", "t").err
    home.server.script(call("shell", command="echo again >> new.txt"), say("Done."))
    home.run("run", "--thread", "t", "-y", "Go on")
    assert checkout.read("new.txt") == "new\n" and home.status()["t"]["changes"]["added"] == 1
    home.run("threads", "land", "t")
    assert checkout.read("new.txt") == "new\nagain\n"
    home.run("threads", "delete", "t", "-y")  # the check's report is no work


@pytest.mark.slow
def test_the_agents_own_commits_land_in_one_line_under_the_users_name_and_key(checkout, home):
    install(
        home.dir / "signer",
        "cat > /dev/null; echo '[GNUPG:] SIG_CREATED ' | sed 's/^/\\n/' >&2; echo SIGNATURE",
    )
    checkout.git("config", "gpg.program", home.dir / "signer")
    work(
        checkout,
        "echo 1 > c; git add c; git commit -qm One --author 'A <a@example.com>'; echo 2 > c; git commit -qam Two",
    )
    checkout.commit({"users.txt": "mine\n"})
    checkout.git("config", "commit.gpgsign", "true")
    home.run("threads", "land", "t")
    assert log(checkout, "%s %an") == ["Two User", "One User", "Start Test", "Start Test"]
    assert "SIGNATURE" in checkout.git("cat-file", "commit", "trunk~") and not checkout.git("status", "-s")
    assert log(checkout, "%H", "agentcli/t") == log(checkout, "%H")


def test_a_conflict_and_then_a_failure_go_back_to_the_agent(checkout, home, server):
    work(checkout, "sed -i s/9/first/ a.txt", thread="t")
    work(checkout, "sed -i s/9/second/ a.txt; echo BROKEN > c.txt", thread="u", check="true")
    server.script(
        say("I cannot see it."),
        call("read_file", path="a.txt"),
        call("write_file", path="a.txt", content=LINES.replace("9", "first second")),
        say("Merged."),
        call("shell", command="rm c.txt"),
        say("Mended."),
    )
    home.run("threads", "land", "t")
    asked = len(server.requests)
    checkout.run("run", "--thread", "u", "--auto", "--land", "--check", CHECK, "Land it", code=0)
    told = "\n".join(each.last for each in server.requests[asked:])
    assert "CONFLICT" in told and "a.txt" in told and "newest commit" in told
    assert (
        checkout.read("a.txt") == LINES.replace("9", "first second") and not (checkout.dir / "c.txt").exists()
    )
    assert log(checkout, "%p").count("") == 1 and len(log(checkout)) == 3 and not checkout.git("status", "-s")


@pytest.mark.slow
def test_markers_that_stay_use_up_the_tries_and_nothing_moves(checkout, home, server):
    work(checkout, "sed -i s/9/agent/ a.txt", "--max-checks", "2")
    checkout.commit({"a.txt": LINES.replace("9", "user")})
    server.script(say("Done."))
    assert "after 2 tries" in home.run("threads", "land", "t", code=3).err
    assert len(log(checkout)) == 2 and "<<<<<<<" in (home.data / "worktrees/t/a.txt").read_text()


@pytest.mark.parametrize("how", ["edited", "staged", "untracked", "merging"])
@pytest.mark.slow
def test_what_is_in_the_way_is_named_and_nothing_moves(checkout, home, how):
    work(checkout, "sed -i s/9/nine/ a.txt; echo new > new.txt; rm gone.txt")
    name = "new.txt" if how == "untracked" else "a.txt"
    checkout.write({".git/MERGE_HEAD": log(checkout, "%H")[0]} if how == "merging" else {name: "mine\n"})
    if how == "staged":
        checkout.git("add", name)
        checkout.write({name: LINES})
    before = files_in(checkout.dir), checkout.git("status", "-s")
    assert ("a merge of trunk" if how == "merging" else name) in checkout.run(
        "threads", "land", "--all", code=3
    ).err
    assert (files_in(checkout.dir), checkout.git("status", "-s")) == before and len(log(checkout)) == 1

    checkout.git("reset", "-q", "--hard")
    checkout.git("switch", "-qc", "elsewhere")
    home.run("threads", "land", "t")
    assert len(log(checkout)) == 2 and checkout.read("a.txt") == LINES


@pytest.mark.slow
def test_hooks_run_in_the_sandbox_and_a_commit_of_the_users_meanwhile_is_checked_too(checkout, home, server):
    install(
        checkout.dir / ".git/hooks/pre-commit", "touch ~/escaped; sed -i s/nine/NINE/ a.txt; git diff --quiet"
    )
    tmp = home.data / "sandbox/tmp/t"
    check = "cat b.txt >> /tmp/checked; until [ -e /tmp/gate ]; do sleep 0.1; done"
    work(checkout, "sed -i s/9/nine/ a.txt", "--land", "--detach", check=check)
    wait_for((tmp / "checked").exists)
    checkout.write({"b.txt": "user\n"})
    checkout.git("commit", "-qanm", "Meanwhile")
    (tmp / "gate").touch()
    home.wait_until_quiet()
    assert log(checkout) == ["Change the ninth line", "Meanwhile", "Start"] and "NINE" in checkout.read(
        "a.txt"
    )
    assert (tmp / "checked").read_text() == "two\nuser\n" and not (home.dir / "escaped").exists()


def test_a_commit_that_differs_from_the_checked_files_does_not_land(checkout, home):
    line = "echo BROKEN >> a.txt; git commit -qam x; git update-index --assume-unchanged a.txt; sed -i /BROKEN/d a.txt"
    work(checkout, line, "--land", "--max-checks", "1", code=3)
    assert log(checkout) == ["Start"]


@pytest.mark.slow
def test_a_commit_that_the_user_dropped_does_not_come_back(checkout, home):
    checkout.commit({"dropped.txt": "regretted\n"})
    work(checkout, "sed -i s/9/nine/ a.txt")
    checkout.git("reset", "-q", "--hard", "HEAD~")
    home.run("threads", "land", "t")
    assert len(log(checkout)) == 2 and not (checkout.dir / "dropped.txt").exists()


@pytest.mark.slow
def test_a_commit_that_the_user_dropped_is_not_pushed(checkout, home):
    subprocess.run(["git", "init", "-q", "--bare", remote := home.dir / "remote"], check=True)
    checkout.git("remote", "add", "origin", remote)
    checkout.commit({"dropped.txt": "regretted\n"})
    work(checkout, "sed -i s/9/nine/ a.txt")
    checkout.git("reset", "-q", "--hard", "HEAD~")
    assert "agentcli threads update t" in home.run("threads", "pr", "t", code=1).err
    assert not checkout.git("ls-remote", "origin")
    home.run("threads", "update", "t")
    home.run("threads", "pr", "t")
    assert log(checkout, branch="origin/agentcli/t") == ["Change the ninth line", "Start"]


def test_a_new_file_that_looks_secret_is_not_pushed(checkout, home):
    subprocess.run(["git", "init", "-q", "--bare", remote := home.dir / "remote"], check=True)
    checkout.git("remote", "add", "origin", remote)
    work(checkout, "echo a > .env; git add -A; git commit -qm One; git rm -q .env; echo b > server.pem")
    assert "look secret: .env, server.pem" in home.run("threads", "pr", "t", code=1).err
    assert not checkout.git("ls-remote", "origin")


@pytest.mark.slow
def test_work_whose_landing_was_reset_away_is_kept(checkout, home):
    work(checkout, "sed -i s/9/nine/ a.txt", "--land")
    commits = "..".join(each[:12] for each in reversed(log(checkout, "%H")))
    checkout.git("reset", "-q", "--hard", "HEAD~")
    assert f"git cherry-pick {commits}" in home.run("threads", "land", "t", code=3).err
    assert "trunk no longer has" in home.run("threads", "prune").err
    assert "--discard" in home.run("threads", "delete", "t", "-y", code=2).err
    assert "nine" in (home.data / "worktrees/t/a.txt").read_text()
    checkout.git("cherry-pick", "-x", commits)
    assert "Pruned 1 thread" in home.run("threads", "prune").err and "nine" in checkout.read("a.txt")


@pytest.mark.slow
def test_a_filtered_file_lands_in_its_working_form(checkout, home):
    for key in ("clean", "smudge"):
        checkout.git("config", f"filter.rot.{key}", "tr a-z n-za-m")
    checkout.commit({".gitattributes": "*.rot filter=rot\n", "c.rot": "one\n"})
    work(checkout, "echo two >> c.rot", "--land")
    assert (checkout.read("c.rot"), checkout.git("show", "trunk:c.rot")) == ("one\ntwo\n", "bar\ngjb\n")


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.slow
def test_a_kill_around_the_moving_of_the_branch_leaves_it_landed_once_or_not_at_all(checkout, home, moment):
    work(checkout, "sed -i s/9/nine/ a.txt; echo new > new.txt")
    git, path = shutil.which("git"), home.env["PATH"]
    moving = f'{git} "$@"; ' * (moment == "after")
    install(
        home.dir / "bin/git",
        f'case "$*" in *update-ref*heads/trunk*) {moving}kill -9 $PPID; exit;; esac\nexec {git} "$@"',
    )
    home.run("threads", "land", "t", env=home.env | {"PATH": f"{home.dir}/bin:{path}"}, code=None)
    home.run("status")
    assert len(log(checkout)) == 1 + (moment == "after") and not checkout.git("status", "-s")
    assert not (checkout.dir / ".git/index.lock").exists()
    home.run("threads", "land", "t")
    assert len(log(checkout)) == 2 and not checkout.git("status", "-s")


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["true", "[ ! -e ~/data/paused/t.json ]"], ids=["early", "late"])
def test_a_run_that_is_killed_after_its_landing_is_done(checkout, home, server, condition):
    has_landed = """grep -qs '"type":"landed"' ~/data/logs/t/*.jsonl"""
    install(
        home.dir / "bin/git", f'{has_landed} && {condition} && kill -9 $PPID\nexec {shutil.which("git")} "$@"'
    )
    server.script(call("shell", command="echo new > new.txt"), say("Done."))
    flags = "--detach", "--worktree", "-y", "--check", "true", "--land", "--thread", "t"
    checkout.run("run", *flags, "go", env=home.env | {"PATH": f"{home.dir}/bin:{home.env['PATH']}"})
    home.wait_until_quiet()
    assert '"run-end"' not in home.log("t") and len(log(checkout)) == 2
    home.run("attach", "--all", "--detach")
    home.wait_until_quiet()
    assert home.status("--all")["t"]["state"] == "done" and len(log(checkout)) == 2


@pytest.mark.slow
def test_update_moves_the_work_and_not_the_branch(checkout, home):
    work(checkout, "sed -i s/9/nine/ a.txt")
    checkout.commit({"a.txt": LINES.replace("1", "one")})
    home.run("threads", "update", "t")
    assert (home.data / "worktrees/t/a.txt").read_text() == LINES.replace("1", "one").replace("9", "nine")
    assert log(checkout, "%H", "agentcli/t")[1:] == log(checkout, "%H")


@pytest.mark.slow
def test_pr_pushes_only_the_threads_branch(checkout, home):
    work(checkout, "sed -i s/9/nine/ a.txt")
    assert "no remote" in home.run("threads", "pr", "t", code=2).err
    subprocess.run(["git", "init", "-q", "--bare", remote := home.dir / "remote"], check=True)
    checkout.git("remote", "add", "origin", remote)
    checkout.git("tag", "-am", "Tag", "v1")
    checkout.git("config", "push.followTags", "true")
    assert "gh is not installed" in home.run("threads", "pr", "t").err
    assert (
        checkout.git("ls-remote", "origin").split()[1::2] == ["refs/heads/agentcli/t"]
        and len(log(checkout)) == 1
    )

    install(
        home.dir / "bin/gh",
        'echo "$@" >> ~/gh; case $2 in list) cat ~/url || :;; create) echo URL | tee ~/url;; esac',
    )
    home.env["PATH"] += f":{home.dir}/bin"
    assert [home.run("threads", "pr", "t").out for _ in range(2)] == ["URL\n"] * 2
    _, created, _, edited = (home.dir / "gh").read_text().splitlines()
    assert "--head=agentcli/t --base=trunk --title=Change the ninth line" in created and edited.startswith(
        "pr edit URL"
    )
    text = (home.data / "worktrees/t.state/pull-request.md").read_text()
    assert "It is wrong." in text and "I changed it." in text and "This passed" in text


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.slow
def test_a_pruned_thread_goes_on_with_its_pull_request_until_that_is_merged(checkout, home, is_merged):
    subprocess.run(["git", "init", "-q", "--bare", remote := home.dir / "remote"], check=True)
    checkout.git("remote", "add", "origin", remote)
    work(checkout, "sed -i s/9/nine/ a.txt; rm gone.txt")
    home.run("threads", "pr", "t")
    checkout.commit({"b.txt": "the user's\n"})
    if is_merged:
        checkout.git("merge", "-q", "--squash", "origin/agentcli/t")
        checkout.git("commit", "-qm", "Squashed")
    assert "Pruned 1 thread" in home.run("threads", "prune").err
    work(checkout, "grep nine a.txt > seen.txt", prompt="Answer the review")
    assert home.status()["t"]["changes"]["files"] == (1 if is_merged else 3)
    if not is_merged:
        home.run("threads", "pr", "t")
        pushed = log(checkout, branch="origin/agentcli/t")
        assert len(pushed) == 3 and pushed[1:] == ["Change the ninth line", "Start"]
    else:
        home.run("threads", "land", "t")
    assert checkout.git("show", "trunk:seen.txt" if is_merged else "origin/agentcli/t:seen.txt") == "nine\n"


def test_what_cannot_land_is_refused_early(checkout, home, server):
    assert (
        "needs --worktree and --check" in checkout.run("run", "--land", "--check", "true", "go", code=2).err
    )
    assert "needs --worktree and --check" in checkout.run("run", "--land", "--worktree", "go", code=2).err
    assert not server.requests
    checkout.run("run", "--thread", "t", "go")
    assert "has no worktree" in home.run("threads", "land", "t", code=2).err


@pytest.mark.slow
def test_work_that_met_a_limit_is_not_landed_by_a_run_that_only_looks(checkout, home, server):
    server.script(call("shell", command="echo half >> a.txt; sleep 600", _background={"wait": False}))
    flags = "--worktree", "--auto", "--check", "true", "--land", "--max-steps", "1"
    checkout.run("run", *flags, "--thread", "t", "go", code=3)
    wait_for(lambda: "half" in (home.data / "worktrees/t/a.txt").read_text())
    home.run("attach", "--thread", "t")
    assert log(checkout) == ["Start"]
    home.run("threads", "land", "t")
    assert len(log(checkout)) == 2
