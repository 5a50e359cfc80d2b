"""Shows a run on a terminal: the answer as Markdown, with tool calls and jobs below it."""

import asyncio
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TextIO

from agentcli.core.chunks import Chunk
from agentcli.ui.sanitize import one_line
from agentcli.ui.screen import FRAME_SECONDS, RepaintTimer, Screen
from agentcli.ui.transcript import Transcript


class LiveView:
    """Draws a run's chunks, or with `answer=False` all but the answer. Needs a running event loop."""

    def __init__(
        self, terminal: TextIO, *, max_idle: float | None, quiet: bool = False, answer: bool = True
    ) -> None:
        self._screen = Screen(terminal)
        self._transcript = Transcript(max_idle=max_idle, quiet=quiet, answer=answer)
        self._loop = asyncio.get_running_loop()
        self._repaint = RepaintTimer(self._paint)
        self._pauses = 0
        self._last_progress = ""
        self._loop.add_signal_handler(signal.SIGWINCH, self._repaint.within, FRAME_SECONDS)
        self._loop.add_signal_handler(signal.SIGTSTP, self._suspend)

    def show(self, chunk: Chunk) -> None:
        if chunk.type == "notice" and chunk.payload["kind"] == "progress" and not self._screen.can_redraw:
            # Without redrawing, each new stage of a long wait is printed on a line of its own.
            if chunk.payload["message"] != self._last_progress:
                chunk = replace(chunk, payload=chunk.payload | {"kind": "info"})
            self._last_progress = chunk.payload["message"]
        if chunk.type == "run-start" and (thread := chunk.payload["threadId"]):
            self._transcript.excerpts.how_to_see_all = (
                f"agentcli threads show {shlex.quote(one_line(thread))} --full"
            )
        self._transcript.show(chunk)
        if chunk.type == "run-end":  # close now, because `--final` and `--json` are about to print
            self.close()
        self._repaint.after(chunk)

    @contextmanager
    def pause(self, *about_calls: str) -> Iterator[None]:
        """Clears the live area, and draws nothing, while a question or the shell uses the terminal."""
        self._transcript.mark_previewed(*about_calls)
        self._transcript.end_reads()
        if not self._pauses:
            self._clear()
        self._pauses += 1
        began = time.time()
        try:
            yield
        finally:
            self._pauses -= 1
            self._transcript.exclude_wait(time.time() - began)
            self._repaint.within(FRAME_SECONDS)

    def close(self) -> None:
        if self._repaint.stopped:
            return
        self._repaint.stopped = True
        self._transcript.end_turn()
        self._clear()
        self._loop.remove_signal_handler(signal.SIGWINCH)
        self._loop.remove_signal_handler(signal.SIGTSTP)

    def _suspend(self) -> None:
        """Handles Ctrl-Z, leaving the shell a clean screen and a visible cursor."""
        with self.pause():
            self._loop.remove_signal_handler(signal.SIGTSTP)
            signal.raise_signal(signal.SIGTSTP)
            self._loop.add_signal_handler(signal.SIGTSTP, self._suspend)

    def _clear(self) -> None:
        self._screen.draw(self._transcript.take(self._screen.size[0]), [])

    def _paint(self) -> None:
        if self._pauses or self._screen.disconnected:
            return
        width = self._screen.size[0]
        finished = self._transcript.take(width)
        status = self._transcript.status(width)
        self._screen.draw(finished, self._transcript.tail(width) + status if self._screen.can_redraw else [])
        if status:
            self._repaint.at_next_second()
