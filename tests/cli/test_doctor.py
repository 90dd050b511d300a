import re
import resource

import _cuda
from aiocomm._cli import main, selftest
from tests.cli.command import AIOCOMM, Launch, environment
from tests.namespaces import hosts


def doctor(host, directory, *options, variables=(), **popen):
    command = host.command([*AIOCOMM, "doctor", *options])
    with Launch(command, env=environment(directory, **dict(variables)), **popen) as job:
        return job.finish()


def test_a_sound_installation_passes(tmp_path):
    with hosts(1) as (host,):
        job = doctor(host, tmp_path, variables={"AIOCOMM_TOKEN": "hush"})
    assert (job.returncode, job.err) == (0, ""), job.out
    for line in ("numpy +2", f"interface eth0 +{host.ip}", "self-test +shared memory", "self-test +TCP"):
        assert re.search(f"^ok +{line}", job.out, re.MULTILINE)
    assert "hush" not in job.out


def test_each_fault_comes_with_its_fix(tmp_path):
    with hosts(1) as (host,):
        host.configure("address flush dev lo")
        job = doctor(
            host,
            tmp_path,
            variables={"AIOCOMM_SOCKET_IFNAME": "ib7", "RANK": "3", "AIOCOMM_BACKEND": "gloo"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)),
        )
    assert job.returncode == 1
    assert "5 of" in job.out.splitlines()[-1]
    for fix in (
        "this host has lo, eth0",
        "set both",
        "raise the hard limit",
        "ip link set lo up",
        "choose from 'auto'",
    ):
        assert fix in job.out


def test_a_failed_self_test_shows_the_ranks_error(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "PATHS", ["TCP", "no such path"])
    monkeypatch.setattr("socket.gethostname", lambda: "127.0.0.1")
    assert main(["doctor"]) == 1
    assert re.search(
        r"ok +self-test +TCP.*\nFAIL +self-test +no such path(?s:.*)KeyError", capsys.readouterr().out
    )


def test_a_gpu_without_its_libraries_is_a_fault(monkeypatch, capsys):
    found = _cuda.Description(
        cupy=None,
        driver="13.0",
        runtime=None,
        nccl=None,
        devices=["H100"],
        problems=[("no CuPy", "install it")],
    )
    monkeypatch.setattr(_cuda, "describe", lambda: found)
    monkeypatch.setattr("socket.gethostname", lambda: "127.0.1.1")
    assert main(["doctor", "--no-self-test"]) == 1
    out = capsys.readouterr().out
    assert re.search(r"ok +GPU 0 +H100", out)
    assert re.search(r"FAIL +GPU +no CuPy\n +fix: install it", out)
    assert re.search(r"note +host name", out)
