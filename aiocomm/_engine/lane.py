"""A lane runs collectives one after another, in an order that every rank shares."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from aiocomm._arrays import QUIET, Bytes
from aiocomm._engine.network import LinkSet, Placement
from aiocomm._engine.op import DISPUTED, TASK_BITS, CollectiveOp, EngineListener
from aiocomm._engine.runner import IDLE, Blocked, Runner
from aiocomm._engine.transport.link import Array, LinkEnded, Receiver, Sender

#: An algorithm under way. It yields None between pieces, or the links that it waits for.
Program: TypeAlias = Iterator[Blocked]

#: Starts a program on whatever it works on. One that is made for a shape holds all that follows from it.
Algorithm: TypeAlias = Callable[["Lane", Any], Program]

#: What most algorithms work on: the bytes of the sources, and those of the targets.
Ends: TypeAlias = tuple[Bytes, Bytes]

#: A step of the butterfly: the action, the links to and from its peer, and whether we are first.
Hop: TypeAlias = tuple[str, Sender, Receiver, bool]


class Mismatch(Exception):
    """A frame has another signature."""


class Crossed(Exception):
    """The ranks' calls differ in a way that the signature does not show."""

    def __init__(self, culprits: tuple[int, ...], detail: str) -> None:
        self.culprits = culprits
        self.detail = detail


class Lane(Runner):
    """Every frame carries its collective's match bits, and one with another signature stops the lane."""

    def __init__(self, number: int, placement: Placement, listener: EngineListener) -> None:
        super().__init__(placement)
        self.rank = placement.rank
        self.topology = placement.topology
        self.size = placement.topology.size
        self.channel = LinkSet(number, placement, self, spins=150)
        #: The links to and from a peer.
        self.sender: Callable[[int], Sender] = self.channel.sender
        self.receiver: Callable[[int], Receiver] = self.channel.receiver
        self.hops: list[Hop] = []
        #: The hops over which a whole result returns to the ranks that left the butterfly.
        self.hops_back: list[Hop] = []
        #: The collective under way, if any.
        self.op: Any = None
        self._listener = listener
        self._slept = self._disputed = False
        self._program: Program = iter(())
        self._queue: deque[tuple[Program, int, CollectiveOp]] = deque()
        self._scratch: dict[int, Array] = {}
        self._quiet = QUIET.copy()

    def connect(self) -> list[Hop]:
        """Make `hops` and `hops_back`, whose links are dialled on first use."""
        if self.size > 1:
            self.hops = [
                (action, self.sender(peer), self.receiver(peer), first)
                for action, peer, first in self.topology.butterfly(self.rank)
            ]
            self.hops_back = [hop for hop in reversed(self.hops) if hop[0] != "swap"]
        return self.hops

    def scratch(self, which: int, size: int, dtype: np.dtype[Any]) -> Array:
        """`size` elements of one of the lane's reusable buffers."""
        nbytes = size * dtype.itemsize
        if which not in self._scratch or len(self._scratch[which]) < nbytes:
            self._scratch[which] = np.empty(nbytes, np.uint8)
        return self._scratch[which][:nbytes].view(dtype)

    def start(self, program: Program, match_bits: int, op: CollectiveOp, until: float) -> None:
        """Run `program` after the others. If there are none it starts now, and may finish now."""
        if self.op is not None or self._queue or self.halted:
            self._queue.append((program, match_bits, op))
            return
        self.op, self.match_bits, self._program = op, match_bits, program
        # A small collective usually needs just this one step, and would notice `run`'s bookkeeping.
        try:
            if self._step() is IDLE:
                return
        except BaseException as error:
            self._crash(error)
        self.run(until)

    def current(self) -> CollectiveOp | None:
        """The first collective that has not finished."""
        with contextlib.suppress(IndexError):  # any thread may ask
            return self.op or self._queue[0][2]
        return None

    def admits(self, peer: int, match_bits: int) -> bool:
        if match_bits >> TASK_BITS != self.match_bits >> TASK_BITS:
            raise Mismatch
        # A rank that gets through has heard from every other, directly or not. So either all ranks end
        # this collective in dispute or none does.
        self.match_bits |= DISPUTED
        self._disputed = True
        return True

    def halt(self) -> None:
        super().halt()
        self.channel.revoke()
        self._program = iter(())
        queued = list(self._queue)
        self._queue.clear()
        self.reactor.release(queued)
        self._scratch.clear()

    def _step(self) -> Blocked:
        if self.op is None:
            if not self._queue:
                return IDLE
            self._program, self.match_bits, self.op = self._queue.popleft()
        blocked = self._quiet.run(next, self._program, IDLE)
        if self.unflushed and blocked is not None:
            self._flush()
            if self.unflushed:
                return (*blocked, *self.unflushed)
        if blocked is not IDLE:
            return blocked
        if self._disputed:
            self._disputed = False
            self._program = self._listener.disputed(self.op)
            return None
        self._finish(self.op)
        self.op = None
        return None if self._queue else IDLE

    def _finish(self, op: CollectiveOp) -> None:
        if self._slept:  # or a later report would blame the peers that this collective waited for
            self._slept = False
            self._disarm()
            self._listener.waiting()
        self._listener.finished(op)

    def _broke(self, error: BaseException) -> None:
        op = self.op
        if isinstance(error, Mismatch):
            self._listener.mismatched(op)
        elif isinstance(error, Crossed):
            self._listener.mismatched(op, error.culprits, error.detail)
        elif isinstance(error, LinkEnded) and self.channel.trouble is None:
            self._listener.lost(op, error.peer)
        else:
            self._listener.crashed(op, self.channel.trouble or error)

    def _sleeping(self) -> None:
        self._slept = True
        self._listener.waiting()
