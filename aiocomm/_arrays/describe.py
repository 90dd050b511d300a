"""Recognises the caller's array and describes it, without importing its library."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from aiocomm._arrays import device
from aiocomm._arrays.dlpack import export_of
from aiocomm._arrays.dtypes import NATIVE, DType, dtype_named
from aiocomm._arrays.view import Memory, View, array_at, host_view

_MAX_REMEMBERED_TYPES = 256
_ndarray = np.ndarray
_readers: dict[type, Callable[[Any], View]] = {}
_dtypes: dict[object, DType] = {}
_memory_at = Memory.from_address
_WHOLE_TENSORS = {
    "DTensor": "x.full_tensor(), which all its ranks must call, or x.to_local() for this rank's shard",
    "ShardedTensor": "the full tensor from x.gather(), or x.local_tensor() for this rank's shard",
    "AsyncCollectiveTensor": "x.wait()",
}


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


def tensor_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise TypeError("a quantized tensor would lose its scale: pass x.dequantize() or x.int_repr()")
    return _dtypes.setdefault(dtype, dtype_named(name, dtype.itemsize))


def tensor_view(tensor: Any) -> View:
    """Describe a tensor.

    `tensor.numpy()` would refuse bfloat16 and lazy bits, and forbid resizing the storage for good.
    """
    if tensor.requires_grad and tensor.grad_fn is not None:
        raise ValueError(
            "this tensor's gradient is being recorded (grad_fn is set), and autograd cannot follow it "
            "across ranks: pass x.detach()"
        )
    dtype = _dtypes.get(tensor.dtype) or tensor_dtype(tensor.dtype)
    try:
        storage = tensor.untyped_storage()
        pointer = tensor.data_ptr()
        plain = tensor.is_contiguous() and not pointer % dtype.itemsize
        shape = tensor.shape
    except RuntimeError as error:
        raise TypeError(
            "this tensor is not a dense block of memory (it is sparse, nested or being traced): "
            "pass x.to_dense(), or the tensors that it is made of"
        ) from error
    if tensor.is_cpu:
        if plain:
            memory = _memory_at(pointer)
            memory.holder = storage
            host = _ndarray(shape, dtype.storage, memory)
        else:
            strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
            host = array_at(pointer, shape, strides, dtype.storage, storage)
        view = View(tensor, "torch", dtype, host.shape, host.size, host.nbytes, host, plain, pointer)
    elif tensor.is_cuda:
        view = device.tensor_view(tensor, dtype, storage, plain)
    else:
        raise ValueError(f"this tensor is on the {tensor.device} device: move it to the CPU or to CUDA")
    if view.size and not (pointer and storage.nbytes()):
        raise ValueError(
            "this tensor has no memory (its storage was freed, or never made): allocate it first"
        )
    if tensor.is_neg() or (dtype.itemsize > 2 and dtype.name[0] == "c" and tensor.is_conj()):
        if dtype.category == "opaque":
            raise ValueError(f"pass x.resolve_conj().resolve_neg() for a lazy view of {dtype.name}")
        view.conjugate, view.negative, view.plain = tensor.is_conj(), tensor.is_neg(), False
    return view


def check_tensor_type(kind: Any) -> None:
    """Refuse subclasses whose memory is not what they stand for."""
    check_not_distributed(kind)
    if kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {kind.__name__} only wraps other tensors: pass the plain tensor inside, such as x.to_local()"
        )


def check_not_distributed(kind: type) -> None:
    """Refuse torch.distributed's tensors. Even pickled, one has the whole's shape and this rank's part."""
    for base in kind.__mro__:
        if base.__module__.startswith("torch.distributed."):
            remedy = _WHOLE_TENSORS.get(base.__name__, "the plain tensors inside it")
            raise TypeError(
                f"this {kind.__name__} holds only what this rank has of a distributed tensor: pass {remedy}"
            )


def mark_written(tensors: Any) -> None:
    """Tell autograd that a tensor, or each of a list of them, was changed in place."""
    sys.modules["torch"].autograd.graph.increment_version(tensors)
