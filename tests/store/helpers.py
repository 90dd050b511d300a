import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.offline import offline
from tests.store.etcd_cluster import Cluster

SERVER = """
import asyncio, resource, sys
from aiocomm._store import TCPStore

async def main():
    if limit := int(sys.argv[1]):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    async with await TCPStore.serve(token=sys.argv[2]) as store:
        print(store.port, flush=True)
        sys.stdin.read()

asyncio.run(main())
"""


@contextlib.contextmanager
def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server_process(descriptors=0, token=""):
    """A store's host, whose own loop is blocked the whole time."""
    with python(SERVER, descriptors, token) as process:
        yield process, int(process.stdout.readline())


@contextlib.contextmanager
def running_etcd(directory):
    """A real etcd on loopback. It may not be listening yet."""
    with Cluster(directory, 1) as cluster:
        yield cluster.processes[0], cluster.ports[0]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def stopped(process):
    process.send_signal(signal.SIGSTOP)
    await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    yield
    process.send_signal(signal.SIGCONT)


async def started(store, coroutine):
    """A task whose request has had time to reach the store, and that is still waiting."""
    task = asyncio.ensure_future(coroutine)
    for _ in range(4):
        await store.check(["round trip"])
    assert not task.done()
    return task


def open_sockets():
    count = 0
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            count += os.readlink(entry.path).startswith("socket:")
    return count


@contextlib.asynccontextmanager
async def raw_client(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
        await asyncio.sleep(0)


async def hung_up_on(reader):
    """What the server said before it closed the connection."""
    async with asyncio.timeout(30):
        try:
            return await reader.read()
        except ConnectionError:
            return b""


def pass_offline(tests):
    """Run a file of tests in a network namespace that has loopback only."""
    if shutil.which("unshare") is None or subprocess.run(offline(["true"])).returncode:
        pytest.skip("cannot make a network namespace")
    command = offline([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests])
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr
