"""Keeps torch's calls to the members that torch knows of.

torch cannot be told of a new rank or size, and DDP and FSDP have built both into their state.
"""

from __future__ import annotations

from aiocomm import blocking
from aiocomm._group.communicator import Communicator
from aiocomm.blocking.group import unwrap
from aiocomm.torch.errors import AbortedError


class FixedMembers(blocking.ProcessGroup):
    """The operations of `group`, until `recover()` or `admit()` changes who is in it."""

    def __init__(self, group: blocking.ProcessGroup) -> None:
        super().__init__(*unwrap(group))

    def _follow(self, before: Communicator, current: Communicator) -> None:
        first, now = before.control.view, current.control.view
        if [peer.id for peer in now.peers] != [peer.id for peer in first.peers]:
            raise AbortedError(
                f'the members of group "{self.name}" have changed, and torch cannot follow that: it made '
                f"this rank {first.rank} of {len(first.peers)}, and it is now rank {now.rank} of "
                f"{len(now.peers)}. Call destroy_process_group(), then init_process_group() with the new "
                "rank= and world_size=, and wrap the model again"
            )
