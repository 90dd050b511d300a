"""A store's requests, as etcd transactions and watches.

A key `k` is `namespace/keys/k`. A queue's items are keys under `namespace/queues/`, in the order
in which they were created.
"""

from __future__ import annotations

import asyncio
import os
import random
import weakref
from collections.abc import Callable
from typing import Any

from aetcd import rpc

from aiocomm import _net as net
from aiocomm._net.tasks import pauses
from aiocomm._store.base import StoreConnectionError
from aiocomm._store.memory import added
from aiocomm._store.wire import Op, Result

# etcd's default limits for a transaction are 128 operations and 1.5 MiB.
_BATCH_KEYS = 64
_BATCH_BYTES = 1 << 20
_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.keepalive_time_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}
_jitter = random.SystemRandom()

Span = dict[str, bytes]


def _below(directory: bytes) -> Span:
    return {"key": directory + b"/", "range_end": directory + b"0"}  # "0" follows "/".


def _read(span: Span, **options: Any) -> Any:
    return rpc.RequestOp(request_range=rpc.RangeRequest(**span, **options))


def _put(span: Span, value: bytes) -> Any:
    return rpc.RequestOp(request_put=rpc.PutRequest(**span, value=value))


class EtcdTable:
    def __init__(self, address: net.Address, namespace: bytes) -> None:
        self._address = address
        self._keys, self._queues = namespace + b"/keys", namespace + b"/queues"
        self._channel = rpc.insecure_channel(f"dns:///{address}", options=list(_OPTIONS.items()))
        self._kv = rpc.KVStub(self._channel)
        self._watches = rpc.WatchStub(self._channel)
        self._has_answered = False
        self._turns: weakref.WeakValueDictionary[bytes, asyncio.Lock] = weakref.WeakValueDictionary()

    async def close(self) -> None:
        await self._channel.close()

    async def execute(self, op: Op, fields: list[bytes], number: int) -> Result:
        try:
            return await self._execute(op, fields, number)
        except rpc.AioRpcError as error:
            if "too large" in error.details() or "larger than max" in error.details():
                raise ValueError(
                    f"etcd refused so large a value ({error.details()}): raise its --max-request-bytes"
                ) from None
            raise StoreConnectionError(f"the etcd at {self._address} failed: {error.details()}") from error

    async def _execute(self, op: Op, fields: list[bytes], number: int) -> Result:
        match op:
            case Op.SET | Op.MULTI_SET:
                await self._set(dict(zip(fields[::2], fields[1::2], strict=True)))
                return 0
            case Op.GET | Op.MULTI_GET:
                return await self._get(fields)
            case Op.CHECK:
                return int(await self._first_absent(fields, 0, self._either) < len(fields))
            case Op.WAIT | Op.QUEUE_WAIT:
                await self._wait(fields, self._either if op == Op.WAIT else lambda key: [self._queue(key)])
                return 0
            case Op.ADD:
                return int(await self._update(fields[0], lambda old: _counted(fields[0], old, number)))
            case Op.APPEND:
                await self._update(fields[0], lambda old: (old or b"") + fields[1])
                return 0
            case Op.COMPARE_SET:
                key, expected, desired = fields
                value = await self._update(key, lambda old: desired if (old or b"") == expected else None)
                return [expected if value is None else value]
            case Op.DELETE_KEY:
                return await self._delete(self._key(fields[0]))
            case Op.NUM_KEYS:
                return int((await self._range(_below(self._keys), count_only=True)).count)
            case Op.LIST_KEYS:
                found = await self._range(_below(self._keys), keys_only=True)
                return [pair.key[len(self._keys) + 1 :] for pair in found.kvs]
            case Op.QUEUE_PUSH:
                item = {"key": self._queue(fields[0])["key"] + os.urandom(16).hex().encode()}
                await self._transact([_put(item, fields[1])])
                return 0
            case Op.QUEUE_LEN:
                return int((await self._range(self._queue(fields[0]), count_only=True)).count)
            case Op.QUEUE_POP:
                return await self._pop(fields[0])
        raise AssertionError(op)

    def _key(self, key: bytes) -> Span:
        return {"key": self._keys + b"/" + key}

    def _queue(self, key: bytes) -> Span:
        return _below(self._queues + b"/" + key.hex().encode())

    def _either(self, key: bytes) -> list[Span]:
        return [self._key(key), self._queue(key)]

    async def _transact(self, operations: list[Any], **conditions: Any) -> Any:
        request = rpc.TxnRequest(success=operations, **conditions)
        response = await self._kv.Txn(request, wait_for_ready=not self._has_answered)
        self._has_answered = True
        return response

    async def _range(self, span: Span, **options: Any) -> Any:
        return (await self._transact([_read(span, **options)])).responses[0].response_range

    async def _delete(self, span: Span) -> int:
        response = await self._transact([rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(**span))])
        return int(response.responses[0].response_delete_range.deleted)

    async def _set(self, pairs: dict[bytes, bytes]) -> None:
        batch: list[Any] = []
        size = 0
        for key, value in pairs.items():
            if batch and (len(batch) == _BATCH_KEYS or size + len(key) + len(value) > _BATCH_BYTES):
                await self._transact(batch)
                batch, size = [], 0
            batch.append(_put(self._key(key), value))
            size += len(key) + len(value)
        await self._transact(batch)

    async def _get(self, keys: list[bytes]) -> list[bytes]:
        values: list[bytes] = []
        while batch := keys[len(values) : len(values) + _BATCH_KEYS]:
            response = await self._transact([_read(self._key(key)) for key in batch])
            found = [each.response_range.kvs for each in response.responses]
            if all(found):
                values += [pairs[0].value for pairs in found]
            else:
                await self._wait(batch, lambda key: [self._key(key)])
        return values

    async def _first_absent(
        self, keys: list[bytes], start: int, places: Callable[[bytes], list[Span]]
    ) -> int:
        """Its index, or the number of keys if all are there."""
        for first in range(start, len(keys), _BATCH_KEYS):
            batch = [places(key) for key in keys[first : first + _BATCH_KEYS]]
            response = await self._transact(
                [_read(span, count_only=True) for spans in batch for span in spans]
            )
            counts = (each.response_range.count for each in response.responses)
            for index, spans in enumerate(batch, first):
                if not sum(next(counts) for _ in spans):
                    return index
        return len(keys)

    async def _wait(self, keys: list[bytes], places: Callable[[bytes], list[Span]]) -> None:
        index = 0
        while (index := await self._first_absent(keys, index, places)) < len(keys):
            await self._until_written(keys[index], places)

    async def _until_written(self, key: bytes, places: Callable[[bytes], list[Span]]) -> None:
        # Each wait has a stream of its own on the one connection, so cancelling it upsets no other.
        spans = places(key)
        stream = self._watches.Watch(rpc.WatchRequest(create_request=span) for span in spans)
        try:
            unconfirmed = len(spans)
            async for response in stream:
                if response.events or response.canceled:
                    return
                unconfirmed -= 1
                # Looking again is quicker than a watch from a past revision, which etcd serves at 10 Hz.
                if not unconfirmed and await self._first_absent([key], 0, places):
                    return
        finally:
            stream.cancel()

    async def _update(self, key: bytes, change: Callable[[bytes | None], bytes | None]) -> Any:
        """Replace the value atomically, unless `change` gives None, and give the value that stands."""
        span = self._key(key)
        backoff = pauses(0.002, 1.0)
        async with self._turns.setdefault(key, asyncio.Lock()):  # Our own tasks need not collide.
            while True:
                pairs = (await self._range(span)).kvs
                old, revision = (pairs[0].value, pairs[0].mod_revision) if pairs else (None, 0)
                if (new := change(old)) is None:
                    return old
                unchanged = rpc.Compare(**span, target="MOD", result="EQUAL", mod_revision=revision)
                if (await self._transact([_put(span, new)], compare=[unchanged])).succeeded:
                    return new
                await asyncio.sleep(_jitter.uniform(0, next(backoff)))

    async def _pop(self, key: bytes) -> list[bytes]:
        while pairs := (
            await self._range(self._queue(key), limit=1, sort_order="ASCEND", sort_target="CREATE")
        ).kvs:
            if await self._delete({"key": pairs[0].key}):
                return [pairs[0].value]
        return []


def _counted(key: bytes, old: bytes | None, amount: int) -> bytes:
    return b"%d" % added(key, b"0" if old is None else old, amount)
