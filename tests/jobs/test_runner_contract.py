"""What every runner owes the conversation. Each test runs on this machine, and again through Temporal."""

import json
import signal
from pathlib import Path

import pytest

from support.home import is_gone, script_tool, wait_for
from support.server import call, calls, say
from support.temporal import by_tool, gated_tool, runs

pytest_plugins = ["support.temporal"]

WAIT = ("run", "--until-idle", "--jsonl", "--thread", "t", "go")

FUNCTIONS = """
def deploy(app: str, ctx):
    ctx.write(f"resumed: {ctx.resumed}\\n")
    if not ctx.resumed:
        ctx.suspend({"question": "Which region?"})
    return {"to": ctx.resume_data, "by": ctx.request_context["user"], "app": app}

def huge():
    return "HEAD" + "x" * 3_000_000 + "TAIL"
"""


@pytest.fixture(params=["local", "temporal"])
def set_up(request, home):
    """Configures the home with tables in which RUNNER stands for the key that chooses the runner."""
    far = request.getfixturevalue("cluster") if request.param == "temporal" else None

    def configure(tables, tools=(), agent="", slots=10):
        (home.dir / "functions.py").write_text(FUNCTIONS)
        tables = tables.replace("RUNNER", 'runner = "far"' if far else "")
        home.configure(tables + (far.table() if far else ""), tools=tools, agent=agent)
        if far:
            far.worker("worker", "--concurrency", str(slots))

    return configure


def test_results_failures_timeouts_and_retries(set_up, home, server):
    job = "background = true\nRUNNER"
    tools = {
        "fine": ("printf 'caf\\303\\251 \\377'; echo aside >&2", job),
        "broken": ("echo once >> broken; echo no luck; exit 3", job),
        "flaky": ("echo try | tee -a tries; [ $(wc -l < tries) = 3 ]", f"max_retries = 5\n{job}"),
        "stuck": ("echo $$ > stuck; echo waiting; exec sleep 600", f'timeout = "1s"\n{job}'),
        "quick": ("echo at once", "RUNNER"),
    }
    set_up("".join(script_tool(name, *tool) for name, tool in tools.items()), tools)
    server.script(calls(*((name, {}) for name in tools)), say("Ok."))
    outcome = home.run(*WAIT)

    completed, failed = (by_tool(outcome, f"background-task-{end}") for end in ("completed", "failed"))
    assert {name: each["result"] for name, each in completed.items()} == {"fine": "café �", "flaky": "try\n"}
    assert {name: each["error"]["message"] for name, each in failed.items()} == {
        "broken": "exit code 3\nno luck",
        "stuck": "timed out after 1s\nwaiting",
    }
    assert by_tool(outcome, "tool-result")["quick"]["result"] == "at once\n"
    assert (home.dir / "broken").read_text() == "once\n" and is_gone(int((home.dir / "stuck").read_text()))
    events = [chunk["type"] for chunk in outcome.chunks if chunk["payload"].get("toolName") == "broken"]
    assert [each.removeprefix("background-task-") for each in events if each.startswith("background")] == [
        "started",
        "running",
        "output",
        "failed",
    ]
    flaky = completed["flaky"]
    assert by_tool(outcome, "background-task-running")["flaky"]["attempt"] == 3
    assert flaky["startedAt"] <= flaky["completedAt"]
    assert (home.data / "jobs" / flaky["taskId"] / "log").read_text() == "try\n" * 3
    assert server.requests[-1].text.count("no luck") == 1
    server.assert_each_request_extends_the_last()


def test_output_is_live_and_a_result_outlives_its_client(set_up, home, server):
    set_up(gated_tool("slow", 'background = true\nwake_on = "^began"\nRUNNER'), ["slow"])
    server.script(call("slow", name="a"), say("Ok."))
    running = home.start(*WAIT)
    wait_for(lambda: any("began a" in request.last for request in server.requests), "the wake-up")
    running.wait_for('"text":"began a\\n"')
    [job] = home.jobs()
    assert job["status"] == "running"
    running.signal(signal.SIGKILL)

    followers = [home.start("jobs", "logs", "-f", job["taskId"]) for _ in range(2)]
    for follower in followers:
        follower.wait_for("began a")
    home.open_gate("a")
    assert [follower.finish().out for follower in followers] == ["began a\nRESULT-a-END\n"] * 2
    home.run("attach")
    home.run("attach")
    thread = home.thread_file("t").read_text()
    assert (thread.count("RESULT-a-END"), thread.count('"status":"matched"'), len(runs(home, "a"))) == (
        1,
        1,
        1,
    )


def test_cancel_retry_and_interrupt_stop_and_start_the_processes(set_up, home, server):
    set_up(
        gated_tool("slow", "background = true\nmax_retries = 2\nRUNNER") + gated_tool("near", "RUNNER"),
        ["slow", "near"],
    )
    server.script(call("slow", name="a"), call("near", name="b"), say("Ok."))
    running = home.start(*WAIT)
    wait_for(lambda: runs(home, "a") and runs(home, "b"))
    outcome = running.signal(signal.SIGINT)
    assert outcome.code == 130
    wait_for(lambda: is_gone(runs(home, "b")[0][1]), "the foreground call stopped")

    [job], [(_, pid)] = outcome.end["pendingTaskIds"], runs(home, "a")
    assert not is_gone(pid)
    assert "is cancelled" in home.run("jobs", "cancel", job).err
    assert is_gone(pid)
    home.open_gate("a")
    again = home.run("jobs", "retry", job).out.strip()
    tasks = home.run("attach", "--jsonl").end["tasks"]
    assert {task["id"]: task["status"] for task in tasks} == {job: "cancelled", again: "completed"}
    assert len(runs(home, "a")) == 2


def test_a_function_suspends_and_resumes(set_up, home, server):
    set_up(
        '[tools.deploy]\nfunction = "functions.py:deploy"\nbackground = true\nRUNNER\n',
        ["deploy"],
        'request_context.user = "ada"',
    )
    server.script(call("deploy", app="shop"), say("Ok."))
    outcome = home.run(*WAIT, code=4)
    [suspended] = outcome.payloads("background-task-suspended")
    assert suspended["suspendData"] == {"question": "Which region?"}
    assert outcome.payloads("background-task-output")[0]["payload"]["text"] == "resumed: False\n"

    home.run("jobs", "resume", suspended["taskId"], '"north"')
    home.run("attach")
    assert '{"to":"north","by":"ada","app":"shop"}' in server.requests[-1].last
    log = home.data / "jobs" / suspended["taskId"] / "log"
    assert log.read_text() == "resumed: False\nresumed: True\n"


def test_what_is_too_large_is_cut_and_says_where_the_whole_is(set_up, home, server):
    tables = '[tools.huge]\nfunction = "functions.py:huge"\nRUNNER\n'
    set_up(tables + script_tool("long", "seq 500000", "RUNNER"), ["huge", "long"])
    server.script(calls(("huge", {}), ("long", {})), say("Ok."))
    results = {name: each["result"] for name, each in by_tool(home.run(*WAIT), "tool-result").items()}

    wholes = {"huge": f"HEAD{'x' * 3_000_000}TAIL", "long": "".join(f"{n + 1}\n" for n in range(500_000))}
    for name, whole in wholes.items():
        head, _, rest = results[name].partition("\n[… ")
        note, _, tail = rest.partition(" …]\n")
        assert (head, tail) == (whole[:16_000], whole[-16_000:])
        assert Path(note[note.index("/") :]).read_text() == whole


def test_a_sub_agent_uses_tools_asks_for_approval_and_counts_its_tokens(set_up, home, server):
    helper = '[agents.helper]\ninstructions = "HELPER"\ntools = ["risky"]\nbackground = true\nRUNNER\n'
    # With one slot, a worker would wait for ever if its sub-agent sent this tool through the server.
    set_up(
        helper + script_tool("risky", "echo RAN", "approval = true\nRUNNER"),
        agent='agents = ["helper"]',
        slots=1,
    )

    def reply(request):
        answered = len(request.messages) > 2
        if request.messages[0]["content"] == "HELPER":
            return say(f"It said {request.last.strip()}.") if answered else call("risky")
        return say("Ok.") if answered else call("agent-helper", prompt="Try it")

    server.script(reply)
    outcome = home.run(*WAIT, code=4)
    [suspended] = outcome.payloads("background-task-suspended")
    assert suspended["suspendData"]["approval"]["toolName"] == "risky"
    assert "tool-call" in [each["payload"]["type"] for each in outcome.payloads("background-task-output")]

    home.run("jobs", "resume", suspended["taskId"], "--approve")
    end = json.loads(home.run("attach", "--json").out)
    assert "It said RAN." in server.requests[-1].last
    assert end["usage"]["totalTokens"] == 3 * 15  # the helper's two requests, and the follow-up
