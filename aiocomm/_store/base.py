"""The interface of every store, written once over a single method that each kind provides."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import copy
import functools
import math
import numbers
import operator
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, Self, TypeVar

from aiocomm import _net as net
from aiocomm._errors import CommError, CommTimeoutError, Error, RendezvousError
from aiocomm._net.tasks import pauses as pauses
from aiocomm._net.tasks import within as within
from aiocomm._runtime.shielding import shielded
from aiocomm._store.wire import MAX_KEY, MAX_KEYS, MAX_REQUEST, MAX_VALUE, StoreOp, name_of

Key = str | bytes
Value = str | bytes | bytearray | memoryview
Timeout = float | timedelta
T = TypeVar("T")

_ITEMS_IN_A_TURN = 2048
DEFAULT_TIMEOUT = 300.0
#: How long one round trip is given when the caller's own time is up.
LAST_LOOK = 0.5

_Turn = tuple[asyncio.AbstractEventLoop, int, bytes]
_turns_to_pop: weakref.WeakValueDictionary[_Turn, asyncio.Lock] = weakref.WeakValueDictionary()
_putting_back: dict[asyncio.Task[None], Store] = {}


class StoreConnectionError(RendezvousError, ConnectionError):
    """The store is out of reach: its connection was lost, or it has been closed."""


class CorruptStoreLinkError(StoreConnectionError, CommError):
    """A request or a reply was damaged on the way, which has ended the connection."""


class NoStoreError(StoreConnectionError):
    """Nothing listens at the address."""


class QueueEmptyError(Error):
    """`queue_pop(block=False)` found no item."""


def seconds(timeout: Timeout) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, float | int | numbers.Real):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more (math.inf for none), not {timeout}")
    return float(timeout)


def encode_key(prefix: bytes, key: Key) -> bytes:
    if isinstance(key, str):
        key = key.encode("utf-8", "surrogateescape")
    elif not isinstance(key, bytes):
        raise TypeError(f"a key must be a string, not {type(key).__name__}")
    key = prefix + key
    if len(key) > MAX_KEY:
        raise ValueError(f"a key may have {MAX_KEY:,} bytes, prefixes included, and this has {len(key):,}")
    return key


def encode_value(value: Value) -> bytes:
    if isinstance(value, str):
        value = value.encode()
    elif not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"a value must be bytes or a string, not {type(value).__name__}: encode it first")
    size = value.nbytes if isinstance(value, memoryview) else len(value)
    if size > MAX_VALUE:
        raise ValueError(f"a value may have {MAX_VALUE:,} bytes and this has {size:,}: split it among keys")
    return bytes(value)


def integer(name: str, number: int) -> int:
    try:
        number = operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(number).__name__}") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"{name} must fit in a signed 64-bit integer")
    return number


def checked_address(host: str, port: int, lowest_port: int = 1) -> net.Address:
    if not lowest_port <= (port := integer("port", port)) <= 65535:
        raise ValueError(f"port must be from {lowest_port} to 65535, not {port}")
    return net.Address(net.bare_host(host), port)


async def encode_all(name: str, items: Iterable[T], encode: Callable[[T], bytes]) -> list[bytes]:
    if isinstance(items, str | bytes):
        raise TypeError(f"{name} must be a list, not one {type(items).__name__}: put it in brackets")
    encoded = []
    for count, item in enumerate(items, 1):
        if count > MAX_KEYS:
            raise ValueError(f"one call takes at most {MAX_KEYS:,} {name}: make several")
        encoded.append(encode(item))
        if not count % _ITEMS_IN_A_TURN:
            await asyncio.sleep(0)
    return within_one_request(encoded)


def within_one_request(fields: list[bytes]) -> list[bytes]:
    if (size := sum(map(len, fields))) > MAX_REQUEST:
        raise ValueError(f"one call may carry {MAX_REQUEST:,} bytes and this has {size:,}: make several")
    return fields


def _reschedule(clock: asyncio.Timeout, timeout: float) -> None:
    if timeout != math.inf:
        clock.reschedule(asyncio.get_running_loop().time() + timeout)


class Store(abc.ABC):
    """Keys and values shared among processes. Many tasks may use one store at once.

    Values come back as bytes; strings are stored as UTF-8. When a write returns, it has landed.
    A call that passes its timeout raises CommTimeoutError, and the store stays usable.
    """

    #: The `init_method` that reaches this store, if there is one.
    url: str | None = None
    _token = ""

    def __init__(self, timeout: Timeout = DEFAULT_TIMEOUT, prefix: bytes = b"") -> None:
        self._timeout = seconds(timeout)
        self._prefix = prefix
        self._closed = False

    @abc.abstractmethod
    async def _execute(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
        """What `StoreTable.execute` would give, once it gives something. Raises TimeoutError."""

    @abc.abstractmethod
    async def clone(self) -> Self:
        """Another client of the same store, for the running loop, to be closed on its own.

        Cancelling leaves nothing open.
        """

    def close_now(self) -> None:
        """Close without waiting, from any thread."""
        self._closed = True

    @property
    def timeout(self) -> float:
        """The seconds that a call may take, unless it is given a `timeout` of its own."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: Timeout) -> None:
        self._timeout = seconds(timeout)

    async def set(self, key: Key, value: Value) -> None:
        """Store `value` under `key`. If cancelled, the write may still land."""
        await self._call(StoreOp.SET, [encode_key(self._prefix, key), encode_value(value)])

    async def get(self, key: Key, timeout: Timeout | None = None) -> bytes:
        """The value, once `key` exists. `timeout` replaces the store's. Cancelling ends only this wait."""
        values: list[bytes] = await self._wait_for(StoreOp.GET, [encode_key(self._prefix, key)], timeout)
        return values[0]

    async def add(self, key: Key, amount: int) -> int:
        """Add `amount` to the counter `key`, from 0, and give the total. If cancelled, it may still count."""
        total: int = await self._call(StoreOp.ADD, [encode_key(self._prefix, key)], integer("amount", amount))
        return total

    async def compare_set(self, key: Key, expected: Value, desired: Value) -> bytes:
        """Store `desired` if the value is `expected` (empty, for an absent key), and give the value.

        As in torch, a key that stays absent gives `expected`. If cancelled, the write may still land.
        """
        fields = [encode_key(self._prefix, key), encode_value(expected), encode_value(desired)]
        values: list[bytes] = await self._call(StoreOp.COMPARE_SET, fields)
        return values[0]

    async def append(self, key: Key, value: Value) -> None:
        """Add `value` to the end of the key's, creating it. If cancelled, the write may still land."""
        await self._call(StoreOp.APPEND, [encode_key(self._prefix, key), encode_value(value)])

    async def wait(self, keys: Iterable[Key], timeout: Timeout | None = None) -> None:
        """Return once all `keys` exist. `timeout` replaces the store's. Cancelling ends only this wait."""
        await self._wait_for(StoreOp.WAIT, await self._keys(keys), timeout)

    async def check(self, keys: Iterable[Key]) -> bool:
        """Whether all the keys exist now. Cancelling changes nothing."""
        return not await self._call(StoreOp.CHECK, await self._keys(keys))

    async def delete_key(self, key: Key) -> bool:
        """Remove the key, and say whether it existed. If cancelled, it may still be removed."""
        return bool(await self._call(StoreOp.DELETE_KEY, [encode_key(self._prefix, key)]))

    async def multi_get(self, keys: Iterable[Key], timeout: Timeout | None = None) -> list[bytes]:
        """The values, once all `keys` exist. `timeout` replaces the store's. Cancelling ends the wait."""
        values: list[bytes] = await self._wait_for(StoreOp.MULTI_GET, await self._keys(keys), timeout)
        return values

    async def multi_set(self, keys: Iterable[Key], values: Iterable[Value]) -> None:
        """Store each of `values` under its one of `keys`. If cancelled, the writes may still land."""
        names, contents = await self._keys(keys), await encode_all("values", values, encode_value)
        if len(names) != len(contents):
            raise ValueError(f"multi_set got {len(names)} keys and {len(contents)} values: give one for each")
        fields = names + contents
        fields[::2], fields[1::2] = names, contents
        await self._call(StoreOp.MULTI_SET, within_one_request(fields))

    async def num_keys(self) -> int:
        """The number of keys, not counting queues. Cancelling changes nothing."""
        count: int = await self._call(StoreOp.NUM_KEYS, [])
        return count

    async def list_keys(self) -> list[str]:
        """The keys, in no set order. Cancelling changes nothing."""
        start = len(self._prefix)
        keys = await self._call(StoreOp.LIST_KEYS, [])
        return [key[start:].decode(errors="surrogateescape") for key in keys if key.startswith(self._prefix)]

    async def barrier(self, name: Key, size: int, timeout: Timeout | None = None) -> None:
        """Return once `size` callers have arrived. A name serves once: later callers pass at once.

        `timeout` replaces the store's.
        A caller that is cancelled or times out may stay counted.
        """
        if integer("size", size) < 1:
            raise ValueError(f"the size of a barrier must be at least 1, not {size}")
        key, limit = encode_key(self._prefix, name), self._limit(timeout)
        try:
            await self._barrier(key, size, limit)
        except TimeoutError:
            arrived = "not all"
            with contextlib.suppress(TimeoutError):
                (count,) = await self._execute(StoreOp.GET, [self._barrier_counter(key)], 0, LAST_LOOK)
                if int(count) >= size:
                    return
                arrived = f"only {int(count)}"
            raise CommTimeoutError(
                f"the barrier {self._names([key])} in {self!r} waited {limit:g} s, "
                f"and {arrived} of its {size} callers arrived"
            ) from None

    def _barrier_counter(self, key: bytes) -> bytes:
        return encode_key(key, "/num_members")

    async def _barrier(self, key: bytes, size: int, timeout: float) -> None:
        # These are the keys of torch's PrefixStore.barrier, so the two can meet.
        counter, gate = self._barrier_counter(key), key + b"/last_member"
        deadline = time.monotonic() + timeout
        if await self._execute(StoreOp.ADD, [counter], 1, max(timeout, LAST_LOOK)) >= size:
            await self._execute(StoreOp.SET, [gate, b"1"], 0, max(timeout, LAST_LOOK))
        else:
            await self._execute(StoreOp.WAIT, [gate], 0, max(deadline - time.monotonic(), 0))

    async def queue_push(self, key: Key, value: Value) -> None:
        """Put `value` at the back of the queue `key`. If cancelled, it may still be put."""
        await self._call(StoreOp.QUEUE_PUSH, [encode_key(self._prefix, key), encode_value(value)])

    async def queue_len(self, key: Key) -> int:
        """The number of items in the queue `key`. Cancelling changes nothing."""
        length: int = await self._call(StoreOp.QUEUE_LEN, [encode_key(self._prefix, key)])
        return length

    async def queue_pop(self, key: Key, block: bool = True, timeout: Timeout | None = None) -> bytes:
        """Take the item at the front of the queue `key`; without `block`, raise QueueEmptyError if none.

        `timeout` replaces the store's.
        Cancelling loses nothing: an item that was already on its way goes to the back of the queue.
        """
        queue, limit = encode_key(self._prefix, key), self._limit(timeout)
        if block:
            # Taking turns keeps a push from waking every task that waits here.
            turn = _turns_to_pop.setdefault((asyncio.get_running_loop(), id(self), queue), asyncio.Lock())
            deadline = time.monotonic() + limit
            with contextlib.suppress(TimeoutError):
                async with within(limit) as clock, turn:
                    while True:
                        await self._execute(StoreOp.QUEUE_WAIT, [queue], 0, math.inf)
                        # Cutting a pop short would send its item to the back of the queue.
                        _reschedule(clock, max(deadline - time.monotonic(), LAST_LOOK))
                        if items := await self._pop(queue):
                            return items[0]
                        _reschedule(clock, deadline - time.monotonic())
        with contextlib.suppress(TimeoutError):
            async with within(LAST_LOOK if block else max(limit, LAST_LOOK)):
                if items := await self._pop(queue):
                    return items[0]
                if not block:
                    raise QueueEmptyError(f"the queue {self._names([queue])} is empty")
        raise CommTimeoutError(f"queue_pop waited {limit:g} s for {self._names([queue])} in {self!r}")

    async def _pop(self, queue: bytes) -> list[bytes]:
        popping: asyncio.Task[list[bytes]] = asyncio.create_task(
            self._execute(StoreOp.QUEUE_POP, [queue], 0, math.inf)
        )
        try:
            return await shielded(popping)
        except asyncio.CancelledError:
            task = asyncio.create_task(self._put_back(queue, popping))
            _putting_back[task] = self
            task.add_done_callback(_putting_back.pop)
            raise

    async def _put_back(self, queue: bytes, popping: asyncio.Task[list[bytes]]) -> None:
        with contextlib.suppress(StoreConnectionError):
            for item in await popping:
                await self._execute(StoreOp.QUEUE_PUSH, [queue, item], 0, math.inf)

    async def close(self) -> None:
        """Fail the calls under way with StoreConnectionError. Repeatable. Cancelling still closes."""
        try:
            ours = [task for task, store in _putting_back.copy().items() if store is self]
            if ours := [task for task in ours if task.get_loop() is asyncio.get_running_loop()]:
                await asyncio.wait(ours, timeout=10 * LAST_LOOK)
        finally:
            self.close_now()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url or ''})"

    def _twin(self) -> Self:
        if self._closed:
            raise self._closed_error()
        return copy.copy(self)

    def _closed_error(self) -> StoreConnectionError:
        return StoreConnectionError(f"{self!r} is closed")

    def _limit(self, timeout: Timeout | None) -> float:
        return self._timeout if timeout is None else seconds(timeout)

    async def _keys(self, keys: Iterable[Key]) -> list[bytes]:
        return await encode_all("keys", keys, functools.partial(encode_key, self._prefix))

    def _names(self, keys: list[bytes]) -> str:
        names = ", ".join(name_of(key[len(self._prefix) :]) for key in keys[:4])
        return names if len(keys) <= 4 else f"{names} and {len(keys) - 4} more"

    async def _call(self, op: StoreOp, fields: list[bytes], number: int = 0) -> Any:
        limit = max(self._timeout, LAST_LOOK)
        try:
            return await self._execute(op, fields, number, limit)
        except TimeoutError:
            raise CommTimeoutError(f"{self!r} did not answer {op.name.lower()} in {limit:g} s") from None

    async def _wait_for(self, op: StoreOp, keys: list[bytes], timeout: Timeout | None) -> Any:
        limit = self._timeout if timeout is None else seconds(timeout)
        try:
            return await self._execute(op, keys, 0, limit)
        except TimeoutError:
            pass
        # Our own loop may have been the late one, and a timeout of 0 must find a key that is there.
        with contextlib.suppress(TimeoutError):
            if not await self._execute(StoreOp.CHECK, keys, 0, LAST_LOOK):
                return await self._execute(op, keys, 0, LAST_LOOK)
        raise CommTimeoutError(f"{op.name.lower()} waited {limit:g} s for {self._names(keys)} in {self!r}")


class PrefixStore(Store):
    """The keys of `store` that begin with `prefix/`. Closing it leaves `store` open."""

    def __init__(self, prefix: Key, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"store must be an aiocomm Store, not {type(store).__name__}")
        super().__init__(store.timeout, encode_key(store._prefix, prefix) + b"/")
        self.prefix = prefix
        self.store = store
        self._token, self._owns_store = store._token, False

    async def _execute(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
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


class MonitoredStore(Store):
    """Closing it cancels its calls, and their callers hear that it is closed."""

    def __init__(self, timeout: Timeout, prefix: bytes = b"") -> None:
        super().__init__(timeout, prefix)
        self._calls: set[asyncio.Task[Any]] = set()

    def _twin(self) -> Self:
        twin = super()._twin()
        twin._calls = set()
        return twin

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """Have the current task, which must be one call's own, ended by `_end_calls`."""
        if self._closed:
            raise self._closed_error()
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        # A caller that was cancelled as the store closed never collects the error.
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            yield
        except asyncio.CancelledError:
            if self._closed:
                raise self._closed_error() from None
            raise
        finally:
            self._calls.discard(task)

    def _end_calls(self) -> None:
        for call in self._calls:
            call.cancel()


def key_prefix(store: Store) -> bytes:
    """What `store` puts before every key."""
    return store._prefix


def proved_token(store: Store) -> str:
    """The token that `store` has proved, which also guards a group that meets through it."""
    return store._token
