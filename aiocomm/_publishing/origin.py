"""The publisher's half in the background: it keeps the versions, and sees that subscribers get them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import deque
from dataclasses import dataclass, field

from aiocomm import _net as net
from aiocomm._arrays.dtypes import Array
from aiocomm._control.mesh.binding import this_host
from aiocomm._diagnostics import printable
from aiocomm._publishing import messages as m
from aiocomm._publishing.background import BackgroundEnd, to_the_end
from aiocomm._publishing.channel import BROKEN, Channel, ChannelListener, Credentials, serve_chunks
from aiocomm._publishing.deltas import DeltaCache
from aiocomm._publishing.extents import MovedError
from aiocomm._publishing.routing import FetchState, RelayNode, Router
from aiocomm._publishing.snapshots import SMALLEST_CHUNK, Payload, WeightSnapshot

_log = logging.getLogger("aiocomm")

_TICK = 0.1
#: Deltas are kept for those who skip versions, up to this share of a snapshot. Beside two, it is halved.
_HISTORY = 1 / 8
#: With no snapshot, this much of a stream of pairs is copied, so that links stay busy between two pairs.
_STREAM_WINDOW = 16 << 20


@dataclass(eq=False)
class Subscription:
    """A subscriber, as the publisher knows it."""

    name: str
    channel: Channel
    relay: tuple[str, int] | None
    node: RelayNode
    version: int | None
    #: The last version published while it was connected, and the last that it received, refused or missed.
    announced: int = 0
    settled: int = 0
    missed: int = 0
    #: Its call for a version, and what it is being sent for that.
    want: m.Want | None = None
    snapshot: WeightSnapshot | None = None
    received: int = 0
    progressed: float = 0.0
    stalled: bool = False

    @property
    def fetch(self) -> FetchState | None:
        return self.node.fetch

    @property
    def is_moving(self) -> bool:
        return self.fetch is not None and not (self.fetch.complete or self.node.silent or self.stalled)


@dataclass(eq=False)
class Delivery:
    """One call of `publish`."""

    pairs: bool
    wait: int | None
    snapshot: WeightSnapshot | None = None
    #: Whether it is this call's turn to make a version, and whether subscribers can see that version.
    has_turn: bool = False
    visible: bool = False
    base: WeightSnapshot | None = None
    spare: WeightSnapshot | None = None
    parts: list[m.Part] = field(default_factory=list)
    #: In a stream with no snapshot: how many chunks, and bytes, have been let go of.
    released: int = 0
    released_bytes: int = 0
    awaited: set[Subscription] = field(default_factory=set)
    deadline: float = math.inf
    #: By subscriber's id: the names of those who received this version, and who have it or a later one.
    names: dict[str, str] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)


class PublisherEnd(BackgroundEnd):
    def __init__(self, credentials: Credentials, timeout: float, retain: bool) -> None:
        super().__init__("Publisher")
        #: Other threads read these two, so they are replaced and never changed. Names may repeat.
        self.version: int | None = None
        self.subscriber_versions: tuple[tuple[str, int | None], ...] = ()
        self._credentials, self._timeout, self._retain = credentials, timeout, retain
        self._id = secrets.token_hex(8)
        self._router = Router(this_host())
        self._subscriptions: dict[str, Subscription] = {}
        self._deliveries: list[Delivery] = []
        self._turn = asyncio.Lock()
        self._numbered = 0
        #: `_older` is a second snapshot: still being sent, or only memory for the next.
        self._newest: WeightSnapshot | None = None
        self._older: WeightSnapshot | None = None
        self._cache = DeltaCache()
        #: The versions that deltas lead on from, each with the bytes of its own.
        self._bases: deque[tuple[int, int]] = deque()
        self._snapshot_due = False
        self._rerouting = False
        self._closers = contextlib.ExitStack()

    async def open(self, address: net.Address) -> ChannelListener:
        listener = await self._credentials.listen_as_publisher(
            address, lambda each: self._start(self._serve(each))
        )
        self._closers.callback(listener.close)
        self._start(self._watch())
        return listener

    async def wait_for_subscribers(self, count: int) -> None:
        self.check()
        await self.until(lambda: len(self._subscriptions) >= count)

    # Making a version

    async def add(self, delivery: Delivery, payload: Payload) -> None:
        """Take in the object, or one more pair."""
        snapshot = delivery.snapshot or await self._begin(delivery)
        first = len(snapshot.chunks)

        async def take() -> None:
            delivery.parts.append(
                await snapshot.add(payload, self, self._retain, delivery.base, delivery.spare)
            )
            if not delivery.pairs:
                await self._commit(delivery, snapshot)

        # It may be overwriting the last version, so it must not stop half way.
        await to_the_end(asyncio.create_task(take()))
        if delivery.pairs and not self._retain:
            await self._extend(delivery, snapshot, last=False)
            await self._release_stream(delivery, snapshot, first)

    async def finish(self, delivery: Delivery) -> None:
        """There are no more pairs."""
        if delivery.pairs:
            begun = delivery.snapshot or await self._begin(delivery)
            await to_the_end(asyncio.create_task(self._commit(delivery, begun)))

    async def delivered(self, delivery: Delivery) -> list[str]:
        try:
            await self.until(lambda: self._is_over(delivery))
        finally:
            await self.end(delivery)
        if delivery.wait is not None and len(delivery.reached) < delivery.wait:
            _log.warning("publish(wait=%d) reached only %d subscribers", delivery.wait, len(delivery.reached))
        return sorted(delivery.names.values())

    async def end(self, delivery: Delivery) -> None:
        """The call is over, whether or not it made a version."""
        if delivery in self._deliveries:
            self._deliveries.remove(delivery)
        snapshot, delivery.snapshot, delivery.base, delivery.spare = delivery.snapshot, None, None, None
        if not delivery.has_turn:
            return
        if snapshot is not None and delivery.visible:
            # Those who are not done can still finish from each other, if the version is whole.
            snapshot.data = [None] * len(snapshot.data)
            self._newest = None
        if self._newest is None:
            for each in self._subscriptions.values():
                each.channel.post(m.Announce(None))
                if each.snapshot is None:
                    each.settled = max(each.settled, each.announced)
                elif not each.snapshot.complete:
                    self._retract(each, missed=True)
            self.notify()
        self._end_turn(delivery)

    async def _begin(self, delivery: Delivery) -> WeightSnapshot:
        self.check()
        await self._turn.acquire()
        delivery.has_turn = True
        self.check()
        if self._retain:
            delivery.base, delivery.spare = self._newest, self._make_room(delivery.pairs)
        # An iterator may take long. An object does not, so whoever asks meanwhile had better get that.
        self._snapshot_due = not delivery.pairs
        delivery.snapshot = WeightSnapshot(self._numbered + 1, delivery.pairs)
        return delivery.snapshot

    def _make_room(self, may_fail: bool) -> WeightSnapshot | None:
        """Give up a snapshot for the next to overwrite. If both are being sent, that with fewer readers."""
        newer, older = (
            sum(each.snapshot is snapshot and each.is_moving for each in self._subscriptions.values())
            for snapshot in (self._newest, self._older)
        )
        spare: WeightSnapshot | None
        if older >= newer and (older or not may_fail) and self._newest is not None:
            spare, self._newest = self._newest, None
        else:
            spare, self._older = self._older, None
        for each in self._subscriptions.values():
            if spare is not None and each.snapshot is spare and not (each.fetch and each.fetch.complete):
                self._retract(each, missed=False)
        return spare

    async def _commit(self, delivery: Delivery, snapshot: WeightSnapshot) -> None:
        if self._retain:
            if self._newest is not None:
                self._older = self._newest
            self._remember_deltas(snapshot, delivery.base)
        delivery.base = delivery.spare = None
        await self._extend(delivery, snapshot, last=True)
        self.version = snapshot.number
        if self._retain:
            self._end_turn(delivery)

    def _remember_deltas(self, snapshot: WeightSnapshot, base: WeightSnapshot | None) -> None:
        before, covered = self._cache.nbytes, 0
        for index, (digest, delta) in snapshot.steps.items():
            chunk = snapshot.chunks[index]
            covered += chunk.nbytes
            if digest != chunk.digest:
                self._cache.add(index, digest, chunk.digest, [delta])
        snapshot.steps.clear()
        added = max(self._cache.nbytes - before, 0)
        if base is not None and 2 * covered >= snapshot.nbytes:
            self._bases.append((base.number, added))
        else:
            self._bases.clear()
        budget = max(int(snapshot.nbytes * _HISTORY) >> (self._older is not None), added, SMALLEST_CHUNK)
        self._cache.trim(budget)
        while len(self._bases) > 1000 or sum(nbytes for _, nbytes in self._bases) > budget:
            self._bases.popleft()

    async def _extend(self, delivery: Delivery, snapshot: WeightSnapshot, last: bool) -> None:
        """Show subscribers the parts that they have not seen."""
        parts, delivery.parts = delivery.parts, []
        packed = await self.copying(
            sum(len(part.head) for part in parts) > SMALLEST_CHUNK, m.pack_parts, parts
        )
        snapshot.manifests.append(packed)
        snapshot.complete = last
        for each in self._subscriptions.values():
            if each.snapshot is snapshot and each.want and each.fetch:
                each.fetch.available = snapshot.nbytes
                each.channel.post(
                    m.Manifest(each.want.request, snapshot.number, snapshot.pairs, packed, last)
                )
        now = time.monotonic()
        delivery.deadline = now + self._timeout
        if delivery.visible:
            return
        delivery.visible, self._snapshot_due = True, False
        self._newest, self._numbered = snapshot, snapshot.number
        self._deliveries.append(delivery)
        for each in self._subscriptions.values():
            if each.settled >= each.announced:
                each.progressed, each.stalled = now, False
                delivery.awaited.add(each)
            each.announced = snapshot.number
            each.channel.post(m.Announce(snapshot.number))
        self._offer_to_all()

    def _end_turn(self, delivery: Delivery) -> None:
        delivery.has_turn = self._snapshot_due = False
        self._turn.release()
        self._offer_to_all()

    async def _release_stream(self, delivery: Delivery, snapshot: WeightSnapshot, first: int) -> None:
        """Wait until little of the stream is unsent, and copy that: the iterator may reuse its arrays."""

        def passed() -> int:
            waiting = self._subscriptions.values() if delivery.wait else delivery.awaited
            positions = sorted(
                each.fetch.position if each.snapshot is snapshot and each.fetch else 0
                for each in waiting
                if not each.stalled and each.settled < snapshot.number
            )
            return (
                positions[-min(delivery.wait or len(positions), len(positions))]
                if positions
                else snapshot.nbytes
            )

        await self.until(lambda: passed() >= snapshot.nbytes - _STREAM_WINDOW)
        unwanted = snapshot.nbytes - _STREAM_WINDOW
        for chunk in snapshot.chunks[delivery.released :]:
            if delivery.released_bytes + chunk.nbytes > unwanted:
                break
            snapshot.data[delivery.released] = None
            delivery.released += 1
            delivery.released_bytes += chunk.nbytes
        for index in range(max(first, delivery.released), len(snapshot.chunks)):
            snapshot.data[index] = await snapshot.read(index, self)

    def _is_over(self, delivery: Delivery) -> bool:
        assert delivery.snapshot is not None
        number = delivery.snapshot.number
        if delivery.wait is None:
            return all(each.settled >= number for each in delivery.awaited)
        return len(delivery.reached) >= delivery.wait or (
            time.monotonic() > delivery.deadline
            and all(each.stalled or each.settled >= number for each in self._subscriptions.values())
        )

    # Subscribers

    async def _serve(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(*BROKEN):
            match await channel.receive():
                case m.Subscribe() as hello:
                    await self._serve_subscriber(channel, hello)
                case request:
                    await serve_chunks(channel, self, request)

    async def _serve_subscriber(self, channel: Channel, hello: m.Subscribe) -> None:
        if earlier := self._subscriptions.get(hello.id):
            self._drop(earlier)
        now = time.monotonic()
        exposed = hello.relay is not None and not net.is_loopback(hello.relay[0])
        node = RelayNode(hello.id, hello.host, hello.relay is not None, exposed, channel.round_trip(), now)
        version = hello.version if hello.publisher == self._id else None
        each = Subscription(
            hello.name, channel, hello.relay, node, version, settled=version or 0, progressed=now
        )
        self._subscriptions[hello.id] = each
        newest = self._newest.number if self._newest else None
        channel.post(m.Subscribed(self._id, min(self._timeout / 4, 1.0), newest))
        self._update_versions()
        name = printable(each.name)
        try:
            while not isinstance(message := await channel.receive(), m.Unsubscribe):
                self._on_message(each, message)
            _log.info("subscriber %s has left", name)
        except BROKEN as error:
            if not channel.closed:
                _log.warning("subscriber %s is gone: %s", name, error)
        finally:
            self._drop(each)

    def _drop(self, each: Subscription) -> None:
        each.channel.close()
        if self._subscriptions.get(each.node.id) is each:
            del self._subscriptions[each.node.id]
        self._stop_sending(each)
        self._stop_awaiting(each)
        self._update_versions()

    def _stop_awaiting(self, each: Subscription) -> None:
        for delivery in self._deliveries:
            delivery.awaited.discard(each)

    def _update_versions(self) -> None:
        self.subscriber_versions = tuple((each.name, each.version) for each in self._subscriptions.values())
        self.notify()

    def _on_message(self, each: Subscription, message: m.Message) -> None:
        node = each.node
        node.heard = now = time.monotonic()
        request = each.want and each.want.request
        match message:
            case m.Want():
                if each.snapshot is not None:
                    self._stop_sending(each)
                each.want = message
                self._offer(each)
            case m.FetchProgress() if message.request == request and each.snapshot and node.fetch:
                if (message.received, message.position) != (each.received, node.fetch.position):
                    each.progressed, each.stalled = now, False
                each.received, node.fetch.position = message.received, message.position
                if message.complete and not node.fetch.complete:
                    node.fetch.complete = True
                    self._reroute()
                if not self._retain:
                    self.notify()
            case m.SourceFailed() if message.request == request and each.snapshot and node.fetch:
                self._router.fail(node, message.source, message.unreachable)
                self._reroute()
            case m.Withdraw():
                if message.torn:
                    each.version = None
                if message.request == request:
                    if each.snapshot is not None:
                        if message.refused:
                            _log.warning(
                                "subscriber %s refused version %d", printable(each.name), each.snapshot.number
                            )
                            each.settled = max(each.settled, each.snapshot.number)
                        self._stop_sending(each)
                    each.want = None
                self._update_versions()
            case m.Received(version):
                each.version, each.settled = version, max(each.settled, version)
                each.want = each.snapshot = None
                each.progressed, each.stalled = now, False
                if node.fetch and node.fetch.version == version:
                    node.fetch.complete = True
                for delivery in self._deliveries:
                    assert delivery.snapshot is not None
                    if delivery.snapshot.number <= version:
                        delivery.reached.add(node.id)
                    if delivery.snapshot.number == version:
                        delivery.names[node.id] = each.name
                self._update_versions()

    def _offer_to_all(self) -> None:
        # In the order of the last chain, which keeps its connections and what was learnt of who is slow.
        rank = {node: index for index, node in enumerate(self._router.order)}
        for each in sorted(self._subscriptions.values(), key=lambda each: rank.get(each.node, len(rank))):
            self._offer(each)

    def _offer(self, each: Subscription) -> None:
        want, snapshot = each.want, self._newest
        if want is None or snapshot is None or each.snapshot is not None or self._snapshot_due:
            return
        if snapshot.number <= max(want.after, each.missed):
            return
        each.snapshot, each.stalled = snapshot, False
        each.progressed = each.node.heard = time.monotonic()
        for packed in snapshot.manifests:
            last = snapshot.complete and packed is snapshot.manifests[-1]
            each.channel.post(m.Manifest(want.request, snapshot.number, snapshot.pairs, packed, last))
        base = want.base if any(number == want.base for number, _ in self._bases) else None
        self._router.begin(each.node, FetchState(snapshot.number, base, snapshot.nbytes, snapshot.chunk_size))
        self._reroute()

    def _stop_sending(self, each: Subscription) -> None:
        each.want = each.snapshot = None
        self._router.remove(each.node)
        self._reroute()

    def _retract(self, each: Subscription, missed: bool) -> None:
        assert each.want is not None and each.snapshot is not None
        if missed:
            each.missed = each.settled = each.snapshot.number
            self.notify()
        each.channel.post(m.Retract(each.want.request))
        self._stop_sending(each)

    def _reroute(self) -> None:
        """Once for all that changes in this turn of the loop."""
        if not self._rerouting:
            self._rerouting = True
            self._loop.call_soon(self._send_routes)

    def _send_routes(self) -> None:
        self._rerouting = False
        for node in self._router.assign(time.monotonic()):
            each = self._subscriptions[node.id]
            assert each.want is not None and node.fetch is not None
            if (source := node.fetch.source) is None:
                self._retract(each, missed=True)
            else:
                address = None if source == m.ORIGIN else self._subscriptions[source].relay
                each.channel.post(m.UseSource(each.want.request, source, address))

    def _snapshot_with(self, version: int, index: int) -> WeightSnapshot | None:
        for snapshot in (self._newest, self._older):
            if snapshot is not None and snapshot.number == version and 0 <= index < len(snapshot.chunks):
                return snapshot
        return None

    def deltas(self, version: int, index: int, base: bytes) -> list[bytes] | None:
        if (snapshot := self._snapshot_with(version, index)) is None:
            return None
        return self._cache.path(index, base, snapshot.chunks[index].digest, snapshot.chunks[index].nbytes)

    async def chunk(self, version: int, index: int, base: bytes) -> Array | None:
        with contextlib.suppress(MovedError):
            if snapshot := self._snapshot_with(version, index):
                return await snapshot.read(index, self)
        return None

    async def _watch(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            # Time for which this process was held up does not count against the others.
            if (late := now - before - _TICK) > _TICK:
                for each in self._subscriptions.values():
                    each.progressed = min(each.progressed + late, now)
                    each.node.heard = min(each.node.heard + late, now)
                continue
            if self._router.review(now):
                self._reroute()
            for each in list(self._subscriptions.values()):
                self._check_progress(each, now)
            if self._deliveries:
                self.notify()

    def _check_progress(self, each: Subscription, now: float) -> None:
        if each.settled >= each.announced and each.snapshot is None:
            return
        silence, fetch = now - each.node.heard, each.fetch
        held_up = each.want is not None and (
            each.snapshot is None
            or fetch is None
            or (not fetch.complete and (fetch.source != m.ORIGIN or fetch.position >= fetch.available))
        )
        if held_up and silence < self._timeout / 2:  # by us, or by a relay that is soon replaced
            each.progressed = now
        if now - each.progressed <= self._timeout:
            return
        name = printable(each.name)
        if silence > self._timeout * 0.75:
            _log.warning("subscriber %s has been silent for %.1f s, and is dropped", name, silence)
            self._drop(each)
        elif not each.stalled:
            problem = "has not called receive()" if each.snapshot is None else "has received nothing"
            _log.warning("subscriber %s %s for %.1f s: going on without it", name, problem, self._timeout)
            each.stalled = True
            self._stop_awaiting(each)
            if each.snapshot is not None:
                self._retract(each, missed=False)

    async def _release(self) -> None:
        self._closers.close()
        for each in self._subscriptions.values():
            each.channel.post(m.Unsubscribe())
        await super()._release()
        self._newest = self._older = None
        self._cache = DeltaCache()
