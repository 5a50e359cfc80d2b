"""The input line on a terminal that can redraw: editing, history, completion and the chat's keys."""

import asyncio
import os
import re
import select
import signal
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path

from prompt_toolkit.application import in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, has_focus, is_searching
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import BufferControl, FormattedTextControl, Layout
from prompt_toolkit.layout.containers import AnyContainer, ConditionalContainer, HSplit, VerticalAlign, Window
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar

from agentcli.core.errors import AgentError, explain
from agentcli.core.messages import encode
from agentcli.core.questions import Answer, Question
from agentcli.ui import question as questions
from agentcli.ui.chat.canvas import Canvas
from agentcli.ui.chat.input_line import Frame, Listener
from agentcli.ui.chat.pastes import MAX_DROP, Pastes, image_mentions
from agentcli.ui.external_editor import edit_text
from agentcli.ui.sanitize import one_line
from agentcli.ui.screen import Screen

_COMMAND = re.compile(r"(?:(/\w+) +)?(\S*)")
_MENTION = re.compile(r"(?:^|\s)@(\S*)\Z")
_TYPING_PAUSE = 0.8  # seconds without a key before a question may take the keyboard
_ESCAPE_TIMEOUT = 0.05  # seconds before an Escape counts as a key of its own
# Shift-Enter or Alt-Enter as terminals send them: kitty's protocol (with Caps Lock and Num Lock too), xterm's
# modifyOtherKeys, and Konsole.
_NEW_LINE_KEYS = [
    *(f"\x1b[13;{modifier + locks}u" for modifier in (2, 3, 4) for locks in (0, 64, 128, 192)),
    *(f"\x1b[27;{modifier};13~" for modifier in (2, 3, 4)),
    *("\x1b[13;2~", "\x1bOM"),
]
ANSI_SEQUENCES.update(dict.fromkeys(_NEW_LINE_KEYS, Keys.ControlJ))
ANSI_SEQUENCES.update(dict.fromkeys(["\x1b[13u", "\x1b[13;5u"], Keys.ControlM))
# These use no backgrounds and only the terminal's own colours, so that they suit any theme.
_STYLE = {
    "mark": "bold ansicyan",
    "question": "bold ansimagenta",
    "completion-menu": "noinherit",
    "completion-menu.completion.current": "noinherit reverse",
    "completion-menu.meta.completion": "noinherit dim",
    "completion-menu.meta.completion.current": "noinherit",
    "scrollbar.background": "noinherit",
    "scrollbar.button": "noinherit",
    "search-toolbar": "noinherit",
}


class _ChatCompleter(Completer):
    """Completes slash commands, their arguments, and `@path`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        text = document.text_before_cursor
        if text.startswith("/") and (typed := _COMMAND.fullmatch(text)):
            command, word = typed.groups()
            for value, description in self._listener.choices(command):
                if value.startswith(word):
                    yield Completion(value, -len(word), one_line(value), one_line(description))
        elif mention := _MENTION.search(document.current_line_before_cursor):
            prefix = mention[1]
            for found in PathCompleter(expanduser=True).get_completions(Document(prefix), complete_event):
                name = found.display_text
                if not name.startswith(".") or prefix.rpartition("/")[2]:
                    path = prefix + found.text + "/" * name.endswith("/")
                    yield Completion(f'"{path}"' if " " in path else path, -len(prefix), one_line(name))


class Editor:
    def __init__(
        self,
        screen: Screen,
        listener: Listener,
        history: Path | None,
        repaint: Callable[[], None],
        show_info: Callable[[str], None],
    ) -> None:
        self.terminal_released = False  # True while another program has the terminal
        self._screen = screen
        self._listener = listener
        self._repaint = repaint
        self._show_info = show_info
        self._footer = ANSI("")
        self._last_key = 0.0
        self._asking: tuple[Question, asyncio.Future[Answer | None]] | None = None
        self._pastes = Pastes()
        self._reply = Buffer(multiline=False)
        self._draft = Buffer(
            history=FileHistory(history) if history else InMemoryHistory(),
            completer=_ChatCompleter(listener),
            complete_while_typing=True,
        )
        self._canvas = Canvas(
            screen, repaint, layout=self._layout(), key_bindings=self._keys(), style=Style.from_dict(_STYLE)
        )
        self._canvas.ttimeoutlen = _ESCAPE_TIMEOUT
        self._canvas.key_processor.after_key_press += self._record_key_time

    async def listen(self) -> None:
        """Reads keys until it is cancelled or the terminal closes."""
        # Read lines typed during start-up directly, as the terminal has turned their Enter into Ctrl-J.
        while select.select([0], [], [], 0)[0] and (line := os.read(0, 1 << 16)):
            self._listener.submit(line.decode(errors="replace").rstrip())
        with suppress(EOFError):
            await self._canvas.run_async(handle_sigint=False, set_exception_handler=False)

    def draw(self, frame: Frame) -> None:
        self._footer = ANSI(self._screen.render(frame.footer).removesuffix("\n"))
        self._canvas.draw(frame.finished, frame.live)

    def set_draft(self, text: str) -> None:
        """Puts text in the draft, ahead of whatever the user has typed there."""
        if not self._draft.text.startswith(text):
            self._draft.document = Document("\n".join(filter(None, [text, self._draft.text])))

    async def wait_for_typing_pause(self) -> None:
        layout = self._canvas.layout
        while (
            self.terminal_released or time.monotonic() < self._last_key + _TYPING_PAUSE or layout.is_searching
        ):
            await asyncio.sleep(_TYPING_PAUSE / 8)

    async def ask(self, question: Question) -> Answer | None:
        # Keys that are already on their way were typed before the question could be seen.
        self._canvas.key_processor.feed_multiple(self._canvas.input.read_keys())
        self._canvas.key_processor.process_keys()
        self._asking = question, asyncio.get_running_loop().create_future()
        self._draft.cancel_completion()
        self._canvas.layout.focus(self._reply)
        self._canvas.invalidate()
        try:
            return await self._asking[1]
        finally:
            self._asking = None
            self._keep_reply()
            self._canvas.layout.focus(self._draft)

    @asynccontextmanager
    async def release_terminal(self) -> AsyncIterator[None]:
        self._canvas.draw([], [])
        self.terminal_released = True
        try:
            async with in_terminal():
                yield
        finally:
            self.terminal_released = False
            self._record_key_time(None)
            self._repaint()

    def _record_key_time(self, _: object) -> None:
        # An empty draft, as after sending a message, means that the user is not typing.
        self._last_key = time.monotonic() if self._draft.text else 0

    def _layout(self) -> Layout:
        def margin(line: int, wrapped: int) -> StyleAndTextTuples:
            return [("class:mark", "  " if line or wrapped else "› ")]

        def question_prompt() -> str:
            return questions.prompt(self._asking[0], self._screen.size[0]) if self._asking else ""

        search = SearchToolbar(backward_search_prompt="search: ", ignore_case=True)
        control = BufferControl(self._draft, search_buffer_control=search.control, preview_search=True)
        draft = Window(control, get_line_prefix=margin, wrap_lines=True)
        reply = BufferControl(self._reply, input_processors=[BeforeInput(question_prompt, "class:question")])
        asking = Condition(lambda: self._asking is not None)
        rows: list[AnyContainer] = [
            ConditionalContainer(Window(reply, wrap_lines=True), asking),
            ConditionalContainer(draft, ~asking | Condition(lambda: bool(self._draft.text))),
            search,
            CompletionsMenu(max_height=8),
            ConditionalContainer(Window(FormattedTextControl(lambda: self._footer)), ~has_completions),
        ]
        return Layout(HSplit(rows, align=VerticalAlign.TOP), draft)

    def _keys(self) -> KeyBindings:
        keys, drafting, replying = KeyBindings(), has_focus(self._draft), has_focus(self._reply)
        empty = Condition(lambda: not self._canvas.current_buffer.text)
        # Alt sends Escape and the other key together, so a lone one need not wait for a second.
        alone = Condition(lambda: not self._canvas.key_processor.input_queue)
        after_label = Condition(lambda: bool(self._label_before_cursor()))
        for names, when, handler in [
            (["<bracketed-paste>"], drafting | replying, self._paste),
            (["backspace"], (drafting | replying) & after_label, self._delete_label),
            (["/"], drafting, self._type_or_drop),
            (["'"], drafting, self._type_or_drop),
            (["enter"], drafting, self._send),
            (["escape", "enter"], drafting, self._insert_newline),
            (["c-j"], drafting, self._insert_newline),
            (["up"], drafting & empty, self._recall_previous),
            (["c-c"], drafting, self._stop_or_clear),
            (["c-d"], empty & ~is_searching, lambda _: self._listener.leave()),
            (["c-x", "c-e"], drafting, self._open_external_editor),
            (["c-z"], drafting | replying, self._suspend),
            (["c-l"], drafting, lambda _: self._canvas.clear_screen()),
            (["enter"], replying, self._answer),
            (["c-j"], replying, self._answer),
            (["c-c"], replying, self._decline),
        ]:
            keys.add(*names, filter=when)(handler)
        keys.add("escape", filter=drafting, eager=alone)(self._escape)
        keys.add("escape", filter=replying, eager=alone)(self._decline)
        return keys

    def _send(self, _: KeyPressEvent) -> None:
        draft, waiting = self._draft, self._canvas.key_processor.input_queue
        if draft.document.char_before_cursor == "\\" and waiting and waiting[0].key == Keys.ControlJ:
            draft.delete_before_cursor()  # a common VS Code binding sends Shift-Enter as backslash, CR, LF
            return
        menu, draft.complete_state = draft.complete_state, None
        if menu and menu.current_completion and not draft.text.startswith("/"):
            return  # this Enter only picked a file from the menu
        draft.text = text = self._text_of(draft)
        with suppress(OSError):  # a full disk is reported by the turn
            draft.append_to_history()
        draft.reset()
        self._listener.submit(text)

    def _text_of(self, buffer: Buffer) -> str:
        return encode(self._pastes.unfold(buffer.text).rstrip()).decode()

    def _paste(self, event: KeyPressEvent) -> None:
        text = event.data.replace("\r\n", "\n").replace("\r", "\n")
        if not (event.current_buffer is self._draft and self._attach_images(text)):
            event.current_buffer.insert_text(self._pastes.fold(text))

    def _type_or_drop(self, event: KeyPressEvent) -> None:
        """Some terminals type a dragged file's path instead of pasting it. Its keys then arrive all at once."""
        waiting, rest = self._canvas.key_processor.input_queue, ""
        if not self._draft.document.text_before_cursor[-1:].strip():
            rest = "".join(takewhile(str.isprintable, (key.data for key in islice(waiting, MAX_DROP))))
        if rest and self._attach_images(event.data + rest):
            for _ in rest:
                waiting.popleft()
        else:
            self._draft.insert_text(event.data)

    def _attach_images(self, dropped: str) -> bool:
        before = self._draft.document.text_before_cursor
        if before.startswith("!") or not (mentions := image_mentions(dropped)):
            return False
        if before.endswith("@"):
            self._draft.delete_before_cursor()
        self._draft.insert_text(" " * bool(before.removesuffix("@")[-1:].strip()) + mentions)
        return True

    def _label_before_cursor(self) -> str:
        return self._pastes.label_ending(self._canvas.current_buffer.document.text_before_cursor)

    def _delete_label(self, event: KeyPressEvent) -> None:
        event.current_buffer.delete_before_cursor(len(self._label_before_cursor()))

    def _insert_newline(self, _: KeyPressEvent) -> None:
        self._draft.insert_text("\n")

    def _recall_previous(self, _: KeyPressEvent) -> None:
        if queued := self._listener.pop_queued():
            self.set_draft(queued)
        else:
            self._draft.auto_up()

    def _stop_or_clear(self, _: KeyPressEvent) -> None:
        if self._listener.interrupt():
            return
        if self._draft.text:
            self._canvas.clipboard.set_text(self._draft.text)  # keep it, in case Ctrl-C was meant for a turn
            self._draft.reset()
        else:
            self._show_info("Nothing to stop. Ctrl-D leaves.")

    def _escape(self, _: KeyPressEvent) -> None:
        if self._draft.complete_state:
            self._draft.cancel_completion()
        else:
            self._listener.interrupt()

    async def _open_external_editor(self, _: KeyPressEvent) -> None:
        async with self.release_terminal():
            try:
                text = self._pastes.unfold(self._draft.text)
                self._draft.document = Document(await asyncio.to_thread(edit_text, text))
            except (AgentError, OSError) as error:
                self._show_info(str(explain(error)))

    async def _suspend(self, _: KeyPressEvent) -> None:
        async with self.release_terminal():
            os.kill(0, signal.SIGTSTP)

    def _answer(self, _: KeyPressEvent) -> None:
        text = self._text_of(self._reply)
        if text.startswith("/") and text.split()[0] in dict(self._listener.choices(None)):
            self._reply.reset()
            self._listener.submit(text)  # such as /diff, to look before answering
        elif self._asking and (answer := questions.parse_reply(self._asking[0], text)):
            self._reply.reset()
            self._resolve_question(answer)
        else:
            self._keep_reply()

    def _keep_reply(self) -> None:
        """Moves what was typed at a question, and is no answer to it, to the draft. One stray key is dropped."""
        if len(self._reply.text.strip()) > 1:
            self._draft.document = Document("\n".join(filter(None, [self._draft.text, self._reply.text])))
        self._reply.reset()

    def _decline(self, _: KeyPressEvent) -> None:
        """Stops the turn that is asking. Between turns the question is a job's, and is postponed."""
        if not self._listener.interrupt():
            self._resolve_question(None)

    def _resolve_question(self, answer: Answer | None) -> None:
        if self._asking and not self._asking[1].done():
            self._asking[1].set_result(answer)
        self._canvas.layout.focus(self._draft)
