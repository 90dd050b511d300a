"""Steps and bytes of allreduce at sizes that no one machine can run, beside the lower bounds.

    python benchmarks/schedules.py

It runs the real algorithms, on one thread, over links that only count. A step is a frame that waits for
the one before it, so the count is the longest such chain; frames that one rank sends to a peer without
hearing from anyone in between overlap. The bounds are log2(p) steps, and 2n(p-1)/p bytes from each rank.
"""

import collections
import math

import harness
import numpy as np
from tabulate import tabulate

from aiocomm._arrays import ReduceOp, dtype_of
from aiocomm._engine.algorithms import select
from aiocomm._engine.lane import Lane
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.multiplex import MuxFrame


class CountingLane(Lane):
    def __init__(self, rank, topology, wires):
        self.rank, self.topology, self.size, self.match_bits = rank, topology, topology.size, 0
        self.wires, self.began = wires, {}
        self.depth = self.sent = self.sent_far = 0
        self.peers, self.hops, self.hops_back = set(), [], []

    def measure(self):
        return 0.0, 0.0

    def sender(self, peer):
        self.peers.add(peer)
        return CountingLink(
            self, self.wires[self.rank, peer], peer not in self.topology.neighbours(self.rank)
        )

    def receiver(self, peer):
        return CountingLink(self, self.wires[peer, self.rank], False, peer)


class CountingLink:
    def __init__(self, lane, wire, far, peer=None):
        self.lane, self.wire, self.far, self.peer = lane, wire, far, peer

    def has_room(self):
        return True

    def read_ahead(self):
        return False

    def post(self, data, stage=0, key=0, form=0):
        self.lane.sent += data.nbytes
        self.lane.sent_far += data.nbytes * self.far
        # Later pieces overlap the earlier ones, so only the first of each stage can lengthen the chain.
        depth = self.lane.depth + 1 if stage == 0 else self.lane.began.setdefault(stage, self.lane.depth + 1)
        self.wire.append((depth, MuxFrame(data.view(np.uint8), 0, 0, key, stage, form)))

    def put(self, data, match_bits, staged=None):
        self.post(data)
        return True

    put_by_reference = put

    def stage(self, data):
        return None

    def receive(self, stage):
        if not self.wire or self.wire[0][1].stage != stage:
            return None
        depth, frame = self.wire.popleft()
        self.lane.depth = max(self.lane.depth, depth)
        return frame

    receive_first = receive

    def take(self, layout=None):
        frame = self.receive(0)
        return frame and (frame.payload.view(layout.dtype) if layout else frame.payload)

    def release(self):
        pass


def count(ranks, per_host, nbytes):
    topology, wires = (
        Topology([rank // per_host for rank in range(ranks)]),
        collections.defaultdict(collections.deque),
    )
    lanes = [CountingLane(rank, topology, wires) for rank in range(ranks)]
    data = np.zeros(nbytes // 4, "f4")  # only its size matters, so all ranks share it
    call = topology, dtype_of(data.dtype), ReduceOp.SUM, data.shape
    programs = [select.allreduce_of(lane.rank, *call)(lane, data) for lane in lanes]
    while programs:
        programs = [program for program in programs if advance(program)]
    hosts = len(topology.hosts)
    far = max(sum(lanes[rank].sent_far for rank in host) for host in topology.hosts)
    return (
        max(lane.depth for lane in lanes),
        max(lane.sent for lane in lanes) / (2 * nbytes * (ranks - 1) / ranks),
        far / (2 * nbytes * (hosts - 1) / hosts) if hosts > 1 else None,
        max(len(lane.peers) for lane in lanes),
    )


def advance(program):
    """Run until it waits, and say whether it has more to do."""
    return any(blocked is not None for blocked in program)


def main():
    rows = []
    for ranks, per_host in [
        (3, 3),
        (7, 7),
        (8, 8),
        (24, 8),
        (64, 8),
        (100, 1),
        (1000, 8),
        (4096, 8),
        (4096, 1),
    ]:
        steps, *_ = count(ranks, per_host, 8)
        rows.append([ranks, per_host, math.ceil(math.log2(ranks)), steps, *count(ranks, per_host, 2 << 20)])
    large = harness.size_label(2 << 20)
    headers = ["Ranks", "On a host", "log2 p", "Steps, 8 B", f"Steps, {large}", "Rank's bytes / bound",
               "Host's bytes / bound", "Peers"]  # fmt: skip
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
