"""The one way in which a tool, a hook or an MCP server gets a path, an environment or a process."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, Self

from agentcli.core.errors import ToolError
from agentcli.core.files import project_of
from agentcli.core.launch import Launch
from agentcli.workspace.processes import MARK_VARIABLE

if TYPE_CHECKING:
    from agentcli.workspace.sandbox.sandbox import Sandbox
    from agentcli.workspace.sandbox.view import View
    from agentcli.workspace.worktrees import Worktree

Streams = Sequence[int | IO[bytes]]  # stdin, stdout and stderr
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH")
_DELETED = Path(os.devnull, "deleted")  # no directory can ever have this path

# This names the variables that agentcli has set for itself. They would change how a project's code runs.
_OWN_VARIABLES = "AGENTCLI_OWN_VARIABLES"


@dataclass(frozen=True)
class Workspace:
    """The directory, environment and bounds in which a session's tools act."""

    directory: Path
    secrets: frozenset[str] = frozenset()  # environment variables that its processes must not see
    sandbox: "Sandbox | None" = None  # where its commands run, unless the user lets one out
    source: Path | None = None  # for a thread's worktree, the directory of the checkout that it stands for
    worktree: "Worktree | None" = None
    view: "View | None" = None  # for a worktree, what a command outside the sandbox sees
    variables: Mapping[str, str] = field(default_factory=dict)  # set for its processes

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

    @property
    def commands_view(self) -> "View | None":
        """What its commands see, unless that is simply the machine."""
        return self.sandbox or self.view

    def require_directory(self) -> Path:
        if not self.directory.is_dir():
            raise ToolError("the working directory has been deleted, so no tool can run")
        return self.directory

    def path(self, name: str) -> Path:
        """Resolves a path with its symlinks, so that what is approved is what is touched."""
        path, view = self.require_directory() / os.path.expanduser(name), self.commands_view
        return view.resolve(path) if view else Path(os.path.realpath(path))

    def locate(self, path: Path) -> Path:
        """Returns where to open a resolved path, which is another place if commands have a private copy of it."""
        return view.locate(path) if (view := self.commands_view) else path

    def launch(
        self, argv: list[str], passed: Iterable[str] = (), variables: Mapping[str, str] = {}, stdin: str = ""
    ) -> Launch:
        """Describes a command, in the sandbox if there is one. It may see the secret variables in `passed`."""
        sandbox, view = self.sandbox, self.commands_view
        withheld = {*self.withheld(), *(sandbox.unusable_variables() if sandbox else ())}.difference(passed)
        variables = {**self.variables, **(sandbox.variables() if sandbox else {}), **variables}
        try:
            return Launch(
                argv, stdin, sorted(withheld), variables=variables, view=view.spec() if view else None
            )
        except OSError as error:
            raise ToolError(f"the sandbox does not start: {error}") from None

    def outside_sandbox(self) -> "Workspace":
        """For a command that leaves the sandbox unasked. It finds no program, and no cache, that others can write."""
        if not (sandbox := self.sandbox):
            return self
        variables = without_folders(lambda folder: sandbox.can_change(sandbox.resolve(folder)))
        return replace(self, sandbox=None, view=self.view and self.view.showing(()), variables=variables)

    def rest(self) -> None:
        """Lets go of the process that holds the thread's sandbox. The next command starts it again."""
        if view := self.commands_view:
            view.rest()

    def withheld(self, passed: Iterable[str] = ()) -> list[str]:
        """Names the variables to keep from a process that may see those in `passed`."""
        own = os.environ.get(_OWN_VARIABLES, "").split()
        return sorted(self.secrets.difference(passed).union(own, [_OWN_VARIABLES] if own else []))

    def environment(self, mark: str, passed: Iterable[str] = ()) -> dict[str, str]:
        """Returns our environment without the secrets, and with the mark by which `stop_tree` finds a process."""
        withheld = self.withheld(passed)
        kept = {name: value for name, value in os.environ.items() if name not in withheld} | dict(
            self.variables
        )
        return kept | {MARK_VARIABLE: f"{kept.get(MARK_VARIABLE, '')} {mark}".strip()}

    def start(
        self, argv: Sequence[str], mark: str, streams: Streams, variables: Mapping[str, str] = {}
    ) -> "subprocess.Popen[bytes]":
        """Starts a process outside any sandbox, in a session of its own, where it has no terminal."""
        return start_process(argv, self.directory, self.environment(mark) | dict(variables), streams)


class Workspaces(NamedTuple):
    """Where the parts of one agent run."""

    tools: Workspace
    check: Workspace
    helpers: (
        Workspace  # hooks, MCP servers and other code of the user's, which runs outside the sandbox unasked
    )


def start_process(
    argv: Sequence[str],
    directory: Path,
    environment: Mapping[str, str],
    streams: Streams,
    kept: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Starts a process with no terminal, which inherits the descriptors in `kept`."""
    stdin, stdout, stderr = streams
    return subprocess.Popen(
        # This gives UTF-8 in any locale, and leaves paths as they are.
        [word.encode(errors="surrogateescape") for word in argv],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        cwd=directory,
        env=environment,
        pass_fds=kept,
        start_new_session=True,
    )


def writable_projects(directory: Path) -> list[Path]:
    """Lists the projects in which a sandboxed command may have written: a directory's, and the current one."""
    # A folder that holds one of these is no project.
    usual = [Path(os.path.expanduser("~")), Path("/usr/bin")]
    folders = map(project_of, {directory, Workspace.at(None).directory})
    return [folder for folder in folders if not any(each.is_relative_to(folder) for each in usual)]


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


def without_folders(is_changeable: Callable[[Path], bool]) -> dict[str, str]:
    """Returns the search paths that change when their relative and changeable folders are dropped."""

    def is_kept(folder: str) -> bool:
        return os.path.isabs(folder) and not any(
            map(is_changeable, {Path(folder), Path(os.path.realpath(folder))})
        )

    present = {name: os.environ[name] for name in _SEARCH_PATHS if os.getenv(name)}
    kept = {
        name: os.pathsep.join(filter(is_kept, value.split(os.pathsep))) for name, value in present.items()
    }
    return {name: value for name, value in kept.items() if value != present[name]}
