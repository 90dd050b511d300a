import collections
import enum
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from aiocomm.arrays import check_outputs, flatten, is_tree, new_like, stream_of, view_of
from aiocomm.arrays.tree import MAX_DEPTH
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
    assert flatten(list(z(20, 2))).digest == flatten(list(torch.zeros(20, 2))).digest


def test_the_digest_is_the_same_in_another_process():
    tree = "{'a': [bytes(2)], frozenset('pqrs'): (bytes(3),), 4: {'y': bytes(4), 'x': bytes(5)}}"
    code = f"from aiocomm.arrays import flatten; print(flatten({tree}).digest)"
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
        with pytest.raises((TypeError, ValueError), match=r"at \[30\]"):
            flatten([*torch.zeros(30, 1), bad])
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
