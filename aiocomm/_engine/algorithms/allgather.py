"""allgather, in groups too large or too far apart for every rank to send to every other."""

from __future__ import annotations

from aiocomm._engine.algorithms.transfer import copy, in_turn, merge, transfer
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.topology import Topology
from aiocomm.backends.routing import Blocks


def doubling(rank: int, blocks: Blocks, nbytes: int) -> Algorithm:
    """On the butterfly: log p steps and n log p bytes."""
    return merge(range(len(blocks[rank])), blocks[rank].start, nbytes, fills=True)


def ring(rank: int, topology: Topology, blocks: Blocks) -> Algorithm:
    """Each rank passes on the block that it last got: p-1 steps after a barrier, and n(p-1)/p bytes."""
    along = topology.along_ring

    def circulate(lane: Lane, ends: Ends) -> Program:
        for step in range(topology.size - 1):
            passed, wanted = blocks[along(rank, -step)], blocks[along(rank, -step - 1)]
            yield None
            yield from transfer(along(rank, 1), passed, along(rank, -1), wanted)(lane, (ends[1], ends[1]))

    return in_turn([copy(range(len(blocks[rank])), blocks[rank].start), circulate])
