from pathlib import Path

from tests.store.helpers import pass_offline


def test_in_a_network_namespace():
    pass_offline(Path(__file__).with_name("in_namespace.py"))
