"""Sharing a store among a process's groups, and keeping a hosted one up for other processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Sequence

from aiocomm import _net as net
from aiocomm._control.endpoint import visit
from aiocomm._control.roster import Card
from aiocomm._control.tasks import detached, finished
from aiocomm._store import Store, TCPStore
from aiocomm._store.base import within

_TOGETHER_SECONDS = 0.02


class Lease:
    """A store that a process's groups share. A hosted one also serves until its last client has gone."""

    def __init__(self, store: Store, token: str) -> None:
        self.store, self.token, self.holders = store, token, 1
        self._lingering: asyncio.Task[None] | None = None

    def renew(self) -> Lease:
        self.holders += 1
        if self._lingering is not None:
            self._lingering.cancel()
        return self

    def release(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            if isinstance(self.store, TCPStore) and self.store.hosting and self.store.num_clients:
                self._lingering = detached.start(self._linger(self.store))
            else:
                self._close()

    async def _linger(self, store: TCPStore) -> None:
        await store.wait_until_alone()
        self._close()

    def _close(self) -> None:
        for address in [address for address, lease in hosted.items() if lease is self]:
            del hosted[address]
        self.store.close_now()


#: The stores that this process serves.
hosted: dict[net.Address, Lease] = {}
_inherited: list[Lease] = []


def _forget_parents_stores() -> None:
    _inherited.extend(hosted.values())
    hosted.clear()


os.register_at_fork(after_in_child=_forget_parents_stores)


async def serve_until_gone(lease: Lease, cards: Sequence[Card], secret: bytes, timeout: float) -> None:
    """Return soon, but keep the store and the process until each of `cards` has left or died.

    Cancelling keeps only the store.
    """
    vigil = detached.start(_outlast(cards, secret, timeout))
    lease.renew()
    vigil.add_done_callback(lambda _: lease.release())
    # Ranks mostly leave together, and then no thread is needed.
    if not await finished(vigil, _TOGETHER_SECONDS):
        # The monitor is a daemon thread, so it takes another to keep the interpreter from exiting.
        done = threading.Event()
        vigil.add_done_callback(lambda _: done.set())
        with contextlib.suppress(RuntimeError):  # It is exiting already.
            threading.Thread(target=done.wait, name="aiocomm-store-host", daemon=False).start()


async def _outlast(cards: Sequence[Card], secret: bytes, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with within(timeout):
            for card in cards:  # One at a time takes one socket.
                with contextlib.suppress(OSError):
                    async with visit(card, secret) as member:
                        while await member.receive():
                            pass
