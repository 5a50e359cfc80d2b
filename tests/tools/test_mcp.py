"""MCP servers as tools: the reference time server, and small ones over stdio and HTTP."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import aclosing
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from agentcli.config.mcp import McpConfig
from agentcli.core.errors import AgentError, UsageError
from agentcli.tools.mcp.server import McpServer, portable_names
from agentcli.tools.tool import outcome_of
from agentcli.workspace.workspace import Workspace

from support.home import BIN, wait_for
from support.server import call, calls, say

pytestmark = pytest.mark.skipif(not find_spec("mcp"), reason="needs the mcp extra")

SUPPORT = Path(__file__).parents[1] / "support"
SAMPLE = [sys.executable, "-P", str(SUPPORT / "mcp_server.py")]
PLAIN = [sys.executable, "-P", str(SUPPORT / "plain_mcp_server.py")]
STDIO = f"command = {json.dumps(PLAIN)}\n"


def configure(home, table):
    home.configure(f"[mcp.s]\n{table}", tools=[], agent='mcp = ["s"]\nrequest_context.user = "u1"')


def results(outcome):
    """Each tool's result or error, by its name."""
    answers = outcome.payloads("tool-result") + outcome.payloads("tool-error")
    return {each["toolName"]: each.get("result", each.get("error")) for each in answers}


def using(table, scenario=None):
    """Lists a server's tools in this process, and gives the server to `scenario`."""

    async def main():
        config = McpConfig.parse(table, "config.toml")
        async with aclosing(McpServer("s", config, Path("config.toml"), Workspace.at(None))) as server:
            tools = await server.tools()
            return await scenario(server) if scenario else tools

    return asyncio.run(main())


async def use(tools, name, **args):
    [tool] = [tool for tool in tools if tool.name == name]
    context = {"threadId": "t", "runId": "r", "toolCallId": "c", "requestContext": {"user": "u1"}}
    return await outcome_of(tool.execute, args, context, print)


@pytest.fixture
def remote(home):
    """The address of the sample server on HTTP."""
    home.env["TOKEN"] = "TOKEN-VALUE\n"
    process = subprocess.Popen([*SAMPLE, "http"], stdout=subprocess.PIPE, cwd=home.dir, env=home.env)
    home.started.append(process)
    with process.stdout:
        return f"http://127.0.0.1:{int(process.stdout.readline())}"


@pytest.mark.skipif(not (BIN / "mcp-server-time").exists(), reason="needs mcp-server-time")
def test_the_reference_time_server(home, server):
    configure(home, 'command = ["mcp-server-time", "--local-timezone", "UTC"]\nprefix = ""')
    tokyo = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    server.script(calls(("convert_time", tokyo), ("get_current_time", {"timezone": "Mars"})), say("Ok."))
    outcome = home.run("run", "--jsonl", "go")
    assert server.requests[0].tool_names == ["convert_time", "get_current_time"]
    assert "T21:00:00+09:00" in json.dumps(results(outcome)["convert_time"])
    assert "Invalid timezone" in results(outcome)["get_current_time"]["message"]
    assert (outcome.err, home.processes()) == ("", [])


def test_every_kind_of_result_over_stdio(home, server):
    (home.dir / "work").mkdir()
    (home.dir / "work" / "gate-a").touch()
    home.env |= {"OPENAI_API_KEY": "withheld", "GROQ_API_KEY": "passed", "OTHER": "inherited"}
    configure(
        home,
        f'command = {json.dumps(SAMPLE)}\ncwd = "work"\nenv.OWN = "set"\n'
        'pass_env = ["GROQ_API_KEY"]\nexclude = ["die"]\n'
        'tools."files.read" = { approval = true, description = "Reworded." }',
    )
    dotted, slashed = portable_names(["s_files.read", "s_files/read"])
    plain = [(name, {}) for name in ("s_about", "s_count", "s_mixed", "s_fail", "s_refuse", dotted, slashed)]
    server.script(calls(*plain, ("s_say", {"text": "é\ud800"}), ("s_slow", {"text": "a"})), say("Ok."))
    outcome = home.run("run", "--jsonl", "go", code=4)

    offered = {tool["function"]["name"]: tool["function"] for tool in server.requests[0].body["tools"]}
    assert offered.keys() == results(outcome).keys()  # every page, without what is excluded
    assert (offered[dotted]["description"], offered[slashed]["description"]) == ("Reworded.", "A tool.")
    found = results(outcome)
    about = found.pop("s_about")
    assert "nobody" in found.pop(dotted)["message"].lower()
    assert found == {
        "s_say": "say {'text': 'é?'}",
        "s_count": 3,
        "s_mixed": "look\n[image-1.png is attached]\n[file:///note]\na note\n[report: file:///report]",
        "s_fail": {"message": "no such row"},
        "s_refuse": {"message": "not like that"},
        "s_slow": "RESULT-a-END",
        slashed: "files/read {}",
    }
    assert [each["output"]["text"] for each in outcome.payloads("tool-output")] == ["1/2 halfway\n"]
    seen = [about["env"].get(name) for name in ("OPENAI_API_KEY", "GROQ_API_KEY", "OTHER", "OWN")]
    assert seen == [None, "passed", "inherited", "set"]
    assert about["cwd"] == str(home.dir / "work")
    assert about["meta"]["agentcli/requestContext"] == {"user": "u1"}
    assert outcome.err.count("\n") == 1  # about the approval
    assert home.processes() == []


def test_hooks_apply_as_to_any_tool(home, server):
    configure(home, f'{STDIO}include = ["slow"]')
    home.open_gate("a")
    (home.dir / "hooks.py").write_text(
        "def before(call): return {'proceed': call.input['text'] == 'a', 'output': 'SKIPPED'}\n"
        "def after(call): print('HEARD', call.output)\n"
    )
    server.script(call("s_slow", text="b"), call("s_slow", text="a"), say("Ok."))
    outcome = home.run(
        "run", "--before-tool-call", "hooks.py:before", "--after-tool-call", "hooks.py:after", "go"
    )
    assert server.requests[-1].tool_results == ["SKIPPED", "RESULT-a-END"] and "HEARD RESULT-a" in outcome.err


def test_a_background_call_outlives_the_terminal(home, server):
    configure(home, f'{STDIO}env.OWN = "ENV-VALUE"\ninclude = ["slow"]\nbackground = true')
    server.script(call("s_slow", text="a"), say("Started."), say("Done."))
    running = home.start("run", "--until-idle", "--jsonl", "go")
    running.wait_for("1/2 halfway")
    running.wait_for_turns(1)
    running.signal(signal.SIGKILL)
    assert b"ENV-VALUE" not in home.stored()
    home.open_gate("a")
    assert home.run("attach").out == "Done.\n"
    assert server.requests[-1].text.count("RESULT-a-END") == 1
    assert b"chatter" in home.stored()  # the server's stderr is in the job's log


def test_ctrl_c_cancels_the_call_and_stops_the_server(home, server):
    configure(home, STDIO)
    server.script(call("s_slow", text="a"))
    running = home.start("run", "--jsonl", "go")
    running.wait_for("1/2 halfway")
    assert running.signal(signal.SIGINT).code == 130
    assert (home.dir / "cancelled-a").exists()
    assert home.processes() == []


def test_ctrl_c_while_a_server_hangs_at_its_start(home, server):
    configure(home, 'command = ["sh", "-c", "touch up; sleep 600"]')
    running = home.start("run", "go")
    wait_for((home.dir / "up").exists)
    assert running.signal(signal.SIGINT).code == 130
    assert home.processes() == []


def test_a_server_that_fails_to_start_ends_the_run_before_any_request(home, server):
    others = '[mcp.t]\ncommand = ["sh", "-c", "cat > /dev/null"]'
    failing = '[mcp.s]\ncommand = ["sh", "-c", "echo no such repository >&2; exit 3"]\n'
    home.configure(failing + others, agent='mcp = ["s", "t"]')
    outcome = home.run("run", "--jsonl", "go", code=1)
    assert outcome.err == (
        "agentcli: MCP server s (sh) did not start: it closed the connection\n"
        "The end of its stderr:\nno such repository\n"
    )
    assert (outcome.end["reason"], server.requests, home.processes()) == ("error", [], [])


def test_a_server_is_shared_and_started_again_when_it_has_died():
    async def scenario(server):
        async def pid():
            return (await use(await asyncio.create_task(server.tools()), "s_about")).result["pid"]

        first, tools = await pid(), await server.tools()
        assert await pid() == first
        error = (await use(tools, "s_die")).error
        assert "stopped during the call" in error and error.endswith("out of cheese") and len(error) < 2500
        second = (await use(tools, "s_about")).result["pid"]
        psutil.Process(second).kill()  # between two runs
        return first, second, await pid()

    pids = using({"command": PLAIN}, scenario)
    assert len(set(pids)) == 3 and not any(map(psutil.pid_exists, pids))


def test_http_with_a_token_and_a_job_that_is_cancelled(home, server, remote):
    home.env["TEAM"] = "TEAM-VALUE"
    configure(
        home,
        f'url = "{remote}/old/mcp"\nbearer_token_env = "TOKEN"\nheaders.X-Plain = "PLAIN-VALUE"\n'
        'headers_env.X-Team = "TEAM"\ntools.slow.background = true',
    )
    server.script(calls(("s_say", {"text": "hi"}), ("s_slow", {"text": "a"})), say("Ok."))
    running = home.start("run", "--until-idle", "--jsonl", "go")
    running.wait_for("1/2 halfway")
    assert not re.search(rb"(TOKEN|PLAIN|TEAM)-VALUE", home.stored())
    home.run("jobs", "cancel", re.search(r'"taskId":"(\w+)"', running.out)[1])
    outcome = running.finish()
    assert (outcome.code, results(outcome)["s_say"]) == (0, "say {'text': 'hi'}")
    assert [task["status"] for task in outcome.end["tasks"]] == ["cancelled"]
    wait_for((home.dir / "cancelled-a").exists, "the server hear of the cancellation")


def test_http_headers_refusals_and_lost_sessions(home, remote, monkeypatch):
    async def forgotten(server):
        tools = await server.tools()
        (home.dir / "forget").touch()
        return (await use(tools, "s_about")).result

    async def dying(server):
        tools = await server.tools()
        return [(await use(tools, name)).error for name in ("s_die", "s_say")]

    monkeypatch.setenv("TOKEN", "TOKEN-VALUE")
    table = {"url": f"{remote}/mcp", "bearer_token_env": "TOKEN"}
    extras = {"url": f"{remote}/old/mcp", "headers": {"X-A": "a"}, "headers_env": {"X-B": "TOKEN"}}
    about = using(table | extras, forgotten)
    assert (about["headers"]["x-a"], about["headers"]["x-b"]) == ("a", "TOKEN-VALUE")
    assert "u1" not in json.dumps(about["meta"])
    assert not (home.dir / "forget").exists()
    for change, expected in [
        ({"bearer_token_env": None}, "needs a login; run: agentcli mcp login s --config config.toml"),
        ({"bearer_token_env": "HOME"}, r"cannot be used: .*HTTP 401.*check bearer_token_env"),
        ({"url": f"{remote}/wrong"}, "HTTP 404"),
        ({"include": ["sya"]}, "mcp.s.include: unknown tool 'sya'; did you mean 'say'"),
        ({"exclude": ["dye"]}, "mcp.s.exclude: unknown tool 'dye'"),
        ({"tools": {"dye": {"approval": True}}}, "mcp.s.tools: unknown tool 'dye'"),
    ]:
        with pytest.raises(AgentError, match=expected):
            using(table | change)
    assert all(error.startswith(f"MCP server s ({remote}) ") for error in using(table, dying))


def test_other_failures_to_connect(monkeypatch):
    monkeypatch.setenv("TWO_LINES", "SECRET\nmore")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for table, expected in [
            ({"command": ["no-such-server"]}, "did not start: no-such-server: No such file"),
            ({"command": ["cat"], "cwd": "/no/such/folder"}, "/no/such/folder: No such file"),
            ({"command": ["sh", "-c", "cat > /dev/null"], "startup_timeout": 0.2}, "no answer within 0.2s"),
            ({"url": f"{origin}/SECRET?key=SECRET"}, rf"\({origin}\) cannot be used: .*connect"),
            ({"url": origin, "bearer_token_env": "UNSET"}, "set the environment variable UNSET"),
            ({"url": origin, "bearer_token_env": "TWO_LINES"}, "Authorization is not one line"),
            ({"url": "http://127.0.0.1:port/"}, "mcp.s.url: Invalid port"),
        ]:
            with pytest.raises(AgentError, match=expected) as caught:
                using(table)
            assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({}, "either a command or a url"),
        ({"command": ["a"], "url": "http://a"}, "either a command or a url"),
        ({"url": "127.0.0.1/mcp"}, "should start with http"),
        ({"url": "http://a", "env": {}}, "env: only for a server with a command"),
        ({"command": ["a"], "headers": {}}, "headers: only for a server with a url"),
        ({"url": "http://a", "headers": {"A B": "c"}}, "a header's name"),
        ({"url": "http://a", "bearer_token_env": "A", "oauth": {}}, "oauth: not for a server that is given"),
        ({"url": "http://a", "oauth": {"client_id": "c"}}, "client_id: needs the issuer"),
        ({"url": "http://a", "oauth": {"redirect_uri": "https://a/b"}}, "should be on this machine"),
        ({"command": ["a"], "runner": "far"}, "runner: MCP calls are made from this machine"),
        ({"command": ["a"], "tools": {"t": {"runner": "far"}}}, "tools.t: runner"),
    ],
)
def test_bad_tables(table, expected):
    with pytest.raises(UsageError, match=expected):
        McpConfig.parse(table, "config.toml")


def test_names_suit_every_provider_and_stay_distinct():
    names = ["s_a_b", "s_a.b", "s_a/b", "s_x.y", "1st", "s_名前", "s_名字", "n" * 70 + "a", "n" * 70 + "b"]
    made = portable_names(names)
    assert all(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}", name) for name in made)
    assert len(set(made)) == len(names)
    assert (made[0], made[3], made[4]) == ("s_a_b", "s_x_y", "_1st")


def test_without_the_extra_one_line_names_the_install_command(home):
    (home.dir / "sitecustomize.py").write_text("import sys\nsys.modules['mcp'] = None\n")
    home.env["PYTHONPATH"] = str(home.dir)
    configure(home, STDIO)
    [line] = home.run("run", "go", code=2).err.splitlines()
    assert "pip install '.[mcp]'" in line
