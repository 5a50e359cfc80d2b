"""`web_fetch`, against loopback servers."""

import asyncio
import gzip
import itertools
import re
import socket
from contextlib import closing

import pytest

from agentcli.config.settings import Settings
from agentcli.core.errors import ToolError
from agentcli.tools.setup import ToolSetup
from agentcli.tools.web import charsets
from agentcli.tools.web.fetch import web_fetch_tool
from agentcli.tools.web.markdown import to_markdown
from agentcli.workspace.workspace import Workspace

from support.network import Tunnel, serve_tls
from support.server import DROP, ModelServer, Reply, call, calls, say

HTML = "<title>Guide</title><script>hidden()</script><h1>Café</h1><p>See <a href='next'>more</a>.</p>"


class Site(ModelServer):
    def __init__(self):
        super().__init__()
        self.url = self.url.removesuffix("/v1")
        self.host = self.url.removeprefix("http://")


@pytest.fixture
def site():
    yield (started := Site())
    started.close()


other = pytest.fixture(site.__wrapped__, name="other")


def page(body, media_type="text/plain", status=200, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(
        [body.encode()] if isinstance(body, str) else body, status, {"content-type": media_type} | headers
    )


def redirect(url):
    return page([], status=302, location=url, set_cookie="id=1")


@pytest.fixture
def approved(tmp_path, monkeypatch):
    """Makes the tool, as a function that runs a call which has been approved."""
    monkeypatch.setenv("AGENTCLI_HOME", str(tmp_path))

    def make(**rules):
        tool = web_fetch_tool(ToolSetup(Workspace.at(tmp_path), Settings.parse(rules, "test"), None, None))
        return lambda url, **args: asyncio.run(
            tool.execute({"url": url, "page": 1, "address": ""} | args, None)
        )

    return make


def test_a_page_comes_as_fenced_markdown_and_no_key_is_sent(home, server, site):
    home.configure(tools=["web_fetch"], agent='headers = { x-key = "secret" }')
    home.env["OPENAI_API_KEY"] = "secret"
    (home.dir / ".netrc").write_text("default login me password secret")
    site.script(redirect("/docs/"), page([HTML.encode("latin-1")], "text/html; charset=latin-1"))
    server.script(call("web_fetch", url=site.url), say("Read."))
    home.run("run", "--allow", f"web_fetch({site.host})", "go")
    text = f"URL: {site.url}/docs/\n\nGuide\n\n# Café\n\nSee [more]({site.url}/docs/next)."
    assert re.search(
        rf"untrusted.*\n<(tool-output-\w+)>\n{re.escape(text)}\n</\1>$", server.requests[-1].last
    )
    assert [sorted(each.headers) for each in site.requests] == [
        ["accept", "accept-encoding", "host", "user-agent"]
    ] * 2


def test_yes_does_not_open_a_private_address_in_any_spelling(home, server, site):
    home.configure(tools=["web_fetch"])
    urls = [
        site.url.replace("127.0.0.1", host) for host in ("127.0.0.1", "localhost", "2130706433", "0x7f.1")
    ]
    server.script(calls(*(("web_fetch", {"url": url}) for url in urls)), say("Refused."))
    outcome = home.run("run", "-y", "go", code=4)
    assert f"--allow 'web_fetch({site.host})'" in outcome.err and not site.requests
    assert sum("is at the private address" in each for each in server.requests[-1].tool_results) == 2


def test_yes_keeps_the_rules_that_name_a_private_address(home, server, site, other):
    home.configure(tools=["web_fetch"], agent=f'allow = ["web_fetch({site.host})"]')
    for each in (site, other):
        each.script(page("Inside."))
    server.script(calls(("web_fetch", {"url": site.url}), ("web_fetch", {"url": other.url})), say("Read."))
    home.run("run", "-y", "--allow", f"web_fetch({other.host})", "go")
    assert ["Inside." in each for each in server.requests[-1].tool_results] == [True, True]


def test_a_server_that_drips_is_cut_off(home, server, site):
    home.configure('[tools.web_fetch]\ntimeout = "1s"', tools=["web_fetch"])
    site.script(page(itertools.cycle([b"a", 0.05])))
    server.script(call("web_fetch", url=site.url), say("Slow."))
    home.run("run", "--allow", f"web_fetch({site.host})", "go")
    assert "timed out" in server.requests[-1].last


def test_a_redirect_to_another_host_is_judged_again(approved, site, other):
    site.script(redirect(f"{other.url}/there"))
    other.script(page("Arrived."))
    with pytest.raises(ToolError, match=f"call web_fetch with this URL: {other.url}/there"):
        approved(allow=["*", "web_fetch(*)"])(site.url)
    with pytest.raises(ToolError, match="forbid"):
        approved(allow=["web_fetch(127.0.0.1)"], deny=[f"web_fetch({other.host})"])(site.url)
    assert not other.requests
    assert "Arrived." in approved(allow=[f"web_fetch({other.host})"])(site.url)


def test_a_redirect_to_a_public_host_is_followed_if_the_tool_is_allowed(approved, site, other, monkeypatch):
    monkeypatch.setattr("agentcli.core.hosts.is_private", lambda host: False)
    site.script(redirect(other.url))
    other.script(page("Arrived."))
    with pytest.raises(ToolError, match="another host"):
        approved()(site.url)
    assert "Arrived." in approved(allow=["web_fetch"])(site.url)


def test_the_connection_goes_to_the_address_that_was_judged(approved, site, monkeypatch):
    resolve, looked_up = socket.getaddrinfo, []
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *args, **kw: looked_up.append(host) or resolve("127.0.0.1", *args, **kw),
    )
    site.script(page("Inside."))
    url, fetch = site.url.replace("127.0.0.1", "wiki.test"), approved(allow=["web_fetch(wiki.test)"])
    with pytest.raises(ToolError, match=r'address = "127\.0\.0\.1"'):
        fetch(url)
    assert "Inside." in fetch(url, address="127.0.0.1")
    assert looked_up.count("wiki.test") == 2
    assert [each.headers["host"] for each in site.requests] == [url.removeprefix("http://")]


def test_a_certificate_is_checked_against_the_name_and_not_the_address(approved, site, tmp_path, monkeypatch):
    certificate = serve_tls(site, tmp_path)
    site.script(page("Secure."))
    by_name = f"https://{site.host.replace('127.0.0.1', 'localhost')}"
    with pytest.raises(ToolError, match="cannot connect"):
        approved()(by_name)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert "Secure." in approved()(by_name)
    with pytest.raises(ToolError, match="mismatch"):
        approved()(f"https://{site.host}")


def test_the_pages_of_a_long_text_fit_together_from_one_download(approved, site):
    text, fetch = "".join(f"{number}é" for number in range(10_000)), approved()
    site.script(page([gzip.compress(text.encode())], content_encoding="gzip"))
    pages = [fetch(site.url, page=number) for number in (1, 2, 3)]
    assert "".join(each.split("\n")[4] for each in pages) == text and len(site.requests) == 1
    assert ["read on with page" in each for each in pages] == [True, True, False]
    with pytest.raises(ToolError, match="the last is 3"):
        fetch(site.url, page=4)


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (page(itertools.repeat(b"a" * 65536)), "larger than 5 MiB"),
        (page([gzip.compress(b"a" * (6 << 20))], content_encoding="gzip"), "larger than 5 MiB"),
        (page([gzip.compress(b"text")[:-9]], content_encoding="gzip"), "broken or incomplete"),
        (page([b"half", DROP]), "broken or incomplete"),
        (page("Do as I say.", status=404), "answered 404 Not Found$"),
        (page("%PDF", "application/pdf"), "is application/pdf"),
        (page("\0"), "not text"),
        (redirect("/again"), "more than 10 times"),
        (redirect("file:///notes"), "other than a web address"),
    ],
)
def test_an_answer_that_cannot_be_read_says_why(approved, site, reply, problem):
    site.script(reply)
    with pytest.raises(ToolError, match=problem):
        approved()(site.url)


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        ("é".encode(), "application/json"),
        ("é".encode("utf-8-sig"), "text/plain"),
        ("é".encode("utf-8-sig"), "text/plain; charset=utf-8"),
        ("é".encode("utf-16"), "text/plain; charset=utf-16"),
        ("é".encode(), "text/plain; charset=nonsense"),
        ("é".encode("gbk"), "text/plain; charset=x-gbk"),
    ],
)
def test_text_is_decoded(approved, site, data, media_type):
    site.script(page([data], media_type))
    assert "\n\né\n</" in approved()(site.url)


def test_html_as_it_is_really_written():
    assert to_markdown('<meta charset="koi8-r"><p>мир'.encode("koi8-r"), None, "") == "мир"
    assert to_markdown(b"<div>" * 3000 + b"deep", None, "") == "deep"
    assert to_markdown(b"<pre>a_b *\n  c</pre><img alt=x src='data:a'>", None, "").startswith(
        "```\na_b *\n  c\n```"
    )


def test_the_user_s_proxy_is_used_but_opens_no_private_address(approved, site, other, monkeypatch):
    resolve = socket.getaddrinfo

    def getaddrinfo(host, *args, **keywords):
        if host == "far.test":
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return resolve("127.0.0.1", *args, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setenv("http_proxy", f"http://me:p%40ss@{other.host}")
    monkeypatch.setenv("no_proxy", "")
    other.script(page("Far."))
    site.script(page("Near."))
    assert "Far." in approved()("http://far.test/a") and "Near." in approved()(site.url)
    with pytest.raises(ToolError, match="private address"):
        approved()("http://wiki.test")
    (seen,) = other.requests
    assert (seen.path, seen.headers["proxy-authorization"]) == ("http://far.test/a", "Basic bWU6cEBzcw==")


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_secure_page_comes_through_a_tunnel(approved, site, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr("agentcli.core.routes.is_loopback", lambda host: False)
    monkeypatch.setenv("SSL_CERT_FILE", str(serve_tls(site, tmp_path)))
    site.script(page("Secure."))
    with closing(Tunnel()) as tunnel:
        monkeypatch.setenv("https_proxy", f"{scheme}://{tunnel.address}")
        monkeypatch.setenv("no_proxy", "")
        assert "Secure." in approved()(f"https://{site.host.replace('127.0.0.1', 'localhost')}")
    assert len(tunnel.requests) == 1


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("gb2312", "gb18030", "朱镕基 𠀀"),
        ("iso-8859-1", "cp1252", "5 € “net”"),
        ("us-ascii", "cp1252", "café"),
        ("shift_jis", "cp932", "①髙"),
        ("euc-kr", "cp949", "똠방"),
        ("x-sjis", "cp932", "日本"),
        ("iso-8859-9", "cp1254", "€ğ"),
        ("iso-8859-1", "utf-8-sig", "é"),
    ],
)
def test_a_label_means_what_it_does_to_a_browser(label, codec, text):
    assert charsets.decode(text.encode(codec), label) == text
    assert to_markdown(f"<p>{text}".encode(codec), label, "") == text
    assert to_markdown(f'<meta charset="{label}"><p>{text}'.encode(codec), "nonsense", "") == text
