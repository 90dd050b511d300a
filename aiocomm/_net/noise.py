"""Noise_NNpsk0_25519_AESGCM_SHA256, as revision 34 of the Noise Protocol Framework defines it. No I/O.

    initiator -> responder   psk, e
    responder -> initiator   e, ee

Both ends need the pre-shared key, and the keys that result depend on ephemeral ones too, so traffic that
was recorded stays secret if the pre-shared key gets out later. Names follow the specification's.
"""

from __future__ import annotations

import hashlib
import struct
from typing import TypeAlias

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

Buffer: TypeAlias = bytes | bytearray | memoryview

KEY_SIZE, TAG_SIZE = 32, 16
#: What a handshake message adds to its payload.
OVERHEAD = KEY_SIZE + TAG_SIZE
_NAME = b"Noise_NNpsk0_25519_AESGCM_SHA256"
_nonce = struct.Struct(">4xQ").pack
#: Messages under one key. With records of 512 KiB that is 16 GiB, well inside TLS 1.3's limit for AES-GCM.
REKEY_EVERY = 1 << 16


class TagError(Exception):
    """A message is not the next one that the other end sealed."""


def derive_key(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_SIZE, None, purpose).derive(secret)


class CipherState:
    """One direction of a connection. The nonce counts messages, so they open only in order, and once."""

    def __init__(self, key: bytes) -> None:
        self._aead, self._count = AESGCM(key), 0

    def seal(self, data: Buffer, scratch: memoryview | None = None) -> list[Buffer]:
        """What to send: `TAG_SIZE` more bytes than `data`. They are put in `scratch`, if it is given."""
        nonce = self._next_nonce()
        if scratch is None:
            return [self._aead.encrypt(nonce, data, None)]
        sealed = scratch[: len(data) + TAG_SIZE]
        self._aead.encrypt_into(nonce, data, None, sealed)
        return [sealed]

    def open(self, sealed: memoryview, scratch: memoryview | None = None) -> Buffer:
        """The data, in `scratch` if it is given. After TagError, `scratch` holds bytes not to be trusted."""
        nonce = self._next_nonce()
        try:
            if scratch is None:
                return self._aead.decrypt(nonce, sealed, None)
            data = scratch[: len(sealed) - TAG_SIZE]
            self._aead.decrypt_into(nonce, sealed, None, data)
        except InvalidTag:
            raise TagError from None
        return data

    def _next_nonce(self) -> bytes:
        # Counted before use, so that no exception, not even a signal handler's, can make one repeat.
        count = self._count
        self._count = count + 1
        if count and not count % REKEY_EVERY:
            self._aead = AESGCM(self._aead.encrypt(_nonce(2**64 - 1), bytes(KEY_SIZE), None)[:KEY_SIZE])
        return _nonce(count)


class HandshakeState:
    """The initiator calls `write` and then `read`, the responder the reverse, and both then `split`.

    Each message is under a key of its own, so its nonce is 0.
    """

    def __init__(self, psk: bytes, prologue: bytes) -> None:
        self._chaining_key = self._hash = _NAME  # It is exactly as long as a digest.
        self._ours: X25519PrivateKey | None = None
        self._theirs: X25519PublicKey | None = None
        self._mix_hash(prologue)
        self._chaining_key, digest, self._key = self._hkdf(psk, 3)
        self._mix_hash(digest)

    def write(self, payload: bytes) -> bytes:
        self._ours = X25519PrivateKey.generate()
        public = self._ours.public_key().public_bytes_raw()
        self._mix_ephemeral(public)
        sealed = AESGCM(self._key).encrypt(_nonce(0), payload, self._hash)
        self._mix_hash(sealed)
        return public + sealed

    def read(self, message: bytes) -> bytes:
        """The payload, or TagError."""
        public, sealed = message[:KEY_SIZE], message[KEY_SIZE:]
        self._theirs = X25519PublicKey.from_public_bytes(public)
        self._mix_ephemeral(public)
        try:
            payload = AESGCM(self._key).decrypt(_nonce(0), sealed, self._hash)
        except InvalidTag:
            raise TagError from None
        self._mix_hash(sealed)
        return payload

    def split(self) -> list[bytes]:
        """The keys for what the initiator sends, and for what the responder sends."""
        return self._hkdf(b"", 2)

    def _mix_ephemeral(self, public: bytes) -> None:
        self._mix_hash(public)
        self._mix_key(public)
        if self._ours is not None and self._theirs is not None:
            try:
                self._mix_key(self._ours.exchange(self._theirs))
            except ValueError:  # Their key is of low order.
                raise TagError from None

    def _mix_hash(self, data: bytes) -> None:
        self._hash = hashlib.sha256(self._hash + data).digest()

    def _mix_key(self, material: bytes) -> None:
        self._chaining_key, self._key = self._hkdf(material, 2)

    def _hkdf(self, material: bytes, count: int) -> list[bytes]:
        keys = HKDF(SHA256(), count * KEY_SIZE, self._chaining_key, None).derive(material)
        return [keys[start : start + KEY_SIZE] for start in range(0, len(keys), KEY_SIZE)]
