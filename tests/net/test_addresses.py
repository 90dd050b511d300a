import pytest

from aiocomm import _net as net
from aiocomm._errors import RendezvousError


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("tcp://node1:29500", "tcp://node1:29500"),
        (" TCP://Node1:29500/\r\n", "tcp://node1:29500"),
        ("127.0.0.1:0", "tcp://127.0.0.1:0"),
        ("[::1]:80", "tcp://[::1]:80"),
        ("tcp://[fe80::1%eth0]:80", "tcp://[fe80::1%eth0]:80"),
    ],
)
def test_parsing(text, url):
    assert net.parse_address(text).url == url


@pytest.mark.parametrize(
    "text",
    [
        "",
        "node",
        ":80",
        "::1:80",
        "[::1",
        "node:http",
        "node:70000",
        "udp://node:1",
        "node:1/path",
        "a:hunter@b:1",
    ],
)
def test_a_bad_address_gets_the_right_form(text):
    with pytest.raises(ValueError, match="write tcp://host:port") as caught:
        net.parse_address(text)
    assert "hunter" not in str(caught.value)


def test_another_scheme_with_a_default_port():
    assert net.parse_address("etcd://[::1]", "etcd", 2379) == ("::1", 2379)


async def test_loopback():
    assert all(map(net.is_loopback, ["127.0.0.1", "127.0.1.1", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(net.is_loopback, ["0.0.0.0", "::", "192.0.2.1", "127.0.0.1.example"]))
    assert await net.resolve(" [::1] ") == ["::1"]


async def test_a_name_that_cannot_be_resolved():
    with pytest.raises(RendezvousError, match="cannot resolve"):
        await net.resolve("two..dots")


def test_choosing_an_interface(monkeypatch):
    monkeypatch.setenv("AIOCOMM_SOCKET_IFNAME", "")
    assert net.chosen_interface_address() is None
    monkeypatch.setenv("AIOCOMM_SOCKET_IFNAME", " absent0, lo\n")
    assert net.chosen_interface_address() == "127.0.0.1"
    monkeypatch.setenv("AIOCOMM_SOCKET_IFNAME", "absent0")
    with pytest.raises(RendezvousError, match=r"'absent0' does not exist.*has lo"):
        net.chosen_interface_address()


def test_the_trust_rule(monkeypatch):
    monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", "0")
    net.check_exposure("127.0.0.1", "")
    net.check_exposure("0.0.0.0", "token")
    with pytest.raises(RendezvousError, match="AIOCOMM_TOKEN"):
        net.check_exposure("192.0.2.1", "")
    monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", " True\n")
    net.check_exposure("192.0.2.1", "")
    monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", "maybe")
    with pytest.raises(RendezvousError, match="set it to 1 or 0"):
        net.check_exposure("192.0.2.1", "")
