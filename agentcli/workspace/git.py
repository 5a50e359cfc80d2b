"""Running git for our own purposes, so that it sees no API key and runs no program that a repository names."""

import errno
import os
import subprocess
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path

from agentcli.core.errors import AgentError
from agentcli.workspace.workspace import find_program, trusted_folders, writable_projects

_SETTINGS = (
    "core.fsmonitor=",  # before 2.35, git would take "false" for a program to run
    f"core.hooksPath={os.devnull}",
    "core.ignoreStat=false",
    "core.safecrlf=false",  # it would refuse to read a file with mixed line endings
    "core.splitIndex=false",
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
_USES_NO_DRIVER = {
    *("branch", "check-attr", "check-ignore", "config", "for-each-ref", "grep", "index-pack", "merge-base"),
    *("pack-objects", "rev-list", "rev-parse", "show-ref", "symbolic-ref", "update-ref"),
}
_KEPT_VARIABLES = (
    *("HOME", "XDG_CONFIG_HOME", "TMPDIR", "LANG", "LC_ALL", "LC_CTYPE", "SUDO_UID"),
    *("DEVELOPER_DIR", "GIT_EXEC_PATH"),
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


class GitKilled(AgentError):
    """A signal ended git. This is no `GitError`, because callers may take one of those for the answer "no"."""


def run_git(
    directory: Path, *arguments: str, stdin: bytes = b"", timeout: float | None = None
) -> "subprocess.CompletedProcess[bytes]":
    """Blocks until git exits. Raises `FileNotFoundError` without git, and `subprocess.TimeoutExpired`."""
    subcommand = next((word for word in arguments if word[:1] != "-" and "=" not in word), "")
    command, environment = _invocation(directory, arguments, subcommand, {})
    return subprocess.run(command, input=stdin, capture_output=True, env=environment, timeout=timeout)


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

    def in_directory(self, directory: Path) -> "Git":
        return Git(directory, self._variables, is_ours=self._is_ours)

    def with_settings(self, settings: Mapping[str, object]) -> "Git":
        variables: dict[str, object] = {"GIT_CONFIG_COUNT": len(settings)}
        for number, (key, value) in enumerate(settings.items()):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return self.with_variables(**variables)

    def borrowing(self, objects: Path) -> "Git":
        """Also reads the objects in another repository's folder."""
        # Without quotes, a colon would end the path.
        quoted = str(objects).replace("\\", "\\\\").replace('"', '\\"')
        return self.with_variables(GIT_ALTERNATE_OBJECT_DIRECTORIES=f'"{quoted}"')

    def run(
        self, *arguments: str, stdin: bytes = b"", timeout: float | None = None
    ) -> "subprocess.CompletedProcess[bytes]":
        """Blocks until git exits, with any code. Raises `GitKilled` if a signal ends it."""
        try:
            command, environment = _invocation(
                self.directory, arguments, arguments[0], self._variables, has_drivers=not self._is_ours
            )
            return _run_to_its_end(command, environment, stdin, timeout)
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

    def commit(self, name: str) -> str:
        """Returns the id of the commit that a name stands for, or "" if there is none."""
        return self.run("rev-parse", "-q", "--verify", f"{name}^{{commit}}").stdout.decode().strip()

    def current_branch(self) -> str:
        """Returns the name of the branch that is checked out, or "" if there is none."""
        return os.fsdecode(self.run("symbolic-ref", "-q", "HEAD").stdout).strip().removeprefix("refs/heads/")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.succeeds("merge-base", "--is-ancestor", older, newer)

    def filtered(self, paths: Collection[str]) -> set[str]:
        """Returns those paths whose attributes name a filter."""
        asked = os.fsencode("".join(f"{path}\0" for path in paths))
        words = os.fsdecode(
            self.output("check-attr", "-z", "--stdin", "filter", stdin=asked) if paths else b""
        ).split("\0")
        return {
            path
            for path, name in zip(words[::3], words[2::3], strict=False)
            if name not in ("unspecified", "unset")
        }

    def free_branch(self, name: str) -> str:
        """Returns the name, with a number after it if a branch has it already."""
        names = (f"{name}-{number}" if number > 1 else name for number in count(1))
        return next(each for each in names if not self.commit(f"refs/heads/{each}"))


def _run_to_its_end(
    command: list[str], environment: Mapping[str, str], stdin: bytes = b"", timeout: float | None = None
) -> "subprocess.CompletedProcess[bytes]":
    """Runs git in a session of its own, where Ctrl-C in the terminal does not reach it."""
    done = subprocess.run(
        command, input=stdin, capture_output=True, env=environment, timeout=timeout, start_new_session=True
    )
    if done.returncode < 0:
        raise GitKilled(f"git was killed by signal {-done.returncode}, perhaps for lack of memory; try again")
    return done


def _invocation(
    directory: Path,
    arguments: tuple[str, ...],
    subcommand: str,
    variables: Mapping[str, str],
    *,
    has_drivers: bool = True,
) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment with which to run git."""
    avoiding = writable_projects(directory)
    if not (program := find_program("git", avoiding)):
        raise FileNotFoundError(errno.ENOENT, "git is not on the PATH")
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    git = [program, "-C", str(directory), "--no-pager", "--no-optional-locks", *settings]
    environment = _environment(program, avoiding) | dict(variables)
    if has_drivers and subcommand not in _USES_NO_DRIVER:
        git += _without_drivers(git, environment)
    after = arguments.index(subcommand) + 1 if subcommand else 0
    return [*git, *arguments[:after], *_OPTIONS.get(subcommand, ()), *arguments[after:]], environment


def _environment(program: str, avoiding: list[Path]) -> dict[str, str]:
    """Git gets no key, and looks for programs and libraries only where no sandboxed command can put one."""
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    if libraries := trusted_folders(os.environ.get("LD_LIBRARY_PATH", "").split(":"), avoiding):
        kept["LD_LIBRARY_PATH"] = ":".join(libraries)
    return kept | {"PATH": f"{os.path.dirname(program)}:{os.defpath}"} | _OWN_VARIABLES


def _without_drivers(git: list[str], environment: Mapping[str, str]) -> list[str]:
    """Returns the options that switch off each filter and merge driver. Git has no switch for all of them."""
    pattern = r"^(filter\..*\.(clean|smudge|process|required)|merge\..*\.driver)$"
    listed = _run_to_its_end([*git, "config", "-z", "--name-only", "--get-regexp", pattern], environment)
    # `-c` would misread a name that holds "=". A merge driver of `false` reports a conflict.
    return [
        f"--config-env={key}=AGENTCLI_{'FALSE' if key.startswith('merge.') else 'EMPTY'}"
        for key in os.fsdecode(listed.stdout).split("\0")[:-1]
    ]
