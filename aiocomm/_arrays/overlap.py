"""Which arrays share memory, and which are fit to be written."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.view import View, address, array_at, reach, strides_of

# Exact answers are NP-hard in general. Real layouts need a few steps; past these bounds, we refuse.
_MAX_WORK = 10_000
_MAX_PAIRS = 100_000

_Span = tuple[int, int, int]  # first byte, end, index of the view


def _layout(view: View) -> Array:
    """An ndarray with the view's addresses. For a GPU view, it must never be read."""
    if view.host is not None:
        return view.host
    return array_at(view.pointer, view.shape, view.strides, view.dtype.storage, None)


def _share(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, _MAX_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def overlaps(a: View, b: View) -> bool:
    """Whether any byte belongs to both. Interleaved columns do not overlap."""
    if a.device != b.device:
        return False
    if a.host is None and a.plain and b.plain:
        return max(a.pointer, b.pointer) < min(a.pointer + a.nbytes, b.pointer + b.nbytes)
    return _share(_layout(a), _layout(b))


def identity(view: View) -> Hashable:
    """Equal for views whose every element is the same value in the same place."""
    layout = None
    if not view.plain:
        steps = tuple(
            stride for length, stride in zip(view.shape, strides_of(view), strict=True) if length > 1
        )
        layout = (steps, view.conjugate, view.negative, view.host is None or view.host.dtype)
    return (address(view), view.device, view.dtype, view.shape, layout)


def same_elements(a: View, b: View) -> bool:
    """Whether the two have the same memory, layout and dtype."""
    return a is b or identity(a) == identity(b)


def _overlaps_itself(view: View) -> bool:
    axes = zip(map(abs, strides_of(view)), view.shape, strict=True)
    covered = view.dtype.itemsize
    for stride, length in sorted(axis for axis in axes if axis[1] > 1):
        if stride < covered:
            break
        covered += stride * (length - 1)
    else:
        return False
    # Two elements that collide first differ along some axis; shifted, one of them has index 0 there.
    rest = _layout(view)
    while rest.ndim and rest.size:
        if _share(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def check_output(view: View) -> None:
    """Raise ValueError unless every element can be written, each to a place of its own."""
    if not view.plain and _overlaps_itself(view):
        raise ValueError(
            f"the output {view} overlaps itself (a broadcast or expanded view?), so it cannot hold a result: "
            "pass a copy"
        )
    if view.readonly or view.immutable:
        unknown = ", or exports a DLPack before 1.0, which cannot say" if view.library == "dlpack" else ""
        raise ValueError(f"the output {view} is read-only{unknown}: pass a writable array, such as a copy")


def lie_apart(starts: Array, nbytes: Array) -> bool:
    """Whether no two of these ranges of addresses share a byte."""
    filled = nbytes > 0
    return bool((np.sort((starts + nbytes)[filled])[:-1] <= np.sort(starts[filled])[1:]).all())


def check_outputs(outputs: Sequence[View], inputs: Sequence[View] = ()) -> None:
    """`check_output` on each, and raise ValueError if one overlaps another, or one of `inputs`."""
    unusual = [view for view in outputs if not view.plain or view.readonly or view.immutable]
    for view in unusual:
        check_output(view)
    views = [*outputs, *inputs]
    if len(views) < 2:
        return
    starts = np.array([view.pointer or address(view) for view in views], np.int64)
    ends = starts + np.array([view.nbytes for view in views], np.int64)
    for index, view in enumerate(views if unusual or inputs else ()):
        if not view.plain:
            low, high = reach(view.shape, strides_of(view), view.dtype.itemsize)
            starts[index], ends[index] = view.pointer + low, view.pointer + high
    if lie_apart(starts, ends - starts):
        return
    for count, (i, j) in enumerate(_suspects(views, starts, ends)):
        if count > _MAX_PAIRS:
            raise ValueError("the outputs interleave too intricately to rule out an overlap: pass copies")
        if min(i, j) < len(outputs) and overlaps(views[i], views[j]):
            raise ValueError(
                f"the arrays {views[i]} and {views[j]} overlap without being the same array, so a result "
                "would overwrite one: pass only the array that they are views of, or copies"
            )


def _suspects(views: Sequence[View], starts: Array, ends: Array) -> Iterator[tuple[int, int]]:
    """Pairs of indices that include every pair that overlaps, given each view's range of addresses."""
    order = np.flatnonzero(ends > starts)
    order = order[np.argsort(starts[order])]
    # A cluster is a run of views whose ranges chain together.
    apart = np.maximum.accumulate(ends[order])[:-1] <= starts[order][1:]
    edges = np.concatenate(([0], np.flatnonzero(apart) + 1, [len(order)]))
    for cluster in np.flatnonzero(np.diff(edges) > 1):
        members = order[edges[cluster] : edges[cluster + 1]].tolist()
        yield from _crossing(_folded(views, members))


def _folded(views: Sequence[View], members: list[int]) -> list[_Span]:
    """The members' ranges modulo their common row length, where the columns of a matrix lie apart."""
    outermost = (max(map(abs, strides_of(views[i]))) for i in members if views[i].size > 1)
    period = math.gcd(*outermost) or 1 << 62
    spans = []
    for index in members:
        view = views[index]
        steps = tuple(stride if stride % period else 0 for stride in strides_of(view))
        low, high = reach(view.shape, steps, view.dtype.itemsize)
        start = (view.pointer + low) % period
        end = start + high - low
        spans.append((start, end, index))
        if end > period:
            spans.append((0, end - period, index))
    return spans


def _crossing(spans: list[_Span]) -> Iterator[tuple[int, int]]:
    spans.sort()
    for position, (_, end, index) in enumerate(spans):
        for later in range(position + 1, len(spans)):
            start, _, other = spans[later]
            if start >= end:
                break
            if other != index:
                yield index, other
