"""The way to a host that the rules allow: straight to a judged address, or through the user's own proxy."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit
from urllib.request import proxy_bypass

from agentcli.core.hosts import Site, as_address, is_loopback, resolve, usable_addresses

PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
# The URL is not quoted, since it may hold a password.
BAD_PROXY = "the URL of the user's proxy is not valid; check HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"


class Route(NamedTuple):
    hosts: list[str]  # to try in turn: judged addresses, or for a proxy the name itself
    proxy: SplitResult | None = None  # it may hold a password


async def find_route(
    scheme: str, site: Site, allow: Sequence[str], deny: Sequence[str], proxies: Mapping[str, str]
) -> Route:
    """Looks a site up once, and judges its addresses. `proxies` is what `urllib.request.getproxies` gave.

    Raises `Blocked`, or an `OSError` whose text is safe to show.
    """
    try:
        found = await resolve(site)
    except OSError as error:
        # A network behind a proxy may be unable to look names up. A proxy would take `*.localhost` for itself.
        if not site.host.endswith(".localhost") and (proxy := proxy_for(scheme, site, proxies)):
            return Route([site.host], proxy)
        raise OSError(f"cannot find the host {site.host}: {error.strerror or error}") from None
    usable = usable_addresses(site, found, allow, deny)
    if any(map(is_loopback, usable)) or not (proxy := proxy_for(scheme, site, proxies)):
        return Route(usable)
    # Many proxies admit only names, but one that had the name might pick an address that was left out.
    return Route([site.host] if len(usable) == len(found) else usable, proxy)


def proxy_for(scheme: str, site: Site, proxies: Mapping[str, str]) -> SplitResult | None:
    """Returns the user's proxy for a site. A proxy would take a loopback address for its own, so that has none."""
    text = proxies.get(scheme) or proxies.get("all")
    if not text or is_loopback(site.host):
        return None
    if any(_exempts(entry, scheme, site) for entry in proxies.get("no", "").split(",")):
        return None
    if sys.platform == "darwin" and proxy_bypass(site.authority):  # the exceptions in the system's settings
        return None
    with suppress(ValueError):
        proxy = urlsplit(text if "://" in text else f"http://{text}")
        if proxy.scheme in PROXY_PORTS and proxy.hostname and proxy.port != 0:
            return proxy
    raise OSError(BAD_PROXY)


def _exempts(entry: str, scheme: str, site: Site) -> bool:
    """Tells whether an entry of NO_PROXY is about a site. A name stands for its subdomains too."""
    entry = entry.strip().rstrip("/").lower().removeprefix(f"{scheme}://").removeprefix("all://")
    if address := as_address(site.host):
        with suppress(ValueError):
            return address in ip_network(entry, strict=False)
    name = entry.removeprefix("*.").lstrip(".")
    return site.fits(name) or site.fits(f"*.{name}")
