"""Blobs on the move: files as sources, chunks onto a link, and chunks from a link into a file."""

import asyncio
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

from fedmlx import files
from fedmlx.concurrency import within
from fedmlx.protocol.blobs import Assembly, Manifest, Source, chunk_address, chunk_digests
from fedmlx.protocol.messages import Want
from fedmlx.transport.link import Link

_SHORTEST_WAIT = 2.0  # longer than a broadcast waits for a slow receiver
_LONGEST_WAIT = 30.0
_ANY_TIME = nullcontext()


async def file_source(path: Path, chunk_size: int) -> Source:
    """A source that goes on serving the file even once it has been deleted."""

    def describe() -> Source:
        descriptor = os.open(path, os.O_RDONLY)
        source = Source(lambda at, length: os.pread(descriptor, length, at), os.fstat(descriptor).st_size, chunk_size)
        weakref.finalize(source, os.close, descriptor)
        return source

    return await asyncio.to_thread(describe)


async def intact(path: Path, manifest: Manifest) -> bool:
    """Whether a file holds the blob that a manifest describes."""
    if not path.is_file() or path.stat().st_size != manifest.size:
        return False
    return (await file_source(path, manifest.chunk_size)).manifest.digests == manifest.digests


class Sender:
    """Publishes chunks one at a time, so that control messages slip in between and a chunk never queues twice."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._queue: dict[tuple[str, Source, int], None] = {}
        self._filled = asyncio.Event()

    def send(self, topic: str, source: Source, numbers: list[int] | range) -> None:
        self._queue.update({(topic, source, number): None for number in numbers if number < source.chunks})
        self._filled.set()

    async def run(self, sent: Callable[[Source, int], object] = lambda source, size: None) -> None:
        while await self._filled.wait():
            while self._queue:
                topic, source, number = entry = next(iter(self._queue))
                del self._queue[entry]
                packet = source.packet(number)
                self._link.publish(topic, packet)
                sent(source, len(packet))
                await self._link.flush()
            self._filled.clear()


class Receiver:
    """Fetches blobs into files. The one mechanism gives flow control, repair and resumption."""

    def __init__(self) -> None:
        self._takers: dict[bytes | None, Callable[[bytes], None]] = {}

    def deliver(self, packet: bytes) -> None:
        if take := self._takers.get(chunk_address(packet)):
            take(packet)

    async def fetch(
        self,
        manifest: Manifest,
        path: Path,
        ask: Callable[[Want], None],
        turn: AbstractAsyncContextManager[object] = _ANY_TIME,
        heard: Callable[[], None] = lambda: None,
    ) -> None:
        """Fill `path` with the blob, keeping whatever chunks it already holds.

        Chunks are asked for only during a `turn`, which is given up whenever the sender stalls.
        """
        clock, blob, arrived = asyncio.get_running_loop().time, manifest.id, asyncio.Event()
        on_disk = await asyncio.to_thread(_digests, path, manifest) if path.exists() else b""
        assembly = Assembly(manifest, on_disk)

        def take(packet: bytes) -> None:
            if assembly.accept(packet, write):
                heard()
                arrived.set()

        def write(offset: int, content: bytes) -> None:
            with files.writing(path):
                file.seek(offset)
                file.write(content)
                file.flush()

        with files.writing(path), os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            self._takers[blob] = take
            try:
                wait, again = _SHORTEST_WAIT, False
                while not assembly.complete:
                    async with turn:
                        while not assembly.complete:
                            if numbers := assembly.wanted(again=again):
                                ask(Want(blob=blob, chunks=numbers, again=again))
                            arrived.clear()
                            started = clock()
                            if again := not await within(wait, arrived.wait()):
                                wait = min(2 * wait, _LONGEST_WAIT)
                                break
                            wait = max(_SHORTEST_WAIT, 0.9 * wait, 3 * (clock() - started))
                file.truncate(manifest.size)
            finally:
                if self._takers.get(blob) is take:
                    del self._takers[blob]


def _digests(path: Path, manifest: Manifest) -> bytes:
    with path.open("rb") as file:
        return chunk_digests(iter(lambda: file.read(manifest.chunk_size), b""))
