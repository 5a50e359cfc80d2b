"""Puts the edits of one step to the user as one question.

Each call is still authorized by itself, in its turn. The answer is stored with the first call's result, along with a
hash of every diff that was shown. A later call runs on that answer only if its diff is still the same.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from itertools import dropwhile, takewhile
from pathlib import Path

from agentcli.context.conversation import Conversation
from agentcli.core.errors import ToolError
from agentcli.core.messages import Json, ToolCall, encode
from agentcli.core.questions import Answer, Question
from agentcli.loop.run_context import RunContext
from agentcli.tools.tool import Tool


class StepEdits:
    def __init__(
        self,
        context: RunContext,
        conversation: Conversation,
        judge: Callable[[ToolCall], tuple[Tool, Question]],
    ) -> None:
        """`judge` checks a call's arguments, and describes it as it would be asked about. It may raise `ToolError`."""
        self._context = context
        self._conversation = conversation
        self._judge = judge

    def refusal(self, call_id: str) -> Answer | None:
        """Returns the refusal of a question that included this call."""
        approval, _ = self._answer_about(call_id)
        is_refused = approval.get("approved") is False
        return _refusal_of_all(approval.get("reason")) if is_refused else None

    async def ask(self, question: Question) -> Answer | None:
        """Asks about an edit together with those that follow it, unless it has been approved in that way."""
        approval, edit = self._answer_about(question.id)
        if approval.get("approved") is True and edit.get("sha256") == _digest(question):
            return Answer()
        asker = self._context.asker
        members = await self._members(question) if self._may_join(question) else []
        if len(members) < 2:
            return await asker.ask(question)
        questions, edits = zip(*members, strict=True)
        joined = replace(
            question,
            args={"edits": list(edits)},
            path=None,  # a script that judges by the path must not take this for a change to one file
            preview="".join(each.preview for each in questions),
            rules=list(dict.fromkeys(rule for each in questions for rule in each.rules)),
        )
        if (answer := await asker.ask(joined)) and not answer.approved:
            return _refusal_of_all(answer.reason)
        if answer:
            for each in questions[1:]:
                await self._context.permissions.remember(each, answer)
        return answer

    def _may_join(self, question: Question) -> bool:
        """A question that an earlier run stored is asked in the same form, so that its answer still fits."""
        for stored in self._context.progress.state.questions:
            if stored.question.id == question.id and not stored.question.task_id:
                return bool(stored.question.edits)
        return not self._context.frontend.asks_per_call

    async def _members(self, first: Question) -> list[tuple[Question, Json]]:
        """Lists the ordinary edits from `first` on that need approval. It is empty if `first` is not one."""
        step = next(each for each in reversed(self._conversation.messages) if each.role == "assistant")
        members: list[tuple[Question, Json]] = []
        texts: dict[Path, str] = {}  # of files, as the edits so far will leave them
        for call in dropwhile(lambda each: each.id != first.id, step.calls):
            with suppress(ToolError):  # that call will fail in its own turn
                members += filter(None, [await self._member(call, texts)])
            if not (members and _digest(members[0][0]) == _digest(first)):
                return []
        return members

    async def _member(self, call: ToolCall, texts: dict[Path, str]) -> tuple[Question, Json] | None:
        permissions, (tool, question) = self._context.permissions, self._judge(call)
        if (
            not (tool.plan_edit and permissions.is_ordinary_edit(question))
            or tool.is_risky(question.args)
            or await self._context.checkpoints.why_unsaved(tool, question.args, is_next=False)
        ):
            return None
        preview, summary = await asyncio.to_thread(tool.plan_edit, question.args, texts)
        if permissions.decide(question) != "ask":
            return None
        question = replace(question, preview=preview.text, rules=permissions.offer(question))
        return question, _describe(question, summary)

    def _answer_about(self, call_id: str) -> tuple[Json, Json]:
        """Finds the stored answer to this step's latest question that included a call, and the call's entry there."""
        for result in takewhile(lambda each: each.role != "assistant", reversed(self._conversation.messages)):
            approval = result.metadata.get("approval") or {}
            for edit in approval.get("edits") or ():
                if edit["toolCallId"] == call_id:
                    return approval, edit
        return {}, {}


def _refusal_of_all(reason: str | None) -> Answer:
    """The reason may be about only one of the edits, so the model is told that they were judged together."""
    together = "the user refused the edits of this step together"
    return Answer(approved=False, reason=f"{together}, and said: {reason}" if reason else together)


def _describe(question: Question, summary: Json) -> Json:
    counts = {key: summary[key] for key in ("path", "added", "removed")}
    return {"toolCallId": question.id, "toolName": question.tool_name, **counts, "sha256": _digest(question)}


def _digest(question: Question) -> str:
    return sha256(encode(f"{question.path}\0{question.preview}")).hexdigest()
