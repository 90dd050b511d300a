import concurrent.futures

import pytest

from aiocomm import AbortedError, CommTimeoutError
from tests.helpers import sample, total


def test_threads_serve_requests_that_fail_alone(join):
    groups = join(3)

    def request(pg, number):
        size = 100_001 if number % 2 else 8
        with pg.scope(("request", number)) as scope:
            assert (scope.allreduce(sample(scope.rank, size)).result() == total(3, size)).all()
            if number % 5 == 0 and pg.rank == 1:
                raise KeyError
            return scope.allgather_object(number).result()

    with concurrent.futures.ThreadPoolExecutor(60) as pool:
        futures = {(pg.rank, n): pool.submit(request, pg, n) for pg in groups for n in range(20)}
    for (rank, number), future in futures.items():
        if number % 5:
            assert future.result() == [number] * 3
        elif rank != 1:
            assert isinstance(future.exception(), AbortedError) and future.exception().ranks == (1,)
    assert [pg.error for pg in groups] == [None] * 3


def test_cancelling_and_timing_out_fail_only_the_scope(join):
    a, b = join(2)
    with a.scope("cancelled") as scope:
        assert scope.barrier().cancel()
    with pytest.raises(CommTimeoutError, match="rank 1 had not entered"), a.scope("late") as scope:
        scope.barrier(timeout=0.01)
    with b.scope("cancelled") as scope, pytest.raises(AbortedError, match="rank 0 cancelled barrier"):
        scope.barrier().result()
    concurrent.futures.wait([a.barrier(), b.barrier()])
    assert a.error is b.error is None
