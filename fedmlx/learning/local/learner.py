"""A client's model: matched against the coordinator's, then taken through one assignment after another."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from fedmlx.config.tables import Client
from fedmlx.errors import FedmlxError, listing
from fedmlx.files import Buffer
from fedmlx.layout import SHARED, Job, Layout
from fedmlx.learning import datasets, evaluation, tensor_roles, tensors
from fedmlx.learning.local import label_checks, label_hooks
from fedmlx.learning.local.changes import Alteration
from fedmlx.learning.local.side_effects import Snapshot
from fedmlx.learning.local.trainer import StartAgain, Trainer
from fedmlx.learning.tensors import Tensors
from fedmlx.task import Context, Task

log = logging.getLogger(__name__)

PERSONAL = "personal/"  # in a client's state


@dataclass(frozen=True, kw_only=True)
class Work:
    """An assignment, with all that a client needs to do it."""

    job: Job
    round: int
    name: str
    seed: int
    settings: Client
    weights: Path | bytes | Tensors
    state: bytes | None  # what this client kept from its last accepted update
    data: Any  # to train on, as the task loads it. `datasets.batches` cuts it up.
    validation: Any  # the held-out data, or None
    progress: Callable[..., None]  # to call often, since it raises once the work is no longer needed
    alter: Alteration | None = None


@dataclass(frozen=True, kw_only=True)
class LocalResult:
    examples: int | float
    metrics: dict[str, float] = field(default_factory=dict)
    validation_examples: int | float = 0
    validation: dict[str, float] = field(default_factory=dict)
    update: Buffer | None = None  # tensors for the coordinator, in safetensors form
    state: bytes | None = None  # for the client to keep, if the update is accepted


class Learner:
    """Nothing carries over between assignments but through `Work.state`, so simulated clients can share one."""

    def __init__(self, task: Task, seed: int, personal: Sequence[str]) -> None:
        self.task = task
        self.model = tensor_roles.build(task, seed)
        self.layout = tensor_roles.describe(task, self.model, personal)
        parameters = tensors.flatten(self.model.parameters())
        self.base = {name: parameters[name] for name in self.layout.named("fixed", "personal")}
        self._trainer: Trainer | None = None
        self._resting = tensor_roles.resting(task, self.model, personal).values()
        self._trainings = 0
        self._warned: set[str] = set()
        for surprise in tensor_roles.surprises(self.model):
            log.warning("%s", surprise)

    def compare(self, theirs: Layout, fetchable: Sequence[str]) -> list[str]:
        """The tensors to fetch so that this model is the coordinator's. Raises if fetching cannot do it."""
        if wrong := self.layout.differences(theirs, "at the coordinator"):
            raise FedmlxError(
                f"this client's model is not the coordinator's: {listing(wrong, separator='; ')}. "
                "Use the same task on both"
            )
        differing = {name for name in self.base if self.layout.tensors[name].digest != theirs.tensors[name].digest}
        if too_large := sorted(differing.intersection(theirs.named("fixed")).difference(fetchable)):
            raise FedmlxError(
                f"frozen tensors differ from the coordinator's, and are too large to fetch: {listing(too_large)}. "
                "Have the task load the same ones on every machine"
            )
        return sorted(differing.intersection(fetchable))

    def adopt(self, base: Path | bytes, theirs: Layout) -> None:
        self.base |= tensors.load(base)
        self.layout = theirs

    def restore(self, weights: Path | bytes | Tensors, state: bytes | None) -> tuple[Tensors, Tensors]:
        """Make the model a published version with this client's own layers. Returns the content of both files."""
        received = (
            {name: copy(weights[name]) for name in weights} if isinstance(weights, dict) else tensors.load(weights)
        )
        kept = tensors.load(state) if state else {}
        own = tensors.without(SHARED, received)
        tensors.assign(self.model, self.base | own | tensors.under(PERSONAL, kept))
        return received, kept

    def attempt(self, work: Work, use: Callable[[Tensors, Tensors], LocalResult]) -> LocalResult:
        """Seed, `restore`, and `use` both files' content. It starts over if the task's code must be run differently."""

        def once() -> LocalResult:
            mx.random.seed(work.seed)
            return use(*self.restore(work.weights, work.state))

        while True:
            with suppress(StartAgain):
                return label_checks.in_sight(once)

    def validate(self, work: Work, examples: int | float) -> LocalResult:
        """Measure the model on the client's held-out data, if it has any."""
        if work.validation is None:
            return LocalResult(examples=examples)
        count, whose = datasets.weight(self.task, work.validation), f"client {work.name}'s held-out data"
        batch_size = work.settings.batch_size
        metrics = evaluation.evaluate(self.task, self.model, work.validation, batch_size, work.progress, whose)
        return LocalResult(examples=examples, validation_examples=count, validation=metrics)

    def train(self, work: Work, context: Context, received: Tensors, kept: Tensors) -> tuple[dict[str, float], Tensors]:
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
                anchor = {name: received[name] for name in self.layout.named("trained")}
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
        now, carried = tensors.flatten(self.model), set(self.layout.named("trained", "averaged", "personal"))
        moved = [
            name
            for name, value in arrays.items()
            if name not in carried and name in now and not mx.array_equal(value, now[name], equal_nan=True)
        ]
        self._warn(
            [name for name in moved if name in self.layout.tensors],
            "training changes %s, which was frozen when the model was built, and so starts again every round. "
            "Name it in the task's personal to keep it on each client or, if it is floating-point, in its averaged",
        )
        self._warn(
            [name for name in moved if name not in self.layout.tensors] + self._attributes().changes(attributes),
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
