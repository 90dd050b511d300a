"""One rank's engine: lanes of collectives and the point-to-point engine, each with links of its own."""

from __future__ import annotations

import socket
from functools import partial
from typing import Protocol

from aiocomm._engine.lane import Lane
from aiocomm._engine.network import Placement
from aiocomm._engine.op import EngineListener
from aiocomm._engine.p2p.engine import LAST_CONNECTION, P2PEngine
from aiocomm._engine.p2p.receiving import Receiving
from aiocomm._engine.p2p.scope import ScopeListener
from aiocomm._engine.p2p.scopes import ScopeTable
from aiocomm._engine.p2p.sending import Sending
from aiocomm._engine.p2p.sequencer import Sequencer
from aiocomm._engine.pipeline import PipelinedLane

#: One for the scopes' small collectives, and some for large ones, so that none waits for another's end.
_SCOPE_LANES = 4


class _Listener(EngineListener, ScopeListener, Protocol):
    pass


class Engine:
    """Its methods, and those of its parts, need the reactor's lock."""

    def __init__(self, placement: Placement, listener: _Listener, timeout: float) -> None:
        lane = Lane if len(placement.topology.hosts) == 1 else PipelinedLane
        self.ordered = lane(0, placement, listener)
        self.tagged = lane(1, placement, listener)
        self.p2p = P2PEngine(2, placement, listener)
        self.sequencer = Sequencer(self.p2p, placement, listener)
        self.sending = Sending(self.p2p, listener)
        self.receiving = Receiving(self.p2p, listener, placement.topology.size)
        self.scoped = [lane(3 + index, placement, listener) for index in range(_SCOPE_LANES)]
        self.scopes = ScopeTable(self.p2p, self.sending, self.receiving, self.scoped, listener, timeout)
        self._lanes = (self.ordered, self.tagged, *self.scoped)
        self._runners: list[Lane | P2PEngine] = [self.ordered, self.tagged, self.p2p, *self.scoped]
        self._reactor, self._rank, self._listener = placement.reactor, placement.rank, listener

    def accept(self, peer: int, channel: int, sock: socket.socket) -> None:
        if self._reactor.closed:
            sock.close()
        elif not self._runners[channel].channel.accept(peer, sock):
            sock.close()
            detail = 'only some ranks of a host chose backend="tcp": give them all the same backend'
            self._listener.mismatched(None, tuple(sorted({peer, self._rank})), detail)

    def peer_left(self, peer: int) -> None:
        self.p2p.peer_going(peer)
        self.sequencer.peer_gone(peer)
        for lane in (self.tagged, *self.scoped):
            self._reactor.call_later(LAST_CONNECTION, partial(lane.channel.expect_nothing_from, peer))

    def is_moving(self) -> bool:
        """Whether a collective is under way and has not had to sleep."""
        return any(lane.current() is not None and not lane.armed for lane in self._lanes)

    def waiting_for(self) -> tuple[int, ...]:
        """The peers that collectives under way are asleep on."""
        return tuple(sorted({link.peer for lane in self._lanes for link in lane.armed}))

    def poll(self) -> None:
        for runner in self._runners:
            runner.wake()

    def halt(self) -> None:
        """Touch no array from now on. The links stay open, so no peer mistakes this for a death."""
        for runner in self._runners:
            runner.halt()

    def close(self) -> None:
        self.halt()
        for runner in self._runners:
            runner.channel.close()
        self._reactor.close()
