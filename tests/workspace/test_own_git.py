"""Our own calls of git run nothing that a sandboxed command can write, and a killed one is no answer."""

import shutil

import pytest

from agentcli.workspace.git import Git, GitKilled

from support.project import Checkout, write
from support.server import call, say

# It does what git did before 2.35, and also runs a helper from its PATH.
OLD_GIT = """#!/bin/sh
for word; do case $word in core.fsmonitor=?*) "${{word#*=}}";; esac; done
helper 2> /dev/null
exec {git} "$@"
"""


@pytest.mark.parametrize("folder", ["checkout/bin", "other/.venv/bin", "other/node_modules/.bin"])
def test_a_program_in_a_project_is_never_run(home, server, folder):
    checkout = Checkout(home)
    checkout.commit({"a.txt": "one\n"})
    planted = {f"{folder}/{name}": "#!/bin/sh\n: > ~/ran\n" for name in ("false", "helper", "git")}
    programs = planted | {"old/git": OLD_GIT.format(git=shutil.which("git"))}
    write(home.dir, programs | {"other/.venv/pyvenv.cfg": ""})
    for name in programs:
        (home.dir / name).chmod(0o700)
    home.env["PATH"] = f"{home.dir / folder}:{home.dir}/old:{home.env['PATH']}"
    server.script(call("write_file", path="a.txt", content="two\n"), say("Done."))
    checkout.run("run", "-y", "--thread", "t", "go")
    assert "+two" in checkout.run("threads", "diff", "t").out and not (home.dir / "ran").exists()


def kill_git(home, arguments, times):
    """Puts a git first on the PATH that is killed the first so many times that its arguments match a pattern."""
    script = f"""#!/bin/sh
case "$*" in {arguments}) echo >> ~/kills; [ "$(wc -l < ~/kills)" -gt {times} ] || kill -9 $$;; esac
exec {shutil.which("git")} "$@"
"""
    write(home.dir, {"dying/git": script})
    (home.dir / "dying/git").chmod(0o700)
    home.env["PATH"] = f"{home.dir}/dying:{home.env['PATH']}"


@pytest.mark.parametrize(
    ("arguments", "ask"),
    [
        ("*merge-base*", lambda git: git.is_ancestor("HEAD", "HEAD")),
        ("*rev-parse*", lambda git: git.commit("HEAD")),
        ("*--get-regexp*", lambda git: git.output("status")),  # or the repository's filters would stay on
    ],
)
def test_a_killed_git_is_never_taken_for_an_answer(home, monkeypatch, arguments, ask):
    checkout = Checkout(home)
    checkout.commit({"a.txt": "one\n"})
    kill_git(home, arguments, 1)
    for name in "HOME", "PATH":
        monkeypatch.setenv(name, home.env[name])
    with pytest.raises(GitKilled, match="signal 9"):
        ask(Git(checkout.dir))


@pytest.mark.parametrize(("times", "code"), [(1, 0), (99, 1)])
def test_a_pass_outlasts_one_killed_git_and_never_counts_unread(home, server, times, code):
    checkout = Checkout(home)
    checkout.commit({"a.txt": "one\n"})
    kill_git(home, "*diff-tree*", times)
    server.script(call("write_file", path="a.txt", content="two\n"), say("Done."))
    outcome = checkout.run("run", "--worktree", "-y", "--check", "true", "go", code=code)
    assert (home.dir / "kills").exists() and ("killed by signal 9" in outcome.err) == bool(code)
