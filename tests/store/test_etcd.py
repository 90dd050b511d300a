import asyncio
import contextlib
import math
import os
import sys
from datetime import timedelta

import pytest

import aiocomm
from aiocomm._errors import CommTimeoutError
from aiocomm._store import EtcdStore, StoreConnectionError
from aiocomm._store.etcd import EtcdLocation
from tests.cli.command import AIOCOMM, Launch, environment
from tests.control.bootstrap.test_launchers import program
from tests.store.helpers import running_etcd, started


async def test_a_value_over_etcds_limit(etcd_port):
    async with EtcdStore("127.0.0.1", etcd_port, timeout=30) as store:
        for size in (1600_000, 4 << 20):
            with pytest.raises(ValueError, match="max-request-bytes"):
                await store.set("large", bytes(size))
        assert not await store.check(["large"])


async def test_no_etcd(unused_port):
    pytest.importorskip("aetcd")
    with pytest.raises(CommTimeoutError, match="no etcd answered"):
        await EtcdStore.connect("127.0.0.1", unused_port, timeout=0.1)


async def test_etcds_death_ends_a_wait(tmp_path):
    with running_etcd(tmp_path) as (process, port):
        async with await EtcdStore.connect("127.0.0.1", port, timeout=30) as store:
            await store.check(["connected"])
            store.timeout = 0.5
            reading = await started(store, store.get("a", math.inf))
            process.kill()
            with pytest.raises(StoreConnectionError):
                await reading


async def test_a_join_that_outlives_etcd_blames_it_and_no_rank(tmp_path):
    with running_etcd(tmp_path) as (process, port):
        async with await EtcdStore.connect("127.0.0.1", port, timeout=30) as store:
            joining = asyncio.ensure_future(
                aiocomm.init_process_group(store.url, rank=0, world_size=2, timeout=5)
            )
            await store.wait(["aiocomm/group//default/0/entries"])
            process.kill()
            with pytest.raises(CommTimeoutError, match="store has stopped answering") as caught:
                await joining
            assert not caught.value.ranks


async def test_jobs_with_different_paths_do_not_meet(etcd_port):
    async def member(job, rank):
        address = f" ETCD://127.0.0.1:{etcd_port}/{job}{'/' * rank}"
        async with aiocomm.init_process_group(address, rank=rank, world_size=2, timeout=30) as pg:
            await pg.store.add("members", 1)
            return await pg.allgather_object(job), await pg.store.get("members")

    places = [("a", 0), ("b c", 1), ("b c", 0), ("a", 1)]
    assert await asyncio.gather(*(member(*each) for each in places)) == [([j, j], b"2") for j, _ in places]


@pytest.mark.parametrize("namespace", ["/aiocomm", "/a/b", "plain", "/50% off?/", ""])
async def test_a_groups_address_leads_to_the_same_namespace(etcd_port, namespace):
    async with EtcdStore("127.0.0.1", etcd_port, namespace=namespace) as store:
        await store.set("whose", namespace)
        async with aiocomm.init_process_group(store=store, rank=0, world_size=1) as pg:
            address = pg.address
    async with aiocomm.init_process_group(address, rank=0, world_size=1) as pg:
        assert await pg.store.get("whose", timeout=0) == namespace.encode()


@pytest.mark.parametrize("given", [False, True], ids=["init_method", "store"])
@pytest.mark.parametrize(
    ("variables", "job_id"),
    [
        ({"RANK": "0", "WORLD_SIZE": "1"}, "TORCHELASTIC_RUN_ID"),
        ({"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}, "MASTER_PORT"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_STEP_NODELIST": "node"}, "SLURM_JOB_ID"),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}, "PMIX_NAMESPACE"),
    ],
)
async def test_without_a_path_the_launchers_job_keeps_jobs_apart(
    etcd_port, monkeypatch, variables, job_id, given
):
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(EtcdStore("127.0.0.1", etcd_port))
        addresses = set()
        for job in ("1", "2"):
            monkeypatch.setattr(os, "environ", {**variables, job_id: job})
            joining = aiocomm.init_process_group(**{"store": store} if given else {"init_method": store.url})
            addresses.add((await stack.enter_async_context(joining)).address)
        assert len(addresses) == 2


MEMBER = """
import asyncio, os, sys, aiocomm

async def main(port, job):
    async with aiocomm.init_process_group(f"etcd://127.0.0.1:{port}", timeout=30) as pg:
        async with aiocomm.EtcdStore("127.0.0.1", int(port), namespace=os.environ["TMPDIR"]) as store:
            await store.barrier("both jobs are up", 4, timeout=30)
        os.write(1, "".join(await pg.allgather_object(job)).encode())

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("launcher", ["aiocomm run", "mpiexec.hydra"])
def test_two_launched_jobs_share_an_etcd(tmp_path, etcd_port, launcher):
    start = [*AIOCOMM, "run", "--no-python"] if launcher == "aiocomm run" else [program(launcher)]
    command = [*start, "-n", 2, sys.executable, "-c", MEMBER, etcd_port]
    with (
        Launch([*command, "a"], env=environment(tmp_path)) as a,
        Launch([*command, "b"], env=environment(tmp_path)) as b,
    ):
        assert (a.finish().out.count("aa"), b.finish().out.count("bb")) == (2, 2), a.err + b.err


@pytest.mark.parametrize(
    ("arguments", "options", "url"),
    [
        (["::1"], {}, "etcd://[::1]:2379"),
        (["A, b:1 ,[::1]:2,[::2], a", 7], {}, "etcd://a:7,b:1,[::1]:2,[::2]:7"),
        ([["HTTPS://a:1/", "https://b"]], {}, "etcd://a:1,b:2379?protocol=https"),
        (["http://a"], {"namespace": "/j", "ttl": timedelta(minutes=1)}, "etcd://a:2379/j?ttl=60"),
        (["a"], {"cert": "/x&y", "namespace": "j"}, "etcd://a:2379?cert=/x%26y&namespace=j"),
    ],
)
def test_endpoints_and_settings_as_people_write_them(arguments, options, url):
    pytest.importorskip("aetcd")
    assert EtcdStore(*arguments, **options).url == url == EtcdLocation.parse(url).url


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("etcd://a,,b", "empty"),
        ("etcd://a,b:99999", "not an address"),
        ("etcd://https://a:1", "etcd://host:port,host:port/JOB"),
        ("etcd://user:hush@a", "no user name"),
        ("etcd://a?password=hush", "takes only protocol=, cacert="),
        ("etcd://a?ttl=1&ttl=2", "once each"),
        ("etcd://a?ttl=soon", "number of seconds"),
        ("etcd://a?ttl=0", "from 1"),
        ("etcd://a?key=k", "give cert too"),
        ("etcd://a?protocol=http&cacert=c", "must be https"),
        ("etcd://a/j?namespace=k", "not both"),
    ],
)
async def test_a_bad_address_is_refused(url, message):
    with pytest.raises(ValueError, match=message) as caught:
        await aiocomm.init_process_group(url, rank=0, world_size=1)
    assert "hush" not in str(caught.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"aiocomm\[etcd\]"):
        EtcdStore()
