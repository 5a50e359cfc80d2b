"""The file system that a thread's commands see, as a set of mounts."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from agentcli.workspace.mounts import Access, Mount

_FOLDS_CASE = sys.platform == "darwin"
_CHANGEABLE = (Access.WRITE, Access.PRIVATE)


class Layout:
    """The nearest mount above a path decides what is there. In a sandbox, a path with none does not exist."""

    def __init__(self, mounts: Iterable[Mount] = ()) -> None:
        # Looking up by a path's parts is many times quicker than by its parents.
        self._mounts = {_key(each.path): each for each in mounts}

    @property
    def mounts(self) -> list[Mount]:
        """Outermost first, so that later ones win."""
        return [self._mounts[key] for key in sorted(self._mounts, key=lambda key: (len(key), key))]

    def add(self, mount: Mount) -> None:
        self._mounts[_key(mount.path)] = mount

    def at(self, path: Path) -> Mount | None:
        key = _key(path)
        return next(filter(None, (self._mounts.get(key[:length]) for length in range(len(key), 0, -1))), None)

    def access(self, path: Path) -> Access | None:
        return mount.access if (mount := self.at(path)) else None

    def is_changeable(self, path: Path) -> bool:
        return self.access(path) in _CHANGEABLE

    def restrict(self, real: Path, access: Access) -> None:
        """Hides a real path, or makes it read-only, wherever it is shown. What is mounted below it gets no more."""
        key, narrowed = _key(real), _CHANGEABLE if access is Access.READ else (*_CHANGEABLE, Access.READ)
        for mount in [each for each in self._mounts.values() if each.access in narrowed]:
            source = _key(mount.real_path)
            if source[: len(key)] == key:
                self.add(mount._replace(access=access))
            elif key[: len(source)] == source:
                path = mount.path.joinpath(*real.parts[len(source) :])
                if self.at(path) is mount:
                    self.add(Mount(path, access, real))
                    self._pin(mount, path)

    def _pin(self, outer: Mount, path: Path) -> None:
        """Mounts the folders that lead to a path. Renaming one would let a command put the path out of our sight."""
        if outer.access is Access.WRITE:  # an overlay refuses such a rename by itself
            for folder in path.relative_to(outer.path).parents[:-1]:
                self.add(Mount(outer.path / folder, Access.WRITE, outer.real_path / folder))


def resolved(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _key(path: Path) -> tuple[str, ...]:
    return tuple(map(str.casefold, path.parts)) if _FOLDS_CASE else path.parts
