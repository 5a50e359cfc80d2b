"""Words for the calls of built-in tools. A user's own tool may have the same name, so arguments must fit too."""

import re
from collections.abc import Sequence

from agentcli.core.messages import Json

LOOKS_AROUND = ("read_file", "grep", "glob")
RUNS_A_COMMAND = ("shell", "check")
GIVES_A_DOCUMENT = (*LOOKS_AROUND, "web_fetch", "skill", "explore")  # the last lines of one tell nothing
_RANGE = re.compile(r":\d+-\d*$")


def describe(name: str, args: Json) -> str | None:
    """Says what a call is about, more briefly than its arguments do. Returns None for any other tool."""
    match name, args:
        case "shell" | "check", {"command": str(command)}:
            return command
        case "read_file", {"path": str(path)}:
            return path + _line_range(args.get("first_line", 1), args.get("lines"))
        case "write_file" | "edit_file", {"path": str(path)}:
            return path
        case "grep" | "glob", {"pattern": str(pattern)}:
            places = [str(args[key]) for key in ("path", "glob") if args.get(key) not in (None, "", ".")]
            return f"{pattern} in {' '.join(places)}" if places else pattern
        case "web_fetch", {"url": str(url)}:
            return url if args.get("page", 1) == 1 else f"{url} (page {args['page']})"
        case "ask_user", {"question": str(question)}:
            return question
        case "explore", {"prompt": str(prompt)}:
            return prompt
        case "wake_me", {"note": str(note)}:
            return f"in {args['after']}: {note}" if args.get("after") else f"at {args.get('at')}: {note}"
    return None


def fold(calls: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """Sums up reads and searches, each given as a name and a subject. Returns the counts and the subjects."""
    files = dict.fromkeys(_RANGE.sub("", subject) for name, subject in calls if name == "read_file")
    patterns = [subject for name, subject in calls if name != "read_file"]
    searches = len(patterns)
    counts = [f"read {len(files)} file{'s' * (len(files) > 1)}"] if files else []
    counts += [f"searched {searches} times" if searches > 1 else "searched once"] if searches else []
    return ", ".join(counts).capitalize(), ", ".join([*files, *patterns])


def _line_range(first: object, count: object) -> str:
    if not isinstance(first, int):
        return ""
    if isinstance(count, int):
        return f":{first}-{first + count - 1}"
    return f":{first}-" if first > 1 else ""
