"""A linear model whose federated rounds were worked out without MLX, and a NumPy version for other settings."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from fedmlx import Task

GOLDEN = json.loads(Path(__file__).with_name("linear.json").read_text())
START = np.array(GOLDEN["start"])
SHARDS = {name: (np.array(data["x"]), np.array(data["y"])) for name, data in GOLDEN["clients"].items()}
ADAM, FEDAVG = GOLDEN["runs"][0], GOLDEN["runs"][2]


def model():
    linear = nn.Linear(3, 1)
    linear.weight, linear.bias = mx.array([GOLDEN["start"][:3]]), mx.array(GOLDEN["start"][3:])
    return linear


def loss(model, x, y):
    return nn.losses.mse_loss(model(x), y)


task = Task(model, loss)


def config(total=5, server=FEDAVG["server"], client=(), rounds=(), **tables):
    """The golden runs' settings, with changes."""
    return {
        "server": server,
        "client": GOLDEN["client"] | dict(client),
        "rounds": {"total": total, **dict(rounds)},
        **tables,
    }


def vector(parameters):
    return np.concatenate([np.ravel(parameters["weight"]), np.ravel(parameters["bias"])])


def gradient(w, x, y):
    inputs = np.hstack([x, np.ones((len(x), 1))])
    return 2 * inputs.T @ (inputs @ w - y[:, 0]) / len(x)


def change(w, name):
    """What a client's two full-batch steps do to the weights `w`."""
    own = w
    for _ in range(2):
        own = own - 0.05 * gradient(own, *SHARDS[name])
    return own - w


def replay(history):
    """The weights to which plain averaging of the recorded cohorts leads, staleness included."""
    versions = [START]
    for row in history:
        parts = [
            client["examples"]
            / np.sqrt(1 + client["staleness"])
            * change(versions[-1 - client["staleness"]], client["name"])
            for client in row["clients"]
        ]
        versions.append(versions[-1] + sum(parts) / sum(client["examples"] for client in row["clients"]))
    return versions[-1]


def largest(change):
    """What `topk:0.3` keeps of each tensor: the largest of the three weights, and the bias."""
    return change * np.append(np.arange(3) == np.abs(change[:3]).argmax(), True)
