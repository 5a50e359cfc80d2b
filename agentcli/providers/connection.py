"""An HTTP connection to one provider, kept alive between requests."""

import asyncio
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from itertools import count
from typing import Any
from urllib.request import getproxies

import httpx
from socksio import SOCKSError

from agentcli.core.connections import keep_alive, transport_options
from agentcli.core.errors import ProviderError
from agentcli.core.hosts import WEB_PORTS, Site
from agentcli.core.routes import proxy_for
from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import MAX_ERROR_BYTES, Failure, http_failure
from agentcli.providers.limits import check_response_size

_CONNECT_TIMEOUT = 15
_IDLE_SECONDS = 60  # for which a connection is kept for the next request
_YEAR = 365 * 86400
_READ_AHEAD = 256  # pieces of a response, of up to 64 KiB each
_PACE = 1 / 30  # seconds between two batches of a trickle
_PACED_FROM = 50  # batches, so that a short answer or call is never held up
_TRICKLE_BYTES = 16 * 2**10  # a batch as large as this is worth its cost
_HEADERS = {"content-type": "application/json", "user-agent": "agentcli", "accept-encoding": "gzip, deflate"}


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        url = endpoint.base_url
        site = Site.of(url.hostname or "", url.port or WEB_PORTS[url.scheme])
        try:
            options = transport_options(httpx, url.scheme, proxy_for(url.scheme, site, getproxies()))
        except OSError as error:
            raise ProviderError(f"{endpoint.name} cannot be reached: {error}") from None
        limits = httpx.Limits(keepalive_expiry=_IDLE_SECONDS)
        # The client keeps cookies in memory, as a gateway may use one to pick the server that has the cache.
        self._client = httpx.AsyncClient(
            transport=httpx.AsyncHTTPTransport(limits=limits, **options),
            headers=_HEADERS,
            timeout=httpx.Timeout(min(endpoint.config.stall_timeout, _YEAR), connect=_CONNECT_TIMEOUT),
            follow_redirects=False,
            trust_env=False,
        )

    async def send(
        self, url: str, headers: dict[str, str], body: bytes | None
    ) -> AsyncGenerator[bytes, None]:
        """Sends a POST once, or a GET if there is no body, and yields the response in chunks. Raises `Failure`."""
        method = "GET" if body is None else "POST"
        try:
            async with self._client.stream(
                method, url, headers=headers, content=body, extensions={"trace": _set_up_stream}
            ) as response:
                if "," in response.headers.get("content-encoding", ""):  # it could inflate without limit
                    raise Failure("compressed its answer more than once", fix="Check the base URL.")
                if not response.is_success:
                    error_body = await _read_error_body(response.aiter_bytes())
                    raise http_failure(response.status_code, response.headers, error_body)
                async with aclosing(_batches(response.aiter_bytes())) as batches:
                    async for batch in batches:
                        yield batch
        except (httpx.RequestError, httpx.InvalidURL, SOCKSError, OSError, UnicodeError) as error:
            raise self._to_failure(error) from None

    async def aclose(self) -> None:
        await self._client.aclose()

    def _to_failure(self, error: Exception) -> Failure:
        endpoint = self.endpoint
        unreachable = f"cannot be reached at {endpoint.address}"
        causes = _causes(error)
        if isinstance(error, TimeoutError | httpx.WriteTimeout):
            fix = f"Try again, or raise providers.{endpoint.provider}.stall_timeout."
            return Failure(f"sent nothing for {endpoint.config.stall_timeout:g}s", fix=fix, retry=True)
        if any(isinstance(each, ssl.SSLCertVerificationError) for each in causes):
            fix = "To trust a private authority, add it to the system's certificates, or set SSL_CERT_FILE."
            return Failure(unreachable, str(error), fix=fix)
        if isinstance(error, httpx.InvalidURL | UnicodeError):
            return Failure(unreachable, str(error), fix="Check the base URL.")
        # httpx wraps an error such as "Connection refused" in vaguer ones.
        number = next((each.errno for each in causes if isinstance(each, ConnectionError)), None)
        detail = os.strerror(number) if number else str(error)
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError | SOCKSError):
            fix = "Check the base URL, the network, and that the server is running."
            return Failure(unreachable, detail or "it does not answer", fix=fix, retry=True)
        return Failure("dropped the connection", detail, fix="Try again.", retry=True)


async def _set_up_stream(event: str, details: dict[str, Any]) -> None:
    """Gives each new network stream TCP keepalive, and our own timeout for reading."""
    await keep_alive(event, details)
    if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
        stream = details["return_value"]
        stream.read = partial(_read, stream.read)


async def _read(
    read: Callable[[int], Awaitable[bytes]], max_bytes: int, timeout: float | None = None
) -> bytes:
    """Reads from a socket, where any byte is a sign of life, also `102 Processing`.

    The timeout has two parts, so that a process that was suspended during the first can still read what arrived.
    """
    seconds = timeout or _CONNECT_TIMEOUT  # the talk with a SOCKS proxy has none
    loop, grace = asyncio.get_running_loop(), min(seconds / 2, 1)
    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds - grace, lambda: limit.reschedule(loop.time() + grace))
        try:
            return await read(max_bytes)
        finally:
            timer.cancel()


async def _batches(pieces: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Joins the pieces that have already arrived, since a read and a write cost more than a delta does.

    A long response that trickles in is read at a steady pace, so that several pieces arrive in between.
    """
    arrived: asyncio.Queue[bytes | Exception] = asyncio.Queue(_READ_AHEAD)
    loop, next_batch_at = asyncio.get_running_loop(), 0.0

    async def read() -> None:
        size = 0
        try:
            while True:
                check_response_size(size := size + len(piece := await anext(pieces)))
                if (delay := next_batch_at - loop.time()) > 0:
                    await asyncio.sleep(delay)
                await arrived.put(piece)
        except Exception as end:
            await arrived.put(end)

    reading = asyncio.create_task(read())
    try:
        for number in count():
            batch = [await arrived.get(), *(arrived.get_nowait() for _ in range(arrived.qsize()))]
            joined = b"".join(each for each in batch if isinstance(each, bytes))
            if number >= _PACED_FROM and len(joined) < _TRICKLE_BYTES:
                next_batch_at = loop.time() + _PACE
            yield joined
            if isinstance(batch[-1], StopAsyncIteration):
                return
            if isinstance(batch[-1], Exception):
                raise batch[-1]
    finally:
        reading.cancel()
        await asyncio.wait([reading])


async def _read_error_body(chunks: AsyncIterator[bytes]) -> bytes:
    body = b""
    with suppress(httpx.RequestError, TimeoutError):  # the status alone is enough to report
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            while len(body) < MAX_ERROR_BYTES and (chunk := await anext(chunks, b"")):
                body += chunk[: MAX_ERROR_BYTES - len(body)]
    return body


def _causes(error: BaseException | None) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):  # one error for each address that was tried
        return _causes(error.exceptions[0])
    return [error, *_causes(error.__cause__ or error.__context__)] if error else []
