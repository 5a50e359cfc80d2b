"""Putting a session into its thread's worktree. A thread that has none does not import the code for them."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agentcli.app.recovery import claim_new_worktree, release_claim
from agentcli.app.run_log import RunLog
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.events import Notice
from agentcli.core.files import has_git, names_in, project_of
from agentcli.threads.origin import Origin
from agentcli.threads.store import ThreadStore
from agentcli.threads.tasks import Task
from agentcli.threads.thread import Thread
from agentcli.threads.work import Pruned
from agentcli.workspace.workspace import Workspace

if TYPE_CHECKING:
    from agentcli.workspace.sandbox.state import SandboxFolder
    from agentcli.workspace.worktrees import Worktree


def owner_of(thread: Thread | None) -> Thread | None:
    """The user's thread, whose worktree and sandbox its sub-agents share."""
    return thread and ThreadStore(thread.root).owner_of(thread)


def worktree_of(thread: Thread | None, near: Path | None = None) -> "Worktree | None":
    """Opens the thread's worktree. If its project has moved, perhaps to around `near`, the thread follows it."""
    if not (thread and (thread.root / "worktrees").exists()):
        return None
    from agentcli.workspace.worktrees import Worktree

    worktree = Worktree.of(thread.root, thread.id)
    if worktree and (moved := worktree.find_moved_checkout(near or Workspace.at(None).directory)):
        if sandbox := sandbox_of(thread):
            for path in worktree.overlays():
                with suppress(FileNotFoundError):
                    sandbox.overlay(worktree.checkout / path).rename(sandbox.overlay(moved.top / path))
        if origin := Origin.load(thread.root, thread.id):
            origin._replace(directory=str(moved.top / worktree.state.subdirectory)).save(
                thread.root, thread.id
            )
        worktree.follow_move(moved)
    return worktree


def threads_with_worktrees(root: Path) -> list[Thread]:
    names = (each for each in sorted(names_in(root / "worktrees")) if "." not in each)
    return [*filter(None, (ThreadStore(root).at(root / "threads" / f"{name}.jsonl") for name in names))]


def enter_worktree(
    workspace: Workspace, thread: Thread | None, *, is_wanted: bool
) -> tuple[Workspace, list[Notice]]:
    """Moves a workspace into the thread's worktree, which is made if it is wanted. A sub-agent shares its caller's."""
    notices = []
    worktree = worktree_of(owner_of(thread), workspace.directory)
    if thread and not worktree and (pruned := Pruned.load(thread)):
        worktree = _replace_pruned(thread, pruned)
        notices.append(Notice("info", f"its worktree was pruned, so it has a new one: {worktree.path}"))
    if is_wanted and not worktree and not (thread and thread.parent):
        if not thread:
            raise UsageError("--worktree needs a thread to belong to, and this conversation has no memory")
        from agentcli.workspace.git import Git
        from agentcli.workspace.landing_record import LandingRecord
        from agentcli.workspace.worktrees import Worktree

        claim_new_worktree(thread)
        branch = task.branch if (task := Task.load(thread)) else ""
        worktree = Worktree.create(thread.root, thread.id, workspace.directory, branch)
        LandingRecord(branch or Git(worktree.checkout).current_branch()).save(worktree.state_folder)
        notices.append(Notice("info", f"working in {worktree.path}, on the branch {worktree.state.branch}"))
        if count := not task and worktree.count_left_behind():  # `start` has said so
            files = f"{count:,} file{'s' * (count > 1)} in {worktree.checkout}"
            notices.append(
                Notice("warning", f"it starts from HEAD, so uncommitted work was left behind: {files}")
            )
    if not worktree:
        return workspace, []
    worktree.require_checkout()
    if thread and not thread.parent and not thread.path.exists():
        claim_new_worktree(thread)  # another process may have made it for us, and may be killed
    if not worktree.directory.is_dir():
        fix = "`agentcli threads fork` makes a copy that can work elsewhere"
        notices.append(Notice("warning", f"this thread's worktree, {worktree.directory}, is gone; {fix}"))
    source = worktree.checkout / worktree.state.subdirectory
    return replace(workspace, directory=worktree.directory, source=source, worktree=worktree), notices


def _replace_pruned(thread: Thread, pruned: Pruned) -> "Worktree":
    from agentcli.workspace.git import Git
    from agentcli.workspace.landing_record import LandingRecord
    from agentcli.workspace.worktrees import Worktree

    if not has_git(checkout := project_of(directory := Path(pruned.directory))):
        fix = "`agentcli threads fork` makes a copy that can work elsewhere"
        raise UsageError(f"this thread's worktree was pruned, and its project, {directory}, is gone; {fix}")
    git = Git(checkout)
    branch = pruned.branch if git.commit(f"refs/heads/{pruned.branch}") else ""
    record = LandingRecord(branch or git.current_branch())
    if pruned.pushed and git.commit(pruned.pushed):  # it goes on with its pull request
        record.pushed, record.pushed_at = pruned.pushed, time.time()
    commits = (pruned.base, record.pushed) if record.pushed else None
    worktree = Worktree.create(thread.root, thread.id, directory, branch, commits)
    record.save(worktree.state_folder)
    return worktree


def sandbox_of(thread: Thread | None) -> "SandboxFolder | None":
    if not (thread and (thread.root / "sandbox").exists()):
        return None
    from agentcli.workspace.sandbox.state import SandboxFolder

    return SandboxFolder(thread.root, thread.id)


def drop_if_unused(thread: Thread | None) -> None:
    """Removes the log, worktree and sandbox of a thread that never got a message, as no command could find them."""
    if not thread:
        return
    if not thread.path.exists():
        _drop(thread)
    release_claim(thread)


def _drop(thread: Thread) -> None:
    with suppress(AgentError, OSError):
        RunLog(thread).remove()
        if worktree := worktree_of(thread):
            from agentcli.workspace.setup_record import SetupRecord

            if not (SetupRecord(worktree).changes_of_others() or worktree.inner_repositories()):
                worktree.remove()
        if sandbox := sandbox_of(thread):
            sandbox.remove()
