"""Chooses the algorithm for a collective on the host. Every rank makes the same choice.

An algorithm holds no array, so it serves every later call of the same sizes, in any group.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from aiocomm._arrays import Compression, DType, Kernel, ReduceOp, Stream, bytes_of, codec_for, kernel_for
from aiocomm._engine.algorithms import allgather, allreduce, alltoall, broadcast, move_across, reduce_scatter
from aiocomm._engine.algorithms.reduce_across import Operand, Reduction, Schedule
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import PIECE, Array
from aiocomm.backends.protocol import Operation, Primitive
from aiocomm.backends.routing import blocks_of, route

# The thresholds. Within a host a step costs about as much as moving some tens of KiB.

#: Up to this many ranks on one host each talk to all the others.
ALL_PAIRS_RANKS = 4
#: Up to this many bytes in all, broadcast and allgather use recursive doubling.
DOUBLING_MOVES = 16 << 10
#: Up to this many bytes, allreduce uses recursive doubling.
DOUBLING_REDUCES = 32 << 10
#: The same for two ranks and a bare ufunc, where computing every element twice is cheap.
DOUBLING_REDUCES_CHEAPLY = PIECE
#: From this many bytes for each rank, allreduce uses a ring where halving would move more bytes.
RING_BLOCK = 64 << 10
#: From this many bytes for each rank, a broadcast goes along a chain instead of down a tree.
CHAIN_BLOCK = PIECE
#: How much is reduced at a time: for each rank among all pairs, which stays in cache, and otherwise in
#: all, which spreads each step's latency.
ALL_PAIRS_BLOCK = PIECE
SEGMENT = 2 << 20

# The algorithms of `across` cost a frame and a connection for each host.

#: Up to this many hosts use them, and the second number of them from `ACROSS_BLOCK` bytes for each.
ACROSS_HOSTS, ACROSS_HOSTS_IF_LARGE = 32, 256
ACROSS_BLOCK = 32 << 10
#: From this many bytes for each host they use a ring, unless that would round more than once.
RING_ACROSS_BLOCK = 512 << 10
#: Up to this many bytes, allreduce uses recursive doubling there too.
DOUBLING_ACROSS = 4 << 10
#: The same for two ranks, where doubling sends no more bytes and saves a step.
DOUBLING_ACROSS_A_PAIR = PIECE

_CACHED = 1024


def algorithm_for(
    operation: Operation, rank: int, size: int, compress: Compression | None = None
) -> tuple[Algorithm, Operation | Ends]:
    """This rank's algorithm, and what it works on."""
    kind = operation.kind
    if kind in ("allreduce", "reduce"):
        return partial(_reduce_any, compress), operation
    source, target = ends = bytes_of(operation.sources), bytes_of(operation.targets)
    send_bytes = tuple(operation.send_bytes)
    if operation.reduction is not None:
        return _reduce_scatter(send_bytes, operation.sources[0].dtype, operation.reduction, compress), ends
    sizes = source.nbytes, target.nbytes, send_bytes, tuple(operation.recv_bytes)
    return _move(kind, rank, size, operation.peer, *sizes), ends


@lru_cache(maxsize=_CACHED)
def allreduce_of(
    size: int, dtype: DType, op: ReduceOp, shape: tuple[int, ...], compress: Compression | None = None
) -> Algorithm:
    """How `size` ranks reduce a contiguous array of this shape in place, if their kernel does not widen."""
    kernel, nbytes = kernel_for(dtype, op, size), math.prod(shape) * dtype.itemsize
    if nbytes <= DOUBLING_ACROSS and kernel.reproducible:
        return allreduce.doubling(kernel, shape)

    def choose(rank: int, topology: Topology) -> Algorithm:
        if not _reduces_across(topology, "allreduce", nbytes, compress):
            return _allreduce_array(rank, topology, kernel, shape)
        schedule = _schedule(rank, topology, "allreduce", 0, nbytes, [dtype], op, compress)
        operand = _operands(dtype, op, size, compress)

        def run(lane: Any, data: Array) -> Program:
            stream = Stream(nbytes, dtype.itemsize, np.frombuffer(data, np.uint8))
            return schedule.run(lane, [operand(stream, stream)])

        return run

    return _by_topology(choose)


def allgather_of(rank: int, sizes: Sequence[int]) -> Algorithm:
    """An allgather of so many bytes from each rank."""
    return _move("allgather", rank, len(sizes), 0, sizes[rank], sum(sizes), (), tuple(sizes))


def uneven_alltoall(given: Sequence[int], wanted: Sequence[int], algorithm: Algorithm | None) -> Algorithm:
    """`algorithm`, after a check that the rows `given` to each rank are those that it `wanted`."""
    assert algorithm is not None
    size = len(given)
    counts = (8,) * size

    def swap_counts(lane: Lane, ends: Ends) -> Program:
        return _move("alltoall", lane.rank, size, 0, 8 * size, 8 * size, counts, counts)(lane, ends)

    return alltoall.after_comparing(given, wanted, swap_counts, algorithm)


def _reduce_any(compress: Compression | None, lane: Any, operation: Operation) -> Program:
    rank, topology, op = lane.rank, lane.topology, operation.reduction
    assert op is not None and operation.kind in ("allreduce", "reduce")
    nbytes = 0 if len(topology.hosts) == 1 else sum(view.nbytes for view in operation.sources)
    streams = allreduce.streams_of(operation)
    if _reduces_across(topology, operation.kind, nbytes, compress):
        operands = (
            _operands(dtype, op, lane.size, compress)(source, target) for dtype, source, target in streams
        )
        dtypes = {view.dtype for view in operation.sources}
        schedule = _schedule(rank, topology, operation.kind, operation.peer, nbytes, dtypes, op, compress)
        return schedule.run(lane, operands)
    choose = partial(_allreduce_array, rank, topology)
    return allreduce.of_any_arrays(_segment_bytes(topology), choose, lane, op, streams)


def _operands(
    dtype: DType, op: ReduceOp, size: int, compress: Compression | None
) -> Callable[[Stream, Stream | None], Operand]:
    codec = codec_for(compress, dtype)
    return partial(Operand, dtype, kernel_for(dtype, op, size, codec is not None), codec)


_cached_schedule = lru_cache(maxsize=64)(Schedule)


def _schedule(
    rank: int,
    topology: Topology,
    kind: Reduction,
    root: int,
    nbytes: int,
    dtypes: Iterable[DType],
    op: ReduceOp,
    compress: Compression | None,
) -> Schedule:
    """The order of additions decides the bits, so this choice cannot depend on anything measured."""
    ring = compress is None and _fills_a_ring(topology, nbytes)
    # The root's results would queue behind inputs, on its links to other leaders of its host.
    ring = ring and (kind != "reduce" or topology.leaders == 1)
    ring = ring and all(kernel_for(dtype, op, topology.size).widen is None for dtype in dtypes)
    return _cached_schedule(rank, topology, kind, root, ring)


def _fills_a_ring(topology: Topology, nbytes: int) -> bool:
    return len(topology.hosts) > 2 and nbytes >= len(topology.hosts) * RING_ACROSS_BLOCK


@lru_cache(maxsize=_CACHED)
def _allreduce_array(rank: int, topology: Topology, kernel: Kernel, shape: tuple[int, ...]) -> Algorithm:
    count = math.prod(shape)
    if _doubles(topology.size, kernel, count):
        return allreduce.doubling(kernel, shape)
    step = _segment_bytes(topology) // kernel.dtype.itemsize
    last = _allreduce_segment(rank, topology, kernel, count % step or min(count, step))
    if count <= step and len(shape) == 1:
        return last
    return allreduce.in_segments(step, _allreduce_segment(rank, topology, kernel, step), last)


def _allreduce_segment(rank: int, topology: Topology, kernel: Kernel, count: int) -> Algorithm:
    size = topology.size
    if _doubles(size, kernel, count):
        return allreduce.doubling(kernel, (count,))
    if _talks_to_all(topology):
        return allreduce.all_pairs(rank, size, kernel, count)
    # Halving moves up to twice the bytes where p is no power of two. A ring cannot reduce hosts first.
    large = count * kernel.dtype.itemsize >= size * RING_BLOCK
    if size & size - 1 and large and len(topology.hosts) in (1, size):
        return allreduce.ring(rank, topology, kernel)
    return allreduce.halving(kernel)


@lru_cache(maxsize=_CACHED)
def _reduce_scatter(
    send_bytes: tuple[int, ...], dtype: DType, op: ReduceOp, compress: Compression | None
) -> Algorithm:
    blocks, size = blocks_of(send_bytes), len(send_bytes)
    kernel = kernel_for(dtype, op, size)

    def choose(rank: int, topology: Topology) -> Algorithm:
        if not _goes_across(topology, sum(send_bytes)):
            return reduce_scatter.ring(rank, topology, blocks, dtype, kernel)
        schedule = _schedule(rank, topology, "reduce_scatter", 0, sum(send_bytes), [dtype], op, compress)
        operand = _operands(dtype, op, size, compress)

        def run(lane: Any, ends: Ends) -> Program:
            source, target = (
                each if isinstance(each, Stream) else Stream(each.nbytes, dtype.itemsize, each)
                for each in ends
            )
            return schedule.run(lane, [operand(source, target)], blocks)

        return run

    return _by_topology(choose)


@lru_cache(maxsize=_CACHED)
def _move(
    kind: Primitive,
    rank: int,
    size: int,
    root: int,
    source_bytes: int,
    target_bytes: int,
    send_bytes: tuple[int, ...],
    recv_bytes: tuple[int, ...],
) -> Algorithm:
    routes = partial(route, kind, rank, size, root, source_bytes, target_bytes, send_bytes, recv_bytes)
    nbytes = source_bytes if kind == "broadcast" and rank == root else target_bytes
    if size > 2 and kind == "broadcast" and nbytes <= DOUBLING_MOVES:
        return broadcast.doubling(nbytes, is_root=rank == root)
    if size > 2 and kind == "allgather" and nbytes <= DOUBLING_MOVES:
        return allgather.doubling(rank, routes().receives, nbytes)

    def choose(rank: int, topology: Topology) -> Algorithm:
        if _talks_to_all(topology):
            return alltoall.all_pairs(rank, size, routes())
        # Only in these two do all ranks know the number of bytes.
        if _goes_across(topology, nbytes if kind in ("broadcast", "allgather") else 0):
            if kind == "broadcast":
                return move_across.broadcast(rank, topology, root, nbytes)
            if kind == "allgather":
                return move_across.allgather(
                    rank, topology, routes().receives, ring=_fills_a_ring(topology, nbytes)
                )
            return move_across.direct(rank, topology, routes())
        if kind == "broadcast":
            shape = topology.chain if nbytes >= size * CHAIN_BLOCK else topology.tree
            return broadcast.relay(nbytes, *shape(rank, root))
        if kind == "allgather":
            return allgather.ring(rank, topology, routes().receives)
        return alltoall.pairwise(rank, size, routes())

    return _by_topology(choose)


def _doubles(size: int, kernel: Kernel, count: int) -> bool:
    cheap = size <= 2 and isinstance(kernel.combine, np.ufunc)
    limit = DOUBLING_REDUCES_CHEAPLY if cheap else DOUBLING_REDUCES
    return kernel.reproducible and count * kernel.dtype.itemsize <= limit


def _reduces_across(topology: Topology, kind: Primitive, nbytes: int, compress: Compression | None) -> bool:
    swaps = topology.size == 2 and kind == "allreduce" and compress is None
    return nbytes > (DOUBLING_ACROSS_A_PAIR if swaps else DOUBLING_ACROSS) and _goes_across(topology, nbytes)


def _goes_across(topology: Topology, nbytes: int) -> bool:
    hosts = len(topology.hosts)
    return 1 < hosts <= (ACROSS_HOSTS_IF_LARGE if nbytes >= hosts * ACROSS_BLOCK else ACROSS_HOSTS)


def _talks_to_all(topology: Topology) -> bool:
    return topology.size <= ALL_PAIRS_RANKS and len(topology.hosts) == 1


def _segment_bytes(topology: Topology) -> int:
    return topology.size * ALL_PAIRS_BLOCK if _talks_to_all(topology) else SEGMENT


def _by_topology(choose: Callable[[int, Topology], Algorithm]) -> Algorithm:
    """Leave the choice to the first run in each group, when it is known where the ranks are."""
    chosen = lru_cache(maxsize=16)(choose)
    return lambda lane, data: chosen(lane.rank, lane.topology)(lane, data)
