"""Linux's eventfd and timerfd: flags and timers that a thread can wait for among its sockets."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import time

from aiocomm._runtime.descriptors import with_room

_libc = ctypes.PyDLL(None, use_errno=True)  # none of these calls blocks, so they keep the GIL
_FLAGS = os.O_NONBLOCK | os.O_CLOEXEC
_LONGEST_SECONDS = 10**8


class _Descriptor:
    _descriptor = -1

    def fileno(self) -> int:
        return self._descriptor

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._descriptor, 8)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


class EventFd(_Descriptor):
    def __init__(self) -> None:
        self._descriptor = with_room(os.eventfd, 0, _FLAGS)

    def set(self) -> None:
        os.eventfd_write(self._descriptor, 1)


def _create_timer() -> int:
    descriptor: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, _FLAGS)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class TimerFd(_Descriptor):
    def __init__(self) -> None:
        self._descriptor = with_room(_create_timer)

    def set(self, delay: float) -> None:
        """Be readable after `delay` and not before. With infinity, never."""
        nanoseconds = 0 if delay == math.inf else max(int(min(delay, _LONGEST_SECONDS) * 1e9), 1)
        interval_and_value = (ctypes.c_long * 4)(0, 0, *divmod(nanoseconds, 10**9))
        _libc.timerfd_settime(self._descriptor, 0, interval_and_value, None)
