"""Paints everything that the chat shows, at a capped rate."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rich.text import Text

from agentcli.core.chunks import Chunk
from agentcli.core.messages import Json, Message
from agentcli.core.questions import Answer, Question
from agentcli.ui import history
from agentcli.ui import question as questions
from agentcli.ui.activity import Call, Row, last_line
from agentcli.ui.blocks import Block, dim_block, warning
from agentcli.ui.chat.blocks import ChatState
from agentcli.ui.chat.editor import Editor
from agentcli.ui.chat.input_line import Frame, Listener, PlainInput
from agentcli.ui.durations import duration
from agentcli.ui.excerpts import Excerpts
from agentcli.ui.inline import dim, wrap
from agentcli.ui.sanitize import one_line, strip_controls
from agentcli.ui.screen import FRAME_SECONDS, RepaintTimer, Screen
from agentcli.ui.transcript import MESSAGE_LINES, Transcript

_JOB_ROWS = 4
_QUEUED_ROWS = 3


class ChatView:
    def __init__(
        self, listener: Listener, get_state: Callable[[], ChatState], *, history: Path | None, bell: bool
    ) -> None:
        self._screen = Screen(sys.stdout)
        self.excerpts = Excerpts("/output shows all")
        self._transcript = Transcript(excerpts=self.excerpts)
        self._repaint = RepaintTimer(self._paint)
        self._get_state = get_state
        self._bell = bell
        self._alerts = 0
        self._question: Question | None = None
        self._keyboard = asyncio.Lock()  # held while a question is shown
        self._asking: asyncio.Task[Answer | None] | None = None
        self._commands: list[Call] = []
        self.jobs = self._transcript.jobs
        self.prompt = (
            PlainInput(self._screen, listener)
            if self._screen.is_dumb
            else Editor(self._screen, listener, history, self.refresh, self.show_info)
        )

    def show(self, chunk: Chunk) -> None:
        self._transcript.show(chunk)
        self._repaint.after(chunk)

    def add(self, block: Block) -> None:
        self._transcript.add(block)
        self.refresh()

    def show_info(self, message: str) -> None:
        self.add(dim_block(message))

    def show_error(self, message: str) -> None:
        self.add(lambda width: wrap(warning(strip_controls(message)), width))

    def echo(self, message: Message) -> None:
        if not self._screen.is_dumb:  # there, what was typed is still on the screen
            self.add(partial(history.render_user_message, message, max_lines=MESSAGE_LINES))

    def echo_command(self, text: str) -> None:
        if not self._screen.is_dumb:
            self.show_info(f"› {text}")

    def replay(self, messages: Sequence[Message]) -> None:
        self.add(partial(history.render, messages, prompt_lines=MESSAGE_LINES, excerpts=self.excerpts))

    def refresh(self, *, at_once: bool = True) -> None:
        self._repaint.within(0 if at_once else FRAME_SECONDS)

    @contextmanager
    def running(self, command: str, name: str = "!") -> Iterator[Call]:
        """Shows a live row while one of the user's own commands runs."""
        self._commands.append(call := Call(name, one_line(command), time.time()))
        self.refresh()
        try:
            yield call
        finally:
            self._commands.remove(call)
            self.refresh()

    async def ask(self, question: Question) -> Answer | None:
        """Asks one question at a time. One that had to make way for `confirm` is asked again afterwards."""
        while True:
            async with self._keyboard:
                self._asking = asking = asyncio.create_task(self._ask_now(question))
                try:
                    await asyncio.wait([asking])
                finally:
                    asking.cancel()
                    await asyncio.wait([asking])
            if not asking.cancelled():
                return asking.result()

    async def _ask_now(self, question: Question) -> Answer | None:
        """Shows the question only once typing has paused. Until then, keys go on into the draft."""
        began = time.time()
        await asyncio.sleep(FRAME_SECONDS)  # draw the call before the question about it
        await self.prompt.wait_for_typing_pause()
        self._transcript.add(partial(questions.details, question))
        self._transcript.mark_previewed(*question.call_ids)
        self._question = question
        if self._bell and question.tool_name and not question.task_id:  # a job rings as it is suspended
            self._screen.write("\a")
        self._paint()
        try:
            if (answer := await self.prompt.ask(question)) and question.kind != "confirm":
                self._transcript.add(dim(questions.answered(question, answer)))
            return answer
        finally:
            self._question = None
            self._transcript.exclude_wait(time.time() - began)
            self.refresh()

    async def confirm(self, text: str) -> bool | None:
        """Asks a yes-or-no question, ahead of any other. Returns None if the user puts it off."""
        answer = await self._ask_first(text, {})
        return answer.approved if answer else None

    async def choose(self, text: str, options: list[str], *, other_text: str = "") -> int | str | None:
        """Returns the index of the chosen option, or None for none. With `other_text`, which says what typed text
        is for, it may also return such text."""
        answer = await self._ask_first(text, {"options": options, "text": other_text})
        return answer.data if answer else None

    async def _ask_first(self, text: str, args: Json) -> Answer | None:
        if self._asking:
            self._asking.cancel()
        return await self.ask(Question(kind="confirm", id="", tool_name="", preview=text, args=args))

    async def page(self, lines: list[Text], pager: Callable[[str], bool]) -> bool:
        """Gives the terminal to `pager` if the lines would not fit the screen. Returns whether it showed them."""
        if self._screen.fits(lines):
            return False
        self.flush()
        async with self.prompt.release_terminal():
            return await asyncio.to_thread(pager, self._screen.render(lines))

    def copy(self, text: str) -> None:
        self._screen.copy(text)

    def flush(self) -> None:
        """Prints what is final now, and clears the rest."""
        self.prompt.draw(Frame(self._transcript.take(self._screen.size[0])))

    def close(self) -> None:
        self._repaint.stopped = True
        self._transcript.end_turn()
        self.flush()

    def _paint(self) -> None:
        if self._bell and self._alerts != self.jobs.alerts:
            self._screen.write("\a")
        self._alerts = self.jobs.alerts
        if self.prompt.terminal_released:
            return
        width, state = self._screen.size[0], self._get_state()
        finished = self._transcript.take(width)
        busy = bool(state.busy or self._question or self._commands)
        if self._question:
            live = self._transcript.tail(width)
            if held := self._transcript.held(width):  # the question is among them if an answer is streaming
                live += [Text(), *held]
            live += questions.choices(self._question, width)
            hint = "Esc stops" if state.busy else "Esc: not now"
        else:
            live = [*self._transcript.tail(width), *self._status_lines(state, width), Text()]
            hint = "Esc stops" if busy else "/help"
        jobs = [Text.assemble("  ", row.fit(width - 3)) for row in self.jobs.rows(_JOB_ROWS)]
        footer = [dim("─" * (width - 1)), state.status_bar(width, hint), *jobs]
        self.prompt.draw(Frame(finished, live, footer, busy))
        if state.busy or jobs or self._commands:
            self._repaint.at_next_second()

    def _status_lines(self, state: ChatState, width: int) -> list[Text]:
        rows = [
            call.row("○", duration(time.time() - (call.started_at or 0)), last_line(call.output))
            for call in self._commands
        ]
        rows += [Row("›", "", one_line(text), "queued") for text in state.queued[:_QUEUED_ROWS]]
        if (more := len(state.queued) - _QUEUED_ROWS) > 0:
            rows.append(Row(" ", "", f"and {more} more"))
        lines = [Text(), *(row.fit(width) for row in rows)] if rows else []
        return self._transcript.status(width, jobs=False) + lines
