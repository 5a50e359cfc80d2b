"""The chat's main loop: it starts and ends the chat, and acts on each typed line."""

import asyncio
import os
import re
import signal
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from agentcli.cli.chat import shell
from agentcli.cli.chat.commands import Commands
from agentcli.cli.chat.compose import Composer
from agentcli.cli.chat.current import CurrentSession
from agentcli.cli.chat.leaving import Leaving
from agentcli.cli.chat.planning import Planning
from agentcli.cli.collector import resume_garbage_collection
from agentcli.cli.flags import Flags
from agentcli.core.chunks import Chunk
from agentcli.core.errors import AgentError, explain
from agentcli.core.files import open_private
from agentcli.core.messages import Message, Part
from agentcli.providers import prices
from agentcli.threads import prompt_history
from agentcli.threads.thread import Thread
from agentcli.ui.chat.blocks import ChatState, output_block
from agentcli.ui.chat.view import ChatView
from agentcli.ui.sanitize import one_line

_SLASH = re.compile(r"(/[\w?-]*)(?: +(.*))?")  # one line, and not a path such as /usr/bin
_SLASH_WITH_TEXT = re.compile(r"(/\w+)\s+(.*)", re.S)
_BANG = re.compile(r"(!!?) *([^!\s].*)")


class _TypedAhead(NamedTuple):
    """A message or a command that waits for the turn in progress."""

    text: str
    act: Callable[[], Awaitable[object]]
    message: Message | None = None


class ChatApp:
    """Runs a chat. The input line calls `submit`, `interrupt`, `leave`, `pop_queued` and `choices`."""

    def __init__(self, flags: Flags) -> None:
        thread = flags.thread()
        history = prompt_history.path(thread.root) if thread else None
        if history:
            os.close(open_private(history))
        self._view = ChatView(self, self._status, history=history, bell=flags.runtime.config.chat.bell)
        self._view.show_info("agentcli · /help lists commands · Ctrl-D leaves")
        self._current = CurrentSession(flags, thread, self._view)
        self._leaving = Leaving(self._current, self._view)
        self._planning = Planning(self._current, self._view, self)
        self._current.listener = self._follow_plan
        self._commands = Commands(self._current, self._view, self, self._planning)
        self._composer = Composer()
        self._typed_ahead: deque[_TypedAhead] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._shell_outputs: list[tuple[Thread | None, Part]] = []  # they go with their thread's next message
        self._tasks: set[asyncio.Task[None]] = set()
        self._shells: set[asyncio.Task[None]] = set()

    async def serve(self, first_message: str) -> int:
        resume_garbage_collection()
        self._handle_signals()
        self.submit(first_message)
        await self._current.open()
        listening = asyncio.create_task(self._view.prompt.listen())
        listening.add_done_callback(
            lambda _: self._leaving.at_once() if os.isatty(0) else self._leaving.hang_up()
        )
        code, detaches = await self._leaving.exit
        try:
            await _cancel(self._tasks)
            has_detached = detaches and await self._hand_over()
            steering = self._current.session.steering
            await self._current.session.aclose()
            await _cancel([listening])
            self._say_goodbye(steering, has_detached=has_detached)
        finally:
            self._view.close()
        if os.isatty(0) and not listening.cancelled():
            listening.result()
        return code

    def submit(self, text: str) -> None:
        try:
            if slash := _SLASH.fullmatch(text) or self._command_with_text(text):
                self._command(text, slash[1], slash[2] or "")
            elif bang := _BANG.fullmatch(text):
                task = self.spawn(self._shell(bang[2], shares=bang[1] == "!"))
                self._shells.add(task)
                task.add_done_callback(self._shells.discard)
            elif text.strip():
                self.say(text)
        except AgentError as error:
            self._view.show_error(str(error))
            if not slash:
                self._view.prompt.set_draft(text)

    def queue(self, text: str) -> None:
        self.say(text, is_queued=True)

    def interrupt(self) -> bool:
        if self._leaving.stay():
            return True
        for task in self._shells:
            task.cancel()
        is_busy = self._current.session.is_busy
        if is_busy and not self._shells:
            self._current.session.abort()
        return is_busy or bool(self._shells)

    def leave(self) -> None:
        self._leaving.request(has_typed_ahead=any(line.message for line in self._typed_ahead))

    def detach(self) -> None:
        self._leaving.at_once(detaches=True)

    def pop_queued(self) -> str | None:
        self._view.refresh()
        if self._typed_ahead:
            return self._typed_ahead.pop().text
        steering = self._current.session.steering
        return steering.pop().text if steering else None

    def choices(self, command: str | None) -> Iterable[tuple[str, str]]:
        table = self._commands.table
        if command is None:
            return [(name, each.help) for name, each in table.items()]
        with suppress(AgentError, OSError):  # running the command will say what is wrong
            return table[command].choices() if command in table else ()
        return ()

    def compose(self, text: str) -> Message:
        return self._composer.message(text, self._current.session.loader.workspace.directory)

    def _command_with_text(self, text: str) -> re.Match[str] | None:
        found = _SLASH_WITH_TEXT.fullmatch(text)
        return (
            found if found and (command := self._commands.table.get(found[1])) and command.is_text else None
        )

    def _follow_plan(self, chunk: Chunk) -> None:
        if chunk.type == "start":
            self._planning.withdraw()
        elif chunk.type == "run-end" and chunk.payload["reason"] == "done" and not self._typed_ahead:
            self._planning.offer()

    def _command(self, text: str, name: str, argument: str) -> None:
        command = self._commands.find(name, argument)

        async def act() -> None:
            assert command.act
            if command.is_echoed:
                self._view.echo_command(text)
            await command.act(argument)

        if command.act is None:
            self.say(text)
        elif command.waits and (argument or command.is_text or not command.argument):
            self._after_turn(_TypedAhead(text, act))
        else:
            self.spawn(act())

    def say(self, text: str, *, is_queued: bool = False) -> None:
        """Sends a message: to the running turn's next step, or as a turn of its own."""
        session = self._current.session
        message = self.compose(text)
        # What follows a command such as /new or /model is meant for what that command sets up.
        must_wait = is_queued or self._shells or any(not line.message for line in self._typed_ahead)
        if session.can_steer and not must_wait:
            self.spawn(self._send(message, is_queued=False))
        else:
            self._after_turn(_TypedAhead(text, partial(self._send, message, is_queued=is_queued), message))

    def _after_turn(self, line: _TypedAhead) -> None:
        self._planning.withdraw()
        self._typed_ahead.append(line)
        if self._sending is None or self._sending.done():
            self._sending = self.spawn(self._act_on_typed_ahead())
        self._view.refresh(at_once=False)  # a line that is taken up straight away never shows as queued

    async def _act_on_typed_ahead(self) -> None:
        while self._typed_ahead:
            async with self._current.session.between_turns():
                try:
                    if self._typed_ahead:  # the user may have taken it back meanwhile
                        await self._typed_ahead.popleft().act()
                except Exception as error:
                    self._view.show_error(str(explain(error)))

    async def _send(self, message: Message, *, is_queued: bool) -> None:
        if self._shells:
            await asyncio.wait(self._shells)
        session = self._current.session
        message.parts[:0] = [output for thread, output in self._shell_outputs if thread is session.thread]
        self._shell_outputs = []
        # A message for a turn in progress shows when that turn takes it.
        if session.is_running_elsewhere:
            self._view.show_info(f"Sent to the detached run: {one_line(message.text, 50)}")
        elif is_queued or not session.can_steer:
            self._view.echo(message)
        await session.send(message, queue=is_queued)
        self._view.refresh()

    async def _hand_over(self) -> bool:
        """Has a detached run go on with the work in progress. Returns False if there is none."""
        session, messages = (
            self._current.session,
            [line.message for line in self._typed_ahead if line.message],
        )
        if not (session.thread and (messages or session.has_work)):
            return False
        end = (await session.detach(messages))[-1]
        if end.type == "run-end" and end.payload["exitCode"]:
            raise AgentError(f"the work could not be handed over: {end.payload['message']}")
        self._typed_ahead = deque(line for line in self._typed_ahead if not line.message)
        return True

    async def _shell(self, command: str, *, shares: bool) -> None:
        session = self._current.session
        workspace = session.agent.workspace
        if shares:
            output = await shell.share(command, self._view, workspace)
            self._shell_outputs.append((session.thread, output))
        else:
            await shell.run_in_terminal(command, self._view, workspace)

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._view.show_error(str(explain(error)))

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)
        return task

    def _status(self) -> ChatState:
        session = self._current.session
        thread = session.thread.id if session.thread else "no memory"
        agent, tokens = session.agent, self._current.spending.total.total_tokens
        queued = [*(each.text for each in session.steering), *(line.text for line in self._typed_ahead)]
        used, others = self._current.context_tokens, self._current.others
        modes = {
            "joined": others and others.is_joined,
            "plan": agent.settings.plan,
            "auto": agent.settings.auto,
        }
        return ChatState(
            agent.name,
            agent.model.name,
            thread,
            tokens,
            queued,
            session.is_busy,
            mode=next((name for name, is_on in modes.items() if is_on), ""),
            context_limit=agent.settings.context_tokens
            or (prices.context_window(agent.model.name) if used else None),
            context_tokens=used,
        )

    def _say_goodbye(self, steering: list[Message], *, has_detached: bool) -> None:
        thread = self._current.session.thread
        for text in [*(each.text for each in steering), *(line.text for line in self._typed_ahead)]:
            self._view.add(output_block("Not sent:", text))
        if thread and thread.path.exists():
            command = self._current.resume_command()
            if has_detached or self._current.session.is_running_elsewhere:
                self._view.add(output_block("The work goes on. To come back:", f"agentcli status\n{command}"))
            elif not self._commands.show_outstanding_jobs(command):
                self._view.add(output_block("To come back:", command))

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        # Ctrl-C arrives as a signal only on a dumb terminal, or while it is meant for another program.
        loop.add_signal_handler(
            signal.SIGINT, lambda: self._view.prompt.terminal_released or self.interrupt()
        )
        loop.add_signal_handler(signal.SIGTERM, self._leaving.at_once, 128 + signal.SIGTERM)
        loop.add_signal_handler(signal.SIGHUP, self._leaving.hang_up)


async def _cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running)
