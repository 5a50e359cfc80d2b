"""Giving a worktree the user's ignored files: environments, dependencies and build output.

A mount point cannot be removed, as by `rm -rf build`. So what is small is copied, and only the rest is mounted.
"""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from agentcli.core.files import make_directory, remove_tree
from agentcli.workspace.copying import copy_file, copy_mode_and_times, reflink
from agentcli.workspace.dependencies import holds_dependencies, is_pure_cache
from agentcli.workspace.file_versions import is_direct, is_within, join_paths, split_paths
from agentcli.workspace.git import Git
from agentcli.workspace.repositories import Status, read_if_there
from agentcli.workspace.secrets import git_config_without_secrets, looks_secret

INCLUDE_FILE = ".worktreeinclude"
MAX_COPIED_FILES = 4000
MAX_COPIED_BYTES = 100 << 20
_MAX_OVERLAYS = 24  # each mount slows every command
_LARGE_FILE = 10 << 20  # files above this are copied only until they add up to the next figure
_MAX_LARGE_BYTES = 200 << 20
_GIT_CONFIG = re.compile(r"/\.git/(modules/.+/)?config$")


class Size(NamedTuple):
    files: int
    bytes: int

    @property
    def fits(self) -> bool:
        return self.files <= MAX_COPIED_FILES and self.bytes <= MAX_COPIED_BYTES


@dataclass
class Plan:
    """Paths are relative to the top of the checkout."""

    given: list[str] = field(default_factory=list)  # files and whole folders, however they are given
    overlays: list[str] = field(default_factory=list)
    bound: list[str] = field(default_factory=list)  # files too large to copy
    withheld: list[str] = field(default_factory=list)  # files that look secret


class IgnoredFiles:
    def __init__(self, checkout: Path, top: Path, scratch: Path) -> None:
        self._checkout = checkout
        self._top = top
        self._scratch = scratch  # on the worktree's file system, and out of the agent's reach

    def plan(
        self, statuses: Mapping[str, Status], avoided: Collection[Path], can_overlay: Callable[[Path], bool]
    ) -> Plan:
        """Decides how each thing is given. All that looks secret is withheld, until `give` copies it."""
        plan, checkout = Plan(), self._checkout
        found = {each for prefix, status in statuses.items() for each in self._find(prefix, status)}
        outermost = sorted(path for path in found if not is_within(os.path.dirname(path), found))
        inside = [str(each.relative_to(checkout)) for each in avoided if checkout in each.parents]
        paths = [each for path in outermost for each in self._around(path, inside) if self._is_free(each)]
        folders = {path for path in paths if _is_folder(checkout / path)}
        plan.given = [path for path in paths if path not in folders or not is_pure_cache(checkout / path)]
        folders.intersection_update(plan.given)
        plan.overlays = self._choose_overlays(folders, can_overlay)
        large = []
        for path in plan.given:
            for file in self._own_files(path) if path in folders else [path]:
                if looks_secret(checkout / file):
                    plan.withheld.append(file)
                elif path not in plan.overlays and (size := _size(checkout / file)) > _LARGE_FILE:
                    large.append((size, file))
        total = 0
        for size, file in sorted(large):
            if (total := total + size) > _MAX_LARGE_BYTES and not self._can_reflink(file):
                plan.bound.append(file)
        return plan

    def carry_out(self, plan: Plan) -> None:
        """Makes the copies and mount points. Each appears whole, so this can be run again after a kill."""
        withheld, empty = set(plan.withheld), {*plan.overlays, *plan.bound}

        def copy(path: str, target: Path, is_dependency: bool = False) -> None:
            source = self._checkout / path
            with suppress(FileNotFoundError, PermissionError):  # it has just gone, or is another user's
                if path in withheld:
                    return
                if not stat.S_ISDIR((status := source.lstat()).st_mode):
                    if (
                        _GIT_CONFIG.search(path)
                        and (cleaned := git_config_without_secrets(source)) is not None
                    ):
                        target.write_bytes(cleaned)
                    else:
                        target.touch() if path in empty else copy_file(source, target)
                    return
                is_dependency = is_dependency or holds_dependencies(source)
                if is_dependency or not is_pure_cache(source):
                    target.mkdir()
                    for name in () if path in empty else os.listdir(source):
                        copy(f"{path}/{name}", target / name, is_dependency)
                    copy_mode_and_times(status, target)

        for path in plan.given:
            self._place(path, copy)

    def give(self, plan: Plan, is_given: Callable[[Path], bool]) -> list[str]:
        """Copies the withheld files that the user gives, and returns those that stay withheld."""
        given = {path for path in plan.withheld if is_given(self._checkout / path)}
        given |= included(self._checkout, plan.withheld)
        for path in given:
            if not is_within(path, plan.overlays) and os.path.lexists(self._checkout / path):
                self._place(path, lambda path, target: copy_file(self._checkout / path, target))
        return [path for path in plan.withheld if path not in given]

    def _find(self, prefix: str, status: Status) -> Iterator[str]:
        for path in (os.path.join(prefix, each) for each in status.ignored):
            yield path
            # A folder that ignores itself, through a .gitignore of its own, is listed entry by entry.
            folder, name = os.path.split(path)
            rules = read_if_there(self._checkout / path).split() if name == ".gitignore" else []
            if b"*" in rules and self._is_free(folder):
                yield folder
        for path in (os.path.join(prefix, each) for each in status.untracked):
            if _is_folder(folder_path := self._checkout / path):
                if holds_dependencies(folder_path):
                    yield path
                else:
                    yield from (
                        f"{path}/{each.name}"
                        for each in _entries(folder_path)
                        if each.is_dir() and holds_dependencies(Path(each))
                    )
            elif holds_dependencies(folder_path):  # a link to an environment
                yield path

    def _around(self, path: str, avoided: list[str]) -> Iterator[str]:
        """Yields a path or, if it holds something to be avoided, all else in it."""
        if is_within(path, avoided):
            return
        if any(each.startswith(f"{path}/") for each in avoided):
            for entry in _entries(self._checkout / path):
                yield from self._around(f"{path}/{entry.name}", avoided)
        else:
            yield path

    def _choose_overlays(self, folders: Collection[str], can_overlay: Callable[[Path], bool]) -> list[str]:
        sizes = {path: _measure(self._checkout / path) for path in folders}
        total, beyond = Size(0, 0), []
        for path in sorted(
            folders, key=lambda path: (holds_dependencies(self._checkout / path), sizes[path], path)
        ):
            if (more := Size(total.files + sizes[path].files, total.bytes + sizes[path].bytes)).fits:
                total = more
            elif can_overlay(self._checkout / path):
                beyond.append(path)
        beyond.sort(key=lambda path: (not sizes[path].fits, sizes[path]), reverse=True)
        return sorted(
            path for rank, path in enumerate(beyond) if rank < _MAX_OVERLAYS or not sizes[path].fits
        )

    def _own_files(self, folder: str) -> Iterator[str]:
        """Yields the files below a folder, apart from dependencies."""
        if not holds_dependencies(path := self._checkout / folder) and not is_pure_cache(path):
            for entry in _entries(path):
                if entry.is_dir(follow_symlinks=False):
                    yield from self._own_files(f"{folder}/{entry.name}")
                else:
                    yield f"{folder}/{entry.name}"

    def _is_free(self, path: str) -> bool:
        """Tells whether the worktree has nothing at a path, and no file or link on the way to it."""
        try:
            os.lstat(target := self._top / path)
        except OSError as error:
            return isinstance(error, FileNotFoundError) and is_direct(target.parent)
        return False

    def _place(self, path: str, make: Callable[[str, Path], None]) -> None:
        if not self._is_free(path):
            return
        make(path, draft := self._draft())
        if os.path.lexists(draft) and self._is_free(path):
            (target := self._top / path).parent.mkdir(parents=True, exist_ok=True)
            if _is_folder(draft) and not os.access(draft, os.W_OK):  # it could not be moved
                draft.chmod(draft.stat().st_mode | stat.S_IWUSR)
            draft.rename(target)

    def _can_reflink(self, path: str) -> bool:
        with suppress(OSError):
            return reflink(self._checkout / path, self._draft())
        return False

    def _draft(self) -> Path:
        if os.path.lexists(draft := self._scratch / "draft"):
            remove_tree(self._scratch)
        make_directory(self._scratch)
        return draft


def included(checkout: Path, paths: list[str]) -> set[str]:
    """Returns the paths that the checkout's .worktreeinclude names."""
    if not (paths and (patterns := read_if_there(checkout / INCLUDE_FILE))):
        return set()
    # Git does the matching, in an empty repository that has no other patterns.
    with TemporaryDirectory() as folder:
        git = Git(Path(folder), is_ours=True).with_settings({"core.excludesFile": os.devnull})
        git.output("init", "--quiet", "--template=")
        Path(folder, ".gitignore").write_bytes(patterns)
        asked = join_paths(f"./{path}" for path in paths)
        listed = git.run("check-ignore", "--no-index", "-z", "--stdin", stdin=asked).stdout
    return {path.removeprefix("./") for path in split_paths(listed)}


def _measure(folder: Path) -> Size:
    """Counts what is below a folder, and stops once that is too much to copy."""
    files, pending = list[os.DirEntry[str]](), [str(folder)]
    for each in pending:
        for entry in _entries(each):
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            else:
                files.append(entry)
            if max(len(files), len(pending)) > MAX_COPIED_FILES:
                return Size(MAX_COPIED_FILES + 1, 0)
    return Size(len(files), sum(_size(each.path) for each in files))


def _entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _size(path: str | Path) -> int:
    with suppress(OSError):
        return os.lstat(path).st_size
    return 0


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
