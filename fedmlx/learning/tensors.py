"""Arrays by dotted name: out of a model and into it, to bytes and back."""

import hashlib
import io
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

Tensors: TypeAlias = dict[str, mx.array]


def flatten(tree: Any) -> Tensors:
    """Each array as it is now: MLX's `+=` changes an array in place, but not a copy, which shares its memory."""
    return {name: copy(value) for name, value in dict(tree_flatten(tree)).items() if isinstance(value, mx.array)}


def assign(model: nn.Module, tensors: Mapping[str, mx.array]) -> None:
    model.load_weights([(name, copy(value)) for name, value in tensors.items()], strict=False)


def overwrite(tree: Any, tensors: Mapping[str, mx.array], prefix: str = "") -> None:
    """Put `tensors` into a tree's own containers, which are what a compiled function has captured."""
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if isinstance(value, dict | list | tuple):
            overwrite(value, tensors, f"{prefix}{key}.")
        elif f"{prefix}{key}" in tensors:
            tree[key] = copy(tensors[f"{prefix}{key}"])


def under(prefix: str, tensors: Mapping[str, mx.array]) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def without(prefix: str, tensors: Mapping[str, mx.array]) -> Tensors:
    return {name: value for name, value in tensors.items() if not name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    return {prefix + name: as_array(value) for name, value in tensors.items()}


def as_array(value: Any) -> mx.array:
    """Metal has no float64, which is what NumPy makes unless told otherwise."""
    array = value if isinstance(value, mx.array) else mx.array(np.asarray(value))
    return array.astype(mx.float32, stream=mx.cpu) if array.dtype == mx.float64 else array


def floating(array: mx.array) -> bool:
    return bool(mx.issubdtype(array.dtype, mx.floating))


def dtype_name(array: mx.array) -> str:
    return str(array.dtype).removeprefix("mlx.core.")


def digest(array: mx.array) -> str:
    raw = mx.contiguous(array).reshape(-1).view(mx.uint8)
    return hashlib.sha256(np.asarray(raw).data).hexdigest()


def save(file: BinaryIO, tensors: Mapping[str, mx.array], metadata: Mapping[str, str] | None = None) -> None:
    mx.save_safetensors(file, dict(tensors), {"format": "mlx", **(metadata or {})})


def to_bytes(tensors: Mapping[str, mx.array], metadata: Mapping[str, str] | None = None) -> bytes:
    save(buffer := io.BytesIO(), tensors, metadata)
    return buffer.getvalue()


def load(source: Path | bytes, form: str = "safetensors") -> Tensors:
    """Read a file that is trusted: fedmlx's own, or one that the user named."""
    tensors: Any = mx.load(io.BytesIO(source) if isinstance(source, bytes) else str(source), format=form)
    mx.eval(tensors)
    return dict(tensors)
