"""The sandbox's ways to the network: an HTTP proxy that obeys the `net(…)` rules, and relays to local ports.

The listening sockets are inside the sandbox, and this code dials from outside it.
"""

import asyncio
import os
import re
import socket
import ssl
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import SplitResult, unquote_to_bytes

from agentcli.core.connections import ssl_context
from agentcli.core.hosts import ANY_PORT, LOCALHOST, WEB_PORTS, Blocked, Site
from agentcli.core.routes import PROXY_PORTS, Route, find_route

_MAX_CONNECTIONS = 256  # for each listening socket; further ones wait their turn
_MAX_HEAD = 64 << 10
_CHUNK = 256 << 10
_HEAD_SECONDS = 30
_LOOK_UP_SECONDS = 30
_CONNECT_SECONDS = 10
_LINGER_SECONDS = 2
_ACCEPT_PAUSE = 0.1
_REQUEST_LINE = re.compile(r"([A-Z-]+) ([!-~\x80-\xff]+) (HTTP/1\.[01])")
_STATUS_LINE = re.compile(r"HTTP/1\.[01] ([0-9]{3}).*")
_CHUNK_SIZE = re.compile(r"([0-9a-fA-F]{1,15}) *(?:;.*)?\r\n")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\0\r\n]*)", re.ASCII)
_URL = re.compile(r"http://([^/?#]+)/?([^#]*)", re.IGNORECASE)
_ABOUT_CONNECTION = {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "upgrade"}
_BROKEN = (OSError, EOFError, ValueError, asyncio.LimitOverrunError)  # a peer left, or broke the protocol


class NetworkRules(NamedTuple):
    allow: Sequence[str]  # the patterns of `net(…)` rules
    deny: Sequence[str]
    proxies: Mapping[str, str]  # what `urllib.request.getproxies` gave in the user's environment


class _Peer(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class _Request(NamedTuple):
    method: str
    site: Site
    path: str = ""
    version: str = ""
    headers: Sequence[tuple[str, str]] = ()
    length: int | None = 0  # of its body, or None if that comes in chunks


async def serve_proxy(
    listener: socket.socket, rules: NetworkRules, on_blocked: Callable[[str], None]
) -> None:
    """Serves CONNECT and plain HTTP until cancelled. `on_blocked` gets the host to ask for, after each refusal."""
    await _serve(listener, partial(_answer, rules, on_blocked))


def local_ports(rules: NetworkRules) -> list[int]:
    """Returns the ports of this machine that the rules open."""
    ports = set()
    for pattern in rules.allow:
        with suppress(ValueError):
            site = Site.parse(pattern)
            is_local = site.host in ("localhost", *LOCALHOST) and site.port != ANY_PORT
            if is_local and not Site("localhost", site.port).is_closed_by(rules.deny):
                ports.add(site.port)
    return sorted(ports)


async def serve_port(listener: socket.socket, port: int) -> None:
    """Relays each connection to a port of this machine's loopback, until cancelled."""

    async def connect(client: _Peer) -> None:
        server = await _dial(Route(list(LOCALHOST)), port)
        await _closing(server, _copy_both_ways(client, server))

    await _serve(listener, connect)


async def serve_relay(listener: socket.socket, dial: Callable[[], Awaitable[socket.socket]]) -> None:
    """Relays each connection to a socket that `dial` has connected, until cancelled."""

    async def connect(client: _Peer) -> None:
        await _handle(await dial(), partial(_copy_both_ways, client))

    await _serve(listener, connect)


async def _serve(listener: socket.socket, handler: Callable[[_Peer], Awaitable[None]]) -> None:
    listener.setblocking(False)
    room = asyncio.Semaphore(_MAX_CONNECTIONS)
    async with asyncio.TaskGroup() as group:
        while True:
            await room.acquire()
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # no descriptor is free, or the client has left already
                room.release()
                await asyncio.sleep(_ACCEPT_PAUSE)
            else:
                group.create_task(_handle(connection, handler)).add_done_callback(lambda _: room.release())


async def _handle(connection: socket.socket, handler: Callable[[_Peer], Awaitable[None]]) -> None:
    with suppress(*_BROKEN):
        peer = _Peer(*await asyncio.open_connection(sock=connection, limit=_MAX_HEAD))
        await _closing(peer, handler(peer))


async def _closing(peer: _Peer, work: Awaitable[None]) -> None:
    """Closes a connection after some work: once all is sent, or at once if the work fails or is cancelled."""
    try:
        with suppress(*_BROKEN):
            await work
            peer.writer.close()
            await peer.writer.wait_closed()
    finally:
        _drop(peer)


def _drop(peer: _Peer) -> None:
    if not peer.writer.is_closing() or peer.writer.transport.get_write_buffer_size():
        peer.writer.transport.abort()


async def _copy_both_ways(a: _Peer, b: _Peer) -> None:
    await asyncio.gather(_copy(a, b), _copy(b, a))


async def _copy(source: _Peer, target: _Peer) -> None:
    """Copies to the end of the source, and passes that end on."""
    try:
        while data := await source.reader.read(_CHUNK):
            await _send(target, data)
        _finish(target)
    except OSError:
        target.writer.close()


async def _send(peer: _Peer, data: bytes) -> None:
    if peer.writer.is_closing():
        raise ConnectionResetError
    peer.writer.write(data)
    await peer.writer.drain()


def _finish(peer: _Peer) -> None:
    if not peer.writer.is_closing() and peer.writer.can_write_eof():
        peer.writer.write_eof()
    else:
        peer.writer.close()


async def _answer(rules: NetworkRules, on_blocked: Callable[[str], None], client: _Peer) -> None:
    try:
        async with asyncio.timeout(_HEAD_SECONDS):
            request = _parse_request(await _read_head(client))
    except (ValueError, asyncio.LimitOverrunError):
        return await _refuse(client, HTTPStatus.BAD_REQUEST, "this proxy takes CONNECT, or a whole http URL")
    site, is_tunnel = request.site, request.method == "CONNECT"
    try:
        route = await _judge(site, "https" if is_tunnel else "http", rules)
        # Many HTTP proxies open a tunnel only to port 443, so they get plain HTTP as it is.
        is_forwarded = bool(not is_tunnel and route.proxy and route.proxy.scheme in WEB_PORTS)
        server = await (_open_proxy(route.proxy) if route.proxy and is_forwarded else _dial(route, site.port))
    except Blocked as blocked:
        on_blocked(str(blocked.site))
        return await _refuse(client, HTTPStatus.FORBIDDEN, _why_blocked(site, blocked))
    except _BROKEN as error:
        return await _refuse(client, HTTPStatus.BAD_GATEWAY, f"cannot reach {site}: {_cause(error)}")
    if is_tunnel:
        client.writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        return await _closing(server, _copy_both_ways(client, server))
    head = _request_head(request, route if is_forwarded else None)
    return await _closing(server, _exchange(client, server, head, request.length))


async def _judge(site: Site, scheme: str, rules: NetworkRules) -> Route:
    # The name is judged before it is looked up, because a look-up can itself carry data out.
    is_denied = site.is_closed_by(rules.deny)
    if is_denied or not site.is_opened_by(rules.allow):
        raise Blocked(site, is_denied=is_denied)
    async with asyncio.timeout(_LOOK_UP_SECONDS):
        return await find_route(scheme, site, rules.allow, rules.deny, rules.proxies)


def _why_blocked(site: Site, blocked: Blocked) -> str:
    subject = site if blocked.site == site else f"{site} is at {blocked.site}, which"
    reason = "a deny rule forbids it" if blocked.is_denied else f"it needs the rule net({blocked.site})"
    return f"{subject} is blocked by the sandbox: {reason}"


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return "TLS with the user's proxy failed"
    if isinstance(error, OSError):
        return (
            os.strerror(error.errno)
            if error.errno and error.errno > 0
            else str(error) or "it does not answer"
        )
    return "the user's proxy sent a broken answer"


async def _refuse(client: _Peer, status: HTTPStatus, reason: str) -> None:
    body = f"agentcli: {reason}\n".encode()
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
    await _send(client, _head(f"HTTP/1.1 {status.value} {status.phrase}", headers) + body)
    _finish(client)
    # Closing with unread input would reset the connection, and the client might never see the reason.
    async with asyncio.timeout(_LINGER_SECONDS):
        await _discard(client)


async def _discard(peer: _Peer) -> None:
    while await peer.reader.read(_CHUNK):
        pass


async def _read_head(peer: _Peer) -> list[str]:
    return (await peer.reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]


def _head(first_line: str, headers: Sequence[tuple[str, str]]) -> bytes:
    lines = [first_line, *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(lines).encode("latin-1")


def _match(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError("not HTTP")
    return match.groups()


def _parse_request(lines: list[str]) -> _Request:
    method, target, version = _match(_REQUEST_LINE, lines[0])
    if method == "CONNECT":
        return _Request(method, Site.parse(target, WEB_PORTS["https"]))
    authority, path = _match(_URL, target)
    headers = [(name, value.strip(" \t")) for name, value in map(partial(_match, _HEADER), lines[1:])]
    site = Site.parse(authority, WEB_PORTS["http"])
    return _Request(method, site, f"/{path}", version, headers, _body_length(headers))


def _body_length(headers: Sequence[tuple[str, str]]) -> int | None:
    """Refuses a length that the next server might read in another way, since a second request could hide there."""
    lowered = [(name.lower(), value.lower()) for name, value in headers]
    match [each for each in lowered if each[0] in ("content-length", "transfer-encoding")]:
        case []:
            return 0
        case [("transfer-encoding", "chunked")]:
            return None
        case [("content-length", length)] if re.fullmatch("[0-9]{1,18}", length):
            return int(length)
    raise ValueError("unclear length")


def _request_head(request: _Request, through: Route | None) -> bytes:
    """Writes a request for the judged host, or for the user's proxy if it goes `through` that."""
    site, target = request.site, request.path
    headers = [
        ("Host", site.authority.removesuffix(":80")),
        *(each for each in request.headers if each[0].lower() not in {"host", *_ABOUT_CONNECTION}),
        ("Connection", "close"),
    ]
    if through and through.proxy:
        target = f"http://{Site(through.hosts[0], site.port).authority.removesuffix(':80')}{target}"
        headers += _authorization(through.proxy)
    return _head(f"{request.method} {target} {request.version}", headers)


async def _exchange(client: _Peer, server: _Peer, head: bytes, length: int | None) -> None:
    """Passes on one request and its answer. A second request needs a new connection, and so is judged too."""
    sending = asyncio.create_task(_pass_request(client, server, head, length))
    try:
        while re.match(r"\S+ 1\d\d", (lines := await _read_head(server))[0]):
            await _send(client, "\r\n".join([*lines, "", ""]).encode("latin-1"))
        kept = [line for line in lines if line.partition(":")[0].lower() not in _ABOUT_CONNECTION]
        await _send(client, _head("\r\n".join(kept), [("Connection", "close")]))
        await _copy(server, client)
        await asyncio.wait([sending], timeout=_LINGER_SECONDS)
    finally:
        sending.cancel()


async def _pass_request(client: _Peer, server: _Peer, head: bytes, length: int | None) -> None:
    with suppress(*_BROKEN):
        await _send(server, head)
        await (_pass_chunks(client, server) if length is None else _pass_bytes(client, server, length))
        await _discard(client)
    with suppress(OSError):
        _finish(server)


async def _pass_bytes(source: _Peer, target: _Peer, count: int) -> None:
    while count:
        if not (data := await source.reader.read(min(count, _CHUNK))):
            raise EOFError
        await _send(target, data)
        count -= len(data)


async def _pass_chunks(source: _Peer, target: _Peer) -> None:
    """Passes a chunked body on, without its extensions and trailers."""
    while True:
        (digits,) = _match(_CHUNK_SIZE, (await source.reader.readuntil(b"\r\n")).decode("latin-1"))
        size = int(digits, 16)
        await _send(target, b"%x\r\n" % size)
        await _pass_bytes(source, target, size)
        await _send(target, b"\r\n")
        if not size:
            return
        await source.reader.readexactly(2)


async def _dial(route: Route, port: int) -> _Peer:
    """Connects to the first host of a route that answers."""
    for host in route.hosts[:-1]:
        with suppress(*_BROKEN):
            return await _connect(Site(host, port), route.proxy)
    return await _connect(Site(route.hosts[-1], port), route.proxy)


async def _connect(site: Site, proxy: SplitResult | None) -> _Peer:
    if not proxy:
        return await _open(site.host, site.port)
    peer = await _open_proxy(proxy)
    try:
        async with asyncio.timeout(_HEAD_SECONDS):
            await (_ask_http if proxy.scheme in WEB_PORTS else _ask_socks)(peer, proxy, site)
    except BaseException:
        _drop(peer)
        raise
    return peer


async def _open(host: str, port: int, tls: ssl.SSLContext | None = None) -> _Peer:
    async with asyncio.timeout(_CONNECT_SECONDS):
        return _Peer(*await asyncio.open_connection(host, port, ssl=tls, limit=_MAX_HEAD))


async def _open_proxy(proxy: SplitResult) -> _Peer:
    tls = await asyncio.to_thread(ssl_context) if proxy.scheme == "https" else None
    try:
        return await _open(proxy.hostname or "", proxy.port or PROXY_PORTS[proxy.scheme], tls)
    except OSError as error:
        raise OSError(f"cannot connect to the user's proxy: {_cause(error)}") from None


def _credentials(proxy: SplitResult) -> list[bytes]:
    return [unquote_to_bytes(each or "") for each in (proxy.username, proxy.password) if proxy.username]


def _authorization(proxy: SplitResult) -> list[tuple[str, str]]:
    token = b64encode(b":".join(_credentials(proxy))).decode()
    return [("Proxy-Authorization", f"Basic {token}")] if token else []


async def _ask_http(peer: _Peer, proxy: SplitResult, site: Site) -> None:
    headers = [("Host", site.authority), *_authorization(proxy)]
    await _send(peer, _head(f"CONNECT {site.authority} HTTP/1.1", headers))
    (status,) = _match(_STATUS_LINE, (await _read_head(peer))[0])
    if not status.startswith("2"):
        raise OSError(f"the user's proxy answered {status}")


async def _ask_socks(peer: _Peer, proxy: SplitResult, site: Site) -> None:
    """Opens a connection through SOCKS 5 (RFC 1928), with a password if it wants one (RFC 1929)."""

    async def ask(message: bytes) -> int:
        await _send(peer, message)
        return (await peer.reader.readexactly(2))[1]

    def counted(*fields: bytes) -> bytes:
        return b"".join(bytes([len(each)]) + each for each in fields)

    credentials = _credentials(proxy)
    failure = await ask(b"\5" + counted(b"\0\2" if credentials else b"\0"))
    if failure == 2:
        failure = await ask(b"\1" + counted(*credentials))
    if failure or await ask(b"\5\1\0\3" + counted(site.host.encode()) + site.port.to_bytes(2)):
        raise OSError("the user's proxy refused")
    _, kind = await peer.reader.readexactly(2)
    length = {1: 4, 4: 16}.get(kind) or (await peer.reader.readexactly(1))[0]
    await peer.reader.readexactly(length + 2)  # the address and port from which it connected
