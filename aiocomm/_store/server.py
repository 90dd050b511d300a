"""The TCP store's server. It runs on the monitor thread, so a blocked user loop does not stop it."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import logging
import os
import select
import socket
import time
from dataclasses import dataclass

from aiocomm import _net as net
from aiocomm._errors import RendezvousError
from aiocomm._runtime import monitor
from aiocomm._runtime.forking import keep_from_children
from aiocomm._store import wire
from aiocomm._store.base import within
from aiocomm._store.guest import MAX_UNREAD, Guest
from aiocomm._store.spinning import SLICE, Spinner
from aiocomm._store.table import Table

log = logging.getLogger("aiocomm.store")

_READ_SIZE = 32 << 10
_BATCH = 64
_LINGER_SECONDS = 1.0
#: Descriptors that the rest of the process should still find free.
_HEADROOM = 128
_MAX_STRANGERS = 32768
_GREETING_SECONDS = 10.0


@dataclass(eq=False, slots=True)
class _Seat:
    sock: socket.socket
    guest: Guest
    events: int = select.EPOLLIN


def _refusal(sock: socket.socket) -> bytes | None:
    """What to say before hanging up, unless the connection is this user's."""
    try:
        net.check_user(sock)
    except RendezvousError:
        return wire.NO_DESCRIPTORS
    except OSError as error:
        log.debug("the store refused a connection: %s", error)
        return wire.OTHER_USER if isinstance(error, net.OtherUserError) else b""
    return None


class Server:
    """Construct it, `attach` and `stop` from any thread. The rest belongs to the monitor thread.

    The sockets are in an epoll set of its own: that takes a fraction of the time of a transport
    for each, and lets one callback serve a burst of requests.
    """

    def __init__(self, listener: socket.socket, token: str) -> None:
        self._listener = listener
        self._secret = os.fsencode(token)
        self._checks_user = not (token or net.trusted_network())
        self._table = Table()
        self._epoll = select.epoll()
        self._epoll.register(listener, select.EPOLLIN)
        self._spinner = Spinner(functools.partial(self._epoll.poll, 0, _BATCH))
        self._served_at = 0.0
        self._seats: dict[int, _Seat] = {}
        self._strangers: dict[int, float] = {}  # When each came, oldest first.
        self._clients: set[int] = set()
        self._woken: set[int] = set()
        self._spare: socket.socket | None = None
        self._alone = asyncio.Event()
        self._alone.set()
        self._stopping: asyncio.Task[None] | None = None
        self._loop = monitor.loop()
        self._watchdog = net.Watchdog.of(self._loop)
        monitor.call(self._start)

    @property
    def num_clients(self) -> int:
        return len(self._clients)

    def attach(self) -> socket.socket:
        """A connection for the hosting process. It needs no greeting and is not counted as a client."""
        ours, theirs = map(keep_from_children, socket.socketpair())
        ours.setblocking(False)
        theirs.setblocking(False)
        monitor.call(self._seat, ours, True)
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
        await asyncio.shield(self._begin_stopping())

    def _start(self) -> None:
        self._loop.add_reader(self._epoll.fileno(), self._serve_ready)
        self._take_spare()

    def _begin_stopping(self) -> asyncio.Task[None]:
        if self._stopping is None:
            self._epoll.unregister(self._listener)
            self._listener.close()
            self._stopping = self._loop.create_task(self._finish())
        return self._stopping

    async def _finish(self) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while any(seat.guest.outbox.size for seat in self._seats.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        for descriptor in list(self._seats):
            self._drop(descriptor)
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()
        if self._spare is not None:
            self._spare.close()
        self._table = Table()

    def _serve_ready(self) -> None:
        began = time.monotonic()
        in_conversation = began - self._served_at < SLICE
        ready = self._epoll.poll(0, _BATCH)
        while ready:
            for descriptor, events in ready:
                if descriptor in self._seats:
                    self._serve(descriptor, events)
                elif descriptor == self._listener.fileno():
                    self._accept()
            while self._woken:
                self._serve(self._woken.pop(), 0)
            self._served_at = time.monotonic()
            if not in_conversation or self._served_at - began > SLICE:
                break
            ready = self._spinner.spin()

    def _serve(self, descriptor: int, events: int) -> None:
        seat = self._seats[descriptor]
        sock, guest = seat.sock, seat.guest
        outbox = guest.outbox
        try:
            if events & ~select.EPOLLOUT:
                data = sock.recv(_READ_SIZE)
                if not data:
                    self._drop(descriptor)
                    return
                guest.inbox += data
            held_back = guest.serve()
            if outbox.size:
                outbox.send(sock)
                self._watchdog.sent_on(sock)
        except BlockingIOError:
            return
        except (OSError, wire.ProtocolError) as error:
            log.debug("the store dropped a connection: %s", error)
            with contextlib.suppress(OSError):
                outbox.send(sock)
            self._drop(descriptor)
            return
        if descriptor in self._strangers and guest.admitted:
            del self._strangers[descriptor]
            self._clients.add(descriptor)
            self._alone.clear()
        # A guest that does not read is not read either, which bounds the memory it can hold.
        wanted = select.EPOLLIN
        if held_back or outbox.size:
            wanted = select.EPOLLOUT | (0 if held_back or outbox.size >= MAX_UNREAD else select.EPOLLIN)
        if wanted != seat.events:
            seat.events = wanted
            self._epoll.modify(descriptor, wanted)

    def _accept(self) -> None:
        limit = net.descriptor_limit()
        for _ in range(_BATCH):
            try:
                sock = keep_from_children(self._listener.accept()[0])
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._out_of_descriptors()
                return
            sock.setblocking(False)
            if sock.fileno() > limit - _HEADROOM and net.raise_descriptor_limit():
                limit = net.descriptor_limit()
            if self._checks_user and (refusal := _refusal(sock)) is not None:
                with sock, contextlib.suppress(OSError):
                    sock.send(refusal, socket.MSG_NOSIGNAL)
                continue
            while self._crowded(limit):
                self._drop(next(iter(self._strangers)))
            self._seat(sock, False)

    def _crowded(self, limit: int) -> bool:
        """Whether the oldest connection that has yet to greet must go. A real client dials again."""
        if len(self._strangers) < min(limit // 4, _MAX_STRANGERS):
            return False
        # A large job's own clients come in a burst, so they get time while there is room.
        room = min(limit - max(limit // 8, 2 * _HEADROOM), len(self._clients) + _MAX_STRANGERS)
        waited = time.monotonic() - next(iter(self._strangers.values()))
        return len(self._seats) >= room or waited > _GREETING_SECONDS

    def _seat(self, sock: socket.socket, own: bool) -> None:
        if self._stopping is not None:
            sock.close()
            return
        descriptor = sock.fileno()
        woken = functools.partial(self._woken.add, descriptor)
        self._seats[descriptor] = _Seat(sock, Guest(self._table, self._secret, woken, own=own))
        self._epoll.register(descriptor, select.EPOLLIN)
        if not own:
            self._strangers[descriptor] = time.monotonic()

    def _drop(self, descriptor: int) -> None:
        seat = self._seats.pop(descriptor)
        seat.guest.leave()
        self._woken.discard(descriptor)
        self._strangers.pop(descriptor, None)
        self._clients.discard(descriptor)
        self._epoll.unregister(descriptor)
        seat.sock.close()
        if not self._clients:
            self._alone.set()

    def _take_spare(self) -> None:
        with contextlib.suppress(OSError):
            self._spare = keep_from_children(socket.socket(socket.AF_UNIX))

    def _out_of_descriptors(self) -> None:
        if net.raise_descriptor_limit():
            return
        # The kernel reports the shortage before it looks for a connection, and one may not be there.
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        if not waiting.poll(0):
            return
        if self._strangers:
            self._drop(next(iter(self._strangers)))
        elif self._spare is not None:
            # Giving up the spare makes room to tell the newcomer why it is turned away.
            self._spare.close()
            self._spare = None
            with contextlib.suppress(OSError), self._listener.accept()[0] as sock:
                sock.send(wire.NO_DESCRIPTORS, socket.MSG_NOSIGNAL)
            self._take_spare()
        else:
            self._epoll.modify(self._listener, 0)
            self._loop.call_later(0.1, self._accept_again)

    def _accept_again(self) -> None:
        if self._stopping is None:
            self._take_spare()
            self._epoll.modify(self._listener, select.EPOLLIN)
