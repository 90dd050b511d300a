"""A real Slurm cluster of two nodes, node1 and node2, in namespaces.

It uses Debian's packages: installed, or unpacked into the folder that SLURM_ROOT names, as .ci/run does.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.cli.command import Launch, environment
from tests.clusters.machines import booted
from tests.namespaces import hosts

ROOT = Path(os.environ.get("SLURM_ROOT", "/"))
NODES = ["node1", "node2"]

_SETTINGS = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
PluginDir={plugins}
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
ReturnToService=2
NodeName=node[1-2] CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""
# The shell is process 1, so the node goes down when the test's end of its input closes.
_DAEMONS = """
mkdir /run/munge /run/state /run/spool
munged --force --key-file="$1" --log-file=/run/munge/log --seed-file=/run/munge/seed
if [ "$(hostname)" = node1 ]; then "$2" -D -c & fi
"$3" -D -d "$4" &
echo up
read _
"""


def _daemon(name):
    found = [*ROOT.glob(f"usr/sbin/{name}-wlm"), *ROOT.glob(f"usr/sbin/{name}")]
    return found[0] if found else pytest.skip(f"needs Slurm's {name}: see tests/clusters/slurm.py")


class Slurm:
    def __init__(self, directory, variables, login_pid):
        self.directory, self._variables, self._login_pid = directory, variables, login_pid

    def start(self, *command, cwd=None, stdin=subprocess.DEVNULL, **variables):
        """`command` on node1, as a user would type it there."""
        enter = ["nsenter", f"--target={self._login_pid}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        return Launch(
            [*enter, f"--wd={cwd or self.directory}", *command], stdin=stdin, env=self._variables | variables
        )

    def run(self, *command, **options):
        with self.start(*command, **options) as job:
            return job.finish()


@contextlib.contextmanager
def cluster(directory):
    daemons = [_daemon(name) for name in ("slurmctld", "slurmd", "slurmstepd")]
    (plugins,) = ROOT.glob("usr/lib/*/slurm-wlm")
    (directory / "slurm.conf").write_text(_SETTINGS.format(plugins=plugins))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "key").write_bytes(os.urandom(64))
    programs = [Path(sys.executable).parent, ROOT / "usr/bin", ROOT / "usr/sbin", os.environ["PATH"]]
    variables = environment(
        directory,
        SLURM_CONF=str(directory / "slurm.conf"),
        PATH=os.pathsep.join(map(str, programs)),
        LD_LIBRARY_PATH=f"{plugins}:{plugins.parent}",
    )
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(hosts(len(NODES)))
        names = "".join(f"{host.ip} {name}\n" for host, name in zip(network, NODES, strict=True))
        (directory / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        log, machines = stack.enter_context(open(directory / "log", "w")), []
        for host, name in zip(network, NODES, strict=True):
            boot = booted(
                host, name, directory / "hosts", ["sh", "-c", _DAEMONS, "sh", directory / "key", *daemons]
            )
            machines.append(
                stack.enter_context(Launch(boot, stdin=subprocess.PIPE, stderr=log, env=variables))
            )
            assert machines[-1].stdout.readline(), (directory / "log").read_text()
        slurm = Slurm(directory, variables, psutil.Process(machines[0].pid).children()[0].pid)
        give_up = time.monotonic() + 60
        while slurm.run("sinfo", "--noheader", "--Node", "--format=%T").out.split() != ["idle"] * len(NODES):
            assert time.monotonic() < give_up, (directory / "log").read_text()
            time.sleep(0.1)
        yield slurm
