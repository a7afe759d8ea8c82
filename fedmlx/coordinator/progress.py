"""Whose transfer is moving, and for how long it has been, so that deadlines and the end of a run can allow for it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

STALLED = 60.0  # seconds without progress after which a transfer no longer counts as moving
_AHEAD = 1.0  # seconds that a moving transfer is allowed in advance


class Progress:
    def __init__(self) -> None:
        self._moved_at: dict[str, float] = {}  # for each client whose transfer is moving
        self._counted_to: dict[str, float] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)  # that have not been taken yet
        self._furthest: defaultdict[str, dict[Hashable, int]] = defaultdict(dict)

    def __contains__(self, client: str) -> bool:
        return client in self._moved_at

    def reached(self, client: str, what: Hashable, position: int, now: float) -> None:
        """Only getting further than before counts, so that starting over again and again cannot hold up a round."""
        if position > self._furthest[client].get(what, -1):
            self._furthest[client][what] = position
            self.moved([client], now)

    def moved(self, clients: Iterable[str], now: float) -> None:
        for client in clients:
            self._counted_to.setdefault(client, now)
            self._moved_at[client] = now
            self.goes_on(client, now)

    def goes_on(self, client: str, now: float) -> None:
        """The client is still at its transfer, so the time until now was spent on it."""
        if client in self and now > self._counted_to[client]:
            self._seconds[client] += now - self._counted_to[client]
            self._counted_to[client] = now

    def ended(self, client: str) -> None:
        self._moved_at.pop(client, None)
        self._counted_to.pop(client, None)

    def check(self, now: float) -> None:
        for client in [client for client, moment in self._moved_at.items() if now > moment + STALLED]:
            self.ended(client)

    def renew(self, client: str, assigned: bool) -> None:
        """The client has a new version to fetch. If it is `assigned` too, earlier transfers earn it no time."""
        self._furthest.pop(client, None)
        if assigned:
            self.ended(client)
            self._seconds.pop(client, None)

    def take(self, now: float) -> dict[str, float]:
        """The seconds that each client has spent on transfers since this was last called."""
        for client in self._moved_at:
            self.goes_on(client, now + _AHEAD)
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
