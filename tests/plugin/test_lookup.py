import sys

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import local_groups


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Register a one-module package whose `Backend` is the plug-in called "extra"."""

    def install(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        record = tmp_path / f"{module}-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[aiocomm.backends]\nextra = {module}:Backend\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "class Backend: protocol_version = 2",
            "is written for version 2, and this aiocomm speaks version 1",
        ),
        ("class Backend: pass", "names no protocol_version"),
        ("from aiocomm.backends import Newer", "cannot be loaded: cannot import name 'Newer'.*version 1"),
    ],
)
def test_a_plugin_for_another_version_is_refused(install, source, message):
    install("extra_backend", source)
    with pytest.raises(ValueError, match=message):
        aiocomm.init_process_group(backend="extra")


def test_two_packages_may_not_claim_one_name(install):
    for module in ("first_backend", "second_backend"):
        install(module, "class Backend: protocol_version = 1")
    with pytest.raises(ValueError, match="first_backend:Backend and second_backend:Backend both claim"):
        aiocomm.init_process_group(backend="extra")


def test_an_unknown_name_lists_the_choices(unix):
    with pytest.raises(ValueError, match="no backend 'unxi': choose from 'auto', 'tcp', 'nccl', 'unix'"):
        aiocomm.init_process_group(backend="unxi")


@pytest.mark.parametrize(
    ("backend", "options", "error", "message"),
    [
        ("unix", {"buffer_bytes": "big"}, ValueError, "Expected `int`, got `str`.*buffer_bytes"),
        (
            "unix",
            {"bufer_bytes": 1},
            ValueError,
            "no option 'bufer_bytes': choose from directory, buffer_bytes",
        ),
        ("unix", 4096, TypeError, "must be a dict or a UnixBackend.Options"),
        ("tcp", {"buffer_bytes": 1}, ValueError, "is built in"),
    ],
)
def test_bad_options_are_refused(unix, backend, options, error, message):
    with pytest.raises(error, match=message):
        aiocomm.init_process_group(backend=backend, backend_options=options)


BARE = """
class Backend:
    protocol_version = 1
    def __init__(self, context, options): self.context = context
    def prepare(self, operation): pass
    def start(self, operation):
        operation.targets[0].host[...] = 7
        self.context.succeed(operation)
    def withdraw(self, operation): pass
    def poll(self): pass
    def abort(self): pass
    async def close(self): pass
"""


async def test_the_bare_protocol_is_enough_and_the_environment_can_choose_it(install, monkeypatch):
    install("bare_backend", BARE)
    monkeypatch.setenv("AIOCOMM_BACKEND", "extra")
    async with local_groups(1) as (pg,):
        assert (await pg.allreduce(np.zeros(2))).tolist() == [7, 7]
    with pytest.raises(ValueError, match="takes no backend_options"):
        aiocomm.init_process_group(backend_options={"fast": True})
