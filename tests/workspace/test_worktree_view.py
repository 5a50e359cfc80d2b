"""A thread's commands and file tools see its worktree at the checkout's path, or else nothing leads back there."""

import json
import os
import shutil

import pytest

from support.home import BIN, script_tool
from support.project import files_in, write
from support.sandbox import AutoCheckout, needs_bubblewrap, shell
from support.server import call, say
from support.terminal import Chat

pytestmark = needs_bubblewrap

WORKTREE = ["--worktree", "--thread", "t"]
MANY = {f"node_modules/big/{number}.js": "" for number in range(4100)}  # too many to copy


@pytest.fixture
def checkout(home):
    made = AutoCheckout(home)
    made.commit({"src/a.txt": "one\n", ".gitignore": "node_modules\nbuild\nstate\n.venv\n"})
    made.git("config", "user.name", "Test")
    made.git("config", "user.email", "test@example.com")
    made.write({"node_modules/dep/index.js": "theirs\n", "build/out": "built\n"})
    return made


def test_both_paths_lead_to_the_worktree_and_its_private_copies(checkout, home):
    checkout.write(MANY)
    before, real = files_in(checkout.dir), home.data / "worktrees/t"
    dependency = "node_modules/dep/index.js"
    *_, inside, outside, found, listed, rebuilt = checkout.results(
        ("write_file", {"path": f"{checkout.dir}/src/b.txt", "content": "two\n"}),
        ("edit_file", {"path": f"{real}/{dependency}", "old_text": "theirs", "new_text": "ours"}),
        shell(
            f"ln -s {checkout.dir}/src link; echo three > {real}/src/c.txt; echo new > node_modules/dep/new.js"
        ),
        ("write_file", {"path": "link/d.txt", "content": "four\n"}),
        shell(f"pwd; cat src/* {dependency}"),
        shell(
            f"pwd; echo out >> {checkout.dir}/{dependency}; cat {dependency}; git status -s src",
            outside_sandbox=True,
        ),
        ("grep", {"pattern": "ours|new", "path": "node_modules/dep"}),
        ("glob", {"pattern": "*", "path": f"{checkout.dir}/node_modules/dep"}),
        shell("cat build/out; rm -r build && mkdir build"),
        flags=[*WORKTREE, "--allow", "unsandboxed(*)", "-y"],
    )
    assert inside == f"{checkout.dir}\none\ntwo\nthree\nfour\nours\n" and rebuilt == "built\n"
    assert outside.startswith(f"{real}\nours\nout\n?? src/b.txt")
    assert found == f"{dependency}:1:ours\nnode_modules/dep/new.js:1:new"
    assert listed == f"{dependency}\nnode_modules/dep/new.js"
    assert files_in(checkout.dir) == before and not os.listdir(real / "node_modules")
    assert f"Working directory: {checkout.dir}" in home.server.requests[0].text

    home.wait_until_quiet()
    assert home.run("threads", "shell", "t", "--", "cat", dependency).out == "ours\nout\n"
    home.run("threads", "delete", "t", "--yes", "--discard")
    assert files_in(checkout.dir) == before and not os.listdir(home.data / "sandbox/threads")


@pytest.mark.parametrize("flags", [["--auto"], ["-y"]])
def test_a_large_ignored_folder_is_removed_at_the_second_try(checkout, server, flags):
    checkout.write(MANY)
    line = "rm -rf node_modules && mkdir node_modules && echo new > node_modules/dep"
    lines = [line, line, "ls node_modules; git status -s"]
    server.script(*(call("shell", command=each) for each in lines), say("Done."))
    checkout.run("run", *WORKTREE, *flags, "go")
    first, second, listed = server.requests[-1].tool_results
    assert "Run the command again" in first and "exit code" not in second and listed == "dep\n"
    assert checkout.read("node_modules/dep/index.js") == "theirs\n"


@pytest.mark.parametrize(
    ("flags", "part", "start"),
    [(WORKTREE, "a/b/c", ""), ([], "a/b", ""), ([], "a/b/c", "a/b/c")],
)
def test_a_deep_environment_that_was_made_through_a_link_works(checkout, home, flags, part, start):
    (link := home.dir / "code/app").parent.mkdir()
    link.symlink_to(checkout.dir)
    write(home.dir, {"library/pyproject.toml": "", "library/src/code": "library\n"})
    paths = f"{link}/src/a.txt\n{home.dir}/library/src/code\n"
    write(checkout.dir / part / ".venv", {"pyvenv.cfg": "", "lib/python3.11/site-packages/a.pth": paths})
    told = checkout.results(shell(f"cat {' '.join(paths.split())}"), flags=flags, cwd=checkout.dir / start)
    assert told == ["one\nlibrary\n"]


def test_a_toolchain_behind_the_link_to_the_project_leaves_that_link_in_place(checkout, home):
    (link := home.dir / "work").symlink_to(home.dir)
    write(home.dir, {"tools/notes": "tool\n"})
    env = home.env | {"PYTHONPATH": f"{link}/tools"}
    line = f"echo two > src/a.txt; cat {link}/tools/notes {link}/checkout/src/a.txt"
    assert checkout.results(shell(line), flags=WORKTREE, env=env) == ["tool\ntwo\n"]


def test_command_tools_and_the_users_own_commands_see_it_too(checkout, home, server):
    tool = script_tool("mark", f"echo tool >> {checkout.dir}/src/a.txt", "sandbox = false")
    checkout.configure(f'[agents.main]\ntools = ["mark"]\n{tool}')
    server.script(call("mark"), say("Marked."))
    with Chat(home, " ".join(WORKTREE), before="cd checkout;") as chat:
        chat.exchange("go", "Marked.")
        chat.exchange(
            f"!cat {checkout.dir}/node_modules/dep/index.js {checkout.dir}/src/a.txt | tr -d '\\n'",
            "theirsonetool",
        )
        chat.wait_until(lambda: not home.processes("sandbox.holder"), "an idle chat with no holder")
        chat.leave()
    assert checkout.read("src/a.txt") == "one\n"


def test_it_works_from_a_subdirectory_with_the_data_inside_the_checkout(checkout, home):
    home.env["AGENTCLI_HOME"] = str(checkout.dir / "state")
    _, told = checkout.results(
        ("write_file", {"path": "b.txt", "content": "two\n"}),
        shell(
            "pwd; cat a.txt b.txt ../build/out; git add -A; git commit -qm Add; git show --format=%s --name-only"
        ),
        flags=WORKTREE,
        cwd=checkout.dir / "src",
    )
    assert told == f"{checkout.dir}/src\none\ntwo\nbuilt\nAdd\n\nsrc/b.txt\n"
    assert (
        checkout.git("log", "-1", "--format=%s", "agentcli/t") == "Add\n"
        and not (checkout.dir / "src/b.txt").exists()
    )


def test_a_thread_that_the_release_ran_under_auto_keeps_its_sandbox(checkout, home, server):
    checkout.results(shell("echo kept > /tmp/note"), flags=["--thread", "t"])
    home.wait_until_quiet()
    state = json.loads((home.data / "sandbox/threads/t/state.json").read_text())
    shutil.rmtree(home.data / "sandbox/threads")  # the release had only the private /tmp
    server.script(call("shell", command="cat /tmp/note"), say("Done."))
    checkout.run("run", "--thread", "t", "-y", "go")
    assert server.requests[-1].last == "kept\n" and state["format"] == 1


@pytest.fixture
def without_bubblewrap(home):
    (programs := home.dir / "programs").mkdir()
    for name in ("git", "bash", "cat", "mkdir", "chmod"):
        (programs / name).symlink_to(shutil.which(name, path=os.defpath))
    home.env["PATH"] = f"{BIN}:{programs}"


def test_with_no_view_an_environment_that_leads_back_is_refused(checkout, home, server, without_bubblewrap):
    write(
        home.dir, {"env/pyvenv.cfg": "", "env/lib/python3.11/site-packages/app.pth": f"{checkout.dir}/src\n"}
    )
    for variables in ({"VIRTUAL_ENV": str(home.dir / "env")}, {"PYTHONPATH": str(checkout.dir / "src")}):
        error = checkout.run("run", *WORKTREE, "-y", "go", env=home.env | variables, code=2).err
        assert "would run the code of" in error and "--setup" in error
    assert not server.requests and "agentcli/" not in checkout.git("branch")


def test_with_no_view_the_set_up_builds_what_the_path_names(checkout, home, server, without_bubblewrap):
    write(checkout.dir, {"build/bin/check": "#!/bin/sh\nexit 1\n"})
    (checkout.dir / "build/bin/check").chmod(0o700)
    home.env["PATH"] = f"{checkout.dir}/build/bin:{home.env['PATH']}"
    setup = "mkdir -p build/bin; echo 'cat src/b.txt' > build/bin/check; chmod +x build/bin/check"
    server.script(call("write_file", path=f"{checkout.dir}/src/b.txt", content=""), say("Done."))
    checkout.run("run", *WORKTREE, "-y", "--setup", setup, "--check", "check", "--max-checks", "1", "go")
    assert not (checkout.dir / "src/b.txt").exists()
