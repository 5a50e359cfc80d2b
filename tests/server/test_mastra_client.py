"""The routes under /api, called by Mastra's own client. That is downloaded, so this is opt-in."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.home import script_tool
from support.served import Served
from support.server import call, calls, refuse, say

pytestmark = [
    pytest.mark.skipif(not os.environ.get("AGENTCLI_TEST_SERVE"), reason="set AGENTCLI_TEST_SERVE=1"),
    pytest.mark.timeout(600),
]

PACKAGES = ["@mastra/client-js@1.59.0", "zod@4"]


@pytest.fixture
def script(request):
    folder = request.config.cache.mkdir("mastra-client")
    if not (folder / "package-lock.json").exists():
        flags = ["--silent", "--no-audit", "--ignore-scripts", "--legacy-peer-deps", "--prefix", folder]
        subprocess.run(["npm", "install", *flags, *PACKAGES], check=True)
    return shutil.copy(Path(__file__).with_name("mastra_client.mjs"), folder)


def model(request):
    if request.messages[-1]["role"] == "tool":
        return say("Started." if "job" in request.messages[1]["content"] else f"Got {request.last}")
    replies = {
        "hello": say("Hel", "lo."),
        "city": say('{"city": "Oslo"}'),
        "fail": refuse(400, "no such model"),
        "slowly": say("Well", 60),
        "use job": call("job", name="a"),
        "use echo": call("echo", text="x"),
        "use locate": call("locate"),
        "use risky twice": calls(("risky", {}), ("risky", {})),
    }
    return replies.get(request.last) or say(" Job done.")


def test_every_call(home, server, script):
    home.configure(script_tool("risky", "echo ran >> risky", "approval = true"), ["echo", "job", "risky"])
    server.script(model)
    served = Served(home)
    ran = subprocess.run(
        ["node", script, served.url, served.token, home.dir / "gate-a"],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    seen = json.loads(ran.stdout)

    assert (seen["agents"], seen["model"]) == (["main"], "m")
    assert (seen["stream"]["text"], server.requests[0].body["temperature"]) == ("Hello.", 0.5)
    assert seen["untilIdle"]["text"] == "Started. Job done."
    assert "background-task-completed" in seen["untilIdle"]["types"]
    assert seen["object"] == {"city": "Oslo"}
    assert seen["clientStream"] == seen["clientGenerate"] == "Got Paris"
    assert (seen["legacy"], seen["generateLegacy"]) == (["[x]", "Got [x]", "stop"], "Hello.")

    assert seen["asked"]["types"][-1] == seen["approved"]["types"][-1] == "tool-call-approval"
    assert "Once is enough" in seen["declined"]["text"] and (home.dir / "risky").read_text() == "ran\n"
    assert seen["queued"] and seen["sent"]
    home.wait_for_state("t5", "interrupted")
    home.wait_for_text("t6", "Hello.")

    assert (seen["updated"]["title"], seen["updated"]["metadata"]) == ("New", {"a": 1})
    assert seen["deleted"].startswith("404")
    assert [each["id"] for each in seen["threads"]["threads"]] == ["t5", "t1"] and seen["threads"]["hasMore"]
    assert [each["content"]["content"] for each in seen["messages"]["messages"]] == [
        "Hello.",
        "hello",
        "Hello.",
    ]
    assert (seen["tasks"]["total"], seen["task"]["status"]) == (1, "completed")

    assert seen["unknownOption"].startswith("400 scorers") and seen["noToken"].startswith("401")
    assert "no such model" in seen["failure"]
    assert sum(each.last == "fail" for each in server.requests) == 1  # the client repeats a call after a 5xx
    assert set(home.status()) <= {"t5", "t6"}  # what a program has read needs nobody
