"""Answering a thread's open questions from outside the run that asked them."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from agentcli.app.pending import Pending, pending_threads
from agentcli.core.errors import StorageError, UsageError
from agentcli.core.questions import Answer, Ask, Question, UnseenQuestion
from agentcli.loop.verdict import how_to_answer, waiting_for_answer
from agentcli.threads.state import StateFile
from agentcli.threads.thread import Thread

_POLL = 0.25


def thread_that_asks(root: Path, question_id: str, report: Callable[[str], None]) -> Thread | None:
    """Finds the thread of an open question."""
    return next((each.thread for each in pending_threads(root, report) if _is_open(each, question_id)), None)


async def shown_question(thread: Thread) -> Question:
    """Returns the thread's first open question that somebody has seen in full.

    If there is none, `UnseenQuestion` shows the first, which then counts as seen.
    """
    if not (questions := Pending.of(thread).questions):
        raise UsageError(f"thread {thread.id} has no open question; `agentcli status` lists those that do")
    if shown := [each.question for each in questions if each.is_shown]:
        return shown[0]
    question = questions[0].question
    await mark_shown(thread, [question.question_id])
    problem = "nothing was answered, because you had not been shown this question."
    raise UnseenQuestion(f"{problem}\n{waiting_for_answer(thread.id, question)}", question)


async def mark_shown(thread: Thread, question_ids: Collection[str], *, is_shown: bool = True) -> None:
    """Notes that somebody has seen these questions in full. If that cannot be stored, they are shown again."""
    with suppress(OSError, StorageError):
        known = StateFile(thread).read().questions
        if {each.question.question_id for each in known if each.is_shown == is_shown}.issuperset(
            question_ids
        ):
            return
        async with StateFile(thread).editing() as state:
            for stored in Pending.of(thread)._replace(state=state).questions:
                if stored.question.question_id in question_ids:
                    stored.is_shown = is_shown
                    state.put(stored)


async def answer_question(thread: Thread, question_id: str, answer: Answer) -> Question:
    """Stores the answer to an open question, and returns the question. Only the first answer counts."""
    async with StateFile(thread).editing() as state:
        for stored in Pending.of(thread)._replace(state=state).questions:
            if stored.question.question_id == question_id:
                if stored.question.wants_message and answer.approved and answer.data is None:
                    raise UsageError(f"that is no approval. {how_to_answer(thread.id, stored.question)}")
                stored.answer = answer
                state.put(stored)
                StateFile(thread).lift_stop()
                return stored.question
    raise no_such_question(question_id)


async def answer_with_message(thread: Thread, text: str, key: str) -> None:
    """Makes a sent message the answer to the agent's question, if one is open."""
    async with StateFile(thread).editing() as state:
        for stored in state.questions:
            if stored.question.wants_message and not stored.answer:
                stored.answer, stored.message_key = Answer(data=text), key
                return


def no_such_question(question_id: str) -> UsageError:
    return UsageError(f"{question_id} is no open question; `agentcli status` lists those that are")


async def relay_questions(thread: Thread, ask: Ask) -> None:
    """Puts the questions of another process's run to our own front end, until it is cancelled."""
    asked: set[str] = set()
    while True:
        # A run ends at a question of the agent's own, which whoever takes the thread next then asks.
        questions = (
            each.question for each in Pending.of(thread).questions if not each.question.wants_message
        )
        if question := next((each for each in questions if each.question_id not in asked), None):
            asked.add(question.question_id)
            await mark_shown(thread, [question.question_id])
            if answer := await _ask_while_open(thread, question, ask):
                with suppress(UsageError):  # somebody else was first
                    await answer_question(thread, question.question_id, answer)
        await asyncio.sleep(_POLL)


async def _ask_while_open(thread: Thread, question: Question, ask: Ask) -> Answer | None:
    asking = asyncio.ensure_future(ask(question))
    try:
        while _is_open(Pending.of(thread), question.question_id):
            if (await asyncio.wait([asking], timeout=_POLL))[0]:
                return asking.result()
        return None
    finally:
        asking.cancel()
        await asyncio.wait([asking])


def _is_open(pending: Pending, question_id: str) -> bool:
    return any(each.question.question_id == question_id for each in pending.questions)
