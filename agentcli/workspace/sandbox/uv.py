"""Whether uv is to work from its cache alone.

In a new worktree, or after any change to pyproject.toml, `uv run` builds the project again. It first asks its index
whether the cached build tools are current, and fails if it gets no answer.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from agentcli.core.files import project_of, read_start

_FILES = ("uv.lock", "uv.toml", "pyproject.toml")


def is_offline(directory: Path, argv: Sequence[str], allowed: Sequence[str]) -> bool:
    """Tells whether a command names no URL, and no `net` pattern can open an index of the project's."""
    if any("://" in word for word in argv):
        return False
    if not allowed:
        return True
    files = [folder / name for folder in {directory, project_of(directory)} for name in _FILES]
    if not any(each.name == "uv.lock" and each.is_file() for each in files):
        return False  # only the lock names uv's own default index
    settings = [value for name, value in os.environ.items() if name.startswith("UV_")]
    text = "\n".join([*settings, *(os.fsdecode(read_start(each)) for each in files)])
    return not any(_telling_part(pattern) in text for pattern in allowed)


def _telling_part(pattern: str) -> str:
    """An unusual port, as localhost has several spellings, or else the host without its wildcard."""
    host, _, port = pattern.rpartition(":") if pattern[-1].isdigit() and ":" in pattern else (pattern, "", "")
    return f":{port}" if port not in ("", "80", "443") else host.lstrip("*")
