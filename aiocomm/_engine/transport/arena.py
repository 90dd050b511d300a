"""Memory for `pg.empty`: arrays that same-host peers reach in place."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import errno
import math
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from aiocomm._arrays.view import host_address
from aiocomm._compat import RLock
from aiocomm._engine.transport.link import Array
from aiocomm._errors import RendezvousError
from aiocomm._runtime import forking, memfd

#: Below this, copying an array costs less than sending it by reference.
WORTH_A_REFERENCE = 32 << 10

# Address space only: a page costs memory once it is touched. One large block means one descriptor
# and one mapping in each peer, however many arrays there are.
_BLOCK = 16 << 30

_MAP_NORESERVE = 0x4000
_MREMAP_TO = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_FAILED = ctypes.c_void_p(-1).value
_libc = ctypes.CDLL(None)
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

#: The first byte and the end of some whole pages of a block.
Span: TypeAlias = tuple[int, int]

# Held across a fork too, so that no array is made after the child's copies are. Signal handlers re-enter.
_allocating = RLock()
_blocks: weakref.WeakSet[SharedFile] = weakref.WeakSet()
#: During a fork, the address of the child's copy of each array.
_copies: dict[tuple[SharedFile, Span], int] = {}


class SharedFile:
    """Shared memory, handed out in whole pages. Its arrays keep it, and so do links that sent one."""

    def __init__(self, size: int) -> None:
        self.descriptor = memfd.create("aiocomm-arrays", size)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.memory = memfd.map_whole(self.descriptor)
        self.start = host_address(np.frombuffer(self.memory, np.uint8))
        self.end = self.start + size
        self.in_use: set[Span] = set()
        #: In order, and no two adjacent.
        self._vacant: list[Span] = [(0, size)]
        #: An array can be collected on any thread, even in the middle of `allocate`.
        self._freed: deque[Span] = deque()
        self._pid = forking.pid
        _blocks.add(self)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array | None:
        while self._freed:
            self._vacate(*self._freed.popleft())
        for index, (start, end) in enumerate(self._vacant):
            if end - start >= size:
                self._vacant[index : index + 1] = [(start + size, end)] if end - start > size else []
                # Every view of this array keeps it alive, because its own base is not an array.
                array: Array = np.ndarray(shape, dtype, self.memory, start)
                self.in_use.add((start, start + size))
                weakref.finalize(array, self._free, start, start + size).atexit = False
                return array
        return None

    def copy(self, start: int, end: int) -> int:
        """The address of new, private pages with the same contents."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        address: int = _libc.mmap(None, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if address == _FAILED:
            raise MemoryError("no memory for a private copy of a pg.empty array")
        for low, high in self._touched(start, end):
            ctypes.memmove(address + low - start, self.start + low, high - low)
        return address

    def replace(self, start: int, end: int, copy: int) -> None:
        """Move the pages at `copy` here. Only a newly forked child does, before it runs anything."""
        if _libc.mremap(copy, end - start, end - start, _MREMAP_TO, self.start + start) == _FAILED:
            raise MemoryError("no memory to make a pg.empty array private")

    def _touched(self, start: int, end: int) -> Iterator[Span]:
        """Reading any other page would allocate it."""
        try:
            while (low := os.lseek(self.descriptor, start, os.SEEK_DATA)) < end:
                start = min(os.lseek(self.descriptor, low, os.SEEK_HOLE), end)
                yield low, start
        except OSError as error:
            if error.errno != errno.ENXIO:  # ENXIO says that no data is left; a sandbox may not know
                yield start, end

    def _vacate(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self._vacant, (start, end))
        if first and self._vacant[first - 1][1] == start:
            first -= 1
            start = self._vacant[first][0]
        if last < len(self._vacant) and self._vacant[last][0] == end:
            end = self._vacant[last][1]
            last += 1
        self._vacant[first:last] = [(start, end)]

    def _free(self, start: int, end: int) -> None:
        self.in_use.remove((start, end))
        ours = forking.pid == self._pid  # in a forked child, the file is the parent's
        # gVisor lacks MADV_REMOVE. There the pages stay in the file, for the next arrays.
        with contextlib.suppress(OSError):
            self.memory.madvise(mmap.MADV_REMOVE if ours else mmap.MADV_DONTNEED, start, end - start)
        if ours:
            self._freed.append((start, end))


#: A block, and an offset in it.
Location: TypeAlias = tuple[SharedFile, int]


class Arena:
    """A group's shared arrays. Each stays valid for as long as anyone holds it."""

    def __init__(self) -> None:
        self.blocks: list[weakref.ref[SharedFile]] = []
        self._pid = forking.pid
        self._obstacle: str | None = None

    def empty(self, shape: Any, dtype: Any) -> Array:
        # NumPy checks the arguments, and touches no memory in doing so.
        private = np.empty(shape, dtype)
        if private.dtype.hasobject:
            raise TypeError("pg.empty cannot share Python objects: give it a numeric dtype")
        # A forked child's arrays would be its parent's too.
        if private.nbytes < WORTH_A_REFERENCE or forking.pid != self._pid:
            return private
        if self._obstacle is None:
            self._obstacle = memfd.find_obstacles().arrays
        obstacle = self._obstacle
        if not obstacle:
            try:
                return self._allocate(private)
            except (OSError, RendezvousError) as error:
                obstacle = str(error)
        memfd.warn_once(f"pg.empty gives ordinary memory, which peers get by copying ({obstacle})")
        return private

    def _allocate(self, private: Array) -> Array:
        size = math.ceil(private.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
        with _allocating:
            blocks = [block for reference in self.blocks if (block := reference()) is not None]
            while True:
                for block in blocks:
                    if (array := block.allocate(private.shape, private.dtype, size)) is not None:
                        return array
                # Doubling keeps them few, however the sizes grow.
                blocks.append(SharedFile(max(_BLOCK, 2 * size, sum(len(block.memory) for block in blocks))))
                self.blocks = [weakref.ref(block) for block in blocks]

    def locate(self, data: Array) -> Location | None:
        """The block and offset of contiguous `data`, if it lies in one of ours and is worth a reference."""
        if data.nbytes < WORTH_A_REFERENCE:
            return None
        address = host_address(data)
        for reference in self.blocks:
            if (block := reference()) is not None and block.start <= address < block.end:
                return block, address - block.start
        return None


# A forked child gets each array as it was at the fork, like any other. Shared pages cannot be copied on
# write, so they are copied beforehand, while the parent's thread cannot yet change or drop them.


def _arrays() -> list[tuple[SharedFile, Span]]:
    return [(block, span) for block in list(_blocks) for span in list(block.in_use)]


def _copy_for_child() -> None:
    _allocating.acquire()
    for block, span in _arrays():
        _copies[block, span] = block.copy(*span)


def _drop_copies() -> None:
    try:
        while _copies:
            (_, (start, end)), copy = _copies.popitem()
            _libc.munmap(copy, end - start)
    finally:
        _allocating.release()


def _adopt_copies() -> None:
    try:
        for block, span in _arrays():
            # Python forks even if a signal's exception has cut `_copy_for_child` short.
            block.replace(*span, _copies.pop((block, span), 0) or block.copy(*span))
        _blocks.clear()
    finally:
        _drop_copies()


os.register_at_fork(before=_copy_for_child, after_in_parent=_drop_copies, after_in_child=_adopt_copies)
