"""A client's connection, once it is greeted: any number of requests in flight on one socket."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import select
import socket
import time
from collections import deque
from typing import Any

from aiocomm import _net as net
from aiocomm._runtime import forking, monitor
from aiocomm._store import wire
from aiocomm._store.errors import StoreConnectionError
from aiocomm._store.outbox import Outbox
from aiocomm._store.spinning import SLICE, Spinner
from aiocomm._store.wire import Op

_READ_SIZE = 32 << 10
#: A client that only joins a job makes fewer requests than this, and never spins.
_WARM_UP = 8


class Connection:
    """Belongs to the running loop. With `numbered` false it speaks to torch's server."""

    def __init__(self, sock: socket.socket, address: net.Address, numbered: bool) -> None:
        self.numbered = numbered
        self._sock = sock
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._pid = forking.pid
        self._inbox = bytearray()
        self._outbox = Outbox()
        self._sequence = 0
        self._pending: dict[int, asyncio.Future[Any]] = {}
        if numbered:
            self._replies = wire.read_numbered_replies(self._inbox)
        else:
            self._asked: deque[tuple[int, int, int]] = deque()
            self._replies = wire.read_torch_replies(self._inbox, self._asked)
        self._failure: str | None = None
        self._flush_due = self._writing = False
        self._watchdog = net.Watchdog.of(self._loop)
        self._resumed_at = 0.0
        self._spinner: Spinner | None = None
        self._readers = net.Readers.of(self._loop)
        try:
            self._readers.add(sock.fileno(), Connection._receive, self)
        except BaseException:
            sock.close()
            raise

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def check_usable(self) -> None:
        if self._pid != forking.pid or asyncio.get_running_loop() is not self._loop:
            raise RuntimeError(
                "a TCPStore belongs to the process and event loop that made it: "
                "use `await store.clone()` on another loop, and TCPStore.connect in a forked child"
            )
        if self._failure is not None:
            raise StoreConnectionError(self._failure)

    async def request(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
        self.check_usable()
        sequence = self.post(op, fields, number)
        future = self._pending[sequence] = self._loop.create_future()
        timer = None
        try:
            if sequence - 1 in self._pending:
                self._flush_soon()  # Other tasks are at it too: one system call can serve all.
            else:
                self._flush()
                if (
                    sequence >= _WARM_UP
                    and time.monotonic() - self._resumed_at < SLICE
                    and self._failure is None
                    and self._spin()
                ):
                    self._receive()
                    if future.done():
                        return future.result()
            if timeout != math.inf:
                timer = self._loop.call_later(timeout, self._expire, future)
            result = await future
            self._resumed_at = time.monotonic()
            return result
        finally:
            if timer is not None:
                timer.cancel()
            abandoned = self._pending.pop(sequence, None) is not None
            if abandoned and self.numbered and op in wire.MAY_WAIT and not self._loop.is_closed():
                self.post(Op.WITHDRAW, [], sequence)
                self._flush_soon()

    def post(self, op: Op, fields: list[bytes], number: int, *, answered: bool = True) -> int:
        """Queue a request to go out with the next one, and give its sequence number."""
        sequence = self._sequence
        self._sequence = (sequence + 1) & wire.SEQUENCE_MASK
        if self.numbered:
            self._outbox.add(wire.encode_request(op, fields, number))
        else:
            self._outbox.add(wire.encode_torch_request(op, fields, number))
            if answered:
                self._asked.append((sequence, op, len(fields)))
        return sequence

    def close(self) -> None:
        """Close from any thread. A forked child leaves its parent's loop and connection alone."""
        reason = f"the store at {self._address} is closed"
        if self._pid != forking.pid:
            self._sock.close()
        elif not self._loop.is_running() or asyncio._get_running_loop() is self._loop:
            self._fail(reason)
        else:
            monitor.notify(self._loop, self._fail, reason)
            # That loop may be blocked, and the server should learn now that we have left.
            self._failure = self._failure or reason
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_RDWR)

    def _spin(self) -> bool:
        if self._spinner is None:
            poller = select.poll()
            poller.register(self._sock, select.POLLIN)
            self._spinner = Spinner(functools.partial(poller.poll, 0))
        return bool(self._spinner.spin())

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        outbox = self._outbox
        if not outbox.size or self._failure is not None:
            return
        try:
            outbox.send(self._sock)
        except OSError as error:
            self._lost(error)
            return
        self._watchdog.sent_on(self._sock)
        if self._writing != bool(outbox.size):
            self._writing = not self._writing
            if self._writing:
                self._loop.add_writer(self._sock.fileno(), self._flush)
            else:
                self._loop.remove_writer(self._sock.fileno())

    def _receive(self) -> None:
        try:
            data = self._sock.recv(_READ_SIZE)
            if not data:
                raise ConnectionError("its host closed it, died or went silent")
            self._inbox += data
            while reply := next(self._replies):
                sequence, result = reply
                future = self._pending.pop(sequence, None)
                if future is None or future.done():
                    continue
                if isinstance(result, ValueError):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        except BlockingIOError:
            pass
        except (OSError, wire.ProtocolError) as error:
            self._lost(error)

    def _expire(self, future: asyncio.Future[Any]) -> None:
        if self._failure is None:
            self._receive()  # Our loop may have been the late one.
        if not future.done():
            future.set_exception(TimeoutError())

    def _lost(self, error: Exception) -> None:
        reason = f"lost the connection to the store at {self._address}: {error}"
        if not self.numbered:
            reason += " (torch's server also hangs up on a request that it cannot serve)"
        self._fail(reason)

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        pending, self._pending = self._pending, {}
        self._readers.remove(self._sock.fileno())
        if not self._loop.is_closed():
            if self._writing:
                self._writing = False
                self._loop.remove_writer(self._sock.fileno())
            for future in pending.values():
                if not future.done():
                    future.set_exception(StoreConnectionError(self._failure))
        self._outbox = Outbox()
        self._sock.close()
