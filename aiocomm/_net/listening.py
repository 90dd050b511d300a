"""Listening so that the address which other processes were given leads here.

That address need not be this host's own. It may be a name that is published late, that still gives an old
address, or that means something else here (`localhost`, or a Debian host's own name), or it may be a virtual
IP or a proxy. With a token we then listen on every interface. Without one we never do.
"""

from __future__ import annotations

import contextlib
import re
import socket

from aiocomm._errors import RendezvousError
from aiocomm._net.addresses import (
    every_interface,
    is_ip,
    is_loopback,
    is_own,
    is_wildcard,
    look_up,
    parse_address,
)
from aiocomm._net.sockets import Address, AddressInUseError, AddressNotLocalError, listen
from aiocomm._net.trust import check_exposure, may_expose
from aiocomm._runtime import variables


async def listen_at(
    address: Address, token: str, *, one_host: bool = False, ips: list[str] | None = None
) -> socket.socket:
    """The listener for `address`, which stands for `ips` if it has been looked up. Cancelling is harmless.

    With `one_host`, no other host needs to reach it.
    """
    ips = await look_up(address.host) if ips is None else ips
    own = next(filter(is_own, ips), None)
    if own is None and not may_expose(token):
        problem = "is not an address of this host" if ips else "does not resolve"
        raise AddressNotLocalError(
            f"cannot listen on {address}: it {problem}. Give an address that `ip address` lists or, if that "
            "one is to lead here, set the same AIOCOMM_TOKEN on every host, which allows listening on every "
            "interface"
        )
    if own is None:
        return listen_exactly(every_interface(), address.port, token)
    if may_expose(token) and not one_host and not is_ip(address.host):
        # A proxy for us may hold the same port on another of this host's addresses.
        with contextlib.suppress(AddressInUseError):
            return listen_exactly(every_interface(), address.port, token)
    return listen_exactly(own, address.port, token)


def listen_exactly(ip: str, port: int, token: str) -> socket.socket:
    """Listen on `ip` alone, if `token` allows that. Beyond loopback, port 0 means one of the range."""
    check_exposure(ip, token)
    return listen(ip, port) if port or is_loopback(ip) else listen_on_any_port(ip)


def public_address(address: Address, listener: socket.socket) -> Address:
    """What to tell other hosts of a listener that was made for `address`."""
    ip, port = listener.getsockname()[:2]
    if (outside := advertised()) and not is_loopback(ip):
        return Address(outside.host, published_port(port))
    return Address(address.host, port)


def port_range() -> range | None:
    """The ports that AIOCOMM_PORT_RANGE allows, if it is set."""
    if (setting := variables.text("AIOCOMM_PORT_RANGE")) is None:
        return None
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*[-:]\s*([0-9]{1,5}))?", setting)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise RendezvousError(
            f"AIOCOMM_PORT_RANGE is {setting!r}; set it to the first and last port, as in 40000-40099"
        )
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def listen_on_any_port(ip: str) -> socket.socket:
    """On the first free port of AIOCOMM_PORT_RANGE, or else on one that the kernel picks."""
    if (ports := port_range()) is None:
        return listen(ip)
    for port in ports:
        with contextlib.suppress(AddressInUseError):
            return listen(ip, port)
    raise RendezvousError(
        f"every port of AIOCOMM_PORT_RANGE={ports[0]}-{ports[-1]} is in use on this host: widen it, "
        "since each rank takes one for each of its groups"
    )


def advertised() -> Address | None:
    """AIOCOMM_ADVERTISE_ADDR, if it is set. Its port, or 0, is where the range's first is published."""
    if (setting := variables.text("AIOCOMM_ADVERTISE_ADDR")) is None:
        return None
    try:
        address = Address(setting, 0) if is_ip(setting) else parse_address(setting, default_port=0)
    except ValueError as error:
        raise RendezvousError(f"AIOCOMM_ADVERTISE_ADDR is malformed: {error}") from None
    if is_wildcard(address.host):
        raise RendezvousError(
            f"AIOCOMM_ADVERTISE_ADDR is {setting!r}; set it to an address that peers can dial"
        )
    if address.port and not 0 < len(port_range() or ()) <= 65536 - address.port:
        raise RendezvousError(
            f"AIOCOMM_ADVERTISE_ADDR is {setting!r}, so set AIOCOMM_PORT_RANGE to the ports that are "
            f"published from {address.port} on, or leave the port out"
        )
    return address


def published_port(port: int) -> int:
    """The number under which a port of this host appears at the advertised address."""
    outside, ports = advertised(), port_range() or range(0)
    return outside.port + ports.index(port) if outside and outside.port and port in ports else port
