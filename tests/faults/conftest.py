import os
from pathlib import Path

import pytest

from tests.engine.striping import forcing


@pytest.fixture
def striped(monkeypatch, tmp_path):
    """Every rank's links are encrypted, striped and compressed. Some frame must have been all three."""
    folder, log = Path(forcing.__file__).parent, tmp_path / "striping.log"
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{folder.parents[2]}", prepend=os.pathsep)
    monkeypatch.setenv("STRIPING_LOG", str(log))
    yield
    assert f"flows={forcing.FLOWS} compressed=True encrypted=True" in log.read_text()


@pytest.fixture(params=["plain", "striped"])
def each_link(request):
    """With striped links, `job` also gives each rank a host of its own."""
    if request.param == "striped":
        request.getfixturevalue("striped")
