"""Jobs that run in one order: a stream, a link, and a thread for every call that can block.

Ordered collectives, tagged ones and each direction between two ranks have a lane each, so that none
waits for another's peers.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import TypeAlias

import _cuda
from aiocomm._runtime import shutdown
from aiocomm.backends.cuda.job import CudaJob
from aiocomm.backends.cuda.link import CachedLaunch, CommGroup, CudaLink
from aiocomm.backends.cuda.stager import Stager, StoppedError, weight_of
from aiocomm.backends.protocol import BackendContext, Operation

logger = logging.getLogger(__name__)

#: The loop launches only below this weight in flight, well before a full queue would block it.
MAX_LOAD = 128
#: Time for news of a failure to reach the peers, before an aborted kernel can hand them garbage.
NOTICE_SECONDS = 0.02
#: A peer's death also shows as an NCCL error. This long is left for the better explanation to arrive.
EXPLANATION_SECONDS = 0.1
#: How long to wait for NCCL to free a communicator, which can be behind any kernel on the GPU.
PATIENCE_SECONDS = 2.0

#: (key, source, target, nbytes)
_PlainCall: TypeAlias = tuple[Hashable, int, int, int]

_THREAD_WEIGHT = 16
_MAX_CACHED_LAUNCHES = 4096
_stopped_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class CudaLane:
    def __init__(
        self,
        context: BackendContext,
        device: _cuda.Device,
        group: CommGroup,
        open_link: Callable[[CommGroup, Stager], CudaLink],
        on_launch: Callable[[], None],
    ) -> None:
        #: Started and not yet seen to end, oldest first.
        self.jobs: deque[CudaJob] = deque()
        #: The weight in flight is the difference. Each has one writer at a time.
        self._weight_started = self.weight_ended = 0
        self.stager = Stager(device)
        self.link: CudaLink | None = None
        #: After `stop`, these say that the lane's kernels have ended, and then that it holds nothing.
        self.ended, self.freed = _milestone(), _milestone()
        self._context, self._device, self._group = context, device, group
        self._open_link, self._on_launch = open_link, on_launch
        self._cached_launches: dict[Hashable, CachedLaunch] = {}
        self._queue: queue.SimpleQueue[CudaJob | None] = queue.SimpleQueue()
        self._given = self._taken = 0  # each has one writer
        self._thread = threading.Thread(target=self._work, name=f"aiocomm-cuda-{group.name}", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        """Whether its thread has nothing to launch."""
        return self._given == self._taken

    def submit(self, job: CudaJob, operation: Operation) -> None:
        """Launch the job here if that cannot block, or else on the thread."""
        self.jobs.append(job)
        load = self._weight_started - self.weight_ended
        if not self.idle or load >= MAX_LOAD or not self._repeat(job, operation):
            job.weight = _THREAD_WEIGHT
            self._given += 1
            self._queue.put(job)
        self._weight_started += job.weight

    def drop(self) -> None:
        """Launch nothing more, and order the callers' streams after what has been."""
        self.stager.halt()
        self.stager.fence(self.jobs)

    def stop(self, abort: bool) -> None:
        """Begin to free everything. Any thread; only the first call counts."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._group.stopping.set_result(abort)
            _stopped_threads.add(self._thread)
            if abort:
                # One stuck communicator can block another's abort, so each has a thread.
                threading.Thread(target=self._interrupt, name="aiocomm-cuda-abort", daemon=True).start()
            else:
                self._queue.put(None)

    def _repeat(self, job: CudaJob, operation: Operation) -> bool:
        plain = _plain_call(operation)
        if plain is None or (cached := self._cached_launches.get(plain[0])) is None:
            return False
        launching = self._device.launching
        return _cuda.call_holding(launching, self._launch, job, operation, cached, plain, blocking=False)

    def _launch(self, job: CudaJob, operation: Operation, cached: CachedLaunch, plain: _PlainCall) -> None:
        device, stager = self._device, self.stager
        _, source, target, nbytes = plain
        previous = None
        try:
            previous = device.enter()
            with stager.gate:
                if stager.halted:
                    return
                for event, _, _ in job.marks:
                    device.wait(stager.stream, event)
                cached(source, target)
                device.record(job.event, stager.stream)
        except _cuda.ClosedError:
            return
        except RuntimeError as error:
            self._context.fail(operation, str(error))
            return
        finally:
            device.leave(previous)
        job.weight = weight_of(nbytes)
        job.set_launched()

    def _work(self) -> None:
        try:
            while self._run_next():
                self._taken += 1
            self._free()
        except Exception:
            logger.exception("could not free the GPU resources of lane %s", self._group.name)
        finally:
            if not self.ended.done():
                self.ended.set_result(None)
            self.freed.set_result(None)

    def _run_next(self) -> bool:
        if (job := self._queue.get()) is None:
            return False
        operation = job.operation
        if operation is None or self.stager.halted or self._group.stopping.done():
            return True
        try:
            self._run(job, operation)
        except StoppedError:
            self.stager.halt()
        except Exception as error:
            self.stager.halt()
            concurrent.futures.wait([self._group.stopping], EXPLANATION_SECONDS)
            if not self._group.stopping.done():
                logger.debug("%s failed on the GPU", operation.kind, exc_info=True)
                self._context.fail(operation, str(error) or repr(error))
        if self.stager.halted:
            self.stager.fence([job])  # a launch that was blocked may have come after `drop`
        return True

    def _run(self, job: CudaJob, operation: Operation) -> None:
        stager = self.stager
        if self.link is None:
            self._device.adopt_thread()
            stager.open()
            self.link = self._open_link(self._group, stager)
            if self._group.stopping.done():
                raise StoppedError
        stager.begin(job)
        cached = self.link.run(job)
        self._device.record(job.event, stager.stream)
        if cached is not None and (plain := _plain_call(operation)) is not None:
            if len(self._cached_launches) >= _MAX_CACHED_LAUNCHES:
                self._cached_launches.clear()
            self._cached_launches[plain[0]] = cached
        job.set_launched()
        stager.end()
        self._on_launch()

    def _interrupt(self) -> None:
        if self.jobs:
            time.sleep(NOTICE_SECONDS)
        self._queue.put(None)
        if self.link is not None:
            self._device.adopt_thread()
            self.link.interrupt()

    def _free(self) -> None:
        self.stager.halt()
        self.stager.close()
        self.ended.set_result(None)
        if self.link is not None:
            self.link.close(self._group.stopping.result())


def _milestone() -> concurrent.futures.Future[None]:
    future: concurrent.futures.Future[None] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()  # so that no waiter can cancel it
    return future


def _plain_call(operation: Operation) -> _PlainCall | None:
    """For an operation on at most one plain array each way."""
    sources, targets = operation.sources, operation.targets
    if len(sources) > 1 or len(targets) > 1 or not (sources or targets):
        return None
    source = sources[0] if sources else targets[0]
    target = targets[0] if targets else source
    if not (source.plain and target.plain):
        return None
    nbytes = source.nbytes
    key = (operation.kind, operation.reduction, operation.peer, source.dtype, nbytes, source is target)
    if operation.send_bytes or operation.recv_bytes:
        return (key, *operation.send_bytes, *operation.recv_bytes), source.pointer, target.pointer, nbytes
    return key, source.pointer, target.pointer, nbytes


@shutdown.register
def _let_aborts_finish() -> None:
    # NCCL's threads can crash if CUDA is unloaded beneath them.
    deadline = time.monotonic() + PATIENCE_SECONDS
    for thread in list(_stopped_threads):
        thread.join(max(0, deadline - time.monotonic()))
