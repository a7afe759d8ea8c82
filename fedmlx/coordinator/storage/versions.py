"""The signed chain of versions, and the checkpoints that they point to."""

import hashlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from fedmlx import files
from fedmlx.causes import Cause
from fedmlx.config import Config
from fedmlx.coordinator import log
from fedmlx.coordinator.storage import assignments, membership
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import Row, Store, Transaction
from fedmlx.errors import FedmlxError
from fedmlx.protocol.keys import Identity

_SELECT = "SELECT v.*, weights_digest, training_digest, metrics, validation, kept"
_ALL = f"{_SELECT} FROM versions v JOIN checkpoints c ON c.id = v.checkpoint"
# CROSS JOIN makes SQLite start from the few checkpoints that are kept, not from every version there ever was.
_KEPT = f"{_SELECT} FROM checkpoints c CROSS JOIN versions v ON c.id = v.checkpoint WHERE kept"
_VALIDATED = (
    "SELECT DISTINCT c.id FROM assignments JOIN versions v ON v.id = version JOIN checkpoints c ON c.id = v.checkpoint "
    "WHERE committed = ? AND validation IS NOT NULL"
)
SIGNED_AS = b"fedmlx commit"
# The columns of an assignment, and of its update, that are settled by the time of the commit.
_TERMS = ("job", "round", "version", "seed", "settings", "assigned")
_TERMS_OF_UPDATE = ("began", "offered", "received", "examples", "metrics")


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class RecordedUpdate(msgspec.Struct, frozen=True):
    client: str
    token: str
    digest: str  # of the update as it was signed, which names the client's keys
    terms: str

    @classmethod
    def of(cls, row: Row) -> "RecordedUpdate":
        terms = msgspec.msgpack.encode([row[column] for column in _TERMS + _TERMS_OF_UPDATE])
        return cls(row["client"], row["token"], sha256(row["signed"]), sha256(terms))


class Record(msgspec.Struct, frozen=True):
    """What the coordinator signs for a version. docs/state.md describes it."""

    coordinator: bytes
    previous: str | None
    version: int
    parent: int | None
    kind: str
    round: int
    checkpoint: int
    started: float
    finished: float
    bytes_up: int
    bytes_down: int
    weights: str
    training: str
    base: str
    layout: str
    metrics: dict[str, float | None]
    validated: list[int]  # the checkpoints that the commit before this one gave validation metrics
    revoked: list[str]
    updates: list[RecordedUpdate]


@dataclass(frozen=True)
class Version:
    id: int
    kind: str  # "start", "rollback", or the job that made it
    round: int
    checkpoint: int
    digests: tuple[str, str]  # of the weights, and of the training state
    metrics: dict[str, float | None]

    @classmethod
    def of(cls, row: Row) -> "Version":
        metrics = msgspec.json.decode(row["metrics"]) | msgspec.json.decode(row["validation"] or "{}")
        digests = (row["weights_digest"], row["training_digest"])
        return cls(row["id"], row["kind"], row["round"], row["checkpoint"], digests, metrics)

    def check(self, folder: StateFolder) -> None:
        paths = (folder.weights(self.checkpoint), folder.training(self.checkpoint))
        for path, digest in zip(paths, self.digests, strict=True):
            if not path.is_file() or files.digest(path) != digest:
                raise FedmlxError(
                    f"the checkpoint of round {self.round} is damaged: {path} is missing or not what was saved. "
                    "Restore that file, or go back to an earlier round with `fedmlx rollback DIR --round N`"
                )


async def head(db: Transaction) -> Version | None:
    row = await db.one(f"{_ALL} ORDER BY v.id DESC LIMIT 1")
    return Version.of(row) if row else None


async def by_id(db: Transaction, version: int) -> Version:
    return Version.of((await db.run(f"{_ALL} WHERE v.id = ?", version))[0])


async def since(db: Transaction, number: int) -> list[tuple[int, int]]:
    """The rounds after that one, each with its version's id. It reads no more rows than it gives."""
    newest = await head(db)
    rows = await db.run(
        "SELECT round, id FROM versions WHERE kind = 'train' AND NOT abandoned ORDER BY id DESC LIMIT ?",
        max(0, newest.round - number) if newest else 0,
    )
    return [(row["round"], row["id"]) for row in reversed(rows)]


async def kinds(db: Transaction, number: int) -> list[str]:
    """Those of a round's versions, newest first."""
    rows = await db.run("SELECT kind FROM versions WHERE round = ? AND NOT abandoned ORDER BY id DESC", number)
    return [kind for (kind,) in rows]


async def reach(db: Transaction, number: int) -> float:
    """How far averaging could have moved the model since that round: the sum of each round's longest update."""
    longest = "SELECT max(norm) FROM assignments JOIN updates USING (token) WHERE committed = ?"
    return sum([(await db.run(longest, version))[0][0] or 0.0 for _, version in await since(db, number)])


async def kept(db: Transaction) -> dict[int, Version]:
    """The newest version of each round whose checkpoint is still there, in order."""
    found = sorted(map(Version.of, await db.run(f"{_KEPT} AND NOT abandoned")), key=lambda version: version.id)
    return dict(sorted({version.round: version for version in found}.items()))


async def settled(db: Transaction, config: Config, head: Version) -> int:
    """The round up to which every metric is final. Clients validate a version with the work that starts from it."""
    if not config.evaluation.validation or head.kind == "evaluate":
        return head.round
    stalest = config.aggregation.max_staleness if config.aggregation.mode == "buffered" else 0
    oldest = await db.run(
        "SELECT min(round) - 1 FROM assignments WHERE verdict IS NULL AND job = 'train' AND round > ?",
        head.round - stalest,
    )
    return (head.round if oldest[0][0] is None else int(oldest[0][0])) - 1


def best(candidates: Collection[Version], metric: str, highest: bool) -> Version | None:
    """The earliest of the best."""
    scored = [(value, v) for v in candidates if (value := v.metrics.get(metric)) is not None]
    return min(scored, key=lambda pair: (-pair[0] if highest else pair[0], pair[1].round), default=(0, None))[1]


async def choose(db: Transaction, number: int | Literal["best"] | None) -> Version:
    """A kept round as a user names it; by default the last."""
    available = await kept(db)
    if not available:
        raise FedmlxError("this run has no model yet; start `fedmlx coordinator` first")
    if number == "best":
        metric, highest = await db.get("best")
        if found := best(available.values(), metric, highest):
            rounds = await db.run(f"{_ALL} WHERE kind = 'train' AND NOT abandoned")
            ever = best([found, *map(Version.of, rounds)], metric, highest)
            if ever and ever.round != found.round:  # after a rollback, or under another evaluation.best
                log.warning(
                    "round %d is the best that is kept; round %d had a better %s", found.round, ever.round, metric
                )
            return found
        raise FedmlxError(f"no round has a {metric} to be best at; set evaluation.data, or evaluation.best")
    if number is not None and number not in available:
        raise FedmlxError(
            f"round {number} is not kept; there are rounds {', '.join(map(str, available))}. "
            "checkpoints.keep sets how many"
        )
    return available[max(available) if number is None else number]


async def fact_digest(db: Transaction, key: str) -> str:
    row = await db.one("SELECT CAST(value AS BLOB) FROM run WHERE key = ?", key)
    return sha256(row[0] if row else b"")


async def append(
    db: Transaction,
    identity: Identity,
    *,
    parent: int | None,
    kind: str,
    number: int,
    checkpoint: int,
    now: float,
    traffic: tuple[int, int] = (0, 0),
    tokens: Sequence[str] = (),
) -> Version:
    """Add a version, and accept the updates with these `tokens`. Its signed record names them, and its files."""
    held = {row["token"]: row for row in await assignments.undecided(db)}
    updates = [held[token] for token in tokens]
    span = (min((row["assigned"] for row in updates), default=now), now)
    last = await db.one("SELECT id, record FROM versions ORDER BY id DESC LIMIT 1")
    saved = (await db.run("SELECT * FROM checkpoints WHERE id = ?", checkpoint))[0]
    version = last["id"] + 1 if last else 1
    record = msgspec.json.encode(
        Record(
            coordinator=identity.public.raw,
            previous=sha256(last["record"]) if last else None,
            version=version,
            parent=parent,
            kind=kind,
            round=number,
            checkpoint=checkpoint,
            started=span[0],
            finished=span[1],
            bytes_up=traffic[0],
            bytes_down=traffic[1],
            weights=saved["weights_digest"],
            training=saved["training_digest"],
            base=await db.get("base"),
            layout=await fact_digest(db, "layout"),
            metrics=msgspec.json.decode(saved["metrics"]),
            validated=[row["id"] for row in await db.run(_VALIDATED, version - 1)],
            revoked=await membership.revoked(db),
            updates=[RecordedUpdate.of(row) for row in updates],
        )
    )
    await db.run(
        "INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
        *(version, parent, kind, number, checkpoint, *span, *traffic, record, identity.sign(SIGNED_AS + record)),
    )
    await assignments.accept(db, tokens, version, now)
    return await by_id(db, version)


async def prune(db: Transaction, config: Config) -> set[int]:
    """Give up all checkpoints but the start, the last few, the best, those that may yet be, and those in use.

    Returns those.
    """
    available = list((await kept(db)).values())
    last = await settled(db, config, available[-1])
    staying = [available[0], *available[-config.checkpoints.keep :], *(v for v in available if v.round > last)]
    winner = best([version for version in available if version.round <= last], *config.best)
    in_use = await db.run("SELECT checkpoint FROM assignments JOIN versions v ON v.id = version WHERE verdict IS NULL")
    ids = {version.checkpoint for version in (*staying, winner) if version} | {row["checkpoint"] for row in in_use}
    marks = ", ".join("?" * len(ids))
    await db.run(f"UPDATE checkpoints SET kept = 0 WHERE kept AND id NOT IN ({marks})", *ids)
    return ids


async def rollback(store: Store, number: int) -> None:
    """Make a kept round the newest again. Later rounds leave the history, but not the chain."""
    async with store.reading() as db:
        await choose(db, number)  # so that a mistake does not migrate the folder
    async with store.locked():
        async with store.writing() as db:
            target, now = await choose(db, number), time.time()
            target.check(store.folder)
            await db.run("UPDATE versions SET abandoned = 1 WHERE round > ?", number)
            await assignments.close_all(db, Cause("rolled_back", "rolled back"), now)
            identity, checkpoint = store.folder.identity, target.checkpoint
            await append(db, identity, parent=target.id, kind="rollback", number=number, checkpoint=checkpoint, now=now)
        store.folder.status.unlink(missing_ok=True)
