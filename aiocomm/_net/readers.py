"""`loop.add_reader` for thousands of sockets, at a fraction of its time and garbage."""

from __future__ import annotations

import asyncio
import contextlib
import select
from collections.abc import Callable
from typing import Any, TypeVar

from aiocomm._net.descriptors import with_room
from aiocomm._net.shared import OnePerLoop

T = TypeVar("T")

_BATCH = 64


class Readers(OnePerLoop):
    """One loop's sockets, in an epoll set that is open only while it has any."""

    _epoll: select.epoll

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._callbacks: dict[int, tuple[Callable[[Any], object], Any]] = {}

    def add(self, descriptor: int, callback: Callable[[T], object], argument: T) -> None:
        if not self._callbacks:
            self._epoll = with_room(select.epoll)
            self._loop.add_reader(self._epoll.fileno(), self._dispatch)
        self._callbacks[descriptor] = callback, argument
        self._epoll.register(descriptor, select.EPOLLIN)

    def remove(self, descriptor: int) -> None:
        """The loop may be closed already."""
        if self._callbacks.pop(descriptor, None) is None:
            return
        if self._callbacks:
            with contextlib.suppress(OSError):  # Closing the socket has done it.
                self._epoll.unregister(descriptor)
            return
        if not self._loop.is_closed():
            self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()

    def _dispatch(self) -> None:
        for descriptor, _ in self._epoll.poll(0, _BATCH):
            if entry := self._callbacks.get(descriptor):
                entry[0](entry[1])
