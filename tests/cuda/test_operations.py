"""Every primitive gives NumPy's answer, whatever the layouts, over both links."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest

from aiocomm.backends.cuda import transfers
from aiocomm.testing.samples import UFUNCS
from tests.cuda.ranks import world_of

PLACEMENTS = [("nccl", 1), ("nccl", 2), ("nccl", 3), ("nccl", 4), ("ipc", 2), ("ipc", 3), ("mixed", 3)]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
EXACT, INEXACT = ["sum", "prod", "min", "max", "band", "bor", "bxor"], ["sum", "avg", "prod", "min", "max"]
REDUCTIONS = [
    *((np.dtype(code), op) for code in "?bBhHiIqQ" for op in EXACT),
    *((np.dtype(code), op) for code in ("e", BFLOAT16, "f", "d") for op in INEXACT),
    *((np.dtype(code), op) for code in "FD" for op in INEXACT[:3]),
]

pytestmark = pytest.mark.usefixtures("small_buckets")


def values(random, count, dtype):
    if dtype.kind == "b":
        return random.random(count) < 0.5
    result = random.integers(-9, 10, count).astype(dtype)
    return result + 1j * result[::-1] if dtype.kind == "c" else result


def laid_out(random, rank, data):
    """`data` on the rank's GPU, in one of several layouts."""
    match random.integers(5):
        case 0:
            return rank.array(np.repeat(data, 2))[::2]
        case 1:
            return rank.array(data[::-1])[::-1]
        case 2 if data.size % 2 == 0:
            return rank.array(data.reshape(2, -1).T).viewed(np.transpose)
    return rank.array(data)


def divided(random, rank, data):
    """The same as several arrays."""
    cuts = np.sort(random.integers(0, data.size + 1, random.integers(3)))
    return [laid_out(random, rank, part) for part in np.split(data, cuts)]


def contents(arrays):
    return np.concatenate([array.get().ravel() for array in arrays])


def reduced(operands, op):
    dtype = operands[0].dtype
    wide = [each.astype("f4") if dtype in (np.float16, BFLOAT16) else each for each in operands]
    total = functools.reduce(UFUNCS["sum" if op == "avg" else op], wide)
    if op == "avg":
        total = (total.view(total.real.dtype) / len(operands)).view(total.dtype)
    return total.astype(dtype)


def assert_same(actual, expected):
    if expected.dtype == BFLOAT16:
        actual, expected = actual.astype("f4"), expected.astype("f4")
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("link", "size"), PLACEMENTS)
async def test_every_reduction(gpus, link, size):
    random = np.random.default_rng(size)
    async with world_of(gpus, link, size, widen=True) as world:
        for dtype, op in REDUCTIONS:
            count = random.choice([1, 3, 17, 70])
            data = [values(random, count, dtype) for _ in world]
            if op in ("min", "max") and dtype.kind in "fV":
                data[random.integers(size)][0] = math.nan
            kind, root = random.choice(["allreduce", "reduce"]), int(random.integers(size))
            sources = [laid_out(random, rank, data[rank.rank]) for rank in world]
            targets = [
                [] if kind == "reduce" and rank.rank != root
                else [sources[rank.rank] if random.integers(2) else laid_out(random, rank, data[0])]
                for rank in world
            ]  # fmt: skip
            await world.done(
                rank.issue(kind, [sources[rank.rank]], targets[rank.rank], op, peer=root) for rank in world
            )
            for source, target, given in zip(sources, targets, data, strict=True):
                if target:
                    assert_same(contents(target), reduced(data, op))
                if source not in target:
                    assert_same(contents([source]), given)


@pytest.mark.parametrize(("link", "size"), PLACEMENTS)
async def test_moving_bytes(gpus, link, size):
    random = np.random.default_rng(size)
    async with world_of(gpus, link, size) as world:
        for trial in range(40):
            kind = ("broadcast", "allgather", "gather", "scatter", "alltoall")[trial % 5]
            root, dtype = int(random.integers(size)), np.dtype(random.choice(list("BhfD")))
            counts = random.choice([0, 1, 5, 50], (size, size) if random.integers(2) else (1, 1))
            counts = np.broadcast_to(counts, (size, size))
            shared = kind in ("broadcast", "allgather", "gather")
            sent = [[values(random, count, dtype) for count in row] for row in counts]
            sent = [[row[0]] * size for row in sent] if shared else sent
            senders = [root] if kind in ("broadcast", "scatter") else range(size)
            outputs, futures = [], []
            for rank in world:
                r, sources, targets = rank.rank, [], []
                incoming = [sent[sender][r] for sender in senders]
                if r in senders:
                    sources = divided(random, rank, sent[r][0] if shared else np.concatenate(sent[r]))
                if {"broadcast": r != root, "gather": r == root}.get(kind, True):
                    targets = divided(random, rank, np.ones_like(np.concatenate(incoming)))
                    outputs.append((targets, np.concatenate(incoming)))
                sizes = {"send_bytes": sent[r], "recv_bytes": incoming}
                sizes = {name: [block.nbytes for block in blocks] for name, blocks in sizes.items()}
                futures.append(rank.issue(kind, sources, targets, peer=root, **sizes))
            await world.done(futures)
            for targets, expected in outputs:
                assert_same(contents(targets), expected)


@pytest.mark.parametrize(("link", "size"), PLACEMENTS)
@pytest.mark.parametrize(("op", "dtype"), [("sum", "f4"), ("avg", "f4"), ("max", "f4"), ("avg", BFLOAT16)])
async def test_reduce_scatter(gpus, link, size, op, dtype):
    random, dtype = np.random.default_rng(size), np.dtype(dtype)
    async with world_of(gpus, link, size, widen=True) as world:
        for counts in ([3] * size, [3] * size, [90] * size, [0, 41, 2, 7][:size]):
            data = [values(random, sum(counts), dtype) for _ in world]
            targets = [laid_out(random, rank, np.zeros(counts[rank.rank], dtype)) for rank in world]
            sizes = [dtype.itemsize * count for count in counts]
            await world.done(
                rank.issue("reduce_scatter", [laid_out(random, rank, mine)], [target], op, send_bytes=sizes)
                for rank, mine, target in zip(world, data, targets, strict=True)
            )
            assert_same(contents(targets), reduced(data, op))


@pytest.mark.parametrize("link", ["nccl", "ipc"])
@pytest.mark.parametrize("count", [2, 100])
async def test_in_place_forms(gpus, link, count):
    async with world_of(gpus, link, 3) as world:
        sizes = {"send_bytes": [4 * count] * 3, "recv_bytes": [4 * count] * 3}
        for repeat in range(2):
            data = np.arange(9 * count, dtype="i4").reshape(3, 3, count) + repeat

            async def run(kind, pick, op=None, data=data):
                arrays = [rank.array(data[rank.rank]) for rank in world]
                await world.done(
                    rank.issue(kind, *pick(arrays[r], r), op, **sizes) for r, rank in enumerate(world)
                )
                await world.idle()
                return np.array([array.get() for array in arrays])

            assert_same(await run("alltoall", lambda x, r: ([x], [x])), data.swapaxes(0, 1))
            gathered = await run("allgather", lambda x, r: ([x[r]], [x]))
            assert_same(gathered, np.array([data[range(3), range(3)]] * 3))
            scattered = await run("reduce_scatter", lambda x, r: ([x], [x[r]]), "sum")
            assert_same(scattered[range(3), range(3)], data.sum(0, "i4"))


@pytest.mark.parametrize("link", ["nccl", "ipc"])
async def test_a_tree_is_packed_into_bounded_buckets(gpus, link, monkeypatch):
    monkeypatch.setattr(transfers, "BUCKET_BYTES", 2048)
    random = np.random.default_rng(0)
    specs = [(random.integers(4), np.dtype("fBd"[index % 3])) for index in range(900)] + [
        (3000, np.dtype("f"))
    ]
    async with world_of(gpus, link) as world:
        data = [[values(random, *spec) for spec in specs] for _ in world]
        trees = [[rank.array(leaf) for leaf in data[rank.rank]] for rank in world]
        await world.done(rank.issue("allreduce", trees[r], trees[r], "sum") for r, rank in enumerate(world))
        for mine, *operands in zip(trees[1], *data, strict=True):
            assert_same(mine.host, reduced(operands, "sum"))
        assert max(int(each.split()[0]) for each in gpus.held.values() if each.endswith("bytes")) <= 2048
        assert all(len(communicator.launches) < 15 for communicator in gpus.communicators)


@pytest.mark.parametrize("link", ["nccl", "ipc"])
async def test_half_precision_can_add_up_in_float32(gpus, link):
    async with world_of(gpus, link, 4, widen=link == "nccl") as world:
        for dtype, op, operands, expected in [
            (BFLOAT16, "sum", [256, 1, 1, 1], 260),
            (BFLOAT16, "avg", [2.0**127] * 4, 2.0**127),
            (np.float16, "avg", [60000] * 4, 60000),
            (np.float16, "avg", [2.0**-24] * 4, 2.0**-24),
        ]:
            arrays = [rank.array(np.full(99, operands[rank.rank], dtype)) for rank in world]
            await world.done(rank.allreduce(arrays[rank.rank], op) for rank in world)
            assert set(contents(arrays).astype("f8")) == {expected}
    assert all(call.dtype == "f4" for communicator in gpus.communicators for call in communicator.launches)


@pytest.mark.parametrize(("conjugate", "negative"), [(True, False), (False, True), (True, True)])
async def test_lazy_bits(gpus, conjugate, negative):
    stored = np.arange(1, 41) * (1 + 2j)
    meant = (stored.conj() if conjugate else stored) * (-1 if negative else 1)
    async with world_of(gpus, "nccl") as world:
        lazy, plain = world[0].array(stored), world[1].array(meant)
        operation = world[0].prepare("allreduce", [lazy], [lazy], "sum")
        (view,) = operation.sources
        view.conjugate, view.negative, view.plain = conjugate, negative, False
        await world.done([world[0].start(operation), world[1].allreduce(plain)])
        assert_same(plain.get(), 2 * meant)
        assert_same(lazy.get(), 2 * stored)


async def test_refusals_at_the_call(gpus):
    async with world_of(gpus, "nccl") as world:
        with pytest.raises(TypeError, match="cannot be reduced on a GPU"):
            world[0].allreduce(world[0].array(np.ones(2, np.longdouble)))
        with pytest.raises(ValueError, match="on GPU 2, and the group's is GPU 1"):
            world[0].allreduce(world[1].array(np.ones(2)))
        with gpus.stream(1) as stream, pytest.raises(ValueError, match="capturing a graph"):
            stream.capturing = True
            world[0].allreduce(world[0].array(np.ones(2)))
        await world.allreduce()


async def test_a_group_of_one_needs_no_nccl_and_no_thread(gpus):
    async with world_of(gpus, "nccl", 1) as world:
        assert world[0].allreduce(world[0].array(np.ones(2)), "avg").done()
        assert not world[0].backend._lanes and not gpus.communicators
