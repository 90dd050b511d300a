"""Fast float16 and bfloat16 arithmetic: computed in float32, and rounded once to nearest even.

NumPy's own loops for these are scalar. If the process has imported torch, its vector kernels do the
work; otherwise integer tricks on NumPy do. Both give the same bits, so every NaN that comes out is the
format's one quiet NaN.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.view import aligned_bytes, array_at, host_address

#: torch's grain size: up to this many elements it stays on the calling thread, so that its pool never
#: spins on a core that a peer rank needs. The scratch for a block also stays in cache.
BLOCK = 32768
#: Below this many elements, one scalar loop beats a dozen vector passes.
_SHORT = 2048

_U16, _I16, _U32, _I32, _F16, _F32 = map(np.dtype, ("u2", "i2", "u4", "i4", "f2", "f4"))
_largest = np.maximum.reduce
_SUBNORMAL = 5e-324


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.a, self.b, self.x, self.y = (aligned_bytes(4 * BLOCK).view(t) for t in (_F32, _F32, _U32, _U32))


_scratch = _Scratch()


def _loaded_torch() -> Any:
    torch = sys.modules.get("torch")
    # Another thread may be half-way through importing it.
    return None if torch is None or getattr(torch.__spec__, "_initializing", False) else torch


def _tensor(torch: Any, block: Array, dtype: object) -> Any:
    if not block.flags.writeable:  # torch warns of these, though it only reads them here
        block = array_at(host_address(block), block.shape, block.strides, block.dtype, block)
    return torch.frombuffer(block, dtype=dtype)


def _blocks(*arrays: Array) -> Iterator[list[Array]]:
    """Matching contiguous blocks of the inputs and, last, the output. Halves come as their bits."""
    out = arrays[-1]
    flat = [(array if array.flags.aligned else array.copy()).ravel() for array in arrays]
    typed = [array.view(_U16) if array.itemsize == 2 else array for array in flat]
    for start in range(0, out.size, BLOCK):
        yield [array[start : start + BLOCK] for array in typed]
    if not out.flags.carray:
        out[...] = flat[-1].reshape(out.shape)


def _exceeds(bits: Array, magnitude: int) -> bool:
    """Whether any element's magnitude bits are above these."""
    signed = bits.view(_I16)  # argmax starts up faster than max
    return bool(signed.item(signed.argmax()) > magnitude or bits.item(bits.argmax()) > 0x8000 | magnitude)


class Format:
    """The arithmetic of a 16-bit float. Arrays may have any layout, and `out` may be an input."""

    name: str
    infinity: int
    nan: int

    def _expand(self, bits: Array, wide: Array) -> None:
        raise NotImplementedError

    def _round(self, wide: Array, bits: Array) -> None:
        """Round to nearest even. A NaN must stay some NaN."""
        raise NotImplementedError

    def _is_nan(self, bits: Array) -> Array:
        return bits & 0x7FFF > self.infinity

    def _unify_nans(self, bits: Array) -> None:
        if _exceeds(bits, self.infinity):
            bits[self._is_nan(bits)] = self.nan

    def _widen_block(self, bits: Array, wide: Array) -> None:
        if torch := _loaded_torch():
            _tensor(torch, wide, torch.float32).copy_(_tensor(torch, bits, getattr(torch, self.name)))
        else:
            self._expand(bits, wide)

    def _narrow_block(self, wide: Array, bits: Array) -> None:
        if torch := _loaded_torch():
            _tensor(torch, bits, getattr(torch, self.name)).copy_(_tensor(torch, wide, torch.float32))
        else:
            self._round(wide, bits)
        self._unify_nans(bits)

    def widen(self, source: Array, target: Array, scale: float = 1.0) -> None:
        for bits, wide in _blocks(source, target):
            self._widen_block(bits, wide)
            if scale != 1.0:
                wide *= scale

    def narrow(self, source: Array, target: Array) -> None:
        for wide, bits in _blocks(source, target):
            self._narrow_block(wide, bits)

    def _in_float32(self, ufunc: np.ufunc, a: Array, b: Array, out: Array, halve: bool = False) -> None:
        for left, right, result in _blocks(a, b, out):
            x, y = _scratch.a[: len(result)], _scratch.b[: len(result)]
            self._widen_block(left, x)
            self._widen_block(right, y)
            if halve:  # before adding, or the largest bfloat16 values would overflow
                x *= 0.5
                y *= 0.5
            ufunc(x, y, x)
            self._narrow_block(x, result)

    def _arithmetic(self, ufunc: np.ufunc, a: Array, b: Array, out: Array) -> None:
        torch = _loaded_torch()
        if torch is None:
            self._in_float32(ufunc, a, b, out)
            return
        function, dtype = getattr(torch, ufunc.__name__), getattr(torch, self.name)
        for left, right, result in _blocks(a, b, out):
            function(
                _tensor(torch, left, dtype), _tensor(torch, right, dtype), out=_tensor(torch, result, dtype)
            )
            self._unify_nans(result)

    def add(self, a: Array, b: Array, out: Array) -> None:
        self._arithmetic(np.add, a, b, out)

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        self._arithmetic(np.multiply, a, b, out)

    def average(self, a: Array, b: Array, out: Array) -> None:
        self._in_float32(np.add, a, b, out, halve=True)

    def _select(self, ufunc: np.ufunc, a: Array, b: Array, out: Array) -> None:
        """Floats order as their bits do as signed integers, except that two negative ones swap."""
        for left, right, result in _blocks(a, b, out):
            nans = None
            if _exceeds(left, self.infinity) or _exceeds(right, self.infinity):
                nans = self._is_nan(left) | self._is_nan(right)
            x, y = left.view(_I16), right.view(_I16)
            swap = x & y
            swap >>= 15
            swap &= x ^ y
            chosen = ufunc(x, y, out=result.view(_I16))
            chosen ^= swap
            if nans is not None:
                result[nans] = self.nan

    def minimum(self, a: Array, b: Array, out: Array) -> None:
        self._select(np.minimum, a, b, out)

    def maximum(self, a: Array, b: Array, out: Array) -> None:
        self._select(np.maximum, a, b, out)


class _BFloat16(Format):
    """The upper half of a float32."""

    name, infinity, nan = "bfloat16", 0x7F80, 0x7FC0

    def _expand(self, bits: Array, wide: Array) -> None:
        word = wide.view(_U32)
        word[...] = bits
        word <<= 16

    def _round(self, wide: Array, bits: Array) -> None:
        word, x = wide.view(_U32), _scratch.x[: len(wide)]
        np.right_shift(word, 16, x)
        x &= 1  # a tie goes up only from an odd value
        x += 0x7FFF
        x += word
        x >>= 16
        bits[...] = x
        if np.isnan(_largest(wide)):
            bits[np.isnan(wide)] = self.nan


class _Float16(Format):
    name, infinity, nan = "float16", 0x7C00, 0x7E00

    def _expand(self, bits: Array, wide: Array) -> None:
        # The trick below needs a CPU that is not set to flush subnormals.
        if len(bits) < _SHORT or not _SUBNORMAL * 2:
            wide[...] = bits.view(_F16)
            return
        wide.view(_I32)[...] = bits.view(_I16)
        word = wide.view(_U32)
        word <<= 13
        word &= 0x8FFFE000  # the sign, and the other 15 bits at the low end of float32's range
        if _exceeds(bits, self.infinity - 1):
            # Only an exponent of all ones carries out, and it must become all ones here too.
            carry = np.bitwise_and(word, 0x0F800000, _scratch.x[: len(bits)])
            carry += 0x00800000
            carry &= 0x10000000
            carry *= 7
            word |= carry
        wide *= 2.0**112

    def _round(self, wide: Array, bits: Array) -> None:
        count = len(wide)
        word, magnitude, unit = wide.view(_U32), _scratch.x[:count], _scratch.y[:count]
        if count < _SHORT:
            bits.view(_F16)[...] = wide
            return
        # The trick below covers magnitudes up to 65536, which it rounds to infinity.
        if (largest := _largest(np.bitwise_and(word, 0x7FFFFFFF, magnitude))) > _OVERFLOW[0]:
            np.minimum(magnitude, _OVERFLOW[:count], out=magnitude)
        # Adding 2**13 times the value's power of two makes the CPU round it to 11 bits, which then
        # stand at the low end of the sum. Subnormals round as the smallest normal power does.
        np.bitwise_and(magnitude, 0x7F800000, unit)
        np.maximum(unit, _SMALLEST_NORMAL[:count], out=unit)
        unit += 13 << 23
        total = magnitude.view(_F32)
        total += unit.view(_F32)
        unit >>= 13
        magnitude += unit
        bits[...] = magnitude
        bits -= (126 << 10) & 0xFFFF  # the exponents' difference in bias
        np.right_shift(word, 16, unit)
        sign = unit.astype(_U16)
        sign &= 0x8000
        bits |= sign
        if largest > 0x7F800000:
            bits[np.isnan(wide)] = self.nan


# Arrays, because NumPy's maximum and minimum have no vector loop for a scalar operand.
_OVERFLOW = np.full(BLOCK, 0x47800000, _U32)
_SMALLEST_NORMAL = np.full(BLOCK, 0x38800000, _U32)

FORMATS = {form.name: form for form in (_Float16(), _BFloat16())}
