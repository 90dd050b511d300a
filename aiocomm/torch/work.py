"""The `Work` that torch gets.

`torch.futures.Future.set_exception` stores an exception as a result, which C++ callers take for
success. Only an exception raised in a `then` callback fails a future for them, so ours are made so.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiocomm import blocking
from aiocomm._compat import Lock
from aiocomm._errors import CommTimeoutError, Error
from aiocomm.blocking.future import expire, has_succeeded, wait_for_all
from aiocomm.torch import overlap
from aiocomm.torch.errors import for_torch

_WorkResult = torch._C._distributed_c10d.WorkResult


class Work(dist.Work):  # type: ignore[misc]
    """Operations under way, and the steps that then put their data where torch wants it."""

    def __init__(
        self,
        parts: Sequence[blocking.Work[Any]],
        steps: list[Callable[[], object]],
        outputs: list[torch.Tensor],
        device: torch.device | None,
        wait_on_stream: bool = False,
    ) -> None:
        """`device` is the tensors' GPU. With `wait_on_stream`, `wait` only orders its current stream."""
        super().__init__()
        self._parts, self._steps, self._outputs = parts, steps, outputs
        self._devices = [] if device is None else [device]
        self._wait_on_stream = wait_on_stream
        self._stream = torch.cuda.current_stream(device) if steps and device is not None else None
        self._stepping = Lock()
        self._step_error: Exception | None = None
        if steps:
            self.when_done(self._take_steps)

    @classmethod
    def of_all(cls, works: Sequence[Work]) -> Work:
        parts = [part for work in works for part in work._parts]
        outputs = [output for work in works for output in work._outputs]
        return cls(parts, [work.wait for work in works], outputs, None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for success. Passing `timeout` breaks the group, as passing the group's would."""
        if not (self._parts or self._steps or self._step_error):
            return True
        if timeout and timeout.total_seconds() > 0:
            wait_for_all(self._parts, timeout.total_seconds())
            for part in self._parts:
                expire(part)
        elif self._wait_on_stream:
            self.block_current_stream()
            if not self._arrived():
                return True
        elif self._devices and (enclosing := overlap.current_pass()):
            self.block_current_stream()
            if not self._arrived():
                enclosing.add(self._check)
                return True
        self._check()
        return True

    def _check(self) -> None:
        if (error := self._error()) is not None:
            raise error

    def block_current_stream(self) -> None:
        """Order the current CUDA stream after this work. It gives order, not success."""
        try:
            if self._devices and not self._steps:
                for part in self._parts:
                    part.block_current_stream()
                return
        except RuntimeError:  # a message or an uneven collective, which is launched only once matched
            pass
        wait_for_all(self._parts)
        self._take_steps()

    def synchronize(self) -> None:
        self.block_current_stream()

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        return self._then(self.result, self._devices)

    def get_future_result(self) -> torch.futures.Future[int]:
        return self._then(self._outcome, [])

    def is_completed(self) -> bool:
        if arrived := self._arrived():
            self._take_steps()
        return arrived

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error() if self._arrived() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        self.wait()
        if (source := self._parts[0].source) is None:
            raise RuntimeError("only a receive has a source rank")
        return source

    source_rank = _source_rank

    def _arrived(self) -> bool:
        return all(part.done() for part in self._parts)

    def _error(self) -> BaseException | None:
        """Waits for the end."""
        for error in [part.exception() for part in self._parts]:
            if error is not None:
                return for_torch(error) if isinstance(error, Error) else error
        self._take_steps()
        return self._step_error

    def _outcome(self) -> int:
        error = self._error()
        failure = _WorkResult.TIMEOUT if isinstance(error, CommTimeoutError) else _WorkResult.COMM_ERROR
        return int(_WorkResult.SUCCESS if error is None else failure)

    def _then(self, value: Callable[[], Any], devices: list[torch.device]) -> Any:
        ended = torch.futures.Future(devices=devices)
        future = ended.then(lambda _: value())
        self.when_done(lambda: ended.set_result(None))
        return future

    def when_done(self, function: Callable[[], object]) -> None:
        """`function` must wait for any other parts, though they nearly always end before the last."""
        if self._parts:
            self._parts[-1].add_done_callback(lambda _: function())
        else:
            function()

    def _take_steps(self) -> None:
        """On whichever thread gets here first. It waits for the parts, but leaves a failure unseen."""
        if not self._steps:
            return
        wait_for_all(self._parts)
        with self._stepping:
            if self._steps and all(map(has_succeeded, self._parts)):
                stream = contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
                try:
                    # Grad mode is per thread, and this mode may write any tensor.
                    with torch.inference_mode(), stream:
                        for step in self._steps:
                            step()
                    if self._stream is not None:
                        self._stream.synchronize()
                except (RuntimeError, ValueError) as error:  # after a signal's exception, they run again
                    self._step_error = error
            self._steps = []
