"""Fine-tuning a language model with LoRA or DoRA, as an ordinary task. docs/language-models.md is its manual."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from fedmlx.errors import needs_extra
from fedmlx.lm.options import parse
from fedmlx.task import Task

__all__ = ["task"]


def task(options: Mapping[str, Any]) -> Task:
    """The task that an `[options]` table describes. Name it as `fedmlx.lm:task`."""
    settings = parse(options)
    if find_spec("mlx_lm") is None:
        raise needs_extra("a language model", "lm")
    from fedmlx.lm import adapters, base_model, examples, objective

    base = base_model.load(settings)
    return Task(
        model=partial(adapters.Adapted, base, settings),
        loss=objective.loss,
        evaluate=partial(objective.evaluate, tokens_at_once=settings.max_seq_length),
        load=partial(examples.load, tokenizer=base.tokenizer, options=settings),
        weight=examples.count_tokens if settings.weight == "tokens" else len,
        batches=objective.batches,
        throughput=objective.throughput,
        loss_count=objective.loss_count,
        holdout=examples.holdout,
        fingerprint=lambda model: base.fingerprint,
        export=partial(adapters.export, options=settings),
    )
