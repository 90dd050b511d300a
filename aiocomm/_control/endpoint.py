"""A member's listening sockets, and dialling another's. Nothing passes without the group's secret.

A member listens from joining to leaving and never again under the same card, so a connection that its
own host refuses shows that it is gone for good. Between hosts, a firewall can refuse in its place.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from aiocomm import _net as net
from aiocomm._control.link import Conversation
from aiocomm._control.roster import Card
from aiocomm._control.tasks import log
from aiocomm._errors import RendezvousError
from aiocomm._runtime import forking, variables

#: At most this many connections may be proving themselves. The oldest makes way for a new one.
MOST_UNPROVEN = 256
_PROOF_SECONDS = 10.0
_FAIR_CHANCE_SECONDS = 0.05
_CLAIM = struct.Struct("<B8sIii")
_REJECTION = bytes(net.CONFIRMATION_SIZE)
_PROCESS_SALT = secrets.token_hex(6)


class Purpose(enum.IntEnum):
    CONTROL = 0
    DATA = 1
    AGREE = 2
    KNOCK = 3
    VISIT = 4
    WITNESS = 5


class Hello(NamedTuple):
    """What a dialler wants, and in which generation it has `rank`."""

    purpose: int
    lineup: str = "0" * 16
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


def _unix_address(card: Card) -> str:
    return f"\0aiocomm/{card.id}"


def check_user(sock: socket.socket, secret: bytes) -> None:
    if isinstance(secret, net.TokenlessSecret):
        net.check_user(sock, secret.user)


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
        self.secret = secret
        self._on_connection, self._on_starved = on_connection, on_starved
        self._loop = asyncio.get_running_loop()
        self._unproven: dict[socket.socket, tuple[float, asyncio.TimerHandle]] = {}
        host = this_host()
        with contextlib.ExitStack() as undo:
            tcp = undo.enter_context(net.listen(ip))
            port = tcp.getsockname()[1]
            self.card = Card(secrets.token_hex(8), host, this_process(), ip, port, this_worker())
            unix = undo.enter_context(net.new_socket(socket.AF_UNIX))
            unix.bind(_unix_address(self.card))
            unix.listen(socket.SOMAXCONN)
            undo.pop_all()
        self._listeners = [tcp, unix]
        for listener in self._listeners:
            self._resume(listener)

    def close(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
            listener.close()
        self._listeners.clear()
        for sock in list(self._unproven):
            self._turn_away(sock)

    async def dial(self, card: Card, hello: Hello) -> socket.socket:
        """Connect the quickest way. See `dial`."""
        return await dial(card, self.secret, hello, local=card.host == self.card.host)

    def _resume(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _pause(self, listener: socket.socket) -> None:
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(_FAIR_CHANCE_SECONDS, self._resume, listener)

    def _evict(self) -> bool:
        for sock, (since, _) in self._unproven.items():
            if self._loop.time() - since < _FAIR_CHANCE_SECONDS:
                break
            self._turn_away(sock)
            return True
        return False

    def _accept(self, listener: socket.socket) -> None:
        if len(self._unproven) >= MOST_UNPROVEN and not self._evict():
            return self._pause(listener)
        try:
            sock = forking.keep_from_children(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if not self._evict():
                try:
                    net.make_room(error)
                except (OSError, RendezvousError) as failure:
                    log.debug("cannot accept a link: %s", failure)
                    self._pause(listener)
                    if isinstance(failure, RendezvousError) and not self._unproven:
                        self._on_starved(failure)
            return
        sock.setblocking(False)
        challenger = net.Challenger(self.secret, self.card.id.encode())
        timer = self._loop.call_later(_PROOF_SECONDS, self._turn_away, sock)
        self._unproven[sock] = (self._loop.time(), timer)
        self._loop.add_reader(sock.fileno(), self._verify, sock, challenger, bytearray())
        with contextlib.suppress(OSError):
            sock.send(challenger.challenge, socket.MSG_NOSIGNAL)

    def _verify(self, sock: socket.socket, challenger: net.Challenger, answer: bytearray) -> None:
        size = net.ANSWER_SIZE + _CLAIM.size
        try:
            data = sock.recv(size - len(answer))
            if not data:
                return self._turn_away(sock)
            answer += data
            if len(answer) < size:
                return
            check_user(sock, self.secret)
            sock.send(challenger.verify(bytes(answer)), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except net.AuthenticationError:
            log.debug("turned away a connection that lacks the group's secret")
            with contextlib.suppress(OSError):
                sock.send(_REJECTION, socket.MSG_NOSIGNAL)
            return self._turn_away(sock)
        except RendezvousError as error:
            self._turn_away(sock)
            return self._on_starved(error)
        except OSError:
            return self._turn_away(sock)
        self._forget(sock)
        purpose, lineup, *numbers = _CLAIM.unpack_from(answer, net.ANSWER_SIZE)
        if sock.family != socket.AF_UNIX:
            net.expect_bulk(sock, purpose == Purpose.DATA)
        self._on_connection(Hello(purpose, lineup.hex(), *numbers), sock)

    def _forget(self, sock: socket.socket) -> None:
        self._unproven.pop(sock)[1].cancel()
        self._loop.remove_reader(sock.fileno())

    def _turn_away(self, sock: socket.socket) -> None:
        self._forget(sock)
        sock.close()


async def dial(card: Card, secret: bytes, hello: Hello, *, local: bool) -> socket.socket:
    """Connect to a member, waiting for as long as its process is stopped.

    If `local`, GoneError proves that it is gone; nothing else does. Cancelling closes the socket.
    """
    claim = _CLAIM.pack(hello.purpose, bytes.fromhex(hello.lineup), *hello[2:])
    delay = 0.0
    while True:
        try:
            with contextlib.ExitStack() as undo:
                sock = undo.enter_context(await connect(card, local, bulk=hello.purpose == Purpose.DATA))
                responder = net.Responder(secret, card.id.encode())
                challenge = await _receive(sock, net.CHALLENGE_SIZE)
                check_user(sock, secret)
                sock.send(responder.answer(challenge, claim), socket.MSG_NOSIGNAL)
                responder.verify(await _receive(sock, net.CONFIRMATION_SIZE))
                undo.pop_all()
                return sock
        except (ConnectionRefusedError, net.AuthenticationError) as error:
            # With the secret in hand, a rejection means that somebody else has the port now.
            raise GoneError(f"nobody answers for it at {net.Address(card.ip, card.port)}") from error
        except (ConnectionError, BlockingIOError) as error:
            # It is dying, and will refuse the next attempt, or is crowded, and will accept a later one.
            if delay > _PROOF_SECONDS:
                raise ConnectionResetError(f"{net.Address(card.ip, card.port)} keeps hanging up") from error
            await asyncio.sleep(delay)
            delay = 2 * delay or 0.001


@contextlib.asynccontextmanager
async def visit(card: Card, secret: bytes) -> AsyncIterator[Conversation]:
    """A conversation with a member, which begins with its `Presence` and ends when it leaves."""
    sock = await dial(card, secret, Hello(Purpose.VISIT), local=card.host == this_host())
    with Conversation(sock) as conversation:
        yield conversation


async def connect(card: Card, local: bool, *, bulk: bool = False) -> socket.socket:
    """A connection to the card's listener, with nothing proved yet. Cancelling closes it."""
    if not local:
        return await net.dial(card.ip, card.port, bulk=bulk)
    sock = net.new_socket(socket.AF_UNIX)
    try:
        sock.connect(_unix_address(card))
    except OSError:
        sock.close()
        raise
    return sock


async def _receive(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        await net.ready(sock)
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
