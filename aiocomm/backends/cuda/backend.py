"""The `Backend` for arrays on a GPU."""

from __future__ import annotations

import asyncio
import functools
import math
import threading
from collections import deque

import _cuda
from aiocomm._arrays import View
from aiocomm._runtime import monitor
from aiocomm.backends.cuda.job import CudaJob
from aiocomm.backends.cuda.lane import PATIENCE_SECONDS, CudaLane
from aiocomm.backends.cuda.link import CommGroup
from aiocomm.backends.cuda.messages import Pairs
from aiocomm.backends.cuda.placement import CudaOptions, open_link
from aiocomm.backends.cuda.poller import Poller
from aiocomm.backends.cuda.watchdog import Watchdog
from aiocomm.backends.protocol import BackendContext, Operation

_REDUCIBLE = _cuda.NCCL_DTYPES | {"bool", "int16", "uint16", "complex64", "complex128"}
#: How long after `abort` the communicators are aborted even if the peers have not been told.
_TELLING_SECONDS = 0.25


class CudaBackend:
    """One generation of one group, on one GPU. Lanes are made when first used."""

    def __init__(self, context: BackendContext, device: int, options: CudaOptions) -> None:
        self._context = context
        self._open_link = functools.partial(open_link, options=options, pairs=Pairs())
        self._device = _cuda.open_device(device)
        self._rank, self._alone = context.rank, context.world_size == 1
        self._lanes: dict[str, CudaLane] = {}
        self._poller = Poller(context, self._device)
        self._watchdog = Watchdog(context, self._device, self._poller.busy)
        self._to_self: dict[str, deque[CudaJob]] = {"send": deque(), "recv": deque()}
        self._aborted = self._stopped = False
        context.when_broken(self._abort_lanes)

    def prepare(self, operation: Operation) -> CudaJob:
        device = self._device
        reduces = operation.reduction is not None
        sources, targets = operation.sources, operation.targets
        origins: list[_cuda.Origin] = []
        marks: list[_cuda.Mark] = []
        for view in sources if targets is sources else (*sources, *targets):
            if view.device != device.index or not view.plain or view.dtype.name not in _REDUCIBLE:
                _check(view, device.index, reduces)
            if (origin := view.stream or view.library) not in origins:
                if (mark := device.mark(origin)) is None:
                    raise ValueError(
                        "the current CUDA stream is capturing a graph, and a captured operation could not "
                        "be watched for completion or failure: communicate outside the capture"
                    )
                origins.append(origin)
                marks.append(mark)
        job: CudaJob | None = operation.prepared
        if job is None:
            return CudaJob(device, marks[0][0], origins, marks) if marks else self._unmarked_job()
        job.marks += marks  # the targets came later, maybe on another stream
        return job

    def start(self, operation: Operation) -> None:
        if self._aborted or self._stopped:
            return
        job: CudaJob = operation.prepared
        if job.withdraw is not None:  # a send again: it follows its first run, and so the caller's stream
            first_run = job.first_run or job
            job = operation.prepared = self._unmarked_job()
            job.first_run = first_run
        channel = operation.channel
        if channel == "message":
            if operation.peer == self._rank:
                self._start_to_self(job, operation)
                return
            ends = (self._rank, operation.peer) if operation.kind == "send" else (operation.peer, self._rank)
            lane = self._lane(f"{ends[0]}>{ends[1]}", ends)
        elif self._alone and len(job.marks) == 1 and _moves_nothing(operation):
            job.launched = True  # it ends when the caller's stream reaches it
            if self._device.query(job.event) == 0:
                self._context.succeed(operation)
            else:
                self._await_caller(job, operation)
            return
        else:
            lane = self._lanes.get(channel) or self._lane(channel, range(self._context.world_size))
        job.operation, job.withdraw = operation, lane.stager.withdraw
        lane.submit(job, operation)
        self._watch(lane)

    def poll(self) -> None:
        """Report what has ended, now: a deadline may have fired only because the loop was late."""
        self._poller.poll(math.inf)

    def block_current_stream(self, operation: Operation) -> None:
        """Order the calling thread's current stream after the operation, blocking until its launch."""
        job: CudaJob = operation.prepared
        if not job.launched:
            self._wait_for_launch(job)
        device = self._device
        previous = device.enter()
        try:
            for origin in job.origins:
                caller = device.current_stream(origin)
                device.wait(caller[0], job.event)
        finally:
            device.leave(previous)

    def withdraw(self, operation: Operation) -> None:
        job: CudaJob = operation.prepared
        if job.withdraw is None:
            job.withdrawn = True
        else:
            job.withdraw(job)

    def abort(self) -> None:
        if not self._aborted:
            self._aborted = True
            self._poller.stop()
            for lane in self._lanes.values():
                lane.drop()
            monitor.call(lambda: monitor.loop().call_later(_TELLING_SECONDS, self._abort_lanes))

    async def close(self) -> None:
        """Return once our kernels have ended. The lanes go on to free themselves, even if it is cancelled."""
        if self._context.broken:
            self.abort()
        self._poller.stop()
        if not self._aborted:
            self._stopped = True
            for lane in self._lanes.values():
                if lane.jobs:  # a withdrawn receive
                    lane.drop()
                lane.stop(abort=bool(lane.jobs))
        # A lane with no link has launched nothing, and NCCL cannot be stopped while it waits for a
        # rank that died as they connected.
        lanes = [lane for lane in self._lanes.values() if lane.link is not None]
        for lane in lanes:
            await asyncio.wrap_future(lane.ended)
        if lanes and not self._aborted:
            await asyncio.wait([asyncio.wrap_future(lane.freed) for lane in lanes], timeout=PATIENCE_SECONDS)
        await self._poller.stopped()
        for jobs in (*(lane.jobs for lane in self._lanes.values()), *self._to_self.values()):
            while jobs:
                job = jobs.pop()
                job.operation = job.partner = None

    def _lane(self, name: str, members: range | tuple[int, ...]) -> CudaLane:
        if (lane := self._lanes.get(name)) is None:
            group = CommGroup(self._context, name, members)
            lane = CudaLane(
                self._context, self._device, group, self._open_link, self._poller.wake_from_any_thread
            )
            self._lanes[name] = lane
            if self._stopped:  # the monitor thread has just stopped the others
                lane.stop(abort=True)
        return lane

    def _watch(self, lane: CudaLane) -> None:
        self._poller.busy[lane] = None
        self._poller.wake_from_any_thread()
        if not self._watchdog.armed:
            self._watchdog.arm()

    def _await_caller(self, job: CudaJob, operation: Operation) -> None:
        lane = self._lane("self", (self._rank,))
        job.operation, job.withdraw = operation, lane.stager.withdraw
        lane.jobs.append(job)
        self._watch(lane)

    def _start_to_self(self, job: CudaJob, operation: Operation) -> None:
        lane = self._lane("self", (self._rank,))
        job.operation, job.withdraw = operation, lane.stager.withdraw
        self._to_self[operation.kind].append(job)
        if all(self._to_self.values()):
            send, receive = self._to_self["send"].popleft(), self._to_self["recv"].popleft()
            receive.partner = send
            for each in (receive, send):
                assert each.operation is not None
                lane.submit(each, each.operation)
                self._watch(lane)

    def _unmarked_job(self) -> CudaJob:
        with self._device.current():
            return CudaJob(self._device, self._device.new_event(), [], [])

    def _wait_for_launch(self, job: CudaJob) -> None:
        if job.withdraw is None and asyncio._get_running_loop() is self._context.loop:
            raise RuntimeError("this operation has not started, and cannot while its loop is blocked")
        job.waiter = job.waiter or threading.Event()
        while not job.launched:
            if self._aborted or self._stopped or self._context.broken:
                raise RuntimeError("the operation was never launched, because the group broke or closed")
            job.waiter.wait(0.01)

    def _abort_lanes(self) -> None:
        self._stopped = True
        for lane in list(self._lanes.values()):
            lane.stop(abort=True)


def _moves_nothing(operation: Operation) -> bool:
    """Of an operation in a group of one. Views are equal only if they are the same."""
    sources, targets = operation.sources, operation.targets
    return targets is sources or not targets or list(targets) == list(sources)


def _check(view: View, device: int, reduces: bool) -> None:
    if view.device != device:
        raise ValueError(
            f"this array is on GPU {view.device}, and the group's is GPU {device}: move it there, "
            "or make another group with device="
        )
    if reduces and view.dtype.name not in _REDUCIBLE:
        raise TypeError(f"{view.dtype.name} cannot be reduced on a GPU: convert it to a type such as float64")
    if view.negative and view.dtype.category not in ("float", "complex"):
        raise ValueError(f"pass x.resolve_neg() for a lazily negated GPU tensor of {view.dtype.name}")
