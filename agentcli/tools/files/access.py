"""Which files the built-in tools may touch, and opening them so that no link can redirect a call."""

import errno
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from agentcli.config.paths import data_directory
from agentcli.core.errors import ToolError
from agentcli.core.files import entered
from agentcli.core.messages import Json
from agentcli.tools.rules import paths, patterns, read_denial
from agentcli.tools.rules.saved import SavedRules
from agentcli.tools.setup import ToolSetup
from agentcli.workspace.secret_files import SecretFiles


class FileAccess:
    """What one tool may read, and the path on which each of its calls was judged."""

    def __init__(self, setup: ToolSetup, *, only_reads: bool = True) -> None:
        self.workspace = setup.workspace
        self._secrets = SecretFiles(setup.workspace)
        self._only_reads = only_reads
        self._allow = setup.settings.allow
        self._thread = setup.thread
        self._readable = setup.readable
        self._is_denied = read_denial(setup.settings.deny, setup.workspace)
        # By the identity of a call's arguments. They are held too, so that their id is not reused.
        self._judged: dict[int, tuple[Json, Path]] = {}

    def resolve(self, args: Json, name: str) -> Path:
        """Resolves a call's path. It does so only once, so the path that was allowed is the one that is used."""
        if id(args) not in self._judged:
            self._secrets.refresh()
            with explained(name):
                path = self.workspace.path(name)
                self._judged[id(args)] = args, self._secrets.original(path) if self._only_reads else path
        return self._judged[id(args)][1]

    @contextmanager
    def using(self, args: Json, name: str) -> Iterator[Path]:
        """Gives a running call its path. The path is kept if the call fails, because it may be retried."""
        yield self.resolve(args, name)
        self._judged.pop(id(args), None)

    def must_ask_to_read(self, path: Path) -> bool:
        """Tells whether reading a path needs approval. Raises `ToolError` if it may not be read at all."""
        self.require_readable(path)
        sandbox = self.workspace.sandbox
        is_inside = path.is_relative_to(self.workspace.directory) or (sandbox and sandbox.may_write(path))
        return not (is_inside or self._is_own_log(path) or any(map(path.is_relative_to, self._readable())))

    def is_secret(self, args: Json) -> bool:
        """Tells whether a call's `path` is a file that exists and may hold keys, or a link with such a name."""
        path = self.resolve(args, name := args["path"])
        with explained(name):
            if not os.path.isfile(self.workspace.locate(path)) or self._is_own_log(path):
                return False
            link = self.workspace.path(os.path.dirname(name)) / os.path.basename(name)
            is_link = link != path and os.path.islink(link)
            return path in self._secrets or (is_link and self._secrets.has_secret_name(link))

    def unsearchable(self) -> Callable[[Path], bool]:
        """Returns a test of whether a file is secret, and is named by none of the user's rules."""
        root, workspace = self._thread.root if self._thread else data_directory(), self.workspace
        allow = [*self._allow, *SavedRules(root, workspace.project).read_for(workspace.directory)]
        is_given = paths.naming(patterns(allow, "read"), workspace)
        return lambda path: path in self._secrets and not (is_given(path) or self._is_own_log(path))

    def require_readable(self, path: Path) -> None:
        if reason := self.refusal(path):
            raise ToolError(f"{self.name_of(path)} may not be read: {reason}")

    def refusal(self, path: Path) -> str | None:
        """Says why a resolved path may not be read, if that is so."""
        if self._is_denied(path):
            return "a deny rule covers it"
        sandbox = self.workspace.sandbox
        if (
            sandbox
            and sandbox.hides(path)
            and not (self._is_own_log(path) or self._secrets.is_withheld(path))
        ):
            return "the sandbox hides it"
        return None

    def name_of(self, path: Path) -> str:
        """Spells a path relative to the working directory if it is inside, and otherwise in full."""
        directory = self.workspace.directory
        return str(path.relative_to(directory) if path.is_relative_to(directory) else path)

    @cached_property
    def _jobs(self) -> Path | None:
        return Path(os.path.realpath(self._thread.root / "jobs")) if self._thread else None

    def _is_own_log(self, path: Path) -> bool:
        if self._thread and path.name in ("log", "result") and path.parent.parent == self._jobs:
            with suppress(OSError, ValueError, LookupError, TypeError):
                job = json.loads(path.with_name("job.json").read_bytes())
                return bool(job["thread_id"] == self._thread.id)
        return False


def open_file(path: Path, flags: int = os.O_RDONLY) -> BinaryIO:
    """Opens a regular file by its resolved path, following no link. `O_CREAT` also makes its folders."""
    with entered(path.parent, create=bool(flags & os.O_CREAT)) as folder:
        with suppress(FileNotFoundError):
            mode = os.stat(path.name or ".", dir_fd=folder, follow_symlinks=False).st_mode
            if stat.S_ISDIR(mode):
                raise OSError(errno.EISDIR, "it is a directory; list it with glob")
            if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):  # opening a device can itself have effects
                raise OSError(errno.EINVAL, "it is not a regular file")
        return open_in(folder, path.name, flags)


def open_in(folder: int, name: str, flags: int = os.O_RDONLY) -> BinaryIO:
    # With O_NONBLOCK, a FIFO that has just taken the file's place cannot block for ever.
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder)
    return open(descriptor, "rb")


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns a failure to use a file into a `ToolError` that names it."""
    try:
        yield
    except OSError as error:
        cause = {
            errno.ELOOP: "it is a link that loops, or that appeared after the call was allowed",
            errno.ENOTDIR: "a part of the path is not a directory, or became a link after the call was allowed",
        }.get(error.errno or 0, error.strerror)
        raise ToolError(f"{name}: {cause}") from None
    except ValueError:
        raise ToolError(f"{name!r} is not a valid path") from None
