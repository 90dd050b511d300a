"""The sender's side of a message. It keeps its data until the receiver says that it has it."""

from __future__ import annotations

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable
from time import monotonic

from aiocomm._engine.op import EngineListener, SendOp
from aiocomm._engine.p2p.engine import Frame, P2PEngine
from aiocomm._engine.transport.link import NOTHING, PIECE, Array, Receiver

#: The header of an RTS: the tag's hash, the signature's digest, the bytes on the host and for a backend.
RTS_HEADER = struct.Struct("<qqqq")
#: The header of a CTS: the number that the receiver wants on the data.
CTS_HEADER = struct.Struct("<q")

#: How much data may travel ahead of the receives, to each peer.
WINDOW = 1 << 20


class Sending:
    def __init__(self, p2p: P2PEngine, listener: EngineListener) -> None:
        self._p2p, self._listener = p2p, listener
        self._numbers = itertools.count()
        self._sends: dict[int, SendOp] = {}
        self._eager_bytes: defaultdict[int, int] = defaultdict(int)
        p2p.add_handler(
            self, {Frame.CTS: self._on_cts, Frame.CANCEL: self._on_cancel, Frame.ACK: self._on_ack}
        )

    def start(self, send: SendOp, tag: int) -> None:
        p2p, peer, data = self._p2p, send.peer, send.data
        if peer in p2p.gone:
            return self._listener.lost(send, peer)
        send.number = number = next(self._numbers)
        self._sends[number] = send
        p2p.pending += 1
        nbytes, ahead = data.nbytes, NOTHING
        travelling = self._eager_bytes[peer] + nbytes
        fits = nbytes <= PIECE and travelling <= WINDOW and send.backend_bytes < 0
        if fits and len(piece := data[0:nbytes]) == nbytes:
            ahead, send.eager_bytes, self._eager_bytes[peer] = piece, nbytes, travelling
        header = RTS_HEADER.pack(tag, send.signature.digest, nbytes, send.backend_bytes)
        p2p.post(peer, Frame.RTS, number, header, ahead)
        return p2p.wake_soon()

    def has(self, send: SendOp) -> bool:
        """Whether it has been started, and has not been acknowledged."""
        return self._sends.get(send.number) is send

    def abandon(self, sends: Iterable[SendOp]) -> None:
        """Stop reading their arrays. What the receivers say of them from now on is ignored."""
        numbers: defaultdict[int, list[int]] = defaultdict(list)
        for send in filter(self.has, sends):
            numbers[send.peer].append(send.number)
            self._p2p.stop_stream(send.peer, send.number)
            self._remove(send)
        for peer, abandoned in numbers.items():
            self._p2p.retract(peer, [Frame.RTS], abandoned)

    def _remove(self, send: SendOp) -> None:
        del self._sends[send.number]
        self._p2p.pending -= 1
        self._eager_bytes[send.peer] -= send.eager_bytes

    def peer_gone(self, peer: int) -> None:
        for send in self._sends.values():
            if send.peer == peer:
                return self._listener.lost(send, peer)
        return None

    def forget(self) -> None:
        self._sends.clear()

    def _on_cts(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        (fetch,) = CTS_HEADER.unpack_from(link.extra())
        link.release()
        if (send := self._sends.get(number)) is None:
            return
        send.fetched, send.entry.matched = True, monotonic()
        if send.data.nbytes:
            self._p2p.stream(peer, number, fetch, send.data)
        if send.backend_bytes >= 0:
            self._listener.start_backend(send, "message")

    def _on_cancel(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        link.release()
        self._p2p.stop_stream(peer, number)

    def _on_ack(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        link.release()
        if (send := self._sends.get(number)) is not None:
            self._remove(send)
            self._p2p.until = 0.0
            self._listener.finished(send)
