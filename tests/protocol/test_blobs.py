import hashlib
import random

import msgspec
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmlx.protocol.blobs import Assembly, Manifest, Source
from fedmlx.protocol.flow.broadcast import PATIENCE, Broadcast


def transfer(source, assembly, rng, loss=0.0, into=b""):
    """Returns what arrives, and the numbers of the chunks that were sent."""
    received, sent, missing = bytearray(into.ljust(source.manifest.size, b"\0")), [], set()

    def write(offset, content):
        received[offset : offset + len(content)] = content

    while not assembly.complete:
        missing |= set(assembly.wanted())
        sent += (numbers := sorted(missing)[:32])
        arriving = [number for number in numbers * 2 if rng.random() >= loss]
        rng.shuffle(arriving)
        missing -= {assembly.accept(source.packet(number), write) for number in arriving}
    return bytes(received), sent


@settings(max_examples=40)
@given(st.integers(1, 5000) | st.sampled_from([1024, 65536, 65537, 2_200_000]), st.integers(0, 99))
def test_a_blob_survives_loss_duplication_and_reordering(size, seed):
    rng = random.Random(seed)
    source = Source.of(content := rng.randbytes(size), 1024)
    assert transfer(source, Assembly(source.manifest), rng, loss=0.5)[0] == content


def test_a_manifest_stays_small_however_long_the_blob():
    manifest = Source.of(bytes(3_000_000), 1024).manifest
    assert manifest.levels == [92 * 32, 2930 * 32, 3_000_000]
    assert len(msgspec.msgpack.encode(manifest)) < 300


def test_chunks_on_the_disk_are_not_sent_again():
    content = random.Random(0).randbytes(4096)
    partial = content[:1024] + bytes(1024) + content[2048:3072]
    on_disk = b"".join(hashlib.sha256(partial[at : at + 1024]).digest() for at in (0, 1024, 2048))
    source = Source.of(content, 1024)
    assert transfer(source, Assembly(source.manifest, on_disk), random.Random(0), into=partial) == (content, [1, 3])


def test_a_member_who_holds_the_key_still_cannot_swap_a_chunk():
    source, written = Source.of(b"genuine", 1024), []
    header = source.packet(0)[:22]
    swapped = header + AESGCM(source.manifest.key).encrypt(bytes(12), b"hostile", header)
    assembly = Assembly(source.manifest)
    assert assembly.accept(swapped, lambda *chunk: written.append(chunk)) is None
    assert assembly.accept(source.packet(0), lambda *chunk: written.append(chunk)) == 0
    assert written == [(0, b"genuine")]


def test_equal_chunks_never_look_alike():
    first, second = Source.of(bytes(2048), 1024), Source.of(bytes(2048), 1024)
    assert len({source.packet(number)[22:-16] for source in (first, second) for number in (0, 1)}) == 4


def test_a_manifest_whose_digests_do_not_fit_its_size_is_invalid():
    with pytest.raises(ValueError, match="do not fit"):
        Manifest(bytes(32), 5000, 1024, bytes(32))


def test_a_broadcast_keeps_to_the_pace_of_all_its_receivers():
    broadcast = Broadcast("ab")
    assert (broadcast.ask("a", [0, 1, 2], False), list(broadcast.due(0))) == ([], [])
    assert (broadcast.ask("b", [0, 1], False), list(broadcast.due(0))) == ([], [0, 1])


def test_a_silent_receiver_holds_up_a_broadcast_only_briefly_and_catches_up_alone():
    broadcast = Broadcast("ab")
    broadcast.ask("a", [0, 1], False)
    assert not broadcast.due(0) and broadcast.wake_at == PATIENCE
    assert list(broadcast.due(PATIENCE)) == [0, 1]
    assert broadcast.ask("b", [0, 1, 2], False) == [0, 1]
    assert broadcast.ask("a", [1], True) == [1]
    assert broadcast.ask("latecomer", [5], False) == [5]


def test_a_broadcast_waits_while_receivers_are_still_tuning_in():
    broadcast = Broadcast("abcd")
    for now, name in enumerate("abc"):
        broadcast.ask(name, [0], again=False)
        assert not broadcast.due(1.1 * now)
    assert list(broadcast.due(broadcast.wake_at)) == [0] and broadcast.moved_at < 4


def test_a_crowd_gets_longer_to_tune_in_but_not_to_keep_up():
    broadcast = Broadcast(map(str, range(1000)))
    for name in "01":
        broadcast.ask(name, [0], again=False)
    assert [list(broadcast.due(now)) for now in (0, 9.9, 10)] == [[], [], [0]]
    broadcast.ask("0", [1], again=False)
    assert [list(broadcast.due(now)) for now in (10, 11)] == [[], [1]]
