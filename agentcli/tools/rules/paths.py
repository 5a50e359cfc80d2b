"""`read(…)` and `edit(…)`: patterns of paths.

An allow pattern is read narrowly and a deny pattern widely, so that a doubt never lets a call through.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from fnmatch import translate
from pathlib import Path

from agentcli.core.files import project_of
from agentcli.core.questions import Question
from agentcli.workspace.workspace import Workspace

_WILDCARD = re.compile(r"(\*+|\?|\[!?[\w.-]+\])")
_AND_BELOW = "(?:/.*)?"
_DENY_FLAGS = re.S | (re.I if sys.platform == "darwin" else 0)  # its file systems ignore case


def allows(patterns: Sequence[str], call: Question, workspace: Workspace) -> bool:
    if not call.path:
        return False
    path = Path(call.path)
    # A search reads all that is in a folder, so the pattern must cover any name at any depth there.
    wanted = str(path / "\0" / "\0" / "\0" if path.is_dir() else path)
    for pattern in patterns:
        if ".git" in map(str.lower, path.parts) and ".git" not in Path(pattern).parts:
            continue  # a hook or a setting there would run as the user
        fixed, rest = _split(workspace.directory, pattern)
        if not fixed.is_relative_to(workspace.directory):  # inside, the agent may have made the link
            fixed = Path(os.path.realpath(fixed))
        below = _AND_BELOW if not rest or pattern.endswith("/") else ""
        if re.fullmatch(_regex(fixed, rest) + below, wanted, re.S):
            return True
    return False


def denies(pattern: str, call: Question, workspace: Workspace) -> bool:
    name, is_denied = call.args.get("path") or ".", denial(pattern, workspace)
    as_written = Path(os.path.normpath(workspace.directory / os.path.expanduser(name)))
    return is_denied(as_written) or is_denied(Path(call.path) if call.path else workspace.path(name))


def denial(pattern: str, workspace: Workspace) -> Callable[[Path], bool]:
    """Returns a test of whether a deny pattern covers an absolute path, or a folder above it."""
    directory = workspace.directory
    checkout = project_of(directory)
    choices = set()
    for base in {directory, checkout, workspace.source or directory, workspace.project}:
        fixed, rest = _split(base, pattern)
        choices |= {_regex(fixed, rest), _regex(Path(os.path.realpath(fixed)), rest)}
    anchored = re.compile(f"(?:{'|'.join(choices)}){_AND_BELOW}", _DENY_FLAGS)
    if not (pattern.startswith("**/") or re.fullmatch(r"[^/~][^/]*/?", pattern)):
        return lambda path: bool(anchored.fullmatch(str(path)))
    # As in .gitignore, these match at any depth. The folders above the checkout are not part of the name.
    anywhere = re.compile(_regex(Path("/"), ["**", *Path(pattern).parts]) + _AND_BELOW, _DENY_FLAGS)
    inside = f"{checkout}".rstrip("/") + "/"
    return lambda path: bool(
        anchored.fullmatch(str(path)) or anywhere.fullmatch("/" + f"{path}/".removeprefix(inside).strip("/"))
    )


def naming(patterns: Sequence[str], workspace: Workspace) -> Callable[[Path], bool]:
    """Returns a test of whether a pattern singles a file out. One for a whole folder says nothing of its secrets."""
    tests = [denial(each, workspace) for each in patterns]
    others = ("any", ".any", "any.any")
    return lambda path: any(
        covers(path) and not any(covers(path.with_name(name)) for name in others) for covers in tests
    )


def offer(patterns: Sequence[str], call: Question, workspace: Workspace) -> list[str]:
    """Proposes the file's folder, or only the file if it is secret, or that folder is wide or hidden."""
    if not call.path:
        return []
    path, directory = Path(call.path), workspace.directory
    folder = path if path.is_dir() else path.parent
    is_inside = path.is_relative_to(directory)
    is_wide = len(folder.parts) < 3 or any(each.is_relative_to(folder) for each in (directory, Path.home()))
    names = (folder.relative_to(directory) if is_inside else folder).parts
    chosen = (
        path if is_wide or call.is_secret or any(name.startswith(".") for name in names) else folder / "**"
    )
    if chosen.is_dir() or _WILDCARD.search(str(path)) or (".git" in path.parts and not call.is_secret):
        return []
    # A saved pattern starts at the root of the checkout, so it can be relative only if the run is there too.
    return [
        str(chosen.relative_to(directory) if is_inside and project_of(directory) == directory else chosen)
    ]


def _split(base: Path, pattern: str) -> tuple[Path, Sequence[str]]:
    """Splits a pattern into the path before its first wildcard, and the names from there on."""
    names = Path(os.path.expanduser(pattern)).parts
    count = next((index for index, name in enumerate(names) if _WILDCARD.search(name)), len(names))
    return Path(os.path.normpath(base.joinpath(*names[:count]))), names[count:]


def _regex(fixed: Path, names: Sequence[str]) -> str:
    parts = (_AND_BELOW if name == "**" else "/" + _name_regex(name) for name in names)
    return re.escape(str(fixed).rstrip("/")) + "".join(parts)


def _name_regex(name: str) -> str:
    pieces = _WILDCARD.split(name)
    return "".join(_wildcard_regex(each) if odd % 2 else re.escape(each) for odd, each in enumerate(pieces))


def _wildcard_regex(wildcard: str) -> str:
    if wildcard.startswith("["):  # a set of characters, or part of a name such as app/[id]
        return f"(?:{re.escape(wildcard)}|(?!/){translate(wildcard)[:-2]})"  # less its end anchor
    return "[^/]" if wildcard == "?" else "[^/]*"
