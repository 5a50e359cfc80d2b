"""Lists the files under a directory that git would not ignore, and suggests one for a mistyped path."""

import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agentcli.core.errors import ToolError
from agentcli.core.files import entered
from agentcli.tools.files.access import FileAccess, explained
from agentcli.workspace.git import run_git

SKIPPED_WITHOUT_GIT = (".git", ".venv", "__pycache__", "node_modules")
_SUGGESTION_SECONDS = 2
_MAX_SIBLINGS = 5000


class Listed(NamedTuple):
    path: Path
    folder: int  # a descriptor of its directory, open until the next file is listed
    is_regular: bool


class Listing:
    """Walks directories until a deadline, then raises `TimeoutError`. It follows no link."""

    def __init__(self, access: FileAccess, seconds: float) -> None:
        self.has_git = True
        self.unreadable = 0  # folders
        self.linked_folders: dict[Path, None] = {}
        self.is_finished = False
        self._access = access
        self._deadline = time.monotonic() + seconds

    def seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def files(self, directory: Path) -> Iterator[Listed]:
        """Yields what may be read, sorted by folder and name."""
        is_private_copy = self._access.workspace.locate(directory) != directory  # git cannot enter one
        if is_private_copy or (names := self._not_ignored(directory)) is None:
            yield from self._files_in(directory, None)
            return
        by_folder = defaultdict(set)
        for name in names:
            folder, _, base = name.rstrip("/").rpartition("/")
            by_folder[folder].add(base)
        for folder in sorted(by_folder):
            if ".." not in folder.split("/") and not folder.startswith("/"):  # an index can be forged
                yield from self._files_in(directory / folder, by_folder[folder])

    def _files_in(self, directory: Path, wanted: set[str] | None) -> Iterator[Listed]:
        inner = []
        try:
            with entered(self._access.workspace.locate(directory)) as folder:
                for entry in _entries(folder):
                    self.seconds_left()
                    is_wanted = entry.name in wanted if wanted else entry.name not in SKIPPED_WITHOUT_GIT
                    if not is_wanted or self._access.refusal(path := directory / entry.name):
                        continue
                    if entry.is_dir(follow_symlinks=False):  # git lists a nested repository as one entry
                        inner.append(path)
                    else:
                        if entry.is_symlink() and os.path.isdir(path):
                            self.linked_folders[path] = None
                        yield Listed(path, folder, entry.is_file(follow_symlinks=False))
        except (FileNotFoundError, NotADirectoryError):
            pass  # git still lists a tracked folder that was deleted
        except PermissionError:
            self.unreadable += 1
        for path in inner:
            yield from self.files(path)

    def _not_ignored(self, directory: Path) -> list[str] | None:
        """Asks git for the files under a directory. Returns None without git."""
        if not self.has_git:
            return None
        try:
            names = self._ls_files(directory)
            if names is None and directory.is_relative_to(self._access.workspace.directory):
                names = self._ls_files_under(self._access.workspace.directory, directory)
            # A directory that is itself ignored is listed when it is asked for by name.
            return names or self._ls_files_under(directory, directory) or []
        except FileNotFoundError:
            self.has_git = False
            return None
        except subprocess.TimeoutExpired:
            raise TimeoutError from None

    def _ls_files_under(self, top: Path, directory: Path) -> list[str] | None:
        """Lists a directory as if `top` were a new repository, so that ignore files count outside one too."""
        with tempfile.TemporaryDirectory(prefix="agentcli-") as empty:
            Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
            Path(empty, "objects").mkdir()
            Path(empty, "refs").mkdir()
            return self._ls_files(directory, f"--git-dir={empty}", f"--work-tree={top}")

    def _ls_files(self, directory: Path, *options: str) -> list[str] | None:
        arguments = [*options, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        done = run_git(directory, *arguments, timeout=self.seconds_left())
        if done.returncode:
            return None
        return [name for name in os.fsdecode(done.stdout).split("\0") if name not in ("", "./")]


def _entries(folder: int) -> Iterator[os.DirEntry[str]]:
    descriptor = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        with os.scandir(descriptor) as entries:
            yield from sorted(entries, key=lambda entry: entry.name)
    finally:
        os.close(descriptor)


@contextmanager
def existing(access: FileAccess, path: Path) -> Iterator[None]:
    """Like `explained`, for a path that must exist. If it does not, the error offers the nearest one."""
    with explained(name := access.name_of(path)):
        try:
            yield
        except FileNotFoundError as error:
            nearest = _nearest(access, path) if path.is_relative_to(access.workspace.directory) else None
            hint = f"; did you mean {access.name_of(nearest)}?" if nearest else ""
            raise ToolError(f"{name}: {error.strerror}{hint}") from None


def _nearest(access: FileAccess, path: Path) -> Path | None:
    """Corrects the spelling of each part of a path, or else looks for its file name in other folders."""
    directory = guess = access.workspace.directory
    with suppress(OSError):
        for part in path.relative_to(directory).parts:
            if not os.path.lexists(guess / part):
                with entered(guess) as folder:
                    names = {each.name.lower(): each.name for each in islice(_entries(folder), _MAX_SIBLINGS)}
                close = (names[each] for each in get_close_matches(part.lower(), names, cutoff=0.7))
                part = next((name for name in close if not access.refusal(guess / name)), part)
            guess /= part
        if guess != path and os.path.lexists(guess) and not access.refusal(guess):
            return guess
    namesakes: dict[str, Path] = {}
    with suppress(OSError):  # the deadline too
        for each in Listing(access, _SUGGESTION_SECONDS).files(directory):
            if each.path.name == path.name and len(namesakes) < _MAX_SIBLINGS:
                namesakes[access.name_of(each.path)] = each.path
    best = get_close_matches(access.name_of(path), namesakes, n=1, cutoff=0)
    return namesakes[best[0]] if best else None
