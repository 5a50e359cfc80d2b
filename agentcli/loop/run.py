"""A run: a first turn, and then a follow-up turn whenever the inbox has something ready, until the thread is idle."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Protocol

from agentcli.context.conversation import Conversation
from agentcli.context.setup import ContextSetup
from agentcli.core.concurrency import maybe_await
from agentcli.core.errors import EXIT_CODES, InvalidOutput, ProviderError, StorageError, UsageError, explain
from agentcli.core.events import Aborted, Failed, Notice, RunEnded
from agentcli.core.messages import Json, Message, ToolCall
from agentcli.loop.calls import ToolCalls
from agentcli.loop.check import Check
from agentcli.loop.delivery import Delivery
from agentcli.loop.opening import RunKind, TurnOpener
from agentcli.loop.run_context import RunContext
from agentcli.loop.turn import Turn
from agentcli.loop.verdict import Ending, verdict, waiting_for_answer
from agentcli.loop.waiting import wait_for_inbox

if TYPE_CHECKING:
    from agentcli.loop.landing import Landing

_MAX_FAILED_TURNS = 3
_SHORT_SETUP = 5  # seconds for which the caller of a detached run waits, so that it sees an early failure


class RunProgress(Protocol):
    """What a front end may read of a run. Only a `Session` holds the run itself."""

    prompt: list[Message]
    turns: list[Turn]
    error: Exception | None
    gave_up: bool

    @property
    def id(self) -> str: ...

    @property
    def is_paused(self) -> bool: ...


class Run:
    def __init__(
        self,
        context: RunContext,
        kind: RunKind,
        prompt: list[Message],
        history: list[Message],
        should_leave: Callable[[], bool],
    ) -> None:
        """`history` stands in for the thread without memory. `should_leave` ends a wait, but never a turn."""
        self.id = context.run_id
        self.context = context
        self.kind = kind
        self.prompt = prompt
        self.turns: list[Turn] = []
        # Messages for the turn in progress, which it takes before its next step.
        self.steering: list[Message] = []
        self.error: Exception | None = None  # the one that ended the run
        self.is_busy = True  # False while it only waits
        self.left_early = False
        # A limit or a failure stopped it, and would stop another run on the same results.
        self.gave_up = False
        self._should_leave = should_leave
        self._conversation = Conversation(context_setup(context))
        self._conversation.messages = history
        self._delivery = Delivery(context)
        self._calls = ToolCalls(context, self._conversation, self._delivery)
        self._check = Check(context, self._calls.dispatcher)
        self._landing = _landing(context, self._check)
        self._opener = TurnOpener(context, self._conversation, self._calls, self._delivery, self._check)
        self._instructions = context.settings.instructions
        self._open_calls: list[ToolCall] = []  # these wait for somebody else's answer
        self._task: asyncio.Task[Ending] | None = None
        self._setting_up: asyncio.Task[None] | None = None  # a long set-up, which the first turn waits for
        self._abort_code: int | None = None
        self._time_limit: asyncio.Timeout | None = None
        self.spans = None
        if context.settings.telemetry.is_enabled:
            from agentcli.tracing.spans import Spans

            self.spans = Spans(context.settings, prompt)

    async def execute(self) -> Ending:
        """Takes the run's turns, and says why it ended. Whatever goes wrong is kept in `error`."""
        self._task = asyncio.create_task(self._take_turns_in_time())
        if self._abort_code is not None:
            self._task.cancel()
        ending: Ending = "aborted", "interrupted"
        try:
            ending = await self._task
        except asyncio.CancelledError:
            if not (self.error or self.is_paused):
                self.context.emit(Aborted())
        except Exception as error:
            self.error = error
            # A failed follow-up must not restart itself, but after a failed prompt results may still wake the agent.
            self.gave_up = not self.prompt or len(self.turns) > 1
        finally:
            self.is_busy = False
            if self._landing:
                self._landing.release()
            self.context.jobs.control.runners.local.dismiss()
            if not self.is_paused:
                with suppress(OSError, StorageError):  # the state then stands as after a crash
                    await self.context.progress.close(
                        was_interrupted=self._abort_code is not None and not self.error
                    )
            await self._conversation.aclose(aborted=self._abort_code is not None)
        return ending

    def abort(self, exit_code: int, error: Exception | None = None) -> None:
        """Stops the request and foreground tools, and keeps the text so far. Jobs go on."""
        self.error = self.error or error
        if self._abort_code is None:
            self._abort_code = exit_code
            if self._task:
                self._task.cancel()

    async def pause(self) -> None:
        """Stops, and leaves the turn in progress, with its commands and its question, for another process."""
        await self._calls.prepare_pause()
        self.abort(EXIT_CODES["aborted"])

    @property
    def is_paused(self) -> bool:
        return self._calls.dispatcher.is_pausing

    @property
    def has_stored_prompt(self) -> bool:
        return self._opener.has_stored_prompt

    def send_to_background(self) -> int:
        return self._calls.dispatcher.send_to_background()

    def summarize(self, ending: Ending) -> RunEnded:
        """Makes the run's last event, after reporting its error if it had one."""
        reason, message = self._report(self.error) if self.error else ending
        objects = [value for turn in self.turns for value in turn.objects]
        return RunEnded(
            reason,
            message,
            exit_code=self._abort_code if reason == "aborted" else None,
            thread_id=self.context.thread.id if self.context.thread else None,
            turns=len(self.turns),
            text="\n\n".join(filter(None, (turn.text for turn in self.turns))),
            usage=sum((turn.usage for turn in self.turns), self._delivery.usage + self._conversation.usage),
            object=objects[-1] if objects and reason != "invalid-output" else None,
            tasks=[job.as_task() for job in self.context.jobs.watcher.jobs_of_run.values()],
            pending_task_ids=self.context.jobs.pending_ids(),
            pending_calls=[call.describe() for call in self._open_calls],
            check=self._check.last.chunk().payload if self._check.last else None,
            question=self._open_question() if reason == "needs-input" else None,
        )

    async def _take_turns_in_time(self) -> Ending:
        await self.context.asker.take_place()
        self.context.budget.start_clock()
        try:
            async with asyncio.timeout(None) as limit:
                self._time_limit = limit
                self._apply_deadline()
                return await self._take_turns()
        except TimeoutError:
            if not limit.expired():
                raise
            return self._give_up(("timeout", "the run reached its --timeout"))

    def _apply_deadline(self) -> None:
        if self._time_limit and (seconds := self.context.budget.deadline - time.time()) < inf:
            self._time_limit.reschedule(asyncio.get_running_loop().time() + seconds)

    async def _take_turns(self) -> Ending:
        context, settings = self.context, self.context.settings
        if self.kind == "compact":
            await self._conversation.compact()
            return "done", None
        # A sub-agent, or a wake, may find the budget already spent.
        if limit := context.budget.turn_limit():
            return self._give_up(("incomplete", limit))
        await self._calls.tools.gather(self._conversation.tools)
        if settings.until_idle:  # jobs are expected, so their supervisor starts during the request
            for tool in self._calls.tools.offered:
                self._calls.dispatcher.prepare(tool)
        if context.agent.instructions:
            self._instructions = str(await maybe_await(context.agent.instructions(settings.request_context)))
        self._instructions = self._conversation.system_prompt(
            self._calls.tools.specs(),
            self._instructions,
            *(server.instructions for server in context.agent.servers),
        )
        try:
            await self._prepare()
            await self._take_turn(self.kind, self.prompt)
        finally:
            if self._setting_up:
                self._setting_up.cancel()
                await asyncio.gather(self._setting_up, return_exceptions=True)
        return await self._follow_up()

    async def _prepare(self) -> None:
        """Sets up the worktree, and then makes sure that the check can run. Raises `UsageError`.

        A detached run leaves a long set-up running, so that it can store its prompt and let its caller go.
        """
        context, setup = self.context, None
        if context.workspace.source and not context.depth:
            from agentcli.loop.worktree_setup import due_setup, set_up

            setup = due_setup(context)

        async def prepare() -> None:
            if self._landing:
                await self._landing.recover()
            if setup:
                await set_up(context, *setup)
            if self._check.is_expected and (self.prompt or not self._check.question):
                await self._check.require_programs()

        if not (setup and self.prompt and context.frontend.is_detached):
            try:
                await prepare()
            except UsageError as error:
                error.withdrew_prompt = bool(self.prompt)  # so that chat gives it back
                raise
            return
        task = self._setting_up = asyncio.create_task(prepare())
        if (await asyncio.wait([task], timeout=_SHORT_SETUP))[0]:
            self._setting_up = None
            task.result()

    async def _follow_up(self) -> Ending:
        """Takes a turn whenever something is ready, until nothing is left to wait for and the check has passed."""
        context, settings, thread = self.context, self.context.settings, self.context.thread
        was_stored = thread and thread.path.exists()
        failures: list[Ending] = []
        while settings.until_idle and thread and not (self._open_calls or self._check.failure):
            self.is_busy = False
            if self._landing and self._check.question:
                self._landing.release()
            if question := await self._check.ask():
                return "needs-input", waiting_for_answer(thread.id, question)
            outcome = await wait_for_inbox(context, self._should_leave)
            if was_stored and not thread.path.exists():
                raise StorageError(f"thread {thread.id!r} was deleted, with its jobs")
            if outcome == "idle-timeout":
                return outcome, f"no job made progress for {settings.max_idle:g}s (--max-idle)"
            if (place := context.frontend.place) and not place.is_held:
                if self._landing:  # those that have the places may be waiting for their turn to land
                    self._landing.release()
                await context.asker.take_place()
            if outcome == "idle" and not failures and await self._start_check():
                continue
            if outcome != "ready":
                self.left_early = outcome == "interrupted"
                break
            if await self._check.review():
                if self._landing:
                    await self._landing.after_check()
                if not context.jobs.ready():
                    continue  # only a check had ended, and the model need not hear of it
            if self._landing:
                self._landing.release()
            if limit := context.budget.turn_limit():
                return self._give_up(("incomplete", limit))
            try:
                await self._take_turn("wake", [])
                failures.clear()
            except ProviderError as error:
                failures.append(self._report(error))  # the next result brings another try at this one too
                if len(failures) == _MAX_FAILED_TURNS:
                    kept = f"Stopped after {len(failures)} failed turns in a row; the results are kept."
                    return self._give_up(("error", f"{error}\n{kept}"))
        self.gave_up = bool(self._open_calls)
        if self._landing and self._check.failure:
            self._landing.end(self._check.failure)
        if failure := self._check.failure or (self._landing and self._landing.failure):
            return "incomplete", failure
        return failures[-1] if failures else self._verdict()

    async def _start_check(self) -> bool:
        """Starts the check if it is due, and the agent has neither met a limit nor needs somebody."""
        has_taken_turns = bool(self.turns) or self.context.progress.is_resumed
        if self._landing and self._landing.is_wanted(has_taken_turns=has_taken_turns):
            return self._verdict()[0] == "done" and await self._landing.advance()
        is_finished = self.context.settings.check and self._verdict()[0] in ("done", "error")
        if self._landing and is_finished and not self._check.has_passed:
            await self._landing.before_other_check()
        return bool(is_finished) and await self._check.start_if_due(has_taken_turns=has_taken_turns)

    def _verdict(self) -> Ending:
        return verdict(
            self.context, self.turns, self._open_calls, sub_agent_failed=self._delivery.sub_agent_failed
        )

    async def _take_turn(self, kind: RunKind, prompt: list[Message]) -> None:
        """Takes a turn under the thread's lock, unless there is nothing to answer because another process was first."""
        self.is_busy, progress, turn = True, self.context.progress, None
        async with self._conversation.turn():
            opening = await self._opener.open(kind, prompt)
            self._open_calls = opening.client_calls
            if progress.is_resumed and not self.turns:  # and so it has the limits of the run before it
                self._apply_deadline()
                await asyncio.sleep(0)  # if the time is up, nothing more may start
                if opening.earlier_steps is None and not opening.resumed and self.context.budget.turn_limit():
                    return
            if not opening.has_work:
                return
            try:
                turn = self._new_turn(await self._opener.store_input(opening), opening.earlier_steps)
                if self._setting_up and not self._setting_up.done():
                    self.context.emit(Notice("progress", "the set-up is still running"))
                if self._setting_up:
                    await self._setting_up
                async with self.context.checkpoints.turn(turn.messages):
                    await turn.run(opening.resumed, may_force_call=bool(prompt))
            except InvalidOutput:
                assert turn
                await self._delivery.settle(turn.messages)  # the model did answer, though not in the schema
                await progress.end_turn(is_finished=True)
                raise
            except BaseException as error:
                if self.is_paused:
                    await progress.pause()
                elif self.context.frontend.keeps_questions:
                    with suppress(OSError):
                        await progress.end_turn(is_finished=isinstance(error, ProviderError))
                else:
                    await progress.withdraw()
                raise
            self._open_calls = turn.open_calls
            await self._delivery.settle(turn.messages)
            await progress.end_turn(is_finished=not turn.open_calls)

    def _new_turn(self, messages: list[Message], earlier_steps: int | None) -> Turn:
        parts = self.context, self._conversation, self._calls, self._delivery
        self.turns.append(Turn(*parts, self._instructions, messages, self.steering, earlier_steps))
        return self.turns[-1]

    def _open_question(self) -> Json | None:
        return next((each.describe() for each in self.context.progress.state.open_questions), None)

    def _give_up(self, ending: Ending) -> Ending:
        self.gave_up = True
        return ending

    def _report(self, error: Exception) -> Ending:
        explained = explain(error)
        self.context.emit(Failed(explained))
        return explained.reason, str(explained)


def _landing(context: RunContext, check: Check) -> "Landing | None":
    if not (context.workspace.worktree and context.thread) or context.depth or context.settings.plan:
        return None
    from agentcli.loop.landing import Landing

    return Landing(context, check, context.thread, context.workspace.worktree)


def context_setup(context: RunContext) -> ContextSetup:
    return ContextSetup(
        agent_id=context.agent.name,
        settings=context.settings,
        model=context.agent.model,
        providers=context.agent.config.providers,
        thread=context.thread,
        workspace=context.workspace,
        project=context.agent.project,
        is_guided=context.agent.is_guided,
        is_sub_agent=bool(context.depth),
        retries_through_outages=context.retries_through_outages,
        notify=context.emit,
        charge=lambda usage: context.budget.charge(usage, context.agent.model.name),
    )
