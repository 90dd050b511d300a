"""Copies between GPU arrays and host memory, on streams of our own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import _cuda
from aiocomm._arrays import View
from aiocomm._arrays.device import strided_layout
from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.view import host_address
from aiocomm._compat import Lock

#: For each GPU and stream, how far the caller's work on some arrays had got.
Marks = list[tuple[_cuda.Device, _cuda.Mark]]


def mark_streams(views: Iterable[View]) -> Marks:
    """On the caller's thread, since each thread has its own current streams."""
    marks = []
    for index, origin in {(view.device, view.stream or view.library) for view in views}:
        if index is not None:
            device = _cuda.open_device(index)
            if (mark := device.mark(origin)) is None:
                raise ValueError("the current CUDA stream is capturing a graph: sync weights outside of that")
            marks.append((device, mark))
    return marks


class HostStager:
    """Its methods block, so they are for worker threads."""

    def __init__(self) -> None:
        self._streams: dict[_cuda.Device, int] = {}
        self._lock = Lock()

    @property
    def used(self) -> bool:
        return bool(self._streams)

    def follow(self, marks: Marks) -> None:
        """Order later copies after the caller's work. This empties `marks`."""
        while marks:
            device, (event, _, _) = marks.pop()
            device.wait(self._stream(device), event)
            device.spare_events.append(event)

    def copy(self, segments: list[tuple[View, int, Array]], *, upload: bool) -> None:
        """Fill each array of bytes from its view, starting at that offset, or the other way."""
        streams = {}
        try:
            for view, start, data in segments:
                assert view.device is not None
                device = _cuda.open_device(view.device)
                stream = streams[device] = self._stream(device)
                _enqueue(device, stream, view, start, data, upload)
        finally:
            for device, stream in streams.items():
                device.enter()
                device.record(event := device.new_event(), stream)
                device.synchronize(event)
                device.spare_events.append(event)

    def close(self) -> None:
        for device in list(self._streams):
            with contextlib.suppress(RuntimeError):  # a GPU that has met a CUDA error frees nothing
                device.destroy_stream(self._stream(device))
        self._streams.clear()

    def _stream(self, device: _cuda.Device) -> int:
        """It also makes the GPU current."""
        device.adopt_thread()
        with self._lock:
            if device not in self._streams:
                self._streams[device] = device.new_stream()
            return self._streams[device]


def _enqueue(device: _cuda.Device, stream: int, view: View, start: int, data: Array, upload: bool) -> None:
    host, nbytes = host_address(data), len(data)
    if view.plain:
        if upload:
            return device.upload(view.pointer + start, host, nbytes, stream)
        return device.download(host, view.pointer + start, nbytes, stream)
    copy_strided, packed = device.kernels().copy_strided, device.allocate(nbytes, stream)
    try:
        if upload:
            device.upload(packed, host, nbytes, stream)
        copy_strided(strided_layout(view), start, nbytes, packed, upload, stream)
        if not upload:
            device.download(host, packed, nbytes, stream)
    finally:
        device.free(packed, stream)
