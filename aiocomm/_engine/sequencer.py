"""Gives tagged collectives one order, whatever order each rank issued them in.

A tag climbs a binomial tree as whole subtrees issue it. The root then starts it, and since links
keep order, every rank hears of the starts in the root's order.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from aiocomm._engine.events import EngineEvents
from aiocomm._engine.mailbox import Kind, Mailbox
from aiocomm._engine.network import Placement
from aiocomm._engine.transport.link import Array, Receiver


class _Tag:
    def __init__(self) -> None:
        self.issued: deque[tuple[Any, Callable[[], None]]] = deque()
        #: How many of those the parent has heard of.
        self.announced = 0
        #: For each child, how many more times its subtree has issued the tag.
        self.ready: Counter[int] = Counter()


class Sequencer:
    def __init__(self, mailbox: Mailbox, placement: Placement, events: EngineEvents) -> None:
        topology = placement.topology
        self._parent, self._children = topology.tree(placement.rank, topology.ring[0])
        self._mailbox = mailbox
        self._events = events
        self._tags: dict[int, _Tag] = {}
        mailbox.readers |= {Kind.READY: self._on_ready, Kind.START: self._on_start}
        mailbox.correspondents.append(self)

    def submit(self, key: int, ticket: Any, start: Callable[[], None]) -> None:
        """Call `start` once every rank has submitted `key`, in the same order on all of them."""
        self._mailbox.pending += 1
        self._tags.setdefault(key, _Tag()).issued.append((ticket, start))
        self._announce(key)
        self._mailbox.wake_soon()
        for peer in self._mailbox.gone:
            self.peer_gone(peer)

    def peer_gone(self, peer: int) -> None:
        # A peer that had done its part in a collective would have seen it start here too.
        for tag in self._tags.values():
            if tag.issued:
                return self._events.lost(tag.issued[0][0], peer)
        return None

    def forget(self) -> None:
        self._tags.clear()

    def _announce(self, key: int) -> None:
        tag = self._tags[key]
        if len(tag.issued) == tag.announced or len(tag.ready) < len(self._children):
            return
        tag.ready -= Counter(self._children)
        tag.announced += 1
        if self._parent is None:
            self._start(key)
        else:
            self._mailbox.post(self._parent, Kind.READY, key)

    def _start(self, key: int) -> None:
        tag = self._tags[key]
        _, start = tag.issued.popleft()
        tag.announced -= 1
        self._mailbox.pending -= 1
        if not (tag.issued or tag.ready):
            del self._tags[key]
        for child in self._children:
            self._mailbox.post(child, Kind.START, key)
        self._mailbox.give_way()
        start()

    def _on_ready(self, child: int, key: int, link: Receiver, payload: Array) -> None:
        link.release()
        self._tags.setdefault(key, _Tag()).ready[child] += 1
        self._announce(key)

    def _on_start(self, parent: int, key: int, link: Receiver, payload: Array) -> None:
        link.release()
        self._start(key)
