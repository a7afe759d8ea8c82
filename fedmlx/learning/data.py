"""A client's data: loading, counting, batching and holding out, in the task's way or the default one."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from fedmlx.errors import FedmlxError
from fedmlx.learning import readers
from fedmlx.learning.tensors import as_array
from fedmlx.task import Task

Batch = tuple[Any, ...]
_GATHERED = 2**22  # bytes


def load(task: Task, source: Any) -> Any:
    """The data at a path, or `source` itself if it is loaded already."""
    data, what = source, "the data"
    if isinstance(source, str | os.PathLike):
        path, what = Path(source), f"the data in {source}"
        data = task.load(path) if task.load else readers.read(path, task.schema)
    arrays = columns(data)
    if arrays and len(lengths := {len(array) for array in arrays}) > 1 and task.batches is None:
        raise FedmlxError(f"the arrays of {what} have {' and '.join(map(str, sorted(lengths)))} rows; they must agree")
    if arrays and task.load is None and (task.batches is None or data is not source):
        # Arrays in memory become what the same arrays in a file would, so that a test runs the task as a fleet does.
        data = _like(data, [as_array(array) if _numeric(array) else array for array in arrays])
    if not arrays and task.batches is None and task.train is None:
        raise FedmlxError(
            f"{what} is a {type(data).__name__}; make it a tuple or dict of arrays, or give the task a batches function"
        )
    return data


def columns(data: Any) -> list[Any]:
    """The arrays of data that is made of rows; none for any other."""
    parts = list(data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple) else [data])
    return parts if all(isinstance(part, mx.array | np.ndarray) and part.ndim for part in parts) else []


def size(data: Any) -> int:
    return len(arrays[0] if (arrays := columns(data)) else data)


def weight(task: Task, data: Any) -> int | float:
    value = task.weight(data) if task.weight else size(data)
    number: int | float = value.item() if isinstance(value, mx.array | np.ndarray | np.generic) else value
    if not isinstance(number, int | float):
        raise FedmlxError(f"the task's weight gives a {type(number).__name__}; it must give the number of examples")
    return number


def take(data: Any, rows: np.ndarray) -> Any:
    """These rows of `data`, in the same kind of container."""
    if not (arrays := columns(data)):
        return [data[row] for row in rows.tolist()]
    return _like(data, list(_taken(arrays, rows)))


def _taken(arrays: list[Any], rows: np.ndarray) -> Batch:
    indices = mx.array(rows.astype(np.uint32))
    return tuple(mx.take(array, indices, 0) if isinstance(array, mx.array) else array[rows] for array in arrays)


def relabelled(data: Any, labels: Any) -> Any:
    return _like(data, [*columns(data)[:-1], labels])


def _numeric(array: Any) -> bool:
    return isinstance(array, mx.array) or array.dtype.kind in "biuf"


def _like(data: Any, parts: list[Any]) -> Any:
    if isinstance(data, Mapping):
        return dict(zip(data, parts, strict=True))
    return tuple(parts) if isinstance(data, tuple) else parts[0]


def batches(task: Task, data: Any, batch_size: int, rng: np.random.Generator) -> Iterator[Batch]:
    if task.batches:
        if not hasattr(given := task.batches(data, batch_size, rng), "__iter__") and not hasattr(given, "__getitem__"):
            raise FedmlxError(f"the task's batches gives a {type(given).__name__}; it must yield tuples of arrays")
        for batch in given:
            parts = batch if isinstance(batch, tuple | list) else (batch,)
            yield tuple(as_array(part) if isinstance(part, np.ndarray | mx.array) else part for part in parts)
        return
    arrays, order = columns(data), rng.permutation(size(data))
    # Several batches are gathered at once, since on small ones each operation costs more than its work.
    batch_bytes = batch_size * sum(array.nbytes for array in arrays) // max(len(order), 1)
    stride = batch_size * max(1, min(64, _GATHERED // max(batch_bytes, 1)))
    for start in range(0, len(order), stride):
        gathered = [as_array(array) for array in _taken(arrays, order[start : start + stride])]
        cuts = list(range(batch_size, len(gathered[0]), batch_size))
        yield from zip(*(mx.split(array, cuts) if cuts else [array] for array in gathered), strict=True)


def holdout(task: Task, data: Any, fraction: float, rng: np.random.Generator) -> tuple[Any, Any]:
    """The part to train on, which is never emptied, and the part to validate on, or None."""
    if not fraction:
        return data, None
    if task.holdout:
        return task.holdout(data, fraction, rng)
    order = rng.permutation(size(data))
    count = min(max(1, round(fraction * len(order))), len(order) - 1)
    if count < 1:
        return data, None
    return take(data, np.sort(order[count:])), take(data, np.sort(order[:count]))
