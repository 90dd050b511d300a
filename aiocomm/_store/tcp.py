"""The store that is reached over TCP: one connection, how it is made, and the client on top."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import os
import random
import select
import socket
import time
import warnings
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from aiocomm import _net as net
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._net.tasks import pauses, within
from aiocomm._runtime import forking, monitor
from aiocomm._store import wire
from aiocomm._store.base import (
    DEFAULT_TIMEOUT,
    LAST_LOOK,
    CorruptStoreLinkError,
    NoStoreError,
    Store,
    StoreConnectionError,
    Timeout,
    checked_address,
    seconds,
)
from aiocomm._store.server import SLICE, Server, Spinner
from aiocomm._store.wire import MAY_WAIT, StoreOp

#: A client that only joins a job makes fewer requests than this, and never spins.
_WARM_UP = 8
T = TypeVar("T")
S = TypeVar("S", bound="TCPStore")
log = logging.getLogger("aiocomm.store")

#: A listener that stays silent for this long is dialled anew or, with no retries, is not a store.
PATIENCE = 5.0
#: An address that drops our packets must not keep us from the name's other addresses, or from its next.
_DIAL_SECONDS = 2.5
_jitter = random.SystemRandom()  # Ranks often seed `random` alike, and we must not draw from theirs.
MAX_CONNECTIONS = 8
#: The legacy server does not wake a waiter when compare_set creates its key.
_RECHECK_SECONDS = 1.0
#: Tasks that poll slow down as they multiply, to about this many requests a second in all.
_POLLS_A_SECOND = 4000


class ServerConnection:
    """Belongs to the running loop. With `numbered` false it speaks to torch's server."""

    def __init__(self, sock: socket.socket, address: net.Address, numbered: bool) -> None:
        self.numbered = numbered
        self._sock = sock
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._pid = forking.pid
        self._inbox = bytearray()
        self._receive_more = net.Inbox(sock, self._inbox).receive
        self._outbox = net.outbox_for(sock, self._flush)
        self._sequence = 0
        self._pending: dict[int, asyncio.Future[Any]] = {}
        if numbered:
            self._replies = wire.read_numbered_replies(self._inbox)
        else:
            self._asked: deque[tuple[int, int, int]] = deque()
            self._replies = wire.read_torch_replies(self._inbox, self._asked)
        self._failure: str | None = None
        self._failure_class: type[StoreConnectionError] = StoreConnectionError
        self._flush_due = self._writing = False
        self._watchdog = net.SocketWatchdog.of(self._loop)
        self._resumed_at = 0.0
        self._spinner: Spinner | None = None
        self._readers = net.Readers.of(self._loop)
        try:
            self._readers.add(sock.fileno(), ServerConnection._receive, self)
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
            raise self._failure_class(self._failure)

    async def request(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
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
                self.post(StoreOp.WITHDRAW, [], sequence)
                self._flush_soon()

    def post(self, op: StoreOp, fields: list[bytes], number: int, *, answered: bool = True) -> int:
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
            if not self._receive_more():
                raise ConnectionError("its host closed it, died or went silent")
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
        except (OSError, net.ProtocolError) as error:
            self._lost(error)

    def _expire(self, future: asyncio.Future[Any]) -> None:
        if self._failure is None:
            self._receive()  # Our loop may have been the late one.
        if not future.done():
            future.set_exception(TimeoutError())

    def _lost(self, error: Exception) -> None:
        reason = f"lost the connection to the store at {self._address}: {error}"
        if isinstance(error, net.CorruptionError):
            reason = f"the link with the store at {self._address} is corrupt: {error}"
            self._failure_class = CorruptStoreLinkError
        elif not self.numbered:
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
                    future.set_exception(self._failure_class(self._failure))
        self._outbox.clear()
        self._sock.close()


class StoreTimeoutError(CommTimeoutError, RendezvousError):
    """No store answered in time."""


class _HungUp(ConnectionError):
    pass


class _Silent(TimeoutError):
    pass


def _advice(problem: Exception) -> str:
    if isinstance(problem, net.UnknownNameError):
        return f": {problem}"
    if isinstance(problem, _HungUp):
        return (
            ": something else there accepts connections and hangs up, as a proxy does with nothing behind "
            "it. Check where that leads, or choose another port"
        )
    if isinstance(problem, _Silent):
        return (
            ": something else there accepts connections and stays silent, or the store's process is stopped. "
            "If it is not the store or its proxy, choose another port"
        )
    if isinstance(problem, ConnectionRefusedError):
        return (
            f" ({problem}): check that its host has started, with this port and not on loopback "
            "(127.0.0.1, or with no AIOCOMM_TOKEN a name that means loopback there)"
        )
    return f" ({problem}): check the address, and that no firewall blocks the port"


def _greeting() -> net.Handshake[bytes]:
    # torch's server needs the first five bytes in one piece.
    return (yield wire.VALIDATE + wire.PING + wire.HELLO, len(wire.HELLO))


def _time_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), LAST_LOOK)


@dataclass(repr=False)
class Route:
    """How to reach one server. After the first connection it keeps to the address that answered."""

    address: net.Address
    token: str
    allow_tokenless: bool
    ip: str | None = None
    local_ip: str = ""
    authenticated: bool = False
    _tried: str = ""
    _answered: bool = False

    async def connect(self, timeout: float, *, retry: bool) -> ServerConnection:
        """With `retry`, outlast a name that is unknown or stale, and a proxy with nothing behind it yet."""
        began, backoff, warned = time.monotonic(), pauses(0.002, 0.25), False
        deadline, looked_up = began + timeout, -math.inf
        ips: list[str] = []
        problem: Exception
        while True:
            try:
                if not ips or time.monotonic() - looked_up > net.LOOK_UP_PERIOD:
                    ips = await net.resolve(self.ip or self.address.host, _time_left(deadline))
                    looked_up = time.monotonic()
                return await self._attempt(ips, deadline)
            except (OSError, net.UnknownNameError) as error:
                log.debug("the store at %s did not answer: %s", self.address, error)
                problem, waited = error, time.monotonic() - began
            # A store hangs up too, while it is closing or is swamped by strangers.
            if not retry and not (isinstance(problem, _HungUp) and (self.ip or waited < LAST_LOOK)):
                if isinstance(problem, _Silent):
                    raise self._not_a_store(str(problem))
                raise NoStoreError(f"no store answers at {self._where}: {problem}")
            if waited >= timeout:
                raise StoreTimeoutError(
                    f"no store answered at {self._where} in {round(timeout, 2):g} s{_advice(problem)}"
                )
            unknown = isinstance(problem, net.UnknownNameError)
            if waited > net.WARN_AFTER and (unknown or isinstance(problem, _Silent)) and not warned:
                warned = True
                log.warning("still waiting for the store at %s%s", self._where, _advice(problem))
            pause = net.LOOK_UP_PERIOD if unknown else next(backoff)
            await asyncio.sleep(min(pause * _jitter.uniform(0.5, 1), timeout - waited))

    @property
    def _where(self) -> str:
        return f"{self.address}{'' if self._tried in ('', self.address.host) else f' ({self._tried})'}"

    async def _attempt(self, ips: list[str], deadline: float) -> ServerConnection:
        failures: list[tuple[str, OSError]] = []
        for ip in ips:
            self._tried, self._answered = ip, self.ip is not None
            log.debug("connecting to the store at %s", self._where)
            try:
                with contextlib.ExitStack() as undo:
                    limit = min(math.inf if self.ip else _DIAL_SECONDS, _time_left(deadline))
                    sock = undo.enter_context(await net.dial(ip, self.address.port, timeout=limit))
                    numbered, session = await self._greet(sock, deadline)
                    undo.pop_all()
            except OSError as error:
                failures.append((ip, error))
                continue
            self.ip, self.local_ip = ip, sock.getsockname()[0]
            sock = sock if session is None else net.SealedSocket(sock, session)
            return ServerConnection(sock, self.address, numbered)
        # An address at which something listens says the most.
        self._tried, failure = max(failures, key=lambda each: isinstance(each[1], _HungUp | _Silent))
        raise failure

    async def _greet(self, sock: socket.socket, deadline: float) -> tuple[bool, net.Session | None]:
        """Whether the server numbers its replies, and the session if they are sealed."""
        verdict, session = await self._shake_hands(sock, _greeting(), deadline), None
        if verdict == wire.CHALLENGE:
            self._answered = True
            if not self.token:
                raise net.AuthenticationError(
                    f"the store at {self._where} requires a token: set AIOCOMM_TOKEN, or pass token=, "
                    "to the one that its host has"
                )
            session = await self._prove(self.token, sock, deadline)
        elif verdict == wire.WRONG_VERSION:
            raise RendezvousError(
                f"the store at {self._where} speaks another protocol version: "
                "install the same version of aiocomm on every host"
            )
        elif verdict == wire.NO_DESCRIPTORS:
            raise RendezvousError(
                f"the store at {self._where} has too few file descriptors for another client: "
                "raise `ulimit -n` on its host"
            )
        elif verdict == wire.OTHER_USER:
            raise self._other_users(f"belongs to another user: {net.SHARE_A_TOKEN}")
        elif verdict not in (wire.NUMBERED, wire.OPEN_CHALLENGE, wire.HELLO):
            raise self._not_a_store(f"its answer begins {verdict!r}")
        elif self.token and (self.authenticated or not self.allow_tokenless):
            raise net.AuthenticationError(
                f"the store at {self._where} has no token, but we have one, so it may not be our job's: "
                "give every process the same AIOCOMM_TOKEN, or none"
            )
        else:
            self._check_owner(sock)
            if verdict == wire.OPEN_CHALLENGE:
                session = await self._prove("", sock, deadline)
        self.authenticated = verdict == wire.CHALLENGE
        return verdict != wire.HELLO, session

    def _check_owner(self, sock: socket.socket) -> None:
        try:
            net.check_user(sock)
        except net.OtherUserError as error:
            raise self._other_users(str(error)) from None
        except OSError:
            raise _HungUp("it hung up") from None

    def _other_users(self, reason: str) -> net.AuthenticationError:
        return net.AuthenticationError(
            f"the store at {self._where} {reason}. If it is another job's, choose another port"
        )

    async def _prove(self, token: str, sock: socket.socket, deadline: float) -> net.Session:
        encrypt = not net.trusted_network()
        proof = net.give_proof(os.fsencode(token), wire.PURPOSE, wire.MARKERS, encrypt=encrypt)
        with contextlib.suppress(net.AuthenticationError):
            return await self._shake_hands(sock, proof, deadline)
        raise net.AuthenticationError(
            f"wrong token for the store at {self._where}: give every process the same AIOCOMM_TOKEN, "
            "and check that no other job uses this port"
        )

    async def _shake_hands(self, sock: socket.socket, handshake: net.Handshake[T], deadline: float) -> T:
        # A server that has answered before is a store, however long it now takes.
        patience = math.inf if self._answered else PATIENCE
        try:
            return await net.shake_hands(sock, handshake, min(patience, _time_left(deadline)))
        except ConnectionError:
            raise _HungUp("it hung up") from None
        except TimeoutError:
            if self._answered:
                raise
        raise _Silent("it accepts connections and stays silent, as a frozen store would too")

    def _not_a_store(self, evidence: str) -> RendezvousError:
        return RendezvousError(
            f"something else, not a store, is listening at {self._where} ({evidence}): "
            "the port is in use, so choose another"
        )


class TorchWaits:
    def __init__(self, main: ServerConnection, route: Route) -> None:
        self._main = main
        self._route = route
        self._idle: list[ServerConnection] = []
        self._open: set[ServerConnection] = set()
        self._busy = self._polling = 0

    async def execute(self, op: StoreOp, keys: list[bytes], number: int, timeout: float) -> Any:
        self._main.check_usable()
        if not keys:
            return 0 if op == StoreOp.WAIT else []
        if op == StoreOp.BARRIER:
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

    async def _ask(self, op: StoreOp, keys: list[bytes]) -> Any:
        return await self._main.request(op, keys, 0, math.inf)

    async def _attempt(self, op: StoreOp, keys: list[bytes]) -> Any:
        if op == StoreOp.QUEUE_WAIT:
            return 0 if await self._ask(StoreOp.QUEUE_LEN, keys) else None
        # The legacy server hangs up on a read of an absent key.
        if await self._ask(StoreOp.CHECK, keys):
            return None
        if op == StoreOp.WAIT:
            return 0
        values = await self._ask(op, keys)
        # The other one gives an empty value for a key that has been deleted since the check.
        return values if all(values) or not await self._ask(StoreOp.CHECK, keys) else None

    async def _barrier(self, keys: list[bytes], size: int) -> int:
        if self._busy < MAX_CONNECTIONS:
            await self._wait_apart(StoreOp.BARRIER, keys, size)
            return 0
        # Arriving with ADD instead would release everyone who waits.
        self._main.post(StoreOp.BARRIER, keys, size, answered=False)
        await self._ask(StoreOp.CANCEL_WAIT, [])
        backoff = pauses(0.001, 0.1)
        while (count := await self._attempt(StoreOp.GET, keys)) is None or int(count[0]) < size:
            await self._pause(next(backoff))
        return 0

    async def _pause(self, pause: float) -> None:
        self._polling += 1
        try:
            await asyncio.sleep(max(pause, self._polling / _POLLS_A_SECOND))
        finally:
            self._polling -= 1

    async def _wait_apart(self, op: StoreOp, keys: list[bytes], size: int) -> None:
        """Pass a barrier, or return when the keys may be there."""
        connection = None
        self._busy += 1
        try:
            connection = self._idle.pop() if self._idle else await self._route.connect(math.inf, retry=False)
            self._open.add(connection)
            self._main.check_usable()
            if op == StoreOp.BARRIER:
                await connection.request(op, keys, size, math.inf)
            elif not await self._released(connection, op, keys):
                return
            # The server keeps a waiter that a push released, and would wake it again.
            if op in (StoreOp.GET, StoreOp.MULTI_GET, StoreOp.BARRIER):
                self._idle.append(connection)
                connection = None
        finally:
            self._busy -= 1
            if connection is not None:
                self._open.discard(connection)
                connection.close()

    async def _released(self, connection: ServerConnection, op: StoreOp, keys: list[bytes]) -> bool:
        """False if the keys came and the server did not say so, which leaves `connection` waiting."""
        waiting = asyncio.create_task(connection.request(StoreOp.WAIT, keys, 0, math.inf))
        try:
            while not (await asyncio.wait([waiting], timeout=_RECHECK_SECONDS))[0]:
                if await self._attempt(op, keys) is not None:
                    return False
            return not waiting.result()
        finally:
            if not waiting.cancel():
                waiting.exception()  # The main connection may have reported the same loss first.


class TCPStore(Store):
    """A client of a store served by aiocomm or torch. Get one from `serve` or `connect`.

    It belongs to the loop that made it; `clone` makes one for another loop.
    """

    _closed = True  # Until it is made, there is nothing for the finalizer to close.

    def __init__(
        self, route: Route, connection: ServerConnection, timeout: float, server: Server | None = None
    ):
        if not isinstance(route, Route):
            raise TypeError("use `await TCPStore.serve(host, port)` or `await TCPStore.connect(host, port)`")
        # torch's client puts a slash before every key.
        super().__init__(timeout, b"/")
        self.host, self.port = route.address
        self.url = route.address.url
        #: The IP address of our end of the connection; on the host, the one it listens on.
        self.local_address = route.local_ip
        #: The IP address of the server's end.
        self.remote_address = route.ip
        #: Whether the server has a token, and has proved it.
        self.authenticated = route.authenticated
        #: Whether closing this object stops the server.
        self.hosting = False
        self._token = route.token if route.authenticated else ""
        self._route = route
        self._connection = connection
        self._server = server
        self._torch = None if connection.numbered else TorchWaits(connection, route)
        self._pid = forking.pid

    @classmethod
    async def serve(
        cls,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        token: str | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> Self:
        """Host a store on `host` alone, until the client that this returns is closed.

        A `port` of 0 picks a free one. `timeout` is the default for the client's calls.
        `token` defaults to AIOCOMM_TOKEN; with none, only this user is admitted, on a loopback address.
        Cancelling leaves nothing open.
        """
        address, token, limit = checked_address(host, port, 0), net.find_token(token), seconds(timeout)
        ips = await net.resolve(address.host)
        listener = net.listen_exactly(next(filter(net.is_own, ips), ips[0]), address.port, token)
        return serve_on(listener, address.host, token, limit, cls)

    @classmethod
    async def connect(
        cls,
        host: str,
        port: int,
        *,
        token: str | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        retry: bool = True,
        allow_tokenless: bool = False,
    ) -> Self:
        """Connect to `host` and `port`, trying until `timeout`, which is also the default for later calls.

        Without `retry`, NoStoreError says that nothing listens. `token` defaults to AIOCOMM_TOKEN.
        A client with a token refuses a server with none, such as torch's, unless `allow_tokenless`.
        Once the server has proved the token, clones insist on it all the same.
        Cancelling leaves nothing open.
        """
        route, limit = (
            Route(checked_address(host, port), net.find_token(token), allow_tokenless),
            seconds(timeout),
        )
        return cls(route, await route.connect(limit, retry=retry), limit)

    async def clone(self) -> Self:
        """Another client of the same server, for the running loop. Cancelling leaves nothing open."""
        if self._closed:
            raise self._closed_error()
        if self._server is None:
            connection = await self._route.connect(self._timeout, retry=False)
        else:
            connection = ServerConnection(net.with_room(self._own_server().attach), self._route.address, True)
        return type(self)(self._route, connection, self._timeout, self._server)

    @property
    def connected(self) -> bool:
        """False once the connection is known to be closed or lost."""
        return not self._connection.failed

    @property
    def num_clients(self) -> int:
        """How many clients the hosted server has, apart from its host and the host's clones."""
        return self._own_server().num_clients

    async def wait_until_alone(self, timeout: Timeout | None = None) -> bool:
        """Wait, on any loop, until `num_clients` is 0. False on timeout. Cancelling changes nothing."""
        limit = math.inf if timeout is None else seconds(timeout)
        return await monitor.run(self._own_server().wait_until_alone(limit))

    async def count_as_worker(self) -> None:
        """Tell a torch host that waits for its workers that one more has come. Call it once for each rank.

        If cancelled, it may still count.
        """
        await self._call(StoreOp.ADD, [b"init/"], 1)

    async def close(self) -> None:
        """Disconnect, from any loop, and on the host free the port. Repeatable. Cancelling still closes."""
        await super().close()
        if self.hosting and self._pid == forking.pid:
            await monitor.run(self._own_server().stopped())

    def close_now(self) -> None:
        super().close_now()
        self._connection.close()
        if self._torch is not None:
            self._torch.close()
        if self.hosting and self._pid == forking.pid:
            self._own_server().stop()

    def __del__(self) -> None:
        if not self._closed:
            self.close_now()
            if self._pid == forking.pid:
                warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)

    def _own_server(self) -> Server:
        if self._server is None or self._pid != forking.pid:
            raise RuntimeError(f"this process does not host {self!r}")
        return self._server

    def _execute(
        self, op: StoreOp, fields: list[bytes], number: int, timeout: float
    ) -> Coroutine[Any, Any, Any]:
        if self._torch is not None and op in MAY_WAIT:
            return self._torch.execute(op, fields, number, timeout)
        return self._connection.request(op, fields, number, timeout)

    def _barrier_counter(self, key: bytes) -> bytes:
        return key

    async def _barrier(self, key: bytes, size: int, timeout: float) -> None:
        await self._execute(StoreOp.BARRIER, [key], size, timeout)


def serve_on(listener: socket.socket, host: str, token: str, timeout: float, kind: type[S]) -> S:
    """A store that owns `listener`, and that others know by the name `host`."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(listener)
        ip, port = listener.getsockname()[:2]
        route = Route(net.Address(host, port), token, False, ip, ip, bool(token))
        server = net.with_room(Server, listener, token)
        undo.pop_all()
        undo.callback(server.stop)
        store = kind(
            route, ServerConnection(net.with_room(server.attach), route.address, True), timeout, server
        )
        undo.pop_all()
    store.hosting = True
    return store
