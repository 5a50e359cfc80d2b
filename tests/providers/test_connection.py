"""How a request reaches a provider: certificates, proxies, headers and the reuse of connections."""

import asyncio
import random
import re
import socket
import subprocess
import sys
import threading
import time
import zlib
from base64 import b64encode
from contextlib import aclosing, closing, nullcontext
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from agentcli.config.providers import ProviderConfig
from agentcli.core.errors import ProviderError
from agentcli.core.hosts import Site
from agentcli.core.messages import Message
from agentcli.core.routes import proxy_for
from agentcli.providers.catalog import open_model
from agentcli.providers.model import Delta

from support.model import KEY, ask, model_at, no_keys, request, run_steps  # noqa: F401
from support.network import Tunnel, serve_tls
from support.server import DROP, ModelServer, Reply, delta, ending, refuse, say

pytestmark = pytest.mark.usefixtures("no_keys")

BASIC = f"Basic {b64encode(b'me:p@ss').decode()}"


def at(url):
    return SimpleNamespace(url=url)


def remote(server):
    """The same server under a name that only a proxy can reach."""
    return at(re.sub(r"127\.0\.0\.1|localhost", "model.test", server.url))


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
    assert step.error.endswith("add it to the system's certificates, or set SSL_CERT_FILE.")
    assert (step.notices, len(server.requests)) == ([], 1)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep no file of authorities")
def test_an_authority_in_the_system_s_store_is_trusted(secure, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setattr("ssl.get_default_verify_paths", lambda: SimpleNamespace(cafile=None, capath=None))
    monkeypatch.setattr("truststore._openssl._CA_FILE_CANDIDATES", [str(tmp_path / "cert.pem")])
    assert ask(secure).text == "Hello."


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
    assert "check SSL_CERT_FILE" in error


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_plain_http_goes_through_the_proxy(server, monkeypatch, variable):
    with closing(ModelServer()) as proxy:
        monkeypatch.setenv(variable, proxy.url.removesuffix("/v1").replace("http://", "me:p%40ss@"))
        assert ask(remote(server)).text == "Hello."
    (seen,) = proxy.requests
    assert (seen.path, seen.headers["proxy-authorization"]) == (
        f"{remote(server).url}/chat/completions",
        BASIC,
    )
    assert server.requests == []


@pytest.mark.parametrize(
    ("entries", "is_direct"),
    [
        *[
            (each, True)
            for each in ("*", "wiki.test, *", "model.test", "wiki.test, .test", "model.test:8443")
        ],
        *[(each, True) for each in ("https://model.test", "https://model.test:8443/", "all://model.test")],
        *[(each, False) for each in ("", "wiki.test", "model.test:1", "http://model.test", "del.test")],
    ],
)
def test_no_proxy_names_what_is_reached_directly(entries, is_direct):
    proxy = proxy_for("https", Site("model.test", 8443), {"https": "proxy.test:3128", "no": entries})
    assert (proxy is None) == is_direct


def test_this_machine_is_reached_directly(secure, tunnel, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{tunnel.address}")
    assert (ask(secure).text, tunnel.requests) == ("Hello.", [])


def test_a_tunnel_sees_no_key_and_its_answer_is_not_taken_for_the_provider_s(
    secure, server, tunnel, monkeypatch
):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{tunnel.address}")
    monkeypatch.setenv("LAB_KEY", KEY)
    server.script(refuse(429, "Busy", retry_after="0"), say("Hi"))
    step = ask(remote(secure), config={"api_key_env": "LAB_KEY"})
    assert (step.text, step.notices) == ("Hi", ["mock/m answered HTTP 429: Busy (retry 1 of 2 in 0.0s)"])
    (head,) = tunnel.requests
    assert BASIC in head
    assert KEY not in head
    assert "proxy-authorization" not in server.requests[0].headers


def test_a_tunnel_that_is_refused(secure, tunnel, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{tunnel.address}")
    tunnel.status = 407
    error = ask(remote(secure), max_retries=0).error
    assert "cannot be reached" in error
    assert "407" in error
    assert "secret" not in error


def test_a_socks_proxy_looks_the_name_up(server, tunnel, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{tunnel.address}")
    assert ask(remote(server)).text == "Hello."
    assert tunnel.requests == ["model.test"]


@pytest.mark.parametrize(
    "proxy",
    ["ftp://me:secret@127.0.0.1", "http://me:secret@127.0.0.1:port", "http://me:secret@[::1", "http://"],
)
def test_a_bad_proxy_variable_is_named(server, monkeypatch, proxy):
    monkeypatch.setenv("ALL_PROXY", proxy)
    error = ask(remote(server)).error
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


@pytest.mark.parametrize("proxy", ["", "http", "socks5"])
def test_a_connection_has_tcp_keepalive(secure, server, tunnel, monkeypatch, proxy):
    def reply(_):
        for each in psutil.Process().net_connections():
            if each.raddr and each.raddr.port == port:
                with socket.fromfd(each.fd, each.family, each.type) as ours:
                    found.append(bool(ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
        return say("Hi")

    found, port = [], tunnel.server_address[1] if proxy else urlsplit(server.url).port
    monkeypatch.setenv("ALL_PROXY", proxy and f"{proxy}://{tunnel.address}")
    server.script(reply)
    assert (ask(remote(secure) if proxy else secure).text, found) == ("Hi", [True])


@pytest.mark.parametrize(("retries", "requests"), [(0, 2), (1, 3)])
def test_a_reused_connection_that_closes_counts_as_a_try(server, retries, requests):
    def hang_up(_):
        raise ConnectionError

    server.script(say("One"), hang_up, say("Two"))
    _, second = run_steps(model_at(server), request(), request(max_retries=retries))
    assert len(server.requests) == requests
    assert second.text == "Two" if retries else "dropped the connection" in second.error


def test_102_processing_is_a_sign_of_life(server):
    def think(seen):
        for _ in range(6):
            seen.connection.sendall(b"HTTP/1.1 102 Processing\r\n\r\n")
            time.sleep(0.25)
        return say("Hi")

    server.script(think)
    assert ask(server, config={"stall_timeout": "1s"}, max_retries=0).text == "Hi"


def test_a_stalled_connection_is_retried(server):
    release = threading.Event()
    server.script(Reply([release.wait]), say("Hi"))
    step = ask(server, config={"stall_timeout": "1s"})
    release.set()
    assert step.text == "Hi"
    assert step.notices[0].startswith("mock/m sent nothing for 1s (retry 1 of 2")


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([refuse(429, "Busy", retry_after="3600")], (True, 3600)),
        ([refuse(503, "Down")], (True, None)),
        ([refuse(429, "insufficient_quota", retry_after="5")], (False, None)),
        ([refuse(429, "Busy", retry_after="3600"), refuse(401, "Who?")], (True, 3600)),
        ([refuse(429, "Busy", retry_after="600"), refuse(429, "Busy", retry_after="3600")], (True, 600)),
    ],
)
def test_an_error_says_whether_waiting_may_help_with_any_of_the_models(server, replies, expected):
    async def run():
        providers = {"mock": ProviderConfig(base_url=server.url)}
        async with aclosing(
            open_model("mock/m", providers, fallbacks=["mock/n"] * (len(replies) - 1))
        ) as model:
            return [event async for event in model.stream(request(max_retries=0))]

    server.script(*replies)
    with pytest.raises(ProviderError) as caught:
        asyncio.run(run())
    assert (caught.value.is_temporary, caught.value.retry_after) == expected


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


def test_a_long_trickle_is_read_in_batches_and_none_waits_for_the_next_piece(server):
    words, has_last_word = [f"{n} " for n in range(400)], threading.Event()
    server.script(say(*[each for word in words for each in (0.002, word)], has_last_word.wait, "end"))

    async def read():
        async with aclosing(model_at(server)) as model:
            async for event in model.stream(request(joins_deltas=True)):
                if isinstance(event, Delta):
                    batches.append(event.text)
                    if event.text.endswith(words[-1]):
                        has_last_word.set()

    batches, began_at = [], time.monotonic()
    asyncio.run(read())
    assert "".join(batches) == "".join(words) + "end"
    assert len(batches) <= 55 + 30 * (time.monotonic() - began_at)


def test_a_socks_proxy_that_answers_nonsense(server, monkeypatch):
    def answer():
        with listener.accept()[0] as client:
            client.recv(100)
            client.sendall(b"nonsense")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{listener.getsockname()[1]}")
        assert "cannot be reached" in ask(remote(server), max_retries=0).error
