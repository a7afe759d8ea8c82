"""Turning held updates into the next durable version: compute, write the checkpoint, and only then record it."""

import asyncio
import hashlib
import logging
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import msgspec

from fedmlx import files
from fedmlx.config import Config
from fedmlx.coordinator import assignments, membership, versions
from fedmlx.coordinator.events import Aborted, Commit, Committed, Refused, Stage
from fedmlx.coordinator.store import Store, Transaction, to_json
from fedmlx.coordinator.versions import Version
from fedmlx.errors import FedmlxError, suggest
from fedmlx.layout import Job, Layout
from fedmlx.learning import aggregation, compression, differences, evaluation, screening, tensors
from fedmlx.learning.server import Checkpoint, Diverged, GlobalModel
from fedmlx.learning.thread import compute

log = logging.getLogger(__name__)

_FROM_CLIENTS = ("train_", "val_")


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

    def __init__(
        self, store: Store, config: Config, model: GlobalModel, wall: Callable[[], float], strict: bool
    ) -> None:
        self._store, self._folder, self._config, self._wall = store, store.folder, config, wall
        self.model, self._strict = model, strict

    async def open(self) -> Stage:
        """Begin a run, or take up the stored one."""
        async with self._store.reading() as db:
            head = await versions.head(db)
        if head is None:
            await self._begin()
        else:
            await resume(self._store, self.model)
            await asyncio.to_thread(head.check, self._folder)
            paths = (self._folder.weights(head.checkpoint), self._folder.training(head.checkpoint))
            self.head, self.checkpoint = head, Checkpoint(*[await compute(tensors.load, path) for path in paths])
            await self._evaluate_first(self.checkpoint)
        config = self._config
        async with self._store.writing() as db:
            if (before := await db.get("optimizer")) not in (None, config.server.optimizer):
                log.warning("server.optimizer was %s; %s starts with no moments", before, config.server.optimizer)
            await db.put("optimizer", config.server.optimizer)
            await db.put("total", config.rounds.total)
            await db.put("best", config.best)
            await db.put("model", {"task": config.task, "seed": config.seed, "options": config.options})
            return await self._stage(db)

    async def _evaluate_first(self, checkpoint: Checkpoint) -> dict[str, float]:
        """Finds a bad test file or a misspelt metric at the start, and not after the first round."""
        metrics = await compute(self.model.evaluate, checkpoint.weights)
        if not self._config.best[0].startswith(_FROM_CLIENTS):
            self._require_watched_among([*metrics, "train_loss"])
        return metrics

    def _require_watched_among(self, names: Collection[str]) -> None:
        settings, (watched, _) = self._config.evaluation, self._config.best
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

    async def _save(self, checkpoint: Checkpoint, metrics: dict[str, float]) -> tuple[int, str, str, str]:
        """Write the files, and return the row that will make them count. Files with no row are overwritten or swept."""
        async with self._store.reading() as db:
            number = await versions.next_checkpoint(db)

        def write() -> list[str]:
            digests = []
            for path, content in (
                (self._folder.weights(number), checkpoint.weights),
                (self._folder.training(number), checkpoint.training),
            ):
                self._folder.write(path, raw := tensors.to_bytes(content))
                digests.append(hashlib.sha256(raw).hexdigest())
            return digests

        weights, training = await compute(write)
        return number, weights, training, to_json(metrics)

    async def commit(self, commit: Commit, bytes_down: int) -> Committed | Aborted:
        stage, before = commit.stage, self.head
        assert stage.job is not None
        async with self._store.reading() as db:
            by_token = {row["token"]: row for row in await assignments.undecided(db)}
            members = (await db.run("SELECT count(*) FROM clients WHERE revoked IS NULL"))[0][0]
        rows = [by_token[ticket.token] for ticket in commit.tickets]
        if stage.job == "statistics" and (odd := await asyncio.to_thread(self._odd_statistics, rows)):
            return Aborted(odd)
        after, saved = self.checkpoint, None
        if stage.job != "evaluate":
            try:
                after, metrics = await compute(self._advance, stage, rows, members)
            except Diverged as error:
                sizes = [await asyncio.to_thread(screening.magnitude, self._folder.update(r["token"])) for r in rows]
                return Aborted((Refused(rows[sizes.index(max(sizes))]["token"], f"{error}, and it is the largest"),))
            saved = await self._save(after, metrics)
        blobs = [assignments.update_of(row["signed"]).blob for row in rows]
        async with self._store.writing() as db:
            revoked = {row["name"] for row in await db.run(membership.REVOKED)}
            if voided := tuple(Refused(row["token"], "revoked") for row in rows if row["client"] in revoked):
                return Aborted(voided)
            if saved:
                await _record(db, saved)
            now = self._wall()
            version = await versions.append(
                db,
                self._folder.identity,
                parent=before.id,
                kind=stage.job,
                number=stage.round if stage.job == "train" else before.round,
                checkpoint=saved[0] if saved else before.checkpoint,
                span=(min(row["assigned"] for row in rows), now),
                traffic=(sum(blob.size for blob in blobs if blob), bytes_down),
                updates=rows,
            )
            await assignments.accept(db, (row["token"] for row in rows), version.id, now)
            if self._config.evaluation.validation and stage.job != "statistics":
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

    async def prune(self) -> None:
        async with self._store.writing() as db:
            staying = await versions.prune(db, self._config)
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

    def _advance(self, stage: Stage, rows: Sequence[sqlite3.Row], members: int) -> tuple[Checkpoint, dict[str, float]]:
        paths = [self._folder.update(row["token"]) for row in rows]
        if stage.job == "statistics":
            after = self.model.prepare(self.checkpoint, paths)
            return after, self._evaluate(after)
        settings = self._config.aggregation
        counts = [min(row["examples"], settings.max_examples or row["examples"]) for row in rows]
        codes = [msgspec.json.decode(row["settings"])["compression"] for row in rows]  # as assigned
        codecs = {code: screening.codecs(self.model.layout, compression.codec(code)) for code in set(codes)}
        weights = [1] * len(rows) if settings.rule == "uniform" else counts
        updates = [
            aggregation.Update(row["client"], weight, stage.round - row["round"], path, codecs[code])
            for row, weight, path, code in zip(rows, weights, paths, codes, strict=True)
        ]
        after, of_step = self.model.step(self.checkpoint, updates, stage.round, members)
        reports = [assignments.update_of(row["signed"]).metrics for row in rows]
        trained = evaluation.pooled(zip(counts, reports, strict=True), "train_")
        return after, trained | of_step | self._evaluate(after)

    async def _pool_validation(self, db: Transaction, started_from: set[int]) -> None:
        """Clients validate the version that they receive, so the figures belong to that one's checkpoint."""
        for checkpoint in {(await versions.by_id(db, version)).checkpoint for version in started_from}:
            reports = [(u.validation_examples, u.validation) for u in await assignments.validating(db, checkpoint)]
            pooled = to_json(evaluation.pooled(reports, "val_", spread=True))
            await db.run("UPDATE checkpoints SET validation = ? WHERE id = ?", pooled, checkpoint)

    async def _stage(self, db: Transaction) -> Stage:
        head, total = self.head, self._config.rounds.total
        prefix = self._config.best[0].partition("_")[0] + "_"
        if prefix in _FROM_CLIENTS and self._config.evaluation.best:
            names = {name for version in (await versions.kept(db)).values() for name in version.metrics}
            if reported := {name for name in names if name.startswith(prefix)}:
                self._require_watched_among(reported)
        job: Job | None = "train"
        if self.model.task.statistics and head.checkpoint == 1:  # the start, even by way of a rollback
            job = "statistics"
        elif (total is not None and head.round >= total) or await self._out_of_patience(db):
            job = "evaluate" if self._config.evaluation.validation and head.kind != "evaluate" else None
        return Stage(head.id, head.round + 1, job)

    async def _out_of_patience(self, db: Transaction) -> bool:
        patience, (metric, highest) = self._config.evaluation.patience, self._config.best
        if patience is None:
            return False
        measured = [version for version in (await versions.kept(db)).values() if metric in version.metrics]
        best = versions.best(measured, metric, highest)
        if spent := best is not None and measured[-1].round - best.round >= patience:
            log.info("stopping early: %s has not improved for %d rounds", metric, patience)
        return spent


async def _record(db: Transaction, saved: tuple[int, str, str, str]) -> None:
    await db.run("INSERT INTO checkpoints (id, weights_digest, training_digest, metrics) VALUES (?, ?, ?, ?)", *saved)
