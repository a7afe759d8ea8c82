"""The first two bytes of every packet: the protocol's version, and the packet's kind."""

VERSION = 1

CHUNK = 0
# Anyone can forge these two, so each only prompts a signed message.
WILL = 1  # from the broker, followed by the id of a client whose connection broke
NUDGE = 2  # to a client: send a heartbeat now
# Kinds from 16 are signed and sealed control messages.

NUDGE_PACKET = bytes([VERSION, NUDGE])


def kind(packet: bytes) -> int | None:
    return packet[1] if len(packet) >= 2 and packet[0] == VERSION else None


def will(client: bytes) -> bytes:
    return bytes([VERSION, WILL]) + client
