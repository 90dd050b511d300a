"""How a launcher, or `aiocomm status`, talks to a job's groups without being a member."""

from __future__ import annotations

import asyncio
import contextlib

import msgspec

from aiocomm import _net as net
from aiocomm._control import directory
from aiocomm._control.directory import Listing, News, news, news_so_far
from aiocomm._control.endpoint import GoneError, visit
from aiocomm._control.messages import Inspect, Inspection, Obituary
from aiocomm._control.roster import Card
from aiocomm._control.rounds import wrong_token
from aiocomm._control.venue import Venue, normal_url
from aiocomm._diagnostics import Absence, Cause, Snapshot
from aiocomm._errors import Error
from aiocomm._runtime import monitor
from aiocomm._store import Store
from aiocomm._store.base import within

__all__ = ["News", "Observation", "announce_death", "announce_exit", "news", "news_so_far", "observe"]

_MOST_VISITS = 256
_ANNOUNCING_SECONDS, _ANSWER_SECONDS = 1.0, 0.1


class Observation(msgspec.Struct, frozen=True):
    """One group, as `judge` takes it."""

    name: str
    group_id: str
    generation: int
    world_size: int
    cause: Cause | None
    snapshots: list[Snapshot]
    absences: list[Absence]


async def observe(
    address: str, token: str | None, *, history: int = 0, timeout: float = 2.0
) -> list[Observation]:
    """Every group that still has a member, of the job whose store is at `address`. Cancelling is harmless."""
    venue = Venue(normal_url(address), net.find_token(token), timeout, tokenless=True)
    listings = await monitor.run(_read_listings(venue))
    ours = [listing for listing in listings if _secret(listing, venue.token)]
    if listings and not ours:
        raise wrong_token(listings[0].name)
    visits = asyncio.Semaphore(_MOST_VISITS)
    found = await asyncio.gather(*(_observe(each, venue.token, history, timeout, visits) for each in ours))
    return [each for each in found if each.snapshots or any(a.kind == "silent" for a in each.absences)]


async def announce_death(
    store: Store, token: str, worker: str, rank: int, detail: str, *, replaced: bool
) -> None:
    """Tell the groups of a worker that has ended how it did. It never raises, and cancelling is harmless."""
    with contextlib.suppress(Error, OSError):
        async with within(_ANNOUNCING_SECONDS):
            listings = await directory.all_listings(store)
            affected = [each for each in listings if any(card.worker == worker for card in each.lineup.cards)]
            await asyncio.gather(*(_tell(each, token, Obituary(worker, detail)) for each in affected))
    if not replaced:
        await announce_exit(store, rank, detail)


async def announce_exit(store: Store, rank: int, detail: str = "exited without joining it") -> None:
    """Fail the joins that wait for `rank`, now or later. It never raises, and cancelling is harmless."""
    with contextlib.suppress(Error, OSError):
        async with within(_ANNOUNCING_SECONDS):
            lost = msgspec.msgpack.encode(directory.LostRank(rank, detail))
            await store.set(directory.LOST_RANK, await store.compare_set(directory.LOST_RANK, b"", lost))


async def _read_listings(venue: Venue) -> list[Listing]:
    try:
        return await directory.all_listings(await venue.connected())
    finally:
        venue.close()


def _secret(listing: Listing, token: str) -> bytes:
    """Empty if the group has another token."""
    secret = directory.secret_of(token, listing.salt)
    return secret if directory.seal_of(secret) == listing.seal else b""


async def _tell(listing: Listing, token: str, obituary: Obituary) -> None:
    """One member is enough: it tells the rest."""
    if secret := _secret(listing, token):
        for card in listing.lineup.cards:
            if card.worker != obituary.worker:
                with contextlib.suppress(OSError):
                    async with within(_ANSWER_SECONDS), visit(card, secret) as member:
                        member.send(obituary)
                        await member.receive()
                        return


async def _observe(
    listing: Listing, token: str, history: int, timeout: float, visits: asyncio.Semaphore
) -> Observation:
    lineup, secret = listing.lineup, _secret(listing, token)

    async def inspect(rank: int, card: Card) -> Inspection | Absence:
        try:
            async with visits, within(timeout), visit(card, secret) as member:
                member.send(Inspect(history))
                while message := await member.receive():
                    if isinstance(message, Inspection):
                        if message.generation == lineup.generation:
                            return message
                        return Absence(rank, "silent", f"it is in generation {message.generation}")
            return Absence(rank, "left")
        except GoneError:
            return Absence(rank, "left", "it has closed the group or died")
        except TimeoutError:
            return Absence(rank, "silent")
        except OSError as error:
            return Absence(rank, "unreachable", str(error))

    answers = await asyncio.gather(*(inspect(rank, card) for rank, card in enumerate(lineup.cards)))
    inspections = [answer for answer in answers if isinstance(answer, Inspection)]
    return Observation(
        listing.name,
        listing.group_id,
        lineup.generation,
        len(lineup.cards),
        next((each.cause for each in inspections if each.cause), None),
        [each.snapshot for each in inspections],
        [answer for answer in answers if isinstance(answer, Absence)],
    )
