"""Blobs on the move: files as sources, chunks onto a link, and chunks from a link into a file.

Hashing, sealing and the disk are all kept off the event loop.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeAlias

from fedmlx import files
from fedmlx.concurrency import within
from fedmlx.protocol.blobs import Assembly, Manifest, Source, chunk_address, chunk_digests
from fedmlx.protocol.limits import FIRST_WINDOW, WINDOW
from fedmlx.protocol.messages import Want
from fedmlx.transport.link import Link

_SHORTEST_WAIT = 2.0  # longer than a broadcast waits for a slow receiver
_LONGEST_WAIT = 30.0
_QUICK = 0.25  # seconds from a request to its chunks
_SEALED_AT_ONCE = 4
_ANY_TIME = nullcontext()
_Chunk: TypeAlias = tuple[str, Source, int]  # and the topic that it goes to


async def file_source(path: Path, chunk_size: int) -> Source:
    """A source that goes on serving the file even once it has been deleted."""
    return await asyncio.to_thread(_source, path, chunk_size)


def _source(path: Path, chunk_size: int) -> Source:
    descriptor = os.open(path, os.O_RDONLY)
    source = Source(lambda at, length: os.pread(descriptor, length, at), os.fstat(descriptor).st_size, chunk_size)
    weakref.finalize(source, os.close, descriptor)
    return source


def intact(path: Path, manifest: Manifest) -> bool:
    """Whether a file holds the blob that a manifest describes."""
    whole = path.is_file() and path.stat().st_size == manifest.size
    return whole and _source(path, manifest.chunk_size).manifest.digests == manifest.digests


class Sender:
    """Publishes a few chunks at a time, so that control messages slip in between and a chunk never queues twice."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._queue: dict[_Chunk, None] = {}
        self._filled = asyncio.Event()

    def send(self, topic: str, source: Source, numbers: list[int] | range) -> None:
        self._queue.update({(topic, source, number): None for number in numbers if number < source.chunks})
        if self._queue:
            self._filled.set()

    async def run(self, sent: Callable[[Source, int], object] = lambda source, size: None) -> None:
        while await self._filled.wait():
            while self._queue:
                await self._publish(list(islice(self._queue, _SEALED_AT_ONCE)), sent)
            self._filled.clear()

    async def _publish(self, batch: list[_Chunk], sent: Callable[[Source, int], object]) -> None:
        sealed = await asyncio.to_thread(lambda: [source.packet(number) for _, source, number in batch])
        await self._link.flush()  # of the batch before, which was leaving meanwhile
        for (topic, source, number), packet in zip(batch, sealed, strict=True):
            del self._queue[topic, source, number]
            self._link.publish(topic, packet)
            sent(source, len(packet))


class _Fetch:
    """A blob on its way into a file. Chunks are taken in on another thread than the one that asks for them."""

    def __init__(self, assembly: Assembly, path: Path, file: BinaryIO) -> None:
        self.assembly, self._path, self._file = assembly, path, file
        self.lock, self.arrived = threading.Lock(), asyncio.Event()

    def take(self, packet: bytes) -> bool:
        with self.lock:
            return not self._file.closed and self.assembly.accept(packet, self._write)

    def _write(self, offset: int, content: bytes) -> None:
        with files.writing(self._path):
            self._file.seek(offset)
            self._file.write(content)
            self._file.flush()

    def wanted(self, window: int, again: bool) -> list[int] | None:
        """None once the blob is whole."""
        with self.lock:
            return None if self.assembly.complete else self.assembly.wanted(window, again=again)


class Receiver:
    """Fetches blobs into files. The one mechanism gives flow control, repair and resumption."""

    def __init__(self) -> None:
        self._fetches: dict[bytes | None, _Fetch] = {}
        self.slack = 1.0  # times longer to wait for a sender that serves a crowd

    async def deliver(self, packets: Iterable[bytes]) -> None:
        if awaited := [(fetch, packet) for packet in packets if (fetch := self._fetches.get(chunk_address(packet)))]:
            for advanced in await asyncio.to_thread(lambda: [fetch for fetch, packet in awaited if fetch.take(packet)]):
                advanced.arrived.set()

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
        on_disk = await asyncio.to_thread(_digests, path, manifest) if path.exists() else b""
        blob, patience, again = manifest.id, _SHORTEST_WAIT, False
        clock = asyncio.get_running_loop().time

        async def until_stalled(fetch: _Fetch) -> bool:
            nonlocal patience, again
            window, asked_at = FIRST_WINDOW, clock()
            while (numbers := fetch.wanted(window, again)) is not None:
                if numbers:
                    ask(Want(blob=blob, chunks=numbers, again=again))
                    asked_at = clock()
                fetch.arrived.clear()
                started = clock()
                if again := not await within(patience * self.slack, fetch.arrived.wait()):
                    patience = min(2 * patience, _LONGEST_WAIT)
                    return True
                heard()
                # More ahead means fewer signed requests, but on a slow link it would hold up every other message.
                window = WINDOW if clock() - asked_at < _QUICK else FIRST_WINDOW
                patience = max(_SHORTEST_WAIT, 0.9 * patience, 3 * (clock() - started))
            return False

        with files.writing(path):
            file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
            self._fetches[blob] = fetch = _Fetch(Assembly(manifest, on_disk), path, file)
            try:
                stalled = not fetch.assembly.complete
                while stalled:
                    async with turn:
                        stalled = await until_stalled(fetch)
                file.truncate(manifest.size)
            finally:
                if self._fetches.get(blob) is fetch:
                    del self._fetches[blob]
                with fetch.lock:
                    file.close()


def _digests(path: Path, manifest: Manifest) -> bytes:
    with path.open("rb") as file:
        return chunk_digests(iter(lambda: file.read(manifest.chunk_size), b""))
