"""The calls of a step keep their order, and a call that keeps failing ends the run."""

import pytest

from agentcli.core.messages import Message, ToolCall, ToolResult
from agentcli.loop.repeats import RepeatedFailures

from support.project import Checkout
from support.sandbox import shell
from support.server import call, calls, say


def test_calls_behind_one_that_became_a_job_do_not_run(home, server):
    checkout = Checkout(home)
    checkout.configure('[jobs]\nauto_after = "0.3s"\n')
    checkout.write({"out": "OLD"})

    def release(_):
        checkout.write({"gate": ""})
        return say("Waiting.")

    slow = shell("until [ -e gate ]; do sleep 0.1; done; echo NEW > out")
    later = (
        shell("cat out; touch ran"),
        ("read_file", {"path": "out"}),
        ("write_file", {"path": "ran", "content": ""}),
    )
    server.script(calls(slow, *later), release, say("Done."))
    checkout.run("run", "-y", "--until-idle", "go")
    _, *results = server.requests[1].tool_results
    assert len(results) == 3 and all("Not run: an earlier call" in each for each in results)
    assert not (checkout.dir / "ran").exists() and checkout.read("out") == "NEW\n"


def test_nothing_waits_for_a_call_that_the_model_defers(home, server):
    checkout = Checkout(home)
    waiting = shell("until [ -e gate ]; do sleep 0.1; done", _background={"disposition": "deferred"})
    server.script(calls(waiting, shell("touch gate")), say("Done."))
    checkout.run("run", "-y", "--until-idle", "go")
    assert "Not run" not in server.requests[-1].text


def test_the_same_failing_call_is_pointed_out_and_then_ends_the_run(home, server):
    server.script(lambda _: call("shell", command="echo failed in 0.$RANDOM; false"))
    outcome = Checkout(home).run("run", "-y", "go", code=3)
    assert ["in the same way" in each.last for each in server.requests] == [False] * 3 + [True] * 3
    assert "the same call of shell failed 6 times" in outcome.err


@pytest.mark.parametrize(
    ("step", "is_stopped"),
    [
        (lambda n: [("pytest", f"1 failed in {n}.2s", True)], True),
        (lambda n: [("a" if n % 2 else "b", "no", True)], True),
        (lambda n: [("cat a", "same", False), ("pytest", "no", True)], True),
        (lambda n: [("pytest", "no", True)] * (10 if n == 0 else 0), False),
        (lambda n: [(f"fix {n}", "", False), ("pytest", "no", True)], False),
        (lambda n: [("gh pr checks", f"{n} of 20 done", True)], False),
        (lambda n: [("sleep 30; curl -f localhost", "refused", True)], False),
        (lambda n: [("sleep 30", "", False), ("curl -f localhost", "refused", True)], False),
        (lambda n: [("git status", "clean", False)], False),
    ],
)
def test_what_counts_as_a_loop(step, is_stopped):
    repeats = RepeatedFailures()
    for number in range(14):
        rows = list(enumerate(step(number)))
        made = [ToolCall(str(at), "shell", {"command": command}) for at, (command, _, _) in rows]
        repeats.count(made, [Message("tool", [ToolResult(str(at), "shell", *row[1:])]) for at, row in rows])
    assert bool(repeats.limit) == is_stopped
