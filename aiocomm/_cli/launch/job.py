"""One host's part of a job: starts its ranks, and decides what follows when one of them ends."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterable
from typing import Any

from aiocomm._cli.launch.failover import StoreFailover
from aiocomm._cli.launch.output import Output
from aiocomm._cli.launch.process import RankProcess, Shutdown, describe, ended_children, shell_status
from aiocomm._cli.launch.rendezvous import JobContext, JobFailure
from aiocomm._control import launcher, outside
from aiocomm._errors import CommTimeoutError
from aiocomm._net.tasks import TaskSet
from aiocomm._store import Store, StoreConnectionError


class FailureLog:
    """The failures that the launcher saw, and what the ranks' groups said of them.

    If `forgiving`, a failure does not count once the job has got over it.
    """

    def __init__(self, *, forgiving: bool) -> None:
        self._forgiving = forgiving
        self._failures: dict[str, JobFailure] = {}
        self._replacements: dict[str, str] = {}
        self._news: defaultdict[str, set[str]] = defaultdict(set)

    def failed(self, worker: str, failure: JobFailure) -> None:
        self._failures[worker] = failure

    def replaced(self, worker: str, replacement: str) -> None:
        self._replacements[worker] = replacement

    def heard(self, kind: str, workers: Iterable[str]) -> None:
        self._news[kind].update(workers)

    def rejoined(self, worker: str) -> None:
        self._news["left_out"].discard(worker)

    @property
    def restarts(self) -> int:
        return len(self._replacements)

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def left_out(self, worker: str) -> bool:
        """Whether the group recovered without `worker`."""
        return worker in self._news["left_out"]

    def turned_away(self, worker: str) -> bool:
        """Whether `worker` was a replacement that found no group left to join."""
        return worker in self._news["turned_away"]

    def is_victim(self, worker: str) -> bool:
        """Whether a group has failed, and blames others for it."""
        return bool(self._news["blamed"]) and worker not in self._news["blamed"]

    def first_failure(self, elsewhere: JobFailure | None = None) -> JobFailure | None:
        """The first failure that counts, given the one that ended the job from `elsewhere`.

        A rank that raises takes its peers down, and they may exit before it does, so one that its
        group blames comes first.
        """
        standing = [worker for worker in self._failures if not (self._forgiving and self._overcome(worker))]
        for worker in standing:
            if worker in self._news["blamed"]:
                return self._failures[worker]
        return elsewhere or (self._failures[standing[0]] if standing else None)

    def _overcome(self, worker: str) -> bool:
        if self.left_out(worker) or self.turned_away(worker):
            return True
        return worker in self._replacements and not self.turned_away(self._replacements[worker])


#: How long an ending job waits for a store that has stopped answering.
_STORE_GRACE_SECONDS = 2.0
#: How long a rank's failure is kept from the other hosts, if it follows from another's that should go first.
_CULPRIT_SECONDS = 1.0
#: A restart waits this long, because its imports would take a core from the survivors as they recover.
_RESTART_PAUSE_SECONDS = 0.1


class LocalJob:
    """The ranks of this host."""

    def __init__(self, context: JobContext, output: Output) -> None:
        self._context, self._options, self._output = context, context.options, output
        self._id = launcher.new_launcher_id()
        self._failover = StoreFailover(context, self._follow_news)
        self._live: dict[int, RankProcess] = {}
        self._restarting = 0
        self._restarts: Counter[int] = Counter()
        self._failure_log = FailureLog(forgiving=self._options.on_failure != "stop")
        self._shutdown = Shutdown(self._live.values(), self._options.shutdown_timeout, output.say)
        self._all_ended = asyncio.Event()
        self._all_overcome = asyncio.Event()
        #: Why the job is being ended, if that is not for a failure in the failure log.
        self._stopped: asyncio.Future[JobFailure] = asyncio.Future()
        self._early_exit: asyncio.Task[None] | None = None
        self._requests = TaskSet()

    async def run(self) -> int:
        """Run the ranks until the job is over, and give the exit status. Cancelling abandons them."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        updates = await launcher.serve_updates(self._id, self._on_update)
        first = self._context.assignment.first_rank
        for rank in range(first, first + self._options.local_size):
            if not self._shutdown.signalled:
                self._start(rank, 0)
        self._reap()
        following = asyncio.create_task(self._follow_news(self._context.store))
        others = asyncio.create_task(self._follow_other_hosts())
        try:
            await self._all_ended.wait()
            if self._options.several_hosts:
                await self._pass_exit_barrier(others)
            if self._failure_log.has_failures:
                self._send(self._catch_up())
            if pending := list(self._requests):
                await asyncio.wait(pending, timeout=_STORE_GRACE_SECONDS)
        finally:
            updates.close()
            self._failover.close()
            for task in filter(None, (following, others, self._early_exit, *self._requests)):
                task.cancel()
        failure = self._failure_log.first_failure(self._stopped.result() if self._stopped.done() else None)
        if failure is not None and self._failure_log.has_failures:
            self._output.say(f"the job failed: {failure.reason}")
        return failure.status if failure else 0

    def interrupt(self, number: int, failure: JobFailure) -> None:
        """End this host's ranks with the signal `number`."""
        if self._options.on_failure == "stop" and not self._has_failed:
            self._send(self._tell_other_hosts(failure))
        self._make_way()
        self._stop(failure)
        self._shutdown.now(number)

    def signal(self, number: int, *, children: bool) -> None:
        """Pass on a signal that does not end the job."""
        for process in self._live.values():
            if children:
                process.signal_group(number)
            else:
                os.kill(process.pid, number)

    @property
    def _has_failed(self) -> bool:
        return self._failure_log.has_failures or self._stopped.done()

    def _start(self, rank: int, restarts: int) -> None:
        """Start a process for `rank`, or else end the job."""
        worker = launcher.worker_name(self._id, rank, restarts)
        variables = self._context.variables(rank, worker, restarts, self._failover.address)
        try:
            process = RankProcess(rank, worker, self._options.command, variables, self._output)
            self._live[process.pid] = process
        except OSError as error:
            if not self._shutdown.signalled:
                self.interrupt(signal.SIGTERM, JobFailure(1, f"cannot start rank {rank}: {error}"))

    def _restart(self, rank: int) -> str:
        """Gives the name that the new process will have."""

        def start() -> None:
            self._restarting -= 1
            if not self._shutdown.begun:
                self._start(rank, restarts)
            self._reap()

        restarts = self._restarts[rank] = self._restarts[rank] + 1
        self._restarting += 1
        asyncio.get_running_loop().call_later(_RESTART_PAUSE_SECONDS, start)
        return launcher.worker_name(self._id, rank, restarts)

    def _reap(self) -> None:
        for pid, status in ended_children():
            if process := self._live.pop(pid, None):  # Any other is an orphan that we adopted.
                if not process.reaped(status):
                    self._live[process.pid] = process
                elif status != 0:
                    self._on_failure(process, status)
                elif self._early_exit is None and not self._context.assignment.late:
                    self._early_exit = asyncio.create_task(self._announce_early_exit(process.first_rank))
        if not self._live and not self._restarting:
            self._all_ended.set()
        self._end_stragglers()

    def _on_failure(self, process: RankProcess, status: int) -> None:
        options, rank, worker = self._options, process.rank, process.worker
        needed = not (self._shutdown.begun or self._failure_log.turned_away(worker))
        replace = (
            needed and options.on_failure == "respawn" and self._failure_log.restarts < options.max_restarts
        )
        store, token, detail = self._failover.store, self._context.token, describe(status)
        # A group that is still forming does not wait for a late host's ranks.
        spared = replace or self._context.assignment.late
        self._send(outside.announce_death(store, token, worker, process.first_rank, detail, replaced=spared))
        if self._shutdown.signalled:
            return
        failure = JobFailure(shell_status(status), f"rank {rank} {detail}")
        if options.on_failure == "stop" and not self._has_failed:
            self._send(self._tell_other_hosts(failure, worker))
            self._shutdown.after(options.grace)
        self._failure_log.failed(worker, failure)
        if replace:
            count = f"{self._failure_log.restarts + 1} of at most {options.max_restarts}"
            self._output.say(f"{failure.reason}; restarting it ({count})")
            self._failure_log.replaced(worker, self._restart(process.first_rank))
        elif needed and options.on_failure == "respawn":
            self._output.say(f"{failure.reason}; --max-restarts {options.max_restarts} allows no restart")
        elif self._live or options.on_failure != "stop":
            self._output.say(failure.reason)

    def _stop(self, failure: JobFailure) -> None:
        if not self._stopped.done():
            self._stopped.set_result(failure)
            if not self._shutdown.begun:
                self._output.say(failure.reason)

    def _end_stragglers(self) -> None:
        """A frozen rank that its group went on without must not keep the job from ending."""
        left_out = [self._failure_log.left_out(process.worker) for process in self._live.values()]
        if left_out and all(left_out) and not self._restarting:
            self._shutdown.after(self._options.grace)

    def _make_way(self) -> None:
        """This host is going, and if the job can go on without it, another may take its place."""
        if self._options.several_hosts and self._options.on_failure != "stop":
            self._send(self._context.hosts.vacate())
            self._send(self._failover.vacate())

    async def _announce_early_exit(self, rank: int) -> None:
        """Ranks may be waiting for this one to join. A job whose ranks end together never gets to say so."""
        await asyncio.sleep(1.0)
        await outside.announce_exit(self._context.store, rank)

    async def _on_update(self, update: launcher.RankUpdate) -> None:
        self._failover.note(update.folder, update.listing)
        self._hear("left_out", update.listing.config.left_out)
        for process in list(self._live.values()):
            if process.worker == update.worker:
                if self._options.on_failure == "continue" and self._failure_log.left_out(process.worker):
                    self._failure_log.rejoined(process.worker)
                    if not self._stopped.done():
                        self._shutdown.call_off()
                await process.renumber(update.rank)

    async def _follow_news(self, store: Store) -> None:
        """Until the store is lost."""
        with contextlib.suppress(StoreConnectionError):
            async for item in outside.news(store):
                self._hear(item.kind, item.workers)

    def _hear(self, kind: str, workers: tuple[str, ...]) -> None:
        if kind == "left_out" and self._options.on_failure == "respawn":
            for process in self._live.values():
                if process.worker in workers and not self._failure_log.left_out(process.worker):
                    self._output.say(f"the group went on without rank {process.rank}; killing it")
                    process.signal_group(signal.SIGKILL)
        self._failure_log.heard(kind, workers)
        if self._options.on_failure != "respawn":
            self._end_stragglers()
        if self._all_ended.is_set() and self._failure_log.first_failure() is None:
            self._all_overcome.set()

    async def _catch_up(self) -> None:
        for item in await outside.news_so_far(self._failover.store):
            self._failure_log.heard(item.kind, item.workers)

    async def _follow_other_hosts(self) -> None:
        if not self._options.several_hosts:
            return
        try:
            failure = await self._context.hosts.outcome()
        except StoreConnectionError:
            failure = JobFailure(1, f"lost the connection to host 0 at {self._context.address}")
            if self._options.on_failure != "stop":
                self._output.say(f"{failure.reason}; the ranks go on")
                self._failover.start()
                return
        if failure is not None:
            self._stop(failure)
            self._shutdown.after(self._options.grace)

    async def _pass_exit_barrier(self, others: asyncio.Task[None]) -> None:
        if self._options.on_failure == "stop" and self._has_failed:
            return
        self._make_way()
        self._send(self._context.hosts.finish())
        store = self._context.store
        # The other hosts' ranks need the store for as long as they run, so its host sets no limit.
        limit = asyncio.ensure_future(
            store.wait_until_alone() if store.hosting else asyncio.sleep(self._options.timeout)
        )
        events: list[asyncio.Future[Any]] = [others, limit, self._stopped]
        if self._options.on_failure != "stop" and not store.hosting:
            # Each host answers for its own ranks, so it waits only to hear that the group got over them.
            if self._failure_log.first_failure() is None:
                self._all_overcome.set()
            events.append(asyncio.ensure_future(self._all_overcome.wait()))
        await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        if not limit.cancel() and not (await asyncio.wait([others], timeout=_STORE_GRACE_SECONDS))[0]:
            if store.hosting and self._options.on_failure == "stop":
                self._stop(JobFailure(1, "another host vanished without saying how its ranks ended"))
            elif not store.hosting:
                self._output.say(f"other hosts are still running after {self._options.timeout:g} s; leaving")

    async def _tell_other_hosts(self, failure: JobFailure, worker: str | None = None) -> None:
        if not self._options.several_hosts:
            return
        if worker is not None:
            await self._catch_up()
            if self._failure_log.is_victim(worker):
                await asyncio.wait([self._stopped], timeout=_CULPRIT_SECONDS)
        hosts, failure = self._context.hosts, self._failure_log.first_failure() or failure
        await hosts.fail(JobFailure(failure.status, f"on host {hosts.node}, {failure.reason}"))

    def _send(self, request: Coroutine[Any, Any, None]) -> None:
        async def attempt() -> None:
            # A lost store is reported once, by `_follow_other_hosts`.
            with contextlib.suppress(StoreConnectionError, CommTimeoutError):
                await request

        self._requests.start(attempt())
