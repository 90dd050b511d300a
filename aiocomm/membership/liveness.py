"""Which ranks of a generation are no longer there, and why.

A rank's neighbours see it go and tell everyone. They see a goodbye, or else it has died.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

from aiocomm.membership.endpoint import GoneError
from aiocomm.membership.link import Link
from aiocomm.membership.mesh import Mesh
from aiocomm.membership.messages import Fate, Fates
from aiocomm.membership.tasks import Tasks

#: Ranks tend to leave together, and passing on each departure alone would cost N^2 log N messages.
_BATCH_SECONDS = 0.005
#: The pauses while news of a rank that refuses our call is on its way from its neighbours.
_NEWS_SECONDS = (0.03, 0.1, 0.3, 1.0)


class Liveness:
    """Calls `on_fate` for each rank once it is gone and all that it sent has been read."""

    def __init__(self, mesh: Mesh, on_fate: Callable[[Fate], None]) -> None:
        self.fates: dict[int, Fate] = {}
        #: Ranks that have gone on to another generation.
        self.moved: set[int] = set()
        self._mesh, self._on_fate = mesh, on_fate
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
            self.learn([Fate(peer, "left", collectives_done=collectives_done, proved=True)])

    def link_ended(self, link: Link) -> None:
        if link.peer in self.fates:
            if link.peer not in self._mesh.links:
                self._on_fate(self.fates[link.peer])
        elif link.peer not in self.moved and link.peer not in self._mesh.links:
            if link.heard or link.fell_silent:
                self.learn([Fate(link.peer, "unreachable" if link.fell_silent else "died")])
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
            self.learn([Fate(peer, "died", proved=True)])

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
        return known.kind != "left" and (fate.proved, bool(fate.detail)) > (known.proved, bool(known.detail))

    async def _infer(self, peer: int) -> None:
        # Only departures can have cut us off from its neighbours, and ranks leave after the same work.
        for seconds in _NEWS_SECONDS:
            await asyncio.sleep(seconds)
            if peer in self.fates:
                return
            if counts := [fate.collectives_done for fate in self.fates.values() if fate.kind == "left"]:
                return self.learn([Fate(peer, "left", collectives_done=max(counts), proved=True)])
        self.learn([Fate(peer, "died", proved=True)])

    async def _tell_soon(self) -> None:
        await asyncio.sleep(_BATCH_SECONDS)
        self._tell()
        self.repair()

    def _tell(self) -> None:
        if self._untold:
            self._mesh.flood(Fates(tuple(self._untold)))
            self._untold.clear()
