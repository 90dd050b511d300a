"""The receiver's side of a message: matching by peer and tag, fetching, and withdrawing.

Messages of one peer and tag are fetched one at a time. So when a receive is withdrawn midway, its
message is still the next in line. One that has arrived whole is put back in line: it is fetched again
if the sender has not been told, and is copied out of the receive's arrays if it has.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import logging
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any

import msgspec
import numpy as np

from aiocomm._arrays import Bytes
from aiocomm._engine.events import EngineEvents
from aiocomm._engine.mailbox import Kind, Mailbox
from aiocomm._engine.sending import GO, OFFER
from aiocomm._engine.transport.link import Array, Receiver

_log = logging.getLogger("aiocomm")

#: Ranks close at slightly different moments, each with a listener still waiting. So a receive from
#: a rank that has left fails only this long after that.
_LINGER = 0.5
#: Once every peer has left, a receive from anyone waits this long for a message from this rank.
_OWN_MESSAGE = 0.002
#: How many queued messages are delivered in one turn of the loop.
_BURST = 64
#: A message that has been interrupted this often is fetched into memory of our own, so that it does arrive.
_INTERRUPTIONS_TO_BUFFER = 8


class Receive(msgspec.Struct, eq=False):
    peer: int | None
    digest: int
    target: Bytes
    #: Makes the target where the message decides its size, from the bytes on the host and for a backend.
    allocate: Callable[[int, int], Bytes] | None = None
    ticket: Any = None
    tag: int = 0
    number: int = 0
    offer: Offer | None = None
    #: Bytes written so far.
    got: int = 0
    awaits_backend: bool = False
    #: All the data is here, and its message has left the line.
    whole: bool = False
    over: bool = False


class Offer(msgspec.Struct, eq=False):
    peer: int
    number: int
    arrival: int
    tag: int
    digest: int
    host_bytes: int
    backend_bytes: int
    #: The data, if it is here ahead of a receive.
    payload: Array | None
    taken: bool = False
    interruptions: int = 0
    #: The sender has been told that it arrived, and has let go of it.
    acknowledged: bool = False


class Delivery(msgspec.Struct, eq=False):
    """The message of a finished receive, until its result is taken or it is given back."""

    receiving: Receiving
    offer: Offer
    #: Where its bytes on the host are.
    data: Bytes | None

    def keep(self) -> None:
        if self.data is not None:
            self.data = None
            if not self.offer.acknowledged:
                self.receiving.send_receipt(self.offer)

    def give_back(self) -> bool:
        if self.data is None or not self.receiving.put_back(self.offer, self.data):
            return False
        self.data = None
        return True


class Receiving:
    def __init__(self, mailbox: Mailbox, events: EngineEvents, world_size: int) -> None:
        self._mailbox = mailbox
        self._events = events
        self._others = world_size - 1
        self._numbers = itertools.count()
        self._offers: dict[int, dict[int, deque[Offer]]] = {}  # by tag, then peer
        self._waiting: dict[tuple[int | None, int], OrderedDict[int, Receive]] = {}
        self._fetching: dict[int, Receive] = {}
        self._unacknowledged: set[Offer] = set()
        mailbox.readers |= {
            Kind.OFFER: partial(self._on_offer, False),
            Kind.EAGER: partial(self._on_offer, True),
            Kind.DATA: self._on_data,
        }
        mailbox.correspondents.append(self)

    def start(self, receive: Receive, tag: int) -> None:
        receive.tag, receive.number = tag, next(self._numbers)
        self._mailbox.pending += 1
        self._waiting.setdefault((receive.peer, tag), OrderedDict())[receive.number] = receive
        if offers := self._offers.get(tag):
            for peer in sorted(offers, key=lambda peer: offers[peer][0].arrival):
                self._match(peer, tag)
        if self._mailbox.gone:
            self._give_up_later(receive)
        self._mailbox.wake(0.0)

    def withdraw(self, receive: Receive) -> None:
        """Stop writing its arrays, and keep its message for the next."""
        receive.over = True
        self._mailbox.pending -= 1
        if (offer := receive.offer) is None:
            self._stop_waiting(receive)
        elif receive.whole:
            self._mailbox.retract(offer.peer, Kind.DONE, offer.number)
            self._requeue(offer, None if offer.payload is None else _copy_of(receive.target))
        else:
            del self._fetching[receive.number]
            offer.taken = False
            offer.interruptions += 1
            self._mailbox.post(offer.peer, Kind.STOP, offer.number)
            if offer.interruptions >= _INTERRUPTIONS_TO_BUFFER and offer.backend_bytes < 0:
                self._buffer(offer)
            self._match(offer.peer, offer.tag)
        self._mailbox.wake_soon()

    def delivery_of(self, receive: Receive) -> Delivery:
        assert receive.offer is not None
        receive.offer.payload = None
        return Delivery(self, receive.offer, receive.target)

    def put_back(self, offer: Offer, data: Bytes) -> bool:
        """Put the message of a finished receive back in line, if it can still be had."""
        if self._mailbox.halted or (offer.acknowledged and offer.backend_bytes >= 0):
            return False
        try:
            payload = _copy_of(data) if offer.acknowledged else None
        except MemoryError:
            return False
        self._unacknowledged.discard(offer)
        self._requeue(offer, payload)
        return True

    def send_receipt(self, offer: Offer) -> None:
        if offer in self._unacknowledged:
            self._unacknowledged.remove(offer)
            offer.acknowledged = True
            self._mailbox.post(offer.peer, Kind.DONE, offer.number, then=lambda: None)  # closing waits for it
            self._mailbox.wake_soon()

    def backend_done(self, receive: Receive) -> None:
        receive.awaits_backend = False
        self._check_fetched(receive)
        self._mailbox.wake_soon()

    def has_offers_for(self, receive: Receive) -> bool:
        """Whether messages are in line that a waiting receive may get."""
        offers = self._offers.get(receive.tag, {})
        return bool(offers) if receive.peer is None else receive.peer in offers

    def peer_gone(self, peer: int) -> None:
        for receive in list(self._fetching.values()):
            if receive.offer is not None and receive.offer.peer == peer:
                if receive.ticket is not None:
                    return self._events.lost(receive.ticket, peer)
                self._stop_buffering(receive, receive.offer)
        for receive in [receive for queue in self._waiting.values() for receive in queue.values()]:
            self._give_up_later(receive)
        return None

    def missing_sender(self, receive: Receive) -> int | None:
        """The rank whose leaving means that nothing more can come for `receive`."""
        gone = self._mailbox.gone
        if receive.peer is None and gone and len(gone) >= self._others:
            return next(reversed(gone))
        return receive.peer if receive.peer in gone else None

    def _give_up_later(self, receive: Receive) -> None:
        if (peer := self.missing_sender(receive)) is None:
            return
        if (delay := self._mailbox.gone[peer] + _LINGER - monotonic()) > 0:
            self._mailbox.loop.call_later(delay, self._give_up, receive, peer)
        elif receive.peer is None:
            self._mailbox.loop.call_later(_OWN_MESSAGE, self._give_up, receive, peer)
        else:
            self._give_up(receive, peer)

    def _give_up(self, receive: Receive, peer: int) -> None:
        if not (receive.over or receive.offer or self._mailbox.halted or self.has_offers_for(receive)):
            self._events.lost(receive.ticket, peer)

    def forget(self) -> None:
        lines = [line for by_peer in self._offers.values() for line in by_peer.values()]
        if peers := [offer.peer for line in lines for offer in line if offer.acknowledged]:
            _log.warning(
                "messages from ranks %s were given back by cancelled receives and never received again, "
                "though their sends succeeded",
                peers,
            )
        self._offers.clear()
        self._waiting.clear()
        self._fetching.clear()
        self._unacknowledged.clear()

    def _on_offer(self, eager: bool, peer: int, number: int, link: Receiver, payload: Array) -> None:
        tag, digest, host_bytes, backend_bytes = OFFER.unpack_from(link.extra())
        arrival, ahead = next(self._numbers), payload if eager else None
        offer = Offer(peer, number, arrival, tag, digest, host_bytes, backend_bytes, ahead)
        receive = None if peer in self._offers.get(tag, ()) else self._take_receive(peer, tag)
        if receive is None or not eager:
            offer.payload = payload.copy() if eager else None
            self._offers.setdefault(tag, {}).setdefault(peer, deque()).append(offer)
        if receive is not None:
            self._fetch(offer, receive)
        link.release()

    def _take_receive(self, peer: int, tag: int) -> Receive | None:
        """The earliest receive that waits for this peer or for anyone. It waits no longer."""
        named, anyone = self._waiting.get((peer, tag)), self._waiting.get((None, tag))
        queue = anyone if not named or (anyone and next(iter(anyone)) < next(iter(named))) else named
        if not queue:
            return None
        _, receive = queue.popitem(False)
        if not queue:
            del self._waiting[receive.peer, tag]
        return receive

    def _match(self, peer: int, tag: int) -> None:
        for _ in range(_BURST):
            offers = self._offers[tag].get(peer) if tag in self._offers else None
            if not offers or (offer := offers[0]).taken or (receive := self._take_receive(peer, tag)) is None:
                return
            if offer.payload is not None:
                self._dequeue(offer)
            self._fetch(offer, receive)
        self._mailbox.loop.call_soon(self._match_more, peer, tag)

    def _match_more(self, peer: int, tag: int) -> None:
        self._match(peer, tag)
        self._mailbox.wake_soon()

    def _fetch(self, offer: Offer, receive: Receive) -> None:
        offer.taken, receive.offer = True, offer
        self._events.matched(receive.ticket, offer.peer)
        if offer.digest != receive.digest:
            return self._events.mismatched(receive.ticket, offer.peer)
        if receive.allocate is not None:
            try:
                receive.target = receive.allocate(offer.host_bytes, offer.backend_bytes)
            except Exception as error:
                return self._events.crashed(receive.ticket, error)
        if offer.payload is not None:
            receive.target[0 : offer.host_bytes] = offer.payload
            return self._acknowledge(receive, offer)
        self._ask_for(offer, receive)
        if offer.backend_bytes >= 0:
            receive.awaits_backend = True
            self._events.starting(receive.ticket)
        return None

    def _ask_for(self, offer: Offer, receive: Receive) -> None:
        self._fetching[receive.number] = receive
        self._mailbox.post(offer.peer, Kind.GO, offer.number, GO.pack(receive.number))

    def _buffer(self, offer: Offer) -> None:
        """Fetch it with a receive that has no ticket, and that nobody can cancel."""
        with contextlib.suppress(MemoryError):
            receive = Receive(offer.peer, offer.digest, np.empty(offer.host_bytes, np.uint8))
            receive.number, receive.offer, offer.taken = next(self._numbers), offer, True
            self._mailbox.pending += 1
            self._ask_for(offer, receive)

    def _stop_buffering(self, receive: Receive, offer: Offer) -> None:
        del self._fetching[receive.number]
        self._mailbox.pending -= 1
        offer.taken = False
        if receive.got == offer.host_bytes:
            offer.payload = receive.target[0 : receive.got]
        self._match(offer.peer, offer.tag)

    def _on_data(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        receive = self._fetching.get(number)
        if receive is None:  # withdrawn
            return link.release()
        start, end = receive.got, receive.got + len(payload)
        receive.target[start:end] = payload
        link.release()
        receive.got = end
        return self._check_fetched(receive)

    def _check_fetched(self, receive: Receive) -> None:
        offer = receive.offer
        if offer is None or receive.got < offer.host_bytes or receive.awaits_backend:
            return None
        if receive.ticket is None:
            return self._stop_buffering(receive, offer)
        del self._fetching[receive.number]
        self._dequeue(offer)
        self._acknowledge(receive, offer)
        return self._match(offer.peer, offer.tag)

    def _requeue(self, offer: Offer, payload: Array | None) -> None:
        offer.taken, offer.payload = False, payload
        line = self._offers.setdefault(offer.tag, {}).setdefault(offer.peer, deque())
        bisect.insort(line, offer, key=attrgetter("arrival"))
        # Not now: it would finish a receive that the caller is about to cancel too.
        self._mailbox.loop.call_soon(self._match_more, offer.peer, offer.tag)

    def _dequeue(self, offer: Offer) -> None:
        by_peer = self._offers[offer.tag]
        by_peer[offer.peer].remove(offer)
        if not by_peer[offer.peer]:
            del by_peer[offer.peer]
            if not by_peer:
                del self._offers[offer.tag]

    def _acknowledge(self, receive: Receive, offer: Offer) -> None:
        receive.whole = True
        if offer.acknowledged:
            self._finish(receive)
        elif offer.backend_bytes < 0:
            self._mailbox.post(offer.peer, Kind.DONE, offer.number, then=partial(self._told, receive, offer))
        else:
            # We could not copy a backend's part, so the sender keeps it until the waiting task has woken.
            self._unacknowledged.add(offer)
            self._finish(receive)
            self._mailbox.loop.call_soon(self.send_receipt, offer)

    def _told(self, receive: Receive, offer: Offer) -> None:
        offer.acknowledged = True
        self._finish(receive)

    def _finish(self, receive: Receive) -> None:
        if not receive.over:
            receive.over = True
            self._mailbox.pending -= 1
            self._mailbox.give_way()
            self._events.finished(receive.ticket)

    def _stop_waiting(self, receive: Receive) -> None:
        key = (receive.peer, receive.tag)
        del self._waiting[key][receive.number]
        if not self._waiting[key]:
            del self._waiting[key]


def _copy_of(data: Bytes) -> Array:
    copy, done = np.empty(data.nbytes, np.uint8), 0
    while done < len(copy):
        piece = data[done : len(copy)]
        copy[done : done + len(piece)] = piece
        done += len(piece)
    return copy
