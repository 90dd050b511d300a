"""Hosts that come and go while a job runs, each with its own `aiocomm run`."""

import os
import re
import signal

import pytest

from tests.cli.command import script
from tests.cli.test_run_groups import TOKEN, in_group
from tests.namespaces import hosts

MEMBER = in_group("""
    shown = None
    while not os.path.exists(sys.argv[1]):
        try:
            if shown != pg.generation:
                shown, size = pg.generation, (await pg.allreduce(np.ones(1, int)))[0]
                print(f"rank {pg.rank} of {size} pid {os.getpid()}")
            await asyncio.sleep(0.01)
            await pg.admit()
        except aiocomm.CommError:
            await pg.recover()
    os._exit(0)
""")


@pytest.fixture
def network():
    with hosts(3) as network:
        yield network


@pytest.fixture
def start(launch, network, tmp_path):
    script(tmp_path, MEMBER)
    return lambda index, options: launch(
        options, None, tmp_path / "stop", under=network[index].command(), variables=TOKEN
    )


def reaches(job, size):
    """Wait for one of the job's ranks to be in a group of `size`. Gives its rank and pid."""
    line = job.line_with(f" of {size} ")
    prefix, rank, pid = map(int, re.fullmatch(r"\[(\d+)\] rank (\d+) of \d+ pid (\d+)\n", line).groups())
    assert prefix == rank
    return rank, pid


def end(tmp_path, *jobs):
    (tmp_path / "stop").touch()
    assert [job.finish().returncode for job in jobs] == [0] * len(jobs), [job.err for job in jobs]


def test_prefixes_follow_the_ranks(launch, tmp_path):
    job = launch("-n 3 --on-failure continue", MEMBER, tmp_path / "stop")
    pids = dict(reaches(job, 3) for _ in range(3))
    os.kill(pids[0], signal.SIGKILL)
    assert dict(reaches(job, 2) for _ in range(2)) == {0: pids[1], 1: pids[2]}
    os.kill(pids[2], signal.SIGKILL)
    assert reaches(job, 1) == (0, pids[1])
    end(tmp_path, job)
    assert re.findall(r"rank (\d) was killed", job.err) == ["0", "1"]


def test_a_job_grows_and_outlives_host_0(start, network, tmp_path):
    command = f"--nnodes 1:3 --master-addr {network[0].ip} --max-restarts 1"
    first = start(0, command)
    reaches(first, 1)
    second = start(1, command)
    assert (reaches(first, 2)[0], reaches(second, 2)[0]) == (0, 1)
    first.kill()
    assert reaches(second, 1)[0] == 0
    third = start(2, command.replace(network[0].ip, network[1].ip))
    reaches(third, 2)
    os.kill(reaches(second, 2)[1], signal.SIGKILL)
    assert reaches(second, 2)[0] == 1  # restarted, and the one that listed the job is gone
    replacement = start(0, command)
    assert reaches(replacement, 3)[0] == 2
    end(tmp_path, second, third, replacement)
    assert "joining the running job" in replacement.err


@pytest.mark.parametrize(("node", "machines"), [(1, (0, 1)), (0, (0, 1)), (0, (0, 0))])
def test_the_same_command_replaces_a_host(start, network, tmp_path, node, machines):
    def command(node):
        options = f"--nnodes 2 --node-rank {node} --master-addr {network[0].ip} --on-failure continue"
        return start(machines[node], options)

    jobs = [command(0), command(1)]
    for job in jobs:
        reaches(job, 2)
    jobs[node].terminate()
    assert jobs[node].finish().returncode == 143
    assert reaches(jobs[1 - node], 1)[0] == 0
    jobs[node] = command(node)
    assert reaches(jobs[node], 2)[0] == 1
    end(tmp_path, *jobs)


def test_a_job_grows_from_a_host_whose_own_name_is_loopback(launch, network, tmp_path):
    script(tmp_path, MEMBER)
    jobs = []
    for index, address in enumerate(["127.0.1.1", network[0].ip]):
        (table := tmp_path / f"hosts{index}").write_text(f"{address} node0\n")
        with_table = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', table]
        under = network[index].command(with_table)
        jobs.append(
            launch("--nnodes 1:2 --master-addr node0", None, tmp_path / "stop", under=under, variables=TOKEN)
        )
        reaches(jobs[-1], index + 1)
    end(tmp_path, *jobs)
