"""Empty folders that stand in for a missing `.git` or folder of hooks, so that no command can make one.

Git runs the programs that it finds there, and only a path that exists can be mounted read-only. Several threads may
need one stand-in, so each holds a shared lock on it, and the last one removes it.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MODE = stat.S_ISVTX | 0o755  # `has_git` knows it by the sticky bit


def is_wanted(path: str | os.PathLike[str]) -> bool:
    """Tells whether a path is missing, or is only there as a stand-in."""
    try:
        return bool(os.lstat(path).st_mode & stat.S_ISVTX) and not os.listdir(path)
    except FileNotFoundError:
        return True
    except OSError:
        return False


@contextmanager
def stand_in(path: str) -> Iterator[None]:
    descriptor = _hold(path)
    try:
        yield
    finally:
        with suppress(OSError):  # it is still in use, or the user has made a repository of it
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_current(descriptor, path) and os.fstat(descriptor).st_mode & stat.S_ISVTX:
                os.rmdir(path)
        os.close(descriptor)


def _hold(path: str) -> int:
    while True:
        with suppress(FileExistsError):
            os.mkdir(path, _MODE)
        with suppress(FileNotFoundError):  # another thread has just removed it
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if _is_current(descriptor, path):
                return descriptor
            os.close(descriptor)


def _is_current(descriptor: int, path: str) -> bool:
    return os.path.lexists(path) and os.path.samestat(os.fstat(descriptor), os.stat(path))
