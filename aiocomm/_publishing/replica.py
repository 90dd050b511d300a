"""A subscriber's copy of one version: in new memory, or in the caller's arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Set
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiocomm._arrays import Place, View, check_outputs, decode_steps, new_bytes, view_of
from aiocomm._arrays.describe import mark_written
from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.objects import MAX_DEPTH, ArrayBlock, Steps, block_dtype, decode_outline
from aiocomm._arrays.overlap import identity
from aiocomm._arrays.view import host_address
from aiocomm._publishing import deltas
from aiocomm._publishing.background import run_steps, sharing_the_gil
from aiocomm._publishing.extents import Extents, MovedError
from aiocomm._publishing.messages import Chunk, Manifest, Part, unpack_parts
from aiocomm._publishing.recycling import Recycler
from aiocomm._publishing.staging import HostStager, Marks, mark_streams

_PLAIN = (type(None), bool, int, float, complex, str, bytes, set, frozenset, np.generic)
_LEAVES_PER_STEP = 64


class Slot(NamedTuple):
    """Where a chunk is."""

    extents: Extents
    chunk: Chunk
    #: Whether an earlier chunk goes there too: its array is tied to another here, and not at the publisher.
    is_repeat: bool = False

    def is_right(self) -> bool:
        return deltas.digest_of(self.extents.read(self.chunk.offset, self.chunk.nbytes)) == self.chunk.digest

    def for_relay(self, stable: Set[Hashable]) -> Array | None:
        """The chunk's bytes, unless the caller has changed or freed them."""
        try:
            data = self.extents.read(self.chunk.offset, self.chunk.nbytes, stable)
        except (MovedError, RuntimeError):
            return None
        if deltas.digest_of(data) != self.chunk.digest:
            return None
        # It may still be waiting to be sent when the tensors have ceased to be stable.
        return data.copy() if stable else data

    def store(self, data: Array) -> bool:
        """Write the chunk's bytes, and say whether they are right."""
        if right := deltas.digest_of(data) == self.chunk.digest:
            self.extents.write(self.chunk.offset, data)
        return right

    def derive(self, base: Slot, changes: list[bytes], stable: Set[Hashable]) -> bool:
        """Make the chunk from `base`, which may be the same memory, and say whether it came out right."""
        chunk = self.chunk
        window = self.extents.window(chunk.offset, chunk.nbytes)
        try:
            old = base.extents.read(base.chunk.offset, base.chunk.nbytes, stable)
            data = old.copy() if window is None else window
            if window is not None and host_address(old) != host_address(window):
                data[:] = old
            for delta in changes:
                deltas.apply(delta, data, chunk.width)
        except (ValueError, RuntimeError):
            return False
        return self.store(data) if window is None else deltas.digest_of(data) == chunk.digest


class NewObject:
    """Receives a version in memory that nothing else uses."""

    in_place = False
    tensors: Set[Hashable] = frozenset()

    def __init__(self, memory: Recycler, place: Place | None, allow_pickle: bool) -> None:
        self._memory, self._place, self._allow_pickle = memory, place, allow_pickle
        self._blobs: list[tuple[Array, View | None]] = []

    def restart(self) -> None:
        self._blobs = []

    def place(self, manifest: Manifest, stager: HostStager) -> list[Slot]:
        """Where each chunk of the manifest goes."""
        parts = unpack_parts(manifest.parts)
        host, slots = self._memory.new_bytes(sum(part.host_bytes for part in parts)).owner, []
        for part in sharing_the_gil(parts):
            blob, host = host[: part.host_bytes], host[part.host_bytes :]
            blob[: len(part.head)] = np.frombuffer(part.head, np.uint8)
            placed, device = [(0, view_of(blob))], None
            if part.device_bytes:
                device = new_bytes(part.device_bytes, self._place or Place(0))
                stager.follow(mark_streams([device]))
                placed.append((part.host_bytes, device))
            self._blobs.append((blob, device))
            extents = Extents(placed, stager)
            slots += [Slot(extents, chunk) for chunk in part.chunks]
        return slots

    def rebuild(self, pairs: bool) -> Any:
        blobs, self._blobs = self._blobs, []
        objects = [run_steps(decode_steps(*blob, 0, self._allow_pickle)) for blob in sharing_the_gil(blobs)]
        return {name: x for entry in objects for name, x in entry.items()} if pairs else objects[0]

    def hand_over(self, rebuilt: Any) -> Any:
        return rebuilt


class CallersTree:
    """Receives a version in the caller's arrays. Their library, device and strides may be any."""

    in_place = True

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        #: By the id of each array.
        self._views: dict[int, View] = {}
        #: The work on the arrays that must end before they are written.
        self.marks: Marks = []
        #: The identities of its tensors. The caller leaves them alone until the call is over.
        self.tensors: Set[Hashable] = frozenset()
        self.restart()

    def describe(self) -> Iterator[None]:
        """On the caller's thread, in short steps. Raises TypeError or ValueError if it cannot be written."""
        for count, leaf in enumerate(_leaves(self._tree, 0), 1):
            self._views[id(leaf)] = view_of(leaf)
            if not count % _LEAVES_PER_STEP:
                yield
        if isinstance(self._tree, _PLAIN):
            raise TypeError(
                f"into must be an array, or dicts and lists of them, not {type(self._tree).__name__}"
            )
        self.marks = mark_streams(self._views.values())

    def restart(self) -> None:
        self._names: set[Hashable] = set()
        #: By a target's identity, the part and offset of the first array that goes into it.
        self._filled_by: dict[Hashable, tuple[int, int]] = {}
        #: Plain values, each with its container and key.
        self._values: list[tuple[Any, Any, Callable[[], object]]] = []

    def place(self, manifest: Manifest, stager: HostStager) -> list[Slot]:
        """As for `NewObject`. Raises ValueError, before anything is written, if the version does not fit."""
        if not self._filled_by:
            distinct = {identity(view): view for view in sharing_the_gil(self._views.values())}
            check_outputs(list(distinct.values()))
            self.tensors = {key for key, view in distinct.items() if view.library == "torch"}
        slots = []
        for part in sharing_the_gil(unpack_parts(manifest.parts)):
            outline, tree = run_steps(decode_outline(part.head)), self._tree
            matcher = _PartMatcher(part, len(self._names), self._views, self._filled_by, self._values)
            if manifest.pairs:
                ((name, value),) = outline.items()
                if not isinstance(tree, Mapping) or name not in tree:
                    raise _misfit(
                        "", f"lacks the key {name!r}" if isinstance(tree, Mapping) else "is not a dict"
                    )
                self._names.add(name)
                steps = matcher.match(value, tree, name, f"[{name!r}]")
            else:
                steps = matcher.match(outline, (tree,), 0, "")
            run_steps(steps)
            extents = Extents(matcher.placed, stager)
            slots += [Slot(extents, chunk, matcher.is_repeat(chunk)) for chunk in part.chunks]
        if manifest.pairs and manifest.last:
            _check_keys(self._names, self._tree, "")
        return slots

    def rebuild(self, pairs: bool) -> list[tuple[Any, Any, object]]:
        return [(container, key, make()) for container, key, make in self._values]

    def hand_over(self, rebuilt: list[tuple[Any, Any, object]]) -> Any:
        """On the caller's thread."""
        for container, key, value in rebuilt:
            container[key] = value
        if tensors := [view.owner for view in self._views.values() if view.library == "torch"]:
            mark_written(tensors)
        return self._tree


Destination: TypeAlias = NewObject | CallersTree


def _leaves(node: Any, depth: int) -> Iterator[object]:
    if depth > MAX_DEPTH:
        raise ValueError(f"into contains itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _leaves(child, depth + 1)
    elif not isinstance(node, _PLAIN):
        yield node


def _misfit(path: str, problem: str) -> ValueError:
    return ValueError(f"the published version does not fit: into{path} {problem}")


def _check_keys(published: Any, tree: Any, path: str) -> None:
    if not isinstance(tree, Mapping):
        raise _misfit(path, f"is a {type(tree).__name__}, and a dict was published")
    if missing := [key for key in published if key not in tree]:
        raise _misfit(path, f"lacks {len(missing)} of its keys, such as {missing[0]!r}")
    if extra := [key for key in tree if key not in published]:
        raise _misfit(path, f"has {len(extra)} keys that were not published, such as {extra[0]!r}")


class _PartMatcher:
    """Pairs the arrays of one part with the caller's, by key and position."""

    def __init__(
        self,
        part: Part,
        number: int,
        views: dict[int, View],
        filled_by: dict[Hashable, tuple[int, int]],
        values: list[tuple[Any, Any, Callable[[], object]]],
    ) -> None:
        self.placed: list[tuple[int, View]] = []
        self._part, self._number = part, number
        self._views, self._filled_by, self._values = views, filled_by, values
        #: Ranges that go into an array that is tied to another here, and was not at the publisher.
        self._repeats: list[range] = []
        self._strings: dict[int, View] = {}
        self._seen: set[tuple[int, Hashable]] = set()

    def is_repeat(self, chunk: Chunk) -> bool:
        return any(
            span.start < chunk.offset + chunk.nbytes and chunk.offset < span.stop for span in self._repeats
        )

    def match(self, published: Any, container: Any, key: Any, path: str) -> Steps[None]:
        ours = container[key]
        if isinstance(published, dict):
            _check_keys(published, ours, path)
            for name, value in published.items():
                yield from self.match(value, ours, name, f"{path}[{name!r}]")
        elif isinstance(published, list | tuple):
            if not isinstance(ours, list | tuple) or len(ours) != len(published):
                raise _misfit(path, f"must be a list or tuple of {len(published)} items")
            for index, value in enumerate(published):
                yield from self.match(value, ours, index, f"{path}[{index}]")
        elif isinstance(published, ArrayBlock) and published.kind not in ("str", "bytes"):
            self._match_array(published, self._views.get(id(ours)), path)
        elif not isinstance(ours, _PLAIN):
            raise _misfit(path, f"is a {type(ours).__name__}, and a plain value was published")
        elif isinstance(container, MutableMapping | list):
            self._values.append((container, key, self._value(published)))
        elif isinstance(published, ArrayBlock) or published != ours:
            raise _misfit(path, "is a value that a tuple cannot take: use a list or a dict")
        yield

    def _offset(self, block: ArrayBlock) -> int:
        return block.offset + (self._part.host_bytes if block.on_gpu else len(self._part.head))

    def _value(self, published: object) -> Callable[[], object]:
        if not isinstance(published, ArrayBlock):
            return lambda: published
        offset = self._offset(published)
        if offset not in self._strings:
            self._strings[offset] = new_bytes(published.shape[0], None)
            self.placed.append((offset, self._strings[offset]))
        data = self._strings[offset].owner
        return lambda: str(data, errors="surrogatepass") if published.kind == "str" else bytes(data)

    def _match_array(self, block: ArrayBlock, view: View | None, path: str) -> None:
        name, swapped = block_dtype(block)
        sent = f"{name}{list(block.shape)}"
        if view is None or (view.dtype.name, view.shape) != (name, block.shape):
            raise _misfit(path, f"is {view or 'not an array'}, and {sent} was published")
        if swapped:
            if view.host is None or view.host.dtype.isnative:
                raise _misfit(path, f"has another byte order than the {sent} that was published")
            view = view_of(view.host.view(view.dtype.storage))
        offset, tie = self._offset(block), identity(view)
        if self._filled_by.setdefault(tie, (self._number, offset)) != (self._number, offset):
            self._repeats.append(range(offset, offset + view.nbytes))
        if (offset, tie) not in self._seen:
            self._seen.add((offset, tie))
            self.placed.append((offset, view))
