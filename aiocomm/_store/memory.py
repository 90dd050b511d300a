"""A store's contents in memory: the table, which does no I/O, and the store that is no more than one."""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from aiocomm._compat import RLock
from aiocomm._net.tasks import within
from aiocomm._runtime import monitor
from aiocomm._store.base import DEFAULT_TIMEOUT, Store, Timeout
from aiocomm._store.wire import MAX_STORED, Result, StoreOp, name_of

# As C++'s stoll, which torch's server uses: leading spaces and trailing text are ignored.
_COUNTER = re.compile(rb"\s*+([+-]?)0*(\d{1,20})")
_HALF = 1 << 63


def added(key: bytes, stored: bytes | bytearray, amount: int) -> int:
    """The counter written in `stored` plus `amount`, wrapping at 64 bits."""
    match = _COUNTER.match(stored)
    if match is None or not -_HALF <= (value := int(match[1] + match[2])) < _HALF:
        raise ValueError(f"cannot add to the key {name_of(key)}: its value is not a 64-bit decimal integer")
    return (value + amount + _HALF) % (2 * _HALF) - _HALF


@dataclass(eq=False, slots=True)
class Waiter:
    op: int
    keys: list[bytes]
    number: int
    #: Called from inside the write that ends the wait. It must not use the table.
    wake: Callable[[Result], object]
    #: The key it is filed under. Those before it have been seen, so a wait costs O(keys) in all.
    position: int = 0


class StoreTable:
    def __init__(self) -> None:
        self._values: dict[bytes, bytes | bytearray] = {}
        self._queues: dict[bytes, deque[bytes]] = {}
        self._waiting: dict[bytes, dict[Waiter, None]] = {}
        # By key and then by size, so that an arrival does not visit those who came before.
        self._barriers: dict[bytes, dict[int, dict[Waiter, None]]] = {}

    def execute(self, op: int, fields: list[bytes], number: int) -> Result | None:
        """The result, or None if the request has to `park`. A ValueError changes nothing."""
        return _HANDLERS[op](self, fields, number)

    def peek(self, keys: list[bytes]) -> list[bytes]:
        """The values, with an empty one for each absent key."""
        return [self._value(key) if key in self._values else b"" for key in keys]

    def park(self, op: int, keys: list[bytes], number: int, wake: Callable[[Result], object]) -> Waiter:
        waiter = Waiter(op, keys, number, wake)
        if op == StoreOp.BARRIER:
            self._barriers.setdefault(keys[0], {}).setdefault(number, {})[waiter] = None
        else:
            self._advance(waiter)
        return waiter

    def withdraw(self, waiter: Waiter) -> None:
        """Forget `waiter`, if it still waits."""
        key = waiter.keys[waiter.position]
        if waiter.op == StoreOp.BARRIER:
            sizes = self._barriers.get(key, {})
            sizes.get(waiter.number, {}).pop(waiter, None)
            if not sizes.get(waiter.number):
                sizes.pop(waiter.number, None)
            if not sizes:
                self._barriers.pop(key, None)
        elif (waiters := self._waiting.get(key)) is not None:
            waiters.pop(waiter, None)
            if not waiters:
                del self._waiting[key]

    def _advance(self, waiter: Waiter) -> None:
        op, keys = waiter.op, waiter.keys
        # Going all the way round finds a key that has been deleted since it was seen.
        for step in range(len(keys)):
            position = (waiter.position + step) % len(keys)
            key = keys[position]
            is_set = op != StoreOp.QUEUE_WAIT and key in self._values
            if not (is_set or (key in self._queues and op in (StoreOp.WAIT, StoreOp.QUEUE_WAIT))):
                waiter.position = position
                self._waiting.setdefault(key, {})[waiter] = None
                return
        waiter.wake(0 if op in (StoreOp.WAIT, StoreOp.QUEUE_WAIT) else self.peek(keys))

    def _wake(self, key: bytes) -> None:
        for waiter in self._waiting.pop(key, ()):
            self._advance(waiter)

    def _value(self, key: bytes) -> bytes:
        value = self._values[key]
        if isinstance(value, bytearray):
            value = self._values[key] = bytes(value)
        return value

    def _set(self, fields: list[bytes], _: int) -> int:
        keys = fields[::2]
        self._values.update(zip(keys, fields[1::2], strict=True))
        if self._waiting:
            for key in keys:
                self._wake(key)
        return 0

    def _get(self, keys: list[bytes], _: int) -> list[bytes] | None:
        try:
            return list(map(self._value, keys))
        except KeyError:
            return None

    def _compare_set(self, fields: list[bytes], _: int) -> list[bytes]:
        key, expected, desired = fields
        if self._values.get(key, b"") == expected:
            self._set([key, desired], 0)
        return [self._value(key) if key in self._values else expected]

    def _add(self, fields: list[bytes], amount: int) -> int:
        (key,) = fields
        total = added(key, self._values.get(key, b"0"), amount)
        self._values[key] = b"%d" % total
        if key in self._waiting:
            self._wake(key)
        if sizes := self._barriers.get(key):
            for size in [size for size in sizes if size <= total]:
                for waiter in sizes.pop(size):
                    waiter.wake(0)
            if not sizes:
                del self._barriers[key]
        return total

    def _barrier(self, fields: list[bytes], size: int) -> int | None:
        return 0 if self._add(fields, 1) >= size else None

    def _append(self, fields: list[bytes], _: int) -> int:
        key, extra = fields
        value = self._values.get(key, b"")
        if len(value) + len(extra) > MAX_STORED:
            raise ValueError(f"cannot append to the key {name_of(key)}: it would pass {MAX_STORED:,} bytes")
        # A bytearray, until it is read, keeps a run of appends linear.
        grown = value if isinstance(value, bytearray) else bytearray(value)
        grown += extra
        self._values[key] = grown
        self._wake(key)
        return 0

    def _check(self, keys: list[bytes], _: int) -> int:
        return 0 if all(key in self._values or key in self._queues for key in keys) else 1

    def _wait(self, keys: list[bytes], _: int) -> int | None:
        return None if self._check(keys, 0) else 0

    def _delete(self, keys: list[bytes], _: int) -> int:
        return int(self._values.pop(keys[0], None) is not None)

    def _push(self, fields: list[bytes], _: int) -> int:
        key, item = fields
        self._queues.setdefault(key, deque()).append(item)
        self._wake(key)
        return 0

    def _pop(self, keys: list[bytes], _: int) -> list[bytes]:
        queue = self._queues.get(keys[0])
        if queue is None:
            return []
        if len(queue) == 1:
            del self._queues[keys[0]]
        return [queue.popleft()]

    def queue_length(self, keys: list[bytes], _: int = 0) -> int:
        return len(self._queues.get(keys[0], ()))


_HANDLERS: dict[int, Callable[[StoreTable, list[bytes], int], Result | None]] = {
    StoreOp.SET: StoreTable._set,
    StoreOp.MULTI_SET: StoreTable._set,
    StoreOp.GET: StoreTable._get,
    StoreOp.MULTI_GET: StoreTable._get,
    StoreOp.COMPARE_SET: StoreTable._compare_set,
    StoreOp.ADD: StoreTable._add,
    StoreOp.BARRIER: StoreTable._barrier,
    StoreOp.APPEND: StoreTable._append,
    StoreOp.CHECK: StoreTable._check,
    StoreOp.WAIT: StoreTable._wait,
    StoreOp.DELETE_KEY: StoreTable._delete,
    StoreOp.NUM_KEYS: lambda table, _, __: len(table._values),
    StoreOp.LIST_KEYS: lambda table, _, __: list(table._values),
    StoreOp.QUEUE_PUSH: StoreTable._push,
    StoreOp.QUEUE_POP: StoreTable._pop,
    StoreOp.QUEUE_LEN: StoreTable.queue_length,
    StoreOp.QUEUE_WAIT: lambda table, keys, _: 0 if keys[0] in table._queues else None,
}


def settle(future: asyncio.Future[Any], outcome: object) -> None:
    """Give `future` a result or an exception, from any thread, unless it is done by then."""

    def deliver() -> None:
        if future.done():
            return
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    monitor.notify(future.get_loop(), deliver)


class MemoryStore(Store):
    """A store in this process's memory. Any loop or thread may use it.

    `timeout` is the seconds that a call may take.
    """

    def __init__(self, *, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        super().__init__(timeout)
        self._table = StoreTable()
        # Reentrant, because a finalizer that closes the store can run while its thread holds this.
        self._lock = RLock()
        self._waits: set[asyncio.Future[Any]] = set()

    async def _execute(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
        await asyncio.sleep(0)  # A task that polls must not starve the one it is waiting for.
        with self._lock:
            if self._closed:
                raise self._closed_error()
            if (result := self._table.execute(op, fields, number)) is not None:
                return result
            future = asyncio.get_running_loop().create_future()
            waiter = self._table.park(op, fields, number, lambda result: settle(future, result))
            self._waits.add(future)
        try:
            async with within(timeout):
                return await future
        finally:
            with self._lock:
                self._waits.discard(future)
                self._table.withdraw(waiter)

    async def clone(self) -> Self:
        """Another handle on the same contents, which outlives this one. It does not wait."""
        twin = self._twin()
        twin._waits = set()
        return twin

    def close_now(self) -> None:
        with self._lock:
            super().close_now()
            for future in list(self._waits):
                settle(future, self._closed_error())
