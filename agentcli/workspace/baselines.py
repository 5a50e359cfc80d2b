"""What a worktree's files are compared with, so that a rebase or a merge does not pass for the agent's own work."""

import os
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from agentcli.workspace.file_versions import (
    Versions,
    changes_between,
    join_paths,
    split_paths,
    versions_in_index,
    versions_on_disk,
)
from agentcli.workspace.git import Git
from agentcli.workspace.merging import merge_file
from agentcli.workspace.repositories import Repository

_REFLOG_DEPTH = 500


def last_met(checkout: Git, tip: str, base: str, branch: str) -> str:
    """Returns the newest commit that `tip` shares with the user. It started at `base`, on their `branch`."""
    if tip in ("", base):
        return base
    names = {"HEAD", branch or "HEAD"}
    theirs = filter(
        None, (checkout.commit(name + suffix) for name in names for suffix in ("", "@{upstream}"))
    )
    met = checkout.run("merge-base", tip, base, *theirs).stdout.decode().strip()
    if not met or checkout.is_ancestor(met, base):
        met = base  # going back before its start is the agent's own doing
    # A commit that the user made is theirs even after they have amended or dropped it.
    reflog = checkout.run(
        "log", "--walk-reflogs", f"-{_REFLOG_DEPTH}", "--format=%H %gs", "HEAD", "--"
    ).stdout
    entries = (line.partition(" ") for line in os.fsdecode(reflog).split("\n"))
    made = {commit for commit, _, action in entries if action.startswith(("commit", "revert", "cherry-pick"))}
    later = checkout.text("rev-list", "--topo-order", "--ancestry-path", f"{met}..{tip}", "--").split()
    return next((commit for commit in later if commit in made), met)


def tree_at(checkout: Git, commit: str, base: str, start: str) -> str:
    """Returns a commit's tree with filtered files as a checkout has them. `start` is that tree for `base`."""
    if commit == base:
        return start
    stored = {each.path: each.after for each in changes_between(checkout, base, commit)}
    return _edited(checkout, start, {**stored, **_as_checked_out(checkout, stored)})


def carried_over(git: Git, tree: str, old: str, new: str) -> str:
    """Rebases a tree from `old` onto `new`. Where they conflict, `new` wins."""
    own = {each.path: each.after for each in changes_between(git, old, tree)}

    def carry(path: str, before: str | None, after: str | None) -> str | None:
        edited = own.get(path)
        return (before and edited and after and merge_file(git, path, before, edited, after)) or after

    return _edited(git, tree, {each.path: carry(*each) for each in changes_between(git, old, new)})


def _edited(git: Git, tree: str, versions: Versions) -> str:
    with TemporaryDirectory() as folder:
        git = git.with_variables(GIT_INDEX_FILE=Path(folder, "index"))
        git.output("read-tree", "--no-sparse-checkout", tree)
        gone = f"0 {'0' * len(tree)}"
        entries = (f"{version or gone}\t{path}" for path, version in versions.items())
        git.output("update-index", "-z", "--index-info", stdin=join_paths(entries))
        return git.text("write-tree")


def _as_checked_out(checkout: Git, stored: Versions) -> Versions:
    """We run no filter, so only a clean file of the checkout shows what a filter makes of a stored version."""
    if not (filtered := checkout.filtered(stored)):
        return {}
    repository = Repository.at(checkout.directory)
    with TemporaryDirectory() as folder:
        # Git reads a file that is as new as the index, and without its filter would find it changed.
        os.utime(index := shutil.copy(repository.git_directory / "index", folder), (time.time() + 2,) * 2)
        listed = checkout.with_variables(GIT_INDEX_FILE=index).output("diff-files", "--name-only", "-z")
    dirty, indexed = set(split_paths(listed)), versions_in_index(checkout, filtered)
    clean = {
        path: version
        for path, version in indexed.items()
        if version and version == stored[path] and path not in dirty
    }
    return versions_on_disk(checkout, clean)
