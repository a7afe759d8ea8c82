"""The coordinator's side of downloads: which of the chunks that clients ask for go out, and when. It does no I/O.

A broadcast is one stream, paced by its receivers. Copies for single clients share one window, and each batch of them is
followed by a `Probe`, whose `Echo` says that it has been delivered.

From the embedded broker every client's copy crosses the coordinator's line. There a broadcast saves only CPU time, and
one chunk of it may fill the line many times over, so it gives way to single copies on a line that proves slow.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from fedmlx.protocol.blobs import Manifest
from fedmlx.protocol.flow.broadcast import Broadcast
from fedmlx.protocol.flow.congestion import HORIZON
from fedmlx.protocol.flow.legacy_retries import LegacyRetries
from fedmlx.protocol.flow.window import Transfer, Window
from fedmlx.protocol.limits import MAX_MESSAGE, PEER_WINDOW
from fedmlx.protocol.messages import Echo, Probe, Want

_POLL = 0.5  # seconds


class Batch(NamedTuple):
    client: str | None  # None for a broadcast
    blob: bytes
    chunks: Collection[int]
    probe: Probe | None = None  # to go behind them


class DownloadScheduler:
    """`echoes(client)` says whether it answers probes. Call `due` after any other method, and at `wake_at`."""

    def __init__(self, echoes: Callable[[str], bool], embedded: bool) -> None:
        self.window, self._echoes, self._embedded = Window(each_peer=False), echoes, embedded
        self._copies: dict[str, Transfer] = {}  # a client fetches one blob at a time
        self._retries: dict[str, LegacyRetries] = {}
        self._broadcasts: dict[bytes, Broadcast] = {}  # each blob's latest
        self._listening: dict[bytes, dict[str, Broadcast]] = {}
        self._at_once: list[Batch] = []

    def broadcast(self, manifest: Manifest, clients: Collection[str]) -> None:
        """Send a blob to these clients together, unless that is no saving or its last broadcast is in mid-course."""
        listening, earlier = self._listening.setdefault(manifest.id, {}), self._broadcasts.get(manifest.id)
        joining = sorted(set(clients) - listening.keys())
        if self._too_wide(manifest, joining):
            return
        if earlier and not earlier.sent:
            earlier.join(joining)
        elif len(joining) > 1 and (earlier is None or earlier.sent >= manifest.chunks):
            self._broadcasts[manifest.id] = Broadcast(joining)
        else:
            return
        listening |= dict.fromkeys(joining, self._broadcasts[manifest.id])

    def listens(self, client: str, blob: bytes) -> bool:
        return client in self._listening.get(blob, ())

    def _too_wide(self, manifest: Manifest, clients: Collection[str]) -> bool:
        """Whether the line is known to have no room for a broadcast's first chunks, in a copy for each client."""
        first = min(manifest.size, 2 * manifest.chunk_size) * sum(map(self._echoes, clients))
        return self._embedded and self.window.measured and first > self.window.proven(manifest.chunk_size)

    def want(self, client: str, manifest: Manifest, want: Want, now: float) -> None:
        chunks, again = want.chunks, want.again
        if not self._echoes(client):
            if client not in self._retries or self._retries[client].blob != want.blob:
                self._retries[client] = LegacyRetries(want.blob, now)
            chunks, again = self._retries[client].sift(want, now)
        if chunks and (broadcast := self._listening.get(want.blob, {}).get(client)):
            if self._embedded and not self.window.measured and now > broadcast.moved_at + HORIZON:
                for other, owed in broadcast.end().items():  # the line has proved slow
                    self._copy(other, manifest, owed)
            chunks = broadcast.ask(client, chunks, again)
        self._copy(client, manifest, chunks, again)

    def _copy(self, client: str, manifest: Manifest, chunks: Collection[int], again: bool = False) -> None:
        if not chunks:
            return
        if not self._echoes(client) or manifest.size <= MAX_MESSAGE:  # which no window could measure, or need hold back
            self._at_once.append(Batch(client, manifest.id, chunks))
            return
        if client not in self._copies or self._copies[client].blob != manifest.id:
            self._drop_copy(client)
            self._copies[client] = Transfer(client, manifest)
        copy = self._copies[client]
        self.window.lost(copy, [number for number in chunks if again or number in copy.flying])
        self.window.add(copy, chunks)

    def answer(self, client: str, probe: Probe) -> Echo:
        """To go behind all chunks that were `due` so far."""
        copy, broadcast = self._copies.get(client), self._listening.get(probe.blob, {}).get(client)
        unsent = [*(copy.waiting if copy and copy.blob == probe.blob else ())]
        unsent += broadcast.unsent(client)[:PEER_WINDOW] if broadcast else ()
        return Echo(blob=probe.blob, number=probe.number, unsent=unsent[: 2 * PEER_WINDOW])

    def echoed(self, client: str, echo: Echo, now: float) -> None:
        copy = self._copies.get(client)
        if copy and copy.blob == echo.blob and (numbers := copy.before(echo.number)):
            self.window.arrived(copy, numbers, now)
            if not copy.waiting and not copy.flying:
                self._drop_copy(client)

    def forget(self, client: str) -> None:
        """Its connection, or the coordinator's, is new, so nothing that it was sent is still on its way."""
        self._drop_copy(client)
        self._retries.pop(client, None)
        for listening in self._listening.values():
            if client in listening:
                listening[client].restart_listening(client)

    def retire(self, blob: bytes) -> None:
        self._broadcasts.pop(blob, None)
        self._listening.pop(blob, None)
        for client in [client for client, copy in self._copies.items() if copy.blob == blob]:
            self._drop_copy(client)

    def _drop_copy(self, client: str) -> None:
        if copy := self._copies.pop(client, None):
            self.window.remove(copy)

    def due(self, now: float) -> list[Batch]:
        batches, self._at_once = self._at_once, []
        for copy, chunks in self.window.due(now).items():
            batches.append(Batch(copy.peer, copy.blob, chunks, Probe(blob=copy.blob, number=self.window.order)))
        return batches + [Batch(None, blob, due) for blob, each in self._broadcasts.items() if (due := each.due(now))]

    def wake_at(self, now: float) -> float | None:
        moments = [each.wake_at for each in self._broadcasts.values() if each.wake_at is not None]
        return min(moments + [now + _POLL] * any(copy.waiting for copy in self._copies.values()), default=None)
