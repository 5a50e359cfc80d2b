"""The run log, and the viewers that follow it."""

import asyncio
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentcli import Agent, Chunk, Threads, UsageError
from agentcli.app import run_log
from agentcli.app.follow import RunFollower
from agentcli.app.run_log import Entry, RunLog
from agentcli.threads.store import ThreadStore

from support.disk import small_disk
from support.home import REPOSITORY, script_tool, wait_for
from support.server import call, refuse, say
from support.terminal import Chat

pytestmark = pytest.mark.usefixtures("inside_the_home")
DAY = 86_400


def logged(thread="t", after=None):
    async def read():
        return [chunk async for chunk in Threads().events(thread, after=after, follow=False)]

    return asyncio.run(read())


def text_of(chunks):
    return "".join(chunk.payload["text"] for chunk in chunks if chunk.type == "text-delta")


async def until(events, chunk_type):
    chunks = []
    async with asyncio.timeout(30):
        async for chunk in events:
            chunks.append(chunk)
            if chunk.type == chunk_type:
                return chunks
    raise AssertionError(f"the events ended before {chunk_type}")


def finish_detached(home, prompt="go"):
    home.run("run", "--detach", "--thread", "t", prompt)
    home.wait_until_quiet()


def test_positions_hold_across_runs_and_processes_and_reading_deletes_nothing(home, server):
    server.script(say("One ", "two."), say("Three."))
    own = home.run("run", "--jsonl", "--thread", "t", "first").chunks
    between = Threads().position("t")
    finish_detached(home, "second")
    assert home.run("attach").out == "Three.\n"

    chunks = logged()
    prompts = [chunk for chunk in chunks if chunk.payload.get("isPrompt")]
    assert [chunk.payload["text"] for chunk in prompts] == ["first", "second"]
    assert [chunk.dump() for chunk in chunks if chunk not in prompts][: len(own)] == own
    for index, chunk in enumerate(chunks):
        assert logged(after=chunk.position) == chunks[index + 1 :]
    assert text_of(logged(after=between)) == "Three."
    with pytest.raises(UsageError, match="position"):
        Threads().events("t", after=-1)


def test_many_viewers_get_the_deltas_and_a_suspended_one_holds_up_nobody(home, server):
    gate = threading.Event()
    server.script(say("Begun", gate.wait, *[" word"] * 5000))
    home.run("run", "--detach", "--thread", "t", "go")
    slow, quick = home.start("attach"), home.start("attach")
    for viewer in (slow, quick):
        viewer.wait_for("Begun")
    slow.process.send_signal(signal.SIGSTOP)

    async def follow():
        async with Agent.from_config().session(thread="t") as session:
            viewers = session.events(), Threads().events("t")
            begun = [await until(each, "text-delta") for each in viewers]
            gate.set()
            return [
                text_of(first + await until(each, "run-end"))
                for first, each in zip(begun, viewers, strict=True)
            ]

    whole = "Begun" + " word" * 5000
    assert asyncio.run(follow()) == [whole, whole] and quick.finish().out == whole + "\n"
    assert slow.signal(signal.SIGCONT).out == whole + "\n"
    assert len(server.requests) == 1


def test_a_joined_chat_shows_an_answer_as_it_comes_and_that_its_run_was_killed(home, server):
    gate = threading.Event()
    server.script(say("Begun", gate.wait, " and going on", 600), say("Mine."))
    home.run("run", "--detach", "--thread", "t", "go")
    with Chat(home, "--thread t") as chat:
        chat.wait_for("Begun")
        gate.set()
        chat.wait_for("Begun and going on")
        home.kill_detached()
        chat.wait_for("The detached run has ended.")
        chat.wait_for("Mine.")  # the chat resumes the turn
        assert chat.text.count("Begun") == 1 and "Interrupted." in chat.text.partition("Mine.")[0]


def test_a_log_is_private_has_only_what_processors_let_through_and_goes_with_its_thread(home, server):
    def redact(chunk):
        chunk.payload = json.loads(json.dumps(chunk.payload).replace("SECRET", "hidden"))
        return chunk

    home.configure(script_tool("leak", "echo SECRET", "background = true"), tools=["leak", "echo"])
    server.script(call("echo", text="SECRET"), call("leak"), say("A SECRET."), say("Done."))

    async def scenario():
        await Agent.from_config().stream("go", thread="t", until_idle=True, output_processors=[redact]).result
        events = Threads().events("t")
        await until(events, "run-end")
        waiting = asyncio.ensure_future(anext(events, None))
        assert "hidden" in home.log("t") and "SECRET" not in home.log("t")
        assert not any(path.stat().st_mode & 0o077 for path in (home.data / "logs").rglob("*"))
        await Threads().delete("t")
        assert await asyncio.wait_for(waiting, 30) is None

    asyncio.run(scenario())
    assert not (home.data / "logs" / "t").exists() and b"hidden" not in home.stored()


@pytest.fixture
def small_log(home, monkeypatch):
    home.run("run", "--thread", "t", "go")
    shutil.rmtree(home.data / "logs")
    monkeypatch.setattr(run_log, "SEGMENT_SIZE", 2000)
    return ThreadStore(home.data).open("t")


def write(thread, writer, count):
    log = RunLog(thread)
    for first in range(0, count, 5):
        batch = [
            Chunk("text-delta", {"text": "x" * (seq * 37 % 900)}, "", seq) for seq in range(first, first + 5)
        ]
        assert log.append([Entry(chunk, writer) for chunk in batch]) == 5


def read_all(thread, after=0):
    follower = RunFollower(thread, after)
    return [entry for batch in iter(follower.read, []) for entry in batch]


def test_writers_that_take_no_lock_lose_and_repeat_nothing_at_the_ends_of_segments(small_log, monkeypatch):
    monkeypatch.setattr(run_log, "KEPT_SEGMENTS", 10_000)
    follower, live = RunFollower(small_log, 0), []
    with ThreadPoolExecutor() as pool:
        writing = [pool.submit(write, small_log, writer, 200) for writer in "abcd"]
        while not all(each.done() for each in writing):
            live += follower.read()
        for each in writing:
            each.result()
    entries = read_all(small_log)
    assert live + read_all(small_log, follower.position) == entries
    for writer in "abcd":
        assert [entry.chunk.seq for entry in entries if entry.writer == writer] == list(range(200))


def test_a_log_is_bounded_and_a_reader_whose_position_is_gone_is_told(small_log):
    write(small_log, "a", 5)
    position, folder = read_all(small_log)[0].chunk.position, RunLog(small_log).folder
    with max(folder.iterdir()).open("ab") as segment:
        segment.write(b'{"type":"text-delta","runId":"cut short')
    write(small_log, "b", 5)
    assert [entry.writer for entry in read_all(small_log)] == [*"aaaaabbbbb"]

    write(small_log, "c", 200)
    assert len(list(folder.iterdir())) == run_log.KEPT_SEGMENTS
    for gone in (0, position, 10**9):
        notice, *rest = logged(after=gone)
        assert notice.payload["pruned"] and rest == logged() and rest[-1].seq == 199


def test_attach_keeps_the_exit_code_of_a_run_whose_chunks_were_pruned(home, server):
    server.script(refuse(400, "Broken."), say("Fine."))
    finish_detached(home)
    (home.data / "logs/t/0.jsonl").unlink()
    (home.data / "logs/t/1.jsonl").touch()
    finish_detached(home)
    outcome = home.run("attach", "--jsonl", code=1)
    assert outcome.types[0] == "run-start" and outcome.end["text"] == "Fine."
    assert "Broken." in outcome.err and "no longer kept" in outcome.err


def test_idle_logs_are_emptied_and_their_positions_are_not_used_again(home):
    finish_detached(home)
    for name in ("seen", "gone"):
        home.run("run", "--thread", name, "go")
    home.thread_file("gone").unlink()
    position = logged("seen")[0].position
    for path in (home.data / "logs").rglob("*"):
        os.utime(path, (time.time() - 8 * DAY,) * 2)
    home.run("run", "--thread", "other", "go")
    assert not (home.log("seen") or (home.data / "logs/gone").exists())
    assert home.run("attach").out == "Hello.\n"

    home.run("run", "--thread", "seen", "again")
    notice, first, *_ = logged("seen", after=position)
    assert notice.payload["pruned"] and first.type == "run-start"


def test_attach_leaves_out_old_nights_and_what_was_restored(home, server):
    server.script(refuse(400, "Long ago."), say("Tonight."), say("Restored."))
    finish_detached(home)
    [notes] = home.data.glob("logs/t/run.*")
    _, started, *rest = notes.name.split(".")
    lines = [json.loads(line) for line in notes.read_text().split("\n") if line]
    notes.write_text("\n".join(json.dumps(each | {"at": time.time() - DAY}) for each in lines))
    notes.rename(notes.with_name(".".join(["run", str(int(started) - DAY * 10**9), *rest])))
    finish_detached(home)
    outcome = home.run("attach")
    assert outcome.out == "Tonight.\n" and "left out 1 older detached run" in outcome.err
    assert "Long ago" not in outcome.err

    finish_detached(home)
    home.run("threads", "restore", "t", "--yes")
    for flags in ((), ("--thread", "t")):
        assert "nothing is outstanding" in home.run("attach", *flags).err


def test_status_and_attach_open_nothing_of_old_detached_threads(home):
    finish_detached(home)
    home.run("attach")
    for path in [home.thread_file("t"), *home.data.glob("logs/t/*")]:
        path.unlink()
        os.mkfifo(path)  # opening it would hang
    assert not home.status() and "nothing is outstanding" in home.run("attach").err


def test_a_failing_on_idle_and_other_warnings_show_in_status_and_attach(home, server):
    home.configure(top='on_idle = ["sh", "-c", "echo no bus >&2; exit 7"]')
    server.script(say(""), say("Done."))
    finish_detached(home)
    empty, on_idle = home.status()["t"]["warnings"]
    assert "empty answer" in empty and on_idle.startswith("on_idle:") and "no bus" in on_idle
    assert "warning: on_idle:" in home.run("status").out
    shown = home.run("attach").err
    assert (shown.count("empty answer"), shown.count("no bus")) == (1, 1)
    assert not home.status()


def test_an_on_idle_that_fails_after_attach_has_left_brings_the_thread_back(home):
    home.configure(top='on_idle = ["sh", "-c", "until [ -e gate-a ]; do sleep 0.1; done; exit 7"]')
    home.run("run", "--detach", "--thread", "t", "go")
    assert home.run("attach").out == "Hello.\n" and not home.status()
    home.open_gate("a")
    home.wait_until_quiet()
    assert len(home.status()["t"]["warnings"]) == 1
    outcome = home.run("attach")
    assert not outcome.out and "on_idle:" in outcome.err and not home.status()


def test_an_on_idle_that_fails_for_a_question_shows_while_the_run_waits(home, server):
    home.configure(tools=["shell"], top='on_idle = ["false"]')
    server.script(call("shell", command="true"))
    home.run("run", "--detach", "--thread", "t", "go")
    wait_for(lambda: home.status()["t"]["warnings"])
    assert home.run("attach", code=4).err.count("on_idle:") == 1


def test_a_session_gets_its_own_events_when_the_log_has_no_room(home, server, monkeypatch):
    gate = threading.Event()
    server.script(say("Begun", gate.wait, *[" word"] * 300))

    async def scenario(disk):
        async with Agent.from_config().session(thread="t") as session:
            events = session.events()
            await session.send("go")
            chunks = await until(events, "text-delta")
            disk.fill()
            gate.set()
            return chunks + await until(events, "run-end")

    with small_disk(home) as disk:
        monkeypatch.setenv("AGENTCLI_HOME", str(home.data))
        chunks = asyncio.run(scenario(disk))
        assert "run-end" not in home.log("t")
    assert [chunk.seq for chunk in chunks] == list(range(len(chunks))) and text_of(chunks).count(
        "word"
    ) == 300


@pytest.mark.parametrize("fixture", ["journals", "run-log-1"])
def test_stored_runs_replay(home, fixture):
    shutil.copytree(REPOSITORY / "tests/fixtures" / fixture, home.data)
    assert home.status()["t"]["state"] == "done"
    outcome = home.run("attach", code=1)
    assert outcome.out == "Fine.\n" and "Broken." in outcome.err
    assert text_of(logged()) == "Fine." and not list(home.data.glob("runs/*"))
    assert "nothing is outstanding" in home.run("attach").err and not home.status()
