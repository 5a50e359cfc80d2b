"""Finds the files from which git or agentcli would run code outside the sandbox. No command may change those."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from agentcli.core.files import has_git, read_start
from agentcli.workspace.dependencies import is_environment
from agentcli.workspace.git import Git, GitError
from agentcli.workspace.sandbox.layout import resolved

_SUBMODULE_PATH = re.compile(rb'^[ \t]*path[ \t]*=[ \t]*"?([^"\r\n\0]*[^"\s\0])', re.MULTILINE)
OWN_CODE = (Path(sys.prefix), Path(__file__).parents[2])


def named_code(words: Iterable[str], folders: Iterable[Path]) -> Iterator[Path]:
    """Yields the files that the words of commands name, from any of some folders, each with its environment."""
    names = {name for word in words for name in (word, *re.split(r"""[\s;&|()'"=]+""", word))}
    for path in {folder / os.path.expanduser(name) for folder in folders for name in names}:
        if os.path.isfile(path):
            yield path.parent.parent if is_environment(path.parent.parent) else path


def git_paths(folder: Path) -> Iterator[Path]:
    """Yields a folder's `.git` and, if that is a file as in a worktree, the folders that it leads to."""
    yield folder / ".git"
    if (pointer := read_start(folder / ".git")).startswith(b"gitdir: "):
        own = folder / os.fsdecode(pointer.removeprefix(b"gitdir: "))
        common = own / os.fsdecode(read_start(own / "commondir"))
        yield from (each for each in dict.fromkeys([own, common]) if (each / "HEAD").is_file())


def git_configs(git: Path) -> Iterator[Path]:
    """Yields the config files of a git directory and of its submodules. It follows no link."""
    for folder, subfolders, files in os.walk(git):
        if "HEAD" in files:
            subfolders[:] = {"modules"}.intersection(subfolders)
            yield Path(folder, "config")


def repositories(directory: Path) -> Iterator[Path]:
    """Yields a folder, the checkouts directly inside it, and submodules."""
    with suppress(OSError), os.scandir(directory) as entries:
        folders = [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
        yield from filter(has_git, folders)
    parents = [directory]
    for parent in parents:
        for name in _SUBMODULE_PATH.findall(read_start(parent / ".gitmodules")):
            folder = resolved(parent / os.fsdecode(name))
            if parent in folder.parents and folder not in parents and has_git(folder):
                parents.append(folder)
    yield from parents


def git_hooks(top: Path) -> tuple[Path | None, list[Path]]:
    """Returns the folder that `core.hooksPath` names, and the files that hooks link to or that the config includes."""
    folder, files = None, []
    with suppress(GitError):
        listed = Git(top).run("config", "-z", "--show-origin", "--list").stdout if has_git(top) else b""
        words = os.fsdecode(listed).split("\0")[:-1]
        for origin, (key, _, value) in zip(
            words[::2], (each.partition("\n") for each in words[1::2]), strict=True
        ):
            if not origin.startswith("file:"):
                continue  # it is one of our own options
            files.append(top / origin.removeprefix("file:"))
            folder = top / os.path.expanduser(value) if key == "core.hookspath" and value else folder
    for hooks in filter(None, [folder, *(each / "hooks" for each in git_paths(top))]):
        with suppress(OSError), os.scandir(hooks) as entries:
            files += [resolved(entry.path) for entry in entries if entry.is_symlink()]
    # Husky's hooks only call the scripts in the folder above them.
    return folder.parent if folder and folder.name == "_" else folder, list(dict.fromkeys(files))
