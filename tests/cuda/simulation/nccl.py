"""libnccl's entry points, with the real one's bad habits.

Kernels wait for their peers for ever. First launches, and launches into a full queue, block. NaN
loses min and max, and half precision is rounded at every step. An aborted kernel leaves garbage,
hands it to its peers, and looks successful on all of them. Freeing waits for the whole GPU.
"""

import collections
import contextlib
import ctypes
import functools
import os
import pickle
import threading

import ml_dtypes
import numpy as np

from tests.cuda.simulation.driver import int32, put
from tests.cuda.simulation.machine import CudaError

QUEUE_LENGTH = 60
GARBAGE = 0xEE
INTERNAL_ERROR, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 3, 5, 6, 7

# In the order of nccl.h
_DTYPES = [*map(np.dtype, ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16))]
_OPS = {"sum": np.add, "prod": np.multiply, "max": np.fmax, "min": np.fmin, "avg": np.add}


class Nccl:
    version = 22809

    def __init__(self, machine):
        self.machine = machine
        self._communicators = {}
        self._group = threading.local()

    def entry_point(self, name):
        return getattr(self, name)

    def ncclGetVersion(self, result):
        put(result, self.version, ctypes.c_int)

    def ncclGetUniqueId(self, result):
        self.machine.may_block("making an id")
        name = f"nccl-{os.getpid()}-{next(self.machine.numbers)}"
        (self.machine.directory / name).mkdir()
        ctypes.memmove(result, name.encode().ljust(128, b"\0"), 128)

    def ncclCommInitRankConfig(self, result, size, identifier, rank):
        self.machine.may_block("connecting")
        if os.environ.get("NCCL_COMM_BLOCKING") == "0":
            return IN_PROGRESS
        handle, name = next(self.machine.numbers), ctypes.string_at(identifier).decode()
        self._communicators[handle] = Communicator(self.machine, name, int32(rank), int32(size))
        return put(result, handle)

    def _find(self, handle):
        communicator = self._communicators[handle]
        assert not communicator.freeing, "a communicator was used while, or after, it was freed"
        return communicator

    def ncclCommGetAsyncError(self, handle, result):
        put(result, self._find(handle).error, ctypes.c_int)

    def ncclCommRevoke(self, handle):
        assert self.version >= 22807
        self._find(handle).stop()

    def ncclCommAbort(self, handle):
        self._find(handle).free(abort=True)

    def ncclCommDestroy(self, handle):
        self._find(handle).free(abort=False)

    def ncclAllReduce(self, source, target, count, dtype, op, handle, stream):
        self._collective(handle, stream, "allreduce", source, target, count, dtype, op, 0)

    def ncclReduce(self, source, target, count, dtype, op, root, handle, stream):
        self._collective(handle, stream, "reduce", source, target, count, dtype, op, root)

    def ncclReduceScatter(self, source, target, count, dtype, op, handle, stream):
        self._collective(handle, stream, "reduce_scatter", source, target, count, dtype, op, 0)

    def ncclBroadcast(self, source, target, count, dtype, root, handle, stream):
        self._collective(handle, stream, "broadcast", source, target, count, dtype, None, root)

    def ncclAllGather(self, source, target, count, dtype, handle, stream):
        self._collective(handle, stream, "allgather", source, target, count, dtype, None, 0)

    def _collective(self, handle, stream, name, source, target, count, dtype, op, root):
        call = Call(
            name, count, _DTYPES[int32(dtype)], None if op is None else [*_OPS][int32(op)], int32(root)
        )
        self._find(handle).collective(call, source, target, stream)

    def ncclGroupStart(self):
        self._group.sends, self._group.receives = [], []

    def ncclSend(self, pointer, nbytes, _, peer, handle, stream):
        self._group.sends.append((int32(peer), pointer, nbytes))
        self._group.place = handle, stream

    def ncclRecv(self, pointer, nbytes, _, peer, handle, stream):
        self._group.receives.append((int32(peer), pointer, nbytes))
        self._group.place = handle, stream

    def ncclGroupEnd(self):
        handle, stream = self._group.place
        self._find(handle).exchange(self._group.sends, self._group.receives, stream)


Call = collections.namedtuple("Call", "name count dtype op root")
Exchange = collections.namedtuple("Exchange", "sends receives")


class Communicator:
    """Set `error` for an asynchronous error, or `slow_to_stop` to keep kernels running after an abort."""

    def __init__(self, machine, name, rank, size):
        self.machine, self.gpu, self.rank, self.size = machine, machine.current(), rank, size
        self.error = self.queued = 0
        self.stopped = self.freeing = self.closed = self.slow_to_stop = self.inside = False
        #: Each `Call` and `Exchange` so far.
        self.launches = []
        self.connected = set()
        self._prefix = f"{machine.directory}/{name}/"
        self._counts = collections.Counter()
        self._last = None
        self._post(f"rank-{rank}", (self.gpu.index, os.environ.get("NCCL_HOSTID")))
        machine.block_until(lambda: all(self._exists(f"rank-{peer}") for peer in range(size)))
        if len({self._read(f"rank-{peer}") for peer in range(size)}) < size:
            raise CudaError(INVALID_USAGE)
        machine.communicators.append(self)
        machine.held[self] = "a communicator"

    def _post(self, name, value=None):
        with open(f"{self._prefix}{self.rank}.part{threading.get_ident()}", "wb") as file:
            pickle.dump(value, file)
        os.rename(file.name, self._prefix + name)

    def _exists(self, name):
        return os.access(self._prefix + name, os.F_OK)

    def _read(self, name):
        with open(self._prefix + name, "rb") as file:
            return pickle.load(file)

    def _next(self, topic):
        self._counts[topic] += 1
        return self._counts[topic]

    def stop(self):
        self.stopped = True
        self._post("aborted")

    def free(self, abort):
        self.machine.may_block("freeing a communicator")
        assert not self.inside, "a communicator was freed while another thread was inside it"
        self.freeing = True
        if abort:
            self.stop()
        self.gpu.synchronize()
        self.closed = True
        del self.machine.held[self]

    def collective(self, call, source, target, stream):
        assert call.count > 0 and source % call.dtype.itemsize == target % call.dtype.itemsize == 0
        number, nbytes = self._next("collective"), call.count * call.dtype.itemsize
        reads = {"reduce_scatter": self.size, "broadcast": self.rank == call.root}.get(call.name, 1) * nbytes
        writes = {"allgather": self.size, "reduce": self.rank == call.root}.get(call.name, 1) * nbytes
        names = [f"{number}-{rank}" for rank in range(self.size)]

        def kernel():
            self._post(names[self.rank], (call, self.machine.memory(source, reads) if reads else None))
            while not all(map(self._exists, names)):
                yield
            calls, inputs = zip(*map(self._read, names), strict=True)
            while set(calls) != {call}:
                yield
            if number > 1:  # which everyone has now read
                os.unlink(f"{self._prefix}{number - 1}-{self.rank}")
            if writes:
                result = _result(call, [each.view(call.dtype) for each in inputs if each is not None])
                start = self.rank * nbytes if call.name == "reduce_scatter" else 0
                self.machine.memory(target, writes)[:] = result.view(np.uint8)[start : start + writes]

        # It picks its algorithm by the operator, and by sizes that are no powers of two.
        paths = [(f"{call.name}-{call.op}-{(3 * call.count).bit_length()}", range(self.size))]
        self._launch(call, kernel(), stream, paths, [(target, writes)] if writes else [])

    def exchange(self, sends, receives, stream):
        assert all(nbytes > 0 for _, _, nbytes in (*sends, *receives))
        pairs = [(self.rank, peer) for peer, _, _ in sends] + [(peer, self.rank) for peer, _, _ in receives]
        sides = ["send"] * len(sends) + ["receive"] * len(receives)
        names = [f"{a}>{b}-{self._next((side, a, b))}" for side, (a, b) in zip(sides, pairs, strict=True)]
        outgoing, incoming = names[: len(sends)], dict(zip(names[len(sends) :], receives, strict=True))

        def kernel():
            for name, (_, pointer, nbytes) in zip(outgoing, sends, strict=True):
                self._post(name, self.machine.memory(pointer, nbytes))
            while True:
                for name, (_, pointer, nbytes) in list(incoming.items()):
                    if self._exists(name) and len(data := self._read(name)) == nbytes:
                        self.machine.memory(pointer, nbytes)[:] = data
                        os.unlink(self._prefix + name)
                        del incoming[name]
                if not (incoming or any(map(self._exists, outgoing))):
                    return
                yield

        paths = [(f"{a}>{b}", (a, b)) for a, b in pairs]
        written = [(pointer, nbytes) for _, pointer, nbytes in receives]
        self._launch(Exchange(sends, receives), kernel(), stream, paths, written)

    def connect(self, paths):
        """The first use of a path blocks until the ranks on it come."""
        new = [(path, ranks) for path, ranks in paths if path not in self.connected]
        for path, _ in new:
            self.machine.may_block(f"the first launch of {path}")
            self.connected.add(path)
            self._post(f"connect-{path}-{self.rank}")
        names = [f"connect-{path}-{rank}" for path, ranks in new for rank in ranks]
        if names:
            self.machine.block_until(lambda: self.stopped or all(map(self._exists, names)))

    def _launch(self, what, kernel, handle, paths, written):
        def action():
            if not (self.error and not self.stopped) and next(kernel, True):
                pass
            elif self.slow_to_stop or not self._exists("aborted"):
                return False
            else:
                for pointer, nbytes in written:
                    self.machine.memory(pointer, nbytes)[:] = GARBAGE
            self.queued -= 1
            return True

        with self._entered():
            stream = self.machine.stream_at(handle)
            self.connect(paths)
            if self.queued >= QUEUE_LENGTH:
                self.machine.may_block("a launch into a full queue")
                self.machine.block_until(lambda: self.stopped or self.queued < QUEUE_LENGTH)
            if self.stopped:
                raise CudaError(INTERNAL_ERROR)
            with self.machine.changed:
                self._last = stream.launch(action, after=self._last)  # in order, even across streams
                self.launches.append(what)
                self.queued += 1

    @contextlib.contextmanager
    def _entered(self):
        assert self.gpu.launching is None, "two threads were launching on one GPU"
        self.gpu.launching, self.inside = threading.current_thread(), True
        try:
            yield
        finally:
            self.gpu.launching, self.inside = None, False


@np.errstate(all="ignore")
def _result(call, inputs):
    if call.op == "avg":
        inputs = [each * call.dtype.type(1 / len(inputs)) for each in inputs]
    return functools.reduce(_OPS[call.op], inputs) if call.op else np.concatenate(inputs)
