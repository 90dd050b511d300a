"""What the two kinds of link have in common.

A link carries frames one way between two ranks, in order, and none of its methods blocks. A frame has
match bits, which say what it belongs to, a header of up to `HEADER` bytes, and a payload of up to `PIECE`
bytes. Because the sender never has unread data, its exit cannot reset the connection and destroy what the
peer has yet to read.
"""

from __future__ import annotations

import functools
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

#: A piece of this size is still in cache when the next step reads it.
PIECE = 512 << 10
HEADER = 32

Array: TypeAlias = npt.NDArray[Any]
NOTHING: Array = np.empty(0, np.uint8)

_SHORTEST_PIECE = 128 << 10


def piece_size(nbytes: int, *, busy: bool) -> int:
    """Several pieces even for a medium array, so that the receiver copies while the sender does.

    A sender that is `busy` with other transfers is better off with fewer frames.
    """
    return PIECE if busy else min(max(nbytes // 4 >> 16 << 16, _SHORTEST_PIECE), PIECE)


class LinkEnded(Exception):
    """The peer has closed a link that we still need."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


class PayloadLayout:
    """A payload's dtype and shape. It hashes by identity, so links can cache views by it cheaply."""

    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.shape = shape


layout_of = functools.lru_cache(maxsize=1024)(PayloadLayout)


class LinkUser(Protocol):
    """The lane or point-to-point engine that a link belongs to."""

    #: What frames are expected to carry.
    match_bits: int
    #: Senders that must be flushed before the work at hand is done.
    unflushed: set[Sender]

    def admits(self, peer: int, match_bits: int) -> bool:
        """Whether to take a frame with unexpected match bits now."""

    def wake(self) -> None: ...

    def watch(self, sock: socket.socket, events: int, callback: Callable[[], None]) -> None:
        """Call `callback` whenever `sock` has one of these epoll events."""

    def unwatch(self, sock: socket.socket) -> None: ...


class Link(ABC):
    """One end of a link. It can be used before it has a socket, and then just is not ready."""

    def __init__(self, peer: int, user: LinkUser) -> None:
        self.peer = peer
        self.user = user
        self.sock: socket.socket | None = None
        self.ended = False

    def connect(self, sock: socket.socket) -> None:
        self.sock = sock

    @abstractmethod
    def arm(self) -> None:
        """Have the user woken when this link may be ready. Poll once more before relying on it."""

    @abstractmethod
    def disarm(self) -> None: ...

    def close(self) -> None:
        self.ended = True
        if self.sock is not None:
            self.sock.close()
            self.sock = None


class Sender(Link):
    @abstractmethod
    def put(self, data: Array, match_bits: int, header: bytes = b"") -> bool:
        """Send a copy of contiguous `data`, unless there is no room."""

    def put_by_reference(self, data: Array, match_bits: int, staged: Any = None) -> bool:
        """Like `put`, but `data` may be read until the peer has answered it or `flush` succeeds.

        `staged` is what `stage` gave for this data, on any link of the same user.
        """
        return self.put(data, match_bits)

    def stage(self, data: Array) -> object:
        """Copy `data` once for several peers, where that helps. The result lasts until the next call."""
        return None

    @abstractmethod
    def flush(self) -> bool:
        """Whether everything sent has left this process."""

    def revoke(self) -> None:
        """Tell the peer that what was sent by reference may change from now on."""


class Receiver(Link):
    @abstractmethod
    def take(self, layout: PayloadLayout | None = None) -> Array | None:
        """The next frame's payload, as bytes or in `layout`, valid until `release` or the next `take`.

        Call `release` after using bytes. A `layout` is for frames that were sent with `put`.
        """

    @abstractmethod
    def extra(self) -> memoryview:
        """The header of the frame last taken."""

    def notice_end(self) -> None:
        """Look now for the end of file that only sleeping would otherwise find."""

    def release(self) -> None:
        """Be done with the frame last taken. Raises `LinkEnded` if its reference was revoked."""
