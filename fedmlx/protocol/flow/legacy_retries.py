"""Telling a loss from impatience in the requests of a 0.1 agent, which asks again after two seconds of silence."""

import math

from fedmlx.protocol.messages import Want

_LISTED = 8  # an agent that asks again lists the first this many chunks that it lacks
_STUCK = 30.0  # seconds without progress after which it is believed, since it cannot answer a probe


class LegacyRetries:
    """What one such agent has asked for, of one blob."""

    def __init__(self, blob: bytes, now: float) -> None:
        self.blob = blob
        self._sent: dict[int, None] = {}  # and not known to have arrived, oldest first
        self._moved_at, self._patience, self._impatient = now, _STUCK, False

    def sift(self, want: Want, now: float) -> tuple[list[int], bool]:
        """The chunks that are not on their way already, and whether there is evidence of a loss."""
        self._impatient |= want.again
        if want.again:
            lost = self._lost(want.chunks, now)
        else:  # until its timer has fired, it repeats itself only if it has begun the whole fetch anew
            lost = [] if self._impatient or self._sent.keys().isdisjoint(want.chunks) else list(self._sent)
            self._moved_at = now
        for number in lost:
            del self._sent[number]
        chunks = [number for number in want.chunks if number not in self._sent]
        self._sent.update(dict.fromkeys(chunks))
        return chunks, bool(lost)

    def _lost(self, missing: list[int], now: float) -> list[int]:
        sent, beyond = list(self._sent), max(missing) if len(missing) >= _LISTED else math.inf
        if arrived := [number for number in sent if number < beyond and number not in missing]:
            self._moved_at = now
            for number in arrived:
                del self._sent[number]
            return [number for number in sent[: sent.index(arrived[-1])] if number in missing]  # overtaken
        if now < self._moved_at + self._patience:
            return []
        self._moved_at, self._patience = now, min(2 * self._patience, 4 * _STUCK)
        return sent
