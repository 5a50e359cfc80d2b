"""The process of a detached run. It reads a `DetachedSpec` on stdin, and holds a session open.

While jobs that nobody waits for go on, it stays after its run's end, and takes another run for what they report.
"""

import asyncio
import json
import os
import pickle
import re
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from agentcli.app.detach import DetachedSpec, SessionSnapshot
from agentcli.app.process import abort_on_signals
from agentcli.app.resume import resume_session
from agentcli.app.run_notes import NotesWriter
from agentcli.app.runtime import Runtime
from agentcli.app.session import Session
from agentcli.app.task_queue import TaskPlace
from agentcli.app.wake import approvals_of_next_message, as_settings
from agentcli.core.chunks import Chunk
from agentcli.core.errors import explain
from agentcli.core.events import Failed, RunEnded, empty_run
from agentcli.core.messages import Json, encode, new_id, to_json
from agentcli.loop.run import RunProgress
from agentcli.loop.run_context import Frontend
from agentcli.threads import endings
from agentcli.threads.replay import is_prompt
from agentcli.threads.sent import SentMessages
from agentcli.threads.state import StateFile
from agentcli.threads.tasks import Task


class DetachedRun:
    """The `Host` of the session. It keeps each run's notes, and lets its caller go once the prompt is safe."""

    def __init__(self, spec: DetachedSpec, caller: BinaryIO) -> None:
        self._thread = spec.thread
        self._spec = spec
        self._caller = caller
        self._sessions: list[Session] = []  # our own, and perhaps one that answers a message
        self._notes: NotesWriter | None = None  # of the latest run
        self._early: list[Chunk] = []  # what the caller gets if the run ends before it is let go
        self._is_signalled = False
        self._has_failed = False
        self._is_holding = False  # a copy of the prompt is in the inbox
        self._place = TaskPlace(spec.thread, task) if (task := Task.load(spec.thread)) else None
        self._frontend = Frontend("detached", place=self._place)

    async def serve(self) -> None:
        try:
            session = self._watched(self._open_session())
        except Exception as error:
            if self._place:
                self._place.note_end(error)
            _report_failure(self._caller, error)
            return
        if self._place:
            self._place.claim()
        abort_on_signals(self._abort)
        try:
            await session.stay_open(self, list(self._spec.prompt))
        except Exception as error:
            _report_failure(self._caller, error)
        finally:
            await session.aclose(wakes=not self._is_signalled)
            if self._place:
                self._give_up_place(self._place)
                await self._place.aclose()

    def is_done(self) -> bool:
        return self._is_signalled or self._has_failed

    async def after_run(self, session: Session, end: Json) -> None:
        self._has_failed = end["reason"] != "done"
        if self._place:
            if not self._is_signalled:
                self._place.note_end(run.error if (run := session.current_run) else None)
            self._give_up_place(self._place)
        notes, has_caller = self._notes, not self._caller.closed
        if notes:
            notes.end(end, time.time())
        if has_caller:
            if notes:
                notes.mark_seen()
            _report(self._caller, self._early)
        elif (warning := await session.run_on_idle(end)) and notes:
            notes.warn(warning)
            endings.mark_unseen(self._thread)  # somebody may have seen the end while the command ran
        if notes:
            notes.close()
        self._notes = None

    async def answer_message(self) -> None:
        approvals = as_settings(approvals_of_next_message(self._thread) or {})
        session = self._watched(resume_session(self._thread, approvals, self._frontend))
        try:
            async for batch in session.run_once("wake", []).batches:
                end = batch[-1].payload
            await self.after_run(session, end)
        finally:
            self._sessions.remove(session)

    def _give_up_place(self, place: TaskPlace) -> None:
        # A signal that is not the user's `stop` may be a shutdown, into which no task should be started.
        place.give_up(starts_next=not self._is_signalled or StateFile(self._thread).is_stopped)

    def _open_session(self) -> Session:
        thread, source = self._thread, self._spec.source
        if isinstance(source, SessionSnapshot):
            runtime = Runtime(source.config, source.config_path, thread.root)
            return runtime.session(source.agent, source.options, thread, self._frontend, source.directory)
        config = Path(source.config) if source.config else None
        return resume_session(thread, source.given, self._frontend, config=config, agent=source.agent)

    def _watched(self, session: Session) -> Session:
        self._sessions.append(session)
        session.publisher.listeners.append(partial(self._take, session))
        return session

    def _abort(self, exit_code: int) -> None:
        self._is_signalled = True
        for session in self._sessions:
            session.abort(exit_code)

    def _take(self, session: Session, chunk: Chunk) -> None:
        if not (run := session.current_run):
            return
        if chunk.type == "run-start":
            with suppress(OSError):  # a full disk costs the replay; the thread is the record
                self._notes = NotesWriter(self._thread, chunk, session.publisher.writer_id)
        elif self._notes and chunk.type == "notice" and chunk.payload["kind"] == "warning":
            self._notes.warn(chunk.payload["message"])
        if self._place and chunk.type == "start":
            self._place.note_turn()
        if self._is_holding and (run.turns or _ends_by_itself(chunk)):
            self._is_holding = False
            with suppress(OSError):
                SentMessages(self._thread).drop_copies(session.lease_id)
        if not self._caller.closed:
            self._early.append(chunk)
            if not run.prompt or (_lets_caller_go(chunk) and self._secure_prompt(session, run)):
                _report(self._caller, self._early[:1])

    def _secure_prompt(self, session: Session, run: RunProgress) -> bool:
        """Makes sure that the prompt outlasts this process, which may wait all night for the thread."""
        prompt = run.prompt[-1]
        # A caller of --messages may choose an id that is no part of a file's name.
        if not run.turns and is_prompt(prompt) and re.fullmatch(r"[a-z0-9]{1,40}", prompt.id):
            try:
                SentMessages(self._thread).hold(prompt, session.lease_id)
            except OSError:
                return False
            self._is_holding = True
        return True


def _lets_caller_go(chunk: Chunk) -> bool:
    """Tells whether the prompt is stored, or the run has begun a wait that its caller should not have to share."""
    notice = chunk.payload if chunk.type == "notice" else {}
    return (
        chunk.type == "start"
        or notice.get("kind") == "progress"
        or notice.get("message", "").startswith("waiting")
    )


def _ends_by_itself(chunk: Chunk) -> bool:
    """A signal does not count: it may be a shutdown, after which the prompt is still pending."""
    return chunk.type == "run-end" and chunk.payload["reason"] != "aborted"


def _report(caller: BinaryIO, chunks: list[Chunk]) -> None:
    if not caller.closed:
        with suppress(BrokenPipeError), caller:
            caller.write(encode(to_json([chunk.dump() for chunk in chunks]) + "\n"))


def _report_failure(caller: BinaryIO, error: Exception) -> None:
    explained = explain(error)
    _report(caller, empty_run(RunEnded(explained.reason, str(explained)), new_id(), Failed(explained)))


async def _main(request: Json, caller: BinaryIO) -> None:
    try:
        sys.path += request["path"]
        run = DetachedRun(pickle.loads(bytes.fromhex(request["spec"])), caller)
    except Exception as error:
        _report_failure(caller, error)
    else:
        await run.serve()


if __name__ == "__main__":
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a hook prints must not reach the caller's pipe
    asyncio.run(_main(json.load(sys.stdin.buffer), pipe))
