"""The coordinator's model: where it starts, how a round moves it, and how good it is."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from fedmlx.config import Config
from fedmlx.config.checks import ROBUST_RULES
from fedmlx.errors import FedmlxError, listing
from fedmlx.layout import SHARED, Layout, mismatches
from fedmlx.learning import datasets, differences, evaluation, optimizers, roles, schedules, tensors
from fedmlx.learning.runtime import hardware
from fedmlx.learning.server import initial_weights, robust
from fedmlx.learning.server.fold import Arrays, Bearing, Cohort, Rule, RuleContext, Update
from fedmlx.learning.tensors import Tensors
from fedmlx.privacy import noise
from fedmlx.task import Task

log = logging.getLogger(__name__)

BASE_LIMIT = 64 * 2**20  # bytes of fixed and personal tensors that are stored, and that clients can fetch
_MASTER, _RULE = "master/", "rule/"


class Diverged(FedmlxError):
    """The round would leave the model with NaN or infinity. `by_updates` if plain averaging is all that did it."""

    def __init__(self, message: str, by_updates: bool = False) -> None:
        super().__init__(message)
        self.by_updates = by_updates


@dataclass(frozen=True)
class Checkpoint:
    """All that one round hands to the next, so that a resumed run is the same as one that never stopped."""

    weights: Tensors  # as published: in the model's dtypes, with prepared tensors and the rule's shared arrays
    training: Tensors  # float32 masters of what is published with fewer bits, optimizer state, rule state
    difference: Tensors | None = None  # leads from the last weights to these. It is not stored.


class GlobalModel:
    def __init__(self, task: Task, config: Config) -> None:
        self.task, self.config = task, config
        self._model = roles.build(task, config.seed)
        self._frozen = roles.frozen_statistics(task, self._model, config.model.personal)
        self._describe()
        self._test_data: object = None
        self.warm: list[str] = []  # the tensors that model.weights changed, which `prepare` must not overwrite

    def _describe(self) -> None:
        self.layout = roles.describe(self.task, self._model, self.config.model.personal)
        parameters = tensors.flatten(self._model.parameters())
        self._base = {name: parameters[name] for name in self.layout.named("fixed", "personal")}

    def begin(self) -> tuple[Checkpoint, bytes]:
        """The first checkpoint of a new run, and its base: the smallest tensors among those that never travel."""
        built = tensors.flatten(self._model.parameters()) if self.task.prepare and self.config.model.weights else {}
        initial_weights.apply(self._model, self.config.model)
        self._describe()
        parameters = tensors.flatten(self._model.parameters())
        self.warm = [name for name, value in built.items() if not mx.array_equal(value, parameters[name])]
        base, room = {}, BASE_LIMIT
        for name in sorted(self._base, key=lambda name: self._base[name].nbytes):
            if (room := room - self._base[name].nbytes) >= 0:
                base[name] = self._base[name]
        weights = {name: parameters[name] for name in self.layout.named("trained", "averaged")}
        if broken := _not_finite(weights):
            raise FedmlxError(f"the starting weights hold NaN or infinity, in {listing(broken)}")
        return Checkpoint(weights, {}), tensors.to_bytes(base)

    def resume(self, layout: Layout, base: Path) -> None:
        """Become the model of a stored run."""
        remedy = "Put the task back as it was, or start a new run with another --state"
        if wrong := self.layout.differences(layout, "in the stored run"):
            raise FedmlxError(f"the model has changed: {listing(wrong, separator='; ')}. {remedy}")
        stored = tensors.load(base)

        def changed() -> list[str]:
            large = (name for name in layout.named("fixed") if name not in stored)
            return [name for name in large if self.layout.tensors[name].digest != layout.tensors[name].digest]

        if changed():
            self.begin()  # they may have come from model.weights
        if changed():
            raise FedmlxError(f"frozen tensors have changed since the run began: {listing(changed())}. {remedy}")
        self.layout, self._base = replace(layout, schema=self.layout.schema), self._base | stored

    def holding(self, weights: Tensors) -> nn.Module:
        """The whole model with these published weights, in eval mode."""
        own = tensors.without(SHARED, weights)
        tensors.assign(self._model, self._base | own)
        self._model.eval()
        mx.eval(self._model.state)
        return self._model

    def load_test_data(self) -> None:
        self._test_data = datasets.load(self.task, self.config.evaluation.data)
        mx.eval(self._test_data)  # so that it outlasts this thread, should an evaluation hang
        if datasets.columns(self._test_data) and not datasets.size(self._test_data):
            raise FedmlxError("evaluation.data has no rows; give it some, or leave it out")

    def evaluate(self, weights: Tensors) -> dict[str, float]:
        """After `load_test_data`."""
        settings, client = self.config.evaluation, self.config.client
        with hardware.using("cpu" if client.device == "cpu" else "auto", client.threads):
            mx.random.seed(self.config.seed)
            batch_size = settings.batch_size or client.batch_size
            return evaluation.evaluate(self.task, self.holding(weights), self._test_data, batch_size)

    def prepare(self, before: Checkpoint, statistics: Sequence[Path]) -> Checkpoint:
        """Let the task store the clients' summed statistics. Whatever it changes is published with every version."""
        assert self.task.prepare is not None
        totals: dict[str, np.ndarray] = {}
        for path in statistics:
            totals = {name: value + totals.get(name, 0) for name, value in safetensors.numpy.load_file(path).items()}
        model = self.holding(before.weights)
        old = tensors.flatten(model.parameters())
        with np.errstate(all="ignore"):
            returned: object = self.task.prepare(model, totals)
        new = tensors.flatten(model.parameters())
        shapes = [{name: list(value.shape) for name, value in side.items()} for side in (new, old)]
        if wrong := mismatches(shapes[0], shapes[1], "in the model as built"):
            raise FedmlxError(f"the task's prepare must store mx.arrays of the model's own shapes: {listing(wrong)}")
        new = {name: tensors.as_array(value).astype(old[name].dtype) for name, value in new.items()}
        changed = {name: value for name, value in new.items() if not mx.array_equal(value, old[name])}
        if not changed and returned is not None and returned is not model:
            log.warning("the task's prepare changed no tensor, and what it returns is ignored; assign to the model")
        if kept := [name for name in self.warm if name in changed]:
            log.warning(
                "model.weights holds %s, and the other weights were trained with that, so what prepare gives is not "
                "used there. To use it, leave that out of the file",
                listing(kept),
            )
        changed = {name: value for name, value in changed.items() if name not in kept}
        if changed and self.config.model.weights:
            log.warning("prepare sets %s, so the model no longer computes what model.weights did", listing(changed))
        if broken := _not_finite(changed):
            raise Diverged(f"the task's prepare would leave NaN or infinity in {listing(broken)}")
        return _evaluated(Checkpoint(before.weights | changed, before.training))

    def step(
        self, before: Checkpoint, updates: Sequence[Update], number: int, clients: int, noise_multiplier: float = 0.0
    ) -> tuple[Checkpoint, dict[str, float], list[Bearing]]:
        """One round's move: the new checkpoint, and what the step measured. To save memory, it uses `before` up."""
        context = RuleContext(
            round=number,
            clients=clients,
            names=self.layout.named("trained"),
            state={name: np.array(value) for name, value in tensors.under(_RULE, before.training).items()},
            shared={name: np.array(value) for name, value in tensors.under(SHARED, before.weights).items()},
        )
        weights = tensors.without(SHARED, before.weights)
        tensors.assign(self._model, weights)  # so that it keeps no older ones alive
        origins = {name: np.array(weights[name].astype(mx.float32)) for name in self.layout.named("averaged")}
        changes, bearings = self._aggregate(updates, origins, context, noise_multiplier)
        with hardware.using("cpu", self.config.client.threads):  # the same bits on a Mac with or without a busy GPU
            for name, origin in origins.items():
                change = changes.pop(name)
                value = origin if name in self._frozen else origin + change
                value = np.maximum(value, 0) if name.endswith("running_var") else value  # after noise, or an attack
                weights[name] = mx.array(value).astype(weights[name].dtype)
            masters, training, metrics = self._optimized(before, changes, number)
            weights |= tensors.prefixed(SHARED, context.shared)
            setting, difference = self.config.server.compression, None
            if setting == "none":
                published = {name: value.astype(weights[name].dtype) for name, value in masters.items()}
            else:
                published, parts = differences.towards(setting, weights, masters)
                difference = {name: value for name, value in weights.items() if name not in masters} | parts
            lossy = (name for name in masters if difference or weights[name].dtype != mx.float32)
            training |= {_MASTER + name: masters[name] for name in lossy} | tensors.prefixed(_RULE, context.state)
            after = _evaluated(Checkpoint(weights | published, training, difference))
            if broken := _not_finite(after.weights):
                raise self._diverged(broken)
            return after, metrics, bearings

    def _diverged(self, broken: Collection[str]) -> Diverged:
        settings, harm = self.config.server, f"would leave NaN or infinity in {listing(broken)}"
        if any(name.startswith(SHARED) for name in broken):
            return Diverged(f"the aggregation rule {harm}")
        plain = settings.optimizer == "sgd" and settings.learning_rate <= 1 and not any(settings.options.values())
        if not plain and set(broken) <= set(self.layout.named("trained")):
            return Diverged(
                f"the server's step {harm}; lower server.learning_rate, which is {settings.learning_rate:g}"
            )
        if callable(self.config.aggregation.rule):
            return Diverged(f"the aggregation rule {harm}")
        return Diverged(f"the round {harm}", by_updates=True)

    def stride(self, before: Path, after: Tensors) -> tuple[float, float]:
        """How far the trained tensors have moved from those in a file, and the norm of those."""
        old, squares = tensors.load(before), np.zeros(2)
        for name in self.layout.named("trained"):
            a, b = (np.asarray(side[name].astype(mx.float32), np.float64) for side in (old, after))
            squares += np.square(b - a).sum(), np.square(a).sum()
        return math.sqrt(squares[0]), math.sqrt(squares[1])

    def _aggregate(
        self, updates: Sequence[Update], origins: Arrays, context: RuleContext, noise_multiplier: float
    ) -> tuple[Arrays, list[Bearing]]:
        settings, privacy = self.config.aggregation, self.config.privacy
        shapes = {name: self.layout.tensors[name].shape for name in self.layout.named("trained", "averaged")}
        cohort, counts = Cohort(updates, shapes, origins), [update.examples for update in updates]
        central = privacy if privacy and privacy.noise == "coordinator" else None
        if bound := (central or settings).clip_norm:
            cohort.clip(bound)
        if settings.rule in ROBUST_RULES:
            reduce = robust.rule(settings.rule, cohort, settings.tolerance)
        else:
            reduce = cohort.mean(counts, privacy.denominator if privacy else sum(counts))
        settled = self._by_own_rule(settings.rule, updates, context) if callable(settings.rule) else {}
        changes, bearings = cohort.fold(reduce, settled)
        if central:
            for change in changes.values():
                noise.add(change, noise_multiplier * central.clip_norm / central.denominator)
        return changes, bearings

    def _by_own_rule(self, rule: Rule, updates: Sequence[Update], context: RuleContext) -> Arrays:
        result = rule(updates, context)
        if not hasattr(result, "items"):
            raise FedmlxError("the aggregation rule must return a dict with a change for each of context.names")
        arrays = {name: tensors.as_array(c, f"the aggregation rule's result[{name!r}]") for name, c in result.items()}
        changes = {name: np.array(change.astype(mx.float32), order="C") for name, change in arrays.items()}
        needed = {name: list(self.layout.tensors[name].shape) for name in context.names}
        if wrong := mismatches(needed, {name: list(c.shape) for name, c in changes.items()}, "in the rule's result"):
            raise FedmlxError(f"the aggregation rule's result does not fit the model: {listing(wrong, separator='; ')}")
        if broken := [name for name, change in changes.items() if not np.isfinite(change).all()]:
            raise Diverged(f"the aggregation rule would leave NaN or infinity in {listing(broken)}")
        return changes

    def _optimized(self, before: Checkpoint, changes: Arrays, number: int) -> tuple[Tensors, Tensors, dict[str, float]]:
        """It empties `changes`, and works a tensor at a time, so that no copy of the whole model is needed twice."""
        gradients = {name: -mx.array(changes.pop(name)) for name in self.layout.named("trained")}
        settings = schedules.spanning(self.config.server, self.config.rounds.total)
        metrics = {}
        if settings.clip_norm:
            gradients, norm = optim.clip_grad_norm(gradients, settings.clip_norm)
            metrics["server_grad_norm"] = float(norm)
        masters = {
            name: before.training.get(_MASTER + name, before.weights[name]).astype(mx.float32) for name in gradients
        }
        optimizer, prefix = optimizers.build(settings, 0.0), f"optimizer/{settings.optimizer}/"
        # Nested, since the state's top level has keys of its own that a tensor's name could clash with.
        optimizer.init({"tensors": masters})
        tensors.overwrite(optimizer.state, tensors.under(prefix, before.training))
        optimizer.learning_rate = schedules.rate(settings, number - 1)
        stepped = optimizer.apply_gradients({"tensors": gradients}, {"tensors": masters})["tensors"]
        del gradients, masters
        before.training.clear()
        for name, value in stepped.items():
            mx.eval(value, optimizer.state["tensors"][name])
        return stepped, tensors.prefixed(prefix, tensors.flatten(optimizer.state)), metrics


def _not_finite(weights: Tensors) -> list[str]:
    """By NumPy, which is twenty times faster at it than MLX is on a CPU."""
    floats = {name: value.astype(mx.float32) for name, value in weights.items() if tensors.floating(value)}
    mx.eval(floats)
    return [name for name, value in floats.items() if not np.isfinite(np.asarray(value)).all()]


def _evaluated(checkpoint: Checkpoint) -> Checkpoint:
    mx.eval(checkpoint.weights, checkpoint.training)
    return checkpoint
