"""Merging changes into a folder whose files may have changed too."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from agentcli.workspace.file_versions import (
    Change,
    Version,
    object_id,
    obstructed,
    split_paths,
    versions_on_disk,
)
from agentcli.workspace.git import Git

_REGULAR_FILE = "100"  # the start of its mode


class Merge(NamedTuple):
    changes: list[Change]  # from the files as they are now
    conflicts: list[str]


def plan_merge(git: Git, changes: list[Change]) -> Merge:
    """Works out what the changes make of the files in git's directory. It changes none of them."""
    on_disk = versions_on_disk(git, {change.path: change.before or change.after for change in changes})
    wanted: dict[str, Version] = {}
    conflicts = set()
    for path, before, after in changes:
        if (current := on_disk[path]) == after:
            continue
        if current == before:
            wanted[path] = after
        elif not (before and current and after and (merged := merge_file(git, path, before, current, after))):
            conflicts.add(path)
        elif merged != current:
            wanted[path] = merged
    due = [Change(path, on_disk[path], version) for path, version in wanted.items()]
    return Merge(due, sorted(conflicts | obstructed(git.directory, wanted)))


def merge_file(git: Git, path: str, base: str, ours: str, theirs: str) -> Version:
    """Merges two edits of a file. Returns None if they conflict."""
    versions = ours, base, theirs
    if not all(version.startswith(_REGULAR_FILE) for version in versions):
        return None
    modes, contents = [version.split()[0] for version in versions], list(map(object_id, versions))
    content = _changed_side(*contents) or _merge_lines(git, path, contents)
    return content and f"{_changed_side(*modes)} {content}"


def _changed_side(ours: str, base: str, theirs: str) -> str | None:
    return ours if theirs in (base, ours) else theirs if ours == base else None


def _merge_lines(git: Git, path: str, contents: list[str]) -> str | None:
    driver = split_paths(git.output("check-attr", "-z", "merge", "--", path))[2]
    if driver in ("unset", "binary"):
        return None
    with TemporaryDirectory() as folder:
        files = [os.path.join(folder, name) for name in ("ours", "base", "theirs")]
        for file, content in zip(files, contents, strict=True):
            Path(file).write_bytes(git.output("cat-file", "blob", content))
        if not git.succeeds("merge-file", *["--union"] * (driver == "union"), *files):
            return None
        return git.text("hash-object", "-w", "--no-filters", files[0])
