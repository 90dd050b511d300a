"""Each test starts a program of many checks, because importing torch takes seconds."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.cuda.machines import real_gpus
from tests.offline import offline

HERE = Path(__file__).parent
AIOCOMM_RUN = ["-m", "aiocomm", "run", "-n"]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--master-addr=127.0.0.1",
    "--master-port=29500",
    "--nproc-per-node",
]

SCENARIOS = [
    "plain_environment",
    "one_store_for_several_jobs",
    "subgroup_of_gloo",
    "absent_rank",
    "death_in_a_collective",
    "death_in_ddp",
    "recovery_with_other_members",
    "recovery_of_a_subgroup",
    "recovery_with_the_same_members",
    "empty_lists_of_keys",
    "distributed_tensors",
    "signal_in_a_wait",
    "late_rank",
    "mismatch",
    "average_meets_sum",
    "mismatch_in_a_library_on_its_own_thread",
    "compiled",
    "failure_that_nobody_waited_for",
    "abort",
    "exit_mode",
]
SAMPLE_OF_TORCHS_SUITE = [
    "test_DistributedDataParallelCPU",
    "test_DistributedDataParallelCPU_grad_is_view",
    "test_all_gather_complex",
    "test_all_gather_object_subgroup",
    "test_isend",
    "test_reduce_product",
    "test_send_recv_any_source",
]


def python(*arguments, confine=offline, check=True, **variables):
    done = subprocess.run(
        confine([sys.executable, *map(str, arguments)]),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=HERE.parent.parent,
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
    )
    assert not (check and done.returncode), done.stdout
    return done.stdout


def test_values_are_gloos_under_aiocomm_run():
    assert python(*AIOCOMM_RUN, 3, HERE / "values.py").count("all values agree") == 3


def test_ddp_and_fsdp2_match_one_process_under_torchrun():
    assert python(*TORCHRUN, 4, HERE / "training.py", "cpu").count("all models agree") == 4


def test_fsdp2_runs_ahead_but_no_pass_ends_unchecked():
    assert python(*AIOCOMM_RUN, 2, HERE / "fsdp_overlap.py").count("no pass ended unchecked") == 2


def test_starting_and_failing():
    assert python("-m", "tests.torch_backend.scenarios", *SCENARIOS).count("passed ") == len(SCENARIOS)


def test_lightning_accelerate_and_the_trainer_give_one_processs_weights():
    assert python("-m", "tests.torch_backend.libraries").count("passed ") == 3


def test_no_import_ports_that_libraries_pick_and_an_early_exit_hook(tmp_path):
    # As installing would record them, which a checkout may not have been since they changed.
    groups = tomllib.loads((HERE.parent.parent / "pyproject.toml").read_text())["project"]["entry-points"]
    (metadata := tmp_path / "aiocomm-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: aiocomm\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "".join(f"[{group}]\naiocomm = {entries['aiocomm']}\n" for group, entries in groups.items())
    )
    path = f"{tmp_path}:{HERE.parent.parent}"
    assert python(*AIOCOMM_RUN, 2, HERE / "ports.py", tmp_path, PYTHONPATH=path).count("all met") == 2


def test_a_sample_of_torchs_suite():
    names = [f"Suite.{name}" for name in SAMPLE_OF_TORCHS_SUITE]
    output = python("-m", "tests.torch_backend.suite", *names, confine=list)
    assert f"Ran {len(names)} tests" in output and "skipped" not in output


def loopback_nccl(command):
    """`aiocomm run` keeps to loopback by itself, and these start no Gloo."""
    return ["env", "NCCL_SOCKET_IFNAME=lo", *command]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--wait-on-stream"]], ids=["host waits", "stream waits"])
def test_ddp_and_fsdp2_match_one_process_on_the_gpu(flags):
    ranks = max(2, real_gpus() // 2 * 2)
    output = python(*AIOCOMM_RUN, ranks, HERE / "training.py", "cuda", *flags, confine=loopback_nccl)
    assert output.count("all models agree") == ranks


@pytest.mark.gpu
def test_streams_and_failure_on_the_gpu():
    output = python(
        *AIOCOMM_RUN, 2, "--on-failure=continue", HERE / "on_gpu.py", confine=loopback_nccl, check=False
    )
    assert "all tensors agree" in output, output
