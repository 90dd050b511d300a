import os
import subprocess
import sys

import pytest

from aiocomm._control.view import GroupView, PeerInfo
from aiocomm._runtime import cpus
from aiocomm._runtime.cpus import CpuQuota


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture(autouse=True)
def node_of_64(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


TOP = "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        (None, {}, 64),
        ("0::/", {f"{TOP}/cpu.max": "max 100000"}, 64),
        ("0::/", {f"{TOP}/cpu.max": "250000 100000"}, 2),
        ("0::/", {f"{TOP}/cpu.max": "5000 50000"}, 1),
        ("0::/", {f"{TOP}/cpu.max": "9900000 100000"}, 64),
        ("0::/pod/box", {f"{TOP}/pod/cpu.max": "300000 100000", f"{TOP}/pod/box/cpu.max": "max 100000"}, 3),
        ("0::/pod/box", {f"{TOP}/pod/cpu.max": "8 1", f"{TOP}/pod/box/cpu.max": "5 1"}, 5),
        ("0::/as/the/host/sees/it", {f"{TOP}/cpu.max": "400000 100000"}, 4),
        ("3:cpuset:/\n2:cpu:/", v1(f"{TOP}/cpu", -1), 64),
        ("2:cpu,cpuacct:/a/b", v1(f"{TOP}/cpu,cpuacct/a", 600000) | v1(f"{TOP}/cpu,cpuacct/a/b", -1), 6),
        (
            "2:cpu:/docker/id/inner",
            v1("odd/inner", 700000) | {"proc/self/mountinfo": "1 1 0:9 /docker/id /odd rw - cgroup x rw,cpu"},
            7,
        ),
    ],
)
def test_the_tightest_quota_counts(cgroup, files, cores, tmp_path):
    for name, text in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpus.usable_cores(tmp_path) == cores


def cores_for(chains):
    peers = tuple(PeerInfo("", "host", "", "", 0, "", cpus.affinity(), tuple(chain)) for chain in chains)
    return GroupView("", 0, 0, peers).cores_on_host()


def test_ranks_share_the_quotas_that_they_have_in_common():
    pod, first, second = CpuQuota(3, "pod"), CpuQuota(2, "first"), CpuQuota(2, "second")
    assert cores_for([[first], [first]]) == 2
    assert cores_for([[first], [second]]) == 4
    assert cores_for([[pod, first], [pod, second]]) == 3
    assert cores_for([[first], []]) == 64


def test_slurm_tasks_add_up_to_the_nodes_allocation(monkeypatch, tmp_path):
    def task(number):
        monkeypatch.setenv("SLURM_PROCID", str(number))
        return cpus.quotas(tmp_path)

    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert (cores_for(map(task, [0, 0, 0])), cores_for(map(task, [0, 1, 2]))) == (2, 6)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    assert (cpus.usable_cores(tmp_path), cores_for(map(task, [0, 0, 0]))) == (2, 8)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK")
    assert cpus.usable_cores(tmp_path) == 8


@pytest.mark.parametrize(("count", "threads"), [("cpu", [1, 1, 1]), ("1", [3])])
def test_the_launcher_fits_the_allocation(count, threads):
    script = (
        "import os, sys, aiocomm._cli as cli, aiocomm._runtime.cpus as cpus;"
        "os.sched_getaffinity, cpus._cgroup_quotas = lambda _: set(range(64)), lambda _: [];"
        "sys.exit(cli.main())"
    )
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    output = subprocess.check_output(
        [sys.executable, "-c", script, "run", "-n", count, "--no-python", "printenv", "OMP_NUM_THREADS"],
        env=variables | {"SLURM_CPUS_PER_TASK": "3"},
        text=True,
    )
    assert [int(line.split()[-1]) for line in output.splitlines()] == threads
