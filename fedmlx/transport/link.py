"""What the coordinator and the agent ask of a transport."""

import asyncio
from collections import deque
from enum import Enum
from typing import Protocol

from fedmlx.protocol import packets
from fedmlx.protocol.limits import MAX_PACKET, PACKET_COST

_INBOX_BYTES = 64 * 2**20
_CROWDED = 4 * 2**20


class Status(Enum):
    UP = "up"  # connected, and subscribed
    DOWN = "down"


class Inbox:
    """Packets and changes of status, in order. When it is full, packets are dropped, as a broker would."""

    def __init__(self) -> None:
        self._items: deque[bytes | Status] = deque()
        self._bytes = 0
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()

    @property
    def crowded(self) -> bool:
        """Whether a link that can leave packets at the broker should, until there is `room`."""
        return self._bytes > _CROWDED

    async def room(self) -> None:
        while self.crowded:
            self._emptied.clear()
            await self._emptied.wait()

    def put(self, item: bytes | Status) -> None:
        if isinstance(item, bytes):
            if len(item) > MAX_PACKET or self._bytes > _INBOX_BYTES:
                return
            self._bytes += len(item) + PACKET_COST
        self._items.append(item)
        self._filled.set()

    async def get(self) -> bytes | Status:
        while not self._items:
            self._filled.clear()
            await self._filled.wait()
        return self._pop()

    def further_chunks(self) -> list[bytes]:
        """Take the chunks that are next in line, so that they can be worked on together."""
        chunks = []
        while self._items and isinstance(item := self._items[0], bytes) and packets.kind(item) == packets.CHUNK:
            chunks.append(item)
            self._pop()
        return chunks

    def _pop(self) -> bytes | Status:
        item = self._items.popleft()
        if isinstance(item, bytes):
            self._bytes -= len(item) + PACKET_COST
        self._emptied.set()
        return item


class Link(Protocol):
    """A connection to a broker that mends itself. Any packet may be lost, and is while the link is down.

    Calls take effect in the order in which they are made, so a subscription stands before a later packet leaves.
    Under a `pace`, packets keep their own order, but a change of subscription may overtake them.
    """

    inbox: Inbox

    async def run(self, will: tuple[str, bytes] | None = None) -> None:
        """Stay connected until cancelled. The broker publishes `will`, a topic and a packet, if the link breaks."""

    def subscribe(self, topic: str) -> None:
        """The subscription outlasts reconnections."""

    def unsubscribe(self, topic: str) -> None: ...

    def publish(self, topic: str, packet: bytes) -> None: ...

    async def flush(self) -> None:
        """Wait until all that was published has left, or is lost."""

    def pace(self, per_second: float | None) -> None:
        """Publish no more packets a second than this. The rest wait their turn."""

    def move_on(self) -> None:
        """Nobody answers at this broker, so try the next address, if there is another."""
