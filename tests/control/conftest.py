import logging

import pytest


@pytest.fixture(autouse=True)
def quiet_monitor(caplog):
    """An exception on the monitor thread is only logged, so look for it there."""
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
