"""The notes of detached runs: where each lies in the run log, its warnings and end, and whether they have been seen.

Each run has a small file of JSON lines beside the log, and holds its lock. The pid counts only while it does.
"""

import fcntl
import json
import os
import random
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from agentcli.app import run_log
from agentcli.core.chunks import Chunk
from agentcli.core.errors import EXIT_CODES
from agentcli.core.events import RunEnded
from agentcli.core.files import is_locked, keep_from_forks, names_in, open_private, remove_tree
from agentcli.core.messages import Json, encode, to_json
from agentcli.threads import endings
from agentcli.threads.thread import Thread

_FORMAT = 1
_NAME = re.compile(r"run\.([0-9]+)\.([0-9]+)\.([0-9]+)\.(\w+)")
_MAX_WARNINGS = 20
_MAX_RUNS = 200
_PRUNING_SECONDS = 0.1
_HOUR, _DAY = 3600, 86_400
_NIGHT = 12 * _HOUR
_KEPT_DAYS, _KEPT_DAYS_IF_UNSEEN = 7, 90


@dataclass
class RunNotes:
    """What one detached run's file said when it was read."""

    path: Path
    started_at: float
    pid: int
    position: int  # in the log, before its first chunk
    writer: str
    is_locked: bool  # it stays so after the end, while `on_idle` runs
    start: Chunk | None = None
    end: RunEnded | None = None  # with only its reason, message and check
    ended_at: float = 0
    is_seen: bool = False
    warnings: list[str] = field(default_factory=list)  # those that nobody has seen

    @classmethod
    def read(cls, path: Path) -> "RunNotes | None":
        if not (name := _NAME.fullmatch(path.name)):
            return None
        try:
            notes = cls(path, int(name[1]) / 1e9, int(name[2]), int(name[3]), name[4], is_locked(path))
            lines = path.read_bytes().split(b"\n")
        except OSError:
            return None
        for line in filter(None, lines):
            with suppress(ValueError, KeyError, TypeError, RecursionError):  # a full disk cuts a line short
                notes._take(json.loads(line))
        return notes

    @property
    def is_live(self) -> bool:
        return self.is_locked and not self.end

    def reread(self) -> "RunNotes | None":
        return self.read(self.path)

    def mark_seen(self) -> None:
        if self.warnings or not self.is_seen:
            _add(self.path, {"seen": True})

    def _take(self, note: Json) -> None:
        if "start" in note:
            self.start = Chunk.load(note["start"])
        elif "warning" in note:
            self.warnings.append(str(note["warning"]))
        elif "seen" in note:
            self.is_seen, self.warnings = True, []
        elif note["reason"] in EXIT_CODES:
            self.ended_at = float(note["at"])
            self.end = RunEnded(note["reason"], note["message"], check=note["check"])


class NotesWriter:
    def __init__(
        self, thread: Thread, start: Chunk, writer: str, *, started_ns: int = 0, pid: int = 0
    ) -> None:
        """Begins the notes of a run whose chunks are yet to be logged. By default it is ours, and begins now."""
        log = run_log.RunLog(thread)
        _drop_old_notes(thread)
        self.path = (
            log.folder / f"run.{started_ns or time.time_ns()}.{pid or os.getpid()}.{log.end()}.{writer}"
        )
        hidden = self.path.with_name(f".{self.path.name}")
        self._lock = open_private(hidden)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        _add(hidden, {"format": _FORMAT, "start": start.dump()})
        keep_from_forks(self._lock, hidden.rename(self.path))
        self._warnings: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._warnings and (len(self._warnings) < _MAX_WARNINGS or "on_idle" in message):
            self._warnings.add(message)
            _add(self.path, {"warning": message})

    def end(self, end: Json, at: float) -> None:
        _add(self.path, {key: end.get(key) for key in ("reason", "message", "check")} | {"at": at})

    def mark_seen(self) -> None:
        _add(self.path, {"seen": True})

    def close(self) -> None:
        os.close(self._lock)


def detached_runs(thread: Thread) -> list[RunNotes]:
    """Lists a thread's detached runs, oldest first."""
    return _runs_in(run_log.RunLog(thread).folder)


def live_run(thread: Thread) -> RunNotes | None:
    """Finds the detached run that is in progress on a thread."""
    folder = run_log.RunLog(thread).folder
    locked = (folder / name for name in _names_in(folder) if is_locked(folder / name))
    return next((notes for path in locked if (notes := RunNotes.read(path)) and notes.is_live), None)


def old_nights(runs: list[RunNotes]) -> list[RunNotes]:
    """Picks the runs that had ended long before the latest began, and so are not part of the same work."""
    return [
        each
        for each in runs
        if not each.is_live and (each.ended_at or each.started_at) < runs[-1].started_at - _NIGHT
    ]


def unseen_warnings(runs: list[RunNotes]) -> list[str]:
    old = {each.path for each in old_nights(runs)}
    return [*dict.fromkeys(warning for each in runs if each.path not in old for warning in each.warnings)]


def mark_all_seen(thread: Thread) -> None:
    """Takes a thread's ending off `status`, and its finished runs off what `attach` replays."""
    endings.mark_seen(thread)
    for each in detached_runs(thread):
        if not each.is_live:
            each.mark_seen()


def prune_logs(root: Path) -> None:
    """Empties the logs that have not been written for days. It looks once an hour, and only for a moment."""
    logs, now = root / run_log.FOLDER, time.time()
    with suppress(OSError):
        stamp = logs / ".pruned"
        if not logs.exists() or (stamp.exists() and abs(now - stamp.stat().st_mtime) < _HOUR):
            return
        os.close(open_private(stamp))
        stamp.touch()
        names, deadline = names_in(logs), time.monotonic() + _PRUNING_SECONDS
        random.shuffle(names)  # so that, of thousands, each gets its turn
        for name in takewhile(lambda _: time.monotonic() < deadline, names):
            with suppress(OSError):
                _prune(logs / name, root / "threads" / f"{name}.jsonl", now)


def _prune(folder: Path, thread_file: Path, now: float) -> None:
    files = [(folder / name).stat() for name in names_in(folder)]
    idle_days = (now - max((each.st_mtime for each in files), default=now)) / _DAY
    if idle_days < _KEPT_DAYS or not any(each.st_size for each in files):
        return
    runs = _runs_in(folder)
    if any(each.is_locked or (not each.is_seen and idle_days < _KEPT_DAYS_IF_UNSEEN) for each in runs):
        return
    if thread_file.exists():
        run_log.empty(folder)
    else:
        remove_tree(folder)


def _drop_old_notes(thread: Thread) -> None:
    """Keeps a thread that is woken often from piling them up. A slow `attach` may still want a recent one."""
    for age, each in enumerate(reversed(detached_runs(thread))):
        is_done_with = each.is_seen and not each.warnings and each.ended_at < time.time() - _HOUR
        if not each.is_locked and (is_done_with or age >= _MAX_RUNS):
            each.path.unlink(missing_ok=True)


def _runs_in(folder: Path) -> list[RunNotes]:
    runs = filter(None, (RunNotes.read(folder / name) for name in _names_in(folder)))
    return sorted(runs, key=lambda each: each.started_at)


def _names_in(folder: Path) -> list[str]:
    with suppress(NotADirectoryError, PermissionError):  # the first write to the thread reports that
        return [name for name in names_in(folder) if _NAME.fullmatch(name)]
    return []


def _add(path: Path, note: Json) -> None:
    """Appends a line, after a line break that ends any that was cut short. A full disk costs only the note."""
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
        file.write(encode(f"\n{to_json(note)}"))
