"""Sending a blob once to many receivers, at a pace that they set."""

import math
from collections.abc import Iterable, Sequence

PATIENCE = 1.0  # seconds for which a slow receiver may hold up the others
_NEW_LISTENERS = 100  # receivers that can be expected to start listening in that time
_NEXT_LISTENER = 1.25  # seconds that the start waits after each one, since a slow line tells them one by one


class Broadcast:
    """Each chunk goes out when every receiver that keeps up has asked for it.

    Receivers ask just as they would for a copy of their own. A chunk that went out before a receiver was listening, or
    that it asks for again, is sent to it alone.
    """

    def __init__(self, receivers: Iterable[str]) -> None:
        self.sent = 0
        self._credit: dict[str, int] = {}  # of those who set the pace
        self._receivers: set[str] = set()
        self._listening_from: dict[str, int] = {}
        self.wake_at: float | None = None
        self._listeners = 0  # receivers that were listening when `due` last looked
        self.moved_at = math.inf  # when chunks last went out
        self.ended = False
        self.join(receivers)

    def join(self, receivers: Iterable[str]) -> None:
        self._credit |= dict.fromkeys(receivers, 0)
        self._receivers.update(self._credit)

    def restart_listening(self, receiver: str) -> None:
        """It has missed something, so it cannot count on any chunk that goes out before its next request."""
        self._listening_from.pop(receiver, None)

    def unsent(self, receiver: str) -> range:
        """The chunks that it has asked for, and that wait for other receivers."""
        return range(self.sent, self._credit.get(receiver, 0))

    def end(self) -> dict[str, range]:
        """Send no more to all. Returns what each receiver is still owed."""
        owed = {receiver: self.unsent(receiver) for receiver in self._credit}
        self._credit, self.ended = {}, True
        return owed

    def ask(self, receiver: str, chunks: Sequence[int], again: bool) -> list[int]:
        """Note a request. Returns the chunks that the broadcast will not bring."""
        if receiver not in self._receivers:
            return list(chunks)
        if again:
            self.restart_listening(receiver)
        listening_from = self._listening_from.setdefault(receiver, self.sent)
        if self.ended:
            return [number for number in chunks if not listening_from <= number < self.sent]
        if max(chunks) >= self.sent:
            self._credit[receiver] = max(self._credit.get(receiver, 0), max(chunks) + 1)
        return [number for number in chunks if number < listening_from]

    def due(self, now: float) -> range:
        """The chunks to send to all now. Call it after `ask`, and at `wake_at`."""
        if self.wake_at is not None and not self.sent and len(self._listening_from) > self._listeners:
            self.wake_at = max(self.wake_at, now + _NEXT_LISTENER)
        self._listeners = len(self._listening_from)
        if self.wake_at is not None and now >= self.wake_at:
            self._credit = {receiver: credit for receiver, credit in self._credit.items() if credit > self.sent}
        chunks = range(self.sent, max(self.sent, min(self._credit.values(), default=0)))
        self.sent, self.moved_at = chunks.stop, now if chunks else self.moved_at
        if max(self._credit.values(), default=0) <= self.sent:
            self.wake_at = None
        elif chunks or self.wake_at is None:
            self.wake_at = now + PATIENCE * (1 if self.sent else max(1, len(self._receivers) / _NEW_LISTENERS))
        return chunks
