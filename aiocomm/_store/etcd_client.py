"""Requests to an etcd cluster that outlast elections and restarts, and writes that take effect once.

A request that fails is sent again, to the next endpoint. A failed write may have landed, or may land
later, so every write is a transaction that also leaves a receipt: its serial number and its outcome,
in a key of this client's. A copy that finds its own number there, or a later one, writes nothing.

Two leases keep etcd tidy. One is this client's, and holds its receipts. The other is the namespace's:
every client renews it, so the keys under it go together, some time after the last client has.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import hashlib
import itertools
import logging
import math
import random
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import grpc
from aetcd import rpc

from aiocomm import _net as net
from aiocomm._errors import RendezvousError
from aiocomm._net.tasks import TaskSet, detached, pauses
from aiocomm._store.base import LAST_LOOK, StoreConnectionError
from aiocomm._store.etcd_location import EtcdLocation

T = TypeVar("T")
#: One key, or a range of them, as the fields of a request.
Span = dict[str, bytes]

log = logging.getLogger("aiocomm.store")
jitter = random.SystemRandom()
#: For how many seconds the present task's requests are sent again.
patience = contextvars.ContextVar("patience", default=math.inf)

#: A follower holds a request for 7 s if its leader has died, and a frozen member for ever.
_FIRST_DEADLINE, _LONGEST_DEADLINE = 2.0, 60.0
#: A watch on a frozen member says nothing, so a wait asks again this often.
_LONGEST_WATCH = 5.0
_OUTAGE_WORTH_A_WARNING = 5.0
_RECEIPTS_TTL = 600
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
#: A member that is cut off from its leader then refuses requests and ends watches.
_NEEDS_LEADER = (("hasleader", "true"),)
#: Errors that no other attempt would cure. They go by their text, as etcd's proxy drops some codes.
_REMEDIES = {
    "too large|larger than max": (ValueError, "raise its --max-request-bytes, or write less at once"),
    "too many operations": (RendezvousError, "raise its --max-txn-ops to 128, the default"),
    "space exceeded": (RendezvousError, "compact and defragment it, then disarm its alarm"),
    "permission denied|user name is empty": (
        RendezvousError,
        "give cert= and key= of a user who may read and write the keys under the namespace",
    ),
}
#: Errors of TLS. They are final only once every endpoint has given one, and none has ever answered.
_TLS_REMEDIES = {
    "CERTIFICATE_VERIFY_FAILED": "give cacert=, the file of the authority that signed its certificate",
    "not in peer certificate|[Hh]ostname [Vv]erification": "call it by a name that its certificate lists",
    # Under TLS 1.3 the refusal comes after the handshake, and gRPC calls it corrupted data.
    "ALERT_(BAD_CERT|CERT|UNKNOWN_CA)|TSI_DATA_CORRUPTED": "give cert= and key= of a client that it trusts",
}


class _LeaseNotFoundError(Exception):
    pass


class _Connection:
    """A channel to one endpoint. It is never reused after a failure, so names are looked up afresh."""

    def __init__(self, address: net.Address, credentials: Any) -> None:
        self.address = address
        target = f"dns:///{address}"
        if credentials is None:
            self.channel = rpc.insecure_channel(target, _OPTIONS)
        else:
            self.channel = rpc.secure_channel(target, credentials, _OPTIONS)
        self.kv, self.leases = rpc.KVStub(self.channel), rpc.LeaseStub(self.channel)
        self.watches = rpc.WatchStub(self.channel)
        self.retired: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._users = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._close_if_finished()

    def retire(self) -> None:
        """Close once the requests under way have ended."""
        if not self.retired.done():
            self.retired.set_result(None)
            self._close_if_finished()

    def _close_if_finished(self) -> None:
        if self.retired.done() and not self._users:
            detached.start(self.channel.close())


class EtcdClient:
    """It lives on one loop. Cancelling any call is harmless, but a write may still land."""

    def __init__(self, location: EtcdLocation) -> None:
        self._location = location
        self._namespace = location.prefix.encode()
        # Starting anywhere spreads a job's ranks over the members.
        self._endpoints = itertools.cycle(jitter.sample(location.endpoints, len(location.endpoints)))
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()
        self._failures: dict[net.Address, str] = {}
        self._warned = False
        self._has_answered = False

        digest = hashlib.sha256(b"%s %d" % (self._namespace, location.lease_ttl)).digest()
        #: The namespace's lease. `write` takes it out when a key first needs it.
        self.shared_lease = int.from_bytes(digest[:8]) >> 1
        self._own_lease: int | None = None
        self._granting = asyncio.Lock()
        self._serials = itertools.count(1)
        #: Each write under way has a receipt to itself. Their numbers are used again, to keep them few.
        self._free_receipts: collections.deque[int] = collections.deque()
        self._tasks = TaskSet()
        self._tasks.start(self._keep_leases())

    @property
    def trouble(self) -> str:
        """Why each endpoint has failed since the last answer. Empty if none has."""
        return "; ".join(f"{address}: {reason}" for address, reason in self._failures.copy().items())

    def outage(self) -> StoreConnectionError | None:
        """The error for a call that has timed out, if etcd was there once and is failing now."""
        return self._outage_error() if self._has_answered and self._failures else None

    async def close(self) -> None:
        self._tasks.cancel()
        connection, self._connection = self._connection, None
        lease, self._own_lease = self._own_lease, None
        if connection is not None:
            if lease is not None:
                with connection.in_use(), contextlib.suppress(rpc.AioRpcError):
                    await connection.leases.LeaseRevoke(rpc.LeaseRevokeRequest(ID=lease), timeout=LAST_LOOK)
            await connection.channel.close()

    async def read(self, ranges: Sequence[Any]) -> list[Any]:
        """The response to each `RangeRequest`, all from one revision."""
        request = rpc.TxnRequest(success=[rpc.RequestOp(request_range=each) for each in ranges])
        response = await self._request(lambda connection, **options: connection.kv.Txn(request, **options))
        return [each.response_range for each in response.responses]

    async def write(self, operations: list[Any], conditions: Sequence[Any] = ()) -> bool:
        """Apply `operations` exactly once if `conditions` hold, and say whether they did."""
        serial = next(self._serials)
        number = self._free_receipts.pop() if self._free_receipts else serial
        in_doubt = False

        async def attempt(connection: _Connection, **options: Any) -> Any:
            nonlocal in_doubt
            key = b"%s/receipts/%x/%d" % (self._namespace, lease, number)
            request = _with_receipt(operations, conditions, key, serial, lease, always=in_doubt)
            try:
                return await connection.kv.Txn(request, **options)
            except rpc.AioRpcError as error:
                in_doubt |= "lease not found" not in _reason(error)
                raise

        try:
            lease = await self._lease_for_receipts()
            while True:
                try:
                    response = await self._request(attempt)
                except _LeaseNotFoundError:
                    if await self._renew(lease):
                        await self._grant(self.shared_lease, self._location.lease_ttl)
                        continue
                    if lease == self._own_lease:
                        self._own_lease = None
                    if in_doubt:
                        raise StoreConnectionError(
                            f"the etcd at {self._location.hosts} dropped this client's lease during a "
                            "write, so nobody knows whether it landed: read the key to find out"
                        ) from None
                    lease = await self._lease_for_receipts()
                else:
                    (answer,) = response.responses
                    if response.succeeded:
                        return bool(answer.response_range.kvs[0].value[-1])
                    return bool(answer.response_txn.succeeded)
        finally:
            self._free_receipts.append(number)

    async def watch(self, spans: Sequence[Span], written: Callable[[], Awaitable[bool]]) -> None:
        """Return once a key in `spans` may have changed. `written` looks, once the watch is in place."""
        connection = await self._connect()
        with connection.in_use():
            # Each wait has a stream of its own on the one connection, so cancelling it upsets no other.
            stream = connection.watches.Watch(metadata=_NEEDS_LEADER)
            following = asyncio.ensure_future(_follow(stream, spans, written))
            try:
                ends = [following, connection.retired]
                await asyncio.wait(ends, timeout=_LONGEST_WATCH, return_when=asyncio.FIRST_COMPLETED)
                if following.done():
                    following.result()
            finally:
                if not following.cancel() and not following.cancelled():
                    following.exception()  # Our caller may have been cancelled just as it failed.
                stream.cancel()

    async def _connect(self) -> _Connection:
        async with self._connecting:
            if self._connection is None or self._connection.retired.done():
                # The files are read each time, as certificates are renewed in place.
                tls = await asyncio.to_thread(_credentials, self._location) if self._location.tls else None
                self._connection = _Connection(next(self._endpoints), tls)
            return self._connection

    async def _request(self, send: Callable[..., Awaitable[T]]) -> T:
        """`send(connection, timeout=, metadata=)`, until it gets an answer."""
        began, deadline, backoff = time.monotonic(), _FIRST_DEADLINE, pauses(0.01, 0.5)
        while True:
            connection = await self._connect()
            try:
                with connection.in_use():
                    response = await send(connection, timeout=deadline, metadata=_NEEDS_LEADER)
            except rpc.AioRpcError as error:
                self._raise_if_final(connection.address, _reason(error))
                connection.retire()
                if error.code() == rpc.StatusCode.DEADLINE_EXCEEDED:
                    deadline = min(1.5 * deadline, _LONGEST_DEADLINE)
            else:
                self._failures.clear()
                self._has_answered, self._warned = True, False
                return response
            waited = time.monotonic() - began
            if waited > patience.get():
                raise self._outage_error()
            if waited > _OUTAGE_WORTH_A_WARNING and not self._warned:
                self._warned = True
                log.warning("etcd does not answer, and is being tried again (%s)", self.trouble)
            await asyncio.sleep(jitter.uniform(0.5, 1) * next(backoff))

    def _outage_error(self) -> StoreConnectionError:
        return StoreConnectionError(f"etcd stayed out of reach for the store's timeout ({self.trouble})")

    def _raise_if_final(self, address: net.Address, reason: str) -> None:
        if "lease not found" in reason:
            raise _LeaseNotFoundError
        for pattern, (kind, remedy) in _REMEDIES.items():
            if re.search(pattern, reason):
                raise kind(f"the etcd at {address} refused a request ({reason}): {remedy}") from None
        log.debug("the etcd at %s failed: %s", address, reason)
        self._failures[address] = reason
        if not self._has_answered and len(self._failures) == len(self._location.endpoints):
            for pattern, remedy in _TLS_REMEDIES.items():
                if all(re.search(pattern, each) for each in self._failures.values()):
                    raise RendezvousError(f"TLS with etcd failed ({self.trouble}): {remedy}") from None

    async def _lease_for_receipts(self) -> int:
        async with self._granting:
            if self._own_lease is None:
                self._own_lease = await self._grant(jitter.randrange(1, 1 << 63), _RECEIPTS_TTL)
            return self._own_lease

    async def _grant(self, lease: int, ttl: int) -> int:
        async def grant(connection: _Connection, **options: Any) -> None:
            try:
                await connection.leases.LeaseGrant(rpc.LeaseGrantRequest(ID=lease, TTL=ttl), **options)
            except rpc.AioRpcError as error:
                if "lease already exists" not in _reason(error):
                    raise

        await self._request(grant)
        return lease

    async def _renew(self, lease: int) -> bool:
        """Whether the lease still exists."""

        async def renew(connection: _Connection, **options: Any) -> bool:
            stream = connection.leases.LeaseKeepAlive(**options)
            try:
                await _send(stream, rpc.LeaseKeepAliveRequest(ID=lease))
                async for response in stream:
                    return bool(response.TTL > 0)
                raise rpc.AioRpcError(rpc.StatusCode.UNAVAILABLE, None, None, "it ended the stream")
            finally:
                stream.cancel()

        with contextlib.suppress(_LeaseNotFoundError):
            return await self._request(renew)
        return False

    async def _keep_leases(self) -> None:
        period = min(self._location.lease_ttl, _RECEIPTS_TTL) / 4
        while True:
            for lease in filter(None, (self.shared_lease, self._own_lease)):
                with contextlib.suppress(RendezvousError):  # The calls report it.
                    await self._renew(lease)
            await asyncio.sleep(period)


def _with_receipt(
    operations: list[Any], conditions: Sequence[Any], key: bytes, serial: int, lease: int, *, always: bool
) -> Any:
    """With `always`, failed conditions leave a receipt too, lest an earlier copy find them true later."""

    def receipt(applied: bool) -> Any:
        value = serial.to_bytes(8) + bytes([applied])
        return rpc.RequestOp(request_put=rpc.PutRequest(key=key, value=value, lease=lease))

    write = rpc.TxnRequest(
        compare=conditions, success=[*operations, receipt(True)], failure=[receipt(False)] if always else []
    )
    return rpc.TxnRequest(
        compare=[rpc.Compare(key=key, target="VALUE", result="GREATER", value=serial.to_bytes(8))],
        success=[rpc.RequestOp(request_range=rpc.RangeRequest(key=key))],
        failure=[rpc.RequestOp(request_txn=write)],
    )


async def _send(stream: Any, request: Any) -> None:
    """The stream stays open for more: etcd's proxy cancels one that is half closed."""
    with contextlib.suppress(asyncio.InvalidStateError):  # It has failed, and reading will say how.
        await stream.write(request)


async def _follow(stream: Any, spans: Sequence[Span], written: Callable[[], Awaitable[bool]]) -> None:
    unconfirmed = len(spans)
    with contextlib.suppress(rpc.AioRpcError):
        for span in spans:
            await _send(stream, rpc.WatchRequest(create_request=span))
        async for response in stream:
            if response.events:
                return
            if response.canceled:
                break
            unconfirmed -= 1
            # Looking again is quicker than a watch from a past revision, which etcd serves at 10 Hz.
            if not unconfirmed and await written():
                return
    await asyncio.sleep(0.05)  # Where reads work and watches do not, a wait polls.


def _reason(error: Any) -> str:
    return str(error.details()).rpartition("last error: ")[2]


def _credentials(location: EtcdLocation) -> Any:
    # gRPC says of a bad file only that it cannot connect, so OpenSSL tries them first.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    files = (location.cacert, location.key or location.cert, location.cert)
    try:
        contents = [path and Path(path).read_bytes() for path in files]
        if location.cacert:
            context.load_verify_locations(location.cacert)
        if location.cert:
            context.load_cert_chain(location.cert, location.key, password="")
    except OSError as error:
        raise RendezvousError(
            f"cannot use {', '.join(dict.fromkeys(filter(None, files)))} for TLS with etcd ({error}): "
            "cacert, cert and key must be PEM files, and the key that of cert, with no password"
        ) from None
    if not location.cacert and (system := ssl.get_default_verify_paths().cafile):
        contents[0] = Path(system).read_bytes()
    return grpc.ssl_channel_credentials(*contents)
