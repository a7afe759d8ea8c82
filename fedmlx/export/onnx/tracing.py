"""Records the primitives that a model runs on a batch of one size. Nothing is computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from fedmlx.export.onnx.primitives import Program, Step, Tensor, refusal
from fedmlx.learning.runtime import compiling


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    """Makes `model` run in float32 and as plain primitives, and puts everything back afterwards."""
    original = model.parameters()
    try:
        # Widening only the finished graph would keep constants such as GELU's square root of 2 at 8 bits.
        model.update(tree_map(lambda array: array.astype(_exported(array.dtype)), original))
        # A lazy weight would be traced back to the random numbers that initialised it.
        mx.eval(model.state)
        # A compiled function of weights alone, such as softplus(self.scale), would be one opaque primitive.
        # So would the norms, RoPE and attention on a GPU.
        with compiling.disabled(), mx.stream(mx.cpu):
            yield
    finally:
        model.update(original)


def trace(model: nn.Module, example: mx.array, rows: int) -> Program:
    """The program of `model` for `rows` rows like those of `example`. Call it within `traceable`."""
    events: list[dict[str, Any]] = []
    names: list[str] = []

    def forward(x: mx.array) -> list[mx.array]:
        result = model(x)
        if isinstance(result, mx.array):
            names.append("output")
            return [result]
        if not (isinstance(result, tuple | list) and result and all(isinstance(each, mx.array) for each in result)):
            raise TypeError(
                f"it must return an array or a flat tuple of arrays, and this {type(result).__name__} is not"
            )
        names.extend(f"output_{index}" for index in range(len(result)))
        return list(result)

    batch = mx.zeros((rows, *example.shape[1:]), _exported(example.dtype))
    try:
        mx.export_function(events.append, forward, batch)
    except Exception as error:  # The model is the user's code, and may raise anything.
        cause = str(error).rstrip(".")
        if "Attempting to eval" in cause:
            raise refusal("it reads an array's values as it runs (by .item(), mx.eval or an `if`)") from error
        raise refusal(f"tracing it on an input of shape {batch.shape} failed: {cause}") from error

    header = {key: value for event in events if event["type"] != "primitive" for key, value in event.items()}
    return Program(
        input=_tensors(header["inputs"])[0],
        constants={name: np.asarray(array.astype(_exported(array.dtype))) for name, array in header["constants"]},
        steps=[
            Step(event["name"], _tensors(event["inputs"]), _tensors(event["outputs"]), tuple(event["arguments"]))
            for event in events
            if event["type"] == "primitive"
        ],
        outputs=dict(zip(names, _tensors(header["outputs"]), strict=True)),
    )


def _exported(dtype: mx.Dtype) -> mx.Dtype:
    return mx.float32 if mx.issubdtype(dtype, mx.floating) else dtype


def _tensors(described: list[tuple[str, tuple[int, ...], mx.Dtype]]) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, tuple(shape), _numpy_type(dtype)) for name, shape, dtype in described)


def _numpy_type(dtype: mx.Dtype) -> np.dtype[Any]:
    return np.dtype(str(_exported(dtype)).removeprefix("mlx.core."))
