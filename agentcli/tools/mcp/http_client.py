"""The HTTP client for MCP servers and their logins, which reads proxies and certificates as our others do."""

from typing import Any
from urllib.request import getproxies

import httpx2

from agentcli.core.connections import keep_alive, transport_options
from agentcli.core.hosts import WEB_PORTS, Site
from agentcli.core.routes import proxy_for


def http_client(**options: Any) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_TransportByHost(), trust_env=False, **options)


class _TransportByHost(httpx2.AsyncBaseTransport):
    """Chooses the proxy for each request, since a login leads to other hosts."""

    def __init__(self) -> None:
        self._transports: dict[tuple[str, Site], httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        scheme = request.url.scheme
        site = Site.of(request.url.host, request.url.port or WEB_PORTS.get(scheme, 0))
        if (scheme, site) not in self._transports:
            try:
                options = transport_options(httpx2, scheme, proxy_for(scheme, site, getproxies()))
            except OSError as error:
                raise httpx2.ConnectError(str(error)) from None
            self._transports[scheme, site] = httpx2.AsyncHTTPTransport(**options)
        request.extensions = {**request.extensions, "trace": keep_alive}
        return await self._transports[scheme, site].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()
