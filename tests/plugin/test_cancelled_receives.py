"""A receive whose data comes through a backend is cancelled like any other."""

import pytest

from tests.group import test_cancelled_receives as receives


@pytest.mark.parametrize("way", [receives.work, receives.task, receives.timeout, receives.task_group])
async def test_no_message_is_lost_repeated_or_overtaken(way, unix):
    await receives.sweep(way, [receives.Arrays(8), receives.Trees(8)], backend="unix")
