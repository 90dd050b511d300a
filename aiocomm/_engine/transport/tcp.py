"""Links between hosts: each frame is a sealed record on a non-blocking socket."""

from __future__ import annotations

import select
import socket
import struct

import numpy as np

from aiocomm import _net as net
from aiocomm._engine.transport.link import (
    HEADER,
    NOTHING,
    PIECE,
    Array,
    LinkEnded,
    LinkUser,
    PayloadLayout,
    Receiver,
    Sender,
)

_META = struct.Struct(f"<q{HEADER}s4x")  # match bits, header
#: A shorter body may lie anywhere in a reader's buffer, so it is copied to where it is aligned.
_IN_PLACE = 32 << 10


class LinkCorrupt(Exception):
    """What came from the peer is not what it sent."""

    def __init__(self, peer: int, detail: str) -> None:
        super().__init__(f"the link from rank {peer} is corrupt: {detail}")
        self.peer, self.detail = peer, detail


def _session(sock: socket.socket) -> net.Session:
    if isinstance(sock, net.SealedSocket):
        return sock.session
    assert sock.family == socket.AF_UNIX, "only a rank's link to itself has no handshake"
    return net.Session.from_keys(b"", b"", encrypted=False)


class TcpSender(Sender):
    _writer: net.RecordWriter

    def __init__(self, peer: int, user: LinkUser) -> None:
        super().__init__(peer, user)
        self._unsent = net.Outbox()
        self._sealed = np.empty(PIECE + net.TAG_SIZE, np.uint8).data

    def connect(self, sock: socket.socket) -> None:
        super().connect(sock)
        self._encrypted = (session := _session(sock)).encrypted
        self._writer = net.RecordWriter(session, _META.size)

    def put(self, data: Array, match_bits: int, header: bytes = b"") -> bool:
        if not self.flush() or self.sock is None:
            return False
        body = data.reshape(-1).view(np.uint8).data
        unsent = self._unsent
        unsent.add(self._writer.seal(body, _META.pack(match_bits, header), self._sealed))
        if not self.flush():
            if not self._encrypted:  # a copy frees the caller to change its array at once
                unsent.add([b"".join(unsent.take(unsent.size))])
            self.user.owing.add(self)
        return True

    def flush(self) -> bool:
        if self.ended:
            raise LinkEnded(self.peer)
        if self._unsent.size and self.sock is not None:
            try:
                self._unsent.send(self.sock)
            except OSError:
                self._unsent.clear()
                raise LinkEnded(self.peer) from None
        return not self._unsent.size

    def close(self) -> None:
        super().close()
        self._unsent.clear()
        self._sealed = NOTHING.data

    def arm(self) -> None:
        if self.sock is not None:
            self.user.watch(self.sock, select.EPOLLOUT, self.user.wake)

    def disarm(self) -> None:
        if self.sock is not None:
            self.user.unwatch(self.sock)


class TcpReceiver(Receiver):
    def __init__(self, peer: int, user: LinkUser) -> None:
        super().__init__(peer, user)
        self._reader: net.RecordReader | None = None
        self._buffer: Array = np.empty(PIECE, np.uint8)
        self._payload: Array | None = None  # of a frame that is whole, and not yet taken
        self._match_bits, self._header = 0, b""

    def connect(self, sock: socket.socket) -> None:
        super().connect(sock)
        self._encrypted = (session := _session(sock)).encrypted
        self._reader = net.RecordReader(session, PIECE, _META.size)

    def take(self, layout: PayloadLayout | None = None) -> Array | None:
        payload = self._payload = self._read() if self._payload is None else self._payload
        if payload is None:
            return None
        if self._match_bits != self.user.stamp and not self.user.admits(self.peer, self._match_bits):
            return None
        self._payload = None
        return payload if layout is None else payload.view(layout.dtype).reshape(layout.shape)

    def extra(self) -> memoryview:
        return memoryview(self._header)

    def close(self) -> None:
        # A closed link is part of a cycle, and the collector does not weigh what a cycle holds.
        super().close()
        self._buffer, self._payload, self._reader = NOTHING, None, None

    def _read(self) -> Array | None:
        if self.ended:
            raise LinkEnded(self.peer)
        if self.sock is None or (reader := self._reader) is None:
            return None
        try:
            while (body := reader.open(self._buffer.data)) is None:
                if not reader.fill(self.sock):
                    raise LinkEnded(self.peer)
        except BlockingIOError:
            return None
        except OSError:
            raise LinkEnded(self.peer) from None
        except net.CorruptionError as error:
            raise LinkCorrupt(self.peer, str(error)) from None
        self._match_bits, self._header = _META.unpack(reader.meta)
        if not self._encrypted:
            if len(body) >= _IN_PLACE:
                return np.frombuffer(body, np.uint8)
            self._buffer.data[: len(body)] = body
        return self._buffer[: len(body)]

    def arm(self) -> None:
        if self.sock is not None:
            self.user.watch(self.sock, select.EPOLLIN, self.user.wake)

    def disarm(self) -> None:
        if self.sock is not None:
            self.user.unwatch(self.sock)
