"""Simulated GPUs: memory, streams, events and arrays."""

import asyncio
import bisect
import collections
import itertools
import random
import threading
import types
import weakref

import numpy as np

import _cuda
from tests.cuda.simulation.kernels import Kernels

ILLEGAL_ADDRESS = 700


class Machine:
    def __init__(self, seed):
        self.changed = threading.Condition()
        self.faults = []
        self.streams = {}
        self.allocations = {}  # what the backend holds, by pointer
        self.communicators = []
        self.cliques = {}
        self.stirred = False  # a kernel that is still running has done something
        self.thread = threading.local()
        self.numbers = itertools.count(1000)
        self._random = random.Random(seed)
        self._devices = {}
        self._starts = []
        self._blocks = {}

    def open_device(self, index):
        with self.changed:
            if index not in self._devices:
                self._devices[index] = Device(self, index)
            return self._devices[index]

    def empty(self, shape, dtype, device):
        nbytes = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
        return Array(self, np.ndarray(shape, dtype, self.new_memory(nbytes)), device)

    def array(self, values, device=0):
        """A C-contiguous copy of a NumPy array."""
        values = np.asarray(values)
        array = self.empty(values.shape, values.dtype, device)
        array.host[...] = values
        return array

    def stream(self, device=0):
        """A stream of the user's own. `with` makes it current."""
        return Stream(self, self.open_device(device))

    def leaks(self):
        """What the backends still hold."""
        with self.changed:
            return [
                *(f"{len(block)} bytes" for block in self.allocations.values()),
                *("a stream" for stream in self.streams.values() if stream.backends),
                *("a communicator" for communicator in self.communicators if not communicator.closed),
            ]

    def new_memory(self, nbytes):
        root = np.empty(nbytes + 64, np.uint8)
        root[: 1 << 16] = 0xA5
        block = root[-root.ctypes.data % 64 :][:nbytes]
        start = block.ctypes.data
        with self.changed:
            reused = slice(*(bisect.bisect_left(self._starts, at) for at in (start, start + nbytes + 1)))
            self._starts[reused] = [start]
            self._blocks[start] = weakref.ref(root), nbytes
        return block

    def memory(self, pointer, nbytes):
        """Those bytes, which must lie within one live allocation."""
        start = self._starts[bisect.bisect_right(self._starts, pointer) - 1]
        reference, size = self._blocks[start]
        root = reference()
        if root is None or not start <= pointer <= start + size - nbytes:
            raise MemoryError(f"{nbytes} bytes at {pointer:#x} are not allocated")
        return root[pointer - root.ctypes.data :][:nbytes]

    def may_block(self, call):
        if asyncio._get_running_loop() is not None:
            self.faults.append(f"{call} can block, and was called on an event loop")

    def run(self):
        """Run all that can run."""
        with self.changed:
            while True:
                busy = [stream for stream in list(self.streams.values()) if stream.queue]
                self._random.shuffle(busy)
                self.stirred = False
                if not sum(stream.run() for stream in busy) and not self.stirred:
                    return
                self.changed.notify_all()

    def block_until(self, condition):
        with self.changed:
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.run() or condition())


class Stream:
    def __init__(self, machine, device, backends=False):
        self.machine, self.device, self.backends = machine, device, backends
        self.ptr = next(machine.numbers)
        self.queue = collections.deque()
        self.capturing = False
        machine.streams[self.ptr] = self

    def __enter__(self):
        self.device.current.stream = self
        return self

    def __exit__(self, *_):
        del self.device.current.stream

    def launch(self, kernel):
        """`kernel` is called when its turn comes, and again for as long as it returns False."""
        with self.machine.changed:
            self.queue.append(kernel)
            self.machine.changed.notify_all()

    def hold(self):
        """Keep the stream busy until the function that this gives is called."""
        released = []
        self.launch(lambda: bool(released))

        def release():
            released.append(True)
            self.machine.block_until(lambda: True)

        return release

    def synchronize(self):
        self.machine.block_until(lambda: not self.queue)

    def run(self):
        ran = 0
        while self.queue and not self.device.error:
            try:
                if self.queue[0]() is False:
                    break
            except Exception as error:
                self.machine.faults.append(repr(error))
            self.queue.popleft()
            ran += 1
        return ran


class Array:
    """Looks like a CuPy array. `host` is its memory, whatever the streams have still to do."""

    def __init__(self, machine, host, device):
        self._machine, self.host = machine, host
        self.device = types.SimpleNamespace(id=device)
        self.data = types.SimpleNamespace(ptr=host.ctypes.data)

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "size", "nbytes", "ndim", "itemsize", "flags"):
            return getattr(self.host, name)
        raise AttributeError(name)

    @property
    def __cuda_array_interface__(self):
        return {**self.host.__array_interface__, "version": 3, "stream": None}

    def viewed(self, function):
        """The view that `function` makes of a NumPy array: `x.viewed(np.transpose)`."""
        return Array(self._machine, function(self.host), self.device.id)

    def __getitem__(self, index):
        return self.viewed(lambda host: host[index])

    def __len__(self):
        return len(self.host)

    def view(self, dtype):
        return self.viewed(lambda host: host.view(dtype))

    def reshape(self, *shape):
        return self.viewed(lambda host: host.reshape(*shape))

    def get(self):
        """A NumPy copy, once the current stream has finished."""
        self._machine.open_device(self.device.id).current_stream("cupy")[1].synchronize()
        return self.host.copy()


class Device:
    """Stands for `_cuda.Device`. Set `error` for a sticky CUDA error; clear `answers` to hang queries."""

    def __init__(self, machine, index):
        self.index = index
        self.spare_events = []
        self.error = 0
        self.answers = threading.Event()
        self.answers.set()
        self.current = threading.local()
        self.default_stream = Stream(machine, self)
        self.queries = 0
        self._machine = machine
        self._happened = {}
        self._holders = collections.Counter()
        self._kernels = None

    def enter(self):
        previous = getattr(self._machine.thread, "device", -1)
        self._machine.thread.device = self.index
        return previous

    def leave(self, previous):
        self._machine.thread.device = previous

    def adopt_thread(self):
        self.enter()

    def stream_at(self, pointer):
        if getattr(self._machine.thread, "device", -1) != self.index:
            self._machine.faults.append(f"device {self.index} was used without being current")
        self.check(self.error)
        return self._machine.streams[pointer]

    def check(self, status):
        if status:
            raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered")

    def identity(self):
        return f"GPU-{self.index}"

    def current_stream(self, origin):
        stream = getattr(self.current, "stream", self.default_stream)
        return stream.ptr, stream

    def mark(self, origin):
        pointer, stream = self.current_stream(origin)
        if stream.capturing:
            return None
        event, previous = self.new_event(), self.enter()
        try:
            self.record(event, pointer)
        finally:
            self.leave(previous)
        return event, pointer, stream

    def new_event(self):
        with self._machine.changed:
            if self.spare_events:
                return self.spare_events.pop()
            event = next(self._machine.numbers)
            self._happened[event] = [True]
            return event

    def record(self, event, stream):
        target = self.stream_at(stream)
        happened = self._happened[event] = []
        target.launch(lambda: happened.append(True))

    def wait(self, stream, event):
        happened = self._happened[event]
        self.stream_at(stream).launch(lambda: bool(happened))

    def query(self, event):
        self.answers.wait()
        self.queries += 1
        self._machine.run()
        return self.error or (0 if self._happened[event] else _cuda.PENDING)

    def synchronize(self, event):
        self._machine.may_block("synchronize")
        self._machine.block_until(lambda: self.error or self._happened[event])
        self.check(self.error)

    def new_stream(self):
        return Stream(self._machine, self, backends=True).ptr

    def destroy_stream(self, stream):
        with self._machine.changed:
            if self._machine.streams.pop(stream).queue and not self.error:
                self._machine.faults.append("a stream was destroyed before its kernels had ended")

    def allocate(self, nbytes, stream):
        self._machine.may_block("allocate")
        block = self._machine.new_memory(nbytes)
        self._machine.allocations[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, pointer, stream):
        self.stream_at(stream).launch(lambda: self._machine.allocations.__delitem__(pointer))

    def copy(self, target, source, nbytes, stream):
        Kernels(self._machine, self).copy_segments([(target, source, nbytes)], stream)

    def kernels(self):
        self._machine.may_block("compiling")
        if self._kernels is None:
            self._kernels = Kernels(self._machine, self)
        return self._kernels

    def share(self, nbytes):
        handle = str(self.allocate(nbytes, 0)).encode()
        return self.attach(handle), handle

    def attach(self, handle):
        self._machine.may_block("attach")
        with self._machine.changed:
            if int(handle) not in self._machine.allocations:
                raise RuntimeError("CUDA_ERROR_INVALID_HANDLE: invalid resource handle")
            self._holders[int(handle)] += 1
        return int(handle)

    def detach(self, pointer):
        self._machine.may_block("detach")
        with self._machine.changed:
            self._holders[pointer] -= 1
            if not self._holders[pointer]:
                del self._machine.allocations[pointer]
