"""Peers that have closed the group. That harms nobody, until an operation needs one of them."""

from __future__ import annotations

from collections.abc import Collection

from aiocomm._control import ControlClient
from aiocomm._diagnostics import Cause
from aiocomm._engine.engine import Engine
from aiocomm._engine.op import CollectiveOp, Op
from aiocomm._group.failure import Failure, subject_of


class Departures:
    """It needs the engine's lock."""

    def __init__(
        self, control: ControlClient, engine: Engine, failure: Failure, pending: Collection[Op]
    ) -> None:
        #: Those known to have left, and how many untagged collectives each had done.
        self.left: dict[int, int] = {}
        self._control, self._engine, self._failure, self._pending = control, engine, failure, pending
        self._watched: set[int] = set()

    def watch(self, peers: Collection[int]) -> None:
        """Make sure to hear if one of these leaves. Otherwise only a few neighbours' leaving is heard of."""
        if not self._watched.issuperset(peers):
            for peer in {*peers} - self._watched:
                self._control.watch(peer)  # first, in case a signal's exception comes between
                self._watched.add(peer)

    def add(self, peer: int, collectives_done: int) -> None:
        self.left[peer] = collectives_done
        if self._control.cause is not None or self._engine.p2p.halted:
            return
        self._engine.peer_left(peer)
        for op in self._pending:
            if type(op) is CollectiveOp and op.entry.tag is None and op.entry.seq >= collectives_done:
                self.blame(op, peer)
                return

    def blame(self, op: Op, peer: int | None = None) -> None:
        """`op` needs `peer`, by default the rank that left earliest."""
        if peer is None:
            peer = min(self.left, key=self.left.__getitem__)
        control = self._control
        control.recorder.pending[id(op.entry)] = op.entry  # before the snapshot, which this sets off
        self._failure.blame(
            Cause("left", control.view.rank, (peer,), "", subject_of(op), self.left[peer]), op
        )
