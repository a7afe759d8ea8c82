"""From many clients' changes to one, block by block, so that memory follows the model's size and not the fleet's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedmlx.layout import EXTRAS, Shape
from fedmlx.learning.compression import BLOCK, EXACT, Codec
from fedmlx.learning.server.bundles import Bundle, bundled, joined
from fedmlx.learning.server.tensor_file import Source, TensorFile
from fedmlx.learning.server.threads import in_halves

_STACK = 2**20  # numbers in a block, from all updates together, unless there are very many
_WIDTHS = (32 * BLOCK, 256 * BLOCK)  # the fewest and the most from each. The result's bits depend on these.
_CACHED = 128 * BLOCK  # from each, that the processor's cache holds
_OPEN = 32  # files that stay open during a fold

Arrays: TypeAlias = dict[str, np.ndarray]
Shapes: TypeAlias = Mapping[str, Shape]
_Stretch: TypeAlias = tuple[Bundle, slice]
# From a tensor's name and a block of it, with a row for each update, to that block of the result. The block may
# run on into other small tensors of the same role, and two threads may each be reducing one.
Reduce: TypeAlias = Callable[[str, np.ndarray], np.ndarray]


class Update:
    """One client's update, as an aggregation rule sees it. Its tensors are read when they are asked for.

    Attributes:
        name: The client's name.
        examples: Its example count, after the cap of `aggregation.max_examples`.
        staleness: How many rounds were committed between its assignment and this one; 0 in synchronous mode.
    """

    def __init__(
        self, name: str, examples: float, staleness: int, path: Source, codecs: Mapping[str, tuple[Codec, Shape]]
    ) -> None:
        self.name, self.examples, self.staleness = name, examples, staleness
        self._file, self._codecs = TensorFile(path), codecs
        self._origins: Arrays = {}  # of averaged tensors, which arrive as values and are folded as changes
        self._scale = 1.0  # that clips it

    def delta(self, name: str) -> np.ndarray:
        """The client's change to one trained tensor, in float32, after any `aggregation.clip_norm`."""
        bundle = Bundle({name: self._codecs[name][1]})
        values = np.empty(bundle.size, np.float32)
        for start in range(0, values.size, _STACK):
            self._read(bundle, start, values[start : start + _STACK])
        return values.reshape(bundle.shape)

    @property
    def extras(self) -> Arrays:
        """What the client's `train` put in `context.extras`."""
        return {name.removeprefix(EXTRAS): self.delta(name) for name in self._codecs if name.startswith(EXTRAS)}

    def _read(self, bundle: Bundle, start: int, out: np.ndarray) -> None:
        """Fill `out` with a stretch of one tensor's change, or with the whole changes to several."""
        file, names, name, stop = self._file, bundle.names, bundle.names[0], start + out.size
        if (code := self._codecs[name][0]) is EXACT:
            file.joined(names, out=out) if len(names) > 1 else file.read(name, start, stop, out)
        elif len(names) > 1:
            out[:] = code.decode_joined(lambda suffix: file.joined(names, suffix), np.array(bundle.sizes))
        else:
            out[:] = code.decode(lambda suffix, a, b: file.read(name + suffix, a, b), bundle.size, start, stop)
        if name in self._origins:
            out -= joined([self._origins[name] for name in names])[start:stop]
        if self._scale != 1 and not name.startswith(EXTRAS):
            out *= self._scale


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
        self._discounts = np.array([(1 + update.staleness) ** -0.5 for update in updates])
        self._width = int(np.clip(_STACK // max(len(updates), 1) // BLOCK * BLOCK, *_WIDTHS))

    def _stretches(self, names: Iterable[str]) -> list[_Stretch]:
        # A power of two, so that a header has only a few ways of bundling to remember.
        most = 2 ** int(math.log2(np.clip(_STACK // max(len(self.updates), 1), 4 * BLOCK, _CACHED)))
        return [
            (bundle, slice(start, min(start + self._width, bundle.size)))
            for bundle in bundled(names, self._shapes, self._origins.__contains__, most)
            for start in range(0, max(bundle.size, 1), self._width)
        ]

    def _stacks(self, stretches: Sequence[_Stretch]) -> Iterator[tuple[Bundle, slice, np.ndarray]]:
        count = len(self.updates)
        room = np.empty(count * max((span.stop - span.start for _, span in stretches), default=0), np.float32)
        for bundle, span in stretches:
            if width := span.stop - span.start:
                stack = room[: count * width].reshape(count, width)
                for row, update in zip(stack, self.updates, strict=True):
                    update._read(bundle, span.start, row)
                yield bundle, span, stack

    def blocks(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each tensor's name, and a stretch of it from every update, a row each."""
        for bundle, _, stack in self._stacks(self._stretches(self._shapes)):
            for name, size, stop in zip(bundle.names, bundle.sizes, accumulate(bundle.sizes), strict=True):
                yield name, np.ascontiguousarray(stack[:, stop - size : stop])

    def clip(self, bound: float) -> None:
        """Δ ← Δ · min(1, bound / ‖Δ‖), over all tensors at once, as they are after decompression."""
        squares = np.zeros(len(self.updates))
        for _, stack in self.blocks():
            squares += np.einsum("ij,ij->i", stack, stack, dtype=np.float64)
        for update, norm in zip(self.updates, np.sqrt(squares).tolist(), strict=True):
            update._scale = min(1.0, bound / norm * (1 - 2**-22)) if norm else 1.0  # so that rounding cannot pass it

    def discounts(self, name: str) -> np.ndarray:
        """An update that is s rounds stale counts 1/√(1+s) times. Statistics do not go stale."""
        return np.ones(len(self.updates)) if name in self._origins else self._discounts

    def mean(self, weights: Sequence[float], denominator: float) -> Reduce:
        """Σ wᵢ Δᵢ / √(1 + sᵢ) / denominator. Stale updates thus make a smaller step."""
        shares = np.array(weights) / denominator
        return lambda name, stack: np.einsum("i,ij->j", (shares * self.discounts(name)).astype(np.float32), stack)

    def fold(self, reduce: Reduce, settled: Arrays | None = None) -> tuple[dict[Bundle, np.ndarray], list[Alignment]]:
        """The flat aggregate change to each bundle, and each update's alignment.

        It is by `reduce`, unless the trained tensors' are `settled`, which is then emptied.
        """
        names = sorted(self._shapes, key=self._origins.__contains__)
        stretches = [(bundle, part) for bundle, span in self._stretches(names) for part in _narrowed(span)]
        bundles = dict.fromkeys(bundle for bundle, _ in stretches)
        given = {b: joined([settled.pop(n) for n in b.names]) for b in bundles if settled and b.names[0] in settled}
        result = {bundle: given[bundle] if bundle in given else np.empty(bundle.size, np.float32) for bundle in bundles}

        @np.errstate(all="ignore")
        def work(stretches: Sequence[_Stretch]) -> np.ndarray:
            sums = np.zeros((3, len(self.updates)))
            for bundle, span, stack in self._stacks(stretches):
                block = result[bundle][span]
                if bundle not in given:
                    block[:] = reduce(bundle.names[0], stack)
                sums[0] += np.vecdot(stack, stack)
                sums[1] += np.vecdot(stack, block)
                sums[2] += np.vecdot(block, block)
            return sums

        # A second thread needs a block's memory too, and is not worth starting for a few.
        count, numbers = len(self.updates), sum(bundle.size for bundle in bundles)
        at_once = count * self._width <= _STACK and count * numbers > 4 * _STACK
        with ExitStack() as files:
            for update in self.updates[:_OPEN]:
                files.enter_context(update._file.kept_open())
            squares, products, length = np.add(*in_halves(work, stretches, at_once))
        with np.errstate(all="ignore"):
            angles = np.degrees(np.arccos(np.clip(products / np.sqrt(squares * length), -1, 1))).tolist()
        return result, [
            Alignment(math.sqrt(square) / update._scale, angle if math.isfinite(angle) else None)
            for update, square, angle in zip(self.updates, squares.tolist(), angles, strict=True)
        ]


def _narrowed(span: slice) -> list[slice]:
    """A wide stretch is cut in the middle, which never leaves a lone column."""
    middle = (span.start + span.stop) // 2 // BLOCK * BLOCK
    return [slice(span.start, middle), slice(middle, span.stop)] if span.stop - span.start > _CACHED else [span]
