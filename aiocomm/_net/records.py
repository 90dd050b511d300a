"""Records: what a TCP connection carries once its handshake is over.

    sealed(body's size, metadata)  sealed(body)

The head has a tag of its own, so a changed size is found before anything waits for that many bytes. An
empty body is left out. To seal is to encrypt and authenticate or, on a trusted network, to add a checksum.

Lost bytes show when the next ones arrive. Those may be few or none, so soon after a record a sender sends
a *trailer*: a head, and then a marker in the clear. A reader that finds the marker while it waits for the
rest of a record knows that the rest is lost. Forging a marker could only cause that error.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol, Self

import xxhash

from aiocomm._net.noise import TAG_SIZE, Buffer, CipherState, TagError, derive_key
from aiocomm._net.sockets import Address

#: A trailer follows a record within this time, whatever else is sent meanwhile.
TRAILER_SECONDS = 0.25
#: An idle sender repeats it after each of these multiples of that, in case it was lost too.
_REPEATS = (4, 16)
MOST_TRAILERS = 1 + len(_REPEATS)
_TRAILER = 0xFFFFFFFF
_MARKER_SIZE = 16
_READ_AHEAD = 16 << 10


class ProtocolError(Exception):
    """The bytes are not the protocol. The connection cannot go on."""


class CorruptionError(ProtocolError):
    """What arrived is not what the other end sent."""


class Checksums:
    """Stands in for a CipherState on a trusted network. It stops accidents, and not attackers."""

    def __init__(self, key: bytes) -> None:
        self._seed = int.from_bytes(derive_key(key, b"checksums")[:7])

    def seal(self, data: Buffer, scratch: memoryview | None = None) -> list[Buffer]:
        self._seed += 1
        return [data, xxhash.xxh3_128_digest(data, self._seed)]

    def open(self, sealed: memoryview, scratch: memoryview | None = None) -> Buffer:
        self._seed += 1
        data = sealed[:-TAG_SIZE]
        if xxhash.xxh3_128_digest(data, self._seed) != sealed[-TAG_SIZE:]:
            raise TagError
        return data


class Direction(NamedTuple):
    """It holds the count of messages, so however many writers or readers use it, no nonce repeats."""

    cipher: CipherState | Checksums
    marker: bytes


class Session(NamedTuple):
    """What a handshake gives each end."""

    sending: Direction
    receiving: Direction
    encrypted: bool

    @classmethod
    def from_keys(cls, sending: bytes, receiving: bytes, *, encrypted: bool) -> Self:
        def direction(key: bytes) -> Direction:
            cipher = CipherState(key) if encrypted else Checksums(key)
            return Direction(cipher, derive_key(key, b"marker")[:_MARKER_SIZE])

        return cls(direction(sending), direction(receiving), encrypted)


class SealedSocket(socket.socket):
    """A non-blocking socket with its session. Its own methods seal nothing: use records over it."""

    def __init__(self, sock: socket.socket, session: Session, after_damage: bool = False) -> None:
        """Takes over the descriptor of `sock`."""
        super().__init__(sock.family, sock.type, sock.proto, sock.detach())
        self.setblocking(False)
        self.session = session
        #: The dialler says that it replaces one whose handshake was damaged on the way.
        self.after_damage = after_damage


def peer_name(sock: socket.socket) -> str:
    """The other end's address, for a message."""
    try:
        return "this host" if sock.family == socket.AF_UNIX else str(Address(*sock.getpeername()[:2]))
    except OSError:
        return "a peer that has gone"


def _head(meta_size: int) -> struct.Struct:
    return struct.Struct(f"<I{meta_size}s")


class RecordWriter:
    def __init__(self, session: Session, meta_size: int = 0) -> None:
        cipher, self._marker = session.sending
        self._seal, self._pack = cipher.seal, _head(meta_size).pack

    def seal(self, body: Buffer, meta: bytes = b"", scratch: memoryview | None = None) -> list[Buffer]:
        """The record, in parts that may be views of `body`, or of `scratch`, which has room for a tag too."""
        head = self._seal(self._pack(len(body), meta))
        return head + self._seal(body, scratch) if body else head

    def trailer(self) -> bytes:
        return b"".join([*self._seal(self._pack(_TRAILER, b"")), self._marker])


class _Cancellable(Protocol):
    def cancel(self) -> object: ...


class TrailerClock:
    """Calls `trail` when trailers are due. That gives False if it cannot send one yet."""

    def __init__(
        self, call_later: Callable[[float, Callable[[], None]], _Cancellable], trail: Callable[[], bool]
    ) -> None:
        self._call_later, self._trail = call_later, trail
        self._timer: _Cancellable | None = None
        self._trailers = 0

    def sent(self) -> None:
        """A record has been sealed."""
        if self._trailers or self._timer is None:
            self.stop()
            self._timer, self._trailers = self._call_later(TRAILER_SECONDS, self._look), 0

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _look(self) -> None:
        periods = 1
        if self._trail():
            self._trailers += 1
            if self._trailers == MOST_TRAILERS:
                return
            periods = _REPEATS[self._trailers - 1]
        if self._timer is not None:  # or `trail` has found the connection dead, and stopped us
            self._timer = self._call_later(periods * TRAILER_SECONDS, self._look)


class RecordReader:
    """Call `open` until it gives None, and then `fill`. Bodies may have up to `limit` bytes."""

    def __init__(self, session: Session, limit: int, meta_size: int = 0) -> None:
        #: The metadata of the record last opened.
        self.meta = b""
        #: If not, a body stays in this reader's buffer.
        self.encrypted = session.encrypted
        cipher, self._marker = session.receiving
        self._open, self._head, self._limit = cipher.open, _head(meta_size), limit
        self._head_size = self._head.size + TAG_SIZE
        self._buffer = memoryview(b"")
        self._start = self._end = 0
        #: The size in the head last opened, until its body has been opened too.
        self._size: int | None = None
        self._failure = ""

    @property
    def cut_short(self) -> bool:
        """Whether part of a record has come, and not the rest."""
        return self._end > self._start or self._size is not None

    def fill(self, sock: socket.socket) -> int:
        """Read once, as `recv_into` does. Bodies opened before may be overwritten."""
        if self._start == self._end and self._size is None and self._buffer:  # as while polling
            self._start = self._end = 0
            self._end = count = sock.recv_into(self._buffer[:_READ_AHEAD])
            return count
        kept = self._buffer[self._start : self._end]
        if self._size is None or self._size == _TRAILER:
            wanted = len(kept) + _READ_AHEAD
        else:
            wanted = max(len(kept), self._size + TAG_SIZE) + self._head_size
        if wanted > len(self._buffer):
            self._buffer = memoryview(bytearray(wanted + self._head_size))
            self._buffer[: len(kept)] = kept
        elif self._start:
            self._buffer[: len(kept)] = kept
        self._start, self._end = 0, len(kept)
        count = sock.recv_into(self._buffer[self._end : wanted])
        self._end += count
        return count

    def open(self, scratch: memoryview | None = None) -> Buffer | None:
        """The next body, once it is whole and checked. It may be put in `scratch`. Raises ProtocolError."""
        if self._failure:
            raise CorruptionError(self._failure)
        try:
            while True:
                start, size = self._start, self._size
                if size is None:
                    if self._end - start < self._head_size:
                        return None
                    self._start = start = start + self._head_size
                    size, self.meta = self._head.unpack(
                        self._open(self._buffer[start - self._head_size : start])
                    )
                    if not size:
                        return b""
                    if self._limit < size != _TRAILER:
                        self._fail(f"a record of {size} bytes is over the limit of {self._limit}")
                    self._size = size
                end = start + (_MARKER_SIZE if size == _TRAILER else size + TAG_SIZE)
                if end > self._end:
                    if self._buffer[max(start, self._end - _MARKER_SIZE) : self._end] == self._marker:
                        self._fail("bytes were lost on the way")
                    return None
                self._start, self._size = end, None
                if size != _TRAILER:
                    if scratch is not None and size > len(scratch):
                        self._fail(f"a record of {size} bytes is over the limit of {len(scratch)}")
                    return self._open(self._buffer[start:end], scratch)
                if self._buffer[start:end] != self._marker:
                    raise TagError
        except TagError:
            self._fail("bytes were changed, lost, repeated or reordered on the way")

    def _fail(self, reason: str) -> NoReturn:
        self._failure = reason
        raise CorruptionError(reason) from None
