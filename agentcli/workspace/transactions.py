"""Changes outside the data directory that happen wholly or not at all, even across a kill or a power cut.

A transaction stores its plan before it changes anything. One step of the plan is its commit point. If that step has
happened, the transaction is finished, and otherwise it is undone: by its own process, or else by the next command.
"""

import fcntl
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Self

from agentcli.core.errors import AgentError, StorageError, explain
from agentcli.core.files import (
    file_name,
    keep_from_forks,
    make_directory,
    names_in,
    open_private,
    read_versioned,
    remove_tree,
    sync_path,
    write_private,
)

FORMAT = 1
_STEP_CLASSES = {
    "move-branch": "agentcli.workspace.branches:MoveBranch",
    "follow-branch": "agentcli.workspace.branches:FollowBranch",
    "release-index": "agentcli.workspace.branches:ReleaseIndex",
    "write-record": "agentcli.workspace.transactions:WriteRecord",
    "put-files-back": "agentcli.workspace.file_writer:PutFilesBack",
    "remove-worktree": "agentcli.workspace.worktree_links:RemoveWorktree",
}


@dataclass
class Step(ABC):
    """A part of a plan. Its fields are stored as JSON, and its `kind` is a key of `_STEP_CLASSES`."""

    kind: ClassVar[str]

    @abstractmethod
    def run(self) -> str | None:
        """Does it durably, and returns anything that the user must know. After a kill it is run again."""


@dataclass
class CommitPoint(Step):
    """A step that takes effect at one instant, such as moving a branch. Recovery never runs it."""

    @abstractmethod
    def has_happened(self) -> bool: ...


@dataclass
class WriteRecord(CommitPoint):
    """Replaces one of our own files, unless another process has written it since the plan was made."""

    kind = "write-record"
    path: str
    text: str
    replaces: str | None  # the digest of what it held

    @classmethod
    def of(cls, path: Path, content: bytes) -> Self:
        return cls(str(path.absolute()), content.decode(errors="surrogateescape"), _digest(path))

    def run(self) -> None:
        if _digest(path := Path(self.path)) == self.replaces:
            write_private(path, self.text.encode(errors="surrogateescape"), sync=True)
            sync_path(path.parent)

    def has_happened(self) -> bool:
        return _digest(Path(self.path)) != self.replaces


class Transaction:
    """There is one at a time for each subject, such as a project's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # private to it, and removed at its end
        self._plan = folder / "plan.json"

    @classmethod
    @contextmanager
    def on(cls, root: Path, subject: Path) -> Iterator[Self]:
        transaction = cls(root.absolute() / "transactions" / file_name(str(subject)))
        with transaction._locked():
            if outcome := transaction._settle():  # what the caller has read of the subject is out of date
                raise StorageError(f"{outcome}\nNothing else was changed; try again.")
            make_directory(transaction.folder)
            try:
                yield transaction
            finally:
                if not transaction._plan.exists():
                    remove_tree(transaction.folder)

    def run(
        self,
        title: str,
        work: Callable[[], object] = lambda: None,
        *,
        undo: Sequence[Step] = (),
        commit: CommitPoint | None = None,
        finish: Sequence[Step] = (),
    ) -> None:
        """Stores the plan, calls `work`, and runs `commit` and `finish`. `title` reads as in "applying thread 't'"."""
        commit = commit or WriteRecord.of(self.folder / "committed", b"")
        steps = {"undo": list(map(_dump, undo)), "commit": _dump(commit), "finish": list(map(_dump, finish))}
        write_private(self._plan, json.dumps({"format": FORMAT, "title": title} | steps).encode(), sync=True)
        for folder in self.folder, *self.folder.parents[:2]:
            sync_path(folder)
        try:
            work()
            commit.run()
        except BaseException as error:
            if remarks := self._end(title, finish if commit.has_happened() else undo):
                raise StorageError("\n".join([str(explain(error)), *remarks])) from error
            raise
        self._end(title, finish)

    def _settle(self) -> str | None:
        """Finishes or undoes what a dead process left, and says which."""
        try:
            plan = read_versioned(self._plan, FORMAT)
            title, commit = plan["title"], _load(plan["commit"])
            undo, finish = (list(map(_load, plan[key])) for key in ("undo", "finish"))
        except FileNotFoundError:  # nothing was changed yet, or all was done
            remove_tree(self.folder)
            return None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            fix = "its folder has copies of your files; save what you need, and delete it"
            raise StorageError(f"{self._plan} is damaged ({error}); {fix}") from None
        is_committed = commit.has_happened()
        remarks = self._end(title, finish if is_committed else undo)
        outcome = f"{title} was cut short, and has now been {'finished' if is_committed else 'undone'}"
        return "\n".join([outcome, *remarks])

    def _end(self, title: str, steps: Sequence[Step]) -> list[str]:
        try:
            remarks = [remark for step in steps if (remark := step.run())]
        except (OSError, AgentError) as error:
            raise StorageError(
                f"{title} is half done: {explain(error)}\n"
                f"Each agentcli command tries to mend that, from the plan and the copies in {self.folder}. "
                "To give up, delete that folder."
            ) from None
        self._plan.unlink()
        sync_path(self.folder)
        remove_tree(self.folder)
        return remarks

    @contextmanager
    def _locked(self, *, waits: bool = True) -> Iterator[None]:
        """Raises `BlockingIOError` if it would have to wait and may not."""
        path = self.folder.with_name(f"{self.folder.name}.lock")
        while True:
            with open(open_private(path), "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock.fileno()).st_nlink:  # else its last holder has just removed it
                    keep_from_forks(lock.fileno(), path)
                    try:
                        yield
                        return
                    finally:
                        path.unlink(missing_ok=True)


def settle_abandoned(root: Path) -> Iterator[str]:
    """Finishes or undoes each transaction whose process is gone, and yields what to tell the user."""
    folder = root.absolute() / "transactions"
    for name in sorted({name.removesuffix(".lock") for name in names_in(folder)}):
        transaction, outcome = Transaction(folder / name), None
        try:
            with suppress(BlockingIOError), transaction._locked(waits=False):
                outcome = transaction._settle()
        except (OSError, AgentError) as error:
            outcome = str(explain(error))
        if outcome:
            yield outcome


def _dump(step: Step) -> dict[str, Any]:
    return {"kind": step.kind} | asdict(step)


def _load(data: dict[str, Any]) -> Any:
    module, _, name = _STEP_CLASSES[data.pop("kind")].partition(":")
    return getattr(import_module(module), name)(**data)


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except FileNotFoundError:
        return None
