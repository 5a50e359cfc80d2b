"""HTTP providers as the installed command shows them."""

import json
import os
from pathlib import Path

import pytest

from support.model import KEY, PDF, PNG
from support.protocols import APIS, answer
from support.server import DONE, Reply, delta, refuse, response, say

# Recordings are not part of the project. Each is a pair of files, API/NAME.sse and API/NAME.expected.json.
WIRE_DIR = os.environ.get("AGENTCLI_WIRE_DIR")
RECORDINGS = sorted(Path(WIRE_DIR).glob("*/*.sse")) if WIRE_DIR else []
CUT_SHORT = dict.fromkeys(["length", "max_tokens", "incomplete", "pause_turn"], "length")
CUT_SHORT |= dict.fromkeys(["content_filter", "refusal", "safety"], "content-filter")


def provider_table(server, name, api):
    return f'[providers.{name}]\napi = "{api}"\nbase_url = "{server.url}"\n'


def test_a_retry_goes_to_stderr_and_a_pipe_loads_no_terminal_library(home, server):
    server.script(refuse(429, "Busy", retry_after="0"), say("Hello."))
    home.env["PYTHONPROFILEIMPORTTIME"] = "1"
    outcome = home.run("run", "Hi", "-m", "org/m", "--base-url", server.url)
    assert outcome.out.strip() == "Hello."
    assert "Busy (retry 1 of 2" in outcome.err
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert imported & {"httpx", "truststore", "pygments", "rich.markdown"} == {"httpx"}


def test_a_refused_key_is_neither_shown_nor_stored(home, server):
    server.script(refuse(401, f"Incorrect key: {KEY}"))
    home.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": server.url}
    outcome = home.run("run", "Hi", "-m", "openai/m", "--jsonl", code=1)
    assert "Check the key in OPENAI_API_KEY" in outcome.payloads("error")[0]["error"]["message"]
    stored = "".join(path.read_text() for path in home.data.rglob("*") if path.is_file())
    assert KEY not in outcome.out + outcome.err + stored


def test_a_cut_stream_fails_and_its_thread_goes_on(home, server):
    half_a_call = {"index": 0, "id": "1", "function": {"name": "echo", "arguments": '{"te'}}
    lone_surrogate = b'data: {"choices": [{"delta": {"content": "Half \\ud83d"}}]}\n\n'
    server.script(Reply([lone_surrogate, delta(tool_calls=[half_a_call])]), say("Whole."))
    outcome = home.run("run", "Hi", "--thread", "t", code=1)
    assert "Half" in outcome.out
    assert "before the answer was complete" in outcome.err
    assert home.run("run", "Go on", "--thread", "t").out.strip() == "Whole."
    assert "Half" in server.requests[1].text


def test_signatures_come_back_in_the_next_step(home, server):
    details = [{"type": "reasoning.text", "text": "Hm.", "signature": "S"}]
    function = {"name": "echo", "arguments": '{"text": "x"}'}
    call = {"index": 0, "id": "1", "function": function, "extra_content": {"signature": "T"}}
    server.script(Reply([delta(reasoning_details=details), delta(tool_calls=[call]), DONE]), say("Done."))
    home.run("run", "Hi")
    replayed = server.requests[1].messages[-2]
    assert replayed["reasoning_details"] == details
    assert replayed["tool_calls"][0]["extra_content"] == {"signature": "T"}


def test_one_thread_with_jobs_and_attachments_moves_through_every_protocol(home, server):
    prices = "[providers.anthropic.prices]\nm = { input = 1_000_000, output = 2_000_000 }"
    home.configure("".join(provider_table(server, api, api) for api in APIS) + prices)
    home.open_gate(*APIS)
    originals = {"notes.txt": b"Remember 42.\r\n", PNG.name: PNG.content, PDF.name: PDF.content}
    for name, content in originals.items():
        (home.dir / name).write_bytes(content)
    files = [word for name in originals for word in ("-f", name)]
    for api in APIS:
        both = [("job", {"name": api}), ("echo", {"text": "x"})]
        server.script(answer("On it.", thought=f"Thought of {api}.", calls=both), answer("Done."))
        end = home.run("run", "Go", *files, "-m", f"{api}/m", "--thread", "t", "--until-idle", "--jsonl").end
        steps = sum(request.api == api for request in server.requests)
        assert end["usage"].get("cost") == (steps * 20 if api == "anthropic" else None)
        for name in files[1::2]:
            (home.dir / name).unlink()
        files = []
        last = server.requests[-1].text
        assert all(last.count(f"RESULT-{done}-END") == 1 for done in APIS[: APIS.index(api) + 1])
        assert all(kept in last for kept in ("Remember 42.", PNG.data, PDF.data))
        assert not any(f"Thought of {other}." in last for other in APIS if other != api)


def test_a_bad_attachment_stops_the_run_before_any_request(home, server):
    (home.dir / "program").write_bytes(b"\x7fELF\0")
    assert "program is not UTF-8 text, a PDF" in home.run("run", "Hi", "-f", "program", code=2).err
    assert server.requests == []


def test_a_fallback_answers_under_its_own_name_with_a_key_from_a_command(home, server):
    (home.dir / "vault").write_text(f"{KEY}\nnotes\n")
    spare = provider_table(server, "spare", "anthropic") + 'api_key_command = ["cat", "vault"]'
    home.configure(spare, agent='fallback_models = ["spare/m"]')
    server.script(refuse(503, "Down"), answer("Here."))
    outcome = home.run("run", "Hi", "--thread", "t", "--max-retries", "0")
    assert outcome.out.strip() == "Here."
    assert "mock/m answered HTTP 503: Down (falling back to spare/m)" in outcome.err
    assert [request.headers.get("x-api-key") for request in server.requests] == [None, KEY]
    stored = home.thread_file("t").read_text()
    assert '"model":"spare/m"' in stored
    assert KEY not in stored + outcome.err


def test_models_asks_every_provider_in_use_and_reports_those_that_fail(home, server):
    home.configure(provider_table(server, "locked", "anthropic"))
    listing = response(200, {"data": [{"id": "b", "context_length": 8192}, {"id": "a"}]})
    server.script(lambda request: refuse(401, "Who?") if "anthropic-version" in request.headers else listing)
    outcome = home.run("models", code=1)
    assert outcome.out.split() == ["MODEL", "CONTEXT", "mock/a", "-", "mock/b", "8,192"]
    assert "locked answered HTTP 401: Who?" in outcome.err
    assert [line["id"] for line in home.run("models", "--base-url", server.url, "--jsonl").chunks] == [
        "a",
        "b",
    ]


@pytest.mark.skipif(not WIRE_DIR, reason="AGENTCLI_WIRE_DIR names no folder of recorded streams")
@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_recorded_streams(home, server, recording):
    expected = json.loads(recording.with_suffix(".expected.json").read_text())
    if recording.parent.name == "anthropic":  # its signatures are the real Claude's, and not the script's
        server.lenient = True
    server.script(Reply([recording.read_bytes()]), answer("Done."))
    home.configure(provider_table(server, "recorded", recording.parent.name))
    outcome = home.run("run", "Hi", "-m", "recorded/m", "--jsonl", "--max-retries", "0", code=None)
    first_step = outcome.chunks[: outcome.types.index("error" if expected["error"] else "step-finish") + 1]

    def payloads(chunk_type):
        return [chunk["payload"] for chunk in first_step if chunk["type"] == chunk_type]

    for kind in ("text", "reasoning"):
        assert "".join(payload["text"] for payload in payloads(f"{kind}-delta")) == expected[kind]
    calls = [{"name": call["toolName"], "args": call["args"]} for call in payloads("tool-call")]
    assert calls == expected["tool_calls"]
    last = first_step[-1]["payload"]
    usual = "tool-calls" if calls else "stop"
    reason = "error" if expected["error"] else CUT_SHORT.get(str(expected["finish_reason"]).lower(), usual)
    assert outcome.code == {"error": 1, usual: 0}.get(reason, 3)
    if expected["error"]:
        assert expected["error"] in last["error"]["message"]
    else:
        usage = last["output"]["usage"]
        assert usage["inputTokens"] == expected["input_tokens"]
        assert usage["outputTokens"] == expected["output_tokens"]
        assert last["stepResult"]["reason"] == reason
