"""What the model is to be told at its next request, such as that its changes were taken back. A note wakes nothing."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agentcli.core.files import file_name, names_in, remove_tree
from agentcli.core.messages import Message
from agentcli.threads.thread import Thread


class PendingNotes:
    """Each is a text file. Whoever adds or delivers one holds the thread's lock."""

    def __init__(self, thread: Thread) -> None:
        self._folder = thread.root / "notes" / file_name(thread.id)

    def new_path(self) -> Path:
        """Returns the file to which a new note is to be written."""
        return self._folder / str(time.time_ns())

    def deliver(self, store: Callable[[Message], object]) -> None:
        for path in (self._folder / name for name in sorted(names_in(self._folder))):
            store(Message.user(path.read_text("utf-8", "replace"), "note"))
            path.unlink()
            with suppress(OSError):
                self._folder.rmdir()

    def remove(self) -> None:
        remove_tree(self._folder)
