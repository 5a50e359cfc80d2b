"""The run log: the chunks of a thread's runs, from every process, in one order. The thread file stays the record.

The log is a row of segments, and a position is a byte offset in that row. Writers take no lock, so a suspended one
holds up nobody. A line counts only if it starts within its segment's size, and its writer repeats it in the next
segment if it does not.
"""

import asyncio
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pydantic_core

from agentcli.core import wakeup
from agentcli.core.chunks import Chunk
from agentcli.core.events import Notice
from agentcli.core.files import file_name, names_in, open_private, remove_tree
from agentcli.core.messages import encode, new_id, to_json
from agentcli.threads import records
from agentcli.threads.thread import Thread

FOLDER = "logs"
SEGMENT_SIZE = 1 << 22
KEPT_SEGMENTS = 16
_SEGMENT = re.compile(r"([0-9]+)\.jsonl")
_READ_SIZE = 1 << 17
_FLUSH_DELAY = 0.03
# These come by the thousand, so they are gathered for a moment. Any other chunk is written at once.
PIECES = frozenset(
    ("text-delta", "reasoning-delta", "tool-call-delta", "object", "tool-output", "background-task-output")
)


class Entry(NamedTuple):
    chunk: Chunk
    writer: str = ""  # the id of the `LogWriter`; empty for the notice of a gap
    is_for_others: bool = False  # the writer's own caller has had it in another way

    def line(self) -> bytes:
        data = self.chunk.dump()
        data["by"] = self.writer
        if self.is_for_others:
            data["forOthers"] = True
        try:
            return pydantic_core.to_json(data, fallback=str, inf_nan_mode="null") + b"\n"  # it is the faster
        except ValueError:  # a lone surrogate
            return encode(f"{to_json(data)}\n")


def parse_entry(line: bytes) -> Entry | None:
    with suppress(
        ValueError, KeyError, TypeError, RecursionError
    ):  # a crash or a full disk cuts a line short
        data = json.loads(line)
        chunk = Chunk.load(data)
        if isinstance(chunk.type, str) and isinstance(chunk.payload, dict):
            return Entry(chunk, data.get("by", ""), "forOthers" in data)
    return None


def gap_notice() -> Chunk:
    chunk = Notice("warning", "some earlier output is no longer kept; `agentcli threads show` has it").chunk()
    chunk.payload["pruned"] = True
    return chunk


class RunLog:
    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        self.folder = thread.root / FOLDER / file_name(thread.id)
        self.wakeup_root = thread.root / FOLDER / ".followers"
        self._segment: int | None = None  # the one that we last wrote to

    def start(self) -> int:
        """The position before the oldest chunk that is kept."""
        return min(segments_in(self.folder), default=0) * SEGMENT_SIZE

    def end(self) -> int:
        """The position after the newest chunk."""
        with suppress(OSError, ValueError):
            last = max(segments_in(self.folder))
            return last * SEGMENT_SIZE + min(self._path(last).stat().st_size, SEGMENT_SIZE)
        return 0

    def read(self, position: int) -> tuple[list[Entry], int]:
        """Returns some of the entries after a position, and the position after them. A gap gives one notice."""
        segment, offset = divmod(position, SEGMENT_SIZE)
        try:
            with self._path(segment).open("rb") as file:
                is_kept = offset <= os.fstat(file.fileno()).st_size
                file.seek(offset)
                lines = file.readlines(_READ_SIZE)
        except (FileNotFoundError, NotADirectoryError):
            kept, lines = segments_in(self.folder), []
            is_still_to_come = not offset and segment - 1 == max(kept, default=-1)
            is_kept = not kept or segment in kept or is_still_to_come
        if not is_kept:
            notice = gap_notice()
            notice.position = self.start()
            return [Entry(notice)], notice.position
        entries = []
        for line in lines:
            if offset == SEGMENT_SIZE or not line.endswith(b"\n"):
                break
            offset = min(offset + len(line), SEGMENT_SIZE)
            if entry := parse_entry(line):
                entry.chunk.position = segment * SEGMENT_SIZE + offset
                entries.append(entry)
        return entries, segment * SEGMENT_SIZE + offset

    def newest_first(self) -> Iterator[tuple[int, Entry]]:
        """Yields each entry with the position before it."""
        for segment in sorted(segments_in(self.folder), reverse=True):
            with suppress(FileNotFoundError), self._path(segment).open("rb") as file:
                for offset, line in records.lines_backward(file):
                    if offset < SEGMENT_SIZE and (entry := parse_entry(line)):
                        yield segment * SEGMENT_SIZE + offset, entry

    def append(self, entries: list[Entry]) -> int:
        """Writes entries, wakes the followers, and returns how many were written before the disk filled up.

        It raises `FileNotFoundError` for a thread that is not stored, so that a deleted one gets no new log.
        """
        written, descriptor = 0, self._open()
        lines = [each.line() for each in entries]
        with suppress(OSError):
            while True:
                try:
                    count, is_full = _append_within_segment(descriptor, lines[written:])
                finally:
                    os.close(descriptor)
                written += count
                if written == len(lines) or not is_full:
                    break
                descriptor = self._open_next()
        with suppress(OSError):
            wakeup.notify(self.wakeup_root, self.thread.id, "")
        return written

    def remove(self) -> None:
        remove_tree(self.folder)

    def _open(self) -> int:
        if self._segment is not None:
            with suppress(FileNotFoundError):
                return os.open(self._path(self._segment), os.O_RDWR | os.O_APPEND)
        if not self.thread.path.stat().st_size:
            raise FileNotFoundError(self.thread.path)
        self._segment = max(segments_in(self.folder), default=0)
        return open_private(self._path(self._segment), os.O_RDWR | os.O_APPEND)

    def _open_next(self) -> int:
        assert self._segment is not None
        kept = segments_in(self.folder)
        self._segment = max(self._segment + 1, *kept, 0)
        for segment in kept:
            if segment <= self._segment - KEPT_SEGMENTS:
                self._path(segment).unlink(missing_ok=True)
        return open_private(self._path(self._segment), os.O_RDWR | os.O_APPEND)

    def _path(self, segment: int) -> Path:
        return self.folder / f"{segment}.jsonl"


def segments_in(folder: Path) -> list[int]:
    with suppress(OSError):  # the first write to the thread says what is wrong with the data directory
        return [int(found[1]) for name in names_in(folder) if (found := _SEGMENT.fullmatch(name))]
    return []


def empty(folder: Path) -> None:
    """Removes all that a log holds. An empty segment stays, so that no position is ever used twice."""
    names, last = names_in(folder), max(segments_in(folder), default=0)
    os.close(open_private(folder / f"{last + 1}.jsonl"))
    for name in names:
        (folder / name).unlink(missing_ok=True)


def _append_within_segment(descriptor: int, lines: list[bytes]) -> tuple[int, bool]:
    """Returns how many of the lines count, and whether the segment is full."""
    size = os.fstat(descriptor).st_size
    if size and os.pread(descriptor, 1, size - 1) != b"\n":  # a writer was cut short
        os.write(descriptor, b"\n")
    if size >= SEGMENT_SIZE:
        return 0, True
    offsets = [0, *accumulate(map(len, lines))]
    fitting = bisect_left(offsets, SEGMENT_SIZE - size, hi=len(lines))
    length = os.write(descriptor, b"".join(lines[:fitting]))
    start = os.lseek(descriptor, 0, os.SEEK_CUR) - length  # another writer may have come first
    within = bisect_left(offsets, SEGMENT_SIZE - start, hi=fitting)
    return min(within, bisect_right(offsets, length) - 1), start + length >= SEGMENT_SIZE


class LogWriter:
    """Puts one session's chunks into the log. It never raises: `on_unlogged` gets those that did not go in."""

    def __init__(self, thread: Thread, on_unlogged: Callable[[Chunk], None]) -> None:
        self.id = new_id()
        self.log = RunLog(thread)
        self._on_unlogged = on_unlogged
        self._waiting: list[Entry] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, chunk: Chunk, *, is_for_others: bool = False) -> None:
        self._waiting.append(Entry(chunk, self.id, is_for_others))
        if chunk.type not in PIECES:
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_DELAY, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        entries, self._waiting, self._timer = self._waiting, [], None
        try:
            written = self.log.append(entries) if entries else 0
        except FileNotFoundError:
            written = 0
            # A new thread is stored only with its first prompt. The start of its run is logged then.
            if entries[-1].chunk.type != "run-end":
                self._waiting = [each._replace(is_for_others=True) for each in entries]
        except OSError:
            written = 0
        for entry in entries[written:]:
            if not entry.is_for_others:
                self._on_unlogged(entry.chunk)
