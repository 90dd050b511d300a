"""Opens the job's store, meets the other hosts there, and says what each rank's environment is."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiocomm._cli.launch.hosts import Hosts, Share
from aiocomm._cli.launch.plan import Plan
from aiocomm._control.venue import listening_host
from aiocomm._errors import RendezvousError
from aiocomm._net import Address, AddressInUseError, AddressNotLocalError, find_token
from aiocomm._store import PrefixStore, TCPStore

#: How long host 0 serves on, for the other hosts to read how the job ended.
_LINGER_SECONDS = 3.0


@dataclass(frozen=True)
class Meeting:
    """A job whose hosts have all arrived."""

    plan: Plan
    store: TCPStore
    address: Address
    hosts: Hosts
    share: Share
    token: str = field(repr=False)

    def variables(self, rank: int, worker: str, restarts: int) -> dict[str, str]:
        """The environment of the process `worker`, which is a replacement if `restarts` is not 0."""
        local_size = self.plan.local_size
        # Left alone, each rank's BLAS and OpenMP would start a thread for every core.
        threads = max(1, len(os.sched_getaffinity(0)) // local_size)
        defaults = {"PYTHONUNBUFFERED": 1} | ({"OMP_NUM_THREADS": threads} if local_size > 1 else {})
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TORCHELASTIC_", "PET_"))
        }
        ours = {
            "RANK": rank,
            "WORLD_SIZE": self.share.world_size,
            "LOCAL_RANK": rank - self.share.first_rank,
            "LOCAL_WORLD_SIZE": local_size,
            "GROUP_RANK": self.hosts.node,
            "GROUP_WORLD_SIZE": self.plan.hosts,
            "MASTER_ADDR": self.address.host,
            "MASTER_PORT": self.address.port,
            "AIOCOMM_RUN_ID": self.share.run_id,
            "AIOCOMM_PROCESS_ID": worker,
            "AIOCOMM_TOKEN": self.token,
        }
        if restarts:
            ours |= {"AIOCOMM_JOIN": 1, "AIOCOMM_RESTART_COUNT": restarts}
        return {name: str(value) for name, value in {**defaults, **inherited, **ours}.items()}


@contextlib.asynccontextmanager
async def meet(plan: Plan) -> AsyncIterator[Meeting]:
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
            hosts = Hosts(shared, node, plan.hosts)
            share = await hosts.deal(plan.local_size, plan.timeout)
            yield Meeting(plan, store, Address(plan.host, store.port), hosts, share, token)
        finally:
            if store.hosting and plan.hosts > 1:
                await store.wait_until_alone(_LINGER_SECONDS)


async def _open_store(plan: Plan, token: str) -> TCPStore:
    if not plan.node_rank:
        try:
            host = await listening_host(plan.host, token) if plan.hosts > 1 else plan.host
            return await TCPStore.serve(host, plan.port, token=token, timeout=plan.timeout)
        except (AddressInUseError, AddressNotLocalError):
            # With no --node-rank, whoever can bind the address leads.
            if plan.node_rank == 0:
                raise
    return await TCPStore.connect(plan.host, plan.port, token=token, timeout=plan.timeout)
