"""How slow the network is, by what the kernel knows of the control links."""

from __future__ import annotations

from aiocomm._control.link import Link
from aiocomm._control.mesh import Mesh

#: Seconds between two calls of `Lag.measure`: longer than a kernel delays an acknowledgement.
PERIOD = 0.1
#: Seconds to allow while data is unacknowledged, which is all that a cut link ever shows.
_UNDELIVERED = 0.7
#: Seconds to allow on a link that loses packets: three retransmissions in a row, and some.
_LOSSY = 2.0


def round_trip(mesh: Mesh) -> float:
    """The longest of any link, in seconds."""
    return max((link.health().round_trip for links in mesh.links.values() for link in links), default=0.0)


class Lag:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._written: dict[Link, int] = {}

    def measure(self) -> float:
        """How many seconds the network may add to a question put to every rank."""
        earlier, self._written = self._written, {}
        # The question and its answer cross several links, and a long answer takes several round trips.
        trips, seconds = 3 + self._mesh.size.bit_length(), 0.0
        for links in self._mesh.links.values():
            for link in links:
                health, self._written[link] = link.health(), link.written
                seconds = max(seconds, trips * health.round_trip)
                if health.delivered < earlier.get(link, 0):
                    seconds = max(seconds, _UNDELIVERED)
                elif health.retransmitted and link in earlier:
                    seconds = max(seconds, _LOSSY + 2 * trips * health.round_trip)
        return seconds
