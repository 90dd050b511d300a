"""A whole backend for a plug-in that can only carry bytes between two ranks.

Every pair of ranks exchanges directly, a piece at a time. A reduction adds up in rank order, each
element on one rank only, so all ranks get the same bits.
"""

from __future__ import annotations

import abc
import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from aiocomm._arrays import DType, Kernel, Stream, by_dtype, kernel_for, stream_of
from aiocomm._arrays.dtypes import Array
from aiocomm.backends.protocol import BackendContext, Channel, Operation
from aiocomm.backends.routing import Blocks, Routes, blocks_of, route

#: Bytes to each peer in one step: a multiple of every number's size.
_PIECE = 256 << 10
#: How long the group gets to find out why a pipe broke, before this rank takes the blame.
_EXPLANATION_SECONDS = 1.0


class Pipe(Protocol):
    """Carries bytes both ways, in order. One `send` and one `receive` may be under way at once."""

    async def send(self, data: bytes) -> None:
        """Return once `data` will arrive even if this pipe is closed. Raise OSError if it cannot."""

    async def receive(self, size: int) -> bytes | bytearray:
        """All that the peer's next `send` was given, which is `size` bytes. Raise OSError if it cannot."""

    def close(self) -> None:
        """Free what it holds."""


class _OwnPipe:
    """From a rank to itself."""

    def __init__(self) -> None:
        self._pieces: asyncio.Queue[bytes] = asyncio.Queue(1)

    async def send(self, data: bytes) -> None:
        await self._pieces.put(data)

    async def receive(self, size: int) -> bytes:
        return await self._pieces.get()

    def close(self) -> None:
        pass


class PipeBackend(abc.ABC):
    """A `Backend` for CPU arrays. A subclass gives `protocol_version` and `connect`.

    It keeps the group's `context` and the user's `options` as attributes.
    """

    def __init__(self, context: BackendContext, options: Any) -> None:
        self.context = context
        self.options = options
        self._pipes: dict[tuple[int, Channel], Pipe] = {}
        self._connecting: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Operations that share pipes take turns, in the order in which they started.
        self._turns: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._running: dict[asyncio.Task[None], Operation] = {}
        self._withdrawn: set[Operation] = set()

    @abc.abstractmethod
    async def connect(self, peer: int, channel: Channel) -> Pipe:
        """A new pipe to `peer` for `channel`. The peer calls this too. Cancelling must leave nothing open."""

    def prepare(self, operation: Operation) -> None:
        """Refuse an `operation` on GPU arrays."""
        for view in (*operation.sources, *operation.targets):
            if view.device is not None:
                raise TypeError(f"{type(self).__name__} moves only CPU arrays: copy this {view} off the GPU")

    def start(self, operation: Operation) -> None:
        """Run `operation` in a task."""
        task = self.context.loop.create_task(self._run(operation))
        self._running[task] = operation
        task.add_done_callback(self._running.pop)

    def withdraw(self, operation: Operation) -> None:
        """Drop the rest of the data of `operation` as it arrives."""
        self._withdrawn.add(operation)

    def poll(self) -> None:  # noqa: B027
        """Its tasks report by themselves."""

    def abort(self) -> None:
        """Cancel every operation."""
        self._withdrawn.update(self._running.values())
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        """Close every pipe. Cancelling does so too."""
        self.abort()
        try:
            await asyncio.gather(*self._running, return_exceptions=True)
        finally:
            while self._pipes:
                self._pipes.popitem()[1].close()

    async def _run(self, operation: Operation) -> None:
        line = (operation.kind, operation.peer) if operation.channel == "message" else operation.channel
        try:
            async with self._turns[line]:
                await (self._move if operation.reduction is None else self._reduce)(operation)
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            # Most likely a peer has died or has called something else, and that is the better report.
            await asyncio.sleep(_EXPLANATION_SECONDS)
            self.context.fail(operation, f"{type(error).__name__}: {error}")
        else:
            self.context.succeed(operation)
        finally:
            self._withdrawn.discard(operation)

    async def _move(self, operation: Operation) -> None:
        source, target = stream_of(operation.sources), stream_of(operation.targets)
        for sent, due in _steps(*self._routes(operation, source, target)):
            self._write(operation, target, due, await self._swap(operation, _read(source, sent), due))

    def _routes(self, operation: Operation, source: Stream, target: Stream) -> Routes:
        sizes = source.nbytes, target.nbytes, operation.send_bytes, operation.recv_bytes
        return route(operation.kind, self.context.rank, self.context.world_size, operation.peer, *sizes)

    async def _reduce(self, operation: Operation) -> None:
        assert operation.reduction is not None
        everyone = range(self.context.world_size)
        targets = by_dtype(operation.targets)
        for dtype, sources in by_dtype(operation.sources).items():
            kernel = kernel_for(dtype, operation.reduction, len(everyone))
            source, target = stream_of(sources), stream_of(targets.get(dtype, ()))
            shares = self._shares(operation, source, target, dtype.itemsize)
            own = range(len(shares.get(self.context.rank, ())))
            for sent, due in _steps(shares, dict.fromkeys(everyone, own)):
                parts = await self._swap(operation, _read(source, sent), due)
                totals = dict.fromkeys(due, _total(kernel, dtype, list(parts.values())) if due else b"")
                if operation.kind == "allreduce":
                    self._write(operation, target, sent, await self._swap(operation, totals, sent))
                elif due:
                    self._write(operation, target, {0: due[0]}, totals)

    def _shares(self, operation: Operation, source: Stream, target: Stream, itemsize: int) -> Blocks:
        """What each rank adds up."""
        if operation.kind != "allreduce":
            return self._routes(operation, source, target).sends
        size, count = self.context.world_size, source.nbytes // itemsize
        return blocks_of([(count + rank) // size * itemsize for rank in range(size)])

    async def _swap(
        self, operation: Operation, outgoing: Mapping[int, bytes], incoming: Blocks
    ) -> dict[int, bytes | bytearray]:
        async def send(peer: int) -> None:
            await (await self._pipe(peer, operation.channel)).send(outgoing[peer])

        async def receive(peer: int) -> bytes | bytearray:
            size = len(incoming[peer])
            data = await (await self._pipe(peer, operation.channel)).receive(size)
            if len(data) != size:
                raise ConnectionError(f"the pipe from rank {peer} gave {len(data)} bytes instead of {size}")
            return data

        async with asyncio.TaskGroup() as tasks:
            for peer in outgoing:
                tasks.create_task(send(peer))
            receiving = {peer: tasks.create_task(receive(peer)) for peer in incoming}
        return {peer: task.result() for peer, task in receiving.items()}

    async def _pipe(self, peer: int, channel: Channel) -> Pipe:
        async with self._connecting[peer, channel]:
            if (peer, channel) not in self._pipes:
                own = peer == self.context.rank
                self._pipes[peer, channel] = _OwnPipe() if own else await self.connect(peer, channel)
        return self._pipes[peer, channel]

    def _write(
        self, operation: Operation, target: Stream, places: Blocks, data: Mapping[int, bytes | bytearray]
    ) -> None:
        if operation not in self._withdrawn:
            for peer, place in places.items():
                target.write(place.start, place.stop, np.frombuffer(data[peer], np.uint8))


def _steps(*sides: Blocks) -> Iterator[list[Blocks]]:
    """Each side's first pieces, then its second, and so on, without the blocks that have ended."""
    longest = max((len(block) for side in sides for block in side.values()), default=0)
    for start in range(0, longest, _PIECE):
        yield [
            {peer: block[start : start + _PIECE] for peer, block in side.items() if len(block) > start}
            for side in sides
        ]


def _read(source: Stream, places: Blocks) -> dict[int, bytes]:
    # Copies, so that a pipe never holds the caller's memory once its work has failed.
    copies = {place: source.read(place.start, place.stop).tobytes() for place in set(places.values())}
    return {peer: copies[place] for peer, place in places.items()}


def _total(kernel: Kernel, dtype: DType, parts: Sequence[bytes | bytearray]) -> bytes:
    def operand(part: bytes | bytearray) -> Array:
        values = np.frombuffer(part, dtype.storage)
        wide = np.empty(len(values), kernel.dtype)
        kernel.widen(values, wide) if kernel.widen else np.copyto(wide, values)
        return wide

    with np.errstate(all="ignore"):
        total = operand(parts[0])
        for part in parts[1:]:
            kernel.combine(total, operand(part), total)
        if kernel.finalize:
            kernel.finalize(total)
        if kernel.narrow:
            wide, total = total, np.empty(len(total), dtype.storage)
            kernel.narrow(wide, total)
    return total.tobytes()
