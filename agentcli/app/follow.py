"""The one follower of a run log. `attach`, a chat, `Session.events()` and `Threads.events()` all read through it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from itertools import islice

from agentcli.app.run_log import Entry, RunLog
from agentcli.core.chunks import Chunk
from agentcli.core.wakeup import WakeupListener
from agentcli.threads.thread import Thread

_POLL = 2  # writers wake a follower through a FIFO; polling covers a missed wake-up
_POLL_WITHOUT_FIFO = 0.1


class RunFollower:
    """Reads a thread's log from a position. It holds one batch at a time, and no writer waits for it."""

    def __init__(self, thread: Thread, after: int) -> None:
        self.position = after
        self._log = RunLog(thread)
        self._woken = asyncio.Event()
        self._listener: WakeupListener | None = None

    def read(self) -> list[Entry]:
        """Returns the next entries, or none at the end of the log."""
        while True:
            before = self.position
            entries, self.position = self._log.read(before)
            if entries or self.position == before:
                return entries

    async def wait(self, seconds: float = _POLL) -> None:
        """Returns when there may be more to read, at `wake`, or after `seconds`."""
        if not self._listener:
            with suppress(OSError):  # a full disk may have no room for a FIFO
                self._listener = listener = WakeupListener(self._log.wakeup_root, self._log.thread.id)
                self._loop = asyncio.get_running_loop()
                self._loop.add_reader(listener, lambda: self.wake() if listener.read() else None)
                return  # something may have been written before we listened
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds if self._listener else min(seconds, _POLL_WITHOUT_FIFO)):
                await self._woken.wait()
        self._woken.clear()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None


async def follow_thread(thread: Thread, after: int | None, *, waits: bool) -> AsyncGenerator[Chunk, None]:
    """Yields a thread's chunks after a position: until it is deleted if it `waits`, and else those logged so far."""
    with closing(RunFollower(thread, RunLog(thread).start() if after is None else after)) as follower:
        while (entries := follower.read()) or (waits and thread.path.exists()):
            for entry in entries:
                yield entry.chunk
            await (asyncio.sleep(0) if entries else follower.wait())


def start_of_last_steps(thread: Thread, count: int) -> int:
    """Finds the position before so many `step-start`s, or before all that is logged if there are fewer."""
    log = RunLog(thread)
    starts = (position for position, (chunk, *_) in log.newest_first() if chunk.type == "step-start")
    return next(islice(starts, count - 1, None), log.start()) if count > 0 else log.end()


def start_of_open_step(thread: Thread) -> tuple[int, str] | None:
    """Finds the step of a turn in progress: the position before its `step-start`, and the id of its answer."""
    for position, (chunk, *_) in RunLog(thread).newest_first():
        if chunk.type == "step-start":
            return position, chunk.payload["messageId"]
        if chunk.type in ("start", "finish"):
            break
    return None
