"""Finding out which peers on other hosts this rank can still connect to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping

from aiocomm import _net as net
from aiocomm._control.roster import Card
from aiocomm._control.tasks import Tasks
from aiocomm._errors import RendezvousError

#: Attempts overlap, since TCP waits for seconds before it sends a lost request again.
_PAUSE_SECONDS, _ATTEMPT_SECONDS = 0.4, 3.0


async def is_listening(card: Card, seconds: float) -> bool:
    """The kernel answers for a stopped process too, so this tests the network and not the peer."""
    try:
        (await net.dial(card.ip, card.port, timeout=seconds)).close()
    except OSError:
        return False
    except RendezvousError:  # No descriptor is left, which is no fault of the network's.
        pass
    return True


class Probes:
    """Tries each peer until it is reached, and then calls `on_reached`."""

    def __init__(self, peers: Mapping[int, Card], on_reached: Callable[[], None]) -> None:
        self.unreached = dict(peers)
        self._on_reached = on_reached
        self._tasks = Tasks()
        if peers:
            self._tasks.start(self._keep_trying())

    def close(self) -> None:
        self._tasks.cancel()

    async def _keep_trying(self) -> None:
        while self.unreached:
            for peer, card in self.unreached.items():
                self._tasks.start(self._try(peer, card))
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _try(self, peer: int, card: Card) -> None:
        if await is_listening(card, _ATTEMPT_SECONDS) and self.unreached.pop(peer, None) is not None:
            self._on_reached()
