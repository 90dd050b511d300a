"""Former names, until their callers have moved to `select`."""

from aiocomm._engine.algorithms.select import allgather_of as allgather
from aiocomm._engine.algorithms.select import uneven_alltoall as after_comparing
from aiocomm._engine.transport.link import piece_size

__all__ = ["after_comparing", "allgather", "piece_size"]
