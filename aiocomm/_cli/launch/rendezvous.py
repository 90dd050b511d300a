"""How the launchers of a job's hosts meet in its store, assign ranks, and agree that the job is over.

A host claims a node rank and queues for the leader (host 0), which starts the job once enough have
come. One that finds the job started without it is late, and its ranks join the running group.
Starting and ending cost each host but the leader a few store calls, however many there are.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import math
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from aiocomm._diagnostics import name_ranks
from aiocomm._errors import CommTimeoutError, Error, RendezvousError
from aiocomm._net import Address, find_token
from aiocomm._net.tasks import TaskSet, within
from aiocomm._runtime import cpus
from aiocomm._store import PrefixStore, Store, StoreConnectionError, TCPStore, hosting


class HostRange(NamedTuple):
    """--nnodes: how many hosts start a job, and how many it may have."""

    least: int
    most: int

    @property
    def elastic(self) -> bool:
        return self.least < self.most

    def __str__(self) -> str:
        return f"{self.least}:{self.most}" if self.elastic else str(self.most)


@dataclass(frozen=True)
class LaunchOptions:
    """The options of one host's launcher, checked and with defaults filled in."""

    command: list[str]
    program: str
    local_size: int
    hosts: HostRange
    node_rank: int | None  # None: assigned by arrival
    host: str
    port: int  # 0: any free one
    job: str
    on_failure: Literal["stop", "continue", "respawn"]
    max_restarts: int
    grace: float
    shutdown_timeout: float
    timeout: float

    @property
    def several_hosts(self) -> bool:
        return self.hosts.most > 1


#: How long a job that could start waits for more hosts, and for word that it is running already.
_LAST_CALL_SECONDS = 2.0
#: How long a launcher has to answer before another may take its node rank.
_PING_SECONDS = 2.0
_BATCH = 256
_ABSENT = b"?"


class RankAssignment(msgspec.Struct, frozen=True):
    """One host's part of the job."""

    first_rank: int
    world_size: int
    host_count: int
    run_id: str
    #: The job had started without this host.
    late: bool = False


class JobFailure(msgspec.Struct):
    """Why a job ends, and the exit status for it."""

    status: int
    reason: str


class _HostRequest(msgspec.Struct, array_like=True):
    node: int
    nonce: str
    local_size: int
    hosts: HostRange


class _JobStarted(msgspec.Struct, frozen=True, tag=True, array_like=True):
    run_id: str
    hosts: HostRange
    host_count: int
    world_size: int


class _JobRefused(msgspec.Struct, tag=True, array_like=True):
    reason: str


_decode_request = msgspec.msgpack.Decoder(_HostRequest).decode
_decode_start = msgspec.msgpack.Decoder(_JobStarted | _JobRefused).decode
_decode_outcome = msgspec.msgpack.Decoder(JobFailure | None).decode
_encode = msgspec.msgpack.encode


class HostGroup:
    """This launcher's place, `node`, among those that share the store. Close it afterwards."""

    def __init__(self, store: Store, job: str, hosts: HostRange) -> None:
        self.node = -1
        self._store, self._job, self._hosts = PrefixStore(f"aiocomm-run/{job}", store), job, hosts
        self._nonce = secrets.token_hex(8)  # Tells apart the hosts that have had one node rank.
        self._started: _JobStarted | None = None
        self._replaces_silent_host = self._vacated = False
        self._tasks = TaskSet()

    def close(self) -> None:
        self._tasks.cancel()

    async def assign_ranks(
        self, node: int | None, local_size: int, timeout: float, *, leads: bool
    ) -> RankAssignment:
        """Wait for the job to start, and learn this host's ranks. After cancelling, it may never start."""
        self._tasks.start(self._answer_pings())
        await self._claim_node(0 if leads else node)
        request = _HostRequest(self.node, self._nonce, local_size, self._hosts)
        if leads:
            await self._lead(request, timeout)
        else:
            await self._store.queue_push("requests", _encode(request))
        # The leader's deadline comes first, as its error can say who is absent.
        started = _decode_start(await self._store.get("start", 2 * timeout))
        if isinstance(started, _JobRefused):
            raise RendezvousError(started.reason)
        if started.hosts != self._hosts:
            await self.vacate()
            raise RendezvousError(_dispute("the running job", started.hosts, "this host", self._hosts))
        self._started = started
        if (first := await self._peek(f"share/{started.run_id}/{self._nonce}")) != _ABSENT:
            return RankAssignment(int(first), started.world_size, started.host_count, started.run_id)
        if not self._replaces_silent_host:  # Otherwise it finishes in that host's name.
            await self._store.add("unfinished", 1)
        size = started.world_size + await self._store.add("late-ranks", local_size)
        count = max(started.host_count, self.node + 1)
        return RankAssignment(size - local_size, size, count, started.run_id, late=True)

    async def is_started(self, timeout: float) -> bool:
        """Whether this job is in the store within `timeout`. Cancelling ends only the wait."""
        return await self._appears("start", timeout)

    def in_store(self, store: Store) -> HostGroup:
        """The same host of the same job, in a store that has replaced the first."""
        twin = HostGroup(store, self._job, self._hosts)
        twin.node, twin._nonce, twin._started = self.node, self._nonce, self._started
        return twin

    async def enrol(self) -> bool:
        """Show the job as running with this host, unless the store has another. Cancelling is harmless."""
        if await self._store.compare_set("start", b"", _encode(self._started)) != _encode(self._started):
            return False
        self._tasks.start(self._answer_pings())
        await self._take(self.node)
        return True

    async def outlast_store(self) -> None:
        """Wait until the store is lost, and raise StoreConnectionError. Cancelling ends only the wait."""
        await self._store.wait(["never"], math.inf)

    async def vacate(self) -> None:
        """Free this host's node rank. If cancelled, the next host to want it waits for a ping to time out."""
        if not self._vacated:
            self._vacated = True
            key = f"node/{self.node}"
            if await self._store.compare_set(key, self._nonce, self._nonce) == self._nonce.encode():
                await self._store.delete_key(key)

    async def _claim_node(self, wanted: int | None) -> None:
        if wanted is not None:
            if await self._take(wanted) or await self._take_from_silent([wanted]):
                return
            # The same command, --node-rank and all, also adds a host to an elastic job.
            if not self._hosts.elastic:
                raise RendezvousError(f"another host has --node-rank {wanted} already: give each its own")
        running = await self._store.check(["start"])
        if not running:
            arrival = await self._store.add("arrivals", 1)
            if arrival < self._hosts.most and await self._take(arrival):
                return
        held = {int(key[5:]) for key in await self._store.list_keys() if key.startswith("node/")}
        for node in range(0 if running else 1, self._hosts.most):
            if node not in held and await self._take(node):
                return
        if not await self._take_from_silent(sorted(held)):
            raise RendezvousError(f"the job already has its {self._hosts.most} hosts: check --nnodes")

    async def _take(self, node: int, holder: bytes = b"") -> bool:
        taken = await self._store.compare_set(f"node/{node}", holder, self._nonce) == self._nonce.encode()
        if taken:
            self.node = node
        return taken

    async def _take_from_silent(self, nodes: list[int]) -> bool:
        """Take the first of `nodes` whose host has vanished."""
        holders = [await self._peek(f"node/{node}") for node in nodes]
        answers = await asyncio.gather(*map(self._answers, holders))
        for node, holder, answered in zip(nodes, holders, answers, strict=True):
            if await self._take(node):
                return True
            if not answered and await self._take(node, holder):
                self._replaces_silent_host = True
                return True
        return False

    async def _peek(self, key: str) -> bytes:
        """Unlike `get`, this does not wait for a key that is absent."""
        return await self._store.compare_set(key, _ABSENT, _ABSENT)

    async def _answers(self, holder: bytes) -> bool:
        reply = f"pong/{secrets.token_hex(8)}"
        await self._store.queue_push(b"ping/" + holder, reply)
        return await self._appears(reply, _PING_SECONDS)

    async def _appears(self, key: str, timeout: float) -> bool:
        with contextlib.suppress(CommTimeoutError):
            await self._store.wait([key], timeout)
            return True
        return False

    async def _answer_pings(self) -> None:
        with contextlib.suppress(StoreConnectionError, CommTimeoutError):
            while True:
                await self._store.set(
                    await self._store.queue_pop(f"ping/{self._nonce}", timeout=math.inf), ""
                )

    async def _lead(self, own: _HostRequest, timeout: float) -> None:
        """Start or refuse the job, unless its hosts say first that it has outlived an earlier host 0."""
        deciding = asyncio.ensure_future(self._decide(own, timeout))
        running = asyncio.ensure_future(self.is_started(math.inf))
        try:
            await asyncio.wait([deciding, running], return_when=asyncio.FIRST_COMPLETED)
            if deciding.done():
                await self._store.compare_set("start", b"", _encode(deciding.result()))
        finally:
            deciding.cancel()
            running.cancel()

    async def _decide(self, own: _HostRequest, timeout: float) -> _JobStarted | _JobRefused:
        present, hosts, requests = {own.node: own}, self._hosts, self._requests()
        for wanted, seconds in (hosts.least, timeout), (hosts.most, _LAST_CALL_SECONDS):
            with contextlib.suppress(TimeoutError):
                async with within(seconds):
                    while len(present) < wanted:
                        request = await anext(requests)
                        if request.hosts != hosts:
                            return _JobRefused(
                                _dispute("host 0", hosts, f"host {request.node}", request.hosts)
                            )
                        present[request.node] = request
            if len(present) < hosts.least:
                absent = f"node {name_ranks([node for node in range(hosts.least) if node not in present])}"
                whom = f"{hosts.least} hosts, and {len(present)} came" if hosts.elastic else absent
                advice = await hosting.why_unreachable(self._store.store)
                return _JobRefused(f"waited {timeout:g} s for {whom}: start a launcher on each host.{advice}")
        ordered, run_id = [present[node] for node in sorted(present)], secrets.token_hex(8)
        *firsts, world_size = itertools.accumulate((each.local_size for each in ordered), initial=0)
        await self._store.multi_set([f"share/{run_id}/{each.nonce}" for each in ordered], map(str, firsts))
        await self._store.add("unfinished", len(ordered))
        return _JobStarted(run_id, hosts, max(present) + 1, world_size)

    async def _requests(self) -> AsyncIterator[_HostRequest]:
        """Those that are waiting are taken together, which saves two round trips for each."""
        pop = functools.partial(self._store.queue_pop, "requests", timeout=math.inf)
        while True:
            yield _decode_request(await pop())
            waiting = range(min(await self._store.queue_len("requests"), _BATCH))
            for data in await asyncio.gather(*(pop(block=False) for _ in waiting)):
                yield _decode_request(data)

    async def outcome(self) -> JobFailure | None:
        """Wait until a host fails, or all have finished. Cancelling stops only the wait."""
        outcome: JobFailure | None = _decode_outcome(await self._store.get("outcome", math.inf))
        return outcome

    async def fail(self, failure: JobFailure) -> None:
        """End the job on every host, unless another failure has. After cancelling, it may have ended."""
        await self._store.compare_set("outcome", b"", _encode(failure))

    async def finish(self) -> None:
        """Arrive at the exit barrier. After cancelling, this host may or may not have been counted."""
        if await self._store.add("unfinished", -1) <= 0:
            await self._store.compare_set("outcome", b"", _encode(None))


def _dispute(one: str, its_hosts: HostRange, other: str, other_hosts: HostRange) -> str:
    return f"{one} has --nnodes {its_hosts} but {other} has {other_hosts}: give all the same"


#: How long host 0 serves on, for the other hosts to read how the job ended.
_LINGER_SECONDS = 3.0


@dataclass(frozen=True)
class JobContext:
    """A job that has started, as one of its hosts sees it."""

    options: LaunchOptions
    store: TCPStore
    address: Address
    hosts: HostGroup
    assignment: RankAssignment
    token: str = field(repr=False)

    def variables(self, rank: int, worker: str, restarts: int, store: Address) -> dict[str, str]:
        """The environment of the process `worker`, which is a replacement if `restarts` is not 0."""
        local_size = self.options.local_size
        # Left alone, each rank's BLAS and OpenMP would start a thread for every core.
        threads = max(1, cpus.usable_cores() // local_size)
        limited = local_size > 1 or threads < len(os.sched_getaffinity(0))
        defaults = {"PYTHONUNBUFFERED": 1} | ({"OMP_NUM_THREADS": threads} if limited else {})
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TORCHELASTIC_", "PET_"))
        }
        ours = {
            "RANK": rank,
            "WORLD_SIZE": self.assignment.world_size,
            "LOCAL_RANK": rank - self.assignment.first_rank,
            "LOCAL_WORLD_SIZE": local_size,
            "GROUP_RANK": self.hosts.node,
            "GROUP_WORLD_SIZE": self.assignment.host_count,
            "MASTER_ADDR": store.host,
            "MASTER_PORT": store.port,
            "AIOCOMM_LAUNCHER": store.url,
            "AIOCOMM_RUN_ID": self.assignment.run_id,
            "AIOCOMM_PROCESS_ID": worker,
            "AIOCOMM_TOKEN": self.token,
        }
        if self.assignment.late:
            ours |= {"AIOCOMM_JOIN": 1, "AIOCOMM_LATE_HOST": 1}
        if restarts:
            ours |= {"AIOCOMM_JOIN": 1, "AIOCOMM_RESTART_COUNT": restarts}
        return {name: str(value) for name, value in {**defaults, **inherited, **ours}.items()}


@contextlib.asynccontextmanager
async def meet(options: LaunchOptions) -> AsyncIterator[JobContext]:
    """Hold the store open, from when the job has started. Cancelling closes it."""
    token = find_token(None) or ("" if options.several_hosts else secrets.token_hex(16))
    async with await _open_first_store(options, token) as store:
        linger = store.hosting and options.several_hosts
        with contextlib.closing(HostGroup(store, options.job, options.hosts)) as hosts:
            try:
                assignment = await hosts.assign_ranks(
                    options.node_rank, options.local_size, options.timeout, leads=store.hosting
                )
                yield JobContext(
                    options, store, await hosting.address_from_here(store), hosts, assignment, token
                )
                # Hosts that go on without this one have nothing to read, and a replacement needs the port.
                linger &= options.on_failure == "stop"
            finally:
                if linger:
                    await store.wait_until_alone(_LINGER_SECONDS)


async def _open_first_store(options: LaunchOptions, token: str) -> TCPStore:
    address = Address(options.host, options.port)
    if options.node_rank:
        return await TCPStore.connect(*address, token=token, timeout=options.timeout)
    if options.node_rank is None or options.hosts.elastic:
        # With no --node-rank, whoever has the address leads.
        return await open_store(options, address, token, designated=options.node_rank == 0)
    # This may be the replacement for a host 0 whose job is now served by others.
    if options.several_hosts:
        with contextlib.suppress(Error), contextlib.ExitStack() as undo:
            store = await TCPStore.connect(*address, token=token, timeout=_PING_SECONDS, retry=False)
            undo.callback(store.close_now)
            if await HostGroup(store, options.job, options.hosts).is_started(_LAST_CALL_SECONDS):
                store.timeout = options.timeout
                undo.pop_all()
                return store
    store = await hosting.serve_at(address, token, one_host=not options.several_hosts)
    store.timeout = options.timeout
    return store


async def open_store(options: LaunchOptions, address: Address, token: str, *, designated: bool) -> TCPStore:
    """Serve the store if it falls to this host, or else connect. Cancelling leaves nothing open."""
    store = await hosting.serve_or_connect(
        address, token, options.timeout, designated=designated, one_host=not options.several_hosts
    )
    store.timeout = options.timeout
    return store
