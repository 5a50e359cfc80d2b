"""The live view's screen and keys."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial

from prompt_toolkit import ANSI, Application
from prompt_toolkit.application import in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition, Filter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.processors import BeforeInput
from rich.text import Text

from agentcli.app.threads import Threads
from agentcli.cli.status import NOTHING, with_cost
from agentcli.cli.watch import actions
from agentcli.cli.watch.pane import Pane
from agentcli.cli.watch.selection import Selection, question_id
from agentcli.core.errors import AgentError, explain
from agentcli.core.messages import Json
from agentcli.core.questions import Answer
from agentcli.ui import board
from agentcli.ui.inline import dim, wrap
from agentcli.ui.patch import review_lines
from agentcli.ui.sanitize import one_line
from agentcli.ui.screen import FRAME_SECONDS, Screen

_NOTE_LINES = 3
_IDLE_TICKS = 30  # seconds between repaints of the ages, when no clock is running
_ESCAPE_TIMEOUT = 0.05


class WatchApp:
    def __init__(self, *, everything: bool, here: str | None) -> None:
        self._note = Text()  # what the last key did
        self._threads = Threads(cache(lambda warning: self._tell(f"warning: {warning}", "yellow")))
        self._listings = self._threads.watch(all=everything, here=here)
        self._screen = Screen(sys.stdout)
        self._selection = Selection()
        self._listing: list[Json] = []
        self._pane = Pane([])
        self._pane_is_for: object = None
        self._page = 1  # the pane's height
        self._diff: tuple[str, list[Text]] | None = None  # a thread's id, and the lines that fill the screen
        self._addressee: Json | None = None  # the line as it was when the user began to type a message
        self._draft = Buffer(multiline=False)
        self._unsent: dict[str, str] = {}  # by thread, a message that failed, which `s` offers again
        self._busy: set[tuple[str, str]] = set()  # threads, each with a key whose action has not ended
        typing = Condition(lambda: bool(self._addressee))
        self._view = Window(FormattedTextControl(self._frame, focusable=True, show_cursor=False))
        self._input = Window(BufferControl(self._draft, input_processors=[BeforeInput("› ")]), height=1)
        self._app: Application[int] = Application(
            Layout(HSplit([self._view, ConditionalContainer(self._input, typing)])),
            key_bindings=self._bindings(typing),
            full_screen=True,
            min_redraw_interval=FRAME_SECONDS,
            terminal_size_polling_interval=None,
            after_render=lambda _: self._selection.note_drawn(time.monotonic()),
        )
        self._app.ttimeoutlen = _ESCAPE_TIMEOUT

    async def serve(self) -> int:
        self._take(await anext(self._listings))
        try:
            return await self._app.run_async(pre_run=self._begin, set_exception_handler=False)
        except EOFError:  # the terminal was closed
            return 0
        finally:
            self._pane.close()

    def _begin(self) -> None:
        self._app.create_background_task(self._follow())
        self._app.create_background_task(self._tick())

    async def _follow(self) -> None:
        try:
            async for lines in self._listings:
                self._take(lines)
                self._app.invalidate()
        except Exception as error:  # a list that no longer changes must not pass for a live one
            self._app.exit(exception=error)

    async def _tick(self) -> None:
        while True:
            for _ in range(_IDLE_TICKS):
                await asyncio.sleep(1)
                if self._pane.is_live:
                    break
            self._app.invalidate()

    def _take(self, lines: list[Json]) -> None:
        self._listing = with_cost(lines)
        self._selection.update(self._listing)
        if self._diff and self._diff[0] != (self._selection.line or {}).get("threadId"):
            self._diff = None

    def _frame(self) -> ANSI:
        width, height = self._screen.size
        footer = [*wrap(self._note, width)[:_NOTE_LINES], *board.key_lines(self._key_names(), width)]
        height -= len(footer) + bool(self._addressee)
        if not (line := self._selection.line):
            lines = [*wrap(dim(NOTHING), width), *[Text()] * height][:height]
        else:
            rows = [] if self._diff else self._selection.rows
            areas = board.Areas.of(width, height - 1, len(rows))
            self._page, pane = areas.pane_height, self._pane_for(line, areas.pane_width)
            shown = pane.visible(areas.pane_height)
            title = board.pane_title(line, pane.position, areas.pane_width)
            listed = board.list_rows(rows, self._selection.index, areas) if rows else []
            lines = [board.heading(self._listing, width), *areas.join(listed, [title, *shown])]
        return ANSI(self._screen.render([*lines, *footer]).removesuffix("\n"))

    def _pane_for(self, line: Json, width: int) -> Pane:
        """Keeps the pane, and so the place in it, for as long as it is about the same thing."""
        is_steady = line["question"] or line["state"] == "working"
        wanted = (width, id(self._diff) if self._diff else self._selection.subject if is_steady else line)
        if wanted != self._pane_is_for:
            self._pane.close()
            self._pane_is_for = wanted
            if self._diff:
                self._pane = Pane.of_diff(self._diff[1], width)
            else:
                self._pane = Pane.about(self._threads, line, width, self._app.invalidate)
        return self._pane

    def _key_names(self) -> dict[str, str]:
        if self._addressee:
            return {"⏎": f"send to {one_line(self._addressee['threadId'], 24)}", "Esc": "cancel"}
        keys = actions.keys_for(line) if (line := self._selection.line) else {}
        if self._diff:
            kept = {key: keys[key] for key in "ls" if key in keys}
            return kept | {"↑↓": "scroll", "q": "back"}
        return keys | ({"Tab": "next"} if line else {}) | {"q": "quit"}

    def _bindings(self, typing: Condition) -> KeyBindings:
        bindings, not_typing = KeyBindings(), ~typing

        def bind(keys: str, handle: Callable[[], object], when: Filter = not_typing) -> None:
            def on_key(_: KeyPressEvent) -> None:
                self._note = Text()
                handle()

            for key in keys.split():
                bindings.add(key, filter=when, eager=True)(on_key)

        bind("up k", partial(self._move, -1))
        bind("down j", partial(self._move, 1))
        bind("home", partial(self._move, -sys.maxsize))
        bind("end", partial(self._move, sys.maxsize))
        bind("tab", self._selection.move_to_next_in_need)
        bind("space pagedown", lambda: self._pane.scroll(max(self._page - 1, 1)))
        bind("b pageup", lambda: self._pane.scroll(-max(self._page - 1, 1)))
        bind("q", lambda: self._close_diff() if self._diff else self._app.exit(result=0))
        bind("escape", self._close_diff)
        bind("c-c", lambda: self._app.exit(result=130))
        bind("c-z", lambda: self._app.suspend_to_background())
        bind("<bracketed-paste>", lambda: None)
        for key in ("enter", *"ynsdlx123456789"):
            bind(key, partial(self._act, key))
        bind("enter", self._send, typing)
        bind("escape c-c", self._end_typing, typing)
        return bindings

    def _move(self, rows: int) -> None:
        (self._pane.scroll if self._diff else self._selection.move)(rows)

    def _close_diff(self) -> None:
        self._diff = None

    def _act(self, key: str) -> None:
        if not (line := self._selection.line):
            return
        if not self._selection.takes_key(time.monotonic()):
            self._tell("This has only just appeared. Look, and press again.", "yellow")
        elif key == "enter":
            self._start(line, key, partial(self._chat, line))
        elif key == "d" and self._diff:
            self._close_diff()
        elif key == "d":
            self._start(line, key, partial(self._open_diff, line))
        elif key == "l" and key not in actions.keys_for(line):
            self._tell("It has no finished work to land.")
        elif key == "l":
            self._start(line, key, partial(actions.land, self._threads, line), "Landing…")
        elif key == "x":
            self._start(line, key, partial(actions.stop, self._threads, line))
        elif key == "s":
            self._begin_typing(line)
        else:
            self._answer(line, key)

    def _answer(self, line: Json, key: str) -> None:
        if not (question := actions.question_of(line)):
            self._tell("It has no question.")
        elif key != "n" and (self._diff or not self._pane.was_read):
            self._tell("Read all of the question first; Space shows more.", "yellow")
        elif question.wants_message and key in "yn":
            self._begin_typing(line, "yes" if key == "y" else "no")
        elif key in "yn":
            self._start(
                line, key, partial(actions.answer, self._threads, question, Answer(approved=key == "y"))
            )
        elif int(key) <= len(question.options):
            self._start(line, key, partial(actions.send, self._threads, line, question.options[int(key) - 1]))

    def _begin_typing(self, line: Json, start: str = "") -> None:
        self._addressee = line
        self._draft.reset()
        self._draft.insert_text(start or self._unsent.pop(line["threadId"], ""))
        self._app.layout.focus(self._input)

    def _end_typing(self) -> None:
        self._addressee = None
        self._app.layout.focus(self._view)

    def _send(self) -> None:
        if not ((line := self._addressee) and (text := self._draft.text.strip())):
            return
        latest = next((each for each in self._listing if each["threadId"] == line["threadId"]), line)
        if question_id(latest) != question_id(line):
            self._addressee = latest
            self._tell("Its question has changed since you began. Look, and press Enter again.", "yellow")
            return

        async def send() -> str:
            try:
                return await actions.send(self._threads, line, text)
            except (AgentError, OSError):
                self._unsent[line["threadId"]] = text
                raise

        self._end_typing()
        self._start(line, f"s {text}", send, "Sending…")

    async def _chat(self, line: Json) -> str:
        async with in_terminal():
            await actions.chat(line)
        return ""

    async def _open_diff(self, line: Json) -> str:
        changes = self._threads.changes(line["threadId"])
        if not (patch := await changes.diff(binary=False) or await changes.landed()):
            return "There are no changes to show."
        lines = await asyncio.to_thread(review_lines, patch)
        if line["threadId"] == (self._selection.line or {}).get("threadId"):
            self._diff = line["threadId"], lines
        return ""

    def _start(self, line: Json, key: str, action: Callable[[], Awaitable[str]], note: str = "") -> None:
        """Runs an action beside the view, which stays live and takes keys meanwhile."""
        name, doing = one_line(line["threadId"], 24), (line["threadId"], key)

        async def run() -> None:
            try:
                if outcome := await action():
                    self._tell(f"{name}: {outcome}")
            except (AgentError, OSError) as error:
                self._tell(f"{name}: {explain(error)}", "red")
            finally:
                self._busy.discard(doing)
                self._app.invalidate()

        if note:
            self._tell(f"{name}: {note}")
        if doing not in self._busy:
            self._busy.add(doing)
            self._app.create_background_task(run())

    def _tell(self, text: str, style: str = "") -> None:
        self._note = Text(one_line(text, 500), style)
