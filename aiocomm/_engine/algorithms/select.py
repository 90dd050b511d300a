"""Chooses the algorithm for a collective on the host. Every rank makes the same choice.

An algorithm holds no array, so it serves every later call of the same sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from aiocomm._arrays import (
    Bytes,
    Compression,
    DType,
    Kernel,
    ReduceOp,
    Stream,
    bytes_of,
    codec_for,
    kernel_for,
)
from aiocomm._engine.algorithms import allgather, allreduce, alltoall, broadcast, move_across, reduce_scatter
from aiocomm._engine.algorithms.reduce_across import Operand, Reduction, Schedule
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import PIECE
from aiocomm.backends.protocol import Operation, Primitive
from aiocomm.backends.routing import blocks_of, route

# The thresholds. Within a host a step costs about as much as moving some tens of KiB.

#: Up to this many ranks on one host each talk to all the others.
ALL_PAIRS_RANKS = 4
#: Up to this many bytes in all, broadcast and allgather use recursive doubling.
DOUBLING_MOVES = 16 << 10
#: Up to this many bytes, allreduce uses recursive doubling.
DOUBLING_REDUCES = 32 << 10
#: The same for the bytes of all its steps together, where those are cheap: with a bare ufunc, and within a
#: host or a pair.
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
    operation: Operation, rank: int, topology: Topology, compress: Compression | None = None
) -> tuple[Algorithm, Operation | Ends]:
    """This rank's algorithm, and what it works on."""
    kind, sources, targets, op = operation.kind, operation.sources, operation.targets, operation.reduction
    if op is not None and kind != "reduce_scatter" and len(sources) != 1:
        return partial(_reduce_tree, compress), operation
    source = bytes_of(sources)
    target = source if targets is sources else bytes_of(targets)
    send_bytes = tuple(operation.send_bytes)
    if op is None:
        sizes = source.nbytes, target.nbytes, send_bytes, tuple(operation.recv_bytes)
        algorithm = _move(kind, rank, topology, operation.peer, *sizes)
    elif kind == "reduce_scatter":
        algorithm = _reduce_scatter(rank, topology, send_bytes, sources[0].dtype, op, compress)
    else:
        details = operation.peer, source.nbytes, sources[0].dtype, op, compress
        algorithm = _reduce_array(rank, topology, kind, *details)
    return algorithm, (source, target)


@lru_cache(maxsize=_CACHED)
def allreduce_of(
    rank: int,
    topology: Topology,
    dtype: DType,
    op: ReduceOp,
    shape: tuple[int, ...],
    compress: Compression | None = None,
) -> Algorithm:
    """How the ranks reduce a contiguous array of this shape in place, if their kernel does not widen."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not _reduces_across(topology, "allreduce", nbytes, compress):
        return _allreduce_array(rank, topology, kernel_for(dtype, op, topology.size), shape)
    across = _reduce_array(rank, topology, "allreduce", 0, nbytes, dtype, op, compress)
    return lambda lane, data: across(lane, (np.frombuffer(data, np.uint8),) * 2)


def allgather_of(rank: int, topology: Topology, sizes: Sequence[int]) -> Algorithm:
    """An allgather of so many bytes from each rank."""
    return _move("allgather", rank, topology, 0, sizes[rank], sum(sizes), (), tuple(sizes))


def uneven_alltoall(
    rank: int, topology: Topology, given: Sequence[int], wanted: Sequence[int], algorithm: Algorithm | None
) -> Algorithm:
    """`algorithm`, after a check that the rows `given` to each rank are those that it `wanted`."""
    assert algorithm is not None
    counts = (8,) * topology.size
    swap_counts = _move("alltoall", rank, topology, 0, sum(counts), sum(counts), counts, counts)
    return alltoall.after_comparing(given, wanted, swap_counts, algorithm)


def _reduce_tree(compress: Compression | None, lane: Lane, operation: Operation) -> Program:
    """The choice waits for the lane, since looking through thousands of arrays would lengthen the call."""
    topology, sources = lane.topology, operation.sources if len(lane.topology.hosts) > 1 else ()
    assert operation.reduction is not None
    nbytes, dtypes = sum(view.nbytes for view in sources), {view.dtype for view in sources}
    details = operation.peer, nbytes, dtypes, operation.reduction, compress
    reduce = _reduce_streams(lane.rank, topology, operation.kind, *details)
    return reduce(lane, allreduce.streams_of(operation))


@lru_cache(maxsize=_CACHED)
def _reduce_array(
    rank: int,
    topology: Topology,
    kind: Primitive,
    root: int,
    nbytes: int,
    dtype: DType,
    op: ReduceOp,
    compress: Compression | None,
) -> Algorithm:
    reduce = _reduce_streams(rank, topology, kind, root, nbytes, [dtype], op, compress)
    gets_result = kind == "allreduce" or rank == root

    def run(lane: Lane, ends: Ends) -> Program:
        source = _stream(ends[0], dtype)
        target = source if ends[1] is ends[0] else _stream(ends[1], dtype)
        return reduce(lane, [(dtype, source, target if gets_result else None)])

    return run


def _reduce_streams(
    rank: int,
    topology: Topology,
    kind: Primitive,
    root: int,
    nbytes: int,
    dtypes: Iterable[DType],
    op: ReduceOp,
    compress: Compression | None,
) -> Callable[[Any, allreduce.Streams], Program]:
    assert kind in ("allreduce", "reduce")
    if not _reduces_across(topology, kind, nbytes, compress):
        choose = partial(_allreduce_array, rank, topology)
        return partial(allreduce.of_any_arrays, _segment_bytes(topology), choose, op)
    schedule = _schedule(rank, topology, kind, root, nbytes, dtypes, op, compress)

    def run(lane: Any, streams: allreduce.Streams) -> Program:
        operands = (_operands(dtype, op, lane.size, compress)(x, out) for dtype, x, out in streams)
        return schedule.run(lane, operands)

    return run


def _stream(data: Bytes, dtype: DType) -> Stream:
    return data if isinstance(data, Stream) else Stream(data.nbytes, dtype.itemsize, data)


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
    ring = ring and all(kernel_for(dtype, op, topology.size).widen is None for dtype in dtypes)
    return _cached_schedule(rank, topology, kind, root, ring)


def _fills_a_ring(topology: Topology, nbytes: int) -> bool:
    return len(topology.hosts) > 2 and nbytes >= len(topology.hosts) * RING_ACROSS_BLOCK


@lru_cache(maxsize=_CACHED)
def _allreduce_array(rank: int, topology: Topology, kernel: Kernel, shape: tuple[int, ...]) -> Algorithm:
    count = math.prod(shape)
    if _doubles(topology, kernel, count):
        return allreduce.doubling(kernel, shape)
    step = _segment_bytes(topology) // kernel.dtype.itemsize
    last = _allreduce_segment(rank, topology, kernel, count % step or min(count, step))
    if count <= step and len(shape) == 1:
        return last
    return allreduce.in_segments(step, _allreduce_segment(rank, topology, kernel, step), last)


def _allreduce_segment(rank: int, topology: Topology, kernel: Kernel, count: int) -> Algorithm:
    size = topology.size
    if _doubles(topology, kernel, count):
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
    rank: int,
    topology: Topology,
    send_bytes: tuple[int, ...],
    dtype: DType,
    op: ReduceOp,
    compress: Compression | None,
) -> Algorithm:
    blocks, size = blocks_of(send_bytes), topology.size
    if not _goes_across(topology, sum(send_bytes)):
        return reduce_scatter.ring(rank, topology, blocks, dtype, kernel_for(dtype, op, size))
    schedule = _schedule(rank, topology, "reduce_scatter", 0, sum(send_bytes), [dtype], op, compress)
    operand = _operands(dtype, op, size, compress)

    def run(lane: Any, ends: Ends) -> Program:
        return schedule.run(lane, [operand(_stream(ends[0], dtype), _stream(ends[1], dtype))], blocks)

    return run


@lru_cache(maxsize=_CACHED)
def _move(
    kind: Primitive,
    rank: int,
    topology: Topology,
    root: int,
    source_bytes: int,
    target_bytes: int,
    send_bytes: tuple[int, ...],
    recv_bytes: tuple[int, ...],
) -> Algorithm:
    size = topology.size
    routes = partial(route, kind, rank, size, root, source_bytes, target_bytes, send_bytes, recv_bytes)
    nbytes = source_bytes if kind == "broadcast" and rank == root else target_bytes
    if size > 2 and kind == "broadcast" and nbytes <= DOUBLING_MOVES:
        return broadcast.doubling(nbytes, is_root=rank == root)
    if size > 2 and kind == "allgather" and nbytes <= DOUBLING_MOVES:
        return allgather.doubling(rank, routes().receives, nbytes)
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


def _doubles(topology: Topology, kernel: Kernel, count: int) -> bool:
    cheap = (topology.size == 2 or len(topology.hosts) == 1) and isinstance(kernel.combine, np.ufunc)
    steps = (topology.size - 1).bit_length() or 1
    limit = DOUBLING_REDUCES_CHEAPLY // steps if cheap else DOUBLING_REDUCES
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
