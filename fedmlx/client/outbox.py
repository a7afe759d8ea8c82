"""Finished work, kept on disk until its verdict, and the client's own state that hangs on that verdict."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fedmlx import files
from fedmlx.client.home import Home
from fedmlx.protocol.blobs import Source
from fedmlx.protocol.messages import Failure, Update, Verdict
from fedmlx.text import printable
from fedmlx.transport.transfer import file_source

log = logging.getLogger(__name__)


class _Note(msgspec.Struct):
    """Written last, so that the files beside it are whole if it is there."""

    sequence: int
    round: int
    update: Update


@dataclass
class Entry:
    sequence: int
    round: int
    answer: Update | Failure
    source: Source | None = None
    held: bool = False


class Outbox:
    def __init__(self, home: Home) -> None:
        self._home = home
        notes = [msgspec.msgpack.decode(path.read_bytes(), type=_Note) for path in home.outbox.glob("*.note")]
        notes.sort(key=lambda note: note.sequence)
        self.entries = {note.update.token: Entry(note.sequence, note.round, note.update) for note in notes}
        files.sweep(home.outbox, {path for token in self.entries for path in self._paths(token)})
        self.accepted = 0  # counts changes to the accepted state

    def _paths(self, token: str) -> tuple[Path, Path, Path]:
        note, update, state = (self._home.outbox / f"{token}.{part}" for part in ("note", "update", "state"))
        return note, update, state

    async def add(self, number: int, answer: Update | Failure, tensors: bytes | None, state: bytes | None) -> None:
        entry = Entry(max((entry.sequence for entry in self.entries.values()), default=0) + 1, number, answer)
        if isinstance(answer, Update):
            note_path, update_path, state_path = self._paths(answer.token)
            note = msgspec.msgpack.encode(_Note(entry.sequence, number, answer))
            for path, content in ((update_path, tensors), (state_path, state), (note_path, note)):
                if content is not None:
                    await asyncio.to_thread(self._home.write, path, content)
        self.entries[answer.token] = entry

    def unsealed(self, chunk_size: int) -> list[str]:
        """The updates that have no manifest yet, or one for another chunk size."""
        return [
            token
            for token, entry in self.entries.items()
            if not entry.held
            and (entry.source.manifest.chunk_size != chunk_size if entry.source else self._paths(token)[1].exists())
        ]

    async def seal(self, token: str, chunk_size: int) -> None:
        entry = self.entries[token]
        entry.source = await file_source(self._paths(token)[1], chunk_size)
        entry.answer = replace(entry.answer, blob=entry.source.manifest)

    def unanswered(self, chunk_size: int) -> list[Update | Failure]:
        unsealed = self.unsealed(chunk_size)
        return [entry.answer for token, entry in self.entries.items() if not entry.held and token not in unsealed]

    def source(self, blob: bytes) -> Source | None:
        return next((entry.source for entry in self.entries.values() if entry.source and entry.source.id == blob), None)

    async def state(self, *, hopeful: bool) -> bytes | None:
        """The accepted state or, `hopeful`, that of the newest held update: buffered mode waits for no verdict."""
        held = [self._paths(token)[2] for token, entry in self.entries.items() if hopeful and entry.held]
        for path in reversed([self._home.state, *held]):
            if path.exists():
                with path.open("rb") as file:  # opened at once, since a verdict can move it at any moment
                    return await asyncio.to_thread(file.read)
        return None

    def settle(self, verdicts: dict[str, Verdict]) -> None:
        for token, entry in list(self.entries.items()):
            if (verdict := verdicts.get(token)) is None:
                continue
            entry.held = True
            if verdict.outcome == "accepted":
                self._keep_state(token)
            elif verdict.outcome == "refused":
                log.warning("round %d: the coordinator refused the update: %s", entry.round, printable(verdict.reason))
            elif verdict.outcome == "not_needed":
                log.info("round %d: the update was not needed: %s", entry.round, printable(verdict.reason))
            if verdict.outcome != "held":
                for path in self._paths(token):
                    path.unlink(missing_ok=True)
                del self.entries[token]

    def _keep_state(self, token: str) -> None:
        if not (state := self._paths(token)[2]).exists():
            return
        with files.writing(self._home.state):
            for other, entry in self.entries.items():
                if entry.sequence < self.entries[token].sequence:  # its verdict may yet come, but its state is outdated
                    self._paths(other)[2].unlink(missing_ok=True)
            state.replace(self._home.state)
            if self._home.durable:
                files.sync(self._home.path)
        self.accepted += 1
