"""`wake_on`: output lines that match are put in the thread's inbox while the job runs on."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from agentcli.core.plain_text import without_escapes
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore

if TYPE_CHECKING:
    from regex import Pattern

_FIRST_GAP = 2
_LONGEST_GAP = 60
_MAX_LINES = 20
_SHOWN = 1_500  # characters of a line that are sent
SEARCHED = 1 << 16  # bytes of a line that are searched
_PROMPT_PAUSE = 0.3  # a line with no end is searched once the output has paused for so long
# A search holds up other jobs. These are seconds of CPU time, so a busy machine does not use them up.
_LINE_TIMEOUT = 0.05
_BATCH_TIMEOUT = 0.3
_MAX_TIMEOUTS = 10


def compile_pattern(pattern: str) -> "Pattern[str] | None":
    """Compiles a pattern with `regex`, whose searches take a timeout. Returns None for a bad one."""
    import regex

    with suppress(regex.error, ValueError, OverflowError, RecursionError):
        return regex.compile(pattern)
    return None


class OutputMatcher:
    """Sends the first matching line at once, and gathers later ones over gaps that double while they keep coming."""

    def __init__(self, store: JobStore, job: Job) -> None:
        self._store = store
        self._job = job
        self._pattern = compile_pattern(job.wake_on) if job.wake_on else None
        self._partial = b""
        self._search_partial_at: float | None = None
        self._timeouts = 0
        self._lines: list[str] = []
        self._dropped = 0
        self._gap: float = 0
        self._sent_at = float("-inf")
        self._last_key = ""
        if job.wake_on and not self._pattern:
            self._lines.append("[The wake pattern cannot be compiled, so no line will match.]")

    @property
    def due(self) -> float | None:
        """When `flush` should next be called, on the monotonic clock."""
        send_at = max(0, self._sent_at + self._gap) if self._lines else None
        return min((each for each in (send_at, self._search_partial_at) if each is not None), default=None)

    def continue_line(self, start: bytes) -> None:
        """Sets the start of the line that the next `feed` continues, when another process has been fed that."""
        self._partial = start

    def feed(self, data: bytes) -> None:
        if not (self._pattern and data):
            return
        *lines, partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        self._partial = partial[:SEARCHED]
        self._search_partial_at = time.monotonic() + _PROMPT_PAUSE if partial else None
        self._search(lines)
        self.flush()

    def flush(self, *, at_once: bool = False) -> None:
        now = time.monotonic()
        if self._search_partial_at and self._search_partial_at <= now:
            self._search_partial_at = None
            if self._search([self._partial]):
                self._partial = b""  # otherwise it would match again when its line ends
        due = self._sent_at + self._gap
        if not self._lines or (now < due and not at_once):
            return
        self._gap = _FIRST_GAP if now - due > _LONGEST_GAP else min(2 * self._gap, _LONGEST_GAP)
        self._sent_at = now
        with suppress(OSError):  # on a full disk the lines wait for the next flush
            inbox = self._store.inbox(self._job.thread_id)
            if self._store.flagged(self._job.id, "foreground") or self._last_key in inbox.pending():
                return  # nobody can read an entry yet, or the last one is still unread
            more = [f"[and {self._dropped:,} more matching lines]"] if self._dropped else []
            self._last_key = inbox.add_match(self._job.id, "\n".join(self._lines + more))
            self._lines, self._dropped = [], 0
            self._store.announce(self._job)

    def _search(self, lines: list[bytes]) -> bool:
        """Gathers the lines that match, and returns whether any did."""
        has_matched, deadline = False, time.thread_time() + _BATCH_TIMEOUT
        for line in filter(None, lines):
            if not self._pattern:
                break
            text = without_escapes(line[:SEARCHED]).decode(errors="replace")
            try:
                if found := self._pattern.search(text, timeout=_LINE_TIMEOUT):
                    has_matched = True
                    self._gather(text, found.start())
            except (TimeoutError, MemoryError):
                self._count_timeout()
            if time.thread_time() > deadline:
                self._count_timeout()
                break
        return has_matched

    def _gather(self, line: str, match_start: int) -> None:
        start = max(0, match_start - _SHOWN // 2) if len(line) > _SHOWN else 0
        if len(self._lines) < _MAX_LINES:
            self._lines.append(line[start : start + _SHOWN])
        else:
            self._dropped += 1

    def _count_timeout(self) -> None:
        """Tells the model, which may be waiting for a line that was passed over."""
        self._timeouts += 1
        if self._timeouts == 1:
            self._lines.append("[The wake pattern is too slow for some lines, which were not searched.]")
        elif self._timeouts == _MAX_TIMEOUTS:
            self._pattern = None
            self._lines.append("[The wake pattern is too slow, and has been turned off.]")
