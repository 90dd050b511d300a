"""Reductions, and the functions that compute them on the CPU."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from aiocomm._arrays import half
from aiocomm._arrays.dtypes import BFLOAT16, FLOAT16, Array, DType


class ReduceOp(enum.StrEnum):
    """How the ranks' elements are combined."""

    SUM = "sum"
    AVG = "avg"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


_OPS: dict[str, ReduceOp] = {op.value: op for op in ReduceOp}


def reduce_op(value: object) -> ReduceOp:
    """The reduction that a member or its name, in any case, stands for."""
    if isinstance(value, str) and (op := _OPS.get(value) or _OPS.get(value.strip().lower())):
        return op
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"op must be one of {', '.join(map(repr, _OPS))} or an aiocomm.ReduceOp, not {value!r}")


class Kernel(msgspec.Struct, frozen=True, eq=False):
    """One reduction of one type. Run it under `np.errstate(all="ignore")`.

    Each rank's input is widened, all are combined, and the total is finalized and then narrowed.
    """

    #: What ranks exchange and combine.
    dtype: np.dtype[Any]
    #: `combine(a, b, out)` on equal shapes. `out` may be `a` or `b`.
    combine: Callable[[Array, Array, Array], object]
    finalize: Callable[[Array], None] | None = None
    #: `(source, target)`, from the storage type to `dtype` and back; None where they are the same.
    widen: Callable[[Array, Array], None] | None = None
    narrow: Callable[[Array, Array], None] | None = None
    #: Whether two ranks that combine the same operands in the same order get the same bits. For a
    #: single element, they must also overwrite the same operand, or NumPy may keep the other one's NaN.
    reproducible: bool = True


def _minimum(a: Array, b: Array, out: Array) -> None:
    np.minimum(a, b, out=out)  # these two ufuncs take `out` only by name


def _maximum(a: Array, b: Array, out: Array) -> None:
    np.maximum(a, b, out=out)


_COMBINE: dict[ReduceOp, Callable[[Array, Array, Array], object]] = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PROD: np.multiply,
    ReduceOp.MIN: _minimum,
    ReduceOp.MAX: _maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}
_ORDERING = (ReduceOp.MIN, ReduceOp.MAX)
_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)


def check_reduction(dtype: DType, op: ReduceOp) -> None:
    """Raise TypeError if the type has no such reduction."""
    inexact = dtype.category in ("float", "complex")
    if dtype.category == "opaque":
        raise TypeError(f"{dtype.name} can be moved but not reduced: convert it to a type such as float32")
    if op is ReduceOp.AVG and not inexact:
        raise TypeError(f'"avg" of {dtype.name} would be rounded: use "sum" and divide, or convert to float')
    if op in _BITWISE and inexact:
        raise TypeError(
            f'"{op}" needs integers or bools, not {dtype.name}: pass an integer view of the array'
        )
    if op in _ORDERING and dtype.category == "complex":
        raise TypeError(f'{dtype.name} has no order, so no "{op}": reduce its real part or absolute value')


def _divider(divisor: float) -> Callable[[Array], None]:
    # Multiplying is faster, and gives the same bits only for a power of two.
    ufunc, operand = (np.multiply, 1 / divisor) if np.frexp(divisor)[0] == 0.5 else (np.divide, divisor)

    def divide(total: Array) -> None:
        # Complex division would turn an infinite part's neighbour into NaN.
        for part in (total.real, total.imag) if total.dtype.kind == "c" else (total,):
            ufunc(part, operand, part)

    return divide


def _half_kernel(dtype: DType, op: ReduceOp, world_size: int) -> Kernel:
    form = half.FORMATS[dtype.name]
    if op in _ORDERING:
        return Kernel(dtype.storage, form.maximum if op is ReduceOp.MAX else form.minimum)
    if world_size <= 2:
        pairwise = {ReduceOp.SUM: form.add, ReduceOp.AVG: form.average, ReduceOp.PROD: form.multiply}
        return Kernel(dtype.storage, pairwise[op])
    widen, finalize = form.widen, None
    if op is ReduceOp.AVG:
        # bfloat16 has float32's range, so only a sum that is scaled down first cannot overflow.
        scale = 0.5 ** (world_size - 1).bit_length() if dtype is BFLOAT16 else 1.0
        widen = functools.partial(form.widen, scale=scale)
        finalize = _divider(world_size * scale)
    return Kernel(np.dtype(np.float32), _COMBINE[op], finalize, widen, form.narrow)


@functools.lru_cache(maxsize=1024)
def kernel_for(dtype: DType, op: ReduceOp, world_size: int) -> Kernel:
    """The kernel for a reduction, or TypeError if the type has no such reduction."""
    op = reduce_op(op)
    check_reduction(dtype, op)
    if dtype is FLOAT16 or dtype is BFLOAT16:
        return _half_kernel(dtype, op, world_size)
    # Whether a complex product uses fused multiply-adds depends on the loop that NumPy picks, and
    # long doubles have padding bytes.
    varies = (dtype.category == "complex" and op is ReduceOp.PROD) or dtype.storage.char in "gG"
    finalize = _divider(world_size) if op is ReduceOp.AVG and world_size > 1 else None
    return Kernel(dtype.storage, _COMBINE[op], finalize, reproducible=not varies)
