"""CuPy arrays: the memory behind new results, and the way in for DLPack producers."""

from __future__ import annotations

from typing import Any

from _cuda.device import open_device
from _cuda.libraries import cupy_module


def empty(shape: tuple[int, ...], dtype: Any, device: int) -> Any:
    """An uninitialised array from CuPy's pool, ready on CuPy's current stream."""
    cupy = cupy_module("cupy")
    gpu = open_device(device)
    previous = gpu.enter()
    try:
        return cupy.empty(shape, dtype)
    finally:
        gpu.leave(previous)


def from_dlpack(array: Any, device: int) -> Any:
    """An array that holds `array`'s export. The producer orders CuPy's current stream after its own."""
    cupy = cupy_module("cupy")
    gpu = open_device(device)
    previous = gpu.enter()
    try:
        return cupy.from_dlpack(array)
    finally:
        gpu.leave(previous)
