"""A call that repeats an earlier one's dtype and shape skips its description, but none of its checks."""

import asyncio

import numpy as np
import pytest

from aiocomm import MismatchError, Work
from aiocomm._group import planner
from aiocomm.testing import local_groups
from tests.helpers import on_all, sample, total


def blocks(rank, size, count, turn):
    return sample(rank + 10 * turn, size * count).reshape(size, count)


async def pass_round(pg, x, out):
    after, before = (pg.rank + 1) % pg.world_size, (pg.rank - 1) % pg.world_size
    return (await asyncio.gather(pg.send(x, after), pg.recv(out, before)))[1]


async def gather_to_last(pg, x, out):
    """The others give back their input, so that every rank has something to check."""
    gathered = await pg.gather(x, pg.world_size - 1, out=out)
    return x if gathered is None else gathered


def on_last(of_all):
    return lambda xs, rank: of_all(xs) if rank == len(xs) - 1 else xs[rank]


#: The call, and its result on a rank from every rank's input.
CALLS = {
    "allreduce": (lambda pg, x, out: pg.allreduce(x, "max"), lambda xs, rank: xs.max(0)),
    "allreduce to out": (lambda pg, x, out: pg.allreduce(x, "min", out=out), lambda xs, rank: xs.min(0)),
    "reduce": (lambda pg, x, out: pg.reduce(x, pg.world_size - 1, "max"), on_last(lambda xs: xs.max(0))),
    "gather": (gather_to_last, on_last(lambda xs: xs)),
    "scatter": (lambda pg, x, out: pg.scatter(out, x), lambda xs, rank: xs[0, rank]),
    "broadcast": (lambda pg, x, out: pg.broadcast(x, pg.world_size - 1), lambda xs, rank: xs[-1]),
    "allgather": (lambda pg, x, out: pg.allgather(x, out=out), lambda xs, rank: xs),
    "alltoall": (lambda pg, x, out: pg.alltoall(x, out=out), lambda xs, rank: xs[:, rank]),
    "reduce_scatter": (
        lambda pg, x, out: pg.reduce_scatter(x, "avg", out=out),
        lambda xs, rank: xs.sum(0)[rank : rank + 1] / len(xs),
    ),
    "messages": (pass_round, lambda xs, rank: xs[rank - 1]),
}
MAKE_A_RESULT = ["allgather", "gather", "alltoall", "reduce_scatter"]
WITH_OUT = ["allgather", "alltoall", "reduce_scatter", "allreduce to out", "scatter"]


def strided(array):
    return np.repeat(array, 2, -1)[..., ::2]


async def check(groups, op, count, turn, place=lambda rank, array: array, new_result=False):
    call, result_of = CALLS[op]
    inputs = np.stack([blocks(pg.rank, len(groups), count, turn) for pg in groups])

    async def run(pg):
        expected = result_of(inputs, pg.rank)
        x = place(pg.rank, inputs[pg.rank].copy())
        out = None if new_result else place(pg.rank, np.full_like(expected, -1))
        result = await call(pg, x, out)
        assert new_result or result is x or result is out
        assert type(result) is type(x)
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-6, strict=True)

    await on_all(groups, run)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("op", CALLS)
async def test_a_repeated_call_is_right_and_is_not_described_again(op, size, monkeypatch):
    counts = (0, 3, 40_001, 300_001)
    async with local_groups(size) as groups:
        for count in counts:
            await check(groups, op, count, 0)
            await check(groups, op, count, 1, lambda rank, array: strided(array) if rank else array)
        for name in ("view_of", "operands_of"):
            monkeypatch.delattr(planner, name)
        for count in counts:
            await check(groups, op, count, 2)
            await check(groups, op, count, 3, new_result=op in MAKE_A_RESULT)


@pytest.mark.parametrize("op", CALLS)
async def test_the_same_for_tensors(op, monkeypatch):
    torch = pytest.importorskip("torch")

    def tensor(rank, array):
        return torch.from_numpy(array)

    async with local_groups(3) as groups:
        await check(groups, op, 5, 0, tensor)
        await check(groups, op, 5, 1, lambda rank, array: tensor(rank, strided(array)))
        for name in ("view_of", "operands_of"):
            monkeypatch.delattr(planner, name)
        await check(groups, op, 5, 2, tensor)
        await check(groups, op, 5, 3, tensor, new_result=op in MAKE_A_RESULT)


@pytest.mark.parametrize("op", ["allreduce to out", "reduce", "reduce_scatter"])
async def test_repeated_reductions_between_hosts(op, on_hosts):
    async with on_hosts("aab") as groups:
        for turn in range(2):
            for count in (3, 300_001):
                await check(groups, op, count, turn)


async def test_a_tensor_that_has_changed_since_its_plan_is_looked_at_again():
    torch = pytest.importorskip("torch")
    async with local_groups(1) as [pg]:
        x = torch.arange(6.0)
        for _ in range(2):
            version = x._version
            await pg.allreduce(x)
            assert x._version > version
        freed = x.clone()
        freed.untyped_storage().resize_(0)
        recorded = x.clone().requires_grad_() * 2
        for unfit in (freed, recorded, x.to_sparse(), x.to("meta"), x[:1].expand(6)):
            with pytest.raises((TypeError, ValueError)):
                pg.allreduce(unfit)
        await pg.allgather(x)
        assert (await pg.allgather(x._neg_view())).tolist() == [(-x).tolist()]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("op", WITH_OUT)
async def test_a_bad_output_is_refused_after_a_good_one(op):
    call, result_of = CALLS[op]
    async with local_groups(2) as groups:
        await check(groups, op, 4, 0)
        memory = np.zeros(64, "f4")
        x = memory[:8].reshape(2, 4)
        good = np.zeros_like(result_of(np.stack([x, x]), 0))
        overlapping = memory[1 : 1 + good.size].reshape(good.shape)
        for out in (good.astype("i4"), good[None], read_only(good.copy()), overlapping, good.tolist()):
            with pytest.raises((TypeError, ValueError)):
                call(groups[0], x, out)
        await check(groups, op, 4, 1)


async def test_bad_arrays_and_ranks_are_refused_after_good_ones():
    async with local_groups(2) as groups:
        for op in ("allreduce", "reduce", "broadcast", "messages"):
            await check(groups, op, 4, 0)
        pg, x = groups[0], blocks(0, 2, 4, 0)
        for method in (pg.broadcast, pg.reduce, pg.send, pg.recv):
            with pytest.raises(TypeError, match="must be a rank"):
                method(x, 1.0)
        for method, argument in ((pg.allreduce, "max"), (pg.broadcast, 1), (pg.recv, 1)):
            with pytest.raises(ValueError, match="read-only"):
                method(read_only(x), argument)


@pytest.mark.parametrize("library", ["numpy", "torch"])
async def test_a_rank_that_is_given_in_an_array_may_change_between_calls(library):
    module = pytest.importorskip(library)

    async def run(pg):
        chosen = module.zeros((), dtype=module.int64)
        for rank in (1, 2):
            chosen += 1
            assert (await pg.broadcast(sample(pg.rank), chosen) == sample(rank)).all()
            reduced = await pg.reduce(sample(pg.rank), chosen)
            assert (reduced == (total(3) if pg.rank == rank else sample(pg.rank))).all()
            if pg.rank == 0:
                await pg.send(sample(3), chosen)
                assert (await pg.recv(sample(0), chosen) == sample(rank)).all()
            elif pg.rank == rank:
                assert (await pg.recv(sample(0), 0) == sample(3)).all()
                await pg.send(sample(rank), 0)

    async with local_groups(3) as groups:
        await on_all(groups, run)


async def test_ranks_that_repeat_different_calls_still_mismatch():
    async with local_groups(2) as groups:
        x = [blocks(pg.rank, 2, 4, 0) for pg in groups]
        for root in (0, 1):
            await on_all(groups, lambda pg, root=root: pg.broadcast(x[pg.rank], root))
        works = [pg.broadcast(x[pg.rank], pg.rank) for pg in groups]
        assert [type(each) for each in await asyncio.gather(*works, return_exceptions=True)] == [
            MismatchError
        ] * 2


async def test_work_that_finishes_inside_its_call_is_ordinary_work():
    async with local_groups(1) as [pg]:
        x = sample(0)
        for _ in range(50):
            await asyncio.sleep(0)
            work = pg.allreduce(x)
            assert isinstance(work, Work) and work.op == "allreduce" and not work.cancel()
            assert await work is x and await work.then(len) == len(x)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("M8[1000ms]", "M8[s]"), ("i4,i4", np.dtype("i4,i4", align=True)), ("l", "q"), ("<f4", ">f4")],
)
async def test_a_plan_for_a_similar_dtype_causes_no_mismatch(earlier, later):
    async with local_groups(3) as (sender, old, new):
        for dtype, receiver in ((earlier, old), (later, old), (later, new), (earlier, new)):
            x, out = np.arange(3).astype(dtype), np.zeros(3, dtype)
            await asyncio.gather(sender.send(x, receiver.rank), receiver.recv(out))
            assert out.tolist() == x.tolist()
