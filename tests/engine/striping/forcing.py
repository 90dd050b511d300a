import math
import socket

from aiocomm._engine.transport import compression, shm, tcp, tuning

FLOWS = 3


def force(patch):
    """Have links compress and grow to three flows, however fast they are. Gives the numbers they used."""
    widths = set()

    class Insistent(tuning.LinkTuner):
        def __init__(self, uplink):
            super().__init__(uplink)
            self.flows, self.slow, uplink.codec_seconds = FLOWS, True, math.inf

        def look(self, now, sample, flows):
            widths.add(flows)

    patch(tcp, "LinkTuner", Insistent)
    return widths


def force_from_the_start(patch, log):
    """The same on one host too, for a link's first frame, and for frames of a KiB.

    Each way in which a frame was sent becomes a line of the file `log`, which outlives a killed process.
    """
    force(patch)
    patch(shm, "SUPPORTED", False)
    patch(compression, "SMALLEST", 1024)
    patch(tcp, "_STRIPE", 256)
    sender, seen = tcp.TcpSender, set()
    connect, arm, queue_stripes = sender.connect, sender.arm, sender._queue_stripes

    def connect_every_flow(link, sock):
        connect(link, sock)
        if sock.family == socket.AF_UNIX:  # a rank's link to itself
            link._tuner.flows = 1
        else:
            link._tune()
            link.sock = link._flows[0].sock if link._width == FLOWS else None

    def queue_and_log(link, body, match_bits, header, compressed):
        before = [flow.unsent.size for flow in link._flows]
        queue_stripes(link, body, match_bits, header, compressed)
        used = sum(flow.unsent.size > size for flow, size in zip(link._flows, before, strict=True))
        if (way := f"flows={used} {compressed=} encrypted={link.sock.session.encrypted}\n") not in seen:
            seen.add(way)
            with open(log, "a") as file:
                file.write(way)

    patch(sender, "connect", connect_every_flow)
    patch(sender, "arm", lambda link: link.sock and arm(link))
    patch(sender, "_queue_stripes", queue_and_log)
