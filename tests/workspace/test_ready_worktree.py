"""What a new worktree holds, and git inside it, seen through its mounts."""

import json
import os
import shutil
import subprocess

import pytest

from agentcli.workspace import ignored_files
from agentcli.workspace.attribution import Activity
from agentcli.workspace.checkpoints import Checkpoints
from agentcli.workspace.git import GitError
from agentcli.workspace.mounts import Access
from agentcli.workspace.worktrees import Worktree

from support.project import Checkout, files_in, write

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
LINES = "".join(f"line {number}\n" for number in range(1, 10))
ROT13 = "tr a-z n-za-m"


@pytest.fixture
def checkout(home, monkeypatch):
    monkeypatch.setenv("HOME", home.env["HOME"])
    made = Checkout(home)
    made.git("config", "user.name", "Test")
    made.git("config", "user.email", "test@example.com")
    made.commit({"a.txt": LINES, "b.txt": "two\n", ".gitignore": "*.log\nbuild/\n.env\n"})
    return made


def ready(checkout, name="t", top=None):
    worktree = Worktree.create(checkout.home.data, name, top or checkout.dir)
    worktree.add_ignored(lambda _: False, lambda _: True)
    return worktree


def inside(worktree, line, *, is_confined=True, syncs=True, fails=False):
    if syncs:
        worktree.sync_git()
    words = ["bwrap", "--ro-bind" if is_confined else "--bind", "/", "/", "--dev", "/dev"]
    words += ["--tmpfs", "/tmp"] * is_confined
    for mount in worktree.mounts(is_confined=is_confined):
        words += ["--bind" if mount.access is Access.WRITE else "--ro-bind", mount.real_path, mount.path]
    words += ["--cap-drop", "ALL", "--chdir", worktree.checkout, "sh", "-ec", line]
    environment = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"]}
    done = subprocess.run(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert bool(done.returncode) == fails, f"{line}: {done.stdout}"
    if syncs:
        worktree.sync_git()
    return done.stdout


def subjects(checkout, branch="agentcli/t"):
    return checkout.git("log", "--format=%s", branch).split()


def test_ignored_files_are_private_copies_and_never_the_agents_work(checkout, home):
    checkout.write({"build/app": "x", "build/__pycache__/a.pyc": "", "logs/a.log": "", "local/notes": "mine"})
    checkout.write(
        {"env/pyvenv.cfg": "", "env/.gitignore": "*\n", "env/lib/ca.pem": "", "plain/pyvenv.cfg": ""}
    )
    checkout.write({".gitignore": checkout.read(".gitignore") + "local/\n.trees/\n", "draft.txt": ""})
    checkout.git("worktree", "add", "-q", ".trees/other")
    (checkout.dir / "build/app").chmod(0o750)
    (checkout.dir / "build/link").symlink_to("app")
    os.mkfifo(checkout.dir / "build/pipe")
    worktree = ready(checkout)
    copied = {"build/app", "build/link", "logs/a.log", "local/notes", "plain/pyvenv.cfg"}
    copied |= {"env/pyvenv.cfg", "env/.gitignore", "env/lib/ca.pem"}
    assert files_in(worktree.path).keys() == {"a.txt", "b.txt", ".gitignore", *copied}
    old, new = (checkout.dir / "build/app").stat(), (worktree.path / "build/app").stat()
    assert (old.st_mode, old.st_mtime_ns, 1) == (new.st_mode, new.st_mtime_ns, new.st_nlink)
    with (checkpoints := Checkpoints.of(home.data, "t", worktree.path)).locked():
        checkpoints.record()
        write(worktree.path, {".gitignore": "", "local/notes": "changed", "logs/new.py": ""})
        checkpoints.record(lambda: [Activity(0)])
    assert checkpoints.patch(binary=False).count(b"diff --git") == 2
    assert worktree.patch(binary=False).count(b"diff --git") == 2
    assert worktree.unapplied() == [".gitignore", "logs/new.py"]


def test_what_is_too_large_to_copy_is_mounted_and_secrets_are_withheld_until_given(
    checkout, home, monkeypatch
):
    for name, limit in {"MAX_COPIED_FILES": 3, "_LARGE_FILE": 10, "_MAX_LARGE_BYTES": 20}.items():
        monkeypatch.setattr(ignored_files, name, limit)
    monkeypatch.setattr(ignored_files, "reflink", lambda *_: False)
    checkout.write({f"{folder}/{name}": "" for folder in ("build", "node_modules") for name in "abcd"})
    checkout.write({".env": "A=1", "sub/.env": "B=2", "build/tls.key": "k", "dump.log": "x" * 30})
    worktree = ready(checkout)
    assert sorted(worktree.state.withheld) == [".env", "build/tls.key", "sub/.env"]
    listed = [(each.path.name, each.access) for each in worktree.mounts(is_confined=True)[1:5]]
    assert listed == [
        ("build", "private"),
        ("node_modules", "private"),
        ("dump.log", "read"),
        ("tls.key", "hidden"),
    ]
    assert not os.listdir(worktree.path / "build") and not (worktree.path / ".env").exists()

    write(worktree.path, {".worktreeinclude": "*\n"})
    (worktree.path / "sub").symlink_to(home.dir)
    checkout.write({".worktreeinclude": "\ufeff.env\r\n"})
    (later := Worktree.of(home.data, "t")).add_ignored(lambda _: False, lambda _: True)
    assert later.state.withheld == ["build/tls.key"] and (worktree.path / ".env").read_text() == "A=1"
    assert not (home.dir / ".env").exists()
    later.add_ignored(lambda path: path.name == "tls.key", lambda _: True)
    (worktree.path / "node_modules").rmdir()
    assert not {"tls.key", "node_modules"} & {each.path.name for each in later.mounts(is_confined=True)}


def test_times_are_the_checkouts_unless_its_builds_come_from_other_code(checkout, monkeypatch):
    monkeypatch.setattr(ignored_files, "MAX_COPIED_FILES", 0)
    checkout.commit({"main.c": ""})
    checkout.write({"b.txt": "owt\n", "extra.c": "", "build/app": ""})
    for name in "a.txt", "b.txt", "main.c":
        os.utime(checkout.dir / name, (1000, 1000))
    worktree = ready(checkout)
    assert (worktree.path / "a.txt").stat().st_mtime == 1000 < (worktree.path / "b.txt").stat().st_mtime
    assert (worktree.path / "main.c").stat().st_mtime > 1000
    assert checkout.git("-C", worktree.path, "diff-files", "--name-only") == ""
    worktree.outdate_builds()
    assert (worktree.path / "a.txt").stat().st_mtime == 1000
    checkout.write({"a.txt": "later\n", "build/app": "later"})
    worktree.outdate_builds()
    assert (worktree.path / "a.txt").stat().st_mtime >= (checkout.dir / "build/app").stat().st_mtime


def test_a_worktree_of_format_1_opens_and_keeps_what_the_agent_made(checkout, home):
    checkout.git("worktree", "add", "-q", "-b", "agentcli/t", path := home.data / "worktrees/t")
    base = checkout.git("rev-parse", "HEAD").strip()
    state = {"format": 1, "checkout": str(checkout.dir), "subdirectory": ".", "branch": "agentcli/t"}
    state |= {"objects": f"{checkout.dir}/.git/objects", "base": base, "applied": base, "applied_at": 0}
    write(home.data, {"worktrees/t.state/state.json": json.dumps(state)})
    write(path, {"b.txt": "agent\n", "a.log": "agent"})
    checkout.write({"a.log": "user", "b.log": "user"})
    (worktree := Worktree.of(home.data, "t")).add_ignored(lambda _: False, lambda _: True)
    worktree.sync_git()
    assert [(path / name).read_text() for name in ("a.log", "b.log")] == ["agent", "user"]
    assert worktree.apply() == ["b.txt"]


def test_work_that_a_kill_cut_short_is_taken_up_again(checkout, home, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    checkout.git("branch", "agentcli")
    checkout.write({"build/a": "", "build/b": ""})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Worktree, "_save", die)
        ready(checkout)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ignored_files, "copy_mode_and_times", die)
        ready(checkout)
    worktree = ready(checkout)
    assert (
        sorted(os.listdir(worktree.path / "build")) == ["a", "b"] and worktree.state.branch == "agentcli-2/t"
    )


@needs_bwrap
def test_filtered_files_are_as_in_the_checkout_and_apply_with_no_false_conflict(checkout, home):
    ran = home.dir / "ran"
    for key in "clean", "smudge":
        checkout.git("config", f"filter.rot.{key}", f"touch {ran} 2>/dev/null; {ROT13}")
    files = {"edit.s": LINES, "move.s": "move\n", "same.s": "same\n", "large.s": "large\n" * 200_000}
    checkout.commit({".gitattributes": "*.s filter=rot\n", **files})
    ran.unlink()
    worktree = ready(checkout)
    assert worktree.count_left_behind() == 0
    assert all((worktree.path / name).read_text() == content for name, content in files.items())
    assert inside(worktree, "git status --short; touch same.s large.s") == "" and not worktree.unapplied()
    inside(
        worktree,
        "sed -i s/9/agent/ edit.s; git mv move.s moved.s; git mv large.s huge.s; git commit -qam Edit",
    )
    assert b"-line 9\n+line agent" in worktree.patch(binary=False)
    checkout.write({"edit.s": LINES.replace("1", "user")})
    assert worktree.apply() == ["edit.s", "huge.s", "large.s", "move.s", "moved.s"]
    assert checkout.read("edit.s") == LINES.replace("1", "user").replace("9", "agent")
    assert checkout.read("moved.s") == "move\n" and not worktree.unapplied() and not ran.exists()
    assert "yvar ntrag" in checkout.git("cat-file", "blob", "agentcli/t:edit.s")


@needs_bwrap
def test_submodules_are_there_and_count_as_work_only_once_changed(checkout, home):
    add = "-c", "protocol.file.allow=always", "submodule", "-q"
    for name in "inner", "lib":
        write(home.dir / name, {f"{name}.c": "code\n", ".gitignore": "*.o\n"})
        checkout.git("-C", home.dir / name, "init", "-q")
        if name == "lib":
            checkout.git("-C", home.dir / name, *add, "add", home.dir / "inner")
        checkout.git("-C", home.dir / name, "add", ".")
        checkout.git("-C", home.dir / name, "commit", "-qm", name)
    checkout.git(*add, "add", home.dir / "lib")
    checkout.git(*add, "update", "--init", "--recursive")
    checkout.commit({"lib/inner/inner.o": "built\n"})
    checkout.write({"lib/lib.c": "uncommitted\n"})
    worktree = ready(checkout)
    line = "git submodule update --init --recursive; git status -s; cat lib/lib.c lib/inner/inner.[co]"
    for is_confined in True, False:
        assert inside(worktree, line, is_confined=is_confined) == "code\ncode\nbuilt\n"
    assert checkout.git("-C", worktree.path, "status", "--short") == ""
    assert not (worktree.unapplied() or worktree.inner_repositories() or worktree.patch(binary=True))
    write(worktree.path, {"lib/inner/inner.c": "agent\n"})
    assert worktree.inner_repositories() == ["lib/inner"]
    of_submodule = ready(checkout, "u", checkout.dir / "lib")
    inside(of_submodule, "git -c user.name=n -c user.email=n@example.com commit -q --allow-empty -m Own")
    assert checkout.git("-C", "lib", "log", "-1", "--format=%s", "agentcli/u") == "Own\n"


@needs_bwrap
def test_the_agent_commits_stashes_and_rebases_on_its_own_branch_alone(checkout):
    checkout.git("config", "commit.gpgSign", "true")
    checkout.git("remote", "add", "origin", "https://me:hunter2@example.com/x.git")
    checkout.git("config", "filter.crypt.clean", "encrypt --password=hunter2")
    checkout.write({"hook": '#!/bin/sh\necho Hooked >> "$1"\n'})
    (checkout.dir / "hook").chmod(0o755)
    (checkout.dir / ".git/hooks/commit-msg").symlink_to("../../hook")
    checkout.git("add", "hook")
    checkout.git("commit", "-qnm", "Hook", "--no-gpg-sign")
    worktree, _ = ready(checkout), ready(checkout, "other")
    inside(worktree, "echo 1 >> b.txt; git commit -qam One; git commit -q --amend -m Two")
    assert checkout.git("log", "-1", "--format=%an %B", "agentcli/t").split() == ["Test", "Two", "Hooked"]
    assert checkout.git("-C", worktree.path, "status", "--short") == ""
    checkout.git("commit", "-qnm", "Later", "--allow-empty", "--no-gpg-sign")
    checkout.git("tag", "-am", "Release", "v1")
    assert inside(worktree, "git rebase -q trunk; git describe").startswith("v1-1-")
    inside(worktree, "echo 2 >> b.txt; git stash -q")
    assert worktree.unapplied() == ["a git stash", "b.txt"] and checkout.git("stash", "list") == ""
    assert "hunter2" not in inside(worktree, "git stash pop -q; git config -l")
    refs = checkout.git("for-each-ref")
    for line in (
        *("git branch -f trunk", "git branch -D trunk", "git branch -f agentcli/other", "git tag -f v1"),
        *("git config core.pager x", "touch $(git rev-parse --git-path hooks)/pre-push", "echo > .git"),
    ):
        inside(worktree, line, fails=True)
    assert checkout.git("for-each-ref") == refs and worktree.unapplied() == ["b.txt"]
    inside(worktree, "git commit -qam Outside --no-gpg-sign", is_confined=False)
    assert inside(worktree, "git status -s; git log -1 --format=%B").split() == ["Outside", "Hooked"]


@needs_bwrap
def test_no_commit_is_lost_when_both_sides_move_or_the_user_collects_garbage(checkout):
    worktree = ready(checkout)
    inside(worktree, "echo 1 >> b.txt; git commit -qa --amend -m Agent", syncs=False)
    checkout.git("-C", worktree.path, "commit", "-q", "--allow-empty", "-m", "User")
    with pytest.raises(GitError, match="agentcli/t-outside"):
        worktree.sync_git()
    assert subjects(checkout) == ["Agent"] and subjects(checkout, "agentcli/t-outside") == ["User", "Start"]
    checkout.git("branch", "-qD", "agentcli/t-outside")
    checkout.git("commit", "-q", "--amend", "-m", "Other")
    checkout.git("reflog", "expire", "--expire=now", "--all")
    checkout.git("gc", "-q", "--prune=now")
    inside(worktree, "git commit -q --allow-empty -m Job", syncs=False)
    assert b"+1" in worktree.patch(binary=False) and subjects(checkout) == ["Job", "Agent"]
    worktree.remove()
    assert "agentcli" not in checkout.git("for-each-ref")


@needs_bwrap
def test_a_damaged_private_directory_neither_blocks_nor_reaches_the_repository(checkout):
    worktree = ready(checkout)
    line = """cd $(git rev-parse --git-dir); mkdir -p objects/pack
        bad=$(printf 'tree %s\\n\\nNo author' $(git rev-parse HEAD:) | git hash-object -wt commit --literally --stdin)
        echo $bad > refs/heads/agentcli/t; mkfifo refs/stash objects/pack/pack-0.idx"""
    inside(worktree, line, syncs=False)
    with pytest.raises(GitError, match="could not be put on agentcli/t"):
        worktree.sync_git()
    assert subjects(checkout) == ["Start"] and worktree.unapplied() == ["commits on agentcli/t"]


@needs_bwrap
def test_a_masked_file_is_not_committed(checkout):
    (worktree := ready(checkout)).hide_from_git([checkout.dir / "a.txt", checkout.dir / "untracked"])
    assert inside(worktree, ": > a.txt; echo 1 >> b.txt; git commit -qam One; git status -s") == ""
    assert checkout.git("show", "agentcli/t:a.txt") == LINES
    worktree.hide_from_git([])
    assert inside(worktree, "git status -s") == " M a.txt\n"


@needs_bwrap
@pytest.mark.parametrize("kind", ["shallow", "shared", "linked", "sha256", "sparse"])
def test_other_kinds_of_checkout(checkout, home, kind):
    checkout.commit({"deep/c.txt": ""})
    top = home.dir / kind
    making = {
        "shallow": ["clone", "-q", "--depth=1", f"file://{checkout.dir}", top],
        "shared": ["clone", "-q", "--shared", checkout.dir, top],
        "sparse": ["clone", "-q", "--sparse", checkout.dir, top],
        "linked": ["worktree", "add", "-q", top],
        "sha256": ["init", "-q", "--object-format=sha256", top],
    }
    checkout.git(*making[kind])
    checkout.git("-C", top, "commit", "-q", "--allow-empty", "-m", "Top")
    for key, value in {
        "feature.manyFiles": "true",
        "core.splitIndex": "true",
        "core.ignoreStat": "true",
    }.items():
        checkout.git("-C", top, "config", key, value)
    worktree = ready(checkout, top=top)
    line = "git status -s; echo new > b.txt; git add .; git -c user.name=n -c user.email=n@example.com commit -qm New"
    assert inside(worktree, f"{line}; git log --format=%s").split()[:2] == ["New", "Top"]
    assert checkout.git("-C", top, "show", "agentcli/t:b.txt") == "new\n" and worktree.apply() == ["b.txt"]


@pytest.mark.parametrize("name", ["Makefile.in", "build/app"])
def test_a_build_finds_the_times_of_files_in_any_folder(checkout, name):
    checkout.commit({"src/parser.y": "", name: ""})
    os.utime(checkout.dir / "src/parser.y", (1000, 1000))
    assert (ready(checkout).path / "src/parser.y").stat().st_mtime == 1000
