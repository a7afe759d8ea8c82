"""Lossy codes for a change to one tensor.

They use NumPy's plain float32 arithmetic, which rounds the same on every machine, so that a client that decodes a
difference holds exactly the weights that the coordinator does.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from fedmlx.layout import Shape

BLOCK = 256
_MARK = 4096  # a search among top-k's places looks at one in so many
Part: TypeAlias = Callable[[str, int, int], np.ndarray]  # reads one of a tensor's parts by its suffix, from and to


class Codec(Protocol):
    def parts(self, shape: Shape) -> dict[str, tuple[Shape, str]]:
        """The shape and safetensors dtype of each array that stands for a tensor, by the suffix to its name."""

    def encode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """NaN and infinity stay visible in some part, so that the update is refused."""

    def decode(self, part: Part, size: int, start: int, stop: int) -> np.ndarray:
        """A stretch of a flat tensor of `size` numbers. `start` is a multiple of `BLOCK`."""

    def decode_joined(self, part: Callable[[str], np.ndarray], sizes: np.ndarray) -> np.ndarray:
        """Several flat tensors end to end, none of them empty. `part` gives their parts of one suffix, likewise."""


@dataclass(frozen=True)
class Cast:
    dtype: str

    def parts(self, shape: Shape) -> dict[str, tuple[Shape, str]]:
        return {"": (shape, "F" + self.dtype.removeprefix("float"))}

    def encode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {"": values.astype(self.dtype, order="C", copy=False)}

    def decode(self, part: Part, size: int, start: int, stop: int) -> np.ndarray:
        return part("", start, stop).astype(np.float32, copy=False)

    def decode_joined(self, part: Callable[[str], np.ndarray], sizes: np.ndarray) -> np.ndarray:
        return part("").astype(np.float32, copy=False)


@dataclass(frozen=True)
class Blockwise:
    """Each block of 256 values is scaled by its largest, and rounded to integers of 8 or 4 bits."""

    bits: int

    def parts(self, shape: Shape) -> dict[str, tuple[Shape, str]]:
        size = math.prod(shape)
        return {":codes": ((-(-size * self.bits // 8),), "I8"), ":scales": ((-(-size // BLOCK),), "F32")}

    def encode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        blocks = _blocks(values.reshape(-1))
        scales = np.maximum(blocks.max(axis=1), -blocks.min(axis=1)) / np.float32(2 ** (self.bits - 1) - 1)
        # A scale that underflows would round badly, and a block that small is as good as zero.
        scales[scales < np.finfo(np.float32).tiny] = 0
        scaled = blocks / np.where(scales == 0, np.float32(1), scales)[:, None]
        codes = np.rint(scaled, out=scaled).astype(np.int8).reshape(-1)
        if self.bits == 4:
            codes = (codes[0::2] << 4) | (codes[1::2] & 15)
        return {":codes": codes[: -(-values.size * self.bits // 8)], ":scales": scales}

    def decode(self, part: Part, size: int, start: int, stop: int) -> np.ndarray:
        codes = self._unpacked(part(":codes", start * self.bits // 8, -(-stop * self.bits // 8)))
        values = _blocks(codes).astype(np.float32)
        values *= part(":scales", start // BLOCK, -(-stop // BLOCK))[:, None]
        return values.reshape(-1)[: stop - start]

    def decode_joined(self, part: Callable[[str], np.ndarray], sizes: np.ndarray) -> np.ndarray:
        codes, blocks = self._unpacked(part(":codes")), -(-sizes // BLOCK)
        if self.bits == 4:  # an odd number of codes is followed by a spare one
            codes = np.delete(codes, np.cumsum(sizes + sizes % 2)[sizes % 2 == 1] - 1)
        lengths = np.full(blocks.sum(), BLOCK)
        lengths[np.cumsum(blocks) - 1] -= -sizes % BLOCK
        values: np.ndarray = codes * np.repeat(part(":scales"), lengths)
        return values

    def _unpacked(self, codes: np.ndarray) -> np.ndarray:
        return np.stack([codes >> 4, (codes << 4) >> 4], axis=1).reshape(-1) if self.bits == 4 else codes


def _blocks(flat: np.ndarray) -> np.ndarray:
    return (np.pad(flat, (0, short)) if (short := -flat.size % BLOCK) else flat).reshape(-1, BLOCK)


@dataclass(frozen=True)
class TopK:
    """The largest `share` of each tensor's entries, with their places in rising order."""

    share: float

    def _count(self, size: int) -> int:
        return math.ceil(self.share * size)

    def parts(self, shape: Shape) -> dict[str, tuple[Shape, str]]:
        kept = (self._count(math.prod(shape)),)
        return {":places": (kept, "U32"), ":values": (kept, "F32")}

    def encode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        flat = values.reshape(-1)
        dropped = flat.size - self._count(flat.size)
        places = np.sort(np.argpartition(np.abs(flat), dropped)[dropped:]) if flat.size else np.arange(0)
        return {":places": places.astype(np.uint32), ":values": flat[places]}

    def decode(self, part: Part, size: int, start: int, stop: int) -> np.ndarray:
        # Each read costs a system call, so the search ends among the places of one longer read.
        marks = range(0, self._count(size), _MARK)
        passed = bisect_left(marks, start, key=lambda index: int(part(":places", index, index + 1)[0])) if start else 0
        first = max(passed - 1, 0) * _MARK
        places = part(":places", first, first + _MARK + stop - start)
        a, b = np.searchsorted(places, np.array([start, stop], places.dtype)).tolist()
        values = np.zeros(stop - start, np.float32)
        values[places[a:b] - start] = part(":values", first + a, first + b)
        return values

    def decode_joined(self, part: Callable[[str], np.ndarray], sizes: np.ndarray) -> np.ndarray:
        values, counts = np.zeros(sizes.sum(), np.float32), [self._count(size) for size in sizes.tolist()]
        values[part(":places") + np.repeat(np.cumsum(sizes) - sizes, counts)] = part(":values")
        return values


EXACT = Cast("float32")


def codec(setting: str) -> Codec:
    """The code that a checked `compression` setting names."""
    if setting.startswith("topk:"):
        return TopK(float(setting.removeprefix("topk:")))
    named: dict[str, Codec] = {"none": EXACT, "fp16": Cast("float16"), "int8": Blockwise(8), "int4": Blockwise(4)}
    return named[setting]


def decoded(code: Codec, parts: Mapping[str, np.ndarray], shape: Shape) -> np.ndarray:
    """A whole tensor, from its parts by suffix."""
    size = math.prod(shape)
    return code.decode(lambda suffix, start, stop: parts[suffix].reshape(-1)[start:stop], size, 0, size).reshape(shape)


def compress(code: Codec, name: str, change: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The parts to send for the tensor `name`, under their full names, and the change as its receiver will see it."""
    with np.errstate(all="ignore"):
        parts = code.encode(change)
        return {name + suffix: part for suffix, part in parts.items()}, decoded(code, parts, change.shape)
