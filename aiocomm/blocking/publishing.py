"""Weight sync for code with no event loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self, TypeVar

from aiocomm import _publishing
from aiocomm._publishing.background import BackgroundCall
from aiocomm._publishing.publisher import PublisherBase
from aiocomm._publishing.replica import CallersTree
from aiocomm._publishing.subscriber import SubscriberBase
from aiocomm.blocking.docstrings import documented_like
from aiocomm.blocking.future import Future, Task
from aiocomm.blocking.loop import loop_thread

T = TypeVar("T")


def _future(call: BackgroundCall[T]) -> Task[T]:
    return Task(loop_thread(), call.wait)


class Publisher(PublisherBase):
    """`aiocomm.Publisher`, with `with` for `async with`, and futures for awaitables."""

    def __enter__(self) -> Self:
        Task(loop_thread(), self._open).result_or_cancel()
        return self

    def __exit__(self, *_: object) -> None:
        Task(loop_thread(), self._close).result()

    def wait_for_subscribers(self, count: int = 1) -> Future[None]:
        """A future that is done once at least `count` are connected."""
        return _future(self._subscribed(count))

    @documented_like(_publishing.Publisher.publish)
    def publish(
        self, obj: object, wait: int | None = None, *, allow_pickle: bool = False
    ) -> Future[list[str]]:
        publication = self._publication(obj, wait, allow_pickle)
        try:
            for item in publication.items:
                _future(publication.add(item)).result_or_cancel()
                del item
            _future(publication.finish()).result_or_cancel()
            return _future(publication.delivered())
        except BaseException:
            publication.abandon()
            raise


class Subscriber(SubscriberBase):
    """`aiocomm.Subscriber`, with `with` and `for` for `async with` and `async for`, and futures."""

    def __enter__(self) -> Self:
        Task(loop_thread(), self._open).result()
        return self

    def __exit__(self, *_: object) -> None:
        Task(loop_thread(), self._close).result()

    def ready(self) -> Future[None]:
        """A future that is done once there is a version that this subscriber has not had."""
        return _future(self._ready())

    def receive(self, into: object = None) -> Future[Any]:
        """A future of the newest version that this subscriber has not had.

        `into` is as for `aiocomm.Subscriber.receive`. Leave its arrays alone until the future is done or
        cancelled: `result(timeout)` ends only the wait.
        """
        return self._start_receiving(into)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._start_receiving(None).result_or_cancel()

    def _start_receiving(self, into: object) -> Task[Any]:
        destination = self._destination(into)
        if isinstance(destination, CallersTree):
            for _ in destination.describe():
                pass
        return Task(loop_thread(), self._receive, destination)
