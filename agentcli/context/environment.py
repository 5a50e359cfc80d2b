"""Describes where a run takes place: the directory, the system, the date and the state of git."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from agentcli.core.files import has_git, project_of
from agentcli.core.messages import fenced, to_json
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.secrets import secret_variables
from agentcli.workspace.workspace import Workspace

_GIT_TIMEOUT = 1.0  # seconds for which the list of changes may delay a turn
_MAX_CHANGES = 20
_MAX_WITHHELD = 20
_MAX_LINE = 200


def environment(workspace: Workspace) -> str:
    directory, system, sandbox = workspace.directory, os.uname(), workspace.sandbox
    seen = sandbox.seen_path if sandbox else Path
    lines = [f"Working directory: {seen(directory) if directory.is_dir() else 'none; it has been deleted'}"]
    if (root := project_of(directory)) != directory:
        lines.append(f"Project root: {seen(root)}")
    if workspace.view:
        ignored = "your own copies of its" if workspace.view.is_mounted else "none of its"
        lines.append(
            f"This is your own git worktree of {workspace.source}, on a branch of its own, with {ignored} "
            "ignored files, such as dependencies. Work only here."
        )
    if sandbox and (withheld := sandbox.withheld_files):
        lines.append(
            f"Secret files, which commands find empty or missing: {to_json(withheld[:_MAX_WITHHELD])}"
        )
    if sandbox and (variables := sorted(set(secret_variables()) - workspace.secrets)):
        lines.append(
            f"Secret variables, which commands lack unless the user passes them: {to_json(variables)}"
        )
    lines.append(f"System: {'macOS' if system.sysname == 'Darwin' else system.sysname} {system.machine}")
    return "\n".join([*lines, time.strftime("Date: %A %Y-%m-%d (UTC%z)")])


def git_state(directory: Path) -> str:
    """Gives the branch and the uncommitted changes, or nothing if git cannot. This blocks."""
    if not has_git(project_of(directory)):
        return "This is not a git repository."
    git = Git(directory)
    with suppress(GitError, OSError, subprocess.TimeoutExpired):
        try:
            status = git.output("status", "--porcelain", "--branch", "--no-renames", timeout=_GIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            name = git.output("branch", "--show-current", timeout=_GIT_TIMEOUT).decode(errors="replace")
            return f"Git branch: {name.strip() or 'none'}. Listing the uncommitted changes took too long."
        branch, *changes = status.decode(errors="replace").removesuffix("\n").split("\n")
        heading = f"Git branch: {branch.removeprefix('## ')[:_MAX_LINE]}"
        if not changes:
            return f"{heading}, with no uncommitted changes."
        listed = [line[:_MAX_LINE] for line in changes[:_MAX_CHANGES]]
        more = [f"and {len(changes) - len(listed):,} more"] if len(changes) > len(listed) else []
        return f"{heading}, with these uncommitted changes (paths from the root):\n" + fenced(
            "\n".join(listed + more)
        )
    return ""
