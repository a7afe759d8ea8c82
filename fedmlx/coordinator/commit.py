"""Turning held updates into the next durable version: compute, write the checkpoint, and only then record it."""

import asyncio
import hashlib
import inspect
import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import msgspec

from fedmlx import files
from fedmlx.config import Config
from fedmlx.coordinator import held, planning, reports
from fedmlx.coordinator.budget import Budget, open_budget
from fedmlx.coordinator.control import Control
from fedmlx.coordinator.network import membership
from fedmlx.coordinator.rounds.events import Aborted, Commit, Committed, Refused, Stage
from fedmlx.coordinator.storage import assignments, checkpoints, stored_settings, versions
from fedmlx.coordinator.storage.store import Store, Transaction, to_json
from fedmlx.coordinator.storage.stored_settings import Changes
from fedmlx.coordinator.storage.versions import Version
from fedmlx.coordinator.user_code import Failed, UserCode
from fedmlx.errors import FedmlxError
from fedmlx.layout import Layout
from fedmlx.learning import differences, tensors
from fedmlx.learning.pooling import pooled
from fedmlx.learning.runtime.executor import Hung
from fedmlx.learning.runtime.thread import compute
from fedmlx.learning.server.fold import Bearing
from fedmlx.learning.server.global_model import Checkpoint, Diverged, GlobalModel
from fedmlx.protocol.messages import Update
from fedmlx.text import printable

log = logging.getLogger(__name__)

Metrics: TypeAlias = Mapping[str, float | None]
_EVALUATION = "the task's evaluation"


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
        self,
        store: Store,
        config: Config,
        model: GlobalModel,
        wall: Callable[[], float],
        strict: bool,
        least_timeout: float,
    ) -> None:
        self._store, self._folder, self._wall = store, store.folder, wall
        self.model, self.control, self._strict = model, Control(config), strict
        self._code = UserCode(store, lambda: max(self.config.rounds.timeout, least_timeout), strict)
        self.failure: Failed | None = None  # that has halted the run, until the next command
        self.changes: Changes = {}  # from the settings of the last round to those that this start was given
        self._announced = self._stored = False  # whether the present settings are
        self._watched_checked = False
        self._overshoot: tuple[int, str | None] = (0, None)  # for this version

    @property
    def config(self) -> Config:
        return self.control.config

    def holdup(self) -> str | None:
        """What the run waits for, if that is the user's code."""
        if self.failure:
            return f"a restart or `fedmlx resume`, once this is mended: {printable(str(self.failure))}"
        return self._code.running and f"{self._code.running} to return"

    async def open(self) -> Stage:
        """Begin a run, or take up the stored one."""
        async with self._store.writing() as db:
            self.budget = await open_budget(db, self.config, self.model.task, self.model.layout)
            await self.control.open(db)
            head, unevaluated = await versions.head(db), await db.get("unevaluated")
        if head is None:
            await self._begin()
        else:
            await resume(self._store, self.model)
            self.head, self.checkpoint = head, await checkpoints.load(self._folder, head)
            await self._evaluate_first(self.checkpoint, resumed=True, skip=unevaluated == head.checkpoint)
        async with self._store.writing() as db:
            self.model.warm = await db.get("warm") or []
            self.changes = await stored_settings.changes(db, self.config)
            stored_settings.put_in_force(self._folder, self.control.chosen)
            rolled_back = self.head.kind == "rollback"
            self._called = self.head.round if rolled_back else await versions.settled(db, self.config, self.head)
            return await self._stage(db, between=not await db.one(assignments.UNDECIDED))

    async def review(self) -> Stage:
        """What comes next, when no round is under way."""
        async with self._store.writing() as db:
            return await self._stage(db)

    async def _evaluate_first(self, checkpoint: Checkpoint, *, resumed: bool, skip: bool = False) -> Metrics | None:
        """Finds a bad test file or a misspelt metric at the start, and not after the first round."""
        metrics: Metrics | None = {}
        if self.config.evaluation.data is not None:
            await self._code.load("the task's load", self.model.load_test_data)
            if not resumed:
                metrics = await self._code.observe_start(_EVALUATION, partial(self.model.evaluate, checkpoint.weights))
            else:
                metrics = (
                    None if skip else await self._evaluate(checkpoint, "the run resumes all the same", " at the start")
                )
        if metrics is not None and not self.config.best[0].startswith(planning.FROM_CLIENTS):
            async with self._store.reading() as db:
                if complaint := await planning.unmeasured(db, self.config, [*metrics, "train_loss"]):
                    raise FedmlxError(complaint)
        return metrics

    async def _evaluate(self, checkpoint: Checkpoint, consequence: str, occasion: str = "") -> Metrics | None:
        if self.config.evaluation.data is None:
            return {}
        return await self._code.observe(
            _EVALUATION, partial(self.model.evaluate, checkpoint.weights), consequence, occasion
        )

    async def _check_watched(self, updates: Sequence[Update], central: Metrics | None) -> None:
        """By the names that were given, as pooling leaves out a NaN. A real run is worth more than its ranking."""
        watched, settings = self.config.best[0], self.config.evaluation
        if self._watched_checked or not (settings.best or settings.patience):
            return
        from_clients, validating = watched.startswith(planning.FROM_CLIENTS), watched.startswith("val_")
        given = dict.fromkeys((name for u in updates for name in (u.validation if validating else u.metrics)), 0.0)
        names = pooled([(1, given)], "val_" if validating else "train_", spread=validating) if from_clients else central
        if not names:
            return
        self._watched_checked = True
        async with self._store.reading() as db:
            complaint = await planning.unmeasured(db, self.config, {*names, *(central or ())})
        if complaint and self._strict and settings.best:
            raise FedmlxError(complaint)
        if complaint:
            log.error("%s", complaint)

    async def _begin(self) -> None:
        first, base = await compute(self.model.begin)
        metrics = await self._evaluate_first(first, resumed=False)
        await asyncio.to_thread(self._folder.write, self._folder.base, base)
        saved = await checkpoints.save(self._store, first)
        async with self._store.writing() as db:
            await db.put("layout", self.model.layout)
            await db.put("base", hashlib.sha256(base).hexdigest())
            await db.put("warm", self.model.warm)
            await db.put("unevaluated", saved.id if metrics is None else None)
            await stored_settings.store(db, self.control.chosen)
            await saved.record(db, metrics or {})
            span = (self._wall(), self._wall())
            self.head = await versions.append(
                db, self._folder.identity, parent=None, kind="start", number=0, checkpoint=saved.id, span=span
            )
        self.checkpoint = first

    async def commit(self, commit: Commit, bytes_down: int) -> Committed | Aborted | Failed:
        """After `Failed`, drop the round's updates and then call `halt`."""
        stage, before = commit.stage, self.head
        assert stage.job is not None
        by_token = {row["token"]: row for row in await self._store.read(assignments.UNDECIDED)}
        rows = [by_token[ticket.token] for ticket in commit.tickets]
        updates = [assignments.update_of(row["signed"]) for row in rows]
        if stage.job == "statistics" and (odd := await asyncio.to_thread(held.odd_statistics, rows, self._folder)):
            return Aborted(odd)
        after, saved, bearings = self.checkpoint, None, list[Bearing]()
        if stage.job != "evaluate":
            try:
                after, metrics, bearings = await self._advance(stage, rows, updates)
            except Failed as failure:
                return await self._blame(failure, rows)
            central = await self._evaluate(after, f"{_name(stage)} has no central metrics")
            await self._check_watched(updates, central)
            metrics = {**metrics, **(central or {})}
            saved = await checkpoints.save(self._store, after)
        blobs = [update.blob for update in updates]
        async with self._store.writing() as db:
            revoked = {row["name"] for row in await db.run(membership.REVOKED)}
            if voided := tuple(Refused(row["token"], "revoked") for row in rows if row["client"] in revoked):
                await self._restore()
                return Aborted(voided)
            if self.budget and not self.budget.at_client:
                await self.budget.charge(db, [row["client"] for row in rows])
            if saved:
                await saved.record(db, {**metrics, "epsilon": self.budget.epsilon} if self.budget else metrics)
                if central is None:  # so that a restart does not wait for it to hang again
                    await db.put("unevaluated", saved.id)
                if not self._stored:
                    self._stored = True
                    await stored_settings.store(db, self.control.chosen)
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

    async def _restore(self) -> None:
        """A step uses the checkpoint up."""
        self.checkpoint = await checkpoints.load(self._folder, self.head)

    async def _blame(self, failure: Failed, rows: Sequence[sqlite3.Row]) -> Aborted | Failed:
        """One member must not be able to halt the run, and none is refused for a fault of the coordinator's."""
        error, clipped = failure.error, self.budget and not self.budget.at_client
        if clipped or not rows or isinstance(error, Hung) or (self._strict and not isinstance(error, Diverged)):
            return failure
        token, outlier = await asyncio.to_thread(held.largest, rows, self._folder)
        if outlier or (isinstance(error, Diverged) and error.by_updates):
            # The words of any other error could hold another client's figures.
            cause = error if isinstance(error, Diverged) else f"{failure.what} failed"
            log.warning("%s; trying without the largest update", failure)
            return Aborted((Refused(token, f"it is the round's largest update, and with it {cause}"),))
        return failure

    async def halt(self, failure: Failed, stage: Stage, stay: bool) -> None:
        await self._code.halt(failure, self.head.id, _name(stage), stay)

    async def overshoot(self) -> str | None:
        """For when training diverges: advice, if the server has moved the model far beyond where the clients did."""
        if self._overshoot[0] != self.head.id:
            self._overshoot = (self.head.id, await self._measure_overshoot())
        return self._overshoot[1]

    async def _measure_overshoot(self) -> str | None:
        async with self._store.reading() as db:
            if not (earlier := [v for v in (await versions.kept(db)).values() if v.round < self.head.round]):
                return None
            reach = await versions.reach(db, earlier[-1].round)
        moved, size = await compute(
            self.model.stride, self._folder.weights(earlier[-1].checkpoint), self.checkpoint.weights
        )
        # An adaptive optimizer often goes further than the clients did, in steps that are small beside the weights.
        if not reach or moved < 1.5 * reach or moved < size / 2:
            return None
        rule = ", or mend the aggregation rule" if callable(self.config.aggregation.rule) else ""
        return (
            f"the server's step has moved the model {moved / reach:.3g} times as far as any client did, so lower "
            f"server.learning_rate{rule}, and go back with `fedmlx rollback DIR --round {earlier[-1].round}`"
        )

    async def call_back(self) -> None:
        """Give `on_round` each round whose metrics have become final."""
        if (on_round := self.config.on_round) is None:
            return
        async with self._store.reading() as db:
            last, recent = await versions.settled(db, self.config, self.head), await versions.since(db, self._called)
        for number, version in recent:
            if number <= last:
                self._called, (row,) = number, await reports.history(self._store, version)
                await self._code.observe(
                    "on_round", partial(_call, on_round, row), f"round {number} counts all the same"
                )

    async def _advance(
        self, stage: Stage, rows: Sequence[sqlite3.Row], updates: Sequence[Update]
    ) -> tuple[Checkpoint, Metrics, list[Bearing]]:
        if stage.job == "statistics":
            paths = [self._folder.update(row["token"]) for row in rows]
            prepare = partial(self.model.prepare, self.checkpoint, paths)
            return await self._code.require("the task's prepare", prepare, self._restore), {}, []
        members = (await self._store.read("SELECT count(*) FROM clients WHERE revoked IS NULL"))[0][0]
        rule, counts = self.config.aggregation.rule, held.counts(rows, self.config.aggregation)
        weights = [1.0] * len(rows) if rule == "uniform" else counts
        multiplier = self.budget.noise_multiplier if self.budget else 0.0

        def step() -> tuple[Checkpoint, dict[str, float], list[Bearing]]:
            changes = held.updates(rows, weights, self._folder, self.model.layout, stage.round)
            return self.model.step(self.checkpoint, changes, stage.round, members, multiplier)

        try:
            own = self._code.require("the aggregation rule", step, self._restore) if callable(rule) else None
            after, of_step, bearings = await (own or compute(step))
        except Diverged as error:
            await self._restore()
            raise Failed("the server's step", error) from error
        reports = zip(counts, (update.metrics for update in updates), strict=True)
        trained: Metrics = {"train_loss": None} if self.budget else pooled(reports, "train_")
        return after, {**trained, **of_step}, bearings

    async def _pool_validation(self, db: Transaction, started_from: set[int]) -> None:
        """Clients validate the version that they receive, so the figures belong to that one's checkpoint."""
        for checkpoint in {(await versions.by_id(db, version)).checkpoint for version in started_from}:
            reports = [(u.validation_examples, u.validation) for u in await assignments.validating(db, checkpoint)]
            figures = to_json(pooled(reports, "val_", spread=True))
            await db.run("UPDATE checkpoints SET validation = ? WHERE id = ?", figures, checkpoint)

    async def _stage(self, db: Transaction, between: bool = True) -> Stage:
        if between and await self.control.apply(db, self.head.round, self._wall()):
            self.failure, self._stored = None, False
            stored_settings.put_in_force(self._folder, self.control.chosen)
            await db.put("total", self.config.rounds.total)
        self.model.config = self.config
        stage = await planning.after(self.head, db, self.control, self.budget, self.model.task.statistics is not None)
        if stage.job in ("statistics", "train") and not self._announced:
            self._announced = True
            await stored_settings.announce(db, self.changes, self.head.round, self._wall())
            await db.put("total", self.config.rounds.total)
            if self.budget:
                await self.budget.save(db)
        return stage


def _name(stage: Stage) -> str:
    return f"round {stage.round}" if stage.job == "train" else "the statistics round"


def _call(on_round: Callable[[Any], object], row: dict[str, Any]) -> None:
    if inspect.iscoroutine(result := on_round(row)):  # from an `async def`, which would otherwise never run
        asyncio.run(result)
