"""A client that knows only docs/protocol.md trains with a real coordinator. It uses none of fedmlx's protocol code."""

import asyncio
import base64
import hashlib
import hmac
import math
import os
import struct

import numpy as np
import pytest
import safetensors.numpy
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import msgpack

from fedmlx import parameters
from tests.support import scripted
from tests.support.rig import query, rig, virtual

CHUNK, NUDGE = 0, 2
HELLO, WELCOME, HEARTBEAT, ORDERS, UPDATE, WANT, GOODBYE, PROBE, ECHO = 16, 17, 20, 21, 22, 24, 25, 26, 27
SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def sha256(content):
    return hashlib.sha256(content).digest()


def cut(content, size):
    return [content[at : at + size] for at in range(0, len(content), size)]


def blob_id(manifest):
    return sha256(b"fedmlx blob" + manifest["key"])[:16]


def content_id(manifest):
    return sha256(manifest["digests"])[:16].hex()


def as_blob(content, chunk_size):
    """The manifest, and the packet of each chunk by its number."""
    chunks = level = cut(content, chunk_size)
    while len(level) > 64:
        level = cut(b"".join(map(sha256, level)), chunk_size)
        chunks = level + chunks
    key, digests = os.urandom(32), b"".join(map(sha256, level))
    manifest = {"key": key, "size": len(content), "chunk_size": chunk_size, "digests": digests}
    packets = []
    for number, chunk in enumerate(chunks):
        header = bytes([1, CHUNK]) + blob_id(manifest) + number.to_bytes(4, "big")
        packets.append(header + AESGCM(key).encrypt(number.to_bytes(12, "big"), chunk, header))
    return manifest, packets


class Client:
    """Its broker loses nothing, so it repeats nothing."""

    def __init__(self, link, invite):
        assert invite.startswith("fedmlx1-")
        decoded = base64.urlsafe_b64decode(invite.removeprefix("fedmlx1-") + "==")
        assert sha256(decoded[:-4])[:4] == decoded[-4:]
        _broker, self.coordinator, self.secret = msgpack.decode(decoded[:-4])
        self.signing, self.sealing = Ed25519PrivateKey.generate(), X25519PrivateKey.generate()
        self.keys = self.signing.public_key().public_bytes_raw() + self.sealing.public_key().public_bytes_raw()
        self.id, self.federation = sha256(self.keys)[:16], sha256(self.coordinator)[:16]
        self.session, self.counter, self.seen = os.urandom(16) + bytes(16), 0, {}
        self.welcome, self.orders, self.arrived, self.offered = None, {}, {}, {}
        self.link = link
        link.subscribe(f"fedmlx/{self.federation.hex()}/client/{self.id.hex()}")

    def publish(self, packet):
        self.link.publish(f"fedmlx/{self.federation.hex()}/coordinator", packet)

    def send(self, kind, **fields):
        self.counter += 1
        ids, body = self.federation + self.id + self.federation, msgpack.encode(fields)
        header = bytes([1, kind]) + ids + self.session + struct.pack(">Q", self.counter)
        signature = self.signing.sign(b"fedmlx message" + header + sha256(body))
        recipient = X25519PublicKey.from_public_bytes(self.coordinator[32:])
        self.publish(header + SUITE.encrypt(signature + body, recipient, info=header))

    def beat(self, **fields):
        self.send(HEARTBEAT, version="manual", can=["probes"], follow=True, **fields)

    def opened(self, packet):
        header, kind, counter = packet[:90], packet[1], int.from_bytes(packet[82:90], "big")
        assert header[2:82] == self.federation + self.federation + self.id + self.session
        plain = SUITE.decrypt(packet[90:], self.sealing, info=header)
        sender = Ed25519PublicKey.from_public_bytes(self.coordinator[:32])
        sender.verify(plain[:64], b"fedmlx message" + header + sha256(plain[64:]))
        assert kind == WELCOME or counter > self.seen.get(kind, 0)
        self.seen[kind] = counter
        return msgpack.decode(plain[64:])

    async def until(self, condition):
        while not (result := condition()):
            packet = await self.link.inbox.get()
            if not isinstance(packet, bytes) or packet[1] == NUDGE:
                continue
            if (kind := packet[1]) == CHUNK:
                self.arrived[packet[2:18], int.from_bytes(packet[18:22], "big")] = packet
                continue
            message = self.opened(packet)
            if kind == WELCOME:
                self.welcome, self.session = message, self.session[:16] + message["challenge"]
            elif kind == ORDERS:
                self.orders = message
            elif kind == WANT:
                for number in message["chunks"]:
                    self.publish(self.offered[message["blob"]][number])
            else:
                assert kind == PROBE, message
                self.send(ECHO, blob=message["blob"], number=message["number"])
        return result

    async def join(self, name):
        invite = hmac.digest(self.secret, b"fedmlx invite id", "sha256")[:8].hex()
        proof = hmac.digest(self.secret, b"fedmlx join" + self.federation + self.keys + name.encode(), "sha256")
        self.send(HELLO, name=name, keys=self.keys, invite=invite, proof=proof)
        manifest = (await self.until(lambda: self.welcome))["profile"]
        self.beat(activity="preparing")
        profile = msgpack.decode(await self.fetch(manifest))
        self.beat(ready=content_id(manifest))
        return profile

    async def fetch(self, manifest):
        counts = [math.ceil(manifest["size"] / manifest["chunk_size"])]
        while counts[0] > 64:
            counts.insert(0, math.ceil(32 * counts[0] / manifest["chunk_size"]))
        level, first = manifest["digests"], 0  # each level holds the digests of the next
        for count in counts:
            chunks = []
            for numbers in cut(range(first, first + count), 32):
                self.send(WANT, blob=blob_id(manifest), chunks=list(numbers))
                chunks += [await self.chunk(manifest, number) for number in numbers]
            assert b"".join(map(sha256, chunks)) == level
            level, first = b"".join(chunks), first + count
        return level

    async def chunk(self, manifest, number):
        packet = await self.until(lambda: self.arrived.get((blob_id(manifest), number)))
        return AESGCM(manifest["key"]).decrypt(number.to_bytes(12, "big"), packet[22:], packet[:22])

    async def answer(self, assignment, tensors, **fields):
        """Gives the final verdict."""
        manifest, packets = as_blob(safetensors.numpy.save(tensors), self.welcome["profile"]["chunk_size"])
        self.offered[blob_id(manifest)], token = packets, assignment["token"]
        self.send(UPDATE, token=token, version=assignment["model"]["version"], blob=manifest, **fields)
        await self.until(lambda: self.orders.get("verdicts", {}).get(token, {"outcome": "held"})["outcome"] != "held")
        return self.orders["verdicts"][token]


def compressed(name, change, compression):
    if compression in ("none", "fp16"):
        return {name: change.astype(np.float32 if compression == "none" else np.float16)}
    if compression.startswith("topk:"):
        count = math.ceil(float(compression.removeprefix("topk:")) * change.size)
        places = np.sort(np.argsort(-np.abs(change))[:count])
        return {f"{name}:places": places.astype(np.uint32), f"{name}:values": change[places]}
    scales = np.float32([np.abs(block).max() / (127 if compression == "int8" else 7) for block in cut(change, 256)])
    codes = np.rint(change / scales[np.arange(change.size) // 256]).astype(np.int8)
    if compression == "int4":
        halves = np.pad(codes, (0, codes.size % 2)).view(np.uint8) & 15
        codes = (halves[0::2] << 4 | halves[1::2]).view(np.int8)
    return {f"{name}:codes": codes, f"{name}:scales": scales}


SIZE = 20_000  # in float32, more than 64 chunks of 1,024 bytes, so that the digests form a level of their own
# Multiples of 1/8 up to 7/8, half of them zero: int4, fp16 and topk:0.6 carry these exactly, and int8 nearly.
CHANGE = np.resize(np.float32([7, 0, -3, 0, 1, 0, -7, 0]) / 8, SIZE)


def settings(**tables):
    return scripted.config(1, broker={"chunk_size": 1024}) | tables


async def train_one_round(federation):
    """Gives the client, and the version that it started from with its tensors."""
    client = Client(federation.broker.link(), (await federation.invite()).encode())
    federation.spawn(client.link.run())
    await asyncio.sleep(0.01)  # of virtual time, in which the link connects
    layout = (await client.join("Zoë"))["layout"]["tensors"]
    assert {name: (each["shape"], each["dtype"], each["role"]) for name, each in layout.items()} == {
        "head": ([1], "float32", "trained"),
        "tail": ([SIZE - 1], "float32", "trained"),
    }
    assignment = await client.until(lambda: client.orders.get("assignment"))
    assert (assignment["job"], assignment["round"], assignment.get("broadcast", False)) == ("train", 1, False)
    model = safetensors.numpy.load(await client.fetch(assignment["model"]["blob"]))
    assert scripted.vector(model).tolist() == [0] * SIZE
    compression = assignment["settings"]["compression"]
    update = compressed("head", CHANGE[:1], compression) | compressed("tail", CHANGE[1:], compression)
    assert await client.answer(assignment, update, examples=12, metrics={"loss": 0.5}) == {"outcome": "accepted"}
    return client, assignment["model"], model


@pytest.mark.parametrize("compression", ["none", "fp16", "int8", "int4", "topk:0.6"])
@virtual
async def test_a_client_written_from_the_protocol_page_gets_its_update_accepted(tmp_path, compression):
    async with rig(tmp_path, settings(client={"compression": compression}), scripted.task(SIZE)) as federation:
        client, *_ = await train_one_round(federation)
        await client.until(lambda: client.orders.get("finished"))
        client.send(GOODBYE)
        await federation.running
        (row,) = await federation.history()
    assert row["metrics"] == {"train_loss": 0.5} and row["clients"][0]["name"] == "Zoë"
    half_a_step = 7 / 8 / 127 / 2 if compression == "int8" else 0
    np.testing.assert_allclose(scripted.vector(parameters(federation.state)), CHANGE, rtol=0, atol=half_a_step)
    assert not query(federation.state, "SELECT * FROM refusals")


@virtual
async def test_a_difference_applied_as_the_protocol_page_says_has_the_signed_digest(tmp_path):
    config = settings(server={"optimizer": "sgd", "compression": "int8"})
    async with rig(tmp_path, config, scripted.task(SIZE)) as federation:
        client, start, model = await train_one_round(federation)
        difference = await client.until(lambda: client.orders.get("latest", {}).get("difference"))
        parts = safetensors.numpy.load(await client.fetch(difference["blob"]))
    assert (difference["start"], difference["compression"]) == (content_id(start["blob"]), "int8")
    for name, old in model.items():
        scales = parts[f"difference/{name}:scales"][np.arange(old.size) // 256]
        model[name] = old + parts[f"difference/{name}:codes"] * scales
    listed = "".join(name + sha256(model[name].tobytes()).hex() for name in sorted(model))
    assert sha256(listed.encode()).hex() == difference["digest"]
    np.testing.assert_allclose(scripted.vector(model), CHANGE, atol=0.004)
