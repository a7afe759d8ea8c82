"""Who will be readmitted, from the CSV files of three made-up clinics. Put your own columns here."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from fedmlx import Schema, Task

schema = Schema(
    features=["age", "blood_pressure", "glucose", "platelets", "smoker"],
    label="readmitted",
    classes=[0, 1],  # or, say, ["no", "yes"]; the model gives the log-odds of the second
)


class Model(nn.Module):
    """It takes raw columns, so an exported model carries its own standardisation."""

    def __init__(self):
        super().__init__()
        count = len(schema.features)
        self.mean, self.scale = mx.zeros(count), mx.ones(count)
        self.freeze(keys=["mean", "scale"])  # set by `prepare`, and never trained
        self.network = nn.Sequential(nn.Linear(count, 16), nn.ReLU(), nn.Linear(16, 1))

    def __call__(self, x):
        return self.network((x - self.mean) / self.scale).squeeze(-1)


def statistics(data):
    """On each client, before round 1. The coordinator adds up each array over the clients."""
    x = np.array(data[0], np.float64)  # in float32, E[x²] - E[x]² would lose a small variance beside a large mean
    return {"rows": len(x), "sum": x.sum(axis=0), "squares": (x**2).sum(axis=0)}


def prepare(model, totals):
    """On the coordinator. Every client is sent what this stores in the model."""
    mean = totals["sum"] / totals["rows"]
    variance = totals["squares"] / totals["rows"] - mean**2
    varies = variance > 1e-12 * mean**2  # any less is rounding, in a constant column
    model.mean = mx.array(mean)
    model.scale = mx.array(np.sqrt(np.where(varies, variance, 1)))


def loss(model, x, y):
    return nn.losses.binary_cross_entropy(model(x), y, reduction="mean")


def evaluate(model, data):
    """AUC, the chance that a positive row outscores a negative one, needs all the rows at once. A tie counts half."""
    scores, y = np.array(model(data[0])), np.array(data[1])
    positives, negatives = scores[y == 1], np.sort(scores[y == 0])
    if not len(positives) or not len(negatives):
        return {}  # a small site may hold out only one class, and then has no AUC
    below, not_above = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    return {"auc": (below + not_above).mean() / 2 / len(negatives)}


task = Task(model=Model, loss=loss, schema=schema, evaluate=evaluate, statistics=statistics, prepare=prepare)
