"""Reads the plain part of bash: commands of literal words, joined by `&&`, `||`, `;`, `|` or a new line.

Allow rules rest on this. It is a grammar of what is accepted, so whatever else bash can do is not understood, and asks.
"""

import os
import re
import sys
from functools import lru_cache
from typing import NamedTuple

_SINGLE_QUOTED = r"'[^']*+'"
_DOUBLE_QUOTED = r'"(?:[^"\\$`]|\\[^\n]|\$(?="))*+"'
_ESCAPED = r"\\[^\n]"
_QUOTED = re.compile(f"{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}|{_ESCAPED}")
_WORD = re.compile(rf"""(?!\#)(?:[^\s'"\\$`;&|<>()]|{_QUOTED.pattern})++""")
_SPACE = r"[ \t](?:[ \t]|\\\n)*+"
_NO_FILE = r"(?:[12]?>&[12]|(?:[12&]?>>?|<)[ \t]*/dev/null)"  # redirections that reach no file
_COMMENT = r"\#[^\n]*+"
_BLANK_LINES = re.compile(rf"(?:[ \t\n]|{_COMMENT})*+")
_COMMAND = re.compile(
    rf"(?P<words>{_WORD.pattern}(?:{_SPACE}(?!{_NO_FILE}){_WORD.pattern})*+)"
    rf"(?:{_SPACE}{_NO_FILE})*+(?:{_SPACE}(?:{_COMMENT})?)?"
    rf"(?:(?:&&|\|\||\||;)(?:{_SPACE})?|\n|\Z)"
)
# A here-document whose text bash takes literally. No line of it starts with its end, or runs on into the next.
_HEREDOC = (
    r"""<<[ \t]*(?P<quote>['"]?)(?P<end>\w+)(?P=quote)[ \t]*\n"""
    r"(?P<text>(?:(?!(?P=end))[^\n]*+(?<!\\)\n)*+)(?P=end)"
)
# The other choices step over what is quoted or a comment, and give up at the first thing that is not understood.
_HEREDOC_IN_LINE = re.compile(
    rf"""(?:(?P<cat>"\$\([ \t]*cat[ \t]*)|(?<=[ \t])){_HEREDOC}(?(cat)\n[ \t\n]*\)"|(?=\n|\Z))"""
    rf"""|{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}|{_ESCAPED}\#*|(?<![^\s;&|]){_COMMENT}|(?:["']|<<)(?s:.*)"""
)
_ODD_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_KEYWORDS = "! case coproc do done elif else esac fi for function if in select then time until while ]] }"
_ASSIGNING = "alias declare export getopts hash let local mapfile read readarray readonly typeset unset"
_NOT_COMMANDS = {*_KEYWORDS.split(), *_ASSIGNING.split()}
# With these options a builtin takes a variable's name, and runs any substitution in that name's subscript.
_NAMING_OPTIONS = {"printf": "-v", "test": "-v", "wait": r"-\w*p"}


class Word(NamedTuple):
    text: str  # without its quotes
    expands: bool  # bash may put other words in its place, as with *.py or {a,b}


@lru_cache(maxsize=1)  # one call is judged several times
def plain_commands(line: str) -> list[list[Word]] | None:
    """Returns the words of each command in a line, or None if the line holds anything else that can act."""
    if _ODD_CHARACTER.search(line):
        return None
    line = _HEREDOC_IN_LINE.sub(_as_word, line)
    commands, position = [], _after_blank_lines(line, 0)
    while position < len(line):
        if not (match := _COMMAND.match(line, position)):
            return None
        written = _WORD.findall(match["words"])
        words = list(map(_word, written))
        if re.match(r"\w+\+?=", written[0]) or not _is_plain(words):
            return None
        commands.append(words)
        position = _after_blank_lines(line, match.end())
    return commands or None


def _as_word(match: re.Match[str]) -> str:
    """Turns `"$(cat <<'END' …)"` into its text, and a command's input into a word that only a final `*` allows."""
    text = match["text"]
    if text is None or (not match["quote"] and re.search(r"[$`\\]", text)):
        return match[0]
    if not match["cat"]:
        return "*"
    # The bash of macOS looks for the closing bracket without knowing of here-documents.
    if sys.platform == "darwin" and re.search(r"""['"`()\\]""", text):
        return match[0]
    return "'" + text.rstrip("\n").replace("'", r"'\''") + "'"


def _after_blank_lines(line: str, position: int) -> int:
    match = _BLANK_LINES.match(line, position)
    return match.end() if match else position


def _word(written: str) -> Word:
    text, unquoted = _QUOTED.sub(_unquote, written), _QUOTED.sub("_", written)
    if unquoted == "~" or unquoted.startswith("~/"):
        text, unquoted = os.path.expanduser(text), unquoted[1:]
    return Word(text, bool(re.search(r"[*?\[{]|(?:^|[=:])~", unquoted)))


def _unquote(match: re.Match[str]) -> str:
    quoted = match[0]
    if quoted.startswith("\\"):
        return quoted[1]
    return quoted[1:-1] if quoted.startswith("'") else re.sub(r'\\([$`"\\])', r"\1", quoted[1:-1])


def _is_plain(words: list[Word]) -> bool:
    program, *arguments = words
    option = _NAMING_OPTIONS.get(program.text)
    if option and any(word.expands or re.match(option, word.text) for word in arguments):
        return False
    return not (program.expands or program.text in _NOT_COMMANDS)
