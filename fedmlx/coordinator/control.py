"""Pausing, stopping and changing a run. A command logs what it asks, and the daemon applies it between rounds.

The two meet only in the database, so control needs no port, and is open to whoever can write to the state folder.
"""

import logging
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from fedmlx.config import Config
from fedmlx.config.parsing import changed, setting
from fedmlx.coordinator.store import Store, Transaction, to_json
from fedmlx.errors import FedmlxError

log = logging.getLogger(__name__)

Kind: TypeAlias = Literal["pause", "resume", "stop", "set"]
PENDING = "SELECT * FROM changes WHERE applied IS NULL ORDER BY id"


async def request(store: Store, kind: Kind, settings: Mapping[str, Any] = {}) -> None:
    async with store.writing() as db:
        if kind == "set":
            if (stored := await db.get("config")) is None:
                raise FedmlxError("no coordinator has run here yet; put the setting in fedmlx.toml")
            waiting = {k: v for row in await db.run(PENDING) for k, v in msgspec.json.decode(row["settings"]).items()}
            changed(msgspec.convert(stored, Config), waiting | dict(settings))
        await db.run(
            "INSERT INTO changes (kind, settings, requested) VALUES (?, ?, ?)", kind, to_json(settings), time.time()
        )


class Control:
    """How the run stands after the changes so far."""

    def __init__(self, config: Config) -> None:
        self._given = self.config = config
        self.halt: Kind | None = None  # "pause" or "stop"
        self._set: dict[str, tuple[Any, Any]] = {}  # each key's value, and the configured one that it overrides

    async def open(self, db: Transaction) -> None:
        """Of `fedmlx set` and the configuration, the one that was changed last holds."""
        self.halt, stored = await db.get("halt"), await db.get("set") or {}
        self._set = {key: (new, old) for key, (new, old) in stored.items() if old == setting(self._given, key)}
        values = {key: new for key, (new, _) in self._set.items()}
        try:
            self.config = changed(self._given, values)
        except FedmlxError as error:
            log.warning("what `fedmlx set` changed is dropped, as it no longer fits the configuration: %s", error)
            self._set = {}
        for key, (new, old) in self._set.items():
            log.info("%s is %s by `fedmlx set`, in place of the configured %s", key, new, old)
        if self.halt:
            log.info("`fedmlx %s` holds until `fedmlx resume`", self.halt)
        await self._save(db)

    async def apply(self, db: Transaction, number: int, now: float) -> None:
        """Carry out what is pending, after round `number`."""
        for row in (rows := await db.run(PENDING)):
            kind, settings, refusal = row["kind"], msgspec.json.decode(row["settings"]), None
            what = " ".join([kind, *(f"{key}={value}" for key, value in settings.items())])
            try:
                self.config = changed(self.config, settings)
            except FedmlxError as error:
                log.warning("`%s` is refused: %s", what, refusal := str(error))
            else:
                self._set |= {key: (value, setting(self._given, key)) for key, value in settings.items()}
                self.halt = self.halt if kind == "set" else None if kind == "resume" else kind
                facts = {"event": kind, "round": number, "settings": settings}
                log.info("after round %d: %s", number, what, extra={"facts": facts})
            await db.run(
                "UPDATE changes SET applied = ?, round = ?, refusal = ? WHERE id = ?", now, number, refusal, row["id"]
            )
        if rows:
            await self._save(db)

    async def _save(self, db: Transaction) -> None:
        await db.put("halt", self.halt)
        await db.put("set", self._set)
        await db.put("total", self.config.rounds.total)
        await db.put("config", _plain(self.config))


def _plain(config: Config) -> Config:
    """What `request` checks a change against: with names in place of the objects that Python can pass."""
    rule, data = config.aggregation.rule, config.evaluation.data
    return replace(
        config,
        options={},
        on_round=None,
        aggregation=replace(config.aggregation, rule=rule if isinstance(rule, str) else "python:rule"),
        evaluation=replace(config.evaluation, data=data if isinstance(data, str | None) else "in memory"),
    )
