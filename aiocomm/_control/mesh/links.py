"""One generation's control links: to the ranks at distance 1, 2, 4, ... and to others on demand."""

from __future__ import annotations

import asyncio
import socket
from typing import Protocol

from aiocomm._control import messages, timeouts
from aiocomm._control.mesh.endpoint import ControlLink, Endpoint, Hello, Purpose
from aiocomm._control.messages import Message
from aiocomm._control.view import Configuration
from aiocomm._errors import RendezvousError
from aiocomm._net.tasks import TaskSet


def parent(index: int) -> int:
    """In the binomial tree rooted at 0, whose edges all join neighbours."""
    return index & (index - 1)


def children(index: int, size: int) -> list[int]:
    """In order: each child's subtree is the run of indices up to the next child."""
    reach = min(index & -index or size, size - index)
    return [index + (1 << power) for power in range((reach - 1).bit_length())]


def neighbours_below(rank: int, size: int) -> list[int]:
    return [(rank - (1 << power)) % size for power in range((size - 1).bit_length())]


def neighbours(rank: int, size: int) -> set[int]:
    below = neighbours_below(rank, size)
    return {*below, *((2 * rank - peer) % size for peer in below)}


class MeshListener(Protocol):
    def link_added(self, link: ControlLink) -> None: ...

    def received(self, link: ControlLink, message: Message) -> None: ...

    def link_ended(self, link: ControlLink) -> None: ...

    def dial_failed(self, peer: int, error: Exception) -> None: ...


class Mesh:
    """Two ranks that dial each other at once keep both links."""

    def __init__(
        self, endpoint: Endpoint, config: Configuration, rank: int, purpose: Purpose, to: MeshListener
    ) -> None:
        self.config, self.rank, self.size = config, rank, len(config.peers)
        self.links: dict[int, list[ControlLink]] = {}
        self._endpoint, self._listener = endpoint, to
        self._hello = Hello(purpose, config.id, config.generation, rank)
        self._dialling: dict[int, tuple[asyncio.Task[None], list[Message]]] = {}
        self._tasks = TaskSet()
        self._closed = False

    def add(self, peer: int, sock: socket.socket) -> None:
        link = ControlLink(sock, self._listener.received, self._ended, peer)
        self.links.setdefault(peer, []).append(link)
        self._listener.link_added(link)

    def connect(self, peer: int) -> None:
        """Dial `peer`, unless there is a link to it or one on the way."""
        if peer not in self.links and peer not in self._dialling and peer != self.rank and not self._closed:
            self._dialling[peer] = (self._tasks.start(self._dial(peer)), [])

    async def dialled(self) -> None:
        """Wait for the dials under way. Cancelling leaves them alone."""
        if self._dialling:
            await asyncio.wait([task for task, _ in self._dialling.values()])

    def send(self, peer: int, message: Message, *, replace: bool = False) -> None:
        """Send in order, dialling if need be. With `replace`, it outdates what waits for the dial."""
        self.connect(peer)
        if peer in self.links and not (peer in self._dialling and self._dialling[peer][1]):
            self.links[peer][0].send(message)
        elif peer in self._dialling:
            waiting = self._dialling[peer][1]
            if replace:
                waiting.clear()
            waiting.append(message)

    def flood(self, message: Message, source: ControlLink | None = None) -> None:
        """Send on every link, so that on each it comes before the link's end."""
        data = messages.encode(message)
        for links in self.links.values():
            for link in links:
                if link is not source:
                    link.write(data)

    def close(self) -> list[asyncio.Future[None]]:
        """Start closing every link, and give the futures of that."""
        self._closed = True
        self._tasks.cancel()
        closing = [link for links in self.links.values() for link in links]
        self.links.clear()
        for link in closing:
            link.close()
        return [link.closed for link in closing]

    async def _dial(self, peer: int) -> None:
        try:
            sock = await self._endpoint.dial(self.config.peers[peer], self._hello)
        except (OSError, RendezvousError) as error:
            waiting = self._dialling.pop(peer)[1]
            if peer not in self.links:
                return self._listener.dial_failed(peer, error)
        else:
            waiting = self._dialling.pop(peer)[1]
            self.add(peer, sock)
        for message in waiting:
            self.send(peer, message)

    def _ended(self, link: ControlLink) -> None:
        self.links[link.peer].remove(link)
        if not self.links[link.peer]:
            del self.links[link.peer]
        self._listener.link_ended(link)


def round_trip(mesh: Mesh) -> float:
    """The longest of any link, in seconds."""
    return max((link.health().round_trip for links in mesh.links.values() for link in links), default=0.0)


class LagMeter:
    """How slow the network is, by what the kernel knows of the links."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._written: dict[ControlLink, int] = {}

    def measure(self) -> float:
        """How many seconds the network may add to a question put to every rank."""
        earlier, self._written = self._written, {}
        # The question and its answer cross several links, and a long answer takes several round trips.
        trips, seconds = 3 + self._mesh.size.bit_length(), 0.0
        for links in self._mesh.links.values():
            for link in links:
                health, self._written[link] = link.health(), link.written
                seconds = max(seconds, trips * health.round_trip)
                if health.delivered < earlier.get(link, 0):
                    seconds = max(seconds, timeouts.UNACKNOWLEDGED_LINK)
                elif health.retransmitted and link in earlier:
                    seconds = max(seconds, timeouts.LOSSY_LINK + 2 * trips * health.round_trip)
        return seconds
