"""How the ranks of a forming group find addresses at which they can all reach each other.

A round that cannot be linked proves little, since its entries may be those of ranks long dead. But if the
same processes fill the next round too, all were alive, and the fault is the network's. They then listen more
widely and tell cloned hosts apart, and meet again. When nothing is left to try, they all raise.
"""

from __future__ import annotations

import asyncio
import hashlib
import secrets
import socket
from collections.abc import Sequence

import msgspec

from aiocomm import _net as net
from aiocomm._control import timeouts
from aiocomm._control.bootstrap import environment
from aiocomm._control.mesh import binding
from aiocomm._control.mesh.binding import Binding, Exposure
from aiocomm._control.mesh.endpoint import Endpoint
from aiocomm._control.mesh.links import neighbours
from aiocomm._control.recovery.agreement import counterparts
from aiocomm._control.store_manager import StoreManager
from aiocomm._control.view import PeerInfo
from aiocomm._diagnostics import printable
from aiocomm._errors import RendezvousError
from aiocomm._store import FileStore, PrefixStore, Store, TCPStore


class Standing(msgspec.Struct, frozen=True, array_like=True):
    """A rank's part in the negotiation. It goes into each round, so that all draw the same conclusion."""

    #: The same in every round that this call of `init_process_group` enters.
    joiner: str = ""
    exposure: Exposure = Exposure.STORE_ROUTE
    #: A digest of the joiners for whose sake it has widened, and of those that it has just failed to link.
    widened_for: bytes = b""
    failed_with: bytes = b""


class LinkFailure(msgspec.Struct, frozen=True):
    """The first reason found why a round cannot be linked. Later ones may only follow from it."""

    reason: str
    #: The ranks were on loopback or on clones, so the way between their hosts has yet to be tried.
    untried: bool = False


def _root(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.store
    return store


def widest_exposure(stores: StoreManager) -> Exposure:
    """With no token, whoever reads the store has the group's secret, and only a file is private."""
    private = net.may_expose(stores.token) or isinstance(_root(stores.store), FileStore)
    return Exposure.EVERY_INTERFACE if private else Exposure.PEER_ROUTE


async def choose_binding(
    stores: StoreManager, host: str, exposure: Exposure, afar: Sequence[PeerInfo], timeout: float
) -> Binding:
    """Cancelling leaves nothing open."""
    store, ip = _root(stores.store), net.LOOPBACK
    if isinstance(store, TCPStore):
        ip = store.local_address
        if net.is_wildcard(ip):
            own = (each for each in await net.look_up(store.host) if not net.is_wildcard(each))
            ip = next(filter(net.is_own, own), net.LOOPBACK)
        local_name = store.host == "localhost" or net.is_loopback(store.host) or net.is_wildcard(store.host)
        # This is the store's host, and nothing shows by which interface the others will come.
        if net.is_loopback(ip) and not local_name and net.may_expose(stores.token):
            exposure = Exposure.EVERY_INTERFACE
    else:
        ip = getattr(store, "local_address", ip)
    # torchrun's store is open to the network even then, and would give the group's secret away.
    if environment.on_one_host() and not (afar or net.may_expose(stores.token)):
        ip, exposure = net.LOOPBACK, Exposure.STORE_ROUTE
    exposure = min(exposure, widest_exposure(stores))
    return binding.bind(host, ip, exposure, afar, await binding.advertised_ip(timeout))


def remedy(stores: StoreManager) -> str:
    if net.may_expose(stores.token):
        return f"{binding.REMEDY}."
    return f"{binding.REMEDY}. With the same AIOCOMM_TOKEN on every host, ranks try all their interfaces."


def _beacon_address(joiner: str) -> str:
    return f"\0aiocomm/joining/{joiner}"


def _is_here(joiner: str) -> bool:
    with net.new_socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_beacon_address(joiner)) == 0


class Negotiation:
    """One rank's side of it. Close it when the rank has joined or given up."""

    def __init__(self, name: str, stores: StoreManager) -> None:
        self.standing = Standing(secrets.token_hex(8))
        #: Why the latest full round could not be linked, and whether it had several hosts.
        self.failure: LinkFailure | None = None
        self.across_hosts = False
        self._name, self._stores = name, stores
        self._host = binding.this_host()
        self._afar: list[PeerInfo] = []
        self._joiners = b""
        # Only processes of this very host can reach it, while an endpoint's sockets last only a round.
        self._beacon = net.new_socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._beacon.bind(_beacon_address(self.standing.joiner))

    def close(self) -> None:
        self._beacon.close()

    @property
    def exhausted(self) -> bool:
        return bool(self.standing.failed_with) and self.standing.exposure == Exposure.EVERY_INTERFACE

    async def binding(self, timeout: float) -> Binding:
        """For the next round. Cancelling leaves nothing open."""
        return await choose_binding(self._stores, self._host, self.standing.exposure, self._afar, timeout)

    def proceed(self, members: Sequence[tuple[Standing, PeerInfo]]) -> bool:
        """Whether to link the members of a full round. Otherwise they all meet again, or all raise."""
        standings = [standing for standing, _ in members]
        names = " ".join(sorted(each.joiner for each in standings))
        self._joiners = hashlib.blake2b(names.encode(), digest_size=8).digest()
        if any(each.widened_for not in (b"", self._joiners) for each in standings):
            # What was settled with others does not hold for these.
            self.standing, self._host, self._afar = Standing(self.standing.joiner), binding.this_host(), []
            return False
        if any(each.failed_with != self._joiners for each in standings):
            return True
        tried = max(each.exposure for each in standings)
        if tried == Exposure.EVERY_INTERFACE:
            raise self.error()
        untried = tried == Exposure.STORE_ROUTE and self.failure is not None and self.failure.untried
        exposure = Exposure.PEER_ROUTE if untried else Exposure.EVERY_INTERFACE
        self.standing = Standing(self.standing.joiner, exposure, self._joiners)
        here = [each.joiner for each in standings if _is_here(each.joiner)]
        self._host = binding.clone_label(min(here))
        self._afar = [info for standing, info in members if standing.joiner not in here]
        return False

    async def check(
        self, endpoint: Endpoint, members: Sequence[tuple[Standing, PeerInfo]], peers: Sequence[PeerInfo]
    ) -> LinkFailure | None:
        """What keeps this rank from linking with `peers`: the `members`, by rank. Cancelling is harmless."""
        own, hosts = peers.index(endpoint.info), [info.host for info in peers]
        self.across_hosts = len(set(hosts)) > 1
        standing, first = next(each for each in members if each[1].host == hosts[own])
        if not _is_here(standing.joiner):
            return LinkFailure(
                f"rank {own} does not find rank {peers.index(first)} on its host", untried=True
            )
        if not self.across_hosts:
            return None
        for rank, info in enumerate(peers):
            if net.is_loopback(info.ip):
                reason = f"they are on several hosts, and rank {rank} listens on loopback only ({info.ip})"
                return LinkFailure(reason, untried=True)
        last = self.standing.exposure == Exposure.EVERY_INTERFACE
        seconds = timeouts.LAST_REACH if last else timeouts.REACH
        ranks = counterparts(hosts, own) | neighbours(own, len(hosts))
        afar = [rank for rank in sorted(ranks) if hosts[rank] != hosts[own]]
        problems = await asyncio.gather(*(endpoint.probe(peers[rank], seconds) for rank in afar))
        for rank, problem in zip(afar, problems, strict=True):
            if problem:
                return LinkFailure(f"rank {own} cannot reach rank {rank} at {problem}")
        return None

    def failed(self, failure: LinkFailure) -> None:
        self.failure = failure
        self.standing = msgspec.structs.replace(self.standing, failed_with=self._joiners)

    def error(self) -> RendezvousError:
        assert self.failure is not None
        return RendezvousError(
            f"the ranks of group {self._name!r} have met in its store, but cannot connect to each other: "
            f"{printable(self.failure.reason, 2000)}. {remedy(self._stores)}"
        )
