"""Ranks on one host: each packs into a buffer that the others map and read.

No kernel waits for a peer, so nothing can be stuck behind one, and processes that take turns on a GPU
waste none. All the waiting is done on the host, where ranks ring each other through pipes.
"""

from __future__ import annotations

import collections
import contextlib
import os
import struct
import threading
from collections.abc import Iterable

import msgspec

import _cuda
from aiocomm._compat import Lock
from aiocomm._runtime import forking
from aiocomm.backends.cuda.link import CommGroup, CudaLink
from aiocomm.backends.cuda.stager import Stager, StoppedError
from aiocomm.backends.cuda.transfers import Transfer, share_of_bucket

_RING = struct.Struct("HH")  # what, and from whom
_FILLED, _TAKEN, _STOP = range(3)


class IpcUnavailableError(RuntimeError):
    """Some rank cannot reach another's buffer. Every rank of the lane raises it."""


class _IpcAddress(msgspec.Struct):
    pid: int
    descriptor: int
    inode: int
    handle: bytes


class IpcLink(CudaLink):
    def __init__(self, group: CommGroup, stager: Stager) -> None:
        super().__init__(group, stager)
        self._buffers: dict[int, int] = {}
        self._handles: dict[int, bytes] = {}
        self._inbox, own_bell = map(forking.keep_descriptor_from_children, os.pipe())
        self._bells = {group.rank: own_bell}
        self._rung: collections.Counter[tuple[int, int]] = collections.Counter()
        self._closing = Lock()
        try:
            self._connect()
        except BaseException:
            self.close(abort=True)
            raise

    def _connect(self) -> None:
        group, device, problem = self.group, self.stager.device, ""
        rank, name = group.rank, f"rank {group.members[group.rank]}"
        try:
            if rank == 0 or not group.is_message:
                nbytes = share_of_bucket(group.size) * group.size
                self._buffers[rank], self._handles[rank] = device.share(nbytes)
        except RuntimeError as error:
            problem = f"{name} could not make a buffer for CUDA IPC ({error}): leave it some GPU memory"
        own = _IpcAddress(
            os.getpid(), self._inbox, os.fstat(self._inbox).st_ino, self._handles.get(rank, b"")
        )
        for peer, address in enumerate(group.meet("address", own)):
            if peer == rank or problem:
                continue
            try:
                self._bells[peer] = _open_bell(address)
                if address.handle:
                    self._buffers[peer], self._handles[peer] = device.attach(address.handle), address.handle
            except (OSError, RuntimeError) as error:
                problem = (
                    f"{name} cannot reach rank {group.members[peer]} by CUDA IPC ({error}). Run both as one "
                    "user, on GPUs with peer access, and in containers with --pid=host --ipc=host"
                )
        if problem := next(filter(None, group.meet("attached", problem)), ""):
            raise IpcUnavailableError(problem)

    def carry(self, transfer: Transfer) -> None:
        stager, rank, size = self.stager, self.group.rank, self.group.size
        slot = share_of_bucket(size)
        # Each reader has a slot of its own in a buffer, unless they all read the same bytes.
        spacing, limit = (slot, slot) if transfer.scatters else (0, slot * size)
        for sends, receives in transfer.rounds(limit):
            for offset, window in {peer * spacing: window for peer, window in sends.items()}.items():
                stager.pack(window, self._buffers[rank] + offset)
            self._ring(_FILLED, sends)
            self._expect(_FILLED, receives)
            pointers = [self._buffers[peer] + rank * spacing for peer in receives]
            if transfer.reduction is None:
                for pointer, window in zip(pointers, receives.values(), strict=True):
                    stager.unpack(pointer, window)
            elif receives:
                stager.combine(pointers, transfer.reduction, receives[0])
            self._ring(_TAKEN, receives)
            # Also after the last round, so that a rank may exit as soon as its operation is done.
            self._expect(_TAKEN, sends)

    def interrupt(self) -> None:
        with self._closing:
            if self._bells:
                os.write(self._bells[self.group.rank], _RING.pack(_STOP, 0))

    def close(self, abort: bool) -> None:
        device = self.stager.device
        own = self._handles.pop(self.group.rank, None)
        with contextlib.suppress(RuntimeError):  # a GPU that has met a CUDA error frees nothing
            for peer, handle in self._handles.items():
                device.detach(handle, self._buffers[peer])
        with self._closing:
            while self._bells:
                os.close(self._bells.popitem()[1])
        if own is None:
            os.close(self._inbox)
        else:
            arguments = (device, own, self._inbox)
            threading.Thread(target=_free_last, args=arguments, name="aiocomm-cuda-free", daemon=True).start()

    def _ring(self, news: int, ranks: Iterable[int]) -> None:
        """Tell the other ranks, once all that has been launched is done."""
        if peers := [peer for peer in ranks if peer != self.group.rank]:
            self.stager.drain()
            if self.stager.halted:
                raise StoppedError
            for peer in peers:
                os.write(self._bells[peer], _RING.pack(news, self.group.rank))

    def _expect(self, news: int, ranks: Iterable[int]) -> None:
        for peer in ranks:
            if peer != self.group.rank:
                while not self._rung[news, peer]:
                    if self.group.stopping.done():
                        raise StoppedError
                    self._rung.update(_RING.iter_unpack(os.read(self._inbox, 256 * _RING.size)))
                self._rung[news, peer] -= 1


def _open_bell(address: _IpcAddress) -> int:
    path = f"/proc/{address.pid}/fd/{address.descriptor}"
    if os.readlink(path) != f"pipe:[{address.inode}]":
        raise ProcessLookupError("it is in another PID namespace")
    # As a reader too, so that a dead peer raises no SIGPIPE.
    return forking.keep_descriptor_from_children(os.open(path, os.O_RDWR))


def _free_last(device: _cuda.Device, handle: bytes, inbox: int) -> None:
    """Free our buffer once nobody maps it, as CUDA demands. A peer holds our pipe for as long as it does."""
    with open(inbox, "rb") as pipe:
        pipe.read()
    with contextlib.suppress(RuntimeError):
        device.adopt_thread()
        device.unshare(handle)
