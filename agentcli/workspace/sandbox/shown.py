"""Turns the places that tools need into few mounts, which show nothing wide, secret or personal."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePath

import platformdirs

from agentcli.config import paths
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.secrets import key_places, looks_secret, without_secrets

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /sys /nix/store"
_WIDE = """
    ~ ~/.local/share ~/.local/state ~/.config ~/.var/app ~/snap ~/Library/Containers ~/Documents ~/Downloads
    ~/Desktop /home /Users /mnt /media /Volumes /srv /run/user /var/tmp /var/lib /tmp /dev/shm /proc
"""
_WIDE_VARIABLES = ("TMPDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR")
# Folders of an installation that are large, and in which nobody keeps a key.
_NOT_SEARCHED = {
    "bin",
    "shims",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    "node_modules",
    "conda-meta",
    ".git",
}
_SETTINGS = ("config", "config.toml", "pip.conf", ".condarc", "etc/npmrc", ".git/config")
_TOKEN_FILE = re.compile(
    r"\.?((access|auth|api|refresh)[_-]?token|token)(\.\w{3,4})?|tokens?|cookies(\.\w+)?"
)
_CODE = (".py", ".js", ".ts", ".go", ".rs", ".rb", ".c", ".h")
_SUBFOLDER_LIMIT = 200
_MAX_LINKS = 40
_SMALL_FILE = 1 << 16

# Is given folders, and returns those of them that can have an overlay.
Overlaid = Callable[[list[Path]], Iterable[Path | str]]


class Shown:
    """Collects what commands see besides the system and the project. Paths are strings, as `Path` is too slow."""

    def __init__(self, project: Path) -> None:
        self.project = os.path.realpath(project)
        home = os.path.realpath(os.path.expanduser("~"))
        self._system = _SYSTEM.split()
        if not is_within(home, "/opt") and not is_within(self.project, "/opt"):
            self._system.append("/opt")
        wide = [*_WIDE.split(), "~/Library/Application Support", *map(os.environ.get, _WIDE_VARIABLES)]
        self._wide = {self.project, *_existing(filter(None, wide))}
        own = [paths.config_path(), paths.default_config_directory(), paths.data_directory()]
        own.append(platformdirs.user_data_path("agentcli"))
        self._hidden = set(_existing([*key_places(), *map(str, own)]))
        self._access: dict[str, Access] = {}
        self._needed: set[str] = set()  # all but caches, which a tool can fill again
        self._spellings: list[tuple[str, str, str]] = []  # a link, a path through it, and the real path
        self._harmless: set[str] = set()

    def is_wide(self, real: str) -> bool:
        """Tells whether a folder holds the project, the home, or the files of many programs."""
        return any(is_within(place, real) for place in self._wide)

    def add(self, path: str, access: Access = Access.READ, *, is_vetted: bool = False) -> bool:
        """Shows a file or folder, and tells whether it did.

        A command may have made any link in the project, so what one leads to must be vetted by the caller.
        """
        if real := self._admit(path, access, is_vetted):
            self._needed.add(real)
        return bool(real)

    def add_cache(self, path: str) -> bool:
        return bool(self._admit(path, Access.PRIVATE, is_vetted=False))

    def make_private(self, path: str) -> None:
        """Lets commands write in a folder, if it is shown already and is not the system's."""
        real = os.path.realpath(path)
        if _is_within_any(real, self._needed) and not _is_within_any(real, self._system):
            self.add(path, Access.PRIVATE)

    def add_certificates(self, path: str) -> None:
        """Shows public certificates, whose names look like those of keys."""
        if self.add(path):
            self._harmless.add(os.path.realpath(path))

    def hide(self, path: str) -> None:
        self._hidden.update(_existing([path]))

    def mounts(self, overlaid: Overlaid) -> list[Mount]:
        """Lists the mounts, outermost first."""
        kept = self._outermost(overlaid)
        searched = (
            path for path in self._access if path not in self._harmless and _is_within_any(path, kept)
        )
        secret = {found for folder in searched for found in _secrets_near_top(folder)} - self._harmless
        hidden: list[str] = []
        for path in sorted(self._hidden | secret):
            if _is_within_any(path, kept) and not _is_within_any(path, hidden):
                hidden.append(path)
        kept = {path: access for path, access in kept.items() if not _is_within_any(path, hidden)}
        kept |= dict.fromkeys(hidden, Access.HIDDEN)
        mounts = [Mount(Path(path), access) for path, access in kept.items()]
        return sorted([*mounts, *self._other_spellings(kept)], key=lambda mount: mount.path.parts)

    def _admit(self, path: str, access: Access, is_vetted: bool) -> str | None:
        if not os.path.isabs(path) or not (os.path.isdir(path) or os.path.isfile(path)):
            return None
        real, spellings = _resolve(path)
        if is_within(real, self.project) or self.is_wide(real) or _is_within_any(real, self._hidden):
            return None
        if not is_vetted and any(is_within(link, self.project) for link, _ in spellings):
            return None
        if self._access.get(real) is not Access.PRIVATE:
            self._access[real] = access if os.path.isdir(real) else Access.READ
        self._spellings += ((link, spelled, real) for link, spelled in spellings)
        return real

    def _outermost(self, overlaid: Overlaid) -> dict[str, Access]:
        """Drops what another mount covers. With no overlay, a cache is left out and all else is read-only."""
        while True:
            kept: dict[str, Access] = {}
            for path, access in sorted(self._access.items()):
                around = self._around(path, kept)
                if around is None or (around, access) == (Access.READ, Access.PRIVATE):
                    kept[path] = access
            private = [path for path, access in kept.items() if access is Access.PRIVATE]
            if not (failed := set(private).difference(map(str, overlaid(list(map(Path, private)))))):
                return kept
            for path in failed:
                del self._access[path]
            self._access |= dict.fromkeys(failed & self._needed, Access.READ)

    def _around(self, path: str, kept: dict[str, Access]) -> Access | None:
        if nearest := max((folder for folder in kept if is_within(path, folder)), key=len, default=None):
            return kept[nearest]
        return Access.READ if _is_within_any(path, self._system) else None

    def _other_spellings(self, kept: dict[str, Access]) -> Iterator[Mount]:
        """Shows a place again, with all that is mounted in it, behind each link that commands do not see."""
        done = [self.project]
        for link, spelled, real in sorted(self._spellings, key=lambda spelling: spelling[1]):
            access = self._around(real, kept)
            if access in (None, Access.HIDDEN) or self._around(link, kept) or _is_within_any(spelled, done):
                continue
            if os.path.realpath(spelled) != real:  # a `..` came after the link
                continue
            done.append(spelled)
            inside = {path: each for path, each in kept.items() if is_within(path, real)}
            for path, each in ({real: access or Access.READ} | inside).items():
                yield Mount(Path(spelled + path.removeprefix(real)), each, Path(path))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _resolve(path: str) -> tuple[str, list[tuple[str, str]]]:
    """Returns an absolute path's real path and, for each link on the way, the link and the path as spelled there."""
    real, spellings = "", list[tuple[str, str]]()
    parts = path.split("/")
    while parts and len(spellings) < _MAX_LINKS:
        part = parts.pop(0)
        if part == "..":
            real = real.rpartition("/")[0]
        elif part in ("", "."):
            continue
        elif os.path.islink(link := f"{real}/{part}"):
            spellings.append((link, os.path.normpath("/".join([link, *parts]))))
            parts[:0] = (target := os.readlink(link)).split("/")
            real = "" if target.startswith("/") else real
        else:
            real = link
    return real or "/", spellings


def entries(folder: str, limit: int | None = None) -> list[os.DirEntry[str]]:
    """Lists a folder. One that cannot be read is empty."""
    try:
        with os.scandir(folder) as found:
            return list(islice(found, limit))
    except (OSError, ValueError):
        return []


def head(path: str, size: int = _SMALL_FILE) -> str:
    """Returns the start of a regular file, up to any NUL, or nothing if it cannot be read."""
    try:
        if not os.path.isfile(path):
            return ""
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read(size).partition(b"\0")[0]).removeprefix("\ufeff")
    except OSError:
        return ""


def _is_within_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)


def _existing(places: Iterable[str]) -> Iterator[str]:
    return map(os.path.realpath, filter(os.path.exists, map(os.path.expanduser, places)))


def _secrets_near_top(folder: str) -> Iterator[str]:
    """Yields the secret files and the sockets in a folder and in its subfolders."""
    top = [] if os.path.basename(folder) in ("node_modules", "shims") else entries(folder)
    subfolders = (
        each for each in top if each.is_dir(follow_symlinks=False) and each.name not in _NOT_SEARCHED
    )
    holds_programs = os.path.basename(folder) == "bin"
    for entry in (*top, *(each for sub in subfolders for each in entries(sub.path, _SUBFOLDER_LIMIT))):
        name = entry.name
        if entry.is_symlink():
            continue
        if entry.is_dir():
            is_secret = name.startswith(".") and name != ".env" and looks_secret(PurePath(name))
        elif not entry.is_file():
            is_secret = True
        elif looks_secret(PurePath(name)) or (_TOKEN_FILE.fullmatch(name) and not name.endswith(_CODE)):
            is_secret = not (holds_programs and "." not in name and os.access(entry.path, os.X_OK))
        else:
            is_secret = False
        if is_secret:
            yield entry.path
    names = {entry.name for entry in top}
    for path in (f"{folder}/{name}" for name in _SETTINGS if name.partition("/")[0] in names):
        if (text := head(path)) != without_secrets(text) and not text.startswith("#!"):
            yield os.path.realpath(path)
