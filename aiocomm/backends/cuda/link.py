"""What carries a lane's bytes, and how the lane's ranks meet on the host."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import msgspec

from aiocomm.backends.cuda.job import CudaJob
from aiocomm.backends.cuda.stager import Stager, StoppedError
from aiocomm.backends.cuda.transfers import Transfer, transfers_of
from aiocomm.backends.protocol import BackendContext

T = TypeVar("T")

_STOP_CHECK_SECONDS = 0.05

#: Given (source, target), repeats an operation on plain arrays without blocking.
CachedLaunch: TypeAlias = Callable[[int, int], object]


class CommGroup:
    """The ranks of one lane. Its own numbering follows `members`: for messages, (sender, receiver)."""

    def __init__(self, context: BackendContext, name: str, members: Sequence[int]) -> None:
        self.name, self.members = name, members
        self.rank, self.size = members.index(context.rank), len(members)
        self.is_message = isinstance(members, tuple)
        #: Resolved when the lane is told to stop, with whether that is an abort.
        self.stopping: concurrent.futures.Future[bool] = concurrent.futures.Future()
        self._context = context

    def in_rank_order(self) -> CommGroup:
        """The same ranks, named and numbered alike by both directions between them."""
        group = copy.copy(self)
        group.members = sorted(self.members)
        group.name, group.rank = str(group.members), group.members.index(self._context.rank)
        return group

    @contextlib.contextmanager
    def holding(self, lock: threading.Lock) -> Iterator[None]:
        """Take a lock that another lane may hold for long, unless this one is stopped first."""
        while not lock.acquire(timeout=_STOP_CHECK_SECONDS):
            if self.stopping.done():
                raise StoppedError
        try:
            yield
        finally:
            lock.release()

    def meet(self, topic: str, value: T) -> list[T]:
        """Block until every member has given a value of this type for the topic."""
        ranks = sorted(self.members)
        future = self._context.exchange(f"cuda/{self.name}/{topic}", msgspec.msgpack.encode(value), ranks)
        either: list[concurrent.futures.Future[object]] = [future, self.stopping]  # type: ignore[list-item]
        concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        # The peers go on if the meeting took place, and may count on us in a call that cannot be stopped.
        if self.stopping.done() and not (future.done() and future.exception() is None):
            raise StoppedError
        values = dict(zip(ranks, future.result(), strict=True))
        return [msgspec.msgpack.decode(values[rank], type=type(value)) for rank in self.members]


class CudaLink:
    """Making one connects to the peers. Its methods run on the lane's thread, unless they say otherwise."""

    def __init__(self, group: CommGroup, stager: Stager) -> None:
        self.group, self.stager = group, stager

    def run(self, job: CudaJob) -> CachedLaunch | None:
        """Launch the job's operation, and say how to repeat it if it came to a single launch."""
        assert job.operation is not None
        cached = None
        for transfer in transfers_of(job.operation, self.group.rank, self.group.size):
            cached = self.carry(transfer)
        return cached

    def carry(self, transfer: Transfer) -> CachedLaunch | None:
        raise NotImplementedError

    def check(self) -> None:
        """Raise RuntimeError if something has failed in the background. Any thread; it does not block."""

    def interrupt(self) -> None:
        """Stop what waits for peers, on the GPU or in the lane's thread. It gets a thread of its own."""

    def close(self, abort: bool) -> None:
        """Free everything, once the lane's kernels have ended. It may wait for every kernel on the GPU."""
