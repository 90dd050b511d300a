"""Under `aiocomm run`, MASTER_PORT is a store that asks for a token, which torch's client cannot give."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from aiocomm import blocking
from aiocomm._control import environment
from aiocomm._errors import Error
from aiocomm._net import Address
from aiocomm._runtime import shutdown
from aiocomm._store import PrefixStore

Meeting = Iterator[tuple[dist.Store, int, int]]


class LauncherStore(dist.Store):  # type: ignore[misc]
    """The launcher's store, for torch."""

    def __init__(self, address: Address) -> None:
        super().__init__()
        self.host, self.port = address
        client = blocking.Store.connect(*address, retry=False).wrapped
        self._store = blocking.Store(PrefixStore("torch", client))
        shutdown.register(client.close_now)

    def _call(self, method: str, *args: object) -> Any:
        try:
            return getattr(self._store, method)(*args).result_or_cancel()
        except Error as error:
            raise dist.DistStoreError(str(error)) from None

    def set(self, key: str, value: bytes | str) -> None:
        self._call("set", key, value)

    def get(self, key: str) -> Any:
        return self._call("get", key, self.timeout)

    def add(self, key: str, amount: int) -> Any:
        return self._call("add", key, amount)

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> Any:
        return self._call("compare_set", key, expected, desired)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._call("wait", keys, self.timeout if timeout is None else timeout)

    def check(self, keys: Sequence[str]) -> Any:
        return self._call("check", keys)

    def append(self, key: str, value: bytes | str) -> None:
        self._call("append", key, value)

    def multi_get(self, keys: Sequence[str]) -> Any:
        return self._call("multi_get", keys, self.timeout)

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes | str]) -> None:
        self._call("multi_set", keys, values)

    def delete_key(self, key: str) -> Any:
        return self._call("delete_key", key)

    def num_keys(self) -> Any:
        return self._call("num_keys")

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> LauncherStore:
        return self  # a wait holds up no other call

    # What C++ calls them
    deleteKey = delete_key
    getNumKeys = num_keys


_connect = functools.cache(LauncherStore)  # torch's C++ side does not keep a Python store alive


def _meet(torchs_own: Callable[..., Meeting], url: str, **options: Any) -> Meeting:
    parts = urlparse(url)
    if (address := environment.launcher_store(parts.port)) is None or not (place := environment.position()):
        return torchs_own(url, **options)
    query: dict[str, Any] = {"rank": place.rank, "world_size": place.world_size}
    query.update(parse_qsl(parts.query))
    return iter([(_connect(address), int(query["rank"]), int(query["world_size"]))])


def wrap_rendezvous() -> None:
    """Have torch's env:// and tcp:// use the launcher's store when they point at it."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in ("env", "tcp"):
        handlers[scheme] = functools.partial(_meet, handlers[scheme])
