"""Chooses the algorithm for a collective on the host."""

from __future__ import annotations

from aiocomm._arrays import bytes_of, kernel_for
from aiocomm._engine.algorithms import movement, reductions
from aiocomm._engine.lane import Algorithm, Ends
from aiocomm.backends.protocol import Operation


def algorithm_for(operation: Operation, rank: int, size: int) -> tuple[Algorithm, Operation | Ends]:
    """This rank's algorithm, and what it works on. It holds no array, so it can serve later calls too."""
    kind, root = operation.kind, operation.peer
    if kind in ("allreduce", "reduce"):
        return reductions.allreduce, operation
    source, target = ends = bytes_of(operation.sources), bytes_of(operation.targets)
    match kind:
        case "broadcast":
            return movement.broadcast(rank, size, root, (source if rank == root else target).nbytes), ends
        case "allgather":
            return movement.allgather(rank, operation.recv_bytes), ends
        case "alltoall":
            return movement.alltoall(rank, operation.send_bytes, operation.recv_bytes), ends
        case "gather":
            return movement.gather(rank, root, operation.recv_bytes), ends
        case "scatter":
            return movement.scatter(rank, root, operation.send_bytes), ends
    dtype = operation.sources[0].dtype
    kernel = kernel_for(dtype, operation.reduction, size)
    return reductions.reduce_scatter(rank, tuple(operation.send_bytes), dtype, kernel), ends
