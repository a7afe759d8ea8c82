"""A client's model: matched against the coordinator's, then taken through one assignment after another."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import mlx.core as mx
import msgspec
import numpy as np
import safetensors.numpy

from fedmlx.config.tables import Client
from fedmlx.errors import FedmlxError, listing
from fedmlx.layout import EXTRAS, SHARED, Job, Layout
from fedmlx.learning import compression, datasets, evaluation, roles, schedules, tensors
from fedmlx.learning.local import label_hooks, labels
from fedmlx.learning.local.side_effects import Snapshot
from fedmlx.learning.local.trainer import StartAgain, Trainer
from fedmlx.learning.runtime import hardware
from fedmlx.learning.tensors import Tensors
from fedmlx.task import Context, Task

log = logging.getLogger(__name__)

_PERSONAL, _STATE, _RESIDUAL = "personal/", "state/", "residual/"
# What is done to all the changes before they are sent: a client's own noise, or a simulated attack.
Alteration: TypeAlias = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Work:
    job: Job
    round: int
    name: str
    seed: int
    settings: Client
    weights: Path | bytes
    state: bytes | None  # what this client kept from its last accepted update
    data: Any
    validation: Any
    progress: Callable[..., None]
    alter: Alteration | None = None


@dataclass(frozen=True, kw_only=True)
class Product:
    examples: int | float
    metrics: dict[str, float] = field(default_factory=dict)
    validation_examples: int | float = 0
    validation: dict[str, float] = field(default_factory=dict)
    update: bytes | None = None
    state: bytes | None = None


class Learner:
    """Nothing carries over between assignments but through `Work.state`, so simulated clients can share one."""

    def __init__(self, task: Task, seed: int, personal: Sequence[str]) -> None:
        self.task = task
        self.model = roles.build(task, seed)
        self._layout = roles.describe(task, self.model, personal)
        parameters = tensors.flatten(self.model.parameters())
        self._base = {name: parameters[name] for name in self._layout.named("fixed", "personal")}
        self._trainer: Trainer | None = None
        self._resting = roles.resting(task, self.model, personal).values()
        self._trainings = 0
        self._warned: set[str] = set()
        for surprise in roles.surprises(self.model):
            log.warning("%s", surprise)

    def compare(self, theirs: Layout, fetchable: Sequence[str]) -> list[str]:
        """The tensors to fetch so that this model is the coordinator's. Raises if fetching cannot do it."""
        if wrong := self._layout.differences(theirs, "at the coordinator"):
            raise FedmlxError(
                f"this client's model is not the coordinator's: {listing(wrong, separator='; ')}. "
                "Use the same task on both"
            )
        differing = {name for name in self._base if self._layout.tensors[name].digest != theirs.tensors[name].digest}
        if too_large := sorted(differing.intersection(theirs.named("fixed")).difference(fetchable)):
            raise FedmlxError(
                f"frozen tensors differ from the coordinator's, and are too large to fetch: {listing(too_large)}. "
                "Have the task load the same ones on every machine"
            )
        return sorted(differing.intersection(fetchable))

    def adopt(self, base: Path | bytes, theirs: Layout) -> None:
        self._base |= tensors.load(base)
        self._layout = theirs

    def restore(self, weights: Path | bytes, state: bytes | None) -> tuple[Tensors, Tensors]:
        """Make the model a published version with this client's own layers. Returns the content of both files."""
        received, kept = tensors.load(weights), tensors.load(state) if state else {}
        own = tensors.without(SHARED, received)
        tensors.assign(self.model, self._base | own | tensors.under(_PERSONAL, kept))
        return received, kept

    def perform(self, work: Work) -> Product:
        examples = datasets.weight(self.task, work.data)
        if not examples > 0:
            return Product(examples=examples)  # for the coordinator to refuse, so that both sides see why
        with hardware.using(work.settings.device, work.settings.threads):
            if work.job == "statistics":
                return Product(examples=examples, update=self._statistics(work.data))
            while True:
                with suppress(StartAgain):
                    return labels.in_sight(lambda: self._evaluate_and_train(work, examples))

    def _statistics(self, data: Any) -> bytes:
        if self.task.statistics is None:
            raise FedmlxError("the coordinator asks for statistics, which this client's task lacks")
        sums = self.task.statistics(data)
        if not hasattr(sums, "items"):
            raise FedmlxError(f"the task's statistics gives a {type(sums).__name__}; it must give a dict of arrays")
        arrays = {str(name): tensors.numeric(value, f"the task's statistic {name!r}") for name, value in sums.items()}
        return safetensors.numpy.save({name: np.array(value, np.float64, order="C") for name, value in arrays.items()})

    def _evaluate_and_train(self, work: Work, examples: int | float) -> Product:
        mx.random.seed(work.seed)
        received, kept = self.restore(work.weights, work.state)
        report: dict[str, Any] = {"examples": examples}
        if work.validation is not None:
            report["validation_examples"] = datasets.weight(self.task, work.validation)
            whose = f"client {work.name}'s held-out data"
            report["validation"] = evaluation.evaluate(
                self.task, self.model, work.validation, work.settings.batch_size, work.progress, whose
            )
        if work.job == "evaluate":
            return Product(**report)
        context = Context(
            round=work.round,
            name=work.name,
            rng=np.random.default_rng(work.seed),
            settings=_table(work.settings, work.round),
            progress=work.progress,
            state=tensors.under(_STATE, kept),
            shared=tensors.under(SHARED, received),
        )
        metrics, moments = self._train(work, context, received, kept)
        now = tensors.flatten(self.model.parameters())
        personal = {name: now[name].astype(self._base[name].dtype) for name in self._layout.named("personal")}
        state = tensors.prefixed(_PERSONAL, personal) | tensors.prefixed(_STATE, context.state) | moments
        update = self._update(received, now, context)
        if work.alter:
            update = self._altered(update, received, work.alter)
        if work.settings.compression != "none":
            # An altered update has no error feedback, which would smuggle earlier changes past its noise.
            owed = {} if work.alter else tensors.under(_RESIDUAL, kept)
            update, residuals = self._compressed(update, work.settings.compression, owed)
            state |= {} if work.alter else tensors.prefixed(_RESIDUAL, residuals)
        return Product(
            **report,
            metrics=metrics,
            update=tensors.to_bytes(update),
            state=tensors.to_bytes(state) if state or kept else None,
        )

    def _train(
        self, work: Work, context: Context, received: Tensors, kept: Tensors
    ) -> tuple[dict[str, float], Tensors]:
        """The metrics, and what is to be kept of the optimizer."""
        settings, prefix = work.settings, f"optimizer/{work.settings.optimizer}/"
        self.model.train()
        for layer in self._resting:
            layer.eval()
        if not self.task.train and (self._trainer is None or self._trainer.settings != settings):
            self._trainer = Trainer(self.task, self.model, settings)
        trainer, keep = self._trainer, settings.keep_optimizer
        # Looking costs a pass over the model, so it is done ever more rarely: the 1st time, the 2nd, the 4th and so on.
        looking = not self._trainings & (self._trainings + 1)
        before = (tensors.flatten(self.model), self._attributes()) if looking else None
        with label_hooks.checking(work.data, f"client {work.name}'s data", training=True) as watch:
            if trainer:
                anchor = {name: received[name] for name in self._layout.named("trained")}
                reported: Any = trainer.train(work.data, context, anchor, tensors.under(prefix, kept) if keep else {})
            elif self.task.train:
                reported = self.task.train(self.model, work.data, context)
            watch.conclude(metrics := evaluation.numbers(reported))
        self._trainings += 1
        if before:
            self._warn_of_lost_state(*before, keep)
        return metrics, tensors.prefixed(prefix, trainer.optimizer_state()) if trainer and keep else {}

    def _attributes(self) -> Snapshot:
        return Snapshot({"model": self.model, "optimizer": self._trainer and self._trainer.optimizer}, code=False)

    def _warn_of_lost_state(self, arrays: Tensors, attributes: Snapshot, keep_optimizer: bool) -> None:
        now, carried = tensors.flatten(self.model), set(self._layout.named("trained", "averaged", "personal"))
        moved = [
            name
            for name, value in arrays.items()
            if name not in carried and name in now and not mx.array_equal(value, now[name], equal_nan=True)
        ]
        self._warn(
            [name for name in moved if name in self._layout.tensors],
            "training changes %s, which was frozen when the model was built, and so starts again every round. "
            "Name it in the task's personal to keep it on each client or, if it is floating-point, in its averaged",
        )
        self._warn(
            [name for name in moved if name not in self._layout.tensors] + self._attributes().changes(attributes),
            "training changes %s, which is not among the model's parameters or the optimizer's state. It is not "
            "stored, so it starts again with the process, and simulated clients share it. Make it an array among those",
        )
        if self._trainer and self.task.optimizer and not keep_optimizer:
            self._warn(
                self._trainer.forgotten(),
                "the task's optimizer starts again every round, and with it its %s and any schedule. "
                "Set client.keep_optimizer = true to carry them on",
            )

    def _warn(self, names: list[str], message: str) -> None:
        if fresh := [name for name in names if name not in self._warned]:
            self._warned.update(fresh)
            log.warning(message, listing(fresh))

    def _update(self, received: Tensors, now: Tensors, context: Context) -> Tensors:
        names = self._layout.named("trained", "averaged")
        if wrong := [name for name in names if name not in now or now[name].shape != received[name].shape]:
            raise FedmlxError(f"training removed or reshaped {listing(wrong)}")
        update = {name: now[name] for name in names} | tensors.prefixed(EXTRAS, context.extras)
        update = {name: value.astype(mx.float32) for name, value in update.items()}
        return update | {name: update[name] - received[name] for name in self._layout.named("trained")}

    def _altered(self, update: Tensors, received: Tensors, alter: Alteration) -> Tensors:
        origins = {name: received[name].astype(mx.float32) for name in self._layout.named("averaged")}
        changes = alter({name: np.asarray(value - origins.get(name, 0)) for name, value in update.items()})
        return {name: mx.array(change) + origins.get(name, 0) for name, change in changes.items()}

    def _compressed(self, update: Tensors, setting: str, owed: Tensors) -> tuple[Tensors, Tensors]:
        """Error feedback: what the code loses is kept with the client's state, and added to its next change."""
        code, coded, lost = compression.codec(setting), dict(update), Tensors()
        for name in self._layout.named("trained"):  # one at a time, so that the same memory serves each
            change = np.asarray(coded.pop(name)) + (np.asarray(owed.pop(name)) if name in owed else np.float32(0))
            parts, seen = compression.compress(code, {name: np.asarray(change)})
            coded |= tensors.prefixed("", parts)
            with np.errstate(invalid="ignore"):
                lost[name] = mx.array(np.subtract(change, seen[name], out=seen[name]))
        return coded, lost


def _table(settings: Client, number: int) -> dict[str, Any]:
    """The `[client]` table as the user wrote it, with the defaults filled in."""
    table: dict[str, Any] = msgspec.to_builtins(settings)
    options = table.pop("options")
    return table | {**options, "learning_rate": schedules.rate(settings, number - 1)}
