"""Finding work among a worktree's ignored files: what the agent made there, and no tool would simply make again."""

import filecmp
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from agentcli.core.files import read_start
from agentcli.workspace.dependencies import holds_dependencies, is_cache

_PRODUCT_FOLDERS = {
    *(
        "build",
        "_build",
        ".build",
        "dist",
        "dist-newstyle",
        "target",
        "obj",
        "CMakeFiles",
        "DerivedData",
        "zig-out",
    ),
    *(
        ".next",
        ".nuxt",
        ".svelte-kit",
        ".turbo",
        ".parcel-cache",
        ".angular",
        ".vite",
        ".dart_tool",
        ".zig-cache",
    ),
    *("coverage", "htmlcov", ".nyc_output", "_site", ".eggs", ".terraform", ".stack-work", ".venv"),
}
_PRODUCT_ENDINGS = (
    *(".o", ".a", ".d", ".so", ".dylib", ".dll", ".exe", ".class", ".jar", ".pyc", ".beam", ".rlib", ".whl"),
    *(".gcda", ".gcno", ".map", ".d.ts", ".tsbuildinfo"),
    *(".coverage", "coverage.xml", ".eslintcache", ".DS_Store"),
)
_PROGRAM_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe")


def work_at(
    place: Path, path: str, checkout: Path, is_copy: Callable[[str, os.stat_result], bool]
) -> Iterator[str]:
    """Yields the work at and below `place`, which stands for `path` of the checkout."""
    with suppress(FileNotFoundError, NotADirectoryError):
        status, theirs = place.lstat(), checkout / path
        if stat.S_ISREG(status.st_mode):
            if not (is_copy(path, status) or _is_product(place, status) or _is_same(place, theirs)):
                yield path
        elif not stat.S_ISDIR(status.st_mode) or is_reproducible(theirs) or is_reproducible(place):
            return
        elif theirs.name == ".git":
            yield from () if theirs.exists() else [path]
        elif not os.access(place, os.R_OK | os.X_OK):
            yield path
        else:
            for name in os.listdir(place):
                yield from work_at(place / name, f"{path}/{name}", checkout, is_copy)


def is_reproducible(folder: Path) -> bool:
    """Tells whether a folder holds dependencies, a cache or the products of a build."""
    is_product = folder.name in _PRODUCT_FOLDERS or folder.name.endswith((".egg-info", ".dSYM"))
    return is_product or holds_dependencies(folder) or is_cache(folder)


def _is_product(file: Path, status: os.stat_result) -> bool:
    is_program = status.st_mode & stat.S_IXUSR and read_start(file, 4).startswith(_PROGRAM_STARTS)
    return bool(is_program) or file.name.endswith(_PRODUCT_ENDINGS)


def _is_same(ours: Path, theirs: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(ours, theirs, shallow=False)
    return False
