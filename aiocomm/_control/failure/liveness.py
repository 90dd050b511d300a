"""Which ranks of a generation are no longer there, and why.

A rank's neighbours see it go and tell everyone. They see a goodbye, or else it has died. But across
hosts a firewall can reset or refuse a connection as well, so there those count as death only if its
witnesses agree.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence

from aiocomm._control import timeouts
from aiocomm._control.mesh.endpoint import ControlLink, GoneError
from aiocomm._control.mesh.links import Mesh
from aiocomm._control.messages import PeerStatus, PeerStatuses
from aiocomm._net.tasks import TaskSet


def _certainty(status: PeerStatus) -> tuple[int, bool]:
    return ("unreachable", "died", "left").index(status.kind), bool(status.detail)


class Liveness:
    """Calls `on_gone` for each rank once it is gone and all that it sent has been read.

    `vouched` says whether a reset or refusal can be taken to come from the rank's own host.
    """

    def __init__(
        self, mesh: Mesh, on_gone: Callable[[PeerStatus], None], vouched: Callable[[int], bool]
    ) -> None:
        self.statuses: dict[int, PeerStatus] = {}
        #: Ranks that have gone on to another generation.
        self.moved: set[int] = set()
        self._mesh, self._on_gone, self._vouched = mesh, on_gone, vouched
        self._untold: list[PeerStatus] = []
        self._tasks = TaskSet()

    def close(self) -> None:
        self._tasks.cancel()
        self._tell()

    def catch_up(self, link: ControlLink) -> None:
        if self.statuses:
            link.send(PeerStatuses(tuple(self.statuses.values())))

    def said_goodbye(self, peer: int, collectives_done: int | None) -> None:
        if collectives_done is None:
            self.moved.add(peer)
        else:
            self.learn([PeerStatus(peer, "left", collectives_done=collectives_done)])

    def link_ended(self, link: ControlLink) -> None:
        if link.peer in self.statuses:
            if link.peer not in self._mesh.links:
                self._on_gone(self.statuses[link.peer])
        elif link.peer not in self.moved and link.peer not in self._mesh.links:
            if link.ending == "silent":
                self.learn([PeerStatus(link.peer, "unreachable")])
            elif link.heard and link.ending == "reset":
                self._died_if_vouched(link.peer, "was reset")
            elif link.heard:
                self.learn([PeerStatus(link.peer, "died")])
            else:
                # A rank that leaves while it is dialling drops the connection without a goodbye.
                self._mesh.connect(link.peer)

    def dial_failed(self, peer: int, error: Exception, *, may_have_left: bool) -> None:
        if peer in self.statuses:
            return
        if not isinstance(error, GoneError):
            self.learn([PeerStatus(peer, "unreachable", str(error))])
        elif may_have_left:
            self._tasks.start(self._infer(peer))
        else:
            self._died_if_vouched(peer, "was refused")

    def learn(self, statuses: Iterable[PeerStatus]) -> None:
        news = [status for status in statuses if self._is_news(status)]
        self.statuses.update((status.rank, status) for status in news)
        if news and not self._untold:
            self._tasks.start(self._tell_soon())
        self._untold += news
        for status in news:
            if status.kind != "left" or status.rank not in self._mesh.links:
                self._on_gone(status)
        if any(status.kind != "left" for status in news):
            self._tell()

    def repair(self) -> None:
        """Link to the next rank that is still there, so that the mesh stays in one piece."""
        rank, size = self._mesh.rank, self._mesh.size
        following = ((rank + step) % size for step in range(1, size))
        if (peer := next((peer for peer in following if peer not in self.statuses), None)) is not None:
            self._mesh.connect(peer)

    def _is_news(self, status: PeerStatus) -> bool:
        if status.rank == self._mesh.rank or not 0 <= status.rank < self._mesh.size:
            return False
        known = self.statuses.get(status.rank)
        if known is None:
            return True
        return _certainty(status) > _certainty(known)

    def _died_if_vouched(self, peer: int, what: str, pauses: Sequence[float] = timeouts.RESET_PAUSES) -> None:
        async def look_again() -> None:
            await asyncio.sleep(pauses[0])
            if peer not in self.statuses:
                self._died_if_vouched(peer, what, pauses[1:])

        if self._vouched(peer):
            self.learn([PeerStatus(peer, "died")])
        elif pauses:
            self._tasks.start(look_again())
        else:
            detail = f"its connection with rank {self._mesh.rank} {what}, and nothing shows that it died"
            self.learn([PeerStatus(peer, "unreachable", detail)])

    async def _infer(self, peer: int) -> None:
        # Only departures can have cut us off from its neighbours, and ranks leave after the same work.
        for seconds in timeouts.STATUS_PAUSES:
            await asyncio.sleep(seconds)
            if peer in self.statuses:
                return
            if counts := [
                status.collectives_done for status in self.statuses.values() if status.kind == "left"
            ]:
                return self.learn([PeerStatus(peer, "left", collectives_done=max(counts))])
        self._died_if_vouched(peer, "was refused")

    async def _tell_soon(self) -> None:
        await asyncio.sleep(timeouts.STATUS_BATCH)
        self._tell()
        self.repair()

    def _tell(self) -> None:
        if self._untold:
            self._mesh.flood(PeerStatuses(tuple(self._untold)))
            self._untold.clear()
