"""Links within a host: a ring of slots in a memfd, and a Unix socket.

The sender creates the ring and passes it over the socket, so there is nothing to leak. After that
the socket carries only doorbells, other shared files, and the end of file that tells of a death.

The sender writes a slot and then its number; the receiver reads the number and then the slot. An
end that is about to sleep raises a flag and polls again, while the other publishes and then reads
the flag: each needs a full fence between its two steps.

A slot says in which place its payload is:

- The slot itself.
- A spare buffer. Writing where the peer has just read costs a second trip for every cache line, so
  spares travel: whoever reads one owns it, and writes its own next frame there. That makes
  exchanges a quarter faster.
- The sender's staging area, where one copy of a piece serves several peers.
- A `pg.empty` array, sent by reference. The receiver reads it in place, and then checks that the
  sender has not revoked it. No rank ever writes another's array.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import platform
import select
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiocomm._engine.transport.arena import WORTH_A_REFERENCE, Arena, SharedFile
from aiocomm._engine.transport.link import (
    HEADER,
    NOTHING,
    PIECE,
    Array,
    Link,
    LinkEnded,
    LinkUser,
    PayloadLayout,
    Receiver,
    Sender,
)
from aiocomm._errors import RendezvousError
from aiocomm._runtime import memfd
from aiocomm._runtime.descriptors import raise_descriptor_limit, with_room

#: Releasing a lock and taking it again is a full fence on these. Other processors use sockets.
SUPPORTED = platform.machine() in ("x86_64", "aarch64")
#: x86 keeps stores in order, and loads in order, by itself.
_WEAKLY_ORDERED = platform.machine() != "x86_64"

_SLOTS = 4
_SPARES = 2
_WORTH_A_SPARE = 8 << 10
_CACHED_LAYOUTS = 256

# Indexes of the ring's first 8-byte words. Each has a pair of cache lines to itself.
_RELEASED, _RECEIVER_ASLEEP, _SENDER_ASLEEP, _REVOKED = 0, 16, 32, 48
# A slot opens with one cache line: its number, the match bits, the payload's size and place, and the header.
_LINE = 64
_PAYLOADS = tuple(512 + slot * (PIECE + 2 * _LINE) + _LINE for slot in range(_SLOTS + _SPARES))
_AFTER_NUMBER = struct.Struct(f"qqq{HEADER}s")
_RING_SIZE = _PAYLOADS[-1] + PIECE
# Places count the sender's slots, the sender's spares and the receiver's spares, and then other files.
_STAGED = _SLOTS + 2 * _SPARES
_IN_ARRAY = _STAGED + 1
#: The header of a frame whose payload is in another file: its number among those passed, and the offset.
_REFERENCE = struct.Struct("qq")

_ONE_FILE, _PEEK = socket.CMSG_LEN(4), int(socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC)

_NO_RING = memoryview(bytes(8)).cast("q")
_NO_LINES = (_NO_RING,) * _SLOTS


def _refused(error: OSError) -> OSError:
    return OSError(
        f"shared memory worked when this rank joined, and is now refused ({error.strerror}): restrict the "
        "process before it joins, or set AIOCOMM_BACKEND=tcp"
    )


class Spares:
    """The travelling buffers of the two links between a pair of ranks."""

    def __init__(self) -> None:
        #: By place in a frame from the peer: its place in a frame to the peer, its file and offset.
        self.known: dict[int, tuple[int, mmap.mmap, int]] = {}
        #: Those that this rank owns, the warmest last.
        self.owned: list[tuple[int, mmap.mmap, int]] = []

    def add(self, ring: mmap.mmap, *, ours: bool) -> None:
        for senders in range(_SLOTS, _SLOTS + _SPARES):
            incoming, outgoing = (senders + _SPARES, senders) if ours else (senders, senders + _SPARES)
            self.known[incoming] = (outgoing, ring, _PAYLOADS[senders])
            if ours:
                self.owned.append(self.known[incoming])


class _StagingBuffer:
    """A copy of a piece, which several peers read."""

    def __init__(self, file: SharedFile, offset: int) -> None:
        self.file, self.offset = file, offset
        #: Each link that carried it, and how many of its frames must be released before it is free.
        self.readers: list[tuple[ShmSender, int]] = []


class _ShmLink(Link):
    _asleep: int

    def __init__(self, peer: int, user: LinkUser, spares: Spares, spins: int) -> None:
        """What is due is looked for `spins` times: that is quicker than a trip through the driver."""
        super().__init__(peer, user)
        self._spins = range(spins)
        self._spares = spares
        #: The whole ring, and the first line of each slot, as 8-byte words.
        self._words = _NO_RING
        self._lines: Sequence[memoryview] = _NO_LINES
        self._count = 0
        self._lock = threading.Lock()
        self._lock.acquire()

    def arm(self) -> None:
        if self._words is not _NO_RING:
            self._words[self._asleep] = 1
            self._fence()
        if self.sock is not None:
            self.user.watch(self.sock, select.EPOLLIN, self._on_readable)

    def disarm(self) -> None:
        if self._words is not _NO_RING:
            self._words[self._asleep] = 0
        if self.sock is not None:
            self.user.unwatch(self.sock)

    def close(self) -> None:
        super().close()
        self._words, self._lines = _NO_RING, _NO_LINES
        self._spares = Spares()

    def _attach(self, ring: mmap.mmap, *, ours: bool) -> None:
        self._spares.add(ring, ours=ours)
        self._lines = [memoryview(ring)[start - _LINE : start].cast("q") for start in _PAYLOADS[:_SLOTS]]
        self._words = memoryview(ring).cast("q")

    def _fence(self) -> None:
        self._lock.release()
        self._lock.acquire()

    def _ring_bell(self, flag: int) -> None:
        self._words[flag] = 0
        if self.sock is not None:
            with contextlib.suppress(OSError):  # a full socket wakes it too; a dead peer needs nothing
                self.sock.send(b"!", socket.MSG_NOSIGNAL)

    def _on_readable(self) -> None:
        try:
            self._read_socket()
            self.user.wake()
        except BaseException:  # a signal handler's: the doorbell has been read, and will not ring again
            self.user.wake()
            raise

    def _read_socket(self) -> None:
        assert self.sock is not None
        while not self.ended:
            try:
                # Reading would lose a file for which there is no descriptor, so it is taken by peeking.
                data, ancillary, flags, _ = self.sock.recvmsg(256, _ONE_FILE, _PEEK)
                if flags & socket.MSG_CTRUNC and raise_descriptor_limit():
                    continue
                if data:
                    self.sock.recv(len(data))
            except BlockingIOError:
                return
            except OSError:
                data, ancillary, flags = b"", [], 0
            self.ended = not data
            if flags & socket.MSG_CTRUNC:
                self._accept_file(None)
            for _, _, descriptor in ancillary:
                if descriptor:
                    self._accept_file(struct.unpack("i", descriptor)[0])

    def _accept_file(self, descriptor: int | None) -> None:
        raise ValueError(f"rank {self.peer} passed a file against the direction of its link")


class ShmSender(_ShmLink, Sender):
    _asleep = _SENDER_ASLEEP

    def __init__(self, peer: int, user: LinkUser, spares: Spares, spins: int, arena: Arena) -> None:
        super().__init__(peer, user, spares, spins)
        self._ring: Any = None
        self._arena = arena
        #: The files that the peer has been passed besides the ring, and their numbers there.
        self._passed: dict[SharedFile, int] = {}
        self._limit = 0  # `_count` may reach this before we look at the receiver's progress again
        self._last_reference = 0
        self._staging: list[_StagingBuffer] = []

    def connect(self, sock: socket.socket) -> None:
        super().connect(sock)
        with contextlib.ExitStack() as stack:
            try:
                descriptor = memfd.create("aiocomm-ring", _RING_SIZE)
                stack.callback(os.close, descriptor)
                self._ring = memfd.map_whole(descriptor)
            except OSError as error:
                raise _refused(error) from error
            self._attach(self._ring, ours=True)
            self.ended = not self._pass_file(descriptor)

    def put(self, data: Array, match_bits: int, header: bytes = b"", elsewhere: int = 0) -> bool:
        count = self._count
        if count == self._limit and not self._find_room():
            return False
        line, size = self._lines[place := count % _SLOTS], data.nbytes
        if elsewhere:
            place = elsewhere
        elif size >= _WORTH_A_SPARE and self._spares.owned:
            place, memory, start = self._spares.owned.pop()
            memory[start : start + size] = data  # type: ignore[call-overload]
        elif size:
            self._ring[(start := _PAYLOADS[place]) : start + size] = data
        _AFTER_NUMBER.pack_into(line, 8, match_bits, size, place, header)
        if _WEAKLY_ORDERED:
            self._fence()
        line[0] = self._count = count + 1
        self._lock.release()  # `_fence`, without the call
        self._lock.acquire()
        if self._words[_RECEIVER_ASLEEP]:
            self._ring_bell(_RECEIVER_ASLEEP)
        return True

    def put_by_reference(self, data: Array, match_bits: int, staged: _StagingBuffer | None = None) -> bool:
        if staged is not None and (reference := self._reference_to(staged.file, staged.offset)):
            if not self.put(data, match_bits, reference, _STAGED):
                return False
            staged.readers.append((self, self._count))
            return True
        location = self._arena.blocks and self._arena.locate(data)
        if not (location and (reference := self._reference_to(*location))):
            return self.put(data, match_bits)
        if not self.put(data, match_bits, reference, _IN_ARRAY):
            return False
        self._last_reference = self._count
        self.user.unflushed.add(self)
        return True

    def stage(self, data: Array) -> _StagingBuffer | None:
        if data.nbytes < WORTH_A_REFERENCE or (self._arena.blocks and self._arena.locate(data)):
            return None
        if not self._staging:
            # One more than a ring can refer to, so that one is free.
            try:
                file = SharedFile((_SLOTS + 1) * PIECE)
            except (OSError, RendezvousError):  # each peer gets a copy of its own instead
                return None
            self._staging = [_StagingBuffer(file, offset) for offset in range(0, len(file.memory), PIECE)]
        for buffer in self._staging:
            for sender, count in buffer.readers:
                if sender._words[_RELEASED] < count:
                    break
            else:
                if _WEAKLY_ORDERED:
                    self._fence()
                buffer.readers.clear()
                buffer.file.memory[buffer.offset : buffer.offset + data.nbytes] = data  # type: ignore[call-overload]
                return buffer
        return None

    def flush(self) -> bool:
        words, count = self._words, self._last_reference
        for _ in self._spins:
            if words[_RELEASED] >= count:
                break
        if words[_RELEASED] >= count:
            if _WEAKLY_ORDERED:
                self._fence()
            return True
        if self.ended:
            raise LinkEnded(self.peer)
        return False

    def revoke(self) -> None:
        if self._last_reference and self._words is not _NO_RING:
            self._words[_REVOKED] = 1
            self._fence()

    def close(self) -> None:
        super().close()
        self._ring = None
        self._passed.clear()
        self._staging.clear()

    def _reference_to(self, file: SharedFile, offset: int) -> bytes | None:
        """The header that points the peer there, unless it cannot be given the file now."""
        if file not in self._passed:
            if self.sock is None or not self._pass_file(file.descriptor):
                return None
            self._passed[file] = 1 + len(self._passed)
        return _REFERENCE.pack(self._passed[file], offset)

    def _find_room(self) -> bool:
        if self._words is not _NO_RING:
            self._limit = self._words[_RELEASED] + _SLOTS
            if _WEAKLY_ORDERED:
                self._fence()
            if self._limit > self._count:
                return True
        if self.ended:
            raise LinkEnded(self.peer)
        return False

    def _pass_file(self, descriptor: int) -> bool:
        assert self.sock is not None
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
        try:
            with_room(self.sock.sendmsg, [b"!"], [rights], socket.MSG_NOSIGNAL)
        except (ConnectionError, BlockingIOError):
            return False
        return True


class ShmReceiver(_ShmLink, Receiver):
    _asleep = _RECEIVER_ASLEEP

    def __init__(self, peer: int, user: LinkUser, spares: Spares, spins: int) -> None:
        super().__init__(peer, user, spares, spins)
        self._files: list[Array] = []  # the ring, then the others in the order in which they were passed
        #: By place: the whole buffer under None, and views of it by layout.
        self._views: list[dict[PayloadLayout | None, Array]] = [{} for _ in range(_STAGED)]
        self._headers: list[memoryview] = []
        self._place = 0  # of the bytes that await `release`
        self._trouble: Exception | None = None

    def take(self, layout: PayloadLayout | None = None) -> Array | None:
        line = self._lines[(count := self._count) % _SLOTS]
        if line[0] <= count:
            for _ in self._spins:
                if line[0] > count:
                    break
            else:
                return self._nothing_yet(layout)
        if _WEAKLY_ORDERED:
            self._fence()
        if line[1] != self.user.match_bits and not self.user.admits(self.peer, line[1]):
            return None
        self._count, place = count + 1, line[3]
        if layout is None:
            self._place = place
            if not (size := line[2]):
                return NOTHING
            if place >= _STAGED:
                return self._follow_reference(size)
        else:
            # Such frames are answered before the ring can fill, so nobody is asleep waiting for this.
            self._words[_RELEASED] = count
            if place >= _SLOTS:
                self._spares.owned.append(self._spares.known[place])
        view = self._views[place].get(layout)
        if view is None:
            view = self._new_view(place, layout)
        return view if layout else view[:size]

    def extra(self) -> memoryview:
        return self._headers[self._count % _SLOTS - 1]

    def release(self) -> None:
        words = self._words
        if _WEAKLY_ORDERED:
            self._fence()
        if (place := self._place) >= _SLOTS:
            if place < _STAGED:
                self._spares.owned.append(self._spares.known[place])
            elif place == _IN_ARRAY and words[_REVOKED]:
                raise LinkEnded(self.peer)
            self._place = 0
        words[_RELEASED] = self._count
        self._lock.release()
        self._lock.acquire()
        if words[_SENDER_ASLEEP]:
            self._ring_bell(_SENDER_ASLEEP)

    def notice_end(self) -> None:
        if self.sock is not None:
            self._read_socket()

    def close(self) -> None:
        super().close()
        self._files, self._views, self._headers = [], [], []

    def _nothing_yet(self, layout: PayloadLayout | None) -> Array | None:
        if self._words is _NO_RING and self._find_file(0):
            return self.take(layout)
        # `ended` is only ever set before a poll, so whatever the peer wrote has been seen.
        if self.ended:
            raise LinkEnded(self.peer)
        return None

    def _new_view(self, place: int, layout: PayloadLayout | None) -> Array:
        views = self._views[place]
        if len(views) == _CACHED_LAYOUTS:
            views.clear()
        memory: Any
        _, memory, start = self._spares.known.get(place) or (0, self._files[0], _PAYLOADS[place])
        shape, dtype = (layout.shape, layout.dtype) if layout else ((PIECE,), np.dtype(np.uint8))
        view = views[layout] = np.ndarray(shape, dtype, memory, start)
        return view

    def _follow_reference(self, size: int) -> Array:
        file, offset = _REFERENCE.unpack_from(self.extra())
        if len(self._files) <= file:
            self._find_file(file)
        payload: Array = self._files[file][offset : offset + size]
        return payload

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
            memory = memfd.map_whole(descriptor, mmap.ACCESS_WRITE if is_ring else mmap.ACCESS_READ)
        except (OSError, RendezvousError) as error:
            self._trouble = _refused(error) if isinstance(error, OSError) else error
            return
        finally:
            os.close(descriptor)
        self._files.append(np.frombuffer(memory, np.uint8))
        if is_ring:
            self._headers = [memoryview(memory)[start - HEADER : start] for start in _PAYLOADS[:_SLOTS]]
            self._attach(memory, ours=False)
            # We may have been armed before there was a flag to raise. A spare doorbell is harmless.
            self._words[_RECEIVER_ASLEEP] = 1
            self._fence()
