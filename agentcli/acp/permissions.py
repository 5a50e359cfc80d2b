"""A question as a permission request: what the editor shows, and the choices that it offers."""

import re
from pathlib import Path
from typing import NamedTuple

from acp import schema

from agentcli.acp.content import Content, diffs, heading, verbatim
from agentcli.core.questions import Answer, Question
from agentcli.ui.sanitize import one_line, strip_controls

_END_OF_HUNK = re.compile(r"\n[ +\\-][^\n]*\n?\Z")


class Choice(NamedTuple):
    kind: schema.PermissionOptionKind
    label: str
    answer: Answer


def choices(question: Question) -> dict[str, Choice]:
    """Returns the answers on offer, by the ids that the editor gives back."""
    no = {
        "reject": Choice(
            "reject_once", "Reject" if question.kind == "approval" else "No", Answer(approved=False)
        )
    }
    if question.options:
        listed = enumerate(question.options)
        return {str(index): Choice("allow_once", label, Answer(data=index)) for index, label in listed} | no
    if question.kind != "approval" or question.is_about_check:
        return {"allow": Choice("allow_once", "Yes", Answer())} | no
    rules = ", ".join(question.rules)
    scope = " for this thread" if question.new_hosts else " this host" if question.is_about_host else ""
    offered = {"allow": Choice("allow_once", f"Allow{scope}", Answer())}
    if rules and not question.is_about_host:
        offered["rules"] = Choice("allow_always", f"Allow {rules} in this session", Answer(remember="run"))
    if question.offers_always:
        label = f"Allow all of {question.tool_name} in this session"
        offered["tool"] = Choice("allow_always", label, Answer(always=True))
    if rules:
        offered["project"] = Choice(
            "allow_always", f"Allow {rules} in this project", Answer(remember="project")
        )
    return offered | no


def options(offered: dict[str, Choice]) -> list[schema.PermissionOption]:
    return [
        schema.PermissionOption(option_id=key, kind=choice.kind, name=strip_controls(choice.label))
        for key, choice in offered.items()
    ]


def tool_call(question: Question, call_id: str, directory: Path) -> schema.ToolCallUpdate:
    """Describes the call in full, as some clients do not remember its earlier updates."""
    title, kind = heading(question.tool_name, question.args)
    if question.kind == "confirm":
        title, kind = one_line(question.preview), "other"
    elif question.kind == "input" or question.purpose or question.is_about_check:
        title = one_line(question.summary, 400)
    return schema.ToolCallUpdate(
        tool_call_id=call_id,
        title=title,
        kind="other" if question.is_secret else kind,  # a client may approve every read by itself
        content=[*_content(question, directory)],
    )


def shows_diff(question: Question) -> bool:
    """Whether the preview is one file's diff, with no remark after it that the editor's view would lose."""
    return bool(question.syntax == "diff" and question.path and _END_OF_HUNK.search(question.preview[-4000:]))


def _content(question: Question, directory: Path) -> list[Content]:
    """Returns all that a person must read to answer."""
    if shows_diff(question):
        is_new = question.preview.startswith("--- /dev/null\n")
        if found := diffs(directory / question.subject, question.preview, is_new=is_new):
            return found
    return verbatim(strip_controls(question.body.text.replace("\r", "␍")))
