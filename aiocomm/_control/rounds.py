"""What ranks write in a round of the rendezvous, and what can be wrong with it. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from aiocomm._control import directory
from aiocomm._control.roster import Card
from aiocomm._diagnostics import printable
from aiocomm._errors import RendezvousError
from aiocomm._net import SHARE_A_TOKEN


class Entry(msgspec.Struct, frozen=True):
    version: int
    seal: bytes
    rank: int | None
    world_size: int
    card: Card
    #: With no token, the only user of its host that it will link with.
    user: int | None = None


class Outcome(msgspec.Struct, frozen=True):
    """The round is full, or is refused for `conflict`, or else was given up."""

    full: bool = False
    conflict: str = ""
    #: Who had not come, if a rank gave the round up because its time ran out.
    absent: tuple[int, ...] | None = None


def find_conflict(entries: Sequence[Entry], name: str) -> tuple[str, Entry, Entry] | None:
    """The first disagreement among the entries that would make up the group."""
    first, holders = entries[0], dict[int, Entry]()
    for entry in entries[: first.world_size]:
        if entry.version != first.version:
            problem = (
                f"speak protocol versions {first.version} and {entry.version}: {directory.ANOTHER_VERSION}"
            )
            return f"the ranks of group {name!r} {problem}", first, entry
        if entry.world_size != first.world_size:
            return _disputed_size(name, first, entry), first, entry
        if entry.rank is not None and (holder := holders.setdefault(entry.rank, entry)) is not entry:
            return duplicate(name, holder, entry.card), holder, entry
    return None


def _whose(card: Card) -> str:
    return printable(f"pid {card.process.partition('/')[0]} at {card.ip}")


def _disputed_size(name: str, first: Entry, second: Entry) -> str:
    return (
        f"the world size of group {name!r} is disputed: {_whose(first.card)} says {first.world_size}, and "
        f"{_whose(second.card)} says {second.world_size}. Give every rank the same world_size"
    )


def duplicate(name: str, holder: Entry, card: Card) -> str:
    return (
        f"duplicate rank: {_whose(holder.card)} and {_whose(card)} both claim rank {holder.rank} of group "
        f"{name!r}. Give each process its own rank, and each group that is open at once its own name="
    )


def wrong_token(name: str) -> RendezvousError:
    return RendezvousError(f"wrong token for group {name!r}: give every process the same AIOCOMM_TOKEN")


def other_user(name: str) -> RendezvousError:
    return RendezvousError(f"group {name!r} belongs to another user: {SHARE_A_TOKEN}")


def loopback_only(name: str) -> RendezvousError:
    return RendezvousError(
        f"the ranks of group {name!r} are on several hosts, and some listen on loopback only: "
        "set AIOCOMM_SOCKET_IFNAME on each host to an interface that the others can reach"
    )
