"""The barrier that opens a generation, and proves every member alive and linked.

Word goes up a tree, and the release floods down. A rank passes the release on before it acts on it,
so whatever it does next, even dying, reaches its neighbours as something that a formed group did.
"""

from __future__ import annotations

import asyncio

from aiocomm._control.link import Link
from aiocomm._control.mesh import Mesh, children, neighbours_below, parent
from aiocomm._control.messages import Linked, Release, StoreAddress
from aiocomm._control.tasks import Tasks
from aiocomm._control.witnesses import Witnesses
from aiocomm._errors import RendezvousError

#: A group can work without its witnesses, so one that is out of reach holds it up for no longer.
_WITNESS_SECONDS = 1.0


class Opening:
    def __init__(self, mesh: Mesh, witnesses: Witnesses) -> None:
        self.released: Release | None = None
        #: Done once released, or once the generation has broken.
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        #: What kept this rank from making its links, if trying again would not help.
        self.obstacle: RendezvousError | None = None
        self._mesh, self._witnesses = mesh, witnesses
        self._tasks = Tasks()
        self._unheard = {mesh.rank, *children(mesh.rank, mesh.size)}
        self._stores: dict[int, StoreAddress] = {}
        for peer in neighbours_below(mesh.rank, mesh.size):
            # Two ranks that face each other across the ring need only one link.
            if mesh.size == 2 or peer - mesh.rank != mesh.size / 2:
                mesh.connect(peer)

    @property
    def store(self) -> StoreAddress | None:
        return None if self.released is None else self.released.store

    def arrive(self, store: StoreAddress | None) -> None:
        """The release carries the lowest rank's `store`."""
        self._tasks.start(self._arrive(store))

    def awaited(self) -> list[int]:
        """The ranks that this one has not heard from."""
        mesh = self._mesh
        unlinked = {peer for peer in neighbours_below(mesh.rank, mesh.size) if peer not in mesh.links}
        return sorted(unlinked | (self._unheard - mesh.links.keys() - {mesh.rank}))

    def catch_up(self, link: Link) -> None:
        if self.released is not None:
            link.send(self.released)

    def received(self, link: Link, message: Linked | Release) -> None:
        if isinstance(message, Linked):
            self._heard(link.peer, message.store)
        elif not self.settled.done():
            self._release(message)

    def give_up(self) -> None:
        if not self.settled.done():
            self.settled.set_result(None)

    def cancel(self) -> None:
        self._tasks.cancel()
        self.give_up()

    async def _arrive(self, store: StoreAddress | None) -> None:
        await self._mesh.dialled()
        await self._witnesses.dialled(_WITNESS_SECONDS)
        self._heard(self._mesh.rank, store)

    def _heard(self, rank: int, store: StoreAddress | None) -> None:
        self._unheard.discard(rank)
        if store is not None:
            self._stores[rank] = store
        if not self._unheard and not self.settled.done():
            store = self._stores[min(self._stores)] if self._stores else None
            if self._mesh.rank:
                self._mesh.send(parent(self._mesh.rank), Linked(store))
            else:
                self._release(Release(store))

    def _release(self, release: Release) -> None:
        self._mesh.flood(release)
        self.released = release
        self.settled.set_result(None)
