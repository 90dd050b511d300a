"""Checks the arrays of a call, and finds where its result goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from aiocomm import _arrays as arrays
from aiocomm._arrays import ReduceOp, View, check_reduction, finish, new_like, view_of
from aiocomm._diagnostics import Signature
from aiocomm._group.signatures import array_signature, tree_signature


class Operands(msgspec.Struct):
    signature: Signature
    sources: Sequence[View]
    targets: Sequence[View]
    result: Callable[[], Any]
    #: Unless the caller gave a tree or an immutable array: that array, and the one that is written, if any.
    single: tuple[View | None, View | None] = None, None


def operands_of(
    op: str,
    x: Any,
    written: bool,
    reduction: ReduceOp | None = None,
    root: int | None = None,
    out: Any = None,
) -> Operands:
    """Of a call on an array or a tree, whose result has the same form if it is `written` at all."""
    if arrays.is_tree(x):
        return _tree_operands(op, x, written, reduction, root, out)
    return array_operands(op, view_of(x), written, reduction, root, out)


def array_operands(
    op: str, source: View, written: bool, reduction: ReduceOp | None, root: int | None, out: Any
) -> Operands:
    if reduction is not None:
        check_reduction(source.dtype, reduction)
    signature, sources = signature_of(op, source, reduction, root), (source,)
    if not written:
        return Operands(signature, sources, (), lambda: source.owner, (source, None))
    target = output_for(source) if out is None else target_for(source, source.shape, out, 0)
    in_place = target is source or (out is not None and arrays.same_elements(source, target))
    single = (None, None) if source.immutable else (source, target)
    return Operands(signature, sources, sources if in_place else (target,), partial(finish, target), single)


def _tree_operands(
    op: str, x: Any, written: bool, reduction: ReduceOp | None, root: int | None, out: Any
) -> Operands:
    tree = arrays.flatten(x)
    sources = tree.views
    if reduction is not None:
        for dtype in tree.dtypes:
            check_reduction(dtype, reduction)
    signature = tree_signature(op, tree, reduction, root)
    if not written:
        return Operands(signature, sources, (), lambda: x)
    if out is None:
        targets = tree.targets()
        return Operands(signature, sources, targets, partial(tree.rebuild, targets))
    outputs = arrays.flatten(out) if arrays.is_tree(out) else None
    if outputs is None or outputs.digest != tree.digest:
        raise ValueError(f"out must have the structure, dtypes and shapes of x ({tree.text})")
    targets = outputs.views
    apart = [v for v, w in zip(sources, targets, strict=True) if not arrays.same_elements(v, w)]
    arrays.check_outputs(targets, apart)
    return Operands(signature, sources, targets, partial(outputs.rebuild, targets))


def signature_of(op: str, view: View, *details: Any) -> Signature:
    return array_signature(op, view.dtype, view.shape, view.device is not None, *details)


def output_for(view: View) -> View:
    """Where a result that replaces `view` goes."""
    if view.immutable:
        return new_like(view, view.shape)
    arrays.check_output(view)
    return view


def target_for(source: View, shape: tuple[int, ...], out: Any, offset: int | None) -> View:
    """A new array, or else `out`. It may overlap `source` only by starting `offset` bytes into it."""
    if out is None:
        return new_like(source, shape)
    target = view_of(out)
    require_like(target, "out", source, shape)
    arrays.check_output(target)
    require_apart(source, target, offset)
    return target


def require_like(view: View, name: str, model: View, shape: tuple[int, ...]) -> None:
    if view.dtype is not model.dtype:
        raise TypeError(f"{name} is {view}, but must be {model.dtype.name}{list(shape)}: convert it first")
    if view.shape != shape:
        raise ValueError(f"{name} is {view}, but must be {model.dtype.name}{list(shape)}")
    if view.device != model.device:
        raise ValueError(f"{name} is on another device than the other arrays: move it first")


def require_apart(source: View, target: View, offset: int | None) -> None:
    if not arrays.overlaps(source, target):
        return
    if offset == 0 and arrays.same_elements(source, target):
        return
    if source.plain and target.plain and arrays.address(target) - arrays.address(source) == offset:
        return
    raise ValueError(
        f"the output {target} overlaps the input {source}, and would spoil it: pass another array"
    )
