"""The links between a worktree and the user's repository: following them after a move, and taking them apart."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agentcli.core.files import has_git, open_private, project_of, remove_tree, sync_path, write_private
from agentcli.workspace.file_versions import is_direct
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.private_git import base_ref
from agentcli.workspace.repositories import Repository, read_if_there
from agentcli.workspace.transactions import Step

_REMOVAL_TIMEOUT = 10


def own_folder(worktree: Path) -> Path:
    return worktree.with_name(f"{worktree.name}.state")


def is_linked(worktree: Path, checkout: Path, common: Path) -> bool:
    """Tells, without running git, that the checkout and its repository are where they were."""
    entry = _entry_of(worktree)
    is_registered = not entry or (entry.parent.parent == common and entry.is_dir())
    return has_git(checkout) and is_direct(checkout) and is_direct(common) and is_registered


def find_moved(worktree: Path, old: Path, common: Path, inode: int, near: Path) -> Repository | None:
    """Looks for the checkout that was at `old`: through a link, where git says, under another name, and at `near`."""
    if not (entry := _entry_of(worktree)):
        return None
    places = [old.resolve()]
    if entry.parent.parent != common:  # as after `git worktree repair`
        places.append(entry.parents[2])
    with suppress(OSError), os.scandir(old.parent) as siblings:
        places += [Path(each) for each in siblings if each.inode() == inode]
    for top in filter(has_git, [*places, project_of(near)]):
        with suppress(GitError):
            repository = Repository.at(top.resolve())
            if (
                _is_entry_for(repository.common / "worktrees" / entry.name, worktree)
                and top.parent != worktree.parent
            ):
                return repository
    return None


def relink(worktree: Path, repository: Repository) -> Path:
    """Points a worktree at its repository's new place. Returns its git directory there."""
    entry = _entry_of(worktree)
    assert entry
    entry = repository.common / "worktrees" / entry.name
    write_private(worktree / ".git", os.fsencode(f"gitdir: {entry}\n"), sync=True)
    return entry


@dataclass
class RemoveWorktree(Step):
    kind = "remove-worktree"
    path: str
    checkout: str
    branch: str
    expendable: str  # at any other commit, the branch goes only if it is merged

    def run(self) -> None:
        path, git = Path(self.path), Git(Path(self.checkout))
        # The state goes first, or files that are already gone could be applied as the agent's deletions.
        with suppress(FileNotFoundError):
            (own_folder(path) / "state.json").unlink()
            sync_path(own_folder(path))
        _remove_busy_tree(path)
        with locked(path.parent), suppress(GitError):  # the repository may be gone, or git itself
            git.run("worktree", "remove", "--force", "--force", self.path)
            git.run("update-ref", "-d", base_ref(self.branch))
            is_expendable = git.commit(f"refs/heads/{self.branch}") == self.expendable
            git.run("branch", "-D" if is_expendable else "-d", self.branch)
        _remove_busy_tree(own_folder(path))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Git fails when two processes add a worktree at once, and two merges into one checkout would clash."""
    with open(open_private(folder / ".lock"), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _entry_of(worktree: Path) -> Path | None:
    """Returns the worktree's own git directory, as its `.git` names it."""
    named = os.fsdecode(read_if_there(worktree / ".git")).removesuffix("\n").partition("gitdir: ")[2]
    return Path(os.path.normpath(worktree / named)) if "/worktrees/" in named else None


def _is_entry_for(entry: Path, worktree: Path) -> bool:
    named = os.fsdecode(read_if_there(entry / "gitdir")).removesuffix("\n")
    return bool(named) and (entry / named).resolve() == worktree / ".git"


def _remove_busy_tree(folder: Path) -> None:
    """The git of a killed process may still be writing there."""
    deadline = time.monotonic() + _REMOVAL_TIMEOUT
    while True:
        try:
            return remove_tree(folder)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or time.monotonic() > deadline:
                raise
