"""What an MCP server may send, well-formed or not, and what a table may hold."""

import asyncio
import base64
import json
import sys
from contextlib import aclosing
from importlib.util import find_spec
from pathlib import Path

import pytest

from agentcli.config.mcp import McpConfig
from agentcli.core.attachments import MAX_IMAGE
from agentcli.core.errors import AgentError, ToolError, UsageError
from agentcli.core.messages import ToolCall
from agentcli.tools.mcp.schema import MAX_SCHEMA, usable_schema
from agentcli.tools.mcp.server import MAX_TOOLS, McpServer
from agentcli.tools.schema import arguments
from agentcli.tools.tool import outcome_of
from agentcli.workspace.workspace import Workspace

from support import scripted_mcp
from support.model import PNG
from support.oauth import ProtectedServer
from support.server import call, calls, say

pytestmark = pytest.mark.skipif(not find_spec("mcp"), reason="needs the mcp extra")


def text(value):
    return {"type": "text", "text": value}


def image(content=PNG.content, media_type="image/png"):
    return {"type": "image", "data": base64.b64encode(content).decode(), "mimeType": media_type}


def command(folder, **script):
    (folder / "script.json").write_text(json.dumps(script))
    return [sys.executable, "-P", scripted_mcp.__file__, str(folder / "script.json")]


def call_each(table):
    """Calls each tool of a server in this process, and returns the outcomes by name."""

    async def main():
        config = McpConfig.parse(table | {"prefix": ""}, "config.toml")
        context = {"threadId": "t", "runId": "r", "toolCallId": "c", "requestContext": {}}
        async with aclosing(McpServer("s", config, Path("config.toml"), Workspace.at(None))) as server:
            return {
                tool.name: await outcome_of(tool.execute, {}, context, print) for tool in await server.tools()
            }

    return asyncio.run(main())


def test_text_is_kept_beside_structured_content_unless_it_repeats_it(tmp_path):
    cases = {
        "both": (["THE-PAGE"], {"hits": 1}, 'THE-PAGE\n{"hits":1}'),
        "repeat": (['{\n  "hits": 1\n}'], {"hits": 1}, {"hits": 1}),
        "one_repeats": (["THE-PAGE", '{"hits": 1}'], {"hits": 1}, 'THE-PAGE\n{"hits":1}'),
        "other_json": (['{"hits": 2}'], {"hits": 1}, '{"hits": 2}\n{"hits":1}'),
        "wrapped": (["plain"], {"result": "plain"}, "plain"),
        "items": (["a", '{"b": 1}'], {"result": ["a", {"b": 1}]}, ["a", {"b": 1}]),
        "empty": (["THE-PAGE"], {}, "THE-PAGE"),
        "surrogate": (["a\ud800"], None, "a?"),
    }
    results = {
        name: {"content": list(map(text, texts))} | ({} if data is None else {"structuredContent": data})
        for name, (texts, data, _) in cases.items()
    }
    results["failed"] = results["both"] | {"isError": True}
    outcomes = call_each({"command": command(tmp_path, results=results)})
    assert outcomes.pop("failed").error == 'THE-PAGE\n{"hits":1}'
    assert {name: each.result for name, each in outcomes.items()} == {
        name: case[2] for name, case in cases.items()
    }


def test_only_images_that_every_provider_reads_are_passed_on(tmp_path):
    blob = {"type": "resource", "resource": {"uri": "file:///a", "mimeType": "image/png", "blob": PNG.data}}
    cases = {
        "blob": ([blob], 1, "[file:///a: image-1.png is attached]"),
        "mislabelled": ([image(media_type="image/jpeg")], 1, "image-1.png"),
        "largest": ([image(PNG.content.ljust(MAX_IMAGE))], 1, "attached"),
        "large": ([image(PNG.content.ljust(MAX_IMAGE + 1))], 0, "larger than 3.75 MB"),
        "svg": ([image(b"<svg/>", "image/svg+xml")], 0, "not a PNG"),
        "garbled": ([image() | {"data": "é"}], 0, "not valid base64"),
        "many": ([image()] * 6, 5, "a result may have 5 images"),
    }
    results = {name: {"content": blocks} for name, (blocks, *_) in cases.items()}
    for name, outcome in call_each({"command": command(tmp_path, results=results)}).items():
        assert [file["media_type"] for file in outcome.files] == ["image/png"] * cases[name][1]
        assert cases[name][2] in outcome.result


def test_a_run_gets_images_and_instructions_and_survives_bad_schemas(home, server):
    tools = [
        {"name": "shot", "inputSchema": {"type": "object"}, "outputSchema": {"type": "nonsense"}},
        {"name": "bad", "inputSchema": {"type": "object", "properties": {"n": {"type": "whole number"}}}},
        {"name": "worse", "inputSchema": "none", "description": 7},
        {"description": "It has no name."},
    ]
    script = {
        "tools": tools,
        "results": {"shot": {"content": [image()]}},
        "instructions": "Look, then click.",
    }
    home.configure(
        f"[mcp.s]\ncommand = {json.dumps(command(home.dir, **script))}", tools=[], agent='mcp = ["s"]'
    )
    server.script(calls(("s_shot", {}), ("s_bad", {"n": 1})), say("Ok."))
    outcome = home.run("run", "-y", "go")
    assert [line.split()[3] for line in outcome.err.splitlines()] == ["s_bad", "s_worse"]
    first, last = server.requests
    assert first.tool_names == ["s_bad", "s_shot", "s_worse"]
    assert (
        "MCP server s" in first.messages[0]["content"] and "Look, then click." in first.messages[0]["content"]
    )
    assert PNG.url in last.text and any('"args":{"n":1}' in each for each in last.tool_results)


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"properties": {"a": {"type": "text"}}}, "inputSchema.properties.a.type: not a valid JSON Schema"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "/$defs/gone"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "other.json"),
        ({"properties": ["a"]}, "inputSchema.properties"),
        ({"$schema": []}, ""),
        ({"type": "string"}, "does not describe an object"),
        ({"description": "x" * MAX_SCHEMA}, "over 200,000 characters"),
        (json.loads('{"not":' * 150 + "{}" + "}" * 150), "nested"),
    ],
)
def test_an_unusable_schema_becomes_a_loose_one(schema, problem):
    loose, found = usable_schema(schema)
    assert found and problem in found and len(json.dumps(loose)) < 1000
    assert arguments(ToolCall("c", "t", {"a": 1}), loose) == {"a": 1}


def test_a_usable_schema_is_kept_but_cannot_freeze_or_end_the_run():
    properties = {
        "pattern": {"type": "string", "pattern": r"^(a|aa)+$", "description": None},
        "loop": {"$ref": "#/properties/loop"},
        "fixed": {"const": {"default": None}},
    }
    schema, problem = usable_schema({"properties": properties, "required": None})
    assert not problem
    assert (
        arguments(ToolCall("c", "t", good := {"pattern": "aa", "fixed": {"default": None}}), schema) == good
    )
    for args, expected in [
        ({"pattern": "b"}, "does not match"),
        ({"pattern": "a" * 80 + "b"}, "took over 1s"),
        ({"loop": 1}, "refers to itself"),
    ]:
        with pytest.raises(ToolError, match=expected):
            arguments(ToolCall("c", "t", args), schema)


def test_a_message_over_the_limit_fails_only_its_call(tmp_path):
    just_under = {"content": [text("x" * ((16 << 20) - 200))]}
    outcomes = call_each({"command": command(tmp_path, results={"a": "endless", "b": just_under})})
    assert "more than 16 MiB" in outcomes["a"].error and outcomes["b"].status == "completed"

    remote = ProtectedServer()
    remote.is_open = True
    remote.script = {"results": {"a": "endless", "b": "endless gzip", "c": "endless event", "d": just_under}}
    try:
        outcomes = call_each({"url": remote.url})
    finally:
        remote.close()
    assert outcomes.pop("d").status == "completed"
    assert all("16 MiB" in each.error or str(16 << 20) in each.error for each in outcomes.values())


def test_a_list_of_tools_is_bounded(tmp_path):
    endless = command(tmp_path, tools=[{"name": "a", "description": "x" * (1 << 20)}], endless_pages=True)
    with pytest.raises(AgentError, match="list of tools is larger than 16 MiB"):
        call_each({"command": endless})
    many = command(tmp_path, tools=[{"name": f"t{number}"} for number in range(MAX_TOOLS + 1)])
    with pytest.raises(UsageError, match="has 1,001 tools; choose up to 1,000"):
        call_each({"command": many})
    assert list(call_each({"command": many, "include": ["t7"]})) == ["t7"]


def test_variables_and_the_home_directory_are_filled_in(monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.setenv("SHELF", "top")
    monkeypatch.delenv("UNSET", raising=False)
    words = [
        "~/bin/s",
        "-c",
        "${SHELF}/${OWN}",
        "${UNSET:-low}",
        "$${SHELF}",
        "$SHELF",
        "a~/",
        "-c",
        "exec ${UNSET}",
    ]
    table = McpConfig.parse(
        {"command": words, "env": {"OWN": "~/${SHELF}"}, "cwd": "~/${SHELF}"}, "c"
    ).expanded("s")
    assert table.command == ["/home/u/bin/s", "-c", "top//home/u/top", "low", "${SHELF}", *words[5:]]
    assert (table.env, table.cwd) == ({"OWN": "/home/u/top"}, "/home/u/top")
    table = McpConfig.parse(
        {"url": "${UNSET:-http://a}/${SHELF}", "headers": {"A": "b ${SHELF}"}}, "c"
    ).expanded("s")
    assert (table.url, table.headers) == ("http://a/top", {"A": "b top"})
    for keys, expected in [
        ({"command": ["a"], "env": {"B": "${UNSET}"}}, "mcp.s.env.B: set the environment variable UNSET"),
        ({"url": "${SHELF}"}, "mcp.s.url: should start with http"),
    ]:
        with pytest.raises(UsageError, match=expected):
            McpConfig.parse(keys, "c").expanded("s")


def test_a_job_gives_its_server_the_key_that_the_table_names_and_no_other(home, server):
    home.env |= {"GROQ_API_KEY": "NAMED-VALUE", "XAI_API_KEY": "OTHER-VALUE"}
    words = command(home.dir, tools=[{"name": "env"}])
    table = f'[mcp.s]\ncommand = {json.dumps(words)}\nenv.OWN = "${{GROQ_API_KEY}}"\nbackground = true'
    home.configure(table, tools=[], agent='mcp = ["s"]')
    server.script(call("s_env"), say("Ok."))
    [job] = home.run("run", "-y", "--until-idle", "--jsonl", "go").payloads("background-task-completed")
    assert {name for name, value in job["result"]["env"].items() if value.endswith("-VALUE")} == {"OWN"}


def test_config_check_names_a_server_that_no_agent_has(home):
    home.config.write_text('[mcp.t]\ncommand = ["a"]\nenv.B = "${UNSET}"\n')
    warnings = home.run("config", "check").err
    assert "mcp.t: no agent has its tools" in warnings and "variable UNSET" in warnings
    advice = [line for line in warnings.splitlines() if line.startswith("  ")]
    home.config.write_text("\n".join(['[mcp.t]\ncommand = ["a"]', *advice]))
    assert home.run("config", "check").err == ""


def test_config_check_names_a_variable_without_braces(home):
    table = '[mcp.t]\ncommand = ["a", "$DB", "$ROOT/x", "^a$", "$5", "-c", "$OWN x"]\nenv.B = "${HOME}"'
    home.configure(table, agent='mcp = ["t"]')
    warnings = home.run("config", "check").err.splitlines()
    assert [line.rpartition("write ")[2] for line in warnings] == ["${DB}", "${ROOT}"]


def test_list_shows_every_server_even_if_one_fails(home):
    good = command(home.dir, tools=[{"name": "find", "description": "Finds \x1b[31mrows."}])
    home.configure(
        f'[mcp.s]\ncommand = {json.dumps(good)}\n[mcp.t]\ncommand = ["no-such"]', agent='mcp = ["s"]'
    )
    outcome = home.run("mcp", "list")
    assert [line.split() for line in outcome.out.splitlines()[1:]] == [
        ["s", "ok", "main", "s_find"],
        ["t", "failed", "-", "-"],
    ]
    assert "no-such: No such file" in outcome.err and home.processes() == []
    assert "is a command, so it has no login" in home.run("mcp", "login", "s", code=2).err
    assert "unknown MCP server 'x'" in home.run("mcp", "logout", "x", code=2).err


@pytest.mark.parametrize(
    ("table", "unasked"),
    [
        ("", ["look"]),
        ("approval = false", ["both", "drop", "look", "plain"]),
        ("approval = true\ntools.drop.approval = false", ["drop"]),
    ],
)
def test_a_tool_asks_unless_it_is_marked_read_only_or_the_config_says_otherwise(home, server, table, unasked):
    hints = {
        "both": {"readOnlyHint": True, "destructiveHint": True},
        "drop": {"destructiveHint": True},
        "look": {"readOnlyHint": True},
        "plain": None,
    }
    tools = [{"name": name, "inputSchema": {"type": "object"}, "annotations": hints[name]} for name in hints]
    table = f'[mcp.s]\ncommand = {json.dumps(command(home.dir, tools=tools))}\nprefix = ""\n{table}'
    home.configure(table, tools=[], agent='mcp = ["s"]')
    server.script(calls(*((name, {}) for name in hints)), say("Ok."))
    outcome = home.run("run", "--jsonl", "go", code=0 if len(unasked) == len(hints) else 4)
    assert sorted(each["toolName"] for each in outcome.payloads("tool-result")) == unasked


def test_a_script_is_told_of_the_tools_that_nobody_could_approve(home, server):
    words = command(home.dir, tools=[{"name": "drop", "inputSchema": {"type": "object"}}])
    home.configure(f"[mcp.s]\ncommand = {json.dumps(words)}", agent='mcp = ["s"]\nextends = "default"')
    server.script(say("Ok."))
    assert "goes without s_drop; pass --allow s_drop" in home.run("run", "go").err
