"""Waits that a server asks for, runs with nobody watching, and keys that expire."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import pytest

from agentcli.config.providers import ProviderConfig
from agentcli.core.errors import ProviderError
from agentcli.core.messages import Message
from agentcli.providers import endpoint, failures, remote, retries
from agentcli.providers.catalog import embed, open_model

from support.home import wait_for
from support.model import ask, converse, model_at, no_keys, request, run_steps  # noqa: F401
from support.protocols import APIS, answer, event
from support.server import DROP, Reply, call, delta, refuse, response, say

pytestmark = pytest.mark.usefixtures("no_keys")

HI = Message.user("Hi")


@pytest.fixture
def waits(monkeypatch):
    """The waits between retries, which take no real time."""
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(remote, "asyncio", SimpleNamespace(sleep=sleep, to_thread=asyncio.to_thread))
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: 1 + sum(taken)))
    return taken


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("Please try again in 9.1s. Visit the docs.", 9.1),
        ("Try again in 17 seconds.", 17),
        ("Please try again in 250ms.", 0.25),
        ("Please try again in 1m30.5s.", 90.5),
        ("Please retry after 6 seconds.", 6),
        ("Please retry in 1 minute.", 60),
        ("Try again in 1 month.", None),
        ("Try again in a moment.", None),
    ],
)
def test_a_wait_is_read_from_an_errors_words(words, seconds):
    failure = failures.body_failure({"message": f"Rate limit is exceeded. {words}"})
    assert (failure.retry, failure.retry_after) == (True, seconds)


def test_a_rate_limit_inside_a_stream_is_waited_out(server, waits):
    error = {"code": "rate_limit_exceeded", "message": "Rate limit reached. Please try again in 9.1s."}
    server.script(Reply([event("response.failed", response={"error": error})]), answer("Hi"))
    assert (ask(server, provider="openai").text, waits) == ("Hi", [9.1])


@pytest.mark.parametrize(
    "failure", [refuse(529, "Busy"), refuse(429, "Busy", retry_after="0"), Reply([DROP])]
)
def test_a_patient_request_tries_for_minutes_without_flooding_the_server(server, waits, failure):
    server.script(failure)
    assert ask(server, retries_through_outages=True).error_type is ProviderError
    assert retries.PATIENCE - 60 <= sum(waits) <= retries.PATIENCE
    assert len(server.requests) < 35


@pytest.mark.parametrize(
    ("failure", "requests"),
    [
        (refuse(429, "Busy", retry_after="100"), 2),
        (refuse(429, "Busy", retry_after="3600"), 1),
        (refuse(400, "Wrong"), 1),
        (response(429, {"error": {"code": "insufficient_quota"}}), 1),
    ],
)
def test_a_patient_request_waits_only_where_waiting_can_help(server, waits, failure, requests):
    server.script(failure, say("Hi"))
    ask(server, retries_through_outages=True)
    assert len(server.requests) == requests


@pytest.mark.parametrize("api", APIS)
def test_a_patient_answer_that_breaks_off_starts_again_and_is_stored_once(server, waits, api):
    def broken(asked):
        return Reply([*answer("Lost", thought="Lost", calls=[("a", {})])(asked).body[:-2], DROP])

    model = model_at(server, api=api)
    server.script(broken, answer("Whole", thought="Hm"))
    message = converse(model, HI, retries_through_outages=True)
    assert (message.text, message.finish, "Lost" in json.dumps(message.dump())) == ("Whole", "stop", False)
    converse(model, HI, message, HI)


@pytest.mark.parametrize("api", APIS)
def test_any_answer_that_breaks_off_in_its_reasoning_starts_again(server, waits, api):
    def broken(asked):
        body = answer("Text", thought="Lost")(asked).body
        return Reply([*itertools.takewhile(lambda piece: b'"Te"' not in piece, body), DROP])

    server.script(broken, answer("Whole"))
    message = converse(model_at(server, api=api), HI)
    assert (message.text, "Lost" in json.dumps(message.dump())) == ("Whole", False)


def test_an_answer_starts_again_only_a_few_times(server, waits):
    server.script(Reply([delta(content="Half"), DROP]))
    assert (ask(server, retries_through_outages=True).error_type, len(server.requests)) == (ProviderError, 4)


def test_fallbacks_are_tried_before_any_long_wait(server, waits):
    model = open_model("mock/a", {"mock": ProviderConfig(base_url=server.url)}, fallbacks=["mock/b"])
    server.script(*[refuse(503, "Down")] * 10, say("Hi"))
    [step] = run_steps(model, request(retries_through_outages=True))
    assert (step.text, "".join(sent.body["model"] for sent in server.requests)) == ("Hi", "aaabbbaaaaa")


@pytest.mark.parametrize(("flags", "requests"), [((), 4), (("--max-retries", "2"), 3)])
def test_a_detached_run_is_patient_unless_it_is_told_how_often_to_retry(home, server, flags, requests):
    server.script(*[refuse(429, "Busy", retry_after="0")] * 3, say("Hello."))
    home.run("run", "--detach", "go", *flags)
    wait_for(lambda: not home.processes(), "the run's end")
    assert len(server.requests) == requests


@pytest.mark.parametrize(("flags", "is_answered"), [((), True), (("--max-retries", "2"), False)])
def test_a_sub_agent_of_a_detached_run_is_as_patient_as_its_caller(home, server, flags, is_answered):
    home.configure("[agents.helper]\ntools = []", agent='agents = ["helper"]')
    busy = [refuse(429, "Busy", retry_after="0")] * 3
    server.script(call("agent-helper", prompt="go"), *busy, say("FOUND"), say("Done."))
    home.run("run", "--detach", "go", *flags)
    home.wait_until_quiet()
    assert ("FOUND" in server.requests[-1].last) == is_answered


def test_a_request_that_no_wait_can_admit_compacts_the_thread(home, server):
    too_large = refuse(429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 45000.")
    server.script(say("A long answer. " * 500), too_large, say("In short."), say("Done."))
    home.run("run", "First", "--thread", "t")
    assert home.run("run", "Second", "--thread", "t").out.strip() == "Done."
    assert ["In short." in server.requests[-1].text, "A long" in server.requests[-1].text] == [True, False]


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    """A key command that prints token-1, then token-2, and fails on its third run."""
    monkeypatch.setattr(endpoint, "_command_keys", {})
    script = 'echo >> "$1"; runs=$(($(wc -l < "$1"))); echo "token-$runs"; test "$runs" -lt 3'
    return ["sh", "-c", script, "sh", str(tmp_path / "runs")]


def test_an_expired_key_is_fetched_again(server, tokens):
    server.script(say("One"), refuse(401, "token-1 has expired"), say("Two"), refuse(401, "token-2 too"))
    one, two, three = run_steps(model_at(server, api_key_command=tokens), *[request(max_retries=0)] * 3)
    assert (one.text, two.text, two.notices) == ("One", "Two", [])
    assert [sent.headers["authorization"][-1] for sent in server.requests] == [*"1122"]
    assert (three.error_type, "token-" in three.error) == (ProviderError, False)
    assert "[key] too\nproviders.mock.api_key_command: sh exited with 1" in three.error


def test_a_fresh_key_that_is_refused_ends_the_request(server, tokens):
    server.script(refuse(401, "No"))
    assert (
        "Check the key from"
        in ask(server, config={"api_key_command": tokens}, retries_through_outages=True).error
    )
    assert len(server.requests) == 2


def test_embeddings_fetch_an_expired_key_too(server, tokens):
    server.script(refuse(401, "Expired"), response(200, {"data": [{"embedding": [1.0]}]}))
    providers = {"mock": ProviderConfig(base_url=server.url, api_key_command=tokens)}
    assert asyncio.run(embed("mock/e", ["a"], providers)) == [[1.0]]
