"""What the algorithms between hosts share: stages that run side by side, and the comparison of calls.

Each sends the fewest bytes, in one of two ways. Sending *straight* to every host takes at most two steps on
the network. A *ring* takes a step or two for each host, but keeps a link fuller, because one connection
has it alone: several must be kept level, or the slowest finishes long after the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from aiocomm._engine.lane import Program
from aiocomm._engine.pipeline import PipelinedLane
from aiocomm._engine.runner import IDLE
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import NOTHING, Link


def together(programs: list[Program]) -> Program:
    """Run the programs side by side. One that waits only for another yields no links."""
    while programs:
        waiting: list[Link] = []
        moved = False
        for program in tuple(programs):
            blocked = next(program, IDLE)
            if blocked is None:
                moved = True
                yield None
            elif blocked is IDLE:
                moved = True
                programs.remove(program)
            else:
                waiting += blocked
        if not moved:
            yield waiting


def while_comparing(
    rank: int, topology: Topology, sends_to: Collection[int], hears_from: Collection[int]
) -> Callable[[Any, list[Program]], Program]:
    """Runs programs side by side with a barrier that takes one step on the network.

    The barrier is the butterfly within each host, and then a frame to every other host. No extra frame goes
    to those whom the programs send one without having heard from another host, and who therefore expect one.
    """
    neighbours = topology.neighbours(rank)
    steps = [step for step in topology.butterfly(rank) if step.peer in neighbours]
    column = [peer for peer in topology.column(rank) if peer != rank]
    greeted = [peer for peer in column if peer not in sends_to]
    greeters = [peer for peer in column if peer not in hears_from]

    def hear(lane: PipelinedLane, peer: int) -> Program:
        receiver = lane.receiver(peer)
        while receiver.take() is None:
            yield (receiver,)
        receiver.release()

    def run(lane: PipelinedLane, programs: list[Program]) -> Program:
        for action, peer, _ in steps:
            if action != "absorb":
                lane.sender(peer).post(NOTHING)
            if action != "leave":
                yield from hear(lane, peer)
        for peer in greeted:
            lane.sender(peer).post(NOTHING)
        yield from together([hear(lane, peer) for peer in greeters] + programs)
        for action, peer, _ in reversed(steps):
            if action == "absorb":
                lane.sender(peer).post(NOTHING)
            elif action == "leave":
                yield from hear(lane, peer)

    return run
