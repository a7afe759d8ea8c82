"""Looking through the tensors of an update, which may come from a faulty or hostile client."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from fedmlx.causes import Cause
from fedmlx.errors import listing
from fedmlx.layout import Layout, Shape, mismatches
from fedmlx.learning.compression import EXACT, Codec, codec
from fedmlx.learning.server.tensor_file import TensorFile

# Far beyond any real change, and small enough that an optimizer can square it in float32.
_LARGEST = 1e15
_LARGEST_FLOAT16 = 65504.0
_LARGEST_CODE = 128


def codecs(layout: Layout, compression: str) -> dict[str, tuple[Codec, Shape]]:
    """How each tensor of an update is coded. Only changes are compressed, since only they have error feedback."""
    trained, code = set(layout.named("trained")), codec(compression)
    return {name: (code if name in trained else EXACT, shape) for name, shape in layout.update_shapes().items()}


def largest_update(layout: Layout, compression: str) -> int:
    """In bytes: its numbers, and a generous header."""
    return 1024 + sum(
        int(dtype[1:]) // 8 * math.prod(part) + 128 + 6 * len(name) + 24 * len(part)
        for name, (own, shape) in codecs(layout, compression).items()
        for part, dtype in own.parts(shape).values()
    )


def fault_of_update(file: TensorFile, layout: Layout, compression: str) -> Cause | None:
    expected: dict[str, Shape] = {}
    allowed = {}
    for name, (own, shape) in codecs(layout, compression).items():
        half = name in layout.tensors and layout.tensors[name].dtype == "float16"
        bound = _LARGEST_FLOAT16 if half else _LARGEST
        bounds = {":places": math.prod(shape) - 1, ":scales": bound / _LARGEST_CODE, ":codes": None}
        for suffix, (part, dtype) in own.parts(shape).items():
            expected[name + suffix], allowed[name + suffix] = part, (dtype, bounds.get(suffix, bound))
    if file.shapes != expected:
        ours, theirs = ({name: list(shape) for name, shape in side.items()} for side in (expected, file.shapes))
        wrong = listing(mismatches(ours, theirs, "in the update"), 3, "; ")
        return Cause("wrong_shapes", f"its tensors do not fit the model: {wrong}")
    return first_fault(file, allowed, Cause("diverged", "if training diverged, lower client.learning_rate"))


def magnitude(file: TensorFile) -> float:
    """The largest number in a file that has been screened."""
    floats = [name for name, dtype in file.dtypes.items() if dtype.startswith("F")]
    return max((float(np.abs(values).max()) for name in floats for values in _stretches(file, name)), default=0.0)


def _stretches(file: TensorFile, name: str) -> Iterator[np.ndarray]:
    """Each overlaps the next by one number, and is small enough to stay in the processor's cache."""
    return (file.read(name, start, start + 2**16 + 1) for start in range(0, math.prod(file.shapes[name]), 2**16))


def first_fault(file: TensorFile, allowed: Mapping[str, tuple[str, float | None]], advice: Cause) -> Cause | None:
    """`allowed` has each array's dtype, and any bound on its values. `advice` is for a value beyond that."""
    for name, (dtype, bound) in allowed.items():
        if file.dtypes[name] != dtype:
            return Cause("wrong_dtype", f"{name} has dtype {file.dtypes[name]}; it must be {dtype}", {"tensor": name})
        if bound is None:
            continue
        for values in _stretches(file, name):
            if not (size := max(float(values.max()), -float(values.min()))) <= bound:  # both are NaN if any value is
                return out_of_range(name, size, advice)
            if name.endswith(":places") and (values[1:] <= values[:-1]).any():
                return Cause("bad_tensors", f"{name} is not in rising order")
    return None


def out_of_range(tensor: str, size: float, advice: Cause) -> Cause:
    what = f"a value of size {size:.3g}" if math.isfinite(size) else "NaN or infinity"
    return Cause(advice.code, f"{tensor} holds {what}; {advice}", {"tensor": tensor, "size": size} | advice.values)
