"""Signing and sealing control messages.

A packet is a plain header, then the signature and body sealed to the recipient with the header as context. The
signature covers the header and the body's digest. It lies inside the seal, so that nobody can test a guess at a body
against it, and so that what is stored for an audit can be checked with public keys alone.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from fedmlx.causes import Cause
from fedmlx.protocol.keys import SIGNATURE_SIZE, Identity, PublicKeys
from fedmlx.protocol.limits import MAX_MESSAGE
from fedmlx.protocol.messages import KINDS, Message
from fedmlx.protocol.packets import VERSION

_HEADER = struct.Struct("!BB16s16s16s32sQ")
_DECODERS = {number: msgspec.msgpack.Decoder(kind) for kind, number in KINDS.items()}
LARGEST_CONTROL_PACKET = _HEADER.size + 48 + SIGNATURE_SIZE + MAX_MESSAGE


class BadPacket(Exception):
    def __init__(self, code: str, words: str) -> None:
        super().__init__(words)
        self.cause = Cause(code, words)


class Header(NamedTuple):
    version: int
    kind: int
    federation: bytes
    sender: bytes
    recipient: bytes
    session: bytes  # the client's nonce, then the coordinator's challenge
    counter: int


@dataclass(frozen=True)
class Signed:
    """An unsealed packet, whose signature is yet to be checked."""

    raw: bytes  # header, signature, body

    @property
    def header(self) -> Header:
        return Header(*_HEADER.unpack_from(self.raw))

    @property
    def _body(self) -> bytes:
        return self.raw[_HEADER.size + SIGNATURE_SIZE :]

    def verify(self, sender: PublicKeys) -> None:
        signature = self.raw[_HEADER.size : _HEADER.size + SIGNATURE_SIZE]
        content = _signed_content(self.raw[: _HEADER.size], self._body)
        if self.header.sender != sender.id or not sender.verifies(signature, content):
            raise BadPacket("forged", "forged: the signature is not the sender's")

    def message(self) -> Message:
        body, kind = self._body, self.header.kind
        if len(body) > MAX_MESSAGE:
            raise BadPacket("too_large", f"too large: a message may hold {MAX_MESSAGE} bytes")
        if kind not in _DECODERS:
            raise BadPacket("unknown_message", "of a kind that this release does not know")
        try:
            message: Message = _DECODERS[kind].decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise BadPacket("malformed", f"malformed: {error}") from None
        return message


def _signed_content(header: bytes, body: bytes) -> bytes:
    return b"fedmlx message" + header + hashlib.sha256(body).digest()


def sign(
    message: Message, sender: Identity, recipient: PublicKeys, federation: bytes, session: bytes, counter: int
) -> Signed:
    header = _HEADER.pack(VERSION, KINDS[type(message)], federation, sender.public.id, recipient.id, session, counter)
    body = msgspec.msgpack.encode(message)
    return Signed(header + sender.sign(_signed_content(header, body)) + body)


def pack(
    message: Message, sender: Identity, recipient: PublicKeys, federation: bytes, session: bytes, counter: int
) -> bytes:
    raw = sign(message, sender, recipient, federation, session, counter).raw
    return raw[: _HEADER.size] + recipient.seal(raw[_HEADER.size :], raw[: _HEADER.size])


def peek(packet: bytes, recipient: Identity, federation: bytes) -> Header:
    """The header of a packet that is addressed to `recipient`. Nothing vouches for it yet."""
    if len(packet) < _HEADER.size or packet[0] != VERSION:
        raise BadPacket("malformed", f"not a message of protocol version {VERSION}")
    header = Header(*_HEADER.unpack_from(packet))
    if header.federation != federation or header.recipient != recipient.public.id:
        raise BadPacket("foreign", "foreign: meant for another federation or recipient")
    return header


def unseal(packet: bytes, recipient: Identity) -> Signed:
    header = packet[: _HEADER.size]
    content = recipient.unseal(packet[_HEADER.size :], header)
    if content is None or len(content) < SIGNATURE_SIZE:
        raise BadPacket("altered", "altered: the seal does not open")
    return Signed(header + content)


class Counters:
    """Numbers a session's outgoing messages, and lets an incoming one through only if it is the newest of its kind."""

    def __init__(self) -> None:
        self._sent = 0
        self._seen: dict[int, int] = {}

    def next(self) -> int:
        self._sent += 1
        return self._sent

    def admit(self, header: Header) -> bool:
        if header.counter <= self._seen.get(header.kind, 0):
            return False
        self._seen[header.kind] = header.counter
        return True
