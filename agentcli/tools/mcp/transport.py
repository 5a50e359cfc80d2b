"""The two ways to an MCP server. Each bounds the size of a message, and keeps what it can tell about a failure."""

import asyncio
import json
import os
import subprocess
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from agentcli.config.mcp import McpConfig
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import UsageError
from agentcli.core.messages import encode, new_id, to_json
from agentcli.tools.mcp.http_client import http_client
from agentcli.tools.mcp.login import Login, required_variable
from agentcli.workspace.processes import Leader, Tree
from agentcli.workspace.workspace import Workspace

MAX_MESSAGE = 16 << 20
TOO_LARGE = f"it sent a message of more than {MAX_MESSAGE >> 20} MiB"
_STDERR_TAIL = 2_000
_READ_SIZE = 1 << 16
_EXIT_WAIT = 2  # seconds that a server has to end by itself once its stdin is closed, and again after TERM


class Stdio:
    """A server that is our child. The SDK's own transport is not used, because it reads a line of any length."""

    needs_login = False

    def __init__(
        self, config: McpConfig, folder: Path, workspace: Workspace, log: Callable[[bytes], object]
    ) -> None:
        assert config.command
        self.address = config.command[0]
        self.problem = ""  # why we stopped reading from it
        self._command = config.command
        self._variables = config.env
        self._workspace = replace(
            workspace, directory=folder / config.cwd if config.cwd else workspace.directory
        )
        self._mark = new_id()
        self._leader: Leader | None = None
        self._log = log
        self._stderr = b""

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        process = self._workspace.start(self._command, self._mark, [subprocess.PIPE] * 3, self._variables)
        assert process.stdin and process.stdout and process.stderr
        self._leader = Leader.of(process.pid)
        loop, stderr = asyncio.get_running_loop(), process.stderr.fileno()
        os.set_blocking(stderr, False)
        loop.add_reader(stderr, self._read_stderr, stderr)
        to_client, received = anyio.create_memory_object_stream[SessionMessage | Exception]()
        to_send, from_client = anyio.create_memory_object_stream[SessionMessage]()
        lines = asyncio.StreamReader(MAX_MESSAGE)
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(process.stderr)
            cleanup.callback(loop.remove_reader, stderr)
            cleanup.callback(self._read_stderr, stderr)
            with anyio.CancelScope(shield=True):
                stdout, _ = await loop.connect_read_pipe(
                    lambda: asyncio.StreamReaderProtocol(lines), process.stdout
                )
                stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
            cleanup.callback(stdout.close)
            tasks = [
                asyncio.create_task(self._receive(lines, to_client)),
                asyncio.create_task(_send(from_client, stdin)),
            ]
            try:
                yield received, to_send
            finally:
                with anyio.CancelScope(shield=True):
                    to_send.close()
                    received.close()
                    await self._stop(process)
                    for task in tasks:
                        task.cancel()
                    await asyncio.wait(tasks)

    def diagnostics(self) -> str:
        text = self._stderr.decode(errors="replace").strip()
        return f"\nThe end of its stderr:\n{text}" if text else ""

    async def kill(self, grace: float = 0) -> None:
        """Stops the server and whatever it started, even while the caller is being cancelled."""
        leaders = [self._leader] if self._leader else []
        with anyio.CancelScope(shield=True):
            await in_thread(lambda: Tree([self._mark], leaders).stop(grace))

    async def _stop(self, process: "subprocess.Popen[bytes]") -> None:
        with anyio.move_on_after(0 if self.problem else _EXIT_WAIT):
            while process.poll() is None:
                await anyio.sleep(0.01)
        await self.kill(_EXIT_WAIT if process.returncode is None else 0)
        process.poll()

    async def _receive(
        self, lines: asyncio.StreamReader, client: MemoryObjectSendStream[SessionMessage | Exception]
    ) -> None:
        with client:
            try:
                while line := await lines.readline():
                    if message := _parse(line):
                        with suppress(anyio.BrokenResourceError):  # a server that is ending may still write
                            await client.send(SessionMessage(message))
            except ValueError:
                self.problem = TOO_LARGE

    def _read_stderr(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(descriptor, _READ_SIZE)):
                asyncio.get_running_loop().remove_reader(descriptor)
            self._stderr = (self._stderr + data)[-_STDERR_TAIL:]
            self._log(data)


async def _send(client: MemoryObjectReceiveStream[SessionMessage], stdin: asyncio.WriteTransport) -> None:
    with client:
        async for each in client:
            if stdin.get_write_buffer_size() > MAX_MESSAGE:  # it has stopped reading
                stdin.abort()
                return
            stdin.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
    stdin.close()


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    """Returns the message in a line, or None for a line that holds none, such as a banner."""
    if b'"jsonrpc"' not in line:
        return None
    with suppress(ValueError):
        return types.jsonrpc_message_adapter.validate_json(line, by_name=False)
    with suppress(ValueError, RecursionError):  # perhaps only some of its text is not Unicode
        mended = encode(to_json(json.loads(line.decode(errors="replace"))))
        return types.jsonrpc_message_adapter.validate_json(mended, by_name=False)
    return None


class Http:
    def __init__(self, name: str, config: McpConfig, login: Login | None) -> None:
        assert config.url
        try:
            url = httpx2.URL(config.url)
        except httpx2.InvalidURL as error:
            raise UsageError(f"mcp.{name}.url: {error}") from None
        self.address = f"{url.scheme}://{url.netloc.decode()}"  # the rest may hold a key
        self.problem = ""
        self._url = config.url
        self._headers = _headers(name, config)
        self._login = login
        self._auth = login.auth() if login and login.is_stored else None
        self._status = 200

    @property
    def needs_login(self) -> bool:
        """Whether the server has refused us, and there is no login yet."""
        return bool(self._login and not self._auth and self._status == 401)

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        async with (
            http_client(
                headers=self._headers,
                auth=self._auth,
                timeout=None,  # `startup_timeout` and each tool's `timeout` are the limits
                event_hooks={"response": [self._note_status, _limit_body]},
            ) as client,
            streamable_http_client(
                self._url, http_client=client, max_sse_event_size=MAX_MESSAGE, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def diagnostics(self) -> str:
        if self._status in (401, 403) and not self._auth:
            return f" (HTTP {self._status}); check bearer_token_env and headers"
        return f" (HTTP {self._status})" if self._status >= 400 else ""

    async def _note_status(self, response: httpx2.Response) -> None:
        """Remembers the HTTP status, which the SDK's errors leave out."""
        if response.request.method == "POST":
            self._status = response.status_code


async def _limit_body(response: httpx2.Response) -> None:
    """Makes reading a body fail as it passes the limit, after decompression. The SDK bounds an event stream."""
    if response.is_success and response.headers.get("content-type", "").lower().startswith(
        "text/event-stream"
    ):
        return
    unlimited = response.aiter_bytes

    async def limited(chunk_size: int | None = None) -> AsyncGenerator[bytes, None]:
        size = 0
        async with aclosing(unlimited(chunk_size)) as pieces:
            async for piece in pieces:
                if (size := size + len(piece)) > MAX_MESSAGE:
                    raise httpx2.ReadError(TOO_LARGE)
                yield piece

    response.aiter_bytes = limited  # type: ignore[method-assign]


def _headers(name: str, config: McpConfig) -> dict[str, str]:
    headers = {header: value.strip() for header, value in config.headers.items()}
    headers |= {header: required_variable(name, source) for header, source in config.headers_env.items()}
    if config.bearer_token_env:
        headers["Authorization"] = f"Bearer {required_variable(name, config.bearer_token_env)}"
    for header, value in headers.items():
        if not (value.isascii() and value.isprintable()):  # the HTTP library's error would quote it
            raise UsageError(f"mcp.{name}: the value for the header {header} is not one line of ASCII")
    return headers
