"""Finding and following one detached run, for a caller that knows only the run's id."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agentcli.app.follow import RunFollower
from agentcli.app.pending import pending_threads
from agentcli.app.run_log import RunLog
from agentcli.app.run_notes import live_run
from agentcli.app.status import notable_threads
from agentcli.app.wake import is_leased
from agentcli.core.chunks import Chunk
from agentcli.core.errors import AgentError
from agentcli.core.events import Failed, RunEnded
from agentcli.threads.thread import Thread

_RECENT = 1000  # chunks, among which a live run has one


class RunCursor(NamedTuple):
    """A place in a run. After a question, whichever run takes the answer counts as the same."""

    thread: Thread
    run_id: str
    position: int
    question_id: str | None = None

    async def batches(self) -> AsyncGenerator[list[Chunk], None]:
        """Yields the run's chunks up to a `run-end`, even if it was killed."""
        run_id, was_leased = self.run_id, True
        with closing(RunFollower(self.thread, self.position)) as follower:
            while (entries := follower.read()) or was_leased:
                batch = []
                for chunk, *_ in entries:
                    if chunk.type == "question-answered" and chunk.payload["questionId"] == self.question_id:
                        run_id = chunk.run_id
                    if chunk.run_id == run_id:
                        batch.append(chunk)
                        if chunk.type == "run-end":
                            yield batch
                            return
                if batch:
                    yield batch
                was_leased = is_leased(self.thread)  # before the next read, which then has a last word
                await (asyncio.sleep(0) if entries or not was_leased else follower.wait())
        problem = f"the run was cut off; `agentcli attach --thread {self.thread.id}` goes on with it"
        events = Failed(AgentError(problem)), RunEnded("error", problem, thread_id=self.thread.id)
        yield [Chunk(each.type, each.payload, run_id) for each in (event.chunk() for event in events)]


def question_of_call(root: Path, run_id: str, call_id: str) -> RunCursor | None:
    """Finds where a run asked about a call, if that question is still open."""
    for pending in pending_threads(root, lambda _: None):
        asked = {each.question.question_id for each in pending.questions if each.question.id == call_id}
        cursor = None
        for position, (chunk, *_) in RunLog(pending.thread).newest_first() if asked else ():
            if not cursor and chunk.type == "question" and chunk.payload["questionId"] in asked:
                cursor = RunCursor(pending.thread, chunk.run_id, position, chunk.payload["questionId"])
            if cursor and chunk.run_id == run_id:  # models may use one call id in many threads
                return cursor
    return None


def thread_of_live_run(root: Path, run_id: str) -> Thread | None:
    for thread in filter(live_run, notable_threads(root)):
        entries = islice(RunLog(thread).newest_first(), _RECENT)
        types = [entry.chunk.type for _, entry in entries if entry.chunk.run_id == run_id]
        if types and "run-end" not in types:
            return thread
    return None


def recent_runs(thread: Thread) -> list[str]:
    """Returns the ids of the runs that wrote last, the latest first."""
    entries = islice(RunLog(thread).newest_first(), _RECENT)
    return list(dict.fromkeys(entry.chunk.run_id for _, entry in entries))
