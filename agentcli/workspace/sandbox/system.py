"""The parts of the machine that every sandbox shows, and the user's sockets, which it must not."""

import os
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox.layout import resolved
from agentcli.workspace.sandbox.shown import entries

_LINUX = """/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /sys /opt /snap /nix/store /nix/var/nix/profiles
    /gnu/store /run/current-system /var/lib/dpkg /var/lib/rpm /var/lib/ca-certificates"""
_MACOS = """/System /Library /usr /bin /sbin /opt /Applications /nix/store /private/etc /private/var/db
    /private/var/select"""
_FOLDERS = [Path(each) for each in (_MACOS if sys.platform == "darwin" else _LINUX).split()]
_SHARED = Path("/opt")  # it holds programs on some machines, and people's projects on others
_SPELLED_BY = ("HOME", "PWD", "VIRTUAL_ENV", "CONDA_PREFIX", "PATH")
_MAX_ENTRIES = 300


def system_mounts(project: Path, *, has_network: bool) -> list[Mount]:
    is_shared = any(each.is_relative_to(_SHARED) for each in (project, resolved("~")))
    folders = [each for each in _FOLDERS if os.path.isdir(each) and not (each == _SHARED and is_shared)]
    shown = {resolved(each) for each in [*folders, *[Path("/etc/resolv.conf")] * has_network]}
    return [Mount(each, Access.READ) for each in shown if shown.isdisjoint(each.parents)]


def usual_links(project: Path) -> dict[str, str]:
    """Finds the links through which the system, the environment and a project's builds spell their paths."""
    named = (each for name in _SPELLED_BY for each in os.environ.get(name, "").split(os.pathsep))
    paths = {*_FOLDERS, *map(Path, filter(os.path.isabs, named)), *_links_to(project)}
    links = filter(os.path.islink, {each for path in paths for each in (path, *path.parents)})
    return {str(resolved(link.parent) / link.name): str(resolved(link)) for link in links}


def _links_to(project: Path) -> Iterator[Path]:
    """Yields the links to a project, or to a folder above or in it, that are near the home, the root or itself.

    An environment or a build folder keeps the spelling under which it was made, which need not be today's.
    """
    home = resolved("~")
    below_home = [each.path for each in entries(str(home), _MAX_ENTRIES) if not each.name.startswith(".")]
    for folder in {*map(str, [home, *project.parents]), *filter(_is_plain_folder, below_home)}:
        for link in (each.path for each in entries(folder, _MAX_ENTRIES) if each.is_symlink()):
            target = resolved(link)
            if target != target.parent and (project.is_relative_to(target) or target.is_relative_to(project)):
                yield Path(link)


def _is_plain_folder(path: str) -> bool:
    """Listing a mounted share could take long, and on macOS a personal folder makes the system ask."""
    return sys.platform == "linux" and not (os.path.islink(path) or os.path.ismount(path))


def listed_sockets(table: str = "/proc/net/unix") -> set[Path]:
    """The paths, perhaps relative, at which the processes of one network namespace have bound Unix sockets."""
    with suppress(OSError), open(table, "rb") as file:
        rows = (line.split(None, 7) for line in file.read().splitlines()[1:])
        return set(map(Path, {os.fsdecode(row[7]) for row in rows if row[7:] and row[7][:1] != b"@"}))
    return set()


def live_sockets(paths: Iterable[Path]) -> Iterator[Path]:
    """Keeps the sockets that a process still has open. A probe of another type never gets as far as connecting."""
    for path in paths:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            descriptor = os.open(path, getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW)
            try:
                probe.connect(f"/proc/self/fd/{descriptor}")  # its own path may be too long
            except ConnectionRefusedError:
                continue
            except OSError:
                pass
            finally:
                os.close(descriptor)
            yield path
