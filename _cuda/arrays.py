"""CuPy arrays for new results."""

from __future__ import annotations

from typing import Any

from _cuda.device import open_device
from _cuda.libraries import cupy_module


def empty(shape: tuple[int, ...], dtype: Any, device: int, stream: Any) -> Any:
    """An uninitialised array from CuPy's pool, ready on that CuPy stream, or with None on the default one."""
    cupy = cupy_module("cupy")
    with open_device(device).current(), stream or cupy.cuda.Stream.null:
        return cupy.empty(shape, dtype)


def to_device(values: Any, device: int) -> Any:
    """A copy of a NumPy array."""
    with open_device(device).current():
        return cupy_module("cupy").asarray(values)


def from_dlpack(array: Any) -> Any:
    """The array's GPU must be current."""
    return cupy_module("cupy").from_dlpack(array)
