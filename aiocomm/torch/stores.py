"""Lets a group meet through whichever store torch was given."""

from __future__ import annotations

import asyncio
from typing import Any, Self

import torch.distributed as dist

from aiocomm._store import Store, StoreConnectionError
from aiocomm._store.base import pauses, within
from aiocomm._store.wire import StoreOp
from aiocomm.blocking import threads

_WAITS = (StoreOp.GET, StoreOp.MULTI_GET, StoreOp.WAIT)


class TorchStore(Store):
    """One of torch's stores, as far as joining needs it.

    It polls, because torch's own waits cannot be cancelled and hold up the store's other users.
    """

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store

    async def clone(self) -> Self:
        """Another handle on the same store. It does not wait."""
        return self._twin()

    async def _execute(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
        async with within(timeout):
            for pause in pauses(0.001, 0.05):
                if self._closed:
                    raise self._closed_error()
                try:
                    result = await asyncio.wrap_future(threads.submit(self._attempt, op, fields, number))
                except RuntimeError as error:
                    raise StoreConnectionError(f"torch's store failed: {error}") from None
                if result is not None:
                    return result
                await asyncio.sleep(pause)

    def _attempt(self, op: StoreOp, fields: list[bytes], number: int) -> Any:
        store = self._store
        if op in (*_WAITS, StoreOp.CHECK):
            keys = [field.decode() for field in fields]
            present = store.check(keys)
            if op == StoreOp.CHECK:
                return int(not present)
            return None if not present else 0 if op == StoreOp.WAIT else list(map(store.get, keys))
        key = fields[0].decode() if fields else ""
        match op:
            case StoreOp.SET:
                store.set(key, fields[1])
            case StoreOp.APPEND:
                store.append(key, fields[1])
            case StoreOp.ADD:
                return store.add(key, number)
            case StoreOp.COMPARE_SET:
                return [store.compare_set(key, *fields[1:])]
            case StoreOp.DELETE_KEY:
                return int(store.delete_key(key))
            case _:
                raise NotImplementedError(f"{op.name.lower()} is not offered here: call torch's own store")
        return 0
