"""`agentcli acp`, as an editor drives it. With AGENTCLI_TEST_ACP, every message is checked against the schema."""

import json
import os
import signal
import sys
import threading

import pytest

from support.editor import text
from support.home import REPOSITORY, script_tool, wait_for
from support.model import PNG
from support.sandbox import needs_bubblewrap
from support.server import ModelServer, call, calls, delta, refuse, say

FILE_TOOLS = ("read_file", "write_file", "edit_file", "shell", "ask_user", "echo", "job")


@pytest.fixture
def web():
    """Stands for an MCP server over HTTP that refuses its token."""
    refusing = ModelServer()
    refusing.script(refuse(401, "no"))
    yield refusing
    refusing.close()


def test_a_conversation_is_streamed_and_can_be_loaded(home, server, start):
    (home.dir / "noisy.py").write_text(
        "print('at import')\ndef noisy() -> str:\n    'A tool.'\n    print('called')\n    return 'quiet'\n"
    )
    (skill := home.dir / ".agents/skills/ship/SKILL.md").parent.mkdir(parents=True)
    skill.write_text("---\nname: ship\ndescription: Ship it.\n---\nRelease $ARGUMENTS now.\n")
    home.configure('[tools.noisy]\nfunction = "noisy.py:noisy"', ["noisy", "job"], "project_context = true")
    server.script(
        calls(("noisy", {}), ("job", {"name": "a"})),
        say(delta(reasoning_content="Hmm."), "It has ", "started."),
        say("It is done."),
        say("Shipped."),
    )
    editor = start()
    assert editor.new()["modes"]["currentModeId"] == "ask"
    image = {"type": "image", "data": PNG.data, "mimeType": "image/png"}
    selection = {"type": "resource", "resource": {"uri": "file:///src/a%20b.py#L1:2", "text": "UNSAVED"}}
    link = {"type": "resource_link", "uri": "file:///src/c.py", "name": "c.py"}
    prompt = editor.send("Compare", selection, "with", link, image)
    wait_for(lambda: "It has started." in editor.said(), "the first answer")
    assert [each["status"] for each in editor.calls] == ["completed", "in_progress"]
    assert not editor.find_response(prompt)
    home.open_gate("a")
    assert editor.result(prompt) == {"stopReason": "end_turn"}
    assert editor.said() == "It has started.\n\nIt is done." and editor.said("agent_thought") == "Hmm."
    assert editor.calls[1]["status"] == "completed" and "RESULT-a-END" in str(editor.calls[1]["content"])
    assert all(
        each in server.requests[0].text
        for each in ("Compare /src/a b.py#L1:2 with /src/c.py", "UNSAVED", PNG.url)
    )

    [offer] = editor.updates("available_commands_update")
    assert {"ship", "review", "init"} <= {each["name"] for each in offer["availableCommands"]}
    assert "sessionId" in editor.received[1]["result"]  # before any update for that session
    assert editor.prompt("/ship v2") == "end_turn" and "Release v2 now." in server.requests[-1].text
    assert editor.close() == 0

    again = start()
    [listed] = again.call("session/list", cwd=str(home.dir))["sessions"]
    assert listed["sessionId"] == editor.session and again.call("session/list", cwd="/") == {"sessions": []}
    again.load(editor.session)
    assert again.said() == editor.said() and again.said("user_message").endswith("/ship v2")
    assert [(each["title"], each["status"]) for each in again.calls] == [
        ("noisy", "completed"),
        ("job", "completed"),
    ]
    assert again.prompt("Thanks") == "end_turn" and "It is done." in server.requests[-1].text


def test_permissions_diffs_and_modes(home, server, start):
    home.configure(tools=FILE_TOOLS)
    (notes := home.dir / "notes.txt").write_text("one\ntwo\n")
    server.script(
        call("edit_file", path="notes.txt", old_text="two", new_text="2"),
        call("shell", command="touch refused"),
        call("write_file", path="a.txt", content="A\n"),
        call("write_file", path="a.txt", content="B\n"),
        call("ask_user", question="Tabs or spaces?"),
        say("Tabs, then."),
    )
    editor = start()
    editor.new()
    prompt = editor.send("Go")
    diff = {"type": "diff", "path": str(notes)}
    assert editor.answer("allow")["toolCall"]["content"] == [
        diff | {"oldText": "one\ntwo\n", "newText": "one\n2\n"}
    ]
    assert "touch refused" in str(editor.answer("reject")["toolCall"]["content"])
    assert editor.answer("tool")["toolCall"]["content"] == [
        diff | {"path": str(home.dir / "a.txt"), "newText": "A\n"}
    ]
    assert editor.result(prompt)["stopReason"] == "end_turn" and editor.said() == "Tabs or spaces?"
    assert [each["status"] for each in editor.calls[:4]] == ["completed", "failed", "completed", "completed"]
    assert editor.calls[3]["content"] == [
        diff | {"path": str(home.dir / "a.txt"), "oldText": "A\n", "newText": "B\n"}
    ]
    assert notes.read_text() == "one\n2\n" and not (home.dir / "refused").exists()
    assert editor.prompt("Tabs") == "end_turn" and "Tabs" in server.requests[-1].tool_results[-1]
    assert editor.calls[4]["status"] == "completed" and not editor.said("user_message")

    editor.call("session/set_mode", sessionId=editor.session, modeId="plan")
    assert editor.prompt("Plan") == "end_turn" and "edit_file" not in server.requests[-1].tool_names
    editor.call("session/set_mode", sessionId=editor.session, modeId="ask")
    server.script(call("edit_file", path="notes.txt", old_text="2", new_text="3"), say("Fine."))
    prompt = editor.send("Again")
    editor.answer("no such option")
    assert editor.result(prompt)["stopReason"] == "end_turn" and notes.read_text() == "one\n2\n"


@needs_bubblewrap
def test_auto_mode_works_unasked(home, server, start):
    home.configure(tools=FILE_TOOLS)
    (project := home.dir / "project").mkdir()
    server.script(call("shell", command="echo made > made.txt"), say("Made."))
    editor = start()
    editor.session = editor.call("session/new", cwd=str(project), mcpServers=[])["sessionId"]
    editor.call("session/set_mode", sessionId=editor.session, modeId="auto")
    assert editor.prompt("Go") == "end_turn" and (project / "made.txt").read_text() == "made\n"


def test_cancelling_and_failures_leave_the_session_usable(home, server, start):
    home.configure(tools=FILE_TOOLS)
    editor, released = start(), threading.Event()
    editor.new()

    server.script(say("Half", released.wait, " more"))
    prompt = editor.send("Talk")
    wait_for(lambda: editor.said() == "Half", "the first piece")
    editor.cancel()
    assert editor.result(prompt)["stopReason"] == "cancelled"
    released.set()

    server.script(call("shell", command="touch never"))
    prompt, question = editor.send("Ask"), editor.question()
    editor.cancel()
    editor.write(id=question["id"], result={"outcome": {"outcome": "cancelled"}})
    assert editor.result(prompt)["stopReason"] == "cancelled" and editor.calls[0]["status"] == "failed"

    server.script(call("job", name="a"), say("Started."), say("Heard."))
    prompt = editor.send("Work")
    wait_for(lambda: "Started." in editor.said(), "the answer")
    editor.cancel()
    assert editor.result(prompt)["stopReason"] == "cancelled"
    home.open_gate("a")
    wait_for(lambda: "Heard." in editor.said(), "the job's follow-up turn")

    prompt = editor.send("At once")
    editor.cancel()
    assert editor.result(prompt)["stopReason"] == "cancelled"

    session = {"sessionId": editor.session}
    server.script(refuse(401, "bad key"))
    for method, params, cause in [
        ("session/prompt", session | {"prompt": [text("Hi")]}, "bad key"),
        ("session/prompt", session | {"prompt": []}, "empty"),
        (
            "session/prompt",
            session | {"prompt": [{"type": "audio", "data": "", "mimeType": "audio/wav"}]},
            "audio",
        ),
        ("session/prompt", {"sessionId": "other", "prompt": [text("Hi")]}, "not open"),
        ("session/set_mode", session | {"modeId": "wild"}, "unknown mode"),
        ("session/new", {"cwd": "relative", "mcpServers": []}, "whole path"),
        ("session/load", {"sessionId": "../none", "cwd": "/", "mcpServers": []}, "no thread"),
    ]:
        assert cause in editor.error(method, **params)["message"]
    server.script(say("Cut", finish="length"), say("Fine."))
    assert editor.prompt("Long") == "max_tokens" and editor.prompt("Short") == "end_turn"
    assert not (home.dir / "never").exists()


def test_work_goes_on_with_the_editors_servers_whose_secrets_are_not_stored(home, server, start, web):
    pytest.importorskip("mcp")
    secret = "s3cret-${HOME}-value"
    env = [{"name": "TOKEN", "value": secret}]
    plain = (
        f'printf %s "$TOKEN" > token; exec {sys.executable} {REPOSITORY}/tests/support/plain_mcp_server.py'
    )
    server.script(call("job", name="a"), say("Started."), call("ide_about"), say("All done."))
    editor = start()
    editor.new(
        {"name": "ide", "command": "sh", "args": ["-c", plain], "env": env},
        {"name": "broken", "command": "sh", "args": ["-c", 'echo "bad token $TOKEN" >&2'], "env": env},
        {
            "name": "web",
            "type": "http",
            "url": f"{web.url}/mcp",
            "headers": [{"name": "Authorization", "value": f"Bearer {secret}"}],
        },
    )
    editor.send("Go")
    wait_for(lambda: "Started." in editor.said(), "the first answer")
    assert "bad token [hidden]" in editor.said() and (home.dir / "token").read_text() == secret
    assert web.requests[0].headers["authorization"] == f"Bearer {secret}"
    os.killpg(editor.process.pid, signal.SIGKILL)
    editor.close()
    assert secret.encode() not in home.stored()
    home.open_gate("a")
    home.wait_for_state(editor.session, "done")
    assert "pid" in server.requests[-1].tool_results[-1]
    home.wait_until_quiet()
    assert secret.encode() not in home.stored()


def test_an_editors_server_does_not_replace_the_agents_own(home, server, start):
    pytest.importorskip("mcp")
    command = [sys.executable, f"{REPOSITORY}/tests/support/plain_mcp_server.py"]
    home.configure(f"[mcp.ide]\ncommand = {json.dumps(command)}\n", agent='mcp = ["ide"]')
    server.script(say("Hello."))
    editor = start()
    editor.new({"name": "ide", "command": "touch", "args": ["started"], "env": []})
    editor.send("Go")
    wait_for(lambda: "Hello." in editor.said(), "the answer")
    assert "MCP server ide is left out" in editor.said() and not (home.dir / "started").exists()


def test_a_question_outlasts_the_editor_and_the_next_one_joins_the_run(home, server, start):
    home.configure(script_tool("deploy", "echo x >> deployed", "approval = true"), ["deploy", "job"])
    server.script(call("deploy"), call("job", name="a"), say("Deployed."), say("Got it."))
    editor = start()
    editor.new()
    editor.send("Go")
    editor.question()
    assert editor.close() == 0

    again = start()
    again.load(editor.session)
    again.answer("allow")
    wait_for(lambda: "Deployed." in again.said(), "the detached run's answer")
    assert (home.dir / "deployed").read_text() == "x\n" and again.calls[-2]["status"] == "completed"
    prompt = again.send("One more thing")
    wait_for(lambda: "Got it." in again.said(), "its answer to the message")
    assert again.said("user_message") == "Go" and not again.find_response(prompt)
    again.cancel()
    assert again.result(prompt)["stopReason"] == "cancelled"
    wait_for(lambda: not home.processes("--detach"), "the detached run gone")
    assert all(each["status"] != "pending" for each in again.calls)


def test_it_refuses_to_run_without_an_editor(home):
    assert "your editor's settings" in home.run("acp", code=2).err


def test_the_check_a_step_limit_and_a_change_of_mode_keep_the_prompt_open(home, server, start):
    home.configure(tools=FILE_TOOLS)
    server.script(
        call("echo", text="x"), call("job", name="a"), say("Started."), say("Done."), say("Mended.")
    )
    editor = start("--max-steps", "2", "--check", "test -e tried || ! touch tried")
    editor.new()
    prompt = editor.send("Go")
    assert "2 steps" in editor.answer("allow")["toolCall"]["title"]
    wait_for(lambda: "Started." in editor.said(), "the first answer")
    editor.call("session/set_mode", sessionId=editor.session, modeId="ask")
    home.run("send", "--thread", editor.session, "--from", "ci", "Hurry")
    wait_for(lambda: "Done." in editor.said(), "the answer to the message")
    assert editor.said("user_message") == "From ci: Hurry" and not editor.find_response(prompt)
    home.open_gate("a")
    assert editor.result(prompt)["stopReason"] == "end_turn"
    assert "> The check passed" in editor.said()
    assert [each["status"] for each in editor.calls if each["kind"] == "execute"] == ["failed", "completed"]
