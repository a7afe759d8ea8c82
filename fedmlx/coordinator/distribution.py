"""The blobs that the coordinator serves: the profile, the base, and the versions that are in use."""

import asyncio
from collections.abc import Collection
from pathlib import Path

import msgspec

from fedmlx.protocol.blobs import Source
from fedmlx.protocol.broadcast import Broadcast
from fedmlx.protocol.messages import Difference, Profile, Release, Want
from fedmlx.protocol.topics import Topics
from fedmlx.transport.link import Link
from fedmlx.transport.transfer import Sender, file_source


class Distribution:
    def __init__(self, link: Link, topics: Topics, profile: Profile, base: Source | None, chunk_size: int) -> None:
        self._topics, self._chunk_size = topics, chunk_size
        self._sender = Sender(link)
        self.profile, self.base = Source.of(msgspec.msgpack.encode(profile), chunk_size), base
        self.releases: dict[int, Release] = {}
        self._sources = {source.id: source for source in (self.profile, base) if source}
        self._broadcasts: dict[bytes, Broadcast] = {}
        self._versions: dict[bytes, int] = {}  # that each blob belongs to
        self._fetched: dict[str, int] = {}  # the version that each client last asked for
        self.model_bytes_sent = 0

    async def run(self) -> None:
        await self._sender.run(self._count)

    def _count(self, source: Source, size: int) -> None:
        self.model_bytes_sent += 0 if source in (self.profile, self.base) else size

    @property
    def budget(self) -> int:
        """The chunks that a client may ask for at each new version: all that it could need, three times over."""
        model = max((release.blob.chunks for release in self.releases.values()), default=0)
        return 3 * (model + self.profile.chunks + (self.base.chunks if self.base else 0))

    async def release(
        self, version: int, number: int, weights: Path, difference: tuple[bytes, str] | None = None, setting: str = ""
    ) -> None:
        """Serve a version under fresh keys, which a client that was revoked before now never learns."""
        sources, shorter = [await file_source(weights, self._chunk_size)], None
        if difference:
            sources.append(await asyncio.to_thread(Source.of, difference[0], self._chunk_size))
            start = self.releases[max(self.releases)].blob.content
            shorter = Difference(start=start, compression=setting, blob=sources[1].manifest, digest=difference[1])
        self.releases[version] = Release(version=version, round=number, blob=sources[0].manifest, difference=shorter)
        self._sources |= {source.id: source for source in sources}
        self._versions |= {source.id: version for source in sources}

    def retain(self, versions: Collection[int]) -> None:
        self.releases = {version: release for version, release in self.releases.items() if version in versions}
        for blob in [blob for blob, version in self._versions.items() if version not in versions]:
            del self._sources[blob], self._versions[blob]
            self._broadcasts.pop(blob, None)

    def broadcast(self, version: int, receivers: Collection[str]) -> set[str]:
        """Start a version's one broadcast, and its difference's. Returns those who should listen to either."""
        release, listening = self.releases[version], set[str]()
        near = {name for name in receivers if release.difference and self._fetched.get(name) == version - 1}
        for blob, group in (
            (release.blob, set(receivers) - near),
            (release.difference and release.difference.blob, near),
        ):
            if blob and len(group) > 1 and blob.id not in self._broadcasts:
                self._broadcasts[blob.id] = Broadcast(sorted(group))
                listening |= group
        return listening

    def serve(self, name: str, topic: str, want: Want) -> None:
        source = self._sources.get(want.blob)
        if source is None or max(want.chunks) >= source.chunks:
            return
        if source.id in self._versions:
            self._fetched[name] = self._versions[source.id]
        broadcast = self._broadcasts.get(source.id)
        self._sender.send(topic, source, broadcast.ask(name, want.chunks, want.again) if broadcast else want.chunks)
        self._advance(source)

    def _advance(self, source: Source, woken_for: float = 0.0) -> None:
        if broadcast := self._broadcasts.get(source.id):
            loop, before = asyncio.get_running_loop(), broadcast.wake_at
            self._sender.send(self._topics.broadcast(source.id), source, broadcast.due(max(loop.time(), woken_for)))
            if broadcast.wake_at not in (None, before):
                loop.call_at(broadcast.wake_at or 0.0, self._wake, source.id, broadcast.wake_at)

    def _wake(self, blob: bytes, moment: float) -> None:
        if source := self._sources.get(blob):
            self._advance(source, moment)
