"""Shows each operation in `torch.profiler`, from its call to its end."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.autograd import profiler

from aiocomm._compat import RLock
from aiocomm.torch.work import Work

#: Completing one of these ends its event, from any thread.
_open: set[torch.futures.Future[None]] = set()
_lock = RLock()


def record(event: str, inputs: list[torch.Tensor], start: Callable[[], Work], *, synchronous: bool) -> Work:
    """Call `start` in an event. A `synchronous` call's caller is about to wait for the work."""
    _end_events_with_the_profile()
    handle = torch.autograd._record_function_with_args_enter(f"aiocomm:{event}", *inputs)
    ended: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(handle, ended)
    _open.add(ended)
    try:
        work = start()
        # A callback runs only once it gets the GIL, which may be long after the caller has gone on.
        if synchronous and not any(tensor.is_cuda for tensor in inputs):
            work.wait()
    except BaseException:
        _end(ended)
        raise
    work.when_done(functools.partial(_end, ended))
    return work


def _end(ended: torch.futures.Future[None]) -> None:
    with _lock:
        if ended in _open:
            _open.remove(ended)
            ended.set_result(None)


@functools.cache
def _end_events_with_the_profile() -> None:
    """An event points into its profile's memory, which torch frees without a word to those still open."""
    torchs_own = profiler._disable_profiler

    def disable() -> object:
        with _lock:
            for ended in list(_open):
                _end(ended)
            return torchs_own()

    profiler._disable_profiler = disable
