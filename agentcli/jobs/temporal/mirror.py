"""Copies a workflow's history into the job's folder.

Any number of processes may do so at once, and be killed at any point: each step holds the folder's lock, and a
byte of output is written only if the file is too short to hold it already.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from agentcli.core.files import wait_for_lock, write_private
from agentcli.core.launch import Outcome
from agentcli.core.messages import encode, to_json
from agentcli.jobs.job import Job
from agentcli.jobs.matching import SEARCHED, OutputMatcher
from agentcli.jobs.output import Output
from agentcli.jobs.output_reader import read_at, size_of
from agentcli.jobs.store import JobStore
from agentcli.jobs.temporal.protocol import AttemptResult, OutputHeader


class Printed(NamedTuple):
    header: OutputHeader
    log: bytes
    events: bytes
    at: float


class Ended(NamedTuple):
    ending: AttemptResult
    at: float | None = None


class Cursor(NamedTuple):
    """A position in a workflow's history."""

    token: str
    event_id: int


@dataclass
class Progress:
    """The content of remote.json: how much of the history has been copied."""

    log: int = 0
    events: int = 0
    piece: list[int] = field(default_factory=list)  # the attempt and number of the last piece copied
    token: str = ""
    event_id: int = 0
    queue: str | None = None  # where a sub-agent must be resumed


class Mirror:
    """Mirrors one workflow, which covers a job from its start or resumption to its end or suspension."""

    def __init__(self, store: JobStore, job: Job) -> None:
        self.job = job
        self.finished = False
        self._resumes = job.resumes
        self._store = store
        self._path = store.folder(job.id) / "remote.json"
        self._matcher = OutputMatcher(store, job)
        self._matched = 0  # the size of the log when the matcher was last fed

    def begin(self) -> None:
        """Stores the job, and records that the new workflow's output goes after what the files hold."""
        log, events = size_of(self._store.log(self.job.id)), size_of(self._store.events(self.job.id))
        self._save(Progress(log, events, queue=self.progress().queue))
        self._store.save(self.job)

    def progress(self) -> Progress:
        with suppress(FileNotFoundError, ValueError):  # without it, the history is read from its start
            return Progress(**json.loads(self._path.read_bytes()))
        return Progress()

    def reload(self) -> bool:
        """Reloads the job. Returns False once any process has recorded the end of this workflow."""
        job = None if self.finished else self._store.load(self.job.id)
        self.finished = not (job and job.active and job.resumes == self._resumes)
        self.job = job or self.job
        return not self.finished

    def mark_admitted(self) -> None:
        with self._editing() as job:
            job.admitted = True

    def set_note(self, text: str | None) -> None:
        with self._editing() as job:
            job.note = text

    def mark_retry_pending(self, attempt: int) -> None:
        with self._editing() as job:
            if job.status == "running" and job.attempt < attempt:
                job.status = "pending"

    def apply(self, updates: Sequence[Printed | Ended], cursor: Cursor | None = None) -> None:
        with self._editing() as job:
            if self.finished:
                return
            progress, log, events = self.progress(), bytearray(), bytearray()
            for item in updates:
                if isinstance(item, Ended):
                    self._conclude(job, item, progress)
                    break
                if (numbers := [item.header.attempt, item.header.number]) > progress.piece:
                    progress.piece = numbers
                    log += item.log
                    events += item.events
                    if item.header.attempt > job.attempt:
                        job.attempt, job.started_at = item.header.attempt, item.at - item.header.elapsed
                        job.status, job.note, job.worker = "running", None, item.header.worker
            if progress.piece != self.progress().piece:
                self._write(job, bytes(log), bytes(events), progress)
            if cursor and cursor.event_id > progress.event_id and job.active:
                progress.token, progress.event_id = cursor.token, cursor.event_id
            self._save(progress)

    def flush_matches(self, *, at_once: bool = False) -> None:
        if not self.finished:
            self._matcher.flush(at_once=at_once)

    def _conclude(self, job: Job, ended: Ended, progress: Progress) -> None:
        ending, at = ended
        if ending.copied_log:
            ending = ending.replacing(ending.copied_log, str(self._store.log(job.id)))
        if ending.status != "completed" and self._store.flagged(job.id, "cancel"):
            job.conclude(Outcome("cancelled", usage=ending.usage))
        else:
            job.conclude(Outcome(ending.status, ending.result, ending.error, ending.question, ending.usage))
        if job.ended and at:
            job.completed_at = at
        progress.queue = ending.resume_queue

    def _write(self, job: Job, log: bytes, events: bytes, progress: Progress) -> None:
        log_path = self._store.log(job.id)
        new_log = log[max(0, size_of(log_path) - progress.log) :]
        new_events = events[max(0, size_of(self._store.events(job.id)) - progress.events) :]
        progress.log += len(log)
        progress.events += len(events)
        if job.wake_on and (size := size_of(log_path)) != self._matched:  # another process has written since
            self._matcher.continue_line(_last_line(read_at(log_path, max(0, size - SEARCHED))))
        output = Output(self._store, replace(job, wake_on=None))
        output.write(new_log)
        if new_events:
            output.write_events(new_events)
        output.close()
        self._matcher.feed(new_log)
        self._matched = size_of(log_path)

    def _save(self, progress: Progress) -> None:
        write_private(self._path, encode(to_json(asdict(progress))))

    @contextmanager
    def _editing(self) -> Iterator[Job]:
        """Locks the folder and yields the current job. Changes are published, unless the workflow has finished."""
        try:
            lock = os.open(self._path.parent, os.O_RDONLY)  # a lock file would recreate a deleted folder
        except FileNotFoundError:
            self.finished = True
            yield replace(self.job)
            return
        try:
            wait_for_lock(lock, self._path.parent)
            active = self.reload()
            job = replace(self.job)
            yield job
            if active and job != self.job:
                self._store.publish(job)
                self.job, self.finished = job, not job.active
        finally:
            os.close(lock)


def _last_line(data: bytes) -> bytes:
    return data[max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 :]
