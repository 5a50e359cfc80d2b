"""A scripted model on loopback that refuses what a real provider would refuse."""

import itertools
import json
import socket
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.strict import PROTOCOLS

DONE = b"data: [DONE]\n\n"
DROP = object()  # in a body: cut the connection here
_call_numbers = itertools.count(1)


@dataclass
class Reply:
    """In `body`, bytes are sent, a number is a pause in seconds, and a function is called."""

    body: Iterable
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    at: float = field(default_factory=time.time)
    connection: socket.socket | None = field(default=None, repr=False, compare=False)

    @property
    def api(self):
        return next((api for ending, (api, _) in PROTOCOLS.items() if ending in self.path), None)

    @property
    def messages(self):
        return self.body.get("messages", [])

    @property
    def pieces(self):
        """The conversation in any protocol, as a flat list."""
        if self.api == "anthropic":
            return [(turn["role"], block) for turn in self.messages for block in turn["content"]]
        if self.api == "gemini":
            return [(turn["role"], part) for turn in self.body["contents"] for part in turn["parts"]]
        return self.messages or self.body["input"]

    @property
    def last(self):
        """The content of the newest message."""
        return self.messages[-1]["content"]

    @property
    def text(self):
        return json.dumps(self.body.get("messages", self.body), ensure_ascii=False)

    @property
    def tool_names(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]

    @property
    def tool_results(self):
        return [message["content"] for message in self.messages if message["role"] == "tool"]


def sse(data):
    return b"data: " + json.dumps(data, ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, **fields):
    return sse({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def ending(reason="stop"):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return delta(reason) + sse({"choices": [], "usage": usage}) + DONE


def say(*pieces, finish="stop"):
    """An answer with one delta a string; other pieces go into the body as they are."""
    return Reply([*(delta(content=p) if isinstance(p, str) else p for p in pieces), ending(finish)])


def calls(*pairs):
    """Parallel calls, each (name, arguments). Arguments given as a string are sent verbatim."""
    body = []
    for index, (name, args) in enumerate(pairs):
        head = {"index": index, "id": f"call_{next(_call_numbers)}", "type": "function"}
        arguments = args if isinstance(args, str) else json.dumps(args)
        body.append(delta(tool_calls=[head | {"function": {"name": name, "arguments": ""}}]))
        body.append(delta(tool_calls=[{"index": index, "function": {"arguments": arguments}}]))
    return Reply([*body, ending("tool_calls")])


def call(tool, /, **args):
    return calls((tool, args))


def response(status, body, **headers):
    """A body in one piece: bytes, or a value to send as JSON."""
    return Reply([body if isinstance(body, bytes) else json.dumps(body).encode()], status, headers)


def refuse(status, message, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    body = json.dumps({"error": {"message": message}}).encode()
    return Reply([body], status, {"content-type": "application/json"} | headers)


class ModelServer:
    def __init__(self):
        self.requests = []
        self.faults = []
        self.lenient = False
        self.script(say("Hello."))
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def script(self, *replies):
        """Replies, or functions from a request to one, in order. The last one repeats."""
        self._replies = itertools.chain(replies, itertools.repeat(replies[-1]))

    def reply_to(self, request):
        self.requests.append(request)
        check = dict(PROTOCOLS.values()).get(request.api)
        if check and not self.lenient and (fault := check(request.body)):
            self.faults.append(fault)
            return refuse(400, fault)
        reply = next(self._replies)
        return reply(request) if callable(reply) else reply

    def assert_each_request_extends_the_last(self):
        for earlier, later in itertools.pairwise(self.requests):
            assert later.messages[: len(earlier.messages)] == earlier.messages
            assert later.body.get("tools") == earlier.body.get("tools")

    def assert_each_conversation_extends_the_last(self):
        """For any protocol. A turn may gain blocks at its end, where messages of one role are merged."""
        for earlier, later in itertools.pairwise(self.requests):
            assert later.pieces[: len(earlier.pieces)] == earlier.pieces

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    block_on_close = False

    def handle_error(self, *_):
        error = sys.exception()
        if not isinstance(error, ConnectionError):  # tests kill clients on purpose
            self.model.faults.append(repr(error))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        length = int(self.headers.get("content-length", 0))
        raw = self.rfile.read(length)
        if len(raw) < length:
            raise ConnectionError
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, json.loads(raw or "{}"), connection=self.connection)
        reply = self.server.model.reply_to(request)
        self.send_response(reply.status)
        for name, value in (reply.headers | {"transfer-encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in reply.body:
            if piece is DROP:
                self.close_connection = True
                return
            if isinstance(piece, bytes):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            elif callable(piece):
                piece()
            else:
                time.sleep(piece)
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST
