"""Holding a lock on a thread where a signal's handler may raise."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVarTuple

Args = TypeVarTuple("Args")


def call_holding(
    lock: threading.Lock, function: Callable[[*Args], object], *args: *Args, blocking: bool = True
) -> bool:
    """Call `function` with `lock` held, and say whether it could be had.

    A handler can run just after `acquire` returns, and from Python 3.14 just after `with` has entered, and
    its exception would leave the lock held for good. None can run between two built-ins, as in `extend`.
    """
    acquired: list[bool] = []
    try:
        acquired.extend(map(lock.acquire, [blocking]))
        if True in acquired:
            function(*args)
    finally:
        if True in acquired:
            lock.release()
    return True in acquired
