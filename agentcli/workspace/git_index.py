"""Telling git's index that files are unchanged.

Git has no command for that: it finds out by reading each file, and by running the file's filter.
"""

import hashlib
import os
import stat
import struct
from pathlib import Path
from typing import NamedTuple

from agentcli.core.files import write_private
from agentcli.workspace.git import GitError

_HEADER = struct.Struct(">4sII")
_STATUS = struct.Struct(">10I")  # ctime and mtime with their nanoseconds, dev, inode, mode, uid, gid, size
_HAS_MORE_FLAGS = 0x40
_LOW_BITS = 0xFFFFFFFF


class Entry(NamedTuple):
    offset: int
    mode: int
    size: int


class Index:
    """An index file of version 2 or 3, which our own git has just written."""

    def __init__(self, path: Path, object_format: str) -> None:
        self._path = path
        self._hash = object_format
        self._id_size = hashlib.new(object_format).digest_size
        self._data = data = bytearray(path.read_bytes())
        _, version, count = _HEADER.unpack_from(data)
        if version > 3:
            raise GitError(f"{path} has the unexpected version {version}")
        self.entries: dict[str, Entry] = {}
        offset = _HEADER.size
        for _ in range(count):
            flags = offset + _STATUS.size + self._id_size
            start = flags + (4 if data[flags] & _HAS_MORE_FLAGS else 2)
            end = data.index(0, start)
            fields = _STATUS.unpack_from(data, offset)
            self.entries[os.fsdecode(bytes(data[start:end]))] = Entry(offset, fields[6], fields[9])
            offset += (end - offset + 8) & ~7

    def submodules(self) -> dict[str, str]:
        """Returns the commit of each."""
        starts = {
            path: entry.offset + _STATUS.size
            for path, entry in self.entries.items()
            if stat.S_IFMT(entry.mode) == 0o160000
        }
        return {path: self._data[start : start + self._id_size].hex() for path, start in starts.items()}

    def mark_unchanged(self, entry: Entry, status: os.stat_result) -> None:
        changed, modified = divmod(status.st_ctime_ns, 10**9), divmod(status.st_mtime_ns, 10**9)
        fields = *changed, *modified, status.st_dev, status.st_ino, entry.mode, status.st_uid, status.st_gid
        _STATUS.pack_into(self._data, entry.offset, *[each & _LOW_BITS for each in (*fields, status.st_size)])

    def save(self) -> None:
        content = bytes(self._data[: -self._id_size])
        write_private(self._path, content + hashlib.new(self._hash, content).digest())
