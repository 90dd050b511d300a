"""One host's part of a job: starts its ranks, and decides what follows when one of them ends."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections import Counter
from collections.abc import Coroutine, Iterator
from typing import Any

from aiocomm._cli.launch.guard import describe, shell_status
from aiocomm._cli.launch.hosts import Failure
from aiocomm._cli.launch.ledger import Ledger
from aiocomm._cli.launch.meeting import Meeting
from aiocomm._cli.launch.output import Output
from aiocomm._cli.launch.ranks import RankProcess
from aiocomm._cli.launch.shutdown import Shutdown
from aiocomm._control import outside
from aiocomm._errors import CommTimeoutError
from aiocomm._store import StoreConnectionError

#: How long an ending job waits for a store that has stopped answering.
_LAST_WORDS_SECONDS = 2.0
#: How long a rank's failure is kept from the other hosts, if it follows from another's that should go first.
_CULPRIT_SECONDS = 1.0


class LocalJob:
    """The ranks of this host."""

    def __init__(self, meeting: Meeting, output: Output) -> None:
        self._meeting, self._plan, self._output = meeting, meeting.plan, output
        self._live: dict[int, RankProcess] = {}
        self._starts: Counter[int] = Counter()
        self._ledger = Ledger(forgiving=self._plan.on_failure != "stop")
        self._shutdown = Shutdown(self._live.values(), self._plan.shutdown_timeout, output.say)
        self._all_ended = asyncio.Event()
        #: Why the job is being ended, if that is not for a failure in the ledger.
        self._stopped: asyncio.Future[Failure] = asyncio.Future()
        self._early_exit: asyncio.Task[None] | None = None
        self._errands: set[asyncio.Task[None]] = set()

    async def run(self) -> int:
        """Run the ranks until the job is over, and give the exit status. Cancelling abandons them."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        first = self._meeting.share.first_rank
        for rank in range(first, first + self._plan.local_size):
            if not self._shutdown.signalled:
                self._start(rank)
        self._reap()
        following = asyncio.create_task(self._follow_news())
        others = asyncio.create_task(self._follow_other_hosts())
        try:
            await self._all_ended.wait()
            if self._plan.hosts > 1:
                await self._pass_exit_barrier(others)
            if self._ledger.has_failures:
                self._send(self._catch_up())
            if self._errands:
                await asyncio.wait(self._errands, timeout=_LAST_WORDS_SECONDS)
        finally:
            for task in filter(None, (following, others, self._early_exit, *self._errands)):
                task.cancel()
        failure = self._ledger.first_failure(self._stopped.result() if self._stopped.done() else None)
        if failure is not None and self._ledger.has_failures:
            self._output.say(f"the job failed: {failure.reason}")
        return failure.status if failure else 0

    def interrupt(self, number: int, failure: Failure) -> None:
        """End this host's ranks with the signal `number`."""
        if self._plan.on_failure == "stop" and not self._has_failed:
            self._send(self._tell_other_hosts(failure))
        self._stop(failure)
        self._shutdown.now(number)

    def signal(self, number: int, *, children: bool) -> None:
        """Pass on a signal that does not end the job."""
        for process in self._live.values():
            (os.killpg if children else os.kill)(process.pid, number)

    @property
    def _has_failed(self) -> bool:
        return self._ledger.has_failures or self._stopped.done()

    def _start(self, rank: int) -> str:
        """Start a process for `rank`, or else end the job, and give the process's name."""
        restarts = self._starts[rank]
        self._starts[rank] += 1
        worker = f"{self._meeting.share.run_id}-{rank}-{restarts}"
        variables = self._meeting.variables(rank, worker, restarts)
        try:
            process = RankProcess(rank, worker, self._plan.command, variables, self._output)
            self._live[process.pid] = process
        except OSError as error:
            if not self._shutdown.signalled:
                self.interrupt(signal.SIGTERM, Failure(1, f"cannot start rank {rank}: {error}"))
        return worker

    def _reap(self) -> None:
        for pid, status in _ended_children():
            if process := self._live.pop(pid, None):  # Any other is an orphan that we adopted.
                process.reaped(status)
                if status != 0:
                    self._on_failure(process, status)
                elif self._early_exit is None:
                    self._early_exit = asyncio.create_task(self._announce_early_exit(process.rank))
        if not self._live:
            self._all_ended.set()
        self._end_stragglers()

    def _on_failure(self, process: RankProcess, status: int) -> None:
        plan, rank, worker = self._plan, process.rank, process.worker
        needed = not (self._shutdown.begun or self._ledger.turned_away(worker))
        replace = needed and plan.on_failure == "respawn" and self._ledger.restarts < plan.max_restarts
        store, token = self._meeting.store, self._meeting.token
        self._send(outside.announce_death(store, token, worker, rank, describe(status), replaced=replace))
        if self._shutdown.signalled:
            return
        failure = Failure(shell_status(status), f"rank {rank} {describe(status)}")
        if plan.on_failure == "stop" and not self._has_failed:
            self._send(self._tell_other_hosts(failure, worker))
            self._shutdown.after(plan.grace)
        self._ledger.failed(worker, failure)
        if replace:
            count = f"{self._ledger.restarts + 1} of at most {plan.max_restarts}"
            self._output.say(f"{failure.reason}; restarting it ({count})")
            self._ledger.replaced(worker, self._start(rank))
        elif needed and plan.on_failure == "respawn":
            self._output.say(f"{failure.reason}; --max-restarts {plan.max_restarts} allows no restart")
        elif self._live or plan.on_failure != "stop":
            self._output.say(failure.reason)

    def _stop(self, failure: Failure) -> None:
        if not self._stopped.done():
            self._stopped.set_result(failure)
            if not self._shutdown.begun:
                self._output.say(failure.reason)

    def _end_stragglers(self) -> None:
        """A frozen rank that its group went on without must not keep the job from ending."""
        if self._live and all(self._ledger.left_out(process.worker) for process in self._live.values()):
            self._shutdown.after(self._plan.grace)

    async def _announce_early_exit(self, rank: int) -> None:
        """Ranks may be waiting for this one to join. A job whose ranks end together never gets to say so."""
        await asyncio.sleep(1.0)
        await outside.announce_exit(self._meeting.store, rank)

    async def _follow_news(self) -> None:
        with contextlib.suppress(StoreConnectionError):
            async for item in outside.news(self._meeting.store):
                self._ledger.heard(item.kind, item.workers)
                if self._plan.on_failure != "respawn":
                    self._end_stragglers()
                    continue
                for process in self._live.values():
                    if item.kind == "left_out" and process.worker in item.workers:
                        self._output.say(f"the group went on without rank {process.rank}; killing it")
                        process.signal_group(signal.SIGKILL)

    async def _catch_up(self) -> None:
        for item in await outside.news_so_far(self._meeting.store):
            self._ledger.heard(item.kind, item.workers)

    async def _follow_other_hosts(self) -> None:
        if self._plan.hosts == 1:
            return
        try:
            failure = await self._meeting.hosts.outcome()
        except StoreConnectionError:
            failure = Failure(1, f"lost the connection to host 0 at {self._meeting.address}")
            if self._plan.on_failure != "stop":
                self._output.say(f"{failure.reason}; the ranks go on")
                return
        if failure is not None:
            self._stop(failure)
            self._shutdown.after(self._plan.grace)

    async def _pass_exit_barrier(self, others: asyncio.Task[None]) -> None:
        if self._plan.on_failure == "stop" and self._has_failed:
            return
        self._send(self._meeting.hosts.finish())
        store = self._meeting.store
        # The other hosts' ranks need the store for as long as they run, so its host sets no limit.
        limit = asyncio.ensure_future(
            store.wait_until_alone() if store.hosting else asyncio.sleep(self._plan.timeout)
        )
        events: list[asyncio.Future[Any]] = [others, limit, self._stopped]
        await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        if not limit.cancel() and not (await asyncio.wait([others], timeout=_LAST_WORDS_SECONDS))[0]:
            if store.hosting and self._plan.on_failure == "stop":
                self._stop(Failure(1, "another host vanished without saying how its ranks ended"))
            elif not store.hosting:
                self._output.say(f"other hosts are still running after {self._plan.timeout:g} s; leaving")

    async def _tell_other_hosts(self, failure: Failure, worker: str | None = None) -> None:
        if self._plan.hosts == 1:
            return
        if worker is not None:
            await self._catch_up()
            if self._ledger.is_victim(worker):
                await asyncio.wait([self._stopped], timeout=_CULPRIT_SECONDS)
        hosts, failure = self._meeting.hosts, self._ledger.first_failure() or failure
        await hosts.fail(Failure(failure.status, f"on host {hosts.node}, {failure.reason}"))

    def _send(self, errand: Coroutine[Any, Any, None]) -> None:
        async def attempt() -> None:
            # A lost store is reported once, by `_follow_other_hosts`.
            with contextlib.suppress(StoreConnectionError, CommTimeoutError):
                await errand

        task = asyncio.create_task(attempt())
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)


def _ended_children() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])
