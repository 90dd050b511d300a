"""The subscriber's half in the background: it stays connected, fetches versions, and relays them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from aiocomm import _net as net
from aiocomm._arrays.dtypes import Array
from aiocomm._control.mesh.binding import this_host
from aiocomm._errors import RendezvousError
from aiocomm._publishing import messages as m
from aiocomm._publishing.background import BackgroundEnd, stop, to_the_end
from aiocomm._publishing.channel import BROKEN, Channel, Credentials, serve_chunks
from aiocomm._publishing.deltas import DeltaCache
from aiocomm._publishing.replica import CallersTree, Destination, Slot
from aiocomm._publishing.snapshots import LARGEST_CHUNK, SMALLEST_CHUNK

_log = logging.getLogger("aiocomm")

_RETRY_SECONDS = 0.1
_LONGEST_TURN = 0.002
_PARTING_SECONDS = 1.0
#: For reaching another subscriber, beside some round trips. There is always another source.
_RELAY_PATIENCE = 0.5
#: Deltas are kept for relaying, up to this share of a version's size.
_RELAYED_DELTAS = 1 / 20


class Update(NamedTuple):
    publisher: str
    version: int
    destination: Destination
    rebuilt: Any


class _Restart(Exception):
    """This version can no longer be had from this connection."""


class _SourceLacks(Exception):
    """The source does not have the right bytes."""


@dataclass(eq=False)
class _Request:
    """One request for a version, and afterwards the holding of it."""

    request: int
    control: Channel
    publisher: str
    destination: Destination | None
    #: The publisher's answers. None says that the chunks known so far are done, or that their task failed.
    inbox: asyncio.Queue[m.Message | None] = field(default_factory=asyncio.Queue)
    version: int = 0
    nbytes: int = 0
    slots: list[Slot] = field(default_factory=list)
    all_known: bool = False
    done: set[int] = field(default_factory=set)
    #: How many chunks, and bytes, are done from the start with no gap.
    prefix: int = 0
    position: int = 0
    #: Whether a chunk has been written over another, which `Slot.is_repeat` explains.
    rewritten: bool = False
    complete: bool = False
    abandoned: bool = False
    #: Chunks that workers are reading from a GPU for other subscribers.
    reads: set[asyncio.Task[Array | None]] = field(default_factory=set)

    @property
    def stable(self) -> Set[Hashable]:
        """The tensors that cannot be freed, because the caller is waiting for this."""
        return self.destination.tensors if self.destination else frozenset()

    @property
    def all_done(self) -> bool:
        return self.all_known and self.prefix == len(self.slots)

    def has_more_than(self, count: int) -> bool:
        return self.all_known or len(self.slots) > count


class SubscriberEnd(BackgroundEnd):
    def __init__(self, address: net.Address, name: str, credentials: Credentials, timeout: float) -> None:
        super().__init__("Subscriber")
        #: What the caller has. Any thread may read it.
        self.version: int | None = None
        self._address, self._subscriber = address, name
        self._credentials, self._timeout = credentials, timeout
        self._id = secrets.token_hex(8)
        self._control: Channel | None = None
        self._origin = address
        self._publisher, self._newest = "", 0
        #: The publisher and number of the last version handed over, and of the last that all chunks are of.
        self._had = self._base = ("", 0)
        #: By index, where the latest bytes of each chunk should be. The caller may have changed them since.
        self._held: dict[int, Slot] = {}
        self._cache = DeltaCache()
        self._requests = itertools.count(1)
        self._asking: _Request | None = None
        self._holding: _Request | None = None
        self._turn = asyncio.Lock()
        #: It outlives a cancelled `receive`, unless it writes into the caller's arrays.
        self._fetching: asyncio.Task[Update] | None = None
        self._returned: deque[Update] = deque()
        self._source: tuple[str, Channel] | None = None
        self._scratch = np.empty(LARGEST_CHUNK, np.uint8)
        #: The bytes that the source had sent when the present chunk began.
        self._chunk_began_at = 0

    async def open(self) -> None:
        self._start(self._stay_connected())

    async def ready(self) -> None:
        self.check()
        await self.until(lambda: self._has_news() or self._returned or self._fetched())

    async def receive(self, destination: Destination) -> Update:
        if isinstance(destination, CallersTree) and destination.marks:
            await self.in_worker(self.stager.follow, destination.marks)
        async with self._turn:
            self.check()
            if destination.in_place:
                await self._forget_unclaimed()
            elif self._returned:
                return self._returned.popleft()
            elif (
                (update := self._fetched())
                and self._has_news()
                and update[:2] != (self._publisher, self._newest)
            ):
                self._fetching = None
            task = self._fetching = self._fetching or asyncio.create_task(self._fetch(destination))
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                if destination.in_place or not (task.done() or self._has_news()):
                    self._fetching = None
                    await stop(task)
                raise
            self._fetching = None
            if task.cancelled():
                self.check()
            update = task.result()
            self._had = update[:2]
            if self._control and self._publisher == update.publisher:
                self._control.post(m.Received(update.version))
            return update

    async def give_back(self, update: Update) -> None:
        """The caller was cancelled just as it got this."""
        if not update.destination.in_place:
            self._returned.append(update)
        elif self._had == update[:2]:
            self._had = update.publisher, update.version - 1
        self.notify()

    def _has_news(self) -> bool:
        return self._newest > self._number_of(self._had)

    def _number_of(self, version: tuple[str, int]) -> int:
        return version[1] if version[0] == self._publisher else 0

    def _fetched(self) -> Update | None:
        task = self._fetching
        return (
            task.result() if task and task.done() and not task.cancelled() and not task.exception() else None
        )

    async def _forget_unclaimed(self) -> None:
        while self._returned:
            update = self._returned.pop()
            self._had = update.publisher, update.version - 1
        task, self._fetching = self._fetching, None
        await stop(task)

    # The connection to the publisher

    async def _stay_connected(self) -> None:
        warn_at = time.monotonic() + self._timeout
        while True:
            try:
                control = await self._dial_publisher()
            except net.AuthenticationError:
                raise
            except (*BROKEN, RendezvousError) as error:
                if time.monotonic() > warn_at:
                    _log.warning("no publisher at %s, still trying: %s", self._address, error)
                    warn_at = time.monotonic() + max(self._timeout, 60)
            else:
                try:
                    await self._subscribe(control)
                    _log.info("the publisher at %s has closed", self._address)
                except BROKEN as error:
                    _log.warning("lost the publisher at %s, trying again: %s", self._address, error)
                warn_at = time.monotonic() + self._timeout
            await asyncio.sleep(_RETRY_SECONDS)

    async def _dial_publisher(self) -> Channel:
        *others, last = (net.Address(ip, self._address.port) for ip in await net.resolve(self._address.host))
        # A host that is not up yet may not answer at all, and the kernel's own retries grow far apart.
        patience = min(self._timeout, 5.0)
        for self._origin in others:
            with contextlib.suppress(*BROKEN):
                return await self._credentials.dial(self._origin, m.ORIGIN, patience)
        self._origin = last
        return await self._credentials.dial(last, m.ORIGIN, patience)

    async def _subscribe(self, control: Channel) -> None:
        relay = heartbeat = None
        try:
            with contextlib.suppress(RendezvousError):  # It can do without serving others.
                relay = self._credentials.listen_as_relay(control.local_ip, self._id, self._on_relay_channel)
            # Clones of a machine agree in `this_host`, but not in their addresses.
            host = this_host() + ("" if net.is_own(self._origin.host) else f"/{control.local_ip}")
            publisher, version = self._had
            public, held = relay.public if relay else None, self.version and version
            control.post(m.Subscribe(self._subscriber, self._id, host, public, publisher, held))
            if not isinstance(reply := await control.receive(), m.Subscribed):
                raise net.ProtocolError("it did not accept the subscription")
            self._control, self._publisher, self._newest = control, reply.publisher, reply.newest or 0
            heartbeat = asyncio.create_task(self._beat(control, reply.heartbeat))
            self.notify()
            while not isinstance(message := await control.receive(), m.Unsubscribe):
                if isinstance(message, m.Announce):
                    self._newest = message.newest or 0
                    self.notify()
                elif self._asking and getattr(message, "request", None) == self._asking.request:
                    self._asking.inbox.put_nowait(message)
        except asyncio.CancelledError:
            if relay:
                relay.close()
            control.post(m.Unsubscribe())
            await control.close_gently(_PARTING_SECONDS)
            raise
        finally:
            control.close()
            self._control, self._newest = None, 0
            if relay:
                relay.close()
            if heartbeat:
                heartbeat.cancel()
            if self._asking:
                self._asking.inbox.put_nowait(m.Retract(self._asking.request))
            self._hang_up()

    async def _beat(self, control: Channel, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            # With a request, this counts the bytes of a long manifest as progress.
            if self._asking and self._asking.control is control:
                self._report(self._asking)
            else:
                control.post(m.FetchProgress(0))

    def _report(self, fetch: _Request) -> None:
        position, received = fetch.position, fetch.control.received
        if self._source:
            received += self._source[1].received
            if fetch.prefix < len(fetch.slots):  # On a slow link, a chunk outlasts many reports.
                position += min(
                    self._source[1].received - self._chunk_began_at,
                    fetch.slots[fetch.prefix].chunk.nbytes - 1,
                )
        fetch.control.post(m.FetchProgress(fetch.request, position, received, fetch.complete))

    async def _keep_reporting(self, fetch: _Request) -> None:
        while True:
            await asyncio.sleep(m.REPORT_SECONDS)
            self._report(fetch)

    # Fetching

    async def _fetch(self, destination: Destination) -> Update:
        while True:
            await self.until(lambda: self._control)
            assert self._control is not None
            fetch = self._asking = _Request(next(self._requests), self._control, self._publisher, destination)
            base = self._number_of(self._base) or None
            fetch.control.post(m.Want(fetch.request, self._number_of(self._had), base))
            try:
                return await self._follow(fetch, destination)
            except _Restart:
                pass
            except BaseException as error:
                fetch.control.post(
                    m.Withdraw(fetch.request, isinstance(error, Exception), self.version is None)
                )
                raise
            finally:
                self._asking = fetch.destination = None
                if not fetch.complete:
                    fetch.abandoned = True
                    destination.restart()
                    self.notify()
                if fetch.reads:
                    await to_the_end(asyncio.gather(*fetch.reads, return_exceptions=True))

    async def _follow(self, fetch: _Request, destination: Destination) -> Update:
        """Do as the publisher says, until the version is whole."""
        pulling: asyncio.Task[None] | None = None
        reporting: asyncio.Task[None] | None = None
        pairs = False
        try:
            while not fetch.all_done or (pulling and not pulling.done()):
                match await fetch.inbox.get():
                    case m.Manifest() as manifest:
                        reporting = reporting or asyncio.create_task(self._keep_reporting(fetch))
                        pairs = manifest.pairs
                        await self._extend(fetch, destination, manifest)
                    case m.UseSource() as route:
                        await stop(pulling)
                        pulling = asyncio.create_task(self._pull_from(fetch, route))
                        pulling.add_done_callback(lambda _: fetch.inbox.put_nowait(None))
                    case m.Retract():
                        raise _Restart
                    case None if pulling and pulling.done() and not pulling.cancelled():
                        pulling.result()
            if fetch.rewritten and not await self.in_worker(lambda: all(map(Slot.is_right, fetch.slots))):
                raise ValueError(
                    "arrays that share their memory in `into` were published with different values: untie "
                    "them here, or tie them at the publisher"
                )
            self._held = dict(enumerate(fetch.slots))
            self._base, fetch.complete = (fetch.publisher, fetch.version), True
            self._report(fetch)
            try:
                rebuilt = await self.copying(not destination.in_place, destination.rebuild, pairs)
            except Exception:
                self._had = self._base  # Trying again would only raise again.
                raise
            return Update(fetch.publisher, fetch.version, destination, rebuilt)
        finally:
            await stop(pulling, reporting)

    async def _extend(self, fetch: _Request, destination: Destination, manifest: m.Manifest) -> None:
        slots = await self.in_worker(destination.place, manifest, self.stager)
        fetch.slots += slots
        fetch.nbytes += sum(slot.chunk.nbytes for slot in slots)
        fetch.version, fetch.all_known, self._holding = manifest.version, manifest.last, fetch
        self.notify()

    async def _pull_from(self, fetch: _Request, route: m.UseSource) -> None:
        """It returns when all is done, or when the publisher has been asked for another source."""
        while not fetch.all_done:
            unreachable = False
            try:
                if self._source is None or self._source[0] != route.source:
                    self._hang_up()
                    unreachable = True
                    self._source = route.source, await self._dial_source(fetch, route)
                    unreachable = False
                return await self._pull(fetch, self._source[1])
            except (*BROKEN, RendezvousError, _SourceLacks) as error:
                self._hang_up()
                source = route.address or "the publisher"
                _log.debug("cannot fetch version %d from %s: %r", fetch.version, source, error)
                if route.source != m.ORIGIN or isinstance(error, _SourceLacks):
                    return fetch.control.post(m.SourceFailed(fetch.request, route.source, unreachable))
                await asyncio.sleep(_RETRY_SECONDS)
            except BaseException:
                self._hang_up()
                raise

    async def _dial_source(self, fetch: _Request, route: m.UseSource) -> Channel:
        if route.address is None:
            return await self._credentials.dial(self._origin, m.ORIGIN, self._timeout)
        patience = _RELAY_PATIENCE + 8 * fetch.control.round_trip()
        return await self._credentials.dial(net.Address(*route.address), route.source, patience)

    def _hang_up(self) -> None:
        if self._source is not None:
            self._source[1].close()
        self._source, self._chunk_began_at = None, 0

    def _base_for(self, fetch: _Request, index: int) -> Slot | None:
        slot = fetch.slots[index]
        base = slot if slot.is_repeat else self._held.get(index)
        return base if base and base.chunk.nbytes == slot.chunk.nbytes else None

    async def _pull(self, fetch: _Request, source: Channel) -> None:
        #: The chunks to make, in order. Those that differ from their bases are `awaited`, then `arrived`.
        todo: deque[tuple[int, Slot | None]] = deque()
        awaited: deque[tuple[int, bytes]] = deque()
        arrived: dict[int, list[bytes]] = {}

        def ask(wanted: list[tuple[int, Slot | None]]) -> None:
            todo.extend(wanted)
            bases = [(index, base.chunk.digest if base else b"") for index, base in wanted]
            if changed := [(index, base) for index, base in bases if base != fetch.slots[index].chunk.digest]:
                awaited.extend(changed)
                source.post(m.Fetch(fetch.version, changed))

        async def next_reply() -> Array | None:
            match await source.receive():
                case m.ChunkBytes():
                    data = self._scratch[: fetch.slots[awaited.popleft()[0]].chunk.nbytes]
                    await source.receive_into(data)
                    return data
                case m.ChunkDeltas(batch) if 0 < len(batch) <= len(awaited) and awaited[0][1]:
                    self._cache.trim(max(int(fetch.nbytes * _RELAYED_DELTAS), SMALLEST_CHUNK))
                    for changes in batch:
                        index, base = awaited.popleft()
                        arrived[index] = changes
                        self._cache.add(index, base, fetch.slots[index].chunk.digest, changes)
                    self.notify()  # Others can have them before we have applied them.
                    await asyncio.sleep(0)
                    return None
            raise _SourceLacks

        asked, rested = fetch.prefix, time.monotonic()
        while True:
            if asked < len(fetch.slots):
                new, asked = range(asked, len(fetch.slots)), len(fetch.slots)
                ask([(index, self._base_for(fetch, index)) for index in new if index not in fetch.done])
            if todo:
                index, base = todo.popleft()
                is_due = bool(awaited) and awaited[0][0] == index
                data = await next_reply() if is_due else None
                if not await self._fill(fetch, index, base, arrived.pop(index, []), data):
                    ask([(index, None)])
                self._chunk_began_at = source.received
                if data is not None or time.monotonic() - rested > _LONGEST_TURN:
                    await asyncio.sleep(0)
                    rested = time.monotonic()
            elif fetch.all_known:
                return
            else:
                self._report(fetch)
                await self.until(functools.partial(fetch.has_more_than, asked))

    async def _fill(
        self, fetch: _Request, index: int, base: Slot | None, changes: list[bytes], data: Array | None
    ) -> bool:
        """Make one chunk, and say whether it is right. If not, the base was not what we thought."""
        slot = fetch.slots[index]
        if fetch.destination and fetch.destination.in_place:
            self.version = None
        self._base = "", 0
        on_gpu = slot.extents.on_gpu or (base is not None and base.extents.on_gpu)
        if data is None:
            right = base is not None and await self.copying(on_gpu, slot.derive, base, changes, fetch.stable)
        elif right := await self.copying(on_gpu, slot.store, data):
            fetch.rewritten |= slot.is_repeat
        else:
            raise _SourceLacks
        if not right:
            self._held.pop(index, None)
            return False
        self._held[index] = slot
        fetch.done.add(index)
        while fetch.prefix in fetch.done:
            fetch.position += fetch.slots[fetch.prefix].chunk.nbytes
            fetch.prefix += 1
        self.notify()
        return True

    # Relaying

    def _on_relay_channel(self, channel: Channel) -> None:
        self._start(serve_chunks(channel, self))

    def _holding_of(self, version: int) -> _Request | None:
        fetch = self._holding
        return fetch if fetch and (fetch.publisher, fetch.version) == (self._publisher, version) else None

    def deltas(self, version: int, index: int, base: bytes) -> list[bytes] | None:
        if not base or (fetch := self._holding_of(version)) is None or not 0 <= index < len(fetch.slots):
            return None
        return self._cache.path(index, base, fetch.slots[index].chunk.digest, fetch.slots[index].chunk.nbytes)

    async def chunk(self, version: int, index: int, base: bytes) -> Array | None:
        """It waits for a chunk that is on its way here. The publisher's word of it may be, too."""

        def settled() -> bool:
            if (fetch := self._holding_of(version)) is None or fetch.abandoned:
                return self._asking is None or self._asking.version > version
            return fetch.complete or index in fetch.done or bool(self.deltas(version, index, base))

        await self.until(settled)
        fetch = self._holding_of(version)
        if fetch is None or index not in fetch.done or self.deltas(version, index, base):
            return None
        slot = fetch.slots[index]
        if not slot.extents.on_gpu:
            return slot.for_relay(fetch.stable)
        fetch.reads.add(read := asyncio.create_task(self.in_worker(slot.for_relay, fetch.stable)))
        read.add_done_callback(fetch.reads.discard)
        return await read

    async def _release(self) -> None:
        await stop(self._fetching)
        await super()._release()
        self._hang_up()
        self._fetching = self._holding = None
        self._held, self._cache = {}, DeltaCache()
        self._returned.clear()
