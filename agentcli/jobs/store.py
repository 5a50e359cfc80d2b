"""Job folders under the data directory. docs/storage.md describes the layout."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from agentcli.core import wakeup
from agentcli.core.errors import StorageError, UsageError
from agentcli.core.files import (
    file_name,
    is_locked,
    names_in,
    open_private,
    read_versioned,
    wait_for_lock,
    write_even_if_full,
    write_private,
)
from agentcli.core.messages import to_json
from agentcli.jobs.job import FORMAT, Job
from agentcli.threads.inbox import Inbox

# While a job's supervisor lives, only it writes job.json. Others send it requests as these empty files.
# The supervisor itself sets "unsaved" while the disk has no room for job.json.
Flag = Literal["foreground", "promote", "cancel", "unsaved"]


class JobStore:
    def __init__(self, root: Path, report: Callable[[str], None] = lambda _: None) -> None:
        """`report` is told of each damaged job that a listing leaves out, and of what else holds a job up."""
        self.root = root
        self._report = report
        self._reported: set[str] = set()

    def report_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self._report(message)

    def folder(self, job_id: str) -> Path:
        return self.root / "jobs" / job_id

    def log(self, job_id: str) -> Path:
        return self.folder(job_id) / "log"

    def events(self, job_id: str) -> Path:
        return self.folder(job_id) / "events"

    def supervisor_lock(self, supervisor: str) -> Path:
        return self.root / "supervisors" / supervisor

    def is_alive(self, supervisor: str) -> bool:
        return is_locked(self.supervisor_lock(supervisor))

    def has_thread(self, thread_id: str) -> bool:
        """Tells whether there is a thread to deliver to. A run without memory has none."""
        return (self.root / "threads" / f"{file_name(thread_id)}.jsonl").exists()

    def inbox(self, thread_id: str) -> Inbox:
        return Inbox.of(self.root, thread_id)

    def outstanding(self, thread_id: str | None = None) -> list[Job]:
        """Returns the jobs whose results have not been answered, oldest first. Old jobs add nothing to its cost."""
        inboxes = [self.inbox(thread_id)] if thread_id else Inbox.all(self.root)
        jobs = self.load_all(job_id for inbox in inboxes for job_id in inbox.job_ids())
        return [job for job in jobs if not self._discard_if_orphaned(job)]

    def refuse_older_work(self, jobs: Iterable[Job]) -> None:
        """Raises `UsageError` if an earlier version's supervisor still runs one of some jobs."""
        for job in jobs:
            if job.format < FORMAT and job.active and job.launch and self.is_alive(job.supervisor):
                raise UsageError(
                    f"job {job.id} ({job.tool_name}) of thread {job.thread_id!r} is still run by the agentcli that you "
                    f"had before upgrading, so nothing was done. Let it end, or end it with: kill {job.supervisor_pid}"
                )

    def require_readable(self, thread_id: str | None = None) -> None:
        """Raises `StorageError` if a pending result's job cannot be read, so that `outstanding` leaves it out."""
        for inbox in [self.inbox(thread_id)] if thread_id else Inbox.all(self.root):
            for job_id in inbox.job_ids():
                self.load(job_id)

    def _discard_if_orphaned(self, job: Job) -> bool:
        """Drops the result of a job whose sub-agent has ended, and so will never collect it."""
        if not (job.ended and job.parent_id):
            return False
        if self.exists(job.parent_id) and not any(parent.ended for parent in self.load_all([job.parent_id])):
            return False
        inbox = self.inbox(job.thread_id)
        inbox.discard([entry.key for entry in inbox.entries() if entry.job_id == job.id])
        return True

    def all(self) -> list[Job]:
        return self.load_all(job_id for job_id in self.ids() if not self.flagged(job_id, "foreground"))

    def orphaned_commands(self, thread_id: str) -> list[Job]:
        """Returns a thread's foreground commands whose supervisor has died before they ended."""
        jobs = self.load_all(job_id for job_id in self.ids() if self.flagged(job_id, "foreground"))
        running = (job for job in jobs if job.thread_id == thread_id and job.active and job.launch)
        return [job for job in running if not self.is_alive(job.supervisor)]

    def load_all(self, job_ids: Iterable[str]) -> list[Job]:
        """Returns the jobs, oldest first. One that cannot be read is reported and left out."""
        jobs = []
        for job_id in job_ids:
            try:
                jobs.append(self.load(job_id))
            except StorageError as error:
                self.report_once(str(error))
        return sorted(filter(None, jobs), key=lambda job: job.created_at)

    def exists(self, job_id: str) -> bool:
        return os.path.exists(self.folder(job_id) / "job.json")

    def ids(self) -> list[str]:
        return names_in(self.root / "jobs")

    def load(self, job_id: str) -> Job | None:
        path = self.folder(job_id) / "job.json"
        try:
            data = read_versioned(path, FORMAT)
            if (job := Job.load(data)).id != job_id:
                raise ValueError(f"it is the file of job {job.id}")
            return job
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (
            ValueError,
            TypeError,
            KeyError,
            AttributeError,
            RecursionError,
            IsADirectoryError,
            PermissionError,
        ) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise StorageError(
                f"{path} is damaged ({cause}); delete its folder to go on without it"
            ) from None

    def save(self, job: Job) -> None:
        write_private(self.folder(job.id) / "job.json", _encoded(job))

    def publish(self, job: Job) -> None:
        """Saves a job and wakes whoever watches its thread."""
        write_even_if_full(self.folder(job.id) / "job.json", _encoded(job))
        self.announce(job)

    def try_publish(self, job: Job) -> bool:
        """Publishes for a supervisor. Returns False on a full disk, where it must keep the job and try again."""
        try:
            # A job that was deleted stays deleted, and one that was cancelled in our place stays cancelled.
            stored = self.load_all([job.id]) if self.flagged(job.id, "cancel") else []
            if self.exists(job.id) and not any(each.ended for each in stored):
                self.save(job)
                self.announce(job)
            self.unflag(job.id, "unsaved")
        except OSError:
            with suppress(OSError):
                self.flag(job.id, "unsaved")  # an empty file needs no room
            return False
        return True

    def announce(self, job: Job) -> None:
        wakeup.notify(self.root, job.thread_id, job.id)

    def remove(self, job_id: str) -> None:
        from shutil import rmtree

        rmtree(self.folder(job_id), ignore_errors=True)

    def flag(self, job_id: str, flag: Flag) -> None:
        os.close(open_private(self.folder(job_id) / flag))

    def unflag(self, job_id: str, flag: Flag) -> None:
        (self.folder(job_id) / flag).unlink(missing_ok=True)

    def is_unwanted(self, job_id: str) -> bool:
        """Tells whether a job should be stopped. Deleting its folder does not withdraw a request to cancel it."""
        return self.flagged(job_id, "cancel") or not self.exists(job_id)

    def flagged(self, job_id: str, flag: Flag) -> bool:
        return (self.folder(job_id) / flag).exists()

    def move_to_background(self, job: Job) -> None:
        """Turns a foreground call into a job whose result will be delivered to the thread."""
        self.inbox(job.thread_id).expect_result(job.id)
        self.unflag(job.id, "foreground")

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Holds the lock under which a dead supervisor's jobs are taken over."""
        path = self.root / "jobs" / ".lock"
        with open(open_private(path), "rb") as lock:
            wait_for_lock(lock.fileno(), path)
            yield


def _encoded(job: Job) -> bytes:
    # The escapes keep the surrogates of a path that is not UTF-8.
    return to_json(job.dump()).encode(errors="backslashreplace")
