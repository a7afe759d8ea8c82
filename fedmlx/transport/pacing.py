"""Keeping to the number of packets a second that a broker takes from one connection."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable

from fedmlx.concurrency import within
from fedmlx.protocol import packets
from fedmlx.protocol.messages import KINDS, Expired, Heartbeat, Hello, Orders, Rejection, Welcome

_WINDOW = 1.1  # a second, and a margin for a packet that takes longer on its way than those after it
# These only say how things stand, so a newer one to the same topic makes one that still waits worthless.
_REPLACEABLE = {packets.NUDGE, *(KINDS[kind] for kind in (Hello, Welcome, Expired, Rejection, Heartbeat, Orders))}


class Pacer:
    """Lets packets out in the order in which they came, no more than `limit` of them in any one second. No I/O."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self.waiting: OrderedDict[Hashable, tuple[str, bytes]] = OrderedDict()
        self._sent: deque[float] = deque()  # when, for those within the window

    def set_rate(self, per_second: float | None, now: float) -> None:
        limit = None if per_second is None else max(1, int(per_second))
        if limit and not self.limit:  # what left until now was not counted, and may have used this second up
            self._sent = deque([now] * limit)
        self.limit = limit

    def reset(self) -> None:
        """For a new connection, which owes nothing to the last."""
        self.waiting.clear()
        self._sent.clear()

    def put(self, topic: str, packet: bytes) -> None:
        kind = packets.kind(packet)
        self.waiting[(topic, kind) if kind in _REPLACEABLE else object()] = topic, packet

    def due(self, now: float) -> list[tuple[str, bytes]]:
        """Take the packets that may leave now."""
        while self._sent and self._sent[0] + _WINDOW <= now + 1e-6:  # a timer may fire that much early
            self._sent.popleft()
        leaving = []
        while self.waiting and not self._full:
            leaving.append(self.waiting.popitem(last=False)[1])
            self._sent.append(now)
        return leaving

    def delay(self, now: float) -> float | None:
        """Seconds until `due` is worth calling, or None if nothing waits."""
        if not self.waiting:
            return None
        return max(0.0, self._sent[0] + _WINDOW - now) if self._full else 0.0

    @property
    def _full(self) -> bool:
        return self.limit is not None and len(self._sent) >= self.limit


class PacedQueue:
    """A `Pacer` on the event loop's clock."""

    def __init__(self) -> None:
        self._pacer = Pacer()
        self._gone = 0  # packets that have left or been dropped
        self._changed, self._moved = asyncio.Event(), asyncio.Event()

    @staticmethod
    def _clock() -> float:
        return asyncio.get_running_loop().time()

    @property
    def in_use(self) -> bool:
        return bool(self._pacer.limit or self._pacer.waiting)

    def set_rate(self, per_second: float | None) -> None:
        self._pacer.set_rate(per_second, self._clock())
        self._changed.set()

    def reset(self) -> None:
        self._gone += len(self._pacer.waiting)
        self._pacer.reset()
        self._moved.set()

    def put(self, topic: str, packet: bytes) -> None:
        self._pacer.put(topic, packet)
        self._changed.set()

    async def run(self, send: Callable[[str, bytes], object], drained: Callable[[], Awaitable[None]]) -> None:
        while True:
            await within(self._pacer.delay(self._clock()), self._changed.wait())
            self._changed.clear()
            await drained()  # or packets would gather behind a slow one, and reach the broker all at once
            for topic, packet in self._pacer.due(self._clock()):
                send(topic, packet)
                self._gone += 1
            self._moved.set()

    async def flush(self) -> None:
        """Wait for the packets that are here now. A busy queue may never be empty."""
        last = self._gone + len(self._pacer.waiting)
        while self._gone < last:
            self._moved.clear()
            await self._moved.wait()
