"""Draws the live view of `status --watch`: a list of threads, and beside or below it a pane about the chosen one."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from agentcli.core.chunks import Chunk
from agentcli.core.messages import Json
from agentcli.core.questions import Question
from agentcli.ui.durations import ago
from agentcli.ui.inline import dim, wrap
from agentcli.ui.markdown import MarkdownStream
from agentcli.ui.question import details
from agentcli.ui.sanitize import one_line, strip_controls
from agentcli.ui.screen import screen_rows
from agentcli.ui.status import size_of, style_of
from agentcli.ui.transcript import Transcript

_SIDE_BY_SIDE = 120  # columns
_ROOM_FOR_SIZES = 60
_KEPT_LINES = 500  # of live output
_PRINTED_LINES, _PRINTED_LENGTH = 8, 4000


class Areas(NamedTuple):
    list_width: int
    list_height: int
    pane_width: int
    pane_height: int
    is_side_by_side: bool

    @classmethod
    def of(cls, width: int, height: int, rows: int) -> "Areas":
        """Shares out a space, less a line for the pane's title. With no rows, the pane has all of it."""
        if rows and width >= _SIDE_BY_SIDE:
            left = min(width * 9 // 20, 80)
            return cls(left, height, width - left - 3, max(height - 1, 1), True)
        top = min(rows, max(height * 2 // 5, 1))
        return cls(width, top, width, max(height - top - 1, 1), False)

    def join(self, rows: list[Text], pane: list[Text]) -> list[Text]:
        pane = _padded(pane, self.pane_height + 1)
        if not self.is_side_by_side:
            return [*rows, *pane]
        return [
            Text.assemble(cropped(row, self.list_width), (" │ ", "dim"), line)
            for row, line in zip(_padded(rows, len(pane)), pane, strict=False)
        ]


class Output:
    """The latest lines of a run, at one width."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._transcript = Transcript()
        self._lines: deque[Text] = deque(maxlen=_KEPT_LINES)
        self._printed = ""  # the end of what running commands have printed

    def show(self, chunk: Chunk) -> None:
        self._transcript.show(chunk)
        if chunk.type == "tool-output":
            self._add_printed(chunk.payload["output"])
        elif chunk.type == "background-task-output":
            self._add_printed(chunk.payload["payload"])
        elif chunk.type in ("tool-result", "tool-error", "step-start", "check"):
            self._printed = ""

    def lines(self) -> list[Text]:
        transcript, width = self._transcript, self._width
        self._lines += screen_rows(transcript.take(width), width)
        latest = self._printed.splitlines()[-_PRINTED_LINES:]
        printed = [cropped(dim(f"  {strip_controls(each).expandtabs()}"), width) for each in latest]
        return [
            *self._lines,
            *screen_rows(transcript.tail(width) + transcript.status(width), width),
            *printed,
        ]

    def _add_printed(self, event: Json) -> None:
        if event.get("type") == "output":
            self._printed = (self._printed + event["text"])[-_PRINTED_LENGTH:]


def label(thread: Json) -> str:
    """A thread's state, or for one that is done, what became of its work."""
    return str(
        thread["takenTo"].split()[0] if thread["state"] == "done" and thread["takenTo"] else thread["state"]
    )


def heading(threads: Sequence[Json], width: int) -> Text:
    counts = Counter(map(label, sorted(threads, key=lambda each: label(each) != each["state"])))
    parts = (Text(f"{count} {state}", style_of(state)) for state, count in counts.items())
    return cropped(Text(" · ").join(parts), width)


def list_rows(threads: Sequence[Json], chosen: int, areas: Areas) -> list[Text]:
    """Shows the rows around the chosen one."""
    height, width = areas.list_height, areas.list_width
    first = max(min(chosen - height // 2, len(threads) - height), 0)
    shown = threads[first : first + height]
    rows = [_row(each, width, is_chosen=index == chosen) for index, each in enumerate(shown, first)]
    for end, arrow, has_more in ((0, "↑", first > 0), (-1, "↓", first + height < len(threads))):
        if has_more and rows[end].plain.startswith(" "):
            rows[end] = Text.assemble((arrow, "dim"), rows[end][1:])
    return rows


def pane_title(thread: Json, position: str, width: int) -> Text:
    facts = " · ".join(filter(None, [one_line(thread["threadId"]), ago(thread["updatedAt"]), thread["cost"]]))
    end = f" {position} ─" if position else "─"
    title = Text(f"─ {facts} ")
    title.truncate(max(width - len(end), 1), overflow="ellipsis")
    return Text.assemble(
        (title.plain + "─" * (width - len(end) - title.cell_len), "dim"), (end, "bold" if position else "dim")
    )


def question_lines(thread: Json, width: int) -> list[Text]:
    return screen_rows(details(Question.from_description(thread["question"]), width), width)


def report_lines(thread: Json, report: str, width: int) -> list[Text]:
    """Says how a thread stands, and then what its agent last said."""
    facts = [Text(strip_controls(thread["takenTo"]), "green")] if thread["takenTo"] else []
    if check := thread["check"]:
        facts.append(Text("check passed", "green") if check["passed"] else Text("check failed", "red"))
        if edited := check.get("editedTests"):
            facts.append(Text(f"{edited} test file{'s' * (edited > 1)} edited", "yellow"))
    facts += [Text(size)] if (size := size_of(thread)) else []
    lines = [Text(one_line(thread["title"]), "bold"), *([Text(" · ").join(facts)] if facts else [])]
    if thread["state"] != "done":
        lines.append(Text(strip_controls(thread["detail"]), style_of(thread["state"])))
    lines += [Text(f"warning: {strip_controls(each)}", "yellow") for each in thread["warnings"]]
    markdown = MarkdownStream()
    markdown.feed(report)
    wrapped = [row for line in lines for row in wrap(line, width)]
    return screen_rows([*wrapped, *([Text(), *markdown.finish(width)] if report else [])], width)


def waiting_lines(thread: Json, width: int) -> list[Text]:
    """Says, below a run's output, what it waits for."""
    return [cropped(Text(one_line(thread["detail"]), "cyan"), width)] if thread["state"] == "waiting" else []


def key_lines(keys: dict[str, str], width: int) -> list[Text]:
    """Fills lines with whole entries, so that no key is parted from its meaning."""
    lines: list[Text] = []
    for key, meaning in keys.items():
        entry = Text.assemble((key, "bold"), " ", dim(meaning))
        if lines and lines[-1].cell_len + 2 + entry.cell_len <= width:
            lines[-1] = Text.assemble(lines[-1], "  ", entry)
        else:
            lines.append(entry)
    return lines


def cropped(line: Text, width: int) -> Text:
    line = line.copy()
    line.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return line


def _row(thread: Json, width: int, *, is_chosen: bool) -> Text:
    state, size = label(thread), size_of(thread) if width >= _ROOM_FOR_SIZES else ""
    start = Text.assemble("› " if is_chosen else "  ", (state.ljust(12), style_of(state)))
    title = cropped(Text(one_line(thread["title"])), width - start.cell_len - len(size) - bool(size))
    title.stylize("bold reverse" if is_chosen else "")
    return Text.assemble(start, title, (f" {size}" if size else "", "dim"))


def _padded(lines: list[Text], height: int) -> list[Text]:
    return [*lines, *[Text()] * (height - len(lines))]
