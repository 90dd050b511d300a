import random

import pytest

from aiocomm._diagnostics.recorder import State
from aiocomm._engine.op import RecvState
from aiocomm._engine.p2p.scope import Phase
from aiocomm._group.state import GroupState, Health

#: Each machine's final states.
ENDS = {
    State: {"cancelled", "timeout", "failed", "aborted"},
    RecvState: {"over"},
    Phase: {"running"},
    GroupState: {"closed"},
    Health: {"settled"},
}


@pytest.mark.parametrize("machine", ENDS)
def test_random_walks_reach_every_state_and_end_only_in_final_ones(machine):
    rng, states, reached, ends = random.Random(1), list(machine), set(), set()
    for _ in range(200):
        state = states[0]
        for _ in range(100):
            reached.add(state)
            if (wanted := rng.choice(states)) in state.successors:
                state = state.to(wanted)
                assert state is wanted and state is not states[0]
            elif rng.random() < 0.1:
                with pytest.raises(RuntimeError, match=f"cannot go from {state} to {wanted}"):
                    state.to(wanted)
        ends.add(state)
    assert reached == set(states) and ends == ENDS[machine]
