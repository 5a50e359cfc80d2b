"""The start of a turn: finding what is pending, and storing what the model is to answer."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from agentcli.context.conversation import Conversation
from agentcli.context.incoming import fit_to_thread
from agentcli.core.errors import Stopped
from agentcli.core.events import MessageReceived
from agentcli.core.messages import Message, ToolCall, open_calls
from agentcli.loop import wording
from agentcli.loop.calls import ToolCalls
from agentcli.loop.check import Check
from agentcli.loop.delivery import Delivery
from agentcli.loop.run_context import RunContext
from agentcli.threads.inbox import MESSAGE_PREFIX
from agentcli.threads.state import StateFile, ThreadState

# prompt: answers new messages.
# attach: goes on with a paused turn, and answers what is pending, even if an earlier answer was cut short.
# wake: the same, but it answers only what no run has taken yet.
# resume: for a sub-agent; it first runs all the calls that the thread's last turn left open.
# compact: takes no turn, and summarises the older messages.
RunKind = Literal["prompt", "attach", "wake", "resume", "compact"]


@dataclass(eq=False)
class Opening:
    """How a turn begins."""

    prompt: list[Message]
    has_work: bool = True
    resumed: list[ToolCall] = field(default_factory=list)  # open calls, which it runs or waits for first
    client_calls: list[ToolCall] = field(default_factory=list)  # no turn can begin until these have results
    earlier_steps: int | None = None  # set if it goes on with the turn of another process


class TurnOpener:
    """Everything here runs under the thread's lock."""

    def __init__(
        self,
        context: RunContext,
        conversation: Conversation,
        calls: ToolCalls,
        delivery: Delivery,
        check: Check,
    ) -> None:
        self.has_stored_prompt = False
        self._context = context
        self._conversation = conversation
        self._calls = calls
        self._delivery = delivery
        self._check = check

    async def open(self, kind: RunKind, prompt: list[Message]) -> Opening:
        """Sorts out what earlier runs left, and decides what the next turn has to do."""
        context, delivery, progress = self._context, self._delivery, self._context.progress
        self._obey_stop(has_prompt=bool(prompt))
        if not prompt:
            await progress.resume()
        state = progress.state
        context.jobs.adopt(each.question.task_id for each in state.questions if each.question.task_id)
        await self._calls.recover()
        await delivery.recover()
        await self._check.review(has_new_prompt=bool(prompt))
        opening, messages = Opening(prompt), self._conversation.messages
        if prompt:
            return opening
        unanswered = open_calls(messages)
        if kind == "resume":
            opening.resumed = unanswered
        elif not state.is_empty:
            opening.resumed = self._calls_to_resume(unanswered, state)
        if messages and not _is_final_answer(messages[-1]):
            opening.earlier_steps = progress.steps
        if not opening.resumed:
            opening.client_calls = list(filter(self._calls.tools.is_for_client, unanswered))
            is_pending = (
                context.jobs.ready()
                or delivery.waiting_messages()
                or (delivery.unanswered and kind != "wake")
            )
            opening.has_work = not opening.client_calls and bool(
                is_pending or opening.earlier_steps is not None
            )
        if not (opening.has_work or self._check.question):
            with suppress(OSError):  # a run that may have nothing to do does not fail on a full disk
                await progress.drop_leftovers(self._suspended_jobs())
        return opening

    async def store_input(self, opening: Opening) -> list[Message]:
        """Stores and returns what the model is to answer: results of client tools, the inbox, then the prompt."""
        context, conversation, prompt = self._context, self._conversation, opening.prompt
        messages, new_messages = fit_to_thread(prompt, conversation.messages, context.thread)
        conversation.add(*messages)
        new_messages = await self._calls.close_interrupted(new_messages, keep=opening.resumed)
        self.has_stored_prompt = not new_messages
        if opening.earlier_steps is None:
            context.budget.count_turn()
        unstarted = {each.id for each in opening.resumed if not self._calls.job_of(each)}
        await context.progress.begin_turn(opening.earlier_steps or 0, unstarted, self._suspended_jobs())
        if opening.resumed:
            return []
        self._delivery.deliver_notes(conversation.add)
        if results := await self._delivery.claim_results():
            conversation.add(results)
            messages.append(results)
        sent = self._delivery.claim_messages(opens_turn=not prompt and opening.earlier_steps is None)
        conversation.add(*sent)
        for message in sent:
            context.emit(MessageReceived(message))
        self.has_stored_prompt = True
        await conversation.add_prompt(new_messages)
        if prompt and context.thread and not context.depth:
            context.agent.origin.save(context.thread.root, context.thread.id)
        if context.processors:
            context.processors.raise_deferred()
        if not prompt and conversation.messages[-1].role == "assistant":
            conversation.add(Message.user(self._note_on_interruption(opening), "note"))
        return [*messages, *sent, *new_messages]

    def _obey_stop(self, *, has_prompt: bool) -> None:
        """A prompt lifts the stop. That of a detached run did so when it was given, and may have waited since."""
        if thread := self._context.progress.thread:
            if has_prompt and not self._context.progress.goes_on:
                StateFile(thread).lift_stop()
            elif StateFile(thread).is_stopped:
                raise Stopped(f"thread {thread.id} was stopped; a message from you starts it again")

    def _calls_to_resume(self, unanswered: list[ToolCall], state: ThreadState) -> list[ToolCall]:
        """A call that has not begun may rely on one that was cut off, so then the model decides about it anew."""
        calls = self._calls
        resumed = [each for each in unanswered if each.id in state.unstarted or calls.job_of(each)]
        was_cut_off = any(each not in resumed and not calls.tools.is_for_client(each) for each in unanswered)
        return (
            [each for each in resumed if calls.job_of(each)]
            if was_cut_off and not state.questions
            else resumed
        )

    def _suspended_jobs(self) -> set[str]:
        return {job.id for job in self._context.jobs.watcher.jobs if job.status == "suspended"}

    def _note_on_interruption(self, opening: Opening) -> str:
        has_results = any(not key.startswith(MESSAGE_PREFIX) for key in self._delivery.unanswered)
        is_follow_up = has_results and not opening.earlier_steps
        return wording.INTERRUPTED_ANSWER if is_follow_up else wording.INTERRUPTED_TURN


def _is_final_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls and message.finish not in ("aborted", "error")
