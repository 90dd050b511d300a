"""What a group calls, from any thread. Each call is carried out by the agent on the monitor thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgspec

from aiocomm import _diagnostics as diagnostics
from aiocomm._control import timeouts
from aiocomm._control.agent import Agent, GenerationAgent
from aiocomm._control.events import Events
from aiocomm._control.recovery.driver import RecoveryCall, RecoveryTimeoutError
from aiocomm._control.store_manager import GroupStore
from aiocomm._control.view import Membership
from aiocomm._diagnostics import Cause, Recorder, Report, Subject
from aiocomm._net.tasks import detached
from aiocomm._runtime import forking, monitor
from aiocomm._runtime.shielding import shielded
from aiocomm._store import Store

_LONGEST_DETAIL = 4000


class ControlClient:
    """A group's handle on one generation."""

    def __init__(self, agent: GenerationAgent) -> None:
        self.name, self.view, self.recorder = agent.name, agent.view, agent.recorder
        #: Holds `cause`, for those who read that at every call.
        self.first_cause = agent.failure
        self._agent = agent

    @property
    def cause(self) -> Cause | None:
        """Why the generation broke, if it has."""
        return self.first_cause.cause

    @property
    def report(self) -> Report | None:
        """The failure's report, once there is one."""
        return self._agent.report

    def attach(self, events: Events) -> None:
        """Deliver events from now on, starting with those that came before."""
        self._agent.events.attach(events)

    def dial(self, peer: int, channel: int, local: bool) -> concurrent.futures.Future[socket.socket]:
        """A data link, or ConnectionError. Once the future is done, the socket is the caller's to close."""
        result: concurrent.futures.Future[socket.socket] = concurrent.futures.Future()
        monitor.call(lambda: detached.start(self._agent.dial(peer, channel, local, result)))
        return result

    def watch(self, peer: int) -> None:
        """Make sure that the peer's death or departure gives an event, even if it is already gone."""
        monitor.call(self._agent.watch, peer)

    def lost(self, peer: int, subject: Subject | None, doomed_from: int | None) -> None:
        """Break the group because a data link with `peer` has closed, once it is known why."""
        monitor.call(self._agent.lost, peer, subject, doomed_from)

    def fail(self, cause: Cause) -> None:
        """Break the group on every rank. After the first cause, only a lower `doomed_from` counts."""
        cause = msgspec.structs.replace(cause, detail=diagnostics.printable(cause.detail, _LONGEST_DETAIL))
        self.first_cause.adopt(cause)
        monitor.call(self._agent.fail, cause)
        if cause.kind in ("abort", "exception") and not _on_monitor():
            sent = threading.Event()
            monitor.call(sent.set)
            sent.wait(timeouts.ABORT_NOTICE)

    def when_broken(self, callback: Callable[[], None]) -> None:
        """Call `callback` on the monitor thread once the peers have been told of a failure."""
        monitor.call(self._agent.when_broken, callback)

    def exchange(
        self, key: str, value: bytes, ranks: Sequence[int] | None = None
    ) -> concurrent.futures.Future[list[bytes]]:
        """Gather a small value from each of `ranks`. It fails when the group breaks."""
        everyone = range(len(self.view.peers))
        return monitor.submit(self._agent.all_gather(key, value, everyone if ranks is None else ranks))

    async def diagnose(self) -> Report:
        """The failure's report or, if there is none, one on the ranks now. Cancelling is harmless."""
        return await monitor.run(self._agent.diagnose())


class Member:
    """A group's handle on its membership, from joining to leaving."""

    def __init__(self, agent: Agent) -> None:
        assert agent.current is not None
        self.name = agent.name
        self._current, self.control = agent.current, ControlClient(agent.current)
        self.membership: Membership = agent.current.config.membership
        self._agent = agent
        self._store = GroupStore(agent.stores)
        self._recovery: concurrent.futures.Future[None] | None = None
        self._leaving: asyncio.Task[None] | None = None
        self._pid = forking.pid

    @property
    def address(self) -> str | None:
        """The `init_method` that reaches the group now."""
        return self._agent.stores.url

    @property
    def store(self) -> Store:
        given = self._agent.stores.given
        return self._store if given is None else given

    @property
    def newcomers_waiting(self) -> bool:
        """True on at least one rank while somebody waits to be let in."""
        return bool(self._agent.newcomers)

    async def recover(
        self, progress: int, min_size: int = 1, grace: float | None = None, leaving: Sequence[int] = ()
    ) -> None:
        """Agree on the next generation, and install its `control` and `membership`.

        Cancelling leaves the recovery running, and the next call takes up its result.
        """
        if self._recovery is None:
            call = RecoveryCall(progress, min_size, grace, Recorder(), frozenset(leaving))
            self._recovery = monitor.submit(self._recover(self._current, call))
        recovery = self._recovery
        waiting = asyncio.wrap_future(recovery)
        waiting.add_done_callback(asyncio.Future.exception)
        try:
            await shielded(waiting)
        except RecoveryTimeoutError:
            self._recovery = None
            raise
        assert self._agent.current is not None
        self._recovery, self._current = None, self._agent.current
        self.control = ControlClient(self._current)
        self.membership = self._current.config.membership

    def amend(self, progress: int, min_size: int, grace: float | None) -> None:
        """Give other arguments to the `admit` under way, if it is not too late."""

        async def amend() -> None:  # As a task, so that it cannot overtake the call that it amends.
            self._agent.amend(progress, min_size, grace)

        monitor.submit(amend())

    async def admit(self, progress: int, leaving: Sequence[int] = ()) -> None:
        """The same, for a group that works. Every rank must call it, except that those `leaving` leave."""
        await self.recover(progress, leaving=leaving)

    def unchanged(self, most_advanced: int) -> Membership:
        """Note an `admit` that found nobody waiting."""
        self.membership = Membership.unchanged(len(self._current.view.peers), most_advanced)
        return self.membership

    async def subgroup(self, ranks: Sequence[int], key: str, timeout: float) -> Member:
        """A group of `ranks`, in that order, who all call this with a `key` that is new to them.

        Cancelling leaves nothing open.
        """
        current, recorder = self._current, Recorder()
        return await start_member(lambda: self._agent.subgroup(current, list(ranks), key, timeout, recorder))

    async def leave(self, collectives_done: int, timeout: float) -> None:
        """Say goodbye. A hosted store serves on until all have left, or for `timeout`.

        Cancelling ends only the wait.
        """
        await shielded(asyncio.wrap_future(monitor.submit(self._leave(collectives_done, timeout))))

    def leave_now(self, collectives_done: int) -> None:
        """The same from a finalizer, on any thread. It never keeps the process for the store's sake."""
        if self._pid == forking.pid:
            leaving = monitor.submit(self._leave(collectives_done, 0))
            if not _on_monitor():
                concurrent.futures.wait([leaving], timeouts.FINALIZER)

    def kill(self) -> None:
        """For tests: drop every connection with no goodbye, and return once that is done."""

        async def kill() -> None:
            self._agent.hang_up()
            detached.start(self._agent.discard())  # With no links left, its goodbye reaches nobody.

        monitor.submit(kill()).result()

    def freeze(self) -> None:
        """For tests: answer nothing from now on, and keep every connection open."""
        monitor.submit(self._agent.stop_reading()).result()

    async def _recover(self, current: GenerationAgent, call: RecoveryCall) -> None:
        # A recovery that an earlier call stopped waiting for may have ended since.
        if self._agent.current is current:
            await self._agent.recover(call)

    async def _leave(self, collectives_done: int, timeout: float) -> None:
        if self._leaving is None:
            # A recovery that nobody waited for may have begun a generation in which nothing has been done.
            done = collectives_done if self._agent.current is self._current else 0
            self._leaving = detached.start(self._agent.vacate(done, timeout))
        await shielded(self._leaving)


def _on_monitor() -> bool:
    return threading.current_thread().name == "aiocomm-monitor"


async def start_member(start_agent: Callable[[], Coroutine[Any, Any, Agent]]) -> Member:
    """Run `start_agent` on the monitor thread. Cancelling returns once it has cleared up after itself."""
    tasks: list[asyncio.Task[Agent]] = []

    async def start() -> Agent:
        tasks.append(asyncio.ensure_future(start_agent()))
        return await shielded(tasks[0])

    async def undo() -> None:
        for task in tasks:
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled() and task.exception() is None:
                await task.result().discard()

    try:
        return Member(await monitor.run(start()))
    except asyncio.CancelledError:
        await shielded(asyncio.wrap_future(monitor.submit(undo())))
        raise
