"""Sending a blob once to many receivers, at a pace that they set."""

from collections.abc import Iterable, Sequence

PATIENCE = 1.0  # seconds for which a slow receiver may hold up the others
_TUNING_IN = 100  # receivers that can be expected to start listening in that time


class Broadcast:
    """Each chunk goes out when every receiver that keeps up has asked for it.

    Receivers ask just as they would for a copy of their own. A chunk that went out before a receiver was listening, or
    that it asks for again, is sent to it alone.
    """

    def __init__(self, receivers: Iterable[str]) -> None:
        self._sent = 0
        self._credit = dict.fromkeys(receivers, 0)  # of those who set the pace
        self._receivers = set(self._credit)
        self._listening_from: dict[str, int] = {}
        self.wake_at: float | None = None

    def ask(self, receiver: str, chunks: Sequence[int], again: bool) -> list[int]:
        """Note a request. Returns the chunks that the broadcast will not bring."""
        if receiver not in self._receivers:
            return list(chunks)
        listening_from = self._listening_from.setdefault(receiver, self._sent)
        if max(chunks) >= self._sent:
            self._credit[receiver] = max(self._credit.get(receiver, 0), max(chunks) + 1)
        return [number for number in chunks if number < (self._sent if again else listening_from)]

    def due(self, now: float) -> range:
        """The chunks to send to all now. Call it after `ask`, and at `wake_at`."""
        if self.wake_at is not None and now >= self.wake_at:
            self._credit = {receiver: credit for receiver, credit in self._credit.items() if credit > self._sent}
        chunks = range(self._sent, max(self._sent, min(self._credit.values(), default=0)))
        self._sent = chunks.stop
        if max(self._credit.values(), default=0) <= self._sent:
            self.wake_at = None
        elif chunks or self.wake_at is None:
            self.wake_at = now + PATIENCE * (1 if self._sent else max(1, len(self._receivers) / _TUNING_IN))
        return chunks
