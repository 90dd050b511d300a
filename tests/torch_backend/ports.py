"""Under `aiocomm run`: a script that never imports aiocomm, and whose libraries pick ports of their own."""

import atexit
import importlib.metadata
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType


def add_up(group=None):
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1), group=group)
    assert total == 3


def last_words():
    add_up()
    add_up(dist.new_group())
    dist.destroy_process_group()
    print("all met")


if __name__ == "__main__":  # the checkpoint's helper process imports this file too
    atexit.register(last_words)  # before any hook of the group's, and so run after them
    dist.init_process_group("aiocomm")
    saved, loaded = {"weights": torch.arange(5.0)}, {"weights": torch.zeros(5)}
    folder = f"{sys.argv[1]}/checkpoint"
    dcp.async_save(
        saved, checkpoint_id=folder, async_checkpointer_type=AsyncCheckpointerType.PROCESS
    ).result()
    dist.barrier()
    dcp.load(loaded, checkpoint_id=folder)
    torch.testing.assert_close(loaded, saved)

    os.environ["MASTER_PORT"] = "12355"
    add_up(dist.new_group())  # which still meets where the default group did
    dist.destroy_process_group()
    dist.init_process_group("aiocomm")
    assert dist.group.WORLD.group.address.endswith(":12355")
    importlib.metadata.entry_points(group="torch.distributed.backends")["aiocomm"].load()()
