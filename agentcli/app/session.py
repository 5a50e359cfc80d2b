"""`Session`: one thread, for as long as somebody holds it. Every front end is a caller of this."""

import asyncio
import json
import shutil
import tempfile
import time
import warnings
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import dropwhile, takewhile
from pathlib import Path
from signal import SIGHUP
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from agentcli.app.answers import mark_shown, relay_questions
from agentcli.app.loader import AgentLoader
from agentcli.app.pending import Pending
from agentcli.app.publisher import Publisher
from agentcli.app.run_notes import live_run, prune_logs
from agentcli.app.wake import HeldLease, as_settings
from agentcli.app.worktrees import drop_if_unused
from agentcli.config.paths import data_directory
from agentcli.config.resolve import Options, for_other_model, resolve
from agentcli.config.settings import Settings
from agentcli.context.window import PLAN, load
from agentcli.core.chunks import Chunk
from agentcli.core.concurrency import Signal, in_thread
from agentcli.core.errors import EXIT_CODES, AgentError, UsageError, explain
from agentcli.core.events import Event, Failed, MessageReceived, Notice, RunEnded, RunStarted
from agentcli.core.launch import CALLER_SECRETS
from agentcli.core.messages import JOB_RESULTS, Json, Message, new_id
from agentcli.core.questions import Question
from agentcli.jobs.thread_jobs import ThreadJobs
from agentcli.loop.asking import Asker
from agentcli.loop.budget import Budget
from agentcli.loop.checkpointing import Checkpointer
from agentcli.loop.opening import RunKind
from agentcli.loop.progress import Progress
from agentcli.loop.run import Run, RunProgress
from agentcli.loop.run_context import Frontend, LoadedAgent, RunContext
from agentcli.loop.verdict import waiting_for_answer
from agentcli.loop.waiting import wait_for_inbox
from agentcli.providers import catalog
from agentcli.threads import endings, work
from agentcli.threads.replay import SUMMARY, is_prompt
from agentcli.threads.sent import SentMessages
from agentcli.threads.state import StateFile
from agentcli.threads.state_files import Approvals
from agentcli.threads.thread import Thread
from agentcli.tools.hooks import ToolHooks
from agentcli.tools.permissions import Permissions

if TYPE_CHECKING:
    from agentcli.app.changes import Changes
    from agentcli.loop.context_usage import ContextUsage

ABORTED = EXIT_CODES["aborted"]
_JOINED_POLL = 0.2

Batches = AsyncGenerator[list[Chunk], None]


class SingleRun(NamedTuple):
    progress: RunProgress
    batches: Batches  # reading them starts the run


class Host(Protocol):
    """The process of a detached run, which decides for how long its session stays open."""

    def is_done(self) -> bool: ...

    async def after_run(self, session: "Session", end: Json) -> None: ...

    async def answer_message(self) -> None:
        """Answers a message that was sent while the session was idle, and so must not get its approvals."""


class Session:
    """Takes one run at a time on a thread, and owns the thread's jobs, the model and the MCP connections.

    Inside `async with`, it runs what it is sent, and starts a run by itself when the inbox has something ready. While a
    detached run has the thread, it leaves the work to that run, and passes messages and answers on to it.
    """

    def __init__(
        self, loader: AgentLoader, agent: str, options: Options, thread: Thread | None, frontend: Frontend
    ) -> None:
        self.loader = loader
        self.options = options
        self.thread = thread
        self.frontend = frontend
        self.granted: set[str] = set()  # the tools and rules that the user has allowed until exit
        self._run: Run | None = None  # the one in progress
        self.publisher = Publisher(
            thread, lambda error: self._run.abort(ABORTED, error) if self._run else None
        )
        # Without memory the data directory is not touched. The scratch one is made only if a call needs a folder.
        root = thread.root if thread else Path(tempfile.gettempdir(), f"agentcli-{new_id()}{new_id()}")
        self.jobs = ThreadJobs(root, thread.id if thread else new_id(), self._emit_job_event)
        self._history: list[Message] = []  # the conversation, when there is no thread to keep it
        self._changed = Signal()
        self._lease: HeldLease | None = None
        self._has_taken_turn = False
        self._notifying: set[asyncio.Task[object]] = set()
        self._queue: deque[tuple[RunKind, list[Message]]] = deque()
        self._holds = 0  # how many callers are inside `between_turns`
        self._given_up: set[str] = set()  # inbox keys that start no run by themselves
        self._last_end: RunEnded | None = None
        self._reported_end: RunEnded | None = None
        self._serving: asyncio.Task[None] | None = None
        self._closing = False
        self._host: Host | None = None
        self._is_joined = False  # a detached run has the thread, and reports its jobs
        self._use(loader.load(agent, options, frontend))
        self._first_model = self.agent.model.name

    async def __aenter__(self) -> Self:
        self._take_lease()
        self._serving = self._serving or asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def is_busy(self) -> bool:
        """Whether a turn is running or about to start."""
        return bool(self._queue or (self._run and self._run.is_busy))

    @property
    def is_running_elsewhere(self) -> bool:
        """Whether a detached run has the thread."""
        return bool(self.thread and not (self._run or self._host) and live_run(self.thread))

    @property
    def has_work(self) -> bool:
        """Whether closing the session would leave a turn unfinished, or a job's result with nobody to answer it."""
        return self.is_busy or bool(
            self.thread and not self.is_running_elsewhere and Pending.of(self.thread).needs_a_run
        )

    @property
    def can_steer(self) -> bool:
        """Whether a turn of this session is running, and so would take a message at its next step."""
        return bool(self._run and self._run.is_busy and self._run.turns)

    @property
    def steering(self) -> list[Message]:
        """The messages that wait for the running turn's next step. The caller may take them back."""
        return self._run.steering if self._run else []

    @property
    def current_run(self) -> RunProgress | None:
        return self._run

    @property
    def lease_id(self) -> str:
        return self._lease.id if self._lease else ""

    def require_thread(self) -> Thread:
        if self.thread is None:
            raise UsageError("that needs a thread, and this conversation has no memory (--no-memory)")
        return self.thread

    def run_once(self, kind: RunKind, prompt: list[Message]) -> SingleRun:
        """Makes the only run of a session that is not held open. The session closes before the last batch."""
        run = self._run = self._prepare(kind, prompt)

        async def batches() -> Batches:
            backlog, has_more = list[Chunk](), asyncio.Event()

            def take(chunk: Chunk) -> None:
                backlog.append(chunk)
                has_more.set()
                if chunk.type == "run-end":
                    self.publisher.listeners = []  # a job may still report, and the end must come last

            self.publisher.listeners.append(take)
            performing = asyncio.create_task(self._perform(run, closes=True))
            performing.add_done_callback(lambda _: has_more.set())
            try:
                while backlog or not performing.done():
                    await has_more.wait()
                    has_more.clear()
                    batch, backlog = backlog, []
                    if batch:
                        yield batch
            finally:
                run.abort(ABORTED)
                with closing(self.publisher):
                    await performing

        return SingleRun(run, batches())

    async def stay_open(self, host: Host, prompt: list[Message]) -> None:
        """Takes a detached run's first run, and then idles for as long as the thread has jobs, such as servers."""
        self._host = host
        await self._perform(self._prepare("prompt" if prompt else "attach", prompt))
        self._budget.restore(self._budget.snapshot())  # later runs keep the first one's deadline
        if not host.is_done():
            await self.jobs.watcher.sync_with_inbox()
            await self.__aenter__()
            assert self._serving
            await self._serving

    async def run_on_idle(self, end: Json) -> str | None:
        """Runs the `on_idle` command with a `run-end` payload, unless the run was aborted. Returns a warning."""
        settings = self.agent.settings
        if settings.on_idle and settings.until_idle and end["reason"] != "aborted":
            from agentcli.workspace.commands import run_script

            asked = [end["question"]["questionId"]] if "question" in end else []
            await self._mark_shown(asked)  # first, as the command itself may answer
            try:
                await run_script(
                    self.loader.workspaces.helpers, settings.on_idle, end, self.loader.config_path.parent
                )
            except AgentError as error:
                await self._mark_shown(asked, is_shown=False)
                return f"on_idle: {error}"
        return None

    def events(self) -> AsyncIterator[Chunk]:
        """Yields the thread's chunks, from the start of the run in progress until the session is closed."""
        joined = self.thread and live_run(self.thread)
        return self.publisher.events(joined.position if joined else None)

    async def send(self, messages: Any, *, queue: bool = False) -> None:
        """Sends a message. A running turn gets it before its next request or, with `queue`, after its end."""
        from agentcli.core.message_formats import read_messages

        if not (prompt := read_messages(messages)):
            raise UsageError("there are no messages to send")
        was_busy = self.is_busy
        if self.thread and self.is_running_elsewhere and all(map(is_prompt, prompt)):
            self._store_in_inbox(self.thread, prompt, queue=queue)
            return
        if self.can_steer and not queue and all(map(is_prompt, prompt)):
            self.steering.extend(prompt)
            return
        self._enqueue("prompt", prompt)
        if not was_busy:  # it is in the thread by the time that we return
            await self._changed.until(lambda: not self._queue and (self._run is None or self._run.turns))

    async def wait_idle(self) -> Json:
        """Waits until no turn is running and no job is outstanding, and returns the last `run-end` payload."""
        reported = self._reported_end
        await self._changed.until(
            lambda: not (self._run or self._queue or self._holds or self.is_running_elsewhere)
        )
        while self._last_end is None or self._last_end is reported:
            self._enqueue("attach")
            await self._changed.until(lambda: not (self._run or self._queue or self._holds))
        self._reported_end = self._last_end
        return self._last_end.chunk().payload

    def abort(self, exit_code: int = ABORTED) -> None:
        """Stops the request and foreground tools, and keeps the text so far. Jobs go on."""
        if self._run:
            self._run.abort(exit_code)
        self._wake()

    def send_to_background(self) -> int:
        """Turns the foreground calls that may become jobs into jobs, and returns how many there were."""
        return self._run.send_to_background() if self._run else 0

    @asynccontextmanager
    async def between_turns(self) -> AsyncIterator[None]:
        """Waits for the turn in progress to end, and lets no job start another until the block is left."""
        self._holds += 1
        self._wake()
        try:
            await self._until_runs_end()
            yield
        finally:
            self._holds -= 1
            self._wake()

    async def undo(self) -> list[Message]:
        """Takes back the last prompt and all that followed, and returns those messages. Job results stay."""
        async with self.between_turns():
            last = next(self.prompts(), None)
            return await self.rewind(last.id) if last else []

    async def rewind(self, prompt_id: str) -> list[Message]:
        """Like `undo`, from any of `prompts()`. To take the files back too, pass the result to `changes().restore`."""
        async with self.between_turns():
            if self.thread:
                async with self.thread.locked():
                    taken = self.thread.undo(prompt_id)
            else:
                taken = list(
                    dropwhile(lambda each: not (is_prompt(each) and each.id == prompt_id), self._history)
                )
                del self._history[len(self._history) - len(taken) :]
        if not taken:
            raise UsageError(f"{prompt_id!r} is not the id of a prompt in this conversation")
        return taken

    def newest_first(self) -> Iterator[Message]:
        """Yields the conversation's messages."""
        return self.thread.newest_first() if self.thread else reversed(self._history)

    def prompts(self) -> Iterator[Message]:
        """Yields the user's own messages, newest first."""
        return filter(is_prompt, self.newest_first())

    def changes(self, on_warning: Callable[[str], object] = warnings.warn) -> "Changes":
        """What the agent has changed in files, with `diff`, `restore` and `apply`."""
        from agentcli.app.changes import Changes

        return Changes(self.require_thread(), on_warning)

    async def retry(self) -> list[Message]:
        """Answers the last prompt again, or the job results after a failed follow-up. Returns what it took back."""
        async with self.between_turns():
            if self.has_unanswered_results():
                StateFile(self.require_thread()).lift_stop()
                self._enqueue("attach")
                return []
            if not (taken := await self.undo()):
                raise UsageError("there is no message to retry")
            self._enqueue("prompt", [Message("user", taken[0].parts)])
            return taken

    async def compact(self) -> None:
        """Replaces the older messages with a summary in what the model is shown."""
        self.require_thread()
        async with self.between_turns():
            self._enqueue("compact")
            await self._until_runs_end()

    async def context_usage(self) -> "ContextUsage":
        """Estimates what fills the model's window, and says which instruction files are read or left out."""
        from agentcli.loop.context_usage import context_usage

        return await context_usage(self.context, self._history)

    async def set_plan_mode(self, is_on: bool) -> None:
        """Turns plan mode on or off, from the next turn on."""
        await self.configure(options=self._options_with(plan=is_on))

    def proposed_plan(self) -> str | None:
        """Returns the plan, if the conversation ends with an answer that was given in plan mode."""
        from agentcli.context.kept import plan_in

        messages = load(self.thread, None) if self.thread and self.thread.path.exists() else self._history
        is_open = bool(messages) and (messages[-1].metadata.get(PLAN) or messages[-1].kind == SUMMARY)
        return (plan_in(messages) or None) if is_open else None

    async def accept_plan(self, *, auto: bool = False) -> None:
        """Ends plan mode, and has the agent carry out its plan. With `auto`, it does so unasked in the sandbox."""
        if not self.proposed_plan():
            raise UsageError("there is no plan to go on from; ask for one in plan mode")
        await self.configure(
            options=self._options_with(plan=False, **({"auto": True, "no_auto": False} if auto else {}))
        )
        await self.send("Carry out the plan.")

    def _options_with(self, **changes: object) -> Options:
        return replace(self.options, settings=self.options.settings.overlaid(Settings.parse(changes, "")))

    async def configure(self, *, agent: str | None = None, options: Options | None = None) -> None:
        """Changes the agent or the options from the next turn on. A bad change raises, and leaves all as it was."""
        name, options = agent or self.agent.name, options or self.options
        config = self.loader.config_for(name, options.settings, self.frontend.mode)
        table = config.agent(name, self.loader.config_path)
        model = str(resolve(config, table, options.settings, self.frontend.mode, catalog).model)
        options = replace(
            options, settings=for_other_model(options.settings, self._first_model, model, config, catalog)
        )
        old, new = self.agent, self.loader.load(name, options, self.frontend)
        self._check_usable(new)
        async with self.between_turns():
            self.options = options
            self._use(new)
            await old.aclose(keep=new.servers)

    async def detach(self, messages: list[Message] | None = None) -> list[Chunk]:
        """Closes the session, and has a detached run go on with its work. Returns that run's first chunks."""
        from agentcli.app.detach import DetachedSpec, SessionSnapshot, require_importable

        loader, thread, options = self.loader, self.require_thread(), replace(self.options, callbacks={})
        require_importable(options)
        run, self._closing = self._run, True
        if run:
            await run.pause()
        await self._stop_serving()
        prompt = self._stash_messages(thread, run, messages or [])
        if self.granted:
            options = options.overlaid(Options(as_settings({"allow": self._approvals().allow})))
        where = loader.config, loader.config_path, Path(self.agent.origin.directory)
        try:
            try:
                if not prompt:
                    await self.context.progress.pause()
            finally:
                await self._release()
            source = SessionSnapshot(*where, self.agent.name, options)
            return await DetachedSpec(thread, source, prompt).start()
        except (AgentError, OSError):
            if prompt is not messages:  # `send` accepted it, so the thread's next run must get it
                unstored = [each for each in prompt if not SentMessages(thread).has_had(each.id)]
                self._store_in_inbox(thread, unstored, queue=True)
            raise
        finally:
            # Only now, or a sender could start a run that lacks what the user has allowed.
            await self._leave(wakes=False)
            self.publisher.close()
            self._changed.notify()

    def status(self) -> Json:
        """Says what the thread is doing, in the form of a line of `agentcli status --jsonl`."""
        from agentcli.app.status import describe

        has_jobs = self.jobs.pending_ids()
        state = "working" if self.is_busy else "waiting" if has_jobs else None
        own = {"threadId": None, "directory": self.agent.origin.directory}
        if self.thread and self.thread.path.exists():
            known = describe(self.thread)
            return known | ({"state": "working"} if self.is_busy and not known["question"] else {})
        last = self._last_end.reason if self._last_end else "done"
        return own | {"threadId": self.thread and self.thread.id, "state": state or last}

    def has_unanswered_results(self) -> bool:
        """Tells whether the last turn to fail was a follow-up, and not the answer to a prompt."""
        if not (self.thread and self.jobs.inbox.claimed()):
            return False
        since = takewhile(lambda message: not is_prompt(message), self.thread.newest_first())
        return any(message.kind == JOB_RESULTS for message in since)

    async def aclose(self, *, wakes: bool = True) -> None:
        """Stops the turn in progress and closes every connection. Jobs go on.

        With `wakes`, a detached run takes any message that came too late for this session.
        """
        was_busy, self._closing = self.is_busy, True
        self._queue.clear()
        self.abort()
        await self._stop_serving()
        await self._release()
        await self._leave(wakes=wakes and not was_busy)
        drop_if_unused(self.thread)
        self.publisher.close()
        self._changed.notify()

    async def _serve(self) -> None:
        """The idle loop. It takes the queued runs, and between them waits for the inbox to call for another."""
        catches_up, was_joined = not self._host and self._has_pending_work(), False
        while not (self._closing or self._is_dismissed()):
            try:
                if self._queue:
                    catches_up &= self._queue[0][0] == "compact"
                    was_joined = False
                    await self._perform(self._prepare(*self._queue.popleft()))
                elif self._holds or not self.thread:
                    await self._changed.until(lambda: self._queue or (self.thread and not self._holds))
                elif self.is_running_elsewhere:
                    was_joined = True
                    await self._stay_joined(self.thread)
                elif was_joined:
                    catches_up, was_joined = self._has_pending_work(), False
                elif catches_up:
                    self._enqueue("attach")
                else:
                    await self._wait_for_inbox(self.thread)
            except Exception as error:
                if self._host:
                    raise
                explained = explain(error)
                self.publisher.emit(Failed(explained))
                self._last_end = RunEnded(explained.reason, str(explained))
                self._changed.notify()
                # Trying again by itself would fail the same way.
                await self._changed.until(lambda: self._queue or self._closing)

    async def _wait_for_inbox(self, thread: Thread) -> None:
        def is_interrupted() -> bool:
            return self._has_other_work() or self.is_running_elsewhere or self._is_dismissed()

        self.jobs.watcher.listen()
        waited = await wait_for_inbox(self.context, is_interrupted, forever=True, ignored=self._given_up)
        if waited == "ready" and not is_interrupted():
            # A sent message is a new request, and so has limits of its own.
            has_message = any(
                each.wakes and each.key not in self._given_up for each in SentMessages(thread).waiting()
            )
            if has_message and self._host:
                await self._host.answer_message()
                await self.jobs.watcher.sync_with_inbox()
            else:
                self._enqueue("attach" if has_message else "wake")

    def _is_dismissed(self) -> bool:
        """Tells whether a detached run has nothing left to stay for."""
        if not self._host:
            return False
        return self._host.is_done() or not self.jobs.watcher.jobs or time.time() > self._budget.deadline

    async def _stay_joined(self, thread: Thread) -> None:
        """Leaves the work to a detached run, and relays its questions, for as long as it has the thread."""
        relaying = (
            asyncio.create_task(relay_questions(thread, self.frontend.ask)) if self.frontend.ask else None
        )
        self._is_joined = True
        try:
            while self.is_running_elsewhere and not self._has_other_work():
                await self.jobs.watcher.sync_with_inbox()
                await self.jobs.watcher.next_change(_JOINED_POLL)
        finally:
            self._is_joined = False
            self._changed.notify()
            if relaying:
                relaying.cancel()
                with suppress(asyncio.CancelledError):
                    await relaying
        for job in self.jobs.watcher.jobs:  # it may have ended before it could report their latest states
            self.jobs.watcher.forget(job.id)
        await self.jobs.watcher.sync_with_inbox()

    def _give_up_on_inbox(self, thread: Thread) -> None:
        with suppress(AgentError, OSError):  # that may be why a run gave up
            self._given_up.update(entry.key for entry in self.jobs.ready())
            self._given_up.update(sent.key for sent in SentMessages(thread).waiting())
            self._given_up.update(each.key for each in self.context.progress.state.questions if each.answer)

    def _has_pending_work(self) -> bool:
        """The work of a stopped thread waits for the user's next message."""
        if self.thread and StateFile(self.thread).is_stopped:
            self._give_up_on_inbox(self.thread)
            return False
        return bool(self.thread and (self.jobs.inbox.entries() or StateFile(self.thread).path.exists()))

    def _after_run(self, run: Run, end: RunEnded) -> None:
        self._last_end = None if run.left_early or run.kind == "compact" else end
        self._given_up = set()
        if self.thread and run.gave_up:
            self._give_up_on_inbox(self.thread)
        if run.steering and not self._closing:  # the turn ended before its next request
            self._queue.appendleft(("prompt", list(run.steering)))
            for message in run.steering:
                self.publisher.emit(MessageReceived(message))
            run.steering.clear()

    def _stash_messages(self, thread: Thread, run: Run | None, messages: list[Message]) -> list[Message]:
        """Moves the messages that wait here to the inbox. Those that are to open the next turn are returned instead."""
        unstored, steering = ([] if run.has_stored_prompt else run.prompt, run.steering) if run else ([], [])
        batches = [batch for batch in (unstored, *(batch for _, batch in self._queue), messages) if batch]
        self._queue.clear()
        is_in_turn = not unstored and run and run.is_paused and run.context.progress.steps is not None
        self._store_in_inbox(thread, steering, queue=False)
        prompt = batches.pop(0) if batches and not is_in_turn else []
        self._store_in_inbox(thread, [each for batch in batches for each in batch], queue=True)
        return prompt

    def _store_in_inbox(self, thread: Thread, messages: list[Message], *, queue: bool) -> None:
        for message in messages:
            SentMessages(thread).add(replace(message, id=new_id()), queue=queue)

    def _enqueue(self, kind: RunKind, prompt: list[Message] | None = None) -> None:
        if self._closing or not self._serving:
            raise UsageError("this session is not open; use it inside `async with`")
        self._queue.append((kind, prompt or []))
        self._wake()

    def _has_other_work(self) -> bool:
        return bool(self._queue or self._holds or self.steering)

    def _wake(self) -> None:
        self.jobs.watcher.wake()
        self._changed.notify()

    async def _until_runs_end(self) -> None:
        await self._changed.until(lambda: not (self._run or self._queue))

    async def _stop_serving(self) -> None:
        self._changed.notify()
        if self._serving:
            if not self._run:
                self._serving.cancel()
            await asyncio.wait([self._serving])

    def _prepare(self, kind: RunKind, prompt: list[Message]) -> Run:
        """Makes a run without starting it. Limits count from the latest run that a caller asked for."""
        if kind != "wake":
            self._renew_budget()
        return Run(
            self._new_context(has_prompt=bool(prompt)), kind, prompt, self._history, self._has_other_work
        )

    async def _perform(self, run: Run, *, closes: bool = False) -> None:
        """Takes a run from its `run-start` to its `run-end`."""
        publisher, agent, thread = self.publisher, self.agent, self.thread
        self._run = run
        try:
            self._take_lease()
            if agent.settings.auto and agent.workspace.sandbox:
                agent.workspace.sandbox.keep()
            self.jobs.begin_run()
            publisher.listeners += (
                listeners := [self._note_progress, *([run.spans.show] if run.spans else [])]
            )
            thread_id, resource = (thread.id, thread.resource) if thread else (None, None)
            started = RunStarted(thread_id, resource, agent.name, agent.model.name, agent.schema is not None)
            await publisher.begin_run(run.id, started, {job.id for job in self.jobs.watcher.jobs})
            while self.loader.notices:
                publisher.emit(self.loader.notices.pop(0))
            ending = await run.execute()
            await self._rest()
            await self._measure_work()
            if closes:
                await self._release()
            await publisher.flush()
            end = run.summarize(ending)
            await publisher.flush()
            publisher.listeners = [each for each in publisher.listeners if each not in listeners]
            if run.spans and (warning := await run.spans.finish(end.chunk().payload)):
                publisher.emit(Notice("warning", warning))
            self._record_ending(run, end)
            if closes:
                await self._leave(wakes=end.reason != "aborted")
                drop_if_unused(thread)
            else:
                self._after_run(run, end)
            publisher.emit(end)
            await publisher.flush()
            if self._host:
                await self._finish_notifying()
                await self._host.after_run(self, end.chunk().payload)
        finally:
            self._run = None
            self._changed.notify()

    async def _rest(self) -> None:
        """Takes in what jobs have committed, and lets the sandbox's holder go."""
        if view := self.agent.check_workspace.commands_view:
            await view.sync_git(self.context.warn)
            view.rest()

    async def _measure_work(self) -> None:
        """Stores the size of a worktree's changes while nobody waits, so that `status` need not run git."""
        worktree = self.agent.workspace.worktree
        if self._host and not self._host.is_done() and worktree and self.thread and self.thread.path.exists():
            from agentcli.app.untaken import measure

            await in_thread(partial(measure, self.thread, worktree))

    def _emit_job_event(self, event: Event) -> None:
        if not self._is_joined:
            self.publisher.emit(event)

    def _take_lease(self) -> None:
        if self.thread and not self._lease:
            self._lease = HeldLease(self.thread, self.frontend.mode)

    async def _leave(self, *, wakes: bool) -> None:
        if self._lease:
            await self._lease.leave(wakes=wakes, has_taken_turn=self._has_taken_turn)

    def _note_progress(self, chunk: Chunk) -> None:
        if chunk.type == "start":
            self._has_taken_turn = True
            if self._run and len(self._run.turns) == 1:
                self._store_ending(endings.UNFINISHED)
                for message in filter(is_prompt, self._run.prompt):
                    self.publisher.log_for_others(MessageReceived(message, is_prompt=True).chunk())
            self._changed.notify()

    def _record_ending(self, run: Run, end: RunEnded) -> None:
        is_detached = self.frontend.mode == "detached"
        should_record = (
            run.turns
            or end.check
            or end.reason not in ("done", "aborted")
            or (is_detached and run.kind != "wake" and (end.reason == "aborted" or self._is_answered()))
        )
        if self.thread and should_record and not run.is_paused:
            self._store_ending(end.reason, end.message, end.check)
            if not (is_detached or end.reason == "needs-input" or end.exit_code == 128 + SIGHUP):
                endings.mark_seen(self.thread)

    def _is_answered(self) -> bool:
        """Tells whether the last turn reached its answer. If not, a run that found nothing to do is not "done"."""
        with suppress(AgentError, OSError):
            last = next(self.require_thread().newest_first(), None)
            return bool(last and last.finish == "stop" and not last.calls)
        return False

    def _store_ending(self, reason: str, message: str | None = None, check: Json | None = None) -> None:
        if self.thread and self._lease and not self.frontend.delegation and self.thread.path.exists():
            endings.record(self.thread, reason, self._lease.id, message=message, check=check)
            if reason == endings.UNFINISHED and self.agent.workspace.worktree:
                work.mark_untaken(self.thread)

    async def _mark_shown(self, question_ids: list[str], *, is_shown: bool = True) -> None:
        if (
            question_ids and self.thread and self.frontend.mode == "detached"
        ):  # any other run shows them itself
            await mark_shown(self.thread, question_ids, is_shown=is_shown)

    def _tell_of_question(self, question: Question) -> None:
        """Runs `on_idle` for a question that a detached run has begun to wait on."""
        thread_id = self.require_thread().id
        message = waiting_for_answer(thread_id, question) if question.is_short else question.summary
        end = RunEnded("needs-input", message, thread_id=thread_id, question=question.describe())

        async def tell() -> None:
            if warning := await self.run_on_idle(end.chunk().payload):
                self.context.warn(warning)

        task = asyncio.create_task(tell())
        self._notifying.add(task)
        task.add_done_callback(self._notifying.discard)

    def _let_helpers_go(self) -> None:
        """A detached run may wait all night for an answer, and needs no idle supervisor or sandbox for that."""
        if self._host and self.jobs.watcher.is_idle:
            self.jobs.control.runners.local.dismiss()
            self.agent.check_workspace.rest()

    def _use(self, agent: LoadedAgent) -> None:
        self._check_usable(agent)
        self.agent = agent
        self.publisher.processors = None
        if agent.processors:
            from agentcli.loop.processors import Processors

            self.publisher.processors = Processors(agent.processors)
        if any(tool.is_agent for tool in agent.tools.values()):
            secrets = {"base_url": agent.settings.base_url, "headers": agent.settings.headers}
            self.jobs.control.runners.local.environment = {CALLER_SECRETS: json.dumps(secrets)}
        self._budget = self._new_budget()
        self._new_context()

    def _check_usable(self, agent: LoadedAgent) -> None:
        if agent.settings.check and not (self.thread and agent.settings.until_idle):
            raise UsageError("a check runs as a job, so it needs a thread and a run that waits until idle")

    def _new_budget(self) -> Budget:
        delegation = self.frontend.delegation
        return Budget(
            self.agent.settings,
            delegation.get("budget", {}) if delegation else {},
            self.jobs.store.root,
            self.agent.config.providers,
        )

    def _renew_budget(self) -> None:
        if all(job.ended for job in self.jobs.watcher.jobs):
            self._budget.remove_ledger()
        self._budget = self._new_budget()

    def _approvals(self) -> Approvals:
        settings = self.agent.settings
        return Approvals(allow=sorted(self.granted.union(settings.allow)), auto=settings.auto)

    def _new_context(self, *, has_prompt: bool = False) -> RunContext:
        agent, frontend, thread = self.agent, self.frontend, self.thread
        run_id, settings = agent.settings.run_id or new_id(), agent.settings
        run_facts = {
            "request_context": settings.request_context,
            "agent_id": agent.name,
            "thread_id": thread.id if thread else None,
            "run_id": run_id,
        }
        hooks = ToolHooks(agent.before_hook, agent.after_hook, run_facts)
        progress = Progress(
            None if frontend.delegation else thread,  # a sub-agent's question is stored with its job
            self._budget,
            goes_on=frontend.mode == "detached",
            approvals=self._approvals,
            lease=lambda: self._lease.id if self._lease else "",
        )
        asker = Asker(
            progress,
            frontend.ask,
            self.publisher.emit,
            on_waiting=self._tell_of_question if frontend.mode == "detached" else None,
            on_long_wait=self._let_helpers_go,
            place=frontend.place,
        )
        # With nobody to ask, a question that is already waiting stays open and is not refused.
        is_paused = thread and not has_prompt and StateFile(thread).path.exists()
        permissions = Permissions(
            settings,
            agent.workspace,
            thread.root if thread else data_directory(),
            self.granted,
            hooks,
            asker.ask if frontend.ask or asker.on_waiting or is_paused else None,
            has_python_hook=agent.has_python_hook,
            asks_caller=bool(frontend.delegation and frontend.delegation.get("hasPythonHook")),
            config_path=agent.config_path,
        )
        self.context = RunContext(
            run_id=run_id,
            agent=agent,
            frontend=frontend,
            thread=thread,
            jobs=self.jobs,
            checkpoints=Checkpointer(agent.workspace, thread, self.publisher.emit),
            budget=self._budget,
            permissions=permissions,
            progress=progress,
            asker=asker,
            hooks=hooks,
            processors=self.publisher.processors,
            emit=self.publisher.emit,
        )
        return self.context

    async def _finish_notifying(self) -> None:
        if self._notifying:
            await asyncio.wait(self._notifying)

    async def _release(self) -> None:
        await self._finish_notifying()
        await self.jobs.aclose()
        self.agent.check_workspace.rest()
        self._renew_budget()
        if not (self.thread or self.jobs.has_kept_output):
            shutil.rmtree(self.jobs.store.root, ignore_errors=True)
        await self.agent.aclose()
        if self.thread:
            prune_logs(self.thread.root)
