"""Memory for `pg.empty`: arrays that same-host peers reach in place."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import threading
import weakref
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from aiocomm.arrays.view import host_address
from aiocomm.backends.cpu.link import Array
from aiocomm.runtime import forking, memfd

#: Below this, copying an array costs less than lending it.
WORTH_LENDING = 32 << 10

# Address space only: a page costs memory once it is touched. One large block means one descriptor
# and one mapping in each peer, however many arrays there are.
_BLOCK = 16 << 30

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class Block:
    """One shared file, handed out in whole pages."""

    def __init__(self, size: int) -> None:
        self.descriptor = memfd.create("aiocomm-arrays")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)
        self.memory = mmap.mmap(self.descriptor, size)
        self.start = host_address(np.frombuffer(self.memory, np.uint8))
        self.end = self.start + size
        self._used = 0
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)
        self._pid = forking.pid
        self.detached: list[tuple[int, int]] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array | None:
        if self._vacant.get(size):
            offset = self._vacant[size].pop()
        elif self._used + size <= len(self.memory):
            offset, self._used = self._used, self._used + size
        else:
            return None
        # Every view of this array keeps it alive, because its own base is not an array.
        array: Array = np.ndarray(shape, dtype, self.memory, offset)
        weakref.finalize(array, self._free, offset, size).atexit = False
        return array

    def detach(self, start: int, end: int) -> None:
        """Give these bytes private pages with the same contents, out of every peer's reach for good."""
        start, end = start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
        contents = self.memory[start:end]
        flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.detached.append((start, end))
        if (
            _libc.mmap(self.start + start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
            != self.start + start
        ):
            raise MemoryError("no memory to take an array back from a frozen peer")
        self.memory[start:end] = contents

    def is_shared(self, start: int, end: int) -> bool:
        return not any(start < high and low < end for low, high in self.detached)

    def _free(self, offset: int, size: int) -> None:
        if forking.pid != self._pid:  # a child would be wiping its parent's array
            return
        if self.is_shared(offset, offset + size):
            self.memory.madvise(mmap.MADV_REMOVE, offset, size)
            self._vacant[size].append(offset)
        else:
            self.memory.madvise(mmap.MADV_DONTNEED, offset, size)
            with mmap.mmap(self.descriptor, size, offset=offset) as pages:
                pages.madvise(mmap.MADV_REMOVE)


#: A block, and an offset in it.
Location: TypeAlias = tuple[Block, int]


class Arena:
    """A group's shared arrays. Each stays valid for as long as anyone holds it."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._allocating = threading.Lock()
        self._pid = forking.pid

    def empty(self, shape: Any, dtype: Any) -> Array:
        # NumPy checks the arguments, and touches no memory in doing so.
        private = np.empty(shape, dtype)
        if private.dtype.hasobject:
            raise TypeError("pg.empty cannot share Python objects: give it a numeric dtype")
        if private.nbytes < WORTH_LENDING or forking.pid != self._pid:  # a child's would be its parent's too
            return private
        size = math.ceil(private.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
        with self._allocating:
            while True:
                for block in self.blocks:
                    if (array := block.allocate(private.shape, private.dtype, size)) is not None:
                        return array
                self.blocks.append(Block(max(size, _BLOCK)))

    def locate(self, data: Array) -> Location | None:
        """The block and offset of contiguous `data`, if it lies in one of ours."""
        address = host_address(data)
        for block in self.blocks:
            if block.start <= address < block.end:
                offset = address - block.start
                if not block.detached or block.is_shared(offset, offset + data.nbytes):
                    return block, offset
        return None
