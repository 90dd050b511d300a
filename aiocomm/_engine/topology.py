"""Who talks to whom. Pure functions of the ranks' hosts, so they can be counted at any size."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

#: The most ranks of a host that share its traffic with other hosts.
_LEADERS = 8


class Step(NamedTuple):
    """One step of the butterfly.

    In a "swap" both ranks go on. Where the numbers are no power of two, a rank does "leave": it
    gives its data to one that does "absorb", and gets the result from it at the end.
    """

    action: Literal["swap", "leave", "absorb"]
    peer: int
    #: Whether this rank's data is the left operand, so that both compute the same bits.
    first: bool


class Topology:
    """The ranks of a group, by host."""

    def __init__(self, hosts: Sequence[Hashable]) -> None:
        by_host: dict[Hashable, list[int]] = {}
        for rank, host in enumerate(hosts):
            by_host.setdefault(host, []).append(rank)
        self.hosts = list(by_host.values())
        self.size = len(hosts)
        #: An order that crosses between any two hosts once.
        self.ring = [rank for ranks in self.hosts for rank in ranks]
        self._position = {rank: position for position, rank in enumerate(self.ring)}
        self._host_of = {rank: host for host, ranks in enumerate(self.hosts) for rank in ranks}
        self._width = _power_of_two_within(min(map(len, self.hosts)))
        #: So many of each host's ranks, the first ones, speak for it.
        self.leaders = min(self._width, _LEADERS)

    def neighbours(self, rank: int) -> list[int]:
        """The ranks on this rank's host, itself included."""
        return self.hosts[self._host_of[rank]]

    def column(self, rank: int) -> list[int]:
        """The ranks that have this one's place on their hosts, if the butterfly crosses hosts there."""
        index = self.neighbours(rank).index(rank)
        return [ranks[index] for ranks in self.hosts] if index < self._width else []

    def column_index(self, rank: int) -> int:
        """Which of every host's leaders handles this rank's block."""
        return self.neighbours(rank).index(rank) % self.leaders

    def hosts_from(self, rank: int) -> list[list[int]]:
        """Every host's ranks, round the ring from this rank's host."""
        first = self._host_of[rank]
        return self.hosts[first:] + self.hosts[:first]

    def along_ring(self, rank: int, distance: int) -> int:
        return self.ring[(self._position[rank] + distance) % self.size]

    def butterfly(self, rank: int) -> list[Step]:
        """Steps after which a rank has heard from every other: within its host, then across."""
        local = self.neighbours(rank)
        index = local.index(rank)
        steps = _butterfly(local, index, self._width)
        if column := self.column(rank):
            steps += _butterfly(column, self._host_of[rank], _power_of_two_within(len(column)))
        return steps

    def chain(self, rank: int, root: int) -> tuple[int | None, list[int]]:
        """The parent and children in a line from `root`: the fewest bytes for each rank."""
        following = self.along_ring(rank, 1)
        return None if rank == root else self.along_ring(rank, -1), [] if following == root else [following]

    def tree(self, rank: int, root: int) -> tuple[int | None, list[int]]:
        """The parent and children in a binomial tree: the fewest steps."""
        depth = (self._position[rank] - self._position[root]) % self.size
        reach = depth & -depth or self.size
        distances = [1 << bit for bit in reversed(range((reach - 1).bit_length()))]
        children = [self.along_ring(rank, distance) for distance in distances if depth + distance < self.size]
        return self.along_ring(rank, -reach) if depth else None, children


def _power_of_two_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _butterfly(ranks: Sequence[int], index: int, width: int) -> list[Step]:
    """Fold `ranks` onto the first `width` of them, which then swap in pairs."""
    steps: list[Step] = []
    count = len(ranks)
    while count > width:
        staying = _power_of_two_within(count - 1)
        if index >= staying:
            return [*steps, Step("leave", ranks[index - staying], False)]
        if index + staying < count:
            steps.append(Step("absorb", ranks[index + staying], True))
        count = staying
    distances = (1 << bit for bit in range(width.bit_length() - 1))
    return steps + [Step("swap", ranks[index ^ distance], not index & distance) for distance in distances]
