"""`error_mode="exit"`: run the handlers and, unless one of them recovered, end the process."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from aiocomm._runtime import monitor

_log = logging.getLogger("aiocomm")

#: How long a blocked loop is waited for when it has no handlers to run.
PATIENCE = 2.0


def end_process(what: object, *, used_gpu: bool) -> NoReturn:
    """Any thread. It skips interpreter shutdown, which a stuck GPU call would hang."""
    warning = "\nGPU work queued after the failure may have seen incomplete data." if used_gpu else ""

    def say() -> None:
        _log.critical('%s%s\nEnding the process, as error_mode="exit" asks.', what, warning)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    # The stuck thread may hold a lock that logging or flushing needs.
    speaker = threading.Thread(target=say, daemon=True)
    speaker.start()
    speaker.join(1.0)
    os._exit(1)


def later(delay: float, function: Callable[[], object]) -> None:
    """Call `function` on the monitor thread after `delay` seconds."""
    loop = monitor.loop()
    monitor.call(loop.call_later, min(delay, 86400.0), function)
