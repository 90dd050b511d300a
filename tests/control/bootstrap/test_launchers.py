"""The same program under each launcher."""

import contextlib
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cli.command import AIOCOMM, Launch, environment
from tests.namespaces import INTERFACE, hosts
from tests.offline import offline

PROGRAM = Path(__file__).with_name("program.py")
SURVIVOR = Path(__file__).with_name("survivor.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]


def run_all(directory, *launches):
    """Run each (command, variables) at once, and check that every rank had the right sums."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Launch(c, env=environment(directory, **v))) for c, v in launches]
        for job in jobs:
            assert job.finish().returncode == 0, job.err
    results = sorted(re.findall(r"rank \d+ of .*", "".join(job.out for job in jobs)))
    size = len(results)
    sums = [sum(range(size)) + index * size for index in range(3)]
    assert results == [f"rank {rank} of {size}: {sums * 3}" for rank in range(size)]
    return size


def program(name):
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return found or pytest.skip(f"needs the program {name}")


def test_no_launcher(tmp_path):
    assert run_all(tmp_path, ([sys.executable, PROGRAM], {})) == 1


def test_aiocomm_run(tmp_path):
    assert run_all(tmp_path, ([*AIOCOMM, "run", "-n", 3, PROGRAM], {})) == 3


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["--master-addr=127.0.0.1", "--master-port=29500"], {}),
        (["--standalone", "--local-addr=127.0.0.1"], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}),
    ],
    ids=["the agent's store", "rank 0's store"],
)
def test_torchrun_across_a_restart(tmp_path, options, variables):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")
    command = offline([*TORCHRUN, *options, "--max-restarts=1", PROGRAM, "--crash-once"])
    assert run_all(tmp_path, (command, variables)) == 2


def test_with_no_token_torchruns_ranks_on_one_host_listen_on_loopback(tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "listening.py"
    script.write_text(
        "import aiocomm.blocking, psutil\n"
        "with aiocomm.blocking.init_process_group():\n"
        "    print({c.laddr.ip for c in psutil.Process().net_connections() if c.status == 'LISTEN'})\n"
    )
    with hosts(1) as (host,):
        command = host.command([*TORCHRUN, f"--master-addr={host.ip}", "--master-port=29500", script])
        with Launch(command, env=environment(tmp_path)) as job:
            assert job.finish().out.count("{'127.0.0.1'}") == 2, job.out + job.err


def test_mpich(tmp_path):
    mpiexec = [program("mpiexec.hydra"), "-n", 3]
    assert run_all(tmp_path, (offline([*mpiexec, sys.executable, PROGRAM]), {})) == 3


CONNECTS_ONCE = f"""
import os, runpy, sys
ports = []
sys.addaudithook(lambda event, args: event == "socket.connect" and ports.append(args[1][1]))
runpy.run_path({str(PROGRAM)!r})
assert ports.count(int(os.environ["PMI_PORT"].rpartition(":")[2])) == 1
"""


@pytest.mark.parametrize(
    ("size", "variables"), [(3, {}), (1, {}), (2, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "23456"})]
)
def test_mpichs_port_gets_one_connection_from_each_rank(tmp_path, size, variables):
    """Now and then a second one hangs mpiexec, or crashes it."""
    mpiexec = [program("mpiexec.hydra"), "-pmi-port", "-n", size]
    assert run_all(tmp_path, (offline([*mpiexec, sys.executable, "-c", CONNECTS_ONCE]), variables)) == size


@pytest.mark.parametrize(
    ("launcher", "each"), [([sys.executable], 1), ([*AIOCOMM, "run"], 2)], ids=["python", "aiocomm run"]
)
def test_kubeflow(tmp_path, launcher, each):
    with hosts(2) as network:
        job = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": str(each), "AIOCOMM_TOKEN": "secret"}
        job |= {"PET_MASTER_ADDR": network[0].ip, "PET_MASTER_PORT": "23456"}
        pods = [
            (pod.command([*launcher, PROGRAM]), {**job, "PET_NODE_RANK": str(index)})
            for index, pod in enumerate(network)
        ]
        assert run_all(tmp_path, *pods) == 2 * each


def test_options_come_before_kubeflows_variables(tmp_path):
    job = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "many"}
    assert run_all(tmp_path, ([*AIOCOMM, "run", "--standalone", "-n", 2, PROGRAM], job)) == 2


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PET_NPROC_PER_NODE": "many"}, "PET_NPROC_PER_NODE: 'many'"),
        ({"SLURM_STEP_NUM_NODES": "2"}, "add --nnodes 2"),
    ],
)
def test_aiocomm_run_refuses_to_start_a_part_of_a_job_alone(tmp_path, variables, message):
    with Launch([*AIOCOMM, "run", PROGRAM], env=environment(tmp_path, **variables)) as job:
        assert message in job.finish().err
        assert job.returncode == 2


def test_mpich_carries_the_address_and_a_token_between_hosts(tmp_path):
    with hosts(2) as network:
        first, second = (host.command([sys.executable, PROGRAM]) for host in network)
        # mpiexec takes these for two hosts, and each rank then moves to a network of its own.
        mpiexec = [program("mpiexec.hydra"), "-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2"]
        command = network[0].command([*mpiexec, "-n", 1, *first, ":", "-n", 1, *second])
        assert run_all(tmp_path, (command, {"AIOCOMM_SOCKET_IFNAME": INTERFACE})) == 2


def test_mpich_beside_mpi4py(tmp_path):
    if importlib.util.find_spec("mpi4py") is None:
        pytest.skip("needs mpi4py")
    both = f"from mpi4py import MPI; import runpy; runpy.run_path({str(PROGRAM)!r}); MPI.COMM_WORLD.Barrier()"
    assert (
        run_all(tmp_path, (offline([program("mpiexec.hydra"), "-n", 2, sys.executable, "-c", both]), {})) == 2
    )


def test_open_mpi(tmp_path):
    mpirun = [program("mpirun.openmpi"), "--allow-run-as-root", "--oversubscribe", "-n", 3]
    assert run_all(tmp_path, (offline([*mpirun, sys.executable, PROGRAM]), {})) == 3


@pytest.mark.parametrize("name", ["mpirun.openmpi", "mpiexec.hydra"])
def test_an_mpi_launcher_can_be_made_to_spare_the_survivors(tmp_path, name):
    if name == "mpiexec.hydra":
        words = ["-n", 3, "sh", "-c", '"$@"; true', "sh"]
    else:
        before_5 = re.search(r"\) [1-4]\.", subprocess.check_output([program(name), "--version"], text=True))
        flag = ["--enable-recovery"] if before_5 else ["--runtime-options", "recoverable"]
        words = ["--allow-run-as-root", "--oversubscribe", *flag, "-n", 3]
    command = offline([program(name), *words, sys.executable, SURVIVOR])
    with Launch(command, env=environment(tmp_path, LINGER="1.5")) as job:
        assert job.finish().out.count("2 survivors lost [0] and sum to 3") == 2, job.out + job.err


def test_an_inherited_pmi_variable_without_its_socket_is_explained(tmp_path):
    variables = environment(tmp_path, PMI_RANK="0", PMI_SIZE="2", PMI_FD="0", MPI_LOCALNRANKS="2")
    with Launch([sys.executable, PROGRAM], env=variables) as job:
        assert re.search("RendezvousError: .*PMI_FD is 0.*MASTER_ADDR", job.finish().err)
