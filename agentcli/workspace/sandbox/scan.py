"""Walking a project for what its sandbox must cover: secret files, sockets, and what the user's rules forbid."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentcli.workspace.dependencies import holds_dependencies, is_cache
from agentcli.workspace.mounts import Access
from agentcli.workspace.secrets import looks_secret


class PathRules(NamedTuple):
    """The user's rules about paths. Each test takes a real, absolute path."""

    limit: Callable[[str], Access | None] | None = None  # HIDDEN or READ, for a path that a deny rule covers
    named: Sequence[Path] = ()  # the paths that deny rules spell out, wherever they are
    gives: Callable[[Path], bool] = lambda path: False  # an allow rule names this secret file


class Findings(NamedTuple):
    secrets: list[Path]  # by their names alone
    sockets: list[Path]
    denied: dict[Path, Access]
    git_directories: list[Path]


def scan(folders: Iterable[Path], rules: PathRules) -> Findings:
    """Follows no link, and passes over `.git`, dependencies and caches."""
    found, limit = Findings([], [], {}, []), rules.limit
    pending: list[tuple[str, Access | None]] = [(str(each), None) for each in folders]
    while pending:
        folder, inherited = pending.pop()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                access = limit(entry.path) if limit else None
                if access and access != inherited:
                    found.denied[Path(os.path.realpath(entry.path))] = access
                if access is Access.HIDDEN:
                    continue
                if entry.name == ".git":
                    found.git_directories.extend([Path(entry.path)] * entry.is_dir(follow_symlinks=False))
                elif entry.is_dir(follow_symlinks=False):
                    if not (holds_dependencies(path := Path(entry.path)) or is_cache(path)):
                        pending.append((entry.path, access))
                elif entry.is_file():
                    if looks_secret(entry.path):
                        found.secrets.append(Path(entry.path))
                elif not entry.is_symlink() and Path(entry.path).is_socket():
                    found.sockets.append(Path(entry.path))
    return found
