import asyncio
import signal

import pytest

from tests.faults.job import job
from tests.namespaces import hosts


@pytest.mark.usefixtures("striped")
async def test_only_a_vanished_host_breaks_the_group_however_long_a_loop_is_blocked():
    """One test, so that the half minute that silence takes to count is spent once."""
    await asyncio.gather(vanish_and_block({}), vanish_and_block({"STRIPING_LOG": ""}))


async def vanish_and_block(env):
    with hosts(2) as cut, hosts(2) as whole:
        async with (
            job(2, "blocks_and_returns", network=whole, env=env, timeout=600) as blocked,
            job(
                2, "one_fails", "allreduce", 1, "sleep", None, network=cut, env=env, timeout=600
            ) as vanishing,
        ):
            await blocked[0].hear("blocking")
            await vanishing.hear("ready")
            cut.cut([1])
            vanishing[0].proceed()
            await vanishing[0].hear("issued")
            async with asyncio.timeout(30):
                kind, culprits, text = await vanishing[0].blames()
            assert (kind, culprits) == ("PeerLostError", [1])
            assert "unreachable" in text

            blocked[1].proceed()
            report = await blocked[1].hear("diagnosed")
            assert report["culprits"] == [0]
            assert "in next_batch" in report["text"]
            blocked[0].proceed()
            assert all(done["healthy"] for done in await blocked.hear("done"))


@pytest.mark.usefixtures("each_link")
async def test_a_forked_child_neither_disturbs_the_group_nor_hides_its_parents_death():
    async with job(3, "forks") as ranks:
        assert (await ranks[0].hear("child ended"))["status"] == 7
        await ranks.hear("ready")
        ranks[0].signal(signal.SIGKILL)
        for rank in ranks[1:]:
            assert (await rank.blames())[:2] == ("PeerLostError", [0])
