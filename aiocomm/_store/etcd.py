"""A store kept in an etcd cluster, and its address. It needs the `etcd` extra."""

from __future__ import annotations

import asyncio
import dataclasses
import importlib
import importlib.util
import math
import os
import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote, unquote

from aiocomm import _net as net
from aiocomm._errors import CommTimeoutError
from aiocomm._net.tasks import within
from aiocomm._runtime import forking, monitor
from aiocomm._runtime.shielding import shielded
from aiocomm._store.base import DEFAULT_TIMEOUT, LAST_LOOK, MonitoredStore, Timeout, checked_address, seconds
from aiocomm._store.wire import Op

if TYPE_CHECKING:
    from aiocomm._store.etcd_table import EtcdTable

File = str | os.PathLike[str]

DEFAULT_NAMESPACE = "/aiocomm"
_DEFAULT_PORT = 2379
#: A job that is suspended overnight still finds its listing.
_DEFAULT_TTL = 24 * 3600
_LONGEST_TTL = 9_000_000_000  # etcd's own limit
_FILES = ("cacert", "cert", "key")
_SETTINGS = ("protocol", *_FILES, "ttl", "namespace")


@dataclasses.dataclass(frozen=True)
class EtcdLocation:
    """What an `etcd://` URL says."""

    endpoints: tuple[net.Address, ...]
    namespace: str | None = None
    tls: bool = False
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    ttl: int | None = None

    @classmethod
    def of(
        cls,
        hosts: str | Iterable[str],
        port: int,
        namespace: str | None,
        tls: bool,
        files: Iterable[File | None],
        ttl: Timeout | None,
    ) -> Self:
        """From the arguments of `EtcdStore`. Raises TypeError and ValueError."""
        endpoints = []
        for host in hosts.split(",") if isinstance(hosts, str) else hosts:
            if not isinstance(host, str):
                raise TypeError(f"each etcd endpoint must be a string, not {type(host).__name__}")
            bare = re.sub(r"(?i)\A\s*https?://", "", host)
            tls |= host.strip().lower().startswith("https://")
            if not net.is_ip(net.bare_host(bare)):
                endpoints.append(checked_address(*net.parse_address(bare, "etcd", port)))
            else:
                endpoints.append(checked_address(bare, port))
        if not endpoints:
            raise ValueError("the list of etcd endpoints is empty")
        cacert, cert, key = (os.path.abspath(os.path.expanduser(path)) if path else None for path in files)
        if key and not cert:
            raise ValueError("key is that of a client's certificate: give cert too")
        if ttl is not None and not 0 < seconds(ttl) <= _LONGEST_TTL:
            raise ValueError(f"ttl must be from 1 to {_LONGEST_TTL:,} seconds, not {ttl}")
        whole = None if ttl is None else math.ceil(seconds(ttl))
        return cls(
            tuple(dict.fromkeys(endpoints)), namespace, bool(tls or cacert or cert), cacert, cert, key, whole
        )

    @classmethod
    def parse(cls, url: str) -> Self:
        """From `etcd://host:port,host:port/JOB?setting=value`. Raises ValueError."""
        scheme, _, rest = url.strip().partition("://")
        rest, _, query = rest.partition("?")
        hosts, _, path = rest.partition("/")
        if scheme.lower() != "etcd" or "#" in url or re.search(r"(?i)(\A|,)\s*https?:\Z", hosts):
            raise ValueError("write an etcd's address as etcd://host:port,host:port/JOB")
        settings = {}
        for setting in filter(None, query.split("&")):
            name, equals, value = setting.partition("=")
            # The setting is not quoted back, as it could hold a secret.
            if (name := name.strip().lower()) not in _SETTINGS or not equals or name in settings:
                raise ValueError(f"an etcd address takes only {'=, '.join(_SETTINGS)}=, once each")
            settings[name] = unquote(value)
        if (path := path.strip("/")) and "namespace" in settings:
            raise ValueError("give an etcd address a path or namespace=, not both")
        protocol = settings.get("protocol", "").strip().lower()
        files = [settings.get(name, "").strip() for name in _FILES]
        if protocol not in ("", "https") and (protocol != "http" or any(files)):
            raise ValueError("protocol= must be https, or http if no certificate is given")
        if not re.fullmatch(r"\d+(\.\d*)?", settings.get("ttl", "0").strip()):
            raise ValueError("ttl= must be a number of seconds")
        namespace = f"/{unquote(path)}" if path else settings.get("namespace")
        ttl = float(settings["ttl"]) if "ttl" in settings else None
        return cls.of(hosts, _DEFAULT_PORT, namespace, protocol == "https", files, ttl)

    @property
    def hosts(self) -> str:
        return ",".join(map(str, self.endpoints))

    @property
    def prefix(self) -> str:
        return DEFAULT_NAMESPACE if self.namespace is None else self.namespace

    @property
    def lease_ttl(self) -> int:
        return self.ttl or _DEFAULT_TTL

    @property
    def url(self) -> str:
        settings = {name: getattr(self, name) for name in _SETTINGS[1:]}
        if self.tls and not (self.cacert or self.cert):
            settings["protocol"] = "https"
        path = settings.pop("namespace") if re.fullmatch("(/[^/]+)+", self.namespace or "") else ""
        query = "&".join(f"{name}={quote(str(v))}" for name, v in settings.items() if v is not None)
        return f"etcd://{self.hosts}{quote(path)}{query and '?'}{query}"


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
        port: int = _DEFAULT_PORT,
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
    async def connect(cls, host: str | Iterable[str], port: int = _DEFAULT_PORT, **options: Any) -> Self:
        """A store whose etcd has answered. It takes the arguments of the class.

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
        options = {name: getattr(at, name) for name in ("tls", *_FILES, "ttl")}
        return await cls.connect(at.hosts, namespace=at.prefix, timeout=timeout, **options)

    async def _execute(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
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

    async def _execute_on_monitor(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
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
