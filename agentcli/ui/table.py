"""Lays out Markdown tables so that a long one can be printed before its end is known."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, Self

from rich.cells import cell_len
from rich.text import Text

from agentcli.ui.inline import dim, render_inline, wrap

Alignment = Literal["left", "center", "right"]
Row = tuple[Text, ...]

_DIVIDER = re.compile(r"(?<!\\)\|")
_DASHES = re.compile(r":?-+:?")
_GUTTER = "  "
_MIN_COLUMN_WIDTH = 8


def _cells(line: str) -> list[str]:
    cells = _DIVIDER.split(line.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [cell.strip().replace("\\|", "|") for cell in cells]


def _alignment(dashes: str) -> Alignment:
    if not dashes.endswith(":"):
        return "left"
    return "center" if dashes.startswith(":") else "right"


@dataclass
class Table:
    header: Row
    alignments: tuple[Alignment, ...]
    widest: tuple[int, ...]
    pending: tuple[Row, ...] = ()
    started: bool = False

    @classmethod
    def from_header(cls, header: str, rule: str) -> Self | None:
        if "|" not in rule or not all(_DASHES.fullmatch(cell) for cell in _cells(rule)):
            return None
        titles = tuple(render_inline(cell) for cell in _cells(header))
        if len(titles) != len(_cells(rule)):
            return None
        for title in titles:
            title.stylize("bold")
        widest = tuple(max(title.cell_len, 1) for title in titles)
        return cls(titles, tuple(map(_alignment, _cells(rule))), widest)

    def add(self, line: str) -> None:
        cells, last = _cells(line), len(self.header) - 1
        cells += [""] * (last - len(cells))
        # Extra cells come from a stray bar, as in `a | b`, so they are joined into the last column.
        row = tuple(render_inline(cell) for cell in [*cells[:last], " | ".join(cells[last:])])
        self.widest = tuple(max(size, cell.cell_len) for size, cell in zip(self.widest, row, strict=True))
        self.pending += (row,)

    def take(self, width: int) -> list[Text]:
        """Renders the rows added since the last call, in columns that fit every row seen so far."""
        lines = []
        sizes = self._column_sizes(width)
        if not self.started and (sizes or not self.pending):
            header = self.header
            lines += self._as_columns(header, sizes) if sizes else wrap(Text(", ").join(header), width)
            lines.append(dim(_GUTTER.join("─" * size for size in sizes)))
        for row in self.pending:
            if not sizes and (lines or self.started):
                lines.append(Text())
            lines += self._as_columns(row, sizes) if sizes else self._as_record(row, width)
        self.pending, self.started = (), True
        return lines

    def _column_sizes(self, width: int) -> list[int]:
        """Gives narrow columns their full width and shares the rest out. Empty if the columns cannot fit."""
        room = width - len(_GUTTER) * (len(self.widest) - 1)
        if sum(min(size, _MIN_COLUMN_WIDTH) for size in self.widest) > room:
            return []
        sizes = list(self.widest)
        for done, column in enumerate(sorted(range(len(sizes)), key=self.widest.__getitem__)):
            sizes[column] = min(sizes[column], room // (len(sizes) - done))
            room -= sizes[column]
        return sizes

    def _as_columns(self, row: Row, sizes: list[int]) -> list[Text]:
        columns = [wrap(cell, size, whole_urls=False) for cell, size in zip(row, sizes, strict=True)]
        lines = []
        for pieces in zip_longest(*columns, fillvalue=Text()):
            line = Text()
            for piece, size, alignment in zip(pieces, sizes, self.alignments, strict=True):
                piece.rstrip()
                spare = size - cell_len(piece.plain)
                before = {"left": 0, "center": spare // 2, "right": spare}[alignment]
                line.append(" " * before).append_text(piece).append(" " * (spare - before) + _GUTTER)
            lines.append(line)
        return lines

    def _as_record(self, row: Row, width: int) -> list[Text]:
        pairs = zip(self.header, row, strict=True)
        return [line for title, cell in pairs for line in wrap(Text.assemble(title, ": ", cell), width)]
