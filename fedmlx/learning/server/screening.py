"""Checking the tensors of an update, which may come from a faulty or hostile client."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from fedmlx.errors import listing
from fedmlx.layout import Layout, Shape, mismatches
from fedmlx.learning.compression import EXACT, Codec
from fedmlx.learning.server.tensor_file import TensorFile

# Far beyond any real change, and small enough that an optimizer can square it in float32.
_LARGEST = 1e15
_LARGEST_FLOAT16 = 65504.0
_LARGEST_CODE = 128
IF_DIVERGED = "if training diverged, lower client.learning_rate"
_UNREADABLE = (SafetensorError, ValueError, msgspec.DecodeError)


def codecs(layout: Layout, code: Codec) -> dict[str, tuple[Codec, Shape]]:
    """How each tensor of an update is coded. Only changes are compressed, since only they have error feedback."""
    trained = set(layout.named("trained"))
    return {name: (code if name in trained else EXACT, shape) for name, shape in layout.update_shapes().items()}


def size_limit(layout: Layout, code: Codec) -> int:
    """The most bytes that an update of this model can take: its numbers, and a generous header."""
    return 1024 + sum(
        int(dtype[1:]) // 8 * math.prod(part) + 128 + 6 * len(name) + 24 * len(part)
        for name, (own, shape) in codecs(layout, code).items()
        for part, dtype in own.parts(shape).values()
    )


def shapes(path: Path) -> dict[str, Shape]:
    with safe_open(path, "numpy") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def magnitude(path: Path) -> float:
    """The largest number in a file that has been screened."""
    file = TensorFile(path)
    floats = [name for name, dtype in file.dtypes.items() if dtype.startswith("F")]
    return max((float(np.abs(values).max()) for name in floats for values in _stretches(file, name)), default=0.0)


def _stretches(file: TensorFile, name: str) -> Iterator[np.ndarray]:
    """Each overlaps the next by one number, and is small enough to stay in the processor's cache."""
    return (file.read(name, start, start + 2**16 + 1) for start in range(0, math.prod(file.shapes[name]), 2**16))


def update_fault(path: Path, layout: Layout, code: Codec) -> str | None:
    expected: dict[str, Shape] = {}
    checks = {}
    for name, (own, shape) in codecs(layout, code).items():
        half = name in layout.tensors and layout.tensors[name].dtype == "float16"
        bound = _LARGEST_FLOAT16 if half else _LARGEST
        bounds = {":places": math.prod(shape) - 1, ":scales": bound / _LARGEST_CODE, ":codes": None}
        for suffix, (part, dtype) in own.parts(shape).items():
            expected[name + suffix], checks[name + suffix] = part, (dtype, bounds.get(suffix, bound))
    try:
        if (found := shapes(path)) != expected:
            ours, theirs = ({name: list(shape) for name, shape in side.items()} for side in (expected, found))
            return f"its tensors do not fit the model: {listing(mismatches(ours, theirs, 'in the update'), 3, '; ')}"
        return _first_fault(path, checks, IF_DIVERGED)
    except _UNREADABLE as error:
        return f"it is not a safetensors file: {error}"


def statistics_fault(path: Path) -> str | None:
    try:
        found = shapes(path)
        if empty := [name for name, shape in found.items() if 0 in shape]:
            return f"{listing(empty)} holds no numbers"
        return _first_fault(path, dict.fromkeys(found, ("F64", 1e100)), "check its data, and the task's statistics")
    except _UNREADABLE as error:
        return f"it is not a safetensors file: {error}"


def _first_fault(path: Path, checks: dict[str, tuple[str, Any]], advice: str) -> str | None:
    """`checks` has each array's dtype, and the bound on its values if they need one."""
    file = TensorFile(path)
    for name, (dtype, bound) in checks.items():
        if file.dtypes[name] != dtype:
            return f"{name} has dtype {file.dtypes[name]}; it must be {dtype}"
        for values in () if bound is None else _stretches(file, name):
            most, least = float(values.max()), float(values.min())  # NaN if any is
            if not math.isfinite(most) or not math.isfinite(least):
                return f"{name} holds NaN or infinity; {advice}"
            if max(most, -least) > bound:
                return f"{name} holds a value of size {max(most, -least):.3g}; {advice}"
            if name.endswith(":places") and (values[1:] <= values[:-1]).any():
                return f"{name} is not in rising order"
    return None
