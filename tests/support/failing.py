"""A federation whose one weight counts its rounds, and any piece of whose code can be made to fail."""

import math
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from fedmlx import Task, parameters
from fedmlx.learning.runtime import executor

ROWS = (np.ones((4, 1), np.float32), np.ones((4, 1), np.float32))
SHARDS = {"a": ROWS, "b": ROWS}
# What each piece gives in place of its result, as NaN and as the wrong type.
SPOILT = {
    "evaluate": ({"loss": math.nan}, [1.0]),
    "prepare": (mx.array([math.nan]), "text"),
    "rule": ({"w": np.array([math.nan])}, {"w": "text"}),
    "on_round": (math.nan, "text"),
    "train": (mx.array([math.nan]), "text"),
    "loss": (math.nan, "text"),
    "metrics": ({"figure": math.nan}, "text"),
    "statistics": ({"rows": math.nan}, "text"),
    "weight": (math.nan, "text"),
    "batches": ([(mx.array([[math.nan]]), mx.array([[math.nan]]))], 7),
}
WAYS = ("raises", "runs dry", "exits", "spins", "blocks", "nan", "wrong type")


def quick_watchdog(monkeypatch):
    monkeypatch.setattr(executor, "_TICK", 0.005)


def let_a_year_pass():
    """For the time limit, if there is one, that the caller is under."""
    from fedmlx.learning.runtime import (
        thread,  # not as a global, through which `settle` would reach all that the thread holds
    )

    with thread.executor._lock:
        thread.executor._left -= 3e7


class Failing:
    """`piece` fails in this `way`, so many `times`, from the first call that is made at weights of `round` or more."""

    def __init__(self, piece=None, way="raises", round=0, times=math.inf):
        self.piece, self.way, self.round, self.times = piece, way, round, times
        self.failures, self.rows, self.release, self._seen = 0, [], threading.Event(), 0

    def __repr__(self):
        return f"{self.piece} {self.way} from round {self.round}"

    def mend(self):
        self.times = 0
        self.release.set()

    def gives(self, piece, result, at=None):
        self._seen = self._seen if at is None else at
        if piece != self.piece or self._seen < self.round or self.failures >= self.times:
            return result
        self.failures += 1
        match self.way:
            case "raises":
                raise ValueError("the cause")
            case "runs dry":
                next(iter([]))
            case "exits":
                sys.exit(0)
            case "spins":
                let_a_year_pass()
                while not self.release.is_set():
                    pass
            case "blocks":
                let_a_year_pass()
                self.release.wait()
        return SPOILT[piece][self.way == "wrong type"]

    def task(self):
        def model():
            made = nn.Module()
            made.w, made.total = mx.zeros(1), mx.zeros(1)
            return made.freeze(keys="total")

        def train(model, data, context):
            model.w = self.gives("train", model.w + 1, context.round)

        def loss(model, x, y):  # one step at a rate of 1 adds 1
            factor = self.gives("loss", -1.0, model.w.item())
            return factor if isinstance(factor, str) else factor * (model.w * x).mean()

        def metrics(model, x, y):
            return self.gives("metrics", {"figure": 1.0}, model.w.item())

        def evaluate(model, data):
            return self.gives("evaluate", {"loss": -model.w.item()}, model.w.item())

        def statistics(data):
            return self.gives("statistics", {"rows": len(data[0])}, math.inf)

        def prepare(model, totals):
            model.total = self.gives("prepare", mx.array([float(totals["rows"])]), math.inf)

        def weight(data):
            return self.gives("weight", len(data[0]))

        def batches(data, size, rng):
            return self.gives("batches", [tuple(map(mx.array, data))])

        own = {"batches": batches} if self.piece in ("loss", "batches") else {"train": train}
        own |= {"metrics": metrics} if self.piece == "metrics" else {}
        own |= {"statistics": statistics, "prepare": prepare} if self.piece in ("statistics", "prepare") else {}
        return Task(model, loss, evaluate=evaluate, weight=weight, **own)

    def config(self, total, **tables):
        def rule(updates, context):
            return self.gives("rule", {"w": np.mean([u.delta("w") for u in updates], axis=0)}, context.round)

        def on_round(row):
            self.rows.append(row)
            return self.gives("on_round", None, row["round"])

        usual = {
            "aggregation": {"rule": rule},
            "rounds": {"total": total},
            "server": {"optimizer": "sgd"},
            "client": {"learning_rate": 1.0, "compile": False},
            "evaluation": {"data": ROWS},
        }
        return {"on_round": on_round} | usual | {name: usual.get(name, {}) | table for name, table in tables.items()}


def count(state, number=None):
    return parameters(state, number)["w"].item()
