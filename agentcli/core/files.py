"""Private files, safe names and locks, as threads and jobs both need them."""

import errno
import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from agentcli.core.errors import StorageError

_ELSEWHERE = "or choose another place (for data, with AGENTCLI_HOME)"
_FIXES = {
    **dict.fromkeys([errno.EACCES, errno.EROFS, errno.ENOTDIR], f"mend that, {_ELSEWHERE}"),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT], f"free some space on the disk, {_ELSEWHERE}"),
    errno.EFBIG: "raise the limit with `ulimit -f`",
    errno.EMFILE: "raise the limit with `ulimit -n`",
}
LOCK_TIMEOUT = 15  # for a lock that is only ever held briefly
_BLOCK = 4096
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY)  # on Linux, a folder need not be listable to be entered
_locks: dict[int, Path] = {}  # by descriptor; some may have been closed since


def file_name(text: str) -> str:
    """Turns any text into a file name that is distinct even on a file system that ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,79}", text):
        return text
    from hashlib import sha256

    readable = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:40]
    return f"{readable}~{sha256(text.encode(errors='surrogatepass')).hexdigest()[:32]}"


def make_directory(path: Path) -> None:
    """Like `mkdir -p`, with every new level readable by the owner alone."""
    try:
        path.mkdir(0o700, exist_ok=True)
    except FileNotFoundError:
        make_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)


def open_private(path: Path, flags: int = os.O_RDWR) -> int:
    """Opens a file, creating it and its folders if need be."""
    try:
        while True:  # an empty folder may be removed at any moment
            try:
                return os.open(path, flags | os.O_CREAT, 0o600)
            except FileNotFoundError:
                if path.is_symlink():
                    raise
                make_directory(path.parent)
    except OSError as error:
        raise with_fix(error, path) from None


def with_fix(error: OSError, path: Path) -> OSError:
    """Returns the same error, with the file's name and what the user can do about it."""
    if error.errno is None:
        return error
    fix = f"; {_FIXES[error.errno]}" if error.errno in _FIXES else ""
    return OSError(error.errno, os.strerror(error.errno) + fix, str(path))


def write_private(path: Path, data: bytes, *, sync: bool = False) -> None:
    """Replaces a file atomically, so that readers see the old content or the new. `sync` flushes it to disk first."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(open_private(draft, os.O_WRONLY), "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise with_fix(error, path) from None


def sync_path(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot flush a folder
            raise with_fix(error, path) from None
    finally:
        os.close(descriptor)


def write_even_if_full(path: Path, data: bytes) -> None:
    """Replaces a small JSON file. On a full disk it is overwritten where it lies, if one write to one block does it."""
    try:
        write_private(path, data)
    except OSError as error:
        size = path.stat().st_size if error.errno in (errno.ENOSPC, errno.EDQUOT) and path.exists() else 0
        if not size or max(size, len(data)) > _BLOCK:
            raise
        try:
            with path.open("r+b", buffering=0) as file:
                file.write(data.ljust(size))
        except OSError:  # a file system that copies on write needs room for this too
            raise error from None


def read_versioned(path: Path, newest_format: int) -> Any:
    """Reads a JSON object that has a `format`, and refuses one that is newer than we know."""
    data = json.loads(path.read_bytes())
    if data["format"] > newest_format:
        raise StorageError(f"{path} was written by a newer agentcli; upgrade to open it")
    return data


def read_start(path: Path, size: int = 1 << 16) -> bytes:
    """Returns the start of a regular file, up to any NUL and without outer spaces. What cannot be read is empty."""
    with suppress(OSError):
        if path.is_file():
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return (file.read(size) or b"").partition(b"\0")[0].strip()
    return b""


def names_in(directory: Path) -> list[str]:
    """Lists a folder's visible entries. A missing folder has none."""
    try:
        return [name for name in os.listdir(directory) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def try_lock(path: Path) -> int | None:
    """Returns a descriptor that holds the file's lock until it is closed, or None if the lock is taken."""
    descriptor = open_private(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    keep_from_forks(descriptor, path)
    return descriptor


def wait_for_lock(descriptor: int, path: Path) -> None:
    """Takes a lock that others hold only briefly. If its holder hangs, this raises `OSError` at a deadline."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.005)
    problem = f"another agentcli process has kept it locked for {LOCK_TIMEOUT}s; continue or end that process"
    raise OSError(errno.EBUSY, problem, str(path))


def keep_from_forks(descriptor: int, path: Path) -> None:
    """Keeps a lock out of the processes that users' code forks, such as a pool's, which would hold it for good."""
    _locks[descriptor] = path


def _drop_locks() -> None:
    for descriptor, path in _locks.items():
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                # The number stays in use, as whoever opened it may still close it.
                null = os.open(os.devnull, os.O_RDWR)
                os.dup2(null, descriptor, inheritable=False)
                os.close(null)


os.register_at_fork(after_in_child=_drop_locks)


def is_locked(path: Path) -> bool:
    """Tells whether a process holds the file's lock. This proves that it is alive, even when pids are reused."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextmanager
def entered(directory: Path, *, create: bool = False) -> Iterator[int]:
    """Gives a descriptor of a resolved directory. It fails if any part of the path has since become a link."""
    # The only link that is followed is /proc/PID/root, which leads into the mounts of a sandbox's holder.
    start = 4 if directory.parts[1:4:2] == ("proc", "root") else 1
    descriptor = os.open(Path(*directory.parts[:start]), _PASS_THROUGH)
    try:
        for name in directory.parts[start:]:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            parent, flags = descriptor, _PASS_THROUGH | os.O_DIRECTORY | os.O_NOFOLLOW
            descriptor = os.open(name, flags, dir_fd=parent)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def project_of(directory: Path) -> Path:
    """Returns the root of the git checkout that holds a directory, or else the directory itself."""
    return next(filter(has_git, (directory, *directory.parents)), directory)


def has_git(directory: Path) -> bool:
    """Tells whether a directory has a `.git`, other than the empty, sticky stand-in that the sandbox mounts."""
    try:
        mode = os.lstat(directory / ".git").st_mode
        return not (stat.S_ISDIR(mode) and mode & stat.S_ISVTX) or bool(os.listdir(directory / ".git"))
    except OSError:
        return False


def remove_tree(path: Path) -> None:
    """Deletes a folder if it is there, even one in which a command has made folders read-only."""
    from shutil import rmtree

    for parent, names, _ in os.walk(path):
        for folder in (Path(parent, name) for name in names):
            if not (folder.is_symlink() or os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
                folder.chmod(0o700)
    with suppress(FileNotFoundError):
        rmtree(path)
