import asyncio
import gc

import pytest

from aiocomm._runtime.shielding import shielded


@pytest.mark.parametrize("another_waits", [False, True])
async def test_a_failure_after_the_cancellation_is_not_logged(stray_loop_errors, another_waits):
    inner = asyncio.get_running_loop().create_future()
    waits = [asyncio.ensure_future(shielded(inner)) for _ in range(1 + another_waits)]
    await asyncio.sleep(0)
    waits[0].cancel()
    await asyncio.wait(waits[:1])
    inner.set_exception(KeyError())
    outcomes = await asyncio.gather(*waits, return_exceptions=True)
    assert [type(each) for each in outcomes] == [asyncio.CancelledError, KeyError][: len(waits)]
    await asyncio.sleep(0)
    del inner, waits, outcomes
    gc.collect()
    assert not stray_loop_errors
