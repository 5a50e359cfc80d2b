"""`web_fetch(…)`: patterns of the hosts that may be fetched from."""

import re
from collections.abc import Sequence

import httpx

from agentcli.core.errors import ToolError
from agentcli.core.hosts import WEB_PORTS, Site, as_address, is_private
from agentcli.core.messages import Json
from agentcli.core.questions import Question
from agentcli.workspace.workspace import Workspace

_MAX_URL = 4000


def parse_url(text: str) -> httpx.URL:
    """Parses a URL for both the rules and the request, so that they cannot disagree about its host."""
    if len(text) > _MAX_URL:
        raise ToolError(f"a URL may have at most {_MAX_URL} characters")
    try:
        url = httpx.URL(text.strip())
        is_valid = url.scheme in WEB_PORTS and url.host and 0 < site_of(url).port < 1 << 16
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not (is_valid and re.fullmatch(rb"[\w.:-]+", url.raw_host)):
        raise ToolError("that is not a web address; give a whole URL that starts with https:// or http://")
    if url.userinfo:
        raise ToolError("web_fetch sends no credentials; give the URL without a user or a password")
    return url


def site_of(url: httpx.URL) -> Site:
    return Site.of(url.raw_host.decode(), WEB_PORTS[url.scheme] if url.port is None else url.port)


def sites_of(args: Json) -> list[Site]:
    """Returns the site of a call's URL and then, if the call gives one, the address at which to reach it."""
    site = site_of(parse_url(args["url"]))
    if not (address := args.get("address")):
        return [site]
    if not as_address(address):
        raise ToolError("address must be an IP address; leave it out unless an earlier call asked for it")
    return [site, Site.of(address, site.port)]


def unnamed_private_sites(patterns: Sequence[str], args: Json) -> list[Site]:
    return [site for site in sites_of(args) if is_private(site.host) and not site.is_named_by(patterns)]


def allows(patterns: Sequence[str], call: Question, workspace: Workspace) -> bool:
    return any(map(sites_of(call.args)[0].fits, patterns))


def denies(pattern: str, call: Question, workspace: Workspace) -> bool:
    return any(site.fits(pattern) for site in sites_of(call.args))


def offer(patterns: Sequence[str], call: Question, workspace: Workspace) -> list[str]:
    host = [] if allows(patterns, call, workspace) else sites_of(call.args)[:1]
    return list(dict.fromkeys(map(str, [*host, *unnamed_private_sites(patterns, call.args)])))
