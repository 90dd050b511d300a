"""What both ends of a link within a host share: a ring of slots in a memfd, and a Unix socket.

The sender creates the ring and passes it over the socket, so there is nothing to leak. After that
the socket carries only doorbells, the blocks that `pg.empty` arrays live in, and the end of file
that tells of a death.

The sender writes a slot and then its number; the receiver reads the number and then the slot. An
end that is about to sleep raises a flag and polls again, while the other publishes and then reads
the flag: each needs a full fence between its two steps.

Writing where the peer has just read costs a second trip for every cache line. So each ring has
spare buffers that travel: whoever reads one owns it, and writes its own next frame there. That
makes exchanges a quarter faster. A rank with no spare at hand uses the slot.

Part of a `pg.empty` array can be lent instead of copied: the receiver reads it in place, and then
checks that the sender has not revoked the loan. A whole array can be entrusted, which also lets the
receiver write it. The receiver names each piece before it writes, so that a sender that revokes
can wait for that piece, or swap its pages for private ones if the receiver is frozen.
"""

from __future__ import annotations

import contextlib
import mmap
import platform
import select
import socket
import struct
import threading

from aiocomm._engine.transport.link import PIECE, Link, LinkUser

#: Releasing a lock and taking it again is a full fence on these. Other processors use sockets.
SUPPORTED = platform.machine() in ("x86_64", "aarch64")
#: x86 keeps stores in order, and loads in order, by itself.
WEAKLY_ORDERED = platform.machine() != "x86_64"

SLOTS = 4
# Indexes of 8-byte words. Each has a pair of cache lines to itself.
RELEASED, RECEIVER_ASLEEP, SENDER_ASLEEP, REVOKED = 0, 16, 32, 48
WRITING = REVOKED + 1  # 1 + the offset of the piece that the receiver is writing, or 0
# A slot is its number, the stamp, the payload's size and place, the notes and room for the payload.
HEADER = 64
_SPARES = 2
STARTS = tuple(512 + slot * (PIECE + 2 * HEADER) for slot in range(SLOTS + _SPARES))
WORDS = tuple(start // 8 for start in STARTS)
RING_SIZE = STARTS[-1] + HEADER + PIECE
# Places count the sender's slots, the sender's spares, the receiver's spares, and then the two kinds of loan.
PLACE_BITS = 4
PLACE_MASK = (1 << PLACE_BITS) - 1
LENT = SLOTS + 2 * _SPARES
ENTRUSTED = LENT + 1
LOAN = struct.Struct("qq")  # which of the blocks passed so far, and the offset in it

NO_RING = memoryview(bytes(8)).cast("q")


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
            self.known[incoming] = (outgoing, ring, STARTS[senders] + HEADER)
            if ours:
                self.owned.append(self.known[incoming])


class ShmLink(Link):
    _asleep: int

    def __init__(self, peer: int, user: LinkUser, spares: Spares, spins: int) -> None:
        """What is due is looked for `spins` times: that is quicker than a trip through the driver."""
        super().__init__(peer, user)
        self._spins = range(spins)
        self._spares = spares
        self._words = NO_RING
        self._count = 0
        self._lock = threading.Lock()
        self._lock.acquire()

    def _fence(self) -> None:
        self._lock.release()
        self._lock.acquire()

    def _ring_bell(self, flag: int) -> None:
        self._words[flag] = 0
        if self.sock is not None:
            with contextlib.suppress(OSError):  # a full socket wakes it too; a dead peer needs nothing
                self.sock.send(b"!", socket.MSG_NOSIGNAL)

    def arm(self) -> None:
        if self._words is not NO_RING:
            self._words[self._asleep] = 1
            self._fence()
        if self.sock is not None:
            self.user.watch(self.sock, select.EPOLLIN, self._on_readable)

    def disarm(self) -> None:
        if self._words is not NO_RING:
            self._words[self._asleep] = 0
        if self.sock is not None:
            self.user.unwatch(self.sock)

    def close(self) -> None:
        super().close()
        self._words = NO_RING
        self._spares = Spares()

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
