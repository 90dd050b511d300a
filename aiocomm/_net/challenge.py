"""Mutual proof of a shared secret, in three messages of fixed size. No I/O.

    listener -> dialler   challenge      a nonce
    dialler -> listener   answer         a nonce, a proof, and any claim of the dialler's
    listener -> dialler   confirmation   a proof

Each proof covers the role, the purpose, both nonces and the claim, so none can be replayed or
reflected. The dialler proves first, so connecting gives a stranger nothing to guess the secret from.
"""

from __future__ import annotations

import hmac
import os

from aiocomm._errors import RendezvousError

_NONCE_SIZE = 32
_PROOF_SIZE = 32
CHALLENGE_SIZE = _NONCE_SIZE
ANSWER_SIZE = _NONCE_SIZE + _PROOF_SIZE
CONFIRMATION_SIZE = _PROOF_SIZE


class AuthenticationError(RendezvousError):
    """The other end does not hold the same secret."""


class _Party:
    def __init__(self, secret: bytes, purpose: bytes) -> None:
        self._key = hmac.digest(secret, purpose, "sha256")
        self._nonce = os.urandom(_NONCE_SIZE)

    def _prove(self, role: bytes, transcript: bytes) -> bytes:
        return hmac.digest(self._key, role + transcript, "sha256")

    def _check(self, proof: bytes, role: bytes, transcript: bytes) -> None:
        if not hmac.compare_digest(proof, self._prove(role, transcript)):
            raise AuthenticationError("the other end does not hold the same secret")


class Challenger(_Party):
    """The listening end of one connection."""

    @property
    def challenge(self) -> bytes:
        return self._nonce

    def verify(self, answer: bytes) -> bytes:
        """The confirmation to send. Once this returns, the claim in `answer[ANSWER_SIZE:]` is genuine."""
        transcript = self._nonce + answer[:_NONCE_SIZE] + answer[ANSWER_SIZE:]
        self._check(answer[_NONCE_SIZE:ANSWER_SIZE], b"D", transcript)
        return self._prove(b"L", transcript)


class Responder(_Party):
    """The dialling end of one connection."""

    _transcript: bytes

    def answer(self, challenge: bytes, claim: bytes = b"") -> bytes:
        self._transcript = b"".join((challenge, self._nonce, claim))
        return self._nonce + self._prove(b"D", self._transcript) + claim

    def verify(self, confirmation: bytes) -> None:
        self._check(confirmation, b"L", self._transcript)
