"""Parsing and resolving addresses, and finding those of this host's interfaces."""

from __future__ import annotations

import asyncio
import fcntl
import functools
import ipaddress
import os
import socket
import struct
from urllib.parse import urlsplit

from aiocomm._errors import RendezvousError
from aiocomm._net.sockets import Address, new_socket

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")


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


def chosen_interface_address() -> str | None:
    """The address of the interface that AIOCOMM_SOCKET_IFNAME names, if it is set."""
    name = os.environ.get("AIOCOMM_SOCKET_IFNAME", "").strip()
    return interface_address(name) if name else None


def interface_address(name: str) -> str:
    """The interface's IPv4 address, or else an IPv6 one that is not link-local."""
    names = [known for _, known in socket.if_nameindex()]
    if name in names and (address := _ipv4_address(name) or _ipv6_address(name)):
        return address
    problem = "has no IP address" if name in names else "does not exist"
    raise RendezvousError(
        f"the network interface {name!r} {problem}: set AIOCOMM_SOCKET_IFNAME to one that other hosts "
        f"can reach (this host has {', '.join(names)})"
    )


def _ipv4_address(name: str) -> str | None:
    with new_socket(socket.AF_INET) as sock:
        try:
            reply = fcntl.ioctl(sock, _SIOCGIFADDR, _IFREQ.pack(os.fsencode(name), b""))
        except OSError:
            return None
    return socket.inet_ntoa(_IFREQ.unpack(reply)[1])


def _ipv6_address(name: str) -> str | None:
    try:
        with open("/proc/net/if_inet6") as table:
            rows = [line.split() for line in table]
    except FileNotFoundError:  # IPv6 is switched off.
        return None
    addresses = (ipaddress.IPv6Address(int(row[0], 16)) for row in rows if row[-1] == name)
    return next((str(address) for address in addresses if not address.is_link_local), None)
