"""Reading a file of tasks: each top-level item of a Markdown list, or else each line."""

import re
import textwrap
import unicodedata
from pathlib import Path

from markdown_it import MarkdownIt

from agentcli.core.errors import UsageError
from agentcli.core.plain_text import without_escapes
from agentcli.core.text import read_text

MAX_TASKS = 100
_MAX_BYTES = 1 << 20
_MARKDOWN = (".md", ".markdown")
_MARKER = re.compile(r"\s*(?:[-*+•]|\d{1,9}[.)])(?:\s+|$)")
_BOX = re.compile(r"\[([ xX]?)\](?:\s+|$)")
_MAX_SLUG = 32


def read_backlog(path: Path) -> list[str]:
    """Returns each task that is not ticked off, with its notes. Raises `UsageError` for none, or for too many."""
    if len(text := read_text(path)) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, so it can hardly be a list of tasks")
    # A list that was pasted from a page or a terminal has no-break spaces or colours, which would hide its markers.
    text = without_escapes(text.encode()).decode().replace("\xa0", " ")
    lines = [line.rstrip().expandtabs(4) for line in re.split(r"\r\n?|\n", text)]
    entries = [line for line in lines if line and not re.match(r"#+(\s|$)", line)]
    # A file of another kind is a list too, if all but a title of it is marked or indented.
    is_list = path.suffix.lower() in _MARKDOWN or all(
        _MARKER.match(line) or _indent(line) for line in entries[1:]
    )
    items = (_list_items(lines) if is_list else []) or [
        re.sub(f"^{_MARKER.pattern}", "", line).strip() for line in entries
    ]
    tasks = list(dict.fromkeys(filter(None, map(_unless_done, items))))
    if not (tasks or any(items)):
        raise UsageError(f"{path} has no tasks; write one on each line, or as a Markdown list")
    if len(tasks) > MAX_TASKS:
        raise UsageError(
            f"{path} has {len(tasks):,} tasks, and at most {MAX_TASKS} can be started at once; split it"
        )
    return tasks


def slug(task: str) -> str:
    """Makes a readable id of a task's first words."""
    plain = unicodedata.normalize("NFKD", task.partition("\n")[0]).encode("ascii", "ignore").decode()
    words = " ".join(re.findall(r"[a-z0-9]+", plain.lower().replace("'", "")))
    return (textwrap.wrap(words, _MAX_SLUG) or ["task"])[0].replace(" ", "-")


def _list_items(lines: list[str]) -> list[str]:
    lines = [re.sub(r"^(\s*)•", r"\1-", line) for line in textwrap.dedent("\n".join(lines)).split("\n")]
    spans: list[list[int]] = []
    for token in MarkdownIt().parse("\n".join(lines)):
        if token.type == "list_item_open" and token.level == 1 and token.map:
            # People indent notes under "1." by two spaces, where Markdown wants three.
            if spans and _indent(lines[token.map[0]]) > _indent(lines[spans[-1][0]]) + 1:
                spans[-1][1] = token.map[1]
            else:
                spans.append(list(token.map))
    return [
        "\n".join(
            [_MARKER.sub("", lines[start], 1), textwrap.dedent("\n".join(lines[start + 1 : end]))]
        ).strip()
        for start, end in spans
    ]


def _unless_done(item: str) -> str:
    box = _BOX.match(item)
    is_done = (box and box[1].lower() == "x") or re.fullmatch(r"~~.*~~", item.partition("\n")[0])
    return "" if is_done else item[box.end() if box else 0 :]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
