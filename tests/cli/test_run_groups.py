"""`aiocomm run` with ranks that form a group: blame, recovery and several hosts."""

import json
import signal
import subprocess
import textwrap

import pytest

from tests.cli.command import script
from tests.namespaces import hosts

TOKEN = {"AIOCOMM_TOKEN": "secret"}


def in_group(body, timeout=60):
    return (
        "import asyncio, numpy as np, aiocomm\n"
        "async def main():\n"
        f"    async with aiocomm.init_process_group(timeout={timeout}) as pg:\n"
        f"{textwrap.indent(textwrap.dedent(body), ' ' * 8)}\n"
        "asyncio.run(main())\n"
    )


def recovering(fault, min_size):
    return in_group(f"""
        if pg.generation == 0:
            try:
                await pg.barrier()
                if rank == 1:
                    os.kill(os.getpid(), signal.{fault})
                await pg.barrier(timeout={0.3 if fault == "SIGSTOP" else 60})
            except aiocomm.CommError:
                await pg.recover(min_size={min_size}, grace={0.3 if fault == "SIGSTOP" else None})
        print("sum", (await pg.allreduce(np.ones(1, int)))[0])
    """)


SLOW_CULPRIT = in_group("""
    victim = os.pidfd_open(await pg.broadcast_object(os.getpid()))
    if rank == 1:
        import atexit, select; atexit.register(select.select, [victim], [], [])
        sys.exit(3)
    await pg.barrier()
""")


def test_the_culprit_gives_the_status_although_its_victims_exit_first(launch):
    job = launch("-n 2 --grace 60", SLOW_CULPRIT).finish()
    assert job.returncode == 3
    assert "AbortedError" in job.err


def test_survivors_learn_how_a_rank_died(launch):
    job = launch(
        "-n 2", in_group("await pg.barrier()\nos.kill(os.getpid(), 11) if rank else await pg.barrier()")
    )
    assert job.finish().returncode == 128 + signal.SIGSEGV
    assert "PeerLostError" in job.err


@pytest.mark.parametrize(("own", "status"), [(9, 9), (0, 1)])
def test_a_rank_that_exits_before_joining_keeps_nobody_waiting(launch, own, status):
    job = launch("-n 2 --on-failure continue", f"if rank: sys.exit({own})\n" + in_group("pass", timeout=600))
    assert job.finish().returncode == status
    assert "PeerLostError" in job.err


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize(("policy", "size"), [("continue", 2), ("respawn", 3)])
def test_a_job_that_recovers_succeeds(launch, fault, policy, size):
    job = launch(f"-n 3 --on-failure {policy} --grace 0", recovering(fault, size)).finish()
    assert job.returncode == 0, job.err
    assert [line[4:] for line in job.out.splitlines()] == [f"sum {size}"] * size


def test_a_replacement_that_comes_too_late_is_no_failure(launch):
    late = "if 'AIOCOMM_JOIN' in os.environ: ready(); os.read(rung, 1)\n"
    body = "rung, bell = os.pipe(); signal.signal(signal.SIGUSR1, lambda *_: os.write(bell, b'!'))\n"
    body += late + recovering("SIGKILL", 1)
    job = launch("-n 2 --on-failure respawn", body)
    replacement = job.ranks(1)[1]
    for other in replacement.parent().children():
        if other != replacement:
            other.wait(30)
    replacement.send_signal(signal.SIGUSR1)
    assert job.finish().returncode == 0, job.err
    assert job.err.count("restarting") == 1


@pytest.fixture
def network():
    with hosts(2) as network:
        yield network


@pytest.fixture
def launch_on_both(launch, network, tmp_path):
    def start(body, *options, **popen):
        script(tmp_path, body)
        options = options or [f"--node-rank {node} --master-addr {network[0].ip}" for node in (0, 1)]
        return [
            launch(f"--nnodes 2 {words}", None, under=host.command(), variables=TOKEN, **popen)
            for host, words in zip(network, options, strict=True)
        ]

    return start


def test_shared_memory_within_a_host_and_tcp_between(launch_on_both, network):
    body = in_group("""
        import json
        def sent():
            rows = (line.split() for line in open("/proc/net/dev"))
            return {row[0]: int(row[9]) for row in rows if row[0] in ("lo:", "eth0:")}
        await pg.barrier()
        before = sent()
        await pg.barrier()
        ramp = np.random.default_rng(0).integers(2**63, size=1 << 20)  # Links cannot compress it.
        assert np.array_equal(await pg.allreduce(ramp + rank), 5 * ramp + 10)
        await pg.barrier()
        traffic = {name: (count - before[name]) / ramp.nbytes for name, count in sent().items()}
        print(json.dumps([pg.rank, os.environ["LOCAL_RANK"], os.environ["GROUP_RANK"], traffic]))
    """)
    endpoint = f"--rdzv_endpoint=[{network[1].ip6}]"  # With no --node-rank, its owner becomes host 0.
    jobs = [job.finish() for job in launch_on_both(body, f"-n 2 {endpoint}", f"-n 3 {endpoint}")]
    assert [job.returncode for job in jobs] == [0, 0], [job.err for job in jobs]
    rows = sorted(json.loads(line[4:]) for job in jobs for line in job.out.splitlines())
    assert [row[:3] for row in rows] == [
        [0, "0", "0"],
        [1, "1", "0"],
        [2, "2", "0"],
        [3, "0", "1"],
        [4, "1", "1"],
    ]
    for *_, traffic in rows:
        # Reducing within the host first, it sends the array once however many ranks it has.
        assert traffic["lo:"] < 0.05 and 0.95 < traffic["eth0:"] < 1.5


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_one_host_ends_the_other(launch_on_both, network, failing):
    options = [f"--node_rank={node} --master_addr={network[0].ip} --grace 0" for node in (0, 1)]
    jobs = launch_on_both(f"sys.exit(7) if rank == {failing} else forever()", *options)
    assert [job.finish().returncode for job in jobs] == [7, 7]
    assert f"on host {failing}, rank {failing} exited with status 7" in jobs[1 - failing].err


def test_the_culprits_host_has_its_status_and_the_other_fails_too(launch_on_both):
    victim, culprit = (job.finish() for job in launch_on_both(SLOW_CULPRIT))
    assert culprit.returncode == 3
    # It is 3 as well unless the culprit takes over a second longer to exit, as it may on a busy machine.
    assert victim.returncode in (3, 1) and "AbortedError" in victim.err


@pytest.mark.parametrize("killed", [0, 1])
def test_killing_one_launcher_ends_the_other(launch_on_both, network, killed):
    options = [f"--node-rank {node} --master-addr {network[0].ip} --grace 0" for node in (0, 1)]
    jobs = launch_on_both("ready(); forever()", *options)
    for job in jobs:
        job.ranks(1)
    jobs[killed].kill()
    assert jobs[1 - killed].finish().returncode == 137
    assert not jobs[1 - killed].survivors()


def test_a_host_that_has_finished_waits_for_the_others_outcome(launch_on_both):
    first, second = launch_on_both(
        "ready(); sys.exit(int(input()) if rank == 0 else 0)", stdin=subprocess.PIPE
    )
    second.line_with("ready")
    assert first.finish(b"5\n").returncode == second.finish().returncode == 5


def test_a_rank_is_respawned_on_another_host(launch_on_both, network):
    options = [f"--node-rank {node} --master-addr {network[0].ip} --on-failure respawn" for node in (0, 1)]
    jobs = [job.finish() for job in launch_on_both(recovering("SIGKILL", 2), *options)]
    assert [(job.returncode, job.out) for job in jobs] == [(0, "[0] sum 2\n"), (0, "[1] sum 2\n")]


def test_the_other_hosts_go_on_when_host_0_is_killed(launch_on_both, network):
    body = in_group("""
        ready()
        try:
            await (asyncio.Future() if rank == 0 else pg.barrier())
        except aiocomm.PeerLostError:
            await pg.recover()
        print("sum", (await pg.allreduce(np.ones(1, int)))[0])
    """)
    common = f"--master-addr {network[0].ip} --on-failure continue"
    first, second = launch_on_both(body, f"--node-rank 0 {common}", f"--node-rank 1 -n 2 {common}")
    first.ranks(1)
    second.ranks(2)
    first.kill()
    assert (second.finish().returncode, second.out.count("sum 2")) == (0, 2), second.err


def test_a_name_that_is_loopback_on_host_0(launch, network, tmp_path):
    script(tmp_path, in_group("print((await pg.allreduce(np.ones(1, int)))[0])"))
    jobs = []
    for node, address in enumerate(["127.0.1.1", network[0].ip]):
        table = tmp_path / f"hosts{node}"
        table.write_text(f"{address} node0\n")
        with_table = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', table]
        options = f"-n 2 --nnodes 2 --node-rank {node} --master-addr node0"
        jobs.append(launch(options, None, under=network[node].command(with_table), variables=TOKEN))
    for job in jobs:
        assert (job.finish().returncode, job.out.split()[1::2]) == (0, ["4", "4"]), job.err


def test_an_open_store_needs_a_token(launch, network):
    options = f"--nnodes 2 --node-rank 0 --master-addr {network[0].ip}"
    job = launch(options, "", under=network[0].command()).finish()
    assert job.returncode == 1
    assert "AIOCOMM_TOKEN" in job.err and job.err.count("\n") == 1


def test_ctrl_c_ends_the_wait_for_other_hosts(launch, network):
    job = launch("--nnodes 2 --node-rank 1", "", under=network[0].command())
    assert b"waiting for all 2 hosts" in job.stderr.readline()
    job.send_signal(signal.SIGINT)
    assert job.finish().returncode == 130
