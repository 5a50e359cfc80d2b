"""Making sure that a run takes what was sent to a thread.

A sender stores its message, and then starts a run unless a process has a lease on the thread. A process drops its
lease, and then starts a run if a message is waiting. In any order, at least one of the two sees the other's step.
"""

import time
from contextlib import suppress

from agentcli.config.settings import Settings
from agentcli.core.errors import AgentError, StorageError
from agentcli.core.messages import Json
from agentcli.threads import state_files
from agentcli.threads.leases import ThreadLease, lease_holders
from agentcli.threads.sent import SentMessages
from agentcli.threads.state import StateFile, ThreadState
from agentcli.threads.tasks import QueueFiles, Task
from agentcli.threads.thread import Thread
from agentcli.workspace.processes import describe_suspended


def is_leased(thread: Thread) -> bool:
    return bool(lease_holders(thread.root, thread.id))


def suspended_holder(thread: Thread) -> str | None:
    """Says so if a process with a lease on the thread is suspended, and so notices nothing."""
    return describe_suspended(
        (each.pid for each in lease_holders(thread.root, thread.id)), "has the thread open"
    )


async def wake(thread: Thread, given: Settings, config: str | None = None, agent: str | None = None) -> bool:
    """Starts a detached run where the thread last worked, unless it has a run or is stopped. Returns whether it did.

    A queued task waits for its turn.
    """
    if is_leased(thread) or StateFile(thread).is_stopped:
        return False
    queue = QueueFiles(thread.root)
    if Task.path(thread).exists() and not thread.first_prompt():
        queue.add(thread)  # its start has failed, and only the queue gives it its approvals and limits
    if not queue.has(thread):
        return await start_run(thread, given, config, agent)
    from agentcli.app.task_queue import advance, change_task

    change_task(thread, given, config, agent)
    started = await advance(thread.root)
    if problem := started.get(thread.id):
        raise AgentError(problem)
    return thread.id in started


async def start_run(thread: Thread, given: Settings, config: str | None, agent: str | None) -> bool:
    from agentcli.app.detach import DetachedSpec, Resumption

    async with state_files.locked(thread.root, thread.id, "wake"):  # so that many senders start one run
        if is_leased(thread):
            return False
        chunks = await DetachedSpec(thread, Resumption(given, config, agent)).start()
    if chunks[-1].type == "run-end" and (end := chunks[-1].payload)["exitCode"]:
        raise AgentError(f"no run could start on thread {thread.id}: {end['message']}")
    return True


def as_settings(approvals: Json) -> Settings:
    """Turns stored approvals into the settings of the run that gets them."""
    return Settings.parse(
        {key: approvals[key] for key in ("allow", "auto") if approvals.get(key)}, "approvals"
    )


def approvals_of_next_message(thread: Thread, since: float = 0) -> Json | None:
    """Returns what came with the oldest message that is waiting to wake a thread, or None if there is none."""
    sent = SentMessages(thread)
    waiting = (each for each in sent.waiting() if each.wakes and each.sent_at / 1e9 > since)
    return next(map(sent.approvals, waiting), None)


class HeldLease:
    """This process's lease on a thread."""

    def __init__(self, thread: Thread, mode: str) -> None:
        self._thread = thread
        self._since = time.time()
        self._earlier_answers: set[str] = set()
        with suppress(StorageError, OSError):  # the run names the damage
            self._earlier_answers = _answers(StateFile(thread).read())
        self._lease: ThreadLease | None = None
        with suppress(OSError):  # the first write to the thread says what is wrong with the data directory
            self._lease = ThreadLease(thread.root, thread.id, mode)

    @property
    def id(self) -> str:
        return self._lease.id if self._lease else ""

    async def leave(self, *, wakes: bool, has_taken_turn: bool) -> None:
        """Drops the lease and, with `wakes`, has another run take what this one was sent and did not take."""
        if self._lease is None:
            return
        self._lease.close()
        self._lease = None
        # Avoid a restart loop: if this run failed before its first turn, only newer messages start another.
        since = 0 if has_taken_turn else self._since
        with suppress(AgentError, OSError):  # `status` then shows the thread as unattended
            if wakes and (approvals := self._approvals_for_next_run(since)) is not None:
                await wake(self._thread, as_settings(approvals))

    def _approvals_for_next_run(self, since: float) -> Json | None:
        state = StateFile(self._thread).read()
        if _answers(state) - self._earlier_answers:
            return {}  # it resumes the run that asked, and so has its approvals
        if any(not each.task_id for each in state.open_questions):
            return None  # the next run could take no message either, and would start another in its turn
        return approvals_of_next_message(self._thread, since)


def _answers(state: ThreadState) -> set[str]:
    return {each.key for each in state.questions if each.answer}
