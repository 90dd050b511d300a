"""A group's store, as its users see it."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import Any, Self

from aiocomm import _net as net
from aiocomm._control.venue import Venue
from aiocomm._errors import RendezvousError
from aiocomm._runtime import monitor
from aiocomm._store import Store
from aiocomm._store.monitored import MonitoredStore
from aiocomm._store.wire import Op

#: A wait ends only with a value that has been set since, or in a last look, which is a CHECK.
_NEEDS_NO_HISTORY = frozenset({Op.SET, Op.MULTI_SET, Op.GET, Op.MULTI_GET, Op.WAIT})
#: A group that meets here begins afresh, and a barrier that has lost arrivals cannot open early.
_ALWAYS_USABLE = re.compile(rb"(^|/)aiocomm/|/num_members\Z")


class GroupStore(MonitoredStore):
    """`pg.store`: the group's store wherever it is now, for any loop. Closing the group closes it."""

    def __init__(self, venue: Venue) -> None:
        super().__init__(venue.timeout, venue.key_prefix)
        self._venue, self._token = venue, venue.token

    @property
    def url(self) -> str | None:  # type: ignore[override]
        return self._venue.url

    @property
    def host(self) -> str:
        """Of a TCP store."""
        return self._address().host

    @property
    def port(self) -> int:
        """Of a TCP store."""
        return self._address().port

    async def clone(self) -> Self:
        """A handle that can be closed on its own, and lasts as long as the group."""
        return self._twin()

    def close_now(self) -> None:
        super().close_now()
        monitor.call(self._end_calls)

    def _address(self) -> net.Address:
        if self.url is None or not self._venue.is_tcp:
            raise AttributeError(f"{self!r} is not a TCP store: see its url")
        return net.parse_address(self.url)

    async def _execute(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
        async def execute(store: Store) -> Any:
            if op not in _NEEDS_NO_HISTORY and await self._venue.is_replacement(store):
                await self._refuse_if_lost(store, op, fields, timeout)
            return await store._execute(op, fields, number, timeout)

        return await self._forward(execute)

    async def _refuse_if_lost(self, store: Store, op: Op, fields: list[bytes], timeout: float) -> None:
        """An absent key may have had a value in the old store. Only `set` can have made one that is here."""
        lost = "the group's store was lost with its host, and a new one has replaced it"
        remedy = "To keep data through failures, serve the store outside the ranks, or use file:// or etcd://"
        if op in (Op.NUM_KEYS, Op.LIST_KEYS):
            raise RendezvousError(f"{lost}, so its keys cannot be counted or listed. {remedy}")
        keys = [key for key in (fields if op == Op.CHECK else fields[:1]) if not _ALWAYS_USABLE.search(key)]
        if keys and await store._execute(Op.CHECK, keys, 0, timeout):
            raise RendezvousError(
                f"{lost}, so what {self._names(keys)} held is unknown: set() starts a key afresh. {remedy}"
            )

    async def _barrier(self, key: bytes, size: int, timeout: float) -> None:
        await self._forward(lambda store: store._barrier(key, size, timeout))

    def _barrier_counter(self, key: bytes) -> bytes:
        return self._venue.store._barrier_counter(key)

    async def _forward(self, use: Callable[[Store], Awaitable[Any]]) -> Any:
        async def call() -> Any:
            with self._while_open():
                return await use(await self._venue.connected())

        return await monitor.run(call())
