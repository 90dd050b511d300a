"""A member's listening sockets, and dialling another's. Nothing passes without the group's secret.

A member listens from joining to leaving and never again under the same id, so a connection that its
own host refuses shows that it is gone for good. Between hosts, a firewall can refuse in its place.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import functools
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple, Self

from aiocomm import _net as net
from aiocomm._control import messages, timeouts
from aiocomm._control.messages import Message
from aiocomm._control.view import PeerInfo
from aiocomm._errors import RendezvousError
from aiocomm._runtime import cpus, forking, memfd, variables

#: At most this many connections may be proving themselves. The oldest makes way for a new one.
MOST_UNPROVEN = 256
_POLICY = net.AcceptPolicy(lambda count, _: count >= MOST_UNPROVEN, grace=0.05, timeout=timeouts.HANDSHAKE)
_CLAIM = struct.Struct("<B8sIii")
_PROCESS_SALT = secrets.token_hex(6)


class Purpose(enum.IntEnum):
    CONTROL = 0
    DATA = 1
    AGREE = 2
    JOIN = 3
    VISIT = 4
    WITNESS = 5


class Hello(NamedTuple):
    """What a dialler wants, and in which generation it has `rank`."""

    purpose: int
    config: str = "0" * 16
    generation: int = 0
    rank: int = -1
    channel: int = 0


class GoneError(ConnectionRefusedError):
    """The connection was refused: the member has died or left, or a firewall rejects."""


def this_host() -> str:
    boot = net.with_room(Path("/proc/sys/kernel/random/boot_id").read_text)
    return f"{boot[:18]}/{os.stat('/proc/thread-self/ns/net').st_ino}"


def this_process() -> str:
    return f"{forking.pid}/{_PROCESS_SALT}"


def this_worker() -> str:
    return variables.text("AIOCOMM_PROCESS_ID") or ""


def _unix_address(info: PeerInfo) -> str:
    return f"\0aiocomm/{info.id}"


def check_user(sock: socket.socket, secret: bytes) -> None:
    if isinstance(secret, net.TokenlessSecret):
        net.check_user(sock, secret.user)


def _wants_encryption(secret: bytes, ip: str) -> bool:
    """With no token, a job on loopback has only its kernel between its ranks, and trusts that already."""
    return not (net.trusted_network() or (isinstance(secret, net.TokenlessSecret) and net.is_loopback(ip)))


def _sealed(sock: socket.socket, session: net.Session) -> socket.socket:
    return sock if sock.family == socket.AF_UNIX else net.SealedSocket(sock, session)


class ControlLink(net.FramedConnection):
    """Calls `on_message` for each message, then `on_end` once, unless this end closes first."""

    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[ControlLink, Message], None],
        on_end: Callable[[ControlLink], None],
        peer: int = -1,
    ) -> None:
        super().__init__(sock)
        self.peer, self._on_message, self._on_end = peer, on_message, on_end

    def send(self, message: Message) -> None:
        self.write(messages.encode(message))

    def on_frame(self, body: bytearray) -> None:
        self._on_message(self, messages.decode(body))

    def on_end(self) -> None:
        self._on_end(self)


class ControlStream(ControlLink):
    """A link read by awaiting. `with` closes it."""

    def __init__(self, sock: socket.socket) -> None:
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        put = self._inbox.put_nowait
        super().__init__(sock, lambda _, message: put(message), lambda _: put(None))

    async def receive(self) -> Message | None:
        """The next message, or None at the end. Cancelling loses nothing."""
        return await self._inbox.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Endpoint:
    """Hands each connection that proves the secret to `on_connection`, which then owns it.

    `on_starved` is told when a caller has to wait because the process has no descriptor left.
    """

    def __init__(
        self,
        ip: str,
        secret: bytes,
        on_connection: Callable[[Hello, socket.socket], None],
        on_starved: Callable[[RendezvousError], None],
    ) -> None:
        self.secret, self._encrypt = secret, _wants_encryption(secret, ip)
        self._on_connection = on_connection
        host, resources = this_host(), (cpus.affinity(), cpus.quotas(), memfd.find_obstacles())
        with contextlib.ExitStack() as undo:
            tcp = undo.enter_context(net.listen(ip))
            port = tcp.getsockname()[1]
            self.info = PeerInfo(
                secrets.token_hex(8), host, this_process(), ip, port, this_worker(), *resources
            )
            unix = undo.enter_context(net.new_socket(socket.AF_UNIX))
            unix.bind(_unix_address(self.info))
            unix.listen(socket.SOMAXCONN)
            undo.pop_all()
        self._acceptor = net.Acceptor([tcp, unix], _POLICY, self._greet, self._admit, on_starved)
        self.close, self.stop_reading = self._acceptor.close, self._acceptor.stop_reading

    async def dial(self, info: PeerInfo, hello: Hello) -> socket.socket:
        """Connect the quickest way. See `dial`."""
        return await dial(info, self.secret, hello, local=info.host == self.info.host)

    def _greet(self, sock: socket.socket) -> net.Handshake[tuple[net.Session, bytes]]:
        vet = functools.partial(check_user, sock, self.secret)
        return net.demand_proof(
            self.secret, self.info.id.encode(), net.Markers(), _CLAIM.size, vet, encrypt=self._encrypt
        )

    def _admit(self, sock: socket.socket, proved: tuple[net.Session, bytes]) -> None:
        session, claim = proved
        purpose, config, *numbers = _CLAIM.unpack(claim)
        if sock.family != socket.AF_UNIX:
            net.expect_bulk(sock, purpose == Purpose.DATA)
        self._on_connection(Hello(purpose, config.hex(), *numbers), _sealed(sock, session))


async def dial(info: PeerInfo, secret: bytes, hello: Hello, *, local: bool) -> socket.socket:
    """Connect to a member, waiting for as long as its process is stopped.

    Over TCP it gives a SealedSocket. If `local`, GoneError proves that it is gone; nothing else does.
    Cancelling closes the socket.
    """
    claim = _CLAIM.pack(hello.purpose, bytes.fromhex(hello.config), *hello[2:])
    delay, encrypt = 0.0, _wants_encryption(secret, info.ip)
    while True:
        try:
            with contextlib.ExitStack() as undo:
                sock = undo.enter_context(await connect(info, local, bulk=hello.purpose == Purpose.DATA))
                vet = functools.partial(check_user, sock, secret)
                session = await net.shake_hands(
                    sock, net.give_proof(secret, info.id.encode(), net.Markers(), claim, vet, encrypt=encrypt)
                )
                undo.pop_all()
                return _sealed(sock, session)
        except (ConnectionRefusedError, net.AuthenticationError) as error:
            # With the secret in hand, a rejection means that somebody else has the port now.
            raise GoneError(f"nobody answers for it at {net.Address(info.ip, info.port)}") from error
        except (ConnectionError, BlockingIOError) as error:
            # It is dying, and will refuse the next attempt, or is crowded, and will accept a later one.
            if delay > timeouts.HANDSHAKE:
                raise ConnectionResetError(f"{net.Address(info.ip, info.port)} keeps hanging up") from error
            await asyncio.sleep(delay)
            delay = 2 * delay or 0.001


@contextlib.asynccontextmanager
async def visit(info: PeerInfo, secret: bytes) -> AsyncIterator[ControlStream]:
    """A conversation with a member, which begins with its `MemberState` and ends when it leaves."""
    sock = await dial(info, secret, Hello(Purpose.VISIT), local=info.host == this_host())
    with ControlStream(sock) as conversation:
        yield conversation


async def connect(info: PeerInfo, local: bool, *, bulk: bool = False) -> socket.socket:
    """A connection to a member's listener, with nothing proved yet. Cancelling closes it."""
    if not local:
        return await net.dial(info.ip, info.port, bulk=bulk)
    sock = net.new_socket(socket.AF_UNIX)
    try:
        sock.connect(_unix_address(info))
    except OSError:
        sock.close()
        raise
    return sock
