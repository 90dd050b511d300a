import asyncio
import json
import signal

import pytest
import uvloop

from aiocomm._diagnostics import interrupted, quote


def test_the_place_is_in_the_users_code_and_the_text_is_harmless():
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads("")
    caught.value.add_note("a note")
    line = caught.tb.tb_lineno
    assert quote(caught.value).startswith("json.decoder.JSONDecodeError: Expecting value")
    assert f"(at test_exceptions.py:{line} in test_the_place" in quote(caught.value)
    assert quote(OSError("two\nlines \ud800")) == r"OSError: two\nlines \ud800"
    assert quote(SyntaxError("bad", ("x.py", 1, 1, "x x"))) == "SyntaxError: bad"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_ctrl_c_is_told_from_other_cancellations(run):
    async def cancelled_by(cancel):
        asyncio.get_running_loop().call_soon(cancel)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError as error:
            said = interrupted(), quote(error).split()[0]
        asyncio.current_task().uncancel()
        return said

    async def main():
        before = await cancelled_by(asyncio.current_task().cancel)
        during = await cancelled_by(lambda: signal.raise_signal(signal.SIGINT))
        child = asyncio.create_task(cancelled_by(lambda: child.cancel()))
        return before, during, await child

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        before, during, after = run(main())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert during == (True, "KeyboardInterrupt")
    assert before == after == (False, "asyncio.exceptions.CancelledError")
