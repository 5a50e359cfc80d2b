"""Retries, and errors that say what happened and what to do."""

import json
import socket
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from agentcli.core.errors import ContextOverflow, ProviderError
from agentcli.providers import failures

from support.model import KEY, ask, no_keys  # noqa: F401
from support.protocols import APIS, answer, candidate, event
from support.server import DONE, DROP, ModelServer, Reply, delta, refuse, response, say, sse

pytestmark = pytest.mark.usefixtures("no_keys")

HALF = delta(content="Half")
PAGE = b"<!DOCTYPE html><html><head><title>Bad gateway</title></head><body><h1>Oh</h1></body></html>"


@pytest.mark.parametrize("status", [408, 409, 429, 500, 529])
def test_a_passing_failure_is_retried_with_a_notice(server, status):
    server.script(refuse(status, "Busy", retry_after="0"), say("Hi"))
    step = ask(server)
    assert step.notices == [f"mock/m answered HTTP {status}: Busy (retry 1 of 2 in 0.0s)"]
    assert (step.text, step.error) == ("Hi", None)
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize("body", [[DROP], [], [delta(role="assistant"), sse({"error": {"code": 502}})]])
def test_a_stream_that_fails_before_any_output_is_retried(server, body):
    server.script(Reply(body), say("Hi"))
    step = ask(server)
    assert (step.text, len(step.notices), step.error) == ("Hi", 1, None)


def test_the_asked_wait_is_kept(server):
    server.script(refuse(429, "Busy", retry_after_ms="200", retry_after="100"), say("Hi"))
    assert "in 0.2s" in ask(server).notices[0]
    assert server.requests[1].at - server.requests[0].at >= 0.2


def test_the_wait_may_be_a_date_and_nonsense_falls_back_to_backoff():
    def delay(value, attempt=0):
        return failures.http_failure(429, {"retry-after": value}, b"").delay(attempt)

    assert 30 < delay(formatdate(time.time() + 100, usegmt=True)) <= 100
    assert delay(formatdate(0, usegmt=True)) == 0
    assert all(0.3 < delay(value) <= 0.5 for value in ("soon", "-1", "nan", ""))
    assert 6 <= delay("", attempt=5000) <= 8


@pytest.mark.parametrize("retries", [0, 3])
def test_retries_run_out(server, retries):
    server.script(refuse(503, "Down", retry_after="0"))
    step = ask(server, max_retries=retries)
    assert step.error == "mock/m answered HTTP 503: Down\nTry again in a moment, or raise --max-retries."
    assert (len(server.requests), len(step.notices)) == (retries + 1, retries)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (refuse(401, "Who?"), "Who?\nNo key was sent; name its variable in providers.mock.api_key_env"),
        (refuse(404, "No such model"), "No such model\nCheck the model's name and the base URL"),
        (refuse(429, "Later", retry_after="3600"), "a wait of 3600s"),
        (refuse(500, "Final", x_should_retry="false"), "Final"),
        (refuse(500, "Context size has been exceeded."), "start a new thread"),
        (refuse(400, "Function tools with reasoning_effort are not supported"), 'reasoning_effort = "none"'),
        (response(429, {"error": {"message": "Pay", "code": "insufficient_quota"}}), "out of credit"),
        (refuse(400, '"auto" tool choice requires --enable-auto-tool-choice'), "Restart vLLM"),
        (refuse(400, "Your credit balance is too low"), "out of credit"),
        (response(429, {"error": {"details": [{"quotaId": "RequestsPerDayPerModel"}]}}), "or quota"),
        (response(400, {"error": {"details": [{"reason": "API_KEY_INVALID"}]}}), "No key was sent"),
        (response(200, [{"error": {"message": "In an array"}}]), "reported an error: In an array"),
        (response(400, {"error": "A string"}), "400: A string"),
        (response(400, [{"error": {"message": "In an array"}}]), "400: In an array"),
        (response(422, {"detail": "A detail"}), "422: A detail"),
        (response(400, {"error": {"message": "Failed", "metadata": {"raw": "Why"}}}), "400: Failed: Why"),
        (response(400, b"Plain\r\n\x1b[2Jtext " + b"x" * 100_000), "400: Plain [2Jtext xxx"),
        (response(400, b"[" * 50_000), "400: [[["),
        (response(200, {"error": {"message": "In a 200"}}), "reported an error: In a 200"),
        (response(200, {"choices": []}), "did not answer with an event stream"),
        (response(200, PAGE), "a web page titled 'Bad gateway'\nCheck the base URL"),
    ],
)
def test_a_lasting_failure_is_two_short_lines_and_not_retried(server, reply, words):
    server.script(reply)
    error = ask(server).error
    assert words in error
    assert error.count("\n") <= 1
    assert len(error) < 600
    assert len(server.requests) == 1


def test_a_web_page_is_reduced_to_its_title(server):
    server.script(response(502, PAGE))
    assert ask(server, max_retries=0).error.startswith("mock/m answered HTTP 502: a web page titled 'Bad g")


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ([], "before the answer was complete"),
        ([b'data: {"choices": [{"del'], "before the answer was complete"),
        ([DROP], "dropped the connection"),
        ([sse({"error": {"message": "Busy", "type": "overloaded_error"}}), DONE], "Busy"),
        ([delta("stop"), sse({"error": "Late"}), DONE], "Late"),
        ([sse({"object": "error", "message": "Flat"}), DONE], "Flat"),
        ([delta("error"), DONE], "stopped with the reason 'error'"),
        ([b"data: {nonsense\n\n", DONE], "cannot be read: {nonsense"),
        ([sse([1]), DONE], "cannot be read"),
        ([delta(content=7), DONE], "cannot be read"),
        ([delta(tool_calls=[{"index": 0, "function": {"arguments": "{}"}}]), DONE], "without naming it"),
    ],
)
def test_text_already_shown_is_kept_and_never_restarted(server, rest, words):
    server.script(Reply([HALF + rest[0], *rest[1:]] if rest and rest[0] is not DROP else [HALF, *rest]))
    step = ask(server)
    assert words in step.error
    assert (step.text, len(server.requests)) == ("Half", 1)


def test_a_fast_stream_that_is_read_in_batches_loses_nothing_when_it_is_cut(server):
    words = [f"{n} " for n in range(60)]
    server.script(Reply([*(piece for word in words for piece in (0.003, delta(content=word))), DROP]))
    step = ask(server)
    assert "dropped the connection" in step.error
    assert step.text == "".join(words)


def test_an_echoed_key_is_hidden(server, monkeypatch):
    monkeypatch.setenv("LAB_KEY", KEY)
    server.script(refuse(500, f"{'x' * 390}{KEY}", retry_after="0"), refuse(401, f"Bad key: {KEY}."))
    step = ask(server, config={"api_key_env": "LAB_KEY"})
    assert "Bad key: [key].\nCheck the key in LAB_KEY" in step.error
    assert KEY[:7] not in step.notices[0]


def test_a_redirect_is_not_followed(server):
    other = ModelServer()
    server.script(response(307, b"", location=f"{other.url}/chat/completions"))
    error = ask(server).error
    other.close()
    assert "Redirects are not followed" in error
    assert other.requests == []


def test_a_server_that_is_not_running():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}/v1"
        error = ask(SimpleNamespace(url=f"http://me:secret@{address}?key=secret"), max_retries=0).error
    assert error.startswith(f"mock/m cannot be reached at http://{address}: Connection refused\nCheck")


def test_a_stalled_stream_times_out(server):
    release = threading.Event()
    server.script(Reply([release.wait]))
    error = ask(server, config={"stall_timeout": "100ms"}, max_retries=0).error
    release.set()
    assert error == "mock/m sent nothing for 0.1s\nTry again, or raise providers.mock.stall_timeout."


def test_an_endless_event_is_refused(server):
    server.script(Reply([b"data: ", *[b"x" * 2**20] * 65]))
    assert "more than 64 MiB" in ask(server).error


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"code": "context_length_exceeded"}),
        (400, "Your input exceeds the context window of this model."),
        (400, "prompt is too long: 210000 tokens > 200000 maximum"),
        (400, "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576)."),
        (400, "This endpoint's maximum context length is 8192 tokens."),
        (400, "Please reduce the length of the messages or completion."),
        (400, {"type": "exceed_context_size_error"}),
        (500, "Context size has been exceeded."),
        (400, "The number of tokens to keep is greater than the context length"),
        (413, {"type": "request_too_large"}),
        (400, "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
        (400, "Invalid request: Your request exceeded model token limit: 262144 (requested: 265424)"),
        (400, "invalid params, context window exceeds limit"),
        (400, {"code": "1261", "message": "Prompt exceeds max length"}),
        (400, "tokens in request more than max tokens allowed"),
        (400, "InternalError.Algo.InvalidParameter: Range of input length should be [1, 129024]"),
        (400, "prompt too long; exceeded max context length by 100 tokens"),
        (500, "the input length exceeds the context length"),
        (400, "The decoder prompt (length 9000) is longer than the maximum model length of 8192."),
        (400, "Input prompt (9000 tokens) exceeds the max_model_len"),
        (400, "Input tokens exceed the configured limit of 272000 tokens."),
        (400, "Too many input tokens. Max input tokens: 8192"),
        (400, "Prompt has too many tokens"),
        (400, "Request payload size exceeds the limit: 20971520 bytes."),
        (400, "Current length is 9000 while limit is 8192"),
        (400, "prompt token count of 9000 exceeds the limit of 8192"),
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000."),
        (200, {"code": "rate_limit_exceeded", "message": "Request too large for gpt-5 on tokens per min"}),
    ],
)
def test_overflow_is_its_own_error_and_is_not_retried(status, error):
    failure = failures.http_failure(status, {}, json.dumps({"error": error}).encode())
    assert (failure.cause, failure.retry) == ("overflow", False)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."),
        (429, "This request would exceed your input tokens per minute. Reduce the length of the prompt."),
        (400, "max_tokens exceeds the limit of 8192"),
        (400, "Invalid 'user': string too long. Expected a string with maximum length 64"),
    ],
)
def test_what_only_sounds_like_overflow(status, error):
    assert failures.http_failure(status, {}, json.dumps({"error": error}).encode()).cause is None


def stream_error(api, **error):
    return {
        "openai-responses": event("response.failed", response={"error": error}),
        "anthropic": event("error", error=error),
    }.get(api, sse({"error": error}))


@pytest.mark.parametrize("api", APIS)
def test_every_protocol_fails_alike(server, api):
    def outcome(*replies):
        server.requests.clear()
        server.script(*replies, answer("Whole"))
        step = ask(server, config={"api": api})
        return step.text, step.error_type, len(server.requests)

    def cut(*rest):
        return lambda request: Reply([*until_text(answer("HalfLost")(request).body), *rest])

    def until_text(body):
        return body[: next(index for index, piece in enumerate(body) if b"Half" in piece) + 1]

    busy = stream_error(api, type="overloaded_error", message="Busy", details=[{"retryDelay": "0s"}])
    assert outcome(Reply([busy])) == ("Whole", None, 2)
    assert outcome(cut(busy)) == ("Half", ProviderError, 1)
    assert outcome(cut()) == ("Half", ProviderError, 1)
    assert outcome(refuse(400, "prompt is too long")) == ("", ContextOverflow, 1)
    assert outcome(Reply([stream_error(api, code="context_length_exceeded")])) == ("", ContextOverflow, 1)


def test_googles_wait_is_in_the_body():
    body = json.dumps({"error": {"message": "Quota exceeded", "details": [{"retryDelay": "7.5s"}]}})
    assert failures.http_failure(429, {}, body.encode()).delay(0) == 7.5


def test_an_empty_stream_is_reported_with_its_likely_cause(server):
    server.script(Reply([]))
    assert "outgrows the model's context" in ask(server, provider="lmstudio", max_retries=0).error


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (
            "openai-chat",
            [delta(reasoning="Hm."), sse({"error": {"code": "tool_use_failed", "message": "No x"}})],
        ),
        (
            "gemini",
            [
                candidate(
                    {"text": "Hm.", "thought": True},
                    finishReason="MALFORMED_FUNCTION_CALL",
                    finishMessage="No x",
                )
            ],
        ),
    ],
)
def test_a_model_whose_call_its_provider_refused_is_told_and_tries_again(server, api, body):
    server.script(Reply(body), answer(calls=[("a", {})]))
    step = ask(server, config={"api": api})
    assert (step.reasoning, step.calls, step.finish.reason) == ("Hm.", [("a", "{}")], "tool-calls")
    assert "No x (retry 1 of 2" in step.notices[0]
    assert "No x" in server.requests[1].text
