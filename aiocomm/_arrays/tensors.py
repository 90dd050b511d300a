"""torch tensors. Nothing here runs unless the caller has one."""

from __future__ import annotations

import sys
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import numpy as np
from numpy import ndarray

from aiocomm._arrays import device
from aiocomm._arrays.dtypes import DType, dtype_named
from aiocomm._arrays.table import Table, numbered
from aiocomm._arrays.view import Memory, View, array_at

_dtypes: dict[object, DType] = {}
_memory_at = Memory.from_address
_WHOLE_TENSORS = {
    "DTensor": "x.full_tensor(), which all its ranks must call, or x.to_local() for this rank's shard",
    "ShardedTensor": "the full tensor from x.gather(), or x.local_tensor() for this rank's shard",
    "AsyncCollectiveTensor": "x.wait()",
}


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


def tensor_table(tensors: list[Any], types: set[type]) -> Table | None:
    """Describe plain CPU tensors of these types, or give None if any is none or needs a closer look.

    Reading each attribute in one C loop takes a third of the time of `tensor_view` on each.
    """
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "nn") or not types <= {torch.Tensor, torch.nn.Parameter}:
        return None
    tensor, count = torch.Tensor, len(tensors)
    try:
        if (
            not all(map(attrgetter("is_cpu"), tensors))
            or any(map(attrgetter("grad_fn"), tensors))
            or not all(map(tensor.is_contiguous, tensors))
            or any(map(tensor.is_neg, tensors))
        ):
            return None
        torch_dtypes, kinds = numbered(list(map(attrgetter("dtype"), tensors)))
        dtypes = list(map(tensor_dtype, torch_dtypes))
        if any(each.is_complex for each in torch_dtypes) and any(map(tensor.is_conj, tensors)):
            return None
        storages = list(map(tensor.untyped_storage, tensors))
        pointers = np.fromiter(map(tensor.data_ptr, tensors), np.intp, count)
        ndims = np.fromiter(map(tensor.dim, tensors), np.intp, count)
        lengths = np.fromiter(chain.from_iterable(map(attrgetter("shape"), tensors)), np.intp)
    except (RuntimeError, TypeError):
        return None
    table = Table("torch", tensors, storages, pointers, dtypes, kinds, ndims, lengths)
    filled = table.nbytes > 0
    if (pointers % np.array([dtype.itemsize for dtype in dtypes])[kinds]).any() or not pointers[filled].all():
        return None
    return table if all(map(torch.UntypedStorage.nbytes, compress(storages, filled.tolist()))) else None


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
