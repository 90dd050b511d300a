"""Recognises the caller's array and describes it, without importing its library."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from aiocomm._arrays import device
from aiocomm._arrays.dlpack import export_of
from aiocomm._arrays.dtypes import NATIVE
from aiocomm._arrays.tensors import check_tensor_type, tensor_view
from aiocomm._arrays.view import View, array_at, host_view

_MAX_REMEMBERED_TYPES = 256
_ndarray = np.ndarray
_readers: dict[type, Callable[[Any], View]] = {}


def view_of(x: Any) -> View:
    """Describe an array of any library, or raise TypeError or ValueError with the remedy."""
    kind = type(x)
    if kind is _ndarray:
        dtype = NATIVE.get(x.dtype)
        if dtype is not None and x.flags.carray:
            return View(x, "numpy", dtype, x.shape, x.size, x.nbytes, x, True)
        return host_view(x, "numpy", x)
    reader = _readers.get(kind)
    if reader is None:
        reader = _reader_for(x)
        if len(_readers) < _MAX_REMEMBERED_TYPES:
            _readers[kind] = reader
    return reader(x)


def is_instance(x: object, module: str, name: str) -> bool:
    """`isinstance` for a class whose library may not be loaded."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def _reader_for(x: Any) -> Callable[[Any], View]:
    if is_instance(x, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask: pass x.filled(value), or [x.data, x.mask]")
    if isinstance(x, np.ndarray):
        return _subclass_view
    if isinstance(x, (np.generic, numbers.Number)):
        raise TypeError(
            f"expected an array, not the scalar type {type(x).__name__}, which cannot hold a result: "
            "pass np.array(x), and read the result with .item()"
        )
    if is_instance(x, "torch", "Tensor"):
        check_tensor_type(type(x))
        return tensor_view
    if is_instance(x, "jax.core", "Tracer"):
        raise TypeError("a JAX tracer has no values yet: communicate outside jit, grad and vmap")
    if is_instance(x, "jax", "Array"):
        return _jax_view
    if is_instance(x, "cupy", "ndarray"):
        return device.cupy_view
    return _protocol_view


def _subclass_view(x: Any) -> View:
    return host_view(x, "numpy", np.asarray(x))


def _jax_view(x: Any) -> View:
    if not isinstance(x.dtype, np.dtype):
        raise TypeError(f"a JAX array of {x.dtype} has no plain values: pass jax.random.key_data(x)")
    if x.is_deleted():
        raise ValueError("this JAX array was deleted or donated: pass the array that replaced it")
    place, *others = x.devices()
    if others:
        raise ValueError("this JAX array spans several devices: pass one shard, x.addressable_data(i)")
    if place.platform == "cpu":
        # This waits until the array is computed, and shares its buffer so that it cannot be donated.
        view = host_view(x, "jax", np.asarray(x))
    else:
        # Naming no stream should mean the same one, but JAX then blocks until the array is computed.
        view = device.export_view(x, "jax", export_of(x, stream=1))
    view.immutable = True
    return view


def _protocol_view(x: Any) -> View:
    if hasattr(x, "__cuda_array_interface__"):
        return device.interface_view(x)
    if hasattr(x, "__dlpack__"):
        export = export_of(x)
        if export.device is not None:
            return device.export_view(x, "dlpack", export)
        host = array_at(export.pointer, export.shape, export.strides, export.dtype.storage, export.capsule)
        host.flags.writeable = not export.readonly
        view = host_view(x, "dlpack", host)
        view.dtype = export.dtype
        return view
    try:
        buffer = memoryview(x)
    except TypeError:
        raise TypeError(
            f"expected an array (NumPy, CuPy, torch, JAX, a buffer or DLPack), not {type(x).__name__}: "
            "convert it with np.asarray, or use an object operation such as broadcast_object"
        ) from None
    return host_view(x, "buffer", np.asarray(buffer))
