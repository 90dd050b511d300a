"""A store's requests, as etcd transactions and watches.

A key `k` is `namespace/keys/k`. etcd keeps every version of a value, so what is appended to it goes
into keys of their own, under `namespace/appended/`. A queue's items are keys under `namespace/queues/`.
Both kinds count in the order in which they were created.
"""

from __future__ import annotations

import asyncio
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

from aetcd import rpc

from aiocomm._net.tasks import pauses
from aiocomm._store.etcd_client import EtcdClient, Span, jitter, patience
from aiocomm._store.etcd_location import EtcdLocation
from aiocomm._store.memory import added
from aiocomm._store.wire import Result, StoreOp

# etcd's default limits for a transaction are 128 operations and 1.5 MiB.
_BATCH_KEYS = 64
_BATCH_BYTES = 1 << 20
#: aiocomm's own keys, also behind a prefix.
_OUR_KEYS = re.compile(rb"\Aaiocomm/|/aiocomm/(group/|groups\Z|news(/\d+)?\Z)")


def _below(directory: bytes) -> Span:
    return {"key": directory + b"/", "range_end": directory + b"0"}  # "0" follows "/".


def _new_key_in(span: Span) -> Span:
    return {"key": span["key"] + os.urandom(12).hex().encode()}


def _put(span: Span, value: bytes, lease: int) -> Any:
    return rpc.RequestOp(request_put=rpc.PutRequest(**span, value=value, lease=lease))


def _remove(span: Span) -> Any:
    return rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(**span))


def _written(span: Span, relation: str, revision: int) -> Any:
    """A condition on when each key of `span` was last written. An absent key's revision is 0."""
    return rpc.Compare(**span, target="MOD", result=relation, mod_revision=revision)


def _joined(pairs: list[Any]) -> bytes:
    return b"".join(pair.value for pair in pairs)


class EtcdTable:
    def __init__(self, location: EtcdLocation) -> None:
        self.client = EtcdClient(location)
        self._namespace, self._lease_all = location.prefix.encode(), location.ttl is not None
        self._keys = self._namespace + b"/keys"
        self._turns: weakref.WeakValueDictionary[bytes, asyncio.Lock] = weakref.WeakValueDictionary()

    async def execute(self, op: StoreOp, fields: list[bytes], number: int, seconds: float) -> Result:
        """It must have a task to itself. `seconds` is how long etcd may stay out of reach."""
        patience.set(seconds)
        match op:
            case StoreOp.SET | StoreOp.MULTI_SET:
                await self._set(dict(zip(fields[::2], fields[1::2], strict=True)))
                return 0
            case StoreOp.GET | StoreOp.MULTI_GET:
                return await self._get(fields)
            case StoreOp.CHECK:
                return int(await self._first_absent(fields, 0, self._either) < len(fields))
            case StoreOp.WAIT | StoreOp.QUEUE_WAIT:
                await self._wait(
                    fields, self._either if op == StoreOp.WAIT else lambda key: [self._queue(key)]
                )
                return 0
            case StoreOp.ADD:
                return int(await self._update(fields[0], lambda old: _counted(fields[0], old, number)))
            case StoreOp.APPEND:
                await self._append(*fields)
                return 0
            case StoreOp.COMPARE_SET:
                key, expected, desired = fields
                value = await self._update(key, lambda old: desired if (old or b"") == expected else None)
                return [expected if value is None else value]
            case StoreOp.DELETE_KEY:
                spans = self._key(fields[0]), self._appended(fields[0])
                return int(
                    await self.client.write([*map(_remove, spans)], [_written(spans[0], "GREATER", 0)])
                )
            case StoreOp.NUM_KEYS:
                return int((await self._range(_below(self._keys), count_only=True)).count)
            case StoreOp.LIST_KEYS:
                found = await self._range(_below(self._keys), keys_only=True)
                return [pair.key[len(self._keys) + 1 :] for pair in found.kvs]
            case StoreOp.QUEUE_PUSH:
                item = _new_key_in(self._queue(fields[0]))
                await self.client.write([_put(item, fields[1], self._lease(fields[0]))])
                return 0
            case StoreOp.QUEUE_LEN:
                return int((await self._range(self._queue(fields[0]), count_only=True)).count)
            case StoreOp.QUEUE_POP:
                return await self._pop(fields[0])
        raise AssertionError(op)

    def _key(self, key: bytes) -> Span:
        return {"key": self._keys + b"/" + key}

    def _appended(self, key: bytes) -> Span:
        return _below(self._namespace + b"/appended/" + key.hex().encode())

    def _queue(self, key: bytes) -> Span:
        return _below(self._namespace + b"/queues/" + key.hex().encode())

    def _either(self, key: bytes) -> list[Span]:
        return [self._key(key), self._queue(key)]

    def _lease(self, key: bytes) -> int:
        return self.client.shared_lease if self._lease_all or _OUR_KEYS.search(key) else 0

    async def _range(self, span: Span, **options: Any) -> Any:
        return (await self.client.read([rpc.RangeRequest(**span, **options)]))[0]

    async def _pieces(self, keys: list[bytes]) -> list[list[Any]]:
        """For each key, the etcd pairs that make up its value, in order. An absent key has none."""
        spans = [span for key in keys for span in (self._key(key), self._appended(key))]
        found = await self.client.read([rpc.RangeRequest(**span) for span in spans])
        return [
            [*first.kvs, *sorted(rest.kvs, key=lambda pair: pair.mod_revision)] if first.kvs else []
            for first, rest in zip(found[::2], found[1::2], strict=True)
        ]

    async def _replace(self, pairs: dict[bytes, bytes], *conditions: Any) -> bool:
        puts = [_put(self._key(key), value, self._lease(key)) for key, value in pairs.items()]
        removals = [_remove(self._appended(key)) for key in pairs]
        # etcd limits the operations of each nested transaction apart.
        halves = [rpc.RequestOp(request_txn=rpc.TxnRequest(success=half)) for half in (puts, removals)]
        return await self.client.write(halves, conditions)

    async def _set(self, pairs: dict[bytes, bytes]) -> None:
        batch: dict[bytes, bytes] = {}
        size = 0
        for key, value in pairs.items():
            weight = 5 * len(key) + len(value)  # A key also goes twice in hexadecimal.
            if batch and (len(batch) == _BATCH_KEYS or size + weight > _BATCH_BYTES):
                await self._replace(batch)
                batch, size = {}, 0
            batch[key] = value
            size += weight
        if batch:
            await self._replace(batch)

    async def _get(self, keys: list[bytes]) -> list[bytes]:
        values: list[bytes] = []
        while batch := keys[len(values) : len(values) + _BATCH_KEYS]:
            if all(found := await self._pieces(batch)):
                values += map(_joined, found)
            else:
                await self._wait(batch, lambda key: [self._key(key)])
        return values

    async def _first_absent(
        self, keys: list[bytes], start: int, places: Callable[[bytes], list[Span]]
    ) -> int:
        """Its index, or the number of keys if all are there."""
        for first in range(start, len(keys), _BATCH_KEYS):
            batch = [places(key) for key in keys[first : first + _BATCH_KEYS]]
            found = await self.client.read(
                [rpc.RangeRequest(**span, count_only=True) for spans in batch for span in spans]
            )
            counts = (each.count for each in found)
            for index, spans in enumerate(batch, first):
                if not sum(next(counts) for _ in spans):
                    return index
        return len(keys)

    async def _wait(self, keys: list[bytes], places: Callable[[bytes], list[Span]]) -> None:
        async def written() -> bool:
            return bool(await self._first_absent([keys[index]], 0, places))

        index = 0
        while (index := await self._first_absent(keys, index, places)) < len(keys):
            await self.client.watch(places(keys[index]), written)

    async def _update(self, key: bytes, change: Callable[[bytes | None], bytes | None]) -> Any:
        """Replace the value atomically, unless `change` gives None, and give the value that stands."""
        backoff = pauses(0.002, 1.0)
        async with self._turns.setdefault(key, asyncio.Lock()):  # Our own tasks need not collide.
            while True:
                (pairs,) = await self._pieces([key])
                old = _joined(pairs) if pairs else None
                if (new := change(old)) is None or new == old:
                    return old
                unchanged = [_written(self._key(key), "EQUAL", pairs[0].mod_revision if pairs else 0)]
                if pairs:
                    unchanged.append(_written(self._appended(key), "LESS", pairs[-1].mod_revision + 1))
                if await self._replace({key: new}, *unchanged):
                    return new
                await asyncio.sleep(jitter.uniform(0, next(backoff)))

    async def _append(self, key: bytes, value: bytes) -> None:
        span, done = self._key(key), False
        while not done:
            if pairs := (await self._range(span, keys_only=True)).kvs:
                # Under the same lease, no piece expires before the rest.
                piece = _put(_new_key_in(self._appended(key)), value, pairs[0].lease)
                done = await self.client.write([piece], [_written(span, "EQUAL", pairs[0].mod_revision)])
            else:
                done = await self._replace({key: value}, _written(span, "EQUAL", 0))

    async def _pop(self, key: bytes) -> list[bytes]:
        while pairs := (
            await self._range(self._queue(key), limit=1, sort_order="ASCEND", sort_target="CREATE")
        ).kvs:
            item = {"key": pairs[0].key}
            if await self.client.write([_remove(item)], [_written(item, "GREATER", 0)]):
                return [pairs[0].value]
        return []


def _counted(key: bytes, old: bytes | None, amount: int) -> bytes:
    return b"%d" % added(key, b"0" if old is None else old, amount)
