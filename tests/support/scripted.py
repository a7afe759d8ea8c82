"""A task whose clients send whatever change they are given as their data."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from fedmlx import Task, simulate


def task(size, **fields):
    """Its one vector lies in two tensors, the first with a single number, and starts at zero."""

    def model():
        made = nn.Module()
        made.head, made.tail = mx.zeros(1), mx.zeros(size - 1)
        return made

    def train(model, data, context):
        change = mx.array(np.asarray(data["change"], np.float32))
        model.head, model.tail = model.head + change[:1], model.tail + change[1:]
        context.progress(loss=0.5)
        return {"loss": 0.5}

    return Task(model, train=train, weight=lambda data: data["examples"], **fields)


def shard(change, examples=1):
    return {"change": np.asarray(change).tolist(), "examples": examples}


def vector(parameters):
    return np.concatenate([np.array(parameters["head"]), np.array(parameters["tail"])]).astype(np.float64)


def config(count, total=1, rounds=(), **tables):
    """Plain averaging, so that the model after one round is the aggregate."""
    return {"server": {"optimizer": "sgd"}, "rounds": {"total": total, "min_clients": count, **dict(rounds)}, **tables}


async def run(changes, total=1, examples=None, state=None, **tables):
    shards = {f"c{n:02}": shard(change, examples[n] if examples else 1) for n, change in enumerate(changes)}
    return await simulate(task(len(changes[0])), shards, config(len(changes), total, **tables), state=state)
