"""The one line that lets a client join."""

import base64
import hashlib
import hmac
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from fedmlx.errors import FedmlxError
from fedmlx.protocol.keys import KEYS_SIZE, PublicKeys

_PREFIX = "fedmlx1-"


class BrokerAccess(Struct, frozen=True, omit_defaults=True):
    """Release 0.1.0 reads the first four fields, and ignores the rest."""

    url: str
    username: str | None = None
    password: str | None = None
    ca: str | None = None  # PEM
    alpn: str | None = None
    other_urls: tuple[str, ...] = ()  # of the same broker or cluster
    max_rate: Annotated[float, Meta(ge=1)] | None = None  # for `doctor`, which gets no welcome to learn it from

    def nodes(self) -> list["BrokerAccess"]:
        """One for each address, with no more than it takes to connect there."""
        return [replace(self, url=url, other_urls=(), max_rate=None) for url in (self.url, *self.other_urls)]


class Invite(Struct, frozen=True, array_like=True):
    broker: BrokerAccess
    coordinator: Annotated[bytes, Meta(min_length=KEYS_SIZE, max_length=KEYS_SIZE)]
    secret: bytes

    def encode(self) -> str:
        body = msgspec.msgpack.encode(self)
        return _PREFIX + base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")

    @classmethod
    def decode(cls, code: str) -> "Invite":
        code = "".join(code.split())  # mail and chat programs wrap long lines
        if not code.startswith(_PREFIX):
            raise FedmlxError(f"that is not an invite, which starts with {_PREFIX}; get one from `fedmlx invite DIR`")
        with suppress(ValueError, msgspec.DecodeError):
            data = base64.urlsafe_b64decode(code.removeprefix(_PREFIX) + "==")
            if _checksum(data[:-4]) == data[-4:]:
                return msgspec.msgpack.decode(data[:-4], type=cls)
        raise FedmlxError("the invite is cut short or mistyped; copy the whole line again")


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:4]


def invite_id(secret: bytes) -> str:
    return hmac.digest(secret, b"fedmlx invite id", "sha256")[:8].hex()


def join_proof(secret: bytes, federation: bytes, keys: PublicKeys, name: str) -> bytes:
    """Shows that the sender knows the secret, and is of no use to anyone with another name or other keys."""
    return hmac.digest(secret, b"fedmlx join" + federation + keys.raw + name.encode(), "sha256")
