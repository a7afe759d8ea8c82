"""Frees a program from its batch size, by comparing traces at several sizes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedmlx.export.onnx.primitives import PerRow, Program, Step, Tensor, batch_dependent

# Unusual, because MLX merges steps whose shapes happen to agree. Odd, even and large, to expose a model that halves
# or chunks its batch.
SIZES = (53, 86, 1021)

_REARRANGING = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Transpose", "Unflatten"}
# The operations whose converters expect a `PerRow` among the arguments, or ignore the arguments.
_SIZED = {"Arange", "AsStrided", "Broadcast", "Gather", "Reshape", "Slice", "Unflatten"}


def for_any_batch(trace: Callable[[int], Program]) -> Program:
    """The one program that `trace(rows)` gives for every `rows`, with `PerRow` for the sizes that scale."""
    first = trace(SIZES[0])
    programs = [first]
    for rows in SIZES[1:]:
        programs.append(trace(rows))
        _require_alike(first, programs[-1])
    if _outline(trace(1)) != _outline(first):
        raise batch_dependent("it takes other steps for a single row")
    return replace(
        first,
        input=_tensor([program.input for program in programs], "the input"),
        steps=[_step(steps) for steps in zip(*(program.steps for program in programs), strict=True)],
        outputs={name: _tensor([program.outputs[name] for program in programs], name) for name in first.outputs},
    )


def _require_alike(one: Program, other: Program) -> None:
    if _wiring(one) != _wiring(other):
        raise batch_dependent("it takes other steps for another number of rows")
    for name, value in one.constants.items():
        if not np.array_equal(value, other.constants[name], equal_nan=True):
            raise batch_dependent("a constant changes with the number of rows, as in a mean over the batch")


def _wiring(program: Program) -> list[object]:
    steps = [(step.operation, [each.name for each in step.inputs + step.outputs]) for step in program.steps]
    return [steps, list(program.constants), {name: tensor.name for name, tensor in program.outputs.items()}]


def _outline(program: Program) -> list[int]:
    """A hash of the arithmetic behind each output. It ignores shapes: for one row, MLX drops some broadcasts."""
    hashes = {name: hash(value.tobytes()) for name, value in program.constants.items()} | {program.input.name: 0}
    for step in program.steps:
        sources = [hashes[tensor.name] for tensor in step.inputs]
        for index, tensor in enumerate(step.outputs):
            hashes[tensor.name] = (
                sources[0] if step.operation in _REARRANGING else hash((step.operation, index, *sources))
            )
    return [hashes[tensor.name] for tensor in program.outputs.values()]


def _step(steps: Sequence[Step]) -> Step:
    operation = steps[0].operation
    arguments = [step.arguments for step in steps]
    if operation not in _SIZED and not _same(arguments):
        raise batch_dependent(f"the arguments of {operation} change with the number of rows")
    return Step(
        operation,
        tuple(_tensor(tensors, operation) for tensors in zip(*(step.inputs for step in steps), strict=True)),
        tuple(_tensor(tensors, operation) for tensors in zip(*(step.outputs for step in steps), strict=True)),
        _scaling(arguments, operation),
    )


def _tensor(tensors: Sequence[Tensor], where: str) -> Tensor:
    return replace(tensors[0], shape=_scaling([tensor.shape for tensor in tensors], where))


def _scaling(values: Sequence[Any], where: str) -> Any:
    """What `values`, one for each of `SIZES`, have in common: a fixed value, a `PerRow`, or a tuple of those."""
    first = values[0]
    if _same(values):
        return first
    if isinstance(first, tuple | list) and _same([len(value) for value in values]):
        return tuple(_scaling(items, where) for items in zip(*values, strict=True))
    if isinstance(first, int | float):
        count = int(first) // SIZES[0]
        if list(values) == [count * rows for rows in SIZES]:
            return PerRow(count)
    raise batch_dependent(f"a size in {where} is neither fixed nor a multiple of the number of rows")


def _same(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)
