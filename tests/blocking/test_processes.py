"""Signals, forks and exits. Each test is rank 0, and its peer is a real process."""

import contextlib
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiocomm
from aiocomm import blocking

PRELUDE = """
import os, signal, sys, threading
import numpy as np, aiocomm
from aiocomm import blocking
def join():
    return blocking.init_process_group(sys.argv[1], rank=1, world_size=2, timeout=30)
"""


@pytest.fixture
def store():
    with blocking.Store.serve() as store:
        yield store


@pytest.fixture
def start(store):
    with contextlib.ExitStack() as stack:

        def start(program):
            command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(program), store.url]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        yield start


def join(store):
    return blocking.init_process_group(store.url, rank=0, world_size=2, timeout=30)


def test_ctrl_c_ends_a_wait_and_tells_the_peers(store, start):
    peer = start("""
        with join() as pg:
            future = pg.barrier()
            print("waiting")
            future.result()
    """)
    with join(store) as pg:
        receiving = pg.recv_object()
        peer.stdout.readline()
        peer.send_signal(signal.SIGINT)
        with pytest.raises(aiocomm.AbortedError, match="KeyboardInterrupt"):
            receiving.result(30)
    assert peer.wait(30) == -signal.SIGINT


def test_ctrl_c_while_joining_leaves_the_rank_free(store, start):
    peer = start("""
        try:
            join()
        except KeyboardInterrupt:
            print("interrupted")
        with join() as pg:
            pg.barrier().result()
    """)
    while not store.list_keys().result():
        assert peer.poll() is None
    peer.send_signal(signal.SIGINT)
    assert peer.stdout.readline() == "interrupted\n"
    with join(store) as pg:
        pg.barrier().result()
    assert peer.wait(30) == 0


def test_ctrl_c_at_any_moment_leaves_the_group_usable(start):
    peer = start("""
        import random
        random.seed(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with blocking.init_process_group() as pg:
            x = np.ones(1)
            pg.allreduce(x).result()
            for _ in range(3000):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-4))
                    while True:
                        pg.allreduce(x).result()
                except KeyboardInterrupt:
                    pass
                pg.barrier().result(20)
    """)
    assert peer.wait(60) == 0


def test_a_forked_child_is_refused_but_may_have_groups_of_its_own(store, start):
    peer = start("""
        with join() as pg:
            pending = pg.recv_object()
            if os.fork() == 0:
                for call in (pg.barrier, pg.close, pg.abort, pg.diagnose, pending.result, pending.cancel):
                    try:
                        call()
                    except RuntimeError as error:
                        print(error)
                with blocking.init_process_group() as own:
                    own.barrier().result()
                sys.exit()
            pg.allgather_object(os.wait()[1]).result()
    """)
    with join(store) as pg:
        assert pg.allgather_object(None).result() == [None, 0]
    assert peer.stdout.read().count("forked child") == 6


def test_exit_waits_for_no_unfinished_work_or_stuck_callback(store, start):
    peer = start("""
        pg, stuck = join(), threading.Event()
        pg.recv_object().add_done_callback(lambda _: (stuck.set(), threading.Event().wait()))
        pg.send_object("ready", 0)
        pg.barrier(tag="never")
        stuck.wait()
    """)
    with join(store) as pg:
        pg.recv_object().result()
        pg.send_object("go", 1).exception()
        assert peer.wait(20) == 0
        assert isinstance(pg.barrier().exception(), aiocomm.PeerLostError)


def test_exit_finishes_a_close_that_nobody_waited_for(store, start):
    peer = start("""
        pg = join()
        pg.broadcast(np.arange(1e6), 1)
        pg.close()
        print("exiting")
    """)
    with join(store) as pg:
        peer.stdout.readline()
        np.testing.assert_equal(pg.broadcast(np.zeros(10**6), 1).result(), np.arange(1e6))
    assert peer.wait(30) == 0


def test_a_killed_peer_is_named_and_the_survivor_goes_on(store, start):
    peer = start("pg = join(); pg.barrier().result(); signal.pause()")
    with join(store) as pg:
        pg.barrier().result()
        future = pg.barrier()
        peer.kill()
        assert future.exception(30).ranks == (1,)
        assert pg.recover().result().lost == (1,)
        assert pg.allgather_object("alone").result() == ["alone"]


def reduce_loss(pg):
    return pg.allreduce(np.array([1.0])).result(30)


def test_threads_that_cross_get_an_error_and_no_sum(store, start):
    peer = start("""
        begun, first_ended = threading.Event(), threading.Event()
        def reduce_loss():
            begun.set()
            first_ended.wait()
        with join() as pg:
            threading.Thread(target=reduce_loss).start()
            begun.wait()
            print(type(pg.allreduce(np.array([100.0])).exception(30)).__name__)
            first_ended.set()
    """)
    with (
        join(store) as pg,
        ThreadPoolExecutor() as pool,
        pytest.raises(aiocomm.MismatchError, match=r"thread reduce_loss .*tag="),
    ):
        pool.submit(reduce_loss, pg).result()
    assert peer.stdout.readline() == "MismatchError\n"


def test_ranks_may_issue_from_different_threads(store, start):
    peer = start("""
        with join() as pg:
            print(pg.allreduce(np.array([2.0])).result())
    """)
    with join(store) as pg, ThreadPoolExecutor() as pool:
        assert pool.submit(reduce_loss, pg).result() == 3
    assert peer.stdout.readline() == "[3.]\n"


def test_an_exit_hook_from_before_joining_can_use_the_group(store, start):
    peer = start("""
        import atexit
        atexit.register(lambda: print(pg.allgather_object(pg.rank).result()))
        pg = join()
    """)
    with join(store) as pg:
        assert pg.allgather_object(pg.rank).result() == [0, 1]
        assert peer.stdout.read() == "[0, 1]\n"
