"""The diff that `/review` reads: the thread's changes, or else the branch's."""

import codecs
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from agentcli.context.project_files import ProjectFiles
from agentcli.core.concurrency import in_thread
from agentcli.core.errors import AgentError, UsageError
from agentcli.core.files import has_git
from agentcli.core.messages import fenced, to_json
from agentcli.core.text import read_bytes
from agentcli.workspace.file_versions import split_paths
from agentcli.workspace.git import Git

_MAIN_BRANCHES = ("origin/HEAD", "main", "master", "trunk", "develop", "origin/main", "origin/master")
_DIFF = ("diff", "--no-color", "--no-relative", "--find-renames", "--src-prefix=a/", "--dst-prefix=b/")
_HEADERS = (rb'diff --git "?a/(.*?)"? "?b/(\1)"?\n', rb'diff --git "?a/(.*?)"? "?b/(.*?)"?\n')
_MAX_NAMED = 100


async def review_diff(
    files: ProjectFiles, arguments: str, threads_patch: Callable[[], Awaitable[bytes]] | None, limit: int
) -> str:
    """Describes the change in about `limit` bytes. A first argument that names a commit is what to compare with."""
    git, first = Git(files.root), "".join(arguments.split()[:1])
    try:
        is_commit = has_git(files.root) and re.fullmatch(r"\w[\w./~^@{}-]*", first) and git.commit(first)
        if not is_commit and threads_patch and (patch := await threads_patch()):
            title, parts = "The change is all that this thread has done to files.", _split(patch)
        elif has_git(files.root):
            title, parts = await in_thread(lambda: _branch(git, first if is_commit else "", limit))
        else:
            title, parts = "This is not a git repository, and this thread has changed nothing.", []
    except AgentError as error:
        return f"The diff could not be made: {error}. Say so."
    return await in_thread(lambda: "\n\n".join([title, *_within_bounds(files, parts, limit)]))


def _branch(git: Git, given: str, limit: int) -> tuple[str, list[tuple[set[str], bytes]]]:
    """Compares the files as they are with the commit at which the branch began."""
    if not git.commit("HEAD"):
        title, parts, unlisted = "The change is every file, as nothing is committed yet.", [], ["--cached"]
    else:
        name, base = _fork_point(git, given)
        title = f"The change is all that differs from {name} ({base[:10]}), committed or not."
        parts, unlisted = _split(git.output(*_DIFF, base, "--")), []
    for new in split_paths(git.output("ls-files", "-z", "--others", "--exclude-standard", *unlisted)):
        path, data = git.directory / new, b"\0"
        with suppress(UsageError):
            if limit > 0 and path.is_file() and not path.is_symlink():
                data = read_bytes(path, limit)
        lines = b"".join(b"+" + line for line in data.splitlines(keepends=True)).removesuffix(b"\n")
        parts.append(
            ({new}, b"" if b"\0" in data else b"--- /dev/null\n+++ b/%s\n%s\n" % (os.fsencode(new), lines))
        )
        limit -= len(data) if len(data) <= limit else 0
    return title, parts


def _fork_point(git: Git, given: str) -> tuple[str, str]:
    """Returns the name of what the branch is compared with, and the last commit that the two share."""
    for name in [given] if given else _MAIN_BRANCHES:
        if base := git.run("merge-base", "HEAD", name).stdout.decode().strip():
            return name, base
    return given or "HEAD", git.commit(given or "HEAD")


def _split(patch: bytes) -> list[tuple[set[str], bytes]]:
    """Returns each file's part of a patch, with its names before and after."""
    parts = []
    for part in re.split(rb"(?m)^(?=diff --git )", patch):
        if header := next(filter(None, (re.match(each, part) for each in _HEADERS)), None):
            parts.append(({os.fsdecode(codecs.escape_decode(each)[0]) for each in header.groups()}, part))
    return parts


def _within_bounds(files: ProjectFiles, parts: list[tuple[set[str], bytes]], limit: int) -> Iterator[str]:
    shown, too_long, withheld, room = [], [], [], limit
    for names, part in parts:
        if any(files.is_withheld(files.root / name) for name in names):
            withheld += sorted(names)
        elif not part or len(part) > min(room, limit // 2):
            too_long += sorted(names)
        else:
            shown.append(part.decode(errors="replace"))
            room -= len(part)
    if shown:
        yield fenced("".join(shown))
    if too_long:
        yield f"These changed too, but are too long or not text. Read those that matter: {_some(too_long)}"
    if withheld:
        yield f"These changed too, but are secret or denied to you: {_some(withheld)}"
    if not parts:
        yield "The diff is empty. Unless the user has named something else to review, say so and stop."


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return to_json(names[:_MAX_NAMED]) + more
