"""Reads a peer's ordinary memory through the kernel: one copy, where the ring needs two.

The kernel pins every page first. With 4 KiB pages that makes it slower than the ring, and with
huge pages it is faster. NumPy asks for those for arrays of 4 MiB and more.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import socket
import struct

import numpy as np

from aiocomm.arrays.view import host_address
from aiocomm.backends.cpu.link import Array

_PAGEMAP_SCAN = 0xC0606610  # Linux 6.7 and later
_PAGE_IS_HUGE = 1 << 6
_SCAN = struct.Struct("12Q")
_SAMPLE = 16 << 20
_REGIONS = _SAMPLE // (4 << 20) + 1  # the most that alternating 2 MiB pages make

_read = ctypes.CDLL(None, use_errno=True).process_vm_readv
_Ranges = ctypes.c_size_t * 4
_TWO, _NO_FLAGS = ctypes.c_ulong(2), ctypes.c_ulong(0)


@functools.lru_cache(maxsize=256)
def on_huge_pages(address: int, nbytes: int) -> bool:
    """Whether at least half of these bytes are, to judge by the first. A stale answer only costs speed."""
    start, length = address - address % mmap.PAGESIZE, min(nbytes, _SAMPLE)
    regions = np.zeros((_REGIONS, 3), np.int64)  # start, end, categories
    output = (host_address(regions), _REGIONS, 0)
    request = _SCAN.pack(_SCAN.size, 0, start, start + length, 0, *output, 0, _PAGE_IS_HUGE, 0, _PAGE_IS_HUGE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            fcntl.ioctl(pagemap, _PAGEMAP_SCAN, request)
    except OSError:
        return False
    return 2 * int((regions[:, 1] - regions[:, 0]).sum()) >= length


class PeerMemory:
    """The memory of the process at the other end of a Unix socket.

    Process ids are reused, so every read also fetches a random word whose place the peer has told us.
    """

    def __init__(self, sock: socket.socket, mark_address: int, mark: int) -> None:
        self._pid: int = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        self._mark, self._found = mark, ctypes.c_int64()
        self._here = _Ranges(0, 0, ctypes.addressof(self._found), 8)
        self._there = _Ranges(0, 0, mark_address, 8)

    def is_readable(self) -> bool:
        """It is not where ptrace is restricted, or the peer is another user or in another PID namespace."""
        try:
            return self.read(0, np.empty(0, np.uint8))
        except OSError:
            return False

    def read(self, address: int, target: Array) -> bool:
        """Fill the contiguous bytes `target`, and say whether the peer and that memory were still there."""
        here, there, size = self._here, self._there, len(target)
        here[0], there[0] = host_address(target), address
        here[1] = there[1] = size
        count = _read(self._pid, here, _TWO, there, _TWO, _NO_FLAGS)
        if count < 0 and (error := ctypes.get_errno()) not in (errno.ESRCH, errno.EFAULT):
            raise OSError(error, f"cannot read the memory of process {self._pid}: {os.strerror(error)}")
        return bool(count == size + 8 and self._found.value == self._mark)
