"""Reaching a store's server: the retries, the greeting, and naming what is wrong."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import random
import socket
import time
from dataclasses import dataclass

from aiocomm import _net as net
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._store import wire
from aiocomm._store.base import LAST_LOOK, pauses, within
from aiocomm._store.connection import Connection
from aiocomm._store.errors import NoStoreError
from aiocomm._store.guest import PURPOSE

log = logging.getLogger("aiocomm.store")

#: A listener that stays silent, or keeps hanging up, for this long is not a store.
PATIENCE = 5.0
#: An address that drops our packets must not keep us from the host's other addresses.
_DIAL_SECONDS = 4.0
_NAME_PATIENCE = 30.0
_jitter = random.SystemRandom()  # Ranks often seed `random` alike, and we must not draw from theirs.


class _HungUp(ConnectionError):
    pass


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

    async def connect(self, timeout: float, *, retry: bool) -> Connection:
        deadline = time.monotonic() + timeout
        hanging_up_since = math.inf
        backoff = pauses(0.002, 0.25)
        problem: OSError
        ips: list[str] = []
        while True:
            try:
                ips = ips or await self._resolve(deadline, retry)
                return await self._attempt(ips, deadline)
            except _HungUp as error:
                # A store does this too while it is closing, or is swamped by strangers.
                problem, hanging_up_since = error, min(hanging_up_since, time.monotonic())
                patience = min(PATIENCE, max(timeout / 2, LAST_LOOK))
                if not self.ip and time.monotonic() - hanging_up_since > patience:
                    raise self._not_a_store("it hangs up on our greeting") from None
            except OSError as error:
                hanging_up_since = math.inf
                problem = error
                if not retry:
                    raise NoStoreError(f"no store answers at {self.address}: {problem}") from None
            left = deadline - time.monotonic()
            if left <= 0:
                hint = "" if net.is_ip(self.address.host) else ", and does not resolve that name to loopback"
                raise CommTimeoutError(
                    f"no store answered at {self.address} in {round(timeout, 2):g} s ({problem}): "
                    f"check that its host has started{hint}"
                )
            await asyncio.sleep(min(next(backoff) * _jitter.uniform(0.5, 1), left))

    async def _attempt(self, ips: list[str], deadline: float) -> Connection:
        for ip in ips:
            log.debug("connecting to the store at %s (%s)", self.address, ip)
            try:
                limit = min(math.inf if self.ip else _DIAL_SECONDS, _time_left(deadline))
                sock = await net.dial(ip, self.address.port, timeout=limit)
            except OSError as error:
                log.debug("the store at %s (%s) did not answer: %s", self.address, ip, error)
                if ip == ips[-1]:
                    raise
                continue
            try:
                numbered = await self._greet(sock, ip, deadline)
                self.ip, self.local_ip = ip, sock.getsockname()[0]
                return Connection(sock, self.address, numbered)
            except BaseException:
                sock.close()
                raise
        raise AssertionError("a name resolves to at least one address")

    async def _resolve(self, deadline: float, retry: bool) -> list[str]:
        if self.ip or net.is_ip(self.address.host):
            return [self.ip or self.address.host]
        # A cluster's name service often learns of a host only as that host starts.
        give_up = min(deadline, time.monotonic() + _NAME_PATIENCE * retry)
        while True:
            try:
                async with within(_time_left(deadline)):
                    return await net.resolve(self.address.host)
            except RendezvousError as error:
                log.debug("%s", error)
                if time.monotonic() + LAST_LOOK > give_up:
                    raise
            await asyncio.sleep(LAST_LOOK)

    async def _greet(self, sock: socket.socket, ip: str, deadline: float) -> bool:
        """Whether the server numbers its replies."""
        # torch's server needs the first five bytes in one piece.
        verdict = await self._exchange(sock, wire.VALIDATE + wire.PING + wire.HELLO, 4, deadline)
        if verdict == wire.CHALLENGE:
            self.ip = ip
            await self._prove_token(sock, deadline)
        elif verdict == wire.WRONG_VERSION:
            raise RendezvousError(
                f"the store at {self.address} speaks another protocol version: "
                "install the same version of aiocomm on every host"
            )
        elif verdict == wire.NO_DESCRIPTORS:
            raise RendezvousError(
                f"the store at {self.address} has too few file descriptors for another client: "
                "raise `ulimit -n` on its host"
            )
        elif verdict == wire.OTHER_USER:
            raise self._other_users(f"belongs to another user: {net.SHARE_A_TOKEN}")
        elif verdict not in (wire.NUMBERED, wire.HELLO):
            raise self._not_a_store(f"its answer begins {verdict!r}")
        elif self.token and not self.allow_tokenless:
            raise net.AuthenticationError(
                f"the store at {self.address} has no token, but we have one, so it may not be our job's: "
                "give every process the same AIOCOMM_TOKEN, or none"
            )
        else:
            self._check_owner(sock)
        self.authenticated = verdict == wire.CHALLENGE
        return verdict != wire.HELLO

    def _check_owner(self, sock: socket.socket) -> None:
        try:
            net.check_user(sock)
        except net.OtherUserError as error:
            raise self._other_users(str(error)) from None
        except OSError:
            raise _HungUp("it hung up") from None

    def _other_users(self, reason: str) -> net.AuthenticationError:
        return net.AuthenticationError(
            f"the store at {self.address} {reason}. If it is another job's, choose another port"
        )

    async def _prove_token(self, sock: socket.socket, deadline: float) -> None:
        if not self.token:
            raise net.AuthenticationError(
                f"the store at {self.address} requires a token: set AIOCOMM_TOKEN, or pass token=, "
                "to the one that its host has"
            )
        responder = net.Responder(os.fsencode(self.token), PURPOSE)
        answer = responder.answer(await self._exchange(sock, b"", net.CHALLENGE_SIZE, deadline))
        with contextlib.suppress(net.AuthenticationError):
            if await self._exchange(sock, answer, 4, deadline) == wire.NUMBERED:
                responder.verify(await self._exchange(sock, b"", net.CONFIRMATION_SIZE, deadline))
                return
        raise net.AuthenticationError(
            f"wrong token for the store at {self.address}: give every process the same AIOCOMM_TOKEN, "
            "and check that no other job uses this port"
        )

    async def _exchange(self, sock: socket.socket, message: bytes, size: int, deadline: float) -> bytes:
        # A server that has answered before is a store, however long it now takes.
        patience = math.inf if self.ip else PATIENCE
        give_up = time.monotonic() + min(patience, _time_left(deadline))
        reply = b""
        # A refusal may be waiting to be read even if this fails. So little always fits.
        if message:
            with contextlib.suppress(OSError):
                sock.send(message, socket.MSG_NOSIGNAL)
        while len(reply) < size:
            if not await net.ready(sock, timeout=give_up - time.monotonic()):
                if self.ip:
                    raise TimeoutError("no answer to our greeting")
                raise self._not_a_store(
                    "it accepts connections and stays silent, as a frozen store would too"
                )
            try:
                data = sock.recv(size - len(reply))
            except ConnectionError:
                data = b""
            if not data:
                raise _HungUp("it hung up")
            reply += data
        return reply

    def _not_a_store(self, evidence: str) -> RendezvousError:
        return RendezvousError(
            f"something else, not a store, is listening at {self.address} ({evidence}): "
            "the port is in use, so choose another"
        )
