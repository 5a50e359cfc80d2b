"""Renders the chat's own output: the status bar, errors and the output of commands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from agentcli.ui.blocks import Block, dim_block
from agentcli.ui.excerpts import plain_line
from agentcli.ui.inline import dim, hanging_indent, wrap
from agentcli.ui.sanitize import one_line, strip_controls

_BAR = 30  # cells


@dataclass(frozen=True)
class ChatState:
    """The state of the chat that the view cannot learn from chunks."""

    agent: str
    model: str
    thread: str
    tokens: int
    queued: Sequence[str]
    busy: bool
    mode: str = ""  # such as "auto"
    context_limit: int | None = None  # in tokens, if it is known
    context_tokens: int = 0  # the size of the latest request with its answer

    def status_bar(self, width: int, hint: str) -> Text:
        """Renders the longest wording that fits, with the hint at the right if there is room left."""
        agent, model, thread = one_line(self.agent, 24), one_line(self.model), one_line(self.thread, 24)
        count, short_model = _count(self.tokens), model.rpartition("/")[2]
        full = _count(self.context_tokens) if self.context_tokens else ""
        if self.context_tokens and self.context_limit:
            full = f"{self.context_tokens / self.context_limit:.0%}"
        context, ctx = full and f"context {full}", full and f"ctx {full}"
        wordings = [
            [agent, model, thread, f"{count} tokens", context],
            [agent, short_model, thread, f"{count} tokens", context],
            [agent, one_line(short_model, 18), thread[:6], f"{count} tok", ctx],
            [agent, one_line(short_model, 18), f"{count} tok", ctx],
            [one_line(short_model, 12), f"{count} tok", ctx],
        ]
        lines = ["  " + " · ".join(filter(None, [self.mode, *words])) for words in wordings]
        line = next((line for line in lines if cell_len(line) < width), lines[-1])
        if cell_len(line) + len(hint) + 3 < width:
            line = set_cell_size(line, width - len(hint) - 1) + hint
        text = dim(line.rstrip())
        text.stylize("not dim bold magenta", 2, 2 + len(self.mode))
        text.truncate(width - 1, overflow="ellipsis")
        return text


def _count(tokens: int) -> str:
    return f"{tokens:,}" if tokens < 10_000 else f"{tokens / 1000:,.0f}k"


def text_block(text: str) -> Block:
    return lambda width: wrap(Text(strip_controls(text).expandtabs(4)), width)


def output_block(title: str, output: str) -> Block:
    """Shows a program's output under a title, unwrapped so that it copies cleanly."""
    body = [Text(plain_line(line)) for line in output.rstrip().split("\n")] if output.strip() else []
    return lambda width: [*dim_block(title)(width), *body]


def token_shares(parts: Mapping[str, int], limit: int | None) -> Block:
    """Shows the estimated size of a request, and each part's share of that, largest first."""
    total = sum(parts.values())
    of_limit = f", {total / limit:.0%} of the window of {limit:,}" if limit else ""
    ordered = sorted(parts.items(), key=lambda part: -part[1])
    rows = [
        (name, f"{size:>{len(f'{total:,}')},}", f"{size / total:4.0%}", "━" * round(_BAR * size / total))
        for name, size in ordered
    ]
    names = max(map(cell_len, parts), default=0)

    def lines(width: int) -> list[Text]:
        shares = [
            Text.assemble((set_cell_size(name, names), "cyan"), f"  {size} {share} ", (bar, "dim"))
            for name, size, share, bar in rows
        ]
        for line in shares:
            line.truncate(width - 1)
        return [*wrap(Text(f"The next request has about {total:,} tokens{of_limit}."), width), *shares]

    return lines


def listing(rows: Sequence[Sequence[str]], *, figures: bool = False) -> Block:
    """Shows columns, the first coloured and the last wrapped. `figures` dims row one and aligns right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    pad = str.rjust if figures else set_cell_size

    def lines(width: int) -> list[Text]:
        out = []
        for number, (first, *middle, last) in enumerate(cells):
            padded = "".join(f"{pad(cell, size)}  " for cell, size in zip(middle, widths[1:], strict=False))
            head = Text.assemble((set_cell_size(first, widths[0]), "cyan"), "  ", padded)
            out += hanging_indent(head, wrap(Text(last), max(width - head.cell_len, 12)))
            if figures and not number:
                out = [dim(line.plain) for line in out]
        return out

    return lines
