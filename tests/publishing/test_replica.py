"""`receive(into=)`, deltas on the wire, and memory."""

import asyncio
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

from aiocomm import Publisher, Subscriber
from tests.helpers import until
from tests.publishing.helpers import assert_equal, blank, connected, sync, train, weights

WHOLE = sum(array.nbytes for array in weights().values())


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("form", [dict, dict.items])
async def test_updates_travel_as_deltas_unless_everything_changed(in_place, form):
    async with connected() as (publisher, subscriber, proxy):
        sent = weights()
        into = blank(sent) if in_place else None
        first = await sync(publisher, subscriber, form(sent), into)
        assert WHOLE < proxy.news() < 1.01 * WHOLE
        for step, (share, most) in enumerate([(0.015, 1 / 25), (0, 0.001), (0.2, 0.35), (1, 1.01)]):
            train(sent, step, share)
            assert_equal(received := await sync(publisher, subscriber, form(sent), into), sent)
            assert proxy.news() < most * WHOLE
            assert (received is into) == in_place
        assert_equal(first, sent if in_place else weights())


async def test_one_that_skips_versions_gets_their_deltas_though_other_things_change_size():
    async with connected() as (publisher, subscriber, proxy):
        sent = weights()
        await sync(publisher, subscriber, ("", sent))
        proxy.news()
        for step in range(1, 4):
            train(sent, step, 0.01)
            await publisher.publish(("note" * 100 * step, sent), wait=0)
        assert_equal((await subscriber.receive())[1], sent)
        assert proxy.news() < WHOLE / 15


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("share", [0, 0.015])
async def test_a_copy_that_was_changed_is_put_right(in_place, share):
    async with connected() as (publisher, subscriber, _):
        sent = weights()
        into = blank(sent) if in_place else None
        for array in (await sync(publisher, subscriber, sent, into)).values():
            array.reshape(-1)[-1] ^= 1
        train(sent, 1, share)
        assert_equal(await sync(publisher, subscriber, sent, into), sent)


async def test_a_restarted_publishers_first_version_is_not_taken_for_the_old_one():
    into = blank(weights())
    async with Publisher() as publisher:
        subscriber = await Subscriber(publisher.address).__aenter__()
        await publisher.publish(weights(1), wait=0)
        await subscriber.receive(into=into)
    try:
        async with Publisher(publisher.address) as publisher:
            await publisher.wait_for_subscribers()
            assert publisher.versions == {subscriber.name: None}
            assert_equal(await sync(publisher, subscriber, weights(2), into), weights(2))
    finally:
        await subscriber.__aexit__()


async def test_an_interrupted_receive_has_no_version_and_leaves_the_arrays_alone():
    async with connected() as (publisher, subscriber, proxy):
        into = await sync(publisher, subscriber, weights(1), blank(weights()))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscriber.receive(into=into), 0.01)
        assert subscriber.version == 1
        proxy.limit = WHOLE * 3 // 2
        await publisher.publish(weights(2), wait=0)
        receiving = asyncio.create_task(subscriber.receive(into=into))
        await until(lambda: proxy.held.is_set() and subscriber.version is None)
        receiving.cancel()
        await asyncio.wait([receiving])
        torn = {name: array.copy() for name, array in into.items()}
        proxy.resume()
        await until(lambda: publisher.versions == {"server": None})
        assert_equal(into, torn)
        assert_equal(await subscriber.receive(into=into), weights(2))
        assert subscriber.version == 2


async def test_into_takes_any_library_strides_and_key_order_and_the_plain_values():
    values = np.random.default_rng(0).normal(size=(300, 500)).astype(ml_dtypes.bfloat16)
    tiny = [np.arange(index, dtype="f4") for index in range(40)]
    sent = {"step": 7, "note": "é" * 5000, "w": values, "more": (tiny, np.arange(5, dtype=">i4"), None)}
    w = torch.nn.Parameter(torch.zeros(500, 300, dtype=torch.bfloat16).T)
    more = ([torch.zeros(index) for index in range(40)], np.zeros(5, ">i4"), None)
    into = {"more": more, "w": w, "note": "", "step": None}
    async with connected() as (publisher, subscriber, _):
        for _ in range(2):
            values[::7, ::9] += 1
            recorded = (w * w).sum()
            assert await sync(publisher, subscriber, sent, into) is into
            assert (into["step"], into["note"], into["w"] is w) == (7, sent["note"], True)
            assert np.array_equal(w.detach().view(torch.uint16), values.view("u2"))
            assert [x.tolist() for x in (*more[0], more[1])] == [x.tolist() for x in (*tiny, np.arange(5))]
            with pytest.raises(RuntimeError, match="inplace"):
                recorded.backward()


@pytest.mark.parametrize("size", [10, 1 << 20])
async def test_weights_may_be_tied_at_either_end(size):
    a, ours = np.arange(size), np.zeros(size, int)
    async with connected() as (publisher, subscriber, proxy):
        untied = await sync(publisher, subscriber, {"a": a, "b": a}, {"a": a * 0, "b": a * 0})
        assert_equal(untied, {"a": a, "b": a})
        for _ in range(2):
            proxy.news()
            a[::100] += 1
            await sync(publisher, subscriber, iter([("a", a), ("b", a.copy())]), {"a": ours, "b": ours})
            assert np.array_equal(ours, a)
        assert proxy.news() < 1000 + a.nbytes / 25
        await publisher.publish({"a": a, "b": a + 1}, wait=0)
        with pytest.raises(ValueError, match="different values"):
            await subscriber.receive(into={"a": ours, "b": ours})
        assert subscriber.version is None


@pytest.mark.parametrize("form", [dict, dict.items])
async def test_a_tree_that_does_not_fit_is_refused_untouched(form):
    sent, fits, frozen = {"a": np.ones(3), "b": (1, np.ones(2))}, np.zeros(3), np.zeros(2)
    frozen.flags.writeable = False
    async with connected() as (publisher, subscriber, _):
        push = asyncio.create_task(publisher.publish(form(sent)))
        for rest, text in [
            ({}, "lacks.*'b'"),
            ({"b": (1, np.zeros(2)), "c": np.zeros(1)}, "not published, such as 'c'"),
            ({"b": (1, np.zeros(3))}, r"into\['b'\]\[1\] is float64\[3\], and float64\[2\] was published"),
            ({"b": (1, np.zeros(2, "i8"))}, "is int64"),
            ({"b": (0, np.zeros(2))}, "tuple cannot take"),
            ({"b": np.zeros(2)}, "list or tuple of 2"),
            ({"b": (1, frozen)}, "read-only"),
            ({"b": (1, fits[:2])}, "overlap"),
        ]:
            with pytest.raises(ValueError, match=text):
                await subscriber.receive(into={"a": fits, **rest})
        assert (await push, fits.any(), subscriber.version) == ([], False, None)
        assert (await subscriber.receive(into={"a": fits, "b": [0, np.zeros(2)]}))["b"][0] == 1


@pytest.mark.parametrize("spoil", ["nothing", "change", "free"])
async def test_a_host_fetches_once_unless_the_neighbours_copy_is_spoilt(spoil):
    sent = {"w": np.random.default_rng(0).normal(size=1 << 19)}
    async with (
        connected() as (publisher, first, proxy),
        Subscriber(proxy.address, name="second") as second,
        Subscriber(proxy.address, name="third") as third,
    ):
        await publisher.publish(sent, wait=0)
        tensor = (await first.receive(into={"w": torch.zeros(1 << 19, dtype=torch.float64)}))["w"]
        if spoil == "change":
            tensor[1000::100_000] = 0
        elif spoil == "free":
            tensor.untyped_storage().resize_(0)
        for received in await asyncio.gather(second.receive(), third.receive(into=blank(sent))):
            assert_equal(received, sent)
        assert proxy.sent // sent["w"].nbytes == (1 if spoil == "nothing" else 2)


class FreedAtTheWorstMoment(torch.Tensor):
    """Once it is doomed, it loses its memory just after its address was checked, as to another thread."""

    doomed = False

    def data_ptr(self):
        address = super().data_ptr()
        if self.doomed:
            self.untyped_storage().resize_(0)
        return address


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("reader", ["relay", "delta"])
async def test_a_tensor_may_be_freed_while_it_is_being_read(reader, strided):
    # So large that the allocator gives it back to the kernel.
    sent = {"w": np.arange(5 << 20).reshape(2, -1)}
    memory = torch.zeros(5 << 19, 2, dtype=torch.int64).T if strided else torch.tensor(blank(sent)["w"])
    tensor = memory.as_subclass(FreedAtTheWorstMoment)
    async with connected() as (publisher, subscriber, _):
        await sync(publisher, subscriber, sent, {"w": tensor})
        tensor.doomed = True
        if reader == "relay":
            async with Subscriber(publisher.address) as newcomer:
                assert_equal(await newcomer.receive(), sent)
        else:
            train(sent, 1)
            assert_equal(await sync(publisher, subscriber, sent), sent)
    assert tensor.untyped_storage().nbytes() == 0


async def test_deltas_start_from_the_last_tensors_though_others_are_given():
    sent = {"w": np.random.default_rng(0).integers(1 << 60, size=1 << 19), "small": np.arange(5)}
    async with connected() as (publisher, subscriber, proxy):
        for step in range(2):
            proxy.news()
            train(sent, step)
            into = {name: torch.tensor(array) for name, array in blank(sent).items()}
            assert_equal(await sync(publisher, subscriber, sent, into), sent)
        assert proxy.news() < sent["w"].nbytes / 25


@pytest.fixture
def peak():
    """Gives the most memory that has been allocated since it was last called."""

    def measure():
        nonlocal start
        grown = tracemalloc.get_traced_memory()[1] - start
        tracemalloc.reset_peak()
        start = tracemalloc.get_traced_memory()[0]
        return grown

    start = 0
    tracemalloc.start()
    yield measure
    tracemalloc.stop()


async def test_a_laggard_finishes_its_version_and_costs_one_more_snapshot(peak):
    sent, into = np.zeros(4 << 20), np.zeros(4 << 20)
    async with connected() as (publisher, subscriber, proxy):
        proxy.limit = 1 << 20
        peak()
        await publisher.publish(sent, wait=0)
        receiving = asyncio.create_task(subscriber.receive(into=into))
        await proxy.held.wait()
        for _ in range(5):
            sent += np.pi
            await publisher.publish(sent, wait=0)
        proxy.resume()
        await receiving
        assert peak() < 2.2 * sent.nbytes
        assert (into == sum([np.pi] * (subscriber.version - 1))).all()


@pytest.mark.parametrize("stream", [False, True])
async def test_with_no_snapshot_neither_end_needs_room_for_a_copy(peak, stream):
    sent = {name: np.full(1 << 20, name) for name in range(16)}
    into = blank(sent)
    async with Publisher(retain=False) as publisher, Subscriber(publisher.address) as subscriber:
        await publisher.wait_for_subscribers()
        peak()
        await sync(publisher, subscriber, sent.items() if stream else sent, into)
        assert peak() < (22 if stream else 6) << 20
    assert_equal(into, sent)


async def test_unusual_arrays_arrive_in_new_memory_and_in_place():
    def assorted(value):
        with torch.inference_mode():
            tensors = [torch.full((3,), value).bfloat16(), torch.tensor(value), torch.empty(0, 2)]
        return [
            *tensors,
            torch.full((70_000,), value * 1j).conj(),
            np.full((301, 299), value, "f2", order="F"),
            np.full(70_001, value, "S3"),
            np.full(5, value).astype("M8[s]"),
            np.full(9_001, value, [("a", "i1"), ("b", "f8")]),
            bytearray([value] * 5),
        ]

    into = assorted(0)
    async with connected() as (publisher, subscriber, _):
        for value, target in (1, None), (2, into), (2, into), (3, None):
            received = await sync(publisher, subscriber, sent := assorted(value), target)
            assert list(map(type, received)) == list(map(type, sent))
            for ours, theirs in zip(received, sent, strict=True):
                assert torch.equal(ours, theirs) if torch.is_tensor(ours) else np.array_equal(ours, theirs)
