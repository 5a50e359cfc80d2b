"""A turn: model steps and tool calls, until the model answers without calling anything."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from agentcli.context.conversation import Conversation
from agentcli.core.errors import InvalidOutput, ProviderError
from agentcli.core.events import Emit, Finished, MessageReceived, Notice, ObjectParsed, TurnStarted
from agentcli.core.messages import Message, ToolCall, Usage, new_id
from agentcli.core.questions import Question
from agentcli.loop import wording
from agentcli.loop.calls import ToolCalls
from agentcli.loop.delivery import Delivery
from agentcli.loop.outages import Outage
from agentcli.loop.repeats import RepeatedFailures
from agentcli.loop.run_context import RunContext
from agentcli.loop.step import Step
from agentcli.providers.model import Request

_CUT_SHORT = {
    "length": "the answer reached the model's output limit; raise --max-tokens",
    "content-filter": "the provider's content filter stopped the answer",
}


@dataclass(eq=False)
class Turn:
    """Takes a turn's steps, and collects what they produce."""

    context: RunContext
    conversation: Conversation
    calls: ToolCalls
    delivery: Delivery
    instructions: str
    messages: list[Message]  # those that opened it, then all that it adds
    steering: list[Message]  # given by our own caller while it runs, and taken before its next step
    earlier_steps: int | None = None  # set if another process began it
    answers: list[Message] = field(default_factory=list)  # one for each step
    objects: list[Any] = field(default_factory=list)  # its structured answer, if it has a valid one
    open_calls: list[ToolCall] = field(default_factory=list)  # these wait for somebody else's answer
    incomplete: str | None = None  # the limit that stopped it
    _repeats: RepeatedFailures = field(default_factory=RepeatedFailures)
    _repairs: int = 0
    _extra_steps: int = 0  # beyond `max_steps`
    _was_empty: bool = False

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, (answer.text for answer in self.answers)))

    @property
    def usage(self) -> Usage:
        return sum((answer.usage for answer in self.answers if answer.usage), Usage())

    @property
    def steps(self) -> int:
        return (self.earlier_steps or 0) + sum(answer.finish != "aborted" for answer in self.answers)

    async def run(self, resumed: list[ToolCall], *, may_force_call: bool) -> None:
        """Runs the calls that an earlier turn left open, and then takes steps until the answer or a limit."""
        context, choice = self.context, self.context.settings.tool_choice
        context.emit(TurnStarted(context.agent.name, new_id()))
        await self._run_calls(resumed)
        while not (self.open_calls or await self._is_at_limit()):
            # Only a prompt's first step may be forced to call a tool, or the turn could never end.
            uses_tool_choice = choice == "none" or (may_force_call and not self.answers)
            if not await self._step(choice if uses_tool_choice else "auto"):
                break
        last = self.answers[-1] if self.answers else Message("assistant", [], finish="tool-calls")
        context.emit(Finished("finish", last, self.text, self.usage))

    async def _is_at_limit(self) -> bool:
        context, max_steps = self.context, self.context.settings.max_steps
        self.incomplete = context.budget.token_limit() or self._repeats.limit
        if not self.incomplete and self.steps >= max_steps + self._extra_steps:
            offer = f"The answer is unfinished after {self.steps} steps. Go on for {max_steps} more?"
            question = Question(kind="confirm", id="", tool_name="", preview=offer)
            if (
                context.frontend.offers_more_steps
                and (answer := await context.asker.ask(question))
                and answer.approved
            ):
                self._extra_steps += max_steps
            else:
                self.incomplete = (
                    f"stopped after {self.steps} steps with the answer unfinished; raise --max-steps"
                )
        return self.incomplete is not None

    async def _step(self, tool_choice: str) -> bool:
        """Makes one request and runs its calls. Returns whether another step must follow."""
        self._take_messages()
        answer = await self._ask_through_outages(tool_choice)
        counted = max(self.steps - self._extra_steps, 0)
        await self.context.progress.save_step(counted, (call.id for call in answer.calls))
        goes_on = self.conversation.is_full
        self.incomplete = None if goes_on else _CUT_SHORT.get(answer.finish or "")
        await self._run_calls(answer.calls)
        problems = [] if answer.calls or goes_on or self.incomplete else self._check_schema(answer)
        if self.context.settings.save_per_step and self.context.thread:
            await asyncio.to_thread(self.context.thread.sync)
        self.context.emit(Finished("step-finish", answer, answer.text, answer.usage or Usage()))
        if problems:
            self._ask_for_repair(problems)
        return bool(answer.calls or goes_on or problems) or self._asks_again(answer)

    def _take_messages(self) -> None:
        self.delivery.deliver_notes(self._add)
        messages = [*self.steering, *self.delivery.claim_messages(opens_turn=False)]
        self._add(*messages)
        self.steering.clear()
        for message in messages:
            self._repeats.reset()
            self.context.emit(MessageReceived(message))

    def _is_message_waiting(self) -> bool:
        return bool(self.steering) or any(not each.is_queued for each in self.delivery.waiting_messages())

    def _asks_again(self, answer: Message) -> bool:
        """Deals with an empty answer. A turn that has neither said nor done anything gets one more step."""
        if answer.finish != "stop" or answer.text.strip():
            return False
        has_done_something = self.earlier_steps or any(each.role == "tool" for each in self.messages)
        if self._was_empty and not has_done_something:
            self.incomplete = f"{answer.model} gave an empty answer twice"
            return False
        self.context.emit(Notice("warning", f"{answer.model} gave an empty answer"))
        if has_done_something or self.context.agent.schema:
            return False
        self._was_empty = True
        self._extra_steps += 1
        self._add(Message.user(wording.EMPTY_ANSWER, "note"))
        return True

    async def _ask_through_outages(self, tool_choice: str) -> Message:
        outage = Outage(self.context)
        while True:
            if await outage.wait():
                self._take_messages()
            try:
                return await self._ask_model(tool_choice)
            except ProviderError as error:
                if (
                    self.steps >= self.context.settings.max_steps + self._extra_steps
                    and self.answers[-1].parts
                ):
                    raise
                if not await outage.plan_retry(error):
                    raise
            if self.answers[-1].parts:  # it broke off, and what came is in the thread
                self._add(Message.user(wording.INTERRUPTED_TURN, "note"))
            else:
                self.messages.remove(self.answers.pop())

    async def _ask_model(self, tool_choice: str) -> Message:
        context, agent, settings = self.context, self.context.agent, self.context.settings
        emit: Emit = agent.schema.with_partial_objects(context.emit) if agent.schema else context.emit
        step = Step(agent.model, self.conversation, emit)
        self.answers.append(step.message)
        self.messages.append(step.message)
        request = Request(
            messages=agent.context_messages,
            settings=settings.model_settings,
            instructions=self.instructions,
            tools=self.calls.tools.specs(),
            tool_choice=tool_choice,
            max_retries=settings.max_retries,
            retries_through_outages=context.retries_through_outages,
            web_search=settings.web_search,
            joins_deltas=context.frontend.joins_deltas and not context.processors,
            schema=agent.schema.json_schema if agent.schema else None,
            headers=settings.headers,
            provider_options=settings.provider_options,
        )

        def take_messages() -> None:
            self._take_messages()
            self.messages.sort(key=lambda each: each is step.message)  # the answer still comes last

        events = self.conversation.stream(request, take_messages)
        answer = await step.run(context.processors.answer(events) if context.processors else events)
        context.budget.charge(answer.usage or Usage(), answer.model)
        if answer.finish == "error":
            raise ProviderError(f"{answer.model} ended its answer with an error")
        return answer

    async def _run_calls(self, calls: list[ToolCall]) -> None:
        if calls:
            self.messages += (results := await self.calls.answer(calls, self._is_message_waiting))
            answered = {result.id for message in results for result in message.results}
            self.open_calls = [call for call in calls if call.id not in answered]
            if not self.open_calls and (note := self._repeats.count(calls, results)):
                self._add(Message.user(note, "note"))

    def _check_schema(self, answer: Message) -> list[str]:
        """Returns what must be repaired. An answer need not fit while a follow-up turn is still to come."""
        context = self.context
        if context.agent.schema is None:
            return []
        value, problems = context.agent.schema.read(answer.text)
        if not problems:
            self.objects.append(value)
            context.emit(ObjectParsed("object-result", value))
        has_follow_up = any(job.waited_for or job.ended for job in context.jobs.watcher.jobs)
        return [] if context.settings.until_idle and has_follow_up else problems

    def _ask_for_repair(self, problems: list[str]) -> None:
        if self._repairs:
            raise InvalidOutput(
                f"the answer does not fit the schema, even after a repair: {'; '.join(problems)}"
            )
        self._repairs += 1
        self._extra_steps += 1
        self._add(Message.user(wording.repair(problems), "note"))

    def _add(self, *messages: Message) -> None:
        self.conversation.add(*messages)
        self.messages += messages
