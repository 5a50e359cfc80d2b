"""Which of a folder's new files a checkpoint copies: all that git would follow, and as much of the rest as is quick."""

import os
import stat
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentcli.workspace.dependencies import holds_dependencies, is_cache, is_pure_cache
from agentcli.workspace.file_versions import join_paths, split_paths
from agentcli.workspace.git import Git, GitError

MAX_FILE_BYTES = 10 << 20
TOO_LARGE_FILE = f"it is over {MAX_FILE_BYTES >> 20} MB"

# What is left out is a file, a "folder/" or a "folder/*.suffix". Its mark is one of these, or its stamp.
DEPENDENCIES, CACHE, REPOSITORY, TOO_MANY = "dependencies", "cache", "repository", "many"

_PROBE = "agentcli-probe"  # a name that only a wildcard ignores
_MAX_MEASURED = 20_000  # ignored files beyond these are not even counted

Sizes = dict[str, int]  # by path


class Limit(NamedTuple):
    files: int
    bytes: int

    def holds(self, sizes: Sizes) -> bool:
        return len(sizes) <= self.files and sum(sizes.values()) <= self.bytes

    def less(self, sizes: Sizes) -> "Limit":
        return Limit(self.files - len(sizes), self.bytes - sum(sizes.values()))


MAX_COPIED = Limit(25_000, 256 << 20)
MAX_IGNORED = Limit(2000, 50 << 20)
_MAX_IGNORED_FOLDER = Limit(1000, 25 << 20)
_MAX_INNER_REPOSITORIES = Limit(10_000, 128 << 20)


class TooLarge(GitError):
    """The folder is past the limits within which checkpoints stay quick."""

    def __init__(self, why: str = "") -> None:
        limits = f"{MAX_COPIED.files:,} files or {MAX_COPIED.bytes >> 20} MB"
        super().__init__(why or f"it holds over {limits} that are neither committed nor in .gitignore")


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def can_copy(path: str | Path, status: os.stat_result) -> bool:
    is_readable = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
    return stat.S_ISLNK(status.st_mode) or (is_readable and status.st_size <= MAX_FILE_BYTES)


def parents_of(path: str) -> Iterator[str]:
    """Yields "a/" and "a/b/" for "a/b/c"."""
    end = 0
    while end := path.find("/", end, len(path) - 1) + 1:
        yield path[:end]


def place_of(path: str, skipped: Container[str]) -> str | None:
    """Finds the outermost of the skipped places that holds a path."""
    places = (*parents_of(path), _group_of(path), f"{path.rpartition('/')[0]}/*", path)
    return next((each for each in places if each in skipped), None)


def describe_skipped(path: str, old: str | None, new: str | None) -> str | None:
    """Says why something whose mark has changed has no copy, unless that is not worth a word."""
    if REPOSITORY in (old, new):
        return (
            "it is a repository's history, which is gone"
            if old
            else "it is a new repository, whose files stay too"
        )
    if DEPENDENCIES in (old, new):
        return "it held dependencies" if old and not new else None
    if path.endswith("/") or TOO_MANY in (old, new):
        return "it is too large to copy"
    if any(int(stamp.split()[1]) > MAX_FILE_BYTES for stamp in (old, new) if stamp):
        return TOO_LARGE_FILE
    return "it cannot be read, or is one of too many ignored files"


def ignored_among(git: Git, paths: Collection[str]) -> set[str]:
    asked = {f"./{path.removesuffix('/')}": path for path in paths}
    if not asked:
        return set()
    listed = git.run("check-ignore", "--no-index", "-z", "--stdin", stdin=join_paths(asked)).stdout
    return {asked[each] for each in split_paths(listed)}


class Coverage:
    """One sorting of new paths. A folder that was skipped before is not entered again, unless it has changed."""

    def __init__(self, git: Git, private: Container[str], skipped: Mapping[str, str]) -> None:
        self.files: Sizes = {}
        self.ignored: Sizes = {}
        self.skipped = {
            path: now for path, mark in skipped.items() if (now := _mark_now(git.directory, path, mark))
        }
        self.is_too_large = False
        self._git = git
        self._top = git.directory
        self._private = private
        self._changed = [path for path, mark in self.skipped.items() if mark != skipped[path]]
        self._ignored_places: set[str] = set()
        self._repositories: list[str] = []

    def add(self, listed: Iterable[str], room: Limit) -> None:
        """Sorts what git lists as new, with a slash after each folder. `room` is what is left for ignored files."""
        again = [path for path in self._changed if place_of(path, self.skipped) == path]
        for path in again:
            del self.skipped[path]
        paths = [path for path in dict.fromkeys([*listed, *again]) if path not in self.skipped]
        if (found := self._walk(paths, MAX_COPIED)) is None:
            self.is_too_large = True
            return
        self.files, left = found, _MAX_INNER_REPOSITORIES
        for folder in self._repositories:
            if (found := self._walk(self._entries(folder), left)) is None:
                self.skip(folder)
                left = Limit(left.files // 2, left.bytes)  # or many large ones would each be walked this far
            else:
                self.files |= found
                left = left.less(found)
        self._add_ignored(room)

    def skip(self, path: str) -> None:
        with suppress(OSError):
            self.skipped[path] = stamp_of(os.lstat(self._top / path))

    def _walk(self, paths: list[str], limit: Limit) -> Sizes | None:
        """Finds the files that git would follow, a level at a time. Returns None once they are over the limit."""
        files: Sizes = {}
        while paths:
            parents = {parent for path in paths for parent in parents_of(path)}
            ignored, below = ignored_among(self._git, parents.union(paths)), list[str]()
            for path in paths:
                is_folder = path.endswith("/")
                # A vendor folder that git does not ignore is part of the project.
                may_be_bulk = is_folder and (path in ignored or Path(path).name != "vendor")
                if may_be_bulk and self._skip_if_bulk(path):
                    continue
                if path in ignored:
                    self._ignored_places.add(
                        next(each for each in (*parents_of(path), path) if each in ignored)
                    )
                elif not is_folder:
                    self._add_file(path, files)
                elif os.path.lexists(self._top / path / ".git"):
                    self._repositories.append(path)
                else:
                    below += self._entries(path)
                if len(files) > limit.files:
                    return None
            paths = below
        return files if limit.holds(files) else None

    def _add_ignored(self, room: Limit) -> None:
        """Takes whole folders, and the files of a folder that share a suffix, from the smallest up."""
        groups: dict[str, list[str]] = defaultdict(list)
        for path in self._ignored_places:
            if not place_of(path, self.skipped):
                groups[path if path.endswith("/") else _group_of(path)].append(path)
        measured, left_out, count = {}, [], 0
        for name in sorted(groups, key=lambda name: (name.endswith("/"), name.count("/"), name)):
            sizes = self._measure(groups[name]) if count < _MAX_MEASURED else None
            count += _MAX_IGNORED_FOLDER.files if sizes is None else len(sizes)
            if sizes is None:
                left_out.append(name)
            else:
                measured[name] = sizes
        for name, sizes in sorted(measured.items(), key=lambda item: _share_of_limit(item[1])):
            if room.holds(sizes):
                self.ignored |= sizes
                room = room.less(sizes)
            else:
                left_out.append(name)
        probes = {
            name: _PROBE.join(name.rsplit("*", 1)) for name in left_out if _is_bulk_pattern(name, groups)
        }
        wholly_ignored = ignored_among(self._git, probes.values())
        for name in left_out:
            if probes.get(name) in wholly_ignored:
                self.skipped[name] = TOO_MANY
            else:
                for path in groups[name]:
                    self.skip(path)

    def _measure(self, paths: list[str]) -> Sizes | None:
        """Finds the files at and below some ignored paths, and gives up as soon as they are too many."""
        files: Sizes = {}
        pending, most = list(paths), _MAX_IGNORED_FOLDER.files
        for path in pending:
            if len(files) > most or len(pending) > 2 * most:
                return None
            if not path.endswith("/"):
                self._add_file(path, files)
            elif not self._skip_if_bulk(path):
                pending += self._entries(path, 2 * most)
        return files if _MAX_IGNORED_FOLDER.holds(files) else None

    def _add_file(self, path: str, files: Sizes) -> None:
        with suppress(OSError):
            status = os.lstat(full := f"{self._top}/{path}")
            if can_copy(full, status):
                files[path] = status.st_size
            elif stat.S_ISREG(status.st_mode):
                self.skipped[path] = stamp_of(status)

    def _skip_if_bulk(self, folder: str) -> bool:
        full = self._top / folder
        mark = DEPENDENCIES if holds_dependencies(full) else CACHE if is_cache(full) else None
        if mark and not is_pure_cache(full):  # those are many, and git is told their names
            self.skipped[folder] = mark
        return bool(mark)

    def _entries(self, folder: str, most: int | None = None) -> list[str]:
        found: list[str] = []
        with suppress(OSError), os.scandir(self._top / folder) as entries:
            for entry in entries:
                path = folder + entry.name + "/" * entry.is_dir(follow_symlinks=False)
                if entry.name.lower() == ".git":
                    self.skipped[path] = REPOSITORY
                elif not (path in self.skipped or _group_of(path) in self.skipped or self._is_private(path)):
                    found.append(path)
                    if len(found) == most:
                        break
        return found

    def _is_private(self, path: str) -> bool:
        return path.removesuffix("/") in self._private or path.endswith("/.DS_Store")


def _group_of(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}*{os.path.splitext(name)[1]}"


def _is_bulk_pattern(name: str, groups: Mapping[str, list[str]]) -> bool:
    """Tells whether a group is worth a pattern. One for all of the top folder would hide the project."""
    return len(groups[name]) > 1 and name != "*"


def _share_of_limit(sizes: Sizes) -> float:
    return max(len(sizes) / MAX_IGNORED.files, sum(sizes.values()) / MAX_IGNORED.bytes)


def _mark_now(top: Path, path: str, mark: str) -> str | None:
    """Returns the present mark of something that was skipped, or None if it is gone."""
    with suppress(OSError):
        status = os.lstat(f"{top}/{path.rpartition('*')[0] if mark == TOO_MANY else path}")
        return stamp_of(status) if mark[0].isdigit() else mark
    return None
