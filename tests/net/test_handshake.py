import functools

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from aiocomm import _net as net
from aiocomm._net import noise

MARKERS = net.Markers()


def finish(handshake, data=b""):
    with pytest.raises(StopIteration) as end:
        handshake.send(data)
    return end.value.value


class Meeting:
    """Both ends of a handshake, up to the dialler's answer."""

    def __init__(self, secret=b"secret", purpose=b"link", wishes=(True, True), local=False):
        if local:
            self.listener = net.demand_local_proof(b"secret", b"link", 6, bool)
            self.dialler = net.give_local_proof(secret, purpose, b"rank 3", bool)
        else:
            self.listener = net.demand_proof(b"secret", b"link", MARKERS, 6, encrypt=wishes[0])
            self.dialler = net.give_proof(secret, purpose, MARKERS, b"rank 3", encrypt=wishes[1])
        challenge, answer_size = next(self.listener)
        assert next(self.dialler) == (b"", len(challenge))
        self.answer, awaited = self.dialler.send(challenge)
        assert len(self.answer) == answer_size
        self.confirmation_size = awaited or self.dialler.send(b"")[1]

    def confirm(self, answer):
        """The confirmation, and what the listener ends with."""
        confirmation, _ = self.listener.send(answer)
        return confirmation, finish(self.listener)


@pytest.fixture(params=["noise", "local"])
def meet(request):
    return functools.partial(Meeting, local=request.param == "local")


def flips(data):
    return [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]


@pytest.mark.parametrize("wishes", [(True, True), (True, False), (False, True), (False, False)])
def test_both_ends_get_keys_for_each_way_and_encrypt_if_either_wishes(wishes):
    meeting = Meeting(wishes=wishes)
    confirmation, (listeners, claim) = meeting.confirm(meeting.answer)
    diallers = finish(meeting.dialler, confirmation)
    assert claim == b"rank 3" and claim not in meeting.answer
    assert listeners.encrypted == diallers.encrypted == any(wishes)
    sealed = [b"".join(end.sending.cipher.seal(b"gradients")) for end in (listeners, diallers)]
    assert sealed[0] != sealed[1]
    assert (b"gradients" in sealed[0]) == (not any(wishes))
    for end, message in zip((diallers, listeners), sealed, strict=True):
        assert end.receiving.cipher.open(memoryview(message)) == b"gradients"


def test_a_local_handshake_gives_the_claim_and_no_keys():
    meeting = Meeting(local=True)
    confirmation, proved = meeting.confirm(meeting.answer)
    assert (proved, finish(meeting.dialler, confirmation)) == ((None, b"rank 3"), None)


@pytest.mark.parametrize("difference", [{"secret": b"other"}, {"purpose": b"store"}])
def test_another_secret_or_purpose_fails(meet, difference):
    meeting = meet(**difference)
    with pytest.raises(net.AuthenticationError):
        meeting.confirm(meeting.answer)


def test_every_byte_of_both_messages_counts(meet):
    for at in range(len(meet().answer)):
        with pytest.raises(net.AuthenticationError):
            (meeting := meet()).confirm(flips(meeting.answer)[at])
    for at in range(meet().confirmation_size):
        confirmation, _ = (meeting := meet()).confirm(meeting.answer)
        with pytest.raises(net.AuthenticationError):
            meeting.dialler.send(flips(confirmation)[at])


def test_messages_cannot_be_replayed_or_reflected(meet):
    first, later, mirrored, echoed, weak = (meet() for _ in range(5))
    confirmation, _ = first.confirm(first.answer)
    for take, message in [
        (later.confirm, first.answer),
        (later.dialler.send, confirmation),
        (mirrored.dialler.send, mirrored.answer[: len(confirmation)]),
        (echoed.dialler.send, echoed.answer[-len(confirmation) :]),
        (weak.dialler.send, bytes(len(confirmation))),
    ]:
        with pytest.raises(net.AuthenticationError):
            take(message)


def test_the_bytes_are_those_of_another_implementation_of_noise(monkeypatch):
    """The expected bytes came from the noiseprotocol package, given the same keys."""
    ephemeral = (X25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2))
    monkeypatch.setattr(noise.X25519PrivateKey, "generate", functools.partial(next, ephemeral))
    monkeypatch.setattr(noise, "REKEY_EVERY", 2)
    initiator, responder = (noise.HandshakeState(bytes(range(32)), b"prologue") for _ in range(2))
    assert responder.read(first := initiator.write(b"one")) == b"one"
    assert initiator.read(second := responder.write(b"two")) == b"two"
    assert initiator.split() == responder.split()
    ciphers = [noise.CipherState(key) for key in initiator.split()]
    transport = [ciphers[way].seal(b"data")[0] for way in (1, 0, 0, 0)]  # The last is after a rekey.
    assert [message[-19:].hex() for message in (first, second, *transport)] == [
        "1e7e075088b072ad17579a2f4c1ad395c87a87",
        "a422315f20f4928d71628cb0bba85182560381",
        "f7e61f2aabd1aee2df43eec30c44b4b23d9283",
        "df956f28b5ab6746c09c8af5bf95a65b1d2ff5",
        "c88cb7f0fc574b07ef1a4914f1db346c60dd7b",
        "810a84d016029e946b3d5b7a33c9aad0b905bd",
    ]
