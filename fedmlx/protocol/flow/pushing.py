"""On quick lines, a small blob is pushed: it travels ahead of its manifest, and nobody has to ask for it. No I/O.

That saves a round two round trips, and half of its signed messages. Whatever is lost of it is asked for as usual.
"""

import math
import os
from collections.abc import Collection

from fedmlx.protocol.blobs import Manifest, chunk_address
from fedmlx.protocol.flow.congestion import HORIZON
from fedmlx.protocol.limits import MAX_PUSHED, PACKET_COST, PEER_WINDOW

_LULL = 10.0  # seconds


def small(blob: Manifest) -> bool:
    """If a line has become slow since the last round, this much holds up the messages behind it, once."""
    return blob.size <= MAX_PUSHED / 4 and blob.chunks <= PEER_WINDOW


class Pushing:
    """The coordinator's side: which clients push their updates, and listen on a channel for the next model."""

    def __init__(self) -> None:
        self.channel: bytes | None = None
        self._listeners: set[str] = set()
        self._quick: dict[str, tuple[str, int]] = {}  # the job and the size of each one's last update

    def delivered(self, client: str, job: str, size: int, travel: float) -> None:
        """`travel` is the seconds from its assignment to its update's last chunk, without those of its work."""
        if travel < HORIZON:
            self._quick[client] = (job, size)

    def reaches(self, clients: Collection[str], blob: Manifest) -> bool:
        """Whether to push a blob that these clients need, which has to be all who listen and no others."""
        return small(blob) and bool(clients) and set(clients) == self._listeners <= self._quick.keys()

    def assign(self, clients: Collection[str], job: str, at_work: int, room: float) -> None:
        """Set the `channel` for these clients' new assignments, or none. The line has `room` for all that are at work.

        Each has to have been quick at the same job just before, so one slow round puts an end to it.
        """
        last = [self._quick.pop(client, ("", 0)) for client in clients]
        if any(was != job or at_work * size > min(room, MAX_PUSHED) for was, size in last):
            self.channel, self._listeners = None, set()
        elif self._listeners != set(clients):
            self.channel, self._listeners = os.urandom(16), set(clients)


class EarlyChunks:
    """Chunks whose manifest has not come yet. Anyone can send some, so the oldest blob's give way to newer ones."""

    def __init__(self) -> None:
        self._blobs: dict[bytes | None, list[bytes]] = {}
        self._bytes = 0
        self.began: dict[bytes | None, float] = {}  # when each blob's first chunk came
        self._first = self._last = -math.inf  # when chunks came, since the last lull

    def delay(self, now: float) -> float:
        """How long a message may have been waiting behind pushed chunks, on a line that has become slow."""
        return now - self._first if now < self._last + _LULL else 0.0

    def keep(self, packet: bytes, now: float) -> None:
        self._blobs.setdefault(blob := chunk_address(packet), []).append(packet)
        self.began.setdefault(blob, now)
        self._first, self._last = now - self.delay(now), now
        self._bytes += len(packet) + PACKET_COST
        while self._bytes > 1.25 * MAX_PUSHED:
            self.take(next(iter(self._blobs)))

    def take(self, blob: bytes | None) -> list[bytes]:
        packets = self._blobs.pop(blob, [])
        self.began.pop(blob, None)
        self._bytes -= sum(len(packet) + PACKET_COST for packet in packets)
        return packets
