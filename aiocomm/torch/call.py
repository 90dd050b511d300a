"""One call from torch: its options, and its tensors as the flat arrays that we move.

torch matches tensors by their number of elements, ignores autograd, and leaves version counters alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aiocomm._group.operations import Reduction

_Kind = dist.ReduceOp.RedOpType
_PREMUL_SUM = int(_Kind.PREMUL_SUM)
#: By number, since torch's enums are slow to hash and compare.
_REDUCTIONS: dict[int, Reduction] = {
    int(_Kind.SUM): "sum",
    _PREMUL_SUM: "sum",
    int(_Kind.AVG): "avg",
    int(_Kind.PRODUCT): "prod",
    int(_Kind.MIN): "min",
    int(_Kind.MAX): "max",
    int(_Kind.BAND): "band",
    int(_Kind.BOR): "bor",
    int(_Kind.BXOR): "bxor",
}
#: For each of torch's classes of options: whether it has a root, a reduction and `asyncOp`.
_fields: dict[type, list[bool]] = {}


class TorchCall:
    root = 0
    reduction: Reduction = "sum"
    #: PREMUL_SUM's.
    factor: Any = None
    #: What to divide sums by, for AVG on integers.
    divisor = 0
    #: Whether torch will wait for the work at once, and then drop it.
    synchronous = False
    _shape: Any = -1

    def __init__(self, options: Iterable[Any], timeout: float) -> None:
        """`options` are torch's options objects, or the root, reduction and timeout of its short forms."""
        self.timeout = timeout
        #: What is left to do, in order, once the data has arrived.
        self.steps: list[Callable[[], object]] = []
        for option in options:
            if type(option) in _fields:
                self._read_options(option)
            elif isinstance(option, int):
                self.root = option
            elif isinstance(option, timedelta):
                self._set_timeout(option)
            elif isinstance(option, (dist.ReduceOp, _Kind)):
                self._set_reduction(option)
            elif option is not None:
                _fields[type(option)] = [
                    hasattr(option, name) for name in ("rootRank", "reduceOp", "asyncOp")
                ]
                self._read_options(option)

    def _read_options(self, options: Any) -> None:
        rooted, reduces, may_wait = _fields[type(options)]
        self._set_timeout(options.timeout)
        if rooted:
            self.root = options.rootRank
        if reduces:
            self._set_reduction(options.reduceOp)
        self.synchronous = may_wait and not options.asyncOp

    def _set_timeout(self, timeout: timedelta) -> None:
        if (seconds := timeout.total_seconds()) > 0:  # -1 ms means that none was given
            self.timeout = seconds

    def _set_reduction(self, op: Any) -> None:
        kind = op if type(op) is _Kind else op.op
        if (reduction := _REDUCTIONS.get(number := int(kind))) is None:
            raise ValueError(f"{kind} is not a reduction: use one such as ReduceOp.SUM")
        self.reduction = reduction
        if number == _PREMUL_SUM:
            self.factor = op.__getstate__()[1]

    def average(self, tensors: Sequence[Tensor], size: int) -> None:
        """Before a reduction: have AVG on integers divide their sum and round toward zero, as NCCL does."""
        if self.reduction == "avg" and not all(map(_is_inexact, tensors)):
            if any(tensor.dtype == torch.bool for tensor in tensors):
                raise TypeError("booleans have no average: use ReduceOp.MAX or MIN, or pass x.float()")
            # As a column it does not match a peer's SUM, which would leave the ranks with different values.
            self.reduction, self.divisor, self._shape = "sum", size, (-1, 1)

    def source(self, tensor: Tensor) -> Tensor:
        flat = plain(tensor).contiguous().view(self._shape)
        return flat if self.factor is None else flat * self.factor

    def target(self, tensor: Tensor, *, read: bool = False) -> Tensor:
        """Where to put what `tensor` should hold. With `read`, it is a source too."""
        tensor = plain(tensor)
        if tensor.is_contiguous() and not (read and self.factor is not None):
            flat = tensor if tensor.ndim == 1 and not self.divisor else tensor.view(self._shape)
        else:
            flat = self.source(tensor) if read else tensor.new_empty(tensor.numel()).view(self._shape)
            self.steps.append(partial(_fill, [tensor], lambda: [flat]))
        if self.divisor:
            self.steps.append(partial(_divide, [tensor], self.divisor))
        return flat

    def fill_later(self, tensors: Sequence[Tensor], parts: Callable[[], Sequence[Tensor]]) -> None:
        """Copy each rank's part into its tensor, before any step that reads those."""
        self.steps.insert(0, partial(_fill, [plain(tensor) for tensor in tensors], parts))


def plain(tensor: Tensor) -> Tensor:
    """The same memory, with no history and a version counter of its own."""
    if type(tensor) is not Tensor:
        functional = sys.modules.get("torch.distributed._functional_collectives")
        if functional is not None and isinstance(tensor, functional.AsyncCollectiveTensor):
            tensor = tensor.wait()
    if tensor.layout is not torch.strided:
        raise TypeError("only all_reduce takes sparse tensors, and only COO ones: pass x.to_dense()")
    return tensor.data


def only(tensors: Any, depth: int = 1) -> Any:
    """The one operand in torch's list of one for each device. It is lists `depth - 1` deep."""
    if isinstance(tensors, Tensor) or (depth == 2 and tensors and isinstance(tensors[0], Tensor)):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"expected one tensor for this rank, not {len(tensors)}: make one call for each")
    return tensors[0]


def _is_inexact(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _divide(pending: list[Tensor], divisor: int) -> None:
    """Steps run again after a signal's exception, and this one must not divide twice."""
    if len(pending) == 1:
        total = pending[0]
        pending.append(total.div(divisor, rounding_mode=None if _is_inexact(total) else "trunc"))
    pending[0].copy_(pending[1])


def _fill(tensors: Sequence[Tensor], parts: Callable[[], Sequence[Tensor]]) -> None:
    for rank, (tensor, part) in enumerate(zip(tensors, parts(), strict=True)):
        if part.numel() != tensor.numel():
            raise ValueError(
                f"rank {rank} sent {part.numel()} elements, but its output here holds {tensor.numel()}: "
                "make each rank's output sizes match its peers' input sizes"
            )
        tensor.copy_(part.view(tensor.shape))
