"""torch's `ProcessGroup` methods, in terms of a blocking group."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from aiocomm import blocking
from aiocomm._arrays import Compression
from aiocomm._group.settings import seconds
from aiocomm.blocking.future import has_succeeded
from aiocomm.torch.call import TorchCall, only, plain
from aiocomm.torch.dispatch import dispatched, is_ordinary, never_compiled
from aiocomm.torch.members import FixedMembers
from aiocomm.torch.work import Work

NAME = "aiocomm"

_log = logging.getLogger("aiocomm")

Part = blocking.Work[Any]
_FINISHED = Work.of_all([])


@never_compiled
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What `torch.distributed` holds. `group` is the `aiocomm.blocking` group beneath it."""

    # torch asks a group for its backend, and the backend for these.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    _device_types: ClassVar = [torch.device("cpu"), torch.device("cuda")]

    def __init__(self, group: blocking.ProcessGroup, store: dist.Store, options: Any) -> None:
        super().__init__(group.rank, group.world_size)
        self.group = group
        self._members = FixedMembers(group)
        self.options = options
        self._store = store
        self._size = group.world_size
        self._timeout = group.timeout
        self._name = self._description = ""
        self._unfinished: weakref.WeakSet[Work] = weakref.WeakSet()
        self._coalesced: list[Work] | None = None
        self._sequence_number = 0

    # Collectives

    def allreduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        tensor = only(tensors)
        if is_ordinary(tensor):  # the commonest call goes round the decorator
            return self._allreduce_one(self._call(options, named), tensor)
        return self._allreduce([tensor], *options, **named)

    @dispatched("all_reduce")
    def _allreduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        return self._allreduce_one(self._call(options, named), only(tensors))

    def _allreduce_one(self, call: TorchCall, tensor: Tensor) -> Work:
        if tensor.is_sparse:
            return self._allreduce_sparse(call, tensor)
        if call.reduction == "avg":
            call.average([tensor], self._size)
        part = self._members.allreduce(call.target(tensor, read=True), call.reduction, timeout=call.timeout)
        return self._work(call, [part], [tensor])

    def _allreduce_sparse(self, call: TorchCall, tensor: Tensor) -> Work:
        if call.reduction != "sum" or call.factor is not None:
            raise ValueError("sparse tensors can only be summed: use ReduceOp.SUM, or pass x.to_dense()")
        own = tensor.detach().coalesce()
        part = self._members.allgather_object(
            (own.indices(), own.values(), tuple(own.shape)), timeout=call.timeout
        )

        def add_up() -> None:
            indices, values, shapes = zip(*part.result(), strict=True)
            if len(set(shapes)) > 1:
                raise ValueError(f"the ranks' sparse tensors must have one shape, not {sorted(set(shapes))}")
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                total = torch.sparse_coo_tensor(
                    torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=False
                )
                tensor.copy_(total.coalesce())

        call.steps.append(add_up)
        return self._work(call, [part], [tensor])

    @dispatched("all_reduce")
    def allreduce_coalesced(self, tensors: Sequence[Tensor], *options: Any, **named: Any) -> Work:
        call = self._call(options, named)
        call.average(tensors, self._size)
        flat = [call.target(tensor, read=True) for tensor in tensors]
        return self._work(
            call, [self._members.allreduce(flat, call.reduction, timeout=call.timeout)], tensors
        )

    def average(self, tensors: Sequence[Tensor], compress: Compression | None) -> Work:
        """Replace float `tensors` by their average over the ranks, rounded as `compress` permits."""
        call, arrays = self._call((), {}), [plain(tensor) for tensor in tensors]
        part = self._members.allreduce(arrays, "avg", compress=compress, timeout=call.timeout)
        return self._work(call, [part], tensors)

    @dispatched("reduce")
    def reduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        call, tensor = self._call(options, named), only(tensors)
        call.average([tensor], self._size)
        flat = call.target(tensor, read=True) if call.root == self.rank() else call.source(tensor)
        part = self._members.reduce(flat, call.root, call.reduction, timeout=call.timeout)
        return self._work(call, [part], [tensor])

    @dispatched("broadcast")
    def broadcast(self, tensors: Any, *options: Any, **named: Any) -> Work:
        call, tensor = self._call(options, named), only(tensors)
        flat = call.source(tensor) if call.root == self.rank() else call.target(tensor)
        return self._work(call, [self._members.broadcast(flat, call.root, timeout=call.timeout)], [tensor])

    @dispatched("all_gather", inputs=1)
    def allgather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        call, outputs = self._call(options, named), only(outputs, 2)
        return self._work(call, [self._allgather(call, outputs, only(inputs))], outputs)

    @dispatched("all_gather", inputs=1)
    def allgather_coalesced(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """`outputs[rank][i]` gets that rank's `inputs[i]`."""
        call = self._call(options, named)
        pairs = list(zip(zip(*self._for_each_rank(outputs), strict=True), inputs, strict=True))
        parts = [self._allgather(call, *pair) for pair in pairs]
        return self._work(call, parts, [tensor for row in outputs for tensor in row])

    def _allgather(self, call: TorchCall, outputs: Sequence[Tensor], tensor: Tensor) -> Part:
        sizes = [output.numel() for output in self._for_each_rank(outputs)]
        _require_size("this rank's output", sizes[self.rank()], tensor.numel())
        gather = self._members.allgather if len(set(sizes)) == 1 else self._members.allgatherv
        part: Part = gather(call.source(tensor), timeout=call.timeout)
        call.fill_later(outputs, part.result)
        return part

    @dispatched("all_gather", inputs=1, in_graph=True)
    def all_gather_single(self, output: Tensor, tensor: Tensor, *options: Any, **named: Any) -> Work:
        return self._all_gather_single(self._call(options, named), [output], [tensor])

    @dispatched("all_gather", inputs=1)
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        return self._all_gather_single(self._call(options, named), outputs, inputs)

    def _all_gather_single(
        self, call: TorchCall, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        for output, tensor in pairs:
            _require_size("the output", output.numel(), self._size * tensor.numel())
        parts = [
            self._members.allgather(
                call.source(tensor),
                out=call.target(output).view(self._size, tensor.numel()),
                timeout=call.timeout,
            )
            for output, tensor in pairs
        ]
        return self._work(call, parts, outputs)

    @dispatched("gather", inputs=1)
    def gather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        call, tensor = self._call(options, named), only(inputs)
        outputs = self._for_each_rank(only(outputs, 2)) if call.root == self.rank() else []
        for output in outputs:
            _require_size("each output", output.numel(), tensor.numel())
        part: Part = self._members.gather(call.source(tensor), call.root, timeout=call.timeout)
        if outputs:
            call.fill_later(outputs, part.result)
        return self._work(call, [part], outputs, tensor)

    @dispatched("gather", inputs=1)
    def gather_single(self, output: Tensor, tensor: Tensor, *options: Any, **named: Any) -> Work:
        call, out = self._call(options, named), None
        if call.root == self.rank():
            _require_size("the output", output.numel(), self._size * tensor.numel())
            out = call.target(output).view(self._size, tensor.numel())
        part = self._members.gather(call.source(tensor), call.root, out=out, timeout=call.timeout)
        return self._work(call, [part], [] if out is None else [output], tensor)

    @dispatched("scatter", inputs=1)
    def scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        call, output = self._call(options, named), only(outputs)
        sources = list(map(call.source, only(inputs, 2))) if call.root == self.rank() else None
        part = self._members.scatter(call.target(output), sources, call.root, timeout=call.timeout)
        return self._work(call, [part], [output])

    @dispatched("reduce_scatter", inputs=1)
    def reduce_scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        call, output = self._call(options, named), only(outputs)
        call.average([output], self._size)
        blocks = list(map(call.source, self._for_each_rank(only(inputs, 2))))
        splits = list(map(len, blocks))
        part = self._members.reduce_scatter(
            torch.cat(blocks), call.reduction, splits=splits, out=call.target(output), timeout=call.timeout
        )
        return self._work(call, [part], [output])

    @dispatched("reduce_scatter", inputs=1, in_graph=True)
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, *options: Any, **named: Any) -> Work:
        return self._reduce_scatter_single(self._call(options, named), [output], [tensor])

    @dispatched("reduce_scatter", inputs=1)
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        return self._reduce_scatter_single(self._call(options, named), outputs, inputs)

    def _reduce_scatter_single(
        self, call: TorchCall, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        call.average(outputs, self._size)
        for output, tensor in pairs:
            _require_size("the input", tensor.numel(), self._size * output.numel())
        parts = [
            self._members.reduce_scatter(
                call.source(tensor), call.reduction, out=call.target(output), timeout=call.timeout
            )
            for output, tensor in pairs
        ]
        return self._work(call, parts, outputs)

    @dispatched("all_to_all", inputs=1)
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *options: Any,
        **named: Any,
    ) -> Work:
        call = self._call(options, named)
        if (output_split_sizes or input_split_sizes) and tensor.is_cuda:
            # One launch. Splits that disagree are found only beside it, and so break the group.
            wanted, given = (
                [block.numel() for block in self._split(plain(each), rows)]
                for each, rows in ((output, output_split_sizes), (tensor, input_split_sizes))
            )
            part = self._members.alltoall(
                call.source(tensor),
                splits=given,
                out_splits=wanted,
                out=call.target(output),
                timeout=call.timeout,
            )
        elif output_split_sizes or input_split_sizes:
            outputs = self._split(plain(output), output_split_sizes)
            part = self._alltoall(call, outputs, self._split(plain(tensor), input_split_sizes))
        else:
            self._rows_each(tensor)
            part = self._members.alltoall(call.source(tensor), out=call.target(output), timeout=call.timeout)
        return self._work(call, [part], [output])

    @dispatched("all_to_all", inputs=1)
    def alltoall(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        call = self._call(options, named)
        return self._work(call, [self._alltoall(call, self._for_each_rank(outputs), inputs)], outputs)

    def _alltoall(self, call: TorchCall, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Part:
        # The ranks trade sizes rather than trust their own, so splits that disagree give an error.
        part = self._members.alltoallv(list(map(call.source, inputs)), timeout=call.timeout)
        call.fill_later(outputs, part.result)
        return part

    @dispatched("barrier")
    def barrier(self, *options: Any, **named: Any) -> Work:
        call = self._call(options, named)
        # Callers read the outputs of earlier collectives after a barrier, without waiting for each.
        call.steps += [work.is_completed for work in self._unfinished]
        return self._work(call, [self._members.barrier(timeout=call.timeout)], [])

    # The names of torch before 2.13
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Messages

    @dispatched("send")
    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        call, tensor = self._call((), {}), only(tensors)
        part = self._members.send(call.source(tensor), dstRank, tag=tag, timeout=call.timeout)
        return self._work(call, [part], [tensor])

    @dispatched("recv")
    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Work:
        return self._recv(tensors, srcRank, tag)

    @dispatched("recv")
    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._recv(tensors, None, tag)

    def _recv(self, tensors: Any, source: int | None, tag: int) -> Work:
        call, tensor = self._call((), {}), only(tensors)
        part = self._members.recv(call.target(tensor), source, tag=tag, timeout=call.timeout)
        return self._work(call, [part], [tensor])

    # What the calls share

    def _call(self, options: Sequence[Any], named: dict[str, Any]) -> TorchCall:
        return TorchCall((*options, *named.values()) if named else options, self._timeout)

    def _work(
        self, call: TorchCall, parts: Sequence[Part], outputs: Sequence[Tensor], tensor: Tensor | None = None
    ) -> Work:
        tensor = outputs[0] if outputs else tensor
        device = tensor.device if tensor is not None and tensor.is_cuda else None
        self._sequence_number += 1
        if call.synchronous and len(parts) == 1 and not call.steps and has_succeeded(parts[0]):
            return _FINISHED  # making one of torch's takes as long as a small collective
        work = Work(parts, call.steps, list(outputs), device, self.options.wait_on_stream)
        if call.steps and outputs:
            self._unfinished.add(work)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _for_each_rank(self, tensors: Sequence[Any]) -> Sequence[Any]:
        if len(tensors) != self._size:
            raise ValueError(
                f"the list has {len(tensors)} items, but needs one for each of {self._size} ranks"
            )
        return tensors

    def _rows_each(self, tensor: Tensor) -> int:
        if not tensor.dim() or len(tensor) % self._size:
            raise ValueError(
                f"the first axis of {list(tensor.shape)} does not divide among {self._size} ranks: "
                "give split sizes"
            )
        return len(tensor) // self._size

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
        return self._for_each_rank(tensor.split(list(rows) or [self._rows_each(tensor)] * self._size))

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work.of_all(works)

    # The group itself

    def set_timeout(self, timeout: timedelta) -> None:
        """Change the timeout of later operations."""
        self._timeout = seconds(timeout)

    def shutdown(self) -> None:
        """Finish the work under way and leave. A failure that nobody has seen is logged."""
        # One death breaks idle subgroups too, and raising would leave torch's groups half destroyed.
        if (error := self.group.close(self._timeout).exception()) is not None:
            _log.error("%s: %s", type(error).__name__, error)

    def abort(self) -> None:
        self.group.abort("torch.distributed aborted the group")
        self.shutdown()

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type != "cpu" or hasattr(dist, "set_timeout") else _AsGloo(self)

    def get_backend(self, device: torch.device) -> ProcessGroup:
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _get_sequence_number_for_group(self) -> int:
        """How many operations this rank has issued. Messages count too, as on Gloo."""
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """All ranks start from 0, so there is nothing to agree on."""

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


class _AsGloo:
    """Before torch 2.14, `_set_pg_timeout` skips a backend unless it passes for Gloo's or NCCL's."""

    __class__ = getattr(dist, "ProcessGroupGloo", ProcessGroup)

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._set_default_timeout = group.set_timeout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def _require_size(what: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(f"{what} has {actual} elements, but must have {expected}")
