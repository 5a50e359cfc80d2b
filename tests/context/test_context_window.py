"""A thread is summarised before its model's window is full, with no `context_tokens`."""

import json

import pytest

from support.protocols import answer
from support.server import refuse, response, say
from support.threads import seed


def long_thread(home, tokens):
    seed(home.data, "t", *(f"fact-{number}. {'filler ' * (tokens // 70)}" for number in range(40)))


def is_summary(request):
    return "Summarise this conversation" in json.dumps(request.body)


class Ollama:
    """Lists a model only once it is loaded, as Ollama 0.24 does."""

    def __init__(self, home, server, window):
        self.window, self.is_loaded, self.chats = window, False, []
        home.env["OLLAMA_HOST"] = server.url.removesuffix("/v1")
        server.script(self)

    def __call__(self, request):
        if request.path == "/api/ps":
            loaded = [{"name": "m:latest", "context_length": self.window}] * self.is_loaded
            return response(200, {"models": [{"name": "other:latest", "context_length": 99}, *loaded]})
        self.is_loaded = True
        if request.path == "/api/generate":
            return response(200, {"done": True, "done_reason": "load"})
        self.chats.append(request)
        return say("SUMMARY" if is_summary(request) else "Ok.")


def test_ollama_is_sent_nothing_that_it_would_cut(home, server):
    ollama = Ollama(home, server, 4096)
    long_thread(home, 8000)
    outcome = home.run("run", "-m", "ollama/m", "--thread", "t", "the task")
    assert (
        outcome.out == "Ok.\n" and ollama.chats[-1].last == "the task" and "SUMMARY" in ollama.chats[-1].text
    )
    assert max(len(each.text) for each in ollama.chats) < 4 * 4096
    assert outcome.err.count("window of only 4,096 tokens") == 1 and "OLLAMA_CONTEXT_LENGTH" in outcome.err


def test_a_prompt_beyond_ollama_s_window_is_refused_until_that_is_raised(home, server):
    ollama = Ollama(home, server, 4096)
    error = home.run("run", "-m", "ollama/m", "word " * 5000, code=1).err
    assert "4,096" in error and "OLLAMA_CONTEXT_LENGTH" in error and not ollama.chats
    ollama.window = 64_000
    assert home.run("run", "-m", "ollama/m", "word " * 5000).err == ""


@pytest.mark.parametrize(
    ("model", "listed", "is_summarised"),
    [
        ("openai/gpt-4-32k", None, True),
        ("openai/gpt-6.2-sol", None, False),
        ("vllm/m", {"data": [{"id": "m", "max_model_len": 32_000}]}, True),
        ("vllm/m", None, False),
    ],
)
def test_the_window_comes_from_the_price_data_or_the_vendor_s_list(
    home, server, model, listed, is_summarised
):
    def reply(request):
        if request.path == "/v1/models":
            return response(200, listed) if listed else refuse(500, "Down")
        return answer("SUMMARY" if is_summary(request) else "Ok.")(request)

    server.script(reply)
    long_thread(home, 30_000)
    assert home.run("run", "-m", model, "--base-url", server.url, "--thread", "t", "next").out == "Ok.\n"
    assert ("SUMMARY" in server.requests[-1].text) == is_summarised
    assert sum(each.path == "/v1/models" for each in server.requests) == model.startswith("vllm")


def test_an_answer_that_fills_claude_s_window_goes_on_after_a_summary(home, server):
    long_thread(home, 2000)
    full = answer("Half", calls=[("echo", {"text": "a"})], finish="model_context_window_exceeded")
    server.script(full, answer("SUMMARY"), answer("The rest."))
    outcome = home.run(
        "run", "-m", "anthropic/m", "--base-url", server.url, "--thread", "t", "--jsonl", "the task"
    )
    _, summary, last = server.requests
    assert is_summary(summary) and all(each in last.text for each in ("SUMMARY", "the task", "Half"))
    assert outcome.end["text"].endswith("The rest.") and "tool-result" not in outcome.types
    assert outcome.end["usage"]["inputTokens"] == 30
