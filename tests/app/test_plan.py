"""Plan mode looks and proposes, and changes nothing."""

import asyncio
from pathlib import Path

import pytest

from agentcli import Agent, UsageError

from support.home import script_tool
from support.project import Checkout, files_in
from support.sandbox import needs_bubblewrap, shell
from support.server import call, calls, say

PLAN = "1. Rename a.\n2. THE LAST STEP."


@pytest.fixture
def checkout(home):
    checkout = Checkout(home)
    checkout.commit({"a": "OLD\n"})
    return checkout


@needs_bubblewrap
@pytest.mark.parametrize("flags", [[], ["-y", "--auto"], ["-y", "--auto", "--worktree", "--land"]])
def test_commands_run_unasked_and_can_change_nothing(checkout, server, flags):
    tools = script_tool("inside", "touch made") + script_tool("outside", "touch made", "sandbox = false")
    agent = '[agents.main]\nextends = "default"\ntools = ["inside", "outside"]\n'
    checkout.configure(f'{tools}{agent}[sandbox]\nwritable = ["~/shared"]\n')
    before = files_in(checkout.dir)
    server.script(
        calls(
            shell("git log --oneline && echo scratch > /tmp/x && cat a /tmp/x"),
            shell("echo NEW > a || touch ~/shared/made || git commit --allow-empty -m x || git branch x"),
            shell("touch made", outside_sandbox=True),
            ("write_file", {"path": "made", "content": ""}),
            ("inside", {}),
            ("outside", {}),
        ),
        say(PLAN),
    )
    outcome = checkout.run("run", "--plan", "--check", "false", *flags, "go")
    first, last = server.requests
    assert outcome.out == PLAN + "\n" and "goes without outside" in outcome.err
    assert not {"write_file", "edit_file", "outside"} & set(
        first.tool_names
    ) and "outside_sandbox" not in str(first.body)
    assert "# Plan mode" in first.text and "check is run" not in first.text
    assert [each.startswith("Error") for each in sorted(last.tool_results)].count(True) == 5
    assert "OLD\\nscratch" in last.text and "plan mode keeps the project read-only" in last.text
    assert files_in(checkout.dir) == before and not list((checkout.home.dir / "shared").iterdir())
    assert len(checkout.git("log", "--all", "--oneline").splitlines()) == 1


@needs_bubblewrap
def test_a_worktree_is_set_up_before_the_plan(checkout, server):
    server.script(call("shell", command="cat built"), say(PLAN))
    checkout.run("run", "--plan", "--worktree", "--setup", "echo BUILT > built", "go")
    assert "BUILT" in server.requests[-1].last


def test_with_no_sandbox_commands_ask_whatever_is_allowed(home, server):
    checkout = Checkout(home)
    server.script(call("shell", command="touch made"), say(PLAN))
    outcome = checkout.run("run", "--plan", "-y", "go", folder="..", code=4)
    assert "--plan has no sandbox" in outcome.err and not (home.dir / "made").exists()
    server.script(call("shell", command="touch made"), say(PLAN))
    checkout.run("run", "--plan", "-y", "--detach", "--thread", "t", "go", folder="..")
    home.wait_for_question("t")
    assert not (home.dir / "made").exists()


@needs_bubblewrap
def test_a_sub_agent_plans_too(checkout, server):
    checkout.configure(
        '[agents.main]\nextends = "default"\nagents = ["sub"]\n[agents.sub]\ntools = ["shell", "write_file"]\n'
    )
    server.script(call("agent-sub", prompt="go"), call("shell", command="touch made"), say("No."), say(PLAN))
    checkout.run("run", "--plan", "-y", "go")
    assert "write_file" not in server.requests[1].tool_names and "Read-only" in server.requests[2].last


def test_the_next_run_carries_out_the_plan_which_outlives_summaries(checkout, server):
    checkout.write({"big": "word " * 2500})
    steps = iter([say(PLAN), say("Yes."), *[call("read_file", path="big") for _ in range(5)]])
    server.script(
        lambda request: say("Short.") if "Summarise this" in request.text else next(steps, say("Ok."))
    )
    checkout.run("run", "--plan", "go")
    checkout.run("run", "-c", "--plan", "sure?")
    assert checkout.run("run", "-c", "-y", "--context-tokens", "8000", "do it").err.count("summarised") > 1
    last = server.requests[-1]
    assert (
        last.text.count("THE LAST STEP") == 1
        and "edit_file" in last.tool_names
        and "# Plan mode" not in last.text
    )
    assert "Plan mode has ended" in server.requests[2].text


@needs_bubblewrap
def test_a_session_goes_on_from_its_plan(checkout, server, monkeypatch):
    for name in ("HOME", "PATH", "AGENTCLI_HOME", "AGENTCLI_CONFIG", "AGENTCLI_MODEL"):
        monkeypatch.setenv(name, checkout.home.env[name])
    server.script(say("A first draft."), say(PLAN), call("shell", command="mv a b"), say("Done."))

    async def main():
        async with Agent.from_config().session(thread="t", cwd=checkout.dir, check="test -e b") as session:
            await session.set_plan_mode(True)
            with pytest.raises(UsageError, match="no plan"):
                await session.accept_plan()
            for text in ("go", "revise it"):
                await session.send(text)
                await session.wait_idle()
            assert session.proposed_plan() == PLAN
            await session.accept_plan(auto=True)
            end = await session.wait_idle()
            assert end["reason"] == "done" and end["check"] and session.proposed_plan() is None

    asyncio.run(main())
    assert checkout.read("b") == "OLD\n"


@needs_bubblewrap
def test_tests_that_keep_a_cache_pass_and_a_sent_message_stays_in_plan_mode(checkout, server):
    checkout.write(
        {"pytest.ini": "[pytest]\nfilterwarnings = error\n", "test_a.py": "def test_a():\n    pass\n"}
    )
    packages = Path(pytest.__file__).parents[1]
    checkout.configure(f'[sandbox]\nreadable = ["{packages}"]\n')
    server.script(
        call("shell", command="PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q"), say(PLAN), say("Revised.")
    )
    checkout.run("run", "--plan", "--thread", "t", "go")
    assert "1 passed" in server.requests[1].last and "Error" not in server.requests[1].last
    checkout.run("send", "--thread", "t", "--auto", "shorter")
    checkout.home.wait_for_text("t", "Revised.")
    assert "edit_file" not in server.requests[2].tool_names
