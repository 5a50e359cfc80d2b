"""What `write_file` and `edit_file` do. They change a file's text, and nothing else about it."""

import os
import re
import stat
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import islice
from pathlib import Path

from agentcli.core.errors import ToolError
from agentcli.core.files import entered
from agentcli.core.messages import Json, encode
from agentcli.core.questions import Preview
from agentcli.core.text import MAX_INPUT
from agentcli.tools.files import diff
from agentcli.tools.files.access import open_file

_BOM = "\ufeff"
_SHORT_DIFF_LINES = 60
_SHORT_DIFF_WIDTH = 300
_NAMED_MATCHES = 5
_PIECE = 1 << 20  # characters
_LOOKALIKES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", " \t\u00a0\u200b")


@dataclass(frozen=True)
class TextEdit:
    path: Path
    name: str  # the path as it is shown
    before: str | None  # None for a new file
    after: str

    def preview(self) -> Preview:
        header = f"--- {'/dev/null' if self.before is None else self.name}\n+++ {self.name}\n"
        note = "" if self._compared.is_complete else "The rest of the change is too long to show.\n"
        return Preview(header + "".join(self._compared.hunks()) + note, "diff")

    def summary(self) -> Json:
        """The counts of lines and the start of the diff, for the transcript."""
        compared = self._compared
        lines = [
            line[:_SHORT_DIFF_WIDTH].rstrip("\r\n") for line in islice(compared.hunks(1), _SHORT_DIFF_LINES)
        ]
        return {
            "path": self.name,
            "added": compared.added,
            "removed": compared.removed,
            "diff": "\n".join(lines),
        }

    def apply(self) -> None:
        """Writes in place, which keeps the owner, mode, hard links and attributes. A failed write is undone."""
        new, old_size = memoryview(_encoded(self.after)), sum(map(len, _pieces(self.before or "")))
        if self.before == self.after:
            return
        with open_file(self.path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if self.before is None else 0)) as file:
            descriptor = file.fileno()
            mode = os.fstat(descriptor).st_mode
            try:
                # What the file grows by goes first, so that a full disk is met before any old byte is lost.
                _write_at(descriptor, new[old_size:], old_size)
                _write_at(descriptor, new[:old_size], 0)
                os.ftruncate(descriptor, len(new))
            except OSError:
                self._undo(descriptor, _encoded(self.before or ""))
                raise
            if mode & (stat.S_ISUID | stat.S_ISGID):  # writing clears these
                with suppress(PermissionError):
                    os.fchmod(descriptor, stat.S_IMODE(mode))

    def _undo(self, descriptor: int, old: bytearray) -> None:
        with suppress(OSError):
            os.ftruncate(descriptor, len(old))
            _write_at(descriptor, old, 0)
            if self.before is None:
                with entered(self.path.parent) as folder:
                    os.unlink(self.path.name, dir_fd=folder)

    @cached_property
    def _compared(self) -> diff.Comparison:
        old, new = (text.removeprefix(_BOM) for text in (self.before or "", self.after))
        if _newline(old) == "\r\n":  # a diff would show a mark on every line
            old, new = _plain(old), _plain(new)
        return diff.Comparison(old, new)


def version_of(text: str) -> str:
    digest = sha256()
    for piece in _pieces(text):
        digest.update(piece)
    return digest.hexdigest()


def contents(path: Path, name: str) -> str:
    """Returns a file's exact text, with its byte order mark and line endings."""
    with open_file(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_INPUT:
            raise ToolError(f"{name} is larger than {MAX_INPUT >> 20} MiB")
        data = file.read(size + 1)
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    raise ToolError(f"{name} is not UTF-8 text; UTF-16, other encodings and binary files are not changed")


def rewritten(before: str, content: str) -> str:
    """Gives new content the old file's byte order mark and line endings."""
    mark = _BOM if before.startswith(_BOM) or content.startswith(_BOM) else ""
    before, content, newline = before.removeprefix(_BOM), content.removeprefix(_BOM), _newline(before)
    if "\r" not in before:
        return mark + content
    if newline == "\r" or before.count("\r\n") == before.count("\n"):
        return mark + _plain(content).replace("\n", newline)
    # In a file with both endings, each line that stays keeps its own.
    old, new, pieces, at = diff.lines_of(before), diff.lines_of(_plain(content)), [mark], 0
    for each in diff.differences([_plain(line) for line in old], new):
        pieces += old[at : each.old_start]
        pieces += [line.replace("\n", newline) for line in new[each.new_start : each.new_end]]
        at = each.old_end
    return "".join(pieces + old[at:])


def edited(before: str, name: str, args: Json) -> str:
    """Replaces `old_text`, whichever line endings it and the file have."""
    newline, text = _newline(before), _plain(before)
    old, new = (_plain(args[key]) for key in ("old_text", "new_text"))
    if before.startswith(_BOM) and old.startswith(_BOM) and old != _BOM:
        old, new = old.removeprefix(_BOM), new.removeprefix(_BOM)
    if newline == "\r":
        text, old, new = (each.replace("\r", "\n") for each in (text, old, new))
    found = text.count(old)
    if not found:
        raise ToolError(
            f"old_text is not in {name}{_near_match(text, old)}; read the file, and copy the text exactly"
        )
    # `count` misses occurrences that overlap, as two equal lines do in a run of three.
    if not args["replace_all"] and len(lines := _lines_of_matches(text, old)) > 1:
        places = ", ".join(map(str, dict.fromkeys(lines))) + (", …" if found > len(lines) else "")
        raise ToolError(
            f"old_text is in {name} {max(found, len(lines))} times (line {places}); "
            "add lines around it, or set replace_all"
        )
    if len(text) + found * (len(new) - len(old)) > MAX_INPUT:
        raise ToolError(f"{name} would become larger than {MAX_INPUT >> 20} MiB")
    if before.count("\r\n") in (0, before.count("\n")):
        return text.replace(old, new).replace("\n", newline)
    return _replace_in_mixed(before, text.split(old), len(old), new.replace("\n", newline))


def _lines_of_matches(text: str, piece: str) -> list[int]:
    """Returns the numbers of the lines on which the first few occurrences of a piece start."""
    lines: list[int] = []
    at = -1
    while len(lines) < _NAMED_MATCHES and (at := text.find(piece, at + 1)) >= 0:
        lines.append(text.count("\n", 0, at) + 1)
    return lines


def _near_match(text: str, old: str) -> str:
    """Says where the text differs from `old` only in what is hard to see. Such a match is never edited."""
    piece = old.translate(_LOOKALIKES).strip("\n")
    lines = _lines_of_matches(text.translate(_LOOKALIKES), piece) if piece else []
    return f", but the text at line {lines[0]} differs only in spaces, tabs or quotes" if lines else ""


def _replace_in_mixed(before: str, kept: list[str], gap: int, new: str) -> str:
    """Joins the `kept` pieces of a file's plain text with `new`, each with the line endings that it had."""
    shortened = [found.start() - count for count, found in enumerate(re.finditer("\r\n", before))]
    pieces, start = [], 0
    for piece in kept:
        end = start + len(piece)
        pieces.append(before[start + bisect_left(shortened, start) : end + bisect_left(shortened, end)])
        start = end + gap
    return new.join(pieces)


def _newline(text: str) -> str:
    """Returns the ending that most of a text's lines have."""
    if "\n" not in text:
        return "\r" if "\r" in text else "\n"
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n")


def _pieces(text: str) -> Iterator[bytes]:
    """Encodes a piece at a time. For a text with one emoji, Python sets aside four bytes for every character."""
    return (encode(text[start : start + _PIECE]) for start in range(0, len(text), _PIECE))


def _encoded(text: str) -> bytearray:
    data = bytearray()
    for piece in _pieces(text):
        data += piece
    return data


def _write_at(descriptor: int, data: bytearray | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
