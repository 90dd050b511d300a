"""Seeded data for the conformance suite, and what NumPy makes of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiocomm._arrays.dtypes import Array

_INTEGERS = ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")


class ArrayKind:
    """How the suite makes and reads arrays. This one is NumPy's: subclass it for another library."""

    dtypes: Sequence[Any] = ("?", *_INTEGERS, "f2", "f4", "f8", "c8", "c16")
    layouts: Sequence[str] = ("contiguous", "strided", "transposed", "reversed", "swapped")

    def array(self, values: Array) -> Any:
        """A new contiguous array with these values."""
        return values.copy()

    def viewed(self, array: Any, view: Callable[[Any], Any]) -> Any:
        """`view(array)`, which slices or transposes it."""
        return view(array)

    def read(self, array: Any) -> Array:
        """The values of `array`, which is of this kind, in NumPy."""
        return np.asarray(array)

    def laid_out(self, values: Array, layout: str) -> Any:
        """An array of this kind with these `values`, in the `layout`, which is one of `layouts`."""
        if layout == "swapped" and values.dtype.kind in "iufc":
            return self.array(values.astype(values.dtype.newbyteorder()))
        if values.ndim and layout == "strided":
            return self.viewed(self.array(np.repeat(values, 2, axis=-1)), lambda x: x[..., ::2])
        if values.ndim > 1 and layout == "transposed":
            return self.viewed(self.array(values.swapaxes(0, -1).copy()), lambda x: x.swapaxes(0, -1))
        if values.ndim and layout == "reversed":
            return self.viewed(self.array(values[::-1].copy()), lambda x: x[::-1])
        return self.array(values)


def values_of(seed: Sequence[int], shape: tuple[int, ...], dtype: Any, op: str = "sum") -> Array:
    """Values that vary by index and seed, and whose reduction is exact in any order."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True))
    choices = np.array([-2, -1, 0.5, 1] if op == "prod" else range(-16, 17), np.float32)
    values = np.asarray(random.choice(choices, shape))
    return np.asarray(values + 1j * random.choice(choices, shape) if dtype.kind == "c" else values).astype(
        dtype
    )


def ops_for(dtype: Any) -> list[str]:
    kind = np.dtype(dtype).kind
    if kind in "biu":
        return ["sum", "prod", "min", "max", "band", "bor", "bxor"]
    return ["sum", "avg", "prod"] if kind == "c" else ["sum", "avg", "prod", "min", "max"]


UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def reduced(arrays: Sequence[Array], op: str) -> Array:
    dtype = arrays[0].dtype
    wide = dtype if dtype.kind in "biu" else np.complex128 if dtype.kind == "c" else np.float64
    ufunc = UFUNCS["sum" if op == "avg" else op]
    with np.errstate(all="ignore"):
        total = functools.reduce(ufunc, [np.atleast_1d(array).astype(wide) for array in arrays])
    return np.asarray(total / len(arrays) if op == "avg" else total).astype(dtype).reshape(arrays[0].shape)
