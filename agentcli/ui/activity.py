"""Summarises tool calls and jobs, each as a row with perhaps an excerpt under it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from rich.cells import cell_len
from rich.text import Text

from agentcli.core.messages import Json, as_text, to_json
from agentcli.ui import built_in_calls
from agentcli.ui.durations import clock_time, duration
from agentcli.ui.excerpts import Excerpts, is_edit, strip_ansi
from agentcli.ui.inline import wrap
from agentcli.ui.sanitize import one_line

_MAX_CHARACTERS = 1000  # more than any row can show
_MARK_COLOURS = {"✓": "green", "✗": "red", "●": "cyan", "?": "magenta"}


def last_line(output: str) -> str:
    """The last line as a terminal would show it: no colour codes, and a progress bar's latest state."""
    plain = strip_ansi(output[-_MAX_CHARACTERS:]).rstrip()
    return one_line(plain[max(plain.rfind("\n"), plain.rfind("\r")) + 1 :])


def _cause_and_output(payload: Json) -> tuple[str, str]:
    """Splits an error into its first line, and the output that may follow it."""
    cause, _, output = as_text(payload["error"]["message"]).strip().partition("\n")
    return last_line(cause).removesuffix(":"), output


def _timestamp(payload: Json, key: str) -> float | None:
    return datetime.fromisoformat(payload[key]).timestamp() if payload.get(key) else None


@dataclass
class Row:
    """One line about a call and its state. To fit a width, it shortens the arguments first."""

    mark: str
    name: str
    arguments: str
    state: str = ""
    detail: str = ""
    excerpt: Sequence[Text] = ()

    def lines(self, width: int, *, crop: bool = True) -> list[Text]:
        """The row with its excerpt. An error that would be cut goes under the row, where it can wrap."""
        row, under = self, []
        if self.mark == "✗" and not self.fit(width).plain.endswith(self.detail):
            row, under = replace(self, detail=""), wrap(Text.assemble((self.detail, "red")), width - 2)
        for line in self.excerpt:
            under += wrap(line, width - 2) if line.overflow == "fold" else [line.copy()]
        for line in under if crop else ():
            line.rstrip()
            line.truncate(width - 2, overflow="ellipsis")
        return [row.fit(width), *(Text.assemble("  ", line) for line in under)]

    def fit(self, width: int) -> Text:
        colour = _MARK_COLOURS.get(self.mark, "dim")
        name = Text.assemble((self.mark, colour), (f" {self.name}".rstrip(), "bold"))
        state = f" · {self.state}" if self.state else ""
        detail = f" · {self.detail}" if self.detail else ""
        room = width - name.cell_len - cell_len(state)
        arguments = Text(f" {self.arguments}" if self.arguments else "")
        arguments.truncate(max(room - cell_len(detail), room // 3, 2), overflow="ellipsis")
        line = Text.assemble(name, arguments, (state, "dim"), (detail, "red" if self.mark == "✗" else "dim"))
        line.truncate(width, overflow="ellipsis")
        return line


@dataclass
class Call:
    """A tool call, in the foreground or as a job. Times are wall-clock, as jobs outlive this process."""

    name: str
    arguments: str = ""
    started_at: float | None = None
    output: str = field(default="", repr=False)
    suspended: bool = False
    due_at: float | None = None  # for a timer
    was_previewed: bool = False  # the user has seen its diff in a question

    @classmethod
    def of(cls, payload: Json) -> "Call":
        args = payload.get("args") or {}
        summary = _summarise_arguments(payload["toolName"], args) if isinstance(args, dict) else as_text(args)
        return cls(one_line(payload["toolName"]), one_line(summary), due_at=_timestamp(payload, "dueAt"))

    def add_output(self, event: Json) -> None:
        """Records a piece of the call's output, or one of a sub-agent's chunks."""
        inner = event.get("payload", {})
        match event.get("type"):
            case "output":
                text = event["text"]
            case "text-delta":
                text = inner.get("text", "")
            case "text-start":
                text = "\n"
            case "tool-call":
                call = Call.of(inner)
                text = f"\n→ {call.name} {call.arguments}\n"
            case _:
                return
        self.output = (self.output + text)[-_MAX_CHARACTERS:]

    def row(self, mark: str, state: str = "", detail: str = "") -> Row:
        return Row(mark, self.name, self.arguments, state, detail)

    def result_row(self, state: str, payload: Json, excerpts: Excerpts) -> Row:
        """Draws a `tool-result`: an edit with its diff, and other output by its last lines."""
        text, details = as_text(payload.get("result", "")), payload.get("details") or {}
        # The path in the details is relative, unlike the model's.
        if "path" in details and isinstance(args := payload.get("args"), dict):
            self.arguments = one_line(
                built_in_calls.describe(self.name, args | {"path": details["path"]}) or self.arguments
            )
        if is_edit(details):
            counts = f"+{details['added']:,} -{details['removed']:,}"
            return Row(
                "✓",
                self.name,
                self.arguments,
                counts,
                "",
                [] if self.was_previewed else excerpts.diff(details),
            )
        breaks = text.strip().count("\n")
        if self.name in built_in_calls.GIVES_A_DOCUMENT and breaks:
            return self.row("✓", state, f"{breaks + 1:,} lines")
        if breaks or self.name in built_in_calls.RUNS_A_COMMAND:
            return self._with_output(self.row("✓", state), text, excerpts)
        excerpts.keep(self._title, text)  # the row may be too narrow for it
        return self.row("✓", state, last_line(text.strip()[:500]))

    def error_row(self, state: str, payload: Json, excerpts: Excerpts) -> Row:
        cause, output = _cause_and_output(payload)
        if "\n" in output or self.name in built_in_calls.RUNS_A_COMMAND:
            return self._with_output(self.row("✗", state, cause), output, excerpts)
        excerpts.keep(self._title, output)
        return self.row("✗", state, ": ".join(filter(None, [cause, last_line(output)])))

    @property
    def _title(self) -> str:
        return f"{self.name} {self.arguments}".rstrip()

    def _with_output(self, row: Row, output: str, excerpts: Excerpts) -> Row:
        row.excerpt = excerpts.output(self._title, output, failed=row.mark == "✗")
        return row


class Jobs:
    """The jobs that have not ended."""

    def __init__(self, excerpts: Excerpts) -> None:
        self._excerpts = excerpts
        self.alerts = 0  # counts the jobs that completed, failed or were suspended
        self._jobs: dict[str, Call] = {}
        self._ended: set[str] = set()  # each run of a chat repeats the endings not yet delivered

    @property
    def active(self) -> int:
        return sum(not job.suspended for job in self._jobs.values())

    def track(self, payload: Json) -> Call:
        """Returns a job's call, adding it if it is new. After `attach`, any event may be a job's first."""
        if payload["taskId"] not in self._jobs:
            self._jobs[payload["taskId"]] = Call.of(payload)
        return self._jobs[payload["taskId"]]

    def clear(self) -> None:
        self._jobs = {}

    def update(self, event: str, payload: Json) -> Row | None:
        """Applies a `background-task-<event>` chunk. Returns a row to print if the job's state changed."""
        task = payload["taskId"]
        if task in self._ended:
            self._jobs.pop(task, None)
            return None
        job = self.track(payload)
        match event:
            case "started":
                job.due_at = _timestamp(payload, "dueAt")
                if job.due_at or payload.get("isTimer"):  # a stored thread does not say when
                    when = f" for {clock_time(job.due_at)}" if job.due_at else ""
                    return job.row("→", f"timer {one_line(task)} set{when}")
                return job.row(
                    "→", f"job {one_line(task)} {'queued' if payload.get('queued') else 'started'}"
                )
            case "running":
                job.started_at, job.suspended = _timestamp(payload, "startedAt") or time.time(), False
            case "output":
                job.add_output(payload["payload"])
            case "suspended" if not job.suspended:
                job.suspended = True
                self.alerts += 1
                reason = _suspend_reason(payload.get("suspendData"))
                return job.row("?", f"job {one_line(task)} suspended", reason)
            case "resumed":
                job.suspended = False
                return job.row("→", "resumed")
            case "completed" | "failed" | "cancelled":
                self._ended.add(task)
                self.alerts += event != "cancelled"
                return _final_row(self._jobs.pop(task), event, payload, self._excerpts)
        return None

    def rows(self, limit: int) -> list[Row]:
        """Lists suspended jobs first, then running ones, and counts those that do not fit."""
        jobs = sorted(self._jobs.values(), key=lambda job: (not job.suspended, job.started_at is None))
        shown = jobs if len(jobs) <= limit else jobs[: limit - 1]
        rows = [_status_row(job) for job in shown]
        if len(shown) < len(jobs):
            rows.append(Row(" ", "", f"and {len(jobs) - len(shown)} more"))
        return rows


def _summarise_arguments(name: str, args: Json) -> str:
    args = {key: value for key, value in args.items() if key != "_background"}
    words = [as_text(value) if len(args) == 1 else f"{key}={to_json(value)}" for key, value in args.items()]
    return (
        (built_in_calls.describe(name, args) or " ".join(words))[:_MAX_CHARACTERS]
        .strip()
        .replace("\n", " ↵ ")
    )


def _status_row(job: Call) -> Row:
    if job.suspended:
        return job.row("?", "waits for an answer")
    if job.due_at:
        return job.row("○", f"due in {duration(job.due_at - time.time())}")
    if job.started_at is None:
        return job.row("○", "queued")
    return job.row("●", duration(time.time() - job.started_at), last_line(job.output))


def _suspend_reason(data: object) -> str:
    if isinstance(data, dict) and isinstance(approval := data.get("approval"), dict):
        return one_line(f"{approval.get('toolName')} needs approval")
    return "" if data is None else one_line(as_text(data))


def _final_row(job: Call, event: str, payload: Json, excerpts: Excerpts) -> Row:
    started_at = _timestamp(payload, "startedAt") or job.started_at
    ended_at = _timestamp(payload, "completedAt") or time.time()
    took = f" in {duration(ended_at - started_at)}" if started_at and ended_at - started_at >= 1 else ""
    if event == "completed" and (job.due_at or job.name == "wake_me"):
        return job.row("✓", "due")
    if event == "completed" and (job.name in built_in_calls.RUNS_A_COMMAND or excerpts.in_full):
        return job.result_row(f"done{took}", payload, excerpts)
    if event == "completed":
        return job.row("✓", f"done{took}", last_line(as_text(payload.get("result", ""))))
    if event == "failed":
        return job.error_row(f"failed{took}", payload, excerpts)
    return job.row("–", "cancelled")
