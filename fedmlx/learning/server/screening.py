"""Looking through the tensors of an update, which may come from a faulty or hostile client."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from fedmlx.causes import Cause
from fedmlx.errors import listing
from fedmlx.layout import Layout, Shape, mismatches
from fedmlx.learning.compression import EXACT, Codec, codec
from fedmlx.learning.server.bundles import bundled
from fedmlx.learning.server.tensor_file import Header, TensorFile

# Far beyond any real change, and small enough that an optimizer can square it in float32.
_LARGEST = 1e15
_LARGEST_FLOAT16 = 65504.0
_LARGEST_CODE = 128
_STRETCH = 2**16  # numbers that stay in the processor's cache

Allowed: TypeAlias = Mapping[str, tuple[str, float | None]]  # each array's dtype, and any bound on its values


@lru_cache(maxsize=4)
def codecs(layout: Layout, compression: str) -> Mapping[str, tuple[Codec, Shape]]:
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
    expected, allowed = _expected(layout, compression)
    if file.shapes != expected:
        ours, theirs = ({name: list(shape) for name, shape in side.items()} for side in (expected, file.shapes))
        wrong = listing(mismatches(ours, theirs, "in the update"), 3, "; ")
        return Cause("wrong_shapes", f"its tensors do not fit the model: {wrong}")
    advice = Cause("diverged", "if training diverged, lower client.learning_rate")
    with file.kept_open():
        if any(_fault(file, names, *allowed[names[0]], advice) for names in _alike(file.header, layout, compression)):
            return first_fault(file, allowed, advice)  # which finds the tensor to name
    return None


@lru_cache(maxsize=4)
def _expected(layout: Layout, compression: str) -> tuple[Mapping[str, Shape], Allowed]:
    expected: dict[str, Shape] = {}
    allowed = {}
    for name, (own, shape) in codecs(layout, compression).items():
        half = name in layout.tensors and layout.tensors[name].dtype == "float16"
        bound = _LARGEST_FLOAT16 if half else _LARGEST
        bounds = {":places": math.prod(shape) - 1, ":scales": bound / _LARGEST_CODE, ":codes": None}
        for suffix, (part, dtype) in own.parts(shape).items():
            expected[name + suffix], allowed[name + suffix] = part, (dtype, bounds.get(suffix, bound))
    return expected, allowed


@lru_cache(maxsize=4)
def _alike(header: Header, layout: Layout, compression: str) -> list[tuple[str, ...]]:
    """The arrays that can be looked through together, in the order in which they lie."""
    expected, allowed = _expected(layout, compression)
    kinds = {name: str((*allowed[name], header.dtypes[name], _rising(name) and expected[name])) for name in allowed}
    order = sorted(allowed, key=lambda name: (kinds[name], header.spans[name].start))
    return [bundle.names for bundle in bundled(order, expected, kinds.get, _STRETCH)]


def magnitude(file: TensorFile) -> float:
    """The largest number in a file that has been screened."""
    floats = [name for name, dtype in file.dtypes.items() if dtype.startswith("F")]
    return max((float(np.abs(values).max()) for name in floats for values in _stretches(file, name)), default=0.0)


def _stretches(file: TensorFile, name: str) -> Iterator[np.ndarray]:
    """Each overlaps the next by one number."""
    return (file.read(name, start, start + _STRETCH + 1) for start in range(0, math.prod(file.shapes[name]), _STRETCH))


def _rising(name: str) -> bool:
    return name.endswith(":places")


def first_fault(file: TensorFile, allowed: Allowed, advice: Cause) -> Cause | None:
    """`advice` is for a value beyond its bound."""
    return next(filter(None, (_fault(file, (name,), *limits, advice) for name, limits in allowed.items())), None)


def _fault(file: TensorFile, names: tuple[str, ...], dtype: str, bound: float | None, advice: Cause) -> Cause | None:
    """Of one array, or of several of a kind, for which it names the first."""
    if file.dtypes[name := names[0]] != dtype:
        return Cause("wrong_dtype", f"{name} has dtype {file.dtypes[name]}; it must be {dtype}", {"tensor": name})
    if bound is None:
        return None
    for values in [file.joined(names)] if len(names) > 1 else _stretches(file, name):
        if not (size := max(float(values.max()), -float(values.min()))) <= bound:  # both are NaN if any value is
            return out_of_range(name, size, advice)
        if _rising(name) and ((rows := values.reshape(len(names), -1))[:, 1:] <= rows[:, :-1]).any():
            return Cause("bad_tensors", f"{name} is not in rising order")
    return None


def out_of_range(tensor: str, size: float, advice: Cause) -> Cause:
    what = f"a value of size {size:.3g}" if math.isfinite(size) else "NaN or infinity"
    return Cause(advice.code, f"{tensor} holds {what}; {advice}", {"tensor": tensor, "size": size} | advice.values)
