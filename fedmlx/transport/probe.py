"""Finding out whether a broker carries packets of a size, since one that does not drops them or hangs up in silence.

A hosted broker may confirm a subscription before it is live, lose a packet, and deliver in any order. So small packets
are repeated until they come back, and one that overtakes the large one proves nothing by itself.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from itertools import count

from fedmlx.concurrency import race, within
from fedmlx.transport.diagnosis import UnsuitableBroker

_TRIES = 3
_LIVE_WITHIN = 10
_GRACE = 1.0  # seconds for a large packet that a small one has overtaken, on top of what the line's speed explains


class Probe:
    """Packets are told apart by their lengths. It outlasts a connection, so that a hang-up counts as a try."""

    def __init__(self, topic: str, size: int) -> None:
        self.topic, self._size, self._tries = topic, size, 0
        self._back: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._lengths = count(1)

    @property
    def passed(self) -> bool:
        return self._back[self._size].is_set()

    def heard(self, packet: bytes) -> None:
        if back := self._back.get(len(packet)):
            back.set()

    async def run(self, send: Callable[[bytes], None]) -> None:
        """`send` publishes to `topic`, to which the connection is subscribed."""
        if not await within(_LIVE_WITHIN, self._echo_small(send)):
            raise UnsuitableBroker(f"does not pass on packets to {self.topic}; its access rules must allow fedmlx/#")
        await race(self._back[self._size].wait(), self._send_large(send))

    async def _send_large(self, send: Callable[[bytes], None]) -> None:
        clock = asyncio.get_running_loop().time
        while self._tries < _TRIES:
            self._tries, began = self._tries + 1, clock()
            send(bytes(self._size))
            await self._echo_small(send)
            await asyncio.sleep(_GRACE + 2 * (clock() - began))
        raise UnsuitableBroker(
            f"does not carry packets of {self._size} bytes; lower broker.chunk_size to 1,000 bytes below its packet "
            "cap, or raise the cap, which must be at least 34,000 bytes"
        )

    async def _echo_small(self, send: Callable[[bytes], None]) -> bool:
        packet, pause = bytes(next(self._lengths)), 0.25
        while True:
            send(packet)
            if await within(pause, self._back[len(packet)].wait()):
                return True
            pause = min(2 * pause, 2)
