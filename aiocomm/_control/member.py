"""A rank's membership of a group, as the group's own loop uses it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgspec

from aiocomm._control import directory, endpoint
from aiocomm._control.group_store import GroupStore
from aiocomm._control.recovery import Call, RecoveryTimeoutError
from aiocomm._control.roster import Card, Lineup, Membership
from aiocomm._control.seat import Seat
from aiocomm._control.session import Session
from aiocomm._control.tasks import detached, finished
from aiocomm._diagnostics import Recorder, name_ranks
from aiocomm._errors import CommTimeoutError
from aiocomm._runtime import forking, monitor
from aiocomm._store import Store
from aiocomm._store.base import within

_LEAVING_SECONDS = 1.5
_ROLL_CALL_SECONDS = 0.25
#: How long a broken group's store is kept up. Its ranks may be stuck, or go on without its host.
_AFTERMATH_SECONDS = 2.0


class Member:
    def __init__(self, seat: Seat) -> None:
        assert seat.session is not None
        self.name = seat.name
        self.session: Session = seat.session
        self.membership: Membership = seat.session.lineup.membership
        self._seat = seat
        self._store = GroupStore(seat.venue)
        self._recovery: concurrent.futures.Future[None] | None = None
        self._leaving: asyncio.Task[None] | None = None
        self._pid = forking.pid

    @property
    def address(self) -> str | None:
        """The `init_method` that reaches the group now."""
        return self._seat.venue.url

    @property
    def store(self) -> Store:
        given = self._seat.venue.given
        return self._store if given is None else given

    @property
    def newcomers_waiting(self) -> bool:
        """True on at least one rank while somebody waits to be let in."""
        return bool(self._seat.newcomers)

    async def recover(self, progress: int, min_size: int = 1, grace: float | None = None) -> None:
        """Agree on the next generation, and install its `session` and `membership`.

        Cancelling leaves the recovery running, and the next call takes up its result.
        """
        if self._recovery is None:
            call = Call(progress, min_size, grace, Recorder())
            self._recovery = monitor.submit(self._recover(self.session, call))
        recovery = self._recovery
        waiting = asyncio.wrap_future(recovery)
        waiting.add_done_callback(asyncio.Future.exception)
        try:
            await asyncio.shield(waiting)
        except RecoveryTimeoutError:
            self._recovery = None
            raise
        assert self._seat.session is not None
        self._recovery, self.session = None, self._seat.session
        self.membership = self.session.lineup.membership

    def amend(self, progress: int, min_size: int, grace: float | None) -> None:
        """Give other arguments to the `admit` under way, if it is not too late."""

        async def amend() -> None:  # As a task, so that it cannot overtake the call that it amends.
            self._seat.amend(progress, min_size, grace)

        monitor.submit(amend())

    async def admit(self, progress: int) -> None:
        """The same, for a group that works. Every rank must call it."""
        await self.recover(progress)

    def unchanged(self, most_advanced: int) -> Membership:
        """Note an `admit` that found nobody waiting."""
        self.membership = Membership.unchanged(len(self.session.roster.cards), most_advanced)
        return self.membership

    async def subgroup(self, ranks: Sequence[int], key: str, timeout: float) -> Member:
        """A group of `ranks`, in that order, who all call this with a `key` that is new to them.

        Cancelling leaves nothing open.
        """
        session, recorder = self.session, Recorder()
        return await settle_in(lambda: self._subgroup(session, list(ranks), key, timeout, recorder))

    async def leave(self, collectives_done: int, timeout: float) -> None:
        """Say goodbye. A hosted store serves on until all have left, or for `timeout`.

        Cancelling ends only the wait.
        """
        await asyncio.shield(asyncio.wrap_future(monitor.submit(self._leave(collectives_done, timeout))))

    def leave_now(self, collectives_done: int) -> None:
        """The same from a finalizer, on any thread. It never keeps the process for the store's sake."""
        if self._pid == forking.pid:
            leaving = monitor.submit(self._leave(collectives_done, 0))
            if threading.current_thread().name != "aiocomm-monitor":
                concurrent.futures.wait([leaving], _LEAVING_SECONDS)

    async def _recover(self, session: Session, call: Call) -> None:
        # A recovery that an earlier call stopped waiting for may have ended since.
        if self._seat.session is session:
            await self._seat.recover(call)

    async def _leave(self, collectives_done: int, timeout: float) -> None:
        if self._leaving is None:
            self._leaving = detached.start(self._vacate(collectives_done, timeout))
        await asyncio.shield(self._leaving)

    async def _vacate(self, collectives_done: int, timeout: float) -> None:
        seat = self._seat
        assert seat.session is not None
        # A recovery that nobody waited for may have begun a generation in which nothing has been done.
        await seat.close(collectives_done if seat.session is self.session else 0)
        session = seat.session
        gone = {*session.fates, *(session.report.culprits if session.report else ())}
        if session.cause is not None:
            timeout = min(timeout, _AFTERMATH_SECONDS)
        if session.roster.rank not in gone and seat.exclusion is None:
            here, cards = endpoint.this_process(), enumerate(session.lineup.cards)
            staying = [card for rank, card in cards if rank not in gone and card.process != here]
            await seat.venue.serve_on(staying, seat.endpoint.secret, timeout)
        seat.venue.close()
        # A hosted store frees its port in the next turn of the loop.
        await asyncio.sleep(0)

    async def _subgroup(
        self, session: Session, ranks: list[int], key: str, timeout: float, recorder: Recorder
    ) -> Seat:
        parent = self._seat
        name = f"{parent.name}/{key}"
        # Groups made under one key, as by a split, differ in their first rank.
        folder = f"{parent.folder}/{directory.folder(str(ranks[0]), key)}"
        seat = Seat(name, folder, parent.venue.share(), parent.salt, parent.card.ip, top_level=False)
        gathering = asyncio.ensure_future(session.all_gather(key, msgspec.msgpack.encode(seat.card), ranks))
        try:
            if not await finished(gathering, timeout):
                absent = await session.absent_from(key, ranks, _ROLL_CALL_SECONDS)
                if not await finished(gathering, _ROLL_CALL_SECONDS):
                    raise CommTimeoutError(
                        f"forming a subgroup of group {parent.name!r} waited {timeout:g} s for "
                        f"{name_ranks(absent) if absent else 'the others'}. "
                        f"All of {name_ranks(ranks)} must ask for it, with the same ranks in the same order.",
                        ranks=absent,
                    )
            lineup = Lineup.first([directory.parse(card, Card) for card in gathering.result()])
            seat.install(lineup.id, lineup, recorder)
            with contextlib.suppress(TimeoutError):
                # A rank that stops just now is the new group's to find.
                async with within(timeout):
                    await seat.open()
            return seat
        except BaseException:
            gathering.cancel()
            await discard(seat)
            raise


async def discard(seat: Seat) -> None:
    """Close a seat that nobody has been given. Cancelling ends only the wait."""
    closing = seat.close(0)
    closing.add_done_callback(lambda _: seat.venue.close())
    await asyncio.shield(closing)


async def settle_in(find_seat: Callable[[], Coroutine[Any, Any, Seat]]) -> Member:
    """Run `find_seat` on the monitor thread. Cancelling returns once it has cleared up after itself."""
    tasks: list[asyncio.Task[Seat]] = []

    async def start() -> Seat:
        tasks.append(asyncio.ensure_future(find_seat()))
        return await asyncio.shield(tasks[0])

    async def undo() -> None:
        for task in tasks:
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled() and task.exception() is None:
                await discard(task.result())

    try:
        return Member(await monitor.run(start()))
    except asyncio.CancelledError:
        await asyncio.shield(asyncio.wrap_future(monitor.submit(undo())))
        raise
