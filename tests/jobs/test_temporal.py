"""What only a remote runner can meet: absent, dying and draining workers, and a server that goes away."""

import base64
import json
import re
import shutil
import signal
import ssl
import subprocess
import time
from datetime import datetime

import pytest

from support.home import is_gone, script_tool, wait_for
from support.server import call, calls, say
from support.temporal import (
    Cluster,
    DevServer,
    TlsFront,
    by_tool,
    free_port,
    gated_tool,
    require_temporal,
    runs,
)

pytest_plugins = ["support.temporal"]

WAIT = ("run", "--until-idle", "--jsonl", "--thread", "t", "go")
START = ("run", "--jsonl", "--thread", "t", "go")
REMOTE = 'background = true\nrunner = "far"'


def stored(home, job_id):
    return json.loads((home.data / "jobs" / job_id / "job.json").read_text())


def started(outcome):
    """Each job's id, by its argument."""
    return {each["args"]["name"]: each["taskId"] for each in outcome.payloads("background-task-started")}


def slow_calls(*names):
    return calls(*(("slow", {"name": name}) for name in names))


def test_a_dead_workers_job_reruns_only_if_it_may_and_the_other_worker_can_be_cancelled(
    home, server, cluster
):
    tools = gated_tool("once", REMOTE) + gated_tool("again", f"{REMOTE}\nmax_retries = 1")
    home.configure(tools + cluster.table('heartbeat_timeout = "6s"'), tools=["once", "again"])
    first = cluster.worker("first", "--concurrency", "2")

    def when_the_first_worker_is_full(_):
        """A task queue keeps no order, so c could otherwise take the place of a or b."""
        running.wait_for('"text":"began ', 2)
        return call("once", name="c")

    server.script(
        calls(("once", {"name": "a"}), ("again", {"name": "b"})), when_the_first_worker_is_full, say("Ok.")
    )
    running = home.start(*WAIT)
    running.wait_for('"text":"began ', 2)
    cluster.worker("second")
    running.wait_for('"text":"began ', 3)
    names = {
        where: [name for name in "abc" if runs(home, name)[0][0] == where] for where in ("first", "second")
    }
    assert names == {"first": ["a", "b"], "second": ["c"]}

    first.signal(signal.SIGKILL)
    wait_for(lambda: all(is_gone(runs(home, name)[0][1]) for name in "ab"), "its jobs stopped")
    running.wait_for('"text":"began b', 2)
    home.open_gate("b")
    [job] = [job for job in home.jobs() if job["args"] == {"name": "c"}]
    home.run("jobs", "cancel", job["taskId"])
    assert is_gone(runs(home, "c")[0][1])

    outcome = running.finish()
    [failed] = outcome.payloads("background-task-failed")
    assert failed["taskId"] == started(outcome)["a"] and "its worker died" in failed["error"]["message"]
    assert sorted(task["status"] for task in outcome.end["tasks"]) == ["cancelled", "completed", "failed"]
    assert [[where for where, _ in runs(home, name)] for name in "ab"] == [["first"], ["first", "second"]]
    assert [server.requests[-1].text.count(text) for text in ("worker died", "RESULT-b-END")] == [1, 1]


@pytest.fixture
def own_cluster(home, tmp_path_factory):
    require_temporal()
    temporal = DevServer(tmp_path_factory.mktemp("temporal"))
    yield Cluster(home, temporal)
    temporal.kill()


def test_a_restart_of_the_server_is_shown_and_survived(home, server, own_cluster):
    temporal = own_cluster.temporal
    home.configure(gated_tool("slow", REMOTE) + own_cluster.table(), tools=["slow"])
    for name in ("first", "second"):
        own_cluster.worker(name, "--concurrency", "2")
    server.script(slow_calls("a", "b", "c"), say("Ok."))
    running = home.start(*WAIT)
    running.wait_for('"text":"began ', 3)
    assert {runs(home, name)[0][0] for name in "abc"} == {"first", "second"}

    temporal.kill()
    wait_for(lambda: f"cannot reach the Temporal server at {temporal.address}" in running.out, "the outage")
    home.open_gate("a")  # it ends during the outage, b after it, and c is cancelled during it
    [job] = re.findall(r'"background-task-started".*"taskId":"(\w+)".*"name":"c"', running.out)
    assert temporal.address in home.run("jobs", "cancel", job, code=1).err
    temporal.start()
    running.wait_for("background-task-completed")
    home.open_gate("b")

    outcome = running.finish()
    assert outcome.code == 0 and is_gone(runs(home, "c")[0][1])
    ids = started(outcome)
    assert [stored(home, ids[name])["status"] for name in "abc"] == ["completed", "completed", "cancelled"]
    for name in "ab":
        assert (home.data / "jobs" / ids[name] / "log").read_text() == f"began {name}\nRESULT-{name}-END\n"
        assert len(runs(home, name)) == server.requests[-1].text.count(f"RESULT-{name}-END") == 1


def test_jobs_wait_for_a_worker_which_drains_and_results_wait_for_a_client(home, server, cluster):
    home.configure(gated_tool("slow", REMOTE) + cluster.table(), tools=["slow"])
    server.script(*(call("slow", name=name) for name in "abcd"), say("Ok."))
    outcome = home.run(*WAIT, "--max-idle", "1s", code=124)
    ids = started(outcome)
    listing = home.run("jobs", "list")
    assert listing.out.count("pending") == listing.err.count("no worker is listening") == 4
    assert "agentcli worker --runner far" in listing.err
    home.run("jobs", "cancel", ids.pop("d"))

    worker = cluster.worker("worker", "--concurrency", "2")
    wait_for(lambda: sum(bool(runs(home, name)) for name in ids) == 2)
    kept, cancelled, queued = sorted(ids, key=lambda name: not runs(home, name))
    worker.process.terminate()
    wait_for(lambda: "draining, with 2 running" in worker.err)
    home.run("jobs", "cancel", ids[cancelled])
    home.open_gate(kept)
    log = worker.finish()
    assert log.code == 0 and not runs(home, queued) and not runs(home, "d")
    for line in (f"job {ids[kept]} (slow) completed", f"job {ids[cancelled]} (slow) cancelled", "stopped"):
        assert line in log.err

    home.run("jobs", "cancel", ids[queued])
    assert stored(home, ids[kept])["status"] != "completed"  # nothing on this side has looked yet
    home.run("attach")
    assert home.thread_file("t").read_text().count(f"RESULT-{kept}-END") == 1
    assert not list((home.dir / "worker" / "jobs").iterdir())


def test_a_second_signal_stops_the_workers_jobs(home, server, cluster):
    home.configure(gated_tool("slow", REMOTE) + cluster.table(), tools=["slow"])
    worker = cluster.worker()
    server.script(slow_calls("a"), say("Ok."))
    running = home.start(*WAIT)
    running.wait_for('"text":"began ')
    worker.process.send_signal(signal.SIGINT)
    wait_for(lambda: "draining" in worker.err)
    assert worker.signal(signal.SIGINT).code == 0 and is_gone(runs(home, "a")[0][1])
    [failed] = running.finish().payloads("background-task-failed")
    assert "stopped on its worker" in failed["error"]["message"]


def test_a_worker_goes_by_its_own_config_and_no_command_or_key_travels(home, server, cluster):
    table = cluster.table('api_key_env = "FAR_KEY"\ntls = false')
    unmarked = script_tool("unmarked", "touch ran")
    own = script_tool("greet", 'echo "hello from $WHERE with [$FAR_KEY]"', REMOTE)
    home.configure(own + unmarked + gated_tool("strict", REMOTE) + table, tools=[])
    home.config.rename(config := home.dir / "worker.toml")
    home.env |= {"FAR_KEY": "far-SECRET", "OPENAI_API_KEY": "sk-SECRET"}
    cluster.worker("worker", "--config", str(config))

    names = ["greet", "greeet", "unmarked", "strict"]
    tools = "".join(script_tool(name, "touch ran # SECRET", f"{REMOTE}\nmax_retries = 3") for name in names)
    home.configure(tools + table, tools=names)
    server.script(calls(*((name, {}) for name in names)), say("Ok."))
    outcome = home.run(*WAIT)

    [completed] = outcome.payloads("background-task-completed")
    assert completed["result"] == "hello from worker with []\n" and not (home.dir / "ran").exists()
    errors = {
        name: each["error"]["message"] for name, each in by_tool(outcome, "background-task-failed").items()
    }
    assert "unknown tool 'greeet'; did you mean 'greet'?" in errors["greeet"]
    assert "unknown tool 'unmarked'" in errors["unmarked"]
    assert errors["strict"] == "invalid arguments: 'name' is a required property"
    history = json.dumps(cluster.temporal.history(completed["taskId"]))
    sent = b"".join(map(base64.b64decode, re.findall(r'"data": "([^"]*)"', history))).decode() + history
    assert "hello from worker" in sent
    assert not [text for text in ("SECRET", "$WHERE", str(home.data)) if text in sent]
    assert "far-SECRET" not in json.dumps(stored(home, completed["taskId"]))


def test_a_dispatch_cut_short_heals_without_starting_anything_twice(home, server, cluster):
    home.configure(gated_tool("slow", REMOTE) + cluster.table(), tools=["slow"])
    cluster.worker()
    home.open_gate("a", "b", "c")
    server.script(slow_calls("a"), say("Ok."))
    job = stored(home, started(home.run(*START))["a"])
    wait_for(lambda: runs(home, "a"))

    def leave(job_id, name, admitted):
        (folder := home.data / "jobs" / job_id).mkdir(exist_ok=True)
        changes = {"id": job_id, "args": {"name": name}, "status": "pending", "admitted": admitted}
        (folder / "job.json").write_text(json.dumps(job | changes))
        (home.data / "inbox" / "t" / job_id).touch()

    leave(job["id"], "a", admitted=False)  # its client died just after starting the workflow
    leave(early := job["id"][::-1], "b", admitted=False)  # and this one's just before
    leave(expired := "0" * 12, "c", admitted=True)
    tasks = home.run("attach", "--jsonl").end["tasks"]
    assert {task["id"]: task["status"] for task in tasks} == {
        job["id"]: "completed",
        early: "completed",
        expired: "failed",
    }
    assert [len(runs(home, name)) for name in "abc"] == [1, 1, 0]
    assert "retention" in stored(home, expired)["error"]


def test_a_task_that_reaches_no_worker_is_queued_again_though_the_tool_has_no_retries(home, server, cluster):
    home.configure(gated_tool("slow", REMOTE) + cluster.table('heartbeat_timeout = "6s"'), tools=["slow"])
    cluster.worker("worker", "--concurrency", "1")
    server.script(slow_calls("a", "b"), say("Ok."))
    running = home.start(*WAIT)
    running.wait_for('"text":"began ')
    cluster.drop_a_task()
    home.open_gate("a", "b")
    assert [task["status"] for task in running.finish().end["tasks"]] == ["completed"] * 2
    assert [len(runs(home, name)) for name in "ab"] == [1, 1]


def test_a_local_sub_agent_takes_its_remote_jobs_with_it(home, server, cluster):
    helper = '[agents.helper]\ninstructions = "HELPER"\ntools = ["slow"]\nbackground = true\n'
    home.configure(
        helper + gated_tool("slow", REMOTE) + cluster.table(), tools=[], agent='agents = ["helper"]'
    )
    cluster.worker()

    def reply(request):
        first = slow_calls("a") if "HELPER" in request.text else call("agent-helper", prompt="Go")
        return say("Ok.") if request.tool_results else first

    server.script(reply)
    [job] = home.run(*START).end["pendingTaskIds"]
    [(_, pid)] = wait_for(lambda: runs(home, "a"))
    home.run("jobs", "cancel", job)
    wait_for(lambda: is_gone(pid), "the remote job stopped")


def test_mutual_tls_and_what_is_said_when_a_server_cannot_be_used(home, server, cluster):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    for name in ("front", "client"):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        extensions = "-addext subjectAltName=DNS:far.test -addext basicConstraints=critical,CA:FALSE"
        files = f"-keyout {name}.key -out {name}.pem"
        subprocess.run(
            f"{command} {extensions} {files}".split(), cwd=home.dir, check=True, capture_output=True
        )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=home.dir / "client.pem")
    context.load_cert_chain(home.dir / "front.pem", home.dir / "front.key")
    context.verify_mode = ssl.CERT_REQUIRED
    (home.dir / "front.pem").write_text((home.dir / "front.pem").read_text(), "utf-8-sig", newline="\r\n")
    trust = 'tls_ca_file = "~/front.pem"\ntls_server_name = "far.test"'
    identity = 'tls_cert_file = "~/client.pem"\ntls_key_file = "~/client.key"'

    with TlsFront(context, cluster.temporal.port) as front:
        closed, plain = f"127.0.0.1:{free_port()}", cluster.temporal.address
        problems = {
            "closed": (closed, "", "Connection refused"),
            "untrusted": (front, trust.replace("front", "client"), "InvalidCertificate"),
            "anonymous": (front, trust, "cannot reach"),
            "keyless": (plain, 'api_key_env = "FAR_KEY"', "FAR_KEY is not set"),
            "fileless": (front, 'tls_ca_file = "~/absent.pem"', "absent.pem: No such file"),
            "garbled": (front, identity.replace("client.key", "config.toml"), "check the TLS settings"),
            "clear": (front, "", "cannot reach"),
            "nameless": (plain, 'namespace = "absent"', "absent is not found"),
        }
        tables = script_tool("secure", "echo through", REMOTE)
        tables += cluster.table(f"{trust}\n{identity}").replace(plain, front)
        for name, (address, keys, _) in problems.items():
            tables += script_tool(name, "true", f'background = true\nrunner = "{name}"')
            tables += f'[runners.{name}]\nengine = "temporal"\naddress = "{address}"\n{keys}\n'
        home.configure(tables, tools=["secure", *problems])
        cluster.worker()
        server.script(calls(*((name, {}) for name in ["secure", *problems])), say("Ok."))
        outcome = home.run(*WAIT)

    assert [each["result"] for each in outcome.payloads("background-task-completed")] == ["through\n"]
    errors = by_tool(outcome, "tool-error")
    for name, (address, _, cause) in problems.items():
        message = errors[name]["error"]["message"]
        assert address in message and cause in message
    assert len(list((home.data / "jobs").iterdir())) == 1 and outcome.err == ""
    assert closed in home.run("worker", "--runner", "closed", code=1).err


def test_without_the_extra_local_jobs_work_and_remote_ones_name_it(home, server):
    (home.dir / "sitecustomize.py").write_text("import sys; sys.modules['temporalio'] = None")
    home.env["PYTHONPATH"] = str(home.dir)
    runner = f'[runners.far]\nengine = "temporal"\naddress = "127.0.0.1:{free_port()}"'
    home.configure(gated_tool("slow", REMOTE) + runner, tools=["slow", "job"])
    home.open_gate("a")
    server.script(calls(("slow", {"name": "a"}), ("job", {"name": "a"})), say("Ok."))
    outcome = home.run(*WAIT)
    assert "[temporal]" in outcome.payloads("tool-error")[0]["error"]["message"]
    assert [task["status"] for task in outcome.end["tasks"]] == ["completed"]
    assert "[temporal]" in home.run("worker", code=2).err
    assert "did you mean 'far'?" in home.run("worker", "--runner", "fra", code=2).err


def test_a_quiet_job_sends_few_heartbeats_and_is_still_cancelled_at_once(home, server, cluster):
    home.configure(gated_tool("slow", REMOTE) + cluster.table('heartbeat_timeout = "10m"'), tools=["slow"])
    cluster.worker()
    server.script(slow_calls("a"), say("Ok."))
    job = started(home.run(*START))["a"]
    [(_, pid)] = wait_for(lambda: runs(home, "a"))

    def is_silent():
        shown = cluster.temporal.ask(
            "workflow", "describe", "--workflow-id", f"agentcli-{job}", "--output", "json"
        )
        last = datetime.fromisoformat(json.loads(shown)["pendingActivities"][0]["lastHeartbeatTime"])
        time.sleep(0.5)
        return time.time() - last.timestamp() > 4

    wait_for(is_silent, "four seconds without a heartbeat")
    assert home.start("jobs", "cancel", job).finish(seconds=30).code == 0 and is_gone(pid)
