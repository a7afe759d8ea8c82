"""What the audit reads. Rows come as they are stored, undecoded, since any of them may have been altered."""

import sqlite3
from contextlib import closing

from fedmlx.coordinator.storage.schema import MIGRATIONS
from fedmlx.coordinator.storage.store import Transaction

FIRST_DAMAGE = "PRAGMA integrity_check(1)"  # or "ok"
VERSION_IDS = "SELECT id FROM versions ORDER BY id"
VERSION = "SELECT * FROM versions WHERE id = ?"
CHECKPOINTS = "SELECT * FROM checkpoints"
IS_PRUNED = "SELECT 1 FROM checkpoints WHERE id = ? AND NOT kept"
IS_REVOKED = "SELECT 1 FROM clients WHERE name = ? AND revoked"
HAS_BEGUN = "SELECT 1 FROM run WHERE key = 'base'"

_UPDATES = (
    "SELECT a.*, began, offered, received, examples, metrics, signed, keys "
    "FROM assignments a LEFT JOIN updates USING (token) LEFT JOIN clients ON name = client"
)
UPDATES_OF_VERSION = f"{_UPDATES} WHERE committed = ?"
UPDATES_OF_NO_VERSION = f"{_UPDATES} WHERE committed IS NULL AND (signed NOT NULL OR verdict = 'accepted') ORDER BY id"
MISSING_VERSIONS = (
    "SELECT committed, max(round) AS round FROM assignments "
    "WHERE committed IS NOT NULL AND committed NOT IN (SELECT id FROM versions) GROUP BY committed"
)
UPDATES_OF_NO_ASSIGNMENT = "SELECT token FROM updates EXCEPT SELECT token FROM assignments"
CHECKPOINTS_OF_NO_VERSION = "SELECT id FROM checkpoints EXCEPT SELECT checkpoint FROM versions"


async def redefined(db: Transaction) -> list[str]:
    """The tables and indexes that are not as the migrations of this database's format make them."""
    definitions = "SELECT name, sql FROM sqlite_master"
    [(migrations,)] = await db.run("PRAGMA user_version")
    with closing(sqlite3.connect(":memory:")) as fresh:
        fresh.executescript("".join(MIGRATIONS[:migrations]))
        expected = set(fresh.execute(definitions))
    return sorted(name for name, _ in expected - set(map(tuple, await db.run(definitions))))
