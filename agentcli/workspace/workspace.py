"""The one way in which a tool, a hook or an MCP server gets a path, an environment or a process."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

from agentcli.core.errors import ToolError
from agentcli.core.files import project_of
from agentcli.core.values import value
from agentcli.workspace.processes import MARK_VARIABLE

if TYPE_CHECKING:
    from agentcli.workspace.sandbox import Sandbox

Streams = Sequence[int | IO[bytes]]  # stdin, stdout and stderr
_DELETED = Path(os.devnull, "deleted")  # no directory can ever have this path


@value(frozen=True)
class Workspace:
    """The directory, environment and bounds in which a session's tools act."""

    directory: Path
    secrets: frozenset[str] = frozenset()  # environment variables that its processes must not see
    sandbox: "Sandbox | None" = None  # the bounds within which tools act without asking
    source: Path | None = None  # for a thread's worktree, the directory of the checkout that it stands for

    @classmethod
    def at(cls, directory: str | os.PathLike[str] | None, secrets: Iterable[str] = ()) -> Self:
        """Makes the workspace of a directory, by default the current one."""
        try:
            return cls(Path(os.path.realpath(os.path.expanduser(directory or "."))), frozenset(secrets))
        except FileNotFoundError:  # a run that calls no tool can do without a directory
            return cls(_DELETED, frozenset(secrets))

    @property
    def project(self) -> Path:
        """The user's project, even when the work is done in a worktree."""
        return project_of(self.source or self.directory)

    def require_directory(self) -> Path:
        if not self.directory.is_dir():
            raise ToolError("the working directory has been deleted, so no tool can run")
        return self.directory

    def path(self, name: str) -> Path:
        """Resolves a path with its symlinks, so that what is approved is what is touched."""
        path = Path(os.path.realpath(self.require_directory() / os.path.expanduser(name)))
        return self.sandbox.backend.real_path(path) if self.sandbox else path

    def withheld(self, passed: Iterable[str] = ()) -> list[str]:
        """Names the variables to keep from a process that may see those in `passed`."""
        return sorted(self.secrets.difference(passed))

    def environment(self, mark: str, passed: Iterable[str] = ()) -> dict[str, str]:
        """Returns our environment without the secrets, and with the mark by which `stop_tree` finds a process."""
        withheld = self.withheld(passed)
        kept = {name: value for name, value in os.environ.items() if name not in withheld}
        return kept | {MARK_VARIABLE: f"{kept.get(MARK_VARIABLE, '')} {mark}".strip()}

    def start(
        self, argv: Sequence[str], mark: str, streams: Streams, variables: Mapping[str, str] = {}
    ) -> "subprocess.Popen[bytes]":
        """Starts a process in a session of its own, where it has no terminal."""
        stdin, stdout, stderr = streams
        return subprocess.Popen(
            # This gives UTF-8 in any locale, and leaves paths as they are.
            [word.encode(errors="surrogateescape") for word in argv],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=self.directory,
            env=self.environment(mark) | dict(variables),
            start_new_session=True,
        )


def find_program(name: str, avoiding: Sequence[Path]) -> str | None:
    """Finds a program on the PATH, but not in folders where a sandboxed command could have put one of its own."""
    for folder in os.get_exec_path():
        if (found := shutil.which(name, path=folder)) and trusted_folders([folder], avoiding):
            target = Path(os.path.realpath(found))
            if not any(target.is_relative_to(place) for place in avoiding):
                return found
    return None


def trusted_folders(folders: Iterable[str], avoiding: Sequence[Path]) -> list[str]:
    """Drops from a search path what is relative, lies in one of some places, or holds any project's dependencies."""

    def is_trusted(folder: Path) -> bool:
        is_dependency = "node_modules" in folder.parts or os.path.exists(folder.parent / "pyvenv.cfg")
        return not (is_dependency or any(folder.is_relative_to(place) for place in avoiding))

    return [
        each
        for each in filter(os.path.isabs, folders)
        if is_trusted(Path(each)) and is_trusted(Path(os.path.realpath(each)))
    ]
