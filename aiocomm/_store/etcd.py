"""A store kept in an etcd cluster. It needs the `etcd` extra."""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from aiocomm._errors import CommTimeoutError
from aiocomm._net.tasks import within
from aiocomm._runtime import forking, monitor
from aiocomm._runtime.shielding import shielded
from aiocomm._store.base import DEFAULT_TIMEOUT, LAST_LOOK, MonitoredStore, Timeout
from aiocomm._store.etcd_location import DEFAULT_NAMESPACE, DEFAULT_PORT, FILE_SETTINGS, EtcdLocation, File
from aiocomm._store.wire import StoreOp

__all__ = ["DEFAULT_NAMESPACE", "EtcdLocation", "EtcdStore"]

if TYPE_CHECKING:
    from aiocomm._store.etcd_table import EtcdTable


class EtcdStore(MonitoredStore):
    """Keys in an etcd cluster. Any loop or thread may use it.

    It connects on first use. A call goes on through elections and restarts, and takes effect once.

    Args:
        host: A member or proxy of the cluster. For several, a list, or one string with commas between
            them. Each may have its own port, as in "etcd-0:2379,etcd-1:2379".
        port: The port of each host that names none.
        namespace: What goes before every key, to keep it apart from other jobs' keys.
        timeout: The seconds that a call may take, and that etcd may stay out of reach.
        tls: Whether to use TLS. Giving `cacert` or `cert` implies it.
        cacert: The PEM file of the authority that signed etcd's certificate. By default, the system's.
        cert: The PEM file of this client's certificate, if etcd asks for one.
        key: The PEM file of that certificate's key, unless `cert` holds both.
        ttl: Have the keys that this client writes deleted once, for so many seconds, no client with the
            same namespace and `ttl` has been connected. By default your keys stay.
    """

    _table: EtcdTable | None = None

    def __init__(
        self,
        host: str | Iterable[str] = "127.0.0.1",
        port: int = DEFAULT_PORT,
        *,
        namespace: str = DEFAULT_NAMESPACE,
        timeout: Timeout = DEFAULT_TIMEOUT,
        tls: bool = False,
        cacert: File | None = None,
        cert: File | None = None,
        key: File | None = None,
        ttl: Timeout | None = None,
    ) -> None:
        if importlib.util.find_spec("aetcd") is None:
            raise ImportError("EtcdStore needs an extra: pip install 'aiocomm[etcd]'")
        super().__init__(timeout)
        chosen = None if namespace == DEFAULT_NAMESPACE else namespace
        self._location = EtcdLocation.of(host, port, chosen, tls, (cacert, cert, key), ttl)
        self.host, self.port = self._location.endpoints[0]
        self.namespace = namespace
        self.url = self._location.url
        self._pid = forking.pid

    @classmethod
    async def connect(cls, host: str | Iterable[str], port: int = DEFAULT_PORT, **options: Any) -> Self:
        """A store whose etcd has answered. `host`, `port` and `options` are those of the class.

        Cancelling leaves nothing open.
        """
        store = cls(host, port, **options)
        try:
            await store.check([""])
        except BaseException as error:
            trouble = store._table and store._table.client.trouble
            store.close_now()
            if isinstance(error, CommTimeoutError):
                raise CommTimeoutError(
                    f"no etcd answered at {store._location.hosts} in {store.timeout:g} s"
                    f"{f' ({trouble})' if trouble else ''}: check the address, and whether it expects TLS"
                ) from None
            raise
        return store

    @classmethod
    async def connect_url(cls, url: str, *, timeout: Timeout = DEFAULT_TIMEOUT) -> Self:
        """As `connect`, to the `url` that a group takes as `init_method`, or gives as its `address`.

        `timeout` is as for the class. Cancelling leaves nothing open.
        """
        at = EtcdLocation.parse(url)
        options = {name: getattr(at, name) for name in ("tls", *FILE_SETTINGS, "ttl")}
        return await cls.connect(at.hosts, namespace=at.prefix, timeout=timeout, **options)

    async def _execute(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
        if self._pid != forking.pid:
            raise RuntimeError("an EtcdStore cannot be used in a forked child: start it with spawn instead")
        try:
            # gRPC's asyncio layer is only reliable when one loop has it to itself.
            async with within(timeout):
                return await monitor.run(self._execute_on_monitor(op, fields, number, timeout))
        except TimeoutError:
            client = self._table and self._table.client
            if client and timeout >= max(self._timeout, LAST_LOOK) and (error := client.outage()):
                raise error from None
            raise

    async def _execute_on_monitor(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
        if self._table is None:
            # Importing gRPC would hold up the monitor for a tenth of a second.
            module = await asyncio.to_thread(importlib.import_module, "aiocomm._store.etcd_table")
            if self._table is None and not self._closed:
                self._table = module.EtcdTable(self._location)
        with self._while_open():
            assert self._table is not None
            # A wait with no limit still ends once etcd has been away for the store's timeout.
            patience = self._timeout if timeout == math.inf else math.inf
            return await self._table.execute(op, fields, number, patience)

    async def clone(self) -> Self:
        """Another client of the same etcd. It does not wait."""
        twin = self._twin()
        twin._table = None
        return twin

    async def close(self) -> None:
        """Fail the calls under way and disconnect. Repeatable. Cancelling still closes."""
        await super().close()
        if self._pid == forking.pid:
            await shielded(monitor.run(self._disconnect()))

    def close_now(self) -> None:
        super().close_now()
        if self._pid == forking.pid:
            monitor.submit(self._disconnect())

    async def _disconnect(self) -> None:
        self._end_calls()
        if self._table is not None:
            await self._table.client.close()

    def __del__(self) -> None:
        if self._table is not None and not self._closed and self._pid == forking.pid:
            self.close_now()
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)
