"""The files beside a thread: what format 2 stored still opens, and a damaged one harms only itself."""

import asyncio
import json
import os
import shutil

import pytest

from agentcli.app.attach import latest_pending
from agentcli.app.status import describe, list_statuses
from agentcli.app.wake import as_settings
from agentcli.cli.status import as_lines
from agentcli.core.errors import AgentError, StorageError
from agentcli.core.files import try_lock
from agentcli.threads.endings import LastEnding
from agentcli.threads.leases import LeaseHolder, lease_holders
from agentcli.threads.origin import Origin
from agentcli.threads.sent import SentMessages
from agentcli.threads.state import StateFile
from agentcli.threads.store import ThreadStore

from support.damage import with_each_value_wrong
from support.home import REPOSITORY
from support.server import call, say

# The fixtures are never regenerated: they stand for what users have on disk.
FIXTURE = REPOSITORY / "tests" / "fixtures" / "format-2"
FIXTURE_3 = REPOSITORY / "tests" / "fixtures" / "thread-state-3"
STATES = {
    "asking": "needs-input",
    "answered": "unattended",
    "sent": "unattended",
    "unseen": "done",
    "seen": "done",
}


@pytest.fixture
def data(home):
    shutil.copytree(FIXTURE, home.data, ignore=shutil.ignore_patterns("jobs"))
    for path in home.data.glob("origins/*"):
        path.write_text(path.read_text().replace("/srv/garden", str(home.dir)))
    home.configure(tools=["shell"])
    return home.data


def test_endings_and_origins_open_whole(home, data):
    assert {name: line["state"] for name, line in home.status("--all").items()} == STATES
    listed = home.status()
    assert listed.keys() == STATES.keys() - {"seen"} and listed["unseen"]["check"]["passed"]
    assert Origin.load(data, "unseen") == (
        str(home.dir),
        str(home.config),
        "main",
        {"max_steps": 7, "check": "true"},
    )


def test_a_stored_question_a_stored_answer_and_sent_messages_are_acted_on(home, server, data):
    assert "touch dug" in home.run("approve", "--thread", "asking", code=4).err
    assert home.run("approve", "--thread", "asking").out == "Approved shell:\ntouch dug\n"
    home.run("attach", "--thread", "asking")
    assert (home.dir / "dug").exists() and server.requests[-1].tool_results[-1] == "raked\n"
    assert server.requests[-1].last == "Then water it"

    home.run("attach", "--thread", "answered", "-y")
    assert "It is too wet" in server.requests[-1].tool_results[0]

    assert home.run("send", "--thread", "sent", "--json", "--key", "rain-1", "Again").chunks[0]["repeat"]
    received = home.run("attach", "--thread", "sent", "--jsonl").payloads("message-received")
    assert [(each["from"], each["text"]) for each in received] == [
        ("gauge", "No rain today"),
        (None, "Water them"),
    ]


def test_states_of_format_3_open_and_go_on(home, server):
    shutil.copytree(FIXTURE_3, home.data)
    for path in home.data.glob("origins/*"):
        path.write_text(path.read_text().replace("/srv/garden", str(home.dir)))
    home.configure(tools=["shell", "ask_user"])
    lines = home.status()
    assert lines["choosing"]["question"]["data"] == "Beans or peas?" and lines["limited"]["retryAt"]
    assert "was stopped" in lines["stopped"]["detail"]
    assert StateFile(ThreadStore(home.data).open("limited")).read().run.budget.spent.tokens == 15
    server.script(call("shell", command="touch sown"), say("Sown."))
    assert home.run("attach", "--thread", "limited").out == "Sown.\n" and (home.dir / "sown").exists()
    home.run("run", "--thread", "choosing", "2")
    assert server.requests[-1].tool_results == ["peas"]


def test_a_presence_file_counts_only_while_it_is_locked(data):
    lock = try_lock(data / "presence" / "asking.detached.1638.3dd3f7b62b98")
    assert lease_holders(data) == [LeaseHolder("asking", "detached", 1638, "3dd3f7b62b98")]
    os.close(lock)
    assert not lease_holders(data) and not list(data.glob("presence/*"))


def read_message(thread):
    sent = SentMessages(thread)
    return [(sent.load(each).text, as_settings(sent.approvals(each))) for each in sent.waiting()]


@pytest.mark.parametrize(
    ("pattern", "name", "read"),
    [
        ("paused/asking.json", "asking", lambda thread: set(StateFile(thread).read().unstarted)),
        ("paused/answered.json", "answered", lambda thread: StateFile(thread).read().run.approvals),
        ("paused/limited.json", "limited", lambda thread: StateFile(thread).read()),
        ("endings/unseen/unseen.json", "unseen", LastEnding.load),
        ("origins/unseen.json", "unseen", lambda thread: Origin.load(thread.root, thread.id)),
        ("inbox/sent/*_wake", "sent", read_message),
    ],
)
def test_any_wrong_value_is_either_harmless_or_named(data, pattern, name, read):
    shutil.copytree(FIXTURE_3, data, dirs_exist_ok=True)
    [path], thread, refused = data.glob(pattern), ThreadStore(data).open(name), 0
    stored = json.loads(path.read_text())
    assert stored["format"] in (2, 3)
    texts = [*map(json.dumps, with_each_value_wrong(stored)), "", "null", "{}", "[" * 100_000]
    for text in [*texts, json.dumps(stored | {"format": 4})]:
        path.write_text(text)
        try:
            read(thread)
            as_lines([describe(thread)], 80)
        except AgentError as error:
            refused += 1
            assert isinstance(error, StorageError) and str(error).startswith(str(path)), text
    assert refused > len(texts) / 3 and path.read_text() == text
    with pytest.raises(StorageError, match="newer agentcli"):
        read(thread)


@pytest.mark.parametrize("answer", [{"approved": "no"}, {"approved": 1}, {"reason": "Too wet"}])
def test_a_damaged_answer_is_no_approval(data, answer):
    file = StateFile(ThreadStore(data).open("answered"))
    stored = json.loads(file.path.read_text())
    stored["questions"][0]["answer"] = answer
    file.path.write_text(json.dumps(stored))
    with pytest.raises(StorageError, match="approved"):
        file.read()


def test_a_damaged_ending_or_origin_and_stray_files_hide_no_thread(data):
    damaged = [data / "endings/unseen/asking.json", data / "origins/asking.json"]
    (data / "runs").mkdir()
    for path in [*damaged, *(data / folder / "notes.old.txt" for folder in ("runs", "inbox", "presence"))]:
        path.write_text("{")
    [message] = data.glob("inbox/asking/*")
    shutil.copy(message, f"{message}~")
    problems = []
    listed = asyncio.run(list_statuses(data, problems.append, everything=True, project=None))
    assert {line["threadId"]: line["state"] for line in listed} == STATES
    assert [problem.split()[0] for problem in problems] == list(map(str, damaged))
    assert len(SentMessages(ThreadStore(data).open("asking")).waiting()) == 1


def test_attach_names_damaged_threads_and_goes_on_with_the_others(home, data):
    damaged = [data / "paused/answered.json", data / "threads/asking.jsonl"]
    for path in damaged:
        path.write_text("null\n")
    woken = home.run("attach", "--all", "--detach", code=1)
    assert woken.out == "sent\n" and all(str(path) in woken.err for path in damaged)
    attached = home.run("attach")
    assert "Hello." in attached.out and all(str(path) in attached.err for path in damaged)
    with pytest.raises(StorageError, match="answered"):  # and not "nothing is outstanding"
        latest_pending(data, None, pytest.fail)


def test_stop_cancels_the_jobs_even_if_the_paused_turn_is_damaged(home, server, data):
    home.configure()
    server.script(call("job", name="a"), say("Ok."))
    home.run("run", "--thread", "t", "go")
    (path := data / "paused/t.json").write_text("{")
    assert str(path) in home.run("stop", "--thread", "t", "--jobs", code=1).err
    assert [job["status"] for job in home.jobs()] == ["cancelled"]
