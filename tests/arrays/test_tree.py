import collections
import enum
import os
import random
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from aiocomm._arrays import by_dtype, check_outputs, flatten, is_tree, new_like, stream_of, view_of
from aiocomm._arrays.tree import MAX_DEPTH
from tests.arrays.samples import bytes_of, fill, varied

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED")


def z(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def test_is_tree():
    assert all(map(is_tree, ([], (), {}, Pair(1, 2), collections.OrderedDict())))
    assert not any(map(is_tree, (z(1), b"", "text", None)))


def test_dicts_match_by_key():
    keys = ["b", "a", 3, -1.5, None, (1, "x"), b"a", Colour.RED, frozenset("pq"), "\udc80"]
    items = [(key, z(length)) for length, key in enumerate(keys)]
    one, other = flatten(dict(items)), flatten(collections.OrderedDict(reversed(items)))
    assert one.digest == other.digest
    assert [view.shape for view in one.views] == [view.shape for view in other.views]
    assert flatten({np.int64(1): z(1)}).digest == flatten({1.0: z(1)}).digest
    assert flatten({np.str_("a"): z(1), "a b": z(2)}).digest == flatten({"a": z(1), "a b": z(2)}).digest


def test_the_digest_tells_trees_apart():
    x = z(2)
    trees = [
        [],
        {},
        [[]],
        [z(2)],
        [z(3)],
        [z(2, 1)],
        [z(2, dtype="i4")],
        [[z(2)]],
        {"a": z(2)},
        {"b": z(2)},
        {0: z(2)},
        {"0": z(2)},
        [z(2), z(2)],
        [z(2), z(2, dtype="i4")],
        [z(2, dtype="i4"), z(2)],
        [x, x],
        [x, x, z(2)],
        [x, z(2), x],
        [[z(2)], z(2)],
        [z(2), [z(2)]],
    ]
    assert len({flatten(tree).digest for tree in trees}) == len(trees)


def test_the_digest_ignores_library_and_layout():
    assert flatten([z(2, 3)] + [z(1) for _ in range(20)]).digest == (
        flatten((torch.zeros(3, 2).T, *torch.zeros(20, 1))).digest
    )
    assert flatten(list(z(99, 2))).digest == flatten(list(torch.zeros(2, 99).T)).digest


def test_the_digest_is_the_same_in_another_process():
    tree = "{'a': [bytes(2)], frozenset('pqrs'): (bytes(3),), 4: {'y': bytes(4), 'x': bytes(5)}}"
    code = f"from aiocomm._arrays import flatten; print(flatten({tree}).digest)"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert int(output) == flatten(eval(tree)).digest


def test_tied_weights_are_handled_once():
    model = torch.nn.Sequential(*[torch.nn.Linear(3, 3) for _ in range(10)])
    model[9].weight = model[0].weight
    state = model.state_dict()
    tree = flatten(state)
    assert len(tree.views) == 19 and "1 tied" in tree.text
    check_outputs(tree.views)
    before = model[0].weight._version
    assert tree.rebuild(tree.views) is state
    assert model[0].weight._version > before

    copy = tree.rebuild([new_like(view, view.shape) for view in tree.views])
    assert type(copy) is type(state) and list(copy) == list(state) and copy._metadata == state._metadata
    assert copy["9.weight"] is copy["0.weight"] is not state["0.weight"]


def test_other_views_of_the_same_memory_are_not_ties():
    x = z(3, 3)
    tree = flatten([x, x.T])
    assert len(tree.views) == 2
    with pytest.raises(ValueError, match="overlap"):
        check_outputs(tree.views)


def test_empty_arrays_are_never_ties():
    assert flatten([torch.zeros(0), torch.zeros(0)]).digest == flatten([z(0), z(0)]).digest


def test_rebuilding_around_immutable_leaves():
    mutable, frozen = varied((2,)), jnp.zeros(3)
    alias = mutable[:]
    given = {"z": Pair(frozen, [mutable, alias]), "a": ()}
    tree = flatten(given)
    results = [new_like(view, view.shape) if view.immutable else view for view in tree.views]
    fill(results[0], varied((3,)).tobytes())
    rebuilt = tree.rebuild(results)
    assert list(rebuilt) == ["z", "a"] and rebuilt["a"] == () and given["z"].left is frozen
    assert isinstance(rebuilt["z"].left, jax.Array) and rebuilt["z"].left.tolist() == varied((3,)).tolist()
    assert rebuilt["z"].right[0] is mutable and rebuilt["z"].right[1] is alias


@pytest.mark.parametrize(
    "odd",
    [
        torch.nn.Parameter(torch.rand(2)),
        torch.tensor(2.5),
        torch.zeros(0, 2),
        torch.rand(3).bfloat16(),
        torch.rand(2, 3).T,
        torch.rand(2, dtype=torch.complex64).conj(),
        torch._neg_view(torch.rand(2)),
        torch.frombuffer(bytearray(range(9)), dtype=torch.float32, offset=1),
        varied((2,)),
    ],
)
def test_many_tensors_are_described_as_each_would_be(odd):
    leaves = [torch.rand(3) for _ in range(200)]
    leaves.insert(100, odd)
    views = flatten(leaves).views
    for view, alone in zip(views, map(view_of, leaves), strict=True):
        for field in (
            "library",
            "dtype",
            "shape",
            "size",
            "nbytes",
            "plain",
            "device",
            "conjugate",
            "negative",
        ):
            assert getattr(view, field) == getattr(alone, field)
        assert view.host.shape == alone.host.shape and view.host.tobytes() == alone.host.tobytes()
    stream = stream_of(views)
    assert stream.read(0, stream.nbytes).tobytes() == b"".join(map(bytes_of, leaves))


def random_leaves(chooser, kind):
    """Enough to be described together: of any shape, of one type or several, and some tied."""
    dtypes = chooser.sample(["f4", "f8", "i2", "u1", "c8", "?"], chooser.choice([1, 3]))
    leaves = []
    for number in range(chooser.randint(64, 300)):
        if leaves and chooser.random() < chooser.choice([0, 0.03]):
            leaves.append(chooser.choice(leaves)[...])
            continue
        shape = [chooser.choice([0, 1, 2, 3, 5, 30]) for _ in range(chooser.randint(0, 3))]
        values = (np.arange(np.prod(shape, dtype=int)) + number).astype(chooser.choice(dtypes))
        leaves.append(values.reshape(shape))
    return leaves if kind == "numpy" else list(map(torch.from_numpy, leaves))


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("seed", range(20))
def test_arrays_described_together_are_as_each_alone(kind, seed, monkeypatch):
    leaves = random_leaves(random.Random(seed), kind)
    tree = {"nested": [leaves[:10], ()], "rest": leaves[10:]}
    together = flatten(tree)
    monkeypatch.setattr("aiocomm._arrays.many.MANY", 1000)
    alone = flatten(tree)
    assert together.writable and not alone.writable
    for field in ("digest", "text", "dtypes", "size"):
        assert getattr(together, field) == getattr(alone, field)
    groups, expected = by_dtype(together.views), by_dtype(alone.views)
    assert list(groups) == list(expected)
    for ours, theirs in zip(
        [together.views, *groups.values()], [alone.views, *expected.values()], strict=True
    ):
        assert [(id(v.owner), v.dtype, v.shape) for v in ours] == [
            (id(v.owner), v.dtype, v.shape) for v in theirs
        ]
        stream, reference = stream_of(ours), stream_of(theirs)
        assert stream.read(0, stream.nbytes).tobytes() == reference.read(0, reference.nbytes).tobytes()
        noise = np.frombuffer(random.Random(seed).randbytes(stream.nbytes), "u1")
        stream.write(0, stream.nbytes, noise)
        assert reference.read(0, reference.nbytes).tobytes() == noise.tobytes()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[1:],
        lambda x: x[:2],
        lambda x: x.view("i4"),
        lambda x: x.reshape(2, 2),
        lambda x: np.broadcast_to(x.copy(), x.shape),
    ],
)
def test_an_output_among_many_that_overlaps_or_is_read_only_is_refused(spoil):
    leaves = [z(4) for _ in range(100)]
    with pytest.raises(ValueError, match=r"overlap|read-only"):
        flatten([*leaves, spoil(leaves[50])]).targets()


@pytest.mark.parametrize("odd", [varied((2, 3)).T, varied((2,)).astype(">f4"), z(2, dtype="M8[s]")])
def test_an_unusual_array_among_many_keeps_its_meaning(odd):
    leaves = [*(z(2) for _ in range(100)), odd]
    stream = stream_of(flatten(leaves).views)
    assert stream.read(800, stream.nbytes).tobytes() == odd.astype(odd.dtype.newbyteorder("=")).tobytes()


def test_a_known_structure_is_checked_again_and_holds_no_array():
    leaves = [z(4) for _ in range(100)]
    digest = flatten(leaves).digest
    overlapping = flatten([*leaves[:98], *np.lib.stride_tricks.as_strided(z(5), (2, 4), (4, 4))])
    assert overlapping.digest == digest
    with pytest.raises(ValueError, match="overlap"):
        overlapping.targets()
    first = weakref.ref(leaves[0])
    del leaves, overlapping
    assert first() is None


def test_a_bad_leaf_is_named():
    with pytest.raises(TypeError, match=r"at \['b'\]\[1\]: expected an array"):
        flatten({"b": [z(1), None], "a": z(1)})
    freed = torch.ones(4)[2:]
    freed.untyped_storage().resize_(0)
    for bad in (
        torch.ones(1, requires_grad=True) * 2,
        torch.ones(1, device="meta"),
        freed,
        torch.eye(2).to_sparse(),
    ):
        with pytest.raises((TypeError, ValueError), match=r"at \[70\]"):
            flatten([*torch.zeros(70, 1), bad])
    with pytest.raises(TypeError, match="cannot be matched across ranks"):
        flatten({object(): z(1)})


def test_limits():
    cycle = []
    cycle.append(cycle)
    deep = doubling = z(1)
    for _ in range(MAX_DEPTH):
        deep, doubling = [deep], [doubling, doubling]
    assert len(flatten(deep).views) == 1
    for tree, message in ((cycle, "contains itself"), ([deep], "nested"), (doubling, "items")):
        with pytest.raises(ValueError, match=message):
            flatten(tree)
