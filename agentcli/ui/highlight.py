"""Highlights code that arrives a few lines at a time."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from rich.text import Text

if TYPE_CHECKING:
    from pygments.lexer import Lexer

# These are the terminal's own colours, except yellow (unreadable on white) and blue (on black).
_STYLES = {
    ("Comment",): "dim",
    ("Comment", "Preproc"): "magenta",
    ("Comment", "PreprocFile"): "green",
    ("Keyword",): "magenta",
    ("Keyword", "Type"): "cyan",
    ("Operator", "Word"): "magenta",
    ("Literal", "String"): "green",
    ("Literal", "Number"): "cyan",
    ("Name", "Attribute"): "cyan",
    ("Name", "Builtin"): "cyan",
    ("Name", "Class"): "bold",
    ("Name", "Decorator"): "cyan",
    ("Name", "Function"): "bold",
    ("Name", "Tag"): "magenta",
    ("Generic", "Deleted"): "red",
    ("Generic", "Heading"): "bold",
    ("Generic", "Inserted"): "green",
    ("Generic", "Prompt"): "dim",
    ("Generic", "Subheading"): "cyan",
}
_CONTEXT_LINES = 20
_MAX_LINE_LENGTH = 500  # some lexers take quadratic time on minified code


@cache
def _lexer(language: str) -> "Lexer | None":
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, startinline=True)
    except ClassNotFound:
        return None


@cache
def _style(kind: tuple[str, ...]) -> str | None:
    return _STYLES.get(kind[:2]) or _STYLES.get(kind[:1])


@dataclass
class Highlighter:
    """Highlights lines in batches. Pygments cannot resume, so each batch is lexed after a few earlier lines."""

    language: str
    _context: tuple[str, ...] = ()

    def highlight(self, lines: list[str]) -> list[Text]:
        lexer = _lexer(self.language) if self.language else None
        if lexer is None:
            return [Text(line) for line in lines]
        context_rows = len(self._context)
        lexed = [*self._context, *(line if len(line) <= _MAX_LINE_LENGTH else "" for line in lines)]
        source = "\n".join(lexed) + "\n"
        if source.rfind("/*") > source.rfind("*/"):
            source += "*/\n"  # most lexers recognise a block comment only once it is closed
        texts = [Text(line) for line in lines]
        restart_rows = [0]  # the lines that begin outside any string or comment
        row = column = 0
        for _, kind, value in lexer.get_tokens_unprocessed(source):
            style = _style(kind)
            if not style and "\n" not in value:  # most tokens
                column += len(value)
                continue
            for index, piece in enumerate(value.split("\n")):
                if index:
                    row, column = row + 1, 0
                    if row < len(lexed) and (not style or kind[:2] == ("Comment", "Single")):
                        restart_rows.append(row)
                if style and piece and context_rows <= row < len(lexed):
                    texts[row - context_rows].stylize(style, column, column + len(piece))
                column += len(piece)
        self._context = _context(lexed, restart_rows)
        return texts


def _context(lines: list[str], restart_rows: list[int]) -> tuple[str, ...]:
    """The lines to lex again: from a recent top-level line, or else from the open string or comment."""
    near = [row for row in restart_rows if row >= len(lines) - _CONTEXT_LINES]
    if not near:
        return (lines[restart_rows[-1]], *lines[-_CONTEXT_LINES:])
    top_level = [row for row in near if lines[row][:1].strip()]
    return tuple(lines[(top_level or near)[-1] :])
