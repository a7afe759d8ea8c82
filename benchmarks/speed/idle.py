"""A task whose clients do not train, so that a round's time is all overhead. Like the peer's, it adds a constant."""

import fedmlx  # isort: skip  (before MLX, which then uses the system's OpenBLAS)
from typing import Any

import mlx.core as mx
import mlx.nn as nn


def task(options: dict[str, Any]) -> fedmlx.Task:
    """The model is `megabytes` in so many `tensors`. The constant is added to all, or to the first `changed`."""
    count = options.get("tensors", 10)
    changed = options.get("changed", count)

    def model() -> nn.Module:
        made = nn.Module()
        made.tensors = [mx.zeros(int(options["megabytes"] * 1e6 / 4 / count)) for _ in range(count)]
        return made

    def train(model: nn.Module, data: object, context: fedmlx.Context) -> None:
        # Another one each round, or a compressed difference could repeat, and clients would not fetch it again.
        model.tensors[:changed] = [tensor + 1e-3 * context.round for tensor in model.tensors[:changed]]

    return fedmlx.Task(model, train=train, load=lambda path: range(100))
