import math

from aiocomm._engine.transport import tcp, tuning


def force(patch):
    """Have links use three flows and compress, however fast they are. Gives how many flows they did use."""
    widths = set()

    class Insistent(tuning.LinkTuner):
        def __init__(self, uplink):
            super().__init__(uplink)
            self.flows, self.slow, uplink.codec_seconds = 3, True, math.inf

        def look(self, now, sample, flows):
            widths.add(flows)

    patch(tcp, "LinkTuner", Insistent)
    return widths
