"""Text, diffs and the headings of tool calls in the protocol's form."""

import re
from pathlib import Path

from acp import schema

from agentcli.core.messages import Json, encode, fenced
from agentcli.ui.built_in_calls import describe
from agentcli.ui.sanitize import one_line

Content = schema.ContentToolCallContent | schema.FileEditToolCallContent

_KINDS: dict[str, schema.ToolKind] = {
    "read_file": "read",
    "write_file": "edit",
    "edit_file": "edit",
    "grep": "search",
    "glob": "search",
    "explore": "search",
    "shell": "execute",
    "check": "execute",
    "web_fetch": "fetch",
}
_HUNK_HEADER = re.compile(r"^@@ .*\n?", re.M)
_DIFF_LINE = re.compile(r"^([ +-])(.*\n?)", re.M)


def heading(name: str, args: Json) -> tuple[str, schema.ToolKind]:
    """Returns a call's title and kind. A command is its own title."""
    if not (subject := describe(name, args)):
        return one_line(name), "other"
    kind = _KINDS.get(name, "other")
    return one_line(subject if kind == "execute" else f"{name} {subject}"), kind


def plain(text: str) -> str:
    """An editor's JSON parser may refuse a whole message for one lone surrogate."""
    return encode(text).decode()


def text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(type="text", text=plain(text))


def verbatim(text: str) -> list[Content]:
    """Editors render Markdown, so a tool's text goes in a fence."""
    return [schema.ContentToolCallContent(type="content", content=text_block(fenced(text)))] if text else []


def diffs(path: Path, patch: str, *, is_new: bool = False) -> list[Content]:
    """Turns each hunk of one file's unified diff into its old and new text."""
    found = []
    for hunk in _HUNK_HEADER.split(patch)[1:]:
        lines = _DIFF_LINE.findall(hunk)
        old, new = ("".join(text for mark, text in lines if mark != other) for other in "+-")
        found.append(_diff(path, None if is_new else old, new))
    return found


def finished_edit(path: Path, args: Json, result: str, details: Json) -> list[Content]:
    """Shows what a file tool did. `details` has only the start of the diff, and none for a secret file."""
    if not (start := details.get("diff")):
        return verbatim(result)
    if "old_text" in args and not args.get("replace_all"):
        return [_diff(path, args["old_text"], args["new_text"])]
    if result.startswith("Created"):
        return [_diff(path, None, args["content"])]
    shown = sum(mark != " " for mark, _ in _DIFF_LINE.findall(start))
    is_whole = shown == details["added"] + details["removed"]
    return diffs(path, start + "\n") + ([] if is_whole else verbatim(f"{result}; only the start is shown"))


def _diff(path: Path, old: str | None, new: str) -> Content:
    return schema.FileEditToolCallContent(
        type="diff", path=plain(str(path)), old_text=old and plain(old), new_text=plain(new)
    )
