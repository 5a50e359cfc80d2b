"""Moving one of the user's branches forward, together with the checkout that has it, while they may be working."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agentcli.core.errors import Conflict
from agentcli.core.files import read_start
from agentcli.core.messages import new_id
from agentcli.workspace.file_versions import (
    SUBMODULE,
    Change,
    join_paths,
    obstructed,
    read_raw_diff,
    versions_in_index,
    versions_on_disk,
)
from agentcli.workspace.file_writer import write_files
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.landing_record import LandingRecord
from agentcli.workspace.repositories import Repository
from agentcli.workspace.transactions import CommitPoint, Step, Transaction
from agentcli.workspace.worktrees import Worktree

_BUSY_FOR = 60  # seconds for which the user's own git may keep their index locked
_UNFINISHED = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}


class BranchMoved(GitError):
    """Somebody else has moved the branch meanwhile, so nothing was changed."""


@dataclass
class MoveBranch(CommitPoint):
    kind = "move-branch"
    top: str
    branch: str
    old: str
    new: str
    reason: str  # for the reflog

    def run(self) -> None:
        git, ref = Git(Path(self.top)), f"refs/heads/{self.branch}"
        if self.has_happened():
            return
        try:
            git.output("update-ref", "-m", self.reason, ref, self.new, self.old)
        except GitError:
            if git.commit(ref) != self.old:
                raise BranchMoved(f"{self.branch} has moved") from None
            raise

    def has_happened(self) -> bool:
        return Git(Path(self.top)).is_ancestor(self.new, f"refs/heads/{self.branch}")


@dataclass
class FollowBranch(MoveBranch):
    """Moves a thread's own branch to the landed copy of its commits, unless it has moved on."""

    kind = "follow-branch"

    def run(self) -> None:
        with suppress(GitError):
            super().run()


@dataclass
class ReleaseIndex(Step):
    """Gives up the lock on the user's index, after putting in the new entries if it has any.

    The lock is ours only while it is a hard link to `marker`, as the user may have deleted it after a crash.
    """

    kind = "release-index"
    top: str
    marker: str
    entries: list[Change]

    def run(self) -> None:
        git, marker = Git(Path(self.top)), Path(self.marker)
        lock, draft = marker.with_name("index.lock"), marker.with_suffix(".index")
        is_ours = marker.exists() and lock.exists() and lock.samefile(marker)
        if self.entries and marker.exists():
            if is_ours:
                Path(f"{draft}.lock").unlink(missing_ok=True)
                shutil.copy2(marker.with_name("index"), draft)
                git = git.with_variables(GIT_INDEX_FILE=draft)
            _stage(git, [Change(*each) for each in self.entries])
            if is_ours:
                draft.replace(marker.with_name("index"))
        if is_ours:
            lock.unlink()
        marker.unlink(missing_ok=True)


def target_branch(worktree: Worktree) -> str:
    """Names the user's branch on which a worktree's work is to land. Raises `GitError` if there is none."""
    git = Git(worktree.checkout)
    if not (branch := LandingRecord.load(worktree.state_folder).branch):
        # It started from no branch, or before that was recorded.
        if not ((branch := git.current_branch()) and git.is_ancestor(worktree.state.base, "HEAD")):
            raise GitError(
                f"the thread started from no known branch; in {worktree.checkout}, check out the one for it"
            )
    elif not git.commit(f"refs/heads/{branch}"):
        raise GitError(f"the branch {branch}, from which the thread started, is gone")
    return branch


def move_branch(
    root: Path, git: Git, move: MoveBranch, files: Sequence[Change], finish: Sequence[Step]
) -> None:
    """Moves a branch, and the files and the index of the checkout that has it: all or nothing.

    `files` are the changes as a checkout has them, which differs from the commits for filtered files, and
    `git` can read those. Raises `BranchMoved`, or `Conflict` if something of the user's is in the way.
    """
    title = f"landing on {move.branch}"
    if not (repository := _checkout_with(Path(move.top), move.branch)):
        with Transaction.on(root, Path(move.top, ".git", move.branch)) as transaction:
            transaction.run(title, commit=move, finish=finish)
        return
    top, marker = repository.top, repository.git_directory / f"agentcli-{new_id()}"
    entries = read_raw_diff(Git(top).output("diff-tree", "-r", "--raw", "-z", move.old, move.new))

    def work() -> None:
        # As in git itself, the index stays locked throughout, so no commit of the user's falls in between.
        _lock_index(marker)
        if Git(top).commit("HEAD") != move.old or _checkout_with(top, move.branch) != repository:
            raise BranchMoved(f"{move.branch} has moved")
        in_checkout = git.in_directory(top)
        write_files(root, in_checkout, _file_changes(in_checkout, entries, files), title, commit=move)

    undo, release = (ReleaseIndex(str(top), str(marker), each) for each in ([], entries))
    with Transaction.on(root, repository.git_directory) as transaction:
        transaction.run(title, work, undo=[undo], commit=move, finish=[release, *finish])


def _checkout_with(top: Path, branch: str) -> Repository | None:
    """Finds the checkout that is on a branch. Raises `Conflict` while one is in the middle of changing it."""
    ref, found = f"refs/heads/{branch}", None
    lines = Git(top).text("worktree", "list", "--porcelain").split("\n")
    for line, state in zip(lines, lines[2:], strict=False):
        if (
            line.startswith("worktree ")
            and state in (f"branch {ref}", "detached")
            and os.path.isdir(line[9:])
        ):
            repository = Repository.at(Path(line[9:]).resolve())
            own, is_on_it = repository.git_directory, state != "detached"
            doing = [name for file, name in _UNFINISHED.items() if is_on_it and (own / file).exists()]
            rebased = {read_start(own / folder / "head-name") for folder in ("rebase-merge", "rebase-apply")}
            if doing := doing or ["rebase"] * (os.fsencode(ref) in rebased):
                raise Conflict(
                    f"a {doing[0]} of {branch} is in progress in {repository.top}; finish it first", []
                )
            found = repository if is_on_it else found
    return found


def _lock_index(marker: Path) -> None:
    marker.touch()
    lock, deadline = marker.with_name("index.lock"), time.monotonic() + _BUSY_FOR
    while time.monotonic() < deadline:
        with suppress(FileExistsError):
            return os.link(marker, lock)
        time.sleep(0.05)
    raise Conflict(f"{lock} has been there for {_BUSY_FOR}s; if no git is running, delete it", [])


def _file_changes(git: Git, entries: list[Change], files: Sequence[Change]) -> list[Change]:
    """Returns what to write. Raises `Conflict` for files that the user has changed, staged or made."""
    staged = versions_in_index(git, [each.path for each in entries])
    in_the_way = {path for path, before, after in entries if staged[path] not in (before, after)}
    files = [each for each in files if not any((side or "").startswith(SUBMODULE) for side in each[1:])]
    on_disk = versions_on_disk(git, {each.path: each.before or each.after for each in files})
    wanted = {path: after for path, _, after in files if on_disk[path] != after}
    in_the_way |= {path for path, before, _ in files if path in wanted and on_disk[path] != before}
    if paths := sorted(in_the_way | obstructed(git.directory, wanted)):
        named = "".join(f"  {path}\n" for path in paths)
        raise Conflict(
            f"your uncommitted changes to these files in {git.directory} are in the way:\n{named}", paths
        )
    return [Change(path, on_disk[path], version) for path, version in wanted.items()]


def _stage(git: Git, entries: list[Change]) -> None:
    """Updates the index entries that are still as they were."""
    staged = versions_in_index(git, [each.path for each in entries])
    due = sorted(
        (each for each in entries if staged[each.path] == each.before), key=lambda each: bool(each.after)
    )
    lines = (f"{after or '0 ' + (before or '').split()[1]}\t{path}" for path, before, after in due)
    git.output("update-index", "-z", "--index-info", stdin=join_paths(lines))
    git.run("update-index", "-q", "--ignore-submodules", "--refresh")
