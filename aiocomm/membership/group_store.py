"""A group's store, as its users see it."""

from __future__ import annotations

from typing import Any, Self

from aiocomm import net
from aiocomm.membership.venue import Venue
from aiocomm.runtime import monitor
from aiocomm.store.monitored import MonitoredStore
from aiocomm.store.wire import Op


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
        return await self._forward("_execute", op, fields, number, timeout)

    async def _barrier(self, key: bytes, size: int, timeout: float) -> None:
        await self._forward("_barrier", key, size, timeout)

    def _barrier_counter(self, key: bytes) -> bytes:
        return self._venue.store._barrier_counter(key)

    async def _forward(self, method: str, *args: object) -> Any:
        async def call() -> Any:
            with self._while_open():
                return await getattr(await self._venue.connected(), method)(*args)

        return await monitor.run(call())
