"""Which ranks of a generation are no longer there, and why.

A rank's neighbours see it go and tell everyone. They see a goodbye, or else it has died. But across
hosts a firewall can reset or refuse a connection as well, so there those count as death only if its
witnesses agree.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence

from aiocomm._control.endpoint import GoneError
from aiocomm._control.link import Link
from aiocomm._control.mesh import Mesh
from aiocomm._control.messages import Fate, Fates
from aiocomm._control.tasks import Tasks

#: Ranks tend to leave together, and passing on each departure alone would cost N^2 log N messages.
_BATCH_SECONDS = 0.005
#: The pauses while news of a rank that refuses our call is on its way from its neighbours.
_NEWS_SECONDS = (0.03, 0.1, 0.3, 1.0)
#: The pauses while the other connections of a rank that has reset ours may yet close in good order.
_DOUBT_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.03, 0.05, 0.1, 0.1)


def _certainty(fate: Fate) -> tuple[int, bool]:
    return ("unreachable", "died", "left").index(fate.kind), bool(fate.detail)


class Liveness:
    """Calls `on_fate` for each rank once it is gone and all that it sent has been read.

    `vouched` says whether a reset or refusal can be taken to come from the rank's own host.
    """

    def __init__(self, mesh: Mesh, on_fate: Callable[[Fate], None], vouched: Callable[[int], bool]) -> None:
        self.fates: dict[int, Fate] = {}
        #: Ranks that have gone on to another generation.
        self.moved: set[int] = set()
        self._mesh, self._on_fate, self._vouched = mesh, on_fate, vouched
        self._untold: list[Fate] = []
        self._tasks = Tasks()

    def close(self) -> None:
        self._tasks.cancel()
        self._tell()

    def catch_up(self, link: Link) -> None:
        if self.fates:
            link.send(Fates(tuple(self.fates.values())))

    def said_goodbye(self, peer: int, collectives_done: int | None) -> None:
        if collectives_done is None:
            self.moved.add(peer)
        else:
            self.learn([Fate(peer, "left", collectives_done=collectives_done)])

    def link_ended(self, link: Link) -> None:
        if link.peer in self.fates:
            if link.peer not in self._mesh.links:
                self._on_fate(self.fates[link.peer])
        elif link.peer not in self.moved and link.peer not in self._mesh.links:
            if link.ending == "silent":
                self.learn([Fate(link.peer, "unreachable")])
            elif link.heard and link.ending == "reset":
                self._died_if_vouched(link.peer, "was reset")
            elif link.heard:
                self.learn([Fate(link.peer, "died")])
            else:
                # A rank that leaves while it is dialling drops the connection without a goodbye.
                self._mesh.connect(link.peer)

    def dial_failed(self, peer: int, error: Exception, *, may_have_left: bool) -> None:
        if peer in self.fates:
            return
        if not isinstance(error, GoneError):
            self.learn([Fate(peer, "unreachable", str(error))])
        elif may_have_left:
            self._tasks.start(self._infer(peer))
        else:
            self._died_if_vouched(peer, "was refused")

    def learn(self, fates: Iterable[Fate]) -> None:
        news = [fate for fate in fates if self._is_news(fate)]
        self.fates.update((fate.rank, fate) for fate in news)
        if news and not self._untold:
            self._tasks.start(self._tell_soon())
        self._untold += news
        for fate in news:
            if fate.kind != "left" or fate.rank not in self._mesh.links:
                self._on_fate(fate)
        if any(fate.kind != "left" for fate in news):
            self._tell()

    def repair(self) -> None:
        """Link to the next rank that is still there, so that the mesh stays in one piece."""
        rank, size = self._mesh.rank, self._mesh.size
        following = ((rank + step) % size for step in range(1, size))
        if (peer := next((peer for peer in following if peer not in self.fates), None)) is not None:
            self._mesh.connect(peer)

    def _is_news(self, fate: Fate) -> bool:
        if fate.rank == self._mesh.rank or not 0 <= fate.rank < self._mesh.size:
            return False
        known = self.fates.get(fate.rank)
        if known is None:
            return True
        return _certainty(fate) > _certainty(known)

    def _died_if_vouched(self, peer: int, what: str, pauses: Sequence[float] = _DOUBT_SECONDS) -> None:
        async def look_again() -> None:
            await asyncio.sleep(pauses[0])
            if peer not in self.fates:
                self._died_if_vouched(peer, what, pauses[1:])

        if self._vouched(peer):
            self.learn([Fate(peer, "died")])
        elif pauses:
            self._tasks.start(look_again())
        else:
            detail = f"its connection with rank {self._mesh.rank} {what}, and nothing shows that it died"
            self.learn([Fate(peer, "unreachable", detail)])

    async def _infer(self, peer: int) -> None:
        # Only departures can have cut us off from its neighbours, and ranks leave after the same work.
        for seconds in _NEWS_SECONDS:
            await asyncio.sleep(seconds)
            if peer in self.fates:
                return
            if counts := [fate.collectives_done for fate in self.fates.values() if fate.kind == "left"]:
                return self.learn([Fate(peer, "left", collectives_done=max(counts))])
        self._died_if_vouched(peer, "was refused")

    async def _tell_soon(self) -> None:
        await asyncio.sleep(_BATCH_SECONDS)
        self._tell()
        self.repair()

    def _tell(self) -> None:
        if self._untold:
            self._mesh.flood(Fates(tuple(self._untold)))
            self._untold.clear()
