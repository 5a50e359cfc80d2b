"""What a thread remembers about its check."""

from pathlib import Path
from typing import Self

from agentcli.threads import state_files
from agentcli.threads.thread import Thread


class CheckMemory(state_files.Record):
    found: str  # a hash of the check whose programs were last found, and of where they were looked for
    approved: list[str]  # hashes of the changes to the check that the user has accepted

    @staticmethod
    def path(thread: Thread) -> Path:
        return state_files.path_in(thread.root, "checks", thread.id)

    @classmethod
    def load(cls, thread: Thread) -> Self:
        return state_files.read(cls.path(thread), cls.model_validate) or cls(found="", approved=[])

    def save(self, thread: Thread) -> None:
        """Stores it, unless there is no thread yet with which it would be deleted."""
        if thread.path.exists():
            state_files.write_durably(self.path(thread), self.model_dump())
