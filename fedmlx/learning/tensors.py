"""Arrays by dotted name: out of a model and into it, to bytes and back."""

import hashlib
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias, cast

import mlx.core as mx
import mlx.nn as nn
import msgspec
import numpy as np
from mlx.utils import tree_flatten

from fedmlx.errors import FedmlxError
from fedmlx.files import Buffer

Tensors: TypeAlias = dict[str, mx.array]

_BRANCHES = (dict, list, tuple)
_OWNERS = {
    "state/": "context.state",
    "extras/": "context.extras",
    "shared/": "the aggregation rule's context.shared",
    "rule/": "the aggregation rule's context.state",
}


def flatten(tree: Any) -> Tensors:
    """Each array as it is now: MLX's `+=` changes an array in place, but not a copy, which shares its memory."""
    return {name: value.__copy__() for name, value in leaves(tree) if isinstance(value, mx.array)}


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[str, Any]]:
    return cast(list[tuple[str, Any]], tree_flatten(tree, is_leaf=is_leaf))


def assign(model: nn.Module, tensors: Mapping[str, mx.array]) -> None:
    """`load_weights` would guess the tree from the names, and so take a dict with the key "0" for a list."""
    overwrite(model, tensors)
    if type(model).update is not nn.Module.update:  # which may tie weights, say
        model.update(model.parameters())


def update(model: nn.Module, tree: Any) -> None:
    """`model.update`, which fails on the `{}` that `trainable_parameters` leaves for a frozen array in a list."""
    if type(model).update is nn.Module.update:
        _fill(model, tree)
    else:
        model.update(tree)


def _fill(container: Any, tree: Any) -> None:
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, mx.array):
            container[key] = value
        elif value:
            _fill(container[key], value)


def overwrite(tree: Any, tensors: Mapping[str, mx.array], prefix: str = "") -> None:
    """Put `tensors` into a tree's own containers, which are what a compiled function has captured."""
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if isinstance(value, _BRANCHES):
            overwrite(value, tensors, f"{prefix}{key}.")
        elif (new := tensors.get(f"{prefix}{key}")) is not None:
            tree[key] = new.__copy__()


def under(prefix: str, tensors: Mapping[str, mx.array]) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def without(prefix: str, tensors: Mapping[str, mx.array]) -> Tensors:
    return {name: value for name, value in tensors.items() if not name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    """Users' own dicts pass through here on their way to a file."""
    if odd := [name for name in tensors if not isinstance(name, str)]:
        raise FedmlxError(f"{_OWNERS.get(prefix, prefix)} has the key {odd[0]!r}; its keys must be strings")
    return {
        prefix + name: value if _storable(value) else as_array(value, f"{_OWNERS.get(prefix, prefix)}[{name!r}]")
        for name, value in tensors.items()
    }


def _storable(value: Any) -> bool:
    return isinstance(value, mx.array) and value.dtype != mx.float64


def as_array(value: Any, what: str = "a value") -> mx.array:
    """Metal has no float64, which is what NumPy makes unless told otherwise."""
    array = value if isinstance(value, mx.array) else mx.array(numeric(value, what))
    return array.astype(mx.float32, stream=mx.cpu) if array.dtype == mx.float64 else array


def numeric(value: Any, what: str) -> np.ndarray:
    """`value`, which `what` names, as a NumPy array of numbers."""
    with suppress(ValueError):  # a ragged list
        wide = value.astype(mx.float32) if isinstance(value, mx.array) and value.dtype == mx.bfloat16 else value
        if (array := np.asarray(wide)).dtype.kind in "biufc":
            return array
    raise FedmlxError(
        f"{what} is {reprlib.repr(value)}, but it must be a number or an array of numbers. "
        "Give each array of a tree its own key, and store text as its bytes"
    )


def floating(array: mx.array) -> bool:
    return bool(mx.issubdtype(array.dtype, mx.floating))


def dtype_name(array: mx.array) -> str:
    return str(array.dtype).removeprefix("mlx.core.")


def digest(array: mx.array) -> str:
    raw = mx.contiguous(array).reshape(-1).view(mx.uint8)
    return hashlib.sha256(np.asarray(raw).data).hexdigest()


Listing: TypeAlias = tuple[tuple[str, mx.Dtype, tuple[int, ...]], ...]  # each tensor's name, dtype and shape

_DTYPES = {
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "C64": "complex64",
    "BOOL": "bool_",
}
_CODES = {getattr(mx, name): code for code, name in _DTYPES.items()}
_SMALL = 2**17  # bytes. Copying fewer costs less than a call into MLX or the system does.


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


@lru_cache(8)
def header(listing: Listing) -> bytes:
    """What comes before these tensors' data in a safetensors file. It is the same round after round."""
    entries: dict[str, object] = {"__metadata__": {"format": "mlx"}}
    end = 0
    for name, dtype, shape in listing:
        entries[name] = _Entry(_CODES[dtype], shape, (end, end := end + dtype.size * math.prod(shape)))
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def data(arrays: Iterable[mx.array]) -> Iterator[Buffer]:
    """The bytes of evaluated arrays, in C order. Small neighbours are joined, and a large array is not copied."""
    small: list[Buffer] = []
    size = 0
    for array in arrays:
        view = memoryview(cast(Any, array))
        content = view if view.c_contiguous else view.tobytes()
        large = view.nbytes > _SMALL // 2
        if small and (large or size > 2 * _SMALL):
            yield b"".join(small)
            small, size = [], 0
        if large:
            yield np.frombuffer(content, np.uint8).data
        else:
            small.append(content)
            size += view.nbytes
    if small:
        yield b"".join(small)


def pieces(tensors: Mapping[str, mx.array]) -> Iterator[Buffer]:
    """A safetensors file, piece by piece. MLX's own writer takes 12 µs for each tensor, and copies all of them."""
    mx.eval(list(tensors.values()))
    yield header(tuple([(name, value.dtype, value.shape) for name, value in tensors.items()]))
    yield from data(tensors.values())


def to_bytes(tensors: Mapping[str, mx.array]) -> bytes:
    return b"".join(pieces(tensors))


@lru_cache(4)
def _entries(text: bytes) -> list[tuple[str, tuple[int, ...], str, int]]:
    found = msgspec.json.decode(text, type=dict[str, _Entry | None])
    found.pop("__metadata__", None)
    return [(name, e.shape, _DTYPES[e.dtype], 8 + len(text) + e.data_offsets[0]) for name, e in found.items() if e]


def load(source: Path | Buffer) -> Tensors:
    """Read one of fedmlx's own files. MLX's reader spares large tensors a copy, but takes 20 µs for each tensor."""
    if isinstance(source, Path):
        with source.open("rb", buffering=0) as file:
            entries = _entries(file.read(int.from_bytes(file.read(8), "little")))
            if os.fstat(file.fileno()).st_size > _SMALL * len(entries):
                mx.eval(loaded := mx.load(str(source), format="safetensors"))
                return cast(Tensors, loaded)
            file.seek(0)
            source = file.readall()
    entries, tensors = _entries(bytes(source[8 : 8 + int.from_bytes(source[:8], "little")])), Tensors()
    for name, shape, dtype, offset in entries:
        tensors[name] = mx.array(np.ndarray(shape, "uint16" if dtype == "bfloat16" else dtype, source, offset))
        if dtype == "bfloat16":  # which NumPy lacks
            tensors[name] = tensors[name].view(mx.bfloat16)
    mx.eval(tensors)
    return tensors
