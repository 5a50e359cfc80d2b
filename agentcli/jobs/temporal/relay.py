"""Sends an attempt's output from the worker's folder into the workflow's history, within that history's limits.

Temporal ends a workflow at 10,000 signals, 51,200 events or 50 MB. A piece is one signal and up to four events.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from agentcli.jobs.output import LOG_HEAD
from agentcli.jobs.output_reader import modified_at, read_at, size_of
from agentcli.jobs.temporal.connection import NoSuchWorkflow, ServerError
from agentcli.jobs.temporal.protocol import OutputHeader

MAX_SENT = 8 << 20  # bytes of the log, and as many of the events, over all attempts
_MAX_PART = 240 << 10  # log and events together stay below the size at which the server warns
MAX_PIECES = 9_500
_FIRST_INTERVAL = 0.2
_PIECES_PER_DOUBLING = 600

Send = Callable[[OutputHeader, bytes, bytes], Awaitable[None]]


@dataclass
class HistoryUsage:
    """How much of the history is used. Heartbeats carry it to the next attempt."""

    pieces: int = 0
    log: int = 0
    events: int = 0

    @property
    def interval(self) -> float:
        """Seconds between pieces. It grows with their number, so that a job takes months to use them up."""
        return float(_FIRST_INTERVAL * 2 ** (self.pieces / _PIECES_PER_DOUBLING))


class Relay:
    def __init__(
        self, log: Path, events: Path, send: Send, usage: HistoryUsage, attempt: int, worker: str
    ) -> None:
        self._log, self._events = log, events
        self._log_offset = self._events_offset = 0
        self._log_changed: int | None = None
        self._send = send
        self._usage = usage
        self._began = time.monotonic()
        self._header = OutputHeader(attempt=attempt, number=0, worker=worker, elapsed=0)  # of the next piece
        self.sent_whole_log = False

    async def send_new(self) -> None:
        """Sends new output. Past `MAX_SENT` it sends an empty piece, which still restarts the idle timer."""
        changed = modified_at(self._log)
        if not await self._send_new_output() and changed != self._log_changed:
            await self._deliver(b"", b"")
        self._log_changed = changed

    async def finish(self, full_log: str) -> None:
        """Sends the rest of the log or, if that is too long, its tail and the path of the `full_log`.

        It always sends a piece in order to wait out an outage, since the SDK soon gives up on reporting an outcome.
        """
        sent = await self._send_new_output()
        unsent = size_of(self._log) - self._log_offset
        self.sent_whole_log = not unsent
        if unsent and self._usage.log + 2 * _MAX_PART < LOG_HEAD:
            omitted = max(0, unsent - _MAX_PART)
            marker = f"\n[… {omitted:,} bytes left out; see {full_log} …]\n" if omitted else ""
            tail = read_at(self._log, self._log_offset + omitted, _MAX_PART)
            await self._deliver(os.fsencode(marker) + tail, b"")
        elif not sent:
            await self._deliver(b"", b"")

    async def _send_new_output(self) -> bool:
        sent = False
        while self._usage.pieces < MAX_PIECES:
            log = read_at(self._log, self._log_offset, min(_MAX_PART, MAX_SENT - self._usage.log))
            events = read_at(self._events, self._events_offset, min(_MAX_PART, MAX_SENT - self._usage.events))
            if log or events:
                await self._deliver(log, events)
                self._log_offset += len(log)
                self._events_offset += len(events)
                sent = True
            if _MAX_PART not in (len(log), len(events)):
                break
        return sent

    async def _deliver(self, log: bytes, events: bytes) -> None:
        while self._usage.pieces < MAX_PIECES:
            self._header.elapsed = time.monotonic() - self._began
            try:
                await self._send(self._header, log, events)
                break
            except NoSuchWorkflow:
                break  # the next heartbeat fails too, and cancels the attempt
            except ServerError:
                await asyncio.sleep(1)
        self._header.number += 1
        self._usage.pieces += 1
        self._usage.log += len(log)
        self._usage.events += len(events)
