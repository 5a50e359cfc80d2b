"""One place in what a thread's commands see of the file system."""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple


class Access(StrEnum):
    HIDDEN = "hidden"  # it is empty, and cannot be written
    READ = "read"
    WRITE = "write"
    PRIVATE = "private"  # a folder that can be written, through an overlay that leaves the real one as it is


class Mount(NamedTuple):
    path: Path  # where commands see it
    access: Access
    source: Path | None = None  # where it really is, if that is another place

    @property
    def real_path(self) -> Path:
        return self.source or self.path
