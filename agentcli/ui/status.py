"""Draws the lines of `status`: three for each thread and its question if that is short, none wider than the screen."""

import os
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from agentcli.core.messages import Json
from agentcli.core.questions import Question
from agentcli.ui.durations import ago
from agentcli.ui.inline import dim
from agentcli.ui.question import details
from agentcli.ui.sanitize import one_line, strip_controls

_STYLES = {
    "needs-input": "bold magenta",
    "unattended": "bold yellow",
    "failed": "bold red",
    "incomplete": "yellow",
    "interrupted": "yellow",
    **dict.fromkeys(("done", "landed", "applied", "pushed"), "green"),
}
_INDENT = "  "
_STATE_WIDTH = 12
_WARNINGS = 3
_WIDE = 70


def render(threads: Sequence[Json], width: int) -> list[Text]:
    """Each of `threads` is a line of `status --jsonl`, with its `cost` as it is to be shown."""
    return [line for thread in threads for line in (*_thread_lines(thread, width), Text())][:-1]


def whole_question(thread: Json) -> Question | None:
    """Returns the thread's question if `render` draws all of it."""
    question = Question.from_description(thread["question"]) if thread["question"] else None
    return question if question and question.is_short else None


def style_of(state: str) -> str:
    return _STYLES.get(state, "cyan")


def size_of(thread: Json) -> str:
    """Says how much a thread has changed in its worktree."""
    if not ((changes := thread["changes"]) and (files := changes["files"])):
        return ""
    return f"{files:,} file{'s' * (files > 1)} +{changes['added']:,} -{changes['removed']:,}"


def _thread_lines(thread: Json, width: int) -> list[Text]:
    state, check = thread["state"], thread["check"]
    facts = " · ".join(
        filter(None, [size_of(thread) if width >= _WIDE else "", ago(thread["updatedAt"]), thread["cost"]])
    )
    head = Text.assemble((state.ljust(_STATE_WIDTH), style_of(state)), (one_line(thread["title"]), "bold"))
    head.truncate(width - cell_len(facts) - 2, overflow="ellipsis", pad=True)
    detail = Text.assemble(_INDENT, (_directory(thread["directory"], width // 3), "dim"))
    if width < _WIDE and (size := size_of(thread)):
        detail.append(f"{size} · ", "dim")
    if thread["takenTo"]:
        detail.append(f"{one_line(thread['takenTo'])} · ", "green")
    elif check and state == "done":
        detail.append(
            "check passed · " if check["passed"] else "check failed · ", "green" if check["passed"] else "red"
        )
    if edited := check and check.get("editedTests"):
        detail.append(f"{edited} test file{'s' * (edited > 1)} edited · ", "yellow")
    if state not in ("waiting", "unattended") and (
        running := sum(job["status"] == "running" for job in thread["jobs"])
    ):
        detail.append(f"{running} running · ", "cyan")
    if question := whole_question(thread):
        detail.remove_suffix(" · ")
    else:
        detail.append(one_line(thread["detail"]))
    detail.truncate(width, overflow="ellipsis")
    more = [Text(_INDENT) + row for row in details(question, width - len(_INDENT))] if question else []
    return [
        Text.assemble(head, "  ", (facts, "dim")),
        detail,
        *more,
        *_warnings(thread, width),
        *_commands(thread, width),
    ]


def _warnings(thread: Json, width: int) -> list[Text]:
    """Shows the latest few. `attach` shows them all, and whole."""
    lines = [
        Text(f"{_INDENT}warning: {one_line(each)}", "yellow") for each in thread["warnings"][-_WARNINGS:]
    ]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _commands(thread: Json, width: int) -> list[Text]:
    """Shows as many of the next commands as fit on a line. The first is never cut, so that it can be copied."""
    if not thread["next"]:
        return [dim(f"{_INDENT}thread {one_line(thread['threadId'])} is open in another terminal")]
    line = _INDENT + strip_controls(thread["next"][0])
    for command in map(strip_controls, thread["next"][1:]):
        if cell_len(line) + cell_len(command) + 2 <= width:
            line += f"  {command}"
    return [Text(line, "cyan")]


def _directory(directory: str | None, room: int) -> str:
    if not directory:
        return ""
    home = os.path.expanduser("~")
    text = one_line(
        "~" + directory.removeprefix(home) if f"{directory}/".startswith(f"{home}/") else directory
    )
    return (text if len(text) <= room else f"…{text[1 - room :]}") + " · "
