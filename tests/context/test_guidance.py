"""The built-in agent's guidance, and the agents that extend it."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest

from agentcli import Agent
from agentcli.config.tools import BUILT_IN
from agentcli.context.guidance import guidance
from agentcli.core.tokens import tokens
from agentcli.providers import catalog
from agentcli.providers.model import ToolSpec

from support.model import model_at
from support.project import write
from support.sandbox import needs_bubblewrap
from support.server import call, say

TOOLS = (*BUILT_IN, "job_logs", "job_cancel")


@pytest.mark.parametrize("flag", ["-y", pytest.param("--auto", marks=needs_bubblewrap)])
def test_everything_on_offer_stays_under_3000_tokens(checkout, server, flag):
    checkout.write({".agents/skills/fix/SKILL.md": "Fix."})
    checkout.run("run", "-y", flag, "--check", "true", "go")
    [request] = server.requests
    assert set(request.tool_names) == {*TOOLS, "skill"}
    assert tokens(request.text + json.dumps(request.body["tools"], separators=(",", ":"))) < 3_000
    for subject in ("_background", "wakeOn", "wake_me", "until CONDITION", "this check is run"):
        assert subject in request.text


def test_the_embedded_model_gets_far_less(in_process, monkeypatch):
    model = model_at(in_process.home.server)
    monkeypatch.setattr(catalog, "is_embedded", lambda *_: True)
    monkeypatch.setattr(catalog, "open_model", lambda *_, **__: model)
    in_process.write({"AGENTS.md": "A rule.\n" * 3_000, ".agents/skills/fix/SKILL.md": "Fix."})

    async def run():
        await Agent.from_config().stream("go", cwd=in_process.dir, allow=["*"]).text

    asyncio.run(run())
    [request] = in_process.home.server.requests
    assert request.tool_names == ["shell", "read_file", "write_file", "edit_file"]
    assert tokens(request.messages[0]["content"]) < 50 and tokens(request.text) < 600


def test_a_piped_prompt_is_one_lean_request(checkout, server):
    outcome = checkout.run("run", "commit message", stdin="a diff")
    [request] = server.requests
    assert (outcome.out, outcome.err) == ("Hello.\n", "")
    assert "shell" not in request.messages[0]["content"] and tokens(json.dumps(request.body)) < 1_200


@pytest.mark.parametrize(
    ("flags", "withheld", "advice"),
    [
        ([], "shell, write_file, edit_file, web_fetch", "--auto, or --allow NAME for each"),
        (["--allow", "edit(src/**)", "--deny", "web_fetch"], "shell", "--auto, or --allow shell"),
        (["--allow", "edit(src/**)", "--allow", "shell"], "web_fetch", "--allow web_fetch"),
        (["-y"], None, None),
    ],
)
def test_a_run_until_idle_says_which_tools_it_goes_without(checkout, flags, withheld, advice):
    outcome = checkout.run("run", "--until-idle", *flags, "go")
    assert outcome.out == "Hello.\n"
    assert f"goes without {withheld}; pass {advice}\n" in outcome.err if withheld else not outcome.err


@pytest.mark.parametrize("missing", TOOLS)
def test_no_word_of_a_tool_that_is_not_offered(missing):
    shell = {"properties": {"_background": {}, "outside_sandbox": {}}}
    specs = [ToolSpec(name, "", shell if name == "shell" else {}) for name in TOOLS if name != missing]
    text = guidance(specs, SimpleNamespace(sandbox=True, view=None))
    assert not re.search(rf"\b{missing}\b", text)
    assert ("outside_sandbox" in text) == (missing != "shell")


def test_a_configured_agent_gains_only_what_it_asks_for(home, server):
    write(home.dir, {"AGENTS.md": "MINE", ".agents/skills/fix/SKILL.md": "Fix."})
    home.configure(tools=["echo"])
    home.run("run", "/fix")
    home.run("run", "--project-context", "go")
    plain, asked = server.requests
    assert ([each["content"] for each in plain.messages], plain.tool_names) == (
        ["You are a test agent.", "/fix"],
        ["echo"],
    )
    assert (
        asked.messages[0] == plain.messages[0]
        and asked.tool_names == ["echo", "skill"]
        and "MINE" in asked.text
    )


def test_extending_adds_instructions_and_tools(checkout, server):
    own = '[tools.grep]\ndescription = "OWN"\ncommand = ["true"]\n[tools.more]\ncommand = ["true"]\n'
    instructions = 'instructions = "FIRST"\ninstructions_file = "main.md"'
    checkout.configure(f'{own}[agents.main]\nextends = "default"\ntools = ["more"]\n{instructions}')
    for command in (["config", "check"], ["run", "go"]):
        assert re.search(r"instructions_file: .*main\.md: No such file", checkout.run(*command, code=2).err)
    write(checkout.home.dir, {"main.md": "\ufeffSECOND\r\nTHIRD\r\n"})
    checkout.run("run", "-y", "go")
    [request] = server.requests
    system = request.messages[0]["content"]
    assert system.startswith("You are agentcli") and system.endswith("FIRST\n\nSECOND\nTHIRD")
    assert request.tool_names[: len(BUILT_IN) + 1] == [*BUILT_IN, "more"] and "OWN" in json.dumps(
        request.body["tools"]
    )


def test_init_writes_an_agent_like_the_built_in_one(checkout, server):
    checkout.run("run", "-y", "go")
    providers = checkout.home.config.read_text()
    checkout.home.config.unlink()
    del checkout.home.env["AGENTCLI_MODEL"]
    checkout.run("init")
    checkout.home.config.write_text(checkout.home.config.read_text() + providers)
    checkout.run("run", "-y", "-m", "mock/m", "go")
    assert server.requests[0].body == server.requests[1].body


def test_the_built_in_agent_takes_200_steps_and_a_function_may_replace_its_tool(in_process, server):
    def grep() -> str:
        """Mine."""
        return "mine"

    async def run():
        return await Agent.from_config().stream("go", cwd=in_process.dir, toolsets={"own": [grep]}).text

    server.script(*(call("grep") for _ in range(21)), say("Done."))
    assert asyncio.run(run()) == "Done." and server.requests[-1].tool_results == ["mine"] * 21


@needs_bubblewrap
@pytest.mark.parametrize(("flags", "can_commit"), [([], False), (["--worktree"], True)])
def test_what_it_says_of_git_in_the_sandbox_is_true(checkout, server, flags, can_commit):
    checkout.commit({"a": "a"})
    commit = "git -c user.name=A -c user.email=a@example.com commit --allow-empty -qm x && echo COMMITTED"
    server.script(call("shell", command=commit), say("Ok."))
    checkout.run("run", "--auto", *flags, "go")
    system, [result] = server.requests[0].messages[0]["content"], server.requests[-1].tool_results
    assert ("Git can commit" in system, "COMMITTED" in result, "Git can only read" not in system) == (
        can_commit,
    ) * 3
