"""Where a member listens, which addresses it offers its peers, and which host it is on."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aiocomm import _net as net
from aiocomm._control.view import PeerInfo
from aiocomm._errors import RendezvousError
from aiocomm._runtime.descriptors import with_room

REMEDY = (
    "Open the firewall between the hosts (AIOCOMM_PORT_RANGE keeps the ranks to the ports that you open), "
    "or set AIOCOMM_SOCKET_IFNAME to an interface that all hosts share. Behind NAT, as on Docker's default "
    "network, use the host's network, or publish that range and set AIOCOMM_ADVERTISE_ADDR to the host's "
    "address"
)


class Exposure(enum.IntEnum):
    """How widely a member listens. A group starts narrow, and widens only if its ranks cannot connect."""

    #: On its way to the store, which may be loopback.
    STORE_ROUTE = 0
    #: The same or, in place of loopback, on its way to the other hosts.
    PEER_ROUTE = 1
    EVERY_INTERFACE = 2


@dataclass(frozen=True)
class Binding:
    """What a member's endpoint is made from. The endpoints of its subgroups have the same."""

    host: str
    #: The address to listen on.
    ip: str
    #: The addresses to offer, the likeliest first. All but `advertised` are this host's own.
    offered: tuple[str, ...]
    advertised: str | None = None

    def addresses(self, port: int) -> list[net.Address]:
        outside = [net.Address(self.advertised, net.published_port(port))] if self.advertised else []
        return list(dict.fromkeys([*outside, *(net.Address(ip, port) for ip in self.offered)]))


def this_host() -> str:
    """The same for all processes of one kernel and network namespace, but also for those of its clones."""
    boot = namespace = ""
    with contextlib.suppress(OSError):  # A sandbox may show neither.
        boot = with_room(Path("/proc/sys/kernel/random/boot_id").read_text)
    with contextlib.suppress(OSError):
        # Old gVisor makes up a new number each time.
        first, second = (os.stat("/proc/thread-self/ns/net").st_ino for _ in range(2))
        namespace = str(first) if first == second else ""
    return f"{boot[:18]}/{namespace}"


def may_be_here(info: PeerInfo, host: str) -> bool:
    """Whether `info` is on the host that `this_host` calls `host`, or on a clone of it."""
    return info.host.partition("#")[0] == host


def clone_label(name: str) -> str:
    """What tells this host from its clones, given a `name` that all its members use."""
    return f"{this_host()}#{name}"


def bind(host: str, ip: str, exposure: Exposure, afar: Sequence[PeerInfo], advertised: str | None) -> Binding:
    """`ip` is this host's address on its way to the store, and `afar` are members on other hosts."""
    if chosen := net.chosen_interface_address():
        ip, exposure = chosen, Exposure.STORE_ROUTE
    if exposure > Exposure.STORE_ROUTE and net.is_loopback(ip):
        remote = (address.host for info in afar for address in info.addresses if not net.is_own(address.host))
        routes = filter(None, map(net.source_address, remote))
        ip = next(routes, None) or next(iter(net.own_addresses()), ip)
    if net.is_loopback(ip):
        return Binding(host, ip, (ip,))
    if exposure == Exposure.EVERY_INTERFACE:
        return Binding(host, net.every_interface(), (ip, *net.own_addresses()), advertised)
    return Binding(host, ip, (ip,), advertised)


async def advertised_ip(timeout: float) -> str | None:
    """What AIOCOMM_ADVERTISE_ADDR stands for, if it is set. Cancelling abandons the look-up."""
    if (address := net.advertised()) is None:
        return None
    try:
        ips = await net.resolve_when_known(address.host, timeout)
    except RendezvousError as error:
        raise RendezvousError(f"AIOCOMM_ADVERTISE_ADDR: {error}") from None
    if net.is_loopback(ips[0]):
        raise RendezvousError(
            f"AIOCOMM_ADVERTISE_ADDR is {address.host}, which is loopback here: set it to the IP address "
            "at which other hosts reach this one"
        )
    return ips[0]
