"""A store kept in an etcd cluster. It needs the `etcd` extra."""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import re
import warnings
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote, unquote

from aiocomm import _net as net
from aiocomm._errors import CommTimeoutError
from aiocomm._net.tasks import within
from aiocomm._runtime import forking, monitor
from aiocomm._store.base import DEFAULT_TIMEOUT, MonitoredStore, Timeout, checked_address
from aiocomm._store.wire import Op

if TYPE_CHECKING:
    from aiocomm._store.etcd_table import EtcdTable

DEFAULT_NAMESPACE = "/aiocomm"
#: Spells a namespace that is not a plain path.
_QUERY = "?namespace="


def parse_url(url: str) -> tuple[net.Address, str | None]:
    """The address and the namespace, if there is one, in `etcd://host:port/namespace`. Raises ValueError."""
    url, query, spelled = url.strip().partition(_QUERY)
    host, _, path = url.partition("://")[2].partition("/")
    if "?" in path or "#" in path or (query and path):
        raise ValueError("an etcd address takes no query or fragment: write etcd://host:port/JOB")
    address, path = net.parse_address(host, "etcd", 2379), path.strip("/")
    return address, unquote(spelled) if query else f"/{unquote(path)}" if path else None


def url_of(address: net.Address, namespace: str | None) -> str:
    if namespace is None:
        return f"etcd://{address}"
    return f"etcd://{address}{'' if re.fullmatch('(/[^/]+)+', namespace) else _QUERY}{quote(namespace)}"


class EtcdStore(MonitoredStore):
    """The keys under `namespace` in the etcd at `host` and `port`. Any loop or thread may use it.

    It connects on first use, and waits until its timeout for etcd to come up.
    """

    _table: EtcdTable | None = None

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 2379,
        *,
        namespace: str = DEFAULT_NAMESPACE,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> None:
        if importlib.util.find_spec("aetcd") is None:
            raise ImportError("EtcdStore needs an extra: pip install 'aiocomm[etcd]'")
        super().__init__(timeout)
        self._address = checked_address(host, port)
        self.host, self.port = self._address
        self.namespace = namespace
        self.url = url_of(self._address, None if namespace == DEFAULT_NAMESPACE else namespace)
        self._pid = forking.pid

    @classmethod
    async def connect(
        cls, host: str, port: int, *, namespace: str = DEFAULT_NAMESPACE, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> Self:
        """A store whose etcd has answered. Cancelling leaves nothing open."""
        store = cls(host, port, namespace=namespace, timeout=timeout)
        try:
            await store.check([""])
        except BaseException as error:
            store.close_now()
            if isinstance(error, CommTimeoutError):
                raise CommTimeoutError(
                    f"no etcd answered at {store._address} in {store.timeout:g} s"
                ) from None
            raise
        return store

    async def _execute(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
        if self._pid != forking.pid:
            raise RuntimeError("an EtcdStore cannot be used in a forked child: start it with spawn instead")
        # gRPC's asyncio layer is only reliable when one loop has it to itself.
        async with within(timeout):
            return await monitor.run(self._execute_on_monitor(op, fields, number))

    async def _execute_on_monitor(self, op: Op, fields: list[bytes], number: int) -> Any:
        if self._table is None:
            # Importing gRPC would hold up the monitor for a tenth of a second.
            module = await asyncio.to_thread(importlib.import_module, "aiocomm._store.etcd_table")
            if self._table is None and not self._closed:
                self._table = module.EtcdTable(self._address, self.namespace.encode())
        with self._while_open():
            assert self._table is not None
            return await self._table.execute(op, fields, number)

    async def clone(self) -> Self:
        """Another client of the same etcd. It does not wait."""
        twin = self._twin()
        twin._table = None
        return twin

    async def close(self) -> None:
        """Fail the calls under way and disconnect. Repeatable. Cancelling still closes."""
        await super().close()
        if self._pid == forking.pid:
            await asyncio.shield(monitor.run(self._disconnect()))

    def close_now(self) -> None:
        super().close_now()
        if self._pid == forking.pid:
            monitor.submit(self._disconnect())

    async def _disconnect(self) -> None:
        self._end_calls()
        if self._table is not None:
            await self._table.close()

    def __del__(self) -> None:
        if self._table is not None and not self._closed and self._pid == forking.pid:
            self.close_now()
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)
