"""The TCP store's server. It runs on the monitor thread, so a blocked user loop does not stop it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import select
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from aiocomm import _net as net
from aiocomm._net import ProtocolError
from aiocomm._net.tasks import detached, within
from aiocomm._runtime import monitor
from aiocomm._runtime.forking import keep_from_children
from aiocomm._runtime.shielding import shielded
from aiocomm._store import wire
from aiocomm._store.memory import StoreTable, Waiter
from aiocomm._store.wire import Request, Result, StoreOp

#: How long requests may follow each other before the loop gets a turn.
SLICE = 500e-6
_PATIENCE = 60e-6
_LONGEST_REST = 1024

Events = list[tuple[int, int]]
#: A client with this much unread is not served until it reads.
MAX_UNREAD = 256 << 10
#: The memory that one client's waits may hold, with the bookkeeping for each wait and key.
_MAX_WAITING = 128 << 20
_WAIT_COST, _KEY_COST = 1024, 96
_HELLO = int.from_bytes(wire.HELLO, "little")
_NOT_DATA = frozenset({StoreOp.PING, StoreOp.CANCEL_WAIT, StoreOp.WITHDRAW})
log = logging.getLogger("aiocomm.store")

_BATCH = 64
_LINGER_SECONDS = 1.0
_MAX_UNPROVEN = 32768
_GREETING_SECONDS = 10.0


class Spinner:
    """Rests for ever more calls while spinning does not pay, as across a network or on a busy host."""

    __slots__ = ("_next_rest", "_poll", "_rest")

    def __init__(self, poll: Callable[[], Events]) -> None:
        self._poll = poll
        self._rest = self._next_rest = 0

    def spin(self) -> Events:
        if self._rest:
            self._rest -= 1
            return []
        deadline = time.monotonic() + _PATIENCE
        events = self._poll()
        while not events:
            os.sched_yield()  # The other end may be waiting for this very core.
            # On a busy host the reply is there by now, but sleeping would have brought it sooner.
            if time.monotonic() > deadline:
                self._rest = self._next_rest
                self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)
                return events
            events = self._poll()
        self._next_rest = self._next_rest * 7 // 8
        return events


class _OtherVersion(ProtocolError):
    pass


class Greeted(NamedTuple):
    """With a session, replies are numbered from the start."""

    session: net.Session | None = None
    #: The start of the first request, if the greeting had to read it.
    early: bytes = b""


def greeting(secret: bytes, *, remote: bool = False, encrypt: bool = True) -> net.Handshake[Greeted]:
    """The server's side. With no secret, only our own `remote` clients get a session."""
    if (yield b"", len(wire.VALIDATE)) != wire.VALIDATE:
        raise ProtocolError("it is not a store's client")
    if not (secret or remote):
        return Greeted()
    expected = wire.PING + wire.HELLO
    hello = yield b"", len(wire.PING)
    if hello == wire.PING:
        hello += yield b"", len(wire.HELLO)
    if hello[:-1] != expected[:-1]:
        if secret:
            raise ProtocolError("it cannot prove the token")
        return Greeted(early=hello)
    if hello != expected:
        yield wire.WRONG_VERSION, 0
        raise _OtherVersion("it speaks another version of the protocol")
    markers = wire.MARKERS if secret else wire.MARKERS._replace(challenge=wire.OPEN_CHALLENGE)
    session, _ = yield from net.demand_proof(secret, wire.PURPOSE, markers, encrypt=encrypt)
    return Greeted(session)


class ClientConnection:
    """The server's side of one connection, with no I/O.

    `woken` is called when another's write has put a reply in the outbox.
    """

    def __init__(
        self,
        table: StoreTable,
        woken: Callable[[], object],
        *,
        numbered: bool,
        outbox: net.Outbox | None = None,
    ) -> None:
        self.inbox = bytearray()
        self.outbox = outbox or net.Outbox()
        #: What the server's epoll set waits for on its socket.
        self.events = select.EPOLLIN
        self._table = table
        self._woken = woken
        self._numbered = numbered
        self._sequence = 0
        self._waits: dict[int, tuple[Waiter, int]] = {}
        self._waiting_bytes = 0
        self._requests = wire.read_requests(self.inbox)

    def serve(self) -> bool:
        """Answer what is in the inbox. True if it stopped for a full outbox. Raises ProtocolError."""
        while self.outbox.size < MAX_UNREAD:
            request = next(self._requests)
            if request is None:
                return False
            sequence = self._sequence
            self._sequence = (sequence + 1) & wire.SEQUENCE_MASK
            op, fields, number = request
            if op in _NOT_DATA:
                self._control(op, number)
                continue
            try:
                result = (
                    self._table.execute(op, fields, number) if self._numbered else self._as_torch(request)
                )
                if result is None:
                    self._park(sequence, request)
                else:
                    self._reply(sequence, op, fields, result)
            except ValueError as error:
                if not self._numbered:  # torch's protocol has no way to say so.
                    raise ProtocolError(str(error)) from None
                self.outbox.add(wire.encode_numbered_reply(sequence, error))
        return True

    def withdraw_all(self) -> None:
        for sequence in list(self._waits):
            self._withdraw(sequence)

    def leave(self) -> None:
        self.withdraw_all()
        self.outbox.clear()
        self._requests = iter(())  # The generator holds a half-read request.

    def _control(self, op: int, number: int) -> None:
        if self._numbered != (op == StoreOp.WITHDRAW):
            raise ProtocolError(f"{op} is not an opcode here")
        if op == StoreOp.WITHDRAW:
            self._withdraw(number)
        elif op == StoreOp.CANCEL_WAIT:
            self.withdraw_all()
            self.outbox.add(wire.encode_torch_reply(op, 1))
        elif number == _HELLO and self._sequence == 1:
            self.outbox.add([wire.NUMBERED])
            self._numbered, self._sequence = True, 0
        else:
            self.outbox.add(wire.encode_torch_reply(op, number))

    def _as_torch(self, request: Request) -> Result | None:
        op, fields, number = request
        if op == StoreOp.QUEUE_WAIT:
            raise ProtocolError(f"{op} is not an opcode here")
        if op in (StoreOp.GET, StoreOp.MULTI_GET):
            return self._table.peek(fields)
        return self._table.execute(op, fields, number)

    def _reply(self, sequence: int, op: int, keys: list[bytes], result: Result) -> None:
        if self._numbered:
            self.outbox.add(wire.encode_numbered_reply(sequence, result))
        else:
            length = self._table.queue_length(keys) + 1 if op == StoreOp.QUEUE_POP and result else 0
            self.outbox.add(wire.encode_torch_reply(op, result, length))

    def _park(self, sequence: int, request: Request) -> None:
        op, keys, number = request
        cost = _WAIT_COST + _KEY_COST * len(keys) + sum(map(len, keys))
        if self._waiting_bytes + cost > _MAX_WAITING:
            raise ValueError(f"one client's waits may hold {_MAX_WAITING:,} bytes: wait for less at a time")
        self._waiting_bytes += cost
        waiter = self._table.park(op, keys, number, functools.partial(self._wake, sequence))
        self._waits[sequence] = waiter, cost

    def _forget(self, sequence: int) -> Waiter:
        waiter, cost = self._waits.pop(sequence)
        self._waiting_bytes -= cost
        return waiter

    def _wake(self, sequence: int, result: Result) -> None:
        waiter = self._forget(sequence)
        self._reply(sequence, waiter.op, waiter.keys, result)
        self._woken()

    def _withdraw(self, sequence: int) -> None:
        if sequence in self._waits:
            self._table.withdraw(self._forget(sequence))


class Server:
    """Construct it, `attach` and `stop` from any thread. The rest belongs to the monitor thread.

    The sockets are in an epoll set of its own: that takes a fraction of the time of a transport
    for each, and lets one callback serve a burst of requests.
    """

    def __init__(self, listener: socket.socket, token: str) -> None:
        self._secret = os.fsencode(token)
        self._warned_of_version = False
        self._trusted = net.trusted_network()
        self._table = StoreTable()
        self._epoll = select.epoll()
        self._spinner = Spinner(functools.partial(self._epoll.poll, 0, _BATCH))
        self._served_at = 0.0
        self._connections: dict[int, tuple[socket.socket, net.Inbox, ClientConnection]] = {}
        self._clients: set[int] = set()
        self._woken: set[int] = set()
        self._alone = asyncio.Event()
        self._alone.set()
        self._stopping: asyncio.Task[None] | None = None
        self._loop = monitor.loop()
        self._watchdog = net.SocketWatchdog.of(self._loop)
        monitor.call(self._start, listener)

    @property
    def num_clients(self) -> int:
        return len(self._clients)

    def attach(self) -> socket.socket:
        """A connection for the hosting process. It needs no greeting and is not counted as a client."""
        ours, theirs = map(keep_from_children, socket.socketpair())
        ours.setblocking(False)
        theirs.setblocking(False)
        monitor.call(self._add, ours, True)
        return theirs

    async def wait_until_alone(self, timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with within(timeout):
                await self._alone.wait()
                return True
        return not self._clients

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._begin_stopping)

    async def stopped(self) -> None:
        await shielded(self._begin_stopping())

    def _start(self, listener: socket.socket) -> None:
        self._loop.add_reader(self._epoll.fileno(), self._serve_ready)
        policy = net.AcceptPolicy(self._crowded, starved_reply=wire.NO_DESCRIPTORS)
        self._acceptor = net.Acceptor([listener], policy, self._greet, self._admit)

    def _begin_stopping(self) -> asyncio.Task[None]:
        if self._stopping is None:
            self._acceptor.close()
            self._stopping = detached.start(self._finish())
        return self._stopping

    async def _finish(self) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while (
            any(client.outbox.size for *_, client in self._connections.values())
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.005)
        for descriptor in list(self._connections):
            self._drop(descriptor)
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()
        self._table = StoreTable()

    def _serve_ready(self) -> None:
        began = time.monotonic()
        in_conversation = began - self._served_at < SLICE
        ready = self._epoll.poll(0, _BATCH)
        while ready or self._woken:
            for descriptor, events in ready:
                if descriptor in self._connections:
                    self._serve(descriptor, events)
            while self._woken:
                self._serve(self._woken.pop(), 0)
            self._served_at = time.monotonic()
            if not in_conversation or self._served_at - began > SLICE:
                break
            ready = self._spinner.spin()

    def _serve(self, descriptor: int, events: int) -> None:
        sock, inbox, client = self._connections[descriptor]
        outbox = client.outbox
        try:
            if events & ~select.EPOLLOUT and not inbox.receive():
                return self._drop(descriptor)
            held_back = client.serve()
            if outbox.size:
                outbox.send(sock)
                self._watchdog.sent_on(sock)
        except BlockingIOError:
            return
        except (OSError, ProtocolError) as error:
            level = logging.DEBUG
            if isinstance(error, net.CorruptionError):
                level = logging.WARNING
                outbox.add(wire.encode_corruption(error))
            log.log(level, "the store dropped the connection from %s: %s", net.peer_name(sock), error)
            with contextlib.suppress(OSError):
                outbox.send(sock)
            self._drop(descriptor)
            return
        # A client that does not read is not read either, which bounds the memory it can hold.
        wanted = select.EPOLLIN
        if held_back or outbox.size:
            wanted = select.EPOLLOUT | (0 if held_back or outbox.size >= MAX_UNREAD else select.EPOLLIN)
        if wanted != client.events:
            client.events = wanted
            self._epoll.modify(descriptor, wanted)

    def _greet(self, sock: socket.socket) -> net.Handshake[Greeted]:
        try:
            if not (self._secret or self._trusted):
                net.check_user(sock)
        except net.OtherUserError:
            yield wire.OTHER_USER, 0
            raise
        remote = not (self._secret or net.is_loopback(sock.getpeername()[0]))
        try:
            return (yield from greeting(self._secret, remote=remote, encrypt=not self._trusted))
        except _OtherVersion:
            if not self._warned_of_version:  # Only once, as it has proved nothing.
                self._warned_of_version = True
                log.warning(
                    "the store turned away %s, which speaks another protocol version: "
                    "install the same version of aiocomm on every host",
                    net.peer_name(sock),
                )
            raise

    def _crowded(self, unproven: int, longest_wait: float) -> bool:
        limit = net.descriptor_limit()
        if unproven < min(limit // 4, _MAX_UNPROVEN):
            return False
        # A large job's own clients come in a burst, so they get time while there is room.
        room = min(limit - max(limit // 8, 2 * net.HEADROOM), len(self._clients) + _MAX_UNPROVEN)
        return len(self._connections) + unproven >= room or longest_wait > _GREETING_SECONDS

    def _admit(self, sock: socket.socket, greeted: Greeted) -> None:
        self._clients.add(sock.fileno())
        self._alone.clear()
        if greeted.session is None:
            self._add(sock, False, greeted.early)
        else:
            self._add(net.SealedSocket(sock, greeted.session), True)

    def _add(self, sock: socket.socket, numbered: bool, early: bytes = b"") -> None:
        if self._stopping is not None:
            return sock.close()
        descriptor = sock.fileno()
        woken = functools.partial(self._woken.add, descriptor)
        outbox = net.outbox_for(sock, functools.partial(self._serve_alone, descriptor))
        client = ClientConnection(self._table, woken, numbered=numbered, outbox=outbox)
        self._connections[descriptor] = sock, net.Inbox(sock, client.inbox), client
        self._epoll.register(sock, select.EPOLLIN)
        if early:
            client.inbox += early
            self._serve_alone(descriptor)

    def _serve_alone(self, descriptor: int) -> None:
        self._woken.add(descriptor)
        self._serve_ready()

    def _drop(self, descriptor: int) -> None:
        sock, _, client = self._connections.pop(descriptor)
        client.leave()
        self._woken.discard(descriptor)
        self._clients.discard(descriptor)
        self._epoll.unregister(descriptor)
        sock.close()
        if not self._clients:
            self._alone.set()
