"""The versions that are in use, each with its manifests, whichever way they then reach the clients."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from fedmlx.protocol.blobs import Source
from fedmlx.protocol.messages import Difference, Release
from fedmlx.transport.transfer import file_source


class Releases(ABC):
    def __init__(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self.releases: dict[int, Release] = {}
        self.model_bytes_sent = 0

    async def release(
        self,
        version: int,
        number: int,
        weights: Path,
        difference: tuple[bytes, str] | None = None,
        setting: str = "",
        *,
        digests: bytes | None = None,
    ) -> None:
        """Serve a version under fresh keys, which a client that was revoked before now never learns."""
        sources, shorter = [await file_source(weights, self._chunk_size, digests)], None
        if difference:
            sources.append(await asyncio.to_thread(Source.of, difference[0], self._chunk_size))
            start = self.releases[max(self.releases)].blob.content
            shorter = Difference(start=start, compression=setting, blob=sources[1].manifest, digest=difference[1])
        self.releases[version] = Release(version=version, round=number, blob=sources[0].manifest, difference=shorter)
        await self._keep(version, weights, sources)

    @abstractmethod
    async def _keep(self, version: int, weights: Path, sources: Sequence[Source]) -> None:
        """Whatever it takes to hand that version out."""
