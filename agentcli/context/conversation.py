"""The messages that a turn sends and adds to, backed by a thread when there is memory."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial
from shlex import quote
from typing import TYPE_CHECKING

from agentcli.context import window
from agentcli.context.setup import ContextSetup
from agentcli.core.errors import AgentError, ContextOverflow, RefusedAttachment, UsageError
from agentcli.core.events import Notice
from agentcli.core.messages import Message, Usage
from agentcli.core.tokens import tokens_of
from agentcli.providers.model import Event, Fallback, Finish, Request, ToolSpec
from agentcli.threads.leases import lease_holders
from agentcli.threads.replay import is_prompt
from agentcli.threads.state import StateFile
from agentcli.threads.store import ThreadStore
from agentcli.threads.thread import Thread
from agentcli.tools.tool import Tool
from agentcli.workspace.processes import describe_suspended

if TYPE_CHECKING:
    from agentcli.context.briefing import Briefing
    from agentcli.context.compaction import Compactor
    from agentcli.context.recall import Recall
    from agentcli.context.titles import TitleGenerator
    from agentcli.context.working_memory import WorkingMemory


class Conversation:
    def __init__(self, setup: ContextSetup) -> None:
        self.messages: list[Message] = []
        self.tools: list[Tool] = []  # the tools that memory and skills offer the model
        self.usage = Usage()  # the usage of requests for summaries and titles
        self.is_full = False  # the last answer filled the window, so the next request begins with a summary
        self._before_prompt: list[Message] = []
        self._setup = setup
        self._thread = setup.thread
        # Each feature is imported only if it is on, so that a plain run pays for none of them.
        self._working_memory: WorkingMemory | None = None
        self._recall: Recall | None = None
        self._title: TitleGenerator | None = None
        self._briefing: Briefing | None = None
        if setup.project:
            from agentcli.context import briefing

            self._briefing = briefing.Briefing(setup, setup.project)
            self.tools += self._briefing.tools()
        options = setup.settings.memory
        if setup.thread and options.working_memory.enabled:
            from agentcli.context import working_memory

            self._working_memory = working_memory.WorkingMemory(setup, setup.thread)
            self.tools.append(self._working_memory.tool())
        if setup.thread and options.semantic_recall.enabled:
            from agentcli.context import recall

            self._recall = recall.Recall(setup, setup.thread)
        if setup.thread and options.generate_title.enabled and not setup.is_sub_agent:
            from agentcli.context import titles

            self._title = titles.TitleGenerator(setup, setup.thread, self._count_usage)

    def system_prompt(self, tools: Sequence[ToolSpec], *instructions: str) -> str:
        """Puts our guidance for the run's tools before the agent's instructions. Call it before the first turn."""
        if self._briefing:
            self._briefing.offered(tools)
        if self._setup.is_guided:
            from agentcli.context.guidance import guidance, short_guidance

            setup = self._setup
            own = (
                short_guidance(tools)
                if setup.is_small_model
                else guidance(tools, setup.workspace, is_planning=setup.settings.plan)
            )
            instructions = (own, *instructions)
        if self._setup.settings.plan and not self._setup.is_sub_agent:
            from agentcli.context.guidance import PLANNING

            instructions = (*instructions, PLANNING)
        return "\n\n".join(filter(None, instructions))

    @asynccontextmanager
    async def turn(self, *, whole: bool = False) -> AsyncIterator[None]:
        """Locks the thread for one turn and loads its messages. `whole` ignores `last_messages`."""
        if self._thread is None:
            await self._begin_turn()
            yield
            return
        async with self._thread.locked(partial(self._tell_of_wait, self._thread)):
            limit = None if whole else self._setup.settings.memory.last_messages
            self.messages = await asyncio.to_thread(window.load, self._thread, limit)
            await self._begin_turn()
            yield

    def _tell_of_wait(self, thread: Thread) -> None:
        self._setup.notify(Notice("info", f"waiting for another turn on thread {thread.id} to end"))
        pids = (each.pid for each in lease_holders(thread.root, thread.id))
        if suspension := describe_suspended(pids, "has the thread open"):
            self._setup.notify(Notice("warning", suspension))
        elif asked := StateFile(thread).read().open_questions:
            verb = "send" if asked[0].wants_message else "approve"
            advice = f"that turn waits for an answer, as with `agentcli {verb} --thread {quote(thread.id)}`"
            self._setup.notify(Notice("warning", f"{advice}: {asked[0].summary}"))

    def add(self, *messages: Message) -> None:
        for message in messages:
            message.agent = self._setup.agent_id
            if self._setup.settings.plan and window.is_answer(message):
                message.metadata[window.PLAN] = True
        first = next((each for each in messages if each.role == "user"), None)
        if self._working_memory and first:
            self._working_memory.attach(first, self.messages)
        if self._briefing:
            self._briefing.attach(list(messages), self.messages)
        if self._thread and messages:
            self._thread.add(*messages)
        self.messages.extend(messages)
        if messages and is_prompt(messages[-1]):
            self._before_prompt = self.messages[:-1]

    async def add_prompt(self, messages: list[Message]) -> None:
        # A caller may send the same message again, so drop what memory attached to it in an earlier turn.
        messages = [_without_attached(each) for each in messages]
        try:
            if self._recall and messages and is_prompt(messages[-1]):
                await self._recall.attach(messages[-1], self.messages)
        finally:
            self.add(*messages)
        if self._thread and messages:
            given = {"title": self._setup.settings.title, "metadata": self._setup.settings.metadata}
            if details := {key: value for key, value in given.items() if value is not None}:
                self._thread.add_details(details)
            if not self._setup.is_sub_agent:
                for project in (None, self._setup.workspace.project):
                    ThreadStore(self._thread.root).mark_latest(self._thread, project)

    def add_draft(self, message: Message, text: str) -> None:
        if self._thread:
            self._thread.add_draft(message, text)

    async def stream(
        self, request: Request, take_messages: Callable[[], None]
    ) -> AsyncGenerator[Event, None]:
        """Streams the model's answer, compacting as needed. `request.messages` is sent first and is not stored.

        A summary takes a while, so after one `take_messages` adds what the user has sent meanwhile.
        """
        if self._working_memory:
            request = self._working_memory.prepare(request)
        first = self.messages[:1]
        request = replace(request, thread_id=self._thread.id if self._thread else None)
        if self.is_full:
            full = ContextOverflow(f"{self._setup.model.name} filled its context window")
            self.is_full = False
            await self._compactor.make_room(self.messages, full, self._give_up_project_context)
        elif limit := self._setup.settings.context_tokens or await self._default_limit(request):
            fresh = await self._fresh_view()
            if not fresh or tokens_of(window.as_sent(fresh)) > limit:
                await self._compactor.keep_within(limit, request, self.messages)
        answering = False
        while True:
            if first != (first := self.messages[:1]):
                take_messages()
            shown = await self._fresh_view() or self.messages
            full_request = replace(request, messages=[*request.messages, *window.as_sent(shown)])
            try:
                async with aclosing(self._setup.model.stream(full_request)) as events:
                    async for event in events:
                        if not (answering or isinstance(event, Notice | Fallback)):
                            answering = True
                            if self._title:
                                self._title.on_answer_started()
                        self.is_full = isinstance(event, Finish) and event.filled_context
                        yield event
                return
            except ContextOverflow as overflow:
                if answering:
                    raise
                await self._compactor.make_room(self.messages, overflow, self._give_up_project_context)
            except (RefusedAttachment, UsageError) as refusal:
                prompt = self.messages[-1]
                if not answering and is_prompt(prompt) and not all(file.is_text for file in prompt.files):
                    self._withdraw_prompt(refusal)
                raise

    async def _default_limit(self, request: Request) -> int | None:
        """Most of the model's window. The rest is for the answer, and for the error in our estimates."""
        needed = request.estimated_tokens() + tokens_of(window.as_sent(self.messages))
        size = await self._setup.model.context_window(needed)
        return size and size * 4 // 5

    async def preview(self, history: list[Message]) -> list[Message]:
        """Returns the messages that a turn would begin with now. The last is an empty prompt, with what is new."""
        limit = self._setup.settings.memory.last_messages
        if self._thread and self._thread.path.exists():
            history = await asyncio.to_thread(window.load, self._thread, limit)
        self.messages, prompt = (
            [replace(each, metadata=dict(each.metadata)) for each in history],
            Message("user", []),
        )
        await self._begin_turn()
        if self._briefing:
            self._briefing.attach([prompt], self.messages, reports=False)
        return [*self.messages, prompt]

    async def compact(self) -> None:
        """Summarises the older messages now."""
        async with self.turn(whole=True):
            await self._compactor.compact_now(self.messages)

    async def aclose(self, *, aborted: bool) -> None:
        """Finishes the title and the indexing, or hands them to a background process."""
        if work := [each for each in (self._title, self._recall) if each]:
            from agentcli.context.background import finish_or_detach

            await finish_or_detach(work, self._setup, aborted=aborted)

    async def _fresh_view(self) -> list[Message] | None:
        return await self._briefing.fresh_view(self.messages) if self._briefing and self.messages else None

    async def _begin_turn(self) -> None:
        if self._briefing and self._briefing.is_on:
            await self._briefing.begin_turn()
        else:
            self._drop_project_context()

    def _drop_project_context(self) -> bool:
        """Leaves out what earlier turns attached, though it stays on disk. Returns whether there was any."""
        return bool([each for each in self.messages if each.metadata.pop(window.BRIEFING, None)])

    def _give_up_project_context(self) -> bool:
        if not (self._briefing and self._drop_project_context()):
            return False
        self._briefing.is_on = False
        problem = f"the request does not fit {self._setup.model.name}, so it goes without the project context"
        self._setup.notify(Notice("warning", problem))
        return True

    def _withdraw_prompt(self, error: AgentError) -> None:
        """Removes a prompt that the model refuses, since it would make every later request fail too."""
        if self._thread:
            self._thread.undo(keep_summaries=False)  # they were made only to fit this prompt
        self.messages[:] = self._before_prompt
        error.withdrew_prompt = True

    @cached_property
    def _compactor(self) -> "Compactor":
        from agentcli.context.compaction import Compactor

        return Compactor(self._setup, self._count_summary_usage, self._working_memory, self._withdraw_prompt)

    def _count_usage(self, usage: Usage) -> None:
        self.usage += usage

    def _count_summary_usage(self, usage: Usage) -> None:
        """Also stores it, and charges the run's budget. A title is not charged, as it may come after the run."""
        self._count_usage(usage)
        self._setup.charge(usage)
        if self._thread:
            self._thread.add_details({"usage": usage.dump(), "model": self._setup.model.name})


def _without_attached(message: Message) -> Message:
    ours = (*window.ATTACHED_KEYS, window.EXPANDED, window.FRESH)
    metadata = {key: value for key, value in message.metadata.items() if key not in ours}
    return replace(message, metadata=metadata)
