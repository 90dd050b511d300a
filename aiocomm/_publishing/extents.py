"""The arrays behind a part's offsets, on the host or on GPUs, read and written as ranges of bytes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

import numpy as np

from aiocomm._arrays import View, stream_of
from aiocomm._arrays.dtypes import Array
from aiocomm._publishing.background import sharing_the_gil
from aiocomm._publishing.staging import HostStager


class MovedError(ValueError):
    """A tensor no longer has the memory that it had."""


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

    def window(self, start: int, nbytes: int) -> Array | None:
        """The memory itself, if the range lies in one plain array on the host."""
        if (index := bisect_right(self._offsets, start)) == 0:
            return None
        offset = self._offsets[index - 1]
        view, *copies = self._views[offset]
        if copies or view.device is not None or not view.plain or start + nbytes > offset + view.nbytes:
            return None
        return stream_of((_unmoved(view),)).window(start - offset, start - offset + nbytes)

    def read(self, start: int, nbytes: int) -> Array:
        """The window, or else a copy."""
        if (window := self.window(start, nbytes)) is not None:
            return window
        data, remote = np.zeros(nbytes, np.uint8), []
        for (view, *_), skip, share in self._shares(start, data):
            if _unmoved(view).device is None:
                share[:] = stream_of((view,)).read(skip, skip + len(share))
            else:
                remote.append((view, skip, share))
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


def _unmoved(view: View) -> View:
    """A reference keeps any other array's memory, but a tensor's storage can be resized."""
    if view.library == "torch" and view.owner.data_ptr() != view.pointer:
        raise MovedError(f"the memory of a tensor ({view}) was freed or replaced while it was in use")
    return view
