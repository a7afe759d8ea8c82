"""The receiving side of transfers: which chunks to ask for, and when one is known to be lost. It does no I/O.

A timer cannot tell loss from a slow line, and a needless repeat makes the line slower still. So a silence, or a chunk
that overtakes another, only sends a `Probe`. The sender's `Echo` travels behind all that it has sent, so whatever is
still missing when the echo comes is lost.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from fedmlx.protocol.blobs import Manifest
from fedmlx.protocol.flow.window import Transfer, Window
from fedmlx.protocol.limits import WANT
from fedmlx.protocol.messages import Echo, Probe, Want

_FIRST_PROBE = 2.0  # seconds of silence; longer than a broadcast waits for a slow receiver
_LONGEST_PAUSE = 8.0  # between probes
_SHORTEST_PAUSE = 0.1  # or a broker that reorders would draw more of them than a client may send
NO_ECHO = 20.0  # seconds of silence after which to ask again of a peer that is too old to answer a probe

Outgoing: TypeAlias = list[tuple[str, Want | Probe]]  # each with the peer that it goes to


def probe_slack(heartbeat: float, max_rate: float | None) -> float:
    """A fleet's slack is reckoned from its heartbeats, so under a limit on the rate probes must be as rare as those."""
    return max(1.0, heartbeat / 5) if max_rate else 1.0


class Request(Transfer):
    def __init__(self, peer: str, manifest: Manifest, now: float) -> None:
        super().__init__(peer, manifest)
        self.asked: set[int] = set()
        self.quiet_since, self.tries = now, 0
        self.probed = 0  # the order up to which a probe has covered its chunks
        self.overtaken_at = -math.inf  # when that last drew a probe
        self.doubted = False


class Requests:
    """`echoes(peer)` says whether it answers probes. Every method that changes something returns what to send."""

    def __init__(self, echoes: Callable[[str], bool]) -> None:
        self.window, self._echoes = Window(), echoes
        self._requests: dict[bytes, Request] = {}
        self.slack = 1.0  # times longer to wait for a sender that serves a crowd

    def want(self, request: Request, numbers: Iterable[int], now: float) -> Outgoing:
        self._requests[request.blob] = request
        self.window.add(request, numbers)
        return self._due(now)

    def close(self, request: Request, now: float) -> Outgoing:
        if self._requests.get(request.blob) is request:
            del self._requests[request.blob]
        self.window.remove(request)
        return self._due(now)

    def arrived(self, request: Request, numbers: list[int], now: float) -> Outgoing:
        last = self.window.arrived(request, numbers, now)
        request.quiet_since, request.tries = now, 0
        oldest = next(iter(request.flying.values()), None)
        overtaken = last and oldest and request.probed <= oldest.order < last.order
        if not (last and overtaken) or (self._echoes(request.peer) and now < request.overtaken_at + _SHORTEST_PAUSE):
            return self._due(now)
        request.overtaken_at = now
        return self._suspect(request, last.order) + self._due(now)

    def echoed(self, peer: str, echo: Echo, now: float) -> Outgoing:
        if (request := self._requests.get(echo.blob)) and request.peer == peer:
            if lost := set(request.before(echo.number)) - set(echo.unsent):
                request.tries = 0
            self.window.lost(request, lost)
        return self._due(now)

    def reconnected(self, now: float) -> Outgoing:
        """This side's connection or session is new, so nothing that it asked for is still coming."""
        for request in self._requests.values():
            request.tries = 0
            self.window.lost(request, list(request.flying))
        return self._due(now)

    def doubt(self, peer: str, now: float) -> Outgoing:
        """The peer's connection may be new. Anyone can forge a sign of that, so it is no evidence."""
        outgoing: Outgoing = []
        for request in [each for each in self._requests.values() if each.peer == peer and each.flying]:
            request.doubted = True
            outgoing += self._suspect(request, self.window.order) if self._echoes(peer) else self.tick(now)
        return outgoing

    def tick(self, now: float) -> Outgoing:
        """Call it twice a second while anything is wanted."""
        outgoing: Outgoing = []
        for request in self._requests.values():
            if request.flying and now >= request.quiet_since + self._patience(request):
                request.quiet_since, request.tries, request.doubted = now, request.tries + 1, False
                outgoing += self._suspect(request, self.window.order)
        return outgoing + self._due(now)

    def _patience(self, request: Request) -> float:
        usual, backoff = 2 * self.window.latency(request.peer), 2.0 ** min(request.tries, 2)
        if self._echoes(request.peer):
            return min(max(_FIRST_PROBE, usual) * backoff, _LONGEST_PAUSE) * self.slack
        return max(_FIRST_PROBE if request.doubted else NO_ECHO * backoff, usual)

    def _suspect(self, request: Request, order: int) -> Outgoing:
        """The chunks that were asked for before `order` may be lost."""
        request.probed = order
        if self._echoes(request.peer):
            return [(request.peer, Probe(blob=request.blob, number=order))]
        self.window.lost(request, request.before(order))
        return []

    def _due(self, now: float) -> Outgoing:
        outgoing: Outgoing = []
        for request, numbers in self.window.due(now).items():
            assert isinstance(request, Request)
            if len(request.flying) == len(numbers):
                request.quiet_since = now
            for again in (True, False):
                alike = [number for number in numbers if (number in request.asked) == again]
                wants = (Want(request.blob, alike[at : at + WANT], again) for at in range(0, len(alike), WANT))
                outgoing += [(request.peer, want) for want in wants]
            request.asked.update(numbers)
        return outgoing
