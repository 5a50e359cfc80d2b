"""An HTTP connection to one provider, kept alive between requests."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable
from contextlib import closing, suppress
from typing import Any, TypeVar, cast
from urllib.parse import quote, urlsplit

import pycurl

from agentcli.providers.endpoint import Endpoint
from agentcli.providers.failures import MAX_ERROR_BYTES, Failure, http_failure
from agentcli.providers.limits import check_response_size
from agentcli.providers.network import network_options
from agentcli.providers.transfer import FRAME_PAUSE, SHORT_PAUSE, Transfer

_CONNECT_TIMEOUT = 15
_YEAR = 365 * 86400
_HEADERS = {"content-type": "application/json", "user-agent": "agentcli"}
_OPTIONS = {
    pycurl.ACCEPT_ENCODING: "gzip, deflate",
    pycurl.BUFFERSIZE: 256 * 2**10,
    pycurl.CONNECTTIMEOUT: _CONNECT_TIMEOUT,
    pycurl.COOKIEFILE: "",  # kept in memory only; a gateway may use one to pick the server that has the cache
    pycurl.FOLLOWLOCATION: False,
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    pycurl.MAXAGE_CONN: 60,  # seconds for which an idle connection is used again
    pycurl.NOSIGNAL: True,
}
_Result = TypeVar("_Result")


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        cookies = pycurl.CurlShare()
        cookies.setopt(pycurl.SH_SHARE, pycurl.LOCK_DATA_COOKIE)
        self._options = {pycurl.SHARE: cookies, **_OPTIONS, **network_options(endpoint.base_url)}
        self._pool = pycurl.AsyncCurlMulti()

    async def send(
        self, url: str, headers: dict[str, str], body: bytes | None, *, in_frames: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """Sends a POST, or a GET if there is no body, and yields the response in chunks. Raises `Failure`.

        `in_frames` says that the response is only shown, so chunks need not come faster than a screen is drawn.
        """
        stall = self.endpoint.config.stall_timeout
        longest_pause = min(FRAME_PAUSE if in_frames else SHORT_PAUSE, stall / 4)
        with (
            closing(self._prepare(url, headers, body)) as curl,
            Transfer(self._pool, curl, longest_pause) as transfer,
        ):
            try:
                await _with_timeout(transfer.wait_for_headers(), stall)
                if not 200 <= transfer.status < 300:
                    raise http_failure(transfer.status, transfer.headers, await _read_error_body(transfer))
                size = 0
                while batch := await _with_timeout(transfer.take(), stall):
                    check_response_size(size := size + len(batch))
                    yield batch
            except TimeoutError:
                fix = f"Try again, or raise providers.{self.endpoint.provider}.stall_timeout."
                raise Failure(f"sent nothing for {stall:g}s", fix=fix) from None
            except pycurl.error as error:
                raise self._to_failure(error, curl, transfer.is_connected) from None

    async def aclose(self) -> None:
        await self._pool.aclose()

    def _prepare(self, url: str, headers: dict[str, str], body: bytes | None) -> pycurl.Curl:
        headers = _HEADERS | headers
        if self.endpoint.base_url.username or self.endpoint.base_url.password:
            headers.pop("authorization", None)  # libcurl makes that header from the URL
        # To libcurl, "name;" is an empty header, and "name:" drops one that it would add.
        lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
        try:
            options: dict[int, Any] = {pycurl.URL: _to_ascii(url), pycurl.HTTPHEADER: [*lines, "expect:"]}
        except UnicodeError as error:
            raise Failure(self._unreachable, str(error), fix="Check the base URL.") from None
        curl = pycurl.Curl()
        for option, value in (self._options | options).items():
            curl.setopt(option, value)
        if body is not None:
            curl.setopt(pycurl.POSTFIELDS, body)
        return curl

    @property
    def _unreachable(self) -> str:
        return f"cannot be reached at {self.endpoint.address}"

    def _to_failure(self, error: pycurl.error, curl: pycurl.Curl, was_connected: bool) -> Failure:
        code, message = cast(tuple[int, str], error.args)
        if code == pycurl.E_COULDNT_RESOLVE_PROXY:
            message = pycurl.easy_strerror(code)  # the longer one may quote the proxy's password
        elif code == pycurl.E_COULDNT_CONNECT and (number := curl.getinfo(pycurl.OS_ERRNO)):
            message = os.strerror(number)
        if was_connected:
            return Failure("dropped the connection", message, fix="Try again.", retry=True)
        if code == pycurl.E_SSL_CACERT_BADFILE:
            return Failure("cannot load certificates", message, fix="Check SSL_CERT_FILE.")
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            return Failure(self._unreachable, message, fix="To trust a private authority, set SSL_CERT_FILE.")
        if code == pycurl.E_URL_MALFORMAT:
            return Failure(self._unreachable, message, fix="Check the base URL.")
        fix = "Check the base URL, the network, and that the server is running."
        return Failure(self._unreachable, message, fix=fix, retry=True)


def _to_ascii(url: str) -> str:
    """Encodes a URL's host by IDNA and the rest with percent signs. The wheels of libcurl do neither."""
    if url.isascii():
        return url
    parts = urlsplit(url)
    login, at, host = parts.netloc.rpartition("@")
    url = parts._replace(netloc=login + at + host.encode("idna").decode()).geturl()
    return "".join(each if each.isascii() else quote(each) for each in url)


async def _with_timeout(work: Awaitable[_Result], seconds: float) -> _Result:
    """Awaits `work` with a timeout, then a grace period so that a suspended process can read what arrived."""
    loop, grace = asyncio.get_running_loop(), min(seconds / 2, 1)
    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(min(seconds - grace, _YEAR), lambda: limit.reschedule(loop.time() + grace))
        try:
            return await work
        finally:
            timer.cancel()


async def _read_error_body(transfer: Transfer) -> bytes:
    body = b""
    with suppress(pycurl.error, TimeoutError):  # the status alone is enough to report
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            while len(body) < MAX_ERROR_BYTES and (chunk := await transfer.take()):
                body += chunk[: MAX_ERROR_BYTES - len(body)]
    return body
