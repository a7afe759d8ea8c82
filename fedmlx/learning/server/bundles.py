"""Small tensors end to end as one array, since a call for each of thousands would cost more than their numbers do."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from fedmlx.layout import Shape


class Bundle:
    """Several small tensors, or one of any size."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.names, self.shapes = tuple(shapes), list(shapes.values())
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.size = sum(self.sizes)
        self.shape = self.shapes[0] if len(shapes) == 1 else (self.size,)

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Each tensor, as a view of the bundle's numbers."""
        flat, parts = values.reshape(-1), zip(self.names, self.shapes, self.sizes, accumulate(self.sizes), strict=True)
        return {name: flat[stop - size : stop].reshape(shape) for name, shape, size, stop in parts}


def joined(arrays: Sequence[Any]) -> np.ndarray:
    """Their numbers end to end. One alone is not copied."""
    return np.concatenate(arrays, axis=None) if len(arrays) > 1 else np.asarray(arrays[0]).reshape(-1)


def bundled(
    names: Iterable[str], shapes: Mapping[str, Shape], kind: Callable[[str], Hashable], most: int
) -> Iterator[Bundle]:
    """Neighbours of one kind, up to `most` numbers together. A tensor of one number, or of none, stays alone.

    That is because NumPy adds up a lone column in another order than a wider block, which would change the bits.
    """
    for _, neighbours in groupby(names, kind):
        members: dict[str, Shape] = {}
        room = 0
        for name in neighbours:
            size = math.prod(shapes[name])
            if members and not 1 < size <= room:
                yield Bundle(members)
                members = {}
            room = (room if members else most) - size if size > 1 else 0
            members[name] = shapes[name]
        yield Bundle(members)
