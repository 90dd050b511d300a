"""Ranks on different GPUs: NCCL's own collectives where they give the right answer, else sends."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import TypeAlias

import _cuda
from aiocomm.backends.cuda import transfers
from aiocomm.backends.cuda.link import CachedLaunch, CommGroup, CudaLink
from aiocomm.backends.cuda.stager import Stager, StoppedError, weight_of
from aiocomm.backends.cuda.transfers import ALIGNMENT, Reduction, Transfer, Window, share_of_bucket

#: (peer, pointer, nbytes)
Pieces: TypeAlias = list[tuple[int, int, int]]
#: (name, count, dtype, op, root), as `NcclCommunicator.bind` takes them
NcclCall: TypeAlias = tuple[str, int, str, str, int]

#: Up to this many bytes from all ranks together, one allgather beats exchanging shards twice.
GATHER_BYTES = 4 << 20
#: The first and the longest wait for the right to launch, before the ranks give way and try again.
_PATIENCE_SECONDS = (0.002, 1.0)
_REMEMBERED_CALLS = 4096
_BYTES = Reduction("uint8", 1, "")
_HALVES = ("float16", "bfloat16")
_jitter = random.SystemRandom()  # ranks often share a seed


def native_op(reduction: Reduction) -> str | None:
    """The NCCL operator to use, if there is a right one. After "sum", any division is still to do."""
    dtype, _, op, divisor = reduction
    if dtype not in _cuda.NCCL_DTYPES or op in ("band", "bor", "bxor"):
        return None
    if "float" in dtype and op in ("min", "max"):
        return None  # NaN would lose
    if divisor == 1:
        return op
    # It multiplies each operand by 1 / size. That rounds, but a sum in half precision could overflow.
    return "avg" if divisor.bit_count() == 1 or dtype in _HALVES else "sum"


def connect(group: CommGroup) -> _cuda.NcclCommunicator:
    identifier = group.meet("id", b"" if group.rank else _cuda.unique_id())[0]
    return _cuda.connect(identifier, group.rank, group.size)


class NcclLink(CudaLink):
    """A lane's communicator, and the rule for launches that can wait for a peer."""

    def __init__(self, group: CommGroup, stager: Stager, communicator: _cuda.NcclCommunicator) -> None:
        super().__init__(group, stager)
        self._communicator = communicator

    def check(self) -> None:
        self._communicator.check()

    def interrupt(self) -> None:
        self.close(abort=True)

    def close(self, abort: bool) -> None:
        self._communicator.close(abort=abort)

    @contextlib.contextmanager
    def _trying_together(self, attempt: int, *, probe: bool) -> Iterator[bool]:
        """Whether every rank now holds its GPU's launch lock and, with `probe`, has a stream that moves.

        If not, all let go and try again: another communicator may have taken the locks in another order.
        """
        first, longest = _PATIENCE_SECONDS
        patience = min(first * 2 ** min(attempt, 20), longest) * _jitter.uniform(0.5, 1)
        lock = self.stager.device.launching
        if self.group.stopping.done():
            raise StoppedError
        held = lock.acquire(timeout=patience)
        try:
            yield all(self.group.meet("launch", held and (not probe or self.stager.drain(patience))))
        finally:
            if held:
                lock.release()


class CollectiveLink(NcclLink):
    def __init__(self, group: CommGroup, stager: Stager, *, widen: bool) -> None:
        super().__init__(group, stager, connect(group))
        self._widen = widen
        self._patterns: set[Hashable] = set()
        #: The least and greatest count launched so far, for each kind of call and power of two.
        self._spans: dict[Hashable, tuple[int, int]] = {}
        # NCCL connects, and blocks, the first time that it picks an algorithm. Only a call exactly
        # like an earlier one is sure not to.
        self._warm: set[NcclCall] = set()

    def carry(self, transfer: Transfer) -> CachedLaunch | None:
        kind, reduction = transfer.kind, transfer.reduction
        op = native_op(reduction) if reduction else ""
        blocks = transfer.receives if kind == "allgather" else transfer.sends
        even = len({block.nbytes for block in blocks.values()}) == 1
        if kind in ("allreduce", "reduce") and op is None:
            for sends, receives in transfer.rounds(share_of_bucket(1)):
                self._reduce_by_hand(transfer, sends[transfer.root], receives.get(0))
            return None
        if op is None or not (
            kind in ("allreduce", "reduce", "broadcast") or (kind in ("allgather", "reduce_scatter") and even)
        ):
            return self._pairwise(transfer)
        widen = self._widen and reduction is not None and reduction.dtype in _HALVES
        # One array is one call, as NCCL is faster the larger that is. The ends of a broadcast
        # cannot tell whether the others have one array.
        nbytes = max(transfer.source.nbytes, transfer.target.nbytes)
        whole = kind in ("allgather", "reduce_scatter") or (reduction and transfer.single and not widen)
        limit = max(nbytes, 1) if whole else share_of_bucket(1 + widen)
        cached = None
        for offset in range(0, nbytes, limit):
            source, target = transfer.source.piece(offset, limit), transfer.target.piece(offset, limit)
            if widen:
                self._widened(transfer, source, target)
            else:
                cached = self._native(transfer, op, source, target)
        return cached if nbytes <= limit else None

    def _native(self, transfer: Transfer, op: str, source: Window, target: Window) -> CachedLaunch | None:
        stager, reduction = self.stager, transfer.reduction or _BYTES
        nbytes = min(window.nbytes for window in (source, target) if window.nbytes)
        call = (transfer.kind, nbytes // reduction.itemsize, reduction.dtype, op, transfer.root)
        launch = self._communicator.bind(*call, stager.stream)
        read = stager.readable(source) if source.nbytes else 0
        if not target.nbytes:
            self._launch_aside(call, nbytes, read, read)
            return launch

        written = target.pointer()
        if written and call in self._warm:
            self._launch(nbytes, launch, read or written, written)
        else:
            if source.nbytes == target.nbytes and not source.pointer():
                written = read
            elif not written or target.nbytes <= transfers.BUCKET_BYTES:
                written = stager.scratch("incoming", target.nbytes)
            self._launch_aside(call, nbytes, read or written, written)
        if op == "sum" and reduction.divisor > 1:
            stager.combine([written], reduction, target)
            return None
        if written != target.pointer():
            stager.unpack(written, target)
        return launch

    def _widened(self, transfer: Transfer, source: Window, target: Window) -> None:
        stager, reduction = self.stager, transfer.reduction
        assert reduction is not None
        nbytes = target.nbytes or source.nbytes
        wide = stager.scratch("incoming", 2 * source.nbytes)
        stager.convert(wide, stager.readable(source), source.nbytes, reduction, widen=True)
        result = wide + 2 * nbytes * self.group.rank if transfer.kind == "reduce_scatter" else wide
        self._launch_aside(
            (transfer.kind, nbytes // 2, "float32", reduction.op, transfer.root), nbytes, wide, result
        )
        if target.nbytes:
            narrow = target.pointer() or stager.scratch("outgoing", nbytes)
            stager.convert(narrow, result, nbytes, reduction, widen=False)
            if not target.pointer():
                stager.unpack(narrow, target)

    def _reduce_by_hand(self, transfer: Transfer, source: Window, target: Window | None) -> None:
        stager, rank, size, nbytes = self.stager, self.group.rank, self.group.size, source.nbytes
        assert transfer.reduction is not None
        if nbytes * size <= GATHER_BYTES:
            gathered = stager.scratch("incoming", nbytes * size)
            self._launch_aside(
                ("allgather", nbytes, "uint8", "", 0), nbytes, stager.readable(source), gathered
            )
            if target is not None:
                stager.combine(range(gathered, gathered + nbytes * size, nbytes), transfer.reduction, target)
            return

        # Each rank reduces one shard.
        self._connect_peers("all", range(size), range(size))
        read = stager.readable(source)
        step = _aligned(-(-nbytes // size))
        shards = [(peer, at, min(step, nbytes - at)) for peer, at in enumerate(range(0, nbytes, step))]
        mine = shards[rank][2] if rank < len(shards) else 0
        gathered, result = stager.scratch("incoming", step * size), stager.scratch("outgoing", nbytes)
        operands = range(gathered, gathered + step * size, step)
        self._exchange(
            [(peer, read + at, length) for peer, at, length in shards],
            [(peer, pointer, mine) for peer, pointer in enumerate(operands) if mine],
        )
        if mine:
            stager.combine_packed(operands, transfer.reduction, result + rank * step, mine)
        self._exchange(
            [(peer, result + rank * step, mine) for peer in transfer.sends if mine and peer != rank],
            [(peer, result + at, length) for peer, at, length in shards if target and peer != rank],
        )
        if target is not None:
            stager.unpack(result, target)

    def _pairwise(self, transfer: Transfer) -> CachedLaunch | None:
        stager, reduction, kind = self.stager, transfer.reduction, transfer.kind
        pattern = (kind, transfer.root) if kind in ("gather", "scatter") else "all"
        self._connect_peers(pattern, transfer.sends, transfer.receives)
        in_place = any(view in transfer.target.flat.views[:1] for view in transfer.source.flat.views[:1])
        windows = [
            window for window in (*transfer.sends.values(), *transfer.receives.values()) if window.nbytes
        ]
        direct = not (reduction or in_place) and all(window.pointer() for window in windows)
        # Staging needs rounds, and both ends of a pair must cut its bytes alike whatever their layouts.
        rounds = list(transfer.rounds(share_of_bucket(self.group.size)))
        if direct:
            outgoing, incoming = (
                [
                    (peer, piece.pointer(), piece.nbytes)
                    for each in rounds
                    for peer, piece in each[side].items()
                ]
                for side in (0, 1)
            )
            self._exchange(outgoing, incoming)
            return self._repeater(transfer, outgoing, incoming)
        for sends, receives in rounds:
            outgoing = self._outgoing(sends)
            step = _aligned(max((window.nbytes for window in receives.values()), default=1))
            start = stager.scratch("incoming", step * len(receives))
            staged = range(start, start + step * len(receives), step)
            places = list(zip(receives.items(), staged, strict=True))
            self._exchange(outgoing, [(peer, at, window.nbytes) for (peer, window), at in places])
            if reduction is None:
                for (_, window), at in places:
                    stager.unpack(at, window)
            elif receives:
                stager.combine(staged, reduction, receives[0])
        return None

    def _outgoing(self, sends: dict[int, Window]) -> Pieces:
        pointers = {window: window.pointer() for window in sends.values()}
        scattered = [window for window, pointer in pointers.items() if not pointer]
        at = self.stager.scratch("outgoing", sum(_aligned(window.nbytes) for window in scattered))
        for window in scattered:
            self.stager.pack(window, at)
            pointers[window] = at
            at += _aligned(window.nbytes)
        return [(peer, pointers[window], window.nbytes) for peer, window in sends.items()]

    def _repeater(self, transfer: Transfer, sends: Pieces, receives: Pieces) -> CachedLaunch:
        read, written = (
            window.flat.views[0].pointer if window.flat.views else 0
            for window in (transfer.source, transfer.target)
        )
        exchange, stream = self._communicator.exchange, self.stager.stream
        return lambda source, target: exchange(
            [(peer, pointer - read + source, nbytes) for peer, pointer, nbytes in sends],
            [(peer, pointer - written + target, nbytes) for peer, pointer, nbytes in receives],
            stream,
        )

    def _exchange(self, sends: Pieces, receives: Pieces) -> None:
        if sends or receives:
            nbytes = max(nbytes for _, _, nbytes in sends + receives)
            self._launch(nbytes, self._communicator.exchange, sends, receives, self.stager.stream)

    def _launch(self, nbytes: int, launch: Callable[..., object], *arguments: object) -> None:
        """Launch what cannot block."""
        with self.group.holding(self.stager.device.launching):
            self.stager.touch(launch, *arguments, weight=0)
        self.stager.pace(weight_of(nbytes))

    def _launch_aside(self, call: NcclCall, nbytes: int, source: int, target: int) -> None:
        """Launch what may block, and so cannot hold the stager's gate. It should write only to scratch."""
        name, count, *details = call
        kind = (name, count.bit_length(), *details)
        # Between two sizes that have connected, so has the algorithm. Every rank knows the same spans.
        least, greatest = self._spans.get(kind, (count + 1, 0))
        self._spans[kind] = min(least, count), max(greatest, count)
        with self._holding_gpu(together=not least <= count <= greatest):
            if self.stager.halted:
                raise StoppedError
            self._communicator.bind(*call, self.stager.stream)(source, target)
        if len(self._warm) >= _REMEMBERED_CALLS:
            self._warm.clear()
        self._warm.add(call)
        self.stager.pace(weight_of(nbytes))

    def _connect_peers(self, pattern: Hashable, to: Collection[int], origins: Collection[int]) -> None:
        """Send a byte along each path of the pattern, so that no later exchange in it can block."""
        if pattern not in self._patterns:
            self._patterns.add(pattern)
            start = self.stager.scratch("incoming", self.group.size + 1)
            sends, receives = (
                [(peer, start, 1) for peer in to],
                [(peer, start + 1 + peer, 1) for peer in origins],
            )
            with self._holding_gpu(together=True):
                self._communicator.exchange(sends, receives, self.stager.stream)

    @contextlib.contextmanager
    def _holding_gpu(self, *, together: bool) -> Iterator[None]:
        """Hold the GPU's launch lock: with `together`, only once every rank holds its own.

        That is where NCCL may connect, and would wait for a rank that is absent or locked out.
        """
        if not together:
            with self.group.holding(self.stager.device.launching):
                yield
            return
        for attempt in itertools.count():
            self.group.meet("ready", True)
            with self._trying_together(attempt, probe=False) as agreed:
                if agreed:
                    yield
                    return


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
