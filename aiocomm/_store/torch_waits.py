"""Waiting on torch's servers, which hold one wait for each connection.

A few waits get connections of their own. Any beyond those poll through the main connection.
"""

from __future__ import annotations

import asyncio
import math
from typing import Any

from aiocomm._store.base import LAST_LOOK, pauses, within
from aiocomm._store.connection import Connection
from aiocomm._store.dialling import Route
from aiocomm._store.wire import Op

MAX_CONNECTIONS = 8
#: The legacy server does not wake a waiter when compare_set creates its key.
_RECHECK_SECONDS = 1.0
#: Tasks that poll slow down as they multiply, to about this many requests a second in all.
_POLLS_A_SECOND = 4000


class TorchWaits:
    def __init__(self, main: Connection, route: Route) -> None:
        self._main = main
        self._route = route
        self._idle: list[Connection] = []
        self._open: set[Connection] = set()
        self._busy = self._polling = 0

    async def execute(self, op: Op, keys: list[bytes], number: int, timeout: float) -> Any:
        self._main.check_usable()
        if not keys:
            return 0 if op == Op.WAIT else []
        if op == Op.BARRIER:
            # The arrival has to be counted, however short the timeout.
            async with within(max(timeout, LAST_LOOK)):
                return await self._barrier(keys, number)
        async with within(timeout):
            backoff = pauses(0.001, 0.1)
            while (result := await self._attempt(op, keys)) is None:
                if self._busy < MAX_CONNECTIONS:
                    await self._wait_apart(op, keys, 0)
                    if (result := await self._attempt(op, keys)) is not None:
                        break
                await self._pause(next(backoff))
            return result

    def close(self) -> None:
        for connection in list(self._open):
            connection.close()

    async def _ask(self, op: Op, keys: list[bytes]) -> Any:
        return await self._main.request(op, keys, 0, math.inf)

    async def _attempt(self, op: Op, keys: list[bytes]) -> Any:
        if op == Op.QUEUE_WAIT:
            return 0 if await self._ask(Op.QUEUE_LEN, keys) else None
        # The legacy server hangs up on a read of an absent key.
        if await self._ask(Op.CHECK, keys):
            return None
        if op == Op.WAIT:
            return 0
        values = await self._ask(op, keys)
        # The other one gives an empty value for a key that has been deleted since the check.
        return values if all(values) or not await self._ask(Op.CHECK, keys) else None

    async def _barrier(self, keys: list[bytes], size: int) -> int:
        if self._busy < MAX_CONNECTIONS:
            await self._wait_apart(Op.BARRIER, keys, size)
            return 0
        # Arriving with ADD instead would release everyone who waits.
        self._main.post(Op.BARRIER, keys, size, answered=False)
        await self._ask(Op.CANCEL_WAIT, [])
        backoff = pauses(0.001, 0.1)
        while (count := await self._attempt(Op.GET, keys)) is None or int(count[0]) < size:
            await self._pause(next(backoff))
        return 0

    async def _pause(self, pause: float) -> None:
        self._polling += 1
        try:
            await asyncio.sleep(max(pause, self._polling / _POLLS_A_SECOND))
        finally:
            self._polling -= 1

    async def _wait_apart(self, op: Op, keys: list[bytes], size: int) -> None:
        """Pass a barrier, or return when the keys may be there."""
        connection = None
        self._busy += 1
        try:
            connection = self._idle.pop() if self._idle else await self._route.connect(math.inf, retry=False)
            self._open.add(connection)
            self._main.check_usable()
            if op == Op.BARRIER:
                await connection.request(op, keys, size, math.inf)
            elif not await self._released(connection, op, keys):
                return
            # The server keeps a waiter that a push released, and would wake it again.
            if op in (Op.GET, Op.MULTI_GET, Op.BARRIER):
                self._idle.append(connection)
                connection = None
        finally:
            self._busy -= 1
            if connection is not None:
                self._open.discard(connection)
                connection.close()

    async def _released(self, connection: Connection, op: Op, keys: list[bytes]) -> bool:
        """False if the keys came and the server did not say so, which leaves `connection` waiting."""
        waiting = asyncio.create_task(connection.request(Op.WAIT, keys, 0, math.inf))
        try:
            while not (await asyncio.wait([waiting], timeout=_RECHECK_SECONDS))[0]:
                if await self._attempt(op, keys) is not None:
                    return False
            return not waiting.result()
        finally:
            if not waiting.cancel():
                waiting.exception()  # The main connection may have reported the same loss first.
