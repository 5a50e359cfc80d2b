"""Downloads a page for `web_fetch`, and judges each address and redirect on the way to it."""

import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.request import getproxies

import httpx
from socksio import SOCKSError

from agentcli.core.concurrency import in_thread
from agentcli.core.connections import transport_options
from agentcli.core.errors import ToolError
from agentcli.core.hosts import Blocked, Site
from agentcli.core.launch import module_command
from agentcli.core.messages import Json
from agentcli.core.routes import Route, find_route
from agentcli.tools.rules.hosts import parse_url, site_of, sites_of
from agentcli.tools.web import charsets
from agentcli.workspace.commands import run_script
from agentcli.workspace.workspace import Workspace

MAX_BYTES = 5 << 20
_MAX_REDIRECTS = 10
_CONNECT_SECONDS = 10
_HEADERS = {
    "user-agent": "agentcli",
    "accept": "text/markdown, text/html;q=0.9, text/*;q=0.8, */*;q=0.1",
    "accept-encoding": "gzip",
}
_TEXT_TYPE = re.compile(r"text/.*|.*[/+-](?:json|ndjson|xml|yaml|toml|javascript|sh)|")
_TOO_LARGE = f"the page is larger than {MAX_BYTES >> 20} MiB"


@dataclass(frozen=True)
class Document:
    url: httpx.URL  # where the redirects ended
    is_html: bool
    charset: str | None
    body: bytes


async def download(args: Json, allow: Sequence[str], deny: Sequence[str]) -> Document:
    """Fetches the URL of a call that has been approved. `allow` and `deny` are the rules' patterns of hosts."""
    url, approved = parse_url(args["url"]), sites_of(args)
    for _ in range(_MAX_REDIRECTS + 1):
        site = site_of(url)
        reply = await _get(url, await _route(url.scheme, site, [*allow, *map(str, approved)], deny))
        if isinstance(reply, Document):
            return reply
        url, target = reply, site_of(reply)
        if any(map(target.fits, deny)):
            raise ToolError(f"it redirects to {target}, which the user's rules forbid")
        if target.host == site.host and (site.port, target.port) == (80, 443):
            approved = [each._replace(port=443) for each in approved]
        elif target not in (site, approved[0]) and not target.is_opened_by(allow):
            # The next call takes that host past the hook, the rules and the user.
            raise ToolError(f"it redirects to another host. To follow, call web_fetch with this URL: {url}")
    raise ToolError(f"it redirects more than {_MAX_REDIRECTS} times")


async def as_text(document: Document, workspace: Workspace) -> str:
    """Decodes a document, and turns HTML into Markdown."""
    if document.is_html:
        # This is a process because some HTML takes minutes to convert, and a thread could not be stopped.
        page = {
            "url": str(document.url),
            "charset": document.charset,
            "bytes": document.body.decode("latin-1"),
        }
        return await run_script(
            workspace, module_command("agentcli.tools.web.markdown"), page, workspace.directory
        )
    text = charsets.decode(document.body, document.charset)
    if "\0" in text:
        raise ToolError("the page is not text")
    return text


async def _route(scheme: str, site: Site, allow: Sequence[str], deny: Sequence[str]) -> Route:
    try:
        return await find_route(scheme, site, allow, deny, getproxies())
    except OSError as error:
        raise ToolError(str(error)) from None
    except Blocked as blocked:
        address = blocked.site.host
        if blocked.is_denied:
            raise ToolError(f"{site.host} is at {address}, which the user's rules forbid") from None
        raise ToolError(
            f"{site.host} is at the private address {address}, which needs the rule web_fetch({blocked.site}) "
            f'or an approval. To ask for one, call web_fetch again with address = "{address}".'
        ) from None


async def _get(url: httpx.URL, route: Route) -> Document | httpx.URL:
    """Makes one request. It goes to an address that was judged, since a second look-up might give another."""
    try:
        options = await in_thread(lambda: transport_options(httpx, url.scheme, route.proxy))
    except OSError as error:
        raise ToolError(str(error)) from None
    # The proxy's own TLS would take this name too.
    name = {} if route.proxy else {"sni_hostname": site_of(url).host}
    # A bare transport has no cookies and no netrc.
    async with httpx.AsyncHTTPTransport(**options) as transport:
        for host in route.hosts:
            request = httpx.Request(
                "GET",
                url.copy_with(host=host),
                headers=_HEADERS | {"host": url.netloc.decode()},
                extensions=name | {"timeout": {"connect": _CONNECT_SECONDS}},
            )
            try:
                return await _read(url, await transport.handle_async_request(request))
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                cause = str(error) or "it does not answer"
            except (httpx.ProxyError, SOCKSError):
                cause = "the proxy refused"
            except (httpx.TransportError, zlib.error):  # its message may quote what the server sent
                raise ToolError(f"{site_of(url)} sent a broken or incomplete answer") from None
    way = " through the user's proxy" if route.proxy else ""
    raise ToolError(f"cannot connect to {site_of(url)}{way}: {cause}")


async def _read(url: httpx.URL, response: httpx.Response) -> Document | httpx.URL:
    if response.has_redirect_location:
        with suppress(ToolError, httpx.InvalidURL, ValueError):
            return parse_url(str(url.join(response.headers["location"])))
        raise ToolError("it redirects to something other than a web address without credentials")
    if not response.is_success:
        status = response.status_code
        raise ToolError(f"the server answered {status} {httpx.codes.get_reason_phrase(status)}".strip())
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not _TEXT_TYPE.fullmatch(media_type):
        named = media_type if re.fullmatch(r"\w{1,20}/[\w.+-]{1,40}", media_type) else "of an unknown type"
        raise ToolError(f"the page is {named}, and only HTML and text can be read")
    body = await _body(response)
    return Document(url, "html" in media_type, response.charset_encoding, body)


async def _body(response: httpx.Response) -> bytes:
    """Reads a body up to the limit. httpx would decompress each piece whole, however large it turned out."""
    body = bytearray()
    async for piece in response.aiter_raw():
        body += piece
        if len(body) > MAX_BYTES:
            raise ToolError(_TOO_LARGE)
    encoding = response.headers.get("content-encoding", "").lower()
    if encoding in ("", "identity"):
        return bytes(body)
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib, by its header
    inflated = inflater.decompress(body, MAX_BYTES + 1)
    if len(inflated) > MAX_BYTES:
        raise ToolError(_TOO_LARGE)
    if not inflater.eof:
        raise zlib.error
    return inflated
