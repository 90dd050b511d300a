"""Gives tagged collectives one order, whatever order each rank issued them in.

A tag climbs a binomial tree as whole subtrees issue it. The root then starts it, and since links
keep order, every rank hears of the starts in the root's order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from aiocomm._engine.network import Placement
from aiocomm._engine.op import EngineListener, Op
from aiocomm._engine.p2p.engine import Frame, P2PEngine
from aiocomm._engine.transport.link import Array, Receiver


class _Tag:
    __slots__ = ("announced", "issued", "ready")

    def __init__(self) -> None:
        self.issued: deque[tuple[Op, Callable[[], None]]] = deque()
        #: How many of those the parent has heard of.
        self.announced = 0
        #: For each child, how many more times its subtree has issued the tag.
        self.ready: dict[int, int] = {}


class Sequencer:
    def __init__(self, p2p: P2PEngine, placement: Placement, listener: EngineListener) -> None:
        topology = placement.topology
        self._parent, self._children = topology.tree(placement.rank, topology.ring[0])
        self._p2p = p2p
        self._listener = listener
        self._tags: dict[int, _Tag] = {}
        p2p.add_handler(self, {Frame.READY: self._on_ready, Frame.START: self._on_start})

    def submit(self, key: int, op: Op, start: Callable[[], None]) -> None:
        """Call `start` once every rank has submitted `key`, in the same order on all of them."""
        self._p2p.pending += 1
        (self._tags.get(key) or self._add(key)).issued.append((op, start))
        self._announce(key)
        self._p2p.wake_soon()
        for peer in self._p2p.gone:
            self.peer_gone(peer)

    def peer_gone(self, peer: int) -> None:
        # A peer that had done its part in a collective would have seen it start here too.
        for tag in self._tags.values():
            if tag.issued:
                return self._listener.lost(tag.issued[0][0], peer)
        return None

    def forget(self) -> None:
        tags, self._tags = list(self._tags.values()), {}
        self._p2p.reactor.release(tags)

    def _add(self, key: int) -> _Tag:
        tag = self._tags[key] = _Tag()
        return tag

    def _announce(self, key: int) -> None:
        tag = self._tags[key]
        if len(tag.issued) == tag.announced or len(tag.ready) < len(self._children):
            return
        tag.ready = {child: count - 1 for child, count in tag.ready.items() if count > 1}
        tag.announced += 1
        if self._parent is None:
            self._start(key)
        else:
            self._p2p.post(self._parent, Frame.READY, key)

    def _start(self, key: int) -> None:
        tag = self._tags[key]
        _, start = tag.issued.popleft()
        tag.announced -= 1
        self._p2p.pending -= 1
        if not (tag.issued or tag.ready):
            del self._tags[key]
        for child in self._children:
            self._p2p.post(child, Frame.START, key)
        self._p2p.until = 0.0
        start()

    def _on_ready(self, child: int, key: int, link: Receiver, payload: Array) -> None:
        link.release()
        ready = (self._tags.get(key) or self._add(key)).ready
        ready[child] = ready.get(child, 0) + 1
        self._announce(key)

    def _on_start(self, parent: int, key: int, link: Receiver, payload: Array) -> None:
        link.release()
        self._start(key)
