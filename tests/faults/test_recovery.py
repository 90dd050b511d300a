"""The faults of recovery that meet arrays on their way, again over striped and compressed links."""

import pytest

from tests.control.recovery import test_faults as plain

pytestmark = pytest.mark.usefixtures("striped")

test_survivors = plain.test_the_survivors_go_on_without_rank_0_and_its_store
test_replacement = plain.test_a_replacement_takes_the_vacated_rank
test_death_during_recovery = plain.test_a_death_during_recovery_is_dropped_at_once
test_frozen_rank = plain.test_a_frozen_rank_is_fenced_out_even_after_the_others_have_gone
test_late_rank = plain.test_a_rank_blamed_for_a_timeout_stays_if_it_comes_in_time
