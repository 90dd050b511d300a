"""Which line a report names for a call that a library makes."""

import concurrent.futures

import pytest

import aiocomm

LIBRARY = "def synchronize(pg):\n    return pg.barrier(timeout=0.05)\n"


@pytest.mark.parametrize("on_its_own_thread", [False, True])
def test_the_users_line_or_else_the_librarys(join, on_its_own_thread):
    exec(compile(LIBRARY, "/venv/site-packages/library.py", "exec"), library := {"__name__": "library"})
    pg, _ = join(2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = library["synchronize"]
        work = pool.submit(call, pg).result() if on_its_own_thread else call(pg)
    place = "library.py:2" if on_its_own_thread else "test_call_sites.py"
    with pytest.raises(aiocomm.CommTimeoutError, match=f"issued at {place}"):
        work.result()
