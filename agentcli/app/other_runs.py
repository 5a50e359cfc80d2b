"""The runs that other processes take on a session's thread, as a front end that has the session open shows them."""

from dataclasses import replace
from itertools import takewhile

from agentcli.app.follow import RunFollower, start_of_open_step
from agentcli.app.old_journals import import_journals
from agentcli.app.run_log import RunLog
from agentcli.app.run_notes import detached_runs, live_run, mark_all_seen, unseen_warnings
from agentcli.app.session import Session
from agentcli.core.chunks import Chunk
from agentcli.core.events import Aborted, CallProgress
from agentcli.core.files import is_locked
from agentcli.core.messages import Message, ToolCall, open_calls, timestamp
from agentcli.threads.endings import LastEnding

_TURN_ENDS = ("finish", "abort", "error", "run-end")
_ALWAYS_SHOWN = ("message-received", "check")


class OtherRuns:
    """Takes up where the thread's stored messages leave off, which is at the start of a step in progress."""

    def __init__(self, session: Session) -> None:
        self._thread = thread = session.require_thread()
        self._own = session.publisher.writer_id
        import_journals(thread.root)
        self._joins_a_turn = is_locked(thread.path)
        step = start_of_open_step(thread) if self._joins_a_turn else None
        self._open_step = step[1] if step else None
        self.follower = RunFollower(thread, step[0] if step else RunLog(thread).end())
        self.is_in_turn = self._joins_a_turn
        self._detached = {each.writer for each in detached_runs(thread)}
        self._turn_taker: str | None = None  # None for the turn that we joined
        self._calls: set[str] = set()  # that have been shown, in this turn

    def settled(self, history: list[Message]) -> list[Message]:
        """Leaves out what the turn in progress has not finished, which `take` gives."""
        history = list(takewhile(lambda each: each.id != self._open_step, history))
        waiting = open_calls(history) if self._joins_a_turn else []
        return [replace(each, parts=[part for part in each.parts if part not in waiting]) for each in history]

    def take(self) -> list[Chunk]:
        """Returns some of the chunks that are new. It returns none only when there are no more."""
        was_locked, shown = self.is_in_turn and is_locked(self._thread.path), list[Chunk]()
        while not shown and (entries := self.follower.read()):
            for chunk, writer, _ in entries:
                if writer != self._own and self._is_shown(chunk, writer):
                    shown += [*self._missing_call(chunk), chunk]
                elif writer == self._own and chunk.type == "start" and self.is_in_turn:
                    self.is_in_turn = False
                    shown.append(Aborted().chunk())  # its process was killed, and our session resumes it
        if not shown and self.is_in_turn and not (was_locked or is_locked(self._thread.path)):
            self.is_in_turn = False
            return [Aborted().chunk()]  # its process was killed
        return shown

    def answer(self, message_id: str) -> list[Message]:
        """Finds the stored answer of a step, if it has usage."""
        found = next((each for each in self._thread.newest_first() if each.id == message_id), None)
        return [found] if found and found.usage else []

    def answers_so_far(self) -> list[Message]:
        """Returns the answers that a detached run in progress has had, oldest first."""
        if not (run := live_run(self._thread)):
            return []
        since, answers = (
            timestamp(run.started_at),
            (each for each in self._thread.newest_first() if each.usage),
        )
        return [*takewhile(lambda each: each.created_at >= since, answers)][::-1]

    def take_ending(self, *, marks_seen: bool) -> tuple[LastEnding | None, list[str]]:
        """Returns how the last detached run ended, and the runs' warnings, unless somebody has seen them."""
        runs, ending = detached_runs(self._thread), LastEnding.load(self._thread)
        is_news = ending and not ending.is_seen and any(not each.is_seen for each in runs)
        if marks_seen:
            mark_all_seen(self._thread)
        return ending if is_news else None, unseen_warnings(runs)

    def _is_shown(self, chunk: Chunk, writer: str) -> bool:
        """Turns take the thread's lock, so only they are sure not to cut into an answer of our own."""
        if chunk.type == "run-start":
            self._detached = {each.writer for each in detached_runs(self._thread)}
        elif chunk.type in ("start", "step-start"):
            self.is_in_turn, self._turn_taker = True, writer
        is_of_turn = self.is_in_turn and self._turn_taker in (writer, None)
        if chunk.type in _TURN_ENDS and is_of_turn:
            self.is_in_turn = False
            self._calls.clear()
            return True
        if chunk.type.startswith("background-task-") and chunk.type != "background-task-started":
            return writer in self._detached  # otherwise our own session reports the thread's jobs
        is_news = chunk.type in _ALWAYS_SHOWN or (chunk.type == "notice" and writer in ("", *self._detached))
        return is_of_turn or is_news

    def _missing_call(self, chunk: Chunk) -> list[Chunk]:
        """A run that goes on with a paused turn reports the results of calls that an earlier run made."""
        call_id, payload = chunk.payload.get("toolCallId"), chunk.payload
        if not call_id or call_id in self._calls:
            return []
        self._calls.add(call_id)
        if chunk.type not in ("tool-result", "tool-error"):
            return []
        return [CallProgress("tool-call", ToolCall(call_id, payload["toolName"], payload["args"])).chunk()]
