"""Copying a file so that the copy shares nothing with it, except blocks on a file system that has reflinks."""

import fcntl
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

_FICLONE = 0x40049409


def reflink(source: Path, target: Path) -> bool:
    """Makes a copy that takes no space. Where the file system cannot, it leaves an empty file and returns False."""
    with open(source, "rb", buffering=0) as old, open(target, "wb", buffering=0) as new, suppress(OSError):
        if sys.platform == "linux":
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return True
    return False


def copy_file(source: Path, target: Path) -> None:
    """Copies a file or symlink with its mode and times. Sockets, FIFOs and devices are skipped."""
    status = source.lstat()
    if stat.S_ISLNK(status.st_mode):
        target.symlink_to(os.readlink(source))
    elif not stat.S_ISREG(status.st_mode):
        return
    elif not reflink(source, target):
        shutil.copyfile(source, target)
    copy_mode_and_times(status, target)


def copy_mode_and_times(status: os.stat_result, target: Path) -> None:
    if not stat.S_ISLNK(status.st_mode):
        target.chmod(status.st_mode & 0o777)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
