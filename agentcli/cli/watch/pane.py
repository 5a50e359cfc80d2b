"""What the live view shows about the chosen thread, and how far the user has scrolled through it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from rich.text import Text

from agentcli.app.threads import Threads
from agentcli.core.errors import AgentError
from agentcli.core.messages import Json
from agentcli.ui import board
from agentcli.ui.screen import screen_rows

_STEPS_SHOWN = 8


class Pane:
    """Fixed lines, read from the top."""

    is_live = False

    def __init__(self, lines: list[Text]) -> None:
        self.position = ""  # says which lines are shown, unless all are
        self.was_read = False  # every line has been on the screen
        self._lines = lines
        self._top = 0
        self._read = 0

    @staticmethod
    def about(threads: Threads, line: Json, width: int, repaint: Callable[[], None]) -> "Pane":
        if line["question"]:
            return Pane(board.question_lines(line, width))
        if line["state"] in ("working", "waiting"):
            return LivePane(threads, line, width, repaint)
        report = ""
        with suppress(AgentError, OSError):  # the listing names the damage
            report = threads.report(line["threadId"])
        return Pane(board.report_lines(line, report, width))

    @staticmethod
    def of_diff(lines: list[Text], width: int) -> "Pane":
        return Pane(screen_rows(lines, width))

    def scroll(self, lines: int) -> None:
        self._top = max(self._top + lines, 0)

    def visible(self, height: int) -> list[Text]:
        count = len(self._lines)
        self._top = max(min(self._top, count - height), 0)
        end = min(self._top + height, count)
        if self._top <= self._read:
            self._read = max(self._read, end)
        self.was_read = self._read == count
        self.position = f"{self._top + 1}-{end} of {count} · Space, b" if count > height else ""
        return self._lines[self._top : end]

    def close(self) -> None:
        pass


class LivePane(Pane):
    """The output of a run. It stays at the end unless the user has scrolled back."""

    is_live = True

    def __init__(self, threads: Threads, line: Json, width: int, repaint: Callable[[], None]) -> None:
        super().__init__([])
        self._output = board.Output(width)
        self._closing = board.waiting_lines(line, width)
        self._is_at_end = True
        self._following = asyncio.create_task(self._follow(threads, line["threadId"], repaint))

    def scroll(self, lines: int) -> None:
        super().scroll(lines)
        self._is_at_end = False

    def visible(self, height: int) -> list[Text]:
        self._lines = [*self._output.lines(), *self._closing]
        self._is_at_end |= self._top >= len(self._lines) - height
        self._top = len(self._lines) if self._is_at_end else self._top
        shown = super().visible(height)
        self.position = "" if self._is_at_end else self.position
        return shown

    def close(self) -> None:
        self._following.cancel()

    async def _follow(self, threads: Threads, thread_id: str, repaint: Callable[[], None]) -> None:
        with suppress(AgentError, OSError):  # it was deleted, and is about to leave the list
            start = threads.position(thread_id, steps_back=_STEPS_SHOWN)
            async for chunk in threads.events(thread_id, after=start):
                self._output.show(chunk)
                repaint()
