"""Taking things out of a git directory that sandboxed commands can write.

Git is never run there, no link in it is followed, and nothing but regular files is read.
"""

import hashlib
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from agentcli.workspace.git import Git, GitError
from agentcli.workspace.repositories import Repository

_TIMEOUT = 120
_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.(pack|idx)")
_LFS_FILE = re.compile(r"(..)/(..)/\1\2[0-9a-f]{60}")


def open_file(top: Path, path: str) -> BinaryIO | None:
    """Opens a regular file below `top`, which is itself out of the sandbox's reach."""
    with suppress(OSError):
        descriptor = _open(top, path)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return open(descriptor, "rb")
        os.close(descriptor)
    return None


def read_ref(top: Path, path: str) -> str:
    """Returns the object id in a ref's file, or "" if it holds none."""
    if not (file := open_file(top, path)):
        return ""
    with file:
        found = re.fullmatch(rb"([0-9a-f]{40}|[0-9a-f]{64})\s*", file.read(100))
    return found[1].decode() if found else ""


def import_commit(source: Path, commit: str, known: list[str], target: Repository, scratch: Path) -> None:
    """Copies a commit and its history, back to the `known` commits, once git has found all of it sound."""
    git = Git(target.top)
    with TemporaryDirectory(dir=scratch) as folder:
        for path in filter(_OBJECT_FILE.fullmatch, _files(source, "objects", depth=1)):
            _copy(source, f"objects/{path}", Path(folder, path))
        reader = git.with_variables(GIT_OBJECT_DIRECTORY=folder).borrowing(target.common / "objects")
        wanted = "".join(f"{line}\n" for line in (commit, "--not", *known)).encode()
        try:
            pack = reader.output("pack-objects", "--revs", "--stdout", "-q", stdin=wanted, timeout=_TIMEOUT)
            if int.from_bytes(pack[8:12]):  # the number of objects
                git.output("index-pack", "--strict", "--stdin", stdin=pack, timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise GitError(f"reading them took over {_TIMEOUT} seconds") from None
        if git.commit(commit) != commit:
            raise GitError(f"{commit} is no commit")
    _import_lfs_files(source, target.common / "lfs")


def _import_lfs_files(source: Path, lfs: Path) -> None:
    """A commit holds only pointers to these."""
    for path in filter(_LFS_FILE.fullmatch, _files(source, "lfs/objects", depth=2)):
        if (target := lfs / "objects" / path).exists():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=lfs) as folder:
            if _copy(source, f"lfs/objects/{path}", draft := Path(folder, "draft")):
                with draft.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() == target.name:
                        draft.replace(target)


def _copy(top: Path, path: str, target: Path) -> bool:
    if file := open_file(top, path):
        target.parent.mkdir(exist_ok=True)
        with file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy)
    return bool(file)


def _files(top: Path, folder: str, depth: int) -> Iterator[str]:
    """Yields the paths, from a folder, of what lies in it under `depth` levels of folders."""
    try:
        descriptor = _open(top, folder)
        try:
            names = os.listdir(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        return
    for name in names:
        yield from (
            (f"{name}/{each}" for each in _files(top, f"{folder}/{name}", depth - 1)) if depth else [name]
        )


def _open(top: Path, path: str) -> int:
    descriptor = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    for name in path.split("/"):
        parent = descriptor
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor
