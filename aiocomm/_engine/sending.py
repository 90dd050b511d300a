"""The sender's side of a message. It keeps its data until the receiver says that it has it."""

from __future__ import annotations

import itertools
import struct
from collections import defaultdict
from typing import Any

import msgspec

from aiocomm._arrays import Bytes
from aiocomm._engine.events import EngineEvents
from aiocomm._engine.mailbox import Kind, Mailbox
from aiocomm._engine.transport.link import PIECE, Array, Receiver

#: The notes of an offer: the tag's hash, the signature's digest, bytes on the host and for a backend.
OFFER = struct.Struct("<qqqq")
#: The notes of a GO: the number that the receiver wants on the data.
GO = struct.Struct("<q")

#: How much data may travel ahead of the receives, to each peer.
WINDOW = 1 << 20


class Send(msgspec.Struct, eq=False):
    peer: int
    digest: int
    data: Bytes
    #: -1 if no backend has a part in it.
    backend_bytes: int = -1
    ticket: Any = None
    ahead: int = 0


class Sending:
    def __init__(self, mailbox: Mailbox, events: EngineEvents) -> None:
        self._mailbox = mailbox
        self._events = events
        self._numbers = itertools.count()
        self._sends: dict[int, Send] = {}
        self._ahead: defaultdict[int, int] = defaultdict(int)
        mailbox.readers |= {Kind.GO: self._on_go, Kind.STOP: self._on_stop, Kind.DONE: self._on_done}
        mailbox.correspondents.append(self)

    def start(self, send: Send, tag: int) -> None:
        mailbox, peer, nbytes = self._mailbox, send.peer, send.data.nbytes
        if peer in mailbox.gone:
            return self._events.lost(send.ticket, peer)
        number = next(self._numbers)
        self._sends[number] = send
        mailbox.pending += 1
        notes = OFFER.pack(tag, send.digest, nbytes, send.backend_bytes)
        fits = nbytes <= PIECE and send.backend_bytes < 0 and self._ahead[peer] + nbytes <= WINDOW
        if fits and len(piece := send.data[0:nbytes]) == nbytes:
            send.ahead = nbytes
            self._ahead[peer] += nbytes
            mailbox.post(peer, Kind.EAGER, number, notes, piece)
        else:
            mailbox.post(peer, Kind.OFFER, number, notes)
        return mailbox.wake_soon()

    def peer_gone(self, peer: int) -> None:
        for send in self._sends.values():
            if send.peer == peer:
                return self._events.lost(send.ticket, peer)
        return None

    def forget(self) -> None:
        self._sends.clear()

    def _on_go(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        (fetch,) = GO.unpack_from(link.extra())
        link.release()
        send = self._sends[number]
        if send.data.nbytes:
            self._mailbox.stream(peer, number, fetch, send.data)
        if send.backend_bytes >= 0:
            self._events.starting(send.ticket)

    def _on_stop(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        link.release()
        self._mailbox.stop_stream(peer, number)

    def _on_done(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        link.release()
        send = self._sends.pop(number)
        self._mailbox.pending -= 1
        self._ahead[peer] -= send.ahead
        self._mailbox.give_way()
        self._events.finished(send.ticket)
