"""How the launchers of a job's hosts deal out ranks, and agree that the job is over.

Dealing costs a host one write and one read, and the leader (host 0) one bulk read and one bulk
write. The exit barrier costs a host one add, one wait, and at most one set.
"""

from __future__ import annotations

import asyncio
import itertools
import secrets

import msgspec

from aiocomm._diagnostics import name_ranks
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._store import Store

_LOOK_SECONDS = 1.0


class Share(msgspec.Struct, tag=True, array_like=True):
    """One host's part of the job."""

    first_rank: int
    world_size: int
    run_id: str


class Failure(msgspec.Struct):
    """Why a job ends, and the exit status for it."""

    status: int
    reason: str


class _Refusal(msgspec.Struct, tag=True, array_like=True):
    reason: str


class _Offer(msgspec.Struct, array_like=True):
    local_size: int
    nonce: str  # Tells two hosts with the same node rank apart.


_decode_offer = msgspec.msgpack.Decoder(_Offer).decode
_decode_answer = msgspec.msgpack.Decoder(Share | _Refusal).decode
_decode_outcome = msgspec.msgpack.Decoder(Failure | None).decode
_encode = msgspec.msgpack.encode


class Hosts:
    """This launcher's place, `node`, among the `count` that share `store`."""

    def __init__(self, store: Store, node: int, count: int) -> None:
        self._store, self.node, self._count = store, node, count

    async def deal(self, local_size: int, timeout: float) -> Share:
        """Wait for every host, and learn this one's ranks. After cancelling, the job cannot start."""
        if self.node == 0:
            return await self._lead(local_size, timeout)
        offer = _encode(_Offer(local_size, secrets.token_hex(8)))
        if await self._store.compare_set(f"offer/{self._count}/{self.node}", b"", offer) != offer:
            raise RendezvousError(f"another host has --node-rank {self.node} already: give each its own")
        # The leader's deadline comes first, as its error can say who is absent.
        answer: Share | _Refusal = _decode_answer(await self._store.get(f"share/{self.node}", 2 * timeout))
        if isinstance(answer, _Refusal):
            raise RendezvousError(answer.reason)
        return answer

    async def _lead(self, local_size: int, timeout: float) -> Share:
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
        own, *others = (Share(first, world_size, run_id) for first in firsts)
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
        refusal = _encode(_Refusal(reason))
        await self._store.multi_set([f"share/{node}" for node in present], [refusal] * len(present))
        return RendezvousError(reason)

    async def outcome(self) -> Failure | None:
        """Wait until a host fails, or all have finished. Cancelling stops only the wait."""
        outcome: Failure | None = _decode_outcome(await self._store.get("outcome", float("inf")))
        return outcome

    async def fail(self, failure: Failure) -> None:
        """End the job on every host, unless another failure has. After cancelling, it may have ended."""
        await self._store.compare_set("outcome", b"", _encode(failure))

    async def finish(self) -> None:
        """Arrive at the exit barrier. After cancelling, this host may or may not have been counted."""
        if await self._store.add("finished", 1) == self._count:
            await self._store.compare_set("outcome", b"", _encode(None))
