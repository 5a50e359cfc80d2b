"""Folders that tools fill in bulk, and that hold none of the user's own work."""

import os
from pathlib import Path

_DEPENDENCIES = {
    "node_modules",
    "site-packages",
    "__pypackages__",
    "bower_components",
    ".tox",
    ".nox",
    ".pixi",
    "vendor",
    "Pods",
}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
PURE_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
_CACHES = {*PURE_CACHES, ".hypothesis", ".gradle", ".cache"}


def is_environment(folder: Path) -> bool:
    """Tells whether a folder is a Python or conda environment, whatever its name."""
    return any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def holds_dependencies(folder: Path) -> bool:
    return folder.name in _DEPENDENCIES or is_environment(folder)


def is_cache(folder: Path) -> bool:
    """Tells whether a folder has a cache's usual name, or the tag with which tools such as cargo mark theirs."""
    return folder.name in _CACHES or os.path.exists(folder / "CACHEDIR.TAG")


def is_pure_cache(folder: Path) -> bool:
    """Tells whether a folder holds only what a tool makes again at once, and with no network."""
    return folder.name in PURE_CACHES
