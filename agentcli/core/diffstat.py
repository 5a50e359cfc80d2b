"""Counts the lines that a git patch adds to each file and removes from it."""

import os
import re
from dataclasses import dataclass
from typing import Literal

_SECTION = re.compile(rb"^diff --git ", re.M)
_RENAME = re.compile(rb"^rename from (.*)\nrename to (.*)$", re.M)


@dataclass
class FileStat:
    path: str
    status: Literal["changed", "new", "deleted", "renamed"] = "changed"
    added: int = 0
    removed: int = 0
    is_binary: bool = False
    old_path: str | None = None  # if it was renamed


def diffstat(patch: bytes) -> list[FileStat]:
    """Lists each file once, though a patch may change it several times."""
    files: dict[str, FileStat] = {}
    for section in _SECTION.split(patch)[1:]:
        header, _, hunks = section.partition(b"\n@@")
        first = _from_header(header)
        stat = files.setdefault(first.path, first)
        stat.added += hunks.count(b"\n+")
        stat.removed += hunks.count(b"\n-")
        if stat.status != first.status != "changed":  # it was deleted and made again, or the reverse
            stat.status = "deleted" if first.status == "deleted" else "changed"
    return list(files.values())


def by_file(patch: bytes) -> list[tuple[FileStat, bytes]]:
    """Splits a patch into each file's counts and hunks."""
    hunks: dict[str, list[bytes]] = {}
    for section in _SECTION.split(patch)[1:]:
        header, mark, rest = section.partition(b"\n@@")
        hunks.setdefault(_from_header(header).path, []).append(mark[1:] + rest)
    return [(stat, b"".join(hunks[stat.path])) for stat in diffstat(patch)]


def _from_header(header: bytes) -> FileStat:
    is_binary = b"\nBinary files " in header or b"\nGIT binary patch" in header
    if rename := _RENAME.search(header):
        return FileStat(_unquoted(rename[2]), "renamed", is_binary=is_binary, old_path=_unquoted(rename[1]))
    names = header.partition(b"\n")[0]  # "a/PATH b/PATH", and PATH may hold spaces
    stat = FileStat(_unquoted(names[: len(names) // 2]).removeprefix("a/"), is_binary=is_binary)
    if b"\nnew file mode " in header:
        stat.status = "new"
    elif b"\ndeleted file mode " in header:
        stat.status = "deleted"
    return stat


def _unquoted(name: bytes) -> str:
    """Git writes an unusual name as a C string."""
    return os.fsdecode(name[1:-1].decode("unicode_escape").encode("latin-1") if name[:1] == b'"' else name)
