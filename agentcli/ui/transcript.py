"""Turns chunks into lines, both final and still changing, without touching a terminal."""

import math
import time
from dataclasses import dataclass, field

from rich.text import Text

from agentcli.core.chunks import Chunk
from agentcli.core.messages import Json
from agentcli.ui import blocks, built_in_calls
from agentcli.ui.activity import Call, Jobs, Row, last_line
from agentcli.ui.blocks import Block, warning
from agentcli.ui.durations import duration
from agentcli.ui.excerpts import Excerpts
from agentcli.ui.inline import dim, wrap
from agentcli.ui.markdown import MarkdownStream
from agentcli.ui.sanitize import one_line, strip_controls

_REFUSED = "The call was not approved"  # as `loop.wording` tells the model
_MAX_ROWS = 6
_PROGRESS_BAR_WIDTH = 20
MESSAGE_LINES = 12  # how much of a long message is shown


@dataclass
class _Passage:
    """One stretch of answer or of reasoning."""

    kind: str
    markdown: MarkdownStream = field(default_factory=MarkdownStream)
    started: bool = False

    def render(self, lines: Block, width: int) -> list[Text]:
        """Renders the lines that one of `markdown`'s methods gives."""
        if self.kind == "text":
            return lines(width)
        # The bar marks reasoning where a terminal cannot dim.
        return [dim(f"┊ {line.plain}".rstrip()) for line in lines(width - 2)]


class Transcript:
    """Collects chunks from `show`. Print `take`'s lines once, and redraw `tail` and `status` below them."""

    def __init__(
        self,
        *,
        max_idle: float | None = None,
        quiet: bool = False,
        answer: bool = True,
        excerpts: Excerpts | None = None,
    ) -> None:
        self.excerpts = excerpts or Excerpts()
        self.jobs = Jobs(self.excerpts)
        self._max_idle = max_idle
        self._quiet = quiet
        self._passage_kinds = () if not answer else ("text",) if quiet else ("text", "reasoning")
        self._finished: list[_Passage | Row | Text | Block] = []
        self._passage: _Passage | None = None
        self._held: list[Row | Text | Block] = []  # held back until the open passage ends
        self._after_prose: bool | None = None  # whether prose was printed last; None at the start
        self._calls: dict[str, Call] = {}
        self._reads: list[Row] = []  # in a row, with searches; they become one line when something follows
        self._sources: dict[str, str] = {}  # titles by URL, until the turn ends
        self._refusal = ""  # the last that was shown in this step
        self._progress: Json | None = None
        self._requested_at: float | None = None  # set while the model works and has shown nothing yet
        self._idle_since: float | None = time.monotonic()

    def show(self, chunk: Chunk) -> None:
        kind, payload = chunk.type, chunk.payload
        if kind == "background-task-progress":  # a heartbeat, about no job in particular
            return
        if kind.startswith("background-task-"):
            self._job_event(kind.removeprefix("background-task-"), payload)
            return
        self._progress = None
        match kind:
            case "text-delta" | "reasoning-delta":
                self._write(kind.removesuffix("-delta"), payload["text"])
            case "text-end" | "reasoning-end":
                if self._passage and kind.startswith(self._passage.kind):
                    self._end_passage()
            case "start" | "step-start":
                self._idle_since, self._requested_at, self._refusal = None, time.time(), ""
            case "tool-call-input-streaming-start" | "tool-call":
                self._end_passage()
                self._requested_at = None
                call = self._calls[payload["toolCallId"]] = Call.of(payload)
                call.started_at = time.time()
            case "tool-output":
                if payload["toolCallId"] in self._calls:
                    self._calls[payload["toolCallId"]].add_output(payload["output"])
            case "tool-result" | "tool-error":
                self._call_ended(payload, failed=kind == "tool-error")
            case "source":
                self._sources.setdefault(payload["url"], payload.get("title") or "")
            case "message-received" if payload["from"] is None:
                self.add(blocks.user_message(payload["text"], MESSAGE_LINES))
            case "message-received":
                self.add(blocks.outside_event(payload["from"], payload["text"], MESSAGE_LINES))
            case "check":
                self.add(_check_row(payload))
            case "landed":
                self.add(dim(strip_controls(f"Landed on {payload['branch']} as {payload['commit'][:12]}")))
            case "notice" if payload["kind"] == "progress":
                self._progress = payload
            case "notice":
                style = warning if payload["kind"] == "warning" else dim
                self.add(style(strip_controls(payload["message"])))
            case "finish":
                self.end_turn()
                self._idle_since = time.monotonic()
            case "abort" | "error" | "run-end":
                self.end_turn()

    def add(self, item: Row | Text | Block) -> None:
        """Adds something other than the model's text, such as a call's result or the user's message."""
        self.end_reads()
        if not self._quiet:
            (self._held if self._passage else self._finished).append(item)

    def end_reads(self) -> None:
        """Makes the line of the latest reads and searches final."""
        reads, self._reads = self._reads, []
        for row in _folded(reads):
            self.add(row)

    def mark_previewed(self, *call_ids: str) -> None:
        """Notes that a question has shown what calls will change, so that their diffs are not drawn twice."""
        for call_id in self._calls.keys() & call_ids:
            self._calls[call_id].was_previewed = True

    def exclude_wait(self, seconds: float) -> None:
        """Takes time spent waiting for the user off the running calls' clocks."""
        for call in self._calls.values():
            call.started_at = call.started_at and min(call.started_at + seconds, time.time())

    def end_turn(self) -> None:
        """Makes everything final, however the turn ended."""
        self._end_passage()
        self.end_reads()
        self._list_sources()
        for call in self._calls.values():
            self.add(call.row("–", "stopped"))
        self._calls.clear()
        self._requested_at = None

    def take(self, width: int) -> list[Text]:
        """Returns the lines that have become final since the last call. Code may be wider than `width`."""
        lines: list[Text] = []
        for item in [*self._finished, *filter(None, [self._passage])]:
            if isinstance(item, _Passage):
                read = item.markdown.take if item is self._passage else item.markdown.finish
                if new := item.render(read, width):
                    lines += self._gap_before(item) + new
                    item.started = self._after_prose = True
            elif callable(item):
                lines += ([] if self._after_prose is None else [Text()]) + item(width)
                self._after_prose = True
            else:
                lines += [Text()] if self._after_prose else []
                lines += (
                    item.lines(width, crop=not self.excerpts.in_full)
                    if isinstance(item, Row)
                    else wrap(item, width)
                )
                self._after_prose = False
        self._finished.clear()
        return lines

    def tail(self, width: int) -> list[Text]:
        """The unfinished end of the answer, as of the last `take`."""
        if self._passage and (lines := self._passage.render(self._passage.markdown.tail, width)):
            return self._gap_before(self._passage) + lines
        return []

    def held(self, width: int) -> list[Text]:
        """The blocks that will be printed when the answer in progress ends."""
        return [line for block in self._held if callable(block) for line in block(width)]

    def status(self, width: int, *, jobs: bool = True) -> list[Text]:
        """One row for each thing in progress. The rows show clocks, so redraw them once a second."""
        if self._quiet:
            return []
        rows = [row for row in self._held if isinstance(row, Row)][-_MAX_ROWS:] + _folded(self._reads)
        calls = list(self._calls.values())[:_MAX_ROWS]
        rows += [call.row("○", _elapsed(call.started_at), last_line(call.output)) for call in calls]
        lines = self.held(width)
        lines += [row.fit(width) for row in rows + (self.jobs.rows(_MAX_ROWS) if jobs else [])]
        if waiting := self._waiting_line(width):
            waiting.truncate(width, overflow="ellipsis")
            lines.append(waiting)
        spaced = (
            self._passage
            or self._after_prose
            or (self._after_prose is False and not (self._calls or self._reads))
        )
        return [Text(), *lines] if lines and spaced else lines

    def _waiting_line(self, width: int) -> Text | None:
        if self._progress:
            return _progress_line(self._progress, _elapsed(self._requested_at), width)
        if self._requested_at is not None:
            return dim(f"… {_elapsed(self._requested_at)}".rstrip())
        if self._idle_since is None or self._max_idle is None or not (count := self.jobs.active):
            return None
        words = "Waiting for 1 job" if count == 1 else f"Waiting for {count} jobs"
        if math.isfinite(self._max_idle):
            left = self._idle_since + self._max_idle - time.monotonic()
            words += f" · idle limit in {duration(math.ceil(left))}"
        hint = f" · Ctrl-C leaves {'it' if count == 1 else 'them'} running"
        return dim(words + hint if len(words + hint) <= width else words)

    def _gap_before(self, passage: _Passage) -> list[Text]:
        return [] if passage.started or self._after_prose is None else [Text()]

    def _write(self, kind: str, text: str) -> None:
        if kind not in self._passage_kinds:
            return
        if self._passage is None or self._passage.kind != kind:
            if self._reads and not text.strip():  # some models put blank text between their calls
                return
            self._end_passage()
            self.end_reads()
            self._passage, self._requested_at = _Passage(kind), None
        self._passage.markdown.feed(text)

    def _end_passage(self) -> None:
        if self._passage:
            self._finished += [self._passage, *self._held]
            self._passage, self._held = None, []

    def _call_ended(self, payload: Json, *, failed: bool) -> None:
        call = self._calls.pop(payload["toolCallId"], None)
        if call is None:  # it became a job, and this is only the acknowledgement
            return
        draw = call.error_row if failed else call.result_row
        row = draw(_elapsed(call.started_at), payload, self.excerpts)
        if failed and row.detail.startswith(_REFUSED):  # one answer may have refused several calls
            self._refusal, row.detail = row.detail, "" if row.detail == self._refusal else row.detail
        if failed or call.name not in built_in_calls.LOOKS_AROUND or self.excerpts.in_full:
            self.add(row)
        else:
            self._reads.append(row)

    def _list_sources(self) -> None:
        if self._sources and self._passage_kinds:  # they belong to the answer, so `quiet` keeps them
            self._finished.append(blocks.sources(self._sources))
        self._sources = {}

    def _job_event(self, event: str, payload: Json) -> None:
        if self._idle_since is not None:
            self._idle_since = time.monotonic()
        if event == "started":
            self._calls.pop(payload["toolCallId"], None)
        if row := self.jobs.update(event, payload):
            self.add(row)


def _elapsed(since: float | None) -> str:
    """Formats the time since `since`. Empty for the first second, so that quick calls show no clock."""
    seconds = 0 if since is None else time.time() - since
    return duration(seconds) if seconds >= 1 else ""


def _folded(reads: list[Row]) -> list[Row]:
    if len(reads) < 2:
        return reads
    counts, subjects = built_in_calls.fold([(row.name, row.arguments) for row in reads])
    return [Row("✓", counts, "", detail=one_line(subjects))]


def _check_row(check: Json) -> Row:
    attempt = f"try {check['attempt']}"
    if check["passed"]:
        return Row("✓", "Check passed:", one_line(check["command"]), attempt if check["attempt"] > 1 else "")
    code = "" if check["exitCode"] is None else f"exit code {check['exitCode']}"
    return Row("✗", "Check failed:", one_line(check["command"]), attempt, code)


def _progress_line(notice: Json, elapsed: str, width: int) -> Text:
    message = one_line(notice["message"])
    if notice.get("fraction") is None:
        return dim(f"… {message} · {elapsed}".removesuffix(" · "))
    fraction = min(max(notice["fraction"], 0), 1)
    size = min(_PROGRESS_BAR_WIDTH, width // 5)
    filled = round(fraction * size)
    bar = [("━" * filled, "cyan"), ("─" * (size - filled), "dim")]
    return Text.assemble(*bar, f" {fraction:4.0%} ", (message, "dim"))
