"""On quick lines, a small blob is pushed: it travels ahead of its manifest, and nobody has to ask for it. No I/O.

That saves a round two round trips, and half of its signed messages. Whatever is lost of it is asked for as usual.
"""

import os
from collections.abc import Collection

from fedmlx.protocol.blobs import Manifest, chunk_address
from fedmlx.protocol.flow.congestion import HORIZON
from fedmlx.protocol.limits import MAX_PUSHED, PEER_WINDOW

_PACKET_COST = 1024  # so that a flood of tiny packets is bounded too


def small(blob: Manifest) -> bool:
    """If a line has become slow since the last round, this much holds up the messages behind it, once."""
    return blob.size <= MAX_PUSHED / 4 and blob.chunks <= PEER_WINDOW


class Pushing:
    """The coordinator's side: which clients push their updates, and listen on a channel for the next model."""

    def __init__(self) -> None:
        self.channel: bytes | None = None
        self._listeners: set[str] = set()
        self._quick: dict[str, int] = {}  # the size of each one's last update

    def delivered(self, client: str, size: int, travel: float) -> None:
        """`travel` is the seconds from its assignment to its update's last chunk, without those of its work."""
        if travel < HORIZON:
            self._quick[client] = size

    def reaches(self, clients: Collection[str], blob: Manifest) -> bool:
        """Whether to push a blob that these clients need, which has to be all who listen and no others."""
        return small(blob) and bool(clients) and set(clients) == self._listeners <= self._quick.keys()

    def assign(self, clients: Collection[str], at_work: int, room: float) -> None:
        """Set the `channel` for these clients' new assignments, or none. The line has `room` for all that are at work.

        Each has to prove quick anew, so one slow round puts an end to it.
        """
        sizes = [self._quick.pop(client, None) for client in clients]
        if None in sizes or at_work * max(filter(None, sizes), default=0) > min(room, MAX_PUSHED):
            self.channel, self._listeners = None, set()
        elif self._listeners != set(clients):
            self.channel, self._listeners = os.urandom(16), set(clients)


class EarlyChunks:
    """Chunks whose manifest has not come yet. Anyone can send some, so the oldest blob's give way to newer ones."""

    def __init__(self) -> None:
        self._blobs: dict[bytes | None, list[bytes]] = {}
        self._bytes = 0

    def keep(self, packet: bytes) -> None:
        self._blobs.setdefault(chunk_address(packet), []).append(packet)
        self._bytes += len(packet) + _PACKET_COST
        while self._bytes > 1.25 * MAX_PUSHED:
            self.take(next(iter(self._blobs)))

    def take(self, blob: bytes | None) -> list[bytes]:
        packets = self._blobs.pop(blob, [])
        self._bytes -= sum(len(packet) + _PACKET_COST for packet in packets)
        return packets
