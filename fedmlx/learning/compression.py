"""Lossy codes for a change to one tensor.

They use NumPy's plain float32 arithmetic, which rounds the same on every machine, so that a client that decodes a
difference holds exactly the weights that the coordinator does.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from fedmlx.layout import Shape

BLOCK = 256
Part: TypeAlias = Callable[[str], np.ndarray]  # reads one of a tensor's parts, by its suffix


class Codec(Protocol):
    def parts(self, shape: Shape) -> dict[str, tuple[Shape, str]]:
        """The shape and safetensors dtype of each array that stands for a tensor, by the suffix to its name."""

    def encode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """NaN and infinity stay visible in some part, so that the update is refused."""

    def decode(self, part: Part, shape: Shape) -> np.ndarray: ...


@dataclass(frozen=True)
class Cast:
    dtype: str

    def parts(self, shape: Shape) -> dict[str, tuple[Shape, str]]:
        return {"": (shape, "F" + self.dtype.removeprefix("float"))}

    def encode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {"": values.astype(self.dtype, order="C", copy=False)}

    def decode(self, part: Part, shape: Shape) -> np.ndarray:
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

    def decode(self, part: Part, shape: Shape) -> np.ndarray:
        codes = part(":codes")
        if self.bits == 4:
            codes = np.stack([codes >> 4, (codes << 4) >> 4], axis=1).reshape(-1)
        values: np.ndarray = np.multiply(_blocks(codes), part(":scales")[:, None], dtype=np.float32)
        return values.reshape(-1)[: math.prod(shape)].reshape(shape)


def _blocks(flat: np.ndarray) -> np.ndarray:
    return (np.pad(flat, (0, short)) if (short := -flat.size % BLOCK) else flat).reshape(-1, BLOCK)


@dataclass(frozen=True)
class TopK:
    """The largest `share` of each tensor's entries, with their places."""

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

    def decode(self, part: Part, shape: Shape) -> np.ndarray:
        values = np.zeros(math.prod(shape), np.float32)
        values[part(":places")] = part(":values")
        return values.reshape(shape)


EXACT = Cast("float32")


def codec(setting: str) -> Codec:
    """The code that a checked `compression` setting names."""
    if setting.startswith("topk:"):
        return TopK(float(setting.removeprefix("topk:")))
    named: dict[str, Codec] = {"none": EXACT, "fp16": Cast("float16"), "int8": Blockwise(8), "int4": Blockwise(4)}
    return named[setting]


def compress(code: Codec, changes: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The parts to send under their full names, and the changes as their receiver will see them."""
    parts: dict[str, np.ndarray] = {}
    seen = {}
    with np.errstate(all="ignore"):
        for name, values in changes.items():
            encoded = code.encode(values)
            parts |= {name + suffix: part for suffix, part in encoded.items()}
            seen[name] = code.decode(encoded.__getitem__, values.shape)
    return parts, seen
