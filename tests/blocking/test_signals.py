"""A signal handler's exception ends a call or a wait at any point, and leaves everything usable."""

import concurrent.futures
import contextlib
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiocomm import blocking
from tests.signals import Alarm, Interruption, in_modules

USES = {
    "result": lambda pg, work: work.result(),
    "result with a timeout": lambda pg, work: work.result(10),
    "chain": lambda pg, work: work.then(str).result(),
    "callback": lambda pg, work: (work.add_done_callback(id), work.exception()),
    "another operation": lambda pg, work: pg.allreduce(np.ones(3)).result(),
    "cancel": lambda pg, work: pg.recv_object(tag="never").cancel(),
    "cancel a coroutine": lambda pg, work: pg.store.get("never").cancel(),
}


@pytest.mark.parametrize("use", USES)
def test_at_any_point(use):
    with blocking.init_process_group(timeout=10) as pg, ThreadPoolExecutor(1) as pool:
        for skip in itertools.count():
            work = pg.recv_object()
            neighbour = pool.submit(work.result, 10)
            sender = threading.Timer(0.002, pg.send_object, [skip, 0])
            interruption = Interruption(skip, in_modules("aiocomm", "concurrent", "threading"))
            sender.start()
            with contextlib.suppress(Alarm), interruption.armed():
                USES[use](pg, work)
            assert (work.result(10), neighbour.result(5)) == (skip, skip), interruption.fired
            assert pg.allgather_object(skip).result(10) == [skip], interruption.fired
            sender.join()
            if not interruption.fired:
                break
        assert skip > 5


def test_a_handler_may_use_the_group_while_the_main_thread_is_in_wait(join):
    a, b = join(2)
    listeners, timer = [], threading.Event()

    def ring():
        while not timer.wait(0.002):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: listeners.append(a.recv_object(tag="never")))
    (ringer := threading.Thread(target=ring)).start()
    try:
        while len(listeners) < 200:
            waiting = [a.recv_object() for _ in range(100)] + [b.send_object(1, 0) for _ in range(100)]
            while waiting:
                waiting = concurrent.futures.wait(waiting, return_when="FIRST_COMPLETED").not_done
    finally:
        timer.set()
        ringer.join()
        signal.signal(signal.SIGUSR1, before)
    assert a.error is None
