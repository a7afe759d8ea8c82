import contextlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmlx.protocol import envelope
from fedmlx.protocol.blobs import Source
from fedmlx.protocol.envelope import BadPacket, Signed
from fedmlx.protocol.keys import Identity
from fedmlx.protocol.messages import KINDS, Update

CLIENT, COORDINATOR = Identity(bytes(range(64))), Identity(bytes(range(64, 128)))
FEDERATION = COORDINATOR.public.id
UPDATE = Update(token="a" * 32, version=3, examples=7, metrics={"loss": 0.5}, blob=Source.of(b"x", 1024).manifest)
PACKET = envelope.pack(UPDATE, CLIENT, COORDINATOR.public, FEDERATION, bytes(32), 1)
RAW = envelope.unseal(PACKET, COORDINATOR).raw
BODY = msgspec.msgpack.encode(UPDATE)


def read(packet):
    envelope.peek(packet, COORDINATOR, FEDERATION)
    signed = envelope.unseal(packet, COORDINATOR)
    signed.verify(CLIENT.public)
    return signed.message()


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@st.composite
def mutations(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=8)) + data[start + draw(st.integers(0, 8)) :]


def test_a_message_arrives_as_it_was_sent():
    assert read(PACKET) == UPDATE


def test_no_byte_of_a_packet_can_change_unnoticed():
    for position in range(len(PACKET)):
        with pytest.raises(BadPacket):
            read(flipped(PACKET, position))


def test_the_signature_alone_covers_every_header_field_and_the_body():
    Signed(RAW).verify(CLIENT.public)
    for position in range(len(RAW)):
        with pytest.raises(BadPacket):
            Signed(flipped(RAW, position)).verify(CLIENT.public)


def test_only_the_recipient_can_unseal():
    with pytest.raises(BadPacket):
        envelope.unseal(PACKET, CLIENT)


@given(st.binary(max_size=400) | mutations(PACKET))
def test_arbitrary_and_mutated_packets_are_refused_cleanly(packet):
    if packet != PACKET:
        with pytest.raises(BadPacket):
            read(packet)


NESTED = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5) | st.binary(max_size=40),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["token", "blob", "size", "chunks", "x"]), inner),
)


@given(st.integers(0, 30), st.binary(max_size=100) | mutations(BODY) | NESTED.map(msgspec.msgpack.encode))
def test_whatever_a_member_signs_decodes_to_its_kind_or_is_refused_cleanly(kind, body):
    with contextlib.suppress(BadPacket):
        message = Signed(RAW[:1] + bytes([kind]) + RAW[2 : -len(BODY)] + body).message()
        assert KINDS[type(message)] == kind


def test_a_body_nested_without_end_is_refused_cleanly():
    with pytest.raises(BadPacket):
        Signed(RAW[: -len(BODY)] + b"\x81\xa1x" + b"\x91" * 30_000).message()


def test_fields_from_a_later_release_are_ignored():
    later = msgspec.msgpack.encode(msgspec.msgpack.decode(BODY) | {"novelty": 1})
    assert Signed(RAW[: -len(BODY)] + later).message() == UPDATE
