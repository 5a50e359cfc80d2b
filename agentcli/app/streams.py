"""What the Python API returns: one run, to be read in any order and as often as wanted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from agentcli.app.session import Session, SingleRun
from agentcli.core.chunks import Chunk
from agentcli.core.concurrency import Signal, maybe_await
from agentcli.core.errors import AgentError, TimedOut, explain
from agentcli.core.messages import Json, Message, ToolCall, ToolResult, Usage

_FAILURES = ("error", "usage", "invalid-output")
_SIGNAL_POLL = 0.02  # a `threading.Event` cannot be awaited
_Value = TypeVar("_Value")

_running: set[asyncio.Task[None]] = set()  # the loop holds tasks weakly


@dataclass
class Output:
    """The result of one step or one turn."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_results: list[ToolResult] = field(default_factory=list)
    finish_reason: str = "aborted"
    usage: Usage = field(default_factory=Usage)
    object: Any = None
    steps: list["Output"] = field(default_factory=list)  # of a turn
    messages: list[Message] = field(default_factory=list)  # of a turn: its input, answers and results


class RecordedRun:
    """Starts its run when first used, and keeps the chunks. Cancelling a task that waits on it aborts the run."""

    def __init__(self, session: Session, run: SingleRun) -> None:
        self.run_id = run.progress.id
        self.thread_id = session.thread.id if session.thread else None
        self._run, self._batches = run
        self._session = session
        self._callbacks = session.options.callbacks
        self._chunks: list[Chunk] = []
        self._turns: list[Output] = []
        self._finished_turns = 0
        self._failure: BaseException | None = None
        self._changed = Signal()
        self._task: asyncio.Task[None] | None = None

    def abort(self) -> None:
        """Ends the request and foreground tools. The text so far is kept, and jobs go on."""
        self._session.abort()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort()
        await asyncio.wait([self._start()])

    @property
    def text_stream(self) -> AsyncIterator[str]:
        return (chunk.payload["text"] async for chunk in self._replay() if chunk.type == "text-delta")

    @property
    def object_stream(self) -> AsyncIterator[Any]:
        """The structured answer as it grows, not yet validated."""
        return (chunk.object async for chunk in self._replay() if chunk.type == "object")

    @property
    def text(self) -> Awaitable[str]:
        return self._first(lambda turn: turn.text)

    @property
    def finish_reason(self) -> Awaitable[str]:
        return self._first(lambda turn: turn.finish_reason)

    @property
    def object(self) -> Awaitable[Any]:
        return self._first(lambda turn: turn.object)

    @property
    def message_list(self) -> Awaitable[list[Message]]:
        return self._first(lambda turn: turn.messages)

    @property
    def result(self) -> Awaitable[Json]:
        """The `run-end` payload."""
        return self._last(lambda: self._chunks[-1].payload)

    async def _replay(self) -> AsyncIterator[Chunk]:
        position = 0
        while await self._wait_until(lambda: position < len(self._chunks)):  # noqa: B023
            position += 1
            yield self._chunks[position - 1]
        self._raise_failure()

    async def _first(self, pick: Callable[[Output], _Value]) -> _Value:
        # Without follow-ups it waits for the end, so that nothing is left running when the caller returns.
        waits = self._session.agent.settings.until_idle
        if not await self._wait_until(lambda: waits and self._finished_turns > 0):
            self._raise_failure()
        return pick(self._turns[0] if self._turns else Output(finish_reason="stop"))

    async def _last(self, pick: Callable[[], _Value]) -> _Value:
        await self._wait_until(lambda: False)
        self._raise_failure()
        return pick()

    async def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Waits for the condition. Returns False if the run ended first."""
        task = self._start()
        try:
            await self._changed.until(lambda: condition() or task.done())
        except asyncio.CancelledError:
            self.abort()
            raise
        return condition()

    def _raise_failure(self) -> None:
        if failure := self._failure or (self._run.error and explain(self._run.error)):
            raise failure
        if self._start().cancelled():
            raise AgentError("the run's task was cancelled")
        end = self._chunks[-1].payload
        if end["reason"] in _FAILURES:
            raise AgentError(end["message"])
        if end["reason"] == "timeout" and self._finished_turns < max(len(self._turns), 1):
            raise TimedOut(end["message"])

    def _start(self) -> asyncio.Task[None]:
        if self._task is None:
            self._task = asyncio.create_task(self._record())
            _running.add(self._task)
            self._task.add_done_callback(_running.discard)
            self._task.add_done_callback(lambda _: self._changed.notify())
        return self._task

    async def _record(self) -> None:
        signal = self._callbacks.get("abort_signal")
        listener = asyncio.create_task(self._abort_on(signal)) if signal else None
        await asyncio.sleep(0)  # a signal that is already set comes before any request
        try:
            async with aclosing(self._batches) as batches:
                async for batch in batches:
                    for chunk in batch:
                        await self._take(chunk)
                    self._changed.notify()
        finally:
            if listener:
                listener.cancel()

    async def _abort_on(self, signal: Any) -> None:
        if isinstance(signal, asyncio.Event):
            await signal.wait()
        while not signal.is_set():
            await asyncio.sleep(_SIGNAL_POLL)
        self.abort()

    async def _take(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._accumulate(chunk)
        try:
            if self._callbacks and not self._failure:
                await self._call_back(chunk)
        except Exception as error:
            self._failure = error
            self.abort()

    async def _call_back(self, chunk: Chunk) -> None:
        await self._call("on_chunk", chunk)
        if chunk.type == "step-finish":
            await self._call("on_step_finish", self._turns[-1].steps[-1])
        elif chunk.type == "finish":
            await self._call("on_finish", self._turns[-1])

    async def _call(self, name: str, value: Any) -> None:
        if callback := self._callbacks.get(name):
            await maybe_await(callback(value))

    def _accumulate(self, chunk: Chunk) -> None:
        payload = chunk.payload
        if chunk.type == "start":
            self._turns.append(Output(messages=self._run.turns[len(self._turns)].messages))
        if not self._turns:
            return
        turn = self._turns[-1]
        if chunk.type == "step-start":
            turn.steps.append(Output())
        elif chunk.type in ("step-finish", "finish"):
            ended = turn if chunk.type == "finish" else turn.steps[-1]
            ended.text, ended.finish_reason = payload["output"]["text"], payload["stepResult"]["reason"]
            ended.usage = Usage.load(payload["output"]["usage"])
            self._finished_turns += ended is turn
        elif chunk.type == "run-end" and self._finished_turns < len(self._turns):
            turn.text = self._run.turns[-1].text
        elif chunk.type != "text-delta":
            for output in (turn, *turn.steps[-1:]):
                self._add(chunk, output)

    def _add(self, chunk: Chunk, output: Output) -> None:
        payload, schema = chunk.payload, self._session.agent.schema
        match chunk.type:
            case "reasoning-delta":
                output.reasoning += payload["text"]
            case "tool-call":
                output.tool_calls.append(
                    ToolCall(payload["toolCallId"], payload["toolName"], payload["args"])
                )
            case "tool-result" | "tool-error":
                failed = chunk.type == "tool-error"
                result = payload["error"]["message"] if failed else payload["result"]
                output.tool_results.append(
                    ToolResult(payload["toolCallId"], payload["toolName"], result, failed)
                )
            case "object-result" if schema:
                output.object = schema.typed(chunk.object)


class Stream(RecordedRun):
    """One run. Its streams, `turns` and `result` cover every turn. As in Mastra, the rest describe the first."""

    @property
    def full_stream(self) -> AsyncIterator[Chunk]:
        return self._replay()

    @property
    def tool_calls(self) -> Awaitable[list[ToolCall]]:
        return self._first(lambda turn: turn.tool_calls)

    @property
    def tool_results(self) -> Awaitable[list[ToolResult]]:
        return self._first(lambda turn: turn.tool_results)

    @property
    def usage(self) -> Awaitable[Usage]:
        return self._first(lambda turn: turn.usage)

    @property
    def turns(self) -> Awaitable[list[Output]]:
        return self._last(lambda: self._turns)

    async def get_full_output(self) -> Output:
        return await self._first(lambda turn: turn)
