"""Asking a person. A question is stored while it is open, so any process can answer it and it outlasts this one."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from agentcli.core.events import Emit, Notice, QuestionAnswered, QuestionAsked
from agentcli.core.messages import Json, new_id
from agentcli.core.questions import ID_PREFIX, Answer, Ask, Question, approval_record
from agentcli.core.wakeup import WakeupListener
from agentcli.loop.progress import Progress
from agentcli.threads.state import StateFile, StoredQuestion
from agentcli.threads.thread import Thread

if TYPE_CHECKING:
    from agentcli.loop.run_context import Place

_LONG_WAIT = 2
_POLL = 2  # answers are announced through a FIFO; polling covers a missed announcement


class Asker:
    def __init__(
        self,
        progress: Progress,
        ask: Ask | None,
        emit: Emit,
        *,
        on_waiting: Callable[[Question], None] | None,
        on_long_wait: Callable[[], None],
        place: "Place | None",
    ) -> None:
        """With no `ask`, a run waits for an approval only if it has an `on_waiting` to tell."""
        self.on_waiting = on_waiting
        self.approval_records: dict[str, Json] = {}  # by call, until its result is stored
        self._progress = progress
        self._on_long_wait = on_long_wait
        self._place = place
        self._thread = progress.thread
        self._ask = ask
        self._emit = emit
        self._announced: set[str] = set()  # the ids of questions
        self._front_end = asyncio.Lock()  # it shows one question at a time

    async def ask(self, question: Question) -> Answer | None:
        """Returns the first answer from the front end or from another process, or None if it was put off."""
        if question.kind == "confirm":
            return await self._ask(question) if self._ask else None
        question = replace(question, question_id=question.question_id or ID_PREFIX + new_id())
        if self._thread:
            question, answer = await self._store_and_ask(question, self._thread)
        else:
            self.announce(question)
            answer = await self._ask_front_end(question)
        return self._answered(question, answer) if answer else None

    async def take_place(self) -> None:
        """Waits until the run may work, if it is a task's."""
        if self._place:
            await self._place.take(lambda: self._emit(Notice("info", "waiting for a place among the tasks")))

    def announce(self, question: Question) -> None:
        """Reports an open question, once."""
        if question.question_id not in self._announced:
            self._announced.add(question.question_id)
            self._emit(QuestionAsked(question))

    def announce_answer(self, question: Question, *, approved: bool) -> None:
        self.announce(question)  # an earlier run may have asked it
        self._emit(QuestionAnswered(question, approved))

    def stored_refusal(self, call_id: str) -> Answer | None:
        """Returns the refusal of a call that was paused. It stands even if this run would allow the call."""
        for each in self._progress.state.questions:
            is_about_call = each.question.id == call_id and not each.question.task_id
            if (
                is_about_call
                and each.question.kind == "approval"
                and each.answer
                and not each.answer.approved
            ):
                return self._answered(each.question, each.answer)
        return None

    async def take_job_answer(self, question: Question) -> Answer | None:
        """Removes and returns the answer that another process left for a suspended job."""
        stored = self._progress.state.find(question)
        if not (stored and stored.answer):
            return None
        await self.drop(question)
        return self._answered(question, stored.answer)

    async def drop(self, question: Question) -> None:
        """Removes the question of a job or the check. That of a call goes when the call is released."""
        if self._thread:
            async with StateFile(self._thread).editing() as state:
                state.drop_question(question.id, question.task_id)

    def _answered(self, question: Question, answer: Answer) -> Answer:
        self.announce_answer(question, approved=answer.approved)
        if question.kind == "approval" and not question.task_id:
            self.approval_records[question.id] = approval_record(question, answer)
        return answer

    async def _store_and_ask(self, question: Question, thread: Thread) -> tuple[Question, Answer | None]:
        """Also returns the question, which keeps its id if an earlier run asked it."""
        await self._progress.sync_thread()
        async with self._progress.saving() as state:
            earlier = state.find(question)
            state.put(stored := earlier or StoredQuestion(question=question, asked_at=time.time()))
            stored.is_shown |= not self.on_waiting  # a foreground run asks, or ends with the whole question
        if not question.task_id:
            question = replace(question, question_id=stored.question.question_id)
        self.announce(question)
        # The message that answers the agent may be another run's prompt, for which the thread must be free.
        on_waiting = None if question.wants_message else self.on_waiting
        if on_waiting and not earlier:
            on_waiting(question)
        answer = stored.answer
        if not answer and (self._ask or on_waiting):
            if self._place:
                self._place.give_up()
            answer = await self._first_answer(question, thread)
            await self.take_place()
        if question.task_id:  # the job itself records that it is suspended, or that it was answered
            await self.drop(question)
        return question, answer

    async def _ask_front_end(self, question: Question) -> Answer | None:
        async with self._front_end:
            return await self._ask(question) if self._ask else None

    async def _first_answer(self, question: Question, thread: Thread) -> Answer | None:
        elsewhere = asyncio.create_task(_wait_for_answer(question, thread))
        here = asyncio.create_task(self._ask_front_end(question)) if self._ask else elsewhere
        timer = asyncio.get_running_loop().call_later(_LONG_WAIT, self._on_long_wait)
        try:
            await asyncio.wait({here, elsewhere}, return_when=asyncio.FIRST_COMPLETED)
        finally:
            timer.cancel()
            here.cancel()
            elsewhere.cancel()
            await asyncio.wait({here, elsewhere})
        given = (elsewhere if here.cancelled() else here).result()
        async with StateFile(
            thread
        ).editing() as state:  # of two answers at once, the first to be stored counts
            stored = state.find(question)
            if stored and stored.answer:
                given = stored.answer
                done = (
                    "refused" if not given.approved else "answered" if question.wants_message else "approved"
                )
                # A detached run's notice may be read on the very terminal that answered.
                where = " from another terminal" if self._ask else ""
                self._emit(Notice("info", f"{question.tool_name} was {done}{where}"))
            elif stored:
                stored.answer = given
        return given


async def _wait_for_answer(question: Question, thread: Thread) -> Answer:
    loop, announced, file = asyncio.get_running_loop(), asyncio.Event(), StateFile(thread)
    with closing(WakeupListener(thread.root, thread.id)) as listener:
        loop.add_reader(listener, lambda: announced.set() if listener.read() else None)
        try:
            while not ((stored := file.read().find(question)) and stored.answer):
                with suppress(TimeoutError):
                    await asyncio.wait_for(announced.wait(), _POLL)
                announced.clear()
        finally:
            loop.remove_reader(listener)
    return stored.answer
