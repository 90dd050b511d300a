"""The matcher against a model that searches two lists."""

import itertools
import random

import pytest

from aiocomm._engine.op import Message, RecvOp
from aiocomm._engine.p2p.matcher import Matcher

PEERS, TAGS = range(3), range(2)


def expected_match(messages, receives, peer, tag):
    line = [each for each in messages if (each.peer, each.tag) == (peer, tag)]
    first = min(line, key=lambda each: each.arrival, default=None)
    receive = next((each for each in receives if each.tag == tag and each.peer in (None, peer)), None)
    return None if first is None or first.taken or receive is None else (first, receive)


@pytest.mark.parametrize("seed", range(30))
def test_the_first_message_of_a_line_goes_to_the_earliest_receive(seed):
    rng, numbers, matcher = random.Random(seed), itertools.count(), Matcher()
    messages, receives, delivered, matches = [], [], [], 0
    for _ in range(400):
        peer, tag, action = rng.choice(PEERS), rng.choice(TAGS), rng.randrange(9)
        taken = [each for each in messages if each.taken]
        if action == 0:
            messages.append(Message(peer, 0, next(numbers), tag, 0, 0, -1, None))
            matcher.enqueue(messages[-1])
        elif action in (1, 2):
            receives.append(RecvOp(None, None, rng.choice([peer, None]), None, tag=tag, number=next(numbers)))
            matcher.post(receives[-1])
        elif action == 3 and receives:
            matcher.unpost(receives.pop(rng.randrange(len(receives))))
        elif action == 4 and taken:  # its receive is withdrawn
            rng.choice(taken).taken = False
        elif action == 5 and taken:
            messages.remove(message := rng.choice(taken))
            matcher.dequeue(message)
            delivered.append(message)
        elif action == 6 and delivered:  # it is given back
            messages.append(message := delivered.pop(rng.randrange(len(delivered))))
            message.taken = False
            matcher.enqueue(message)
        else:
            expected = expected_match(messages, receives, peer, tag)
            assert matcher.match(peer, tag) == expected
            if expected:
                receives.remove(expected[1])
                matches += 1
        assert set(matcher.messages()) == set(messages) and set(matcher.receives()) == set(receives)
        in_order = sorted((each for each in messages if each.tag == tag), key=lambda each: each.arrival)
        assert matcher.senders(tag) == list(dict.fromkeys(each.peer for each in in_order))
    assert matches > 5
