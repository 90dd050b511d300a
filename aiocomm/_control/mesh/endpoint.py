"""A member's listening sockets, and dialling another's. Nothing passes without the group's secret.

A member listens from joining to leaving and never again under the same id, so a connection that its
own host refuses shows that it is gone for good. Between hosts, a firewall can refuse in its place.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import errno
import functools
import math
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, Self

from aiocomm import _net as net
from aiocomm._control import messages, timeouts
from aiocomm._control.mesh.binding import Binding, may_be_here, this_host
from aiocomm._control.messages import Message
from aiocomm._control.view import PeerInfo
from aiocomm._errors import RendezvousError
from aiocomm._net.tasks import finished, within
from aiocomm._runtime import cpus, forking, memfd, variables

#: At most this many connections may be proving themselves. The oldest makes way for a new one.
MOST_UNPROVEN = 256
_POLICY = net.AcceptPolicy(lambda count, _: count >= MOST_UNPROVEN, grace=0.05, timeout=timeouts.HANDSHAKE)
_CLAIM = struct.Struct("<B8sIii")
#: Added to a claim's purpose by a dialler whose last handshake failed.
_AFTER_DAMAGE = 0x80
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


def _sealed(sock: socket.socket, session: net.Session | None, after_damage: bool = False) -> socket.socket:
    return sock if session is None else net.SealedSocket(sock, session, after_damage)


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
        binding: Binding,
        secret: bytes,
        on_connection: Callable[[Hello, socket.socket], None],
        on_starved: Callable[[RendezvousError], None],
    ) -> None:
        self.binding, self.secret, self._encrypt = binding, secret, _wants_encryption(secret, binding.ip)
        self._on_connection = on_connection
        #: By host, which of its IP addresses leads there.
        self._routes: dict[str, str] = {}
        with contextlib.ExitStack() as undo:
            tcp = undo.enter_context(net.listen_on_any_port(binding.ip))
            first, *others = binding.addresses(tcp.getsockname()[1])
            self.info = PeerInfo(
                secrets.token_hex(8),
                binding.host,
                this_process(),
                first.host,
                first.port,
                this_worker(),
                cpus.affinity(),
                cpus.quotas(),
                memfd.find_obstacles(),
                tuple(others),
            )
            unix = undo.enter_context(net.new_socket(socket.AF_UNIX))
            unix.bind(_unix_address(self.info))
            unix.listen(socket.SOMAXCONN)
            undo.pop_all()
        self._acceptor = net.Acceptor([tcp, unix], _POLICY, self._greet, self._admit, on_starved)
        self.close, self.stop_reading = self._acceptor.close, self._acceptor.stop_reading

    async def dial(
        self, info: PeerInfo, hello: Hello, *, tcp: bool = False, timeout: float = math.inf
    ) -> socket.socket:
        """Connect the quickest way, or by `tcp` even within this host. See `dial`."""
        if info.host == self.info.host and not tcp:
            return await dial(info, self.secret, hello, None)
        address = self.known_route(info) or await self._find_route(info, timeout)
        return await dial(info, self.secret, hello, address, timeout)

    async def probe(self, info: PeerInfo, seconds: float) -> str:
        """What came of each of a member's addresses, or nothing if one works. Cancelling is harmless."""
        with contextlib.suppress(TimeoutError):  # A host has accepted, so the member may only be stopped.
            async with within(seconds + timeouts.GIVING_UP + len(info.alternates) * timeouts.NEXT_ADDRESS):
                try:
                    await self._find_route(info, seconds)
                except OSError as error:
                    return str(error)
        return ""

    async def is_listening(self, info: PeerInfo, seconds: float) -> bool:
        """The kernel answers for a stopped process too, so this tests the network and not the peer."""
        route = self.known_route(info)
        return await accepts([route] if route else _candidates(info, False), seconds)

    def known_route(self, info: PeerInfo) -> net.Address | None:
        """The member's only address, or the one that has worked for its host."""
        if not info.alternates:
            return info.addresses[0]
        return next((each for each in info.addresses if each.host == self._routes.get(info.host)), None)

    async def _find_route(self, info: PeerInfo, timeout: float) -> net.Address:
        address = await find_route(info, self.secret, _candidates(info, info.host == self.info.host), timeout)
        self._routes[info.host] = address.host
        return address

    def _greet(self, sock: socket.socket) -> net.Handshake[tuple[net.Session | None, bytes]]:
        vet = functools.partial(check_user, sock, self.secret)
        if sock.family == socket.AF_UNIX:
            return net.demand_local_proof(self.secret, self.info.id.encode(), _CLAIM.size, vet)
        return net.demand_proof(
            self.secret, self.info.id.encode(), net.Markers(), _CLAIM.size, vet, encrypt=self._encrypt
        )

    def _admit(self, sock: socket.socket, proved: tuple[net.Session | None, bytes]) -> None:
        session, claim = proved
        purpose, config, *numbers = _CLAIM.unpack(claim)
        hello = Hello(purpose & ~_AFTER_DAMAGE, config.hex(), *numbers)
        if sock.family != socket.AF_UNIX:
            net.expect_bulk(sock, hello.purpose == Purpose.DATA)
        self._on_connection(hello, _sealed(sock, session, bool(purpose & _AFTER_DAMAGE)))


async def dial(
    info: PeerInfo, secret: bytes, hello: Hello, address: net.Address | None, timeout: float = math.inf
) -> socket.socket:
    """Connect to a member at `address`, or else on this host, waiting for as long as its process is stopped.

    `timeout` is for its host to accept. Over TCP it gives a SealedSocket. An OSError begins with the address.
    On this host GoneError proves that it is gone; nothing else does. Cancelling closes the socket.
    """
    delay, encrypt, where = 0.0, _wants_encryption(secret, info.ip), address or info.addresses[0]
    damage = 0
    while True:
        claim = _CLAIM.pack(hello.purpose | damage, bytes.fromhex(hello.config), *hello[2:])
        try:
            with contextlib.ExitStack() as undo:
                if address is None:
                    sock = undo.enter_context(net.new_socket(socket.AF_UNIX))
                    sock.connect(_unix_address(info))
                else:
                    bulk = hello.purpose == Purpose.DATA
                    sock = undo.enter_context(await net.dial(*address, bulk=bulk, timeout=timeout))
                vet = functools.partial(check_user, sock, secret)
                proof: net.Handshake[net.Session | None] = (
                    net.give_local_proof(secret, info.id.encode(), claim, vet)
                    if address is None
                    else net.give_proof(secret, info.id.encode(), net.Markers(), claim, vet, encrypt=encrypt)
                )
                session = await net.shake_hands(sock, proof)
                undo.pop_all()
                return _sealed(sock, session)
        except ConnectionRefusedError as error:
            own = address is not None and net.is_own(where.host) and not net.is_loopback(where.host)
            raise GoneError(f"{where} (refused{', by the caller itself' if own else ''})") from error
        except net.AuthenticationError as error:
            # One rejection may be a handshake damaged on the way. Two mean that somebody else has the port.
            if damage or address is None:
                raise GoneError(f"{where} (another process answers)") from error
            damage = _AFTER_DAMAGE
        except (ConnectionError, BlockingIOError) as error:
            # It is dying, and will refuse the next attempt, or is crowded, and will accept a later one.
            if delay > min(timeouts.HANDSHAKE, timeout / 4):
                raise ConnectionResetError(f"{where} (it keeps hanging up)") from error
            await asyncio.sleep(delay)
            delay = 2 * delay or 0.001
        except net.OtherUserError:
            raise
        except OSError as error:
            reason = "no answer" if isinstance(error, TimeoutError) else error.strerror or error
            raise OSError(f"{where} ({reason})") from error


def _candidates(info: PeerInfo, here: bool) -> Sequence[net.Address]:
    """Hosts reuse private addresses, so our own are worth trying only for a member that is `here`."""
    return [each for each in info.addresses if net.is_own(each.host) == here] or info.addresses


async def find_route(
    info: PeerInfo, secret: bytes, addresses: Sequence[net.Address], timeout: float = math.inf
) -> net.Address:
    """The first of `addresses` at which the member proves itself. They are tried together, in a stagger.

    GoneError means that all refused. Cancelling leaves nothing open.
    """

    async def attempt(index: int, address: net.Address) -> net.Address:
        if index:
            await finished(attempts[index - 1], index * timeouts.NEXT_ADDRESS)
        (await dial(info, secret, Hello(Purpose.VISIT), address, timeout)).close()
        return address

    attempts = [asyncio.ensure_future(attempt(*each)) for each in enumerate(addresses)]
    try:
        pending = set(attempts)
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for each in attempts:
                if each in done and not isinstance(each.exception(), OSError):
                    return each.result()
    finally:
        for each in attempts:
            if not each.cancel() and not each.cancelled():
                each.exception()
    errors = [each.exception() for each in attempts]
    raise (GoneError if all(isinstance(each, GoneError) for each in errors) else OSError)(
        ", ".join(map(str, errors))
    )


@contextlib.asynccontextmanager
async def visit(info: PeerInfo, secret: bytes) -> AsyncIterator[ControlStream]:
    """A conversation with a member, which begins with its `MemberState` and ends when it leaves."""
    address: net.Address | None = info.addresses[0]
    if may_be_here(info, this_host()) and (net.is_loopback(info.ip) or is_here(info)):
        address = None
    elif info.alternates:
        address = await find_route(info, secret, _candidates(info, False))
    with ControlStream(await dial(info, secret, Hello(Purpose.VISIT), address)) as conversation:
        yield conversation


def is_here(info: PeerInfo) -> bool:
    """Whether the member is open, and on this very host."""
    with net.new_socket(socket.AF_UNIX) as sock:
        return sock.connect_ex(_unix_address(info)) in (0, errno.EAGAIN)


async def is_running(info: PeerInfo, seconds: float) -> bool:
    """Whether a member seems to be open, where no handshake with it can succeed. Cancelling is harmless."""
    afar = not may_be_here(info, this_host())
    return is_here(info) or (afar and await accepts(info.addresses[:1], seconds))


async def accepts(addresses: Sequence[net.Address], seconds: float) -> bool:
    """Whether anything listens at one of them. Cancelling leaves nothing open."""

    async def attempt(address: net.Address) -> bool:
        try:
            (await net.dial(*address, timeout=seconds)).close()
        except OSError:
            return False
        except RendezvousError:  # No descriptor is left, which is no fault of the network's.
            pass
        return True

    return any(await asyncio.gather(*map(attempt, addresses)))
