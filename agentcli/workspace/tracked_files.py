"""Filling a new worktree with a commit's files as the user's checkout has them, with no filter or hook being run."""

import filecmp
import os
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from agentcli.core.files import has_git, write_private
from agentcli.workspace.copying import copy_file
from agentcli.workspace.dependencies import holds_dependencies, is_pure_cache
from agentcli.workspace.file_versions import file_status, is_direct, join_paths, split_paths
from agentcli.workspace.git import Git
from agentcli.workspace.git_index import Index
from agentcli.workspace.repositories import Repository, Status, filter_names

_CHECKOUT_SETTINGS = {"checkout.workers": min((os.cpu_count() or 1) // 2, 8) or 1, "index.sparse": "false"}
_MAKEFILES = ("Makefile", "makefile", "Makefile.in", "Makefile.am", ".mk", "Rakefile", "Taskfile.yml")
_MANIFESTS = ("package.json", "pyproject.toml", "setup.py", "setup.cfg", ".lock", "lock.json", "lock.yaml")
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".m", ".f90", ".cu", ".go", ".rs", ".java", ".kt", ".ts")


@dataclass
class Submodule:
    path: str  # from the top of the worktree
    git_directory: str  # ours, which commands can only read
    objects: str  # the user's


@dataclass
class Filled:
    filtered: list[str]  # the files, outside submodules, that hold what a filter made of them in the checkout
    statuses: dict[str, Status]  # of the checkout, under "", and of each submodule
    submodules: list[Submodule] = field(default_factory=list)


def fill(
    source: Repository, top: Path, git_directory: Path, commit: str, modules: Path, *, is_part: bool = False
) -> Filled:
    """Checks out a commit in `top`, with the submodules that the user has. Their git directories go in `modules`."""
    git = Git(top, {"GIT_DIR": git_directory, "GIT_WORK_TREE": top, "GIT_INDEX_VERSION": 2})
    with ThreadPoolExecutor(1) as pool:
        surveying = pool.submit(_survey, source, commit, is_part)
        git.with_settings(_CHECKOUT_SETTINGS).output("read-tree", "--reset", "-u", commit)
        index = Index(git_directory / "index", source.object_format)
        status, unchanged, filters = surveying.result()
    _copy_times(unchanged, top, index)
    filtered = _copy_filtered(source.top, git, index, filters)
    left_behind = sorted(set(status.changed).difference(filtered))
    filled = Filled(filtered, {"": status._replace(changed=left_behind)})
    index.save()
    for number, (path, wanted) in enumerate(index.submodules().items()):
        if has_git(source.top / path) and is_direct(source.top / path) and (top / path).is_dir():
            _add_submodule(filled, Repository.at(source.top / path), top, path, wanted, modules / str(number))
    return filled


def touch_differing(checkout: Path, top: Path, paths: Iterable[str]) -> None:
    """Makes each file newer than whatever may have been built from another version of it in the checkout."""
    for path in paths:
        with suppress(OSError):
            ours, theirs = os.lstat(f"{top}/{path}"), _lstat(f"{checkout}/{path}")
            if (theirs and stamp(theirs) == stamp(ours)) or not file_status(top, path):
                continue
            if not (theirs and filecmp.cmp(checkout / path, top / path, shallow=False)):
                os.utime(top / path, follow_symlinks=False)
            elif theirs.st_mtime_ns > ours.st_mtime_ns:  # it may have been changed, built, and changed back
                os.utime(top / path, ns=(ours.st_atime_ns, theirs.st_mtime_ns), follow_symlinks=False)


def stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def _survey(
    source: Repository, commit: str, is_part: bool
) -> tuple[Status, dict[str, os.stat_result], set[str]]:
    """Returns the checkout's status, its files that are as in the commit, and the names of its filters."""
    git = Git(source.top)
    began = time.time_ns()
    paths, status = split_paths(git.output("ls-files", "-z")), Status.of(git)
    if not (is_part or _goes_by_times(source.top, paths, status)):
        paths = [path for path in paths if "/" not in path or path.endswith(_MANIFESTS)]
    found = {path: _lstat(f"{source.top}/{path}") for path in paths}
    changed = set(status.changed)
    if (head := git.commit("HEAD")) != commit:
        changed.update(split_paths(git.output("diff-tree", "-r", "--name-only", "-z", commit, head)))
    # A product may hold a source file that the commit lacks. It is built again if that file's neighbours are new.
    added = git.output("diff-index", "--cached", "--diff-filter=A", "--name-only", "-z", commit)
    extra = [*status.untracked, *split_paths(added)]
    if kinds := {_kind(path) for path in extra if path.endswith(_COMPILED)}:
        changed.update(path for path in found if _kind(path) in kinds)
    # A file that was saved since the status was read counts as changed.
    unchanged = {
        path: each
        for path, each in found.items()
        if each and each.st_ctime_ns < began and path not in changed
    }
    return status, unchanged, filter_names(source.settings())


def _goes_by_times(checkout: Path, paths: list[str], status: Status) -> bool:
    """Tells whether a build may compare the times of any files, which take a while to copy."""
    others = (checkout / path for path in status.ignored)
    has_products = not all(holds_dependencies(each) or is_pure_cache(each) for each in others)
    return has_products or any(path.endswith(_MAKEFILES) for path in paths)


def _kind(path: str) -> tuple[str, str]:
    return os.path.dirname(path), os.path.splitext(path)[1]


def _copy_times(unchanged: dict[str, os.stat_result], top: Path, index: Index) -> None:
    """Gives files the checkout's times, by which build tools tell that their products are up to date."""
    folder = os.open(top, os.O_RDONLY)
    try:
        for path, entry in index.entries.items():
            # The size gives away most edits of a file that git was told not to look at.
            if (old := unchanged.get(path)) and stat.S_ISREG(entry.mode) and old.st_size == entry.size:
                try:
                    os.utime(
                        path, ns=(old.st_atime_ns, old.st_mtime_ns), dir_fd=folder, follow_symlinks=False
                    )
                    index.mark_unchanged(entry, os.lstat(path, dir_fd=folder))
                except FileNotFoundError:
                    continue  # a sparse checkout leaves it out
    finally:
        os.close(folder)


def _copy_filtered(checkout: Path, git: Git, index: Index, filters: set[str]) -> list[str]:
    """Replaces the stored form of each filtered file with the checkout's own bytes."""
    if not filters:
        return []
    files = (path for path, entry in index.entries.items() if stat.S_ISREG(entry.mode))
    words = split_paths(git.output("check-attr", "-z", "--stdin", "filter", stdin=join_paths(files)))
    copied = []
    for path in (path for path, name in zip(words[::3], words[2::3], strict=True) if name in filters):
        old, new = file_status(checkout, path), file_status(git.directory, path)
        if old and new and stat.S_ISREG(old.st_mode):
            (target := git.directory / path).unlink()
            copy_file(checkout / path, target)
            target.chmod(stat.S_IMODE(old.st_mode) & 0o666 | new.st_mode & 0o111)
            # Git distrusts the index about a file of the same second, and would run the filter.
            os.utime(target, ns=(old.st_atime_ns, min(old.st_mtime_ns, time.time_ns() - 1_100_000_000)))
            index.mark_unchanged(index.entries[path], target.lstat())
            copied.append(path)
    return copied


def _add_submodule(filled: Filled, source: Repository, top: Path, path: str, wanted: str, own: Path) -> None:
    git, objects = Git(source.top), source.common / "objects"
    if not (commit := git.commit(wanted) or git.commit("HEAD")):
        return
    source.start_git_directory(own, commit, objects)
    source.describe(own, source.refs(), b"")
    for pointer in own / "pointer", top / path / ".git":
        write_private(pointer, os.fsencode(f"gitdir: {own}\n"))
    inner = fill(source, top / path, own, commit, own / "modules", is_part=True)
    filled.submodules.append(Submodule(path, str(own), str(objects)))
    filled.submodules += [
        Submodule(f"{path}/{each.path}", each.git_directory, each.objects) for each in inner.submodules
    ]
    filled.statuses |= {f"{path}/{name}".removesuffix("/"): each for name, each in inner.statuses.items()}


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None
