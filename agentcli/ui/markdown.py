"""Streaming Markdown: text goes in as it arrives, and each finished line comes out once.

Markdown parsers want the whole document, which makes a stream quadratic. So blocks are
recognised here, a line at a time, and only a bounded tail is ever rendered twice.
"""

import re
from copy import copy
from dataclasses import dataclass, replace

from rich.text import Text

from agentcli.ui.highlight import Highlighter
from agentcli.ui.inline import dim, render_inline, stable_length, wrap
from agentcli.ui.sanitize import strip_controls
from agentcli.ui.table import Table

_QUOTE = re.compile(r" {0,3}> ?")
_ITEM = re.compile(r"( *)([-*+]|\d{1,9}[.)])(?: {1,4}(?! )| |\t|$)")
_TASK = re.compile(r"\[([ xX])\] ")
_FENCE = re.compile(r"(?P<indent> *)(?P<marker>`{3,}(?=[^`]*$)|~{3,}) *(?P<language>[\w+#-]*)")
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(?=\S)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_UNDERLINE = re.compile(r" {0,3}(={3,}|-{3,}) *")
_ONLY_MARKERS = re.compile(r"[-=*_+#>|:`~\s]*")

# These limit how much of a block is held back. Beyond them, its beginning is printed.
_HELD_CHARACTERS = 600
_HELD_LINES = 6
_HELD_ROWS = 16
_MAX_NESTING = 12


@dataclass(frozen=True)
class _Container:
    """A quotation, or a list item whose marker and text begin at these source columns."""

    prefix: str
    marker_at: int = 0
    text_at: int = 0

    @property
    def is_quote(self) -> bool:
        return not self.text_at


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _ends_paragraph(line: str) -> bool:
    return bool(_FENCE.match(line) or _HEADING.match(line) or _RULE.fullmatch(line) or line[0] == "|")


class MarkdownStream:
    """Renders Markdown as it arrives. Code is neither wrapped nor indented, so that it copies cleanly."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._partial = ""  # the source line that has not ended yet
        self._width = 0
        self._out: list[Text] = []
        self._started = False
        self._gap: str | None = None  # the prefix of a blank line to print before the next row
        self._containers: tuple[_Container, ...] = ()
        self._paragraph: tuple[str, ...] = ()
        self._carried_row: Text | None = None  # the end of a line whose beginning is already printed
        self._table: Table | None = None
        self._fence: re.Match[str] | None = None  # the line that opened the current code block
        self._highlighter = Highlighter("")
        self._code: list[str] = []

    def feed(self, text: str) -> None:
        self._unread.append(text)

    def take(self, width: int) -> list[Text]:
        """Returns the lines that have become final since the last call."""
        self._width = width
        *lines, self._partial = "".join([self._partial, *self._unread]).split("\n")
        self._unread = []
        for line in lines:
            self._read(line)
        self._flush_long_line()
        self._print_code()
        out, self._out = self._out, []
        return out

    def tail(self, width: int) -> list[Text]:
        """Previews the unfinished text, as if the stream ended where `take` left off."""
        preview = copy(self)
        preview._unread, preview._out, preview._code = [], [], []
        preview._table, preview._highlighter = copy(self._table), copy(self._highlighter)
        preview._partial = self._partial[: 4 * _HELD_CHARACTERS]
        if _ONLY_MARKERS.fullmatch(preview._partial):  # too early to tell which kind of block this is
            preview._partial = ""
        return preview.finish(width)

    def finish(self, width: int) -> list[Text]:
        out = self.take(width)
        if self._partial:
            self._read(self._partial)
            self._partial = ""
        self._end_block()
        return out + self.take(width)

    def _read(self, line: str) -> None:
        line = strip_controls(line)
        if self._carried_row is not None and not self._paragraph:
            self._paragraph = (line.rstrip(),)
            return
        if not self._fence and line.lstrip(" ").startswith("\t"):
            line = line.expandtabs(4)
        depth, rest = self._match_containers(line)
        if self._fence:
            # Models often forget to indent the code of a fence inside a list.
            if not any(container.is_quote for container in self._containers[depth:]):
                self._containers = self._containers[:depth]
                self._read_code(self._fence, rest)
                return
            self._end_block()
        opened, rest = self._new_containers(rest)
        lazy_continuation = self._paragraph and rest.strip() and not _ends_paragraph(rest)
        if opened or (depth < len(self._containers) and not lazy_continuation):
            self._end_block()
            self._containers = self._containers[:depth] + opened
        self._read_leaf(rest, bool(opened))

    def _match_containers(self, line: str) -> tuple[int, str]:
        """Returns how many of the open containers this line continues, and the rest of the line."""
        for depth, container in enumerate(self._containers):
            if container.is_quote:
                if not (quote := _QUOTE.match(line)):
                    return depth, line
                line = line[quote.end() :]
            elif _indent(line) >= container.marker_at + 2 or not line.strip():
                indent = min(_indent(line), container.text_at)
                line = line[indent:]
                if indent < container.text_at and line and not self._fence:
                    # Models nest by two spaces even under "1. ", where CommonMark wants three.
                    before, after = self._containers[:depth], self._containers[depth + 1 :]
                    self._containers = (*before, replace(container, text_at=indent), *after)
            else:
                return depth, line
        return len(self._containers), line

    def _new_containers(self, line: str) -> tuple[tuple[_Container, ...], str]:
        opened: list[_Container] = []
        while len(opened) < _MAX_NESTING and not _RULE.fullmatch(line):
            if quote := _QUOTE.match(line):
                opened.append(_Container("│ "))
                line = line[quote.end() :]
            elif (item := _ITEM.match(line)) and (len(item[1]) < 4 or self._containers):
                marker = item[2] if item[2][0].isdigit() else "•"
                line = line[item.end() :]
                if marker == "•" and (task := _TASK.match(line)):
                    marker, line = "☐" if task[1] == " " else "☑", line[task.end() :]
                opened.append(_Container(f"{marker} ", len(item[1]), item.end()))
            else:
                break
        return tuple(opened), line

    def _read_leaf(self, line: str, opens_container: bool) -> None:
        if not line.strip():
            self._end_block()
            if opens_container:
                self._print([Text()])
            else:
                self._gap = self._prefix.rstrip()
        elif fence := _FENCE.match(line):
            self._end_block()
            self._print([dim(line.strip())], unprefixed=not opens_container)
            self._fence, self._highlighter = fence, Highlighter(fence["language"].lower())
        elif heading := _HEADING.match(line):
            self._end_block()
            title = re.sub(r" #+$", "", line[heading.end() :].rstrip())
            self._print_heading(title, len(heading[1]))
        elif len(self._paragraph) == 1 and self._carried_row is None and _UNDERLINE.fullmatch(line):
            title, self._paragraph = self._paragraph[0], ()
            self._print_heading(title, 1 if "=" in line else 2)
        elif _RULE.fullmatch(line):
            self._end_block()
            self._print([dim("─" * self._text_width)])
        elif self._table and "|" in line:
            self._table.add(line)
            if self._table.started or len(self._table.pending) >= _HELD_ROWS:
                self._print(self._table.take(self._text_width))
        elif self._paragraph and (table := Table.from_header(self._paragraph[-1], line)):
            self._paragraph = self._paragraph[:-1]
            self._end_block()
            self._table = table
        elif _indent(line) >= 4 and not self._paragraph:
            self._end_block()
            self._print([Text(line)], unprefixed=True)
        else:
            if self._table:
                self._end_block()
            self._flush_long_paragraph()
            # Indentation is kept where it may be code that the model did not fence.
            self._paragraph += (line.rstrip() if self._paragraph else line.strip(),)

    def _read_code(self, fence: re.Match[str], line: str) -> None:
        text, marker, indent = line.strip(), fence["marker"], len(fence["indent"])
        only_marker = text.startswith(marker) and not text.strip(marker)
        if only_marker and _indent(line) < indent + 4:
            self._end_block()
            self._print([dim(text)], unprefixed=True)
        else:
            self._code.append(line[min(_indent(line), indent) :])

    def _flush_long_paragraph(self) -> None:
        source = "\n".join(self._paragraph) + "\n"
        if len(self._paragraph) < _HELD_LINES and len(source) < _HELD_CHARACTERS:
            return
        if len(source) > 2 * _HELD_CHARACTERS or stable_length(source, "\n") == len(source):
            self._end_block()

    def _flush_long_line(self) -> None:
        while len(self._partial) > _HELD_CHARACTERS and not (self._fence or self._table):
            window = self._partial[: 3 * _HELD_CHARACTERS]
            if self._carried_row is None or self._paragraph:  # the line's start decides the kind of block
                start = self._new_containers(self._match_containers(window)[1])[1]
                if not start.strip() or _ends_paragraph(start) or _indent(start) >= 4:
                    return
            cut = stable_length(window, " ")
            if cut < _HELD_CHARACTERS // 2:
                if len(window) < 3 * _HELD_CHARACTERS:
                    return
                cut = window.rfind(" ", _HELD_CHARACTERS) + 1 or len(window)
            head, self._partial = self._partial[:cut], self._partial[cut:]
            self._read(head)
            *rows, self._carried_row = self._paragraph_rows(" " * (len(head) - len(head.rstrip(" "))))
            self._print(rows)

    def _paragraph_rows(self, ending: str = "") -> list[Text]:
        text = Text.assemble(self._carried_row or "", render_inline("\n".join(self._paragraph)), ending)
        self._paragraph, self._carried_row = (), None
        return wrap(text, self._text_width)

    def _end_block(self) -> None:
        if self._paragraph or self._carried_row is not None:
            self._print(self._paragraph_rows())
        if self._table:
            self._print(self._table.take(self._text_width))
        self._print_code()
        self._table = self._fence = None

    @property
    def _prefix(self) -> str:
        return "".join(container.prefix for container in self._containers)

    @property
    def _text_width(self) -> int:
        return max(self._width - len(self._prefix), 10)

    def _print_heading(self, title: str, level: int) -> None:
        text = render_inline(title)
        text.stylize({1: "bold underline magenta", 2: "bold magenta"}.get(level, "bold"))
        if not self._containers:
            self._gap = ""
        self._print(wrap(text, self._text_width))

    def _print_code(self) -> None:
        if self._code:
            self._out += self._highlighter.highlight(self._code)
            self._code = []

    def _print(self, rows: list[Text], *, unprefixed: bool = False) -> None:
        for row in rows:
            if self._gap is not None and self._started:
                self._out.append(dim(self._gap))
            self._gap, self._started = None, True
            if self._containers and not unprefixed:
                row = Text.assemble((self._prefix, "dim"), row)
                self._containers = tuple(
                    each if each.is_quote else replace(each, prefix=" " * len(each.prefix))
                    for each in self._containers
                )
            row.rstrip()
            self._out.append(row)
