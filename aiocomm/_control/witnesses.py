"""Proof of death in a group on several hosts.

A refused connection proves nothing: a firewall sends the same, and so does the host of a rank that went
on without us and has since finished. So each member dials some others, its witnesses, and tells them
each ballot before it casts it. Only its kernel closes such a connection in good order, once it has died
or left, and the witness then knows all that it ever voted for.

A witness never writes, because a process that ends with unread data resets its connection instead.
The connections outlast generations, so that no death falls between two.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from aiocomm._control import messages
from aiocomm._control.agreement import Ballot
from aiocomm._control.connectivity import counterparts
from aiocomm._control.endpoint import Endpoint, GoneError, Hello, Purpose
from aiocomm._control.link import Link
from aiocomm._control.mesh import neighbours
from aiocomm._control.messages import Announcement, Goodbye, Message
from aiocomm._control.probes import is_listening
from aiocomm._control.roster import Card, Lineup
from aiocomm._control.tasks import Tasks
from aiocomm._errors import RendezvousError

_PROBE_SECONDS = 1.0


@dataclass
class _History:
    """A member's latest ballot in each generation from `since` on."""

    card: Card
    since: int
    ballots: dict[int, Ballot] = field(default_factory=dict)
    proved: bool = False


class Witnesses:
    """A member's connections to its witnesses, and from those whose witness it is."""

    def __init__(self, endpoint: Endpoint, on_proof: Callable[[], None]) -> None:
        self._endpoint, self._on_proof = endpoint, on_proof
        self._latest = Announcement(endpoint.card, 0, Ballot())
        self._members: set[str] = set()
        self._dialling: dict[str, asyncio.Task[None]] = {}
        self._telling: dict[str, Link] = {}
        self._hearing: dict[Link, _History | None] = {}
        self._ended: dict[str, _History] = {}
        self._tasks = Tasks()

    def install(self, lineup: Lineup, rank: int) -> None:
        hosts = [card.host for card in lineup.cards]
        ranks = () if lineup.on_one_host else counterparts(hosts, rank) | neighbours(rank, len(hosts))
        wanted = {lineup.cards[peer].id: lineup.cards[peer] for peer in ranks}
        before, self._members = self._members, {card.id for card in lineup.cards}
        self._latest = Announcement(self._endpoint.card, lineup.generation, Ballot())
        self._ended = {name: each for name, each in self._ended.items() if name in self._members}
        for link, history in list(self._hearing.items()):
            if history and history.card.id in before and history.card.id not in self._members:
                self._stop_hearing(link)
            elif history:
                history.ballots = {g: each for g, each in history.ballots.items() if g >= lineup.generation}
        for name in self._dialling.keys() - wanted.keys():
            self._dialling.pop(name).cancel()
        for name in self._telling.keys() - wanted.keys():
            self._withdraw(name)
        for card in wanted.values():
            self._add(card)

    async def add_now(self, card: Card) -> None:
        """Make `card` a witness until the next generation, if it can be reached."""
        self._add(card)
        if dialling := self._dialling.get(card.id):
            await asyncio.wait([dialling])

    async def dialled(self, seconds: float) -> None:
        """Wait for the dials under way. Cancelling leaves them alone."""
        if self._dialling:
            await asyncio.wait(list(self._dialling.values()), timeout=seconds)

    def announce(self, ballot: Ballot) -> None:
        self._latest = Announcement(self._endpoint.card, self._latest.generation, ballot)
        data = messages.encode(self._latest)
        for name in list(self._telling):
            self._tell(name, data)

    def accept(self, sock: socket.socket) -> None:
        self._hearing[Link(sock, self._heard, self._heard_end)] = None

    def saw_end(self, card: Card) -> bool:
        """Whether its connection has closed in good order, which is all but proof."""
        return card.id in self._ended

    def last_ballot(self, card: Card, generation: int) -> Ballot | None:
        """None unless it is proved gone, and all its ballots in `generation` are known."""
        history = self._ended.get(card.id)
        if history is None or not history.proved or history.since > generation:
            return None
        return history.ballots.get(generation, Ballot())

    def close(self) -> list[asyncio.Future[None]]:
        """Prove this member gone, so it must never vote again. Gives the futures of the links' closing."""
        self._tasks.cancel()
        links = [*self._telling.values(), *self._hearing]
        self._telling.clear()
        self._hearing.clear()
        for link in links:
            link.close()
        return [link.closed for link in links]

    def _add(self, card: Card) -> None:
        if card.id not in self._telling and card.id not in self._dialling:
            self._dialling[card.id] = self._tasks.start(self._dial(card))

    async def _dial(self, card: Card) -> None:
        with contextlib.suppress(OSError, RendezvousError):
            sock = await self._endpoint.dial(card, Hello(Purpose.WITNESS))
            self._telling[card.id] = Link(sock, lambda *_: None, lambda _: self._redial(card))
            self._tell(card.id, messages.encode(self._latest))
        del self._dialling[card.id]

    def _redial(self, card: Card) -> None:
        del self._telling[card.id]
        self._add(card)

    def _tell(self, name: str, data: bytes) -> None:
        # What the kernel does not take now would be lost with this process, but its close would not.
        if self._telling[name].has_room(len(data)):
            self._telling[name].send(data)
        else:
            self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        link = self._telling.pop(name)
        link.send(Goodbye(None))
        link.close()

    def _heard(self, link: Link, message: Message) -> None:
        if not isinstance(message, Announcement):
            return self._stop_hearing(link)
        history = self._hearing[link] = self._hearing[link] or _History(message.card, message.generation)
        history.ballots[message.generation] = message.ballot

    def _stop_hearing(self, link: Link) -> None:
        del self._hearing[link]
        link.close()

    def _heard_end(self, link: Link) -> None:
        if (history := self._hearing.pop(link)) and link.ending == "closed" and not link.cut_short:
            self._ended[history.card.id] = history
            self._tasks.start(self._confirm(history))

    async def _confirm(self, history: _History) -> None:
        """A proxy closes connections in good order too, but then something still answers for the member."""
        try:
            if await is_listening(history.card, _PROBE_SECONDS):
                (await self._endpoint.dial(history.card, Hello(Purpose.VISIT))).close()
                self._ended.pop(history.card.id, None)
                return
        except GoneError:
            pass
        except (OSError, RendezvousError):
            return
        history.proved = True
        self._on_proof()
