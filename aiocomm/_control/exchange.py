"""Small questions and all-gathers among monitors, which need no rank's own event loop."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
from collections import deque
from collections.abc import Sequence

import msgspec

from aiocomm._control.mesh import Mesh, children, parent
from aiocomm._control.messages import LARGEST_MESSAGE, Question, Reply, Share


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
        if (len(value) + 8) * len(ranks) > LARGEST_MESSAGE - 64:
            raise ValueError(f"an exchange carries at most {LARGEST_MESSAGE} bytes for all ranks together")
        topic, index = topic_of(key, ranks), ranks.index(self._mesh.rank)
        below = [ranks[child] for child in children(index, len(ranks))]
        self._inside.append(topic)
        subtrees = [asyncio.ensure_future(self._receive(topic, peer)) for peer in below]
        try:
            values = [value, *itertools.chain.from_iterable(await asyncio.gather(*subtrees))]
            if index:
                self._mesh.send(ranks[parent(index)], Share(topic, values))
                values = await self._receive(topic, ranks[parent(index)])
            for peer in below:
                self._mesh.send(peer, Share(topic, values))
            return values
        finally:
            self._inside.remove(topic)
            for subtree in subtrees:
                subtree.cancel()

    async def is_inside(self, peer: int, topic: bytes) -> bool:
        """Whether the peer is in this all-gather now. One that is gone is not. Cancelling is harmless."""
        question = Question(next(self._serials), topic)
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

    def received(self, peer: int, message: Share | Question | Reply) -> None:
        if isinstance(message, Question):
            self._mesh.send(peer, Reply(message.serial, message.topic in self._inside))
        elif isinstance(message, Reply):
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
