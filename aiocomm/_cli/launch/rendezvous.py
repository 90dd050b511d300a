"""How the launchers of a job's hosts meet in its store, assign ranks, and agree that the job is over.

Assigning costs a host one write and one read, and the leader (host 0) one bulk read and one bulk
write. The exit barrier costs a host one add, one wait, and at most one set.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from aiocomm._control.store_manager import listening_host
from aiocomm._diagnostics import name_ranks
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._net import Address, AddressInUseError, AddressNotLocalError, find_token
from aiocomm._runtime import cpus
from aiocomm._store import PrefixStore, Store, TCPStore


@dataclass(frozen=True)
class LaunchOptions:
    """The options of one host's launcher, checked and with defaults filled in."""

    command: list[str]
    program: str
    local_size: int
    hosts: int
    node_rank: int | None  # None: assigned by arrival
    host: str
    port: int  # 0: any free one
    job: str
    on_failure: Literal["stop", "continue", "respawn"]
    max_restarts: int
    grace: float
    shutdown_timeout: float
    timeout: float


_LOOK_SECONDS = 1.0


class RankAssignment(msgspec.Struct, tag=True, array_like=True):
    """One host's part of the job."""

    first_rank: int
    world_size: int
    run_id: str


class JobFailure(msgspec.Struct):
    """Why a job ends, and the exit status for it."""

    status: int
    reason: str


class _HostRejected(msgspec.Struct, tag=True, array_like=True):
    reason: str


class _HostRequest(msgspec.Struct, array_like=True):
    local_size: int
    nonce: str  # Tells two hosts with the same node rank apart.


_decode_offer = msgspec.msgpack.Decoder(_HostRequest).decode
_decode_answer = msgspec.msgpack.Decoder(RankAssignment | _HostRejected).decode
_decode_outcome = msgspec.msgpack.Decoder(JobFailure | None).decode
_encode = msgspec.msgpack.encode


class HostGroup:
    """This launcher's place, `node`, among the `count` that share `store`."""

    def __init__(self, store: Store, node: int, count: int) -> None:
        self._store, self.node, self._count = store, node, count

    async def assign_ranks(self, local_size: int, timeout: float) -> RankAssignment:
        """Wait for every host, and learn this one's ranks. After cancelling, the job cannot start."""
        if self.node == 0:
            return await self._lead(local_size, timeout)
        offer = _encode(_HostRequest(local_size, secrets.token_hex(8)))
        if await self._store.compare_set(f"offer/{self._count}/{self.node}", b"", offer) != offer:
            raise RendezvousError(f"another host has --node-rank {self.node} already: give each its own")
        # The leader's deadline comes first, as its error can say who is absent.
        answer: RankAssignment | _HostRejected = _decode_answer(
            await self._store.get(f"share/{self.node}", 2 * timeout)
        )
        if isinstance(answer, _HostRejected):
            raise RendezvousError(answer.reason)
        return answer

    async def _lead(self, local_size: int, timeout: float) -> RankAssignment:
        nodes = range(1, self._count)
        reading = asyncio.ensure_future(
            self._store.multi_get([f"offer/{self._count}/{node}" for node in nodes], timeout)
        )
        try:
            while not (await asyncio.wait([reading], timeout=_LOOK_SECONDS))[0]:
                await self._refuse_dispute()
            sizes = [local_size, *(_decode_offer(offer).local_size for offer in reading.result())]
        except CommTimeoutError:
            present = await self._present()
            absent = name_ranks([node for node in nodes if node not in present])
            reason = f"waited {timeout:g} s for node {absent}: start a launcher on each host"
            raise await self._refuse(present, reason) from None
        finally:
            reading.cancel()
        *firsts, world_size = itertools.accumulate(sizes, initial=0)
        run_id = secrets.token_hex(8)
        own, *others = (RankAssignment(first, world_size, run_id) for first in firsts)
        await self._store.multi_set([f"share/{node}" for node in nodes], list(map(_encode, others)))
        return own

    async def _present(self) -> dict[int, int]:
        """The number of hosts that each one expects, by node rank."""
        words = (key.split("/") for key in await self._store.list_keys() if key.startswith("offer/"))
        return {int(node): int(count) for _, count, node in words}

    async def _refuse_dispute(self) -> None:
        present = await self._present()
        for node, count in present.items():
            if count != self._count:
                reason = f"host 0 has --nnodes {self._count} but host {node} has {count}: give all the same"
                raise await self._refuse(present, reason)

    async def _refuse(self, present: dict[int, int], reason: str) -> RendezvousError:
        refusal = _encode(_HostRejected(reason))
        await self._store.multi_set([f"share/{node}" for node in present], [refusal] * len(present))
        return RendezvousError(reason)

    async def outcome(self) -> JobFailure | None:
        """Wait until a host fails, or all have finished. Cancelling stops only the wait."""
        outcome: JobFailure | None = _decode_outcome(await self._store.get("outcome", float("inf")))
        return outcome

    async def fail(self, failure: JobFailure) -> None:
        """End the job on every host, unless another failure has. After cancelling, it may have ended."""
        await self._store.compare_set("outcome", b"", _encode(failure))

    async def finish(self) -> None:
        """Arrive at the exit barrier. After cancelling, this host may or may not have been counted."""
        if await self._store.add("finished", 1) == self._count:
            await self._store.compare_set("outcome", b"", _encode(None))


#: How long host 0 serves on, for the other hosts to read how the job ended.
_LINGER_SECONDS = 3.0


@dataclass(frozen=True)
class JobContext:
    """A job whose hosts have all arrived."""

    plan: LaunchOptions
    store: TCPStore
    address: Address
    hosts: HostGroup
    assignment: RankAssignment
    token: str = field(repr=False)

    def variables(self, rank: int, worker: str, restarts: int) -> dict[str, str]:
        """The environment of the process `worker`, which is a replacement if `restarts` is not 0."""
        local_size = self.plan.local_size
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
            "GROUP_WORLD_SIZE": self.plan.hosts,
            "MASTER_ADDR": self.address.host,
            "MASTER_PORT": self.address.port,
            "AIOCOMM_LAUNCHER": self.address.url,
            "AIOCOMM_RUN_ID": self.assignment.run_id,
            "AIOCOMM_PROCESS_ID": worker,
            "AIOCOMM_TOKEN": self.token,
        }
        if restarts:
            ours |= {"AIOCOMM_JOIN": 1, "AIOCOMM_RESTART_COUNT": restarts}
        return {name: str(value) for name, value in {**defaults, **inherited, **ours}.items()}


@contextlib.asynccontextmanager
async def meet(plan: LaunchOptions) -> AsyncIterator[JobContext]:
    """Hold the store open, from when every host has arrived. Cancelling closes it."""
    token = find_token(None) or (secrets.token_hex(16) if plan.hosts == 1 else "")
    async with await _open_store(plan, token) as store:
        try:
            shared = PrefixStore(f"aiocomm-run/{plan.job}", store)
            node = plan.node_rank
            if node is None:
                node = 0 if store.hosting else await shared.add("arrivals", 1)
            if node >= plan.hosts:
                raise RendezvousError(f"the job already has its {plan.hosts} hosts: check --nnodes")
            hosts = HostGroup(shared, node, plan.hosts)
            assignment = await hosts.assign_ranks(plan.local_size, plan.timeout)
            yield JobContext(plan, store, Address(plan.host, store.port), hosts, assignment, token)
        finally:
            if store.hosting and plan.hosts > 1:
                await store.wait_until_alone(_LINGER_SECONDS)


async def _open_store(plan: LaunchOptions, token: str) -> TCPStore:
    if not plan.node_rank:
        try:
            host = await listening_host(plan.host, token) if plan.hosts > 1 else plan.host
            return await TCPStore.serve(host, plan.port, token=token, timeout=plan.timeout)
        except (AddressInUseError, AddressNotLocalError):
            # With no --node-rank, whoever can bind the address leads.
            if plan.node_rank == 0:
                raise
    return await TCPStore.connect(plan.host, plan.port, token=token, timeout=plan.timeout)
