"""Signatures: what the ranks' calls must agree on."""

from __future__ import annotations

import functools
import math

import msgspec

from aiocomm._arrays import Compression, DType, ReduceOp, Tree
from aiocomm._diagnostics import Signature
from aiocomm._engine.op import TASK_BITS, digest_of

_DIGEST_BITS = 63 - TASK_BITS
_SHAPES_RECORDED = 4
MESSAGES = {"send": "message", "recv": "message", "send_object": "object", "recv_object": "object"}


def _signature(
    op: str,
    text: str,
    facts: object,
    dtype: str,
    shapes: tuple[tuple[int, ...], ...],
    counts: tuple[int, int],
    nbytes: int = 0,
) -> Signature:
    digest = digest_of((MESSAGES.get(op, op), facts), _DIGEST_BITS)
    return Signature(op, text, digest, dtype, shapes, *counts, nbytes)


def _details(reduction: ReduceOp | None, root: int | None) -> str:
    return (f", {reduction}" if reduction else "") + ("" if root is None else f", root {root}")


@functools.lru_cache(maxsize=256)
def bare_signature(op: str, root: int | None = None) -> Signature:
    """Of a call that names no arrays."""
    return _signature(op, "" if root is None else f"root {root}", root, "", (), (0, 0))


@functools.lru_cache(maxsize=4096)
def array_signature(
    op: str,
    dtype: DType,
    shape: tuple[int, ...],
    on_gpu: bool,
    reduction: ReduceOp | None = None,
    root: int | None = None,
    counts: tuple[int, int] | None = None,
    splits: tuple[int, ...] | None = None,
) -> Signature:
    """A first axis of -1 may differ among the ranks. `counts` are elements in and out, if not all."""
    axes = ", ".join("*" if length < 0 else str(length) for length in shape)
    text = f"{dtype.name}[{axes}]{' on the GPU' * on_gpu}{_details(reduction, root)}"
    if splits is not None:
        text += f", splits {list(splits[:16])}"
    size = math.prod(shape)
    counts = counts or (size, size)
    nbytes = counts[op == "scatter"] * dtype.itemsize  # only the root of a scatter has its input
    return _signature(op, text, (text, splits), dtype.name, (shape,), counts, nbytes)


def tree_signature(
    op: str, tree: Tree, reduction: ReduceOp | None = None, root: int | None = None
) -> Signature:
    details, size = _details(reduction, root), tree.size
    dtype = "mixed" if len(tree.dtypes) > 1 else "".join(each.name for each in tree.dtypes)
    shapes = tuple(view.shape for view in tree.views[:_SHAPES_RECORDED])
    return _signature(
        op, tree.text + details, (tree.digest, details), dtype, shapes, (size, size), tree.nbytes
    )


def compressed(signature: Signature, compress: Compression | None) -> Signature:
    """The same call with `compress`, which all ranks must then give."""
    if compress is None:
        return signature
    digest = digest_of((signature.digest, compress), _DIGEST_BITS)
    return msgspec.structs.replace(signature, text=f"{signature.text}, compress {compress}", digest=digest)
