"""Serves those of torch's functional collectives whose C++ kernels cannot reach a Python backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group

from aiocomm.torch.process_group import ProcessGroup

_OPERATORS = torch.ops._c10d_functional
_library = torch.library.Library("_c10d_functional", "IMPL")  # its kernels last as long as it does


def _batch_p2p_ops(
    group: ProcessGroup,
    kinds: Sequence[str],
    peers: Sequence[int],
    tags: Sequence[int],
    tensors: list[Tensor],
) -> list[Tensor]:
    if unknown := set(kinds) - {"isend", "irecv"}:
        raise ValueError(f'a batch takes "isend" and "irecv", not {unknown.pop()!r}')
    return [
        getattr(_OPERATORS, kind)(tensor, peer, tag, group.group_name)
        for kind, peer, tag, tensor in list(zip(kinds, peers, tags, tensors, strict=True))
    ]


def _all_gather_into_tensor_out(group: ProcessGroup, tensor: Tensor, size: int, *, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, tensor))
    return out


def _serve(name: str, kernel: Callable[..., Any], device: str) -> None:
    """Have `kernel` run for our groups. Other groups keep torch's own."""
    torchs_own = torch.library.get_kernel(getattr(_OPERATORS, name).default, device)

    def choose(keys: Any, *arguments: Any, **named: Any) -> Any:
        *rest, group = arguments
        if isinstance(group, str):
            group = _resolve_process_group(group)
        if isinstance(group, ProcessGroup):
            return kernel(group, *rest, **named)
        return torchs_own.call_boxed(keys, *arguments, **named)

    _library.impl(name, choose, device, with_keyset=True)


def serve_operators() -> None:
    for kernel in (_batch_p2p_ops, _all_gather_into_tensor_out):
        if hasattr(_OPERATORS, name := kernel.__name__.lstrip("_")):
            for device in ("CPU", "CUDA"):
                _serve(name, kernel, device)
