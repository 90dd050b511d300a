"""A blocking NCCL communicator, tied to one stream."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from _cuda import libraries

#: What NCCL can reduce.
NCCL_DTYPES = frozenset(
    ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
)


class Communicator:
    """One thread at a time may launch. The first launch of a kind or size waits for the peers."""

    def __init__(self, communicator: Any, stream: int) -> None:
        self._nccl = libraries.library("nccl")
        self._communicator, self._stream = communicator, stream
        # CuPy destroys a communicator that is collected, which would hang the interpreter's exit
        # behind a stuck kernel, or a forked child. Only `close` gives this reference back.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))

    def bind(self, name: str, count: int, dtype: str, op: str, root: int) -> Callable[[int, int], None]:
        """A function of (source, target) that launches that collective, with `count` as NCCL means it."""
        comm, stream = self._communicator, self._stream
        datatype = getattr(self._nccl, f"NCCL_{dtype.upper()}")
        operator = getattr(self._nccl, f"NCCL_{op.upper()}") if op else None
        method, arguments = {
            "allreduce": (comm.allReduce, (count, datatype, operator, stream)),
            "reduce": (comm.reduce, (count, datatype, operator, root, stream)),
            "reduce_scatter": (comm.reduceScatter, (count, datatype, operator, stream)),
            "broadcast": (comm.broadcast, (count, datatype, root, stream)),
            "allgather": (comm.allGather, (count, datatype, stream)),
        }[name]
        return lambda source, target: method(source, target, *arguments)

    def exchange(
        self, sends: Sequence[tuple[int, int, int]], receives: Sequence[tuple[int, int, int]]
    ) -> None:
        """Launch each (peer, pointer, nbytes) as one group."""
        nccl, comm = self._nccl, self._communicator
        nccl.groupStart()
        try:
            for peer, pointer, nbytes in sends:
                comm.send(pointer, nbytes, nccl.NCCL_UINT8, peer, self._stream)
            for peer, pointer, nbytes in receives:
                comm.recv(pointer, nbytes, nccl.NCCL_UINT8, peer, self._stream)
        finally:
            nccl.groupEnd()

    def check(self) -> None:
        """Raise RuntimeError if NCCL's own threads have met an error. Any thread, but not beside `close`."""
        self._communicator.check_async_error()

    def close(self, *, abort: bool) -> None:
        """Takes about half a second. With `abort`, kernels stop and their events look successful."""
        if abort:
            self._communicator.abort()
        else:
            self._communicator.destroy()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._communicator))


def unique_id() -> bytes:
    return bytes(libraries.library("nccl").get_unique_id())


def connect(identifier: bytes, rank: int, size: int, stream: int) -> Communicator:
    """Blocks until every rank has called it, and cannot be interrupted."""
    return Communicator(libraries.library("nccl").NcclCommunicator(size, identifier, rank), stream)
