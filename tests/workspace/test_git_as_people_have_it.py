"""`diff`, `apply` and `delete` with usual git settings, branches that have met again, and projects that have moved."""

import os

import pytest

from agentcli.workspace import ignored_files
from agentcli.workspace.worktrees import Worktree

from support.project import files_in, write
from support.sandbox import AutoCheckout, needs_bubblewrap, shell
from support.server import call, say

LINES = "".join(f"{number}\n" for number in range(1, 10))


@pytest.fixture
def checkout(home, monkeypatch):
    monkeypatch.setenv("HOME", home.env["HOME"])
    made = AutoCheckout(home)
    made.git("config", "user.name", "Test")
    made.git("config", "user.email", "test@example.com")
    made.commit({"a.txt": LINES, "b.txt": LINES, ".gitignore": "out/\nbuild/\nnode_modules/\n*.o\n*.log\n"})
    return made


def start(checkout):
    return Worktree.create(checkout.home.data, "t", checkout.dir)


def work(checkout, line):
    checkout.home.server.script(call("shell", command=line), say("Done."))
    checkout.run("run", "-y", "--worktree", "--thread", "t", "go")


def agent_git(checkout, worktree, *words):
    return checkout.git("-C", worktree.path, *words)


def agent_commits(checkout, worktree, files):
    write(worktree.path, files)
    agent_git(checkout, worktree, "add", *files)
    agent_git(checkout, worktree, "commit", "-qm", "Agent")


def changed(worktree):
    return [each.path for each in worktree.changes()]


@pytest.mark.parametrize("meeting", [("rebase", "-q", "-Xtheirs"), ("merge", "-q", "--no-edit", "-Xours")])
@pytest.mark.parametrize("retreat", [("revert", "--no-edit", "HEAD"), ("reset", "-q", "--hard", "HEAD~")])
def test_only_the_agents_own_work_is_applied_after_it_has_caught_up(checkout, meeting, retreat):
    worktree = start(checkout)
    agent_commits(checkout, worktree, {"a.txt": LINES.replace("5", "agent")})
    checkout.commit({"a.txt": LINES.replace("5", "user")})
    checkout.commit({"b.txt": "regretted\n", "c.txt": "regretted\n"})
    agent_git(checkout, worktree, *meeting, "trunk")
    checkout.git(*retreat)
    assert b"-user\n+agent" in worktree.patch(binary=False) and changed(worktree) == ["a.txt"]
    assert worktree.apply() == ["a.txt"] and not worktree.unapplied()
    assert (checkout.read("a.txt"), checkout.read("b.txt")) == (LINES.replace("5", "agent"), LINES)


def test_a_second_apply_after_a_rebase_brings_only_what_is_new(checkout):
    worktree = start(checkout)
    agent_commits(checkout, worktree, {"a.txt": LINES.replace("9", "first"), "unwanted": "x"})
    checkout.commit({"a.txt": LINES.replace("1", "user"), "b.txt": "user\n"})
    worktree.apply()
    (checkout.dir / "unwanted").unlink()
    agent_git(checkout, worktree, "rebase", "-q", "trunk")
    checkout.write({"b.txt": "user again\n"})
    write(worktree.path, {"a.txt": LINES.replace("1", "user").replace("9", "second")})
    assert worktree.apply() == ["a.txt"] and checkout.read("a.txt").endswith("second\n")


def test_work_that_the_user_has_merged_is_taken_unless_they_undo_the_merge(checkout):
    worktree = start(checkout)
    agent_commits(checkout, worktree, {"a.txt": "agent\n"})
    checkout.git("merge", "-q", "agentcli/t")
    checkout.commit({"a.txt": "polished\n"})
    write(worktree.path, {"b.txt": "more\n"})
    assert changed(worktree) == worktree.unapplied() == ["b.txt"]
    checkout.git("reset", "-q", "--hard", "HEAD~2")
    assert worktree.unapplied() == ["a.txt", "b.txt"]


def test_commits_of_the_upstream_and_rewritten_history_are_not_the_agents(checkout):
    checkout.commit({"b.txt": "to be dropped\n"})
    worktree = start(checkout)
    agent_git(checkout, worktree, "reset", "-q", "--soft", "HEAD~")
    agent_commits(checkout, worktree, {"a.txt": "squashed\n"})
    assert changed(worktree) == ["a.txt"]
    checkout.git("worktree", "add", "-q", "-b", "upstream", other := checkout.home.dir / "other")
    write(other, {"theirs": "x"})
    checkout.git("-C", other, "add", ".")
    checkout.git("-C", other, "commit", "-qm", "Theirs")
    checkout.git("branch", "-q", "--set-upstream-to", "upstream")
    agent_git(checkout, worktree, "merge", "-q", "--no-edit", "upstream")
    assert worktree.apply() == ["a.txt"]


def test_a_filtered_file_that_came_with_a_rebase_is_no_change(checkout):
    for key in "clean", "smudge":
        checkout.git("config", f"filter.rot.{key}", "tr a-z n-za-m")
    checkout.commit({".gitattributes": "*.s filter=rot\n", "one.s": LINES, "two.s": LINES})
    worktree = start(checkout)
    checkout.commit(dict.fromkeys(["one.s", "two.s"], LINES.replace("1", "user")))
    agent_git(checkout, worktree, "rebase", "-q", "trunk")
    write(worktree.path, {"two.s": LINES.replace("1", "user").replace("9", "agent")})
    assert changed(worktree) == worktree.apply() == ["two.s"]
    assert checkout.read("two.s") == LINES.replace("1", "user").replace("9", "agent")


@pytest.mark.parametrize(
    "settings",
    [
        "core.fileMode=false core.ignoreStat=true core.splitIndex=true diff.noprefix=true color.ui=always",
        "core.autocrlf=true core.safecrlf=true feature.manyFiles=true status.showUntrackedFiles=no",
    ],
)
def test_usual_settings_lose_no_edit_and_no_mode(checkout, settings):
    checkout.commit(
        {"run.sh": LINES, "secret": "key\n", "NEWS": "old\n", ".gitattributes": "NEWS merge=union"}
    )
    for setting in settings.split():
        checkout.git("config", *setting.split("="))
    end = b"\r\n" if "autocrlf" in settings else b"\n"
    worktree = start(checkout)
    checkout.write({"run.sh": LINES.replace("1", "user").encode().replace(b"\n", end), "NEWS": "old\nuser\n"})
    (checkout.dir / "run.sh").chmod(0o750)
    (checkout.dir / "secret").chmod(0o600)
    write(
        worktree.path,
        {"run.sh": LINES.replace("9", "agent"), "new.sh": "mixed\r\nends\n", "NEWS": "old\nagent\n"},
    )
    (worktree.path / "secret").rename(worktree.path / "moved")
    for name in "new.sh", "b.txt":
        (worktree.path / name).chmod(0o755)
    assert b"+++ b/run.sh" in worktree.patch(binary=True)
    worktree.apply()
    merged = LINES.replace("1", "user").replace("9", "agent").encode().replace(b"\n", end)
    files = files_in(checkout.dir)
    assert files["run.sh"] == (0o100750, merged) and files["moved"][0] == 0o100600
    assert all(os.access(checkout.dir / name, os.X_OK) for name in ("new.sh", "b.txt"))
    assert checkout.read("NEWS") == "old\nuser\nagent\n" and not worktree.unapplied()


@pytest.mark.parametrize("how", ["linked", "renamed", "repaired", "standing in it"])
def test_a_moved_project_is_followed(checkout, home, how):
    work(checkout, "sed -i s/9/agent/ a.txt b.txt")
    old, new = checkout.dir, home.dir / ("renamed" if how == "renamed" else "far/away")
    checkout.write({"a.txt": "mine\n"})
    os.renames(old, new)
    checkout.dir = new
    if how == "linked":
        old.symlink_to(new)
    elif how == "repaired":
        checkout.git("worktree", "repair")
    elif how == "standing in it":
        assert "run this command from its new place" in home.run("threads", "diff", "t", code=1).err
        assert "may have unapplied work" in home.run("threads", "delete", "t", "-y", code=2).err
    assert "+agent" in (checkout if how == "standing in it" else home).run("threads", "diff", "t").out
    assert "  a.txt" in home.run("threads", "apply", "t", code=1).err and checkout.read("a.txt") == "mine\n"
    checkout.write({"a.txt": LINES})
    home.run("threads", "apply", "t")
    assert "agent" in checkout.read("b.txt") and checkout.run("status", "--all", "--here", "--jsonl").chunks
    home.run("threads", "delete", "t", "-y")
    assert "agentcli/" not in checkout.git("branch") and checkout.git("worktree", "list").count("\n") == 1


@needs_bubblewrap
def test_the_sandbox_follows_a_renamed_project_and_delete_knows_what_an_overlay_holds(checkout, home):
    checkout.write({f"out/old/{number}": "" for number in range(ignored_files.MAX_COPIED_FILES + 1)})
    flags = ["--worktree", "--thread", "t"]
    checkout.results(
        shell("echo 1 > out/report.csv; touch out/old/1; git commit -qm One --allow-empty"), flags=flags
    )
    assert Worktree.of(home.data, "t").overlays() == ["out"]
    home.wait_until_quiet()
    checkout.dir = checkout.dir.rename(home.dir / "renamed")
    [told] = checkout.results(shell("pwd; cat out/report.csv; git commit -qm Two --allow-empty"), flags=flags)
    assert f"{checkout.dir}\n1" in told
    assert checkout.git("log", "--format=%s", "agentcli/t").split() == ["Two", "One", "Start"]
    assert "unapplied work: out/report.csv\n" in home.run("threads", "delete", "t", "-y", code=2).err


def test_ignored_output_is_unapplied_work_but_copies_caches_and_products_are_not(checkout, home):
    checkout.write({"out/copy": "1", "out/edited": "1", "old.log": "1", "node_modules/a/index.js": "1"})
    bulk = "mkdir -p build out/__pycache__ node_modules/b; touch a.o build/app out/__pycache__/a node_modules/b/c"
    work(checkout, f"{bulk}; cp /bin/true out/program")
    checkout.write({"out/copy": "2", "old.log": "2"})
    assert "stays there" not in home.run("threads", "apply", "t").err
    work(checkout, "echo 3 > out/edited; echo 3 > out/report.csv")
    refusal = home.run("threads", "delete", "t", "-y", code=2).err
    assert "unapplied work: out/edited, out/report.csv\n" in refusal
    home.run("threads", "delete", "t", "-y", "--discard")
