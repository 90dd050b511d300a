"""Simulated GPUs: memory, streams, events, and the hardware queues that run them.

Work runs late and in a seeded random order, so a missing wait gives a wrong result. Freed memory is
overwritten as soon as its stream allows. What ranks share is in files, so they can be processes too.
"""

import asyncio
import bisect
import collections
import itertools
import math
import os
import random
import threading
import time
import weakref
from pathlib import Path

import numpy as np

INVALID_CONTEXT, INVALID_HANDLE, ILLEGAL_ADDRESS = 201, 400, 700
UNINITIALISED = 0xA5


class CudaError(RuntimeError):
    def __init__(self, status):
        self.status = status


def faults_in(directory):
    return [path.read_text() for path in Path(directory).glob("fault-*")]


class Machine:
    """Streams share `queues` hardware queues, and a GPU runs at most `resident` kernels at once."""

    def __init__(
        self,
        directory,
        *,
        seed=0,
        gpus=9,
        queues=math.inf,
        resident=4,
        peer_access=True,
        opens_own_handles=False,
    ):
        self.directory = Path(directory)
        self.queues = int(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", 0)) or queues
        self.resident, self.peer_access = resident, peer_access
        self.opens_own_handles = opens_own_handles
        self.changed = threading.Condition()
        self.numbers = itertools.count(1000)
        self.initialised = False  # by cuInit, or by a library that the program used
        self.thread = threading.local()
        self.streams = {}
        #: What the backends hold, by its handle or address: a description of each.
        self.held = {}
        self.communicators = []
        self.gpus = [Gpu(self, index) for index in range(gpus)]
        self._random = random.Random(seed)
        self._starts, self._blocks = [], {}
        self._pool = collections.defaultdict(list)
        self._returned = collections.deque()

    # For tests

    def array(self, values, device):
        """A CuPy array that holds a C-contiguous copy of `values` already, whatever the streams are doing."""
        values = np.asarray(values)
        memory = self.lease(values.nbytes, self.gpus[device].start().default_stream, settled=True)
        array = self.cupy.ndarray(np.ndarray(values.shape, values.dtype, memory), device)
        array.host[...] = values
        return array

    def stream(self, device):
        """A stream of the user's own. `with` makes it CuPy's current one."""
        return Stream(self.gpus[device].start())

    @property
    def faults(self):
        return faults_in(self.directory)

    def forgive(self):
        for path in self.directory.glob("fault-*"):
            path.unlink()

    def leaks(self):
        """What the backends still hold, once their threads have had time to free it."""
        deadline = time.monotonic() + 10
        self.block_until(lambda: not self.held or time.monotonic() > deadline)
        return list(self.held.values())

    # For the libraries

    def fault(self, text):
        (self.directory / f"fault-{time.monotonic_ns()}").write_text(text)

    def may_block(self, call):
        if asyncio._get_running_loop() is not None:
            self.fault(f"{call} can block, and was called on an event loop")

    def current(self):
        if (gpu := getattr(self.thread, "gpu", None)) is None:
            raise CudaError(INVALID_CONTEXT)
        return gpu

    def runtime_gpu(self):
        """As CUDA's runtime: on a thread that has chosen no GPU, it starts the first."""
        self.thread.gpu = getattr(self.thread, "gpu", None) or self.gpus[0]
        return self.thread.gpu.start()

    def stream_at(self, handle):
        """The stream for a launch, which must be on the current GPU."""
        gpu = self.current()
        stream = gpu.default_stream if handle in (0, 1) else self.streams.get(handle)
        if stream is None or stream.gpu is not gpu:
            raise CudaError(INVALID_HANDLE)
        if gpu.error:
            raise CudaError(gpu.error)
        return stream

    def add_block(self, memory, gpu):
        block = Block(memory, gpu)
        with self.changed:
            bisect.insort(self._starts, block.start)
            self._blocks[block.start] = block
        return block

    def block_at(self, pointer):
        return self._blocks[self._starts[bisect.bisect_right(self._starts, pointer) - 1]]

    def memory(self, pointer, nbytes):
        """Those bytes, which must lie within one live allocation."""
        block = self.block_at(pointer)
        if not block.live or not block.start <= pointer <= block.start + len(block.memory) - nbytes:
            raise MemoryError(f"{nbytes} bytes at {pointer:#x} are not allocated")
        return block.memory[pointer - block.start :][:nbytes]

    def take(self, nbytes, stream, settled=False):
        """A block that is the caller's from this point of the stream on, or with `settled` from now on."""
        with self.changed:
            self._take_back()
            pool = self._pool[stream, nbytes]
            if pool and not (settled and pool[0].live):
                block = pool.pop(0)
            else:
                spare = np.empty(nbytes + 256, np.uint8)
                block = self.add_block(spare[-spare.ctypes.data % 256 :][:nbytes], stream.gpu)
                block.spoil()
            if settled:
                block.revive()
            else:
                stream.copy(block.revive)
            return block

    def give(self, block, stream):
        with self.changed:
            stream.copy(block.spoil)
            self._pool[stream, len(block.memory)].append(block)

    def lease(self, nbytes, stream, settled=False):
        """Bytes that return to the stream's pool with the last array that uses them."""
        block = self.take(nbytes or 1, stream, settled)
        memory = np.frombuffer(block.memory.data, np.uint8)
        weakref.finalize(memory, self._returned.append, (block, stream)).atexit = False
        return memory

    def _take_back(self):
        while self._returned:
            self.give(*self._returned.popleft())

    def run(self):
        """Run all that can run."""
        with self.changed:
            self._take_back()
            while sum(gpu.step(self._random) for gpu in self.gpus if gpu.pending):
                self.changed.notify_all()

    def block_until(self, condition):
        with self.changed:
            while not (self.run() or condition()):
                self.changed.wait(0.002)  # other processes cannot notify


class Block:
    def __init__(self, memory, gpu):
        self.memory, self.gpu, self.start = memory, gpu, memory.ctypes.data
        self.live = True

    def revive(self):
        self.live = True

    def spoil(self):
        self.live = False
        self.memory[: 1 << 16] = UNINITIALISED


class Launch:
    """`action` is called when its turn comes, and again for as long as it returns False."""

    def __init__(self, stream, action, is_kernel, after):
        self.stream, self.action, self.is_kernel, self.after = stream, action, is_kernel, after
        self.done = False


class Gpu:
    """Set `error` for a sticky CUDA error, and clear `answers` to hang queries."""

    def __init__(self, machine, index):
        self.machine, self.index = machine, index
        self.started = False
        self.error = self.queries = self.events = self.pending = 0
        self.answers = threading.Event()
        self.answers.set()
        self.peers = set()
        self.launching = None  # the thread that is inside an NCCL launch
        self.current = threading.local()
        self.queues = collections.defaultdict(collections.deque)
        self.running = {}
        self.default_stream = Stream(self)

    def start(self):
        self.started = self.machine.initialised = True
        return self

    def current_stream(self):
        return getattr(self.current, "streams", [self.default_stream])[-1]

    def synchronize(self):
        """Wait for all that has been launched, as a free does."""
        with self.machine.changed:
            last = [stream.last for stream in list(self.machine.streams.values()) if stream.gpu is self]
            self.machine.block_until(lambda: self.error or all(each is None or each.done for each in last))

    def step(self, shuffler):
        """A queue starts its launches in order, so one that cannot start yet holds up the other streams."""
        if self.error:
            return 0
        moved = sum(self._continue(launch) for launch in list(self.running.values()))
        queues = [queue for queue in self.queues.values() if queue]
        shuffler.shuffle(queues)
        for queue in queues:
            while queue and self._may_start(queue[0]):
                launch = self.running[queue[0].stream] = queue[0]
                queue.popleft()
                self._continue(launch)
                moved += 1
        return moved

    def _may_start(self, launch):
        if launch.stream in self.running or not (launch.after is None or launch.after.done):
            return False
        kernels = sum(each.is_kernel for each in self.running.values())
        return not launch.is_kernel or kernels < self.machine.resident

    def _continue(self, launch):
        try:
            if launch.action() is False:
                return False
        except Exception as error:
            self.machine.fault(repr(error))
        launch.done, launch.action, launch.after = True, None, None
        del self.running[launch.stream]
        self.pending -= 1
        return True


class Stream:
    def __init__(self, gpu):
        self.gpu, self.machine = gpu, gpu.machine
        self.handle = next(self.machine.numbers)
        self.capturing = False
        self.last = None
        self.machine.streams[self.handle] = self

    @property
    def ptr(self):
        return 0 if self is self.gpu.default_stream else self.handle

    @property
    def busy(self):
        return not (self.last is None or self.last.done)

    def __enter__(self):
        vars(self.gpu.current).setdefault("streams", [self.gpu.default_stream]).append(self)
        return self

    def __exit__(self, *_):
        self.gpu.current.streams.pop()

    def launch(self, action, *, is_kernel=True, after=None):
        with self.machine.changed:
            self.last = Launch(self, action, is_kernel, after)
            self.gpu.queues[self.handle % self.machine.queues].append(self.last)
            self.gpu.pending += 1
            return self.last

    def copy(self, action):
        return self.launch(action, is_kernel=False)

    def record(self):
        return self.copy(lambda: None)

    def wait(self, launch):
        self.launch(lambda: None, is_kernel=False, after=launch)

    def hold(self):
        """Keep the stream busy until the function that this gives is called."""
        released = []
        self.copy(lambda: bool(released))

        def release():
            released.append(True)
            self.machine.run()

        return release

    def synchronize(self):
        end = self.record()
        self.machine.block_until(lambda: end.done or self.gpu.error)
        if self.gpu.error:
            raise CudaError(self.gpu.error)
