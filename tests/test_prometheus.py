import gc

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import aiocomm
from aiocomm.prometheus import Collector
from aiocomm.testing import local_groups
from tests.helpers import on_all, sample, until


def scrape(collector):
    (registry := CollectorRegistry()).register(collector)
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [each for family in families for each in family.samples]
    found = {(each.name.removeprefix("aiocomm_"), *each.labels.values()): each.value for each in samples}
    assert len(found) == len(samples)
    return found


async def test_groups():
    async with local_groups(2, backend="tcp") as groups:
        collector = Collector(*groups, groups[0])
        await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank, 10)))
        found, name = scrape(collector), groups[0].name
        for rank in "01":
            assert found["operations_total", name, "allreduce", rank] == 1
            assert found["operation_bytes_total", name, "allreduce", rank] == 40
            assert found["wire_bytes_total", "sent", name, rank] > 40
            assert (found["healthy", name, rank], found["failures_total", name, rank]) == (1, 0)
        groups[1].abort()
        found = scrape(collector)
        assert (found["healthy", name, "1"], found["failures_total", name, "1"]) == (0, 1)
        with pytest.raises(aiocomm.AbortedError):
            await groups[0].barrier()


def test_a_group_is_not_kept_alive():
    with aiocomm.blocking.init_process_group(world_size=1) as pg:
        assert scrape(collector := Collector(pg))
    del pg
    gc.collect()
    assert scrape(collector) == {}


async def test_a_publishers_versions_and_lag():
    collector = Collector(publisher := aiocomm.Publisher())
    assert set(scrape(collector).values()) == {0}
    name = 'a "server"\n'
    async with publisher, aiocomm.Subscriber(publisher.address, name=name) as subscriber:
        await publisher.publish(1, wait=0)
        await subscriber.receive()
        await until(lambda: publisher.versions == {name: 1})
        for version in (2, 3):
            await publisher.publish(version, wait=0)
        found, has = scrape(collector), publisher.versions[name]
        assert found == {
            ("publisher_version", publisher.address): 3,
            ("publisher_subscribers", publisher.address): 1,
            ("subscriber_version", publisher.address, name): has,
            ("subscriber_lag_versions", publisher.address, name): 3 - has,
        }


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="a group or a Publisher, not a dict"):
        Collector({})
