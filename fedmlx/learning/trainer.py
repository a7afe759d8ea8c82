"""The built-in training loop."""

import logging
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import count, islice
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map, tree_map_with_path

from fedmlx.config.tables import Client
from fedmlx.errors import FedmlxError
from fedmlx.learning import data as datasets
from fedmlx.learning import optimizers, schedules, tensors
from fedmlx.learning.tensors import Tensors
from fedmlx.task import Context, Task

log = logging.getLogger(__name__)

# On a CPU, compiling costs seconds and saves a fraction of a millisecond a step. Compiled and plain steps are known to
# give the same bits only on x86, where the compiler fuses no multiply-adds, so only there may a run change over.
_STEPS_BEFORE_COMPILING = 10_000


class Uncompilable(Exception):
    """Tracing failed and left the model unusable. The trainer has stopped compiling: load the model and try again."""


class _Mean:
    """A weighted mean of scalars that may not be ready yet. Adding one costs no operation, and no wait."""

    def __init__(self) -> None:
        self._values: list[mx.array] = []
        self._weights: list[int] = []

    def add(self, value: mx.array, weight: int) -> None:
        if len(self._values) == 256:
            self._values, self._weights = [self.value()], [sum(self._weights)]
            mx.async_eval(self._values)
        self._values.append(value)
        self._weights.append(weight)

    def value(self) -> mx.array:
        weights = mx.array([float(weight) for weight in self._weights])
        return (mx.stack(self._values) * weights).sum() / weights.sum()


class Trainer:
    """One optimizer and one step function, compiled or not, serve every round and every simulated client."""

    def __init__(self, task: Task, model: nn.Module, settings: Client) -> None:
        self.settings = settings
        self._task, self._model = task, model
        # The copy keeps moments from leaking where a task hands out the same optimizer every time.
        self._optimizer = deepcopy(task.optimizer()) if task.optimizer else optimizers.build(settings, 0.0)
        self._optimizer.init(model.trainable_parameters())
        self._fresh = self.optimizer_state()
        self._anchor: Tensors = {}
        self._state = [model.state, self._optimizer.state, mx.random.state, self._anchor]
        self._compiled = mx.compile(self._step, inputs=self._state, outputs=self._state)
        self._compilable = settings.compile is not False
        self._steps_taken = 0

    def optimizer_state(self) -> Tensors:
        return tensors.flatten(self._optimizer.state)

    def train(self, data: Any, context: Context, received: Tensors, kept_optimizer: Tensors) -> dict[str, Any]:
        """Train the model in place. `received` are the weights towards which FedProx pulls."""
        settings, own_rate = self.settings, self._task.optimizer is not None
        tensors.overwrite(self._optimizer.state, self._fresh | kept_optimizer)
        self._anchor.update(received if settings.proximal else {})
        step = self._step_function()
        losses, norms, rows, steps = _Mean(), _Mean(), 0, 0
        loss = mx.array(0.0)
        counts, began = Counter[str](), time.perf_counter()
        rows_in_all = settings.epochs * datasets.size(data) if datasets.columns(data) or isinstance(data, list) else 0
        for group in islice(self._groups(data, context), settings.steps):
            if not own_rate and (not steps or (settings.schedule and settings.steps)):
                done = context.round - 1 + steps / (settings.steps or 1)
                self._optimizer.learning_rate = schedules.rate(settings, done)
            group_rows, carried = sum(len(batch[0]) for batch in group), None
            for batch in group:
                earlier = loss
                loss, carried, norm = step(batch, carried, len(batch[0]) / group_rows, batch is group[-1])
                # The next batch is built while this step runs. No more is queued: macOS kills GPU work that runs long.
                mx.async_eval(self._state, carried, loss, norm)
                mx.eval(earlier)
                losses.add(loss, len(batch[0]))
                if norm is not None:
                    norms.add(norm, 1)
                if self._task.throughput:
                    counts.update(self._task.throughput(*batch))
            rows, steps, seconds = rows + group_rows, steps + 1, time.perf_counter() - began
            rates = {f"{unit}_per_second": total / seconds for unit, total in counts.items()}
            share = steps / settings.steps if settings.steps else min(1.0, rows / rows_in_all) if rows_in_all else None
            context.progress(share, step=steps, loss=loss, **rates)
        if not steps:
            raise FedmlxError("the task's batches gave nothing to train on")
        mx.eval(self._state)
        self._steps_taken += steps
        return {"loss": losses.value()} | ({"grad_norm": norms.value()} if settings.clip_norm else {})

    def _groups(self, data: Any, context: Context) -> Iterator[list[datasets.Batch]]:
        """The batches of each optimizer step, epoch after epoch."""
        settings = self.settings
        for _ in count() if settings.steps else range(settings.epochs):
            batches, empty = datasets.batches(self._task, data, settings.batch_size, context.rng), True
            while group := list(islice(batches, settings.accumulate)):
                empty = False
                yield group
            if empty:
                return

    def _step_function(self) -> Callable[..., Any]:
        if self.settings.compile is True:
            return self._compiled
        warmed_up = platform.machine() == "x86_64" and self._steps_taken >= _STEPS_BEFORE_COMPILING
        pays = mx.default_device().type == mx.gpu or warmed_up
        return self._compiled_if_possible if pays and self._compilable else self._step

    def _compiled_if_possible(self, *arguments: Any) -> Any:
        try:
            return self._compiled(*arguments)
        except Exception as error:  # a loss that reads a value, say; any other error will come up again uncompiled
            log.info("training without mx.compile, which this task does not allow: %s", error)
            self._compilable = False
            raise Uncompilable from error

    def _step(self, batch: datasets.Batch, carried: Any, share: float, last: bool) -> tuple[Any, Any, Any]:
        """Add a batch's gradient to those `carried`, and after the `last` one, apply them."""
        settings, model = self.settings, self._model
        masters = model.trainable_parameters()
        loss, gradients = mx.value_and_grad(self._loss)(masters, batch)
        model.update(masters)
        if share != 1:
            gradients = tree_map(lambda g: share * g, gradients)
        if carried is not None:
            gradients = tree_map(mx.add, gradients, carried)
        if not last:
            return loss, gradients, None
        if settings.proximal:
            gradients = tree_map_with_path(self._pulled_back, gradients, masters)
        norm = None
        if settings.clip_norm:
            gradients, norm = optim.clip_grad_norm(gradients, settings.clip_norm)
        stepped = self._optimizer.apply_gradients(gradients, masters)
        model.update(tree_map(lambda new, old: new.astype(old.dtype), stepped, masters))
        return loss, None, norm

    def _loss(self, parameters: Any, batch: datasets.Batch) -> mx.array:
        assert self._task.loss is not None
        if self.settings.mixed_precision:
            parameters, batch = tree_map(_halved, (parameters, batch))
        self._model.update(parameters)
        loss = self._task.loss(self._model, *batch)
        if not isinstance(loss, mx.array) or loss.ndim:
            raise FedmlxError('the task\'s loss must return one number as an mx.array; pass reduction="mean"')
        return loss.astype(mx.float32)

    def _pulled_back(self, name: str, gradient: mx.array, weight: mx.array) -> mx.array:
        """FedProx adds μ/2 ‖w - w₀‖² to the loss."""
        return gradient + self.settings.proximal * (weight - self._anchor[name]) if name in self._anchor else gradient


def _halved(value: Any) -> Any:
    """bfloat16 has float32's range, so gradients need no loss scaling."""
    return value.astype(mx.bfloat16) if isinstance(value, mx.array) and tensors.floating(value) else value
