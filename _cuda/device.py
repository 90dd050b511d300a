"""One GPU: its streams, events and memory."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from _cuda import libraries
from _cuda.kernels import Kernels, load_kernels

#: What `Device.query` gives for an event that has not happened. 0 is done; the rest are errors.
PENDING = 600

#: The name of an array's library, or a stream that the array itself names.
Origin: TypeAlias = str | int
#: An event, the stream that it was recorded on, and the object that keeps that stream alive.
Mark: TypeAlias = tuple[int, int, object]

_SPIN_SECONDS = 0.001
_LONGEST_SLEEP = 0.005
_RELAXED_CAPTURE = 2
_LAZY_PEER_ACCESS = 1


class Device:
    """Calls need this GPU to be current (`enter` or `adopt_thread`), except where they say otherwise."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._runtime = runtime = libraries.runtime()
        self._driver = driver = libraries.driver()
        self._libcuda = libraries.libcuda()
        # Switching by context, unlike `setDevice`, never creates one on a GPU that nobody uses.
        previous = driver.ctxGetCurrent()
        runtime.setDevice(index)
        self._context: int = driver.ctxGetCurrent()
        driver.ctxSetCurrent(previous)
        self._current_context: Callable[[], int] = driver.ctxGetCurrent

        #: Events to use again. Whoever has finished with one from `new_event` appends it.
        self.spare_events: list[int] = []
        #: record(event, stream)
        self.record: Callable[[int, int], None] = runtime.eventRecord
        #: wait(stream, event): later work on the stream follows the event as it stands now.
        self.wait: Callable[[int, int], None] = runtime.streamWaitEvent
        #: query(event), from any thread.
        self.query: Callable[[int], int] = self._libcuda.cuEventQuery

        self._loading = threading.Lock()
        self._kernels: Kernels | None = None
        self._sharing = threading.Lock()
        self._exported: dict[bytes, int] = {}
        self._holders: dict[int, int] = {}

    def enter(self) -> int | None:
        """Make this GPU current, and give what `leave` needs to undo that."""
        previous = self._current_context()
        if previous == self._context:
            return None
        self._driver.ctxSetCurrent(self._context)
        return previous

    def leave(self, previous: int | None) -> None:
        if previous is not None:
            self._driver.ctxSetCurrent(previous)

    def adopt_thread(self) -> None:
        """Bind a thread of ours to this GPU, and keep its calls from spoiling a user's graph capture."""
        self._runtime.setDevice(self.index)
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self.check(self._libcuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)))

    def check(self, status: int) -> None:
        """Raise RuntimeError for a status that is an error. Any thread."""
        self._driver.check_status(status)

    def identity(self) -> str:
        """The same in every process that sees this GPU, whatever number it has there."""
        raw = ctypes.create_string_buffer(16)
        self.check(self._libcuda.cuDeviceGetUuid_v2(raw, self.index))
        return f"GPU-{raw.raw.hex()}"

    def current_stream(self, origin: Origin) -> tuple[int, object]:
        """This thread's stream for arrays of that origin, and the object that keeps it alive."""
        if origin == "torch":
            # What Triton and torch's own compiler call: the public form takes 5 µs.
            return sys.modules["torch"]._C._cuda_getCurrentRawStream(self.index), None
        if isinstance(origin, int):
            return origin, None
        stream = libraries.cupy_module("cupy").cuda.get_current_stream(self.index)
        return stream.ptr, stream

    def mark(self, origin: Origin) -> Mark | None:
        """Record an event on that stream, unless it is capturing a graph. The GPU need not be current."""
        if self._current_context() != self._context:
            previous = self.enter()
            try:
                return self.mark(origin)
            finally:
                self.leave(previous)
        stream, owner = self.current_stream(origin)
        if stream and self._runtime.streamIsCapturing(stream):
            return None
        event = self.new_event()
        self.record(event, stream)
        return event, stream, owner

    def new_event(self) -> int:
        try:
            return self.spare_events.pop()
        except IndexError:
            return int(self._runtime.eventCreateWithFlags(self._runtime.eventDisableTiming))

    def synchronize(self, event: int) -> None:
        """Wait for the event. CUDA's own waits either hold a core throughout, or wake late."""
        started = time.monotonic()
        while (status := self.query(event)) == PENDING:
            if (waited := time.monotonic() - started) > _SPIN_SECONDS:
                time.sleep(min(waited / 20, _LONGEST_SLEEP))
        self.check(status)

    def new_stream(self) -> int:
        return int(self._runtime.streamCreateWithFlags(self._runtime.streamNonBlocking))

    def destroy_stream(self, stream: int) -> None:
        self._runtime.streamDestroy(stream)

    def allocate(self, nbytes: int, stream: int) -> int:
        """Memory in stream order: a plain `cudaFree` would wait for every kernel on the GPU."""
        return int(self._runtime.mallocAsync(nbytes, stream))

    def free(self, pointer: int, stream: int) -> None:
        self._runtime.freeAsync(pointer, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream)

    def kernels(self) -> Kernels:
        """The first call compiles them, and loading them can wait for running kernels."""
        with self._loading:
            if self._kernels is None:
                self._kernels = load_kernels(self.index)
            return self._kernels

    def share(self, nbytes: int) -> tuple[int, bytes]:
        """New memory, and the handle by which others `attach` it. Every holder calls `detach`."""
        pointer = self._runtime.malloc(nbytes)
        handle = bytes(self._runtime.ipcGetMemHandle(pointer))
        with self._sharing:
            self._exported[handle], self._holders[pointer] = pointer, 1
        return pointer, handle

    def attach(self, handle: bytes) -> int:
        with self._sharing:
            # CUDA will not open a handle in the process that made it.
            if (pointer := self._exported.get(handle)) is not None:
                self._holders[pointer] += 1
                return pointer
        opened = ctypes.c_uint64()
        raw = libraries.IpcHandle.from_buffer_copy(handle)
        self.check(self._libcuda.cuIpcOpenMemHandle_v2(ctypes.byref(opened), raw, _LAZY_PEER_ACCESS))
        return opened.value

    def detach(self, pointer: int) -> None:
        with self._sharing:
            holders = self._holders.pop(pointer, 0)
            if holders > 1:
                self._holders[pointer] = holders - 1
                return
            self._exported = {handle: at for handle, at in self._exported.items() if at != pointer}
        if holders:
            self._runtime.free(pointer)
        else:
            self.check(self._libcuda.cuIpcCloseMemHandle(pointer))


_opening = threading.Lock()
_open = functools.cache(Device)


def open_device(index: int) -> Device:
    """The process's one `Device` for that GPU. Raises CudaUnavailableError without CuPy."""
    with _opening:
        return _open(index)
