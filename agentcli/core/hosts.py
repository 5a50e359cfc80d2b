"""Hosts, the patterns that rules give for them, and which of their addresses may be reached."""

import re
import socket
import unicodedata
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple, Self

from agentcli.core.concurrency import in_thread
from agentcli.core.errors import ToolError

HOST_PATTERN = r"(\*|(?:\*\.)?[\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?"
WEB_PORTS = {"http": 80, "https": 443}
LOCALHOST = ("127.0.0.1", "::1")
ANY_PORT = 0
_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]{0,62}(?:\.[a-z0-9_][a-z0-9_-]{0,62})*")
_MAX_LENGTH = 260  # a name and a port
_NAT64 = ip_network("64:ff9b::/96")


class Site(NamedTuple):
    host: str  # a name in lower-case ASCII, or an address in its usual spelling
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> Self:
        return cls(_host(host), port)

    @classmethod
    def parse(cls, text: str, default_port: int = ANY_PORT) -> Self:
        """Parses `HOST` or `HOST:PORT`. Raises `ValueError` for anything else."""
        match = re.fullmatch(HOST_PATTERN, text) if len(text) <= _MAX_LENGTH else None
        if match and 0 < int(match[2] or 1) < 1 << 16:
            site = cls.of(match[1], int(match[2] or default_port))
            if as_address(site.host) or _NAME.fullmatch(site.host):
                return site
        raise ValueError("not a host")

    @property
    def authority(self) -> str:
        """The host and its port, as in a URL."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == ANY_PORT else f"{host}:{self.port}"

    def __str__(self) -> str:
        is_usual = self.port in WEB_PORTS.values() and not is_private(self.host)
        return (self._replace(port=ANY_PORT) if is_usual else self).authority

    def fits(self, pattern: str) -> bool:
        match = re.fullmatch(HOST_PATTERN, pattern)
        if not match or (match[2] and int(match[2]) != self.port):
            return False
        if match[1].startswith("*"):
            return match[1] == "*" or (
                not as_address(self.host) and self.host.endswith("." + _host(match[1][2:]))
            )
        return self.host == _host(match[1]) or (_host(match[1]) == "localhost" and self.host in LOCALHOST)

    def is_named_by(self, patterns: Sequence[str]) -> bool:
        """Tells whether a pattern names this very host, with no wildcard."""
        return any(self.fits(pattern) for pattern in patterns if "*" not in pattern)

    def is_opened_by(self, allow: Sequence[str]) -> bool:
        """Tells whether a pattern allows this site. No wildcard allows a private one."""
        if not is_private(self.host):
            return any(map(self.fits, allow))
        return any(each.is_named_by(allow) for each in self._spellings())

    def is_closed_by(self, deny: Sequence[str]) -> bool:
        return any(each.fits(pattern) for each in self._spellings() for pattern in deny)

    def _spellings(self) -> list[Self]:
        hosts = LOCALHOST if self.host == "localhost" else [self.host]
        return [self._replace(host=host) for host in hosts]


class Blocked(Exception):
    """A site or an address that may not be reached: a deny rule is about it, or no allow rule is."""

    def __init__(self, site: Site, *, is_denied: bool) -> None:
        super().__init__(site)
        self.site, self.is_denied = site, is_denied


def parse_host(text: str) -> str:
    """Returns the usual spelling of a host that a call asks for. Raises a `ToolError` that says what to write."""
    try:
        site = Site.parse(text)
    except ValueError:
        raise ToolError(
            f"{text[:80]!r} is not a host; write one name or address with no scheme, path or wildcard, "
            "as in example.org, example.org:8443 or [::1]:5432"
        ) from None
    if is_loopback(site.host) and site.port == ANY_PORT:
        raise ToolError(f"{site} needs the port to reach on the user's machine, as in {site}:5432")
    return site.authority


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return None
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def is_private(host: str) -> bool:
    """Tells whether a host is an address outside the public internet. Of names, only `localhost` is known to be."""
    address = as_address(host)
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour
        if inner or address.is_site_local:
            return not inner or is_private(str(inner))
    if address is None:
        return host == "localhost"
    return not address.is_global or address.is_multicast or address.is_reserved


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return (address.is_loopback or address.is_unspecified) if address else host == "localhost"


async def resolve(site: Site) -> list[str]:
    """Looks up the addresses of a site. Raises `OSError` if it has none."""
    try:
        found = await in_thread(lambda: socket.getaddrinfo(site.host, site.port, type=socket.SOCK_STREAM))
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "that is not a valid name") from None
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def usable_addresses(
    site: Site, found: Sequence[str], allow: Sequence[str], deny: Sequence[str]
) -> list[str]:
    """Picks the public addresses of a site, and private ones that `allow` names. Raises `Blocked` for none."""
    sites = [Site.of(address, site.port) for address in found]
    if denied := [each for each in sites if each.is_closed_by(deny)]:
        raise Blocked(denied[0], is_denied=True)
    if usable := [each.host for each in sites if not is_private(each.host) or each.is_named_by(allow)]:
        return usable
    raise Blocked(sites[0], is_denied=False)


def _host(written: str) -> str:
    # The `idna` codec follows the older standard, which takes "faß" for "fass", another host.
    labels = unicodedata.normalize("NFC", written.lower().rstrip(".")).split(".")
    name = ".".join(each if each.isascii() else f"xn--{each.encode('punycode').decode()}" for each in labels)
    return str(as_address(name) or name)
