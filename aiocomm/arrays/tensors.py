"""torch tensors. Nothing here runs unless the caller has one."""

from __future__ import annotations

import math
import sys
from itertools import compress
from operator import attrgetter
from typing import Any

from numpy import ndarray

from aiocomm.arrays import device
from aiocomm.arrays.dtypes import Array, DType, dtype_named
from aiocomm.arrays.view import Memory, View, array_at, dense_strides

_MANY = 16
_dtypes: dict[object, DType] = {}
_memory_at = Memory.from_address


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
            host = ndarray(shape, dtype.storage, memory)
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


class _LeafView(View, eq=False, gc=False):
    """A plain CPU tensor among many. Streams reach it by address, so its ndarray is seldom needed."""

    @property  # type: ignore[misc]
    def host(self) -> Array:  # type: ignore[override]
        strides = dense_strides(self.shape, self.dtype.itemsize)
        return array_at(self.pointer, self.shape, strides, self.dtype.storage, self.export)


def plain_tensor_views(leaves: list[Any]) -> list[View]:
    """Describe many plain CPU tensors at once, or give nothing if any leaf needs a closer look.

    Reading each attribute in one C loop takes half the time of `tensor_view` on each.
    """
    torch = sys.modules.get("torch")
    if len(leaves) < _MANY or not hasattr(torch, "nn"):
        return []
    assert torch is not None
    tensor = torch.Tensor
    usual = (tensor, torch.nn.Parameter)
    if type(leaves[0]) not in usual or not set(map(type, leaves)).issubset(usual):
        return []
    try:
        if (
            not all(map(attrgetter("is_cpu"), leaves))
            or any(map(attrgetter("grad_fn"), leaves))
            or not all(map(tensor.is_contiguous, leaves))
            or any(map(tensor.is_neg, leaves))
        ):
            return []
        kinds = list(map(attrgetter("dtype"), leaves))
        dtypes = {kind: tensor_dtype(kind) for kind in set(kinds)}
        if any(kind.is_complex for kind in dtypes) and any(map(tensor.is_conj, leaves)):
            return []
        storages = list(map(tensor.untyped_storage, leaves))
        pointers = list(map(tensor.data_ptr, leaves))
        shapes = list(map(tuple, map(attrgetter("shape"), leaves)))
    except (RuntimeError, TypeError):
        return []
    sizes = list(map(math.prod, shapes))
    types = list(map(dtypes.__getitem__, kinds))
    allocated = all(compress(pointers, sizes)) and all(
        map(torch.UntypedStorage.nbytes, compress(storages, sizes))
    )
    if not allocated or math.gcd(*pointers) % max(dtype.itemsize for dtype in dtypes.values()):
        return []
    return [
        _LeafView(
            leaf, "torch", dtype, shape, size, size * dtype.itemsize, None, True, pointer, None, (), storage
        )
        for leaf, dtype, shape, size, pointer, storage in zip(
            leaves, types, shapes, sizes, pointers, storages, strict=True
        )
    ]


def check_tensor_type(kind: Any) -> None:
    """Refuse subclasses, such as DTensor, whose memory is not what they stand for."""
    if kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {kind.__name__} only wraps other tensors: pass the plain tensor inside, such as x.to_local()"
        )


def mark_written(tensors: Any) -> None:
    """Tell autograd that a tensor, or each of a list of them, was changed in place."""
    sys.modules["torch"].autograd.graph.increment_version(tensors)
