import asyncio
import gc
import shutil

import pytest
import pytest_asyncio


def pytest_collection_modifyitems(items):
    if shutil.which("nvidia-smi") is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest_asyncio.fixture(autouse=True)
async def stray_loop_errors():
    """Fails the test if anything reached the loop's exception handler and is still in this list."""
    caught = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: caught.append(context))
    yield caught
    gc.collect(1)
    assert not caught
