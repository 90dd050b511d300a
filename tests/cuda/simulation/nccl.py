"""A simulated NCCL, with the real one's bad habits.

Kernels wait for their peers for ever. First launches, and launches into a full queue, block. NaN
loses min and max, and half precision is rounded at every step. An aborted kernel leaves garbage,
hands it to its peers, and looks successful on all of them.
"""

import collections
import functools

import numpy as np

import _cuda
from aiocomm.testing.samples import UFUNCS
from tests.cuda.simulation.kernels import numpy_dtype

QUEUE_LENGTH = 60
GARBAGE = 0xEE

_UFUNCS = {**UFUNCS, "min": np.fmin, "max": np.fmax, "avg": np.add}


def unique_id(machine):
    machine.may_block("unique_id")
    return str(next(machine.numbers)).encode()


def connect(machine, identifier, rank, size, stream):
    machine.may_block("connect")
    communicator = Communicator(machine, identifier, rank, stream)
    machine.block_until(lambda: len(communicator.clique) == size)
    if len({member.device for member in communicator.clique.values()}) < size:
        raise RuntimeError("NCCL_ERROR_INVALID_USAGE: invalid usage")
    machine.communicators.append(communicator)
    return communicator


class Communicator:
    """Stands for `_cuda.Communicator`. Set `error` for an asynchronous error, or `slow_to_stop` to
    keep kernels running after an abort."""

    def __init__(self, machine, identifier, rank, stream):
        self.rank, self.stream = rank, machine.streams[stream]
        self.device = self.stream.device
        self.error = None
        self.aborted = self.closed = self.slow_to_stop = False
        self.launches = []
        self.queued = 0
        self._machine = machine
        self._connected = set()
        self._running = None
        self._offers = collections.defaultdict(collections.deque)
        with machine.changed:
            self.clique = machine.cliques.setdefault(identifier, {})
            self.clique[rank] = self

    def bind(self, name, count, dtype, op, root):
        assert dtype in _cuda.NCCL_DTYPES and count > 0
        call = (name, count, dtype, op, root)
        blocks = {"allgather": len(self.clique), "reduce": self.rank == root}.get(name, 1)
        written = count * numpy_dtype(dtype).itemsize * blocks

        def launch(source, target):
            self._connect((name, count.bit_length()), self.clique)
            mine = {"call": call, "source": source, "target": target, "done": False}

            def kernel():
                if not mine["done"]:
                    self._running = mine
                    everyone = [self.clique[rank]._running for rank in sorted(self.clique)]
                    if all(other and other["call"] == call for other in everyone):
                        self._perform(everyone, *call)
                return mine["done"]

            self._launch(name, kernel, [(target, written)] if written else [])

        return launch

    def exchange(self, sends, receives):
        assert all(nbytes > 0 for _, _, nbytes in (*sends, *receives))
        pairs = [(self.rank, peer) for peer, _, _ in sends] + [(peer, self.rank) for peer, _, _ in receives]
        self._connected.update(pairs)
        for pair in pairs:
            self._connect(pair, pair, first=("first", pair) not in self._connected)
            self._connected.add(("first", pair))
        unsent, unreceived = list(sends), list(receives)

        def kernel():
            before = len(unsent) + len(unreceived)
            while unsent:
                peer, *offer = unsent.pop(0)
                self._offers[peer].append(offer)
            for receive in list(unreceived):
                peer, pointer, nbytes = receive
                if offers := self.clique[peer]._offers[self.rank]:
                    source, size = offers.popleft()
                    assert size == nbytes
                    self._machine.memory(pointer, nbytes)[:] = self._machine.memory(source, size)
                    unreceived.remove(receive)
            self._machine.stirred |= len(unreceived) < before
            return not unreceived and not any(self._offers.values())

        self._launch("exchange", kernel, [(pointer, nbytes) for _, pointer, nbytes in receives])

    def check(self):
        if self.aborted or self.closed:
            self._machine.faults.append("a freed communicator was polled")
        if self.error:
            raise RuntimeError(self.error)

    def close(self, *, abort):
        self._machine.may_block("close")
        if self.aborted or self.closed:
            self._machine.faults.append("a communicator was freed twice")
        self.aborted = abort
        self._machine.block_until(lambda: not self.queued or self.device.error)
        self.closed = True

    def _connect(self, key, ranks, first=False):
        if first or key not in self._connected:
            self._machine.may_block(f"the first launch of {key}")
            self._connected.add(key)
            self._machine.block_until(
                lambda: self.aborted or all(key in self.clique[rank]._connected for rank in ranks)
            )

    def _launch(self, name, kernel, targets):
        if self.closed and not self.aborted:
            self._machine.faults.append("a freed communicator was used")
        if self.queued >= QUEUE_LENGTH:
            self._machine.may_block("a launch into a full queue")
            self._machine.block_until(lambda: self.aborted or self.queued < QUEUE_LENGTH)
        if self.aborted:
            raise RuntimeError("NCCL_ERROR_INTERNAL_ERROR: internal error")

        def abortable():
            if self.error and not self.aborted:
                return False
            if not kernel():
                if self.slow_to_stop or not any(member.aborted for member in self.clique.values()):
                    return False
                self._running = None
                for pointer, nbytes in targets:
                    self._machine.memory(pointer, nbytes)[:] = GARBAGE
            self.queued -= 1
            return True

        with self._machine.changed:
            self.device.stream_at(self.stream.ptr).launch(abortable)
            self.launches.append(name)
            self.queued += 1

    @np.errstate(all="ignore")
    def _perform(self, everyone, name, count, dtype, op, root):
        size, stored = len(everyone), numpy_dtype(dtype)

        def at(pointer, elements):
            assert pointer % stored.itemsize == 0
            return self._machine.memory(pointer, elements * stored.itemsize).view(stored)

        readers = everyone[root : root + 1] if name == "broadcast" else everyone
        inputs = [at(each["source"], count * size if name == "reduce_scatter" else count) for each in readers]
        if op == "avg":
            inputs = [each * stored.type(1 / size) for each in inputs]
        result = functools.reduce(_UFUNCS[op], inputs) if op else np.concatenate(inputs)
        for rank, each in enumerate(everyone):
            if name != "reduce" or rank == root:
                share = result[rank * count :][:count] if name == "reduce_scatter" else result
                at(each["target"], share.size)[:] = share
            each["done"] = True
            self.clique[rank]._running = None
        self._machine.stirred = True
