"""How a launcher, or `aiocomm status`, talks to a job's groups without being a member."""

from __future__ import annotations

import asyncio
import contextlib

import msgspec

from aiocomm import _net as net
from aiocomm._control import directory, timeouts
from aiocomm._control.directory import Listing, News, news, news_so_far, wrong_token
from aiocomm._control.mesh.endpoint import GoneError, visit
from aiocomm._control.messages import PROTOCOL_VERSION, Inspect, Inspection, WorkerExited
from aiocomm._control.store_manager import StoreManager, normal_url
from aiocomm._control.view import PeerInfo
from aiocomm._diagnostics import Absence, Cause, Snapshot
from aiocomm._errors import Error
from aiocomm._net.tasks import within
from aiocomm._runtime import monitor
from aiocomm._store import Store

__all__ = ["News", "Observation", "announce_death", "announce_exit", "news", "news_so_far", "observe"]

_MOST_VISITS = 256


class Observation(msgspec.Struct, frozen=True):
    """One group, as `diagnose` takes it."""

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
    stores = StoreManager(normal_url(address), net.find_token(token), timeout, tokenless=True)
    listings = await monitor.run(_read_listings(stores))
    ours = [listing for listing in listings if _secret(listing, stores.token)]
    if listings and not ours:
        raise wrong_token(listings[0].name)
    visits = asyncio.Semaphore(_MOST_VISITS)
    found = await asyncio.gather(*(_observe(each, stores.token, history, timeout, visits) for each in ours))
    return [each for each in found if each.snapshots or any(a.kind == "silent" for a in each.absences)]


async def announce_death(
    store: Store, token: str, worker: str, rank: int, detail: str, *, replaced: bool
) -> None:
    """Tell the groups of a worker that has ended how it did. It never raises, and cancelling is harmless."""
    with contextlib.suppress(Error, OSError):
        async with within(timeouts.ANNOUNCEMENT):
            listings = await directory.all_listings(store)
            affected = [each for each in listings if any(info.worker == worker for info in each.config.peers)]
            await asyncio.gather(*(_tell(each, token, WorkerExited(worker, detail)) for each in affected))
    if not replaced:
        await announce_exit(store, rank, detail)


async def announce_exit(store: Store, rank: int, detail: str = "exited without joining it") -> None:
    """Fail the joins that wait for `rank`, now or later. It never raises, and cancelling is harmless."""
    with contextlib.suppress(Error, OSError):
        async with within(timeouts.ANNOUNCEMENT):
            lost = msgspec.msgpack.encode(directory.LostRank(rank, detail))
            await store.set(directory.LOST_RANK, await store.compare_set(directory.LOST_RANK, b"", lost))


async def _read_listings(stores: StoreManager) -> list[Listing]:
    try:
        return await directory.all_listings(await stores.connected())
    finally:
        stores.close()


def _secret(listing: Listing, token: str) -> bytes:
    """Empty if the group has another token."""
    secret = directory.secret_of(token, listing.salt)
    return secret if directory.fingerprint_of(secret) == listing.fingerprint else b""


async def _tell(listing: Listing, token: str, exited: WorkerExited) -> None:
    """One member is enough: it tells the rest."""
    if secret := _secret(listing, token):
        await listing.check_version()
        for info in listing.config.peers:
            if info.worker != exited.worker:
                with contextlib.suppress(OSError):
                    async with within(timeouts.ANNOUNCEMENT_ACK), visit(info, secret) as member:
                        member.send(exited)
                        await member.receive()
                        return


async def _observe(
    listing: Listing, token: str, history: int, timeout: float, visits: asyncio.Semaphore
) -> Observation:
    config, secret = listing.config, _secret(listing, token)
    await listing.check_version()

    async def inspect(rank: int, info: PeerInfo) -> Inspection | Absence:
        if listing.version != PROTOCOL_VERSION:
            return Absence(rank, "left")
        try:
            async with visits, within(timeout), visit(info, secret) as member:
                member.send(Inspect(history))
                while message := await member.receive():
                    if isinstance(message, Inspection):
                        if message.generation == config.generation:
                            return message
                        return Absence(rank, "silent", f"it is in generation {message.generation}")
            return Absence(rank, "left")
        except GoneError:
            return Absence(rank, "left", "it has closed the group or died")
        except TimeoutError:
            return Absence(rank, "silent")
        except OSError as error:
            return Absence(rank, "unreachable", str(error))

    answers = await asyncio.gather(*(inspect(rank, info) for rank, info in enumerate(config.peers)))
    inspections = [answer for answer in answers if isinstance(answer, Inspection)]
    return Observation(
        listing.name,
        listing.group_id,
        config.generation,
        len(config.peers),
        next((each.cause for each in inspections if each.cause), None),
        [each.snapshot for each in inspections],
        [answer for answer in answers if isinstance(answer, Absence)],
    )
