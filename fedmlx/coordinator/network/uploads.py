"""Bringing updates onto the disk, and screening them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from fedmlx.concurrency import Tasks
from fedmlx.coordinator.rounds.events import Delivered, Event, Refused
from fedmlx.coordinator.storage.assignments import Upload
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.layout import Layout
from fedmlx.learning import compression
from fedmlx.learning.server import screening
from fedmlx.protocol.envelope import Signed
from fedmlx.protocol.limits import MAX_STATISTICS
from fedmlx.protocol.messages import Assignment, Update
from fedmlx.transport.transfer import Receiver


@dataclass
class _Intake:
    upload: Upload
    task: asyncio.Task[None]
    sealed: bool = False  # all of it is here, so the client can no longer swap it for another


class Uploads:
    def __init__(
        self,
        folder: StateFolder,
        layout: Layout,
        chunk_size: int,
        receiver: Receiver,
        emit: Callable[[Event], None],
        wall: Callable[[], float],
    ) -> None:
        self._wall = wall
        self._folder, self._layout, self._chunk_size, self._emit = folder, layout, chunk_size, emit
        self._size_limit = cache(lambda setting: screening.size_limit(layout, compression.codec(setting)))
        self._uploads: dict[str, _Intake] = {}
        self._retired: list[Path] = []
        self.receiver = receiver
        self.tasks = Tasks()

    def offer(
        self, client: str, assignment: Assignment, update: Update, signed: Signed, advanced: Callable[[int], None]
    ) -> None:
        """Ends in `Delivered` or `Refused`, unless it is discarded first. `advanced` is told the chunks in hand."""
        earlier = self._uploads.get(update.token)
        if earlier and (earlier.sealed or earlier.upload.update.blob == update.blob):
            return
        if reason := str(update.fault() or "") or self._misfit(assignment, update):
            self._emit(Refused(update.token, reason))
            return
        if assignment.secrecy:  # even from a client that does not withhold them
            update = replace(update, examples=None, metrics={})
        if earlier:  # the agent has restarted, and offers it under a new key
            earlier.task.cancel()
        self._uploads[update.token] = _Intake(
            Upload(update, signed, self._wall()), self.tasks.spawn(self._take(client, assignment, update, advanced))
        )

    def __getitem__(self, token: str) -> Upload:
        return self._uploads[token].upload

    def discard(self, token: str) -> None:
        if upload := self._uploads.pop(token, None):
            upload.task.cancel()
        self._folder.update(token).unlink(missing_ok=True)

    def retire(self, token: str) -> None:
        """Discard an accepted update at the next `sweep`: freeing its file takes a while, and nothing waits for it."""
        self._uploads.pop(token, None)
        self._retired.append(self._folder.update(token))

    async def sweep(self) -> None:
        def unlink() -> None:
            while self._retired:
                self._retired.pop().unlink(missing_ok=True)

        await asyncio.to_thread(unlink)

    def _misfit(self, assignment: Assignment, update: Update) -> str | None:
        limits = {
            "train": self._size_limit(assignment.settings["compression"]),
            "statistics": MAX_STATISTICS,
            "evaluate": 0,
        }
        blob, limit = update.blob, limits[assignment.job]
        if update.version != assignment.model.version:
            return f"it was made from version {update.version}, not from {assignment.model.version} as assigned"
        if blob is None:
            return "it holds no tensors" if limit else None
        if blob.size > limit:
            return f"it is {blob.size:,} bytes, more than the {limit:,} that the model allows"
        if blob.chunk_size != self._chunk_size:
            return f"it comes in chunks of {blob.chunk_size} bytes, not {self._chunk_size}"
        return None

    async def _take(self, client: str, assignment: Assignment, update: Update, advanced: Callable[[int], None]) -> None:
        if update.blob:
            await self.receiver.fetch(client, update.blob, self._folder.update(update.token), advanced)
        self._uploads[update.token].sealed = True
        fault = await asyncio.to_thread(self._screen, assignment) if update.blob else None
        self._emit(Refused(update.token, fault) if fault else Delivered(update.token))

    def _screen(self, assignment: Assignment) -> str | None:
        path = self._folder.update(assignment.token)
        statistics, code = assignment.job == "statistics", compression.codec(assignment.settings["compression"])
        fault = screening.statistics_fault(path) if statistics else screening.update_fault(path, self._layout, code)
        if not fault:
            self._folder.sync(path)
            self._folder.sync(path.parent)
        return fault
