"""Under `aiocomm run`, a program may set MASTER_ADDR and MASTER_PORT itself."""

import pytest

from tests.cli.test_run_groups import in_group
from tests.offline import offline

SUM = in_group("print('sum', (await pg.allreduce(np.ones(1, int)))[0], 'at', pg.address)", timeout=20)


def test_on_a_port_of_its_own_rank_0_hosts_the_store(launch):
    job = launch("-n 2", f"os.environ['MASTER_PORT'] = '12355'\n{SUM}", under=offline([])).finish()
    assert job.out.count("sum 2 at tcp://127.0.0.1:12355") == 2, job.err


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2"])
def test_the_launchers_port_means_the_launchers_store_under_any_name(launch, host):
    job = launch("-n 2", f"os.environ['MASTER_ADDR'] = {host!r}\n{SUM}").finish()
    assert job.out.count("sum 2 at tcp://127.0.0.1:") == 2, job.err
