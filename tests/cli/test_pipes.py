"""Stdin, stdout and exit codes, as a shell script meets them."""

import json
import signal
import subprocess

import pytest

from support.home import wait_for
from support.server import call, delta, refuse, say


def test_stdout_carries_only_the_answers(home, server):
    server.script(say(delta(reasoning="Hm."), "Looking.", *call("echo", text="x").body[:-1]), say("**Done**"))
    outcome = home.run("run", "go")
    assert (outcome.out, outcome.err) == ("Looking.\n\n**Done**\n", "")


def test_final_prints_the_last_turn_alone(home, server):
    home.open_gate("a")
    server.script(
        call("job", name="a"), say("Started.", lambda: home.wait_for_jobs("completed")), say("Done.")
    )
    outcome = home.run("run", "--until-idle", "--final", "-q", "go")
    assert (outcome.out, outcome.err) == ("Done.\n", "")


def test_piped_input_is_added_to_the_prompt(home, server):
    home.run("run", "sum", "up", stdin=b"\xef\xbb\xbfone\r\ntwo\r\n")
    home.run("run", stdin="alone " * 50_000)
    home.run("run", "-c", "--no-stdin", "just this", stdin="")
    assert [request.last for request in server.requests] == [
        "sum up\n\none\ntwo\n",
        "alone " * 50_000,
        "just this",
    ]
    assert server.requests[2].messages[1]["content"] == "alone " * 50_000


def test_a_silent_stdin_is_named_and_waited_for(home, server):
    assert home.start("run", "--timeout", "10ms", "go", stdin=subprocess.PIPE).process.wait(30) == 124
    running = home.start("run", "go", stdin=subprocess.PIPE)
    wait_for(lambda: "--no-stdin" in running.err)
    assert running.finish(b"late").code == 0
    assert server.requests[0].last == "go\n\nlate"


@pytest.mark.parametrize(
    ("args", "stdin", "expected"),
    [
        ([], "", "there is no prompt"),
        (["go"], b"\xff\xfe", "stdin is not UTF-8"),
        (["--untl-idle", "go"], "", "--until-idle"),
        (["--max-steps", "0", "go"], "", "--max-steps: should be greater than 0"),
        (["--final", "go"], "", "cannot be combined"),
        (["--tool-choice", "ecko", "go"], "", "did you mean 'echo'?"),
    ],
)
def test_bad_usage_exits_2_and_still_ends_the_jsonl(home, args, stdin, expected):
    outcome = home.run("run", "--jsonl", *args, stdin=stdin, code=2)
    assert expected in outcome.err
    assert (outcome.end["reason"], outcome.end["exitCode"]) == ("usage", 2)


def test_a_provider_failure_exits_1(home, server):
    server.script(refuse(400, "no thanks"))
    outcome = home.run("run", "--jsonl", "go", code=1)
    assert outcome.types[-2:] == ["error", "run-end"]
    assert outcome.err.count("no thanks") == 1


def test_jsonl_survives_odd_characters(home, server):
    server.script(say("a\u2028b\x85", b'data: {"choices":[{"delta":{"content":"\\ud83d"}}]}\n\n'))
    lines = home.run("run", "--jsonl", "go").out.splitlines()
    assert json.loads(lines[-1])["payload"]["text"].startswith("a\u2028b\x85")
    home.run("run", "-c", "again")


def test_a_closed_pipe_exits_141_quietly(home, server):
    server.script(say(*["line\n", 0.02] * 1000))
    running = home.start("run", "--thread", "t", "go", stdout=subprocess.PIPE)
    assert running.process.stdout.readline() == b"line\n"
    running.process.stdout.close()
    assert (running.process.wait(30), running.err) == (141, "")
    assert '"finish":"aborted"' in home.thread_file("t").read_text()


def test_a_reader_that_stops_reading_holds_up_neither_storage_nor_signals(home, server):
    server.script(say(*["x" * 1000] * 500, "END"))
    running = home.start("run", "--thread", "t", "go", stdout=subprocess.PIPE)
    wait_for(lambda: home.thread_file("t").exists() and 'END"}]' in home.thread_file("t").read_text())
    running.process.send_signal(signal.SIGTERM)
    assert running.process.wait(30) == 143
    running.process.stdout.close()


def test_a_piped_one_shot_imports_nothing_heavy(home):
    home.configure(tools=["grep", "shell"])
    home.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.split("|")[-1].strip().split(".")[0] for line in home.run("run", "go").err.splitlines()}
    assert "httpx" in imported
    assert not imported & {
        "prompt_toolkit",
        "rich",
        "markdown_it",
        "pygments",
        "jsonschema",
        "psutil",
        "regex",
        "sqlite3",
    }


# As on a busy machine, the thread that sends a dropped signal again does so before its `start` has returned.
SLOW_START = """
import threading, time
def start(timer):
    del threading.Timer.start
    timer.start()
    time.sleep(0.2)
threading.Timer.start = start
"""


@pytest.mark.parametrize(
    "trap",
    ["type('A', (), {'a': Trap()})", "Trap()", f"{SLOW_START}Trap()"],
    ids=["wrapped", "dropped", "dropped twice"],
)
def test_term_during_start_up_is_143_wherever_it_lands(home, server, trap):
    """Python wraps an exception from `__set_name__`, and drops one from `__del__`. Imports run both."""
    method = "__del__" if trap.endswith("Trap()") else "__set_name__"
    (home.dir / "hook.py").write_text(
        f"import signal\nclass Trap:\n    def {method}(*_):\n        signal.raise_signal(15)\n{trap}\n"
        "def check(call):\n    pass\n"
    )
    server.script(say(600))
    home.configure(agent='hooks.before_tool_call = "hook.py:check"')
    assert home.run("run", "--jsonl", "go", code=143).end["reason"] == "aborted"


@pytest.mark.parametrize(
    ("agent", "flags", "out", "err"),
    [
        ('extends = "default"', [], "Fix the parser\n", "Let me look.\n"),
        ('extends = "default"', ["-q"], "Fix the parser\n", ""),
        ("", ["--final"], "Fix the parser\n", ""),
        ("", [], "Let me look.\n\nFix the parser\n", ""),
    ],
)
def test_talk_between_calls_stays_out_of_the_answer(home, server, agent, flags, out, err):
    home.configure(agent=agent)
    looking = call("echo", text="a")
    looking.body.insert(0, delta(content="Let me look."))
    server.script(looking, say("Fix the ", "parser"))
    outcome = home.run("run", *flags, "commit message", stdin="a diff")
    assert (outcome.out, outcome.err) == (out, err)
