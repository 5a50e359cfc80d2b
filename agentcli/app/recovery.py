"""Finishing or undoing what a killed process left half done. Every command begins with this."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from agentcli.core.errors import AgentError
from agentcli.core.files import file_name, keep_from_forks, open_private

if TYPE_CHECKING:
    from agentcli.threads.thread import Thread

_claims: dict[Path, int] = {}  # the descriptor by which this process holds each


def recover(root: Path, tell: Callable[[str], object]) -> None:
    """With nothing to recover, this lists two folders and imports nothing."""
    if _entries(root / "transactions"):
        from agentcli.workspace.transactions import settle_abandoned

        for outcome in settle_abandoned(root):
            tell(outcome)
    for claim in _entries(root / "new-worktrees"):
        with suppress(OSError, AgentError):  # the next command tries again
            _settle_claim(root, claim, tell)


def claim_new_worktree(thread: "Thread") -> None:
    """No command can name a thread before its first message. If we are killed until then, `recover` cleans up."""
    if (claim := _claim_of(thread)) not in _claims:
        _claims[claim] = descriptor = open_private(claim)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        keep_from_forks(descriptor, claim)
        os.write(descriptor, os.fsencode(thread.id))


def release_claim(thread: "Thread") -> None:
    if (descriptor := _claims.pop(claim := _claim_of(thread), None)) is not None:
        claim.unlink(missing_ok=True)
        os.close(descriptor)


def _settle_claim(root: Path, claim: Path, tell: Callable[[str], object]) -> None:
    with claim.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if thread_id := os.fsdecode(file.read()):
            from agentcli.app.worktrees import drop_if_unused, worktree_of
            from agentcli.threads.store import ThreadStore

            thread = ThreadStore(root).open(thread_id)
            if not thread.path.exists() and (worktree := worktree_of(thread)):
                drop_if_unused(thread)
                if not worktree.path.exists():
                    tell(
                        f"a run was killed before its first message, so its worktree {worktree.path} was removed"
                    )
            claim.unlink()


def _claim_of(thread: "Thread") -> Path:
    return thread.root / "new-worktrees" / file_name(thread.id)


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):  # whoever needs the data directory will say what is wrong with it
        return list(folder.iterdir())
    return []
