"""The receiver's side of a message: fetching it, and withdrawing.

A receive that is withdrawn midway leaves its message first in line. A message that has arrived whole
is put back in line: it is fetched again if the sender has not been told, and is copied out of the
receive's arrays if it has.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
from functools import partial
from time import monotonic

import msgspec
import numpy as np

from aiocomm._arrays import Bytes
from aiocomm._compat import is_held
from aiocomm._engine.op import EngineListener, Message, RecvOp, RecvState
from aiocomm._engine.p2p.engine import Frame, P2PEngine
from aiocomm._engine.p2p.matcher import Matcher
from aiocomm._engine.p2p.sending import CTS_HEADER, RTS_HEADER
from aiocomm._engine.transport.link import Array, Receiver

_log = logging.getLogger("aiocomm")

#: Ranks close at slightly different moments, each with a listener still waiting. So a receive from
#: a rank that has left fails only this long after that.
_LINGER = 0.5
#: Once every peer has left, a receive from anyone waits this long for a message from this rank.
OWN_MESSAGE = 0.002
#: How many queued messages are delivered in one turn.
_BURST = 64
#: A message that has been interrupted this often is fetched into memory of our own, so that it does arrive.
_INTERRUPTIONS_TO_BUFFER = 8

_, _POSTED, _FETCHING, _ACKNOWLEDGING, _OVER = RecvState


class ReceivedMessage(msgspec.Struct, eq=False):
    """The message of a finished receive, until its result is taken or it is given back. Any thread."""

    receiving: Receiving
    message: Message
    #: Where its bytes on the host are.
    data: Bytes | None

    def keep(self) -> None:
        if self.data is not None:
            self.data = None
            if not self.message.acknowledged:
                self.acknowledge()

    def acknowledge(self) -> None:
        self.receiving.send_receipt(self.message)

    def give_back(self) -> bool:
        if self.data is None or not self.receiving.put_back(self.message, self.data):
            return False
        self.data = None
        return True


class Receiving:
    def __init__(self, p2p: P2PEngine, listener: EngineListener, world_size: int) -> None:
        self.matcher = Matcher()
        self._p2p, self._reactor, self._listener = p2p, p2p.reactor, listener
        self._others = world_size - 1
        self._numbers = itertools.count()
        self._fetching: dict[int, RecvOp] = {}
        self._unacknowledged: set[Message] = set()
        self._has_requeued = False
        p2p.add_handler(self, {Frame.RTS: self._on_rts, Frame.DATA: self._on_data})

    @property
    def owes_receipts(self) -> bool:
        return bool(self._unacknowledged)

    def start(self, receive: RecvOp, tag: int) -> None:
        p2p, matcher = self._p2p, self.matcher
        receive.state, receive.tag, receive.number = receive.state.to(_POSTED), tag, next(self._numbers)
        p2p.pending += 1
        matcher.post(receive)
        if tag in matcher.lines:
            for peer in matcher.senders(tag) if receive.peer is None else (receive.peer,):
                self._match(peer, tag)
        if p2p.gone:
            self._give_up_later(receive)
        p2p.look()

    def withdraw(self, receive: RecvOp) -> None:
        """Stop writing its arrays, and keep its message for the next."""
        state, message = receive.state, receive.message
        receive.state = state.to(_OVER)
        self._p2p.pending -= 1
        if message is None:
            self.matcher.unpost(receive)
        elif state is _POSTED:  # they did not match, or its scope has failed
            message.taken = False
        elif state is _ACKNOWLEDGING:
            self._p2p.retract(message.peer, [Frame.ACK], [message.number])
            self._requeue(message, None if message.payload is None else _copy_of(receive.target))
        else:
            del self._fetching[receive.number]
            message.taken = False
            message.interruptions += 1
            self._p2p.post(message.peer, Frame.CANCEL, message.number)
            if message.interruptions >= _INTERRUPTIONS_TO_BUFFER and message.backend_bytes < 0:
                self._buffer(receive, message)
            self._match(message.peer, message.tag)
        self._p2p.wake_soon()

    def discard(self, tag: int, peer: int | None) -> None:
        """Drop the messages with this tag, from `peer` or from all, except those being received."""
        if tag not in self.matcher.lines:
            return
        for receive in [each for each in self._fetching.values() if each.entry is None]:
            if (message := receive.message) and message.tag == tag and peer in (None, message.peer):
                self._stop_buffering(receive, message)
        self._reactor.release(self.matcher.drop(tag, peer))

    def put_back(self, message: Message, data: Bytes) -> bool:
        """Put the message of a finished receive back in line, if it can still be had."""
        if is_held(self._reactor.lock):  # by whatever a signal handler has interrupted
            return False
        with self._reactor.lock:
            if self._p2p.halted or (message.acknowledged and message.backend_bytes >= 0):
                return False
            try:
                payload = _copy_of(data) if message.acknowledged else None
            except MemoryError:
                return False
            self._unacknowledged.discard(message)
            self._requeue(message, payload)
        return True

    def send_receipt(self, message: Message) -> None:
        with self._reactor.lock:
            if message in self._unacknowledged:
                self._unacknowledged.remove(message)
                message.acknowledged = True
                self._p2p.post(message.peer, Frame.ACK, message.number)
                self._p2p.wake_soon()

    def backend_done(self, receive: RecvOp) -> None:
        receive.awaits_backend = False
        self._check_fetched(receive)
        self._p2p.wake_soon()

    def missing_sender(self, receive: RecvOp) -> int | None:
        """The rank whose leaving means that nothing more can come for `receive`."""
        gone = self._p2p.gone
        if receive.peer is None and gone and len(gone) >= self._others:
            return next(reversed(gone))
        return receive.peer if receive.peer in gone else None

    def peer_gone(self, peer: int) -> None:
        for receive in list(self._fetching.values()):
            if receive.message is not None and receive.message.peer == peer:
                if receive.entry is not None:
                    return self._listener.lost(receive, peer)
                self._stop_buffering(receive, receive.message)
        if (delay := self._p2p.gone[peer] + _LINGER - monotonic()) > 0:
            self._reactor.call_later(delay, partial(self.peer_gone, peer))
            return None
        return self._p2p.for_each(self.matcher.receives(), self._give_up_later)

    def forget(self) -> None:
        given_back = self.matcher.messages() if self._has_requeued else ()
        if peers := [message.peer for message in given_back if message.acknowledged]:
            _log.warning(
                "messages from ranks %s were given back by cancelled receives and never received again, "
                "though their sends succeeded",
                peers,
            )
        self._reactor.release(self.matcher.clear())
        self._fetching.clear()
        self._unacknowledged.clear()

    def _give_up_later(self, receive: RecvOp) -> None:
        if (peer := self.missing_sender(receive)) is None:
            return
        delay = self._p2p.gone[peer] + _LINGER - monotonic()
        if delay > 0 or receive.peer is None:
            self._reactor.call_later(max(delay, OWN_MESSAGE), partial(self._give_up, receive, peer))
        else:
            self._give_up(receive, peer)

    def _give_up(self, receive: RecvOp, peer: int) -> None:
        if receive.state is _POSTED and not (self._p2p.halted or self.matcher.has_messages_for(receive)):
            self._listener.lost(receive, peer)

    def _on_rts(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        tag, digest, host_bytes, backend_bytes = RTS_HEADER.unpack_from(link.extra())
        matcher, ahead = self.matcher, payload if len(payload) == host_bytes and backend_bytes < 0 else None
        message = Message(peer, number, next(self._numbers), tag, digest, host_bytes, backend_bytes, ahead)
        is_first = tag not in matcher.lines or peer not in matcher.lines[tag]
        receive = matcher.take_receive(peer, tag) if is_first else None
        if receive is None or ahead is None:
            message.payload = None if ahead is None else ahead.copy()
            matcher.enqueue(message)
        if receive is not None:
            self._fetch(message, receive)
        link.release()

    def _match(self, peer: int, tag: int) -> None:
        for _ in range(_BURST):
            if (pair := self.matcher.match(peer, tag)) is None:
                return
            if pair[0].payload is not None:
                self.matcher.dequeue(pair[0])
            self._fetch(*pair)
        self._reactor.call_soon(partial(self._match_more, peer, tag))

    def _match_more(self, peer: int, tag: int) -> None:
        self._match(peer, tag)
        self._p2p.wake_soon()

    def _fetch(self, message: Message, receive: RecvOp) -> None:
        message.taken, receive.message = True, message
        if receive.peer is None:
            receive.entry.peer = message.peer
        if receive.scope is not None and receive.scope.failure is not None:
            return None  # it is about to be withdrawn
        if message.digest != receive.signature.digest:
            return self._listener.mismatched(receive)
        if receive.allocate is not None:
            try:
                receive.allocate(receive, message.host_bytes, message.backend_bytes)
            except Exception as error:
                return self._listener.crashed(receive, error)
        if message.payload is not None:
            receive.target[0 : message.host_bytes] = message.payload
            return self._acknowledge(receive, message)
        receive.entry.matched = monotonic()
        self._ask_for(message, receive)
        if message.backend_bytes >= 0:
            receive.awaits_backend = True
            self._listener.start_backend(receive, "message")
        return None

    def _ask_for(self, message: Message, receive: RecvOp) -> None:
        receive.state = receive.state.to(_FETCHING)
        self._fetching[receive.number] = receive
        self._p2p.post(message.peer, Frame.CTS, message.number, CTS_HEADER.pack(receive.number))

    def _buffer(self, withdrawn: RecvOp, message: Message) -> None:
        """Fetch it with a receive that was never issued, and so cannot be cancelled."""
        with contextlib.suppress(MemoryError):
            receive = RecvOp(withdrawn.signature, None, message.peer, np.empty(message.host_bytes, np.uint8))
            receive.number, receive.message, message.taken = next(self._numbers), message, True
            self._p2p.pending += 1
            self._ask_for(message, receive)

    def _stop_buffering(self, receive: RecvOp, message: Message) -> None:
        del self._fetching[receive.number]
        self._p2p.pending -= 1
        message.taken = False
        if receive.got == message.host_bytes:
            message.payload = receive.target[0 : receive.got]
        self._match(message.peer, message.tag)

    def _on_data(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        receive = self._fetching.get(number)
        if receive is None:  # withdrawn
            return link.release()
        start, end = receive.got, receive.got + len(payload)
        receive.target[start:end] = payload
        link.release()
        receive.got = end
        return self._check_fetched(receive)

    def _check_fetched(self, receive: RecvOp) -> None:
        message = receive.message
        if message is None or receive.got < message.host_bytes or receive.awaits_backend:
            return None
        if receive.entry is None:
            return self._stop_buffering(receive, message)
        del self._fetching[receive.number]
        self.matcher.dequeue(message)
        self._acknowledge(receive, message)
        return self._match(message.peer, message.tag)

    def _requeue(self, message: Message, payload: Array | None) -> None:
        message.taken, message.payload, self._has_requeued = False, payload, True
        self.matcher.enqueue(message)
        # Not now: it would finish a receive that the caller is about to cancel too.
        self._reactor.call_soon(partial(self._match_more, message.peer, message.tag))

    def _acknowledge(self, receive: RecvOp, message: Message) -> None:
        if message.backend_bytes >= 0:
            # We could not copy a backend's part, so the sender keeps it until the waiting task has woken.
            self._unacknowledged.add(message)
        elif message.acknowledged or self._p2p.post(message.peer, Frame.ACK, message.number):
            message.acknowledged = True
        else:
            receive.state = receive.state.to(_ACKNOWLEDGING)
            return self._p2p.once_sent(message.peer, partial(self._told, receive, message))
        return self._finish(receive, message)

    def _told(self, receive: RecvOp, message: Message) -> None:
        message.acknowledged = True
        self._finish(receive, message)

    def _finish(self, receive: RecvOp, message: Message) -> None:
        receive.state, message.payload = receive.state.to(_OVER), None
        receive.delivery = ReceivedMessage(self, message, receive.target)
        self._p2p.pending -= 1
        self._p2p.until = 0.0
        self._listener.finished(receive)


def _copy_of(data: Bytes) -> Array:
    copy, done = np.empty(data.nbytes, np.uint8), 0
    while done < len(copy):
        piece = data[done : len(copy)]
        copy[done : done + len(piece)] = piece
        done += len(piece)
    return copy
