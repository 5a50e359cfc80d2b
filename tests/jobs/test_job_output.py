"""What becomes of a job's output: what the model gets, what wakes it, and what is left running."""

import json
import random
import sys
import time

import pytest

from agentcli.config.tools import wake_pattern
from agentcli.core.clipping import SIDE, Excerpt, clip, clip_result
from agentcli.core.plain_text import plain
from agentcli.jobs.matching import SEARCHED, OutputMatcher
from agentcli.jobs.store import JobStore

from support.home import REPOSITORY, Running, is_gone, script_tool, wait_for, with_few_resources
from support.server import call, calls, say
from support.temporal import by_tool

SERVER = "(until [ -e gate-a ]; do sleep 0.1; done; echo SERVING; exec sleep 600)"


def test_what_the_model_gets_of_failures_progress_lines_and_odd_results(home, server):
    (home.dir / "f.py").write_text(
        "def nan(): return {'x': float('nan'), 'y': [float('-inf')]}\n"
        "def loud(): raise ValueError('x' * 1_000_000)\n"
        "def circle(): return (lambda items: items.append(items) or items)([])\n"
    )
    frames = r"for n in $(seq 900); do printf '\r\033[32m%s/900\033[0m\033[K' $n; done; echo"
    tables = script_tool(
        "fails", "seq -f 'main.c:%g: error: something is wrong with this line' 150 >&2; exit 1"
    )
    tables += script_tool("floods", "seq 100000; exit 2") + script_tool("draws", frames, "background = true")
    tables += "".join(f'[tools.{name}]\nfunction = "f.py:{name}"\n' for name in ("nan", "loud", "circle"))
    names = ["fails", "floods", "draws", "nan", "loud", "circle"]
    home.configure(tables, names)
    server.script(calls(*((name, {}) for name in names)), say("Ok."))
    outcome = home.run("run", "--until-idle", "--jsonl", "go")

    errors = {name: each["error"]["message"] for name, each in by_tool(outcome, "tool-error").items()}
    assert errors["fails"].startswith("exit code 1\nmain.c:1: ") and errors["fails"].count("error") == 150
    assert errors["floods"].startswith("exit code 2\n1\n2\n") and errors["floods"].endswith("\n100000")
    assert all(2 * SIDE < len(errors[name]) < 2 * SIDE + 500 for name in ("floods", "loud"))
    drawn = by_tool(outcome, "background-task-completed")["draws"]
    assert drawn["result"] == "900/900\n"
    assert (home.data / "jobs" / drawn["taskId"] / "log").read_bytes().count(b"\x1b[32m") == 900
    results = by_tool(outcome, "tool-result")
    assert (results["nan"]["result"], results["circle"]["result"]) == ({"x": None, "y": [None]}, "[[...]]")


@pytest.mark.parametrize(("redirection", "flag"), [("", "-y"), ("> own.log 2>&1", "-y"), ("", "--auto")])
def test_what_a_shell_line_leaves_running_becomes_a_job(home, server, redirection, flag):
    (work := home.dir / "work").mkdir()
    home.configure(tools=["shell"])
    server.script(call("shell", command=f"{SERVER} {redirection} & echo started"), say("Ok."))
    if home.run("run", flag, "--until-idle", "go", cwd=work, code=None).code == 4:
        pytest.skip("there is no sandbox here")
    [job] = home.run("jobs", "list", "--jsonl").chunks
    assert server.requests[-1].last.startswith("started\n") and job["taskId"] in server.requests[-1].last
    (work / "gate-a").touch()
    log = work / "own.log" if redirection else home.data / "jobs" / job["taskId"] / "log"
    wait_for(lambda: log.read_text() == "SERVING\n")
    [process] = wait_for(lambda: [each for each in home.processes("sleep 600") if each.name() == "sleep"])
    assert "is cancelled" in home.run("jobs", "cancel", job["taskId"]).err and is_gone(process.pid)


def test_the_model_hears_when_what_was_left_running_exits(home, server):
    script = "(until [ -e gate-a ]; do sleep 0.1; done; echo CRASHED) & exit 3"
    home.configure(script_tool("tool", script), ["tool"])
    server.script(call("tool"), say("Ok."))
    home.run("run", "go")
    assert "exit code 3\n[It left processes running" in server.requests[-1].last
    home.open_gate("a")
    wait_for(lambda: not home.processes())
    home.run("attach")
    assert "have exited.\nCRASHED" in server.requests[-1].last


def test_a_slow_pattern_harms_no_other_job_and_a_prompt_matches(home, server):
    slow = "background = true\nwake_on = '^(a|a)+$|^(\\w+\\s?)+: error'\ntimeout = '1s'"
    tables = script_tool("slow", f"yes {'a' * 63}!", slow)
    prompt = "printf 'Password: '; until [ -e gate-a ]; do sleep 0.1; done"
    home.configure(
        tables + script_tool("asks", prompt, "background = true\nwake_on = 'word: $'"), ["slow", "asks"]
    )
    server.script(calls(("slow", {}), ("asks", {})), say("Ok."))
    running = home.start("run", "--until-idle", "go")
    wait_for(lambda: server.requests and "Password:" in server.requests[-1].text)
    home.open_gate("a")
    assert running.finish().code == 0
    assert "too slow" in server.requests[-1].text and "timed out after 1s" in server.requests[-1].text


def matched(root, pattern, *pieces):
    """What a thread is sent when a job prints these pieces. None stands for a pause."""
    [job] = JobStore(REPOSITORY / "tests" / "fixtures" / "format-1").all()
    job.wake_on, store = pattern, JobStore(root)
    matcher, inbox, texts = OutputMatcher(store, job), store.inbox(job.thread_id), []
    for piece in pieces:
        time.sleep(0.31) if piece is None else matcher.feed(piece)
        matcher.flush(at_once=True)
        texts += map(inbox.read, inbox.pending())
        inbox.discard(inbox.pending())
    return "\n".join(texts)


@pytest.mark.parametrize(
    ("pattern", "pieces", "expected"),
    [
        ("^ERROR$", [b"ok\n\x1b[31mER", b"ROR\x1b[0m\r\n"], "ERROR"),
        ("^ERR$", [b"ERR", b"OR\n"], ""),
        ("y/n", [b"Go on? y/n ", None, b"y\n"], "Go on? y/n "),
        ("END", [b"x" * (SEARCHED - 3), b"END\n"], "x" * 750 + "END"),
        ("END|next", [b"x" * SEARCHED] * 100 + [b"END\nnext\n"], "next"),
        ("x", [b"x\n" * 20], "\n".join("x" * 20)),
        ("x", [b"x\n" * 2000], "x\n" * 20 + "[and 1,980 more matching lines]"),
        ("(", [b"(\n"], "[The wake pattern cannot be compiled, so no line will match.]"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_matching(tmp_path, pattern, pieces, expected):
    assert matched(tmp_path, pattern, *pieces) == expected


@pytest.mark.parametrize(
    "pattern",
    ["(", "a|" * 5_001, "-" * 501, "a{1000000}", "(a{1000}){1000}", "(" * 30 + "a" + ")+" * 30],
    ids=len,
)
def test_a_pattern_that_would_be_costly_to_compile_is_refused(pattern):
    with pytest.raises(ValueError, match=r"regular expression|at most|repeats too much"):
        wake_pattern(pattern)


@pytest.mark.parametrize(
    "pattern",
    ["ERROR 123|" * 1_000, "-" * 500, r"(\d{1,3}\.){3}\d+ [0-9a-f]{40} (\w+/)+(ERROR|WARN)+"],
    ids=len,
)
def test_ordinary_patterns_are_taken(pattern):
    assert wake_pattern(pattern) == pattern


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (b"a\r\nb\r\n", b"a\r\nb\r\n"),
        (b"10%\r20%\rdone\r", b"done"),
        (b"\x1b]0;title\x07\x1b[1;31mred\x1b[0m\n", b"red\n"),
        (b"a 1\nb 1\n\x1b[2Aa 2\nb 2\n", b"a 2\nb 2\n"),
        (b"wait\x1b[2K\x1b[1Gdone\n", b"done\n"),
    ],
)
def test_plain_text(printed, shown):
    assert plain(printed) == shown


def test_an_excerpt_is_the_same_however_the_output_arrives(tmp_path):
    chance = random.Random(1)
    words = ["line é😀\n", "\x1b[31mred\x1b[0m", "50%\r", "\r\n", "x" * 300]
    data = "".join(chance.choices(words, k=20_000)).encode()
    excerpt, offset = Excerpt(), 0
    while offset < len(data):
        excerpt.add(data[offset : (offset := offset + chance.randrange(1, 9000))])
    assert excerpt.text(tmp_path / "log") == clip(plain(data).decode(), tmp_path / "log")


def test_clipping_is_done_once(tmp_path):
    assert clip_result(small := {"a": "x" * 32_000}) is small
    clipped = clip_result(large := ["é" * 1_000_000], tmp_path / "whole")
    assert clip(clipped) is clipped and json.loads((tmp_path / "whole").read_text()) == large


def test_more_jobs_than_open_files_allow_are_queued_and_all_run(home, server):
    home.configure("[jobs]\nglobal_concurrency = 100\nper_agent_concurrency = 100", agent="max_turns = 200")
    server.script(calls(*(("job", {"name": "a"}) for _ in range(70))), say("Ok."))
    running = home.start("run", "--until-idle", "--jsonl", "go", preexec_fn=with_few_resources)
    running.wait_for_turns(1)
    listed = home.run("jobs", "list").out
    home.open_gate("a")
    outcome = running.finish()
    queued = sum(each.get("queued", False) for each in outcome.payloads("background-task-started"))
    assert 0 < queued == listed.count(" queued ") < 70
    assert [task["status"] for task in outcome.end["tasks"]] == ["completed"] * 70


def test_jobs_in_the_callers_process_share_their_open_files(home, server):
    program = """
import asyncio
from agentcli import Agent, tool

@tool(background=True)
async def quick():
    return "DONE"

async def main():
    await Agent("mock/m", tools=[quick]).stream("go", thread="t", until_idle=True).turns

asyncio.run(main())
"""
    server.script(calls(*[("quick", {})] * 200), say("Ok."))
    outcome = Running(home, [sys.executable, "-c", program], preexec_fn=with_few_resources).finish()
    assert (outcome.code, server.requests[-1].text.count("DONE")) == (0, 200), outcome.err
