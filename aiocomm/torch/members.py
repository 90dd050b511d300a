"""Keeps torch's calls to the members that torch knows of.

torch cannot be told of a new rank or size, and DDP and FSDP have built both into their state.
"""

from __future__ import annotations

from aiocomm import blocking
from aiocomm.blocking.group import _Relay
from aiocomm.torch.errors import AbortedError


class FixedMembers(blocking.ProcessGroup):
    """The operations of `group`, until `recover()` or `admit()` changes who is in it."""

    def __init__(self, group: blocking.ProcessGroup) -> None:
        super().__init__(group._group, group._thread)
        self._roster = group._generation.generation.session.roster

    @property
    def _generation(self) -> _Relay:
        # The call goes to the generation that is checked here, even if another thread is recovering.
        relay = super()._generation
        first, now = self._roster, relay.generation.session.roster
        if now is not first and [card.id for card in now.cards] != [card.id for card in first.cards]:
            raise AbortedError(
                f'the members of group "{self.name}" have changed, and torch cannot follow that: it made '
                f"this rank {first.rank} of {len(first.cards)}, and it is now rank {now.rank} of "
                f"{len(now.cards)}. Call destroy_process_group(), then init_process_group() with the new "
                "rank= and world_size=, and wrap the model again"
            )
        return relay
