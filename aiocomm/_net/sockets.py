"""Opening, tuning and watching sockets. All are non-blocking, and forked children drop them."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import select
import socket
import struct
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from aiocomm._errors import RendezvousError
from aiocomm._runtime.descriptors import with_room
from aiocomm._runtime.forking import keep_from_children

T = TypeVar("T")

# Each holds its loop, so the id cannot be reused while the entry lasts.
_instances: weakref.WeakValueDictionary[tuple[type, int], Any] = weakref.WeakValueDictionary()
_BATCH = 64
# The peer's kernel answers probes, so a stopped or busy process passes and a vanished host does not.
_IDLE_SECONDS, _PROBE_SECONDS, _PROBES = 8, 3, 4
SILENCE_SECONDS = _IDLE_SECONDS + _PROBE_SECONDS * _PROBES
_BACKLOG = 65535  # The kernel lowers it to net.core.somaxconn.
_WATCHDOG_PERIOD = 2.0
_TCP_INFO = struct.Struct("B2xB12xI4xI24xII8xI28xI16xQ16xII8xQ8xQQ36xI")


class OnePerLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> Self:
        key = cls, id(loop)
        instance: Self = _instances.get(key) or _instances.setdefault(key, cls(loop))
        return instance


class Readers(OnePerLoop):
    """One loop's sockets, in an epoll set that is open only while it has any."""

    _epoll: select.epoll

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._callbacks: dict[int, tuple[Callable[[Any], object], Any]] = {}

    def add(self, descriptor: int, callback: Callable[[T], object], argument: T) -> None:
        if not self._callbacks:
            self._epoll = with_room(select.epoll)
            self._loop.add_reader(self._epoll.fileno(), self._dispatch)
        self._callbacks[descriptor] = callback, argument
        self._epoll.register(descriptor, select.EPOLLIN)

    def remove(self, descriptor: int) -> None:
        """The loop may be closed already."""
        if self._callbacks.pop(descriptor, None) is None:
            return
        if self._callbacks:
            with contextlib.suppress(OSError):  # Closing the socket has done it.
                self._epoll.unregister(descriptor)
            return
        if not self._loop.is_closed():
            self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()

    def _dispatch(self) -> None:
        for descriptor, _ in self._epoll.poll(0, _BATCH):
            if entry := self._callbacks.get(descriptor):
                entry[0](entry[1])


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"tcp://{self}"


class TcpInfo(NamedTuple):
    """Fields of the kernel's struct tcp_info, in its order."""

    state: int
    probes: int
    snd_mss: int
    #: In segments.
    unacked: int
    last_data_recv_ms: int
    last_ack_recv_ms: int
    rtt_us: int
    total_retrans: int
    bytes_acked: int
    notsent_bytes: int
    min_rtt_us: int
    #: Bytes a second.
    delivery_rate: int
    rwnd_limited_us: int
    sndbuf_limited_us: int
    snd_wnd: int


def tcp_info(sock: socket.socket) -> TcpInfo:
    """A figure that the kernel lacks is 0. All are for a socket that is closed or is not TCP."""
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except OSError:
        info = b""
    return TcpInfo._make(_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0")))


class AddressInUseError(RendezvousError):
    """Another socket is bound to the port."""


class AddressNotLocalError(RendezvousError):
    """The address is not one of this host's."""


def new_socket(family: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    return keep_from_children(with_room(socket.socket, family, kind | socket.SOCK_NONBLOCK))


def tune(sock: socket.socket, *, bulk: bool = True) -> None:
    """Send without delay, and fail after about 20 s of silence from the peer's host."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if not bulk:
        expect_bulk(sock, False)


def expect_bulk(sock: socket.socket, bulk: bool) -> None:
    """Say whether `sock` may send more than the peer's kernel will hold unread.

    Keepalive rests while sent data is unacknowledged, and TCP_USER_TIMEOUT covers that case. But
    Linux also applies it to a live peer whose window is full, so bulk traffic needs a SocketWatchdog instead.
    """
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0 if bulk else SILENCE_SECONDS * 1000)


def _endpoint(ip: str, port: int) -> tuple[int, Any]:
    if "%" in ip:  # Only getaddrinfo turns a link-local address's interface into a scope number.
        return socket.AF_INET6, socket.getaddrinfo(ip, port, flags=socket.AI_NUMERICHOST)[0][4]
    return socket.AF_INET6 if ":" in ip else socket.AF_INET, (ip, port)


def listen(ip: str, port: int = 0) -> socket.socket:
    """Listen on exactly `ip`; "::" takes IPv4 too. Accepted sockets inherit the tuning for bulk."""
    sock = None
    try:
        family, endpoint = _endpoint(ip, port)
        sock = new_socket(family)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        tune(sock)
        sock.bind(endpoint)
        sock.listen(_BACKLOG)
    except OSError as error:
        if sock is not None:
            sock.close()
        failure = f"cannot listen on {Address(ip, port)}"
        if error.errno == errno.EADDRINUSE:
            raise AddressInUseError(
                f"{failure}: the port is in use. Stop the program that holds it (`ss -tanp` names it), "
                "or choose another port"
            ) from error
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise AddressNotLocalError(
                f"{failure}: it is not an address of this host. Give one that `ip address` lists"
            ) from error
        raise RendezvousError(f"{failure}: {error.strerror}") from error
    return sock


async def dial(ip: str, port: int, *, bulk: bool = True, timeout: float = math.inf) -> socket.socket:
    """Connect once, or raise OSError. Cancelling closes the socket."""
    family, endpoint = _endpoint(ip, port)
    sock = new_socket(family)
    try:
        tune(sock, bulk=bulk)
        # Without this, a socket that lingers after closing keeps a listener off its port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        code = sock.connect_ex(endpoint)
        if code == errno.EINPROGRESS:
            settled = await ready(sock, writing=True, timeout=timeout)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if settled else errno.ETIMEDOUT
        # Dialling a free local port can draw that very port as the source, and reach itself.
        if not code and sock.getsockname()[1] == port and sock.getsockname() == sock.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def ready(sock: socket.socket, *, writing: bool = False, timeout: float = math.inf) -> bool:
    """Wait until `sock` can be read, or written; False if it still cannot after `timeout`.

    Cancelling leaves the socket as it was.
    """
    poller = select.poll()
    poller.register(sock, select.POLLOUT if writing else select.POLLIN)
    if poller.poll(0):
        return True
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    descriptor = sock.fileno()
    readers = Readers.of(loop)
    (loop.add_writer if writing else readers.add)(descriptor, _wake, woken)
    timer = None if timeout == math.inf else loop.call_later(timeout, _wake, woken)
    try:
        await woken
    finally:
        (loop.remove_writer if writing else readers.remove)(descriptor)
        if timer is not None:
            timer.cancel()
    # Asking the kernel is right even if our own loop was late and the timer came first.
    return bool(poller.poll(0))


class SocketWatchdog(OnePerLoop):
    """Shuts a socket down when its peer's host is gone, so its owner reads the end of the stream.

    Unlike TCP_USER_TIMEOUT, it spares a live peer whose window is full.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._watched: set[socket.socket] = set()

    def sent_on(self, sock: socket.socket) -> None:
        """Watch `sock` until all that it has sent is acknowledged, or it is closed."""
        if not self._watched:
            self._loop.call_later(_WATCHDOG_PERIOD, self._look)
        self._watched.add(sock)

    def _look(self) -> None:
        watched, self._watched = self._watched, set()
        for sock in watched:
            info = tcp_info(sock)
            # A live peer acknowledges what it has room for, and answers each probe when it has none.
            ignored = (info.unacked and info.snd_wnd) or info.probes >= 3
            if ignored and min(info.last_data_recv_ms, info.last_ack_recv_ms) >= SILENCE_SECONDS * 1000:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            elif info.unacked or info.notsent_bytes:
                self.sent_on(sock)
