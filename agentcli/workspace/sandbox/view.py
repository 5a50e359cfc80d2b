"""What a thread's commands see: its worktree at the checkout's path, and private copies of the user's folders."""

import errno
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from agentcli.core.concurrency import in_thread
from agentcli.core.launch import ViewSpec
from agentcli.workspace.dependencies import is_environment
from agentcli.workspace.git import GitError
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox.layout import Layout
from agentcli.workspace.sandbox.lease import Grant, Lease, Request
from agentcli.workspace.sandbox.state import SandboxFolder
from agentcli.workspace.workspace import find_program
from agentcli.workspace.worktrees import Worktree

_LINGER = 5  # seconds for which the holder stays after a use, so that the next command need not start it
_MAX_LINKS = 40


class Holding:
    """This process's lease on the thread's holder. It is taken on use, and dropped when the thread is idle."""

    def __init__(self, folder: SandboxFolder, avoiding: Sequence[Path]) -> None:
        """It runs no program from the places in `avoiding`."""
        self.folder = folder
        on_linux = sys.platform == "linux"
        self.bwrap = find_program("bwrap", avoiding) if on_linux else None
        self.nsenter = find_program("nsenter", avoiding) if on_linux else None
        self._lease: Lease | None = None
        self._asked: set[str] = set()
        self._used_at = 0.0
        self._lock = threading.RLock()

    def grant(self, overlays: Iterable[Path] = ()) -> Grant:
        """Blocks until the holder runs, and has tried to mount these overlays. Raises `OSError` with the cause."""
        if sys.platform == "linux" and not (self.bwrap and self.nsenter):
            raise OSError(f"{'nsenter' if self.bwrap else 'bwrap'} is not on the PATH")
        with self._lock:
            wanted, old = self._asked.union(map(str, overlays)), self._lease
            if old is None or wanted != self._asked or old.is_lost():
                self._lease, self._asked = (
                    Lease(self.folder.path, self.bwrap, Request(overlays=[*wanted])),
                    wanted,
                )
                if old:
                    old.close()
                else:
                    self._release_in(_LINGER)
            self._used_at = time.monotonic()
            assert self._lease
            return self._lease.grant

    def can_overlay(self, folder: Path) -> bool:
        return str(folder) in self.grant([folder])["overlays"]

    def release(self) -> None:
        with self._lock:
            if self._lease:
                self._lease.close()
            self._lease, self._asked = None, set()

    def _release_in(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self._release_if_unused)
        timer.daemon = True
        timer.start()

    def _release_if_unused(self) -> None:
        with self._lock:
            if self._lease and (left := self._used_at + _LINGER - time.monotonic()) > 0:
                self._release_in(left)
            else:
                self.release()


class View:
    """The machine as it is, but for a worktree in its checkout's place. `Sandbox` narrows it.

    A path is either "seen", as a command spells it, or "real", as the file tools and the rules do. The two differ
    for the worktree, whose real path is in the data directory.
    """

    is_confined = False

    def __init__(
        self,
        directory: Path,
        holding: Holding,
        worktree: Worktree | None,
        shown: Sequence[Mount],
        *,
        is_mounted: bool,
    ) -> None:
        """`shown` is what lies outside the project. Unless it `is_mounted`, commands see real paths only."""
        self.directory = directory
        self.holding = holding
        self.worktree = worktree
        self.shown = shown
        self.is_mounted = is_mounted
        self._data = holding.folder.data

    @property
    def start(self) -> Path:
        """Where commands start. Docker's daemon sees real paths, so outside the sandbox that is the real one."""
        return self.seen_path(self.directory) if self._covers_own_files else self.directory

    def showing(self, shown: Sequence[Mount]) -> "View":
        return View(self.directory, self.holding, self.worktree, shown, is_mounted=self.is_mounted)

    def seen_path(self, real: Path) -> Path:
        if self.worktree and self.is_mounted and real.is_relative_to(self.worktree.path):
            return self.worktree.checkout / real.relative_to(self.worktree.path)
        return real

    def layout(self) -> Layout:
        if not (self.worktree and self.is_mounted):
            return Layout()
        mounts, checkout = self.worktree.mounts(is_confined=False), self.worktree.checkout
        inside = [] if self._covers_own_files else [each for each in mounts if checkout in each.path.parents]
        at_real_path = (Mount(self._real_path(each.path), each.access, each.real_path) for each in inside)
        # A `pip install -e .` must not point the user's own environment at the worktree.
        copies = (
            each for each in self.shown if each.access is Access.PRIVATE or is_environment(each.real_path)
        )
        return Layout([*copies, *mounts, *at_real_path])

    def spec(self) -> ViewSpec | None:
        """Describes the view as it is now, for one command. There is none if it can start as any other does."""
        if not (self.is_mounted or self.is_confined):
            return None
        self.holding.grant()
        return ViewSpec(
            folder=str(self.holding.folder.path),
            bwrap=self.holding.bwrap,
            nsenter=self.holding.nsenter,
            is_confined=self.is_confined,
            directory=str(self.start),
            mounts=[
                (str(each.path), each.access.value, str(each.real_path)) for each in self.layout().mounts
            ],
            scratch=[],
            links={},
            stand_ins=[],
            network=None,
            allows_unix_sockets=True,
        )

    def resolve(self, path: Path) -> Path:
        """Follows a path's links as a command would, and returns the real path of what it would find."""
        worktree, layout = self.worktree, self.layout()
        current, rest, links = Path("/"), list(path.parts[:0:-1]), 0
        while rest:
            name = rest.pop()
            current = current.parent if name == ".." else current / name
            if worktree and current == worktree.path and not self._covers_own_files:
                current = worktree.checkout
            with suppress(OSError):
                target = Path(os.readlink(self._locate(self._real_path(current), layout)))
                current, links = Path("/") if target.is_absolute() else current.parent, links + 1
                rest += [part for part in reversed(target.parts) if part != target.anchor]
            if links > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        return self._real_path(current)

    def locate(self, real: Path) -> Path:
        """Returns where this process can open a real path. A private copy exists only in the holder's mounts."""
        return self._locate(real, self.layout())

    @asynccontextmanager
    async def call(self, warn: Callable[[str], object]) -> AsyncIterator[None]:
        """Surrounds a call that can change files."""
        await self.sync_git(warn)
        yield
        await self.sync_git(warn)

    async def sync_git(self, warn: Callable[[str], object]) -> None:
        """Brings the sandbox's commits to the thread's branch, and the user's to the sandbox."""
        if self.worktree and self.is_mounted:
            try:
                await in_thread(self.worktree.sync_git)
            except GitError as error:
                warn(str(error))

    async def prepare_check(self, warn: Callable[[str], object]) -> None:
        """Makes sure that a check finds the thread's own commits, and no build product of the checkout's."""
        await self.sync_git(warn)
        if self.worktree and self.is_mounted:
            await in_thread(self.worktree.outdate_builds)

    def remove_emptied(self) -> list[str]:
        """Removes and names the worktree's overlays that a command has emptied. No command can, as they are mounted."""
        worktree, removed = self.worktree, list[str]()
        if worktree and self.is_mounted:
            for path in worktree.overlays():
                with suppress(OSError):
                    if not os.listdir(self.locate(worktree.path / path)):
                        worktree.remove_overlay(path)
                        removed.append(path)
        return removed

    def rest(self) -> None:
        """Lets the holder go, unless a job still needs it."""
        self.holding.release()

    @property
    def _covers_own_files(self) -> bool:
        """Whether the data directory, with the worktree, is inside the checkout."""
        return bool(self.worktree and self._data.is_relative_to(self.worktree.checkout))

    def _real_path(self, seen: Path) -> Path:
        if (
            self.worktree
            and seen.is_relative_to(self.worktree.checkout)
            and not seen.is_relative_to(self._data)
        ):
            return self.worktree.path / seen.relative_to(self.worktree.checkout)
        return seen

    def _locate(self, real: Path, layout: Layout) -> Path:
        mount = layout.at(seen := self.seen_path(real))
        if not (mount and self.is_mounted and mount.access is not Access.HIDDEN):
            return real
        if mount.access is Access.PRIVATE:
            grant = self.holding.grant([mount.real_path])
            if not (merged := grant["overlays"].get(str(mount.real_path))):
                raise OSError(errno.EIO, f"no private copy of {mount.real_path} can be mounted")
            return Path(f"/proc/{grant['pid']}/root{merged}", seen.relative_to(mount.path))
        is_users = (
            self.worktree and mount.real_path == mount.path and real != seen
        )  # a large file, shown read-only
        return seen if is_users else real
