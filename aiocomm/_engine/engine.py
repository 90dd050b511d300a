"""The CPU engine of one rank: two lanes of collectives and a mailbox, each with links of its own."""

from __future__ import annotations

import socket

from aiocomm._engine.events import EngineEvents
from aiocomm._engine.lane import Lane
from aiocomm._engine.mailbox import LAST_CONNECTION, Mailbox
from aiocomm._engine.network import Placement
from aiocomm._engine.receiving import Receiving
from aiocomm._engine.sending import Sending
from aiocomm._engine.sequencer import Sequencer


class Engine:
    def __init__(self, placement: Placement, events: EngineEvents) -> None:
        self.ordered = Lane(0, placement, events)
        self.tagged = Lane(1, placement, events)
        self.mailbox = Mailbox(2, placement, events)
        self.sequencer = Sequencer(self.mailbox, placement, events)
        self.sending = Sending(self.mailbox, events)
        self.receiving = Receiving(self.mailbox, events, placement.topology.size)
        self._drivers = (self.ordered, self.tagged, self.mailbox)
        self._events = events
        self._closed = False

    def accept(self, peer: int, channel: int, sock: socket.socket) -> None:
        if self._closed:
            sock.close()
        elif not self._drivers[channel].channel.accept(peer, sock):
            sock.close()
            detail = 'only some ranks of a host chose backend="tcp": give them all the same backend'
            self._events.mismatched(None, peer, detail)

    def peer_left(self, peer: int) -> None:
        self.mailbox.peer_going(peer)
        self.sequencer.peer_gone(peer)
        self.mailbox.loop.call_later(LAST_CONNECTION, self.tagged.channel.expect_nothing_from, peer)

    def is_moving(self) -> bool:
        """Whether a collective is under way and has not had to sleep."""
        return any(lane.current() is not None and not lane.armed for lane in (self.ordered, self.tagged))

    def waiting_for(self) -> tuple[int, ...]:
        """The peers that collectives under way are asleep on."""
        return tuple(sorted({link.peer for lane in (self.ordered, self.tagged) for link in lane.armed}))

    def poll(self) -> None:
        for driver in self._drivers:
            driver.wake()

    def halt(self) -> None:
        """Touch no array from now on. The links stay open, so no peer mistakes this for a death."""
        for driver in self._drivers:
            driver.halt()

    def close(self) -> None:
        self.halt()
        self._closed = True
        for driver in self._drivers:
            driver.channel.close()
