"""Whether a worktree's `--setup` has succeeded, and which changes of files it or the check made, and not the agent."""

import json
from collections.abc import Iterable

from agentcli.core.errors import StorageError
from agentcli.core.files import read_versioned, write_private
from agentcli.core.messages import check_fields
from agentcli.workspace.file_versions import Change
from agentcli.workspace.worktrees import Worktree

FORMAT = 1


class SetupRecord:
    def __init__(self, worktree: Worktree) -> None:
        self.path = worktree.state_folder / "setup.json"
        self.command: str | None = None  # that of the last try
        self.has_succeeded = False
        self._worktree = worktree
        self._left: dict[str, str | None] = {}  # the version in which it left each file that it changed
        try:
            data = read_versioned(self.path, FORMAT)
            check_fields(data, {"command": str | None, "has_succeeded": bool, "left": dict})
            self.command, self.has_succeeded, self._left = (
                data["command"],
                data["has_succeeded"],
                data["left"],
            )
        except FileNotFoundError:
            pass
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StorageError(f"{self.path} is damaged ({error}); delete it to set up again") from None

    def changes_of_others(self) -> list[Change]:
        """Returns the worktree's changes, counted from where the set-up left each file. This runs git."""
        changes = {each.path: each for each in self._worktree.changes()}
        counted = (each._replace(before=self._left.get(path, each.before)) for path, each in changes.items())
        return [each for each in counted if each.before != each.after]

    def save(self, command: str, earlier: Iterable[Change], *, has_succeeded: bool) -> None:
        """Notes a try. `earlier` is what `changes_of_others` returned before it, which stays the agent's."""
        others = {each.path for each in earlier}
        self._left |= {each.path: each.after for each in self._worktree.changes() if each.path not in others}
        self.command, self.has_succeeded = command, has_succeeded
        self._write()

    def note_check(self, changes: Iterable[Change]) -> None:
        """Notes the files that a check has made, such as a report that git does not ignore."""
        made = {
            path: after for path, before, after in changes if not before or self._left.get(path) == before
        }
        if made:
            self._left |= made
            self._write()

    def leftovers(self) -> set[str]:
        """Names the new files that only the set-up or the check has written. This runs git."""
        changes = self._worktree.changes() if self._left else []
        return {path for path, before, after in changes if not before and self._left.get(path) == after}

    def _write(self) -> None:
        data = {
            "format": FORMAT,
            "command": self.command,
            "has_succeeded": self.has_succeeded,
            "left": self._left,
        }
        write_private(self.path, json.dumps(data).encode(), sync=True)
