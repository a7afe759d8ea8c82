"""The connection to `fedmlx.db`: opening, migrating and transactions."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiosqlite
import msgspec

from fedmlx.concurrency import outside_work
from fedmlx.coordinator.folder import StateFolder
from fedmlx.coordinator.schema import MIGRATIONS
from fedmlx.errors import FedmlxError


def to_json(value: object) -> str:
    """NaN and infinity, which JSON lacks, become null."""
    return msgspec.json.encode(value).decode()


class Transaction:
    def __init__(self, connection: aiosqlite.Connection) -> None:
        self._connection = connection

    async def run(self, sql: str, *values: object) -> list[sqlite3.Row]:
        return list(await self._connection.execute_fetchall(sql, values))

    async def one(self, sql: str, *values: object) -> sqlite3.Row | None:
        return next(iter(await self.run(sql, *values)), None)

    async def each(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        if rows := list(rows):
            await self._connection.executemany(sql, rows)

    async def get(self, key: str) -> Any:
        """A fact about the run as a whole, or None."""
        row = await self.one("SELECT value FROM run WHERE key = ?", key)
        return msgspec.json.decode(row["value"]) if row else None

    async def put(self, key: str, value: object) -> None:
        await self.run("INSERT OR REPLACE INTO run VALUES (?, ?)", key, to_json(value))


class Store:
    """Reads take turns with writes, so that nothing is seen, let alone announced, before it is durable."""

    def __init__(self, folder: StateFolder, connection: aiosqlite.Connection) -> None:
        self.folder = folder
        self._connection = connection
        self._turn = asyncio.Lock()

    async def read(self, sql: str, *values: object) -> list[sqlite3.Row]:
        """One query, which needs no transaction around it."""
        async with self._turn:
            with outside_work(), _explained(self.folder.database):
                return await Transaction(self._connection).run(sql, *values)

    def reading(self) -> AbstractAsyncContextManager[Transaction]:
        return self._transaction("BEGIN")

    def writing(self) -> AbstractAsyncContextManager[Transaction]:
        return self._transaction("BEGIN IMMEDIATE")

    @asynccontextmanager
    async def _transaction(self, begin: str) -> AsyncIterator[Transaction]:
        async with self._turn:
            with outside_work(), _explained(self.folder.database):
                try:
                    await self._connection.execute_fetchall(begin)
                    yield Transaction(self._connection)
                    await self._connection.commit()
                except BaseException:
                    await self._connection.rollback()
                    raise


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError):
            raise  # a fault in fedmlx, not in the file
        raise FedmlxError(
            f"cannot use {path}: {error}. If the disk is full, make room and run the same command again: "
            "every committed round is whole. If the file is damaged, restore the folder from a backup"
        ) from error


@asynccontextmanager
async def open_store(folder: StateFolder) -> AsyncIterator[Store]:
    connection = aiosqlite.connect(folder.database, isolation_level=None, timeout=30)
    try:
        with outside_work(), _explained(folder.database):
            await connection
            connection.row_factory = sqlite3.Row
            sync = "FULL" if folder.durable else "OFF"
            await connection.executescript(
                f"PRAGMA foreign_keys = 1; PRAGMA fullfsync = 1; PRAGMA synchronous = {sync}"
            )
            await _migrate(connection, folder)
        yield Store(folder, connection)
    finally:
        with outside_work():
            await connection.close()


async def _migrate(connection: aiosqlite.Connection, folder: StateFolder) -> None:
    async def version() -> int:
        return int(next(iter(await connection.execute_fetchall("PRAGMA user_version")))[0])

    if (found := await version()) > len(MIGRATIONS):
        raise FedmlxError(f"{folder.database} was written by a newer fedmlx (format {found}); upgrade to open it")
    if found < len(MIGRATIONS):
        with folder.setting_up():
            await connection.execute_fetchall("PRAGMA journal_mode = WAL")
            for done in range(await version(), len(MIGRATIONS)):
                await connection.executescript(f"BEGIN; {MIGRATIONS[done]} PRAGMA user_version = {done + 1}; COMMIT")
