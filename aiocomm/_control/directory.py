"""What groups leave in the store for newcomers, launchers and observers."""

from __future__ import annotations

import asyncio
import hmac
import itertools
import os
from collections.abc import AsyncIterator
from typing import Literal, TypeVar
from urllib.parse import quote

import msgspec

from aiocomm._control import timeouts
from aiocomm._control.mesh.endpoint import is_running
from aiocomm._control.messages import PROTOCOL_VERSION
from aiocomm._control.view import Configuration
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._net import TokenlessSecret
from aiocomm._store import Store

T = TypeVar("T")

_INDEX, _NEWS = "aiocomm/groups", "aiocomm/news"
#: Set by a launcher once a rank has died for good, so that nobody waits for it to join.
LOST_RANK = "aiocomm/lost"
ANOTHER_VERSION = "install the same version of aiocomm on every host"
SAME_TRUST = "set AIOCOMM_TRUSTED_NETWORK=1, which turns encryption off, for every rank or for none"
#: A listing of another version is taken to be stale if this many of its members have gone.
_MOST_PROBED = 32


class Listing(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    rename={"name": "group", "fingerprint": "seal", "config": "lineup"},
):
    """A group's latest generation, and what it takes beside the token to reach its members.

    Stores outlive versions, so the fields keep the keys that they were first stored under. Only `name`
    has a new one. Version 1 cannot read a listing without it, and says so, where it would find no member.
    """

    name: str = ""
    group_id: str
    salt: bytes
    fingerprint: bytes
    config: Configuration
    version: int = PROTOCOL_VERSION
    trusted_network: bool = False

    async def check_version(self) -> None:
        """A group that has ended may be of any version. Cancelling is harmless."""
        if self.version != PROTOCOL_VERSION:
            probes = (is_running(info, timeouts.RANK_PROBE) for info in self.config.peers[:_MOST_PROBED])
            if any(await asyncio.gather(*probes)):
                raise RendezvousError(
                    f"the running group speaks protocol version {self.version}, "
                    f"and this process {PROTOCOL_VERSION}: {ANOTHER_VERSION}"
                )


class News(msgspec.Struct, frozen=True):
    kind: Literal["left_out", "blamed", "turned_away"]
    group: str
    workers: tuple[str, ...]


class LostRank(msgspec.Struct, frozen=True):
    rank: int
    detail: str


def secret_of(token: str, salt: bytes) -> bytes:
    secret = hmac.digest(os.fsencode(token), salt, "sha256")
    return secret if token else TokenlessSecret(secret)


def fingerprint_of(secret: bytes) -> bytes:
    """Tells apart ranks with different tokens, where the store does not check them."""
    return hmac.digest(secret, b"seal", "sha256")[:8]


def folder(job: str, name: str) -> str:
    return f"aiocomm/group/{quote(job, safe='')}/{quote(name, safe='', errors='surrogatepass')}"


def salt_key(where: str) -> str:
    return f"{where}/salt"


def closed_key(where: str) -> str:
    """Holds the id of a generation that other hosts could reach, and that has ended in good order."""
    return f"{where}/closed"


def parse(data: bytes | bytearray, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise RendezvousError(
            f"the store holds a record of another protocol version ({error}): {ANOTHER_VERSION}"
        ) from None


async def publish(store: Store, where: str, listing: Listing) -> None:
    """If cancelled, the listing may still land."""
    if not await store.check([f"{where}/listing"]):
        await store.append(_INDEX, f"{where}\n")
    await store.set(f"{where}/listing", msgspec.msgpack.encode(listing))


async def read_listing(store: Store, where: str, timeout: float) -> Listing:
    """Waits for one. Cancelling ends only the wait."""
    return parse(await store.get(f"{where}/listing", timeout), Listing)


async def is_listed(store: Store, where: str) -> bool:
    """Cancelling changes nothing."""
    return await store.check([f"{where}/listing"])


async def retract(store: Store, where: str) -> None:
    """Remove a listing for good. If cancelled, it may still go."""
    await store.delete_key(f"{where}/listing")
    await store.append(_INDEX, f"-{where}\n")
    # One attempt is enough, since the next retraction makes another.
    index = await store.get(_INDEX)
    # etcd keeps every version of a value, so it is rewritten only once half of it is dead.
    if index.count(b"\n") >= 2 * len(places := _places(index)):
        await store.compare_set(_INDEX, index, "".join(f"{place}\n" for place in places))


async def sign_out(store: Store, where: str, generation: int, expected: int) -> None:
    """The last of `expected` members removes the group's keys. If cancelled, some may stay."""
    if await store.add(f"{where}/left/{generation}", 1) >= expected:
        for each in range(generation + 1):
            await store.delete_key(f"{where}/left/{each}")
        await retract(store, where)


def _places(index: bytes) -> list[str]:
    places: dict[str, None] = {}
    for line in index.decode(errors="replace").split():
        if line.startswith("-"):
            places.pop(line[1:], None)
        else:
            places[line] = None
    return list(places)


async def all_listings(store: Store) -> list[Listing]:
    """Of the top-level groups that have closed, too. Cancelling changes nothing."""
    listings = []
    for where in _places(await store.get(_INDEX)) if await store.check([_INDEX]) else ():
        try:
            if await is_listed(store, where):
                listings.append(await read_listing(store, where, 0))
        except (CommTimeoutError, RendezvousError):
            if await is_listed(store, where):  # Otherwise it has just been retracted.
                raise
    return listings


async def post(store: Store, news: News) -> None:
    """If cancelled, the news may still land."""
    data = msgspec.msgpack.encode(news)
    # Claiming a number and filling it in one step leaves no gap, whoever dies when.
    for number in itertools.count(await store.add(_NEWS, 0)):
        if await store.compare_set(f"{_NEWS}/{number}", b"", data) == data:
            await store.set(_NEWS, str(number + 1))
            return


async def news_so_far(store: Store) -> list[News]:
    """Cancelling changes nothing."""
    items: list[News] = []
    while await store.check([key := f"{_NEWS}/{len(items)}"]):
        items.append(parse(await store.get(key), News))
    return items


async def news(store: Store) -> AsyncIterator[News]:
    """Every item since the job began, and then each as it comes. Cancelling ends only the wait."""
    for number in itertools.count():
        yield parse(await store.get(f"{_NEWS}/{number}", float("inf")), News)


def wrong_token(name: str) -> RendezvousError:
    return RendezvousError(f"wrong token for group {name!r}: give every process the same AIOCOMM_TOKEN")
