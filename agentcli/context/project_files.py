"""Reads the files that go to the model unasked. A checkout is not trusted, so its links may not lead out of it."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from agentcli.core.errors import UsageError
from agentcli.core.files import has_git, names_in, project_of
from agentcli.core.text import decode
from agentcli.tools.rules import read_denial
from agentcli.workspace.secret_files import SecretFiles
from agentcli.workspace.workspace import Workspace

_MAX_FOLDERS = 200


@dataclass(frozen=True)
class ProjectFiles:
    workspace: Workspace
    deny: Sequence[str]
    warn: Callable[[str], None]

    @property
    def root(self) -> Path:
        """The root of the checkout in which the run works, which may be a worktree."""
        return project_of(self.workspace.directory)

    def folders_down_to(self, folder: Path) -> list[Path]:
        """Lists the folders from the root down to this one. Outside the project there are none."""
        root = self.root
        if not folder.is_relative_to(root):
            return []
        return list(accumulate(folder.parts[len(root.parts) :], Path.joinpath, initial=root))

    def resolve(self, path: Path, folder: Path | None, *, is_import: bool = False) -> Path:
        """Follows a file's links, and raises `UsageError` unless it may be sent.

        `folder` is the project's folder that offers the file. It is None for the user's own, which may link anywhere.
        """
        target = Path(os.path.realpath(path))
        if is_import or (folder and target != path):
            leads = "is imported from" if target == path else "links to"
            if folder and not target.is_relative_to(self._boundary(folder)):
                raise UsageError(f"{path} {leads} a place outside the project")
            if ".git" in map(str.lower, target.parts) or target in SecretFiles(self.workspace):
                raise UsageError(f"{path} {leads} a file that may hold keys")
        sandbox = self.workspace.sandbox
        if self._is_denied(path) or self._is_denied(target) or (folder and sandbox and sandbox.hides(target)):
            raise UsageError(f"{path} is covered by a deny rule, or hidden by the sandbox")
        if not os.path.isfile(target):  # reading a FIFO would never end
            raise UsageError(f"{path} is not a file")
        return target

    def is_withheld(self, path: Path) -> bool:
        """Tells whether the text of a project's file, which may since have been deleted, is kept from the model."""
        sandbox = self.workspace.sandbox
        return (
            self._is_denied(path)
            or bool(sandbox and sandbox.hides(path))
            or path in SecretFiles(self.workspace)
        )

    def text(self, data: bytes, path: Path) -> str:
        """Decodes a file. One stray byte must not cost the model all of its instructions."""
        if b"\0" in data:
            raise UsageError(f"{path} is not UTF-8 text; save or convert it as UTF-8")
        text = decode(data, str(path), errors="replace")
        if text.count("\ufffd") > data.count("\ufffd".encode()):
            self.warn(f"{path} has bytes that are not UTF-8, which were replaced; save it as UTF-8")
        return text

    def _boundary(self, folder: Path) -> Path:
        """The nearest checkout. The home directory is never one, though it may be a repository of dotfiles."""
        nearest = project_of(folder)
        boundary = nearest if has_git(nearest) else self.root
        return folder if home().is_relative_to(boundary) else boundary

    def _is_denied(self, path: Path) -> bool:
        return bool(self.deny) and read_denial(self.deny, self.workspace)(path)


def markdown_files(folder: Path) -> list[Path]:
    """Lists the Markdown files below a folder. Links are followed, but only so far, as they may loop or lead to /."""
    found, folders, visited = [], [folder], set[str]()
    for each in folders:  # this also visits what it appends
        if len(visited) < _MAX_FOLDERS and (real := os.path.realpath(each)) not in visited:
            visited.add(real)
            with suppress(OSError):
                for path in (each / name for name in sorted(names_in(each))):
                    if os.path.isdir(path):
                        folders.append(path)
                    elif path.suffix == ".md":
                        found.append(path)
    return found


def home() -> Path:
    return Path(os.path.realpath(os.path.expanduser("~")))
