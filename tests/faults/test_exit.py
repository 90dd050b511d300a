import signal

import pytest

from tests.faults.job import job

pytestmark = pytest.mark.usefixtures("each_link")


async def test_exit_mode_runs_the_handlers_then_logs_the_report_and_ends():
    async with job(3, "has_handlers", False, error_mode="exit") as ranks:
        await ranks.hear("ready")
        ranks[1].signal(signal.SIGKILL)
        for rank in ranks.without(1):
            assert (await rank.hear("handled"))["ranks"] == [1]
            status, log = await rank.exits()
            assert status > 0
            assert "disk full" in log and "rank 1 died" in log


async def test_exit_mode_spares_a_process_whose_handler_recovered():
    async with job(3, "has_handlers", True, error_mode="exit") as ranks:
        await ranks.hear("ready")
        ranks[1].signal(signal.SIGKILL)
        await (others := ranks.without(1)).hear("handled")
        others.proceed()
        assert [said["size"] for said in await others.hear("survived")] == [2, 2]
        assert [(await rank.exits())[0] for rank in others] == [0, 0]


async def test_exit_mode_ends_a_process_whose_loop_is_blocked():
    async with job(2, "one_fails", "allreduce", 1, "block", 0.2, error_mode="exit") as ranks:
        await ranks.hear("ready")
        ranks[1].proceed()
        await ranks[1].hear("blocking")
        ranks[0].proceed()
        for rank in ranks:
            status, log = await rank.exits()
            assert status > 0 and "in next_batch" in log


@pytest.mark.parametrize("state", ["idle", "pending"])
@pytest.mark.parametrize(("leaver", "peer_signal"), [(0, 0), (0, signal.SIGSTOP), (1, signal.SIGSTOP)])
async def test_the_interpreter_exits_with_the_group_open(state, leaver, peer_signal):
    async with job(2, "ends_without_closing", state, timeout=600) as ranks:
        await ranks.hear("ready")
        ranks[1 - leaver].signal(peer_signal)
        ranks[leaver].proceed()
        status, log = await ranks[leaver].exits()
        assert status == 0 and "Traceback" not in log, log


async def test_closing_beside_a_frozen_peer_ends():
    async with job(2, "one_fails", "allreduce", 1, "return", None, timeout=600) as ranks:
        await ranks.hear("ready")
        ranks[0].signal(signal.SIGSTOP)
        ranks[1].proceed()
        assert await ranks[1].exits() == (0, "")
