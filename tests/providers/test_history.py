"""Any history is valid on any protocol. The scripted server refuses one that is not."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentcli.core.errors import RefusedAttachment, UsageError
from agentcli.core.messages import File, Message, Reasoning, Text, ToolCall, ToolResult
from agentcli.providers.model import ToolSpec

from support.model import PDF, PNG, ask, converse, model_at, no_keys, request, run_steps, sent  # noqa: F401
from support.protocols import APIS, answer
from support.server import refuse

pytestmark = pytest.mark.usefixtures("no_keys")

HI = Message.user("Hi")
RESULTS = Message.user("A job has ended.", kind="job-results")


def answered(message):
    return [message, *(Message("tool", [ToolResult(c.id, c.name, "ok")]) for c in reversed(message.calls))]


@pytest.mark.parametrize(("first", "second"), [*itertools.product(APIS, APIS)])
def test_a_thread_continues_on_any_protocol_after_any_other(server, first, second):
    history = [HI]
    for api, thought in [(first, "Early"), (second, "Late"), (first, "Last")]:
        model = model_at(server, api, api=api)
        server.script(answer("On it", thought=thought, calls=[("a", {"x": 1}), ("b", {})]), answer("Done"))
        history += answered(converse(model, *history))
        history += [converse(model, *history), RESULTS]
    if first in ("openai-responses", "anthropic"):
        assert "Early" in server.requests[-1].text
    assert first == second or "Late" not in server.requests[-1].text


@pytest.mark.parametrize("provider", ["mock", "mistral", "openai", "anthropic", "google"])
def test_steering_and_cut_turns_keep_each_request_an_extension_of_the_last(server, provider):
    model, history = model_at(server, provider), [HI]

    def step(*calls):
        server.script(answer("On it", thought="Hm", calls=[(name, {}) for name in calls]))
        return converse(model, *history)

    def cut(message):
        message.finish = "aborted"
        return message

    history += [*answered(step("a", "b")), HI, RESULTS]  # messages straight after the results
    step()  # cut before any of its answer came
    history += [HI]
    history += [cut(step())]  # cut in its text, and resumed with no new message
    history += [cut(step())]
    history += answered(step("a", "b"))[:-1]  # cut with one call unanswered
    history += [step(), HI]
    history += [cut(step()), HI]
    history += [step("a"), HI]  # a message in place of the result
    step()
    server.assert_each_conversation_extends_the_last()
    if provider == "anthropic":
        assert server.requests[-1].text.count('"Hm"') == 4  # no finished answer has lost its thinking


IDS = st.sampled_from(["1", "2", "a.b:0", "x" * 70])
TEXTS = st.builds(Text, st.sampled_from(["", " ", "Hi"]))
CALLS = st.builds(ToolCall, IDS, st.sampled_from(["a", "made.up name"]), st.just({}))
ROUGH_MESSAGES = st.one_of(
    st.builds(Message, st.sampled_from(["user", "system"]), st.lists(TEXTS, max_size=2)),
    st.builds(Message, st.just("user"), st.just([PNG])),
    st.builds(
        Message, st.just("tool"), st.lists(st.builds(ToolResult, IDS, st.just("a"), st.just("")), max_size=2)
    ),
    st.builds(
        Message,
        st.just("assistant"),
        st.lists(TEXTS | CALLS | st.just(Reasoning("Hm")), max_size=3),
        model=st.just("other/m"),
    ),
)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(history=st.lists(ROUGH_MESSAGES, min_size=1, max_size=8))
def test_any_rough_history_is_accepted(server, history):
    server.script(answer("Hi"))
    for api in APIS:
        assert ask(server, *history, config={"api": api}).error is None


def test_system_messages_where_a_protocol_has_no_such_role(server):
    server.script(answer("Hi"))
    first, later = (Message("system", [Text(text)]) for text in ("First", "Later"))
    body = sent(server, first, HI, later, config={"api": "anthropic"}, instructions="Be brief.").body
    assert body["system"][0]["text"] == "Be brief.\n\nFirst"
    assert [block["text"] for block in body["messages"][0]["content"]] == ["Hi", "<system>\nLater\n</system>"]


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ([], {}),
        ([Message.user("A summary.")], {}),
        ([HI], {"instructions": "New."}),
        ([HI], {"tools": [ToolSpec("a", "A tool.", {})]}),
    ],
    ids=["window", "summary", "instructions", "tools"],
)
def test_thinking_is_dropped_once_its_prefix_changes_and_later_thinking_is_kept(server, start, options):
    model = model_at(server, api="anthropic")
    server.script(answer("One", thought="Early"), answer("Two", thought="Late"))
    history = [*start, converse(model, HI), HI]
    history += [converse(model, *history, **options), HI]
    converse(model, *history, **options)
    assert ["Early" in server.requests[-1].text, "Late" in server.requests[-1].text] == [False, True]
    assert server.requests[-1].messages[:3] == server.requests[-2].messages


@pytest.mark.parametrize("api", ["openai-responses", "anthropic"])
def test_an_answer_that_broke_off_is_replayed_without_its_reasoning(server, api):
    model = model_at(server, api=api)
    server.script(answer("Half", thought="Early"))
    broken = converse(model, HI)
    broken.finish = "aborted"
    converse(model, HI, broken, HI)
    assert ["Early" in server.requests[-1].text, "Half" in server.requests[-1].text] == [False, True]


@pytest.mark.parametrize(
    ("api", "complaint"),
    [
        ("anthropic", "Invalid `signature` in `thinking` block"),
        ("openai-responses", "invalid_encrypted_content"),
    ],
)
def test_refused_signatures_do_not_block_a_thread(server, api, complaint):
    model = model_at(server, api=api)
    server.script(
        lambda asked: (
            refuse(400, complaint) if "Early" in asked.text else answer("Hi", thought="Early")(asked)
        )
    )
    history = HI, converse(model, HI), HI
    first, second = run_steps(model, *[request(*history, max_retries=0)] * 2)
    assert (first.text, second.text, len(server.requests)) == ("Hi", "Hi", 4)
    assert "without the earlier reasoning" in first.notices[0]


def test_a_refused_image_fails_its_own_turn_but_not_later_ones(server):
    server.script(lambda asked: refuse(400, "Bad image") if PNG.data in asked.text else answer("Hi")(asked))
    picture = Message("user", [PNG])
    own, later = run_steps(model_at(server), request(picture), request(picture, HI))
    assert (own.error_type, later.text) == (RefusedAttachment, "Hi")
    assert "dot.png" in later.notices[-1]


@pytest.mark.parametrize(
    ("provider", "model", "file", "words"),
    [
        ("llamacpp", "m", PDF, "takes no application/pdf"),
        ("anthropic", "claude-opus-5", File("big.png", "image/png", "A" * (11 << 20)), "up to 7.5 MiB"),
    ],
    ids=["kind", "size"],
)
def test_a_file_that_the_model_cannot_read_is_refused_when_new_and_left_out_when_old(
    server, provider, model, file, words
):
    server.script(answer("Hi"))
    attached = Message("user", [file])
    new, old = run_steps(model_at(server, provider, model), request(attached), request(attached, HI))
    assert (new.error_type, old.text) == (UsageError, "Hi")
    assert words in new.error
    assert words in old.notices[0]
    [only] = server.requests
    assert file.name in only.text
    assert file.data not in only.text


@pytest.mark.parametrize("api", APIS)
def test_results_are_sent_in_the_order_of_their_calls(server, api):
    server.script(answer("Hi"))
    calls = Message("assistant", [ToolCall(name, "read", {}) for name in ("a", "b", "c")])
    results = [Message("tool", [ToolResult(name, "read", f"text of {name}")]) for name in ("c", "a")]
    text = sent(server, HI, calls, *results, config={"api": api}).text
    assert text.index("text of a") < text.index("interrupted") < text.index("text of c")
