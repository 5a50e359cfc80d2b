"""How a thread's last run ended, and whether anybody has seen that.

Endings that nobody has seen are in a folder of their own, so that `status` need not look at old threads.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator

from agentcli.core.files import make_directory, write_even_if_full
from agentcli.core.messages import Json
from agentcli.threads import state_files
from agentcli.threads.state_files import Record, Time
from agentcli.threads.thread import Thread

UNSEEN, SEEN = "endings/unseen", "endings/seen"
UNFINISHED = "unfinished"  # stored when a run begins, so that it stands if the run is killed


class _CheckOutcome(Record):
    """What is read of a `check` chunk's payload."""

    command: str
    passed: bool
    edited_tests: int = Field(0, alias="editedTests")


class LastEnding(Record):
    reason: str  # that of the `run-end`, or UNFINISHED
    message: str | None
    check: Json | None  # the payload of the last `check` chunk
    presence: str  # the id of the run's `ThreadLease`
    pid: int
    at: Time
    is_seen: bool = False

    @field_validator("check")
    @classmethod
    def _is_outcome(cls, check: Json | None) -> Json | None:
        if check is not None:
            _CheckOutcome.model_validate(check)
        return check

    @classmethod
    def load(cls, thread: Thread) -> Self | None:
        for folder in (UNSEEN, SEEN):
            if stored := state_files.read(_path(thread, folder), cls.model_validate):
                stored.is_seen = folder == SEEN
                return stored
        return None


def record(
    thread: Thread, reason: str, lease: str, *, message: str | None = None, check: Json | None = None
) -> None:
    """Stores an ending as unseen. A full disk must not change the outcome of the run, so it is ignored."""
    data = {
        "reason": reason,
        "message": message,
        "check": check,
        "presence": lease,
        "pid": os.getpid(),
        "at": time.time(),
    }
    with suppress(OSError):
        write_even_if_full(_path(thread, UNSEEN), state_files.encoded(data))


def mark_seen(thread: Thread) -> None:
    with suppress(OSError):
        if _path(thread, UNSEEN).exists():
            make_directory(thread.root / SEEN)
            _path(thread, UNSEEN).replace(_path(thread, SEEN))


def mark_unseen(thread: Thread) -> None:
    with suppress(OSError):
        if not _path(thread, UNSEEN).exists():
            _path(thread, SEEN).replace(_path(thread, UNSEEN))


def remove(thread: Thread) -> None:
    for folder in (UNSEEN, SEEN):
        _path(thread, folder).unlink(missing_ok=True)


def _path(thread: Thread, folder: str) -> Path:
    return state_files.path_in(thread.root, folder, thread.id)
