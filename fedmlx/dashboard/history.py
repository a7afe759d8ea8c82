"""The committed rounds, summed up. Each look reads only the versions that are new since the last."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from fedmlx.coordinator.storage.store import Transaction
from fedmlx.dashboard import attempts
from fedmlx.dashboard.attempts import Form, Round
from fedmlx.dashboard.trend import Trend, trend

RECENT = 20  # rounds by which clients and the pace are judged


@dataclass(frozen=True)
class Past:
    federation: str = ""
    version: int = 0
    rounds: list[Round] = field(default_factory=list)  # each at the index of its number
    updates: Counter[str] = field(default_factory=Counter)  # by client, in those rounds
    examples: Counter[str] = field(default_factory=Counter)
    traffic: tuple[int, int] = (0, 0)  # up and down, abandoned rounds included
    forms: dict[str, Form] = field(default_factory=dict)
    buffered: bool = False
    trend: Trend = field(default_factory=lambda: Trend("early"))

    @property
    def recent(self) -> list[Round]:
        return _recent(self.rounds)

    @property
    def pace(self) -> float | None:
        """The usual seconds from one commit to the next. A median, since some gaps hold a pause or a restart."""
        return attempts.typical(
            row.finished - max(row.started, self.rounds[row.round - 1].finished) for row in self.recent
        )


def _recent(rounds: list[Round]) -> list[Round]:
    return rounds[max(1, len(rounds) - RECENT) :]


async def caught_up(past: Past, db: Transaction, federation: str) -> Past:
    head = (await db.run("SELECT coalesce(max(id), 0) FROM versions"))[0][0]
    rolled_back = await db.one("SELECT 1 FROM versions WHERE id > ? AND kind = 'rollback'", past.version)
    if rolled_back or federation != past.federation or head < past.version:
        past = Past(federation)
    if head == past.version:
        return past
    rounds = await _rounds(past, db, head)
    totals = await db.run(
        "SELECT client, count(*), total(examples) FROM versions v CROSS JOIN assignments ON committed = v.id "
        "JOIN updates USING (token) WHERE v.id > ? AND kind = 'train' AND NOT abandoned GROUP BY client",
        past.version,
    )
    [(up, down)] = await db.run("SELECT sum(bytes_up), sum(bytes_down) FROM versions WHERE id > ?", past.version)
    lately = await attempts.of_rounds(db, recent := _recent(rounds))
    buffered = bool(config := await db.get("config")) and config["aggregation"]["mode"] == "buffered"
    return Past(
        federation,
        head,
        rounds,
        updates=past.updates + Counter({name: count for name, count, _ in totals}),
        examples=past.examples + Counter({name: examples for name, _, examples in totals}),
        traffic=(past.traffic[0] + up, past.traffic[1] + down),
        forms=attempts.forms(recent, lately, buffered),
        buffered=buffered,
        trend=trend([row.metrics for row in rounds], *(await db.get("best") or ("loss", False))),
    )


async def _rounds(past: Past, db: Transaction, head: int) -> list[Round]:
    first = 0
    if past.rounds:  # clients validate the version that they start from, so a new round adds metrics to older ones
        [(oldest,)] = await db.run("SELECT min(round) FROM assignments WHERE committed > ?", past.version)
        first = past.rounds[min(oldest or len(past.rounds), len(past.rounds)) - 1].version
    rows = await db.run(
        "SELECT round, v.id, parent, started, finished, bytes_up, bytes_down, "
        "(SELECT count(*) FROM assignments WHERE committed = v.id), metrics, coalesce(validation, '{}') "
        "FROM versions v JOIN checkpoints c ON c.id = checkpoint "
        "WHERE v.id >= ? AND kind IN ('start', 'statistics', 'train') AND NOT abandoned ORDER BY v.id",
        first,
    )
    rounds = list(past.rounds)
    for *columns, metrics, validation in rows:
        row = Round(*columns, msgspec.json.decode(metrics) | msgspec.json.decode(validation), head)  # type: ignore[call-arg]
        rounds[row.round : row.round + 1] = [row]
    return rounds
