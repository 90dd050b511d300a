"""`Publisher`, and the part of `publish` that runs on the caller's thread."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterator, ItemsView, Iterator
from datetime import timedelta
from typing import Any, Self

from aiocomm import _net as net
from aiocomm._arrays.describe import is_instance
from aiocomm._publishing.background import BackgroundCall
from aiocomm._publishing.endpoint import SyncEndpoint
from aiocomm._publishing.origin import Delivery, PublisherEnd
from aiocomm._publishing.snapshots import Payload


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a number of subscribers, not {value!r}")
    if (count := operator.index(value)) < 0:
        raise ValueError(f"{name} must be a number of subscribers, 0 or more, not {count}")
    return count


class Publication:
    """One call of `publish`: `add` each of `items`, then `finish`, or after any exception `abandon`.

    The caller's own thread runs its iterator, since that may hold collectives and use its CUDA streams.
    """

    def __init__(self, end: PublisherEnd, obj: object, wait: int | None, allow_pickle: bool) -> None:
        pairs = isinstance(obj, Iterator | AsyncIterator | ItemsView)
        self.items: Any = obj if pairs else [obj]
        self._end, self._allow_pickle = end, allow_pickle
        self._delivery = Delivery(pairs, wait)
        self._names: set[object] = set()

    def add(self, item: Any) -> BackgroundCall[None]:
        """Once that is done, the item's arrays may change, if there is a snapshot or they are a pair's."""
        payload = Payload.of(self._entry(item) if self._delivery.pairs else item, self._allow_pickle)
        return self._end.run(self._end.add, self._delivery, payload)

    def finish(self) -> BackgroundCall[None]:
        return self._end.run(self._end.finish, self._delivery)

    def delivered(self) -> BackgroundCall[list[str]]:
        return self._end.run(self._end.delivered, self._delivery)

    def abandon(self) -> BackgroundCall[None]:
        return self._end.run(self._end.end, self._delivery)

    def _entry(self, pair: object) -> dict[object, object]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"the iterator must give (name, array) pairs, not a {type(pair).__name__}")
        name, value = pair
        if name in self._names:
            raise ValueError(f"the iterator gave the name {name!r} twice: each must be different")
        self._names.add(name)
        if is_instance(value, "torch", "Tensor") and value.grad_fn is not None:  # a parameter's full_tensor()
            value = value.detach()
        return {name: value}


class PublisherBase(SyncEndpoint[PublisherEnd]):
    """What `Publisher` and `blocking.Publisher` share."""

    def __init__(
        self,
        address: str = "tcp://127.0.0.1:0",
        *,
        token: str | None = None,
        timeout: float | timedelta = 60.0,
        retain: bool = True,
        **options: Any,
    ) -> None:
        """
        Args:
            address: "tcp://host:port" to listen on. Port 0 takes a free one, and host 0.0.0.0 every
                interface.
            token: A secret that subscribers must have too, by default AIOCOMM_TOKEN. With none, only
                this user on this host can subscribe.
            timeout: For how many seconds `publish` waits for a subscriber that makes no progress.
            retain: With False there is no snapshot, so no deltas and nothing for newcomers.
            options: Any other options of `init_process_group` are checked, and change nothing.
        """
        super().__init__("Publisher", token, timeout, options)
        #: Once entered, an address that subscribers can use.
        self.address = address
        self._listen_at = net.parse_address(address)
        self._retain = bool(retain)

    @property
    def version(self) -> int | None:
        """The number of the last snapshot, from 1. Any thread may read it."""
        return None if self._end is None else self._end.version

    @property
    def versions(self) -> dict[str, int | None]:
        """Each subscriber's version by name, the oldest if they share one. Any thread may read it."""
        pairs = () if self._end is None else self._end.subscriber_versions
        return dict(sorted(pairs, key=lambda entry: (entry[0], -(entry[1] or 0))))

    @property
    def subscribers(self) -> list[str]:
        """The names of those that are connected, sorted. Any thread may read it."""
        return sorted(name for name, _ in (() if self._end is None else self._end.subscriber_versions))

    async def _open(self) -> None:
        self._check_not_open()
        end = PublisherEnd(self._credentials, self._timeout, self._retain)
        try:
            listener = await end.run(end.open, self._listen_at).wait()
        except BaseException:
            await end.close().wait()
            raise
        self.address, self._listen_at = listener.public.url, self._listen_at._replace(port=listener.port)
        self._end, self._entered = end, True

    def _subscribed(self, count: int) -> BackgroundCall[None]:
        end = self._opened()
        return end.run(end.wait_for_subscribers, _count(count, "count"))

    def _publication(self, obj: object, wait: int | None, allow_pickle: bool) -> Publication:
        if wait is not None and not (wait := _count(wait, "wait")) and not self._retain:
            raise ValueError(
                "wait=0 needs a snapshot to deliver from, and retain=False takes none: leave out one of them"
            )
        return Publication(self._opened(), obj, wait, allow_pickle)


class Publisher(PublisherBase):
    """Sends versions of an object, such as a model's weights, to subscribers that come and go.

    It listens for as long as its `async with` lasts. Leaving that ends the transfers still under way.
    """

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    async def wait_for_subscribers(self, count: int = 1) -> None:
        """Return once at least `count` are connected. Cancelling is harmless."""
        await self._subscribed(count).wait()

    async def publish(self, obj: object, wait: int | None = None, *, allow_pickle: bool = False) -> list[str]:
        """Take a snapshot of `obj` as the next version, and give the sorted names of those who have it.

        Leave its arrays alone until this returns. Cancelling stops the waiting, and the version is
        delivered all the same, unless it is an iterator's that has not ended, or `retain` is False.

        Args:
            obj: What `send_object` takes, or an iterator, plain or asynchronous, of (name, array) pairs,
                which arrives as a dict. Each array is let go of before the next is asked for.
            wait: How many subscribers to wait for. 0 returns once the snapshot is taken. By default, all
                who are connected, except those still behind from an earlier call.
            allow_pickle: Whether to pickle what is not plain data. Subscribers must allow it too.
        """
        publication = self._publication(obj, wait, allow_pickle)
        try:
            if isinstance(publication.items, AsyncIterator):
                async for item in publication.items:
                    await publication.add(item).wait()
                    del item
            else:
                for item in publication.items:
                    await publication.add(item).wait()
                    del item
            await publication.finish().wait()
        except BaseException:
            publication.abandon()
            raise
        return await publication.delivered().wait()
