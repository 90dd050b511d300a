"""A real signal whose handler raises, at a chosen one of the points where Python can run a handler."""

import contextlib
import signal
import sys


class Alarm(Exception):
    """What a watchdog's handler raises."""


class Interruption:
    """Signals at the entry of a function, or the return of a built-in one, after `skip` such points.

    Only those count for which `counts(frame)` is true.
    """

    def __init__(self, skip, counts, error=Alarm):
        self.fired = None
        self._skip, self._counts, self._error = skip, counts, error

    @contextlib.contextmanager
    def armed(self):
        previous = signal.signal(signal.SIGUSR1, self._handle)
        sys.setprofile(self._look)
        try:
            yield
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGUSR1, previous)

    def _handle(self, *_):
        raise self._error

    def _look(self, frame, event, _):
        if event in ("call", "c_return") and self._counts(frame):
            self._skip -= 1
            if self._skip < 0:
                sys.setprofile(None)
                self.fired = f"{frame.f_code.co_qualname}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGUSR1)


def in_modules(*prefixes):
    return lambda frame: frame.f_globals.get("__name__", "").startswith(prefixes)
