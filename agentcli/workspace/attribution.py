"""Whose a change of a file is. No system says who wrote a file, so this goes by when it was written."""

import ctypes
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from math import inf
from pathlib import Path
from typing import NamedTuple

from agentcli.workspace.coverage import parents_of, stamp_of
from agentcli.workspace.file_versions import Change, Version, file_status, object_id
from agentcli.workspace.snapshots import Entry, Scan, Snapshots

QUICK_SECONDS = 2  # a command that takes longer leaves the user time to save a file
CLOCK_TICK = 0.02  # the times of files lag the clock by less than this

# Why a change may be the user's.
SLOW = "changed during a slow command"
JOB = "changed while a job ran"
NEAR_CALL = "changed just before or after a call"
UNWATCHED = "changed while no run was watching"
MOVED_IN = "older than the call, so it may have been moved here"

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("=I76xqI164x")  # the mask, and the birth time


class Activity(NamedTuple):
    """A time in which the agent may have changed files."""

    started_at: float
    ended_at: float = inf
    path: str | None = None  # for a file tool, the only file that it changes
    stamp: str | None = None  # of that file, as the tool left it
    doubt: str = ""  # why a change in this time may be the user's
    earliest: float = 0  # its start, by the clock that file systems use


class Cause(NamedTuple):
    activity: Activity
    doubt: str


def cause_of(
    top: Path, path: str, activities: Sequence[Activity], *, unchanged_at: float = 0
) -> Cause | None:
    """Finds what made a file's last change, or None if it was the user.

    A file that has not itself changed since `unchanged_at` came with its folder, as when that is moved.
    """
    status = file_status(top, path)
    if status and _is_our_output(status):
        return None
    own_time = status.st_ctime if status and status.st_ctime >= unchanged_at - CLOCK_TICK else None
    changed_at = own_time or _folder_time(top, path, activities, unchanged_at)
    causes = []
    for each in activities:
        # Some file systems round down to a whole second, or to two.
        is_within = each.earliest - (0 if changed_at % 1 else 2) <= changed_at <= each.ended_at
        if each.path not in (None, path):
            continue
        if each.stamp is not None:
            causes.append(
                Cause(each, "" if each.stamp == (stamp_of(status) if status else "") else NEAR_CALL)
            )
        elif is_within:
            causes.append(Cause(each, each.doubt))
        elif not own_time or changed_at <= each.ended_at + QUICK_SECONDS * (each.doubt != JOB):
            causes.append(Cause(each, each.doubt or NEAR_CALL))
    return max(causes, key=lambda each: (not each.doubt, each.activity.started_at), default=None)


class Arrival(NamedTuple):
    """Where a file's content came from, if it was not simply written."""

    moved_from: Version = None  # a file of which there is a copy
    may_be_old: bool = False  # it may have been moved from a place of which there is none
    was_there: bool = False  # it certainly was, and is older than the agent's work


class Arrivals:
    """Tells the files that a call wrote from those that it moved, which keep their times. Use it inside the scan."""

    def __init__(self, snapshots: Snapshots, scan: Scan, first_scanned_at: float, scanned_at: float) -> None:
        self._snapshots = snapshots
        self._scan = scan
        self._first_scanned_at = first_scanned_at or scanned_at
        self._scanned_at = scanned_at - CLOCK_TICK

    def of(self, change: Change) -> Arrival:
        if not change.after or change.after == change.before:
            return Arrival()
        status = self._scan.statuses[change.path]
        born = birth_time(self._snapshots.git.directory / change.path, status)
        is_newborn = born is not None and born >= self._scanned_at
        # A file that was edited in place has an old birth too.
        if status.st_mtime >= self._scanned_at and (is_newborn or change.before or born is None):
            return Arrival()
        if not is_newborn and (source := self._by_inode.get(status.st_ino & 0xFFFFFFFF)):
            return Arrival(source.version if source.path != change.path else None)
        if status.st_nlink > 1 or (is_newborn and object_id(change.after) in self._contents):
            return Arrival(change.after)  # a link, or a copy that kept its times
        was_there = not is_newborn and (status.st_mtime if born is None else born) < self._first_scanned_at
        return Arrival(may_be_old=True, was_there=was_there)

    @cached_property
    def _entries(self) -> list[Entry]:
        return self._snapshots.entries()

    @cached_property
    def _by_inode(self) -> dict[int, Entry]:
        changed = {each.path for each in self._scan.changes}
        return {each.inode: each for each in self._entries if each.path in changed}

    @cached_property
    def _contents(self) -> set[str]:
        return {object_id(each.version) for each in self._entries}


def birth_time(path: Path, status: os.stat_result) -> float | None:
    """Returns when a file was made, which a move does not change, if the file system keeps that."""
    if (statx := getattr(_libc(), "statx", None)) is None:
        return getattr(status, "st_birthtime", None)
    buffer = ctypes.create_string_buffer(_STATX.size)
    if statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, buffer):
        return None
    mask, seconds, nanoseconds = _STATX.unpack(buffer.raw)
    return float(seconds + nanoseconds / 1e9) if mask & _STATX_BTIME else None


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _folder_time(top: Path, path: str, activities: Sequence[Activity], unchanged_at: float) -> float:
    """Returns the latest time at which a path can have gone or come: the last change of the folder around it."""
    changed_at = 0.0
    for folder in reversed(["", *parents_of(path)]):
        with suppress(OSError):
            if (changed_at := os.lstat(f"{top}/{folder}").st_ctime) >= unchanged_at - CLOCK_TICK:
                break
    # A file tool that has since made a file there hides the time of the command before it.
    if any(each.path and each.earliest <= changed_at <= each.ended_at for each in activities):
        ends = (each.ended_at for each in activities if not each.path and each.ended_at <= changed_at)
        return max(ends, default=changed_at)
    return changed_at


def _is_our_output(status: os.stat_result) -> bool:
    """Tells whether the user has redirected this process's output to a file, which is then no work of the agent."""
    with suppress(OSError):
        return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
    return False
