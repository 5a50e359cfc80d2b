"""One session of an editor: its prompts, its questions, its mode, and what becomes of its work."""

import asyncio
import logging
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from acp import RequestError, schema
from acp.agent.connection import AgentSideConnection

from agentcli.acp import permissions
from agentcli.acp.updates import Update, Updates
from agentcli.app.other_runs import OtherRuns
from agentcli.app.runtime import Runtime
from agentcli.app.threads import Threads
from agentcli.config.resolve import Options
from agentcli.config.settings import Settings
from agentcli.context.skills import by_command
from agentcli.core.chunks import Chunk
from agentcli.core.errors import AgentError, UsageError, unknown
from agentcli.core.events import CallAnswered, CallProgress
from agentcli.core.messages import Json, Message, ToolCall, ToolResult, new_id
from agentcli.core.questions import Answer, Question
from agentcli.loop.run_context import Frontend
from agentcli.threads.thread import Thread
from agentcli.ui.sanitize import one_line

_POLL = 0.2  # a run that is killed logs nothing
_FAILURES = ("error", "usage")
_LIMITS: dict[str, schema.StopReason] = {"length": "max_tokens", "tool-calls": "max_turn_requests"}


class _Mode(NamedTuple):
    description: str
    settings: Json


_MODES = {
    "ask": _Mode("Ask before changes and commands.", {"auto": False, "plan": False}),
    "auto": _Mode(
        "Change this project, and run commands in the sandbox, without asking.",
        {"auto": True, "no_auto": False, "plan": False},
    ),
    "plan": _Mode("Look and propose; change nothing.", {"auto": False, "plan": True}),
}


class EditorSession:
    def __init__(
        self,
        editor: AgentSideConnection,
        runtime: Runtime,
        agent: str | None,
        options: Options,
        thread: Thread,
        directory: Path,
    ) -> None:
        self._editor = editor
        self._thread = thread
        # An editor shows each edit in its own call, so each gets its own question.
        frontend = Frontend("chat", self._ask, answers_jobs=True, asks_per_call=True, joins_deltas=True)
        self._session = runtime.session(agent, options, thread, frontend, directory)
        self._directory = self._session.agent.workspace.directory
        self._goes_on = runtime.config.chat.on_hangup == "continue"
        self._outbox: asyncio.Queue[Update] = asyncio.Queue()
        self.updates = Updates(self._outbox.put_nowait, self._directory)
        self._others = OtherRuns(self._session)
        self._tasks: list[asyncio.Task[None]] = []
        self._prompts: dict[asyncio.Task[Json], str] = {}  # those that are open, with their texts
        self._stopping: asyncio.Task[None] | None = None
        self._changing_mode = asyncio.Lock()
        self._last_finish = ""  # why the model ended its latest step
        self._is_leaving = False

    async def open(self) -> None:
        """Queues the conversation so far and the commands, and starts the session."""
        try:
            if self._thread.path.exists():
                self.updates.replay(self._others.settled(self._thread.messages()))
            self._offer_commands()
        except BaseException:
            self._others.follower.close()
            await self._session.aclose(wakes=False)
            raise
        self._session.publisher.listeners.append(self._show_own)
        self._tasks.append(asyncio.create_task(self._follow_others()))
        await self._session.__aenter__()

    def start_sending(self) -> None:
        self._tasks.append(asyncio.create_task(self._send_updates()))

    async def flush(self) -> None:
        """Waits until the editor has been sent all that has happened."""
        await self._session.publisher.flush()
        self._show_others()
        if not self._is_leaving:
            await self._outbox.join()

    def modes(self) -> schema.SessionModeState:
        settings = self._session.agent.settings
        return schema.SessionModeState(
            current_mode_id="plan" if settings.plan else "auto" if settings.auto else "ask",
            available_modes=[
                schema.SessionMode(id=name, name=name.capitalize(), description=mode.description)
                for name, mode in _MODES.items()
            ],
        )

    async def set_mode(self, name: str) -> None:
        """Returns once the mode holds, which is after the turn in progress."""
        if name not in _MODES:
            raise UsageError(unknown("mode", name, _MODES))
        async with self._changing_mode:
            if self._session.is_running_elsewhere and name != self.modes().current_mode_id:
                raise UsageError("a detached run has this thread, and keeps its own mode; stop it first")
            changes = Options(Settings.parse(_MODES[name].settings, ""))
            await self._session.configure(options=self._session.options.overlaid(changes))

    async def prompt(self, message: Message) -> schema.StopReason:
        """Sends a message, and returns when the thread is idle or the editor cancels."""
        working = asyncio.create_task(self._work(message))
        self._prompts[working] = message.text
        self.updates.end_message()
        try:
            await asyncio.wait([working])
            if self._stopping and working.cancelled():
                await asyncio.shield(self._stopping)
            await self.flush()
        except asyncio.CancelledError:  # the editor has withdrawn the request
            self.cancel()
            raise
        finally:
            del self._prompts[working]
        if working.cancelled() or (end := working.result())["reason"] == "aborted":
            return "cancelled"
        if end["reason"] in _FAILURES:
            raise AgentError(end["message"])
        return _LIMITS.get(self._last_finish, "end_turn") if end["reason"] == "incomplete" else "end_turn"

    def cancel(self) -> None:
        """Stops the request and foreground tools, or the detached run that has the thread. Jobs go on."""
        if self._is_leaving:
            return
        for working in self._prompts:
            working.cancel()
        if not self._is_stopping:
            self._session.abort()
            self._stopping = asyncio.create_task(self._stop())

    async def leave(self) -> None:
        """Closes the session. As when a chat's terminal closes, a detached run takes any work."""
        self._is_leaving = True
        for working in self._prompts:
            working.cancel()
        try:
            if self._stopping:  # what the user has cancelled is not handed over
                await asyncio.wait([self._stopping])
            if self._goes_on and self._session.has_work:
                end = (await self._session.detach())[-1]
                if end.type == "run-end" and end.payload["exitCode"]:
                    raise AgentError(f"the work could not be handed over: {end.payload['message']}")
        finally:
            await self._session.aclose()
            for task in self._tasks:
                task.cancel()

    @property
    def _is_stopping(self) -> bool:
        return bool(self._stopping and not self._stopping.done())

    async def _work(self, message: Message) -> Json:
        if self._stopping:
            await asyncio.wait([self._stopping])
        async with self._changing_mode:
            await self._session.send([message])
        return await self._session.wait_idle()

    async def _stop(self) -> None:
        if self._session.is_running_elsewhere:
            await Threads(self.updates.note).stop(self._thread.id)
        async with self._session.between_turns():
            pass

    async def _send_updates(self) -> None:
        while True:
            update = await self._outbox.get()
            try:
                await self._editor.session_update(self._thread.id, update)
            except ConnectionError:
                pass  # the editor has gone, and the thread is the record
            except ValueError:
                logging.exception("an update could not be sent")
            finally:
                self._outbox.task_done()

    def _offer_commands(self) -> None:
        project = self._session.agent.project
        commands = [
            schema.AvailableCommand(
                name=name,
                description=one_line(skill.description),
                input=schema.AvailableCommandInput(
                    schema.UnstructuredCommandInput(hint=one_line(skill.argument_hint or "arguments"))
                ),
            )
            for name, skill in by_command(project.skills() if project else {}).items()
        ]
        self._outbox.put_nowait(
            schema.AvailableCommandsUpdate(
                session_update="available_commands_update", available_commands=commands
            )
        )

    def _show_own(self, chunk: Chunk) -> None:
        payload = chunk.payload
        if chunk.type == "run-start" and self._is_stopping:
            self._session.abort()  # it was still queued when the editor cancelled
        elif chunk.type in ("start", "message-received"):
            self._show_others()  # they came first
        elif chunk.type == "step-finish":
            self._last_finish = payload["stepResult"]["reason"]
        self._show(chunk)
        if chunk.type == "run-end" and payload["message"] and payload["reason"] != "aborted":
            # An open prompt gets a failure as its error, and `_ask` has shown the agent's own question.
            is_reported = payload["reason"] in _FAILURES and self._prompts
            is_asked = "question" in payload and Question.from_description(payload["question"]).wants_message
            if not (is_reported or is_asked):
                self.updates.note(payload["message"])

    def _show(self, chunk: Chunk) -> None:
        is_typed_here = chunk.type == "message-received" and chunk.payload["text"] in self._prompts.values()
        if not is_typed_here:
            self.updates.show(chunk)

    def _show_others(self) -> None:
        with suppress(AgentError, OSError):  # the next turn says what is wrong with the thread
            while not self._is_leaving and (chunks := self._others.take()):
                for chunk in chunks:
                    self._show(chunk)

    async def _follow_others(self) -> None:
        """Shows the runs of other processes, and how a detached one ended."""
        was_joined = True  # one may have ended before the session was opened
        with closing(self._others.follower) as follower:
            while True:
                with suppress(AgentError, OSError):
                    is_joined = self._session.is_running_elsewhere
                    self._show_others()
                    if was_joined and not is_joined:
                        self._show_ending()
                    was_joined = is_joined
                await (follower.wait(_POLL) if was_joined or self._others.is_in_turn else follower.wait())

    def _show_ending(self) -> None:
        ending, warnings = self._others.take_ending(marks_seen=not self._session.is_busy)
        for warning in warnings:
            self.updates.note(warning)
        if ending and ending.message and ending.reason not in ("aborted", "needs-input"):
            self.updates.note(ending.message)

    async def _ask(self, question: Question) -> Answer | None:
        await self.flush()
        if question.wants_message:  # the turn ends, and the next prompt is the answer
            self._end_call(ToolCall(question.id, question.tool_name, question.args), failed=False)
            self.updates.say(question.body.text)
            return None
        if question.kind != "confirm" and not question.task_id and self.updates.is_open(question.id):
            return await self._request_permission(question, str(question.id))
        # A job's question, or one about no call, needs a call of its own to be shown in.
        call, answer = ToolCall(new_id(), question.tool_name, question.args), None
        self.updates.show(CallProgress("tool-call", call).chunk())
        try:
            return (answer := await self._request_permission(question, call.id))
        finally:
            self._end_call(call, failed=not (answer and answer.approved))

    def _end_call(self, call: ToolCall, *, failed: bool) -> None:
        self.updates.show(CallAnswered(call, ToolResult(call.id, call.name, "", failed)).chunk())

    async def _request_permission(self, question: Question, call_id: str) -> Answer | None:
        offered = permissions.choices(question)
        call = permissions.tool_call(question, call_id, self._directory)
        if permissions.shows_diff(question):
            self.updates.keep_preview(call_id)
        await self.flush()
        try:
            response = await self._editor.request_permission(
                self._thread.id, call, permissions.options(offered)
            )
        except ConnectionError:  # the question stays open, for the run that takes over
            return await asyncio.Future[Answer | None]()
        except (RequestError, ValueError):
            return None
        choice = offered.get(getattr(response.outcome, "option_id", ""))
        return choice.answer if choice else None
