"""One GPU: its streams, events and memory."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
import threading
import time
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p
from typing import TypeAlias

from _cuda import driver, libraries
from _cuda.driver import CAPTURE_MODE_RELAXED, PENDING, call, check, fetch
from _cuda.kernels import Kernels, load_kernels

#: The name of an array's library, or a stream that the array itself names.
Origin: TypeAlias = str | int
#: An event, the stream that it was recorded on, and the object that keeps that stream alive.
Mark: TypeAlias = tuple[int, int, object]

_SPIN_SECONDS = 0.001
_LONGEST_SLEEP = 0.005

#: What this process has shared, by handle: its address, and the context that owns it.
_shared: dict[bytes, tuple[int, int]] = {}


class Device:
    """Calls need this GPU to be current (`enter` or `adopt_thread`), except where they say otherwise."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._cuda = driver.libcuda()
        call("cuInit", 0)
        if index >= (count := fetch(c_int, "cuDeviceGetCount")):
            raise ValueError(
                f"there is no GPU {index}, as this process sees {count}: check device= and "
                "CUDA_VISIBLE_DEVICES"
            )
        # The context that torch, CuPy and JAX use too. Unlike `cudaSetDevice`, this changes no thread's GPU.
        self._context = fetch(c_void_p, "cuDevicePrimaryCtxRetain", index)
        #: Events to use again. Whoever has finished with one from `new_event` appends it.
        self.spare_events: list[int] = []
        #: Held for each NCCL launch: NCCL forbids parallel ones on a GPU, even on different communicators.
        self.launching = threading.Lock()
        self._loading = threading.Lock()
        self._kernels: Kernels | None = None

    def enter(self) -> int | None:
        """Make this GPU current, and give what `leave` needs to undo that."""
        current = c_void_p()
        self._cuda.cuCtxGetCurrent(byref(current))
        if current.value == self._context:
            return None
        check(self._cuda.cuCtxSetCurrent(self._context))
        return current.value or 0

    def leave(self, previous: int | None) -> None:
        if previous is not None:
            self._cuda.cuCtxSetCurrent(previous)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """`enter` and `leave`, where a microsecond more does not matter."""
        previous = self.enter()
        try:
            yield
        finally:
            self.leave(previous)

    def adopt_thread(self) -> None:
        """Bind a thread of ours to this GPU, and keep its calls from spoiling a user's graph capture."""
        self.enter()
        call("cuThreadExchangeStreamCaptureMode", byref(c_int(CAPTURE_MODE_RELAXED)))

    def identity(self) -> str:
        """The same in every process that sees this GPU, whatever number it has there."""
        raw = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid_v2", raw, self.index)
        return f"GPU-{raw.raw.hex()}"

    def current_stream(self, origin: Origin) -> tuple[int, object]:
        """This thread's stream for arrays of that origin, and the object that keeps it alive."""
        if origin == "torch":
            # What Triton and torch's own compiler call: the public form takes 5 µs.
            return sys.modules["torch"]._C._cuda_getCurrentRawStream(self.index), None
        if isinstance(origin, int):
            return origin, None
        stream = (sys.modules.get("cupy") or libraries.cupy_module("cupy")).cuda.get_current_stream(
            self.index
        )
        return stream.ptr, stream

    def mark(self, origin: Origin) -> Mark | None:
        """Record an event on that stream, unless it is capturing a graph. The GPU need not be current."""
        previous = self.enter()
        try:
            stream, owner = self.current_stream(origin)
            if stream:
                capturing = c_int()
                check(self._cuda.cuStreamIsCapturing(stream, byref(capturing)))
                if capturing:
                    return None
            event = self.new_event()
            self.record(event, stream)
            return event, stream, owner
        finally:
            self.leave(previous)

    def new_event(self) -> int:
        try:
            return self.spare_events.pop()
        except IndexError:
            return fetch(c_void_p, "cuEventCreate", driver.EVENT_DISABLE_TIMING)

    def record(self, event: int, stream: int) -> None:
        if status := self._cuda.cuEventRecord(event, stream):
            check(status)

    def wait(self, stream: int, event: int) -> None:
        """Later work on the stream follows the event as it stands now."""
        if status := self._cuda.cuStreamWaitEvent(stream, event, 0):
            check(status)

    def query(self, event: int) -> int:
        """0, `PENDING` or an error. Any thread."""
        # In a thread's default mode, a query spoils the graph that any other thread is capturing.
        cuda, mode = self._cuda, byref(c_int(CAPTURE_MODE_RELAXED))
        cuda.cuThreadExchangeStreamCaptureMode(mode)
        status: int = cuda.cuEventQuery(event)
        cuda.cuThreadExchangeStreamCaptureMode(mode)
        return status

    def synchronize(self, event: int, timeout: float = math.inf) -> bool:
        """Whether the event happened in time. CUDA's own waits hold a core throughout, or wake late."""
        started = time.monotonic()
        while (status := self.query(event)) == PENDING:
            if (waited := time.monotonic() - started) > timeout:
                return False
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 20, _LONGEST_SLEEP))
        check(status)
        return True

    def new_stream(self) -> int:
        return fetch(c_void_p, "cuStreamCreate", driver.STREAM_NON_BLOCKING)

    def destroy_stream(self, stream: int) -> None:
        call("cuStreamDestroy_v2", stream)

    def allocate(self, nbytes: int, stream: int) -> int:
        """Memory in stream order: a plain free would wait for every kernel on the GPU."""
        return fetch(c_void_p, "cuMemAllocAsync", nbytes, stream)

    def free(self, pointer: int, stream: int) -> None:
        call("cuMemFreeAsync", pointer, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        check(self._cuda.cuMemcpyAsync(target, source, nbytes, stream))

    def upload(self, target: int, host: int, nbytes: int, stream: int) -> None:
        """Copy from ordinary host memory. Like `download`, it may block until the stream gets there."""
        call("cuMemcpyHtoDAsync_v2", target, host, nbytes, stream)

    def download(self, host: int, source: int, nbytes: int, stream: int) -> None:
        call("cuMemcpyDtoHAsync_v2", host, source, nbytes, stream)

    def kernels(self) -> Kernels:
        """The first call may compile them, and loading them can wait for running kernels."""
        with self._loading:
            if self._kernels is None:
                self._kernels = load_kernels(self.index)
            return self._kernels

    def share(self, nbytes: int) -> tuple[int, bytes]:
        """New memory, and the handle by which others `attach` it."""
        pointer, raw = fetch(c_void_p, "cuMemAlloc_v2", nbytes), driver.IpcHandle()
        if status := self._cuda.cuIpcGetMemHandle(byref(raw), pointer):
            self._cuda.cuMemFree_v2(pointer)
            check(status)
        _shared[bytes(raw)] = pointer, self._context
        return pointer, bytes(raw)

    def unshare(self, handle: bytes) -> None:
        """Free that memory, which nobody may still have attached. It waits for every kernel on the GPU."""
        call("cuMemFree_v2", _shared.pop(handle)[0])

    def attach(self, handle: bytes) -> int:
        """Raises RuntimeError if this GPU cannot reach the one that has the memory."""
        if handle not in _shared:
            raw = driver.IpcHandle.from_buffer_copy(handle)
            return fetch(c_void_p, "cuIpcOpenMemHandle_v2", raw, driver.IPC_LAZY_PEER_ACCESS)
        pointer, context = _shared[handle]  # CUDA will not open a handle in the process that made it
        if context != self._context:
            status = self._cuda.cuCtxEnablePeerAccess(context, 0)
            if status != driver.PEER_ACCESS_ALREADY_ENABLED:
                check(status)
        return pointer

    def detach(self, handle: bytes, pointer: int) -> None:
        if handle not in _shared:
            call("cuIpcCloseMemHandle", pointer)


_devices: dict[int, Device] = {}


def open_device(index: int) -> Device:
    """The process's one `Device` for that GPU. If nothing has used the GPU yet, this takes a while."""
    return _devices.get(index) or _devices.setdefault(index, Device(index))


def preload(index: int | None) -> None:
    """Do now what would stall a loop at the first operation: start that GPU, and import what it will need.

    It raises nothing, since the program may never use a GPU. What fails here fails again at that operation.
    """
    if index is None and not sys.modules.keys() & {"cupy", "jax", "torch"}:
        return
    with contextlib.suppress(ImportError, OSError, RuntimeError, ValueError):
        if index is not None:
            open_device(index)
        libraries.cupy_driver()
        if "torch" not in sys.modules:  # which would allocate the results itself
            libraries.cupy_module("cupy")
        libraries.library("nccl")
