"""Jobs under a real Slurm."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.clusters.slurm import cluster
from tests.control.bootstrap.test_launchers import PROGRAM, SURVIVOR

pytestmark = pytest.mark.xdist_group("slurm")

SBATCH = Path(__file__).parents[2] / "docs/examples/clusters/train.sbatch"
TOKEN = {"AIOCOMM_TOKEN": "secret"}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


def results(job):
    """What PROGRAM printed, as (rank, size), once its sums are checked."""
    assert job.returncode == 0, job.out + job.err
    found = [
        (int(rank), int(size), sums)
        for rank, size, sums in re.findall(r"rank (\d+) of (\d+): (\[.*\])", job.out)
    ]
    for _, size, sums in found:
        assert sums == str([sum(range(size)) + index * size for index in range(3)] * 3)
    return sorted((rank, size) for rank, size, _ in found)


def group(size):
    return [(rank, size) for rank in range(size)]


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun_on_two_nodes(slurm, mpi):
    assert results(slurm.run("srun", "-N2", "-n3", f"--mpi={mpi}", "python", PROGRAM, **TOKEN)) == group(3)


def test_one_node_needs_no_token_and_two_do(slurm):
    assert results(slurm.run("srun", "-w", "node2", "-n2", "python", PROGRAM)) == group(2)
    job = slurm.run("srun", "-N2", "--kill-on-bad-exit", "python", PROGRAM)
    assert job.returncode and "AIOCOMM_TOKEN" in job.err


def in_a_terminal(slurm, *command, typed=""):
    terminal = [
        "python",
        "-c",
        "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))",
    ]
    with slurm.start(*terminal, *command, stdin=subprocess.PIPE, **TOKEN) as job:
        job.stdin.write(typed.encode())
        job.wait(60)
        return job.finish()


def test_in_a_shell_under_pty_a_script_is_alone_and_srun_makes_a_group(slurm):
    script = f"{sys.executable} {PROGRAM}"
    # The tasks of the inner srun inherit the variables of the terminal, and run under a shell too.
    typed = f"{script} && srun --overlap -N2 -n2 bash -c 'timeout 60 {script}; true'; exit\n"
    job = in_a_terminal(slurm, "srun", "-N2", "-n4", "--pty", "bash", "--norc", typed=typed)
    assert results(job) == sorted(group(1) + group(2))


def test_launchers_started_from_such_a_shell_do_not_split_into_jobs_of_their_own(slurm):
    launcher = f"{sys.executable} -m aiocomm run {PROGRAM}"
    typed = f"{launcher} && ! srun --overlap {launcher}; exit\n"
    job = in_a_terminal(slurm, "srun", "-N2", "--pty", "bash", "--norc", typed=typed)
    assert results(job) == group(1) and "add --nnodes 2" in job.out


def test_a_script_under_pty_is_every_task(slurm):
    job = in_a_terminal(slurm, "srun", "-N2", "-n2", "--pty", "python", PROGRAM)
    assert results(job) == [(0, 2)]  # Only task 0 has the terminal.


def test_a_launcher_on_each_node(slurm):
    launcher = ["python", "-m", "aiocomm", "run", "-n", 2, "--nnodes", 2, "--master-addr", "node1"]
    assert results(slurm.run("srun", "-N2", *launcher, PROGRAM, **TOKEN)) == group(4)


def test_the_sbatch_script_of_the_manual_lets_survivors_recover(slurm, tmp_path):
    # As at a site whose default is to end a job with its first task.
    site = {"SLURM_KILL_BAD_EXIT": "1", "LINGER": "0.5"}
    job = slurm.run("sbatch", "--parsable", "--output=out", SBATCH, SURVIVOR, cwd=tmp_path, **site)
    assert job.returncode == 0, job.err
    # `sbatch --wait` looks too seldom.
    while not re.search(
        "JobState=(FAILED|COMPLETED)", state := slurm.run("scontrol", "show", "job", job.out.strip()).out
    ):
        time.sleep(0.1)
    output = (tmp_path / "out").read_text()
    assert output.count("3 survivors lost [0] and sum to 6") == 3, output + job.err
    assert "ExitCode=137:0" in state  # Slurm reports the worst of the tasks.


def test_kill_on_bad_exit_ends_the_survivors(slurm):
    job = slurm.run("srun", "-N2", "--kill-on-bad-exit", "python", SURVIVOR, LINGER="600", **TOKEN)
    assert job.returncode and "survivors" not in job.out


def test_a_heterogeneous_job_whose_task_0_is_not_on_the_first_node(slurm):
    first, rest = ["-w", "node2", "-n1", "python", PROGRAM], ["-w", "node1", "-n2", "python", PROGRAM]
    assert results(slurm.run("srun", *first, ":", *rest, **TOKEN)) == group(3)


# Keep this last: Slurm 22.05's controller crashes soon after such a step.
def test_an_arbitrary_distribution_whose_task_0_is_not_on_the_first_node(slurm):
    layout = ["-m", "arbitrary", "-w", "node2,node1,node2", "-n3"]
    assert results(slurm.run("srun", *layout, "python", PROGRAM, **TOKEN)) == group(3)
