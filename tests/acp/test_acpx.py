"""The real acpx as the client. It is downloaded and needs Node 22, so this is opt-in."""

import os
import shutil

import pytest
from jsonschema import ValidationError

from support.home import Running, json_lines
from support.server import call, say

pytestmark = pytest.mark.timeout(600)

FROM_CLIENT = ("initialize", "session/new", "session/load", "session/prompt")


def test_acpx_drives_a_session_across_processes(home, server, node_modules, check_schema):
    home.configure(tools=["write_file", "job"])
    home.env["PATH"] = f"{os.path.dirname(shutil.which('node'))}:{home.env['PATH']}"

    def acpx(*args):
        outcome = Running(home, [node_modules / ".bin/acpx", "--agent", "agentcli acp", *args]).finish(
            seconds=100
        )
        assert outcome.code == 0, outcome.out + outcome.err
        return outcome.out

    def follow_up(request):
        home.open_gate("a")
        return say("Started.")

    server.script(
        call("write_file", path="a.txt", content="A\n"), call("job", name="a"), follow_up, say("Finished.")
    )
    acpx("sessions", "new")
    messages = json_lines(acpx("--approve-all", "--format", "json", "--ttl", "1", "prompt", "Go"))
    check_schema(
        [
            (each["method"] in FROM_CLIENT if "method" in each else "outcome" in str(each), each)
            for each in messages
        ]
    )
    assert (home.dir / "a.txt").read_text() == "A\n"
    assert messages[-1]["result"] == {"stopReason": "end_turn"} and "Finished." in str(messages[-2])

    home.wait_until_quiet()  # so that a new process has to load the session
    server.script(say("I remember."))
    assert "I remember." in acpx("--ttl", "1", "prompt", "And now?")
    assert "RESULT-a-END" in server.requests[-1].text
    home.wait_until_quiet()


def test_the_schema_check_refuses_a_wrong_update(node_modules, check_schema):
    update = {"sessionUpdate": "tool_call", "toolCallId": "1"}  # it lacks a title
    message = {"jsonrpc": "2.0", "method": "session/update", "params": {"sessionId": "s", "update": update}}
    with pytest.raises(ValidationError):
        check_schema([(False, message)])
