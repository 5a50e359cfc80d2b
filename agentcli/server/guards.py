"""Who may reach the server, and how much they may ask of it. Every request passes through `Guard`."""

import asyncio
import hmac
import ipaddress
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentcli.core.errors import AgentError, UsageError, explain
from agentcli.core.messages import encode
from agentcli.server.bodies import json_response

MAX_REQUESTS = 100  # at once, streams among them
_STALLED_AFTER = 60  # seconds in which a client has read nothing
_COOKIE_SECONDS = 30 * 24 * 3600
_PUBLIC = ("/", "/page.js", "/page.css")  # the empty page, which asks for the token
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Credentials:
    """The token, and the two secrets that a browser gets for it.

    A browser sends a host's cookies to all of its ports, where an agent's own server may be listening. So the cookie
    counts only with a proof, which the page keeps in storage that belongs to this port.
    """

    def __init__(self, token: str) -> None:
        self._token = token
        self._cookie, self._proof = (
            hmac.new(encode(token), use, "sha256").hexdigest() for use in (b"c", b"p")
        )
        self._cookie_name = f"agentcli-{hmac.new(encode(token), b'n', 'sha256').hexdigest()[:8]}"

    def admit(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return _is_same(token, self._token)
        has_cookie = _is_same(request.cookies.get(self._cookie_name, ""), self._cookie)
        has_proof = _is_same(request.headers.get("x-proof", ""), self._proof)
        return has_cookie and has_proof and request.scope["path"].startswith("/page/")

    async def sign_in(self, request: Request) -> Response:
        response = json_response({"proof": self._proof})
        response.set_cookie(
            self._cookie_name,
            self._cookie,
            max_age=_COOKIE_SECONDS,
            path="/page/",
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="strict",
        )
        return response


class Guard:
    """ASGI middleware. It also turns every failure into a JSON `error`."""

    def __init__(
        self, app: ASGIApp, credentials: Credentials, names: Collection[str], report: Callable[[str], None]
    ) -> None:
        self._app = app
        self._credentials = credentials
        self._names = {"localhost", *(name.lower() for name in names)}
        self._report = report
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_guarded(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                MutableHeaders(scope=message).update(_HEADERS)
            async with asyncio.timeout(_STALLED_AFTER):
                await send(message)

        self._open_requests += 1
        try:
            self._check(Request(scope))
            await self._app(scope, receive, send_guarded)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, HTTPException | AgentError | TimeoutError):
                self._report(str(explain(error)))
            if not has_started:
                await error_response(error)(scope, receive, send_guarded)
        finally:
            self._open_requests -= 1

    def _check(self, request: Request) -> None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._is_ours(host):
            raise HTTPException(403, "this server does not go by that name; add it with --allow-host")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "pages of other sites cannot use this server")
        if not (request.scope["path"] in _PUBLIC or self._credentials.admit(request)):
            raise HTTPException(
                401, "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`"
            )
        if self._open_requests > MAX_REQUESTS:
            raise HTTPException(429, f"{MAX_REQUESTS} requests are open; close a stream, and try again")

    def _is_ours(self, host: str) -> bool:
        """Another site can point a name of its own at this machine, but it cannot go by an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def error_response(error: Exception) -> Response:
    """No status is 500 or more, at which Mastra's client would send the prompt again."""
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code)
    return json_response({"error": str(explain(error))}, 400 if isinstance(error, UsageError) else 424)


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(encode(given), encode(secret))
