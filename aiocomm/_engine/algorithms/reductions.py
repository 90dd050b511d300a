"""A former name, until its caller has moved to `select`."""

from aiocomm._engine.algorithms.select import allreduce_of

__all__ = ["allreduce_of"]
