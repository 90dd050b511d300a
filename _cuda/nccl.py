"""A blocking NCCL communicator."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

from _cuda import libraries
from _cuda.locks import call_holding

#: What NCCL can reduce.
NCCL_DTYPES = frozenset(
    ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
)
#: The first version with `ncclCommRevoke`.
REVOKE_VERSION = 22807
#: A launch that takes longer than the first is waiting for a peer. Once revoked, it gets the second.
LAUNCH_SECONDS = (0.1, 2.0)


class ClosedError(RuntimeError):
    """The communicator was closed before this launch."""


class NcclCommunicator:
    """Launch with `Device.launching` held. The first launch of a kind or size waits for the peers."""

    def __init__(self, communicator: Any) -> None:
        self._nccl = libraries.library("nccl")
        self._communicator = communicator
        self._open = True
        self._launching = threading.Lock()
        self._closing = threading.Lock()
        # CuPy destroys a communicator that is collected, which would hang the interpreter's exit
        # behind a stuck kernel, or a forked child. Only `close` gives this reference back.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))

    def bind(
        self, name: str, count: int, dtype: str, op: str, root: int, stream: int
    ) -> Callable[[int, int], object]:
        """A function of (source, target) that launches that collective, with `count` as NCCL means it."""
        comm = self._communicator
        datatype = getattr(self._nccl, f"NCCL_{dtype.upper()}")
        operator = getattr(self._nccl, f"NCCL_{op.upper()}") if op else None
        method, arguments = {
            "allreduce": (comm.allReduce, (count, datatype, operator, stream)),
            "reduce": (comm.reduce, (count, datatype, operator, root, stream)),
            "reduce_scatter": (comm.reduceScatter, (count, datatype, operator, stream)),
            "broadcast": (comm.broadcast, (count, datatype, root, stream)),
            "allgather": (comm.allGather, (count, datatype, stream)),
        }[name]

        def launch(source: int, target: int) -> None:
            if not self._open:
                raise ClosedError
            method(source, target, *arguments)

        return lambda source, target: call_holding(self._launching, launch, source, target)

    def exchange(
        self, sends: Sequence[tuple[int, int, int]], receives: Sequence[tuple[int, int, int]], stream: int
    ) -> None:
        """Launch each (peer, pointer, nbytes) as one group."""
        nccl, comm = self._nccl, self._communicator

        def launch() -> None:
            if not self._open:
                raise ClosedError
            if not (sends or receives):
                return
            nccl.groupStart()
            try:
                for peer, pointer, nbytes in sends:
                    comm.send(pointer, nbytes, nccl.NCCL_UINT8, peer, stream)
                for peer, pointer, nbytes in receives:
                    comm.recv(pointer, nbytes, nccl.NCCL_UINT8, peer, stream)
            finally:
                nccl.groupEnd()

        call_holding(self._launching, launch)

    def check(self) -> None:
        """Raise RuntimeError if NCCL's own threads have met an error. Any thread; it does not block."""
        if self._closing.acquire(blocking=False):
            try:
                if self._open:
                    self._communicator.check_async_error()
            finally:
                self._closing.release()

    def close(self, *, abort: bool) -> None:
        """Any thread. With `abort`, kernels stop at once, and their events look successful.

        It takes half a second, and ends by waiting for every kernel on the GPU.
        """
        with self._closing:
            if not self._open:
                return
            self._open = False
            # Aborting frees the communicator beneath a launch. Revoking only makes that return. If
            # nothing does, the abort is still the lesser harm: a stuck kernel freezes the whole GPU.
            if not self._launch_ends_within(LAUNCH_SECONDS[0]):
                if self._nccl.get_version() >= REVOKE_VERSION:  # CuPy does not bind it
                    ctypes.CDLL("libnccl.so.2").ncclCommRevoke(ctypes.c_void_p(self._communicator.comm), 0)
                self._launch_ends_within(LAUNCH_SECONDS[1])
            if abort:
                self._communicator.abort()
            else:
                self._communicator.destroy()
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._communicator))

    def _launch_ends_within(self, seconds: float) -> bool:
        if ended := self._launching.acquire(timeout=seconds):
            self._launching.release()
        return ended


def unique_id() -> bytes:
    return bytes(libraries.library("nccl").get_unique_id())


def connect(identifier: bytes, rank: int, size: int) -> NcclCommunicator:
    """Blocks until every rank has called it, and cannot be interrupted."""
    try:
        return NcclCommunicator(libraries.library("nccl").NcclCommunicator(size, identifier, rank))
    except KeyError as error:  # CuPy has no name for ncclInProgress, and no way to wait it out
        raise RuntimeError(
            "NCCL made a non-blocking communicator, and aiocomm needs blocking ones: remove "
            "NCCL_COMM_BLOCKING=0 from the environment and from nccl.conf"
        ) from error
