"""Every call of torch.distributed, made on our backend and on Gloo, which must give the same values.

Run on three ranks. Values are small whole numbers, so the order of a sum cannot matter.
"""

import datetime
import functools
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed._tools.fake_collectives
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp
from torch.utils._python_dispatch import TorchDispatchMode

import aiocomm.torch  # noqa: F401

dist.init_process_group("aiocomm", timeout=datetime.timedelta(seconds=60))
RANK, SIZE, WORLD = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
GLOO = dist.new_group(backend="gloo")
if not hasattr(dist, "all_gather_single"):  # before torch 2.13
    dist.all_gather_single = dist.all_gather_into_tensor
    dist.reduce_scatter_single = dist.reduce_scatter_tensor
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def sample(*shape, dtype=torch.float32, rank=RANK, salt=0):
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    real, imaginary = torch.randint(0, 2 if dtype == torch.bool else 6, (2, *shape), generator=generator)
    return torch.complex(real.float(), imaginary.float()).to(dtype) if dtype.is_complex else real.to(dtype)


def same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def like_gloo(function):
    """Call `function(group)` on both backends."""
    same(function(WORLD), function(GLOO))


def after(call, *arguments, **options):
    """For `like_gloo`: the first argument of `call`, once it has been called on copies."""

    def run(group):
        copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        call(*copies, group=group, **options)
        return copies[0]

    return run


def check_reductions():
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    floats = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]
    cases = [
        *itertools.product(floats + integers, arithmetic),
        *itertools.product(integers, [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
        (torch.complex64, ReduceOp.SUM),
        (torch.bool, ReduceOp.MAX),
        (torch.bool, ReduceOp.MIN),
    ]
    for dtype, op in cases:
        like_gloo(after(dist.all_reduce, sample(5, 7, dtype=dtype), op))
    for shape in [(), (0,), (300_001,)]:
        like_gloo(after(dist.all_reduce, sample(*shape)))
    like_gloo(after(dist.all_reduce_coalesced, [sample(4, 2), sample(9, salt=1), sample(salt=2)]))
    for root in range(SIZE):
        ours, gloos = (after(dist.reduce, sample(6, 2), root)(group) for group in (WORLD, GLOO))
        same(ours, gloos if root == RANK else sample(6, 2))


def check_average_and_premultiplied_sum():
    total = sum(sample(2 * SIZE, rank=rank) for rank in range(SIZE))
    for op, expected in [(ReduceOp.AVG, total / SIZE), (dist._make_nccl_premul_sum(0.5), total / 2)]:
        torch.testing.assert_close(after(dist.all_reduce, sample(2 * SIZE), op)(WORLD), expected)
        given, share = sample(2 * SIZE), torch.empty(2)
        dist.reduce_scatter_single(share, given, op)
        torch.testing.assert_close(share, expected.chunk(SIZE)[RANK])
        same(given, sample(2 * SIZE))


def check_average_of_integers_rounds_toward_zero():
    for dtype in (torch.int8, torch.int32, torch.int64):
        given = [sample(2 * SIZE, 4, dtype=dtype, rank=rank) - 3 for rank in range(SIZE)]
        own, expected = given[RANK], (sum(given) / SIZE).to(dtype)
        same(after(dist.all_reduce, own, ReduceOp.AVG)(WORLD), expected)
        same(after(dist.all_reduce, own.t(), ReduceOp.AVG)(WORLD), expected.t())
        same(after(dist.all_reduce, own[0, 0], ReduceOp.AVG)(WORLD), expected[0, 0])
        same(after(dist.all_reduce_coalesced, [own, own[:0]], ReduceOp.AVG)(WORLD), [expected, own[:0]])
        same(after(dist.reduce, own, 1, ReduceOp.AVG)(WORLD), expected if RANK == 1 else own)
        share = expected.chunk(SIZE)[RANK]
        same(after(dist.reduce_scatter_single, share * 0, own, ReduceOp.AVG)(WORLD), share)
        same(after(dist.reduce_scatter, share * 0, list(own.chunk(SIZE)), ReduceOp.AVG)(WORLD), share)
    same(after(dist.all_reduce, torch.tensor(2**60 + RANK), ReduceOp.AVG)(WORLD), torch.tensor(2**60 + 1))


def check_sparse_sum():
    def total(group):
        tensor = (sample(8, 3) * (sample(8, 1, salt=1) > 2)).to_sparse(1)
        dist.all_reduce(tensor, group=group)
        return tensor.to_dense()

    like_gloo(total)


def check_movement():
    for dtype, root in zip([torch.float32, torch.complex64, torch.bool], itertools.cycle(range(SIZE))):
        own, many = sample(4, 3, dtype=dtype), [sample(4, 3, dtype=dtype, salt=i + 1) for i in range(SIZE)]
        like_gloo(after(dist.broadcast, own, root))
        like_gloo(after(dist.all_gather, many, own))
        like_gloo(after(dist.all_gather_single, torch.cat(many), own))
        like_gloo(after(dist.scatter, own, many if root == RANK else None, root))
        like_gloo(after(dist.all_to_all_single, torch.cat(many) * False, torch.cat(many)))
        gathered = [torch.zeros_like(own) for _ in range(SIZE)]
        dist.gather(own, gathered if root == RANK else None, root)
        same(gathered, [sample(4, 3, dtype=dtype, rank=rank) * (root == RANK) for rank in range(SIZE)])
        options, stacked = dist.GatherOptions(), torch.zeros(SIZE, 4, 3, dtype=dtype)
        options.rootRank = root
        WORLD.gather_single(stacked if root == RANK else own.new_empty(0), own, options).wait()
        same(list(stacked), gathered)
    rows = [[torch.zeros(2), torch.zeros(3, 2)] for _ in range(SIZE)]
    like_gloo(after(dist.all_gather_coalesced, rows, [sample(2), sample(3, 2, salt=1)]))
    like_gloo(after(dist.reduce_scatter_single, torch.zeros(2, 3), sample(2 * SIZE, 3)))
    like_gloo(after(dist.reduce_scatter, torch.zeros(2, 3), [sample(2, 3, salt=i) for i in range(SIZE)]))


def check_uneven_sizes():
    sent, got = [RANK + 2 * peer for peer in range(SIZE)], [peer + 2 * RANK for peer in range(SIZE)]
    like_gloo(after(dist.all_to_all_single, torch.zeros(sum(got), 2), sample(sum(sent), 2), got, sent))
    # Gloo has none of the rest.
    outputs = [torch.zeros(rows, 2) for rows in got]
    dist.all_to_all(outputs, [sample(rows, 2, salt=peer) for peer, rows in enumerate(sent)])
    same(outputs, [sample(rows, 2, rank=peer, salt=RANK) for peer, rows in enumerate(got)])
    outputs = [torch.zeros(rank, 2) for rank in range(SIZE)]
    dist.all_gather(outputs, sample(RANK, 2))
    same(outputs, [sample(rank, 2, rank=rank) for rank in range(SIZE)])
    share = torch.zeros(RANK + 1)
    dist.reduce_scatter(share, [sample(peer + 1, salt=peer) for peer in range(SIZE)])
    same(share, sum(sample(RANK + 1, rank=rank, salt=RANK) for rank in range(SIZE)))


def check_layouts_and_shapes_may_differ_among_ranks():
    everyones = [sample(4, 6, rank=rank) for rank in range(SIZE)]
    layouts = [lambda x: x.t().contiguous().t(), lambda x: x.repeat_interleave(2, 1)[:, ::2], torch.flatten]
    arrange = layouts[RANK % len(layouts)]
    tensor = arrange(sample(4, 6))
    dist.all_reduce(tensor)
    same(tensor.reshape(4, 6), sum(everyones))
    tensor = arrange(sample(4, 6))
    dist.broadcast(tensor, 1)
    same(tensor.reshape(4, 6), everyones[1])
    outputs = [arrange(torch.zeros(4, 6)) for _ in range(SIZE)]
    dist.all_gather(outputs, arrange(sample(4, 6)), async_op=True)
    dist.barrier()
    same([output.reshape(4, 6) for output in outputs], everyones)


def check_autograd_and_inference_mode():
    def gradient_and_warning(call, group):
        leaf = sample(SIZE).requires_grad_()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            call(saved := leaf.exp2(), group=group)
            saved.sum().backward()
        return leaf.grad, any("autograd kernel was not registered" in str(each.message) for each in seen)

    for call in (
        dist.all_reduce,
        torch.no_grad()(dist.all_reduce),
        lambda x, group: dist.broadcast(x, 1, group),
        lambda x, group: dist.all_gather([torch.zeros(SIZE) for _ in range(SIZE)], x, group),
    ):
        like_gloo(functools.partial(gradient_and_warning, call))
    for call, size in [(dist.reduce_scatter_single, 1), (dist.all_gather_single, SIZE * SIZE)]:
        call(output := torch.zeros(size), sample(SIZE).requires_grad_())
        same(output, after(call, torch.zeros(size), sample(SIZE))(GLOO))
        with pytest.warns(UserWarning, match="get no gradient"):
            output.sum().backward()
        with pytest.warns(UserWarning, match="get no gradient"):
            call(part := torch.zeros(2 * size).chunk(2)[1], sample(SIZE).requires_grad_())
        same(part, output.detach())
    with torch.inference_mode():
        like_gloo(after(dist.all_gather, [torch.zeros(3) for _ in range(SIZE)], sample(3)))
        like_gloo(after(dist.all_reduce, sample(3)))


def check_dry_runs_reach_dispatch_modes_and_no_peer():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            if function.namespace == "c10d":
                seen.append(function.name())
            return function(*arguments, **named or {})

    def estimate(group, device):
        seen.clear()
        one, many = torch.ones(2, device=device), torch.ones(2 * SIZE, device=device)
        with Watcher():
            dist.all_reduce(one, group=group, async_op=True).wait()
            dist.broadcast(one, 0, group)
            dist.all_gather(list(many.chunk(SIZE)), one, group)
            dist.all_gather_single(many, one, group)
            dist.reduce_scatter_single(one, many, group=group)
            dist.all_to_all_single(many, many.clone(), group=group)
            dist.send(one, 1, group)
        return list(seen)

    seen = []
    if RANK == 0:
        assert estimate(WORLD, "meta") == estimate(GLOO, "meta") and len(seen) == 7
        with FakeTensorMode():
            assert estimate(WORLD, "cpu") == estimate(GLOO, "cpu") and len(seen) == 7
            dist.barrier()
    like_gloo(after(dist.all_reduce, sample(3)))


def check_profiler():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(sample(3, 4))
        dist.all_gather_single(torch.zeros(2 * SIZE), sample(2))
        receiving = dist.irecv(first := torch.zeros(1), PREVIOUS)
        torch.relu(torch.zeros(1))
        dist.barrier()
        dist.send(sample(1), NEXT)
        receiving.wait()
        outlasting = dist.irecv(second := torch.zeros(5), PREVIOUS)
    dist.barrier()
    dist.send(sample(5), NEXT)
    outlasting.wait()
    same([first, second], [sample(1, rank=PREVIOUS), sample(5, rank=PREVIOUS)])
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    ours = [event for event in events if event.name.startswith("aiocomm:")]
    assert [(event.name.removeprefix("aiocomm:"), event.input_shapes) for event in ours] == [
        ("all_reduce", [[3, 4]]),
        ("all_gather", [[2]]),
        ("recv", [[1]]),
        ("barrier", []),
        ("send", [[1]]),
        ("recv", [[5]]),
    ]
    compute = next(event for event in events if event.name == "aten::relu").time_range
    assert ours[1].time_range.end < ours[2].time_range.start < compute.start < ours[2].time_range.end


def check_sequence_numbers():
    def steps(group):
        first = group._get_sequence_number_for_group()
        dist.all_reduce(sample(2), group=group)
        dist.barrier(group)
        return group._get_sequence_number_for_group() - first

    like_gloo(steps)


def check_messages():
    first, second, anyones = torch.zeros(3, 2), torch.zeros(5, 2).t(), torch.zeros(1)
    operations = [
        dist.P2POp(dist.irecv, first, PREVIOUS, tag=1),
        dist.P2POp(dist.irecv, second, PREVIOUS, tag=2),
        dist.P2POp(dist.isend, sample(2, 5), NEXT, tag=2),
        dist.P2POp(dist.isend, sample(3, 2), NEXT, tag=1),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    same([first, second], [sample(3, 2, rank=PREVIOUS), sample(2, 5, rank=PREVIOUS)])
    sending = dist.isend(torch.tensor(RANK + 0.5), NEXT)
    assert dist.recv(anyones) == PREVIOUS and anyones.item() == PREVIOUS + 0.5
    sending.wait()


def check_objects():
    own, everyones = {"rank": RANK}, [{"rank": rank} for rank in range(SIZE)]
    dist.all_gather_object(gathered := [None] * SIZE, own)
    assert gathered == everyones
    dist.gather_object(own, (gathered := [None] * SIZE) if RANK == 1 else None, 1)
    assert RANK != 1 or gathered == everyones
    dist.broadcast_object_list(items := [own, "x" * RANK], 2)
    assert items == [everyones[2], "xx"]
    dist.scatter_object_list(items := [None], everyones, 0)
    assert items == [own]
    if RANK == 0:
        dist.send_object_list([own], 1)
    elif RANK == 1:
        assert dist.recv_object_list(items := [None], 0) == 0 and items == everyones[:1]


def check_functional_collectives():
    tensor = sample(2 * SIZE, 3)
    like_gloo(lambda group: functional.all_reduce(tensor, "max", group) + 0)
    like_gloo(lambda group: functional.broadcast(tensor, 1, group) + 0)
    like_gloo(lambda group: functional.all_gather_tensor(tensor, 0, group) + 0)
    like_gloo(lambda group: functional.reduce_scatter_tensor(tensor, "sum", 0, group) + 0)
    like_gloo(lambda group: functional.all_to_all_single(tensor, None, None, group) + 0)
    like_gloo(
        lambda group: [x + 0 for x in functional.all_reduce_coalesced([tensor, tensor[0]], "sum", group)]
    )
    gathered = torch.zeros(2 * SIZE * SIZE, 3)
    operators = torch.ops._c10d_functional

    def gather_into(group):
        out = operators.all_gather_into_tensor_out(tensor, SIZE, group.group_name, out=gathered.clone())
        return operators.wait_tensor(out)

    def pass_on(group):
        batch = ["irecv", "isend"], [PREVIOUS, NEXT], [3, 3], [torch.zeros_like(tensor), tensor]
        return [each + 0 for each in functional.batch_p2p_ops_inplace(*batch, group)]

    like_gloo(gather_into)
    if hasattr(operators, "batch_p2p_ops"):
        like_gloo(pass_on)
    dist.all_reduce(unwaited := functional.all_reduce(tensor, "sum", WORLD))
    same(unwaited + 0, SIZE * after(dist.all_reduce, tensor)(GLOO))


def check_coalescing_manager():
    for device in (None, torch.device("cpu")):
        tensors = [sample(3), sample(4, salt=1)]
        with dist._coalescing_manager(device=device):
            for tensor in tensors:
                dist.all_reduce(tensor)
        same(tensors, after(dist.all_reduce_coalesced, [sample(3), sample(4, salt=1)])(GLOO))


def check_works_and_futures():
    expected = after(dist.all_reduce, sample(9))(GLOO)

    def reduce_again(future):
        """Blocks on another collective's future, as the PowerSGD hook does."""
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    same(dist.all_reduce(sample(9), async_op=True).get_future().then(reduce_again).wait(), SIZE * expected)
    work = WORLD.allreduce(sample(9), ReduceOp.SUM)
    assert work.get_future_result().wait() == 0
    assert work.wait() and work.is_completed() and work.is_success() and work.exception() is None
    same(work.result(), [expected])
    same(WORLD.broadcast(sample(9), 2).result(), [sample(9, rank=2)])


def check_subgroups():
    ends = dist.new_group([0, SIZE - 1])
    if RANK in (0, SIZE - 1):
        assert ends.group.timeout == 60
        same(after(dist.all_reduce, sample(4))(ends), sample(4, rank=0) + sample(4, rank=SIZE - 1))
        same(after(dist.broadcast, sample(4), SIZE - 1)(ends), sample(4, rank=SIZE - 1))
        dist.destroy_process_group(ends)
    alone, _ = dist.new_subgroups(1)
    same(after(dist.all_reduce, sample(4), ReduceOp.AVG)(alone), sample(4))


def check_bad_arguments_leave_the_group_healthy():
    with pytest.raises(TypeError, match="no average"):
        dist.all_reduce(sample(3, dtype=torch.bool), ReduceOp.AVG)
    with pytest.raises(ValueError, match=f"must have {3 * SIZE}"):
        dist.all_gather_single(torch.zeros(4), sample(3))
    with pytest.raises(ValueError, match="one for each"):
        dist.all_gather([torch.zeros(3)], sample(3))
    with pytest.raises(ValueError, match="does not divide"):
        dist.all_to_all_single(torch.zeros(1, SIZE), sample(1, SIZE))
    with pytest.raises(ValueError, match="rank 0 sent 1 elements"):
        dist.all_to_all_single(torch.zeros(2 * SIZE), sample(SIZE), [2] * SIZE, [1] * SIZE)
    with pytest.raises(TypeError, match="to_dense"):
        dist.broadcast(sample(3).to_sparse(), 0)
    like_gloo(after(dist.all_reduce, sample(3)))


def check_store():
    store = dist.distributed_c10d._get_default_store()
    if RANK == 0:
        store.multi_set(["a", "b"], ["1", "2"])
        store.append("a", "0")
        assert store.add("a", 5) == 15 and store.compare_set("b", "2", "3") == b"3"
        assert store.num_keys() >= 2
        assert store.delete_key("a") and not store.check(["a"])
        with pytest.raises(dist.DistStoreError):
            store.wait(["a"], datetime.timedelta(milliseconds=10))
        store.set("done", "yes")
    assert store.multi_get(["done", "b"]) == [b"yes", b"3"]


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
dist.destroy_process_group()
print("all values agree")
