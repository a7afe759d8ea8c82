"""The chunks in flight in one direction, and whose turn it is to send more within the bounds. It does no I/O."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from fedmlx.protocol.blobs import Manifest
from fedmlx.protocol.flow.congestion import HORIZON, FleetBound, PeerBound
from fedmlx.protocol.limits import FLEET_WINDOW

_LONGEST_PATIENCE = 10.0  # seconds


@dataclass(frozen=True, eq=False)
class Flight:
    """A chunk on its way, and how things stood when it set out."""

    order: int  # among all chunks of its window
    size: int
    time: float
    ahead: int  # chunks that the same peer had in flight
    peer_delivered: int
    fleet_delivered: int


class Transfer:
    """One blob, to or from one peer."""

    def __init__(self, peer: str, manifest: Manifest) -> None:
        self.peer, self.blob, self.chunk_size = peer, manifest.id, manifest.chunk_size
        self._short = manifest.short_chunks
        self.waiting: OrderedDict[int, None] = OrderedDict()  # for room in the window
        self.flying: dict[int, Flight] = {}  # oldest first

    def size(self, number: int) -> int:
        return self._short.get(number, self.chunk_size)

    def before(self, order: int) -> list[int]:
        """The chunks in flight that set out before the one with this order."""
        return [number for number, flight in self.flying.items() if flight.order < order]


@dataclass
class Window:
    """One direction of all transfers. Without `each_peer`, the peers bound their own shares."""

    each_peer: bool = True
    transfers: dict[Transfer, None] = field(default_factory=dict)
    order: int = 0  # that the next chunk gets
    absent: Container[str] = ()  # peers that have gone, and so get no turn
    _fleet: FleetBound = field(default_factory=FleetBound)
    _peers: defaultdict[str, PeerBound] = field(default_factory=lambda: defaultdict(PeerBound))
    _counted: dict[Flight, None] = field(default_factory=dict)  # against the fleet's bound, oldest first
    _bytes: int = 0  # of those
    _arrived_at: float = -math.inf
    _latest_arrival: int = -1  # by order

    @property
    def delay(self) -> float:
        """How long a message may be waiting behind data just now."""
        return self._fleet.latency if self._counted else 0.0

    @property
    def measured(self) -> bool:
        return self._fleet.delivered > 0

    def latency(self, peer: str) -> float:
        return self._peers[peer].latency

    def waiting_peers(self) -> list[str]:
        """The peers that have nothing in flight only because it is not their turn."""
        return [each.peer for each in self.transfers if self._room(each) and not each.flying]

    def proven(self, chunk_size: int) -> float:
        """The part of the fleet's bound that is more than a trial of whether the line has room."""
        return min(self._fleet.bytes(chunk_size), self._fleet.peak * HORIZON)

    def add(self, transfer: Transfer, numbers: Iterable[int]) -> None:
        self.transfers[transfer] = None
        transfer.waiting.update((number, None) for number in numbers if number not in transfer.flying)

    def remove(self, transfer: Transfer) -> None:
        self.transfers.pop(transfer, None)
        self._land(transfer, list(transfer.flying))

    def lost(self, transfer: Transfer, numbers: Iterable[int]) -> None:
        """These go again, before any other."""
        self._land(transfer, numbers := sorted(numbers, reverse=True))
        for number in numbers:
            transfer.waiting[number] = None
            transfer.waiting.move_to_end(number, last=False)

    def arrived(self, transfer: Transfer, numbers: list[int], now: float) -> Flight | None:
        """Returns the last of them to have set out. A broadcast also brings chunks that never did."""
        peer, flights = self._peers[transfer.peer], self._land(transfer, numbers)
        for number in numbers:
            transfer.waiting.pop(number, None)
        for line in (self._fleet, peer):
            line.delivered += sum(map(transfer.size, numbers))
        self._arrived_at = now
        if last := max(flights, key=lambda flight: flight.order, default=None):
            latency, size = max(now - last.time, 1e-6), max(flight.size for flight in flights)
            queued = peer.measure(latency, peer.delivered - last.peer_delivered, size, last.ahead)
            self._fleet.measure(latency, self._fleet.delivered - last.fleet_delivered, queued, now)
            self._latest_arrival = max(self._latest_arrival, last.order)
        return last

    def due(self, now: float) -> dict[Transfer, list[int]]:
        """The chunks that may set out now. Call it after every change, and twice a second while any are waiting."""
        self._pass_over_the_late(now)
        due: dict[Transfer, list[int]] = {}
        # Room is handed out in batches, since each costs a signed message.
        if not self.transfers or self._bytes > 0.75 * self._shared(next(iter(self.transfers)).chunk_size):
            return due
        ready = [t for t in self.transfers if t.waiting and self._room(t) >= min(self._batch(t), len(t.waiting))]
        while ready := sorted(ready, key=lambda each: len(each.flying)):
            sharers = min(len(ready), 4)
            for transfer in list(ready):
                if numbers := self._launch(transfer, sharers, now):
                    due.setdefault(transfer, []).extend(numbers)
                elif transfer.waiting and self._room(transfer):
                    return due  # the fleet's bound is reached
                if not transfer.waiting or not self._room(transfer):
                    ready.remove(transfer)
        return due

    def _shared(self, chunk_size: int) -> float:
        """A transfer that has the line to itself is bounded well enough as a peer."""
        return self._fleet.bytes(chunk_size) if len(self.transfers) > 1 else FLEET_WINDOW * chunk_size

    def _peer_bound(self, transfer: Transfer) -> int:
        """In chunks."""
        return self._peers[transfer.peer].chunks(transfer.chunk_size) if self.each_peer else FLEET_WINDOW

    def _room(self, transfer: Transfer) -> int:
        if not transfer.waiting or transfer.peer in self.absent:
            return 0
        return max(0, self._peer_bound(transfer) - len(transfer.flying))

    def _batch(self, transfer: Transfer) -> int:
        return max(1, self._peer_bound(transfer) // 3)

    def _launch(self, transfer: Transfer, sharers: int, now: float) -> list[int]:
        allowed, numbers = self._shared(transfer.chunk_size), list[int]()
        share = max(1, int(allowed / transfer.chunk_size / sharers))
        for _ in range(min(share, self._room(transfer), len(transfer.waiting))):
            number = next(iter(transfer.waiting))
            if self._bytes + (size := transfer.size(number)) > allowed or len(self._counted) >= FLEET_WINDOW:
                break
            delivered = self._peers[transfer.peer].delivered, self._fleet.delivered
            transfer.flying[number] = flight = Flight(self.order, size, now, len(transfer.flying), *delivered)
            del transfer.waiting[number]
            self._counted[flight] = None
            self._bytes += size
            self.order += 1
            numbers.append(number)
        return numbers

    def _pass_over_the_late(self, now: float) -> None:
        """A chunk that later ones have left far behind is held up on its peer's own line, and need not hold up others.

        If nothing at all arrives, the peers may be gone, or the shared line may have stalled. So then only a little
        more is let in, and it is waited for longer each time.
        """
        patience = max(HORIZON, 2 * self._fleet.latency)
        silent = now > self._arrived_at + patience
        while self._counted and now > (flight := next(iter(self._counted))).time + patience:
            if silent:
                self._fleet.fall_silent(min(patience, _LONGEST_PATIENCE / 2), now)
            elif flight.order > self._latest_arrival:
                break
            self._uncount(flight)

    def _land(self, transfer: Transfer, numbers: Iterable[int]) -> list[Flight]:
        flights = [transfer.flying.pop(number) for number in numbers if number in transfer.flying]
        for flight in flights:
            self._uncount(flight)
        return flights

    def _uncount(self, flight: Flight) -> None:
        if flight in self._counted:
            del self._counted[flight]
            self._bytes -= flight.size
