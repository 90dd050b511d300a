"""Reductions, and the functions that compute them on the CPU."""

from __future__ import annotations

import contextvars
import enum
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from aiocomm._arrays.dtypes import BFLOAT16, FLOAT16, Array, DType
from aiocomm._arrays.view import aligned_bytes, host_address

#: Kernels run in a copy of this. Overflow and NaN are results, whatever the caller's NumPy settings say.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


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
    """One reduction of one type. Run it in a copy of `QUIET`.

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


#: Elements at a time, so that the float32 scratch stays in cache.
_BLOCK = 32768
_U16, _I16, _F32 = map(np.dtype, ("u2", "i2", "f4"))


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.x, self.y = (aligned_bytes(4 * _BLOCK).view(_F32) for _ in range(2))


_scratch = _Scratch()


def _blocks(*arrays: Array) -> Iterator[list[Array]]:
    """Matching contiguous blocks of the inputs and, last, the output. Halves come as their bits."""
    out = arrays[-1]
    flat = [(array if array.flags.aligned else array.copy()).ravel() for array in arrays]
    typed = [array.view(_U16) if array.itemsize == 2 else array for array in flat]
    for start in range(0, out.size, _BLOCK):
        yield [array[start : start + _BLOCK] for array in typed]
    if not out.flags.carray:
        out[...] = flat[-1].reshape(out.shape)


class _HalfFloat:
    """float16 or bfloat16 arithmetic, through NumKong: computed in float32, and rounded once to nearest even.

    Arrays may have any layout, and `out` may be an input. Processors keep different bits of a NaN, so every
    NaN that comes out is the format's one quiet NaN.
    """

    def __init__(self, dtype: DType) -> None:
        # Not at the top: it brings an OpenMP runtime, which under OMP_PROC_BIND pins the importing thread.
        import numkong

        self._numkong: Any = numkong
        self._name = dtype.name
        self._infinity, self._nan = (0x7F80, 0x7FC0) if dtype is BFLOAT16 else (0x7C00, 0x7E00)

    def _typed(self, bits: Array) -> Any:
        return self._numkong.from_pointer(host_address(bits), len(bits), self._name, owner=bits)

    def _has_nan(self, bits: Array) -> bool:
        signed = bits.view(_I16)  # argmax starts up faster than max
        largest, most_negative = signed.item(signed.argmax()), bits.item(bits.argmax())
        return bool(largest > self._infinity or most_negative > 0x8000 | self._infinity)

    def _is_nan(self, bits: Array) -> Array:
        return bits & 0x7FFF > self._infinity

    def _widen_block(self, bits: Array, wide: Array) -> None:
        self._numkong.astype(self._typed(bits), "float32", out=wide)

    def _narrow_block(self, wide: Array, bits: Array) -> None:
        self._numkong.astype(wide, self._name, out=self._typed(bits))
        # NumKong rounds some NaNs to a bfloat16 infinity or zero, so they must be found in the source.
        if math.isnan(wide.item(wide.argmax())):
            bits[np.isnan(wide)] = self._nan

    def widen(self, source: Array, target: Array, scale: float = 1.0) -> None:
        for bits, wide in _blocks(source, target):
            self._widen_block(bits, wide)
            if scale != 1.0:
                wide *= scale

    def narrow(self, source: Array, target: Array) -> None:
        for wide, bits in _blocks(source, target):
            self._narrow_block(wide, bits)

    def _pairwise(self, function: Any, a: Array, b: Array, out: Array) -> None:
        for left, right, result in _blocks(a, b, out):
            function(self._typed(left), self._typed(right), out=self._typed(result))
            if self._has_nan(result):
                result[self._is_nan(result)] = self._nan

    def add(self, a: Array, b: Array, out: Array) -> None:
        self._pairwise(self._numkong.add, a, b, out)

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        self._pairwise(self._numkong.multiply, a, b, out)

    def average(self, a: Array, b: Array, out: Array) -> None:
        # Not NumKong's blend, which on Arm rounds each half to float16 before it adds them.
        for left, right, result in _blocks(a, b, out):
            x, y = _scratch.x[: len(result)], _scratch.y[: len(result)]
            self._widen_block(left, x)
            self._widen_block(right, y)
            x *= 0.5  # before adding, or the largest bfloat16 values would overflow
            y *= 0.5
            x += y
            self._narrow_block(x, result)

    def select(self, ufunc: np.ufunc, a: Array, b: Array, out: Array) -> None:
        """The minimum or maximum. Floats order as their bits do, except that two negative ones swap."""
        for left, right, result in _blocks(a, b, out):
            nans = None
            if self._has_nan(left) or self._has_nan(right):
                nans = self._is_nan(left) | self._is_nan(right)
            x, y = left.view(_I16), right.view(_I16)
            swap = x & y
            swap >>= 15
            swap &= x ^ y
            chosen = ufunc(x, y, out=result.view(_I16))
            chosen ^= swap
            if nans is not None:
                result[nans] = self._nan


def _half_kernel(dtype: DType, op: ReduceOp, world_size: int, wide: bool) -> Kernel:
    form = _HalfFloat(dtype)
    if op in _ORDERING:
        return Kernel(
            dtype.storage, functools.partial(form.select, np.maximum if op is ReduceOp.MAX else np.minimum)
        )
    if world_size <= 2 and not wide:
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
def kernel_for(dtype: DType, op: ReduceOp, world_size: int, wide: bool = False) -> Kernel:
    """The kernel that reduces `dtype` by `op` over `world_size` ranks, or TypeError if there is none.

    A `wide` one adds halves as float32 even for two ranks, whose single addition needs no widening.
    """
    op = reduce_op(op)
    check_reduction(dtype, op)
    if dtype is FLOAT16 or dtype is BFLOAT16:
        return _half_kernel(dtype, op, world_size, wide)
    # Whether a complex product uses fused multiply-adds depends on the loop that NumPy picks, and
    # long doubles have padding bytes.
    varies = (dtype.category == "complex" and op is ReduceOp.PROD) or dtype.storage.char in "gG"
    finalize = _divider(world_size) if op is ReduceOp.AVG and world_size > 1 else None
    return Kernel(dtype.storage, _COMBINE[op], finalize, reproducible=not varies)
