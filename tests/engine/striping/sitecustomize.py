"""With this folder on PYTHONPATH, every process's TCP links stripe and compress from the start."""

from tests.engine.striping.forcing import force

force(setattr)
