"""A broker in memory, for simulations."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from fedmlx.transport.link import Inbox, Status


class Hop(Protocol):
    """A stretch of the way between a link and the broker."""

    def carry(self, size: int, arrive: Callable[[], object]) -> None: ...


class MemoryBroker:
    """`delays(topic, packet)` says when copies of a packet reach a subscriber. With none, it is lost."""

    def __init__(self, delays: Callable[[str, bytes], Sequence[float]] = lambda topic, packet: (0.0,)) -> None:
        self._delays = delays
        self.subscribers: defaultdict[str, dict[MemoryLink, None]] = defaultdict(dict)  # ordered, so runs repeat

    def link(self, inward: Sequence[Hop] = (), outward: Sequence[Hop] = ()) -> "MemoryLink":
        return MemoryLink(self, inward, outward)

    def publish(self, topic: str, packet: bytes) -> None:
        for link in self.subscribers.get(topic, ()):
            for delay in self._delays(topic, packet):
                if delay:
                    asyncio.get_running_loop().call_later(delay, link.deliver, packet)
                else:
                    link.deliver(packet)


class MemoryLink:
    def __init__(self, broker: MemoryBroker, inward: Sequence[Hop], outward: Sequence[Hop]) -> None:
        self.inbox = Inbox()
        self._broker, self._inward, self._outward = broker, inward, outward
        self._connection = 0
        self._topics: set[str] = set()
        self._up = False
        self._outages: asyncio.Queue[float] = asyncio.Queue()

    async def run(self, will: tuple[str, bytes] | None = None) -> None:
        try:
            while True:
                self._up = True
                self.inbox.put(Status.UP)
                seconds = await self._outages.get()
                self.inbox.put(Status.DOWN)
                if will:
                    self._broker.publish(*will)
                await asyncio.sleep(seconds)
        finally:
            self._up = False
            for topic in list(self._topics):
                self.unsubscribe(topic)

    def cut(self, seconds: float) -> None:
        """Break the connection for a while, as a closed lid does."""
        if self._up:
            self._up, self._connection = False, self._connection + 1
            self._outages.put_nowait(seconds)

    def deliver(self, packet: bytes) -> None:
        if self._up:
            self._travel(self._inward, len(packet), self._connection, partial(self.inbox.put, packet))

    def _travel(self, hops: Sequence[Hop], size: int, connection: int, arrive: Callable[[], object]) -> None:
        """What is on its way when its connection breaks is lost."""
        if connection != self._connection:
            return
        if hops:
            hops[0].carry(size, partial(self._travel, hops[1:], size, connection, arrive))
        else:
            arrive()

    def subscribe(self, topic: str) -> None:
        self._topics.add(topic)
        self._broker.subscribers[topic][self] = None

    def unsubscribe(self, topic: str) -> None:
        self._topics.discard(topic)
        self._broker.subscribers[topic].pop(self, None)
        if not self._broker.subscribers[topic]:
            del self._broker.subscribers[topic]

    def publish(self, topic: str, packet: bytes) -> None:
        if self._up:
            self._travel(self._outward, len(packet), self._connection, partial(self._broker.publish, topic, packet))

    async def flush(self) -> None:
        await asyncio.sleep(0)

    def pace(self, per_second: float | None) -> None:
        """This broker takes any rate."""

    def move_on(self) -> None:
        """There is no other broker."""
