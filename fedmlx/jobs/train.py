"""A round: clients train from the assigned version and send their change, and the coordinator steps by the mean."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import msgspec
import numpy as np

from fedmlx.causes import Cause
from fedmlx.config import Config
from fedmlx.errors import FedmlxError, listing
from fedmlx.jobs.kind import JobKind
from fedmlx.layout import EXTRAS, SHARED, Layout, Shape, mismatches
from fedmlx.learning import schedules, tensors
from fedmlx.learning.compression import codec, compress
from fedmlx.learning.local.learner import PERSONAL, Alteration, Learner, LocalResult, Work
from fedmlx.learning.pooling import pooled
from fedmlx.learning.server import screening, step
from fedmlx.learning.server.contribution import Contribution
from fedmlx.learning.server.step import Combined, Round
from fedmlx.learning.server.tensor_file import TensorFile
from fedmlx.learning.tensors import Tensors
from fedmlx.task import Context

_STATE, _RESIDUAL = "state/", "residual/"
# Far beyond any real change, and small enough that an optimizer can square it in float32.
_LARGEST = 1e15
_LARGEST_FLOAT16 = 65504.0
_LARGEST_CODE = 128


class Train(JobKind):
    when, validates = "rounds", True

    def perform(self, learner: Learner, work: Work, examples: int | float) -> LocalResult:
        return learner.attempt(work, partial(_validate_and_train, learner, work, examples))

    def size_limit(self, layout: Layout, compression: str) -> int:
        """Its numbers, and a generous header."""
        return 1024 + sum(
            int(dtype[1:]) // 8 * math.prod(part) + 128 + 6 * len(name) + 24 * len(part)
            for name, (own, shape) in screening.codecs(layout, compression).items()
            for part, dtype in own.parts(shape).values()
        )

    def check(self, contribution: Contribution, file: TensorFile, layout: Layout) -> Cause | None:
        expected: dict[str, Shape] = {}
        allowed = {}
        for name, (own, shape) in screening.codecs(layout, contribution.compression).items():
            half = name in layout.tensors and layout.tensors[name].dtype == "float16"
            bound = _LARGEST_FLOAT16 if half else _LARGEST
            bounds = {":places": math.prod(shape) - 1, ":scales": bound / _LARGEST_CODE, ":codes": None}
            for suffix, (part, dtype) in own.parts(shape).items():
                expected[name + suffix], allowed[name + suffix] = part, (dtype, bounds.get(suffix, bound))
        if file.shapes != expected:
            ours, theirs = ({name: list(shape) for name, shape in side.items()} for side in (expected, file.shapes))
            wrong = listing(mismatches(ours, theirs, "in the update"), 3, "; ")
            return Cause("wrong_shapes", f"its tensors do not fit the model: {wrong}")
        return screening.first_fault(
            file, allowed, Cause("diverged", "if training diverged, lower client.learning_rate")
        )

    def user_code(self, config: Config) -> str | None:
        return "the aggregation rule" if callable(config.aggregation.rule) else None

    def combine(self, round: Round) -> Combined:
        combined = step.take(round)
        reports = zip(round.counts(), (c.metrics for c in round.contributions), strict=True)
        trained = {"train_loss": None} if round.model.config.privacy else pooled(reports, "train_")
        return combined._replace(metrics={**trained, **combined.metrics})


KIND = Train()


def _validate_and_train(
    learner: Learner, work: Work, examples: int | float, received: Tensors, kept: Tensors
) -> LocalResult:
    validated, layout = learner.validate(work, examples), learner.layout
    table: dict[str, Any] = msgspec.to_builtins(work.settings)
    options = table.pop("options")  # which users write beside the table's own keys
    context = Context(
        round=work.round,
        name=work.name,
        rng=np.random.default_rng(work.seed),
        settings=table | {**options, "learning_rate": schedules.rate(work.settings, work.round - 1)},
        progress=work.progress,
        state=tensors.under(_STATE, kept),
        shared=tensors.under(SHARED, received),
    )
    metrics, moments = learner.train(work, context, received, kept)
    now = tensors.flatten(learner.model.parameters())
    personal = {name: now[name].astype(learner.base[name].dtype) for name in layout.named("personal")}
    state = tensors.prefixed(PERSONAL, personal) | tensors.prefixed(_STATE, context.state) | moments
    update = _update(layout, received, now, context)
    if work.alter:
        update = _altered(layout, update, received, work.alter)
    if work.settings.compression != "none":
        # An altered update has no error feedback, which would smuggle earlier changes past its noise.
        owed = {} if work.alter else tensors.under(_RESIDUAL, kept)
        update, residuals = _compressed(layout, update, work.settings.compression, owed)
        state |= {} if work.alter else tensors.prefixed(_RESIDUAL, residuals)
    sent = tensors.to_bytes(update)
    return replace(validated, metrics=metrics, update=sent, state=tensors.to_bytes(state) if state or kept else None)


def _update(layout: Layout, received: Tensors, now: Tensors, context: Context) -> Tensors:
    names = layout.named("trained", "averaged")
    if wrong := [name for name in names if name not in now or now[name].shape != received[name].shape]:
        raise FedmlxError(f"training removed or reshaped {listing(wrong)}")
    update = {name: now[name] for name in names} | tensors.prefixed(EXTRAS, context.extras)
    update = {name: value.astype(mx.float32) for name, value in update.items()}
    return update | {name: update[name] - received[name] for name in layout.named("trained")}


def _altered(layout: Layout, update: Tensors, received: Tensors, alter: Alteration) -> Tensors:
    origins = {name: received[name].astype(mx.float32) for name in layout.named("averaged")}
    changes = alter({name: np.asarray(value - origins.get(name, 0)) for name, value in update.items()})
    return {name: mx.array(change) + origins.get(name, 0) for name, change in changes.items()}


def _compressed(layout: Layout, update: Tensors, setting: str, owed: Tensors) -> tuple[Tensors, Tensors]:
    """Error feedback: what the code loses is kept with the client's state, and added to its next change."""
    code, coded, lost = codec(setting), dict(update), Tensors()
    for name in layout.named("trained"):  # one at a time, so that the same memory serves each
        change = np.asarray(coded.pop(name)) + (np.asarray(owed.pop(name)) if name in owed else np.float32(0))
        parts, seen = compress(code, name, np.asarray(change))
        coded |= tensors.prefixed("", parts)
        with np.errstate(invalid="ignore"):
            lost[name] = mx.array(np.subtract(change, seen, out=seen))
    return coded, lost
