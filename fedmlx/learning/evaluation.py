"""Measuring a model on data, and pooling what several clients measured."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mlx.nn as nn
import numpy as np

from fedmlx.errors import FedmlxError
from fedmlx.learning import data as datasets
from fedmlx.task import Task


def numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise FedmlxError(f"the task gives its metrics as a {type(metrics).__name__}; they must be a dict of numbers")
    result = {}
    for name, value in (metrics or {}).items():
        try:
            result[str(name)] = float(value)
        except (TypeError, ValueError):
            raise FedmlxError(f"the task's metric {name!r} is not a single number; return its mean") from None
    return result


def evaluate(
    task: Task, model: nn.Module, data: Any, batch_size: int, progress: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """The loss and the batch metrics over all of `data`, and what the task's own `evaluate` gives."""
    model.eval()
    own = numbers(task.evaluate(model, data)) if task.evaluate else {}
    batchable = task.batches or datasets.columns(data)
    if not batchable or (task.evaluate and (task.train or "loss" in own) and not task.metrics):
        return own
    totals: defaultdict[str, float] = defaultdict(float)
    rows = 0
    for batch in datasets.batches(task, data, batch_size, np.random.default_rng(0)):
        progress()
        means = numbers({"loss": task.loss(model, *batch)} if task.loss else None)
        for name, mean in (means | numbers(task.metrics(model, *batch) if task.metrics else None)).items():
            totals[name] += mean * len(batch[0])
        rows += len(batch[0])
    return {name: total / rows for name, total in totals.items()} | own


def pooled(reports: Iterable[tuple[float, Mapping[str, float]]], prefix: str, spread: bool = False) -> dict[str, float]:
    """Each metric's weighted mean over the clients that gave a number, and with `spread` its deviation."""
    samples = defaultdict(list)
    for weight, metrics in reports:
        for name, value in metrics.items():
            if weight > 0 and math.isfinite(value):
                samples[name].append((weight, value))
    result = {}
    for name, pairs in samples.items():
        total = sum(weight for weight, _ in pairs)
        mean = result[prefix + name] = sum(weight / total * value for weight, value in pairs)
        if spread:
            variance = sum(weight / total * (value - mean) * (value - mean) for weight, value in pairs)
            result[f"{prefix}{name}_std"] = math.sqrt(variance)
    return result
