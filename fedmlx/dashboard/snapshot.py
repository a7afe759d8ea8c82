"""A run at one moment: all that the page and the metrics are made from."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from fedmlx.coordinator import reports
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import Store, open_store
from fedmlx.dashboard import attempts
from fedmlx.dashboard.attempts import Attempt
from fedmlx.dashboard.health import health, simulated
from fedmlx.dashboard.history import Past, caught_up

CONDITIONS = ("starting", "running", "paused", "finished", "stuck", "stopped")
CLIENT_STATES = ("idle", "preparing", "fetching", "training", "uploading", "resting", "finished", "offline", "revoked")


@dataclass(frozen=True)
class Snapshot:
    status: dict[str, Any]  # as `fedmlx status --json` gives it
    condition: str
    simulated: bool
    now: float  # on the clock of the rounds, which is virtual in a simulation and stops with the coordinator
    past: Past
    under_way: list[Attempt]
    changes: list[dict[str, Any]]
    refusals: int

    @cached_property
    def states(self) -> dict[str, str]:
        return {
            client["name"]: "revoked" if client["revoked"] else client["activity"] if client["online"] else "offline"
            for client in self.status["clients"]
        }


class Reader:
    """Each look has a connection of its own, so that none waits on the coordinator's, or outlives a deleted folder."""

    def __init__(self, state: Path) -> None:
        self.state, self._past, self._turn = state, Past(), asyncio.Lock()

    @asynccontextmanager
    async def store(self) -> AsyncIterator[Store]:
        async with open_store(StateFolder.existing(self.state)) as store:
            async with store.reading() as db:
                await db.run("PRAGMA query_only = 1")
            yield store

    async def snapshot(self, store: Store) -> Snapshot:
        async with self._turn, store.reading() as db:
            past = self._past = await caught_up(self._past, db, store.folder.identity.public.id.hex())
            under_way = await attempts.under_way(db, past.version)
            changes = await db.run("SELECT * FROM changes ORDER BY id DESC LIMIT 50")
            [(refusals,)] = await db.run("SELECT coalesce(sum(count), 0) FROM refusals")
        status, pulse, virtual = await reports.status(store), health(store.folder), simulated(store.folder)
        if status["finished"] and pulse in ("ok", "stopped"):
            condition = "finished"
        else:
            condition = pulse if pulse != "ok" else "paused" if status["paused"] else "running"
        recorded = [row.finished for row in past.rounds[-1:]] + [attempt.ended for attempt in under_way]
        return Snapshot(
            status,
            condition,
            virtual,
            time.time() if status["running"] and not virtual else max(recorded, default=time.time()),
            past,
            under_way,
            [{**dict(row), "settings": msgspec.json.decode(row["settings"])} for row in changes],
            refusals,
        )
