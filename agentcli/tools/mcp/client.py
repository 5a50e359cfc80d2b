"""Talking to one MCP server: connecting on demand, listing and calling."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from mcp import Client, MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from agentcli.config.mcp import McpConfig
from agentcli.core.clipping import clip
from agentcli.core.errors import AgentError, ToolError
from agentcli.core.messages import Json, encode, to_json
from agentcli.tools.mcp import results
from agentcli.tools.mcp.login import Login
from agentcli.tools.mcp.transport import MAX_MESSAGE, Http, Stdio
from agentcli.tools.tool import ToolContext
from agentcli.workspace.workspace import Workspace

# Without a handler, Python prints the SDK's log records, tracebacks and all, on stderr.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


_LONGEST_PROGRESS = 1_000


class Listed(NamedTuple):
    """A tool as its server describes it."""

    name: str
    description: str
    schema: Any  # as it was sent, which may be anything
    is_read_only: bool


class _Connection:
    """One connection, held by a task of its own, because the SDK must be entered and left in the same task."""

    def __init__(self, transport: Stdio | Http) -> None:
        self.transport = transport
        self._client: Client | None = None
        self._failure: Exception = ConnectionError("the connection was closed")
        self._ready = asyncio.Event()
        self._scope = anyio.CancelScope()  # unlike `Task.cancel`, it lets the SDK finish stopping the server
        self._task = asyncio.create_task(self._hold())

    @property
    def usable(self) -> bool:
        return not (self._scope.cancel_called or self._task.done())

    async def client(self) -> Client:
        await self._ready.wait()
        if self._client is None:
            raise self._failure
        return self._client

    async def aclose(self) -> None:
        if isinstance(self.transport, Stdio) and not self._ready.is_set():
            await self.transport.kill()  # it is not reading yet, so it would not notice its stdin closing
        self._scope.cancel()
        await asyncio.wait([self._task])

    async def _hold(self) -> None:
        us = types.Implementation(name="agentcli", version=version("agentcli"))
        try:
            with self._scope:
                async with Client(
                    self.transport.streams(),
                    client_info=us,
                    cache=None,
                    middleware=[_tolerate_bad_tools],
                    # A model can read a result of any shape, and a server's patterns could run for ever.
                    validate_tool_results=False,
                ) as self._client:
                    self._ready.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self._ready.set()


class McpClient:
    def __init__(
        self,
        name: str,
        config: McpConfig,
        config_path: Path,
        workspace: Workspace,
        log: Callable[[bytes], object] = lambda _: None,
    ) -> None:
        """`log` is given the server's stderr."""
        self.name = name
        self.config = config.expanded(name)
        self.login = Login(name, self.config, config_path) if config.can_log_in else None
        self.instructions = ""  # the server's own, once its tools have been listed
        self._folder = config_path.parent
        self._workspace = replace(workspace, secrets=workspace.secrets - set(config.pass_env))
        self._log = log
        self._connection: _Connection | None = None

    async def list_tools(self) -> list[Listed]:
        if self._connection and self._connection.usable:
            with suppress(AgentError):  # it may have died while a chat was idle
                return await self._list(self._connection)
        return await self._list(self._connect())

    async def call(self, tool: str, args: Json, context: ToolContext) -> Any:
        try:
            return await self._call(tool, args, context)
        except SessionNotFoundError:  # the server forgot us, and so did not run the call
            return await self._call(tool, args, context)

    async def aclose(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.aclose()

    def _connect(self) -> _Connection:
        if not (self._connection and self._connection.usable):
            if self.config.command:
                self._connection = _Connection(Stdio(self.config, self._folder, self._workspace, self._log))
            else:
                self._connection = _Connection(Http(self.name, self.config, self.login))
        return self._connection

    async def _list(self, connection: _Connection) -> list[Listed]:
        seconds = self.config.startup_timeout
        try:
            with anyio.fail_after(seconds):
                client = await connection.client()
                self.instructions = client.instructions or ""
                return await _all_pages(client)
        except Exception as error:
            await connection.aclose()
            if refusal := self._login_error(connection, error):
                raise refusal from None
            late = f"no answer within {seconds:g}s (startup_timeout)"
            what = "did not start" if self.config.command else "cannot be used"
            reason = late if isinstance(error, TimeoutError) else _reason(connection, error)
            raise AgentError(self._error_message(connection, f"{what}: {reason}")) from None

    async def _call(self, tool: str, args: Json, context: ToolContext) -> Any:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            amount = f"{progress:.10g}" + (f"/{total:.10g}" if total else "")
            context.write(f"{amount} {message or ''}"[:_LONGEST_PROGRESS].rstrip() + "\n")

        is_new = not (self._connection and self._connection.usable)
        connection = self._connect()
        if is_new:
            await self._list(connection)  # the SDK needs the tool's schema to call it
        # A server on another machine is not trusted with the request context.
        shared = context.request_context if self.config.command else None
        try:
            result = await (await connection.client()).call_tool(
                tool,
                _sendable(args),
                progress_callback=report,
                meta=_sendable({"agentcli/requestContext": shared}) if shared else None,
            )
        except SessionNotFoundError:
            await connection.aclose()
            raise
        except ConnectionClosedError as error:
            if self.config.command:  # over HTTP, other calls may be doing well
                await connection.aclose()
            problem = f"stopped during the call, which may have had its effect: {_reason(connection, error)}"
            raise ToolError(self._error_message(connection, problem)) from None
        except (MCPError, OAuthError) as error:
            if refusal := self._login_error(connection, error):
                if connection.transport.needs_login:  # the next connection will use a login made meanwhile
                    await connection.aclose()
                raise refusal from None
            status = "" if self.config.command else connection.transport.diagnostics()
            raise ToolError(self.config.without_secrets(f"{error}{status}")) from None
        return results.convert(result, context.files)

    def _login_error(self, connection: _Connection, error: BaseException) -> AgentError | None:
        if self.login and isinstance(cause := _first(error), OAuthError):
            return self.login.explain(cause)
        return self.login.required() if self.login and connection.transport.needs_login else None

    def _error_message(self, connection: _Connection, problem: str) -> str:
        said = self.config.without_secrets(problem + connection.transport.diagnostics())
        return f"MCP server {self.name} ({connection.transport.address}) {said}"


async def _all_pages(client: Client) -> list[Listed]:
    tools, size, cursor = [], 0, None
    seen: set[str | None] = set()
    while cursor not in seen:
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools += [Listed(tool.name, tool.description or "", **(tool.meta or {})) for tool in page.tools]
        cursor = page.next_cursor or None
        if (
            size := size + len(page.model_dump_json(exclude={"tools": {"__all__": {"input_schema"}}}))
        ) > MAX_MESSAGE:
            raise ValueError(f"its list of tools is larger than {MAX_MESSAGE >> 20} MiB")
    return tools


async def _tolerate_bad_tools(message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
    """Rewrites a list of tools before the SDK checks it, since the SDK refuses all of it for one bad entry."""
    result = await send(message)
    if message.method != "tools/list" or not isinstance(result.get("tools"), list):
        return result
    named = [tool for tool in result["tools"] if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
    return result | {"tools": [_tidied(tool) for tool in named]}


def _tidied(tool: Json) -> Json:
    schema = tool.get("inputSchema")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    # The SDK reads the properties only to learn which arguments are also sent as headers.
    usable = (
        {name: each for name, each in properties.items() if isinstance(each, dict)}
        if isinstance(properties, dict)
        else {}
    )
    return {
        "name": tool["name"],
        "description": str(tool.get("description") or tool.get("title") or ""),
        "inputSchema": {"type": "object", "properties": usable},
        "_meta": {"schema": schema, "is_read_only": _is_read_only(tool.get("annotations"))},
    }


def _is_read_only(hints: object) -> bool:
    return isinstance(hints, dict) and hints.get("readOnlyHint") is True and not hints.get("destructiveHint")


def _sendable(value: Json) -> Any:
    """Replaces lone surrogates, which would crash the SDK's writer, and the connection with it."""
    return json.loads(encode(to_json(value)))


def _first(error: BaseException) -> BaseException:
    """Finds the error that lies behind the SDK's wrappers."""
    if isinstance(error, BaseExceptionGroup):
        return _first(error.exceptions[0])
    return _first(error.__cause__) if isinstance(error, ConnectionClosedError) and error.__cause__ else error


def _reason(connection: _Connection, error: BaseException) -> str:
    error = _first(error)
    if isinstance(error, ConnectionClosedError):
        return connection.transport.problem or "it closed the connection"
    if isinstance(error, OSError) and error.filename:
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    return clip(str(error) or type(error).__name__)
