"""From many clients' changes to one, block by block, so that memory follows the model's size and not the fleet's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedmlx.layout import EXTRAS, Shape
from fedmlx.learning.compression import BLOCK, Codec
from fedmlx.learning.server.tensor_file import TensorFile

_STACK = 2**20  # numbers that are in memory at a time, from all updates together, unless there are very many
_WIDTHS = (32 * BLOCK, 256 * BLOCK)  # the fewest and the most from each

Arrays: TypeAlias = dict[str, np.ndarray]
Shapes: TypeAlias = Mapping[str, Shape]
# From a tensor's name and a block of it, with a row for each update, to that block of the result.
Reduce: TypeAlias = Callable[[str, np.ndarray], np.ndarray]


class Update:
    """One client's update, as an aggregation rule sees it. Its tensors are read when they are asked for.

    Attributes:
        name: The client's name.
        examples: Its example count, after the cap of `aggregation.max_examples`.
        staleness: How many rounds were committed between its assignment and this one; 0 in synchronous mode.
    """

    def __init__(
        self, name: str, examples: float, staleness: int, path: Path | bytes, codecs: Mapping[str, tuple[Codec, Shape]]
    ) -> None:
        self.name, self.examples, self.staleness = name, examples, staleness
        self._file, self._codecs = TensorFile(path), codecs
        self._origins: Arrays = {}  # of averaged tensors, which arrive as values and are folded as changes
        self._scale = 1.0  # that clips it

    def delta(self, name: str) -> np.ndarray:
        """The client's change to one trained tensor, in float32, after any `aggregation.clip_norm`."""
        shape = self._codecs[name][1]
        values = np.empty(math.prod(shape), np.float32)
        for start in range(0, values.size, _STACK):
            values[start : start + _STACK] = self._block(name, start, min(start + _STACK, values.size))
        return values.reshape(shape)

    @property
    def extras(self) -> Arrays:
        """What the client's `train` put in `context.extras`."""
        return {name.removeprefix(EXTRAS): self.delta(name) for name in self._codecs if name.startswith(EXTRAS)}

    def _block(self, name: str, start: int, stop: int) -> np.ndarray:
        code, shape = self._codecs[name]
        values = code.decode(lambda suffix, a, b: self._file.read(name + suffix, a, b), math.prod(shape), start, stop)
        if name in self._origins:
            values -= self._origins[name][start:stop]
        if self._scale != 1 and not name.startswith(EXTRAS):
            values *= self._scale
        return values


@dataclass(frozen=True, kw_only=True)
class RuleContext:
    """What an aggregation rule is given beside the updates.

    Attributes:
        round: The number of the round that is being committed.
        clients: How many members the federation has.
        names: The trained tensors, for each of which the rule returns a change.
        state: The rule's own arrays, to change in place. They are saved in the checkpoint.
        shared: Likewise, and they reach every client's `train` with the next version.
    """

    round: int
    clients: int
    names: Sequence[str]
    state: Arrays
    shared: Arrays


Rule: TypeAlias = Callable[[Sequence[Update], RuleContext], Mapping[str, Any]]


class Alignment(NamedTuple):
    """How an update stands to its round: its norm before clipping, and its angle to the aggregate in degrees."""

    norm: float
    angle: float | None


class Cohort:
    """A round's updates to these tensors. Of those with `origins`, the updates hold the new values."""

    def __init__(self, updates: Sequence[Update], shapes: Shapes, origins: Arrays) -> None:
        self.updates, self._shapes, self._origins = updates, shapes, origins
        for update in updates:
            update._origins, update._scale = {name: value.reshape(-1) for name, value in origins.items()}, 1.0

    def blocks(self) -> Iterator[tuple[str, slice, np.ndarray]]:
        """Each tensor's name, a stretch of it, and that stretch of every update, a row each."""
        count = len(self.updates)
        width = int(np.clip(_STACK // max(count, 1) // BLOCK * BLOCK, *_WIDTHS))
        room = np.empty(count * width, np.float32)
        for name, shape in self._shapes.items():
            for start in range(0, size := math.prod(shape), width):
                stop = min(start + width, size)
                stack = room[: count * (stop - start)].reshape(count, stop - start)
                for row, update in zip(stack, self.updates, strict=True):
                    row[:] = update._block(name, start, stop)
                yield name, slice(start, stop), stack

    def clip(self, bound: float) -> None:
        """Δ ← Δ · min(1, bound / ‖Δ‖), over all tensors at once, as they are after decompression."""
        squares = np.zeros(len(self.updates))
        for _, _, stack in self.blocks():
            squares += np.einsum("ij,ij->i", stack, stack, dtype=np.float64)
        for update, norm in zip(self.updates, np.sqrt(squares).tolist(), strict=True):
            update._scale = min(1.0, bound / norm * (1 - 2**-22)) if norm else 1.0  # so that rounding cannot pass it

    def discounts(self, name: str) -> np.ndarray:
        """An update that is s rounds stale counts 1/√(1+s) times. Statistics do not go stale."""
        return np.array([1.0 if name in self._origins else (1 + u.staleness) ** -0.5 for u in self.updates])

    def mean(self, weights: Sequence[float], denominator: float) -> Reduce:
        """Σ wᵢ Δᵢ / √(1 + sᵢ) / denominator. Stale updates thus make a smaller step."""
        shares = np.array(weights) / denominator
        by_name = {name: (shares * self.discounts(name)).astype(np.float32) for name in self._shapes}
        return lambda name, stack: np.einsum("i,ij->j", by_name[name], stack)

    def fold(self, reduce: Reduce, settled: Mapping[str, np.ndarray] = {}) -> tuple[Arrays, list[Alignment]]:
        """The aggregate change to each tensor, by `reduce` unless it is `settled`, and each update's alignment."""
        result = {name: np.empty(shape, np.float32) for name, shape in self._shapes.items() if name not in settled}
        result |= settled
        squares, products, length = np.zeros(len(self.updates)), np.zeros(len(self.updates)), 0.0
        for name, span, stack in self.blocks():
            block = result[name].reshape(-1)[span]
            if name not in settled:
                block[:] = reduce(name, stack)
            squares += np.einsum("ij,ij->i", stack, stack)
            products += np.einsum("ij,j->i", stack, block)
            length += float(np.einsum("j,j", block, block))
        with np.errstate(all="ignore"):
            angles = np.degrees(np.arccos(np.clip(products / np.sqrt(squares * length), -1, 1))).tolist()
        return result, [
            Alignment(math.sqrt(square) / update._scale, angle if math.isfinite(angle) else None)
            for update, square, angle in zip(self.updates, squares.tolist(), angles, strict=True)
        ]
