"""How a connection begins: the accept loop, and a handshake that proves a shared secret and gives keys.

A handshake is a generator with no I/O. It yields what to send and how many bytes to read next, and is
given those bytes. `Acceptor` runs the listener's side and `shake_hands` the dialler's:

    listener -> dialler   challenge      a nonce
    dialler -> listener   answer         Noise's first message, with a wish and any claim of the dialler's
    listener -> dialler   confirmation   Noise's second message, with a wish

The pre-shared key is derived from the secret and the purpose. The challenge is Noise's prologue, so an
answer cannot be replayed. The dialler proves first, so connecting gives a stranger nothing to guess the
secret from. The records that follow are encrypted if either end wishes it.

A Unix socket carries no records and needs no keys. There the same steps are HMACs, at a tenth of the cost.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import math
import os
import select
import socket
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from aiocomm._errors import RendezvousError
from aiocomm._net import noise
from aiocomm._net.records import ProtocolError, Session
from aiocomm._net.sockets import ready
from aiocomm._runtime.descriptors import descriptor_limit, make_room, raise_descriptor_limit
from aiocomm._runtime.forking import keep_from_children

T = TypeVar("T")
Handshake = Generator[tuple[bytes, int], bytes, T]

log = logging.getLogger("aiocomm.net")

_BATCH = 64
_PAUSE_SECONDS = 0.05
#: Descriptors that the rest of the process should still find free.
HEADROOM = 128
_OTHER_SECRET = "the other end does not hold the same secret"
CHALLENGE_SIZE = 32
ANSWER_SIZE = CONFIRMATION_SIZE = noise.OVERHEAD + 1
_MAC_SIZE = 32


class AuthenticationError(RendezvousError):
    """The other end does not hold the same secret."""


class Markers(NamedTuple):
    """What a protocol puts before the challenge and the confirmation, and says to a wrong answer."""

    challenge: bytes = b""
    accepted: bytes = b""
    rejected: bytes = bytes(CONFIRMATION_SIZE)


def demand_proof(
    secret: bytes,
    purpose: bytes,
    markers: Markers,
    claim_size: int = 0,
    vet: Callable[[], object] = bool,
    *,
    encrypt: bool = True,
) -> Handshake[tuple[Session, bytes]]:
    """The listener's side, which gives the claim too. `vet` may raise to refuse whoever has answered."""
    challenge = os.urandom(CHALLENGE_SIZE)
    answer = yield markers.challenge + challenge, ANSWER_SIZE + claim_size
    vet()
    state = noise.HandshakeState(noise.derive_key(secret, purpose), challenge)
    try:
        payload = state.read(answer)
        confirmation = state.write(bytes([encrypt]))
    except noise.TagError:
        yield markers.rejected, 0
        raise AuthenticationError(_OTHER_SECRET) from None
    yield markers.accepted + confirmation, 0
    theirs, ours = state.split()
    return Session.from_keys(ours, theirs, encrypted=encrypt or bool(payload[0])), payload[1:]


def give_proof(
    secret: bytes,
    purpose: bytes,
    markers: Markers,
    claim: bytes = b"",
    vet: Callable[[], object] = bool,
    *,
    encrypt: bool = True,
) -> Handshake[Session]:
    """The dialler's side, once the challenge's marker has been read. `vet` may raise to refuse to answer."""
    challenge = yield b"", CHALLENGE_SIZE
    vet()
    state = noise.HandshakeState(noise.derive_key(secret, purpose), challenge)
    if (yield state.write(bytes([encrypt]) + claim), len(markers.accepted)) != markers.accepted:
        raise AuthenticationError(_OTHER_SECRET)
    try:
        payload = state.read((yield b"", CONFIRMATION_SIZE))
    except noise.TagError:
        raise AuthenticationError(_OTHER_SECRET) from None
    ours, theirs = state.split()
    return Session.from_keys(ours, theirs, encrypted=encrypt or bool(payload[0]))


def demand_local_proof(
    secret: bytes, purpose: bytes, claim_size: int, vet: Callable[[], object]
) -> Handshake[tuple[None, bytes]]:
    """`demand_proof` for a Unix socket."""
    challenge = os.urandom(CHALLENGE_SIZE)
    answer = yield challenge, CHALLENGE_SIZE + claim_size + _MAC_SIZE
    vet()
    key, said = noise.derive_key(secret, b"local " + purpose), answer[:-_MAC_SIZE]
    if not hmac.compare_digest(answer[-_MAC_SIZE:], _mac(key, b"answer", challenge, said)):
        yield bytes(_MAC_SIZE), 0
        raise AuthenticationError(_OTHER_SECRET)
    yield _mac(key, b"confirmation", challenge, said), 0
    return None, said[CHALLENGE_SIZE:]


def give_local_proof(
    secret: bytes, purpose: bytes, claim: bytes, vet: Callable[[], object]
) -> Handshake[None]:
    """`give_proof` for a Unix socket."""
    challenge = yield b"", CHALLENGE_SIZE
    vet()
    key, said = noise.derive_key(secret, b"local " + purpose), os.urandom(CHALLENGE_SIZE) + claim
    confirmation = yield said + _mac(key, b"answer", challenge, said), _MAC_SIZE
    if not hmac.compare_digest(confirmation, _mac(key, b"confirmation", challenge, said)):
        raise AuthenticationError(_OTHER_SECRET)


def _mac(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _say(sock: socket.socket, message: bytes) -> None:
    # So little always fits. A refusal may be waiting to be read even if this fails.
    if message:
        with contextlib.suppress(OSError):
            sock.send(message, socket.MSG_NOSIGNAL)


def _drive(sock: socket.socket, handshake: Handshake[T]) -> Generator[None, None, T]:
    """Run `handshake`, yielding whenever `sock` has nothing to read. It reads no byte beyond."""
    try:
        message, size = next(handshake)
        while True:
            _say(sock, message)
            data = b""
            while len(data) < size:
                try:
                    more = sock.recv(size - len(data))
                except BlockingIOError:
                    yield
                    continue
                if not more:
                    raise ConnectionResetError("it hung up")
                data += more
            message, size = handshake.send(data)
    except StopIteration as end:
        result: T = end.value
        return result


async def shake_hands(sock: socket.socket, handshake: Handshake[T], timeout: float = math.inf) -> T:
    """Raises ConnectionError or TimeoutError too. After cancelling, `sock` is fit only to be closed."""
    steps, deadline = _drive(sock, handshake), time.monotonic() + timeout
    try:
        while True:
            next(steps)
            if not await ready(sock, timeout=deadline - time.monotonic()):
                raise TimeoutError("no answer to our greeting")
    except StopIteration as end:
        result: T = end.value
        return result


@dataclass(frozen=True)
class AcceptPolicy:
    """How a listener treats the connections that have yet to finish their handshake."""

    #: Given how many there are and the age of the oldest, whether that one must make way for another.
    crowded: Callable[[int, float], bool]
    #: Seconds for which none has to make way, and after which any is dropped.
    grace: float = 0.0
    timeout: float = math.inf
    #: What to tell a caller for whom the process has no descriptor. With nothing to tell, it waits.
    starved_reply: bytes = b""


class _Unproven(NamedTuple):
    since: float
    timer: asyncio.TimerHandle | None


class Acceptor(Generic[T]):
    """Owns `listeners`, and hands each connection that passes `greet` to `on_connection`, with its result.

    `on_starved` is told when a caller has to wait because the process has no descriptor left.
    """

    def __init__(
        self,
        listeners: Iterable[socket.socket],
        policy: AcceptPolicy,
        greet: Callable[[socket.socket], Handshake[T]],
        on_connection: Callable[[socket.socket, T], None],
        on_starved: Callable[[RendezvousError], object] = bool,
    ) -> None:
        self._listeners, self._policy = list(listeners), policy
        self._greet, self._on_connection, self._on_starved = greet, on_connection, on_starved
        self._loop = asyncio.get_running_loop()
        self._unproven: dict[socket.socket, _Unproven] = {}  # Oldest first.
        self._spare: socket.socket | None = None
        for listener in self._listeners:
            self._resume(listener)

    def stop_reading(self) -> None:
        """Leave callers waiting, as a stopped process would."""
        for sock in (*self._listeners, *self._unproven):
            self._loop.remove_reader(sock.fileno())

    def close(self) -> None:
        self.stop_reading()
        while self._listeners:
            self._listeners.pop().close()
        for sock in list(self._unproven):
            self._drop(sock)
        if self._spare is not None:
            self._spare.close()

    def _resume(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._take_spare()
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _pause(self, listener: socket.socket) -> None:
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._resume, listener)

    def _take_spare(self) -> None:
        if self._policy.starved_reply and self._spare is None:
            with contextlib.suppress(OSError):
                self._spare = keep_from_children(socket.socket(socket.AF_UNIX))

    def _longest_wait(self) -> float:
        return self._loop.time() - next(iter(self._unproven.values())).since

    def _evict(self) -> bool:
        """Drop the oldest, if its grace is over. A real caller dials again."""
        if not self._unproven or self._longest_wait() < self._policy.grace:
            return False
        self._drop(next(iter(self._unproven)))
        return True

    def _accept(self, listener: socket.socket) -> None:
        for count in range(_BATCH):
            # Whoever took the last connection may have closed us.
            if not self._listeners or (count and not _is_readable(listener)):
                return
            while self._unproven and self._policy.crowded(len(self._unproven), self._longest_wait()):
                if not self._evict():
                    return self._pause(listener)
            try:
                sock = keep_from_children(listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                return self._cannot_accept(listener, error)
            sock.setblocking(False)
            if sock.fileno() > descriptor_limit() - HEADROOM:
                raise_descriptor_limit()
            self._advance(sock, _drive(sock, self._greet(sock)))

    def _cannot_accept(self, listener: socket.socket, error: OSError) -> None:
        try:
            make_room(error)
        except (OSError, RendezvousError) as failure:
            log.debug("cannot accept a connection: %s", failure)
            if self._evict():
                return
            if self._spare is not None:
                self._spare.close()
                self._spare = None
                with contextlib.suppress(OSError), listener.accept()[0] as sock:
                    _say(sock, self._policy.starved_reply)
                return self._take_spare()
            self._pause(listener)
            if isinstance(failure, RendezvousError) and not self._unproven:
                self._on_starved(failure)

    def _advance(self, sock: socket.socket, steps: Generator[None, None, T]) -> None:
        try:
            next(steps)
        except StopIteration as end:
            self._forget(sock)
            self._on_connection(sock, end.value)
        except (OSError, ProtocolError, AuthenticationError) as error:
            log.debug("turned away a connection: %s", error)
            self._drop(sock)
        except RendezvousError as error:
            _say(sock, self._policy.starved_reply)
            self._drop(sock)
            self._on_starved(error)
        else:
            if sock not in self._unproven:
                timeout = self._policy.timeout
                timer = None if timeout == math.inf else self._loop.call_later(timeout, self._drop, sock)
                self._unproven[sock] = _Unproven(self._loop.time(), timer)
                self._loop.add_reader(sock.fileno(), self._advance, sock, steps)

    def _forget(self, sock: socket.socket) -> None:
        if unproven := self._unproven.pop(sock, None):
            self._loop.remove_reader(sock.fileno())
            if unproven.timer is not None:
                unproven.timer.cancel()

    def _drop(self, sock: socket.socket) -> None:
        self._forget(sock)
        sock.close()


def _is_readable(listener: socket.socket) -> bool:
    """`accept` reports a shortage of descriptors before it looks for a caller, so it cannot tell."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    return bool(poller.poll(0))
