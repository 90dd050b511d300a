"""Ways to start and ways to fail, each on new processes. They are forked, so torch is imported once.

The arguments name the scenarios to run.
"""

import concurrent.futures
import contextlib
import datetime
import io
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import aiocomm
import aiocomm.torch
from tests.signals import Alarm, Interruption, in_modules

forking = multiprocessing.get_context("fork")


def run(function, *statuses):
    """Run `function(rank, folder)` on as many ranks as there are exit statuses to expect."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [forking.Process(target=function, args=(rank, folder)) for rank in range(len(statuses))]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(40)
            process.kill()
        assert [process.exitcode for process in ranks] == list(statuses), function


def join(rank, folder, size=2, seconds=30, **options):
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(
        "aiocomm", f"file://{folder}/store", rank=rank, world_size=size, timeout=timeout, **options
    )


def add_up(group=None):
    size = dist.get_world_size(group)
    dist.all_reduce(tensor := torch.arange(3) + dist.get_rank(group), group=group)
    assert tensor.tolist() == [size * i + sum(range(size)) for i in range(3)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def plain_environment():
    port = free_port()

    def main(rank, _):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["AIOCOMM_TOKEN"] = "torch's store knows nothing of this"
        dist.init_process_group("aiocomm")
        assert (dist.get_backend(), dist.group.WORLD.group.name) == ("aiocomm", "torch")
        add_up()
        dist.destroy_process_group()

    run(main, 0, 0)


def one_store_for_several_jobs():
    port = free_port()

    def main(process, _):
        job, rank = divmod(process, 2)
        root = dist.TCPStore("127.0.0.1", port, 4, process == 0)
        for _ in range(2):
            dist.init_process_group(
                "aiocomm", store=dist.PrefixStore(f"job{job}", root), rank=rank, world_size=2
            )
            dist.all_reduce(tensor := torch.tensor(2**process))
            assert tensor.item() == (3, 12)[job]
            dist.destroy_process_group()
        root.set(f"done{process}", "")
        if process == 0:
            root.wait([f"done{other}" for other in range(4)])

    run(main, 0, 0, 0, 0)


def subgroup_of_gloo():
    def main(rank, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        add_up(dist.new_group(backend="aiocomm", pg_options=aiocomm.torch.Options(backend="tcp")))
        dist.destroy_process_group()

    run(main, 0, 0)


def absent_rank():
    def main(rank, folder):
        with pytest.raises(aiocomm.CommTimeoutError) as caught:
            join(rank, folder, seconds=0.5)
        assert caught.value.ranks == (1,)

    run(main, 0)


def death_in_a_collective():
    def main(rank, folder):
        join(rank, folder, 3)
        survivors = dist.new_group([0, 2])
        add_up()
        if rank == 1:
            die()
        work = dist.all_reduce(torch.ones(3), async_op=True)
        with pytest.raises(RuntimeError, match="rank 1"):
            work.get_future().wait()
        assert work.get_future_result().wait() == 2 and not work.is_success()
        for call in (work.wait, add_up, dist.barrier, lambda: dist.all_gather_object([None] * 3, rank)):
            with pytest.raises(aiocomm.PeerLostError) as caught:
                call()
            assert caught.value.ranks == (1,) and isinstance(caught.value, dist.DistBackendError)
        assert pickle.loads(pickle.dumps(caught.value)).report.culprits == (1,)
        with pytest.raises(RuntimeError, match="rank 1"):
            functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD).wait()
        add_up(survivors)
        dist.destroy_process_group()

    run(main, 0, -signal.SIGKILL, 0)


def death_in_ddp():
    def main(rank, folder):
        join(rank, folder)
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError, match=r"PeerLostError.*rank 1"):
            loss.backward()

    run(main, 0, -signal.SIGKILL)


def gradient(model):
    model.zero_grad()
    model(torch.ones(1)).sum().backward()
    return model.module.weight.grad.item()


def lose_rank_1_and_recover(rank, group):
    if rank == 1:
        die()
    with pytest.raises(aiocomm.PeerLostError):
        dist.barrier(group)
    assert group.group.recover().result().lost == (1,)


def recovery_with_other_members():
    def main(rank, folder):
        join(rank, folder, 3)
        world, survivors = dist.group.WORLD, dist.new_group([0, 2])
        model = DistributedDataParallel(layer := torch.nn.Linear(1, 1, bias=False))
        assert [gradient(model) for _ in range(3)] == [1, 1, 1]
        lose_rank_1_and_recover(rank, world)
        for _ in range(2):  # the second recovery changes nobody, and must not make it right again
            for call in (
                add_up,
                lambda: dist.broadcast(torch.ones(1), 0),
                lambda: dist.send(torch.ones(1), 1),
                lambda: functional.all_reduce(torch.ones(3), "avg", world).wait(),
            ):
                with pytest.raises(
                    RuntimeError, match=f"rank {rank} of 3, and it is now rank {rank // 2} of 2"
                ):
                    call()
            add_up(survivors)
            assert world.group.allreduce(torch.ones(1)).result().item() == 2
            add_up(survivors)
            world.group.recover().result()
        with pytest.raises(RuntimeError, match="have changed"):
            gradient(model)
        del model
        dist.destroy_process_group()
        os.makedirs(f"{folder}/again", exist_ok=True)
        join(world.group.rank, f"{folder}/again", world.group.world_size)
        assert gradient(DistributedDataParallel(layer)) == 1
        dist.destroy_process_group()

    run(main, 0, -signal.SIGKILL, 0)


def recovery_of_a_subgroup():
    def main(rank, folder):
        join(rank, folder, 3)
        subgroup = dist.new_group([0, 1, 2])
        add_up(subgroup)
        lose_rank_1_and_recover(rank, subgroup)
        with pytest.raises(aiocomm.AbortedError, match="have changed"):
            add_up(subgroup)
        dist.destroy_process_group()

    run(main, 0, -signal.SIGKILL, 0)


def recovery_with_the_same_members():
    def main(rank, folder):
        join(rank, folder)
        with pytest.raises(aiocomm.MismatchError):
            dist.all_reduce(torch.ones(rank + 1))
        dist.group.WORLD.group.recover().result()
        add_up()
        dist.destroy_process_group()

    run(main, 0, 0)


def empty_lists_of_keys():
    def main(rank, folder):
        join(rank, folder, 1)
        store = dist.group.WORLD.group.store
        assert store.check([]).result() is True
        assert store.wait([]).result() is None and store.multi_get([]).result() == []
        dist.destroy_process_group()

    run(main, 0)


def distributed_tensors():
    class Derived(DTensor):
        pass

    def main(rank, folder):
        join(rank, folder)
        pg, whole, mesh = dist.group.WORLD.group, torch.arange(8.0), init_device_mesh("cpu", (2,))
        spread = distribute_tensor(whole, mesh, [Shard(0)])
        derived = Derived(spread.to_local(), spread._spec, requires_grad=False)
        sharded = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
        unfinished = functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD)
        layer = torch.nn.Linear(1, 1)
        layer.weight = torch.nn.Parameter(spread)
        for thing, remedy in [
            (spread, "full_tensor"),
            (derived, "full_tensor"),
            ({"state": [1, (spread,)]}, "full_tensor"),
            (types.SimpleNamespace(step=1, layer=layer), "full_tensor"),
            (sharded, "gather"),
            ([range(2), sharded], "gather"),
            (unfinished, "wait"),
        ]:
            for allow_pickle in (True, not isinstance(thing, (torch.Tensor, dict))):
                with pytest.raises(TypeError, match=rf"x\.{remedy}\(\)"):
                    pg.allgather_object(thing, allow_pickle=allow_pickle)
        with pytest.raises(TypeError, match="full_tensor"):
            pg.broadcast({"weight": spread})
        assert unfinished.wait().tolist() == [2, 2, 2]
        assert pg.broadcast_object(spread.full_tensor(), allow_pickle=True).result().equal(whole)
        dist.destroy_process_group()

    run(main, 0, 0)


def signal_in_a_wait():
    def main(rank, folder):
        join(rank, folder, seconds=10)
        for timeout in (None, datetime.timedelta(seconds=10)):
            for skip in itertools.count():
                outputs = [torch.zeros(1), torch.zeros(1)]
                work = dist.all_gather(outputs, torch.tensor([rank + skip + 1.0]), async_op=True)
                interruption = Interruption(skip, in_modules("aiocomm", "concurrent", "threading"))
                with contextlib.suppress(Alarm), interruption.armed():
                    work.wait(timeout)
                work.wait()
                assert torch.cat(outputs).tolist() == [skip + 1, skip + 2], interruption.fired
                dist.all_reduce(fired := torch.tensor(bool(interruption.fired)))
                if not fired:
                    break
            assert skip > 5
        dist.destroy_process_group()

    run(main, 0, 0)


def late_rank():
    def main(rank, folder):
        join(rank, folder)
        if rank == 1:
            assert over.wait(30)
            return
        with pytest.raises(aiocomm.CommTimeoutError) as caught:
            wait()
        over.set()
        assert caught.value.ranks == (1,)
        assert "issued at scenarios.py" in str(caught.value) and "thread is at scenarios.py" in str(
            caught.value
        )

    def by_the_group():
        dist.group.WORLD.set_timeout(soon)
        add_up()

    def by_torchs_setter():
        _set_pg_timeout(soon)
        add_up()

    def by_the_wait():
        dist.all_reduce(torch.ones(3), async_op=True).wait(soon)

    soon = datetime.timedelta(seconds=0.3)
    for wait in (by_the_group, by_torchs_setter, by_the_wait):  # noqa: B007
        over = forking.Event()
        run(main, 0, 0)


def mismatch_in_a_library_on_its_own_thread():
    def main(rank, folder):
        join(rank, folder)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            hook = pool.submit(default_hooks._allreduce_fut, dist.group.WORLD, torch.ones(rank + 1))
        with pytest.raises(RuntimeError, match=r"sum\) at default_hooks\.py:\d+"):
            hook.result().wait()

    run(main, 0, 0)


def mismatch():
    def main(rank, folder):
        join(rank, folder, 3)
        with pytest.raises(aiocomm.MismatchError) as caught:
            dist.all_reduce(torch.ones(5 if rank == 2 else 4))
        assert caught.value.ranks == (2,)

    run(main, 0, 0, 0)


def average_meets_sum():
    def main(rank, folder):
        join(rank, folder)
        with pytest.raises(aiocomm.MismatchError):
            dist.all_reduce(torch.arange(4), dist.ReduceOp.AVG if rank else dist.ReduceOp.SUM)

    run(main, 0, 0)


def compiled():
    def main(rank, folder):
        join(rank, folder)
        for wrap in (
            lambda layer: torch.compile(DistributedDataParallel(layer), backend="eager"),
            lambda layer: DistributedDataParallel(torch.compile(layer, backend="eager")),
        ):
            model = wrap(layer := torch.nn.Linear(1, 1, bias=False))
            for step in range(3):
                model.zero_grad()
                model(torch.tensor([step + 2.0 * rank])).sum().backward()
                assert layer.weight.grad.item() == step + 1

        @torch.compile(backend="eager")
        def with_collectives(x):
            dist.all_reduce(y := x * 2)
            dist.all_reduce(z := y + 1, async_op=True).wait()
            dist.barrier()
            return z + 1

        assert [with_collectives(torch.tensor(step + rank)).item() for step in range(2)] == [7, 15]
        dist.destroy_process_group()

    run(main, 0, 0)


def failure_that_nobody_waited_for():
    def main(rank, folder):
        join(rank, folder)
        dist.all_gather([torch.ones(rank + 1)] * 2, torch.ones(rank + 1), async_op=True)
        logging.getLogger("aiocomm").addHandler(logging.StreamHandler(log := io.StringIO()))
        dist.destroy_process_group()
        assert "MismatchError" in log.getvalue() and not dist.is_initialized()

    run(main, 0, 0)


def abort():
    def main(rank, folder):
        join(rank, folder)
        if rank == 1:
            return dist.distributed_c10d._abort_process_group()
        with pytest.raises(aiocomm.AbortedError):
            add_up()

    run(main, 0, 0)


def exit_mode():
    def main(rank, folder):
        join(rank, folder, pg_options=aiocomm.torch.Options(error_mode="exit"))
        if rank == 1:
            die()
        signal.pause()

    run(main, 1, -signal.SIGKILL)


if __name__ == "__main__":
    import torch._dynamo  # DDP imports it, which would take each rank seconds

    for name in sys.argv[1:]:
        globals()[name]()
        print("passed", name, flush=True)
