"""Who is in a group, and how that changes from one generation to the next. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from aiocomm._net import Address
from aiocomm._runtime.cpus import CpuQuota
from aiocomm._runtime.memfd import Obstacles


class PeerInfo(msgspec.Struct, frozen=True, array_like=True):
    """One member, for as long as it stays in one group."""

    id: str
    #: Equal for two members if they can pass shared memory: the same kernel and network namespace.
    host: str
    process: str
    ip: str
    port: int
    #: The launcher's name for the process, if `aiocomm run` started it.
    worker: str = ""
    #: The CPUs that it may run on, as a little-endian bit mask.
    cpus: bytes = b""
    cpu_quotas: tuple[CpuQuota, ...] = ()
    memory_obstacles: Obstacles = Obstacles()
    #: Where else it listens, for peers that cannot reach `ip`.
    alternates: tuple[Address, ...] = ()

    @property
    def addresses(self) -> tuple[Address, ...]:
        return Address(self.ip, self.port), *self.alternates


class GroupView(msgspec.Struct, frozen=True):
    """One generation of one group, as one of its ranks sees it."""

    group_id: str
    generation: int
    rank: int
    peers: tuple[PeerInfo, ...]

    def cores_on_host(self) -> int:
        """How many whole cores the members on this rank's host can keep busy together. At least 1."""
        here = [peer for peer in self.peers if peer.host == self.peers[self.rank].host]
        return max(1, int(_count_cores(here, 0)))


def _count_cores(peers: Sequence[PeerInfo], depth: int) -> float:
    """Quotas nest. These peers share their first `depth`, and those that share the next are held to it."""
    sharing: dict[CpuQuota | None, list[PeerInfo]] = {}
    for peer in peers:
        sharing.setdefault(peer.cpu_quotas[depth] if depth < len(peer.cpu_quotas) else None, []).append(peer)
    allowed = sum(
        min(quota.cores, _count_cores(group, depth + 1)) if quota else _count_cpus(group)
        for quota, group in sharing.items()
    )
    return min(_count_cpus(peers), allowed)


def _count_cpus(peers: Iterable[PeerInfo]) -> int:
    mask = 0
    for peer in peers:
        mask |= int.from_bytes(peer.cpus, "little")
    return mask.bit_count()


class Membership(msgspec.Struct, frozen=True):
    """How a group's latest `recover()` or `admit()` changed it."""

    #: The old ranks of those who are gone.
    lost: tuple[int, ...]
    #: The new ranks of the newcomers.
    joined: tuple[int, ...]
    #: Each rank's old rank, or None for a newcomer.
    previous: tuple[int | None, ...]
    #: The lowest rank among the survivors that gave the highest `progress`: the one to restore from.
    most_advanced: int

    @classmethod
    def unchanged(cls, world_size: int, most_advanced: int = 0) -> Membership:
        """That of `world_size` ranks who have kept their numbers, with this `most_advanced`."""
        return cls((), (), tuple(range(world_size)), most_advanced)


class Newcomer(msgspec.Struct, frozen=True):
    info: PeerInfo
    #: The rank it would like: a respawned worker's old one.
    wish: int | None = None


class Configuration(msgspec.Struct, frozen=True, rename={"peers": "cards"}):
    """A generation as all its members have agreed on it. Listings store it, under its first keys."""

    id: str
    generation: int
    peers: tuple[PeerInfo, ...]
    membership: Membership
    #: The workers that were dropped without having closed the group.
    left_out: tuple[str, ...] = ()

    @classmethod
    def first(cls, peers: Sequence[PeerInfo]) -> Configuration:
        return cls(peers[0].id, 0, tuple(peers), Membership.unchanged(len(peers)))

    @property
    def on_one_host(self) -> bool:
        return len({info.host for info in self.peers}) == 1

    def rank_of(self, info: PeerInfo) -> int | None:
        return next((rank for rank, other in enumerate(self.peers) if other.id == info.id), None)


def assign_ranks(
    peers: Sequence[PeerInfo], progress: Mapping[int, int], newcomers: Sequence[Newcomer]
) -> tuple[tuple[PeerInfo, ...], Membership]:
    """Place the ranks in `progress` and the newcomers, who take vacated ranks first."""
    lost = tuple(rank for rank in range(len(peers)) if rank not in progress)
    slots = {rank: peers[rank] for rank in progress}
    unplaced = []
    for newcomer in newcomers:
        if newcomer.wish in lost and newcomer.wish not in slots:
            slots[newcomer.wish] = newcomer.info
        else:
            unplaced.append(newcomer.info)
    free = (agent for agent in range(len(peers) + len(newcomers)) if agent not in slots)
    slots.update(list(zip(free, unplaced, strict=False)))
    order = sorted(slots)
    previous = tuple(agent if agent in progress else None for agent in order)
    most_advanced = order.index(max(sorted(progress), key=progress.__getitem__))
    joined = tuple(rank for rank, old in enumerate(previous) if old is None)
    return tuple(slots[agent] for agent in order), Membership(lost, joined, previous, most_advanced)


def assign_first_ranks(claims: Sequence[tuple[int | None, PeerInfo]]) -> list[PeerInfo]:
    """The peers in rank order. Those that claim no rank get the rest, by host and arrival."""
    slots = {rank: info for rank, info in claims if rank is not None}
    by_host: dict[str, list[PeerInfo]] = {}
    for rank, info in claims:
        if rank is None:
            by_host.setdefault(info.host, []).append(info)
    dealt = (info for peers in by_host.values() for info in peers)
    return [slots[rank] if rank in slots else next(dealt) for rank in range(len(claims))]
