"""A rank's links: made on first use, of shared memory within a host and TCP between hosts."""

from __future__ import annotations

import concurrent.futures
import socket
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiocomm._control import ControlClient
from aiocomm._diagnostics import Cause
from aiocomm._engine.reactor import Reactor
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport import shm
from aiocomm._engine.transport.arena import Arena
from aiocomm._engine.transport.link import Link, LinkUser, Receiver, Sender
from aiocomm._engine.transport.tcp import TcpReceiver, TcpSender, TcpTransport
from aiocomm._net import SealedSocket
from aiocomm._runtime import forking, memfd
from aiocomm._runtime.descriptors import with_room

L = TypeVar("L", bound=Link)


class Placement:
    """Where the ranks are, and what follows for links and for waiting."""

    def __init__(self, control: ControlClient, arena: Arena, reactor: Reactor, *, share_memory: bool) -> None:
        view = control.view
        self.control = control
        self._arena = arena
        self.reactor = reactor
        self.tcp = TcpTransport(reactor.call_later)
        self.rank = view.rank
        self.topology = Topology([peer.host for peer in view.peers])
        neighbours = self.topology.neighbours(self.rank)
        self._obstacles = {rank: view.peers[rank].memory_obstacles for rank in neighbours}
        obstacle = self._obstacles[self.rank].links
        wanted = share_memory and shm.SUPPORTED
        if wanted and obstacle and len(neighbours) > 1:
            memfd.warn_once(
                f"rank {self.rank} cannot share memory ({obstacle}), so it uses TCP within its host"
            )
        #: The ranks that this one links with through shared memory, which takes both ends.
        self.sharing = frozenset(
            rank for rank, theirs in self._obstacles.items() if wanted and not (obstacle or theirs.links)
        )
        #: With more ranks than cores, the peer that we wait for may be waiting for our core.
        self.crowded = len(neighbours) > view.cores_on_host()
        #: A peer in this process cannot run while we spin.
        own = view.peers[self.rank].process
        self.may_spin = sum(view.peers[rank].process == own for rank in neighbours) == 1

    def arena_for(self, peer: int) -> Arena:
        """The arrays that `peer` may be sent by reference: none, if it has no room to map them."""
        return Arena() if self._obstacles[peer].arrays else self._arena


class Links(dict[int, L]):
    """By peer. Asking for one that is missing makes it, and asking for any other runs no Python."""

    def __init__(self, make: Callable[[int], L]) -> None:
        self._make = make

    def __missing__(self, peer: int) -> L:
        return self.setdefault(peer, self._make(peer))


class LinkSet:
    """The links of one lane, or of the point-to-point engine."""

    def __init__(self, number: int, placement: Placement, user: LinkUser, spins: int) -> None:
        """A link in shared memory looks `spins` times for what is due, at about 25 ns each."""
        self.senders, self.receivers = Links(self._new_sender), Links(self._new_receiver)
        self.sender, self.receiver = self.senders.__getitem__, self.receivers.__getitem__
        #: Why a link could not be made, where the fault is ours and not the peer's.
        self.trouble: Exception | None = None
        self._number = number
        self._placement = placement
        self._user = user
        self._spins = spins if placement.may_spin and not placement.crowded else 0
        self._closed = False
        self._spares: defaultdict[int, shm.Spares] = defaultdict(shm.Spares)

    def _new_sender(self, peer: int) -> Sender:
        place = self._placement
        link: Sender
        if peer in place.sharing:
            link = shm.ShmSender(peer, self._user, self._spares[peer], self._spins, place.arena_for(peer))
        else:
            link = TcpSender(peer, self._user, place.tcp, partial(self._dial, peer))
        self.senders[peer] = link
        if peer == place.rank:
            near, far = map(forking.keep_from_children, with_room(socket.socketpair))
            near.setblocking(False)
            far.setblocking(False)
            link.connect(near)
            self.receiver(peer).connect(far)
        else:
            self._dial(peer)
        return link

    def _new_receiver(self, peer: int) -> Receiver:
        if peer in self._placement.sharing:
            return shm.ShmReceiver(peer, self._user, self._spares[peer], self._spins)
        return TcpReceiver(peer, self._user, self._placement.tcp)

    def accept(self, peer: int, sock: socket.socket) -> bool:
        """Take a connection from `peer`, unless it is of the wrong kind."""
        if (sock.family == socket.AF_UNIX) != (peer in self._placement.sharing):
            return False
        if isinstance(sock, SealedSocket) and sock.after_damage:
            # We may have taken the damaged connection, whose end would pass for the peer's failure.
            rank = self._placement.rank
            self._placement.control.fail(Cause("corrupt", rank, (peer, rank), "its handshake was damaged"))
            sock.close()
            return True
        self.receiver(peer).connect(sock)
        self.receiver(peer).ended = False
        self._user.wake()
        return True

    def expect_nothing_from(self, peer: int) -> None:
        """`peer` has left, so if it has not connected yet, it never will."""
        if not self._closed and (link := self.receiver(peer)).sock is None:
            link.ended = True
            self._user.wake()

    def revoke(self) -> None:
        for sender in self.senders.values():
            sender.revoke()

    def close(self) -> None:
        self._closed = True
        for link in (*self.senders.values(), *self.receivers.values()):
            link.close()
        self._spares.clear()

    def _dial(self, peer: int) -> None:
        place = self._placement
        dialling = place.control.dial(peer, self._number, peer in place.sharing)
        dialling.add_done_callback(partial(self._hand_over, self.senders[peer]))

    def _hand_over(self, link: Link, dialling: concurrent.futures.Future[socket.socket]) -> None:
        dialled = partial(self._dialled, link, dialling)
        if not self._placement.reactor.post(dialled):
            dialled()  # which closes the socket

    def _dialled(self, link: Link, dialling: concurrent.futures.Future[socket.socket]) -> None:
        try:
            sock = dialling.result()
            if link.ended:
                return sock.close()
            link.connect(sock)
        except (ConnectionError, concurrent.futures.CancelledError):
            if link.sock is None:  # or else it goes on with the flows that it has
                link.ended = True
        except Exception as error:
            self.trouble, link.ended = error, True
        return None if self._closed else self._user.wake()
