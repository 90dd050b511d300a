"""Who sends which bytes to whom: what each operation means, whatever then carries it out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

from aiocomm.backends.protocol import Primitive

#: By rank, a range of bytes.
Blocks: TypeAlias = Mapping[int, range]


class Routes(NamedTuple):
    """One rank's part. A block that it keeps is listed on both sides, under its own rank."""

    #: The bytes of the source that go to each rank.
    sends: Blocks
    #: Where in the target each rank's bytes belong. A reduction combines all in one place.
    receives: Blocks


def blocks_of(sizes: Sequence[int]) -> Blocks:
    """One block for each rank, end to end."""
    return {rank: range(*ends) for rank, ends in enumerate(pairwise(accumulate(sizes, initial=0)))}


def route(
    kind: Primitive,
    rank: int,
    size: int,
    peer: int,
    source_bytes: int,
    target_bytes: int,
    send_bytes: Sequence[int] = (),
    recv_bytes: Sequence[int] = (),
) -> Routes:
    """The routes of `rank`, one of `size`. The other arguments describe its `Operation`."""
    source, target = range(source_bytes), range(target_bytes)
    everyone, is_root = range(size), rank == peer
    match kind:
        case "allreduce":
            return Routes(dict.fromkeys(everyone, source), dict.fromkeys(everyone, target))
        case "reduce":
            return Routes({peer: source}, dict.fromkeys(everyone, target) if is_root else {})
        case "broadcast" if is_root:
            return Routes({other: source for other in everyone if other != rank}, {})
        case "allgather":
            return Routes(dict.fromkeys(everyone, source), blocks_of(recv_bytes))
        case "gather":
            return Routes({peer: source}, blocks_of(recv_bytes) if is_root else {})
        case "scatter":
            return Routes(blocks_of(send_bytes) if is_root else {}, {peer: target})
        case "reduce_scatter":
            return Routes(blocks_of(send_bytes), dict.fromkeys(everyone, target))
        case "alltoall":
            return Routes(blocks_of(send_bytes), blocks_of(recv_bytes))
        case "send":
            return Routes({peer: source}, {})
        case "recv" | "broadcast":
            return Routes({}, {peer: target})
