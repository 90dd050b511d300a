"""torch's entry points. One runs in every `import torch`, which should not have to load the package."""

import contextlib
import importlib
import os


def register() -> None:
    """torch 2.14 and later call this when a program first names the backend."""
    importlib.import_module("aiocomm.torch")


def register_under_launcher() -> None:
    """That is too late under `aiocomm run`, whose store torch needs our help to reach."""
    if "AIOCOMM_LAUNCHER" in os.environ:
        # A torch that we cannot serve must still import. `import aiocomm.torch` then says what is wrong.
        with contextlib.suppress(ImportError, AttributeError):
            register()
