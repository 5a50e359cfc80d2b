"""Where a session's events become numbered chunks, and reach its listeners and the thread's run log."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container
from contextlib import closing
from math import inf
from typing import TYPE_CHECKING
from weakref import WeakSet

from agentcli.app.follow import RunFollower
from agentcli.app.run_log import LogWriter, gap_notice
from agentcli.core.chunks import Chunk
from agentcli.core.concurrency import Signal
from agentcli.core.events import Event
from agentcli.threads.thread import Thread

if TYPE_CHECKING:
    from agentcli.loop.processors import Processors

_REPLAYED = 1000
_MAX_BACKLOG = 10_000
_JOB_ENDS = ("background-task-completed", "background-task-failed", "background-task-cancelled")

_Unlogged = tuple[int, Chunk]  # with the position in the log that it follows


class _Reader:
    """What a reader of `events` has yet to get of the chunks that are not in the log."""

    def __init__(self, backlog: deque[_Unlogged], follower: RunFollower | None) -> None:
        self.backlog = backlog
        self.follower = follower
        self.has_gap = False

    def add(self, unlogged: _Unlogged) -> None:
        if self.follower:
            self.follower.wake()
            if len(self.backlog) >= _MAX_BACKLOG:
                self.backlog.popleft()
                self.has_gap = True
        self.backlog.append(unlogged)

    def take(self, before: float) -> list[Chunk]:
        taken, self.has_gap = [gap_notice()] if self.has_gap else [], False
        while self.backlog and self.backlog[0][0] < before:
            taken.append(self.backlog.popleft()[1])
        return taken


class Publisher:
    """Runs go into the log. What comes between them, or has no log or no room there, is kept only for `events`."""

    def __init__(self, thread: Thread | None, on_error: Callable[[Exception], None]) -> None:
        """`on_error` is told when an output processor fails."""
        self.listeners: list[Callable[[Chunk], None]] = []  # each is called with a chunk before it is logged
        self.processors: Processors | None = None
        self._writer = LogWriter(thread, self._keep) if thread else None
        self._on_error = on_error
        self._run_id = ""
        self._seq = 0
        self._run_position: int | None = None  # before the run in progress
        self._closed_at: int | None = None
        self._recent: deque[_Unlogged] = deque(maxlen=_REPLAYED)  # of the run in progress
        self._job_ends: deque[Chunk] = deque(maxlen=_REPLAYED)  # since the last run
        self._readers: WeakSet[_Reader] = WeakSet()
        self._changed = Signal()
        self._unprocessed: deque[Chunk] = deque()
        self._processing: asyncio.Task[None] | None = None

    @property
    def writer_id(self) -> str:
        """Marks this session's entries in the log."""
        return self._writer.id if self._writer else ""

    async def begin_run(self, run_id: str, started: Event, pending_jobs: Container[str]) -> None:
        """Publishes a `run-start`. The log also gets the ends of the jobs that the run is about to deliver."""
        await self.flush()
        self._run_id, self._seq, self._run_position = run_id, 0, self._end_of_log()
        if self.processors:
            self.processors.run_id = run_id
        self._publish(started.chunk())
        while self._job_ends:
            if (chunk := self._job_ends.popleft()).payload["taskId"] in pending_jobs:
                self.log_for_others(chunk)

    def log_for_others(self, chunk: Chunk) -> None:
        """Logs what this session's caller knows and a follower does not. It shares the latest chunk's `seq`."""
        if self._writer:
            self._writer.add(
                Chunk(chunk.type, chunk.payload, self._run_id, self._seq - 1), is_for_others=True
            )

    def emit(self, event: Event) -> None:
        if self.processors is None:
            self._publish(event.chunk())
            return
        # Processors may be async, and jobs emit from callbacks, so a task takes the chunks through them in order.
        self._unprocessed.append(event.chunk())
        if self._processing is None or self._processing.done():
            self._processing = asyncio.create_task(self._process(self.processors))

    async def flush(self) -> None:
        """Waits until every event so far has been published."""
        while self._processing and not self._processing.done():
            await asyncio.wait([self._processing])

    def events(self, after: int | None = None) -> AsyncGenerator[Chunk, None]:
        """Yields the thread's chunks until `close`: from our run in progress, or else from `after` or from now."""
        starts = (self._run_position, after, self._end_of_log())
        start = next(each for each in starts if each is not None)
        follower = RunFollower(self._writer.log.thread, start) if self._writer else None
        self._readers.add(reader := _Reader(deque(self._recent), follower))
        return self._follow(reader, follower) if follower else self._read_backlog(reader)

    def close(self) -> None:
        if self._closed_at is None:
            if self._writer:
                self._writer.flush()
            self._closed_at = self._end_of_log()
        self._changed.notify()
        for reader in self._readers:
            if reader.follower:
                reader.follower.wake()

    async def _follow(self, reader: _Reader, follower: RunFollower) -> AsyncGenerator[Chunk, None]:
        with closing(follower):
            while True:
                is_over = self._closed_at is not None and follower.position >= self._closed_at
                if entries := [] if is_over else follower.read():
                    for chunk, writer, is_for_others in entries:
                        for unlogged in reader.take(chunk.position or 0):
                            yield unlogged
                        if not (is_for_others and writer == self.writer_id):
                            yield chunk
                    await asyncio.sleep(0)
                elif reader.backlog:
                    for unlogged in reader.take(inf):
                        yield unlogged
                elif self._closed_at is None:
                    await follower.wait()
                else:
                    return

    async def _read_backlog(self, reader: _Reader) -> AsyncGenerator[Chunk, None]:
        while reader.backlog or self._closed_at is None:
            await self._changed.until(lambda: reader.backlog or self._closed_at is not None)
            for chunk in reader.take(inf):
                yield chunk

    async def _process(self, processors: "Processors") -> None:
        while self._unprocessed:
            try:
                if chunk := await processors.for_display(self._unprocessed.popleft()):
                    self._publish(chunk)
            except Exception as error:
                self._on_error(error)

    def _publish(self, chunk: Chunk) -> None:
        if self._closed_at is not None:
            return
        chunk.run_id, chunk.seq = self._run_id, self._seq
        self._seq += 1
        for listener in self.listeners:
            listener(chunk)
        if self._writer and self._run_position is not None:
            self._writer.add(chunk)
        else:
            self._keep(chunk)
            if self._writer and chunk.type in _JOB_ENDS:
                self._job_ends.append(chunk)
        if chunk.type == "run-end":
            self._run_position = None
            self._recent.clear()

    def _keep(self, chunk: Chunk) -> None:
        unlogged = self._end_of_log(), chunk
        if self._run_position is not None:
            self._recent.append(unlogged)
        if self._readers:
            self._changed.notify()
            for reader in self._readers:
                reader.add(unlogged)

    def _end_of_log(self) -> int:
        return self._writer.log.end() if self._writer else 0
