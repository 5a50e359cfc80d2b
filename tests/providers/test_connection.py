"""How a request reaches a provider: certificates, proxies, headers and the reuse of connections."""

import asyncio
import random
import subprocess
import threading
import zlib
from base64 import b64encode
from contextlib import aclosing, closing, nullcontext
from types import SimpleNamespace

import pytest

from agentcli.core.errors import ProviderError
from agentcli.core.messages import Message
from agentcli.providers.model import Delta

from support.model import KEY, ask, model_at, no_keys, request, run_steps  # noqa: F401
from support.network import Tunnel, serve_tls
from support.server import DROP, ModelServer, Reply, delta, ending, refuse, say

pytestmark = pytest.mark.usefixtures("no_keys")

BASIC = f"Basic {b64encode(b'me:p@ss').decode()}"


def at(url):
    return SimpleNamespace(url=url)


@pytest.fixture
def tunnel():
    with closing(Tunnel()) as proxy:
        yield proxy


@pytest.fixture
def secure(server, tmp_path, monkeypatch):
    """The scripted server behind TLS, with its certificate trusted."""
    monkeypatch.setenv("SSL_CERT_FILE", str(serve_tls(server, tmp_path)))
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    return at(server.url.replace("http://127.0.0.1", "https://localhost"))


def test_a_certificate_must_be_trusted_and_bear_the_name(secure, server, monkeypatch):
    assert ask(secure).text == "Hello."
    assert "cannot be reached" in ask(at(secure.url.replace("localhost", "127.0.0.1"))).error
    monkeypatch.delenv("SSL_CERT_FILE")
    step = ask(secure)
    assert step.error.endswith("To trust a private authority, set SSL_CERT_FILE.")
    assert (step.notices, len(server.requests)) == ([], 1)


def test_certificates_in_a_folder_are_trusted(secure, tmp_path, monkeypatch):
    subprocess.run(["openssl", "rehash", tmp_path], check=True, capture_output=True)
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    assert ask(secure).text == "Hello."


@pytest.mark.parametrize("name", ["missing", "key"])
def test_a_file_without_certificates_is_named(secure, tmp_path, monkeypatch, name):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
    error = ask(secure).error
    assert "cannot load certificates" in error
    assert "Check SSL_CERT_FILE" in error


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_plain_http_goes_through_the_proxy(server, monkeypatch, variable):
    with closing(ModelServer()) as proxy:
        monkeypatch.setenv(variable, proxy.url.removesuffix("/v1").replace("http://", "me:p%40ss@"))
        assert ask(server).text == "Hello."
    (seen,) = proxy.requests
    assert (seen.path, seen.headers["proxy-authorization"]) == (f"{server.url}/chat/completions", BASIC)
    assert server.requests == []


@pytest.mark.parametrize(
    "hosts",
    [
        *("*", "wiki.test, *", "localhost", "wiki.test, localhost", "localhost:{port}"),
        *("https://localhost", "https://localhost:{port}/", "all://localhost"),
    ],
)
def test_no_proxy_names_what_is_reached_directly(secure, tunnel, monkeypatch, hosts):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{tunnel.address}")
    monkeypatch.setenv("NO_PROXY", hosts.format(port=secure.url.removesuffix("/v1").rpartition(":")[2]))
    assert (ask(secure).text, tunnel.requests) == ("Hello.", [])


@pytest.mark.parametrize("hosts", ["wiki.test", "localhost:1", "http://localhost", "https://localhost:1"])
def test_no_proxy_for_another_host_port_or_scheme_leaves_the_proxy(secure, tunnel, monkeypatch, hosts):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{tunnel.address}")
    monkeypatch.setenv("NO_PROXY", hosts)
    assert (ask(secure).text, len(tunnel.requests)) == ("Hello.", 1)


def test_a_tunnel_sees_no_key_and_its_answer_is_not_taken_for_the_provider_s(
    secure, server, tunnel, monkeypatch
):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{tunnel.address}")
    monkeypatch.setenv("LAB_KEY", KEY)
    server.script(refuse(429, "Busy", retry_after="0"), say("Hi"))
    step = ask(secure, config={"api_key_env": "LAB_KEY"})
    assert (step.text, step.notices) == ("Hi", ["mock/m answered HTTP 429: Busy (retry 1 of 2 in 0.0s)"])
    (head,) = tunnel.requests
    assert BASIC in head
    assert KEY not in head
    assert "proxy-authorization" not in server.requests[0].headers


def test_a_tunnel_that_is_refused(secure, tunnel, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{tunnel.address}")
    tunnel.status = 407
    error = ask(secure, max_retries=0).error
    assert "cannot be reached" in error
    assert "407" in error
    assert "secret" not in error


def test_a_socks_proxy_looks_the_name_up(server, tunnel, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{tunnel.address}")
    assert ask(at(server.url.replace("127.0.0.1", "localhost"))).text == "Hello."
    assert tunnel.requests == ["localhost"]


@pytest.mark.parametrize(
    "proxy",
    ["ftp://me:secret@127.0.0.1", "http://me:secret@127.0.0.1:port", "http://me:secret@[::1", "http://"],
)
def test_a_bad_proxy_variable_is_named(server, monkeypatch, proxy):
    monkeypatch.setenv("ALL_PROXY", proxy)
    error = ask(server).error
    assert "ALL_PROXY" in error
    assert "secret" not in error
    assert server.requests == []


def test_a_password_in_the_url_is_sent_in_place_of_the_key(server, monkeypatch):
    monkeypatch.setenv("LAB_KEY", KEY)
    ask(at(server.url.replace("//", "//me:p%40ss@")), config={"api_key_env": "LAB_KEY"})
    assert server.requests[0].headers["authorization"] == BASIC


def test_a_url_beyond_ascii_is_encoded(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.removesuffix("/v1"))
    assert ask(at("http://bücher.test/é/v1?team=é")).text == "Hello."
    assert (
        server.requests[0].path.lower() == "http://xn--bcher-kva.test/%c3%a9/v1/chat/completions?team=%c3%a9"
    )


def test_headers_are_sent_as_given_and_a_large_body_waits_for_nothing(server):
    ask(server, Message.user("x" * 2**21), config={"headers": {"X-Empty": "", "User-Agent": "mine"}})
    headers = server.requests[0].headers
    assert (headers["x-empty"], headers["user-agent"], headers["content-type"]) == (
        "",
        "mine",
        "application/json",
    )
    assert "expect" not in headers


def test_later_requests_keep_the_connection_and_a_gateway_s_cookie(server):
    threads = []

    def reply(_):
        threads.append(threading.current_thread())  # the server has one for each connection
        return Reply([delta(content="Hi"), ending()], headers={"set-cookie": "replica=7; Path=/"})

    server.script(reply)
    run_steps(model_at(server), request(), request())
    assert [each.headers.get("cookie") for each in server.requests] == [None, "replica=7"]
    assert threads[0] is threads[1]


def test_leaving_a_stream_closes_its_connection(server):
    closed = threading.Event()

    def endless():
        try:
            while True:
                yield from (delta(content="word "), 0.005)
        finally:
            closed.set()

    async def run():
        async with aclosing(model_at(server)) as model:
            async with aclosing(model.stream(request())) as events:
                await anext(events)
            assert await asyncio.to_thread(closed.wait, 30)

    server.script(lambda _: Reply(endless()))
    asyncio.run(run())


@pytest.mark.parametrize("seed", range(6))
def test_a_slow_reader_of_a_bursty_stream_loses_nothing(server, seed):
    draw, is_compressed, is_cut = random.Random(seed), seed % 2, seed % 3 == 0
    words = [f"{n} " * draw.choice([1] * 30 + [50_000]) for n in range(150)]
    pieces = [delta(content=word) for word in words] + ([] if is_cut else [ending()])
    if is_compressed:
        gzip = zlib.compressobj(wbits=31)
        pieces = [*(gzip.compress(each) + gzip.flush(zlib.Z_SYNC_FLUSH) for each in pieces), gzip.flush()]
    body = [each for piece in pieces for each in (draw.choice([0, 0.002]), piece)] + [DROP] * is_cut
    server.script(Reply(body, headers={"content-encoding": "gzip"} if is_compressed else {}))

    async def read():
        async with aclosing(model_at(server)) as model:
            async for event in model.stream(request(max_retries=0)):
                if isinstance(event, Delta):
                    received.append(event.text)
                    await asyncio.sleep(draw.choice([0] * 40 + [0.05]))

    received = []
    with pytest.raises(ProviderError, match="dropped the connection") if is_cut else nullcontext():
        asyncio.run(read())
    assert received == words
