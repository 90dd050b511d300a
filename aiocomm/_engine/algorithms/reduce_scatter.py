"""reduce_scatter: each rank ends with the total of one block."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiocomm._arrays import Bytes, DType, Kernel
from aiocomm._engine.algorithms import butterfly
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import PIECE, Array
from aiocomm.backends.routing import Blocks


def ring(rank: int, topology: Topology, blocks: Blocks, dtype: DType, kernel: Kernel) -> Algorithm:
    """Piece by piece, each rank adds its part and passes it on: p-1 steps and n(p-1)/p bytes.

    A barrier comes first, unless the ring is the butterfly's one step.
    """
    size, storage, wide = topology.size, dtype.storage, kernel.dtype
    combine, widen, finalize = kernel.combine, kernel.widen, kernel.finalize
    to, origin = topology.along_ring(rank, 1), topology.along_ring(rank, -1)
    # In the order in which they pass this rank, which ends with its own.
    first, *later = [blocks[topology.along_ring(rank, -distance)] for distance in range(1, size + 1)]
    step = PIECE * dtype.itemsize // wide.itemsize
    offsets = range(0, max(map(len, blocks.values())) or 1, step)

    def part_of(lane: Lane, source: Bytes, block: range, offset: int) -> Array:
        lo, end = block.start + offset, block.stop
        part = source[lo : lo + step if lo + step < end else end].view(storage)
        if widen is None:
            return part
        widened = lane.scratch(1, len(part), wide)
        widen(part, widened)
        return widened

    def run(lane: Lane, ends: Ends) -> Program:
        source, target = ends
        in_place = widen is None and type(target) is np.ndarray
        if size > 2:
            yield from butterfly.barrier(lane)
        if size > 1:
            sender, receiver = lane.sender(to), lane.receiver(origin)
        for offset in offsets:
            if offset:
                yield None
            total, remaining = part_of(lane, source, first, offset), len(later)
            for block in later:
                while not sender.put_by_reference(total, lane.match_bits):
                    yield (sender,)
                mine, remaining = part_of(lane, source, block, offset), remaining - 1
                if in_place and not remaining:
                    total = target[offset : offset + mine.nbytes].view(wide)
                else:
                    total = lane.scratch(0, len(mine), wide)
                while (payload := receiver.take()) is None:
                    yield (receiver,)
                combine(payload.view(wide), mine, total)
                receiver.release()
                if remaining:
                    yield None
            if finalize is not None and later:
                finalize(total)
            if not (in_place and later) and len(total):
                store(lane, total, target, offset, storage, kernel)

    return run


def store(lane: Lane, total: Array, target: Bytes, lo: int, storage: np.dtype[Any], kernel: Kernel) -> None:
    """Write a piece of a total to `target` from byte `lo` on, in the type that it is stored in."""
    if kernel.narrow is not None:
        narrow = lane.scratch(1, len(total), storage)
        kernel.narrow(total, narrow)
        total = narrow
    target[lo : lo + total.nbytes] = total.view(np.uint8)
