"""How far a run has got. It is saved as the run goes, so `resume` is the one way in which another process goes on."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from agentcli.loop.budget import Budget
from agentcli.threads.state import Retry, SavedRun, StateFile, ThreadState
from agentcli.threads.state_files import Approvals
from agentcli.threads.thread import Thread


class Progress:
    """A run that `goes_on` after a crash saves every step. Any other saves from its first question or its pause."""

    def __init__(
        self,
        thread: Thread | None,
        budget: Budget,
        *,
        goes_on: bool,
        approvals: Callable[[], Approvals],
        lease: Callable[[], str],
    ) -> None:
        """With no `thread` nothing is stored."""
        self.thread = thread
        self.goes_on = goes_on
        self.unstarted: set[str] = set()  # the calls of the current step that have not begun
        self.steps: int | None = None  # of the unfinished turn
        self.failed_checks = 0
        self.retry: Retry | None = None
        self.is_resumed = False
        self._file = StateFile(thread) if thread else None
        self._budget = budget
        self._approvals = approvals
        self._lease = lease
        self._has_begun = False
        self._is_in_turn = False  # and so it holds the thread's lock
        self._is_saved = False
        self._is_paused = False

    @property
    def state(self) -> ThreadState:
        return self._file.read() if self._file else ThreadState()

    async def resume(self) -> None:
        """Takes over the thread's unfinished run, if it has one. The caller holds the thread's lock."""
        if self._has_begun or not (self.thread and self._file and self._file.path.exists()):
            return
        async with self._file.editing() as state:
            if not (run := state.run_to_resume(self.thread)):
                return
            self.is_resumed = self._is_saved = self._has_begun = True
            self.steps, self.failed_checks = run.steps, run.failed_checks
            self.retry = run.retry if self.goes_on else None  # somebody who is watching may try at once
            if any(each.answer for each in state.questions) and (run.budget.deadline or 0) < time.time():
                run.budget.deadline = None  # the time ran out on the user, whose answer must not be lost
            self._budget.restore(run.budget)
            state.run = self._snapshot()

    async def begin_turn(self, steps: int, unstarted: set[str], suspended_jobs: set[str]) -> None:
        """Saves the start of a turn. Of what earlier runs left, it keeps only what is about these calls and jobs."""
        self.steps, self.unstarted, self._is_in_turn, self._has_begun = steps, unstarted, True, True
        await self.drop_leftovers(suspended_jobs)

    async def drop_leftovers(self, suspended_jobs: set[str]) -> None:
        """Forgets the calls, the questions and the run that no process will take up."""
        if not (self._file and (self.goes_on or self._file.path.exists())):
            return
        self.steps = self.steps if self._is_in_turn else None
        async with self._file.editing() as state:
            state.unstarted = [*sorted(self.unstarted)]
            state.questions = [
                each
                for each in state.questions
                if each.question.task_id in suspended_jobs
                or (each.question.id in self.unstarted and not each.question.task_id)
            ]
            if state.run and (state.run.steps is not None or not self._is_live(state.run)):
                state.run = None
            if self._is_saved or self.unstarted or self.goes_on:
                self._write(state)

    async def save_step(self, steps: int, call_ids: Iterable[str]) -> None:
        """Saves a step whose answer is in the thread, before any of its calls begins."""
        self.steps, self.unstarted, self.retry = steps, set(call_ids), None
        if self._is_saved:
            await self.sync_thread()
            await self.save()

    async def release(self, call_id: str) -> None:
        """Notes that a call begins or has its result, so that no later process will run it."""
        if call_id in self.unstarted:
            self.unstarted.discard(call_id)
            if self._is_saved:
                async with self.saving() as state:
                    state.drop_question(call_id)

    async def end_turn(self, *, is_finished: bool) -> None:
        """An unfinished turn has calls that wait for somebody's answer."""
        self.steps = None if is_finished else self.steps
        try:
            await self.save()
        finally:
            self._is_in_turn = False

    async def withdraw(self) -> None:
        """Removes the calls and open questions of a turn that was stopped for good."""
        self.unstarted, self.steps = set(), None
        if self._is_saved:
            async with self.saving() as state:
                state.questions = [each for each in state.questions if each.answer and each.question.task_id]
        self._is_in_turn = False

    async def pause(self) -> None:
        """Saves the run and lets go of it, for a detached run to resume. Only the first call counts."""
        if self._file and not self._is_paused:
            self.goes_on = True
            async with self.saving():
                self._is_paused = True
            self._is_in_turn = False

    async def close(self, *, was_interrupted: bool) -> None:
        """Lets go of the run. It stays on disk if it is to go on after an interruption, or if a question is open."""
        if self._is_paused or not (self._file and self._is_saved):
            return
        async with self._file.editing() as state:
            if not (run := state.run) or run.lease != self._lease():
                return
            run.lease = ""
            if not (was_interrupted and self.goes_on):
                run.goes_on, run.retry, run.budget.deadline = False, None, None
                if all(each.question.task_id for each in state.questions):
                    state.unstarted, run.steps = [], None

    async def save(self) -> None:
        """Brings the saved run up to date, if there is one."""
        if self._is_saved:
            async with self.saving():
                pass

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[ThreadState]:
        """Yields the thread's state for a change, and saves the run with it."""
        assert self._file
        async with self._file.editing() as state:
            yield state
            self._write(state)

    async def sync_thread(self) -> None:
        """Calls must be on disk before the state that names them, or a power cut could have one run twice."""
        if self.thread and self.unstarted and self._is_in_turn:
            await asyncio.to_thread(self.thread.sync)

    def _write(self, state: ThreadState) -> None:
        """Between turns, another process may have begun one, and then the state is that one's."""
        if self._is_in_turn:
            state.unstarted = [*sorted(self.unstarted)]
        if self._is_in_turn or not state.run or state.run.lease == self._lease():
            state.run, self._is_saved = self._snapshot(), True

    def _snapshot(self) -> SavedRun:
        return SavedRun(
            lease="" if self._is_paused else self._lease(),
            goes_on=self.goes_on,
            steps=self.steps,
            failed_checks=self.failed_checks,
            budget=self._budget.snapshot(),
            approvals=self._approvals(),
            retry=self.retry,
        )

    def _is_live(self, run: SavedRun) -> bool:
        return bool(self.thread and run.is_live(self.thread))
