"""Parsing and resolving addresses, and finding those of this host's interfaces."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import itertools
import logging
import socket
import time
from urllib.parse import urlsplit

from aiocomm._errors import RendezvousError
from aiocomm._net.sockets import Address, new_socket
from aiocomm._net.tasks import within
from aiocomm._runtime import variables
from aiocomm._runtime.descriptors import with_room

log = logging.getLogger("aiocomm.net")

LOOPBACK = "127.0.0.1"
#: Between look-ups of a name that may yet appear or change.
LOOK_UP_PERIOD = 0.5
_BRIEF_LOOK_UP = 2.0
#: A wait that may well be a mistake is logged after this long.
WARN_AFTER = 5.0
#: Callers may try every address that a host offers, so one with hundreds offers only the first.
_MOST_ADDRESSES = 16
# Reserved for documentation, so they are reached by the default route.
_FAR_AWAY = ("198.51.100.1", "2001:db8::1")


class UnknownNameError(RendezvousError):
    """A well-formed host name does not resolve, or not yet."""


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


def packed(ip: str) -> bytes:
    """Four bytes for an IPv4 address, even one that is mapped into IPv6."""
    literal = _literal(ip)
    assert literal is not None
    return literal.packed


def is_ip(host: str) -> bool:
    return _literal(host) is not None


def is_loopback(ip: str) -> bool:
    literal = _literal(ip)
    return literal is not None and literal.is_loopback


def is_wildcard(ip: str) -> bool:
    literal = _literal(ip)
    return literal is not None and literal.is_unspecified


async def resolve(host: str, timeout: float = float("inf")) -> list[str]:
    """The IP addresses of `host`, IPv4 first. Cancelling abandons the look-up."""
    host = bare_host(host)
    if is_ip(host):
        return [host]
    try:
        async with within(timeout):
            found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        kind = RendezvousError if isinstance(error, UnicodeError) else UnknownNameError
        reason = str(error) or "the name service does not answer"
        raise kind(
            f"cannot resolve the host name {host!r} ({reason}): check its spelling, or give an IP address"
        ) from error
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)


async def look_up(host: str) -> list[str]:
    """The addresses that `host` has now, if any. Cancelling abandons the look-up."""
    try:
        return await resolve(host, _BRIEF_LOOK_UP)
    except UnknownNameError:
        return []


async def resolve_when_known(host: str, timeout: float) -> list[str]:
    """A cluster often publishes a name only after its host has started. Cancelling abandons the wait."""
    began, warned = time.monotonic(), False
    while True:
        try:
            return await resolve(host, max(began + timeout - time.monotonic(), LOOK_UP_PERIOD))
        except UnknownNameError as error:
            waited = time.monotonic() - began
            if waited >= timeout:
                raise
            if waited > WARN_AFTER and not warned:
                warned = True
                log.warning("still waiting, for up to %.0f s: %s", timeout, error)
        await asyncio.sleep(min(LOOK_UP_PERIOD, timeout - waited))


def _family(ip: str) -> int:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_own(ip: str) -> bool:
    """Whether this host can listen on `ip`."""
    try:
        with new_socket(_family(ip)) as sock:
            sock.bind(socket.getaddrinfo(ip, 0, flags=socket.AI_NUMERICHOST)[0][4] if "%" in ip else (ip, 0))
    except OSError:
        return False
    return True


def every_interface() -> str:
    """The wildcard address, for both IPv4 and IPv6 if the kernel has that."""
    return "::" if is_own("::") else "0.0.0.0"


def interfaces() -> dict[str, list[str]]:
    """Each interface's addresses, IPv4 first, without IPv6's link-local ones."""
    import psutil  # Most jobs never ask.

    found: dict[str, list[str]] = {name: [] for _, name in with_room(socket.if_nameindex)}
    for name, entries in with_room(psutil.net_if_addrs).items():
        ips = [each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)]
        found[name] = sorted((ip for ip in ips if not ip.startswith("fe80:")), key=_family)
    return found


def own_addresses() -> list[str]:
    """Those by which other hosts might reach this one, the likeliest first."""
    # One from each interface comes before any interface's second.
    listed = itertools.chain.from_iterable(itertools.zip_longest(*interfaces().values()))
    ips = dict.fromkeys((*map(source_address, _FAR_AWAY), *listed))
    return [ip for ip in ips if ip and not is_loopback(ip) and not ip.startswith("fe80:")][:_MOST_ADDRESSES]


def source_address(destination: str) -> str | None:
    """This host's address on its route to `destination`, if it has one."""
    # Connecting a datagram socket sends nothing, and picks the route.
    with contextlib.suppress(OSError), new_socket(_family(destination), socket.SOCK_DGRAM) as probe:
        probe.connect((destination, 9))
        return str(probe.getsockname()[0])
    return None


def chosen_interface_address() -> str | None:
    """The address of the first interface in AIOCOMM_SOCKET_IFNAME that this host has, if that is set."""
    if (setting := variables.text("AIOCOMM_SOCKET_IFNAME")) is None:
        return None
    names, found = [name.strip() for name in setting.split(",")], interfaces()
    for name in names:
        if found.get(name):
            return found[name][0]
    problem = "has no IP address" if found.keys() & names else "does not exist"
    raise RendezvousError(
        f"the network interface {setting!r} {problem}: set AIOCOMM_SOCKET_IFNAME to one that other hosts "
        f"can reach (this host has {', '.join(found)})"
    )
