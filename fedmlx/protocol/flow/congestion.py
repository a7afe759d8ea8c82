"""Congestion control: how many bytes a line should have in flight, learnt from the chunks that cross it.

Each chunk is a measurement: the bytes that were delivered while it was on its way, over the time that it took. A bound
is what its line delivers in `HORIZON` seconds. A line with room to spare delivers sooner than that, so the bound grows
until the line is full, and a control message then waits about that long behind data.
"""

import math
from dataclasses import dataclass

from fedmlx.protocol.limits import FLEET_WINDOW, PEER_WINDOW, WANT

HORIZON = 0.7  # seconds
_FEWEST = 2  # chunks: one that is crossing, and one behind it so that the line does not idle
_GROWTH = 2.5  # times a round trip, while a line shows no sign of filling
_NEAR = 0.025  # seconds within which a peer gains nothing from more than one request's worth of chunks
_QUEUE = 16 * 2**20  # bytes beyond what fills the line. On a very fast one, more would only cost the broker memory.


@dataclass
class PeerBound:
    """For one peer's own line."""

    delivered: int = 0  # bytes
    latency: float = 0.0  # of the last chunk
    _bytes: float = 0.0
    _least: float = math.inf  # latency of its largest chunks, which is the line's own with no queue
    _largest: int = 0

    def chunks(self, chunk_size: int) -> int:
        return int(min(max(self._bytes / chunk_size, _FEWEST), WANT * max(1.0, self._least / _NEAR), PEER_WINDOW))

    def measure(self, latency: float, carried: int, size: int, ahead: int) -> bool:
        """Returns whether the chunk waited longer than the peer's own `ahead` chunks explain."""
        queued = size <= self._largest and latency > max(HORIZON, 1.5 * self._least * (ahead + 1))
        if size > self._largest or (size == self._largest and queued and not ahead):  # or else the line has changed
            self._least, self._largest = latency, size
        elif size == self._largest:
            self._least = min(self._least, latency)
        # On a line where a single chunk takes longer than the horizon, nothing would ever seem to come in time.
        self.latency, horizon = latency, max(HORIZON, 1.75 * self._least)
        bound = carried / latency * horizon
        if carried > size and latency < 1.25 * self._least:
            bound = max(bound, _GROWTH * carried)
        # A chunk that came in time may have had little company, which says nothing against the line.
        self._bytes = max(self._bytes, bound) if latency <= horizon else min(self._bytes, bound)
        return queued


@dataclass
class FleetBound:
    """For all peers together. Slow chunks may mean one slow line that they share, or a slow line for each.

    The rate tells the two apart. If it is still rising, or is far below what has been seen, no shared line is full.
    """

    delivered: int = 0
    latency: float = 1.5
    peak: float = 0.0  # bytes a second, ever
    _bytes: float = 0.0
    _fastest: float = 0.0  # bytes a second
    _lowered_at: float = -math.inf
    _least: float = HORIZON  # latency

    def bytes(self, chunk_size: int) -> float:
        useful = _QUEUE + _GROWTH * self.peak * self._least
        return min(max(self._bytes, _FEWEST * chunk_size), useful, FLEET_WINDOW * chunk_size)

    def measure(self, latency: float, carried: int, queued: bool, now: float) -> None:
        self.latency, rate = latency, carried / latency
        self.peak, self._least = max(self.peak, rate), min(self._least, latency)
        if now - latency < self._lowered_at:  # it set out into the queue that is now draining
            return
        if queued:
            self._bytes, self._fastest, self._lowered_at = min(self._bytes, rate * HORIZON), 0.0, now
            return
        rising = rate > 1.2 * self._fastest
        roomy = rising or rate < 0.5 * self._fastest
        self._bytes = max(self._bytes, rate * HORIZON, _GROWTH * carried * roomy)
        self._fastest = rate if rising else self._fastest

    def fall_silent(self, seconds: float, now: float) -> None:
        """Nothing has arrived for this long, so start again from the fewest chunks."""
        self._bytes, self._fastest, self._lowered_at, self.latency = 0.0, 0.0, now, max(self.latency, seconds)
