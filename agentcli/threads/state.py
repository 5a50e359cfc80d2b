"""What a run needs in order to go on in another process: after a question, a hand-over, a crash or a reboot.

The run writes the state as it goes, and whoever shows or answers a question adds that. Idle threads have no such file.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, PlainSerializer, PlainValidator

from agentcli.core import wakeup
from agentcli.core.files import file_name, open_private
from agentcli.core.launch import field_values
from agentcli.core.messages import Json, timestamp
from agentcli.core.questions import ID_PREFIX, Answer, Question
from agentcli.threads import state_files
from agentcli.threads.leases import lease_holders
from agentcli.threads.sent import SentMessages
from agentcli.threads.state_files import Approvals, Record, Time
from agentcli.threads.thread import Thread

FOLDER = "paused"
FORMAT = 3
# An answer counts only for a question that is the same in all of these, so that what runs is what was shown.
_SHOWN = ("kind", "id", "task_id", "tool_name", "args", "path", "preview", "data")


class Spent(Record):
    turns: int = 0
    tokens: int = 0
    cost: float = 0

    def plus(self, more: "Spent") -> "Spent":
        cost = round(self.cost + more.cost, 10)
        return Spent(turns=self.turns + more.turns, tokens=self.tokens + more.tokens, cost=cost)


class SavedBudget(Record):
    spent: Spent = Field(default_factory=Spent)
    spent_by_all: Spent = Field(default_factory=Spent)  # with its sub-agents
    ledger: str | None = Field(
        default=None, pattern=r"^[0-9a-f]+$"
    )  # the file in budgets/ that they write to
    deadline: float | None = None


class Retry(Record):
    """When a run will ask its provider again, and why it has to."""

    at: Time
    cause: str

    @property
    def summary(self) -> str:
        return f"trying again at {timestamp(self.at)[:16].replace('T', ' ')} UTC: {self.cause}"


class SavedRun(Record):
    """A run that has begun and has not reached its end."""

    lease: str = ""  # of the process that is taking it; empty once that has let go
    goes_on: bool = False  # it needs no question to be resumed: it is detached, or was handed over
    steps: int | None = None  # of the turn in progress; None between turns
    failed_checks: int = 0
    budget: SavedBudget = Field(default_factory=SavedBudget)
    approvals: Approvals = Field(default_factory=Approvals)
    retry: Retry | None = None

    def is_live(self, thread: Thread) -> bool:
        return any(each.id == self.lease for each in lease_holders(thread.root, thread.id))


class StoredQuestion(Record):
    """A question, with its answer once somebody has given one."""

    question: Annotated[
        Question,
        PlainValidator(lambda data: data if isinstance(data, Question) else Question.load(data)),
        PlainSerializer(field_values),
    ]
    asked_at: Time
    is_shown: bool = False  # in full, to somebody
    answer: Annotated[Answer, PlainValidator(Answer.load), PlainSerializer(field_values)] | None = None
    message_key: str | None = None  # the inbox entry of the sent message that is its answer

    @property
    def key(self) -> str:
        """Names its answer, as a key names an inbox entry."""
        return f"answer_{self.question.question_id}"

    def is_same(self, other: Question) -> bool:
        return all(getattr(self.question, name) == getattr(other, name) for name in _SHOWN)


class ThreadState(Record):
    """A thread's unfinished run, its questions, and the calls that may still be started."""

    run: SavedRun | None = None
    unstarted: list[str | int] = Field(default_factory=list)  # open calls that have certainly not run
    questions: list[StoredQuestion] = Field(default_factory=list)

    @classmethod
    def load(cls, data: Json) -> Self:
        state = cls.model_validate(_from_format_2(data) if data["format"] == 2 else data)
        for each in state.questions:
            if not each.question.question_id:  # format 2 has none
                question_id = f"{ID_PREFIX}{int(each.asked_at * 1000):x}"
                each.question = replace(each.question, question_id=question_id)
        return state

    @property
    def is_empty(self) -> bool:
        return not (self.unstarted or self.questions or (self.run and self.run.goes_on))

    @property
    def open_questions(self) -> list[Question]:
        return [each.question for each in self.questions if not each.answer]

    def run_to_resume(self, thread: Thread) -> SavedRun | None:
        """Returns the saved run, unless its process lives, or it has ended and a new message begins another."""
        if not self.run or self.run.is_live(thread):
            return None
        is_due = self.run.goes_on or self.unstarted or any(each.answer for each in self.questions)
        return self.run if is_due or not SentMessages(thread).waiting() else None

    def find(self, question: Question) -> StoredQuestion | None:
        return next((each for each in self.questions if each.is_same(question)), None)

    def put(self, stored: StoredQuestion) -> None:
        """Adds a question unless it is here, in place of any other about the same call."""
        if stored not in self.questions:
            self.drop_question(stored.question.id, stored.question.task_id)
            self.questions.append(stored)

    def drop_question(self, call_id: str, task_id: str | None = None) -> None:
        self.questions = [
            each for each in self.questions if (each.question.id, each.question.task_id) != (call_id, task_id)
        ]


class StateFile:
    """A thread's `ThreadState` on disk, and the mark that it is stopped."""

    def __init__(self, thread: Thread) -> None:
        self.path = state_files.path_in(thread.root, FOLDER, thread.id)
        self._thread = thread
        # An empty file of its own can be made on a full disk, or beside a damaged state.
        self._stop_mark = thread.root / "stopped" / file_name(thread.id)

    def read(self) -> ThreadState:
        return state_files.read(self.path, ThreadState.load, FORMAT) or ThreadState()

    @asynccontextmanager
    async def editing(self) -> AsyncIterator[ThreadState]:
        """Yields the state under a lock, and then stores any change. Runs that wait are told of a new answer."""
        async with state_files.locked(self._thread.root, self._thread.id, "paused"):
            state = self.read()
            before = state.model_dump()
            yield state
            if (after := state.model_dump()) != before:
                state_files.write_durably(self.path, None if state.is_empty else {"format": FORMAT} | after)
                if after["questions"] != before["questions"]:
                    wakeup.notify(self._thread.root, self._thread.id, FOLDER)

    @property
    def is_stopped(self) -> bool:
        """Whether the user has stopped the thread, and has not spoken to it since."""
        return self._stop_mark.exists()

    def mark_stopped(self) -> None:
        os.close(open_private(self._stop_mark))

    def lift_stop(self) -> None:
        if self.is_stopped:
            self._stop_mark.unlink(missing_ok=True)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.lift_stop()


def _from_format_2(data: Json) -> Json:
    """Format 2 has no spending, and counts steps only for a hand-over."""
    steps = data["steps"] if data["was_handed_over"] else None
    return data | {
        "run": {"goes_on": data["was_handed_over"], "steps": steps, "approvals": data["approvals"]}
    }
