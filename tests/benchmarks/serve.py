"""What readers of `serve` cost a live run, and what a reader that has stalled costs the server.

PYTHONPATH=tests python tests/benchmarks/serve.py [ROUNDS]
"""

import json
import selectors
import socket
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from support.home import Home, wait_for
from support.served import Served
from support.server import ModelServer, Reply, call, delta, say

READERS, STEPS = 50, 20
# Each step's text: 2,000 deltas a second, which is more than any model gives, and then as fast as loopback goes.
PACES = {
    "at 2,000 deltas a second": [delta(content="word ") * 20, 0.01] * 10,
    "at full speed": [delta(content="word ") * 1000],
}
MEGABYTE = delta(content="word " * 200) * 1000


def connect(served, path, body=None):
    payload = json.dumps(body) if body else ""
    head = f"Host: localhost\r\nAuthorization: Bearer {served.token}\r\nContent-Length: {len(payload)}"
    connection = socket.create_connection(("127.0.0.1", served.port))
    connection.sendall(f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\n{head}\r\n\r\n{payload}".encode())
    return connection


def time_run(home, served, thread, text, count):
    """The seconds from the first answer to the last request, while `count` pages show the thread."""
    gate, requests = threading.Event(), home.server.requests
    steps = [Reply([gate.wait, *text, *call("echo", text="x").body]) for _ in range(STEPS)]
    home.server.script(*steps, say("The end."))
    requests.clear()
    home.run("run", "--detach", "--max-steps", "100", "--thread", thread, "Go")
    wait_for(lambda: requests, "the first request")
    with ExitStack() as stack, selectors.DefaultSelector() as readers:
        for _ in range(count):
            reader = stack.enter_context(connect(served, f"/page/thread?thread={thread}"))
            assert reader.recv(1 << 16).startswith(b"HTTP/1.1 200")
            readers.register(reader, selectors.EVENT_READ, bytearray())
        time.sleep(0.5)
        began = time.time()
        gate.set()
        while readers.get_map():
            for key, _ in readers.select():
                key.data[:] = key.data[-20:] + key.fileobj.recv(1 << 20)
                if b"The end." in key.data:
                    readers.unregister(key.fileobj)
    while len(requests) <= STEPS:
        time.sleep(0.1)
    wait_for(lambda: not home.processes("--detach"), "the run's end")
    return requests[STEPS].at - began


def memory_beside_stalled_readers(home, served):
    """Yields the server's megabytes as a run writes, for a program and a page that both read nothing."""
    gates, process = [threading.Event() for _ in range(4)], psutil.Process(served.running.process.pid)
    home.server.script(say("So", *(piece for gate in gates for piece in (gate.wait, *[MEGABYTE] * 4))))
    body = {"messages": "Go", "memory": {"thread": "long"}}
    with connect(served, "/api/agents/main/stream", body):
        wait_for(lambda: "So" in home.log("long"), "the first delta")
        with connect(served, "/page/thread?thread=long"):
            for number, gate in enumerate(gates, 1):
                gate.set()
                wait_for(lambda number=number: logged(home) > number * 4e6, "four more megabytes")
                time.sleep(1)
                yield number * 4, process.memory_info().rss / 1e6


def logged(home):
    return sum(each.stat().st_size for each in home.data.glob("logs/long/*.jsonl"))


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 5
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(ModelServer()) as server,
        closing(Home(Path(folder), server)) as home,
    ):
        served = Served(home)
        for kind, (pace, text) in enumerate(PACES.items()):
            pairs = [
                [time_run(home, served, f"t{kind}-{turn}-{count}", text, count) for count in (0, READERS)]
                for turn in range(rounds)
            ]
            alone, watched = (statistics.median(each) for each in zip(*pairs, strict=True))
            print(
                f"A run {pace}: {alone:.2f} s, and with {READERS} readers {watched:.2f} s, {watched / alone:.2f} ×"
            )
        for written, held in memory_beside_stalled_readers(home, Served(home)):
            print(f"After {written} MB that nobody read, the server holds {held:.0f} MB")
