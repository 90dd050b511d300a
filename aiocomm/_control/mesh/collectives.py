"""A barrier and an all-gather over the control links, which need no rank's own event loop."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from aiocomm import _net as net
from aiocomm._control.mesh.endpoint import ControlLink
from aiocomm._control.mesh.links import Mesh, children, neighbours_below, parent
from aiocomm._control.messages import (
    GatherProbe,
    GatherProbeReply,
    GatherValues,
    Linked,
    Release,
    StoreAddress,
)
from aiocomm._errors import RendezvousError
from aiocomm._net.tasks import TaskSet


class StartupBarrier:
    """The barrier that opens a generation, and proves every member alive and linked.

    Word goes up a tree, and the release floods down. A rank passes the release on before it acts on it,
    so whatever it does next, even dying, reaches its neighbours as something that a formed group did.
    """

    def __init__(self, mesh: Mesh, other_dials: Callable[[], Awaitable[None]]) -> None:
        self.released: Release | None = None
        #: Done once released, or once the generation has broken.
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        #: What kept this rank from making its links, if trying again would not help.
        self.obstacle: RendezvousError | None = None
        self._mesh, self._other_dials = mesh, other_dials
        self._tasks = TaskSet()
        self._unheard = {mesh.rank, *children(mesh.rank, mesh.size)}
        self._stores: dict[int, StoreAddress] = {}
        for peer in neighbours_below(mesh.rank, mesh.size):
            # Two ranks that face each other across the ring need only one link.
            if mesh.size == 2 or peer - mesh.rank != mesh.size / 2:
                mesh.connect(peer)

    @property
    def store(self) -> StoreAddress | None:
        return None if self.released is None else self.released.store

    def arrive(self, store: StoreAddress | None) -> None:
        """The release carries the lowest rank's `store`."""
        self._tasks.start(self._arrive(store))

    def awaited(self) -> list[int]:
        """The ranks that this one has not heard from."""
        mesh = self._mesh
        unlinked = {peer for peer in neighbours_below(mesh.rank, mesh.size) if peer not in mesh.links}
        return sorted(unlinked | (self._unheard - mesh.links.keys() - {mesh.rank}))

    def catch_up(self, link: ControlLink) -> None:
        if self.released is not None:
            link.send(self.released)

    def received(self, link: ControlLink, message: Linked | Release) -> None:
        if isinstance(message, Linked):
            self._heard(link.peer, message.store)
        elif not self.settled.done():
            self._release(message)

    def give_up(self) -> None:
        if not self.settled.done():
            self.settled.set_result(None)

    def cancel(self) -> None:
        self._tasks.cancel()
        self.give_up()

    async def _arrive(self, store: StoreAddress | None) -> None:
        await self._mesh.dialled()
        await self._other_dials()
        self._heard(self._mesh.rank, store)

    def _heard(self, rank: int, store: StoreAddress | None) -> None:
        self._unheard.discard(rank)
        if store is not None:
            self._stores[rank] = store
        if not self._unheard and not self.settled.done():
            store = self._stores[min(self._stores)] if self._stores else None
            if self._mesh.rank:
                self._mesh.send(parent(self._mesh.rank), Linked(store))
            else:
                self._release(Release(store))

    def _release(self, release: Release) -> None:
        self._mesh.flood(release)
        self.released = release
        self.settled.set_result(None)


class PeerGoneError(ConnectionError):
    def __init__(self, peer: int) -> None:
        super().__init__(f"rank {peer} is gone")
        self.peer = peer


def topic_of(key: str, ranks: Sequence[int]) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode((key, list(ranks))), digest_size=16).digest()


class Exchange:
    """Values go up a binomial tree over the ranks and come down again: 2 log N steps."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._early: dict[tuple[bytes, int], deque[list[bytes]]] = {}
        self._expected: dict[tuple[bytes, int], deque[asyncio.Future[list[bytes]]]] = {}
        self._inside: list[bytes] = []
        self._serials = itertools.count()
        self._replies: dict[tuple[int, int], asyncio.Future[bool]] = {}
        self._gone: set[int] = set()

    async def all_gather(self, key: str, value: bytes, ranks: Sequence[int]) -> list[bytes]:
        """Each rank's value, in the order of `ranks`. If cancelled, `key` must not be used again."""
        if (len(value) + 8) * len(ranks) > net.LARGEST_FRAME - 64:
            raise ValueError(f"an exchange carries at most {net.LARGEST_FRAME} bytes for all ranks together")
        topic, index = topic_of(key, ranks), ranks.index(self._mesh.rank)
        below = [ranks[child] for child in children(index, len(ranks))]
        self._inside.append(topic)
        subtrees = [asyncio.ensure_future(self._receive(topic, peer)) for peer in below]
        try:
            values = [value, *itertools.chain.from_iterable(await asyncio.gather(*subtrees))]
            if index:
                self._mesh.send(ranks[parent(index)], GatherValues(topic, values))
                values = await self._receive(topic, ranks[parent(index)])
            for peer in below:
                self._mesh.send(peer, GatherValues(topic, values))
            return values
        finally:
            self._inside.remove(topic)
            for subtree in subtrees:
                subtree.cancel()

    async def is_inside(self, peer: int, topic: bytes) -> bool:
        """Whether the peer is in this all-gather now. One that is gone is not. Cancelling is harmless."""
        question = GatherProbe(next(self._serials), topic)
        if peer == self._mesh.rank:
            return topic in self._inside
        if peer in self._gone:
            return False
        reply: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._replies[question.serial, peer] = reply
        try:
            self._mesh.send(peer, question)
            return await reply
        finally:
            del self._replies[question.serial, peer]

    def received(self, peer: int, message: GatherValues | GatherProbe | GatherProbeReply) -> None:
        if isinstance(message, GatherProbe):
            self._mesh.send(peer, GatherProbeReply(message.serial, message.topic in self._inside))
        elif isinstance(message, GatherProbeReply):
            if (reply := self._replies.get((message.serial, peer))) and not reply.done():
                reply.set_result(message.yes)
        elif waiting := [f for f in self._expected.get((message.topic, peer), ()) if not f.done()]:
            waiting[0].set_result(message.values)
        else:
            self._early.setdefault((message.topic, peer), deque()).append(message.values)

    def peer_gone(self, peer: int) -> None:
        """Call it once everything that the peer sent has been received."""
        self._gone.add(peer)
        for (_, asked), reply in self._replies.items():
            if asked == peer and not reply.done():
                reply.set_result(False)
        for (_, sender), waiting in self._expected.items():
            for future in waiting:
                if sender == peer and not future.done():
                    future.set_exception(PeerGoneError(peer))

    async def _receive(self, topic: bytes, peer: int) -> list[bytes]:
        key = (topic, peer)
        if early := self._early.get(key):
            if len(early) == 1:
                del self._early[key]
            return early.popleft()
        if peer in self._gone:
            raise PeerGoneError(peer)
        future: asyncio.Future[list[bytes]] = asyncio.get_running_loop().create_future()
        self._expected.setdefault(key, deque()).append(future)
        try:
            return await future
        finally:
            self._expected[key].remove(future)
            if not self._expected[key]:
                del self._expected[key]
