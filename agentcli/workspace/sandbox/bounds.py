"""Which paths a sandboxed command may write, may only read, and cannot see."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Self

import platformdirs

from agentcli.config import paths
from agentcli.config.sandbox import SandboxConfig
from agentcli.core.errors import UsageError
from agentcli.core.files import has_git, make_directory, project_of
from agentcli.workspace.sandbox.keys import key_places

_SUBMODULE_PATH = re.compile(rb'^[ \t]*path[ \t]*=[ \t]*"?([^"\r\n\0]*[^"\s\0])', re.MULTILINE)
_PACKAGE = Path(__file__).parents[2]
_SMALL_FILE = 1 << 16
_FOLDS_CASE = sys.platform == "darwin"


class Access(Enum):
    HIDDEN = "hidden"
    READ = "read"
    WRITE = "write"


@dataclass(frozen=True)
class Bounds:
    """Rules for resolved paths. The nearest rule above a path decides, and a path with none may be read."""

    directory: Path
    rules: dict[Path, Access] = field(default_factory=dict)
    # The same rules for looking up, which is many times quicker with a path's parts than with its parents.
    _by_parts: dict[tuple[str, ...], Access] = field(default_factory=dict)

    @classmethod
    def of(
        cls, directory: Path, config: SandboxConfig, config_path: Path, data: Path, temporary: Path | None
    ) -> Self:
        """Makes the bounds of a workspace. Raises `UsageError` where they would protect too little."""
        if _resolved("~").is_relative_to(directory):
            raise UsageError(
                f"--auto is refused in {directory}, where it could change all of your files; "
                "start it in a project's folder"
            )
        own_config = paths.default_config_directory()
        # Besides this run's config and data, those that another run would use.
        own_data = [data, paths.data_directory(), platformdirs.user_data_path("agentcli")]
        own = [config_path, paths.config_path(), own_config / "config.toml", *own_data]
        private = [_resolved(path) for path in (*map(Path, key_places()), *own)]
        bounds = cls(directory)
        for path in private:
            bounds._set(path, Access.HIDDEN)
        if (project := project_of(directory)).parent == _resolved(data) / "worktrees":
            bounds._set(project, Access.READ)
        elif place := next(filter(directory.is_relative_to, private), None):
            raise UsageError(f"--auto is refused in {place}, which the sandbox hides")
        for path in filter(None, [directory, temporary, *map(_writable, config.writable)]):
            bounds._set(path, Access.WRITE)
        bounds._protect_code(own_config)
        for path in own:
            bounds._refuse_replaceable_link(path)
        for path in (*own, *(directory / os.path.expanduser(each) for each in config.hidden)):
            bounds._set(_resolved(path), Access.HIDDEN)
        if bounds.access(directory) is not Access.WRITE:
            raise UsageError(f"--auto is refused in {directory}, which the sandbox protects")
        for path in (own_config, *own_data):  # only what exists can be protected by a mount
            if bounds.access(_resolved(path).parent) is Access.WRITE:
                make_directory(path)
        return bounds

    @property
    def writable(self) -> list[Path]:
        return [path for path, access in self.rules.items() if access is Access.WRITE]

    def access(self, path: Path) -> Access:
        parts = _parts(path)
        nearest_first = (parts[:length] for length in range(len(parts), 0, -1))
        return next(filter(None, map(self._by_parts.get, nearest_first)), Access.READ)

    def outermost_first(self) -> list[tuple[Path, Access]]:
        """Lists the rules in an order in which later ones win.

        A folder that leads to a rule from a writable one gets a rule too. Backends keep each path that has a rule
        from being renamed, which would let a command put something else in the place of a protected file.
        """
        rules = dict(self._changes_of_access)
        for path, folders in self._writable_folders_above.items():
            if folders and os.path.exists(path):
                rules |= dict.fromkeys(folders, Access.WRITE)
        return sorted(rules.items(), key=lambda rule: (len(rule[0].parts), rule[0].parts))

    @cached_property
    def _changes_of_access(self) -> dict[Path, Access]:
        """The rules that differ from their surroundings. Every command needs them, and no rule changes after `of`."""
        return {path: access for path, access in self.rules.items() if access != self.access(path.parent)}

    @cached_property
    def _writable_folders_above(self) -> dict[Path, list[Path]]:
        above = {path: list(path.parents) for path in self._changes_of_access}
        writable = {each for each in set().union(*above.values()) if self.access(each) is Access.WRITE}
        return {path: [each for each in folders if each in writable] for path, folders in above.items()}

    def _set(self, path: Path, access: Access) -> None:
        self.rules[path] = self._by_parts[_parts(path)] = access

    def _protect_code(self, own_config: Path) -> None:
        """Makes read-only the places from which git or agentcli would run code outside the sandbox."""
        for path in map(_resolved, (sys.prefix, str(_PACKAGE))):
            if self.access(path) is Access.WRITE and path not in self.rules:  # `writable` may name it
                self._set(path, Access.READ)
        repositories = {self.directory, *_repositories(self.directory)}
        for path in (own_config, *(each for folder in repositories for each in git_paths(folder))):
            self._refuse_replaceable_link(path)
            if self.access(path := _resolved(path)) is Access.WRITE:
                self._set(path, Access.READ)

    def _refuse_replaceable_link(self, path: Path) -> None:
        for link in filter(os.path.islink, (path, *path.parents)):
            if self.access(_resolved(link.parent)) is Access.WRITE:
                raise UsageError(
                    f"--auto cannot protect {path}: a command could replace the symbolic link {link}. "
                    "Put the real file or folder in its place"
                )


def git_paths(folder: Path) -> Iterator[Path]:
    """Yields a folder's `.git` and, if that is a file as in a worktree, the folders that it leads to."""
    yield folder / ".git"
    if (pointer := _head(folder / ".git")).startswith(b"gitdir: "):
        yield (own := folder / os.fsdecode(pointer.removeprefix(b"gitdir: ")))
        if common := _head(own / "commondir"):
            yield own / os.fsdecode(common)


def _repositories(directory: Path) -> Iterator[Path]:
    """Yields the checkouts directly inside a folder, and submodules. A walk of the whole tree would be too slow."""
    with suppress(OSError), os.scandir(directory) as entries:
        folders = [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
        yield from filter(has_git, folders)
    parents = [directory]
    for parent in parents:
        for name in _SUBMODULE_PATH.findall(_head(parent / ".gitmodules")):
            folder = _resolved(parent / os.fsdecode(name))
            if parent in folder.parents and folder not in parents and has_git(folder):
                parents.append(folder)
    yield from parents


def _head(path: Path) -> bytes:
    """Returns the start of a regular file, up to any NUL, or nothing if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_SMALL_FILE).partition(b"\0")[0].strip()
    return b""


def _parts(path: Path) -> tuple[str, ...]:
    return tuple(map(str.casefold, path.parts)) if _FOLDS_CASE else path.parts


def _writable(name: str) -> Path:
    """Resolves a path of `[sandbox] writable`, and creates the folder, as no command inside could."""
    path = _resolved(name)
    if path == path.parent:
        raise UsageError("sandbox.writable: with / there would be no sandbox; use -y in place of --auto")
    try:
        if not path.exists():
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"sandbox.writable: cannot create {path}: {error.strerror}") from None
    return path


def _resolved(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
