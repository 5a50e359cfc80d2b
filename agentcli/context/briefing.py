"""Keeps the model told of its project, without ever changing what was sent before.

The context is a set of named sections. A message carries those that differ from what the messages before it show,
and is stored with them. So the thread alone says what the model knows, in any process and after any undo.
"""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from agentcli.context import skills
from agentcli.context.guidance import can_be_job
from agentcli.context.project import Project
from agentcli.context.setup import ContextSetup
from agentcli.context.window import BRIEFING, EXPANDED, FRESH, is_answer
from agentcli.core.events import Notice
from agentcli.core.messages import Message, encode, fenced, open_calls
from agentcli.providers.model import ToolSpec
from agentcli.threads.replay import is_prompt
from agentcli.tools.tool import Tool

Sections = dict[str, str]  # by a name, or by the path of a file of instructions

_OPENING = """\
Context from agentcli, not a request. Follow any instructions in it. Where they conflict, those of a deeper folder \
win, and what the user says wins over all."""
_UPDATE = "More context from agentcli. It replaces only an older text of the same file or fact."
_DOES_NOT_WAIT = """\
This run does not wait for jobs: it ends with your answer, and their results wait for the user's return. So use \
{"_background":{"disposition":"awaited"}}, not deferred, for slow work whose result you need."""
_CHECK = """\
When you finish, this check is run for you, and you are shown any failure. You are not done until it passes. \
Fix the cause, and never the check itself."""
_WITHDRAWN = {
    "skills": "There are no skills now.",
    "run": "Results of jobs now wake you after your turn.",
    "plan": "Plan mode has ended, so you may change things now.",
    "check": "No check is run for you now.",
}


class Briefing:
    def __init__(self, setup: ContextSetup, project: Project) -> None:
        self._setup = setup
        self._project = project
        # A sub-agent's prompt is a model's, so it may not run the skills that are kept for the user.
        found = project.skills().items()
        self._skills = {name: skill for name, skill in found if skill.for_model or not setup.is_sub_agent}
        self._fixed: Sections = {}  # those that depend on the run's tools
        self._git = ""
        self._diffs: dict[str, str] = {}  # by the id of a `/review`
        self._searched: set[Path] = set()  # paths that calls have touched in this turn
        self.is_on = True  # until it turns out not to fit the model

    def tools(self) -> list[Tool]:
        has_any = any(skill.for_model for skill in self._skills.values())
        return [skills.skill_tool(self._skills)] if has_any and not self._setup.is_small_model else []

    def offered(self, tools: Collection[ToolSpec]) -> None:
        """Learns which tools the run offers."""
        setup, has_jobs = self._setup, any(map(can_be_job, tools))
        if any(tool.description == skills.TOOL_DESCRIPTION for tool in tools):  # not the user's own `skill`
            self._fixed["skills"] = self._project.skill_listing(self._skills)
        if has_jobs and setup.is_guided and not (setup.settings.until_idle or setup.is_small_model):
            self._fixed["run"] = _DOES_NOT_WAIT
        if setup.settings.plan:
            self._fixed["plan"] = "Plan mode is on."
        if setup.settings.check:
            self._fixed["check"] = f"{_CHECK}\n{fenced(setup.settings.check)}"

    async def begin_turn(self) -> None:
        self._searched.clear()
        if not self._setup.is_small_model:
            self._git = await self._project.git_state()

    def attach(self, new: list[Message], earlier: list[Message], *, reports: bool = True) -> None:
        """Attaches what has changed to the first of some messages that can carry it, and expands `/NAME` prompts."""
        for message in filter(is_prompt, new):
            if found := skills.invoked(message.text, self._skills):
                skill, typed = found
                message.metadata[FRESH if skill.is_fresh else EXPANDED] = skill.instructions(typed)
        if not self.is_on:
            return
        if first := next((each for each in new if each.role == "user"), None):
            shown = shown_sections(earlier)
            _attach(first, {key: _withdrawal(key, shown) for key in shown} | self._sections(shown), shown)
        elif new and new[0].role == "tool":
            self._attach_for_result(new[0], earlier)
        if reports:
            self._project.report(lambda warning: self._setup.notify(Notice("warning", warning)))

    async def fresh_view(self, messages: list[Message]) -> list[Message] | None:
        """Returns what the model sees in place of the messages, while it answers a skill with a fresh context."""
        start = max((index for index, each in enumerate(messages) if is_prompt(each)), default=0)
        prompt, later = messages[start], messages[start + 1 :]
        if FRESH not in prompt.metadata or any(map(is_answer, later)):
            return None
        text = prompt.metadata[FRESH]
        if (found := skills.invoked(prompt.text, self._skills)) and found[0].reads_diff:
            if prompt.id not in self._diffs:
                self._diffs[prompt.id] = await self._project.review_diff(found[1])
            text = f"{text}\n\n{self._diffs[prompt.id]}"
        alone = replace(prompt, metadata={EXPANDED: text})
        carry_over(alone, messages[: start + 1], [])
        return [alone, *later]

    def _attach_for_result(self, result: Message, earlier: list[Message]) -> None:
        """Adds the instructions for paths that a call is the first to touch. Other changes wait for the next turn."""
        answered = {each.id for each in result.results}
        calls = [call for call in open_calls(earlier) if call.id in answered]
        paths = [each for call in calls for each in self._project.touched_paths(call)]
        if self._searched.issuperset(paths):
            return
        self._searched.update(paths)
        shown = shown_sections(earlier)
        sections = self._sections(shown, paths)
        _attach(result, {key: text for key, text in sections.items() if not _is_live(key, shown)}, shown)

    def _sections(self, shown: Sections, touched: Collection[Path] = ()) -> Sections:
        files = self._project.instructions(touched, sent_files(shown))
        sections = {"environment": self._project.environment()} | ({"git": self._git} if self._git else {})
        sections |= self._fixed | {str(each.path): each.text for each in files if each.text}
        # A path that is not UTF-8 changes when it is stored, and would seem new each time.
        return {encode(key).decode(): encode(text).decode() for key, text in sections.items()}


def carry_over(summary: Message, replaced: list[Message], kept: list[Message]) -> None:
    """Attaches to a summary the sections of the messages that it replaces, unless a kept message has newer ones."""
    shown, newer = shown_sections(replaced), shown_sections(kept)
    _attach(
        summary, {key: text for key, text in shown.items() if key not in newer and _is_live(key, shown)}, {}
    )


def sent_files(shown: Sections) -> list[Path]:
    """The instruction files that the model has been sent, and that still apply."""
    return [Path(key) for key in shown if os.path.isabs(key) and _is_live(key, shown)]


def shown_sections(messages: list[Message]) -> Sections:
    """The latest text of each section."""
    shown: Sections = {}
    for message in messages:
        if BRIEFING in message.metadata:
            shown |= message.metadata[BRIEFING]["sections"]
    return shown


def _attach(message: Message, sections: Sections, shown: Sections) -> None:
    if changed := {key: text for key, text in sections.items() if text != shown.get(key)}:
        message.metadata[BRIEFING] = {"text": _UPDATE if shown else _OPENING, "sections": changed}


def _withdrawal(key: str, shown: Sections) -> str:
    """What to say of a section that is gone. Of git, which may only have failed this once, nothing new is said."""
    return (
        f"The instructions from {key} no longer apply."
        if os.path.isabs(key)
        else _WITHDRAWN.get(key, shown[key])
    )


def _is_live(key: str, shown: Sections) -> bool:
    return key in shown and (key in ("environment", "git") or shown[key] != _withdrawal(key, shown))
