import pytest
from msgspec.structs import replace

from aiocomm._control.view import Membership, Newcomer, assign_first_ranks, assign_ranks
from tests.control.recovery.simulation import info


@pytest.mark.parametrize(
    ("progress", "wishes", "slots", "membership"),
    [
        ({0: 5, 2: 6, 3: 6}, {}, "023", Membership((1,), (), (0, 2, 3), 1)),
        ({1: 0, 2: 0, 3: 0}, {"a": None}, "a123", Membership((0,), (0,), (None, 1, 2, 3), 1)),
        ({1: 4, 3: 7}, {"a": 2, "b": 0}, "b1a3", Membership((0, 2), (0, 2), (None, 1, None, 3), 3)),
        ({1: 4, 3: 4}, {"a": 1}, "a13", Membership((0, 2), (0,), (None, 1, 3), 1)),
        ({0: 1, 1: 1, 3: 1}, {"a": 2, "b": 2}, "01a3b", Membership((2,), (2, 4), (0, 1, None, 3, None), 0)),
    ],
)
def test_newcomers_fill_vacated_ranks_and_the_rest_close_up(progress, wishes, slots, membership):
    newcomers = [Newcomer(info(name), wish) for name, wish in wishes.items()]
    assert assign_ranks([*map(info, "0123")], progress, newcomers) == (tuple(map(info, slots)), membership)


def test_ranks_are_dealt_by_host_and_arrival_around_those_claimed():
    arrivals = [(None, "a", "x"), (None, "b", "y"), (1, "c", "y"), (None, "d", "x"), (None, "e", "y")]
    dealt = assign_first_ranks([(rank, replace(info(name), host=host)) for rank, name, host in arrivals])
    assert "".join(each.id for each in dealt) == "acdbe"
