"""Draws on a terminal: permanent lines, and below them a live area that is redrawn at a capped rate."""

import asyncio
import os
import termios
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.color import ColorSystem
from rich.style import Style, StyleType
from rich.text import Span, Text

from agentcli.core.chunks import Chunk
from agentcli.core.messages import encode
from agentcli.ui.stdout import write_all

FRAME_SECONDS = 1 / 15
_ROWS_BELOW = 4  # for a prompt
_LOG_FRAME_SECONDS = 1 / 2  # nobody reads a job's latest line faster than this
# Erasing down from the screen's very first cell makes tmux copy the screen into its history.
ERASE_DOWN = "\r\x1b[2K\x1b[C\x1b[J\r"
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
WRAP_OFF, WRAP_ON = "\x1b[?7l", "\x1b[?7h"
BEGIN_FRAME, END_FRAME = "\x1b[?2026h", "\x1b[?2026l"


def screen_rows(lines: list[Text], width: int) -> list[Text]:
    """Breaks lines where the terminal would break them."""
    rows: list[Text] = []
    for line in lines:
        if "\t" in line.plain:
            line = line.copy()
            line.expand_tabs(8)
        if cell_len(line.plain) <= width:
            rows.append(line)
        else:
            pieces = chop_cells(line.plain, max(width, 2))
            rows += line.divide(accumulate(map(len, pieces[:-1])))
    return rows


@cache
def _escapes(styles: tuple[StyleType, ...], has_colour: bool) -> list[str]:
    """Returns what goes before and after a text to give it all of these styles."""
    style = sum((Style.parse(each) if isinstance(each, str) else each for each in styles), Style.null())
    style = style if has_colour else style.without_color
    return style.render("\0", color_system=ColorSystem.STANDARD).split("\0")


class Screen:
    """Prints lines and redraws the live area. Between frames, the cursor rests at the top of that area.

    Rich's Live counts rows upward from the bottom, which goes wrong when a resize rewraps them.
    Erasing downward needs no count.
    """

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._live: list[str] = []
        self._typing_hidden = False
        self.is_dumb = terminal.isatty() and os.environ.get("TERM", "").lower() in ("dumb", "unknown")
        self._has_styles = terminal.isatty() and not self.is_dumb
        self._has_colour = not os.environ.get("NO_COLOR")
        self.disconnected = False

    @property
    def size(self) -> tuple[int, int]:
        try:
            columns, lines = os.get_terminal_size(self._terminal.fileno())
        except OSError:
            columns = lines = 0
        return columns or 80, lines or 24

    @property
    def can_redraw(self) -> bool:
        """False on a dumb terminal, and in the background, where redrawing would erase the shell's prompt."""
        if self.is_dumb:
            return False
        try:
            return os.tcgetpgrp(self._terminal.fileno()) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so job control does not apply
            return True

    def fits(self, lines: list[Text]) -> bool:
        """Whether the lines can be read without a pager. On a dumb terminal they have to be."""
        width, height = self.size
        return self.is_dumb or len(screen_rows(lines[:height], width)) <= height - _ROWS_BELOW

    def copy(self, text: str) -> None:
        """Asks the terminal to put text on its clipboard (OSC 52), which also works over SSH."""
        if self._has_styles:
            self.write(f"\x1b]52;c;{b64encode(encode(text)).decode()}\a")

    def render(self, lines: list[Text]) -> str:
        return "".join(self._to_ansi(line) + "\n" for line in lines)

    def draw(self, finished: list[Text], live: list[Text]) -> None:
        """Prints `finished` permanently, and shows as much of the end of `live` as fits the screen."""
        width, height = self.size
        rows = [self._to_ansi(row) for row in screen_rows(live, width)[-max(height - 2, 1) :]]
        if not finished and rows == self._live:
            return
        frame = self.render(finished)
        if self._live:
            frame = ERASE_DOWN + frame
        if rows:
            # Wrapping is off, so that an emoji drawn wider than we measured cannot add a row.
            frame += _HIDE_CURSOR + WRAP_OFF + "\n".join(rows) + WRAP_ON + "\r"
            frame += f"\x1b[{len(rows) - 1}A" if len(rows) > 1 else ""
        elif self._live:
            frame += _SHOW_CURSOR
        if bool(rows) != bool(self._live):
            self._hide_typing(bool(rows))
        self.write(BEGIN_FRAME + frame + END_FRAME if rows or self._live else frame)
        self._live = rows

    def _to_ansi(self, line: Text) -> str:
        """Renders a line in the styles that the terminal allows. Unlike Rich, it keeps tabs and never wraps."""
        text, spans = line.plain, [*line.spans]
        if line.style:
            spans.insert(0, Span(0, len(text), line.style))
        if not (self._has_styles and spans):
            return text
        edges = sorted((edge, index) for index, span in enumerate(spans) for edge in span[:2])
        pieces, start = [], 0
        active: set[int] = set()
        for edge, index in edges:
            if piece := text[start:edge]:
                if active:
                    styles = tuple([spans[each].style for each in sorted(active)])
                    before, after = _escapes(styles, self._has_colour)
                    piece = before + piece + after
                pieces.append(piece)
            active ^= {index}
            start = edge
        return "".join(pieces) + text[start:]

    def _hide_typing(self, hide: bool) -> None:
        """Turns echo off or on, as an echoed Enter would move the cursor. Typed keys still reach the shell."""
        with suppress(termios.error):
            modes = termios.tcgetattr(self._terminal)
            if (hide and modes[3] & termios.ECHO) or (self._typing_hidden and self.can_redraw):
                modes[3] = modes[3] & ~termios.ECHO if hide else modes[3] | termios.ECHO
                termios.tcsetattr(self._terminal, termios.TCSANOW, modes)
                self._typing_hidden = hide

    def write(self, text: str) -> None:
        # This bypasses the file's buffer, so that closing the file cannot fail on leftover text.
        try:
            if not self.disconnected:
                write_all(self._terminal.fileno(), text.encode(self._terminal.encoding, "replace"))
        except OSError:
            self.disconnected = True


class RepaintTimer:
    """Merges requests to repaint into one call of `paint`. Create it inside the running event loop."""

    def __init__(self, paint: Callable[[], None]) -> None:
        self.stopped = False
        self._paint = paint
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._painted_at = 0.0

    def after(self, chunk: Chunk) -> None:
        if chunk.type in ("text-delta", "reasoning-delta"):
            # Text comes in batches already, so it waits only for the last frame's time to end.
            self.within(self._painted_at + FRAME_SECONDS - self._loop.time())
        else:
            is_log = chunk.type in ("background-task-output", "tool-output")
            self.within(_LOG_FRAME_SECONDS if is_log else FRAME_SECONDS)

    def at_next_second(self) -> None:
        self.within(1 - self._loop.time() % 1)

    def within(self, seconds: float) -> None:
        due = self._loop.time() + seconds
        if self._timer is None or due < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(due, self._fire)

    def _fire(self) -> None:
        self._timer, self._painted_at = None, self._loop.time()
        if not self.stopped:
            self._paint()
