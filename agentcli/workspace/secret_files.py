"""Which files hold the user's keys, and so never go to the model unasked."""

import os
import re
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from agentcli.config.paths import config_path, data_directory
from agentcli.core.errors import UsageError
from agentcli.core.files import has_git, project_of
from agentcli.core.text import read_bytes
from agentcli.workspace.dependencies import holds_dependencies, is_cache
from agentcli.workspace.file_versions import split_paths
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.ignored_files import INCLUDE_FILE, included
from agentcli.workspace.secrets import key_places, looks_secret, without_secrets
from agentcli.workspace.workspace import Workspace

# These are read for many reasons, so they are secret only while they hold a key.
_SETTINGS = re.compile(
    r"/(\.git/(modules/.+/)?config|\.(bashrc|bash_profile|profile|zshrc|zshenv|zprofile|gitconfig)|config\.fish)$"
)
_MAX_SETTINGS = 1 << 20
_PROCESS_ENVIRONMENT = re.compile(r"/proc/\d+/(task/\d+/)?environ")


class SecretFiles:
    """The secret files as one workspace sees them. Every path is a resolved one."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._made_at = time.time()
        self._committed: dict[Path, set[Path]] = {}

    def __contains__(self, path: Path) -> bool:
        sandbox, text = self._workspace.sandbox, str(path)
        if self.is_withheld(path):
            return True
        if _SETTINGS.search(text) or text == self._config:
            return _holds_key(path)
        if self._is_in_worktree(path) or (sandbox and (sandbox.shows(path) or sandbox.may_write(path))):
            return False  # commands get it too
        if f"{text.lower()}/".startswith(self._places) or _PROCESS_ENVIRONMENT.fullmatch(text):
            return True
        return self.has_secret_name(path)

    def is_withheld(self, path: Path) -> bool:
        """Tells whether it is a secret of the project's, which the worktree or the sandbox was not given."""
        worktree, sandbox = self._workspace.worktree, self._workspace.sandbox
        if sandbox and sandbox.withholds(path):
            return True
        if not (worktree and (original := self.original(path)).is_relative_to(worktree.checkout)):
            return False
        is_hidden = sandbox and sandbox.is_private(original)
        return not (is_hidden or self._is_in_worktree(original)) and self.has_secret_name(original)

    def original(self, path: Path) -> Path:
        """Returns the checkout's file for a secret that the worktree lacks, and any other path as it is."""
        if (worktree := self._workspace.worktree) and self._is_in_worktree(path) and looks_secret(path):
            original = worktree.checkout / path.relative_to(worktree.path)
            if not os.path.lexists(path) and original.is_file() and self.has_secret_name(original):
                return original
        return path

    def has_secret_name(self, path: Path) -> bool:
        """Goes by the name, unless the file is committed, comes with a dependency or is in .worktreeinclude."""
        if not looks_secret(path) or self._is_in_worktree(path):
            return False
        if has_git(top := project_of(path.parent)):
            if top not in self._committed:
                self._committed[top] = committed_files(top)
            if path in self._committed[top]:
                return False
        project = self._workspace.project
        if not path.is_relative_to(project):
            return True
        # A cache in the home directory may hold a login, and a checkout in `vendor` may be the user's own.
        between = [each for each in path.parents if project in each.parents]
        if not Path.home().is_relative_to(project) and any(
            holds_dependencies(each) or is_cache(each) for each in between
        ):
            return False
        return not self._is_included(project, path)

    def refresh(self) -> None:
        """Forgets what git has said."""
        self._committed = {}

    def _is_included(self, project: Path, path: Path) -> bool:
        with suppress(OSError, GitError):
            if (project / INCLUDE_FILE).stat().st_ctime < self._made_at:  # else the agent may have written it
                return bool(included(project, [str(path.relative_to(project))]))
        return False

    def _is_in_worktree(self, path: Path) -> bool:
        return bool((worktree := self._workspace.worktree) and path.is_relative_to(worktree.path))

    @cached_property
    def _config(self) -> str:
        return os.path.realpath(config_path())

    @cached_property
    def _places(self) -> tuple[str, ...]:
        # The data directory holds logins, and conversations that were had with other providers.
        places = [*map(os.path.expanduser, key_places()), str(data_directory())]
        return tuple(f"{os.path.realpath(each).lower()}/" for each in places)


def committed_files(top: Path) -> set[Path]:
    """Lists the files with a secret's name that are as HEAD has them, or nothing if git cannot say."""
    with suppress(GitError, OSError):
        git = Git(top)
        listed = (each.split("\t", 1) for each in split_paths(git.output("ls-tree", "-r", "-z", "HEAD")))
        blobs = {path: about.split()[2] for about, path in listed if looks_secret(f"{top}/{path}")}
        # `git status` would not do: people hide the real keys in a tracked file with --skip-worktree.
        tracked = blobs.keys() & split_paths(git.output("ls-files", "-z")) if blobs else set()
        if paths := [each for each in tracked if (top / each).is_file()]:
            hashes = git.text("hash-object", "--", *paths).split()
            return {top / path for path, now in zip(paths, hashes, strict=True) if blobs[path] == now}
    return set()


def _holds_key(path: Path) -> bool:
    with suppress(UsageError):
        if path.is_file():
            text = (data := read_bytes(path, _MAX_SETTINGS)).decode(errors="replace")
            return len(data) > _MAX_SETTINGS or without_secrets(text).split() != text.split()
    return False
