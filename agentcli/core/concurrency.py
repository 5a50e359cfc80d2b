"""Running blocking code, and users' code, without blocking the event loop."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from agentcli.core.errors import AgentError

_THREAD_TIMEOUT = 30
_THREAD_POLL = 0.05
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_Result = TypeVar("_Result")


async def in_thread(function: Callable[[], _Result]) -> _Result:
    """Calls a function in a daemon thread. A call that hangs then delays neither other calls nor the exit."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)

    await _start_thread(work)
    return await asyncio.wrap_future(future)


async def uninterrupted(function: Callable[[], _Result]) -> _Result:
    """Calls a function in a thread, to its end. A signal or a cancellation takes effect only after that."""
    with _signals_held():
        # Python waits for the executor's thread at exit, and `asyncio.run` cannot cancel a plain future.
        work, cancellation = asyncio.get_running_loop().run_in_executor(None, function), None
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation and not work.exception():
        raise cancellation
    return work.result()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Puts off the signals that would end the process. Only the main thread can."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in _ENDING_SIGNALS if is_main and signal.getsignal(each) is not None]
    handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for held in dict.fromkeys(received):
            signal.raise_signal(held)


async def _start_thread(work: Callable[[], None]) -> None:
    """Starts a daemon thread. If the limit on memory or processes leaves no room, it waits for others to end."""
    deadline = time.monotonic() + _THREAD_TIMEOUT
    while True:
        try:
            return threading.Thread(target=work, daemon=True).start()
        except RuntimeError:
            if time.monotonic() > deadline:
                raise AgentError(
                    "no thread could be started; raise the limit with `ulimit -v` or `ulimit -u`"
                ) from None
        await asyncio.sleep(_THREAD_POLL)


async def maybe_await(value: Any) -> Any:
    """Returns the value, after awaiting it if it is awaitable."""
    return await value if inspect.isawaitable(value) else value


async def call_user_code(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Calls a function that may be sync or async. A sync one gets a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **keywords)
    return await maybe_await(await in_thread(lambda: function(*args, **keywords)))


class Signal:
    """Lets any number of tasks wait until a condition holds. Whoever may have changed it calls `notify`."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
