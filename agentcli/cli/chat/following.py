"""Showing the runs that other processes take on the chat's thread."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress

from agentcli.app.other_runs import OtherRuns
from agentcli.app.session import Session
from agentcli.cli.chat.spending import Spending
from agentcli.core.chunks import Chunk
from agentcli.core.errors import AgentError
from agentcli.core.messages import Message
from agentcli.ui.chat.view import ChatView

_POLL = 0.2  # a run that is killed logs nothing
_JOINED = "A detached run is working on this thread. What you type goes to it, and /stop ends it."


class OthersView:
    def __init__(
        self,
        session: Session,
        view: ChatView,
        spending: Spending,
        on_answers: Callable[[list[Message]], None],
    ) -> None:
        self.is_joined = False
        self._session = session
        self._view = view
        self._spending = spending
        self._on_answers = on_answers
        self._runs = OtherRuns(session)
        self._shown: set[str] = set()  # warnings, and the commands of checks that passed
        with suppress(AgentError, OSError, TypeError):  # the next turn says what is wrong with the thread
            spending.add_others(session.require_thread(), self._runs.answers_so_far())
        self._task = asyncio.create_task(self._follow())

    def show_history(self, messages: list[Message]) -> None:
        if settled := self._runs.settled(messages):
            self._view.replay(settled)

    def show_new(self) -> None:
        with suppress(AgentError, OSError, TypeError):  # the next turn says what is wrong with the thread
            while chunks := self._runs.take():
                for chunk in chunks:
                    self._show(chunk)

    def close(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        has_missed_an_end = True
        with closing(self._runs.follower) as follower:
            while True:
                with suppress(AgentError, OSError):
                    was_joined, self.is_joined = self.is_joined, self._session.is_running_elsewhere
                    if self.is_joined and not was_joined:
                        self._view.show_info(_JOINED)
                    self.show_new()
                    if not self.is_joined and (was_joined or has_missed_an_end):
                        self._show_end(was_joined=was_joined)
                has_missed_an_end = False
                await (follower.wait(_POLL) if self.is_joined or self._runs.is_in_turn else follower.wait())

    def _show(self, chunk: Chunk) -> None:
        self._view.show(chunk)
        if chunk.type == "step-finish":
            answers = self._runs.answer(chunk.payload["messageId"])
            self._spending.add_others(self._session.require_thread(), answers)
            self._on_answers(answers)
        elif chunk.type == "abort":
            self._view.show_info("Interrupted.")
        elif chunk.type == "notice" and chunk.payload["kind"] == "warning":
            self._shown.add(chunk.payload["message"])
        elif chunk.type == "check":
            self._shown.add(chunk.payload["command"])

    def _show_end(self, *, was_joined: bool) -> None:
        """Says how the last detached run ended, which then counts as seen."""
        ending, warnings = self._runs.take_ending(marks_seen=not self._session.is_busy)
        for warning in warnings:
            if warning not in self._shown:
                self._view.show_error(warning)
        if was_joined:
            self._view.show_info("The detached run has ended.")
        if ending and ending.message and ending.reason != "aborted":
            self._view.show_error(ending.message)
        elif (
            ending and ending.check and ending.check["passed"] and ending.check["command"] not in self._shown
        ):
            self._view.show_info(f"The check passed: {ending.check['command']}")
        self._shown.clear()
