"""What is known, without git, of the work in a thread's worktree: its size, and whether it has been taken.

Threads that may have untaken work are marked in a folder of their own, so that `status` need not look at old ones.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from agentcli.core.files import write_private
from agentcli.core.messages import Json, check_fields
from agentcli.threads import state_files
from agentcli.threads.thread import Thread

UNTAKEN = "work/untaken"


class WorkSize(NamedTuple):
    files: int
    added: int
    removed: int
    taken: bool  # nothing is left to take, which is also so if nothing was changed
    went: str  # where it was taken, as in "landed on main as 3fbd0c1"
    stamp: str  # of the thread when this was measured

    @classmethod
    def load(cls, thread: Thread) -> Self | None:
        return state_files.read(_path(thread, "work/sizes"), lambda data: cls(**_checked(data, cls)))

    def save(self, thread: Thread) -> None:
        write_private(_path(thread, "work/sizes"), state_files.encoded(self._asdict()))


class Pruned(NamedTuple):
    """Where the thread's next worktree is to come from, now that `prune` has removed its last."""

    directory: str
    branch: str
    pushed: str = ""  # the last commit of work that was pushed, and that the branch lacks
    base: str = ""  # the commit on which that work lies

    @classmethod
    def load(cls, thread: Thread) -> Self | None:
        return state_files.read(_path(thread, "work/pruned"), lambda data: cls(**_checked(data, cls)))

    def save(self, thread: Thread) -> None:
        state_files.write_durably(_path(thread, "work/pruned"), self._asdict())


def mark_untaken(thread: Thread) -> None:
    """A full disk must not change the outcome of a run, so it is ignored."""
    with suppress(OSError):
        if not (path := _path(thread, UNTAKEN)).exists():
            write_private(path, b"")


def mark_taken(thread: Thread) -> None:
    with suppress(OSError):
        _path(thread, UNTAKEN).unlink()


def outdate(thread: Thread) -> None:
    """Has the work measured again, as something other than a run may have changed it."""
    _path(thread, "work/sizes").unlink(missing_ok=True)
    mark_untaken(thread)


def remove(thread: Thread) -> None:
    for folder in (UNTAKEN, "work/sizes", "work/pruned"):
        _path(thread, folder).unlink(missing_ok=True)


def _checked(data: Json, record: type) -> Json:
    check_fields(data, record.__annotations__)
    return {key: data[key] for key in record.__annotations__}


def _path(thread: Thread, folder: str) -> Path:
    return state_files.path_in(thread.root, folder, thread.id)
