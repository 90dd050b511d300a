import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    offline = [
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
        "--disable-pip-version-check",
    ]
    package = Path(__file__).with_name("aiocomm-unix")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", target, package], check=True
    )
    return target


@pytest.fixture
def unix(site, monkeypatch):
    """The plug-in's module, installed for this test and the ranks that it starts."""
    monkeypatch.syspath_prepend(site)
    return __import__("aiocomm_unix")
