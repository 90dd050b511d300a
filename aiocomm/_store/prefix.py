"""A part of another store."""

from __future__ import annotations

from typing import Any, Self

from aiocomm._store.arguments import Key, encode_key
from aiocomm._store.base import Store
from aiocomm._store.wire import Op


class PrefixStore(Store):
    """The keys of `store` that begin with `prefix/`. Closing it leaves `store` open."""

    def __init__(self, prefix: Key, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"store must be an aiocomm Store, not {type(store).__name__}")
        super().__init__(store.timeout, encode_key(store._prefix, prefix) + b"/")
        self.prefix = prefix
        self.store = store
        self._token, self._owns_store = store._token, False

    async def _execute(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
        if self._closed:
            raise self._closed_error()
        return await self.store._execute(op, fields, number, timeout)

    async def num_keys(self) -> int:
        """The number of keys under the prefix. Cancelling changes nothing."""
        return len(await self.list_keys())

    async def clone(self) -> Self:
        """The same prefix over a clone of `store`, which it closes. Cancelling leaves nothing open."""
        twin = self._twin()
        twin.store, twin._owns_store = await self.store.clone(), True
        return twin

    async def close(self) -> None:
        """Refuse further calls; those under way are `store`'s to end. Cancelling still closes."""
        await super().close()
        if self._owns_store:
            await self.store.close()

    def close_now(self) -> None:
        super().close_now()
        if self._owns_store:
            self.store.close_now()

    def __repr__(self) -> str:
        return f"PrefixStore({self.prefix!r}, {self.store!r})"
