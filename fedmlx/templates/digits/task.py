"""Handwritten digits, 8 by 8 pixels. Put your own model and loss here."""

import mlx.nn as nn

from fedmlx import Task


def model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def loss(model, x, y):
    return nn.losses.cross_entropy(model(x), y, reduction="mean")


def metrics(model, x, y):
    return {"accuracy": (model(x).argmax(axis=1) == y).mean()}


task = Task(model=model, loss=loss, metrics=metrics)
