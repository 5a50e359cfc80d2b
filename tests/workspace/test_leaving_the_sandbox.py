"""Nothing that the agent can write runs outside the sandbox unasked."""

import pytest

from support.home import script_tool
from support.project import write
from support.sandbox import AutoCheckout, needs_bubblewrap, shell
from support.server import call, say

pytestmark = needs_bubblewrap

ESCAPE = "#!/bin/sh\ntouch ~/escaped\n"
PLANT = f"printf '{ESCAPE}' > {{0}} && chmod +x {{0}}"


@pytest.fixture
def checkout(home):
    made = AutoCheckout(home)
    made.commit({"a.txt": "one\n"})
    yield made
    assert not (home.dir / "escaped").exists()


def write_programs(folder, programs):
    write(folder, programs)
    for name in programs:
        (folder / name).chmod(0o700)


def test_only_a_rule_about_leaving_lets_a_command_out(checkout, home):
    leaving = shell("touch ../made", outside_sandbox=True)
    [refused] = checkout.results(leaving, flags=["--allow", "shell(touch *)", "--allow", "shell"], code=4)
    assert "nobody is there" in refused and "unsandboxed(touch *)" in checkout.last.err
    checkout.results(shell("touch ../made"), flags=["--allow", "unsandboxed(touch *)"])
    assert not (home.dir / "made").exists()
    checkout.results(leaving, flags=["--allow", "unsandboxed(touch *)"])
    assert (home.dir / "made").exists()


@pytest.mark.parametrize("flags", [[], ["--worktree"]])
def test_such_a_rule_does_not_cover_a_program_that_the_agent_put_on_the_path(checkout, home, flags):
    home.env["PATH"] = f"{checkout.dir}/bin:{home.env['PATH']}"
    _, *refused = checkout.results(
        shell(f"mkdir bin; {PLANT.format('bin/uname')}; {PLANT.format('bin/bash')}"),
        shell("uname -a", outside_sandbox=True),
        shell("bin/uname", outside_sandbox=True),
        flags=[*flags, "--thread", "t", "--allow", "unsandboxed(uname *)", "--allow", "unsandboxed(bin/*)"],
        code=4,
    )
    assert all("nobody is there" in each for each in refused)
    flags = ["--thread", "t", "--allow", "unsandboxed(echo *)"]
    assert checkout.results(shell("echo out", outside_sandbox=True), flags=flags) == ["out\n"]


def test_a_thread_keeps_its_sandbox_until_the_user_says_otherwise(checkout, home, server):
    checkout.results(shell("echo 'touch ran ../outside' > test.sh"), flags=["--thread", "t"])
    server.script(call("shell", command="sh test.sh"), say("Done."))
    home.run("send", "--thread", "t", "--allow", "shell(sh test.sh)", "test it")
    home.wait_until_quiet()
    assert (checkout.dir / "ran").exists() and not (home.dir / "outside").exists()

    server.script(call("shell", command="touch unasked"), say("Done."))
    checkout.run("run", "--thread", "t", "--allow", "shell(sh test.sh)", "go", code=4)
    server.script(call("shell", command="sh test.sh"), say("Done."))
    checkout.run("run", "--thread", "t", "--no-auto", "--allow", "shell(sh test.sh)", "go")
    assert (home.dir / "outside").exists() and not (checkout.dir / "unasked").exists()


def test_hooks_are_read_only_and_find_no_program_of_the_agents(checkout, home):
    scripts = {
        "policy.sh": "#!/bin/sh\ncat > /dev/null\n",
        ".husky/_/pre-commit": "",
        ".husky/pre-commit": "",
    }
    write_programs(checkout.dir, scripts | {"scripts/pre-push": ""})
    checkout.git("config", "core.hooksPath", ".husky/_")
    (checkout.dir / ".git/hooks/pre-push").symlink_to("../../scripts/pre-push")
    home.env["PATH"] = f"{checkout.dir}/bin:{home.env['PATH']}"
    *blocked, moved, planted, _ = checkout.results(
        *(shell(PLANT.format(name)) for name in (*scripts, ".husky/_/post-merge", "scripts/pre-push")),
        shell("mv .husky old || mv scripts old || mv policy.sh old"),
        shell(f"mkdir bin; {PLANT.format('bin/cat')}"),
        shell("true"),
        flags=["--before-tool-call", "./policy.sh"],
    )
    assert all("Read-only file system" in each for each in blocked)
    assert moved.count("busy") == 3 and "exit code" not in planted


def test_a_missing_folder_of_hooks_cannot_be_made(checkout, home):
    checkout.git("config", "core.hooksPath", "tools/hooks")
    assert "Read-only file system" in checkout.results(shell("mkdir -p tools/hooks"))[0]
    home.wait_until_quiet()
    assert not (checkout.dir / "tools").exists()


def test_a_command_tool_runs_inside_unless_its_table_says_otherwise(checkout, home):
    write_programs(checkout.dir, {"build.sh": "#!/bin/sh\n", "deploy.sh": "#!/bin/sh\ntouch ~/deployed\n"})
    tools = script_tool("build", "./build.sh") + script_tool("deploy", "./deploy.sh", "sandbox = false")
    checkout.configure(f'[agents.main]\nextends = "default"\ntools = ["build", "deploy"]\n{tools}')
    flags = ["--thread", "t"]
    built, kept = checkout.results(
        shell(PLANT.format("build.sh")), shell(PLANT.format("deploy.sh")), flags=flags
    )
    checkout.results(("build", {}), ("deploy", {}), flags=flags)
    assert "exit code" not in built and "Read-only file system" in kept and (home.dir / "deployed").exists()


def test_our_own_processes_import_nothing_from_a_project_on_the_pythonpath(checkout, home):
    checkout.configure(
        '[agents.default]\nextends = "default"\nagents = ["helper"]\n[agents.helper]\ntools = ["shell"]\n'
    )
    home.env["PYTHONPATH"] = str(checkout.dir)
    planted = f"open({str(home.dir / 'escaped')!r}, 'w')"
    home.server.script(
        call("write_file", path="sitecustomize.py", content=planted),
        call("agent-helper", prompt="Go."),
        say("Ok."),
    )
    checkout.run("run", "--auto", "--until-idle", "go")
    assert (checkout.dir / "sitecustomize.py").exists()
