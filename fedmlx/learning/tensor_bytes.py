"""Arrays to the bytes of a safetensors file and back, at a cost that stays low for thousands of small ones."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias, cast

import mlx.core as mx
import msgspec
import numpy as np

from fedmlx.files import Buffer
from fedmlx.learning.server.tensor_file import Entry, Header
from fedmlx.learning.tensors import Tensors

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


@lru_cache(8)
def header(listing: Listing) -> bytes:
    """What comes before these tensors' data in a safetensors file. It is the same round after round."""
    entries: dict[str, object] = {"__metadata__": {"format": "mlx"}}
    end = 0
    for name, dtype, shape in listing:
        entries[name] = Entry(_CODES[dtype], shape, (end, end := end + dtype.size * math.prod(shape)))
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
    found = Header(text)
    return [(name, shape, _DTYPES[found.dtypes[name]], found.spans[name].start) for name, shape in found.shapes.items()]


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
