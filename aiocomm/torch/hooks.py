"""Communication hooks for DistributedDataParallel."""

# DDP compares a hook's annotations with its own types, so they must not be postponed here.
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from aiocomm._arrays import Compression, compression_of
from aiocomm.torch.process_group import ProcessGroup

CommHook: TypeAlias = Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]


def compression_hook(compress: Compression | None) -> CommHook:
    """A hook that averages gradients with `compress`, as `aiocomm.ProcessGroup.allreduce` takes it.

        model.register_comm_hook(None, aiocomm.torch.compression_hook("int8"))

    The first argument of `register_comm_hook` is the model's process group, or None for the default one.
    """
    compress = compression_of(compress)

    def average(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, ProcessGroup):
            raise TypeError(
                f"compression_hook needs a process group of aiocomm's, not {group!r}: call "
                'dist.init_process_group("aiocomm"), and give register_comm_hook that group or None'
            )
        buffer = bucket.buffer()
        if buffer.is_sparse:
            work = group.allreduce([buffer.div_(group.size())])
        else:
            # As arrays of their own, one parameter's large gradients do not set the scale for the next's.
            work = group.average([buffer] if buffer.is_cuda else bucket.gradients(), compress)

        def unless_failed(done: torch.futures.Future[Any]) -> torch.Tensor:
            done.value()
            return buffer

        return work.get_future().then(unless_failed)

    return average
