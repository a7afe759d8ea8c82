"""The receiving side of transfers, on a virtual clock, over modelled lines with a rate, a delay, a queue and stalls."""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass
from itertools import count

import pytest

from fedmlx.protocol.blobs import Manifest
from fedmlx.protocol.flow.requests import NO_ECHO, Request, Requests
from fedmlx.protocol.messages import Echo, Probe, Want

CHUNK = 2**18


@dataclass
class Wire:
    mbit: float = math.inf
    queue: float = math.inf  # seconds of backlog beyond which chunks are dropped, as a broker does
    stall: tuple[float, float] = (0, 0)
    free_at: float = 0
    longest_wait: float = 0

    def carry(self, now, size):
        start = max(now, self.free_at)
        if size and start - now > self.queue:
            return None
        self.longest_wait = max(self.longest_wait, start - now)
        start = self.stall[1] if self.stall[0] <= start < self.stall[1] else start
        self.free_at = start + size * 8 / 1e6 / self.mbit
        return self.free_at


class Fleet:
    """Senders that answer at once, each over its own wire and then over one that all share."""

    def __init__(self, own, shared, round_trip, echoes=True, loss=0.0, jitter=0.0, seed=0):
        self.own, self.shared, self.delay, self.loss, self.jitter = own, shared, round_trip / 2, loss, jitter
        self.rng, self.requests = random.Random(seed), Requests(lambda peer: echoes)
        self.now, self._events, self._serial = 0.0, [], count()
        self.sent, self.dropped, self.missing, self.ended, self.gone = Counter(), Counter(), {}, {}, set()

    def at(self, moment, action):
        heapq.heappush(self._events, (moment, next(self._serial), action))

    def _maybe(self, moment, action):
        if moment is None or self.rng.random() < self.loss:
            return False
        self.at(moment + self.delay + self.rng.uniform(0, self.jitter), action)
        return True

    def _post(self, outgoing):
        for peer, message in outgoing:
            self._maybe(self.now, lambda peer=peer, message=message: self._answer(peer, message))

    def _answer(self, peer, message):
        if peer in self.gone:
            return
        if isinstance(message, Probe):
            echo = Echo(message.blob, message.number)
            self._send(peer, 0, lambda: self._post(self.requests.echoed(peer, echo, self.now)))
        for number in message.chunks if isinstance(message, Want) else ():
            self.sent[peer] += 1
            self._send(peer, CHUNK, lambda number=number: self._arrive(peer, number))

    def _send(self, peer, size, arrive):
        def onward():
            if not self._maybe(self.shared.carry(self.now, size), arrive):
                self.dropped[peer] += bool(size)

        self.at(self.own[peer].carry(self.now, size), onward)

    def _arrive(self, peer, number):
        request, missing = self.missing[peer]
        if number in missing:
            missing.remove(number)
            self._post(self.requests.arrived(request, [number], self.now))
            if not missing:
                self.ended[peer] = self.now
                self._post(self.requests.close(request, self.now))

    def _tick(self, request):
        if self.missing[request.peer][1]:
            self._post(self.requests.tick(self.now))
            self.at(self.now + 0.5, lambda: self._tick(request))

    def round(self, chunks):
        """Fetch a blob from each. Returns the seconds that it took."""
        began, self.ended = self.now, {}
        for peer in self.own:
            request = Request(peer, Manifest(self.rng.randbytes(32), chunks * CHUNK, CHUNK, digests(chunks)), self.now)
            self.missing[peer] = request, set(range(chunks))
            self._post(self.requests.want(request, range(chunks), self.now))
            self.at(self.now + 0.5, lambda request=request: self._tick(request))
        while len(self.ended) < len(self.own) - len(self.gone):
            self.now, _, action = heapq.heappop(self._events)
            assert self.now < began + 10_000, "it hangs"
            action()
        return self.now - began


def digests(chunks):
    return bytes(32 * (chunks if chunks <= 64 else 1))


def seconds(chunks, mbit):
    return chunks * CHUNK * 8 / 1e6 / mbit


def wires(*speeds):
    return {f"c{n}": Wire(mbit) for n, mbit in enumerate(speeds)}


@pytest.mark.parametrize("round_trip", [0.02, 0.1, 0.3, 0.9])
@pytest.mark.parametrize("mbit", [1, 20, 200])
def test_one_sender_fills_its_line_and_sends_each_chunk_once(mbit, round_trip):
    fleet, chunks = Fleet(wires(mbit), Wire(), round_trip), 4 * mbit
    first, second = fleet.round(chunks), fleet.round(chunks)
    ideal = seconds(chunks, mbit) + round_trip
    assert second < 1.08 * ideal and first < 1.08 * ideal + 5 * round_trip
    assert fleet.sent == {"c0": 2 * chunks}


@pytest.mark.parametrize("seed", range(30))
def test_any_fleet_fills_a_shared_line_with_no_repeat_and_a_short_queue(seed):
    rng = random.Random(seed)
    mbit, senders, round_trip = rng.choice([1, 2, 5, 20, 100]), rng.randint(2, 40), rng.uniform(0.005, 0.3)
    fleet, chunks = Fleet(wires(*[1000] * senders), Wire(mbit), round_trip), max(4, 10 * mbit // senders)
    times = [fleet.round(chunks) for _ in range(3)]
    assert max(times[1:]) < 1.05 * (seconds(senders * chunks, mbit) + round_trip)
    assert set(fleet.sent.values()) == {3 * chunks}
    assert fleet.shared.longest_wait < max(1.5, seconds(7, mbit))


@pytest.mark.parametrize("seed", range(30))
def test_slow_lines_of_their_own_do_not_wait_for_one_another_or_for_a_fast_one(seed):
    rng = random.Random(seed)
    speeds = [rng.choice([0.5, 1, 2, 10, 500]) for _ in range(rng.randint(2, 20))]
    fleet = Fleet(wires(*speeds), Wire(1000), round_trip := rng.uniform(0.005, 0.2))
    times = [fleet.round(24) for _ in range(3)]
    ideal = max(seconds(24, min(speeds)), seconds(24 * len(speeds), 1000)) + round_trip
    assert max(times[1:]) < 1.15 * ideal and times[0] < 1.4 * ideal + 3
    assert set(fleet.sent.values()) == {72}


@pytest.mark.parametrize("echoes", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_a_stall_costs_its_own_length_and_no_byte(seed, echoes):
    rng = random.Random(seed)
    senders, start, length = rng.randint(1, 8), rng.uniform(0, 8), rng.choice([3, 15])
    fleet = Fleet(wires(*[1000] * senders), Wire(20, stall=(start, start + length)), 0.1, echoes)
    assert fleet.round(chunks := 120 // senders) < seconds(senders * chunks, 20) + length + 1
    assert set(fleet.sent.values()) == {chunks}


def test_the_bound_follows_a_line_that_slows_down_and_recovers():
    fleet = Fleet(wires(*[1000] * 8), Wire(100), 0.05)
    fleet.round(60)
    fleet.shared.mbit = 10
    fleet.round(30)
    fleet.shared.longest_wait = 0
    assert fleet.round(10) < 1.05 * seconds(80, 10) and fleet.shared.longest_wait < 1.5
    fleet.shared.mbit = 100
    assert fleet.round(60) < 1.05 * seconds(480, 100)


@pytest.mark.parametrize("echoes", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_what_is_lost_or_dropped_from_a_full_queue_is_sent_again_and_nothing_else(seed, echoes):
    rng = random.Random(seed)
    shared = Wire(20, queue=rng.choice([0.2, 0.5, math.inf]))
    fleet = Fleet(wires(*[100] * rng.randint(1, 6)), shared, 0.08, echoes, loss=rng.choice([0.02, 0.2]), seed=seed)
    fleet.round(60)
    assert {peer: sent - fleet.dropped[peer] for peer, sent in fleet.sent.items()} == dict.fromkeys(fleet.own, 60)


@pytest.mark.parametrize("seed", range(10))
def test_a_broker_that_reorders_causes_few_repeats(seed):
    fleet = Fleet(wires(50, 50, 50), Wire(), 0.1, jitter=0.08, seed=seed)
    fleet.round(200)
    assert fleet.sent.total() < 1.05 * 600


def test_senders_that_are_gone_hold_up_the_others_only_briefly():
    fleet = Fleet(wires(*[1000] * 8), Wire(20), 0.05)
    fleet.gone = {"c0", "c1", "c2", "c5"}
    assert fleet.round(40) < seconds(160, 20) + 12


def asking(echoes):
    requests = Requests(lambda peer: echoes)
    request = Request("a", Manifest(bytes(32), 4 * CHUNK, CHUNK, digests(4)), 0)
    assert requests.want(request, range(4), 0) == [("a", Want(request.blob, [0, 1]))]
    return requests, request


def test_a_timer_sends_only_probes_and_their_echo_spares_what_is_unsent():
    requests, request = asking(echoes=True)
    sent = [message for now in range(1, 600) for _, message in requests.tick(now)]
    assert len(sent) > 50 and {type(message) for message in sent} == {Probe}
    echo = Echo(request.blob, sent[0].number, unsent=[1])
    assert requests.echoed("b", echo, 600) == []
    assert requests.echoed("a", echo, 600) == [("a", Want(request.blob, [0], again=True))]
    assert requests.echoed("a", echo, 601) == []  # which says nothing of the repeat


def test_a_new_connection_asks_again_at_once_and_a_sign_of_the_peers_only_probes():
    requests, request = asking(echoes=True)
    assert [type(message) for _, message in requests.doubt("a", 0.1)] == [Probe]
    assert requests.reconnected(0.2) == [("a", Want(request.blob, [0, 1], again=True))]


def test_a_peer_that_cannot_echo_is_never_probed_and_is_asked_again_late_or_after_a_sign():
    requests, request = asking(echoes=False)
    again = [("a", Want(request.blob, [0, 1], again=True))]
    assert requests.tick(NO_ECHO - 1) == [] and requests.tick(NO_ECHO) == again
    assert requests.doubt("a", NO_ECHO + 1) == [] and requests.tick(NO_ECHO + 2) == again
