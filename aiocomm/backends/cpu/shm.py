"""Links within a host: a ring of slots in a memfd, and a Unix socket beside it.

The sender creates the ring and passes it over the socket, so there is nothing to leak. After that
the socket carries only doorbells, the blocks that `pg.empty` arrays live in, and the end of file
that tells of a death.

The sender writes a slot and then its number; the receiver reads the number and then the slot. An
end that is about to sleep raises a flag and polls again, while the other publishes and then reads
the flag: each needs a full fence between its two steps.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import platform
import socket
import struct
import threading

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
# A slot is its number, the stamp, the payload's size (negative if lent), the notes and the payload.
_HEADER = 64
_STARTS = tuple(512 + slot * (PIECE + 2 * _HEADER) for slot in range(SLOTS))
_WORDS = tuple(start // 8 for start in _STARTS)
_RING_SIZE = _STARTS[-1] + _HEADER + PIECE
_LOAN = struct.Struct("qq")  # which of the blocks passed so far, and the offset in it

_NO_RING = memoryview(bytes(8)).cast("q")
_CACHED_FORMS = 256


class _ShmLink(Link):
    _asleep: int

    def __init__(self, peer: int, user: LinkUser) -> None:
        super().__init__(peer, user)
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

    def __init__(self, peer: int, user: LinkUser, arena: Arena) -> None:
        super().__init__(peer, user)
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
            self.ended = not self._pass_file(descriptor)
        finally:
            os.close(descriptor)

    def put(self, data: Array, stamp: int, extra: bytes = b"", lent: bool = False) -> bool:
        count, words = self._count, self._words
        if count == self._limit and not self._find_room():
            return False
        at, size = _WORDS[count % SLOTS], data.nbytes
        start = at * 8 + _HEADER
        if lent:
            size = -size
        else:
            self._ring[start : start + size] = data  # type: ignore[call-overload]
        if extra:
            self._ring[start - EXTRA : start - EXTRA + len(extra)] = extra
        words[at + 1] = stamp
        words[at + 2] = size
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
        self._words = _NO_RING
        self._blocks.clear()
        vars(self).pop("_ring", None)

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

    def __init__(self, peer: int, user: LinkUser, spins: int) -> None:
        super().__init__(peer, user)
        self._spins = range(spins)
        self._files: list[Array] = []  # the ring, then the sender's blocks
        self._payloads: list[Array] = []
        self._views: list[dict[Form, Array]] = [{} for _ in range(SLOTS)]
        self._borrowed = False
        self._trouble: OSError | None = None

    def take(self, form: Form | None = None) -> Array | None:
        count, words = self._count, self._words
        if words is _NO_RING:
            return self.take(form) if self._find_file(0) else self._nothing_yet()
        slot = count % SLOTS
        at = _WORDS[slot]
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
        if form is None:
            size = words[at + 2]
            return self._payloads[slot][:size] if size >= 0 else self._borrow(-size)
        # Such frames are answered before the ring can fill, so nobody is asleep waiting for this.
        words[_RELEASED] = count
        try:
            return self._views[slot][form]
        except KeyError:
            return self._new_view(slot, form)

    def extra(self) -> memoryview:
        end = _STARTS[(self._count - 1) % SLOTS] + _HEADER
        return self._files[0].data[end - EXTRA : end]

    def release(self) -> None:
        words = self._words
        if _WEAKLY_ORDERED:
            self._fence()
        if self._borrowed:
            self._borrowed = False
            if words[_REVOKED]:
                raise LinkEnded(self.peer)
        words[_RELEASED] = self._count
        self._unlock()
        self._lock()
        if words[_SENDER_ASLEEP]:
            self._ring_bell(_SENDER_ASLEEP)

    def close(self) -> None:
        super().close()
        self._words = _NO_RING
        self._files, self._payloads, self._views = [], [], []

    def _nothing_yet(self) -> Array | None:
        # `ended` is only ever set before a poll, so whatever the peer wrote has been seen.
        if self.ended:
            raise LinkEnded(self.peer)
        return None

    def _new_view(self, slot: int, form: Form) -> Array:
        views = self._views[slot]
        if len(views) == _CACHED_FORMS:
            views.clear()
        view = views[form] = np.ndarray(form.shape, form.dtype, self._payloads[slot])
        return view

    def _borrow(self, size: int) -> Array:
        block, offset = _LOAN.unpack_from(self.extra())
        self._find_file(1 + block)
        self._borrowed = True
        memory: Array = self._files[1 + block]
        return memory[offset : offset + size]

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
            self._payloads = [self._files[0][start + _HEADER :][:PIECE] for start in _STARTS]
            self._words = memoryview(memory).cast("q")
            # We may have been armed before there was a flag to raise. A spare doorbell is harmless.
            self._words[_RECEIVER_ASLEEP] = 1
            self._fence()
