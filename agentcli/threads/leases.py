"""Leases: which processes have a thread open, and so notice what is sent to it. Each locks an empty file."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentcli.core.files import file_name, is_locked, keep_from_forks, names_in, try_lock
from agentcli.core.messages import new_id

FOLDER = "presence"


class LeaseHolder(NamedTuple):
    name: str  # of the thread's files
    mode: str  # its front end, such as "chat" or "detached"
    pid: int
    id: str


class ThreadLease:
    def __init__(self, root: Path, thread_id: str, mode: str) -> None:
        self.id = new_id()
        self._path = root / FOLDER / f"{file_name(thread_id)}.{mode}.{os.getpid()}.{self.id}"
        # It is locked under a hidden name first, because `lease_holders` removes a file that nobody holds.
        hidden = self._path.with_name(f".{self._path.name}")
        lock = try_lock(hidden)
        assert lock is not None
        self._lock = lock
        keep_from_forks(lock, hidden.rename(self._path))

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        os.close(self._lock)


def lease_holders(root: Path, thread_id: str | None = None) -> list[LeaseHolder]:
    """Lists the live processes with a lease on one thread, or on any."""
    prefix, found = f"{file_name(thread_id)}." if thread_id else "", []
    for entry in names_in(root / FOLDER):
        if entry.startswith(prefix):
            with suppress(ValueError, OSError):
                name, mode, pid, lease_id = entry.split(".")
                if is_locked(root / FOLDER / entry):
                    found.append(LeaseHolder(name, mode, int(pid), lease_id))
                else:
                    (root / FOLDER / entry).unlink()
    return found
