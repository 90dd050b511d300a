"""Memory for a series of large objects. Touching fresh pages costs more than the transfer does."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np

from aiocomm._arrays import View, new_bytes, view_of
from aiocomm._arrays.dtypes import Array

_WORTH_KEEPING = 1 << 20
#: Room for the plain data of the next object to be longer.
_SLACK = 64 << 10


class Recycler:
    """Keeps the one block that was last let go of, by every array made from it."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=1)

    def new_bytes(self, nbytes: int) -> View:
        if nbytes < _WORTH_KEEPING:
            return new_bytes(nbytes, None)
        block = self._spare.pop() if self._spare else None
        if block is None or not nbytes <= len(block) <= 2 * nbytes:
            del block  # so that the two never take up memory together
            block = new_bytes(nbytes + _SLACK, None).owner
        # Every view of this array keeps it alive, because its own base is not an array.
        piece = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(piece, _give_back, weakref.ref(self._spare), block).atexit = False
        return view_of(piece)

    def clear(self) -> None:
        """Free the spare block, and those in use once they are let go of."""
        self._spare = deque(maxlen=1)


def _give_back(spares: weakref.ref[deque[Array]], block: Array) -> None:
    if (spare := spares()) is not None:
        spare.append(block)
