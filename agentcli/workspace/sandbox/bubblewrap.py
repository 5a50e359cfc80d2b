"""Bubblewrap's options for one command on Linux.

Two usual ones are left out. `--die-with-parent` would kill a command's children as soon as its shell exits: a server
started with `&`, or a script in the middle of its TERM trap. `--new-session` guards a terminal, and our commands start
in a session that has none. So a sandboxed job is found and stopped as any other is.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from agentcli.core.files import entered, write_private
from agentcli.core.launch import ViewSpec
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox.seccomp import compile_filter


def options(spec: ViewSpec, mounts: list[Mount], overlays: Mapping[str, str]) -> list[str]:
    """`mounts` are in order, outermost first. `overlays` says where the holder has each private copy."""
    mounting = [*map(str, _mounting(spec, mounts, overlays)), "--chdir", spec["directory"]]
    if not spec["is_confined"]:
        return ["--dev-bind", "/", "/", *mounting]
    # The network is the holder's, which nsenter has joined, or else the machine's.
    apart = ["--unshare-all", "--share-net", "--cap-drop", "ALL", "--dev", "/dev", "--proc", "/proc"]
    return [*apart, *mounting, "--remount-ro", "/"]


def system_call_filter(spec: ViewSpec) -> BinaryIO:
    """Opens the filter, as bubblewrap takes one only from a descriptor."""
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(compile_filter(os.uname().machine, allows_unix_sockets=spec["allows_unix_sockets"]))
    return open(reader, "rb")


def _mounting(spec: ViewSpec, mounts: list[Mount], overlays: Mapping[str, str]) -> Iterator[str | Path]:
    scratch = {each.path: each.real_path for each in mounts if str(each.real_path) in spec["scratch"]}
    placed: dict[Path, Path] = {}  # where each mount's files are, as seen from here
    hidden_folders = []

    def parent_of(path: Path) -> Path | None:
        return next((each for each in path.parents if each in placed), None)

    for mount in mounts:
        path, source = mount.path, mount.real_path
        if not os.path.exists(source):  # bubblewrap would fail, or make the file that it is to hide
            continue
        if (parent := parent_of(path)) in scratch:
            _clear_way(scratch[parent], path.relative_to(parent))
        placed[path] = source
        if mount.access is Access.PRIVATE:
            if str(source) not in overlays:
                raise OSError(f"no private copy of {source} can be mounted")
            yield from ("--bind", overlays[str(source)], path)
        elif mount.access is not Access.HIDDEN:
            yield from ("--bind" if mount.access is Access.WRITE else "--ro-bind", source, path)
        elif source.is_dir():
            yield from ("--tmpfs", path)
            hidden_folders.append(path)
        else:
            yield from ("--ro-bind", _empty_file(Path(spec["folder"])), path)
    for name, target in spec["links"].items():
        if (parent := parent_of(link := Path(name))) in scratch:
            with (
                suppress(OSError),
                entered(scratch[parent] / link.parent.relative_to(parent), create=True) as folder,
            ):
                os.symlink(target, link.name, dir_fd=folder)
        elif (parent is None or parent in hidden_folders) and not _has_mount_within(name, placed):
            yield from ("--symlink", target, link)
    for path in hidden_folders:  # last, because something else may be mounted inside
        yield from ("--remount-ro", path)


def _has_mount_within(folder: str, placed: Iterable[Path]) -> bool:
    return any(f"{each}/".startswith(f"{folder}/") for each in placed)


def _clear_way(folder: Path, path: Path) -> None:
    """Removes a link that a command has left on the way to a mount point, and that bubblewrap would follow."""
    for part in path.parts:
        if os.path.islink(place := folder / part):
            with entered(folder) as descriptor:
                os.unlink(part, dir_fd=descriptor)
            return
        folder = place


def _empty_file(folder: Path) -> Path:
    if not (path := folder / "empty").exists():
        write_private(path, b"")
    return path
