"""A full disk, damaged job files, and the formats that users have stored."""

import json
import shutil
import threading

import pytest

from agentcli.core.errors import StorageError
from agentcli.core.messages import File
from agentcli.jobs.stopping import tree_of
from agentcli.jobs.store import JobStore

from support.damage import with_each_value_wrong
from support.disk import small_disk
from support.home import REPOSITORY, script_tool, wait_for
from support.server import call, calls, say

FIXTURES = REPOSITORY / "tests" / "fixtures"


def test_a_log_that_fills_the_disk_is_cut(home, server):
    home.configure(script_tool("tool", "yes | head -c 3000000; echo THE-END"), ["tool"])
    server.script(call("tool"), say("Ok."))
    with small_disk(home):
        assert home.run("run", "go").out == "Ok.\n" and server.requests[-1].last.endswith("THE-END\n")
        [log] = home.data.glob("jobs/*/log")
        assert "because the disk was full" in log.read_text() and log.read_text().endswith("THE-END\n")


def test_a_function_that_returns_on_a_full_disk_runs_once_and_the_run_says_why_it_waits(home, server):
    (home.dir / "f.py").write_text(
        "import os, time\n"
        "def pay():\n"
        "    print('paid', file=open('ran', 'a'), flush=True)\n"
        "    while not os.path.exists('gate-a'):\n"
        "        time.sleep(0.02)\n"
        "    return 'RECEIPT' + '.' * 10_000\n"
    )
    home.configure('[tools.pay]\nfunction = "f.py:pay"\nbackground = true\nmax_retries = 1', ["pay"])
    server.script(call("pay"), say("Ok."))
    with small_disk(home) as disk:
        running = home.start("run", "--until-idle", "--jsonl", "go")
        running.wait_for_turns(1)
        disk.fill()
        home.open_gate("a")
        running.wait_for("is full")
        disk.empty()
        assert running.finish().code == 0 and "RECEIPT" in server.requests[-1].last
        assert (home.dir / "ran").read_text() == "paid\n"


def test_deleting_a_thread_with_a_running_job_frees_a_full_disk(home, server):
    server.script(call("job", name="a"), say("Ok."))
    with small_disk(home) as disk:
        home.run("run", "--thread", "t", "go")
        disk.fill()
        home.run("threads", "delete", "t", "--yes")
        assert shutil.disk_usage(disk.path).free and not list(home.data.glob("jobs/*/job.json"))
        wait_for(lambda: not home.processes(), "every process gone")


def test_on_a_full_disk_a_timer_is_cancelled_and_a_detached_run_says_how_it_ended(home, server):
    home.configure(tools=["wake_me"])
    gate = threading.Event()
    server.script(call("wake_me", after="1h", note="Look"), say("Ok."), say(gate.wait, "x" * 20_000))
    with small_disk(home) as disk:
        home.run("run", "--thread", "timer", "go")
        home.run("run", "--detach", "--thread", "cut", "go")
        wait_for(lambda: len(server.requests) == 3)
        disk.fill()
        gate.set()
        home.wait_until_quiet()
        disk.fill()
        home.run("stop", "--thread", "timer", "--jobs")
        assert [job["status"] for job in home.jobs()] == ["cancelled"]
        assert "free some space" in home.run("send", "--thread", "timer", "Hi", code=1).err
        line = home.status()["cut"]
        assert line["state"] == "failed" and "free some space" in line["detail"]
        assert "free some space" in home.run("attach", "--thread", "cut", code=1).err


def test_an_empty_job_file_is_named_and_the_rest_is_listed_and_delivered(home, server):
    server.script(calls(("job", {"name": "a"}), ("job", {"name": "b"})), say("Ok."))
    started = home.run("run", "--jsonl", "--thread", "t", "go").payloads("background-task-started")
    ids = {each["args"]["name"]: each["taskId"] for each in started}
    home.open_gate("a", "b")
    wait_for(lambda: not home.processes())
    path = home.data / "jobs" / ids["a"] / "job.json"
    whole = path.read_bytes()
    path.write_bytes(b"")

    listed = home.run("jobs", "list")
    assert str(path) in listed.err and ids["b"] in listed.out
    assert str(path) in home.run("jobs", "show", ids["a"], code=1).err
    assert str(path) in home.run("attach", code=None).err and "RESULT-b-END" in server.requests[-1].last
    assert str(path) in home.run("attach", code=1).err
    path.write_bytes(whole)  # its result is still owed
    home.run("attach")
    assert [server.requests[-1].text.count(f"RESULT-{name}-END") for name in "ab"] == [1, 1]


@pytest.fixture
def stored(tmp_path):
    for number in (2, 3):
        shutil.copytree(FIXTURES / f"format-{number}" / "jobs", tmp_path / "jobs", dirs_exist_ok=True)
    return tmp_path


@pytest.mark.parametrize(
    "damage",
    [
        *(
            b"null",
            b"[]",
            b"{}",
            b'{"format": 2',
            bytes(100),
            b"\xff",
            pytest.param(b"[" * 100_000, id="deep"),
        ),
        *({"created_at": None}, {"status": "runing"}, {"args": 1}, {"launch": {"x": 1}}, {"id": "other"}),
        *({"format": "2"}, {"format": 4}),
    ],
    ids=repr,
)
def test_any_damage_harms_one_job_only(stored, damage):
    problems = []
    store = JobStore(stored, problems.append)
    first, *others = store.all()
    path = store.folder(first.id) / "job.json"
    is_bytes = isinstance(damage, bytes)
    path.write_bytes(damage if is_bytes else json.dumps(json.loads(path.read_bytes()) | damage).encode())
    assert store.all() == store.all() == others
    assert len(problems) == 1 and str(path) in problems[0]


def test_any_wrong_value_in_a_job_is_either_harmless_or_named(stored):
    store = JobStore(stored)
    for path in stored.glob("jobs/*/job.json"):
        for data in with_each_value_wrong(json.loads(path.read_bytes())):
            path.write_text(json.dumps(data))
            try:
                job = store.load(path.parent.name)
            except StorageError as error:
                assert str(error).startswith(str(path))
            else:
                assert job.describe() and tree_of([job]) and all(File(**each).name for each in job.files)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_each_format_opens_whole(number):
    """The fixtures are never regenerated: they stand for what users have on disk."""
    store = JobStore(FIXTURES / f"format-{number}")
    assert store.ids()
    for job_id in store.ids():
        data = json.loads((store.folder(job_id) / "job.json").read_bytes())
        dumped = store.load(job_id).dump()
        assert (
            data.pop("format") == number
            and (dumped["launch"] or {}).items() >= (data.pop("launch") or {}).items()
        )
        assert dumped.items() >= data.items()
