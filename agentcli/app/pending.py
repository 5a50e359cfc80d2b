"""A thread's pending jobs, messages and questions. Reading them starts nothing and changes nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from agentcli.core.errors import StorageError
from agentcli.core.files import names_in
from agentcli.jobs.job import Job
from agentcli.jobs.store import JobStore
from agentcli.threads.sent import SentMessage, SentMessages
from agentcli.threads.state import FOLDER, StateFile, StoredQuestion, ThreadState
from agentcli.threads.thread import Thread, read_header


class Pending(NamedTuple):
    thread: Thread
    jobs: list[Job]
    messages: list[SentMessage]  # that were sent and have not been answered
    state: ThreadState

    @classmethod
    def of(cls, thread: Thread) -> Self:
        jobs, messages = (
            JobStore(thread.root).outstanding(thread.id),
            SentMessages(thread).waiting(with_claimed=True),
        )
        return cls(thread, jobs, messages, StateFile(thread).read())

    def __bool__(self) -> bool:
        return bool(self.jobs or self.messages or not self.state.is_empty)

    @property
    def needs_a_run(self) -> bool:
        """Whether there is more than a server, which nobody waits for."""
        return bool(
            self.messages or not self.state.is_empty or any(not job.runs_unawaited for job in self.jobs)
        )

    @property
    def latest_at(self) -> float:
        moments = [job.created_at for job in self.jobs] + [each.sent_at / 1e9 for each in self.messages]
        return max([*moments, *(each.asked_at for each in self.state.questions)], default=0)

    @property
    def questions(self) -> list[StoredQuestion]:
        """The open questions, those of jobs last. A sub-agent asks through its job, which is then suspended."""
        store = JobStore(self.thread.root)
        asking = {each.question.task_id for each in self.state.questions if each.question.task_id}
        found = [each for each in self.state.questions if not each.question.task_id]
        for job in {job.id: job for job in (*self.jobs, *store.load_all(asking))}.values():
            if job.status == "suspended":
                question = job.open_question()
                stored = self.state.find(question) or StoredQuestion(
                    question=question, asked_at=job.started_at or job.created_at
                )
                stored.question = question
                found.append(stored)
        return [each for each in found if not each.answer]


def pending_threads(root: Path, report: Callable[[str], None]) -> list[Pending]:
    """Lists the threads with pending work, except sub-agents'. Old threads add nothing to its cost.

    One with a damaged file is reported and left out.
    """
    names = {
        *names_in(root / "inbox"),
        *(name.removesuffix(".json") for name in names_in(root / FOLDER)),
    }
    found = []
    for path in (root / "threads" / f"{name}.jsonl" for name in sorted(names)):
        try:
            if (header := read_header(path)) and not header.parent:
                found.append(Pending.of(Thread(path, header.id, header.resource)))
        except StorageError as error:
            report(str(error))
    return list(filter(None, found))
