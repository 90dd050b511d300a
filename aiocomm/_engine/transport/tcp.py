"""Links between hosts: frames over a non-blocking socket."""

from __future__ import annotations

import select
import socket
import struct

import numpy as np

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

_PREFIX = struct.Struct(f"<qQ{HEADER}s")  # match bits, payload size, header


class TcpSender(Sender):
    def __init__(self, peer: int, user: LinkUser) -> None:
        super().__init__(peer, user)
        self._unsent = memoryview(b"")

    def put(self, data: Array, match_bits: int, header: bytes = b"") -> bool:
        if self._unsent and not self.flush():
            return False
        prefix = _PREFIX.pack(match_bits, data.nbytes, header)
        sent = self._send([prefix, data])
        if not sent:
            return False
        if sent < len(prefix) + data.nbytes:
            # Keeping a copy of the tail frees the caller to change its array at once.
            tail = data.reshape(-1).view(np.uint8)[max(0, sent - len(prefix)) :]
            self._unsent = memoryview(b"".join([prefix[sent:], tail.data]))
            self.user.owing.add(self)
        return True

    def flush(self) -> bool:
        if self._unsent:
            self._unsent = self._unsent[self._send([self._unsent]) :]
        return not self._unsent

    def close(self) -> None:
        super().close()
        self._unsent = memoryview(b"")

    def _send(self, buffers: list[object]) -> int:
        if self.ended:
            raise LinkEnded(self.peer)
        if self.sock is None:
            return 0
        try:
            return self.sock.sendmsg(buffers, (), socket.MSG_NOSIGNAL)  # type: ignore[arg-type]
        except BlockingIOError:
            return 0
        except OSError:
            raise LinkEnded(self.peer) from None

    def arm(self) -> None:
        if self.sock is not None:
            self.user.watch(self.sock, select.EPOLLOUT, self.user.wake)

    def disarm(self) -> None:
        if self.sock is not None:
            self.user.unwatch(self.sock)


class TcpReceiver(Receiver):
    def __init__(self, peer: int, user: LinkUser) -> None:
        super().__init__(peer, user)
        self._prefix = memoryview(bytearray(_PREFIX.size))
        self._payload: Array = np.empty(PIECE, np.uint8)
        self._missing = self._prefix  # the rest of the prefix or payload being read
        self._match_bits = 0
        self._size: int | None = None  # known once the prefix is whole

    def take(self, layout: PayloadLayout | None = None) -> Array | None:
        if self._size is None:
            if not self._fill():
                return None
            self._match_bits, size, _ = _PREFIX.unpack(self._prefix)
            if size > PIECE:
                raise ValueError(f"rank {self.peer} sent a frame of {size} bytes; the limit is {PIECE}")
            self._size = size
            self._missing = self._payload.data[:size]
        if self._missing and not self._fill():
            return None
        if self._match_bits != self.user.stamp and not self.user.admits(self.peer, self._match_bits):
            return None
        payload = self._payload[: self._size]
        self._size, self._missing = None, self._prefix
        return payload if layout is None else payload.view(layout.dtype).reshape(layout.shape)

    def extra(self) -> memoryview:
        return self._prefix[-HEADER:]

    def close(self) -> None:
        # A closed link is part of a cycle, and the collector does not weigh what a cycle holds.
        super().close()
        self._payload, self._missing, self._size = NOTHING, self._prefix, None

    def _fill(self) -> bool:
        if self.ended:
            raise LinkEnded(self.peer)
        if self.sock is None:
            return False
        try:
            count = self.sock.recv_into(self._missing)
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count:
            raise LinkEnded(self.peer)
        self._missing = self._missing[count:]
        return not self._missing

    def arm(self) -> None:
        if self.sock is not None:
            self.user.watch(self.sock, select.EPOLLIN, self.user.wake)

    def disarm(self) -> None:
        if self.sock is not None:
            self.user.unwatch(self.sock)
