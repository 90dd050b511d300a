"""Memory for new results, and where a foreign array's memory is."""

from __future__ import annotations

from typing import Any

from _cuda.device import open_device
from _cuda.libraries import cupy_module, runtime


def empty(shape: tuple[int, ...], dtype: Any, device: int) -> Any:
    """An uninitialised array from CuPy's pool, ready on CuPy's current stream."""
    cupy = cupy_module("cupy")
    gpu = open_device(device)
    previous = gpu.enter()
    try:
        return cupy.empty(shape, dtype)
    finally:
        gpu.leave(previous)


def to_device(values: Any, device: int) -> Any:
    """A copy of a C-contiguous NumPy array."""
    array = empty(values.shape, values.dtype, device)
    with array.device:
        array.set(values)
    return array


def device_of(pointer: int) -> int:
    """The GPU that holds that address. An empty array, which has none, is on the current one."""
    return int(runtime().pointerGetAttributes(pointer).device) if pointer else current_device()


def current_device() -> int:
    """The GPU that this thread chose, through any library."""
    return int(runtime().getDevice())


def from_dlpack(array: Any) -> Any:
    return cupy_module("cupy").from_dlpack(array)
