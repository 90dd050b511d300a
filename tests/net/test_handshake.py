import pytest

from aiocomm._net import handshake


def parties(secret=b"secret", purpose=b"link"):
    return handshake.Challenger(b"secret", b"link"), handshake.Responder(secret, purpose)


def test_both_ends_prove_the_secret_in_fixed_sizes():
    listener, dialler = parties()
    answer = dialler.answer(listener.challenge, b"rank 3")
    confirmation = listener.verify(answer)
    dialler.verify(confirmation)
    assert answer[handshake.ANSWER_SIZE :] == b"rank 3"
    assert (len(listener.challenge), len(confirmation)) == (
        handshake.CHALLENGE_SIZE,
        handshake.CONFIRMATION_SIZE,
    )


@pytest.mark.parametrize("difference", [{"secret": b"other"}, {"purpose": b"store"}])
def test_another_secret_or_purpose_fails(difference):
    listener, dialler = parties(**difference)
    with pytest.raises(handshake.AuthenticationError):
        listener.verify(dialler.answer(listener.challenge))


def test_every_byte_of_an_answer_counts():
    listener, dialler = parties()
    answer = dialler.answer(listener.challenge, b"rank 3")
    for at in range(len(answer)):
        for changed in (answer[:at], answer[:at] + bytes([answer[at] ^ 1]) + answer[at + 1 :]):
            with pytest.raises(handshake.AuthenticationError):
                listener.verify(changed)


def test_proofs_cannot_be_replayed_or_reflected():
    (listener, dialler), (later_listener, later_dialler) = parties(), parties()
    answer = dialler.answer(listener.challenge)
    later_dialler.answer(listener.challenge)
    for verify, proof in [
        (later_listener.verify, answer),
        (later_dialler.verify, listener.verify(answer)),
        (dialler.verify, answer[-handshake.CONFIRMATION_SIZE :]),
    ]:
        with pytest.raises(handshake.AuthenticationError):
            verify(proof)
