"""Turning held updates into the next durable version: compute, write the checkpoint, and only then record it."""

import asyncio
import hashlib
import logging
import math
import os
import sqlite3
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import msgspec

from fedmlx import files
from fedmlx.config import Config
from fedmlx.config.rules import ROBUST_RULES
from fedmlx.coordinator import assignments, membership, reports, versions
from fedmlx.coordinator.budget import Budget, open_budget
from fedmlx.coordinator.control import Control
from fedmlx.coordinator.events import Aborted, Commit, Committed, Refused, Stage
from fedmlx.coordinator.store import Store, Transaction, to_json
from fedmlx.coordinator.versions import Version
from fedmlx.errors import FedmlxError, suggest
from fedmlx.layout import Job, Layout
from fedmlx.learning import aggregation, compression, differences, screening, tensors
from fedmlx.learning.aggregation import Bearing
from fedmlx.learning.pooling import pooled
from fedmlx.learning.server import Checkpoint, Diverged, GlobalModel
from fedmlx.learning.thread import compute

log = logging.getLogger(__name__)

_FROM_CLIENTS = ("train_", "val_")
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
            self.budget = await open_budget(db, self.config)
            await self.control.open(db)
            head = await versions.head(db)
        self._check_privacy()
        if head is None:
            await self._begin()
        else:
            await resume(self._store, self.model)
            await asyncio.to_thread(head.check, self._folder)
            paths = (self._folder.weights(head.checkpoint), self._folder.training(head.checkpoint))
            self.head, self.checkpoint = head, Checkpoint(*[await compute(tensors.load, path) for path in paths])
            await self._evaluate_first(self.checkpoint)
        config = self.config
        async with self._store.writing() as db:
            if (before := await db.get("optimizer")) not in (None, config.server.optimizer):
                log.warning("server.optimizer was %s; %s starts with no moments", before, config.server.optimizer)
            await db.put("optimizer", config.server.optimizer)
            await db.put("best", config.best)
            await db.put("model", {"task": config.task, "seed": config.seed, "options": config.options})
            return await self._stage(db, between=not await db.one(assignments.UNDECIDED))

    def _check_privacy(self) -> None:
        privacy, remedy = self.config.privacy, "this would void [privacy]: "
        if privacy and self.model.task.statistics:
            raise FedmlxError(
                f"{remedy}the task's statistics are exact sums over clients' data. Take statistics and prepare out of "
                "the task, and build the model with figures that are public"
            )
        if privacy and privacy.sample_rate and self.model.layout.named("personal"):
            raise FedmlxError(f"{remedy}personal layers remember who was drawn, which sample_rate counts on hiding")

    async def review(self) -> Stage:
        """What comes next, when no round is under way."""
        async with self._store.writing() as db:
            return await self._stage(db)

    async def _evaluate_first(self, checkpoint: Checkpoint) -> dict[str, float]:
        """Finds a bad test file or a misspelt metric at the start, and not after the first round."""
        metrics = await compute(self.model.evaluate, checkpoint.weights)
        if not self.config.best[0].startswith(_FROM_CLIENTS):
            self._require_watched_among([*metrics, "train_loss"])
        return metrics

    def _require_watched_among(self, names: Collection[str]) -> None:
        settings, (watched, _) = self.config.evaluation, self.config.best
        if (settings.best or settings.patience) and watched not in names:
            raise FedmlxError(f"evaluation.best watches {watched}, which is not measured; {suggest(watched, names)}")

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
        saved = await self._save(first, metrics)
        async with self._store.writing() as db:
            await db.put("layout", self.model.layout)
            await db.put("base", hashlib.sha256(base).hexdigest())
            await _record(db, saved)
            span = (self._wall(), self._wall())
            self.head = await versions.append(
                db, self._folder.identity, parent=None, kind="start", number=0, checkpoint=saved[0], span=span
            )
        self.checkpoint = first

    async def _save(self, checkpoint: Checkpoint, metrics: Metrics) -> tuple[int, str, str, Metrics]:
        """Write the files, and return the row that will make them count. Files with no row are overwritten or swept."""
        number = (await self._store.read(versions.NEXT_CHECKPOINT))[0][0]
        paths = {self._folder.training(number): checkpoint.training, self._folder.weights(number): checkpoint.weights}

        def write(path: Path, content: tensors.Tensors) -> None:
            with files.writing(path), open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                tensors.save(file, content)

        def sync(path: Path) -> None:
            if self._folder.durable:
                with files.writing(path):
                    files.sync(path)

        async def saved(path: Path) -> str:
            """One file is hashed while the disk takes it in, and while the other is written."""
            await compute(write, path, paths[path])
            return (await asyncio.gather(asyncio.to_thread(files.digest, path), asyncio.to_thread(sync, path)))[0]

        training, weights = await asyncio.gather(*map(saved, paths))
        await asyncio.to_thread(sync, self._folder.checkpoints)
        return number, weights, training, metrics

    async def commit(self, commit: Commit, bytes_down: int) -> Committed | Aborted:
        stage, before = commit.stage, self.head
        assert stage.job is not None
        by_token = {row["token"]: row for row in await self._store.read(assignments.UNDECIDED)}
        members = (await self._store.read("SELECT count(*) FROM clients WHERE revoked IS NULL"))[0][0]
        rows = [by_token[ticket.token] for ticket in commit.tickets]
        if stage.job == "statistics" and (odd := await asyncio.to_thread(self._odd_statistics, rows)):
            return Aborted(odd)
        after, saved, bearings = self.checkpoint, None, list[Bearing]()
        if stage.job != "evaluate":
            try:
                after, metrics, bearings = await compute(self._advance, stage, rows, members)
            except Diverged as error:
                if self.budget and not self.budget.at_client:  # every update is clipped, so none is to blame
                    raise FedmlxError(f"{error}; lower server.learning_rate") from None
                sizes = [await asyncio.to_thread(screening.magnitude, self._folder.update(r["token"])) for r in rows]
                return Aborted((Refused(rows[sizes.index(max(sizes))]["token"], f"{error}, and it is the largest"),))
            saved = await self._save(after, metrics)
        blobs = [assignments.update_of(row["signed"]).blob for row in rows]
        async with self._store.writing() as db:
            revoked = {row["name"] for row in await db.run(membership.REVOKED)}
            if voided := tuple(Refused(row["token"], "revoked") for row in rows if row["client"] in revoked):
                return Aborted(voided)
            if self.budget and not self.budget.at_client:
                await self.budget.charge(db, [row["client"] for row in rows])
            if saved:
                await _record(db, saved, **({"epsilon": self.budget.epsilon} if self.budget else {}))
            now = self._wall()
            version = await versions.append(
                db,
                self._folder.identity,
                parent=before.id,
                kind=stage.job,
                number=stage.round if stage.job == "train" else before.round,
                checkpoint=saved[0] if saved else before.checkpoint,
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

    async def prune(self) -> None:
        async with self._store.writing() as db:
            staying = await versions.prune(db, self.config)
        paths = {path(number) for number in staying for path in (self._folder.weights, self._folder.training)}
        await asyncio.to_thread(files.sweep, self._folder.checkpoints, paths)

    def _odd_statistics(self, rows: Sequence[sqlite3.Row]) -> tuple[Refused, ...]:
        """Nothing declares the shapes of statistics, so those of most clients are taken to be right."""
        shapes = {
            row["token"]: str(sorted(screening.shapes(self._folder.update(row["token"])).items())) for row in rows
        }
        (first, most), *others = Counter(shapes.values()).most_common(2)
        usual = None if others and others[0][1] == most else first  # in a tie, nobody is known to be right
        reason = "its statistics have other names or shapes than other clients' have: "
        return tuple(Refused(token, reason + own) for token, own in shapes.items() if own != usual)

    def _advance(
        self, stage: Stage, rows: Sequence[sqlite3.Row], members: int
    ) -> tuple[Checkpoint, Metrics, list[Bearing]]:
        paths = [self._folder.update(row["token"]) for row in rows]
        if stage.job == "statistics":
            after = self.model.prepare(self.checkpoint, paths)
            return after, self._evaluate(after), []
        settings = self.config.aggregation
        given = [row["examples"] and min(row["examples"], settings.max_examples or math.inf) for row in rows]
        usual = statistics.median([count for count in given if count] or [1])  # for those who withhold theirs
        counts = [count or usual for count in given]
        codes = [msgspec.json.decode(row["settings"])["compression"] for row in rows]  # as assigned
        codecs = {code: screening.codecs(self.model.layout, compression.codec(code)) for code in set(codes)}
        weights = [1] * len(rows) if settings.rule in ("uniform", *ROBUST_RULES) else counts
        updates = [
            aggregation.Update(row["client"], weight, stage.round - row["round"], path, codecs[code])
            for row, weight, path, code in zip(rows, weights, paths, codes, strict=True)
        ]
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
        head, total = self.head, self.config.rounds.total
        prefix = self.config.best[0].partition("_")[0] + "_"
        if prefix in _FROM_CLIENTS and self.config.evaluation.best:
            names = {name for version in (await versions.kept(db)).values() for name in version.metrics}
            if reported := {name for name in names if name.startswith(prefix)}:
                self._require_watched_among(reported)
        job: Job | None = "train"
        stopped = self.control.halt == "stop" or (total is not None and head.round >= total)
        if self.model.task.statistics and head.checkpoint == 1 and not stopped:  # the start, even by way of a rollback
            job = "statistics"
        elif stopped or await self._out_of_patience(db) or await self._out_of_budget(db):
            job = "evaluate" if self.config.evaluation.validation and head.kind != "evaluate" else None
        return Stage(head.id, head.round + 1, job)

    async def _out_of_budget(self, db: Transaction) -> bool:
        if self.budget is None or not await self.budget.exhausted(db, self.head.id, self.config.rounds.min_clients):
            return False
        log.info("stopping at epsilon %.3g: another round would pass privacy.epsilon", self.budget.epsilon)
        return True

    async def _out_of_patience(self, db: Transaction) -> bool:
        patience, (metric, highest) = self.config.evaluation.patience, self.config.best
        if patience is None:
            return False
        measured = [version for version in (await versions.kept(db)).values() if metric in version.metrics]
        best = versions.best(measured, metric, highest)
        if spent := best is not None and measured[-1].round - best.round >= patience:
            log.info("stopping early: %s has not improved for %d rounds", metric, patience)
        return spent


async def _record(db: Transaction, saved: tuple[int, str, str, Metrics], **more: float) -> None:
    row = (*saved[:3], to_json({**saved[3], **more}))
    await db.run("INSERT INTO checkpoints (id, weights_digest, training_digest, metrics) VALUES (?, ?, ?, ?)", *row)
