"""Lets FSDP2's collectives overlap its compute, without letting a failed one go unnoticed.

FSDP2 needs `wait()` only to order a stream. What it computes next can reach the program only through
the end of the forward or backward pass, so the check for success is put off until there.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType

import torch

#: How many collectives the host may run ahead of the GPU. Each holds its buffers until it has ended.
RUN_AHEAD = 4

_FSDP2 = "torch.distributed.fsdp._fully_shard."
_GO_BETWEENS = ("aiocomm.torch.", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
# The function that runs a module's hooks. If a release of torch has none, forward passes merely lose overlap.
_RUNS_HOOKS = [
    code
    for code in torch.nn.Module._call_impl.__code__.co_consts
    if isinstance(code, CodeType) and code.co_name == "inner"
]


class Pass:
    """The checks that one forward or backward pass must get through before it returns."""

    def __init__(self) -> None:
        self._checks: deque[Callable[[], object]] = deque()

    def add(self, check: Callable[[], object]) -> None:
        self._checks.append(check)
        if len(self._checks) > RUN_AHEAD:
            self._checks.popleft()()

    def finish(self) -> None:
        checks, self._checks = self._checks, deque()
        for check in checks:
            check()


#: A pass is kept alive by the hook that will finish it.
_passes: weakref.WeakValueDictionary[object, Pass] = weakref.WeakValueDictionary()


def current_pass() -> Pass | None:
    """The pass under way, if it is FSDP2 itself that waits."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame).startswith(_GO_BETWEENS):
        frame = frame.f_back
    if frame is None or not _module_of(frame).startswith(_FSDP2):
        return None
    if (task := torch._C._current_graph_task_id()) >= 0:
        return _pass_for(("backward", task), torch.autograd.Variable._execution_engine.queue_callback)
    outermost = None
    while frame := frame.f_back:
        if frame.f_code in _RUNS_HOOKS:
            outermost = frame
    if outermost is None:
        return None
    module = outermost.f_locals["self"]
    return _pass_for(("forward", id(module)), lambda finish: _after_forward(module, finish))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _pass_for(key: object, at_end: Callable[[Callable[[], None]], object]) -> Pass:
    if (found := _passes.get(key)) is None:
        found = _passes[key] = started = Pass()

        def finish() -> None:
            del _passes[key]
            started.finish()

        at_end(finish)
    return found


def _after_forward(module: torch.nn.Module, finish: Callable[[], None]) -> None:
    def hook(*_: object) -> None:
        handle.remove()
        finish()

    handle = module.register_forward_hook(hook)
