"""Tasks: threads that `start` has made, which wait in a queue and work a few at a time."""

import os
import time
from pathlib import Path
from typing import Self

from pydantic import Field

from agentcli.core.files import file_name, is_locked, names_in, open_private, read_start, write_private
from agentcli.core.messages import Json, encode
from agentcli.threads import state_files
from agentcli.threads.thread import Thread

FORMAT = 1
FOLDER = "queue"


class Task(state_files.Record):
    """What a task's runs need besides the thread's origin. Any process may start them, from anywhere."""

    branch: str  # from whose head its worktree is made; empty for the checkout's HEAD
    settings: Json  # all that `start` was given
    config: str | None = None  # with `agent`, what was chosen in place of the origin's while it waited
    agent: str | None = None
    environment: dict[str, str]  # the variables of that moment which hold no secret
    keys: list[str]  # the variables that hold API keys, which each run takes from whoever starts it
    secrets: dict[str, int]  # a fingerprint for each of the other variables that were not stored
    max_tasks: int = Field(gt=0)
    added_at: float = Field(default_factory=time.time)

    @staticmethod
    def path(thread: Thread) -> Path:
        return state_files.path_in(thread.root, "tasks", thread.id)

    @classmethod
    def load(cls, thread: Thread) -> Self | None:
        """Returns None for a thread that is no task."""
        return state_files.read(cls.path(thread), cls.model_validate, FORMAT)

    def save(self, thread: Thread) -> None:
        state_files.write_durably(self.path(thread), {"format": FORMAT} | self.model_dump())


class QueueFiles:
    """The queue's state. A waiting task is an empty file, and one that has a process is a locked one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._pause = root / "queue-paused"

    def waiting(self) -> list[str]:
        """The file names of the threads that wait for a process."""
        return names_in(self._root / FOLDER)

    def has(self, thread: Thread) -> bool:
        return self._entry(thread).exists()

    def has_unbegun(self, thread: Thread) -> bool:
        """Tells whether a task waits for its first turn, and so has no worktree yet."""
        return self.has(thread) and not thread.first_prompt()

    def add(self, thread: Thread) -> None:
        os.close(open_private(self._entry(thread)))

    def remove(self, thread: Thread) -> None:
        self._entry(thread).unlink(missing_ok=True)

    def claim_path(self, thread: Thread, *, is_working: bool) -> Path:
        """The file that a task's process locks while it wants a place, or while it has one."""
        return self._root / ("working" if is_working else "claims") / file_name(thread.id)

    def has_claim(self, thread: Thread) -> bool:
        return is_locked(self.claim_path(thread, is_working=False))

    def count_claims(self) -> int:
        folder = self._root / "claims"
        return sum(is_locked(folder / name) for name in names_in(folder))

    def waits_for_place(self, thread: Thread) -> bool:
        """Tells whether a task is queued, with a process or without."""
        wants, has = (is_locked(self.claim_path(thread, is_working=each)) for each in (False, True))
        return not has and (wants or self.has(thread))

    @property
    def pause_reason(self) -> str | None:
        return read_start(self._pause).decode(errors="replace") if self._pause.exists() else None

    def pause(self, reason: str) -> None:
        write_private(self._pause, encode(reason))

    def resume(self) -> None:
        self._pause.unlink(missing_ok=True)

    def forget(self, thread: Thread) -> None:
        self.remove(thread)
        for path in (
            Task.path(thread),
            *(self.claim_path(thread, is_working=each) for each in (False, True)),
        ):
            path.unlink(missing_ok=True)

    def _entry(self, thread: Thread) -> Path:
        return self._root / FOLDER / file_name(thread.id)
