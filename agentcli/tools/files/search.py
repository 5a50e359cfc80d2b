"""The built-in `grep` and `glob` tools."""

import math
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from agentcli.core.concurrency import in_thread
from agentcli.core.errors import ToolError
from agentcli.core.files import entered
from agentcli.core.messages import Json, encode, to_json
from agentcli.core.patterns import check_alternatives
from agentcli.core.questions import Preview
from agentcli.core.text import MAX_INPUT
from agentcli.tools.files.access import FileAccess, open_file, open_in
from agentcli.tools.files.globs import glob_regex
from agentcli.tools.files.listing import SKIPPED_WITHOUT_GIT, Listed, Listing, existing
from agentcli.tools.files.reading import not_text
from agentcli.tools.schema import object_schema
from agentcli.tools.setup import ToolSetup
from agentcli.tools.tool import Tool, ToolContext

if TYPE_CHECKING:
    import regex

_PATTERN = {"type": "string", "minLength": 1, "maxLength": 2000}
_GREP = "Search the lines of files for a regular expression. Gives path:line:text. Skips what git ignores."
_GLOB = "List the files that match a pattern such as *.py (at any depth) or src/**/*.{ts,tsx}. Skips what git ignores."
# Splits a pattern that leads out of the directory into its plain folders and the rest.
_OUTSIDE = re.compile(r"((?:~?/|\.\./)(?:[^*?\[{]*/)?)(.+)")
SECONDS = 10
_MAX_BYTES = 20_000
_MAX_MATCHES = 200
_MAX_COUNTED = 5000  # matches in one file
_MAX_FILES = 500
_MAX_LINE = 300
_MAX_CONTEXT = 30
_MAX_REPEATS = 20_000
_SNIFFED = 8192  # as in git, a NUL this early makes a file binary
_PITFALLS = {  # habits from other searches, with which "No matches" would mislead
    r"\n": "A match never spans lines; search for one line, with context",
    r"\|": r"\| matches a literal |; write a|b for either",
}


def grep_tool(setup: ToolSetup) -> Tool:
    access, policy = FileAccess(setup), setup.policy(description=_GREP)
    properties: Json = {
        "pattern": _PATTERN,
        "path": {"type": "string", "default": ".", "description": "A directory or a file."},
        "glob": {"type": "string", "default": "", "description": "Only these files, such as *.py."},
        "ignore_case": {"type": "boolean", "default": False},
        "context": {"type": "integer", "minimum": 0, "default": 0, "description": "Lines around each match."},
    }

    async def execute(args: Json, _: ToolContext) -> str:
        with access.using(args, args["path"]) as path:
            return await in_thread(lambda: grep(access, path, args))

    return Tool(
        name="grep",
        description=policy.description,
        parameters=object_schema(properties),
        policy=policy,
        execute=execute,
        preview=lambda args: Preview(f"{args['pattern']} in {access.resolve(args, args['path'])}"),
        read_path=lambda args: access.resolve(args, args["path"]),
        is_risky=lambda args: access.must_ask_to_read(access.resolve(args, args["path"])),
        is_secret=access.is_secret,
    )


def glob_tool(setup: ToolSetup) -> Tool:
    access, policy = FileAccess(setup), setup.policy(description=_GLOB)
    properties = {
        "pattern": _PATTERN,
        "path": {"type": "string", "default": ".", "description": "A directory."},
    }

    async def execute(args: Json, _: ToolContext) -> str:
        with access.using(args, _directory(args)) as path:
            return await in_thread(lambda: glob(access, path, _pattern(args)))

    return Tool(
        name="glob",
        description=policy.description,
        parameters=object_schema(properties),
        policy=policy,
        execute=execute,
        preview=lambda args: Preview(f"{_pattern(args)} in {access.resolve(args, _directory(args))}"),
        read_path=lambda args: access.resolve(args, _directory(args)),
        is_risky=lambda args: access.must_ask_to_read(access.resolve(args, _directory(args))),
    )


def _directory(args: Json) -> str:
    """Returns where a `glob` call looks. An absolute pattern, or one that climbs, says that itself."""
    outside = _OUTSIDE.fullmatch(args["pattern"])
    return os.path.join(args["path"], os.path.expanduser(outside[1])) if outside else str(args["path"])


def _pattern(args: Json) -> str:
    outside = _OUTSIDE.fullmatch(args["pattern"])
    return f"./{outside[2]}" if outside else str(args["pattern"])


class _Match(NamedTuple):
    line: int  # its index
    line_start: int
    column: int


class _Unsearched(NamedTuple):
    secrets: list[str]
    links: list[str]
    binary: list[str]


class _Results:
    """Keeps the first results, and counts the rest."""

    def __init__(self, limit: int) -> None:
        self.lines: list[str] = []
        self.notes: list[str] = []
        self.left_out = 0
        self._room, self._bytes = limit, _MAX_BYTES

    @property
    def is_full(self) -> bool:
        return not self._room

    def add(self, lines: list[str]) -> None:
        self._bytes -= sum(len(encode(line)) + 1 for line in lines)
        if self.is_full or (self._bytes < 0 and self.lines):
            self._room = 0
            self.left_out += 1
        else:
            self._room -= 1
            self.lines += lines

    def text(self, nothing: str) -> str:
        return "\n".join([*(self.lines or [nothing]), *(f"[{note}]" for note in self.notes)])


def glob(access: FileAccess, directory: Path, pattern: str) -> str:
    results = _Results(_MAX_FILES)
    with _searching(access, directory, results) as listing:
        with entered(access.workspace.locate(directory)):
            is_wanted = _glob_matcher(pattern, directory, listing)
        for file in filter(is_wanted, listing.files(directory)):
            results.add([_name(access, file.path)])
    if results.left_out:
        results.notes.append(f"{results.left_out:,} more files are left out; narrow the pattern or the path")
    return results.text("No files match. To look in an ignored folder, give it as path.")


def grep(access: FileAccess, path: Path, args: Json) -> str:
    try:
        check_alternatives(args["pattern"])
    except ValueError as error:
        raise ToolError(str(error)) from None
    pattern = _compile(args["pattern"], re.MULTILINE | (re.IGNORECASE if args["ignore_case"] else 0))
    results, context = _Results(_MAX_MATCHES), min(int(args["context"]), _MAX_CONTEXT)
    files_left_out, skipped, is_counted = [], [], True
    unsearched, searched = _Unsearched([], [], []), 0
    with _searching(access, path, results) as listing:
        for file, text in _texts(access, path, args["glob"], listing, unsearched):
            searched += 1
            if text is None:
                skipped.append(_name(access, file))
            elif matches := list(islice(_matching_lines(pattern, text, listing), _MAX_COUNTED)):
                is_counted &= len(matches) < _MAX_COUNTED
                left_out = results.left_out
                _add_matches(results, name := _name(access, file), text, matches, context)
                files_left_out += [name] if results.left_out > left_out else []
    if results.left_out:
        count, where = "At least " * (not is_counted) + f"{results.left_out:,}", _some_of(files_left_out)
        results.notes.append(f"{count} more matches are left out, in {where}; narrow the search")
    if skipped:
        results.notes.append(
            f"Unreadable or over {MAX_INPUT >> 20} MiB, so not searched: {_some_of(skipped)}"
        )
    if secrets := unsearched.secrets:
        results.notes.append(f"Secret, so not searched: {_some_of(secrets)}. Reading one needs approval")
    if not results.lines:
        if unsearched.links:
            results.notes.append(
                f"Links, which were not followed: {_some_of(unsearched.links)}. Give one as path"
            )
        if unsearched.binary and not searched:
            results.notes.append(f"Binary, so not searched: {_some_of(unsearched.binary)}")
        if listing.is_finished and not (searched or skipped or any(unsearched)):
            return results.text(_nothing_selected(args["glob"], _name(access, path)))
        results.notes += [note for escape, note in _PITFALLS.items() if escape in args["pattern"]]
    return results.text("No matches.")


def _nothing_selected(glob: str, folder: str) -> str:
    cause = (
        f"no file in {folder} fits the glob {glob}, which starts at path"
        if glob
        else f"{folder} has no files"
    )
    return (
        f"Nothing was searched: {cause}. What git ignores does not count, unless you give its folder as path."
    )


@contextmanager
def _searching(access: FileAccess, path: Path, results: _Results) -> Iterator[Listing]:
    """Gives a search its deadline, and notes what it could not cover."""
    listing = Listing(access, SECONDS)
    with existing(access, path):
        try:
            yield listing
            listing.is_finished = True
        except (TimeoutError, MemoryError):
            results.notes.append(
                f"The search was stopped unfinished (the limit is {SECONDS}s); narrow the path or simplify the pattern"
            )
    if listing.unreadable:
        results.notes.append(f"Folders that could not be read: {listing.unreadable:,}")
    if listing.linked_folders and not results.lines:
        names = _some_of([_name(access, each) for each in listing.linked_folders])
        results.notes.append(
            f"Links to folders, which were not entered: {names}. Give one as path to look in it"
        )
    if not listing.has_git:
        skipped = ", ".join(SKIPPED_WITHOUT_GIT)
        results.notes.append(f"git is not installed, so ignore files were not read; skipped only {skipped}")


def _texts(
    access: FileAccess, path: Path, glob: str, listing: Listing, unsearched: _Unsearched
) -> Iterator[tuple[Path, str | None]]:
    """Yields the text files at or under a path. The text is None if it cannot be had.

    What is left out under a folder is named in `unsearched`.
    """
    if not stat.S_ISDIR((place := access.workspace.locate(path)).lstat().st_mode):
        with open_file(place) as file:
            if (text := _text(file)) == "" and file.tell():
                raise not_text(path.name)
        yield path, text
        return
    is_secret = access.unsearchable()
    for listed in filter(_glob_matcher(glob or "*", path, listing), listing.files(path)):
        if not listed.is_regular:
            if listed.path not in listing.linked_folders and os.path.islink(listed.path):
                unsearched.links.append(_name(access, listed.path))
        elif is_secret(listed.path):
            unsearched.secrets.append(_name(access, listed.path))
        else:
            try:
                with open_in(listed.folder, listed.path.name) as file:
                    if (text := _text(file)) == "" and file.tell():
                        unsearched.binary.append(_name(access, listed.path))
                        continue
            except OSError:
                text = None
            yield listed.path, text


def _text(file: BinaryIO) -> str | None:
    """Reads a file to search. A binary one counts as empty, and one that is too large gives None."""
    data = file.read(_SNIFFED)
    if b"\0" in data:
        return ""
    if len(data) == _SNIFFED:
        if (size := os.fstat(file.fileno()).st_size) > MAX_INPUT:
            return None
        data += file.read(size)
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def _matching_lines(pattern: "regex.Pattern[str]", text: str, listing: Listing) -> Iterator[_Match]:
    index = start = 0
    # Searching the whole text is far quicker than searching each line.
    while start < len(text) and (found := pattern.search(text, start, timeout=listing.seconds_left())):
        index += text.count("\n", start, found.start())
        start = text.rfind("\n", start, found.start()) + 1 or start
        end = text.find("\n", start) % (len(text) + 1)
        if found.end() > end:  # it ran on into the next line
            found = pattern.search(text, start, end, timeout=listing.seconds_left())
        if found and start < len(text):
            yield _Match(index, start, found.start() - start)
        index, start = index + 1, end + 1


def _add_matches(results: _Results, name: str, text: str, matches: list[_Match], context: int) -> None:
    columns = {match.line: match.column for match in matches}
    shown = -1  # the index after the last line that was added
    for match in matches:
        rows = ["--"] if context and results.lines and match.line - context > shown else []
        first = max(match.line - context, shown, 0)
        lines = () if results.is_full else _lines_near(text, match, first, match.line + context)
        for at, line in enumerate(lines, first):
            mark = ":" if at in columns else "-"
            rows.append(f"{name}{mark}{at + 1}{mark}{_around(line, columns.get(at, 0))}")
        results.add(rows)
        shown = match.line + context + 1


def _lines_near(text: str, match: _Match, first: int, last: int) -> Iterator[str]:
    """Yields lines by their indexes, walking from a match. Splitting a large text would take far more memory."""
    start = match.line_start
    for _ in range(first, match.line):
        start = text.rfind("\n", 0, start - 1) + 1
    for index in range(min(first, match.line), last + 1):
        end = text.find("\n", start) % (len(text) + 1)
        if index >= first and start < len(text):
            yield text[start:end]
        start = end + 1


def _around(line: str, column: int) -> str:
    """Cuts a long line down to the part around a column."""
    start = max(0, min(column - _MAX_LINE // 3, len(line) - _MAX_LINE))
    return "…" * (start > 0) + line[start : start + _MAX_LINE] + "…" * (start + _MAX_LINE < len(line))


def _compile(pattern: str, flags: int = 0) -> "regex.Pattern[str]":
    import regex  # unlike `re`, it has timeouts; the flags are the same

    # Compiling unrolls counted repeats, and has no timeout.
    repeats = [(group, max(int(count), 1)) for group, count in re.findall(r"(\)?)\s*\{\s*(\d+)", pattern)]
    of_groups = math.prod(count for group, count in repeats if group)
    if of_groups * (1 + sum(count for group, count in repeats if not group)) > _MAX_REPEATS:
        raise ToolError("the pattern's repeat counts are too large; use + or *")
    try:
        return regex.compile(pattern, flags)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ToolError(
            f"the pattern is not valid: {error}; put \\ before a literal ( [ {{ * + or ?"
        ) from None


def _glob_matcher(glob: str, directory: Path, listing: Listing) -> Callable[[Listed], bool]:
    """Makes the test of a glob, which `!` negates."""
    negated, glob = glob.startswith("!"), glob.removeprefix("!")
    pattern, skip = _compile(glob_regex(glob), re.DOTALL), len(os.path.join(directory, ""))
    return lambda file: (
        negated != bool(pattern.fullmatch(str(file.path)[skip:], timeout=listing.seconds_left()))
    )


def _name(access: FileAccess, path: Path) -> str:
    name = access.name_of(path)
    return to_json(name) if "\n" in name else name


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} other files" if len(names) > 5 else "")
