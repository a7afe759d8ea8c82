"""What the daemon does once a second, none of which lies on the path of a round."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import msgspec

from fedmlx import files
from fedmlx.coordinator.network.refusals import Refusals
from fedmlx.coordinator.network.sessions import Desk
from fedmlx.coordinator.rounds.state_machine import Rounds
from fedmlx.coordinator.storage.store import Store
from fedmlx.errors import listing

log = logging.getLogger(__name__)

_REMINDER = 300  # seconds


class Housekeeping:
    def __init__(self, store: Store, rounds: Rounds, desk: Desk, refusals: Refusals) -> None:
        self._store, self._rounds, self._desk, self._refusals = store, rounds, desk, refusals
        self._versions: dict[str, str | None] = {}  # as they were last stored
        self.holdup: Callable[[], str | None] = lambda: None  # on the coordinator's own side
        self._clock = asyncio.get_running_loop().time

    async def run(self, look_for_commands: Callable[[], Awaitable[None]]) -> None:
        said, said_at, seen = "", 0.0, None
        while True:
            await look_for_commands()
            self._desk.probe()
            await self.save()
            waiting, now = self._waiting_for(), self._clock()
            lasting, seen = seen == (self._rounds.stage, waiting), (self._rounds.stage, waiting)
            if lasting and not self._desk.finished and (waiting != said or now > said_at + _REMINDER):
                log.info("waiting for %s", waiting)
                said, said_at = waiting, now
            await asyncio.sleep(1)

    async def save(self) -> None:
        await self._refusals.save(self._store)
        await self._save_versions()
        self.write_status()

    async def _save_versions(self) -> None:
        versions = {name: seat.version for name, seat in self._desk.seats.items() if seat.last_seen is not None}
        if versions != self._versions:
            async with self._store.writing() as db:
                await db.put("client_versions", (await db.get("client_versions") or {}) | versions)
            self._versions = versions

    def _waiting_for(self) -> str:
        if holdup := self.holdup():
            return holdup
        waiting, resting = self._rounds.waiting_for(self._clock()), self._desk.resting()
        return waiting + (f"; resting: {listing(resting)}" if resting and self._rounds.between(self._clock()) else "")

    def write_status(self) -> None:
        live = {
            "finished": self._desk.finished,
            "paused": self._rounds.paused,
            "waiting_for": self._waiting_for(),
            "clients": self._desk.describe(),
        }
        files.write(self._store.folder.status, msgspec.json.encode(live), durable=False)
