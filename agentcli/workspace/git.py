"""Running git for our own purposes, so that it sees no API key and runs no program that a repository names."""

import errno
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from agentcli.core.errors import AgentError
from agentcli.core.files import project_of
from agentcli.workspace.workspace import Workspace, find_program, trusted_folders

_SETTINGS = (
    "core.fsmonitor=",  # before 2.35, git takes "false" for a program
    f"core.hooksPath={os.devnull}",
    "gc.auto=0",
    "maintenance.auto=false",
    "log.showSignature=false",
    "rerere.enabled=false",
    "status.submoduleSummary=false",
    "submodule.recurse=false",
)
# A submodule has a config of its own, so git must not look inside one.
_DIFF_OPTIONS = ("--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty")
_OPTIONS = {"status": ("--ignore-submodules=dirty",), "grep": ("--no-textconv",)} | dict.fromkeys(
    ("diff", "diff-files", "diff-index", "diff-tree", "log", "show"), _DIFF_OPTIONS
)
_USES_NO_DRIVER = {"branch", "check-ignore", "config", "grep", "merge-base", "rev-parse", "symbolic-ref"}
_KEPT_VARIABLES = (
    *("PATH", "HOME", "XDG_CONFIG_HOME", "TMPDIR", "LANG", "LC_ALL", "LC_CTYPE", "SUDO_UID"),
    *("LD_LIBRARY_PATH", "DEVELOPER_DIR", "GIT_EXEC_PATH"),
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"),
)
_OWN_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "",  # a partial clone would fetch, through programs that its config names
    "GIT_TERMINAL_PROMPT": "0",
    "AGENTCLI_EMPTY": "",
    "AGENTCLI_FALSE": "false",
}


class GitError(AgentError):
    """Git is missing, or one of our own calls of it failed."""


def git_environment() -> dict[str, str]:
    """Returns the environment that every command from `git_command` needs."""
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    path = os.pathsep.join(trusted_folders(os.get_exec_path(), _projects()))
    return kept | _OWN_VARIABLES | {"PATH": path}


def git_command(directory: Path, *arguments: str) -> list[str]:
    """Makes the command line of a git subcommand. For one that may run a filter, it first asks git for their names."""
    subcommand = next((word for word in arguments if word[:1] != "-" and "=" not in word), "")
    return _command(directory, arguments, subcommand, _without_drivers(directory, subcommand, {}))


def run_git(
    directory: Path, *arguments: str, stdin: bytes = b"", timeout: float | None = None
) -> "subprocess.CompletedProcess[bytes]":
    """Blocks until git exits. Raises `FileNotFoundError` without git, and `subprocess.TimeoutExpired`."""
    command = git_command(directory, *arguments)
    return subprocess.run(command, input=stdin, capture_output=True, env=git_environment(), timeout=timeout)


class Git:
    """Git in one directory, with variables such as `GIT_DIR`. A git directory that `is_ours` defines no driver."""

    def __init__(
        self, directory: Path, variables: Mapping[str, object] = {}, *, is_ours: bool = False
    ) -> None:
        self.directory = directory
        self._variables = {name: str(value) for name, value in variables.items()}
        self._is_ours = is_ours

    def with_variables(self, **variables: object) -> "Git":
        return Git(self.directory, {**self._variables, **variables}, is_ours=self._is_ours)

    def borrowing(self, objects: Path) -> "Git":
        """Also reads the objects in another repository's folder."""
        # Without quotes, a colon would end the path.
        quoted = str(objects).replace("\\", "\\\\").replace('"', '\\"')
        return self.with_variables(GIT_ALTERNATE_OBJECT_DIRECTORIES=f'"{quoted}"')

    def run(
        self, *arguments: str, stdin: bytes = b"", timeout: float | None = None
    ) -> "subprocess.CompletedProcess[bytes]":
        """Blocks until git exits, with any code. Ctrl-C in the terminal does not reach it."""
        directory, variables = self.directory, self._variables
        try:
            overrides = [] if self._is_ours else _without_drivers(directory, arguments[0], variables)
            return subprocess.run(
                _command(directory, arguments, arguments[0], overrides),
                input=stdin,
                capture_output=True,
                env=git_environment() | variables,
                timeout=timeout,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise GitError("git is not installed") from None

    def output(self, *arguments: str, stdin: bytes = b"", timeout: float | None = None) -> bytes:
        """Returns git's stdout. Raises `GitError` if it fails."""
        done = self.run(*arguments, stdin=stdin, timeout=timeout)
        if done.returncode:
            raise GitError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def text(self, *arguments: str) -> str:
        return os.fsdecode(self.output(*arguments)).removesuffix("\n")

    def succeeds(self, *arguments: str) -> bool:
        return self.run(*arguments).returncode == 0


def _command(directory: Path, arguments: tuple[str, ...], subcommand: str, overrides: list[str]) -> list[str]:
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    after = arguments.index(subcommand) + 1 if subcommand else 0
    words = [*arguments[:after], *_OPTIONS.get(subcommand, ()), *arguments[after:]]
    options = ["-C", str(directory), "--no-pager", "--no-optional-locks", *settings, *overrides]
    return [_program(directory), *options, *words]


def _program(directory: Path) -> str:
    """Finds git outside the project, where a sandboxed command could have put its own, as in `.venv/bin`."""
    if not (program := find_program("git", avoiding=_projects(directory))):
        raise FileNotFoundError(errno.ENOENT, "git is not on the PATH")
    return program


def _projects(*directories: Path) -> list[Path]:
    # A folder that holds one of these is no project.
    usual = [Path(os.path.expanduser("~")), Path("/usr/bin")]
    folders = map(project_of, {*directories, Workspace.at(None).directory})
    return [folder for folder in folders if not any(each.is_relative_to(folder) for each in usual)]


def _without_drivers(directory: Path, subcommand: str, variables: Mapping[str, str]) -> list[str]:
    """Returns the options that switch off each filter and merge driver. Git has no switch for all of them."""
    if subcommand in _USES_NO_DRIVER:
        return []
    pattern = r"^(filter\..*\.(clean|smudge|process|required)|merge\..*\.driver)$"
    listed = subprocess.run(
        _command(directory, ("config", "-z", "--name-only", "--get-regexp", pattern), "config", []),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=git_environment() | dict(variables),
    )
    # `-c` would misread a name that holds "=". A merge driver of `false` reports a conflict.
    return [
        f"--config-env={key}=AGENTCLI_{'FALSE' if key.startswith('merge.') else 'EMPTY'}"
        for key in os.fsdecode(listed.stdout).split("\0")[:-1]
    ]
