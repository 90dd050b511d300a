"""Who is in a group, and how that changes from one generation to the next. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec


class Card(msgspec.Struct, frozen=True, array_like=True):
    """One member, for as long as it stays in one group."""

    id: str
    #: Equal for two members if they can pass shared memory: the same kernel and network namespace.
    host: str
    process: str
    ip: str
    port: int
    #: The launcher's name for the process, if `aiocomm run` started it.
    worker: str = ""


class Roster(msgspec.Struct, frozen=True):
    """One generation of one group."""

    group_id: str
    generation: int
    rank: int
    cards: tuple[Card, ...]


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
        return cls((), (), tuple(range(world_size)), most_advanced)


class Newcomer(msgspec.Struct, frozen=True):
    card: Card
    #: The rank it would like: a respawned worker's old one.
    wish: int | None = None


class Lineup(msgspec.Struct, frozen=True):
    """A generation as all its members see it."""

    id: str
    generation: int
    cards: tuple[Card, ...]
    membership: Membership
    #: The workers that were dropped without having closed the group.
    left_out: tuple[str, ...] = ()

    @classmethod
    def first(cls, cards: Sequence[Card]) -> Lineup:
        return cls(cards[0].id, 0, tuple(cards), Membership.unchanged(len(cards)))

    @property
    def on_one_host(self) -> bool:
        return len({card.host for card in self.cards}) == 1

    def rank_of(self, card: Card) -> int | None:
        return next((rank for rank, other in enumerate(self.cards) if other.id == card.id), None)


def reseat(
    cards: Sequence[Card], progress: Mapping[int, int], newcomers: Sequence[Newcomer]
) -> tuple[tuple[Card, ...], Membership]:
    """Seat the ranks in `progress` and the newcomers, who take vacated ranks first."""
    lost = tuple(rank for rank in range(len(cards)) if rank not in progress)
    seats = {rank: cards[rank] for rank in progress}
    unseated = []
    for newcomer in newcomers:
        if newcomer.wish in lost and newcomer.wish not in seats:
            seats[newcomer.wish] = newcomer.card
        else:
            unseated.append(newcomer.card)
    free = (seat for seat in range(len(cards) + len(newcomers)) if seat not in seats)
    seats.update(list(zip(free, unseated, strict=False)))
    order = sorted(seats)
    previous = tuple(seat if seat in progress else None for seat in order)
    most_advanced = order.index(max(sorted(progress), key=progress.__getitem__))
    joined = tuple(rank for rank, old in enumerate(previous) if old is None)
    return tuple(seats[seat] for seat in order), Membership(lost, joined, previous, most_advanced)


def deal(claims: Sequence[tuple[int | None, Card]]) -> list[Card]:
    """The cards in rank order. Those that claim no rank are dealt the rest, by host and arrival."""
    seats = {rank: card for rank, card in claims if rank is not None}
    by_host: dict[str, list[Card]] = {}
    for rank, card in claims:
        if rank is None:
            by_host.setdefault(card.host, []).append(card)
    dealt = (card for cards in by_host.values() for card in cards)
    return [seats[rank] if rank in seats else next(dealt) for rank in range(len(claims))]
