import math

from aiocomm._engine.transport import tcp, tuning


class Insistent(tuning.LinkTuner):
    """Wants three flows and compression, however fast the link is."""

    def __init__(self, uplink):
        super().__init__(uplink)
        self.flows, self.slow, uplink.codec_seconds = 3, True, math.inf

    def look(self, *_):
        return None


def force(patch):
    patch(tcp, "LinkTuner", Insistent)
