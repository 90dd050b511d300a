"""Loads CuPy's bindings late, and says what to install when they are missing.

`cupy_backends` holds the modules that `cupy.cuda` re-exports. It imports in a tenth of the time that
`cupy` takes, which a program that only uses torch is thus spared.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

INSTALL = 'run `pip install ".[cuda12]"` (or ".[cuda13]", to match your CUDA) in a clone of aiocomm'


class CudaUnavailableError(ImportError):
    """A library that GPU arrays need is not installed."""


def _missing(library: str, error: Exception) -> CudaUnavailableError:
    return CudaUnavailableError(f"GPU arrays need {library}, which did not load ({error}): {INSTALL}")


def cupy_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _missing("CuPy", error) from error


def cupy_driver() -> Any:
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
