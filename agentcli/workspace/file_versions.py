"""Versions of files as git objects: reading them from a folder, and showing them as a patch."""

import os
import re
import stat
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from agentcli.workspace.git import Git

# Tools make these in bulk, also in folders that have no .gitignore to name them.
ALWAYS_IGNORED = ("__pycache__/", "node_modules/", ".venv/", ".DS_Store")
COPIED_LIST = (
    "agentcli-copied"  # in a worktree's git directory: patterns for the ignored files that it was given
)
SUBMODULE = "160000"
_MAX_PATHSPECS = 50  # git tries each pathspec on each entry

Version = str | None  # "MODE OID", or None where there is no file
Versions = Mapping[str, Version]  # by path, relative to the top of the folder


class Change(NamedTuple):
    path: str
    before: Version
    after: Version


def join_paths(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def split_paths(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def literal_patterns(paths: Iterable[str]) -> bytes:
    """Returns lines for an ignore file that match just these paths."""
    escaped = (re.sub(r"([\\*?\[ ])", r"\\\1", path) for path in paths)
    return os.fsencode("".join("/" + re.sub(r"[\r\n]", "?", path) + "\n" for path in escaped))


def is_within(path: str, places: Container[str]) -> bool:
    """Tells whether a relative path is one of some others, or lies below one."""
    while path and path not in places:
        path = path.rpartition("/")[0]
    return bool(path)


def is_direct(path: Path) -> bool:
    """Tells whether an absolute path leads through no symlink."""
    return os.path.realpath(path) == str(path)


def object_id(version: str) -> str:
    return version.partition(" ")[2]


def read_raw_diff(output: bytes) -> list[Change]:
    """Parses the output of `git diff-* --raw -z`."""
    words, changes = split_paths(output), []
    for line, path in zip(words[::2], words[1::2], strict=True):
        old_mode, new_mode, old, new, _ = line[1:].split()
        before, after = (
            f"{mode} {oid}" if int(mode) else None for mode, oid in ((old_mode, old), (new_mode, new))
        )
        changes.append(Change(path, before, after))
    return changes


def changes_between(git: Git, old: str, new: str) -> list[Change]:
    return read_raw_diff(git.output("diff-tree", "-r", "--raw", "-z", old, new))


def file_status(top: Path, path: str) -> os.stat_result | None:
    """Returns the `lstat` of a file or symlink. Anything else, or anything behind a symlink, is no file to git."""
    with suppress(OSError):
        status = os.lstat(full := os.path.join(top, path))
        is_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        if is_file and os.path.realpath(folder := os.path.dirname(full)) == folder:
            return status
    return None


@contextmanager
def scratch_index(git: Git, versions: Versions) -> Iterator[Git]:
    """Gives git a temporary index that holds these versions."""
    with TemporaryDirectory() as folder:
        scratch = git.with_variables(GIT_INDEX_FILE=Path(folder, "index"))
        entries = (f"{version}\t{path}" for path, version in versions.items() if version)
        scratch.output("update-index", "-z", "--index-info", stdin=join_paths(entries))
        yield scratch


def versions_in_index(git: Git, paths: Collection[str]) -> dict[str, Version]:
    few = [f":(literal){path}" for path in paths] if len(paths) <= _MAX_PATHSPECS else []
    lines = split_paths(git.output("ls-files", "-z", "--stage", "--", *few)) if paths else []
    found = {path: entry[:-2] for entry, _, path in (line.partition("\t") for line in lines)}
    return {path: found.get(path) for path in paths}


def versions_on_disk(git: Git, expected: Versions) -> dict[str, Version]:
    """Stores and returns the files as they are now. Git needs `expected` to treat line endings as it did before."""
    present = {path: version for path, version in expected.items() if file_status(git.directory, path)}
    with scratch_index(git, present) as scratch:
        scratch.output("update-index", "--add", "--replace", "-z", "--stdin", stdin=join_paths(present))
        return dict.fromkeys(expected) | versions_in_index(scratch, present)


def make_patch(git: Git, changes: Collection[Change], *, binary: bool) -> bytes:
    """Returns a patch for `git apply`. Without `binary`, binary files are only named."""
    trees = []
    for side in {each.path: each.before for each in changes}, {each.path: each.after for each in changes}:
        with scratch_index(git, side) as scratch:
            trees.append(scratch.text("write-tree"))
    return git.output("diff-tree", "-p", "-M", *["--binary"] * binary, *trees)


def obstructed(top: Path, wanted: Versions) -> set[str]:
    """Names the files that cannot be written, because something that is not in `wanted` is in the way."""
    removed = {top / path for path, version in wanted.items() if version is None}

    def is_obstructed(path: str) -> bool:
        for parent in (top / each for each in reversed(Path(path).parents[:-1])):
            if parent.is_symlink() or (parent.exists() and not parent.is_dir()):
                return parent not in removed
        if is_folder(top / path):
            return not all(each in removed or is_folder(each) for each in (top / path).rglob("*"))
        return False

    return {path for path, version in wanted.items() if version and is_obstructed(path)}


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
