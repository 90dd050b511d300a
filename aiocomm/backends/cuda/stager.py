"""A lane's stream, and everything on it that reads or writes the caller's arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias

import _cuda
from aiocomm._arrays.device import strided_layout
from aiocomm._compat import RLock
from aiocomm.backends.cuda import transfers
from aiocomm.backends.cuda.job import CudaJob
from aiocomm.backends.cuda.transfers import Reduction, Window

Scratch: TypeAlias = Literal["outgoing", "incoming"]

# CUDA and NCCL block a launch when their queues are full, so the thread runs at most two batches ahead.
_BATCH = 32


class StoppedError(Exception):
    """The lane was aborted, so the job under way goes no further."""


def weight_of(nbytes: int) -> int:
    """What an NCCL launch takes of the queues, where a kernel of ours takes 1. About 60 can fill them."""
    return 4 if nbytes < 1 << 16 else 8


class Stager:
    """Other threads than the lane's may call `halt`, `withdraw` and `fence`."""

    def __init__(self, device: _cuda.Device) -> None:
        self.device = device
        self.stream = 0
        self.halted = False
        self._job: CudaJob | None = None
        #: Held while the caller's arrays are given to a launch, so that taking them back cannot race it.
        self.gate = RLock()  # the garbage collector may abort an unclosed group on any thread
        self._scratch: dict[Scratch, tuple[int, int]] = {}
        self._batch_ends: list[int] = []
        self._spent = 0

    def open(self) -> None:
        self.stream = self.device.new_stream()

    def begin(self, job: CudaJob) -> None:
        self._job = job
        for event, _, _ in job.marks + (job.partner.marks if job.partner else []):
            self.device.wait(self.stream, event)

    def end(self) -> None:
        self._job = None
        for name, (_, nbytes) in list(self._scratch.items()):
            if nbytes > 2 * transfers.BUCKET_BYTES:
                self._release(name)

    def touch(self, launch: Callable[..., object], *arguments: object, weight: int = 1) -> bool:
        """Launch something that uses the job's arrays, unless the caller has taken them back."""
        assert self._job is not None
        with self.gate:
            if self.halted:
                raise StoppedError
            if self._job.withdrawn:
                return False
            launch(*arguments)
        self.pace(weight)
        return True

    def pace(self, weight: int) -> None:
        """Count a launch, and wait if the GPU is too far behind."""
        self._spent += weight
        if self._spent >= _BATCH:
            self._spent = 0
            self._batch_ends.append(self._mark())
            if len(self._batch_ends) > 1:
                self._sleep_until(self._batch_ends.pop(0))

    def drain(self, timeout: float = math.inf) -> bool:
        """Wait for all that has been launched, and say whether it ended in time."""
        return self._sleep_until(self._mark(), timeout)

    def scratch(self, name: Scratch, nbytes: int) -> int:
        """A buffer whose contents last until it is asked for with a greater size."""
        pointer, size = self._scratch.get(name, (0, 0))
        if size < nbytes:
            self._release(name)
            size = max(nbytes, min(2 * size, transfers.BUCKET_BYTES))
            pointer = self.device.allocate(size, self.stream)
            self._scratch[name] = pointer, size
        return pointer

    def readable(self, window: Window) -> int:
        """The window's address, or that of a packed copy in the outgoing buffer."""
        if not (pointer := window.pointer()):
            pointer = self.scratch("outgoing", window.nbytes)
            self.pack(window, pointer)
        return pointer

    def pack(self, window: Window, packed: int) -> None:
        self._copy(window, packed, unpack=False)

    def unpack(self, packed: int, window: Window) -> None:
        self._copy(window, packed, unpack=True)

    def combine(self, sources: Sequence[int], reduction: Reduction, target: Window) -> None:
        """Reduce packed operands into `target`, by way of the outgoing buffer if it is not plain."""
        direct = target.pointer()
        pointer = direct or self.scratch("outgoing", target.nbytes)
        self.combine_packed(sources, reduction, pointer, target.nbytes)
        if not direct:
            self.unpack(pointer, target)

    def combine_packed(self, sources: Sequence[int], reduction: Reduction, target: int, nbytes: int) -> None:
        dtype, itemsize, op, divisor = reduction
        combine = self.device.kernels().combine
        self.touch(combine, target, sources, nbytes // itemsize, dtype, op, divisor, self.stream)

    def convert(self, target: int, source: int, nbytes: int, reduction: Reduction, *, widen: bool) -> None:
        """Turn `nbytes` of half precision into float32, or the other way."""
        convert = self.device.kernels().convert
        self.touch(
            convert, target, source, nbytes // 2, reduction.dtype, widen, reduction.divisor, self.stream
        )

    def halt(self) -> None:
        with self.gate:
            self.halted = True

    def withdraw(self, job: CudaJob) -> None:
        with self.gate:
            job.withdrawn = True
        if job is self._job or job.launched:
            self.fence([job])

    def fence(self, jobs: Iterable[CudaJob]) -> None:
        """Order the jobs' callers' streams after all that has been launched."""
        streams = {stream for job in jobs for _, stream, _ in (job.first_run or job).marks}
        # After a CUDA error these calls fail, but so does everything else on the GPU.
        with self.gate, contextlib.suppress(RuntimeError), self.device.current():
            if self.stream and streams:
                event = self._mark()
                for stream in streams:
                    self.device.wait(stream, event)
                self.device.spare_events.append(event)

    def close(self) -> None:
        """Wait for the kernels to end, and free everything."""
        if not self.stream:
            return
        with contextlib.suppress(RuntimeError):  # a GPU that has met a CUDA error frees nothing
            for name in list(self._scratch):
                self._release(name)
            self.drain()
        with self.gate:
            stream, self.stream = self.stream, 0
        self.device.spare_events += self._batch_ends
        with contextlib.suppress(RuntimeError):
            self.device.destroy_stream(stream)

    def _mark(self) -> int:
        event = self.device.new_event()
        self.device.record(event, self.stream)
        return event

    def _sleep_until(self, event: int, timeout: float = math.inf) -> bool:
        ended = self.device.synchronize(event, timeout)
        self.device.spare_events.append(event)
        return ended

    def _release(self, name: Scratch) -> None:
        if name in self._scratch:
            self.device.free(self._scratch.pop(name)[0], self.stream)

    def _copy(self, window: Window, packed: int, unpack: bool) -> None:
        segments = []
        for view, start, offset, nbytes in window.parts():
            here, there = packed + offset, view.pointer + start
            if view.plain:
                segments.append((there, here, nbytes) if unpack else (here, there, nbytes))
                if len(segments) == _cuda.MAX_SEGMENTS:
                    self._copy_segments(segments)
                    segments = []
            else:
                copy = self.device.kernels().copy_strided
                self.touch(copy, strided_layout(view), start, nbytes, here, unpack, self.stream)
        if segments:
            self._copy_segments(segments)

    def _copy_segments(self, segments: list[tuple[int, int, int]]) -> None:
        if len(segments) == 1:
            self.touch(self.device.copy, *segments[0], self.stream)
        else:
            self.touch(self.device.kernels().copy_segments, segments, self.stream)
