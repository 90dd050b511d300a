"""Loads CuPy's bindings late, and says what to install when they are missing.

`cupy_backends` holds the modules that `cupy.cuda` re-exports. It imports in 5 ms where `cupy` takes
half a second, which a program that only uses torch would otherwise spend on its event loop.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any

INSTALL = 'run `pip install ".[cuda12]"` (or ".[cuda13]", to match your CUDA) in a clone of aiocomm'


class CudaUnavailableError(ImportError):
    """A library that GPU arrays need is not installed."""


def _missing(library: str, error: Exception) -> CudaUnavailableError:
    return CudaUnavailableError(f"GPU arrays need {library}, which did not load ({error}): {INSTALL}")


@functools.cache
def cupy_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _missing("CuPy", error) from error


def runtime() -> Any:
    return cupy_module("cupy_backends.cuda.api.runtime")


def driver() -> Any:
    return cupy_module("cupy_backends.cuda.api.driver")


@functools.cache
def library(name: str) -> Any:
    """CuPy's binding of "nccl" or "nvrtc", with the shared library found where pip put it."""
    pathfinder = cupy_module("cuda.pathfinder")
    try:
        pathfinder.load_nvidia_dynamic_lib(name)
    except pathfinder.DynamicLibNotFoundError as error:
        raise _missing(name.upper(), error) from error
    return cupy_module(f"cupy_backends.cuda.libs.{name}")


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def libcuda() -> ctypes.CDLL:
    """The driver itself, for calls that CuPy lacks or makes with the GIL held.

    One that blocked behind a stuck kernel with the GIL held would stop the thread that aborts it.
    """
    loaded = ctypes.CDLL("libcuda.so.1")
    loaded.cuEventQuery.argtypes = (ctypes.c_void_p,)
    loaded.cuIpcOpenMemHandle_v2.argtypes = (ctypes.c_void_p, IpcHandle, ctypes.c_uint)
    loaded.cuIpcCloseMemHandle.argtypes = (ctypes.c_void_p,)
    return loaded
