"""Bytes on their way into a non-blocking socket."""

from __future__ import annotations

import socket

_JOIN_BELOW = 32 << 10
_CHUNKS_IN_A_CALL = 1024  # IOV_MAX
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)


class Outbox:
    """Holds chunks by reference, so a value that many peers are slow to read is in memory once."""

    __slots__ = ("_chunks", "size")

    def __init__(self) -> None:
        self._chunks: list[bytes | memoryview] = []
        self.size = 0

    def add(self, chunks: list[bytes]) -> None:
        self._chunks += chunks
        self.size += sum(map(len, chunks))

    def send(self, sock: socket.socket) -> None:
        """Send what one system call takes. Raises OSError if the connection has failed."""
        chunks = self._chunks
        try:
            if self.size < _JOIN_BELOW:
                sent = sock.send(b"".join(chunks), _NO_SIGPIPE)
            else:
                sent = sock.sendmsg(chunks[:_CHUNKS_IN_A_CALL], (), _NO_SIGPIPE)
        except BlockingIOError:
            return
        self.size -= sent
        if not self.size:
            chunks.clear()
            return
        done = 0
        while sent >= len(chunks[done]):
            sent -= len(chunks[done])
            done += 1
        chunks[: done + 1] = [memoryview(chunks[done])[sent:]]
