"""Ways to start and ways to fail, each on new processes. They are forked, so torch is imported once.

The arguments name the scenarios to run.
"""

import datetime
import io
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import aiocomm
import aiocomm.torch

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

    def by_the_wait():
        dist.all_reduce(torch.ones(3), async_op=True).wait(soon)

    soon = datetime.timedelta(seconds=0.3)
    for wait in (by_the_group, by_the_wait):  # noqa: B007
        over = forking.Event()
        run(main, 0, 0)


def mismatch():
    def main(rank, folder):
        join(rank, folder, 3)
        with pytest.raises(aiocomm.MismatchError) as caught:
            dist.all_reduce(torch.ones(5 if rank == 2 else 4))
        assert caught.value.ranks == (2,)

    run(main, 0, 0, 0)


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
