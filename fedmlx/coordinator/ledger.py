"""Turning held updates into the next durable version: compute, write the checkpoint, and only then record it."""

import asyncio
import hashlib
import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import msgspec

from fedmlx import files
from fedmlx.config import Config
from fedmlx.coordinator import assignments, checkpoints, held, membership, reports, stages, versions
from fedmlx.coordinator.budget import Budget, open_budget
from fedmlx.coordinator.control import Control
from fedmlx.coordinator.events import Aborted, Commit, Committed, Refused, Stage
from fedmlx.coordinator.store import Store, Transaction, to_json
from fedmlx.coordinator.versions import Version
from fedmlx.errors import FedmlxError
from fedmlx.layout import Layout
from fedmlx.learning import differences, tensors
from fedmlx.learning.aggregation import Bearing
from fedmlx.learning.pooling import pooled
from fedmlx.learning.server import Checkpoint, Diverged, GlobalModel
from fedmlx.learning.thread import compute

log = logging.getLogger(__name__)

Metrics: TypeAlias = Mapping[str, float | None]


async def resume(store: Store, model: GlobalModel) -> None:
    """Make `model` the one that the stored run began with."""
    async with store.reading() as db:
        layout, digest = msgspec.convert(await db.get("layout"), Layout), await db.get("base")
    base = store.folder.base
    if not base.is_file() or await asyncio.to_thread(files.digest, base) != digest:
        raise FedmlxError(f"{base} is missing or damaged; restore it from a backup, or from a client's home")
    await compute(model.resume, layout, base)


class Ledger:
    head: Version
    checkpoint: Checkpoint
    budget: Budget | None

    def __init__(
        self, store: Store, config: Config, model: GlobalModel, wall: Callable[[], float], strict: bool
    ) -> None:
        self._store, self._folder, self._wall = store, store.folder, wall
        self.model, self.control, self._strict = model, Control(config), strict

    @property
    def config(self) -> Config:
        return self.control.config

    async def open(self) -> Stage:
        """Begin a run, or take up the stored one."""
        async with self._store.writing() as db:
            self.budget = await open_budget(db, self.config, self.model.task, self.model.layout)
            await self.control.open(db)
            head = await versions.head(db)
        if head is None:
            await self._begin()
        else:
            await resume(self._store, self.model)
            self.head, self.checkpoint = head, await checkpoints.load(self._folder, head)
            await self._evaluate_first(self.checkpoint)
        config = self.config
        async with self._store.writing() as db:
            if (before := await db.get("optimizer")) not in (None, config.server.optimizer):
                log.warning("server.optimizer was %s; %s starts with no moments", before, config.server.optimizer)
            await db.put("optimizer", config.server.optimizer)
            await db.put("best", config.best)
            await db.put("model", {"task": config.task, "seed": config.seed, "options": config.options})
            return await self._stage(db, between=not await db.one(assignments.UNDECIDED))

    async def review(self) -> Stage:
        """What comes next, when no round is under way."""
        async with self._store.writing() as db:
            return await self._stage(db)

    async def _evaluate_first(self, checkpoint: Checkpoint) -> dict[str, float]:
        """Finds a bad test file or a misspelt metric at the start, and not after the first round."""
        metrics = await compute(self.model.evaluate, checkpoint.weights)
        if not self.config.best[0].startswith(stages.FROM_CLIENTS):
            stages.require_watched_among([*metrics, "train_loss"], self.config)
        return metrics

    def _evaluate(self, checkpoint: Checkpoint) -> dict[str, float]:
        """It worked on the first weights. If others trip it, stopping would only meet the same ones at each restart."""
        try:
            return self.model.evaluate(checkpoint.weights)
        except Exception:
            if self._strict:
                raise
            log.exception("the task's evaluation raised an error, so this round has no central metrics")
            return {}

    async def _begin(self) -> None:
        first, base = await compute(self.model.begin)
        metrics = await self._evaluate_first(first)
        await asyncio.to_thread(self._folder.write, self._folder.base, base)
        saved = await checkpoints.save(self._store, first)
        async with self._store.writing() as db:
            await db.put("layout", self.model.layout)
            await db.put("base", hashlib.sha256(base).hexdigest())
            await saved.record(db, metrics)
            span = (self._wall(), self._wall())
            self.head = await versions.append(
                db, self._folder.identity, parent=None, kind="start", number=0, checkpoint=saved.id, span=span
            )
        self.checkpoint = first

    async def commit(self, commit: Commit, bytes_down: int) -> Committed | Aborted:
        if isinstance(outcome := await self._attempt(commit, bytes_down), Aborted):
            self.checkpoint = await checkpoints.load(self._folder, self.head)  # which the step has used up
        return outcome

    async def _attempt(self, commit: Commit, bytes_down: int) -> Committed | Aborted:
        stage, before = commit.stage, self.head
        assert stage.job is not None
        by_token = {row["token"]: row for row in await self._store.read(assignments.UNDECIDED)}
        members = (await self._store.read("SELECT count(*) FROM clients WHERE revoked IS NULL"))[0][0]
        rows = [by_token[ticket.token] for ticket in commit.tickets]
        if stage.job == "statistics" and (odd := await asyncio.to_thread(held.odd_statistics, rows, self._folder)):
            return Aborted(odd)
        after, saved, bearings = self.checkpoint, None, list[Bearing]()
        if stage.job != "evaluate":
            try:
                after, metrics, bearings = await compute(self._advance, stage, rows, members)
            except Diverged as error:
                if self.budget and not self.budget.at_client:  # every update is clipped, so none is to blame
                    raise FedmlxError(f"{error}; lower server.learning_rate") from None
                culprit = await asyncio.to_thread(held.largest, rows, self._folder)
                return Aborted((Refused(culprit, f"{error}, and it is the largest"),))
            saved = await checkpoints.save(self._store, after)
        blobs = [assignments.update_of(row["signed"]).blob for row in rows]
        async with self._store.writing() as db:
            revoked = {row["name"] for row in await db.run(membership.REVOKED)}
            if voided := tuple(Refused(row["token"], "revoked") for row in rows if row["client"] in revoked):
                return Aborted(voided)
            if self.budget and not self.budget.at_client:
                await self.budget.charge(db, [row["client"] for row in rows])
            if saved:
                await saved.record(db, {**metrics, "epsilon": self.budget.epsilon} if self.budget else metrics)
            now = self._wall()
            version = await versions.append(
                db,
                self._folder.identity,
                parent=before.id,
                kind=stage.job,
                number=stage.round if stage.job == "train" else before.round,
                checkpoint=saved.id if saved else before.checkpoint,
                span=(min((row["assigned"] for row in rows), default=now), now),
                traffic=(sum(blob.size for blob in blobs if blob), bytes_down),
                updates=rows,
            )
            await assignments.accept(db, (row["token"] for row in rows), version.id, now)
            await assignments.note_bearings(db, zip((row["token"] for row in rows), bearings, strict=False))
            if self.config.evaluation.validation and stage.job != "statistics":
                await self._pool_validation(db, {row["version"] for row in rows})
                version = await versions.by_id(db, version.id)
            self.head, self.checkpoint = version, after
            return Committed(await self._stage(db))

    async def difference(self) -> tuple[bytes, str] | None:
        """What leads from the previous version to the head, and the digest that the result must have."""
        parts, weights = self.checkpoint.difference, self.checkpoint.weights
        if parts is None or self.head.kind != "train":
            return None
        return await compute(lambda: (tensors.to_bytes(parts), differences.digest(weights)))

    async def call_back(self, version: Version) -> None:
        """Give a round to the user's `on_round`. An error in it is no reason to stop a week of training."""
        if self.config.on_round is None or version.kind != "train":
            return
        try:
            await compute(self.config.on_round, *await reports.history(self._store, version.id))
        except Exception:
            if self._strict:
                raise
            log.exception("on_round raised an error")

    def _advance(
        self, stage: Stage, rows: Sequence[sqlite3.Row], members: int
    ) -> tuple[Checkpoint, Metrics, list[Bearing]]:
        if stage.job == "statistics":
            after = self.model.prepare(self.checkpoint, [self._folder.update(row["token"]) for row in rows])
            return after, self._evaluate(after), []
        counts = held.counts(rows, self.config.aggregation)
        weights = [1.0] * len(rows) if self.config.aggregation.rule == "uniform" else counts
        updates = held.updates(rows, weights, self._folder, self.model.layout, stage.round)
        multiplier = self.budget.noise_multiplier if self.budget else 0.0
        after, of_step, bearings = self.model.step(self.checkpoint, updates, stage.round, members, multiplier)
        reports = [assignments.update_of(row["signed"]).metrics for row in rows]
        trained: Metrics = {"train_loss": None} if self.budget else pooled(zip(counts, reports, strict=True), "train_")
        return after, {**trained, **of_step, **self._evaluate(after)}, bearings

    async def _pool_validation(self, db: Transaction, started_from: set[int]) -> None:
        """Clients validate the version that they receive, so the figures belong to that one's checkpoint."""
        for checkpoint in {(await versions.by_id(db, version)).checkpoint for version in started_from}:
            reports = [(u.validation_examples, u.validation) for u in await assignments.validating(db, checkpoint)]
            figures = to_json(pooled(reports, "val_", spread=True))
            await db.run("UPDATE checkpoints SET validation = ? WHERE id = ?", figures, checkpoint)

    async def _stage(self, db: Transaction, between: bool = True) -> Stage:
        if between:
            await self.control.apply(db, self.head.round, self._wall())
        self.model.config = self.config
        return await stages.after(self.head, db, self.control, self.budget, self.model.task.statistics is not None)
