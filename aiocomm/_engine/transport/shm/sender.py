"""The sending end of a link within a host."""

from __future__ import annotations

import mmap
import os
import socket
import struct
import time
from typing import Any

from aiocomm._engine.transport.arena import WORTH_LENDING, Arena, Block, Location
from aiocomm._engine.transport.link import EXTRA, PIECE, Array, LinkEnded, LinkUser, Sender
from aiocomm._engine.transport.shm.ring import (
    ENTRUSTED,
    HEADER,
    LENT,
    LOAN,
    NO_RING,
    PLACE_BITS,
    RECEIVER_ASLEEP,
    RELEASED,
    REVOKED,
    RING_SIZE,
    SENDER_ASLEEP,
    SLOTS,
    WEAKLY_ORDERED,
    WORDS,
    WRITING,
    ShmLink,
    Spares,
)
from aiocomm._runtime import memfd

_WORTH_A_SPARE = 8 << 10
#: A running peer writes a piece in a twentieth of this time.
_PATIENCE = 500e-6


class ShmSender(ShmLink, Sender):
    _asleep = SENDER_ASLEEP

    def __init__(self, peer: int, user: LinkUser, spares: Spares, spins: int, arena: Arena) -> None:
        super().__init__(peer, user, spares, spins)
        self._ring: Any = None
        self._arena = arena
        self._blocks: dict[Block, int] = {}
        self._limit = 0  # `_count` may reach this before we look at the receiver's progress again
        self._lent_until = 0
        self._entrusted: tuple[Location, int] | None = None  # the last array, and its size

    def connect(self, sock: socket.socket) -> None:
        super().connect(sock)
        descriptor = memfd.create("aiocomm-ring")
        try:
            os.ftruncate(descriptor, RING_SIZE)
            self._ring = mmap.mmap(descriptor, RING_SIZE)
            self._words = memoryview(self._ring).cast("q")
            self._spares.add(self._ring, ours=True)
            self.ended = not self._pass_file(descriptor)
        finally:
            os.close(descriptor)

    def put(self, data: Array, stamp: int, extra: bytes = b"", loan: int = 0) -> bool:
        count, words = self._count, self._words
        if count == self._limit and not self._find_room():
            return False
        place, size = count % SLOTS, data.nbytes
        at = WORDS[place]
        start = at * 8 + HEADER
        if extra:
            self._ring[start - EXTRA : start - EXTRA + len(extra)] = extra
        if loan:
            place = loan
        elif size >= _WORTH_A_SPARE and self._spares.owned:
            place, memory, start = self._spares.owned.pop()
            memory[start : start + size] = data  # type: ignore[call-overload]
        else:
            self._ring[start : start + size] = data
        words[at + 1] = stamp
        words[at + 2] = size << PLACE_BITS | place
        if WEAKLY_ORDERED:
            self._fence()
        words[at] = self._count = count + 1
        self._lock.release()  # `_fence`, without the call
        self._lock.acquire()
        if words[RECEIVER_ASLEEP]:
            self._ring_bell(RECEIVER_ASLEEP)
        return True

    def lend(self, data: Array, stamp: int) -> bool:
        if self._arena.blocks and (location := self._locate(data)):
            return self._put_loan(data, stamp, LENT, location)
        return self.put(data, stamp)

    def entrust(self, data: Array, stamp: int) -> bool:
        """Let the peer read and write `data` until `flush` succeeds, if that can be done right now."""
        location = self._locate(data)
        # Arrays that start on a page share none, so detaching a piece of one never hides a write to another.
        if location is None or location[1] % mmap.PAGESIZE:
            return False
        self._entrusted = (location, data.nbytes)
        return self._put_loan(data, stamp, ENTRUSTED, location)

    def flush(self) -> bool:
        words, count = self._words, self._lent_until
        for _ in self._spins:
            if words[RELEASED] >= count:
                break
        return self._has_released(count)

    def revoke(self) -> None:
        if self._lent_until and self._words is not NO_RING:
            self._words[REVOKED] = 1
            self._fence()
            self._stop_writer()

    def close(self) -> None:
        super().close()
        self._ring = None
        self._blocks.clear()
        self._entrusted = None

    def _locate(self, data: Array) -> Location | None:
        """Where the peer can find `data`, if it can."""
        if data.nbytes < WORTH_LENDING or self.sock is None:
            return None
        location = self._arena.locate(data)
        if location is not None and location[0] not in self._blocks:
            if not self._pass_file(location[0].descriptor):
                return None
            self._blocks[location[0]] = len(self._blocks)
        return location

    def _put_loan(self, data: Array, stamp: int, loan: int, location: Location) -> bool:
        block, offset = location
        if not self.put(data, stamp, LOAN.pack(self._blocks[block], offset), loan):
            return False
        self._lent_until = self._count
        self.user.owing.add(self)
        return True

    def _stop_writer(self) -> None:
        """Make sure that a piece which the peer began before the revocation cannot arrive later."""
        give_up = time.monotonic() + _PATIENCE
        while self._entrusted is not None and (writing := self._words[WRITING]):
            if time.monotonic() > give_up:
                self._read_socket()
                (block, offset), size = self._entrusted
                if not self.ended:  # the dead write nothing
                    block.detach(offset + writing - 1, offset + min(writing - 1 + PIECE, size))
                break
            os.sched_yield()
        self._entrusted = None

    def _find_room(self) -> bool:
        if not self._has_released(self._count - SLOTS + 1):
            return False
        self._limit = self._words[RELEASED] + SLOTS
        if WEAKLY_ORDERED:
            self._fence()
        return True

    def _has_released(self, count: int) -> bool:
        if self._words is not NO_RING and self._words[RELEASED] >= count:
            if WEAKLY_ORDERED:
                self._fence()
            return True
        if self.ended:
            raise LinkEnded(self.peer)
        return False

    def _pass_file(self, descriptor: int) -> bool:
        assert self.sock is not None
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
        try:
            self.sock.sendmsg([b"!"], [rights], socket.MSG_NOSIGNAL)
        except (ConnectionError, BlockingIOError):
            return False
        return True
