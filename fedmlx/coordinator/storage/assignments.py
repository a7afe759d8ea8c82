"""Assignments, their updates and their verdicts, as the database holds them."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from fedmlx.coordinator.rounds.events import Close, Ticket
from fedmlx.coordinator.storage.store import Transaction, to_json
from fedmlx.protocol.envelope import Signed
from fedmlx.protocol.messages import Update, Verdict

_WITH_UPDATES = "assignments LEFT JOIN updates USING (token)"
UNDECIDED = f"SELECT * FROM {_WITH_UPDATES} WHERE verdict IS NULL ORDER BY id"


class Upload(NamedTuple):
    update: Update
    signed: Signed
    offered: float


def update_of(signed: bytes) -> Update:
    update = Signed(signed).message()
    assert isinstance(update, Update)
    return update


async def add(db: Transaction, tickets: Iterable[Ticket], settings: dict[str, Any], now: float) -> None:
    table = to_json(settings)
    await db.each(
        "INSERT INTO assignments (token, client, job, round, version, seed, settings, assigned) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [(t.token, t.client, t.stage.job, t.stage.round, t.stage.version, t.seed, table, now) for t in tickets],
    )


async def hold(db: Transaction, uploads: Iterable[Upload], now: float) -> None:
    """Whatever time a client says that it trained for, it did not begin before it was asked."""
    await db.each(
        "INSERT INTO updates (token, began, offered, received, examples, metrics, signed) "
        "SELECT token, max(assigned, ?), ?, ?, ?, ?, ? FROM assignments WHERE token = ?",
        [
            (at - max(0.0, update.seconds), at, now, update.examples, to_json(update.metrics), signed.raw, update.token)
            for update, signed, at in uploads
        ],
    )


async def close(db: Transaction, closing: Close, now: float) -> None:
    await db.run(
        "UPDATE assignments SET verdict = ?, reason = ?, closed = ? WHERE token = ?",
        *(closing.outcome, closing.reason, now, closing.ticket.token),
    )


async def note_bearings(db: Transaction, bearings: Iterable[tuple[str, tuple[float, float | None]]]) -> None:
    await db.each("UPDATE updates SET norm = ?, angle = ? WHERE token = ?", [(*of, token) for token, of in bearings])


async def accept(db: Transaction, tokens: Iterable[str], version: int, now: float) -> None:
    await db.each(
        "UPDATE assignments SET verdict = 'accepted', committed = ?, closed = ? WHERE token = ?",
        [(version, now, token) for token in tokens],
    )


async def verdicts(db: Transaction, client: str, tokens: Collection[str]) -> dict[str, Verdict]:
    """How those of `tokens` that are this client's stand, once they are held or decided."""
    rows = await db.run(
        f"SELECT token, verdict, reason FROM {_WITH_UPDATES} WHERE token IN (SELECT value FROM json_each(?)) "
        "AND client = ? AND (verdict IS NOT NULL OR received IS NOT NULL)",
        *(to_json(list(tokens)), client),
    )
    return {row["token"]: Verdict(outcome=row["verdict"] or "held", reason=row["reason"]) for row in rows}


async def validating(db: Transaction, checkpoint: int) -> list[Update]:
    """Each client's newest accepted update from among those that started from this checkpoint."""
    rows = await db.run(
        f"SELECT client, signed FROM {_WITH_UPDATES} JOIN versions ON versions.id = version "
        "WHERE checkpoint = ? AND verdict = 'accepted' ORDER BY client, assignments.id",
        checkpoint,
    )
    return list({row["client"]: update_of(row["signed"]) for row in rows}.values())
