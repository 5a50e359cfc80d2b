"""Reaching a thread from outside its run: sending it a message, answering its question, and waking it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentcli.app import wake
from agentcli.app.answers import answer_question, answer_with_message
from agentcli.app.pending import Pending
from agentcli.app.task_queue import advance, change_task
from agentcli.app.worktrees import sandbox_of
from agentcli.config.settings import Settings
from agentcli.core.clipping import clip
from agentcli.core.errors import AgentError, StorageError, UsageError, explain
from agentcli.core.messages import EVENT, Json, Message
from agentcli.core.questions import Answer, Question
from agentcli.jobs.store import JobStore
from agentcli.loop import wording
from agentcli.threads import state_files
from agentcli.threads.origin import Origin
from agentcli.threads.sent import SentMessages
from agentcli.threads.state import StateFile
from agentcli.threads.tasks import QueueFiles, Task
from agentcli.threads.thread import Thread
from agentcli.workspace.processes import MARK_VARIABLE

_MAX_SENDER = 100
_KEYED = "key"  # starts the id of a message that was sent with a key


class Receipt(NamedTuple):
    thread_id: str
    message_id: str
    is_repeat: bool  # its key had been used, so it was dropped
    has_started_run: bool = False
    warning: str | None = None  # what is in the stored message's way


class Waking(NamedTuple):
    """What a run gets if a message starts it."""

    approvals: Json
    config: str | None = None


async def send_message(thread: Thread, message: Message, waking: Waking | None, *, queue: bool) -> Receipt:
    """Stores a message for a thread, exactly once. With `waking`, a detached run is started unless one is there."""
    sent, is_own = SentMessages(thread), _is_inside_job_of(thread)
    was_to_wake, waking = bool(waking), None if is_own else waking
    if waking and message.kind != EVENT and _is_sandboxed_task(thread):
        waking = waking._replace(approvals=waking.approvals | {"auto": True})
    if waking:
        await _require_resumable(thread, wake.as_settings(waking.approvals), waking.config)
    async with state_files.locked(thread.root, thread.id, "send"):
        if not thread.path.exists():  # or a later thread of that id would get the message
            raise UsageError(f"thread {thread.id!r} has been deleted, so the message was not sent")
        if not (is_repeat := message.id.startswith(_KEYED) and sent.has_had(message.id)):
            key = sent.add(
                message, queue=queue, wake=bool(waking), approvals=waking.approvals if waking else None
            )
            if message.kind != EVENT and not is_own:  # it is the user's word
                StateFile(thread).lift_stop()
                with suppress(StorageError):  # the run that takes the message names the damage
                    await answer_with_message(thread, message.text, key)
    receipt = Receipt(thread.id, message.id, is_repeat)
    if is_own and was_to_wake and not wake.is_leased(thread):
        return receipt._replace(
            warning="a thread's own job starts no run on it, so the message waits for the next"
        )
    # A repeat may follow a sender that was killed before it could wake the thread.
    if not (waking and any(each.id == message.id for each in sent.waiting())):
        return receipt
    try:
        has_started = await wake.wake(thread, wake.as_settings(waking.approvals), waking.config)
    except (AgentError, OSError) as error:
        raise AgentError(f"the message is stored, so do not send it again, but {explain(error)}") from None
    return receipt._replace(has_started_run=has_started, warning=_obstacle(thread))


async def answer_and_go_on(thread: Thread, question_id: str, answer: Answer) -> Question:
    """Answers an open question. If the run that asked is gone, another goes on with its approvals."""
    nothing = Settings.model_construct()
    await _require_resumable(thread, nothing, None)
    question = await answer_question(thread, question_id, answer)
    try:
        await wake.wake(thread, nothing)
    except (AgentError, OSError) as error:
        raise AgentError(f"the answer is stored, so do not give it again, but {explain(error)}") from None
    return question


async def wake_pending(
    threads: list[Thread],
    given: Settings,
    on_error: Callable[[str], None],
    config: str | None = None,
    agent: str | None = None,
) -> list[Thread]:
    """Starts a detached run for each thread that has pending work and no run, and returns those threads."""
    woken, queued = [], [each for each in threads if QueueFiles(each.root).has(each)]
    for thread in queued:
        change_task(thread, given, config, agent)
    for thread in (each for each in threads if each not in queued):
        try:
            if Pending.of(thread) and await wake.wake(thread, given, config, agent):
                woken.append(thread)
        except (AgentError, OSError) as error:
            on_error(str(explain(error)))
    if queued:  # last, as those that were cut off have the first right to a place
        QueueFiles(root := queued[0].root).resume()
        started = await advance(root)
        for problem in filter(None, started.values()):
            on_error(problem)
        woken += [each for each in queued if started.get(each.id, "not yet") is None]
    return woken


def make_message(text: str, sender: str | None, key: str | None) -> Message:
    """Makes the user's message or, with a `sender`, an outside event."""
    if not text.strip():
        raise UsageError("there is no message; give one as an argument or on stdin")
    if key == "":
        raise UsageError("--key cannot be empty; leave it out, or name what happened, as in build-1234")
    message = Message.user(text)
    if sender is not None:
        if not (sender.strip() and sender.isprintable() and len(sender) <= _MAX_SENDER):
            raise UsageError(f"--from takes a name of one line, up to {_MAX_SENDER} characters")
        message = Message.user(wording.outside_event(sender, text := clip(text)), EVENT)
        message.metadata = {"from": sender, "text": text}
    if key is not None:
        from hashlib import sha256

        # The thread itself then tells whether the key was used, with no second record that a crash could split from it.
        message.id = _KEYED + sha256(os.fsencode(key)).hexdigest()[:32]
    return message


def _obstacle(thread: Thread) -> str | None:
    """Says what will keep a stored message from being acted on."""
    if suspension := wake.suspended_holder(thread):
        return f"the message waits, because {suspension}"
    if StateFile(thread).is_stopped:
        return "the thread was stopped, so the message waits until you send it one of your own"
    if (queue := QueueFiles(thread.root)).has(thread) and queue.pause_reason:
        return "the message waits, as the queue is paused; see `agentcli status`"
    state = StateFile(thread).read()
    if asked := state.open_questions:
        return f"the message waits behind a question: {asked[0].summary}"
    if state.run and state.run.retry:
        return f"the message waits for the provider; {state.run.retry.summary}"
    if (origin := Origin.load(thread.root, thread.id)) and not os.path.isdir(origin.directory):
        return f"{origin.directory}, where the thread works, is gone, so no tool can run"
    return None


def _is_sandboxed_task(thread: Thread) -> bool:
    """A task works unasked in its sandbox, also on the user's later messages."""
    task, sandbox = Task.load(thread), sandbox_of(thread)
    return bool(task and task.settings.get("auto") and sandbox and sandbox.read().is_kept)


def _is_inside_job_of(thread: Thread) -> bool:
    """Tells whether this process was started by the thread's own agent, which could so wake itself for ever."""
    marks = [mark for mark in os.environ.get(MARK_VARIABLE, "").split() if mark.isalnum()]
    return any(job.thread_id == thread.id for job in JobStore(thread.root).load_all(marks))


async def _require_resumable(thread: Thread, given: Settings, config: str | None) -> None:
    """Raises what would keep a run from starting, before anything is stored."""
    if not (wake.is_leased(thread) or QueueFiles(thread.root).has(thread)):
        from agentcli.app.resume import resume_session
        from agentcli.loop.run_context import Frontend

        await resume_session(
            thread, given, Frontend("detached"), config=Path(config) if config else None
        ).aclose()
