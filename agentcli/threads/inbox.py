"""What is pending for a thread, as one file for each entry.

An entry's file is named by its key until a run is about to write it into the thread. It is then renamed to
`KEY.claimed`, and removed once the model has answered. Only the thread says what was delivered: a claim tells the
next run to look there before it delivers the entry again.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

from agentcli.core.files import file_name, names_in, open_private, write_private
from agentcli.core.messages import encode

_CLAIMED = ".claimed"

# result: an empty file, made before its job starts. Its key is the job's id.
# match: lines of a job's output that matched `wake_on`. Its key is JOB-NANOSECONDS.
# message: one that was sent to the thread. `sent.py` describes its key and its file.
EntryKind = Literal["result", "match", "message"]
MESSAGE_PREFIX = "message_"


class Entry(NamedTuple):
    kind: EntryKind
    key: str
    job_id: str  # empty for a message
    claimed: bool

    @classmethod
    def of(cls, name: str) -> Self:
        key = name.removesuffix(_CLAIMED)
        if key.startswith(MESSAGE_PREFIX):
            return cls("message", key, "", key != name)
        job_id, _, suffix = key.partition("-")
        return cls("match" if suffix else "result", key, job_id, key != name)


class Inbox:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, root: Path, thread_id: str) -> Self:
        return cls(root / "inbox" / file_name(thread_id))

    @classmethod
    def all(cls, root: Path) -> list[Self]:
        """Returns the inbox of every thread that has something pending."""
        paths = (root / "inbox" / name for name in names_in(root / "inbox"))
        return [cls(path) for path in paths if path.is_dir()]

    def expect_result(self, job_id: str) -> None:
        os.close(open_private(self.path / job_id))

    def add_match(self, job_id: str, text: str) -> str:
        key = f"{job_id}-{time.time_ns()}"
        write_private(self.path / key, encode(text))
        return key

    def entries(self) -> list[Entry]:
        return [Entry.of(name) for name in sorted(names_in(self.path))]

    def read(self, key: str) -> str:
        return (self.path / key).read_bytes().decode(errors="replace")

    def pending(self) -> list[str]:
        """Returns the keys that no run has claimed."""
        return [entry.key for entry in self.entries() if not entry.claimed]

    def claimed(self) -> list[str]:
        return [entry.key for entry in self.entries() if entry.claimed]

    def job_ids(self) -> set[str]:
        return {entry.job_id for entry in self.entries() if entry.job_id}

    def claim(self, key: str) -> None:
        (self.path / key).rename(self.path / (key + _CLAIMED))

    def unclaim(self, key: str) -> None:
        (self.path / (key + _CLAIMED)).rename(self.path / key)

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self.path / key).unlink(missing_ok=True)
            (self.path / (key + _CLAIMED)).unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()  # this succeeds only when nothing is left, so that idle threads cost nothing
