"""Puts what was typed after `/NAME` in the places that a skill's text has for it."""

import re
import shlex

from agentcli.context.markdown import without_code

_WHOLE_OR_INDEXED = r"\$ARGUMENTS(?:\[(?P<index>\d{1,3})\])?"
_NUMBERED = r"(?<![\\$])\$(?P<number>\d)(?!\w|[.,]\d)"


def fill(text: str, arguments: str, *, is_command: bool) -> tuple[str, bool]:
    """Returns the text with its arguments, and whether all of them found a place."""
    words, used = _words(arguments), set[int]()
    # In a skill's code, `$1` most likely belongs to a script.
    is_numbered = is_command or bool(re.search(_NUMBERED, without_code(text)))
    # Files count from 0 or from 1, by the tool and the year that they were written for.
    first = 0 if re.search(r"\$0\b|\$ARGUMENTS\[", text) else 1

    def replacement(place: re.Match[str]) -> str:
        if place["number"]:
            index = int(place["number"]) - first
            if not (is_numbered and 0 <= index < len(words)):
                return place[0]
        elif place["index"]:
            index = int(place["index"])
        else:
            used.update(range(len(words)))
            return arguments
        used.add(index)
        return words[index] if index < len(words) else ""

    return re.sub(f"{_WHOLE_OR_INDEXED}|{_NUMBERED}", replacement, text), used.issuperset(range(len(words)))


def _words(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments.replace("\\", "\\\\")) if len(arguments) < 10_000 else arguments.split()
    except ValueError:  # an apostrophe
        return arguments.split()
