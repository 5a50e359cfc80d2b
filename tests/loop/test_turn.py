"""Steps and tool calls within one turn."""

import re
import signal
from pathlib import Path

import pytest

from support.home import script_tool, wait_for
from support.server import Reply, call, calls, delta, ending, say


def test_calls_of_one_step_run_concurrently(home, server):
    meet = "touch {0}; until [ -e {1} ]; do sleep 0.1; done; echo {0}"
    home.configure(
        script_tool("a", meet.format("a", "b")) + script_tool("b", meet.format("b", "a")), tools="ab"
    )
    server.script(calls(("a", {}), ("b", {})), say("Ok."))
    home.run("run", "go")
    assert sorted(server.requests[1].tool_results) == ["a\n", "b\n"]
    assert home.jobs() == []


def test_every_bad_call_goes_back_to_the_model(home, server):
    absent = '[tools.absent]\ncommand = ["no-such-program"]\n'
    home.configure(
        absent + script_tool("fails", "echo why; exit 3"), tools=["echo", "job", "fails", "absent"]
    )
    cases = {
        "did you mean 'echo'": ("ecko", {}),
        "'text' is a required property": ("echo", {}),
        "name: 5 is not of type 'string'": ("job", {"name": 5}),
        "'extra' was unexpected": ("echo", {"text": "a", "extra": 1}),
        "not a JSON object: {oops": ("echo", "{oops"),
        "not a JSON object: [[[[": ("echo", "[" * 100_000),
        'not a JSON object: {"text": NaN}': ("echo", '{"text": NaN}'),
        "take it for an option": ("echo", {"text": "--help"}),
        "NUL": ("echo", {"text": "a\0b"}),
        "exit code 3\nwhy": ("fails", ""),
        "no-such-program: No such file": ("absent", {}),
    }
    server.script(calls(*cases.values()), say("Sorry."))
    outcome = home.run("run", "--jsonl", "go")
    errors = {each["toolCallId"]: each["error"]["message"] for each in outcome.payloads("tool-error")}
    for expected, made in zip(cases, outcome.payloads("tool-call"), strict=True):
        assert expected in errors[made["toolCallId"]]
        assert any(expected in result for result in server.requests[1].tool_results)
    assert not (home.dir / "ran").exists()


def test_arguments_stay_text(home, server):
    show = """
[tools.show]
command = ["sh", "-c", 'printf "%s|" "$@"; cat', "sh", "{a}", "x={b}", "{n}", "{other}", "--", "{c}"]
parameters.a = { type = "string" }
parameters.b = { type = "string", default = "dflt" }
parameters.c = { type = "string" }
parameters.n = { type = "integer" }
"""
    home.configure(show, tools=["show"])
    server.script(call("show", a="$(touch pwned); {b} 'é'", c="-rf", n=-3.0), say("Ok."))
    home.run("run", "go")
    argv, _, stdin = server.requests[1].tool_results[0].rpartition("|")
    assert argv.split("|") == ["$(touch pwned); {b} 'é'", "x=dflt", "-3", "{other}", "--", "-rf"]
    assert '"b":"dflt"' in stdin
    assert server.requests[0].body["tools"][0]["function"]["parameters"]["required"] == ["a", "c", "n"]


def test_a_huge_output_reaches_the_model_as_head_and_tail(home, server):
    home.configure(script_tool("loud", "seq 200000"), tools=["loud"])
    server.script(call("loud"), say("Ok."))
    home.run("run", "go")
    [result] = server.requests[1].tool_results
    assert result.startswith("1\n2\n") and result.endswith("199999\n200000\n") and len(result) < 40_000
    log = Path(re.search(r"the full log is (\S+)", result)[1])
    assert log.read_text().split() == [str(number) for number in range(1, 200001)]


def test_provider_keys_reach_only_the_tools_that_name_them(home, server):
    show = 'echo "$OPENAI_API_KEY,$LAB_KEY,$PLAIN"'
    lab = '[providers.lab]\nbase_url = "http://127.0.0.1:1"\napi_key_env = "LAB_KEY"\n'
    tools = script_tool("a", show) + script_tool(
        "b", f"{show} | cut -c1-4", 'pass_env = ["LAB_KEY"]\nbackground = true'
    )
    home.configure(lab + tools, tools="ab")
    home.env |= {"OPENAI_API_KEY": "sk-secret-one", "LAB_KEY": "lab-secret-two", "PLAIN": "seen"}
    server.script(call("a"), call("b"), say("Ok."))
    home.run("run", "--until-idle", "go")
    assert server.requests[1].tool_results == [",,seen\n"]
    assert "\n,lab\n" in server.requests[-1].last
    assert b"-secret-" not in home.stored()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_foreground_tool_is_stopped_and_answered(home, server, number):
    home.configure(script_tool("slow", "touch began; sleep 600"), tools=["slow"])
    server.script(call("slow"), say("Ok."))
    running = home.start("run", "go")
    wait_for((home.dir / "began").exists)
    running.signal(number)
    wait_for(lambda: not home.processes(), "the tool end")
    home.run("run", "-c", "again")
    assert "interrupted" in server.requests[1].tool_results[0]


def test_the_step_limit_exits_3(home, server):
    server.script(lambda _: call("echo", text="again"))
    outcome = home.run("run", "--max-steps", "2", "--json", "go", code=3)
    assert outcome.chunks[0]["reason"] == "incomplete" and "--max-steps" in outcome.err
    assert len(server.requests) == 2


@pytest.mark.parametrize("finish", ["length", "content_filter"])
def test_a_cut_answer_exits_3_and_its_calls_never_run(home, server, finish):
    server.script(say("Part", *call("job", name="a").body[:-1], finish=finish), say("Ok."))
    assert home.run("run", "go", code=3).out == "Part\n"
    assert home.jobs() == []
    home.run("run", "-c", "go on")
    assert server.requests[1].messages[-2] == {"role": "assistant", "content": "Part"}


def test_an_empty_answer_is_asked_for_once_more_and_then_exits_3(home, server):
    server.script(say(), say("Now."))
    outcome = home.run("run", "go")
    assert outcome.out == "Now.\n" and "empty answer" in outcome.err and len(server.requests) == 2
    server.script(Reply([delta(reasoning_content="Hm."), ending()]))
    assert "empty answer twice" in home.run("run", "go", code=3).err and len(server.requests) == 4
    server.script(call("echo", text="a"), say())
    assert "empty answer" in home.run("run", "go").err
