"""Every way of cancelling a receive, at every turn of the loop from its start to its end."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import time

import numpy as np
import pytest
import uvloop

from aiocomm import blocking
from aiocomm._group.communicator import Communicator
from aiocomm.testing import local_groups
from tests.helpers import sample

MESSAGES = 3


class Arrays:
    def __init__(self, count):
        self.count = count

    def send(self, pg, number, dst=1):
        return pg.send(sample(number, self.count), dst)

    def receive(self, pg):
        return pg.recv(np.zeros(self.count, "f4"))

    def number(self, message):
        number = int(message[1]) - 1
        np.testing.assert_array_equal(message, sample(number, self.count))
        return number


class Trees(Arrays):
    def send(self, pg, number, dst=1):
        return pg.send([sample(number, self.count), np.array(number)], dst)

    def receive(self, pg):
        return pg.recv([np.zeros(2 * self.count, "f4")[::2], np.array(-1)])

    def number(self, message):
        assert super().number(message[0]) == message[1]
        return message[1]


class Objects(Arrays):
    def send(self, pg, number, dst=1):
        return pg.send_object({"x": sample(number, self.count)}, dst)

    def receive(self, pg):
        return pg.recv_object()

    def number(self, message):
        return super().number(message["x"])


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def after_turns(count, callback):
    asyncio.get_running_loop().call_soon(*((after_turns, count - 1, callback) if count else (callback,)))


async def awaiting(start):
    return await start()


async def cancel_after(count, futures):
    """As programs do: take what is done, and cancel the rest without another look."""
    await turns(count)
    done = [future.result() for future in futures if future.done()]
    for future in futures:
        future.cancel()
    return done


# Each way gives the messages that it got in spite of cancelling after `count` turns.


async def work(receive, count):
    return await cancel_after(count, [receive()])


async def works(receive, count):
    return await cancel_after(count, [receive(), receive()])


async def task(receive, count):
    return await cancel_after(count, [asyncio.create_task(awaiting(receive))])


async def chain(receive, count):
    return await cancel_after(count, [asyncio.create_task(awaiting(lambda: receive().on_error(id)))])


async def cancel_and_join(count, start):
    waiting = asyncio.create_task(awaiting(start))
    done = await cancel_after(count, [waiting])
    await asyncio.wait([waiting])
    return done


async def task_in_wait_for(receive, count):
    return await cancel_and_join(count, lambda: asyncio.wait_for(receive(), 30))


async def task_in_gather(receive, count):
    return [*itertools.chain(*await cancel_and_join(count, lambda: asyncio.gather(receive(), receive())))]


async def task_group(receive, count):
    async def fail():
        await turns(count)
        raise KeyError

    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as tasks:
            receiving = [tasks.create_task(awaiting(receive)) for _ in range(2)]
            tasks.create_task(fail())
    return [each.result() for each in receiving if not each.cancelled()]


async def within(count, start):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            after_turns(count, lambda: expire(deadline))
            return await start()
    return None


def expire(deadline):
    with contextlib.suppress(RuntimeError):  # its block has ended
        deadline.reschedule(0)


async def timeout(receive, count):
    message = await within(count, receive)
    return [] if message is None else [message]


async def timeout_of_gather(receive, count):
    return await within(count, lambda: asyncio.gather(receive(), receive())) or []


async def wait_for(receive, count):
    receiving = receive()
    await turns(count)
    with contextlib.suppress(TimeoutError):
        return [await asyncio.wait_for(receiving, 0)]
    return []


WAYS = [work, works, task, chain, task_in_wait_for, task_in_gather, task_group]
WAYS += [timeout, timeout_of_gather, wait_for]
KINDS = [Arrays(8), Objects(8), Trees(8), Arrays(300_000), Objects(300_000)]


async def test_a_receive_that_ends_as_it_is_being_cancelled_gives_its_message_back(monkeypatch):
    def cancel(communicator, op, canceller):
        while not op.entry.ended:  # the progress thread gets there first
            time.sleep(0.001)
        return really_cancel(communicator, op, canceller)

    really_cancel, kind = Communicator.cancel, Arrays(8)
    async with local_groups(2, timeout=10) as (sender, receiver):
        gathered, sending = asyncio.gather(kind.receive(receiver)), kind.send(sender, 0)
        with monkeypatch.context() as patch:
            patch.setattr(Communicator, "cancel", cancel)
            gathered.cancel()
        await asyncio.gather(gathered, sending, return_exceptions=True)
        assert kind.number(await kind.receive(receiver)) == 0


async def test_a_receive_that_arrived_while_the_loop_was_blocked_can_still_be_cancelled():
    kind = Arrays(8)
    async with local_groups(2, timeout=10) as (sender, receiver):
        receiving, sending = kind.receive(receiver), kind.send(sender, 0)
        while not sending.done():
            time.sleep(0.001)
        assert receiving.cancel()
        assert kind.number(await kind.receive(receiver)) == 0


async def exchange(sender, receiver, kind, way, count):
    """Whether `way` got anything."""
    sends = [kind.send(sender, number) for number in range(MESSAGES)]
    early = await way(lambda: kind.receive(receiver), count)
    late = [await kind.receive(receiver) for _ in range(MESSAGES - len(early))]
    await asyncio.gather(*sends)
    assert [kind.number(message) for message in early + late] == list(range(MESSAGES))
    return bool(early)


async def sweep(way, kinds=KINDS, **options):
    async with local_groups(2, timeout=10, **options) as groups:
        for kind in kinds:
            for count in itertools.count():
                if await exchange(*groups, kind, way, count):
                    break


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("backend", ["auto", "tcp"])
@pytest.mark.parametrize("way", WAYS)
async def test_no_message_is_lost_repeated_or_overtaken(way, backend, run):
    await asyncio.to_thread(run, sweep(way, backend=backend))


@pytest.mark.parametrize("kind", KINDS[:3], ids=lambda kind: type(kind).__name__)
async def test_a_first_message_is_kept_while_its_receipt_has_no_link_yet(kind):
    async with local_groups(2, timeout=10) as (sender, receiver):
        sends, first = [kind.send(sender, number) for number in range(2)], kind.receive(receiver)
        while first.source is None:
            await asyncio.sleep(0)
        # The progress thread may have been quicker than this task.
        again = kind.receive(receiver) if first.cancel() else first
        assert [kind.number(await again), kind.number(await kind.receive(receiver))] == [0, 1]
        await asyncio.gather(*sends)


@pytest.mark.parametrize("kind", KINDS[:4], ids=lambda kind: f"{type(kind).__name__}-{kind.count}")
async def test_a_cancelled_gather_gives_back_the_messages_that_it_had(kind):
    async with local_groups(2, timeout=10) as (sender, receiver):
        receives = [kind.receive(receiver) for _ in range(3)]
        gathering = asyncio.gather(*receives)
        await asyncio.gather(kind.send(sender, 0), kind.send(sender, 1))
        await asyncio.wait(receives[:2])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gathering, 0)
        assert all(each.cancelled() for each in receives)
        assert [kind.number(await kind.receive(receiver)) for _ in range(2)] == [0, 1]


async def test_a_message_that_was_given_back_is_not_dropped_in_silence(caplog):
    async with local_groups(2, timeout=10) as (sender, receiver):
        gathering = asyncio.gather(first := receiver.recv_object(), receiver.recv_object())
        await asyncio.wait([sender.send_object("unread", 1), first])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gathering, 0)
    assert "ranks [0] were given back" in caplog.text


async def test_a_message_that_was_taken_or_may_have_been_read_is_never_given_back():
    kind = Arrays(8)
    async with local_groups(2, timeout=10) as (sender, receiver):
        sends = [kind.send(sender, number) for number in range(3)]
        taken, only_watched = kind.receive(receiver), kind.receive(receiver)
        gathering = asyncio.gather(taken, receiver.recv_object(tag="never"), return_exceptions=True)
        await taken
        await asyncio.wait([only_watched])
        assert gathering.cancel() and not only_watched.cancel()
        assert kind.number(await kind.receive(receiver)) == 2
        await asyncio.gather(*sends, gathering, return_exceptions=True)


@pytest.mark.parametrize("way", [work, task])
@pytest.mark.parametrize("kind", [Arrays(8_000_000), Objects(8_000_000)], ids=["array", "object"])
async def test_polling_that_always_cancels_too_soon_gets_the_message(kind, way):
    async with local_groups(2, timeout=30) as (sender, receiver):
        send = kind.send(sender, 4)
        while not (got := await way(lambda: kind.receive(receiver), 3)):
            assert not send.done() or send.exception() is None
        assert kind.number(got[0]) == 4
        await send


@pytest.mark.usefixtures("only_the_loop_drives")
async def test_a_task_can_be_cancelled_while_its_deadline_lets_a_message_finish():
    kind = Arrays(20_000_000)
    async with local_groups(2, timeout=10) as (sender, receiver):
        send = kind.send(sender, 4)
        for attempt in range(3):
            receiving = receiver.recv(x := np.zeros(kind.count, "f4"))
            while not x[1]:
                await asyncio.sleep(0)
            waiting = asyncio.create_task(asyncio.wait_for(receiving, 0))
            await turns(1)
            assert receiving.cancelled() == (attempt < 2)
            waiting.cancel()
            await asyncio.wait([waiting])
            assert receiving.cancelled()
        assert kind.number(await kind.receive(receiver)) == 4
        await send


@pytest.mark.parametrize("way", [task, task_group, timeout])
async def test_awaiting_a_blocking_groups_receive(way):
    kind = Objects(8)
    with blocking.init_process_group(timeout=10) as pg:
        for count in range(5):
            sends = [kind.send(pg, number, 0) for number in range(MESSAGES)]

            async def receive():
                receiving = kind.receive(pg)
                # It ends while this loop stands still, and so before the task can hear of it.
                asyncio.get_running_loop().call_soon(concurrent.futures.wait, [receiving])
                return await receiving

            early = await way(receive, count)
            late = [kind.receive(pg).result() for _ in range(MESSAGES - len(early))]
            assert sorted(map(kind.number, early + late)) == list(range(MESSAGES))
            concurrent.futures.wait(sends)


def test_a_blocking_receive_is_either_cancelled_or_has_its_message():
    with blocking.init_process_group(timeout=10) as pg:
        for number in range(300):
            send, receive = pg.send_object(number, 0), pg.recv_object()
            assert (pg.recv_object() if receive.cancel() else receive).result() == number
            send.result()
