"""Working memory: a plain file of notes that the agent and the user both edit."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentcli.config.memory import MemoryOptions, Scope, WorkingMemoryOptions
from agentcli.core.files import file_name, open_private, write_private
from agentcli.core.messages import encode
from agentcli.core.text import read_text
from agentcli.threads.thread import Thread

MARKDOWN, JSON = ".md", ".json"
TEMPLATE = "# User\n- Name:\n- Preferences:\n\n# Projects and goals\n\n# Other facts"
_TURNED_OFF = (
    "Working memory is off. Turn it on with --working-memory, or memory.working_memory in the config."
)


@dataclass(frozen=True)
class WorkingMemoryFile:
    path: Path

    @classmethod
    def at(cls, root: Path, scope: Scope, owner: str, suffix: str) -> Self:
        return cls(root / "memory" / f"{scope}s" / f"{file_name(owner)}{suffix}")

    @classmethod
    def of(cls, thread: Thread, options: WorkingMemoryOptions) -> Self:
        owner = thread.id if options.scope == "thread" else thread.resource
        return cls.at(thread.root, options.scope, owner, suffix_for(options))

    @classmethod
    def existing(cls, root: Path, scope: Scope, owner: str) -> list[Self]:
        """The files that exist. Agents with a template and agents with a schema keep separate ones."""
        candidates = (cls.at(root, scope, owner, suffix) for suffix in (MARKDOWN, JSON))
        return [notes for notes in candidates if notes.path.exists()]

    def read(self) -> str:
        return read_text(self.path).strip() if self.path.exists() else ""

    def replace(self, seen: str, text: str) -> bool:
        """Writes `text`. Returns False instead if the file has changed from what the writer has `seen`."""
        with self._locked():
            if self.read() not in (seen, text.strip()):
                return False
            write_private(self.path, encode(f"{text.strip()}\n"))
            return True

    def clear(self) -> None:
        with self._locked():
            self.path.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with open(open_private(self.path.with_name(".lock")), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def suffix_for(options: WorkingMemoryOptions) -> str:
    return MARKDOWN if options.json_schema is None else JSON


def describe(thread: Thread, options: MemoryOptions) -> str:
    """What this thread's agent remembers and where that is kept, as plain text."""
    if not options.working_memory.enabled:
        return _TURNED_OFF
    notes = WorkingMemoryFile.of(thread, options.working_memory)
    return f"{notes.read() or 'Working memory is empty.'}\n\n(kept in {notes.path})"
