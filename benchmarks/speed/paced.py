"""A task whose steps each take a set time, as on a device of their own, however busy this machine's cores are."""

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
import itertools
import time
from collections.abc import Iterator
from typing import Any

import idle
import mlx.core as mx
import mlx.nn as nn


def task(options: dict[str, Any]) -> fedmlx.Task:
    def batches(data: object, size: int, rng: object) -> Iterator[mx.array]:
        began = time.monotonic()
        for step in itertools.count(1):  # the work of one step falls within the wait for the next
            time.sleep(max(0.0, began + step * options["step_seconds"] - time.monotonic()))
            yield mx.ones(size)

    def loss(model: nn.Module, x: mx.array) -> mx.array:
        return x.mean() * sum(mx.square(tensor - 1).mean() for tensor in model.tensors)

    return fedmlx.Task(idle.task(options).model, loss, batches=batches, load=lambda path: range(100))
