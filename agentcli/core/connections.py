"""What all of our HTTP clients share: the authorities that they trust, and how a connection is opened and kept."""

import os
import socket
import ssl
import sys
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult

from agentcli.core.routes import BAD_PROXY

_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    # Gateways forget a connection after a few idle minutes, and a model may think for longer than that.
    (
        socket.IPPROTO_TCP,
        getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"),
        30,
    ),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4),
]


def ssl_context() -> ssl.SSLContext:
    """Trusts the system's authorities, or else those in SSL_CERT_FILE or SSL_CERT_DIR. Raises `OSError`."""
    for variable, option in (("SSL_CERT_FILE", "cafile"), ("SSL_CERT_DIR", "capath")):
        if path := os.environ.get(variable):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the file may hold only an intermediate
            try:
                context.load_verify_locations(**{option: path})
            except OSError as error:
                raise OSError(f"cannot load certificates: {error.strerror}; check {variable}") from None
            return context
    import certifi
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if sys.platform == "linux" and not ssl.get_default_verify_paths().cafile:
        context.load_verify_locations(certifi.where())  # a slim container has no authorities of its own
    return context


def transport_options(library: Any, scheme: str, proxy: SplitResult | None) -> dict[str, Any]:
    """Returns the arguments of an `AsyncHTTPTransport` for URLs of one scheme. Raises `OSError`.

    `library` is httpx, or httpx2 for the MCP SDK. Certificates are loaded only for TLS, as that takes 30 ms.
    """
    options = {"verify": ssl_context() if scheme == "https" else False, "proxy": None}
    if proxy:
        url = proxy.geturl().replace("socks5h:", "socks5:", 1)  # httpx always leaves the look-up to the proxy
        try:
            options["proxy"] = library.Proxy(
                url, ssl_context=ssl_context() if proxy.scheme == "https" else None
            )
        except library.InvalidURL:
            raise OSError(BAD_PROXY) from None
    return options


async def keep_alive(event: str, details: dict[str, Any]) -> None:
    """A request's `trace` extension that turns TCP keepalive on. httpx drops `socket_options` behind a proxy."""
    if event.endswith(".connect_tcp.complete"):
        for option in _KEEPALIVE:
            with suppress(OSError):  # the peer may have closed it already
                details["return_value"].get_extra_info("socket").setsockopt(*option)
