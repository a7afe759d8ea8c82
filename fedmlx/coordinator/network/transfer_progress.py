"""Whose transfer is moving, and for how long it has been, so that deadlines and the end of a run can allow for it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

STALLED = 60.0  # seconds without progress after which a transfer no longer counts as moving
_AHEAD = 1.0  # seconds that a moving transfer is allowed in advance


@dataclass
class _Moving:
    began: float
    moved_at: float
    counted_to: float


class TransferProgress:
    def __init__(self) -> None:
        self._moving: dict[str, _Moving] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)  # that have not been taken yet
        self._furthest: defaultdict[str, dict[Hashable, int]] = defaultdict(dict)

    def __iter__(self) -> Iterator[str]:
        return iter(self._moving)

    def reached(self, client: str, what: Hashable, position: int, now: float) -> None:
        """Only getting further than before counts, so that starting over again and again cannot hold up a round."""
        if position > self._furthest[client].get(what, -1):
            self._furthest[client][what] = position
            self.moved([client], now)

    def moved(self, clients: Iterable[str], now: float) -> None:
        for client in clients:
            self._moving.setdefault(client, _Moving(now, now, now)).moved_at = now
            self.goes_on(client, now)

    def goes_on(self, client: str, now: float) -> None:
        """The client is still at its transfer, so the time until now was spent on it."""
        if (moving := self._moving.get(client)) and now > moving.counted_to:
            self._seconds[client] += now - moving.counted_to
            moving.counted_to = now

    def finished(self, client: str, now: float) -> None:
        """It did so at some time since its last sign. A long transfer gets the benefit of the doubt."""
        if moving := self._moving.get(client):
            self.goes_on(client, min(now, 2 * moving.counted_to - moving.began))
            self.ended(client)

    def ended(self, client: str) -> None:
        self._moving.pop(client, None)

    def check(self, now: float) -> None:
        for client in [client for client, moving in self._moving.items() if now > moving.moved_at + STALLED]:
            self.ended(client)

    def renew(self, client: str, assigned: bool) -> None:
        """The client has a new version to fetch. If it is `assigned` too, earlier transfers earn it no time."""
        self._furthest.pop(client, None)
        if assigned:
            self.ended(client)
            self._seconds.pop(client, None)

    def take(self, now: float) -> dict[str, float]:
        """The seconds that each client has spent on transfers since this was last called."""
        for client in self._moving:
            self.goes_on(client, now + _AHEAD)
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
