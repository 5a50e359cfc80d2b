"""What a thread's sandbox keeps from one run to the next."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from agentcli.core.errors import StorageError
from agentcli.core.files import file_name, open_private, read_versioned, remove_tree, write_private
from agentcli.core.messages import check_fields
from agentcli.workspace.sandbox.layout import resolved

FORMAT = 1


@dataclass
class State:
    is_kept: bool = False  # the thread has worked under --auto, and so stays in its sandbox
    created_at: float = field(default_factory=time.time)
    hosts: list[str] = field(default_factory=list)  # those that the user has opened for this thread
    secrets: list[str] = field(default_factory=list)  # files that were found to be the user's
    calls: list[list[float]] = field(default_factory=list)  # the start and end of the latest quick calls
    has_include_file: bool | None = None  # whether .worktreeinclude was there before any command ran


class SandboxFolder:
    """A thread's private home, /tmp and overlays, and its `State`."""

    def __init__(self, data: Path, thread_id: str) -> None:
        self.data = resolved(data)
        self.path = self.data / "sandbox" / "threads" / file_name(thread_id)
        self.tmp = self.data / "sandbox" / "tmp" / file_name(thread_id)
        self.home = self.path / "home"
        self._file = self.path / "state.json"

    def read(self) -> State:
        try:
            data = read_versioned(self._file, FORMAT)
            del data["format"]
            lists = dict.fromkeys(["hosts", "secrets", "calls"], list)
            check_fields(data, {"is_kept": bool, "created_at": float} | lists)
            return State(**data)
        except (FileNotFoundError, NotADirectoryError):
            # Before there was this file, only its /tmp showed that a thread had worked under --auto.
            return State(is_kept=self.tmp.exists())
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StorageError(f"{self._file} is damaged ({error}); delete it to go on without it") from None

    @contextmanager
    def editing(self) -> Iterator[State]:
        with open(open_private(self.path / "state.lock"), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read()
            before = asdict(state) if self._file.exists() else None
            yield state
            if asdict(state) != before:
                write_private(self._file, json.dumps({"format": FORMAT} | asdict(state)).encode())

    def overlay(self, lower: Path) -> Path:
        """The folder whose `upper` has what the thread changed in its private copy of `lower`."""
        return self.path / "overlays" / file_name(str(lower))

    def files_of_commands(self) -> list[Path]:
        """Lists the folders that can go while the thread stays in its sandbox, with the hosts that it was given."""
        if self.tmp.exists():
            with self.editing():  # stores what only its /tmp may show
                pass
        return [self.tmp, *(each for each in self.path.glob("*") if each.is_dir())]

    def remove(self) -> None:
        remove_tree(self.tmp)
        remove_tree(self.path)
