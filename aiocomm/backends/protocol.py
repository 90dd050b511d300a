"""What a backend is: something that starts an operation, reports its end, and aborts.

Everything else is done above it, once: checking arguments, ordering tagged collectives, matching
sends to receives, comparing signatures, deadlines, cancellation, records and the failure path.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

import msgspec

if TYPE_CHECKING:
    from aiocomm._arrays import ReduceOp, View

PROTOCOL_VERSION = 1

Primitive: TypeAlias = Literal[
    "allreduce",
    "reduce",
    "broadcast",
    "allgather",
    "gather",
    "scatter",
    "reduce_scatter",
    "alltoall",
    "send",
    "recv",
]

#: Collectives start in the same order on every rank within "ordered" and within "tagged", but not
#: across the two. On "message", each sender and receiver start their transfers in the same order.
Channel: TypeAlias = Literal["ordered", "tagged", "message"]


class Operation(msgspec.Struct, eq=False):
    """Data to move. `sources` and `targets` each stand for their arrays' elements, end to end.

    ============== ================================ ===========================================
    kind           sources                          targets
    ============== ================================ ===========================================
    allreduce      the arrays                       one for each source: the same view in place
    reduce         the arrays                       the same on the root, else none
    broadcast      on the root, else none           none on the root
    allgather      this rank's block                one array of blocks, sized by `recv_bytes`
    gather         this rank's block                the same on the root, else none
    scatter        on the root, by `send_bytes`     this rank's block
    reduce_scatter one array, cut by `send_bytes`   this rank's block
    alltoall       blocks, sized by `send_bytes`    one array of blocks, sized by `recv_bytes`
    send, recv     the message, on the sender       the message, on the receiver
    ============== ================================ ===========================================

    Where nothing is reduced, only the bytes matter: the two ends may divide them into arrays
    differently. A source overlaps a target only by being the same view, or where one of them is
    exactly this rank's block of the other.
    """

    kind: Primitive
    sources: Sequence[View]
    targets: Sequence[View]
    reduction: ReduceOp | None = None
    peer: int = 0  # the root, destination or source
    send_bytes: Sequence[int] = ()  # for each rank
    recv_bytes: Sequence[int] = ()
    #: What `Backend.prepare` returned.
    prepared: Any = None
    # Set before `Backend.start`:
    channel: Channel = "ordered"
    deadline: float = 0.0  # on time.monotonic(); may be infinite
    #: The group's own note of whom to tell. Backends leave it alone.
    handle: Any = None


class BackendContext(Protocol):
    """What a backend may ask of its group. Each generation gets a new backend and context."""

    @property
    def rank(self) -> int:
        """This process's number in the group."""

    @property
    def world_size(self) -> int:
        """How many ranks the group has."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The group's event loop."""

    @property
    def broken(self) -> bool:
        """Whether a failure is known, even one that the loop has not heard of. Any thread."""

    def succeed(self, operation: Operation) -> None:
        """Report that this rank's part of `operation` is done. Call it on the loop, perhaps in `start`."""

    def fail(self, operation: Operation | None, reason: str, *, timed_out: bool = False) -> None:
        """Break the group on every rank, with `reason` in the report. Any thread.

        `operation` is the one that failed, if that is known. This rank is the culprit, unless the
        operation has `timed_out`: then the report finds out who was late.
        """

    def exchange(
        self, key: str, value: bytes, ranks: Sequence[int] | None = None
    ) -> concurrent.futures.Future[list[bytes]]:
        """Gather a small value from each of `ranks` (default all), once all have given this key.

        Any thread, and it needs no rank's event loop. It fails when the group breaks.
        """

    def when_broken(self, callback: Callable[[], None]) -> None:
        """Call `callback` on the monitor thread once the peers have been told of a failure."""


class Backend(Protocol):
    """Moves the data of one generation of one group. No method may block the loop."""

    def prepare(self, operation: Operation) -> object:
        """Check the operation, in the caller's thread, before anything is sent.

        Raise TypeError or ValueError to refuse it. It may be started much later, or never. One
        whose sizes come from the peers is prepared twice: at the call, with sources only, and again
        on the loop once it is complete.
        """

    def start(self, operation: Operation) -> None:
        """Begin the operation, and later call `context.succeed` or `context.fail`.

        A send starts again if its receive was withdrawn after both had started.
        """

    def poll(self) -> None:
        """A deadline has passed: report whatever has finished unnoticed, before it counts as late."""

    def withdraw(self, operation: Operation) -> None:
        """The caller takes back the arrays of `operation`, a started receive. Finish it without them."""

    def abort(self) -> None:
        """Drop every operation. CPU arrays must not be touched once this returns."""

    async def close(self) -> None:
        """Free everything. It follows `abort`, or the end of all operations."""
