"""Lines with a speed and a delay, between the simulated parties and their broker."""

import asyncio
import math
from collections import deque
from collections.abc import Callable

from fedmlx.config import Config
from fedmlx.transport.memory import MemoryBroker, MemoryLink

_OVERHEAD = 90  # bytes of MQTT header and topic around each packet


class Line:
    """One direction of a line. Like TCP it loses nothing and keeps the order, so a full one only makes packets wait."""

    def __init__(self, mbit: float | None = None, delay: float = 0.0) -> None:
        self._rate, self._delay = (mbit or math.inf) * 1e6 / 8, delay
        self.free_at = 0.0
        self._packets: deque[Callable[[], object]] = deque()

    def carry(self, size: int, arrive: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        self.free_at = max(self.free_at, loop.time()) + (size + _OVERHEAD) / self._rate
        self._packets.append(arrive)  # since timers for the same instant fire in any order
        loop.call_at(self.free_at + self._delay, lambda: self._packets.popleft()())


def _down_and_up(down: float | None, up: float | None, delay: float = 0.0) -> tuple[list[Line], list[Line]]:
    return ([Line(down, delay)], [Line(up or down, delay)]) if down or up or delay else ([], [])


class Network:
    """Laid out as `[broker]` says. An outside broker is beyond the coordinator's line, and the embedded one is not."""

    def __init__(self, broker: MemoryBroker, config: Config) -> None:
        self._broker, self._settings, self._embedded = broker, config.simulation, config.broker.listen is not None
        self._down, self._up = _down_and_up(self._settings.coordinator_mbit, self._settings.coordinator_up_mbit)

    def coordinator(self) -> MemoryLink:
        return self._broker.link() if self._embedded else self._broker.link(self._down, self._up)

    def client(self) -> MemoryLink:
        settings = self._settings
        down, up = _down_and_up(settings.client_mbit, settings.client_up_mbit, settings.round_trip_ms / 2000)
        return self._broker.link(self._up + down, up + self._down) if self._embedded else self._broker.link(down, up)
