"""A thread as a viewer draws it: its stored messages, the answer that is being written, and its line of `status`."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from agentcli.app.follow import RunFollower, start_of_open_step
from agentcli.app.run_log import PIECES, RunLog
from agentcli.app.status import describe
from agentcli.core.files import is_locked
from agentcli.core.messages import Json, Message
from agentcli.threads.thread import Thread

_FRAME = 0.1  # seconds between updates, so that a fast model costs a viewer no more than a slow one
_MAX_TEXT = 1 << 16  # characters that are gathered for a viewer that is behind
_KEPT_STRETCHES = 32
_SOONEST, _LATEST = 0.4, 2  # seconds between looks at the thread's files


class Tail(NamedTuple):
    """Stored messages. They replace all that came after the message with the id `after`, or else everything."""

    after: str | None
    messages: list[Message]


class Update(NamedTuple):
    written: dict[str, str]  # more text of answers, by message id; each is given from its start
    tail: Tail | None = None
    status: Json | None = None  # only if it has changed


async def follow_conversation(thread: Thread, last: int) -> AsyncGenerator[Update, None]:
    """Yields the `last` messages, and then what changes until the thread is deleted."""
    step = start_of_open_step(thread) if is_locked(thread.path) else None
    shared = _readings.setdefault(thread.path, _Readings(thread))
    stored, answer_id, looked_at, is_stale = _Stored(thread, last), "", 0.0, True
    with closing(RunFollower(thread, step[0] if step else RunLog(thread).end())) as follower:
        while thread.path.exists():
            written: dict[str, str] = {}
            while stretch := shared.read(follower):
                is_stale |= stretch.has_news
                for step_id, text in stretch.texts:
                    if (answer_id := step_id or answer_id) and text:
                        written[answer_id] = written.get(answer_id, "") + text
                if sum(map(len, written.values())) > _MAX_TEXT:
                    yield Update(written)
                    written = {}
                await asyncio.sleep(0)
            update = Update(written)
            if time.monotonic() - looked_at >= (_SOONEST if is_stale else _LATEST):
                looked_at, is_stale = time.monotonic(), False
                update = Update(written, stored.new_tail(), stored.if_new(shared.status(follower.position)))
            if any(update):
                yield update
            await asyncio.sleep(_FRAME)
            await follower.wait(_FRAME if is_stale else _LATEST)


class _Stretch(NamedTuple):
    """What a viewer needs of some chunks."""

    texts: list[
        tuple[str, str]
    ]  # an answer's id and text; the first has no id, as it goes on with an earlier one
    has_news: bool  # the thread's files may have changed
    end: int


class _Readings:
    """The latest readings of a thread, so that many viewers in one process cost little more than one."""

    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._stretches: dict[int, _Stretch] = {}  # by the position before each
        self._status: tuple[Json, int, float] = {}, -1, 0  # with the log's end and the time

    def read(self, follower: RunFollower) -> _Stretch | None:
        if not (stretch := self._stretches.get(start := follower.position)):
            if not (chunks := [entry.chunk for entry in follower.read()]):
                return None
            steps: list[tuple[str, list[str]]] = [("", [])]
            for chunk in chunks:
                if chunk.type == "step-start":
                    steps.append((chunk.payload["messageId"], []))
                elif chunk.type == "text-delta":
                    steps[-1][1].append(chunk.payload["text"])
            texts = [(step_id, "".join(deltas)) for step_id, deltas in steps]
            has_news = any(chunk.type not in PIECES for chunk in chunks)
            stretch = self._stretches[start] = _Stretch(texts, has_news, follower.position)
            if len(self._stretches) > _KEPT_STRETCHES:
                del self._stretches[next(iter(self._stretches))]
        follower.position = stretch.end
        return stretch

    def status(self, position: int) -> Json:
        """Returns a line that is no older than the chunk before `position`."""
        line, end, read_at = self._status
        if end < position or time.monotonic() - read_at > _SOONEST:
            end, line = RunLog(self._thread).end(), describe(self._thread)
            self._status = line, end, time.monotonic()
        return line


_readings: WeakValueDictionary[Path, _Readings] = WeakValueDictionary()


class _Stored:
    """What a viewer has had of a thread's files."""

    def __init__(self, thread: Thread, last: int) -> None:
        self._thread = thread
        self._last = last
        self._settled: str | None = None  # the last message but one, as the last may be a draft
        self._size = -1
        self._status: Json | None = None

    def new_tail(self) -> Tail | None:
        if (size := self._thread.path.stat().st_size) == self._size:
            return None
        self._size, after, newest = size, None, []
        for message in islice(self._thread.newest_first(), self._last):
            if message.id == self._settled:
                after = message.id
                break
            newest.append(message)
        self._settled = newest[1].id if len(newest) > 1 else after
        return Tail(after, newest[::-1])

    def if_new(self, status: Json) -> Json | None:
        earlier, self._status = self._status, status
        return None if status == earlier else status
