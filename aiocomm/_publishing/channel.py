"""Sealed connections that carry messages and chunks, and who is let in."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Protocol

import msgspec

from aiocomm import _net as net
from aiocomm._arrays.dtypes import Array
from aiocomm._publishing.messages import (
    LONGEST_MESSAGE,
    ORIGIN,
    ChunkBytes,
    ChunkDeltas,
    Fetch,
    Message,
    Unavailable,
)

#: A listener says this, and then whether it has a token. The last byte is the protocol's version.
GREETING = b"aiocomm weights\x01"
#: What a connection's failure raises.
BROKEN = (OSError, net.ProtocolError)

_RECORD = 256 << 10
_DELTA_BATCH = 128 << 10
#: Within a chunk we sleep until a record's worth has come, but no longer than this, so that progress shows.
_LONGEST_NAP = 0.02
#: More than a reader has taken from the socket ahead of need.
_READ_AHEAD = 32 << 10
_MORE, _LAST = b"+", b"."
_POLICY = net.AcceptPolicy(lambda count, _: count >= 256, grace=1.0, timeout=30.0)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


class Channel:
    """One task at a time may receive, and one may drain. After cancelling either, close it."""

    def __init__(self, sock: socket.socket, session: net.Session) -> None:
        #: The bytes that have arrived so far.
        self.received = 0
        self.closed = False
        self.local_ip: str = sock.getsockname()[0]
        self._sock, self._loop = sock, asyncio.get_running_loop()
        self._writer = net.RecordWriter(session, len(_LAST))
        self._reader = net.RecordReader(session, _RECORD, len(_LAST))
        self._unsent = net.Outbox()
        self._readable, self._drained = asyncio.Event(), asyncio.Event()
        self._drained.set()
        #: `received` will reach at least this, and the socket counts as readable with so many bytes.
        self._expected, self._low_water = 0, 1
        self._watchdog = net.SocketWatchdog.of(self._loop)
        with contextlib.suppress(OSError):
            # Within a host there is no queue to spare, and BBR's pacing would cost a third of the speed.
            if sock.getpeername()[0] == self.local_ip:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def round_trip(self) -> float:
        """In seconds, without the time spent in queues."""
        return min(net.tcp_info(self._sock).min_rtt_us / 1e6, 1.0)

    def post(self, message: Message, data: Array | None = None) -> None:
        """Queue a message, and any bytes that follow it. A failure shows in `receive`."""
        if self.closed:
            return
        for body in (memoryview(_encode(message)), *(() if data is None else (data.data,))):
            for start in range(0, len(body), _RECORD):
                mark = _MORE if start + _RECORD < len(body) else _LAST
                self._unsent.add(self._writer.seal(body[start : start + _RECORD], mark))
        if self._drained.is_set():
            self._flush()

    async def drain(self) -> None:
        """Wait until the kernel has all that was posted."""
        await self._drained.wait()
        self._check_open()

    async def receive(self) -> Message:
        body = bytearray(await self._record(None))
        while self._reader.meta == _MORE and len(body) < LONGEST_MESSAGE:
            body += await self._record(None)
        try:
            message: Message = _decode(body)
        except msgspec.MsgspecError as error:
            raise net.ProtocolError(f"a malformed message ({error})") from None
        return message

    async def receive_into(self, buffer: Array) -> None:
        """The bytes that follow a message, which must be as many as `buffer` holds."""
        self._expected = self.received + len(buffer) - _READ_AHEAD
        for start in range(0, len(buffer), _RECORD):
            room = buffer[start : start + _RECORD].data
            try:
                body = await self._record(room)
                if not (isinstance(body, memoryview) and body.obj is room.obj and len(body) == len(room)):
                    room[:] = body
            except ValueError:
                raise net.ProtocolError("a chunk of the wrong size") from None

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()
            self._unsent.clear()
            self._readable.set()
            self._drained.set()

    async def close_gently(self, seconds: float) -> None:
        """Close once the other end has read everything. A reset could overtake our last words."""
        try:
            with contextlib.suppress(*BROKEN):
                async with asyncio.timeout(seconds):
                    await self.drain()
                    self._sock.shutdown(socket.SHUT_WR)
                    while True:
                        await self._record(None)
        finally:
            self.close()

    def _check_open(self) -> None:
        if self.closed:
            raise ConnectionResetError("the connection is closed")

    def _flush(self) -> None:
        try:
            self._unsent.send(self._sock)
        except OSError:
            self._unsent.clear()  # What the other end said before it went can still be read.
        self._watchdog.sent_on(self._sock)
        if self._unsent.size and self._drained.is_set():
            self._drained.clear()
            self._loop.add_writer(self._sock.fileno(), self._flush)
        elif not self._unsent.size and not self._drained.is_set():
            self._drained.set()
            self._loop.remove_writer(self._sock.fileno())

    async def _record(self, room: memoryview | None) -> bytes | bytearray | memoryview:
        while (body := self._reader.open(room)) is None:
            self._check_open()
            try:
                count = self._reader.fill(self._sock)
            except BlockingIOError:
                await self._wait_for_bytes()
                continue
            if not count:
                raise ConnectionResetError("the other end closed the connection")
            self.received += count
        return body

    async def _wait_for_bytes(self) -> None:
        if (low_water := max(min(self._expected - self.received, _RECORD), 1)) != self._low_water:
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)
            self._low_water = low_water
        self._readable.clear()
        nap = self._loop.call_later(_LONGEST_NAP, self._readable.set) if low_water > 1 else None
        self._loop.add_reader(self._sock.fileno(), self._readable.set)
        try:
            await self._readable.wait()
        finally:
            if nap is not None:
                nap.cancel()
            if not self.closed:
                self._loop.remove_reader(self._sock.fileno())


class Credentials:
    """Anyone with the token is admitted or, if there is none, only this user."""

    def __init__(self, token: str | None) -> None:
        self._token = net.find_token(token)
        self._secret = os.fsencode(self._token)
        self._encrypt = bool(self._token) and not net.trusted_network()

    async def listen_as_publisher(
        self, address: net.Address, on_channel: Callable[[Channel], object]
    ) -> ChannelListener:
        sock = await net.listen_at(address, self._token, one_host=address.host == "localhost")
        public = net.public_address(address, sock)
        if net.is_wildcard(public.host):
            ipv6_too = sock.family == socket.AF_INET6
            own = (ip for ip in net.own_addresses() if ipv6_too or ":" not in ip)
            public = public._replace(host=net.chosen_interface_address() or next(own, "127.0.0.1"))
        return ChannelListener(sock, public, functools.partial(self._greet, ORIGIN), on_channel)

    def listen_as_relay(
        self, ip: str, identity: str, on_channel: Callable[[Channel], object]
    ) -> ChannelListener:
        """Only those who dial `identity` get in, so a port that has changed hands misleads nobody."""
        sock = net.listen_exactly(ip, 0, self._token)
        public = net.public_address(net.Address(ip, 0), sock)
        return ChannelListener(sock, public, functools.partial(self._greet, identity), on_channel)

    async def dial(self, address: net.Address, identity: str, timeout: float) -> Channel:
        """Raises AuthenticationError if trying again cannot help, and otherwise one of `BROKEN`."""
        sock = await net.dial(*address, timeout=timeout)
        try:
            return Channel(sock, await net.shake_hands(sock, self._answer(sock, address, identity), timeout))
        except BaseException:
            sock.close()
            raise

    def _vet(self, sock: socket.socket) -> None:
        if not self._token:
            net.check_user(sock)

    def _greet(self, identity: str, sock: socket.socket) -> net.Handshake[net.Session]:
        markers = net.Markers(GREETING + bytes([bool(self._token)]))
        purpose, vet = GREETING + identity.encode(), functools.partial(self._vet, sock)
        session, _ = yield from net.demand_proof(
            self._secret, purpose, markers, 0, vet, encrypt=self._encrypt
        )
        return session

    def _answer(self, sock: socket.socket, address: net.Address, identity: str) -> net.Handshake[net.Session]:
        greeting = yield b"", len(GREETING) + 1
        publisher = f"the publisher at {address}"
        if greeting[:-1] != GREETING:
            raise net.AuthenticationError(
                f"what listens at {address} is not a Publisher of this release of aiocomm: check the "
                "address, and install the same release at both ends"
            )
        if greeting[-1] != bool(self._token):
            difference = "has no token, but we have one" if self._token else "requires a token"
            raise net.AuthenticationError(
                f"{publisher} {difference}: give both ends the same AIOCOMM_TOKEN, or the same token="
            )
        purpose, vet = GREETING + identity.encode(), functools.partial(self._vet, sock)
        try:
            return (
                yield from net.give_proof(
                    self._secret, purpose, net.Markers(), b"", vet, encrypt=self._encrypt
                )
            )
        except net.OtherUserError as error:
            raise net.AuthenticationError(f"{publisher} {error}") from None
        except net.AuthenticationError:
            raise net.AuthenticationError(
                f"wrong token for {publisher}: give both ends the same AIOCOMM_TOKEN, or the same token="
            ) from None


class ChannelListener:
    def __init__(
        self,
        sock: socket.socket,
        public: net.Address,
        greet: Callable[[socket.socket], net.Handshake[net.Session]],
        on_channel: Callable[[Channel], object],
    ) -> None:
        def admit(accepted: socket.socket, session: net.Session) -> None:
            on_channel(Channel(accepted, session))

        #: What to tell others, and the port that it has on this host.
        self.public, self.port = public, int(sock.getsockname()[1])
        self.close = net.Acceptor([sock], _POLICY, greet, admit).close


class ChunkSource(Protocol):
    def deltas(self, version: int, index: int, base: bytes) -> list[bytes] | None:
        """Those that lead to a chunk from the one with the digest `base`, if they are at hand."""

    async def chunk(self, version: int, index: int, base: bytes) -> Array | None:
        """A chunk's bytes. None if it cannot be had, or if its deltas have come meanwhile."""


async def serve_chunks(channel: Channel, source: ChunkSource, request: Message | None = None) -> None:
    """Answer one subscriber's fetches in order, until it hangs up."""

    async def answer(version: int, wanted: deque[tuple[int, bytes]]) -> None:
        batch, size = [], 0
        while wanted and size < _DELTA_BATCH and (deltas := source.deltas(version, *wanted[0])):
            wanted.popleft()
            batch.append(deltas)
            size += sum(map(len, deltas))
        if batch:
            channel.post(ChunkDeltas(batch))
        elif (data := await source.chunk(version, *wanted[0])) is not None:
            wanted.popleft()
            channel.post(ChunkBytes(), data)
        elif not source.deltas(version, *wanted[0]):
            wanted.clear()
            channel.post(Unavailable())

    with contextlib.closing(channel), contextlib.suppress(*BROKEN):
        while isinstance(request := request or await channel.receive(), Fetch):
            wanted = deque(request.chunks)
            while wanted:
                await answer(request.version, wanted)
                await channel.drain()
                await asyncio.sleep(0)
            request = None
