"""Checking the tensors of an update, which may come from a faulty or hostile client."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from fedmlx.errors import listing
from fedmlx.layout import Layout, Shape, mismatches

# Far beyond any real change, and small enough that an optimizer can square it in float32.
_LARGEST = 1e15
_LARGEST_FLOAT16 = 65504.0


def size_limit(layout: Layout) -> int:
    """The most bytes that an update of this model can take: its numbers, and a generous header."""
    return 1024 + sum(
        4 * math.prod(shape) + 128 + 6 * len(name) + 24 * len(shape) for name, shape in layout.update_shapes().items()
    )


def shapes(path: Path) -> dict[str, Shape]:
    with safe_open(path, "numpy") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def update_fault(path: Path, layout: Layout) -> str | None:
    halves = {name: _LARGEST_FLOAT16 for name, tensor in layout.tensors.items() if tensor.dtype == "float16"}
    return _fault(path, layout.update_shapes(), "F32", halves, _LARGEST)


def statistics_fault(path: Path) -> str | None:
    return _fault(path, None, "F64", {}, 1e100)


def _fault(
    path: Path, expected: Mapping[str, Shape] | None, dtype: str, bounds: Mapping[str, float], bound: float
) -> str | None:
    try:
        found = shapes(path)
        if expected is not None and found != expected:
            ours, theirs = ({name: list(shape) for name, shape in side.items()} for side in (expected, found))
            return f"its tensors do not fit the model: {listing(mismatches(ours, theirs, 'in the update'), 3, '; ')}"
        with safe_open(path, "numpy") as file:
            for name in found:
                if (actual := file.get_slice(name).get_dtype()) != dtype:
                    return f"{name} has dtype {actual}; it must be {dtype}"
                values = file.get_tensor(name)
                largest = np.maximum(values.max(initial=0), -values.min(initial=0))  # NaN if any is
                if not np.isfinite(largest):
                    return f"{name} holds NaN or infinity; if training diverged, lower client.learning_rate"
                if largest > bounds.get(name, bound):
                    return (
                        f"{name} holds a value of size {largest:.3g}; if training diverged, lower client.learning_rate"
                    )
    except (SafetensorError, ValueError) as error:
        return f"it is not a safetensors file: {error}"
    return None
