"""A party's two key pairs: Ed25519 to sign, X25519 to receive what HPKE has sealed."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
KEYS_SIZE = 64
SIGNATURE_SIZE = 64


@dataclass(frozen=True)
class PublicKeys:
    raw: bytes  # the signing key, then the sealing key

    @cached_property
    def id(self) -> bytes:
        """The party's address. The coordinator's is the federation's id."""
        return hashlib.sha256(self.raw).digest()[:16]

    @cached_property
    def _signing(self) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(self.raw[:32])

    @cached_property
    def _sealing(self) -> X25519PublicKey:
        return X25519PublicKey.from_public_bytes(self.raw[32:])

    def verifies(self, signature: bytes, content: bytes) -> bool:
        try:
            self._signing.verify(signature, content)
        except InvalidSignature:
            return False
        return True

    def seal(self, content: bytes, context: bytes) -> bytes:
        """Raises ValueError for a sealing key that is no valid point."""
        return _SUITE.encrypt(content, self._sealing, info=context)


@dataclass(frozen=True)
class Identity:
    secret: bytes = field(default_factory=lambda: os.urandom(KEYS_SIZE), repr=False)

    @cached_property
    def _signing(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.secret[:32])

    @cached_property
    def _sealing(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.secret[32:])

    @cached_property
    def public(self) -> PublicKeys:
        return PublicKeys(self._signing.public_key().public_bytes_raw() + self._sealing.public_key().public_bytes_raw())

    def sign(self, content: bytes) -> bytes:
        return self._signing.sign(content)

    def unseal(self, sealed: bytes, context: bytes) -> bytes | None:
        try:
            return _SUITE.decrypt(sealed, self._sealing, info=context)
        except (InvalidTag, ValueError):
            return None
