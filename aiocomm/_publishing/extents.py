"""The arrays behind a part's offsets, on the host or on GPUs, read and written as ranges of bytes."""

from __future__ import annotations

import ctypes
import os
from bisect import bisect_left, bisect_right
from collections.abc import Container, Hashable, Iterable, Iterator

import numpy as np

from aiocomm._arrays import View, stream_of
from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.overlap import identity
from aiocomm._arrays.view import host_address
from aiocomm._publishing.background import sharing_the_gil
from aiocomm._publishing.staging import HostStager

_IOVec = ctypes.c_size_t * 2
_process_vm_readv = ctypes.CDLL(None).process_vm_readv
_process_vm_readv.argtypes = ctypes.c_int, _IOVec, ctypes.c_ulong, _IOVec, ctypes.c_ulong, ctypes.c_ulong
_process_vm_readv.restype = ctypes.c_ssize_t


class MovedError(ValueError):
    """A tensor no longer has the memory that it had, or could lose it while it is read."""


class Extents:
    """Each view is at an offset. Those at the same one are copies to keep equal. Gaps read as zeros."""

    def __init__(self, placed: Iterable[tuple[int, View]], stager: HostStager) -> None:
        self._views: dict[int, list[View]] = {}
        self.on_gpu = False
        for offset, view in placed:
            if view.nbytes:
                self._views.setdefault(offset, []).append(view)
                self.on_gpu |= view.device is not None
        self._offsets = sorted(self._views)
        self._stager = stager

    def __iter__(self) -> Iterator[tuple[int, View]]:
        return ((offset, self._views[offset][0]) for offset in self._offsets)

    def window(self, start: int, nbytes: int, stable: Container[Hashable] | None = None) -> Array | None:
        """The memory itself, if the range lies in one plain array on the host that cannot be freed."""
        if (index := bisect_right(self._offsets, start)) == 0:
            return None
        offset = self._offsets[index - 1]
        view, *copies = self._views[offset]
        if copies or view.device is not None or not view.plain or start + nbytes > offset + view.nbytes:
            return None
        if _may_be_freed(view, stable):
            return None
        return stream_of((_unmoved(view),)).window(start - offset, start - offset + nbytes)

    def read(self, start: int, nbytes: int, stable: Container[Hashable] | None = None) -> Array:
        """The window, or else a copy. Raises MovedError, or RuntimeError for a GPU.

        `stable` has the identities of the tensors that the caller leaves alone, by default all. Another
        thread may free any other at any moment, and what is read of it must be checked against a digest.
        """
        if (window := self.window(start, nbytes, stable)) is not None:
            return window
        data, remote = np.zeros(nbytes, np.uint8), []
        for (view, *_), skip, share in self._shares(start, data):
            at_risk = _may_be_freed(_unmoved(view), stable)
            if at_risk and not view.plain:
                raise MovedError(f"a strided tensor ({view}) cannot be read safely")
            if view.device is not None:  # CUDA's driver checks the addresses of a plain copy.
                remote.append((view, skip, share))
            elif at_risk:
                _copy_or_fail(view.pointer + skip, share)
            else:
                share[:] = stream_of((view,)).read(skip, skip + len(share))
        self._stager.copy(remote, upload=False)
        return data

    def write(self, start: int, data: Array) -> None:
        remote = []
        for views, skip, share in self._shares(start, data):
            for view in views:
                if _unmoved(view).device is None:
                    stream_of((view,)).write(skip, skip + len(share), share)
                else:
                    remote.append((view, skip, share))
        self._stager.copy(remote, upload=True)

    def _shares(self, start: int, data: Array) -> Iterator[tuple[list[View], int, Array]]:
        """The views that `data` covers from `start`, how far into them it begins, and their part of it."""
        first, end = max(bisect_right(self._offsets, start) - 1, 0), start + len(data)
        for offset in sharing_the_gil(self._offsets[first : bisect_left(self._offsets, end)]):
            views = self._views[offset]
            low, high = max(offset, start), min(offset + views[0].nbytes, end)
            if low < high:
                yield views, low - offset, data[low - start : high - start]


def _may_be_freed(view: View, stable: Container[Hashable] | None) -> bool:
    """A reference keeps any other array's memory, but a tensor's storage can be resized."""
    return stable is not None and view.library == "torch" and identity(view) not in stable


def _copy_or_fail(address: int, target: Array) -> None:
    """Have the kernel copy, since it reports memory that is gone where our own read would crash."""
    into, source = _IOVec(host_address(target), len(target)), _IOVec(address, len(target))
    if _process_vm_readv(os.getpid(), into, 1, source, 1, 0) != len(target):
        raise MovedError("the memory of a tensor cannot be read")


def _unmoved(view: View) -> View:
    if view.library == "torch" and view.owner.data_ptr() != view.pointer:
        raise MovedError(f"the memory of a tensor ({view}) was freed or replaced while it was in use")
    return view
