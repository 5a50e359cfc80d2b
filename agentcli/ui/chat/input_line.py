"""What the chat's input line tells and draws, and its plain version for a terminal that cannot redraw."""

import asyncio
import os
import select
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from rich.text import Text

from agentcli.core.questions import Answer, Question
from agentcli.ui.question import read_answer
from agentcli.ui.screen import Screen


class Listener(Protocol):
    def submit(self, text: str) -> None: ...

    def interrupt(self) -> bool:
        """Stops what is running. Returns False if there was nothing to stop."""

    def leave(self) -> None: ...

    def pop_queued(self) -> str | None:
        """Removes the newest queued entry, and returns its text."""

    def choices(self, command: str | None) -> Iterable[tuple[str, str]]:
        """Lists the commands, or the arguments of `command`, each with a description."""


@dataclass
class Frame:
    finished: list[Text]  # printed once
    live: list[Text] = field(default_factory=list)  # above the input
    footer: list[Text] = field(default_factory=list)  # below it
    busy: bool = True


class PlainInput:
    """Stands in for `Editor`. It relies on the terminal's own line editing, and only ever prints."""

    def __init__(self, screen: Screen, listener: Listener) -> None:
        self.terminal_released = False
        self._screen = screen
        self._listener = listener
        self._prompted = False
        self._loop = asyncio.get_running_loop()

    async def listen(self) -> None:
        self._loop.add_reader(0, self._read)
        await asyncio.Event().wait()

    def draw(self, frame: Frame) -> None:
        if frame.finished:
            self._screen.write("\n" * self._prompted + self._screen.render(frame.finished))
            self._prompted = False
        if not (frame.busy or self._prompted):
            self._screen.write("\n> ")
            self._prompted = True

    def set_draft(self, text: str) -> None:
        """Does nothing: the terminal's line cannot be filled, and the text is still on the screen."""

    async def wait_for_typing_pause(self) -> None:
        """Does nothing: keys cannot be seen before Enter, so `ask` discards them instead."""

    async def ask(self, question: Question) -> Answer | None:
        with self._reader_paused():
            return await read_answer(question, self._screen)

    @asynccontextmanager
    async def release_terminal(self) -> AsyncIterator[None]:
        self.terminal_released = True
        try:
            with self._reader_paused():
                yield
        finally:
            self.terminal_released = False

    @contextmanager
    def _reader_paused(self) -> Iterator[None]:
        self._loop.remove_reader(0)
        try:
            yield
        finally:
            self._loop.add_reader(0, self._read)

    def _read(self) -> None:
        """Submits the waiting lines as one message, since lines that arrive together were pasted."""
        data = b""
        with suppress(OSError):
            while select.select([0], [], [], 0)[0] and (line := os.read(0, 1 << 16)):
                data += line
        self._prompted = False
        if data:
            self._listener.submit(data.decode(errors="replace").rstrip())
        else:
            self._loop.remove_reader(0)
            self._listener.leave()
