import array
import collections
import contextlib
import dataclasses
import pickle
import signal
import tracemalloc

import jax.numpy as jnp
import ml_dtypes
import msgspec
import numpy as np
import pytest
import torch

from aiocomm._arrays import decode_steps, encode_object, new_bytes, objects, stream_of, view_of
from aiocomm._arrays.objects import ArrayLayout, NodeType, Skeleton
from aiocomm._arrays.view import address
from tests.arrays.samples import bytes_of, decode_object, varied


def blob_of(obj, allow_pickle=False):
    encoded = encode_object(obj, allow_pickle)
    stream = stream_of(encoded.host)
    assert stream.nbytes == encoded.host_bytes and encoded.host_bytes % 64 == 0
    blob = new_bytes(stream.nbytes, None).host
    blob[:] = stream.read(0, stream.nbytes)
    return blob


def decode(blob, allow_pickle=False):
    return decode_object(blob, None, 0, allow_pickle)


def travel(obj, allow_pickle=False):
    return decode(blob_of(obj, allow_pickle), allow_pickle)


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, (list, tuple)):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif hasattr(sent, "__dlpack__") and not isinstance(sent, np.generic):
        assert (got.dtype, got.shape, bytes_of(got)) == (sent.dtype, sent.shape, bytes_of(sent))
        assert getattr(got, "requires_grad", None) == getattr(sent, "requires_grad", None)
    else:
        assert got == sent


PLAIN = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**64, -(2**200), 1.5, float("inf"), 1 - 2j),
    *("", "naïve \udc80", "é" * 5000, b"", b"x" * 5000, bytearray(b"abc"), bytearray()),
    *([], (), {}, {1, "a"}, frozenset({(1, 2)}), [[0, [1]], (7, 0)]),
    {1: "a", (2, "b"): [3], None: {}, 1.5: b"", b"k": 2, frozenset(): 1},
    collections.OrderedDict(b=1, a=2),
    collections.Counter({3: 2, 5: 0}),
    *(list(range(20)), [2**70, *range(20)], list("abcdefghij\udc80"), dict.fromkeys("abcdefghijk", 1.0)),
    *(np.float32(1.5), np.float64(2), np.bool_(True), np.uint64(2**63), ml_dtypes.bfloat16(3)),
    *(list(varied((20,), dtype)) for dtype in ("?", "u8", "f2", "f4", "c16")),
    [np.timedelta64(1, unit) for unit in ("s", "ms") * 10],
    *(np.str_("ab"), np.str_(""), np.bytes_(b""), np.datetime64("2020-01-02")),
    *(array.array("d", [1, 2]), memoryview(array.array("h", [1, 2]))),
]
ARRAYS = [
    *(varied((3, 4)).T, varied(()), varied((0, 2)), varied((3,), ">i4"), varied((3,), ml_dtypes.bfloat16)),
    *(np.array(["ab", "c"]), np.arange(3).astype("m8[ms]"), np.ones(2, [("a", ">i2"), ("b", "f8", (2,))])),
    np.ones(2, np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    *(
        torch.arange(6).view(2, 3).T,
        torch.tensor(1.5).bfloat16(),
        torch.zeros(0, 3),
        torch.tensor([1j]).conj(),
    ),
    *(
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, requires_grad=True),
        torch.ones(2).to(torch.float8_e5m2),
    ),
    *(jnp.arange(3), jnp.ones((2, 2), jnp.bfloat16)),
]


@pytest.mark.parametrize("obj", [*PLAIN, *ARRAYS, [PLAIN, ARRAYS]], ids=lambda obj: type(obj).__name__)
def test_round_trip(obj):
    assert_same(travel(obj), obj)


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize(
    "kind", [np.asarray, torch.from_numpy, lambda x: torch.nn.Parameter(torch.from_numpy(x))]
)
def test_many_arrays_keep_their_values_and_ties(kind, allow_pickle):
    many = [kind(varied((index % 5, 3), "f8" if index % 3 else "f4", index)) for index in range(1, 100)]
    alias = kind(many[0].detach().numpy() if torch.is_tensor(many[0]) else many[0][...])
    for sent in (many, dict(enumerate(many)), [*many, "text", 1.5, torch.ones(2), varied((2,)), b"x" * 5000]):
        assert_same(travel(sent, allow_pickle), sent)
    sent = [many, [*many[:20], alias]]
    got = travel(sent, allow_pickle)
    assert_same(got, sent)
    assert got[0][7] is got[1][7] and got[1][20] is not got[0][0]
    assert np.shares_memory(view_of(got[1][20]).host, view_of(got[0][0]).host)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_many_arrays_of_every_length_keep_their_values_and_ties(kind):
    memory = varied((50_000,), "u1")
    starts = np.random.default_rng(0).integers(0, 40_000, 700)
    sent = [kind(memory[start : start + length]) for length, start in enumerate(starts)]
    sent += [
        sent[3][:],
        sent[600][:],
        sent[600][:5],
        kind(memory[:64].view("i4")),
        kind(memory[:64].view("f4")),
    ]
    got = travel(sent)
    assert_same(got, sent)
    places = [address(view_of(x)) for x in got[1:]]
    assert places[699:701] == [places[2], places[599]] and len(set(places)) == len(places) - 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: x.requires_grad_() * 2,
    ],
)
def test_one_bad_tensor_among_many_is_refused(spoil):
    bad = torch.ones(4)[2:]
    spoilt = spoil(bad)
    with pytest.raises((TypeError, ValueError), match="this tensor"):
        encode_object([*torch.ones(30, 2), spoilt if torch.is_tensor(spoilt) else bad], False)


@pytest.mark.parametrize(
    "odd",
    [
        np.asfortranarray(varied((2, 3))),
        varied(()),
        varied((2,), ">i4"),
        np.zeros(2, np.dtype("g").newbyteorder("<")),
    ],
)
def test_an_unusual_array_among_many_keeps_its_meaning(odd):
    sent = [*(varied((index,), seed=index) for index in range(40)), odd]
    assert_same(travel(sent), sent)


@pytest.mark.parametrize("odd", [1, 2**70, "\ud800", "x" * 70_000, b"raw", [1], np.float32(2)], ids=type)
@pytest.mark.parametrize("make", [list, tuple, lambda values: dict(enumerate(values))])
def test_an_unusual_value_among_many_records_keeps_its_meaning(make, odd):
    sent = [make([]), *(make([index, "é", None, True, 0.5]) for index in range(20)), make([odd])]
    assert_same(travel(sent), sent)


def test_records_may_hold_records_and_arrays_and_be_there_twice():
    def record(n):
        return {"id": n, "tags": ["a"] * (n % 3), "at": {"x": (n, [0.5])}, "w": varied((2,), seed=n)}

    records = [record(n) for n in range(30)]
    for sent in records, records * 2, [[{"w": each["w"]}] for each in records], [[] for _ in range(30)]:
        assert_same(travel(sent), sent)


def test_one_tensor_among_many_keeps_its_attribute_by_pickle():
    sent = list(torch.rand(30, 2))
    sent[20].note = "kept"
    assert travel(sent, True)[20].note == "kept"


@pytest.mark.parametrize("item", [lambda n: varied((2,), seed=n), lambda n: (n, "text"), complex])
def test_many_items_are_decoded_in_many_steps(item):
    assert len(list(decode_steps(blob_of([item(n) for n in range(3000)]), None, 0, False))) > 10


def test_a_signal_handlers_exception_is_not_called_malformed():
    def ring(*_):
        raise TimeoutError("rang")

    class Interrupted(np.ndarray):
        def __getitem__(self, index):
            signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, ring)
    try:
        with pytest.raises(TimeoutError, match="rang"):
            decode(blob_of([1]).view(Interrupted))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_training_state_just_works():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    random = [np.random.default_rng(1).bit_generator.state, np.random.MT19937(1).state, torch.get_rng_state()]
    sent = [model.state_dict(), optimizer.state_dict(), schedule.state_dict(), random]
    got = travel(sent)
    assert_same(got, sent)
    assert got[0]._metadata == sent[0]._metadata
    assert got[0]["0.weight"].data_ptr() == got[0]["2.weight"].data_ptr()
    model.load_state_dict(got[0])
    optimizer.load_state_dict(got[1])
    optimizer.step()


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize("wrap", [list, Box])
def test_bulk_is_not_copied(wrap):
    size = 1 << 20
    bulk = [
        np.zeros(size, "u1"),
        np.zeros((size, 2), "u1")[:, 0],
        torch.zeros(size, dtype=torch.uint8),
        bytes(size),
    ]
    tracemalloc.start()
    encoded = encode_object(wrap(bulk * 2), allow_pickle=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 4 and 4 * size < encoded.host_bytes < 4 * size + 1000
    blob = blob_of(wrap(bulk * 2), True)
    got = decode(blob, True)
    got = getattr(got, "content", got)
    assert_same(got, bulk * 2)
    assert got[0] is got[4] and got[0].flags.writeable
    assert all(np.shares_memory(view_of(x).host, blob) for x in got[:3])


def test_equal_looking_bytes_and_tied_buffers():
    text = "x" * 5000
    sent = [text, text.replace("x", "y"), text.replace("x", "z"), text.encode(), text]
    assert_same(travel(sent), sent)


unpickled = []


class Tripwire:
    def __reduce__(self):
        return trip, ()


def trip():
    unpickled.append(True)


def test_pickle_needs_both_ends():
    unpickled.clear()
    with pytest.raises(TypeError, match=r"Tripwire.*allow_pickle=True"):
        encode_object({"a": [Tripwire()]}, False)
    blob = blob_of(Tripwire(), True)
    with pytest.raises(TypeError, match="allow_pickle=True"):
        decode(blob)
    assert not unpickled
    decode(blob, True)
    assert unpickled
    assert decode(blob_of({"plain": 1}, True)) == {"plain": 1}


def test_what_only_pickle_can_carry():
    model = torch.nn.Linear(2, 2)
    model.bias.note = "kept"
    sent = [
        model,
        np.array([{}, 1]),
        np.ma.array([1, 2], mask=[0, 1]),
        torch.eye(2).to_sparse(),
        model.weight,
    ]
    got = travel([*sent, pickle.PickleBuffer(bytearray(b"abc")), varied((2,)).view(np.recarray)], True)
    assert_same(got[0].state_dict(), model.state_dict())
    assert got[0].bias.note == "kept" and got[4] is got[0].weight
    assert got[1].tolist() == [{}, 1] and got[2].tolist() == [1, None] and got[3].is_sparse
    assert bytes(got[5]) == b"abc" and type(got[6]) is np.recarray
    with pytest.raises(TypeError, match="cannot be pickled"):
        encode_object(lambda: None, True)


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_limits(allow_pickle):
    cycle = {}
    cycle["self"] = cycle
    deep = doubling = 1
    for _ in range(objects.MAX_DEPTH):
        deep, doubling = collections.OrderedDict(a=deep), (doubling, doubling)
    wide, wide_cycle = [], [[] for _ in range(9)]
    wide_cycle.append(wide_cycle)
    for _ in range(objects.MAX_DEPTH - 1):
        wide = [wide, *([] for _ in range(9))]
    assert travel(deep) == deep and travel(wide) == wide
    for obj, message in [
        (cycle, "contains itself"),
        (wide_cycle, "contains itself"),
        ([wide], "nested more than 100"),
        ([deep], "nested more than 100"),
        ([deep["a"], [deep["a"]]], "nested more than 100"),
        (doubling, "256 MiB"),
        (["x" * 4000] * 100_000, "256 MiB"),
    ]:
        with pytest.raises(ValueError, match=message):
            encode_object(obj, allow_pickle)


def forged(root, *blocks):
    """A block is a layout's first four fields, and an offset."""
    layouts, offsets = [ArrayLayout(*block[:4], False) for block in blocks], [block[4] for block in blocks]
    packed = msgspec.msgpack.encode(Skeleton(layouts, list(range(len(blocks))), offsets, root, []))
    return np.frombuffer(bytearray(objects.HEADER.pack(len(packed)) + packed + bytes(256)), "u1")


def nested(depth):
    root = None
    for _ in range(depth):
        root = (NodeType.LIST, [root])
    return root


@pytest.mark.parametrize(
    "blob",
    [
        np.zeros(0, "u1"),
        np.full(64, 255, "u1"),
        np.frombuffer(objects.HEADER.pack(10) + b"\x95\x90\x90\x90\xdd\xff\xff\xff\xff\x90", "u1"),
        np.frombuffer(objects.HEADER.pack(100_004) + b"\x95\x90\x90\x90" + b"\x91" * 100_000, "u1"),
        forged(nested(objects.MAX_DEPTH + 1)),
        forged({"a": "map"}),
        forged((NodeType.TABLE, NodeType.LIST, b"\xff" * 4, [1])),
        forged((NodeType.TABLE, NodeType.DICT, b"\1\0\0\0", [], [1])),
        forged((NodeType.TABLE, NodeType.DICT, bytes(4), [])),
        forged((NodeType.BLOCK, 0)),
        forged((NodeType.SET, [(NodeType.LIST, [])])),
        forged((NodeType.LIST, "text")),
        forged((NodeType.LIST, {})),
        forged((NodeType.DICT, [1], [])),
        forged((NodeType.BLOCK, -1), ("numpy", "<f4", (1,), False, 0)),
        forged((NodeType.LIST, [(NodeType.SCALARS, "|O8", bytes(8))])),
        forged((NodeType.LIST, [(NodeType.SCALARS, "<f8", bytes(9))])),
        forged((NodeType.SCALAR, "|O", bytes(8))),
        forged((NodeType.SCALAR, "<f8", bytes(1))),
        forged(None, ("numpy", "|O8", (1,), False, 0)),
        forged(None, ("numpy", "[('a', '|O')]", (1,), False, 0)),
        forged(None, ("numpy", "+finfo", (1,), False, 0)),
        forged(None, ("numpy", "<f4", (2**40, 2**40), False, 0)),
        forged(None, ("numpy", "<f4", (-1,), False, 0)),
        forged(None, ("numpy", "<f4", (1,), False, 2**20)),
        forged(None, ("cupy", "<f4", (1,), True, 0)),
        forged(None, ("torch", "load", (1,), False, 0)),
        forged(None, ("torch", "qint8", (1,), False, 0)),
        forged(None, *[("bytes", "|u1", (128,), False, 0)] * 3),
    ],
)
def test_malformed_blobs(blob):
    with pytest.raises((ValueError, TypeError), match=r"malformed|ml_dtypes"):
        decode(blob)


@pytest.mark.parametrize("blob", [forged((NodeType.BLOCK, 0)), forged((NodeType.LIST, 5)), np.zeros(0, "u1")])
def test_malformed_outlines(blob):
    with pytest.raises(ValueError, match="malformed"):
        list(objects.decode_outline(blob.tobytes()))


def test_fuzz():
    rng = np.random.default_rng(0)
    outcomes = collections.Counter()
    for original in [blob_of([obj, obj]) for obj in PLAIN + ARRAYS]:
        used = 8 + objects.HEADER.unpack(original[:8].data)[0]
        for _ in range(60):
            blob = original.copy()
            for position in rng.integers(0, used, rng.integers(1, 3)):
                blob[position] = rng.integers(256) if rng.random() < 0.5 else blob[rng.integers(used)]
            outcomes["tried"] += 1
            with contextlib.suppress(ValueError, TypeError):
                decode(blob[: rng.integers(len(blob))] if rng.random() < 0.1 else blob)
                outcomes["decoded"] += 1
    assert 0 < outcomes["decoded"] < outcomes["tried"] / 2
