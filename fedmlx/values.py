"""Settings that come from NumPy, MLX and the like, as the plain values that a file would have given."""

import operator
import os
from collections.abc import Collection, Mapping
from enum import Enum
from numbers import Integral, Real
from typing import Any

from fedmlx.errors import FedmlxError

DEEPEST = 100  # lists and tables inside each other; far below where Python's own stack ends


def too_deep(what: str) -> FedmlxError:
    return FedmlxError(f"{what} is nested too deeply; keep lists and tables within {DEEPEST} levels")


def plain(value: Any, key: str, depth: int = 0) -> Any:
    """`value` with numbers, text and lists in place of scalars, paths and arrays. What has no such form is left."""
    if depth > DEEPEST:
        raise too_deep(key)
    if callable(value) or isinstance(value, Enum | bytes | bytearray):
        return value
    match value := value.tolist() if hasattr(value, "tolist") else value:
        case bool():
            return value
        case Integral():
            if int(value).bit_length() > 1023:  # too long for a float, and soon for a message
                raise FedmlxError(f"{key} holds a number of over 300 digits; give a smaller one, or put it in quotes")
            return int(value)
        case Real():
            return float(value)
        case str():
            return str(value)
        case os.PathLike():
            return os.fspath(value)
        case Collection() if not hasattr(value, "columns"):  # a data frame would give only those
            return _collection(value, key, depth + 1)
    return value


def _collection(value: Collection[Any], key: str, depth: int) -> Any:
    given = [part for pair in value.items() for part in pair] if isinstance(value, Mapping) else list(value)
    parts = [plain(part, key, depth) for part in given]
    if isinstance(value, dict | list | tuple | set | frozenset) and all(map(operator.is_, parts, given)):
        return value  # a task may count on its very type, such as a named tuple's
    if isinstance(value, Mapping):
        return dict(zip(parts[::2], parts[1::2], strict=True))
    return next((kind for kind in (tuple, set, frozenset) if isinstance(value, kind)), list)(parts)
