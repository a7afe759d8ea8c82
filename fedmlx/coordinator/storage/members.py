"""The members of the federation, the invites that they came by, and the privacy that they have spent."""

import time
from collections.abc import Iterable, Mapping

from fedmlx.coordinator.storage.store import Database, Row, Transaction

_INVITES = "SELECT *, (SELECT count(*) FROM clients WHERE invite = id) AS used FROM invites"


async def everyone(db: Database) -> list[Row]:
    return await db.run("SELECT * FROM clients ORDER BY rowid")


async def named(db: Transaction, name: str) -> Row | None:
    return await db.one("SELECT * FROM clients WHERE name = ?", name)


async def came_by(db: Transaction, invite: str) -> list[Row]:
    return await db.run("SELECT * FROM clients WHERE invite = ? ORDER BY name", invite)


async def revoked(db: Database) -> list[str]:
    return [name for (name,) in await db.run("SELECT name FROM clients WHERE revoked IS NOT NULL")]


async def count(db: Database) -> int:
    return int((await db.run("SELECT count(*) FROM clients WHERE revoked IS NULL"))[0][0])


async def add(db: Transaction, name: str, keys: bytes, invite: str, hardware: str) -> None:
    insert = "INSERT INTO clients (name, keys, invite, hardware, joined) VALUES (?, ?, ?, ?, ?)"
    await db.run(insert, name, keys, invite, hardware, time.time())


async def rekey(db: Transaction, name: str, keys: bytes, hardware: str) -> None:
    await db.run("UPDATE clients SET keys = ?, hardware = ? WHERE name = ?", keys, hardware, name)


async def revoke(db: Transaction, name: str) -> None:
    await db.run("UPDATE clients SET revoked = coalesce(revoked, ?) WHERE name = ?", time.time(), name)


async def expect(db: Transaction, changes: Mapping[str, bool]) -> None:
    """Whether a restarted coordinator should wait for each of these."""
    await db.each("UPDATE clients SET expected = ? WHERE name = ?", [(wait, name) for name, wait in changes.items()])


async def add_invite(db: Transaction, invite: str, secret: bytes, uses: int, seconds: float) -> None:
    now = time.time()
    await db.run("INSERT INTO invites VALUES (?, ?, ?, ?, ?, NULL)", invite, secret, uses, now, now + seconds)


async def invite(db: Transaction, invite: str) -> Row | None:
    return await db.one(f"{_INVITES} WHERE id = ?", invite)


async def open_invites(db: Database) -> list[Row]:
    return await db.run(
        f"{_INVITES} WHERE closed IS NULL AND expires >= ? AND used < uses ORDER BY created", time.time()
    )


async def close_invites(db: Transaction, invites: Iterable[str]) -> None:
    await db.each("UPDATE invites SET closed = coalesce(closed, ?) WHERE id = ?", [(time.time(), i) for i in invites])


async def spending(db: Transaction) -> list[Row]:
    return await db.run("SELECT client, noise_multiplier, sample_rate, times FROM spending")


async def spend(db: Transaction, clients: Iterable[str], noise_multiplier: float, sample_rate: float) -> None:
    await db.each(
        "INSERT INTO spending VALUES (?, ?, ?, 1) ON CONFLICT DO UPDATE SET times = times + 1",
        [(name, noise_multiplier, sample_rate) for name in clients],
    )
