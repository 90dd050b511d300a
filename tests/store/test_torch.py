import importlib.util
from pathlib import Path

import pytest

from tests.store.helpers import pass_offline


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
def test_with_torchs_client_and_servers():
    pass_offline(Path(__file__).with_name("with_torch.py"))
