"""Ranks on different GPUs: NCCL's own collectives where they give the CPU's answer, else sends."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import TypeAlias

import _cuda
from aiocomm.backends.cuda import transfers
from aiocomm.backends.cuda.link import Link, Party, Shortcut
from aiocomm.backends.cuda.mover import Mover, StoppedError, weight_of
from aiocomm.backends.cuda.transfers import ALIGNMENT, Reduction, Transfer, Window, share_of_bucket

#: (peer, pointer, nbytes)
Pieces: TypeAlias = list[tuple[int, int, int]]

#: Up to this many bytes from all ranks together, one allgather beats exchanging shards twice.
GATHER_BYTES = 4 << 20
_REMEMBERED_CALLS = 4096
_BYTES = Reduction("uint8", 1, "")


def native_op(reduction: Reduction, size: int) -> str | None:
    """The NCCL operator to use, if one agrees with the CPU. After "sum", any division is still to do."""
    dtype, _, op, divisor = reduction
    if dtype not in _cuda.NCCL_DTYPES or op in ("band", "bor", "bxor"):
        return None
    if "float" in dtype and op in ("min", "max"):
        return None  # NaN would lose
    if dtype in ("float16", "bfloat16") and size > 2:
        return None  # it would be rounded once for each rank
    if divisor == 1:
        return op
    if dtype == "float16":
        return None  # halving first underflows, and adding first overflows
    return "avg" if divisor.bit_count() == 1 else "sum"  # it multiplies each operand by 1 / size


class NcclLink(Link):
    _communicator: _cuda.Communicator

    def __init__(self, party: Party, mover: Mover) -> None:
        super().__init__(party, mover)
        self._usable = False
        self._launching = threading.Lock()
        self._closing = threading.Lock()
        self._met: set[str] = set()
        # NCCL connects, and blocks, the first time that it picks an algorithm or reaches a peer. Only
        # a call exactly like an earlier one is sure not to.
        self._warm: set[Hashable] = set()

    def open(self) -> None:
        party = self.party
        self.mover.device.kernels()  # loading them later could wait for a kernel that waits for us
        identifier = party.meet("id", b"" if party.rank else _cuda.unique_id())[0]
        self._communicator = _cuda.connect(identifier, party.rank, party.size, self.mover.stream)
        self._usable = True

    def check(self) -> None:
        if self._closing.acquire(blocking=False):
            try:
                if self._usable:
                    self._communicator.check()
            finally:
                self._closing.release()

    def interrupt(self) -> None:
        self.close(abort=True)

    def close(self, abort: bool) -> None:
        with self._closing:
            if self._usable:
                self._usable = False
                # A launch that has not returned by then is stuck, and only the abort will end it.
                if self._launching.acquire(timeout=0.25):
                    self._launching.release()
                self._communicator.close(abort=abort)

    def carry(self, transfer: Transfer) -> Shortcut | None:
        kind, reduction = transfer.kind, transfer.reduction
        op = native_op(reduction, self.party.size) if reduction else ""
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
        # One array is one call, as NCCL is faster the larger that is. The ends of a broadcast
        # cannot tell whether the others have one array.
        nbytes = max(transfer.source.nbytes, transfer.target.nbytes)
        whole = kind == "allgather" or (reduction is not None and transfer.single)
        limit = max(nbytes, 1) if whole else share_of_bucket(1)
        shortcut = None
        for offset in range(0, nbytes, limit):
            source, target = transfer.source.piece(offset, limit), transfer.target.piece(offset, limit)
            shortcut = self._native(transfer, op, source, target)
        return shortcut if nbytes <= limit else None

    def _native(self, transfer: Transfer, op: str, source: Window, target: Window) -> Shortcut | None:
        mover, reduction = self.mover, transfer.reduction or _BYTES
        nbytes = min(window.nbytes for window in (source, target) if window.nbytes)
        call = (transfer.kind, nbytes // reduction.itemsize, reduction.dtype, op, transfer.root)
        launch = self._bind(*call)
        read = mover.readable(source) if source.nbytes else 0
        if not target.nbytes:
            self._launch_aside(call, nbytes, launch, read, read)
            return launch

        written = target.pointer()
        if written and call in self._warm:
            mover.touch(launch, read or written, written, weight=weight_of(nbytes))
        else:
            if source.nbytes == target.nbytes and not source.pointer():
                written = read
            elif not written or target.nbytes <= transfers.BUCKET_BYTES:
                written = mover.scratch("incoming", target.nbytes)
            self._launch_aside(call, nbytes, launch, read or written, written)
        if op == "sum" and reduction.divisor > 1:
            mover.combine([written], reduction, target)
            return None
        if written != target.pointer():
            mover.unpack(written, target)
        return launch

    def _reduce_by_hand(self, transfer: Transfer, source: Window, target: Window | None) -> None:
        mover, rank, size, nbytes = self.mover, self.party.rank, self.party.size, source.nbytes
        assert transfer.reduction is not None
        read = mover.readable(source)
        if nbytes * size <= GATHER_BYTES:
            gathered = mover.scratch("incoming", nbytes * size)
            call = ("allgather", nbytes, "uint8", "", 0)
            self._launch_aside(call, nbytes, self._bind(*call), read, gathered)
            if target is not None:
                mover.combine(range(gathered, gathered + nbytes * size, nbytes), transfer.reduction, target)
            return

        # Each rank reduces one shard, which moves as few bytes as NCCL's ring does.
        self._meet_once("shards")
        step = _aligned(-(-nbytes // size))
        shards = [(peer, at, min(step, nbytes - at)) for peer, at in enumerate(range(0, nbytes, step))]
        mine = shards[rank][2] if rank < len(shards) else 0
        gathered, result = mover.scratch("incoming", step * size), mover.scratch("outgoing", nbytes)
        operands = range(gathered, gathered + step * size, step)
        self._exchange_aside(
            [(peer, read + at, length) for peer, at, length in shards],
            [(peer, pointer, mine) for peer, pointer in enumerate(operands) if mine],
        )
        if mine:
            mover.combine_packed(operands, transfer.reduction, result + rank * step, mine)
        self._exchange_aside(
            [(peer, result + rank * step, mine) for peer in transfer.sends if mine and peer != rank],
            [(peer, result + at, length) for peer, at, length in shards if target and peer != rank],
        )
        if target is not None:
            mover.unpack(result, target)

    def _pairwise(self, transfer: Transfer) -> Shortcut | None:
        mover, reduction = self.mover, transfer.reduction
        message = transfer.kind in ("send", "recv")
        if not message:  # whose ends have met already
            self._meet_once(transfer.kind)
        limit = share_of_bucket(1 if message else self.party.size)
        in_place = any(view in transfer.target.flat.views[:1] for view in transfer.source.flat.views[:1])
        rounds = 0
        for sends, receives in transfer.rounds(limit):
            rounds += 1
            outgoing = self._outgoing(sends)
            direct = [(peer, window.pointer(), window.nbytes) for peer, window in receives.items()]
            if (
                not (reduction or in_place)
                and all(pointer for _, pointer, _ in direct)
                and _call_of(outgoing, direct) in self._warm
                and mover.touch(self._exchange, outgoing, direct, weight=_weight_of(outgoing + direct))
            ):
                continue
            step = _aligned(max((window.nbytes for window in receives.values()), default=1))
            start = mover.scratch("incoming", step * len(receives))
            staged = range(start, start + step * len(receives), step)
            places = list(zip(receives.items(), staged, strict=True))
            self._exchange_aside(outgoing, [(peer, at, window.nbytes) for (peer, window), at in places])
            if reduction is None:
                for (_, window), at in places:
                    mover.unpack(at, window)
            elif receives:
                mover.combine(staged, reduction, receives[0])
        return None if reduction or in_place or rounds != 1 else self._repeater(transfer)

    def _outgoing(self, sends: dict[int, Window]) -> Pieces:
        pointers = {window: window.pointer() for window in sends.values()}
        scattered = [window for window, pointer in pointers.items() if not pointer]
        at = self.mover.scratch("outgoing", sum(_aligned(window.nbytes) for window in scattered))
        for window in scattered:
            self.mover.pack(window, at)
            pointers[window] = at
            at += _aligned(window.nbytes)
        return [(peer, pointers[window], window.nbytes) for peer, window in sends.items()]

    def _repeater(self, transfer: Transfer) -> Shortcut:
        sends, receives = (
            [(peer, window.start, window.nbytes) for peer, window in windows.items() if window.nbytes]
            for windows in (transfer.sends, transfer.receives)
        )
        return lambda source, target: self._exchange(
            [(peer, source + start, nbytes) for peer, start, nbytes in sends],
            [(peer, target + start, nbytes) for peer, start, nbytes in receives],
        )

    def _bind(self, name: str, count: int, dtype: str, op: str, root: int) -> Shortcut:
        self._meet_once(f"{name}/{dtype}/{count.bit_length()}")
        bound = self._communicator.bind(name, count, dtype, op, root)

        def launch(source: int, target: int) -> None:
            with self._launching:
                if not self._usable:
                    raise StoppedError
                bound(source, target)

        return launch

    def _exchange(self, sends: Pieces, receives: Pieces) -> None:
        with self._launching:
            if not self._usable:
                raise StoppedError
            self._communicator.exchange(sends, receives)

    def _exchange_aside(self, sends: Pieces, receives: Pieces) -> None:
        if sends or receives:
            nbytes = max(nbytes for _, _, nbytes in sends + receives)
            self._launch_aside(_call_of(sends, receives), nbytes, self._exchange, sends, receives)

    def _launch_aside(self, call: Hashable, nbytes: int, launch: Callable[..., None], *where: object) -> None:
        """Launch what may block, and so cannot hold the mover's gate. It should write only to scratch."""
        if self.mover.halted:
            raise StoppedError
        launch(*where)
        if len(self._warm) >= _REMEMBERED_CALLS:
            self._warm.clear()
        self._warm.add(call)
        self.mover.pace(weight_of(nbytes))

    def _meet_once(self, topic: str) -> None:
        """So that NCCL, while it connects, is not left waiting for a rank that never comes."""
        if topic not in self._met:
            self._met.add(topic)
            self.party.meet(topic, True)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _call_of(sends: Pieces, receives: Pieces) -> Hashable:
    return tuple(tuple((peer, nbytes) for peer, _, nbytes in pieces) for pieces in (sends, receives))


def _weight_of(pieces: Pieces) -> int:
    return weight_of(max(nbytes for _, _, nbytes in pieces))
