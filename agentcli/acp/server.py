"""The connection to an editor, and the requests that it makes."""

import asyncio
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, cast

from acp import PROTOCOL_VERSION, Agent, RequestError, schema, stdio_streams
from acp.agent.connection import AgentSideConnection
from acp.connection import StreamDirection, StreamEvent

from agentcli.acp import inputs
from agentcli.acp.session import EditorSession
from agentcli.app import projects
from agentcli.app.runtime import Runtime
from agentcli.config.resolve import Options
from agentcli.config.settings import Settings
from agentcli.core.errors import UsageError, explain
from agentcli.core.messages import new_id, timestamp
from agentcli.threads.origin import Origin
from agentcli.threads.store import DEFAULT_RESOURCE
from agentcli.threads.thread import Thread

_PAGE = 50  # sessions in one answer to `session/list`
_NOT_FOUND, _INVALID_PARAMS, _INTERNAL_ERROR = -32002, -32602, -32603


async def serve(config: Path | None, agent: str | None, settings: Settings, lifeline: int) -> None:
    """Serves the editor on stdin and stdout, until it closes them or `lifeline`, or a signal comes."""
    reader, writer = await stdio_streams()
    # The streams are copies. No hook, tool or library can now read or write the protocol's.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)

    loop, is_gone = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, is_gone.set)
    loop.add_reader(lifeline, is_gone.set)
    server = Server(config, agent, settings)
    connection = AgentSideConnection(
        cast(Agent, server), writer, reader, listening=False, observers=[server.observe]
    )
    listening = asyncio.create_task(connection.listen())
    listening.add_done_callback(lambda _: is_gone.set())
    await is_gone.wait()
    loop.remove_reader(lifeline)
    try:
        await server.leave()
    finally:
        await connection.close()


class Server:
    """Each public coroutine but `leave` answers the protocol's method of that name. A session's id is its thread's."""

    def __init__(self, config: Path | None, agent: str | None, settings: Settings) -> None:
        self._config = config
        self._agent = agent
        self._settings = settings
        self._sessions: dict[str, EditorSession] = {}

    def on_connect(self, editor: AgentSideConnection) -> None:
        self._editor = editor

    def observe(self, event: StreamEvent) -> None:
        """An editor can take a new session's updates only once it has been told the id."""
        match event.direction, event.message:
            case StreamDirection.OUTGOING, {"result": {"sessionId": session_id}}:
                self._sessions[session_id].start_sending()

    async def leave(self) -> None:
        """Closes every session. One that fails to hand its work over does not hold up the others."""
        leaving = [session.leave() for session in self._sessions.values()]
        for error in await asyncio.gather(*leaving, return_exceptions=True):
            if isinstance(error, Exception):
                with suppress(OSError):
                    print(f"agentcli: {explain(error)}", file=sys.stderr)

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="agentcli", version=version("agentcli")),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True),
                session_capabilities=schema.SessionCapabilities(list=schema.SessionListCapabilities()),
            ),
        )

    async def new_session(self, cwd: str, **request: Any) -> schema.NewSessionResponse:
        with _explained():
            runtime, directory = Runtime.load(self._config), inputs.directory(cwd)
            resource = runtime.table(self._agent, self._settings, directory).resource
            thread = runtime.threads.open(new_id(), resource)
            session = await self._open(runtime, thread, directory, **request)
        return schema.NewSessionResponse(session_id=thread.id, modes=session.modes())

    async def load_session(self, cwd: str, session_id: str, **request: Any) -> schema.LoadSessionResponse:
        with _explained():
            runtime, directory = Runtime.load(self._config), inputs.directory(cwd)
            thread = runtime.threads.open(session_id, self._settings.resource)
            if not thread.path.exists():
                raise RequestError(_NOT_FOUND, f"there is no thread {session_id!r}; start a new one")
            if earlier := self._sessions.pop(session_id, None):
                await earlier.leave()
            own = projects.other_directory(thread, directory)
            is_moved = bool(own and own.is_dir())
            session = await self._open(runtime, thread, own if own and is_moved else directory, **request)
            if is_moved:
                session.updates.note(f"This thread works in {own}.")
            session.start_sending()
            await session.flush()
        return schema.LoadSessionResponse(modes=session.modes())

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        with _explained():
            if not (cursor or "0").isdecimal():
                raise UsageError(f"{cursor!r} is not a cursor that session/list gave")
            start = int(cursor or 0)
            found = list(
                islice(self._threads_in(Path(cwd).resolve() if cwd else None), start, start + _PAGE + 1)
            )
            sessions = [
                schema.SessionInfo(
                    session_id=thread.id,
                    cwd=cwd or directory,
                    title=thread.details().title or None,
                    updated_at=timestamp(thread.path.stat().st_mtime),
                )
                for thread, directory in found[:_PAGE]
            ]
        return schema.ListSessionsResponse(
            sessions=sessions, next_cursor=str(start + _PAGE) if len(found) > _PAGE else None
        )

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        with _explained():
            await self._session(session_id).set_mode(mode_id)

    async def prompt(self, session_id: str, prompt: list[inputs.Block], **_: Any) -> schema.PromptResponse:
        with _explained():
            reason = await self._session(session_id).prompt(inputs.message(prompt))
        return schema.PromptResponse(stop_reason=reason)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            session.cancel()

    async def _open(
        self,
        runtime: Runtime,
        thread: Thread,
        directory: Path,
        mcp_servers: list[object] | None = None,
        additional_directories: list[str] | None = None,
        system_prompt: object = None,
        **_: Any,
    ) -> EditorSession:
        if additional_directories or system_prompt:
            raise UsageError("additionalDirectories and systemPrompt are not supported; leave them out")
        servers, warnings = inputs.mcp_servers(mcp_servers or [])
        options = Options(self._settings, mcp_servers=servers)
        session = EditorSession(self._editor, runtime, self._agent, options, thread, directory)
        await session.open()
        self._sessions[thread.id] = session
        for warning in warnings:
            session.updates.note(warning)
        return session

    def _session(self, session_id: str) -> EditorSession:
        if session_id not in self._sessions:
            raise RequestError(_NOT_FOUND, f"session {session_id!r} is not open; load it first")
        return self._sessions[session_id]

    def _threads_in(self, directory: Path | None) -> Iterator[tuple[Thread, str]]:
        """Yields the user's threads, the latest first, each with the directory that it works in."""
        runtime = Runtime.load(self._config)
        resource = runtime.table(self._agent, self._settings, directory).resource or DEFAULT_RESOURCE
        for thread in runtime.threads.newest_first():
            is_listed = thread.resource == resource and not thread.parent
            origin = Origin.load(thread.root, thread.id) if is_listed else None
            if origin and directory in (None, Path(origin.directory)):
                yield thread, origin.directory


@contextmanager
def _explained() -> Iterator[None]:
    """Turns a failure into an error whose message the editor can show."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        explained = explain(error)
        code = _INVALID_PARAMS if isinstance(explained, UsageError) else _INTERNAL_ERROR
        raise RequestError(code, str(explained)) from None
