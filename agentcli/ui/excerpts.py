"""What stands under a call's row: the start of an edit's diff, or the end of a command's output."""

import re
from collections import deque
from dataclasses import dataclass, field

from rich.text import Text

from agentcli.core.messages import Json
from agentcli.ui.inline import dim
from agentcli.ui.sanitize import strip_controls

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*(?:[@-~]|$)|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[()][0-9A-B]|$)")
_HUNK = re.compile(r"@@ -(\d{1,12})(?:,\d+)? \+(\d{1,12})")
_DIFF_LINES = 12
_OUTPUT_LINES = 4
_FAILED_OUTPUT_LINES = 8
_MAX_LINE = 500  # more than a row can show
_KEPT_OUTPUTS = 30


def strip_ansi(output: str) -> str:
    return _ESCAPE.sub("", output)


def plain_line(line: str) -> str:
    """A line of output as a terminal would leave it: no colour codes, and a progress bar's last state."""
    return strip_controls(strip_ansi(line).rstrip("\r").rpartition("\r")[2])


@dataclass
class Excerpts:
    """Cuts outputs and diffs short, unless `in_full`. It keeps the latest outputs whole."""

    how_to_see_all: str = ""
    in_full: bool = False
    outputs: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=_KEPT_OUTPUTS))

    def keep(self, title: str, text: str) -> None:
        if text.strip():
            self.outputs.append((title, text))

    def output(self, title: str, text: str, *, failed: bool) -> list[Text]:
        if not text.strip():
            return []
        self.keep(title, text)
        lines = text.rstrip().lstrip("\n").split("\n")
        limit = _FAILED_OUTPUT_LINES if failed else _OUTPUT_LINES
        if self.in_full:
            return [dim(plain_line(line)) for line in lines]
        hidden = len(lines) - limit if len(lines) > limit + 1 else 0
        shown = [dim(plain_line(line)[:_MAX_LINE].expandtabs(4)) for line in lines[hidden:]]
        hint = f" · {self.how_to_see_all}" if self.how_to_see_all else ""
        note = Text.assemble((f"… {hidden:,} earlier lines{hint}", "dim"), overflow="fold")  # never cut
        return [note, *shown] if hidden else shown

    def diff(self, details: Json) -> list[Text]:
        """Draws the hunks in an edit's details, with line numbers."""
        rows = _numbered(details["diff"])[: None if self.in_full else _DIFF_LINES]
        margin = max((len(number) for number, _ in rows), default=0)
        lines = []
        for number, line in rows:
            style = {"+": "green", "-": "red"}.get(line[:1], "dim")
            text = f"{line[:1]} {strip_controls(line[1:]).expandtabs(4)}".rstrip()
            lines.append(Text.assemble((f"{number:>{margin}} ", "dim"), (text, style)))
        hidden = details["added"] + details["removed"] - sum(line[:1] in ("+", "-") for _, line in rows)
        if lines and hidden > 0:
            lines.append(dim(f"… {hidden:,} more changed line{'s' * (hidden > 1)}"))
        return lines


def is_edit(details: Json) -> bool:
    """Tells whether a result's details describe a changed file. Any Python tool can give details."""
    match details:
        case {"diff": str(), "added": int(), "removed": int()}:
            return True
    return False


def _numbered(diff: str) -> list[tuple[str, str]]:
    """Pairs each line of a diff with its number: in the old file if it was removed, and otherwise in the new."""
    rows: list[tuple[str, str]] = []
    old = new = 1
    for line in diff.split("\n"):
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            rows += [("⋮", "")] if rows else []
        elif line[:1] in (" ", "+", "-"):
            rows.append((str(old if line[0] == "-" else new), line))
            old, new = old + (line[0] != "+"), new + (line[0] != "-")
    return rows
