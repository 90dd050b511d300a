"""With this folder on PYTHONPATH and STRIPING_LOG set, every process's links stripe and compress."""

import os

from tests.engine.striping.forcing import force_from_the_start

if log := os.environ.get("STRIPING_LOG"):
    force_from_the_start(setattr, log)
