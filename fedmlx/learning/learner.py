"""A client's model: matched against the coordinator's, then taken through one assignment after another."""

from collections.abc import Callable, Sequence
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
from fedmlx.learning import compression, evaluation, hardware, roles, schedules, tensors
from fedmlx.learning import data as datasets
from fedmlx.learning.tensors import Tensors
from fedmlx.learning.trainer import Trainer, Uncompilable
from fedmlx.task import Context, Task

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
            try:
                return self._evaluate_and_train(work, examples)
            except Uncompilable:
                return self._evaluate_and_train(work, examples)

    def _statistics(self, data: Any) -> bytes:
        if self.task.statistics is None:
            raise FedmlxError("the coordinator asks for statistics, which this client's task lacks")
        sums = self.task.statistics(data)
        if not hasattr(sums, "items"):
            raise FedmlxError(f"the task's statistics gives a {type(sums).__name__}; it must give a dict of arrays")
        return safetensors.numpy.save({name: np.array(value, np.float64, order="C") for name, value in sums.items()})

    def _evaluate_and_train(self, work: Work, examples: int | float) -> Product:
        mx.random.seed(work.seed)
        received, kept = self.restore(work.weights, work.state)
        report: dict[str, Any] = {"examples": examples}
        if work.validation is not None:
            report["validation_examples"] = datasets.weight(self.task, work.validation)
            report["validation"] = evaluation.evaluate(
                self.task, self.model, work.validation, work.settings.batch_size, work.progress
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
        self.model.train()
        moments: Tensors = {}
        if self.task.train:
            metrics = self.task.train(self.model, work.data, context)
        else:
            metrics, moments = self._built_in_loop(work, context, received, kept)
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
            metrics=evaluation.numbers(metrics),
            update=tensors.to_bytes(update),
            state=tensors.to_bytes(state) if state or kept else None,
        )

    def _built_in_loop(self, work: Work, context: Context, received: Tensors, kept: Tensors) -> tuple[Any, Tensors]:
        settings = work.settings
        if settings.mixed_precision:
            trainable = tensors.flatten(self.model.trainable_parameters())
            tensors.assign(self.model, {name: value.astype(mx.float32) for name, value in trainable.items()})
        if self._trainer is None or self._trainer.settings != settings:
            self._trainer = Trainer(self.task, self.model, settings)
        prefix = f"optimizer/{settings.optimizer}/"
        anchor = {name: received[name] for name in self._layout.named("trained")}
        metrics = self._trainer.train(
            work.data, context, anchor, tensors.under(prefix, kept) if settings.keep_optimizer else {}
        )
        return metrics, tensors.prefixed(prefix, self._trainer.optimizer_state()) if settings.keep_optimizer else {}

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
