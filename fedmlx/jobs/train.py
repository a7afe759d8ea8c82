"""A round: clients train from the assigned version and send their change, and the coordinator steps by the mean."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from fedmlx.causes import Cause
from fedmlx.config import Config
from fedmlx.jobs.kind import JobKind
from fedmlx.layout import SHARED, Layout
from fedmlx.learning import schedules, tensors
from fedmlx.learning.local import changes
from fedmlx.learning.local.learner import PERSONAL, Learner, LocalResult, Work
from fedmlx.learning.pooling import pooled
from fedmlx.learning.server import screening, step
from fedmlx.learning.server.contribution import Contribution
from fedmlx.learning.server.step import Combined, Round
from fedmlx.learning.server.tensor_file import TensorFile
from fedmlx.learning.tensors import Tensors
from fedmlx.task import Context

_STATE, _RESIDUAL = "state/", "residual/"


class Train(JobKind):
    when, validates = "rounds", True

    def perform(self, learner: Learner, work: Work, examples: int | float) -> LocalResult:
        return learner.attempt(work, partial(_validate_and_train, learner, work, examples))

    def size_limit(self, layout: Layout, compression: str) -> int:
        return screening.largest_update(layout, compression)

    def check(self, contribution: Contribution, file: TensorFile, layout: Layout) -> Cause | None:
        return screening.fault_of_update(file, layout, contribution.compression)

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
    sent, lost = changes.outgoing(
        layout,
        received,
        now,
        context.extras,
        alter=work.alter,
        compression=work.settings.compression,
        owed=tensors.under(_RESIDUAL, kept),
    )
    state |= tensors.prefixed(_RESIDUAL, lost)
    return replace(validated, metrics=metrics, update=sent, state=tensors.to_bytes(state) if state or kept else None)
