"""Links within a host: a ring of slots in a memfd, and a Unix socket beside it.

The sender creates the ring and passes it over the socket, so there is nothing to leak. After that
the socket carries only doorbells, the blocks that `pg.empty` arrays live in, and the end of file
that tells of a death.

The sender writes a slot and then its number; the receiver reads the number and then the slot. An
end that is about to sleep raises a flag and polls again, while the other publishes and then reads
the flag: each needs a full fence between its two steps.

Writing where the peer has just read costs a second trip for every cache line. So each ring has
spare buffers that travel: whoever reads one owns it, and writes its own next frame there. That
makes exchanges a quarter faster. A rank with no spare at hand uses the slot.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import platform
import socket
import struct
import threading
from typing import Any

import numpy as np

from aiocomm.backends.cpu.arena import WORTH_LENDING, Arena, Block
from aiocomm.backends.cpu.link import EXTRA, PIECE, Array, Form, Link, LinkEnded, LinkUser, Receiver, Sender

#: Releasing a lock and taking it again is a full fence on these. Other processors use sockets.
SUPPORTED = platform.machine() in ("x86_64", "aarch64")
#: x86 keeps stores in order, and loads in order, by itself.
_WEAKLY_ORDERED = platform.machine() != "x86_64"

SLOTS = 4
# Indexes of 8-byte words. Each has a pair of cache lines to itself.
_RELEASED, _RECEIVER_ASLEEP, _SENDER_ASLEEP, _REVOKED = 0, 16, 32, 48
# A slot is its number, the stamp, the payload's size and place, the notes and room for the payload.
_HEADER = 64
_SPARES = 2
_STARTS = tuple(512 + slot * (PIECE + 2 * _HEADER) for slot in range(SLOTS + _SPARES))
_WORDS = tuple(start // 8 for start in _STARTS)
_RING_SIZE = _STARTS[-1] + _HEADER + PIECE
# Places count the sender's slots, the sender's spares, the receiver's spares, and then "lent".
_PLACE_BITS = 4
_PLACE_MASK = (1 << _PLACE_BITS) - 1
_LENT = SLOTS + 2 * _SPARES
_WORTH_A_SPARE = 8 << 10
_LOAN = struct.Struct("qq")  # which of the blocks passed so far, and the offset in it

_NO_RING = memoryview(bytes(8)).cast("q")
_CACHED_FORMS = 256


class Spares:
    """The travelling buffers of the two links between a pair of ranks."""

    def __init__(self) -> None:
        #: By place in a frame from the peer: its place in a frame to the peer, its file and offset.
        self.known: dict[int, tuple[int, mmap.mmap, int]] = {}
        #: Those that this rank owns, the warmest last.
        self.owned: list[tuple[int, mmap.mmap, int]] = []

    def add(self, ring: mmap.mmap, *, ours: bool) -> None:
        for senders in range(SLOTS, SLOTS + _SPARES):
            incoming, outgoing = (senders + _SPARES, senders) if ours else (senders, senders + _SPARES)
            self.known[incoming] = (outgoing, ring, _STARTS[senders] + _HEADER)
            if ours:
                self.owned.append(self.known[incoming])


class _ShmLink(Link):
    _asleep: int

    def __init__(self, peer: int, user: LinkUser, spares: Spares) -> None:
        super().__init__(peer, user)
        self._spares = spares
        self._words = _NO_RING
        self._count = 0
        lock = threading.Lock()
        lock.acquire()
        self._unlock, self._lock = lock.release, lock.acquire

    def _fence(self) -> None:
        self._unlock()
        self._lock()

    def _ring_bell(self, flag: int) -> None:
        self._words[flag] = 0
        if self.sock is not None:
            with contextlib.suppress(OSError):  # a full socket wakes it too; a dead peer needs nothing
                self.sock.send(b"!", socket.MSG_NOSIGNAL)

    def arm(self) -> None:
        if self._words is not _NO_RING:
            self._words[self._asleep] = 1
            self._fence()
        if self.sock is not None:
            self.user.loop.add_reader(self.sock.fileno(), self._on_readable)

    def disarm(self) -> None:
        if self._words is not _NO_RING:
            self._words[self._asleep] = 0
        if self.sock is not None:
            self.user.loop.remove_reader(self.sock.fileno())

    def close(self) -> None:
        super().close()
        self._words = _NO_RING
        self._spares = Spares()

    def _on_readable(self) -> None:
        self._read_socket()
        self.user.wake()

    def _read_socket(self) -> None:
        assert self.sock is not None
        while not self.ended:
            try:
                data, ancillary, flags, _ = self.sock.recvmsg(
                    256, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return
            except OSError:
                data, ancillary, flags = b"", [], 0
            self.ended = not data
            if flags & socket.MSG_CTRUNC:
                self._accept_file(None)
            for _, _, descriptor in ancillary:
                self._accept_file(struct.unpack("i", descriptor)[0])

    def _accept_file(self, descriptor: int | None) -> None:
        raise ValueError(f"rank {self.peer} passed a file against the direction of its link")


class ShmSender(_ShmLink, Sender):
    _asleep = _SENDER_ASLEEP

    def __init__(self, peer: int, user: LinkUser, spares: Spares, arena: Arena) -> None:
        super().__init__(peer, user, spares)
        self._ring: Any = None
        self._arena = arena
        self._blocks: dict[Block, int] = {}
        self._limit = 0  # `_count` may reach this before we look at the receiver's progress again
        self._lent_until = 0

    def connect(self, sock: socket.socket) -> None:
        super().connect(sock)
        descriptor = os.memfd_create("aiocomm-ring")
        try:
            os.ftruncate(descriptor, _RING_SIZE)
            self._ring = mmap.mmap(descriptor, _RING_SIZE)
            self._words = memoryview(self._ring).cast("q")
            self._spares.add(self._ring, ours=True)
            self.ended = not self._pass_file(descriptor)
        finally:
            os.close(descriptor)

    def put(self, data: Array, stamp: int, extra: bytes = b"", lent: bool = False) -> bool:
        count, words = self._count, self._words
        if count == self._limit and not self._find_room():
            return False
        place, size = count % SLOTS, data.nbytes
        at = _WORDS[place]
        start = at * 8 + _HEADER
        if extra:
            self._ring[start - EXTRA : start - EXTRA + len(extra)] = extra
        if lent:
            place = _LENT
        elif size >= _WORTH_A_SPARE and self._spares.owned:
            place, memory, start = self._spares.owned.pop()
            memory[start : start + size] = data  # type: ignore[call-overload]
        else:
            self._ring[start : start + size] = data
        words[at + 1] = stamp
        words[at + 2] = size << _PLACE_BITS | place
        if _WEAKLY_ORDERED:
            self._fence()
        words[at] = self._count = count + 1
        self._unlock()  # `_fence`, without the call
        self._lock()
        if words[_RECEIVER_ASLEEP]:
            self._ring_bell(_RECEIVER_ASLEEP)
        return True

    def lend(self, data: Array, stamp: int) -> bool:
        if not self._arena.blocks or data.nbytes < WORTH_LENDING or self.sock is None:
            return self.put(data, stamp)
        place = self._arena.locate(data)
        if place is None:
            return self.put(data, stamp)
        block, offset = place
        if block not in self._blocks:
            if not self._pass_file(block.descriptor):
                return self.put(data, stamp)
            self._blocks[block] = len(self._blocks)
        if not self.put(data, stamp, _LOAN.pack(self._blocks[block], offset), True):
            return False
        self._lent_until = self._count
        self.user.owing.add(self)
        return True

    def flush(self) -> bool:
        return self._has_released(self._lent_until)

    def revoke(self) -> None:
        if self._lent_until and self._words is not _NO_RING:
            self._words[_REVOKED] = 1
            self._fence()

    def close(self) -> None:
        super().close()
        self._ring = None
        self._blocks.clear()

    def _find_room(self) -> bool:
        if not self._has_released(self._count - SLOTS + 1):
            return False
        self._limit = self._words[_RELEASED] + SLOTS
        if _WEAKLY_ORDERED:
            self._fence()
        return True

    def _has_released(self, count: int) -> bool:
        if self._words is not _NO_RING and self._words[_RELEASED] >= count:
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


class ShmReceiver(_ShmLink, Receiver):
    _asleep = _RECEIVER_ASLEEP

    def __init__(self, peer: int, user: LinkUser, spares: Spares, spins: int) -> None:
        super().__init__(peer, user, spares)
        self._spins = range(spins)
        self._files: list[Array] = []  # the ring, then the sender's blocks
        #: By place: the whole buffer under None, and views of it by form.
        self._views: list[dict[Form | None, Array]] = [{} for _ in range(_LENT)]
        self._place = 0  # of the bytes that await `release`
        self._trouble: OSError | None = None

    def take(self, form: Form | None = None) -> Array | None:
        count, words = self._count, self._words
        if words is _NO_RING:
            return self.take(form) if self._find_file(0) else self._nothing_yet()
        at = _WORDS[count % SLOTS]
        if words[at] <= count:
            if form is None:
                return self._nothing_yet()
            # Small frames are usually a microsecond away: less than a trip through the driver.
            for _ in self._spins:
                if words[at] > count:
                    break
            else:
                return self._nothing_yet()
        if _WEAKLY_ORDERED:
            self._fence()
        user = self.user
        if words[at + 1] != user.stamp and not user.admits(self.peer, words[at + 1]):
            return None
        self._count = count + 1
        where = words[at + 2]
        place = where & _PLACE_MASK
        if place == _LENT:
            return self._borrow(where >> _PLACE_BITS, form)
        if form is None:
            self._place = place
        else:
            # Such frames are answered before the ring can fill, so nobody is asleep waiting for this.
            words[_RELEASED] = count
            if place >= SLOTS:
                self._spares.owned.append(self._spares.known[place])
        view = self._views[place].get(form)
        if view is None:
            view = self._new_view(place, form)
        return view if form else view[: where >> _PLACE_BITS]

    def notice_end(self) -> None:
        if self.sock is not None:
            self._read_socket()

    def extra(self) -> memoryview:
        end = _STARTS[(self._count - 1) % SLOTS] + _HEADER
        return self._files[0].data[end - EXTRA : end]

    def release(self) -> None:
        words = self._words
        if _WEAKLY_ORDERED:
            self._fence()
        if self._place == _LENT:
            if words[_REVOKED]:
                raise LinkEnded(self.peer)
        elif self._place >= SLOTS:
            self._spares.owned.append(self._spares.known[self._place])
        self._place = 0
        words[_RELEASED] = self._count
        self._unlock()
        self._lock()
        if words[_SENDER_ASLEEP]:
            self._ring_bell(_SENDER_ASLEEP)

    def close(self) -> None:
        super().close()
        self._files, self._views = [], []

    def _nothing_yet(self) -> Array | None:
        # `ended` is only ever set before a poll, so whatever the peer wrote has been seen.
        if self.ended:
            raise LinkEnded(self.peer)
        return None

    def _new_view(self, place: int, form: Form | None) -> Array:
        views = self._views[place]
        if len(views) == _CACHED_FORMS:
            views.clear()
        memory: Any
        _, memory, start = self._spares.known.get(place) or (0, self._files[0], _STARTS[place] + _HEADER)
        shape, dtype = (form.shape, form.dtype) if form else ((PIECE,), np.dtype(np.uint8))
        view = views[form] = np.ndarray(shape, dtype, memory, start)
        return view

    def _borrow(self, size: int, form: Form | None) -> Array:
        self._place = _LENT
        block, offset = _LOAN.unpack_from(self.extra())
        self._find_file(1 + block)
        memory: Array = self._files[1 + block]
        return np.ndarray(form.shape, form.dtype, memory, offset) if form else memory[offset : offset + size]

    def _find_file(self, index: int) -> bool:
        if len(self._files) <= index and self.sock is not None:
            self._read_socket()
        if self._trouble is not None:
            raise self._trouble
        return len(self._files) > index

    def _accept_file(self, descriptor: int | None) -> None:
        if descriptor is None:
            self._trouble = OSError("too many open files to accept shared memory: raise `ulimit -n`")
            return
        is_ring = not self._files
        try:
            memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if is_ring else mmap.ACCESS_READ)
        except OSError as error:
            self._trouble = error
            return
        finally:
            os.close(descriptor)
        self._files.append(np.frombuffer(memory, np.uint8))
        if is_ring:
            self._spares.add(memory, ours=False)
            self._words = memoryview(memory).cast("q")
            # We may have been armed before there was a flag to raise. A spare doorbell is harmless.
            self._words[_RECEIVER_ASLEEP] = 1
            self._fence()
