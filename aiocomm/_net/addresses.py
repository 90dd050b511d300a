"""Parsing and resolving addresses."""

from __future__ import annotations

import asyncio
import functools
import ipaddress
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from aiocomm._errors import RendezvousError


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"tcp://{self}"


def parse_address(text: str, scheme: str = "tcp", default_port: int | None = None) -> Address:
    """Parse `scheme://host:port` or `host:port`."""
    text = text.strip()
    form = f"write {scheme}://host:port, with an IPv6 address in brackets, as in {scheme}://[::1]:29500"
    # Neither part is quoted back, as either could hold a secret.
    if "@" in text or "?" in text:
        raise ValueError(f"an address takes no user name, password or query: {form}")
    try:
        url = urlsplit(text if "://" in text else f"{scheme}://{text}")
        port = default_port if url.port is None else url.port
    except ValueError as error:
        raise ValueError(f"{text!r} is not an address ({error}): {form}") from None
    if url.scheme != scheme or not url.hostname or port is None or url.path.strip("/") or url.fragment:
        raise ValueError(f"{text!r} is not an address: {form}")
    return Address(url.hostname, port)


def bare_host(host: str) -> str:
    """`host` without the spaces and IPv6 brackets that people put around it."""
    if not isinstance(host, str):
        raise TypeError(f"host must be a string, not {type(host).__name__}")
    bare = host.strip().removeprefix("[").removesuffix("]")
    if not bare:
        raise ValueError('host is empty: give a name or an address ("0.0.0.0" or "::" for every interface)')
    return bare


@functools.lru_cache(maxsize=256)
def _literal(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def is_ip(host: str) -> bool:
    return _literal(host) is not None


def is_loopback(ip: str) -> bool:
    literal = _literal(ip)
    return literal is not None and literal.is_loopback


def is_wildcard(ip: str) -> bool:
    literal = _literal(ip)
    return literal is not None and literal.is_unspecified


async def resolve(host: str) -> list[str]:
    """The IP addresses of `host`, IPv4 first. Cancelling abandons the look-up."""
    host = bare_host(host)
    if is_ip(host):
        return [host]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise RendezvousError(
            f"cannot resolve the host name {host!r} ({error}): check its spelling, or give an IP address"
        ) from error
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)


async def resolves_to_loopback(host: str) -> bool:
    """Whether `host` leads only to this machine's loopback, as Debian's own host name does.

    Cancelling abandons the look-up.
    """
    return all(map(is_loopback, await resolve(host)))
