"""Reads the environment's proxy and trusted certificates into options for libcurl."""

import os
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import pycurl

from agentcli.core.errors import ProviderError

# With socks5h the proxy looks the provider's name up, which a network behind a proxy may be unable to do.
_PROXY_SCHEMES = {"http": "http", "https": "https", "socks5": "socks5h", "socks5h": "socks5h"}


def network_options(url: SplitResult) -> dict[int, Any]:
    """The options with which to reach `url`. None stands for an option that is to be unset."""
    proxy = _proxy_for(url)
    options: dict[int, Any] = {pycurl.PROXY: proxy.encode()}
    if url.scheme == "https" or proxy.startswith("https:"):
        file, folder = _certificates()
        options |= dict.fromkeys((pycurl.CAINFO, pycurl.PROXY_CAINFO), file and os.fsencode(file))
        options |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH), folder and os.fsencode(folder))
    return options


def _proxy_for(url: SplitResult) -> str:
    """The proxy's URL, or "" for none. libcurl's own reading would leave out HTTP_PROXY, and ports in NO_PROXY."""
    proxies = getproxies()
    text = proxies.get(url.scheme) or proxies.get("all")
    if not text or _is_exempt(url, proxies.get("no", "")):
        return ""
    try:
        proxy = urlsplit(text if "://" in text else f"http://{text}")
        if proxy.scheme in _PROXY_SCHEMES and proxy.hostname and proxy.port != 0:
            # libcurl would try port 1080 of an HTTP proxy whose URL names none.
            port = ":80" if proxy.scheme == "http" and not proxy.port else ""
            return f"{_PROXY_SCHEMES[proxy.scheme]}://{proxy.netloc.removesuffix(':')}{port}"
    except ValueError:
        pass
    raise ProviderError(  # the URL is not quoted, since it may hold a password
        "cannot use the proxy: its URL is not valid\nCheck HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY."
    )


def _is_exempt(url: SplitResult, no_proxy: str) -> bool:
    """Says whether NO_PROXY names `url`. `proxy_bypass` alone would miss a URL, and a `*` among other entries."""
    address = url.netloc.rpartition("@")[2].lower()
    hosts = (address, address.removesuffix(f":{url.port}"))
    names = {"*", *(f"{scheme}://{host}" for scheme in (url.scheme, "all") for host in hosts)}
    entries = (each.strip().rstrip("/").lower() for each in no_proxy.split(","))
    return not names.isdisjoint(entries) or bool(proxy_bypass(address))


def _certificates() -> tuple[str | None, str | None]:
    """The file, or else the folder, of the authorities that are trusted."""
    if file := os.environ.get("SSL_CERT_FILE"):
        return file, None
    if folder := os.environ.get("SSL_CERT_DIR"):
        return None, folder
    import certifi

    return certifi.where(), None
