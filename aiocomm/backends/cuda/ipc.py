"""Ranks that share a GPU: each packs into a buffer that the others map and read.

Processes take turns on a GPU, so a kernel that waited for a peer would waste its whole turn. All the
waiting is done on the host instead, where ranks ring each other through pipes.
"""

from __future__ import annotations

import collections
import contextlib
import os
import struct
import threading
from collections.abc import Iterable

import msgspec

from aiocomm.backends.cuda.link import Link, Party
from aiocomm.backends.cuda.mover import Mover, StoppedError
from aiocomm.backends.cuda.transfers import Transfer, share_of_bucket

_RING = struct.Struct("HH")  # what, and from whom
_FILLED, _TAKEN, _STOP = range(3)


class _Address(msgspec.Struct):
    pid: int
    descriptor: int
    inode: int
    handle: bytes


class IpcLink(Link):
    def __init__(self, party: Party, mover: Mover, *, sends: bool) -> None:
        super().__init__(party, mover)
        self._sends = sends
        self._buffers: dict[int, int] = {}
        self._inbox, own_bell = os.pipe()
        self._bells = {party.rank: own_bell}
        self._rung: collections.Counter[tuple[int, int]] = collections.Counter()
        self._closing = threading.Lock()

    def open(self) -> None:
        party, device, handle = self.party, self.mover.device, b""
        if self._sends:
            self._buffers[party.rank], handle = device.share(share_of_bucket(party.size) * party.size)
        own = _Address(os.getpid(), self._inbox, os.fstat(self._inbox).st_ino, handle)
        for peer, address in enumerate(party.meet("address", own)):
            if peer != party.rank:
                self._bells[peer] = _open_bell(address, party.members[peer])
                if address.handle:
                    self._buffers[peer] = device.attach(address.handle)
        party.meet("attached", True)  # or a rank with nothing to wait for could close too soon

    def carry(self, transfer: Transfer) -> None:
        mover, rank, size = self.mover, self.party.rank, self.party.size
        slot = share_of_bucket(size)
        # Each reader has a slot of its own in a buffer, unless they all read the same bytes.
        spacing, limit = (slot, slot) if transfer.scatters else (0, slot * size)
        for sends, receives in transfer.rounds(limit):
            for offset, window in {peer * spacing: window for peer, window in sends.items()}.items():
                mover.pack(window, self._buffers[rank] + offset)
            self._ring(_FILLED, sends)
            self._expect(_FILLED, receives)
            pointers = [self._buffers[peer] + rank * spacing for peer in receives]
            if transfer.reduction is None:
                for pointer, window in zip(pointers, receives.values(), strict=True):
                    mover.unpack(pointer, window)
            elif receives:
                mover.combine(pointers, transfer.reduction, receives[0])
            self._ring(_TAKEN, receives)
            # Also after the last round, so that a rank may exit as soon as its operation is done.
            self._expect(_TAKEN, sends)

    def interrupt(self) -> None:
        with self._closing:
            if self._bells:
                os.write(self._bells[self.party.rank], _RING.pack(_STOP, 0))

    def close(self, abort: bool) -> None:
        with self._closing:
            for descriptor in (self._inbox, *self._bells.values()):
                os.close(descriptor)
            self._bells.clear()
        with contextlib.suppress(RuntimeError):  # a GPU that has met a CUDA error frees nothing
            self.mover.drain()
            for pointer in self._buffers.values():
                self.mover.device.detach(pointer)

    def _ring(self, news: int, ranks: Iterable[int]) -> None:
        """Tell the other ranks, once all that has been launched is done."""
        if peers := [peer for peer in ranks if peer != self.party.rank]:
            self.mover.drain()
            if self.mover.halted:
                raise StoppedError
            for peer in peers:
                os.write(self._bells[peer], _RING.pack(news, self.party.rank))

    def _expect(self, news: int, ranks: Iterable[int]) -> None:
        for peer in ranks:
            if peer != self.party.rank:
                while not self._rung[news, peer]:
                    if self.party.stopping.done():
                        raise StoppedError
                    self._rung.update(_RING.iter_unpack(os.read(self._inbox, 256 * _RING.size)))
                self._rung[news, peer] -= 1


def _open_bell(address: _Address, rank: int) -> int:
    path = f"/proc/{address.pid}/fd/{address.descriptor}"
    with contextlib.suppress(FileNotFoundError, PermissionError):
        # In another PID namespace that path is somebody else's file.
        if os.readlink(path) == f"pipe:[{address.inode}]":
            return os.open(path, os.O_RDWR)  # as a reader too, so that a dead peer raises no SIGPIPE
    raise RuntimeError(
        f"rank {rank} shares this GPU, but its process cannot be reached for CUDA IPC: run both as the "
        "same user and, in containers, with --pid=host --ipc=host"
    )
