"""The sandbox's proxy and relays, against loopback servers and with made-up names."""

import asyncio
import os
import socket
import threading
from contextlib import closing, suppress

import pytest

from agentcli.workspace.sandbox.proxy import NetworkRules, local_ports, serve_port, serve_proxy

from support.network import Tunnel

BASIC = b"Proxy-Authorization: Basic bWU6cEBzcw=="
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
REPLY = b"HTTP/1.1 200 OK\r\nConnection: keep-alive\r\n\r\n"


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    """`wiki.test` is at this machine's loopback, and no other name exists."""
    real, names = socket.getaddrinfo, []

    def getaddrinfo(host, *args, **keywords):
        names.append(host)
        if host not in ("wiki.test", "localhost", "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return real("127.0.0.1", *args, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


@pytest.fixture
def port():
    """Of a server that reads to the end, and only then answers with all that it read."""

    def answer():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, connection.makefile("rb") as file:
                    connection.sendall(REPLY + file.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield listener.getsockname()[1]
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def talk(serve, data, *, stays_open=False):
    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(serve(listener))
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            with closing(writer):
                writer.write(data)
                if stays_open:
                    await reader.readuntil(b"\r\n\r\n")
                    serving.cancel()
                else:
                    writer.write_eof()
                received = await asyncio.wait_for(reader.read(), 20)
            serving.cancel()
            await asyncio.wait([serving])
            assert serving.cancelled()
            return received

    return asyncio.run(main())


def through(request, allow, deny=(), stays_open=False, **proxies):
    blocked, rules = [], NetworkRules(allow, deny, proxies)
    data = request.encode() if isinstance(request, str) else request
    return talk(lambda each: serve_proxy(each, rules, blocked.append), data, stays_open=stays_open), blocked


def connect(target):
    return f"CONNECT {target} HTTP/1.1\r\n\r\n"


def test_a_tunnel_carries_much_data_past_a_half_close_after_one_look_up(port, looked_up):
    data = os.urandom(4 << 20)
    reply = through(connect(f"wiki.test:{port}").encode() + data, ["wiki.test", f"127.0.0.1:{port}"])
    assert reply == (ESTABLISHED + REPLY + data, []) and looked_up == ["wiki.test"]


def test_cancelling_closes_an_open_tunnel(port):
    assert through(connect(f"localhost:{port}"), [f"127.0.0.1:{port}"], stays_open=True) == (b"", [])


@pytest.mark.parametrize(
    ("host", "allow", "deny", "named"),
    [
        ("wiki.test", [], [], "wiki.test"),
        ("wiki.test", ["*", "wiki.test"], [], "127.0.0.1"),
        ("wiki.test", ["wiki.test", "127.0.0.1"], ["*.test"], "wiki.test"),
        ("wiki.test", ["wiki.test", "127.0.0.1"], ["localhost"], "127.0.0.1"),
        ("localhost", ["*", "localhost:1"], [], "localhost"),
        ("[::ffff:127.0.0.1]", ["*"], [], "127.0.0.1"),
    ],
)
def test_a_refusal_names_what_to_ask_for(port, host, allow, deny, named):
    for request in (connect(f"{host}:{port}"), f"GET http://{host}:{port}/ HTTP/1.1\r\n\r\n"):
        reply, blocked = through(request, allow, deny)
        assert reply.startswith(b"HTTP/1.1 403") and f"{named}:{port}".encode() in reply
        assert blocked == [f"{named}:{port}"]


def test_a_name_without_a_rule_is_not_looked_up(looked_up):
    assert through(connect("Other.Test.:443"), ["wiki.test"])[1] == ["other.test"] and not looked_up


@pytest.mark.parametrize(
    "head",
    [
        *("", "GET / HTTP/1.1", "CONNECT a\x1b.test:443 HTTP/1.1", "CONNECT *.test:443 HTTP/1.1"),
        *("CONNECT a.test:99999 HTTP/1.1", "GET http://me@a.test/ HTTP/1.1"),
        "POST http://a.test/ HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
        "GET http://a.test/ HTTP/1.1\r\nA: b\nC: d",
        pytest.param("GET http://a.test/ HTTP/1.1\r\nA: " + "b" * 100_000, id="long"),
    ],
)
def test_a_malformed_request_is_refused(head):
    reply, blocked = through(f"{head}\r\n\r\n", ["*"])
    assert reply.startswith(b"HTTP/1.1 400") and not blocked


@pytest.mark.parametrize(
    "body", ["Content-Length: 2\r\n{}\r\nhi", "Transfer-Encoding: chunked\r\n{}\r\n2\r\nhi\r\n0\r\n\r\n"]
)
@pytest.mark.parametrize("is_behind_proxy", [False, True])
def test_plain_http_passes_on_one_request_for_the_judged_host(port, body, is_behind_proxy):
    host = "far.test" if is_behind_proxy else f"localhost:{port}"
    first = f"POST http://{host}/a?b HTTP/1.1\r\nHost: other.test\r\n{body.format('')}"
    second = "GET http://other.test/ HTTP/1.1\r\n\r\n"
    reply, _ = through(first + second, [host], http=f"me:p%40ss@127.0.0.1:{port}")
    target, added = (f"http://{host}", f"{BASIC.decode()}\r\n") if is_behind_proxy else ("", "")
    seen = f"POST {target}/a?b HTTP/1.1\r\nHost: {host}\r\n" + body.format(f"Connection: close\r\n{added}")
    assert reply.decode() == f"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{seen}"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_the_user_s_proxy_gets_a_name_that_does_not_resolve(port, scheme):
    with closing(Tunnel()) as tunnel:
        url, request = f"{scheme}://me:p%40ss@{tunnel.address}", connect(f"far.test:{port}")
        assert through(request, ["far.test"], all=url)[0].startswith(ESTABLISHED)
        assert b"cannot find the host" in through(request, ["far.test"], all=url, no="a.b, .test")[0]
        assert b" 403 " in through(connect(f"wiki.test:{port}"), ["*"], all=url)[0]
    (seen,) = tunnel.requests
    assert "far.test" in seen and (BASIC.decode() in seen) == (scheme == "http")


def test_a_failure_of_the_user_s_proxy_shows_no_password():
    with closing(Tunnel()) as tunnel:
        tunnel.status = 407
        for scheme, cause in (("http", b"answered 407"), ("ftp", b"HTTPS_PROXY")):
            reply, _ = through(connect("far.test:443"), ["*"], https=f"{scheme}://me:secret@{tunnel.address}")
            assert reply.startswith(b"HTTP/1.1 502") and cause in reply and b"secret" not in reply


def test_the_local_ports_are_those_named_and_not_denied():
    allow = [
        "localhost:1",
        "127.0.0.1:2",
        "[::1]:3",
        "localhost",
        "*:4",
        "a.test:5",
        "localhost:6",
        "[::1]:7",
    ]
    assert local_ports(NetworkRules(allow, ["127.0.0.1:6", "*:7"], {})) == [1, 2, 3]


def test_a_port_is_relayed(port):
    assert talk(lambda listener: serve_port(listener, port), b"\0any") == REPLY + b"\0any"
