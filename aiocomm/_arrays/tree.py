"""Nested lists, tuples and dicts of arrays, flattened in an order that all ranks share."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import hashlib
import numbers
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from aiocomm._arrays.describe import mark_written, view_of
from aiocomm._arrays.dtypes import DType
from aiocomm._arrays.many import MANY, plain_arrays
from aiocomm._arrays.overlap import check_outputs, identity, lie_apart
from aiocomm._arrays.results import finish, new_like
from aiocomm._arrays.view import Shape, View, address

MAX_DEPTH = 64
MAX_ITEMS = 1_000_000

_CONTAINERS = (list, tuple, dict)
_SHOWN = 3
_MAX_PLANS = 64


def is_tree(x: object) -> bool:
    return isinstance(x, _CONTAINERS)


class _Container(msgspec.Struct):
    """A container, as it was at the call."""

    container: Any
    keys: Sequence[Any]
    #: For each key, a container's node or None for an array. Empty if all are arrays.
    children: list[_Container | None]
    #: What ranks must agree on: the keys or the length, and the children's outlines.
    outline: Hashable
    #: Which leaves are below it, how many items in all, and how many levels.
    leaves: slice
    items: int
    height: int

    def branches(self) -> Iterator[tuple[Any, _Container | None]]:
        return zip(self.keys, self.children or [None] * len(self.keys), strict=True)


class Tree(msgspec.Struct, eq=False):
    """The arrays of a container."""

    #: Each distinct array once.
    views: Sequence[View]
    dtypes: Sequence[DType]
    #: Elements in all.
    size: int
    nbytes: int
    #: 63 bits that cover structure, keys, ties, dtypes, shapes, and CPU or GPU, alike in every process.
    digest: int
    text: str
    _root: _Container
    _leaves: Sequence[View]
    #: Whether the views are already known to be plain, writable and apart.
    writable: bool
    #: Each leaf's index in `views`, or None if no two are tied.
    _slots: list[int] | None

    def targets(self) -> Sequence[View]:
        """Where results that replace the arrays go. Raises ValueError if they cannot be written."""
        views = self.views
        if self.writable:
            return views
        if any([view.immutable for view in views]):  # noqa: C419
            views = [new_like(view, view.shape) if view.immutable else view for view in views]
        check_outputs(views)
        return views

    def rebuild(self, results: Sequence[View]) -> Any:
        """Finish a result for each view: in the caller's container if they are `views`, else in a copy."""
        if results is self.views or list(results) == self.views:
            if tensors := [leaf.owner for leaf in self._leaves if leaf.library == "torch"]:
                mark_written(tensors)
            return self._root.container
        arrays = [finish(result) for result in results]
        if self._slots is not None:
            # A tied leaf that was written in place is still the caller's own object.
            arrays = [
                finish(leaf) if results[slot] is self.views[slot] else arrays[slot]
                for leaf, slot in zip(self._leaves, self._slots, strict=True)
            ]
        return _refill(self._root, iter(arrays))


def _refill(node: _Container, arrays: Iterator[object]) -> object:
    values = [next(arrays) if child is None else _refill(child, arrays) for _, child in node.branches()]
    container = node.container
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(values)
    result = copy.copy(container)  # keeps the class, the order of keys and a state dict's metadata
    if isinstance(container, list):
        result[:] = values
    else:
        for key, value in zip(node.keys, values, strict=True):
            result[key] = value
    return result


def _spell(key: object) -> str:
    """The same text in every process for keys that are equal."""
    if isinstance(key, str):
        return ascii(str.__str__(key))
    if isinstance(key, numbers.Integral) or (isinstance(key, float) and key.is_integer()):
        return repr(int(key))
    if isinstance(key, float):
        return float.__repr__(key)
    if isinstance(key, bytes) or key is None:
        return repr(key)
    if isinstance(key, enum.Enum):
        return f"{type(key).__qualname__}.{key.name}"
    if isinstance(key, tuple):
        return f"({','.join(map(_spell, key))})"
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(map(_spell, key)))}}}"
    raise TypeError(
        f"a dict key of type {type(key).__name__} cannot be matched across ranks: "
        "use strings, numbers, bytes, enums or tuples of them"
    )


def _order_of_names(names: tuple[str, ...]) -> tuple[list[str], str]:
    ordered = sorted(names)
    return ordered, ascii(ordered)


_order_of_many = functools.lru_cache(maxsize=8)(_order_of_names)


def _shared_order(mapping: dict[Any, Any]) -> tuple[list[Any], str]:
    """The keys in an order that ignores their insertion, and a text that stands for them."""
    if set(map(type, mapping)) <= {str}:
        return (_order_of_many if len(mapping) >= MANY else _order_of_names)(tuple(mapping))
    names = sorted([key for key in mapping if isinstance(key, str)], key=str.__str__)
    others = sorted([key for key in mapping if not isinstance(key, str)], key=_spell)
    return names + others, ascii(list(map(str.__str__, names))) + ",".join(map(_spell, others))


class _TreeWalker:
    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.types: set[type] = set()
        self._items = 0
        self._seen: dict[int, _Container] = {}

    def _count(self, items: int, depth: int) -> None:
        self._items += items
        if depth > MAX_DEPTH:
            raise ValueError(
                f"this tree contains itself, or is nested more than {MAX_DEPTH} deep: flatten it"
            )
        if self._items > MAX_ITEMS:
            raise ValueError(f"this tree has more than {MAX_ITEMS:,} items: stack the small arrays into one")

    def visit(self, container: Any, depth: int) -> _Container:
        if node := self._seen.get(id(container)):  # so that a list that doubles at each level fails fast
            self._count(node.items, depth + node.height - 1)
            self.leaves += self.leaves[node.leaves]
            return node
        first, before = len(self.leaves), self._items
        self._count(len(container), depth)
        keys: Sequence[Any]
        label: Hashable
        if isinstance(container, dict):
            keys, label = _shared_order(container)
            values = list(map(container.__getitem__, keys))
        else:
            keys, label, values = range(len(container)), len(container), container
        children: list[_Container | None] = []
        height, types = 1, set(map(type, values))
        if any(issubclass(kind, _CONTAINERS) for kind in types):
            for value in values:
                if isinstance(value, _CONTAINERS):
                    children.append(child := self.visit(value, depth + 1))
                    height = max(height, child.height + 1)
                else:
                    children.append(None)
                    self.leaves.append(value)
                    self.types.add(type(value))
        else:
            self.leaves += values
            self.types |= types
        outline = (label, tuple([child and child.outline for child in children]))
        span = slice(first, len(self.leaves))
        node = _Container(container, keys, children, outline, span, self._items - before, height)
        self._seen[id(container)] = node
        return node


def _paths(node: _Container, prefix: str = "") -> Iterator[str]:
    for key, child in node.branches():
        path = f"{prefix}[{key!r}]"
        if child is None:
            yield path
        else:
            yield from _paths(child, path)


def _describe(root: _Container, leaves: list[Any]) -> list[View]:
    views: list[View] = []
    try:
        views.extend(map(view_of, leaves))
    except (TypeError, ValueError) as error:
        path = next(path for index, path in enumerate(_paths(root)) if index == len(views))
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"at {path}: {error}") from None
    return views


def _untie(leaves: list[View]) -> tuple[list[View], list[int] | None]:
    """The distinct arrays, and each leaf's index among them if some are tied."""
    addresses = [leaf.pointer or address(leaf) for leaf in leaves]
    if len(set(addresses)) == len(leaves):
        return leaves, None
    counts = collections.Counter(addresses)
    views: list[View] = []
    slots = []
    known: dict[Hashable, int] = {}
    for leaf in leaves:
        slot = len(views)
        # Empty arrays and immutable values share memory by chance, which would differ among ranks.
        if counts[leaf.pointer] > 1 and leaf.nbytes and not (leaf.immutable or isinstance(leaf.owner, bytes)):
            slot = known.setdefault(identity(leaf), slot)
        if slot == len(views):
            views.append(leaf)
        slots.append(slot)
    return views, slots if len(views) < len(leaves) else None


class _TreeStructure(msgspec.Struct, frozen=True):
    """All that ranks must agree on."""

    outline: Hashable
    slots: tuple[int, ...] | None
    #: Stands for each leaf's dtype and shape, and whether it is on the CPU.
    leaves: Hashable


class _TreePlan(msgspec.Struct, frozen=True):
    """What follows from a structure. It holds no array, so it can be kept."""

    dtypes: list[DType]
    size: int
    nbytes: int
    digest: int
    text: str


_plans: dict[_TreeStructure, _TreePlan] = {}


def _columns(leaves: list[View]) -> tuple[tuple[DType, ...], tuple[Shape, ...], tuple[bool, ...]]:
    return (
        tuple([leaf.dtype for leaf in leaves]),
        tuple([leaf.shape for leaf in leaves]),
        tuple([leaf.device is None for leaf in leaves]),
    )


def _plan(structure: _TreeStructure, root: _Container, leaves: list[View], views: list[View]) -> _TreePlan:
    dtypes, shapes, on_cpu = _columns(leaves)
    facts = (structure.outline, structure.slots, [dtype.name for dtype in dtypes], shapes, on_cpu)
    hashed = hashlib.sha256(msgspec.msgpack.encode(facts)).digest()
    shown = [f"{path[:60]} {leaf}" for path, leaf in zip(_paths(root), leaves[:_SHOWN], strict=False)]
    if len(leaves) > _SHOWN:
        shown.append(f"... digest {hashed[:3].hex()}")
    tied = f", {len(leaves) - len(views)} tied" if structure.slots else ""
    text = f"{len(leaves)} array{'s' * (len(leaves) != 1)}{tied}: {', '.join(shown) or 'none'}"
    sizes = sum([view.size for view in views]), sum([view.nbytes for view in views])
    return _TreePlan(list(dict.fromkeys(dtypes)), *sizes, int.from_bytes(hashed[:8]) >> 1, text)


def flatten(x: Any) -> Tree:
    """Find and describe the arrays in a nested list, tuple or dict."""
    walker = _TreeWalker()
    root = walker.visit(x, 1)
    plain = plain_arrays(walker.leaves, walker.types)
    leaves = plain.views() if plain else _describe(root, walker.leaves)
    writable = plain is not None and lie_apart(plain.pointers, plain.nbytes)
    views, slots = (leaves, None) if writable else _untie(leaves)
    if plain and slots:
        distinct = np.unique(slots, return_index=True)[1]
        writable = lie_apart(plain.pointers[distinct], plain.nbytes[distinct])
    described = (plain.layouts, plain.indices.tobytes()) if plain else _columns(leaves)
    structure = _TreeStructure(root.outline, tuple(slots) if slots else None, described)
    plan = _plans.get(structure)
    if plan is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[structure] = _plan(structure, root, leaves, views)
    return Tree(
        views, plan.dtypes, plan.size, plan.nbytes, plan.digest, plan.text, root, leaves, writable, slots
    )
