"""Checks of what callers give a store. All stores have the limits of torch's server."""

from __future__ import annotations

import asyncio
import numbers
import operator
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TypeVar

from aiocomm import _net as net
from aiocomm._store.wire import MAX_KEY, MAX_KEYS, MAX_REQUEST, MAX_VALUE

Key = str | bytes
Value = str | bytes | bytearray | memoryview
Timeout = float | timedelta
T = TypeVar("T")

_ITEMS_IN_A_TURN = 2048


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
