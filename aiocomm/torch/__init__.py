"""Importing this registers the torch.distributed backend "aiocomm"."""

import torch.distributed as dist

from aiocomm.torch import functional, launcher
from aiocomm.torch.dispatch import never_compiled
from aiocomm.torch.elastic import Elastic
from aiocomm.torch.hooks import compression_hook
from aiocomm.torch.joining import Options, create_group
from aiocomm.torch.process_group import NAME, ProcessGroup
from aiocomm.torch.work import Work

__all__ = ["Elastic", "Options", "ProcessGroup", "compression_hook"]

dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])
launcher.wrap_rendezvous()
functional.serve_operators()
never_compiled(Work)
