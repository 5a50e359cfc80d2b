"""A real Temporal dev server on loopback, and workers that have data directories of their own.

Test modules import this before naming it as a plugin for its fixtures, hence PYTEST_DONT_REWRITE.
"""

import asyncio
import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from importlib.util import find_spec
from uuid import uuid4

import pytest

from support.home import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def require_temporal():
    if not find_spec("temporalio"):
        pytest.skip("the [temporal] extra is not installed")
    if not shutil.which("temporal"):
        pytest.skip("the `temporal` command is not on PATH; conda-forge has it as temporalio-cli")


class DevServer:
    """It keeps its data in `directory`, so it can be killed and started again."""

    def __init__(self, directory):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._command = [shutil.which("temporal"), "--disable-config-file"]
        self._options = {"env": {"HOME": str(directory)}, "cwd": directory, "stdin": subprocess.DEVNULL}
        self._directory = directory
        self.start()

    def start(self):
        options = [
            "--ip",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--headless",
            "--db-filename",
            "temporal.db",
        ]
        with (self._directory / "server.log").open("wb") as log:
            self.process = subprocess.Popen(
                [*self._command, "server", "start-dev", *options], stdout=log, stderr=log, **self._options
            )
        try:
            wait_for(self._is_ready, "the Temporal server", 60)
        except BaseException:
            self.kill()
            raise

    def _is_ready(self):
        log = (self._directory / "server.log").read_text()
        assert self.process.poll() is None, log
        return f":{self.port}" in log

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, *args):
        """Runs the `temporal` command against this server."""
        command = [*self._command, *args, "--address", self.address]
        return subprocess.run(command, capture_output=True, text=True, check=True, **self._options).stdout

    def history(self, job_id):
        shown = self.ask("workflow", "show", "--workflow-id", f"agentcli-{job_id}", "--output", "json")
        return json.loads(shown)["events"]


class Cluster:
    """The runner `far`: a task queue of its own, and the workers that a test starts on it."""

    def __init__(self, home, temporal):
        self.home = home
        self.temporal = temporal
        self._queue = uuid4().hex

    def table(self, keys=""):
        address, queue = self.temporal.address, self._queue
        return f'[runners.far]\nengine = "temporal"\naddress = "{address}"\ntask_queue = "{queue}"\n{keys}\n'

    def worker(self, name="worker", *args, env=None):
        """It shares the home's working directory, where the gates are."""
        env = self.home.env | {"AGENTCLI_HOME": str(self.home.dir / name), "WHERE": name} | (env or {})
        worker = self.home.start("worker", "--runner", "far", *args, env=env)
        wait_for(lambda: "listening" in worker.err or worker.process.poll() is not None, "the worker", 60)
        assert "listening" in worker.err, worker.err
        return worker

    def drop_a_task(self):
        """Takes the next job off the queue and does nothing, as when the answer to a poll is lost."""
        from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest
        from temporalio.client import Client

        async def poll():
            client = await Client.connect(self.temporal.address)
            request = PollActivityTaskQueueRequest(namespace="default", task_queue={"name": self._queue})
            return await client.workflow_service.poll_activity_task_queue(request)

        assert asyncio.run(poll()).task_token


class TlsFront:
    """Puts TLS before a port, since the dev server has none. Entering it gives its address."""

    def __init__(self, context, port):
        context.set_alpn_protocols(["h2"])
        self._context = context
        self._port = port
        self._ready = Future()

    def __enter__(self):
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()])
        self._thread.start()
        return f"127.0.0.1:{self._ready.result(30)}"

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._join, "127.0.0.1", 0, ssl=self._context)
        self._ready.set_result(listener.sockets[0].getsockname()[1])
        await self._closing.wait()
        listener.close()

    async def _join(self, reader, writer):
        async def copy(source, target):
            with closing(target), suppress(OSError):
                while data := await source.read(1 << 16):
                    target.write(data)

        behind_reader, behind_writer = await asyncio.open_connection("127.0.0.1", self._port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy(reader, behind_writer), copy(behind_reader, writer))


def gated_tool(name, keys=""):
    """It notes where it runs, prints a line, and waits for the gate of its argument."""
    script = (
        'echo "$1 $WHERE $$" >> ran; echo "began $1"; '
        'until [ -e "gate-$1" ]; do sleep 0.05; done; echo "RESULT-$1-END"'
    )
    command = json.dumps(["sh", "-c", script, "sh", "{name}"])
    return f'[tools.{name}]\ncommand = {command}\nparameters.name = {{ type = "string" }}\n{keys}\n'


def runs(home, name):
    """The place and pid of each run of a gated tool with this argument."""
    lines = (home.dir / "ran").read_text().splitlines() if (home.dir / "ran").exists() else []
    found = [line.split(" ") for line in lines]
    return [(where, int(pid)) for argument, where, pid in found if argument == name]


def by_tool(outcome, chunk_type):
    return {payload["toolName"]: payload for payload in outcome.payloads(chunk_type)}


@pytest.fixture(scope="session")
def shared_temporal(tmp_path_factory):
    require_temporal()
    temporal = DevServer(tmp_path_factory.mktemp("temporal"))
    yield temporal
    temporal.kill()


@pytest.fixture
def cluster(home, shared_temporal):
    return Cluster(home, shared_temporal)
