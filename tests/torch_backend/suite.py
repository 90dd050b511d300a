"""Runs torch's own `distributed_test` suite on our backend.

    python -m tests.torch_backend.suite [--ranks N] [--like gloo] [-v] [-k PATTERN]... [Suite.test_name]...

With no names it runs all of it. The ranks of each test are forked, so torch is imported only once.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import unittest
from unittest import mock

from tests.offline import offline

#: torch refuses `monitored_barrier` for any other backend, and the second expects Gloo's own words.
ONLY_GLOO = ("test_monitored_barrier", "test_barrier_timeout")


def build_suite(ranks, selected_as):
    os.environ.update(BACKEND=selected_as, WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")  # read on import
    from torch.testing._internal.common_distributed import DistTestCases

    import aiocomm.torch  # noqa: F401

    for feature in ("plugin", "ddp", "subgroup", "gpu"):
        DistTestCases.backend_feature[feature].add("aiocomm")
    from torch.testing._internal.distributed import distributed_test

    os.environ["BACKEND"] = distributed_test.BACKEND = "aiocomm"

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def _test_accumulate_gradients_no_sync(self, *arguments, **options):
            with mock.patch.object(distributed_test, "BACKEND", "gloo"):  # it has no model for other names
                super()._test_accumulate_gradients_no_sync(*arguments, **options)

    for name in dir(Suite):
        if name.startswith(ONLY_GLOO):
            setattr(Suite, name, unittest.skip("needs Gloo itself")(getattr(Suite, name)))
    return Suite


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--like", default="aiocomm", help="run the tests that torch keeps for this backend")
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    options, rest = parser.parse_known_args()
    if not options.confined:
        sys.exit(subprocess.call(offline([sys.executable, "-m", __spec__.name, "--confined", *sys.argv[1:]])))
    Suite = build_suite(options.ranks, options.like)
    unittest.main(argv=[sys.argv[0], *rest])
