"""The manual's Job, run as Kubernetes would run it. Everything about a pod is read from the manifest.

Each pod has a new address, and its command is its process 1. Its /etc/hosts stands in for the cluster's DNS.
"""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.cli.command import Launch
from tests.clusters.machines import booted
from tests.namespaces import hosts

ROOT = Path(__file__).parents[2]
SECRETS = {"train": {"token": "0123456789abcdef"}}  # as the manifest's first lines say to create
TRAIN = """
import asyncio, os, aiocomm

async def main():
    async with aiocomm.init_process_group(timeout=60) as pg:
        shown = None
        while True:
            try:
                pods, done = zip(*await pg.allgather_object((os.environ["HOSTNAME"], os.path.exists("done"))))
                if any(done):
                    return
                if pg.generation != shown:
                    shown = pg.generation
                    print("members:", *sorted(pods), ".")
                await asyncio.sleep(0.02)
                await pg.admit()
            except aiocomm.CommError:
                await pg.recover()

asyncio.run(main())
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, manifest, network, directory):
        super().__init__()
        documents = {each["kind"]: each for each in pytest.importorskip("yaml").safe_load_all(manifest)}
        self._service, self.name, self.job = (
            documents["Service"],
            documents["Job"]["metadata"]["name"],
            documents["Job"]["spec"],
        )
        self._template, self._directory, self._unused = self.job["template"]["spec"], directory, iter(network)
        self._addresses, self._records, self.pods = {}, {}, {}
        assert self.job["completionMode"] == "Indexed" and self.job["parallelism"] == self.job["completions"]

    def start_pod(self, index):
        host, name = next(self._unused), f"{self.name}-{index}"
        (container,) = self._template["containers"]
        variables = {"HOSTNAME": name}
        for each in container["env"]:
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            variables[each["name"]] = SECRETS[secret["name"]][secret["key"]] if secret else each["value"]
        variables["JOB_COMPLETION_INDEX"] = str(index)
        words = [*container["command"], *container.get("args", [])]
        command = [re.sub(r"\$\((\w+)\)", lambda m: variables.get(m[1], m[0]), word) for word in words]
        image = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "TMPDIR": "/run",
        }
        self._addresses[name] = host.ip
        self._write_hosts_files()
        boot = booted(host, name, self._directory / name, command)
        self.pods[index] = self.enter_context(Launch(boot, cwd=self._directory, env=image | variables))

    def update_dns(self):
        """Only a headless Service that selects the pods, and is named as their subdomain, names them."""
        service, subdomain = self._service["spec"], self._template["subdomain"]
        labels = {"batch.kubernetes.io/job-name": self.name, "job-name": self.name}
        assert service["clusterIP"] == "None" and service["selector"].items() <= labels.items()
        assert self._service["metadata"]["name"] == subdomain
        self._records = {f"{name}.{subdomain}": ip for name, ip in self._addresses.items()}
        self._write_hosts_files()

    def _write_hosts_files(self):
        dns = "".join(f"{ip} {name}\n" for name, ip in self._records.items())
        for name, ip in self._addresses.items():
            own = f"{ip} {name}.{self._template['subdomain']}.default.svc.cluster.local {name}\n"
            (self._directory / name).write_text(f"127.0.0.1 localhost\n{own}{dns}")

    def delete_pod(self, index):
        assert self._template["restartPolicy"] == "Never" and self.job["backoffLimit"] >= 2
        self.pods.pop(index).kill()

    def wait_for_members(self):
        """Until every pod has seen a group of two ranks from each of the pods that there are now."""
        names = sorted(f"{self.name}-{index}" for index in [*self.pods] * 2)
        for pod in self.pods.values():
            for _ in range(2):
                pod.line_with(f"members: {' '.join(names)} .")


def test_an_indexed_job_starts_before_its_names_exist_and_outlives_its_pods(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    manifest = (ROOT / "docs/examples/clusters/job.yaml").read_text()
    with hosts(5) as network, Cluster(manifest, network, tmp_path) as cluster:
        for index in reversed(range(cluster.job["completions"])):
            cluster.start_pod(index)
        wait_until_listening(network[2])  # So pod 0 has done without its name, and the others are older.
        cluster.update_dns()
        cluster.wait_for_members()
        for index, host in (2, network[3]), (0, network[4]):
            cluster.delete_pod(index)
            cluster.wait_for_members()
            cluster.start_pod(index)
            if index == 0:
                wait_until_listening(host)  # Its name still gives the old pod's address.
            cluster.update_dns()
            cluster.wait_for_members()
        (tmp_path / "done").touch()
        for pod in cluster.pods.values():
            assert pod.finish().returncode == 0, pod.err


def wait_until_listening(host):
    tables = [Path(f"/proc/{host.pid}/net/{name}") for name in ("tcp", "tcp6")]
    while not any(line.split()[3] == "0A" for table in tables for line in table.read_text().splitlines()):
        time.sleep(0.02)
