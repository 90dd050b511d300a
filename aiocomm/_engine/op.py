"""The record of one operation, and what the engine says about it."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

import msgspec

from aiocomm._arrays import Bytes, Kernel
from aiocomm._diagnostics import Entry, Signature
from aiocomm._engine.transport.link import Array
from aiocomm._runtime.states import Machine
from aiocomm.backends.protocol import Operation

#: The low bits of an untagged collective's match bits are a code for the task or thread that issued it.
TASK_BITS = 23
#: The code that a rank passes on once it has seen one that differs from its own.
DISPUTED = (1 << TASK_BITS) - 1


def digest_of(facts: object, bits: int) -> int:
    """A hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest()) >> 64 - bits


class _Call(msgspec.Struct, eq=False):
    signature: Signature
    result: Any


class Op(_Call, kw_only=True, eq=False):
    """The planner makes it, the communicator numbers and completes it, and the engine moves its data."""

    #: Makes the result, in place of `result`. `steps` does so a little at a time, and returns it.
    finish: Callable[[], Any] | None = None
    steps: Generator[None, None, Any] | None = None
    #: The backend's part, for arrays on a GPU or in a plug-in's group.
    operation: Operation | None = None
    #: Its number, call site and state, from when it is issued.
    entry: Entry = None  # type: ignore[assignment]
    #: How many of its parts, the host's and the backend's, are under way.
    parts: int = 1
    error: BaseException | None = None
    #: If it outlives its call: the caller's future, and what tells that of the end. That may be repeated.
    future: Any = None
    on_done: Callable[[Any], None] | None = None
    #: The group stays open for as long as this is under way.
    group: object = None
    #: The scope that it was called in, if any, and what it is matched by there.
    scope: Any = None
    key: int = 0

    def forget_arrays(self) -> None:
        self.result = self.finish = self.steps = self.operation = self.group = None


class CollectiveOp(Op, eq=False):
    """The host's part is `algorithm(lane, data)`."""

    algorithm: Callable[[Any, Any], Iterator[Any]] | None
    data: Any = None
    #: Set if this is an allreduce of `data` in place, with no widening.
    kernel: Kernel | None = None
    #: Of an uneven alltoall: the rows that go to each rank, and that come from each.
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    #: In a scope, what stands for it among the group's tagged collectives.
    shared_key: int = 0
    #: The backend's part cannot start until the host's has found its sizes.
    variable_size: bool = False
    #: Who issued it, if it is untagged.
    issuer: Any = None

    def forget_arrays(self) -> None:
        Op.forget_arrays(self)
        self.algorithm = self.data = None


class SendOp(Op, eq=False):
    peer: int
    data: Bytes
    #: -1 if no backend has a part in it.
    backend_bytes: int = -1
    #: How many of its bytes travelled ahead of the receive.
    eager_bytes: int = 0
    number: int = 0
    #: Whether the receiver has asked for its data.
    fetched: bool = False

    def forget_arrays(self) -> None:
        Op.forget_arrays(self)
        self.data = None  # type: ignore[assignment]


class Message(msgspec.Struct, eq=False):
    """One that a peer has announced."""

    peer: int
    number: int
    #: Its place among all that has arrived.
    arrival: int
    tag: int
    digest: int
    host_bytes: int
    backend_bytes: int
    #: The data, if it is here ahead of a receive.
    payload: Array | None
    #: A receive is fetching it, so it and those behind it are no other's.
    taken: bool = False
    interruptions: int = 0
    #: The sender has been told that it arrived, and has let go of it.
    acknowledged: bool = False


class RecvState(Machine):
    PLANNED = enum.auto()
    #: It waits for a message.
    POSTED = enum.auto()
    FETCHING = enum.auto()
    #: All the data is here, and the sender is being told.
    ACKNOWLEDGING = enum.auto()
    OVER = enum.auto()


RecvState.allow(
    PLANNED="POSTED FETCHING",
    POSTED="FETCHING ACKNOWLEDGING OVER",
    FETCHING="ACKNOWLEDGING OVER",
    ACKNOWLEDGING="OVER",
)


class RecvOp(Op, eq=False):
    peer: int | None
    target: Bytes
    #: Where the message decides the size, it makes `target` from the bytes on the host and for a backend.
    allocate: Callable[[RecvOp, int, int], None] | None = None
    state: RecvState = RecvState.PLANNED
    tag: int = 0
    number: int = 0
    message: Message | None = None
    #: Bytes written so far.
    got: int = 0
    awaits_backend: bool = False
    #: Once it has succeeded, what lets the caller give its message back.
    delivery: Any = None

    def forget_arrays(self) -> None:
        Op.forget_arrays(self)
        self.target = self.allocate = self.message = None  # type: ignore[assignment]


class EngineListener(Protocol):
    """It is called with the engine's lock, on whichever thread is driving."""

    def finished(self, op: Op, /) -> None:
        """The host's part of an operation is done."""

    def start_backend(self, op: Op, channel: Any, /) -> None:
        """A message has met its receive, so its backend's part may start."""

    def mismatched(self, op: Op | None, culprits: tuple[int, ...] = (), detail: str = "", /) -> None: ...

    def lost(self, op: Op, peer: int, /) -> None:
        """The operation needs a link that `peer` has closed."""

    def crashed(self, op: Op | None, error: BaseException, /) -> None: ...

    def disputed(self, op: CollectiveOp, /) -> Iterator[Any]:
        """The ranks' codes differ. Gives a program to run before the collective counts as finished."""

    def waiting(self) -> None:
        """The engine is going to sleep, or has finished a collective in which it slept."""
