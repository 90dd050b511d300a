"""The address of a network interface."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import socket
import struct

from aiocomm._errors import RendezvousError
from aiocomm._net.sockets import new_socket

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")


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
