"""What torch's dispatcher does around the calls of a C++ backend, and a Python backend must do itself.

It keeps the compiler out, answers dry runs, warns of gradients that stop at a collective, and tells the
profiler.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import profiler

from aiocomm.torch import profiling
from aiocomm.torch.work import Work

C = TypeVar("C", bound=type)
Method = TypeVar("Method", bound=Callable[..., Work])

#: What the methods were called before torch 2.13.
OLD_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_NOT_TRACED = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def never_compiled(cls: C) -> C:
    """Keep `torch.compile` out of the methods and all that they call.

    `torch.compiler.disable` would import the compiler, which takes seconds, and slow every call.
    """
    for method in filter(inspect.isfunction, vars(cls).values()):
        eval_frame.set_code_exec_strategy(method.__code__, _NOT_TRACED)
        method._torchdynamo_disable = True  # type: ignore[attr-defined]
    return cls


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a call on `tensor` needs nothing of `dispatched`."""
    return type(tensor) is Tensor and not (
        tensor.requires_grad or tensor.is_meta or profiler._is_profiler_enabled
    )


def dispatched(event: str, *, inputs: int = 0, in_graph: bool = False) -> Callable[[Method], Method]:
    """For a method of the group, which the profiler shows as `event`.

    Its first argument has the outputs, and the one at `inputs` the inputs. With `in_graph`, the outputs
    require gradients if the inputs do, as torch has it for some collectives.
    """

    def decorate(method: Method) -> Method:
        name = method.__name__.lstrip("_")

        @functools.wraps(method)
        def call(group: Any, *arguments: Any, **named: Any) -> Any:
            for first in arguments[: inputs + 1] or (None,):  # a list's first tensor stands for all
                while type(first) is list and first:
                    first = first[0]
                if not is_ordinary(first):
                    return with_care(group, arguments, named)
            return method(group, *arguments, **named)

        def with_care(group: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
            tensors = _tensors_in(arguments[: inputs + 1])
            if any(tensor.is_meta or is_fake(tensor) for tensor in tensors):
                return _dry_run(group, name)(*arguments, **named)
            if not tensors and torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
                return Work.of_all([])
            given = _tensors_in(arguments[inputs : inputs + 1])
            if torch.is_grad_enabled():
                _warn_in_backward(_tensors_in(arguments[:1]) if event != "send" else [], given, in_graph)
            start = functools.partial(method, group, *arguments, **named)
            if not profiler._is_profiler_enabled:
                return start()
            synchronous = not all(getattr(each, "asyncOp", True) for each in (*arguments, *named.values()))
            return profiling.record(event, given, start, synchronous=synchronous)

        return cast(Method, call)

    return decorate


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, (list, tuple)):
            tensors += _tensors_in(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors


def _dry_run(group: Any, name: str) -> Any:
    """A group with no backend does go through the dispatcher, where tracers and estimators see the call."""
    empty = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    return getattr(empty, name, None) or getattr(empty, OLD_NAMES[name])


def _warn_in_backward(outputs: list[Tensor], inputs: list[Tensor], in_graph: bool) -> None:
    for output in outputs:
        if output.requires_grad:
            if _warn not in (output._backward_hooks or {}).values():
                output.register_hook(_warn)
        elif in_graph and output.is_floating_point() and any(each.requires_grad for each in inputs):
            if output._is_view() or output.is_inference():  # autograd may refuse to give it a history
                _warn(None)
            else:
                _DeadEnd.apply(output, *inputs)


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _warn(_: object) -> None:
    warnings.warn(
        "a gradient stops at a collective, for which an autograd kernel was not registered: the other ranks "
        "get no gradient from its output. Use torch.distributed.nn.functional if they should, or else call "
        "the collective under torch.no_grad()",
        stacklevel=1,
    )


class _DeadEnd(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        _warn(gradient)
        return (None,) * len(context.needs_input_grad)
