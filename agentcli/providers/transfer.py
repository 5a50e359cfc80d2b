"""One HTTP request in libcurl, whose response is taken in batches of bytes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import pycurl

SHORT_PAUSE = 0.025  # seconds, as is the next
FRAME_PAUSE = 0.07  # for a reader who is shown the text, about one batch for each frame
_BATCHES_BEFORE_PAUSING = 20
_LARGE_BATCH = 16 * 2**10  # a sender that fills this is ahead of us, and a pause would only hold it up
_MAX_READ_AHEAD = 256 * 2**10


class Transfer:
    """A request that runs from entering the context until leaving it.

    Waking up costs more than a delta does. So in a long, fast stream the socket is left unread after each batch,
    for a time that grows from `SHORT_PAUSE` to `longest_pause`.
    """

    def __init__(self, pool: pycurl.AsyncCurlMulti, curl: pycurl.Curl, longest_pause: float) -> None:
        self.is_connected = False  # through the proxy and TLS, if there are any
        self.status = 0
        self.headers: dict[str, str] = {}  # by their names in lower case
        self._pool, self._curl, self._longest_pause = pool, curl, longest_pause
        self._has_headers = False
        self._unread = bytearray()
        self._arrived = asyncio.Event()
        self._is_paused = False
        self._fast_batches = 0
        self._resume_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._curl.setopt(pycurl.PREREQFUNCTION, self._on_connected)
        self._curl.setopt(pycurl.HEADERFUNCTION, self._on_header)
        self._curl.setopt(pycurl.WRITEFUNCTION, self._on_body)
        self._ended = self._pool.add_handle(self._curl)
        self._ended.add_done_callback(lambda _: self._arrived.set())
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._ended.done():
            self._pool.remove_handle(self._curl)
        elif not self._ended.cancelled():
            self._ended.exception()  # or else asyncio would log an error that no reader was left to take

    async def wait_for_headers(self) -> None:
        await self._wait_until(lambda: self._has_headers)

    async def take(self) -> bytes:
        """Waits for the next batch, which is empty at the end. An error is raised after what came before it."""
        loop = asyncio.get_running_loop()
        asked_at = max(loop.time(), self._resume_at)
        await self._wait_until(lambda: bool(self._unread))
        batch = bytes(self._unread)
        self._unread.clear()
        pause = self._pause_after(loop.time() - asked_at, len(batch))
        self._set_paused(bool(pause))
        if self._timer:
            self._timer.cancel()
        if pause:
            self._resume_at = loop.time() + pause
            self._timer = loop.call_at(self._resume_at, self._set_paused, False)
        return batch

    async def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Returns early if the transfer ends, and raises `pycurl.error` if it failed."""
        while not is_ready():
            if self._ended.done():
                self._ended.result()
                return
            self._arrived.clear()
            await self._arrived.wait()

    def _pause_after(self, waited: float, size: int) -> float:
        """Counts a batch, and returns the seconds for which to let the next one gather."""
        if waited >= SHORT_PAUSE or size >= _LARGE_BATCH:
            return 0
        self._fast_batches += 1
        growth = self._fast_batches / _BATCHES_BEFORE_PAUSING
        return min(SHORT_PAUSE * growth, self._longest_pause) if growth > 1 else 0

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and not self._ended.done():
            self._is_paused = is_paused
            with suppress(pycurl.error):  # libcurl has ended the transfer, and is about to report it
                self._curl.pause(pycurl.PAUSE_RECV if is_paused else pycurl.PAUSE_CONT)

    def _on_connected(self, *_: object) -> int:
        self.is_connected = True
        return pycurl.PREREQFUNC_OK

    def _on_header(self, line: bytes) -> None:
        if self._has_headers or not self.is_connected:  # a trailer, or a proxy's answer to CONNECT
            return
        text = line.decode("latin-1").strip()
        if text.startswith("HTTP/"):
            self.status, self.headers = int(text.split()[1]), {}
        elif text:
            name, _, value = text.partition(":")
            self.headers[name.lower()] = value.strip()
        elif self.status >= 200:
            self._has_headers = True
            self._arrived.set()

    def _on_body(self, data: bytes) -> int | None:
        if len(self._unread) > _MAX_READ_AHEAD:
            self._is_paused = True
            return pycurl.WRITEFUNC_PAUSE  # libcurl keeps `data` until the next batch is taken
        self._unread += data
        self._arrived.set()
        return None
