"""Where MLX uses labels and indices. It has no hooks, so while a task's code runs, a few of its functions are wrapped.

A wrapper only looks, unless it finds a fault, and does nothing on another thread.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from fedmlx.learning import datasets
from fedmlx.learning.local import label_checks
from fedmlx.learning.local.label_checks import Fault, Rule, Watch, local
from fedmlx.library_internals import END_OF_EVERY_LOSS, Place, wrapped

_BINARY = Rule(lambda y: (y < 0) | (y > 1), "the label {}, but binary_cross_entropy takes labels from 0 to 1")
_SIGNS = Rule(lambda y: (y == 0) | (np.abs(y) > 1), "the label {}, but hinge_loss takes the labels -1 and 1")
_RANKS = Rule(lambda y: np.abs(y) > 1, "the label {}, but margin_ranking_loss takes the labels -1 and 1")
_RULES = {"binary_cross_entropy": _BINARY, "hinge_loss": _SIGNS, "margin_ranking_loss": _RANKS}
_UNCHECKED_SHAPES = ("hinge_loss", "huber_loss", "log_cosh_loss", "kl_div_loss")
# `_reduce` sees the labels of MLX's losses. The others index by what they computed, and looking would wait for it.
_TRUSTED = ("mlx.nn.losses", "mlx.nn.layers.upsample", "mlx_lm.models.")


@lru_cache(256)
def _classes(loss: str, count: int) -> Rule:
    return Rule(
        lambda y: (y < 0) | (y >= count) | (y.dtype.kind == "f" and y != np.floor(y)),
        f"the label {{}}, but the model has {count} outputs, so {loss} takes whole numbers from 0 to {count - 1}",
    )


@lru_cache(256)
def _shares(axis: int) -> Rule:
    """MLX's formula is the cross-entropy only for shares that sum to 1. The margin allows for rounding."""
    return Rule(
        lambda y: (np.abs(y.sum(axis, np.float32) - 1) > 0.03) | (y.min(axis, initial=0) < 0),
        "the label {}, but cross_entropy takes one of the outputs' shape as probabilities, which must sum to 1",
    )


@lru_cache(256)
def _places(count: int) -> Rule:
    def wrong(index: np.ndarray) -> np.ndarray:
        assert local.watch is not None
        beyond = index >= count
        if index.min(initial=0) >= 0:
            return beyond
        return beyond | (index < -count) | np.isin(index, local.watch.negatives)

    return Rule(wrong, f"the label or index {{}}, where the task looks up one of {count} entries, 0 to {count - 1}")


def _reduce(original: Callable[..., mx.array], loss: mx.array, reduction: str = "none") -> mx.array:
    """Every loss of MLX's ends here, under whatever name it was imported, and has computed nothing yet."""
    caller = sys._getframe(2)
    name, given = caller.f_code.co_name, caller.f_locals
    outputs, targets = given.get("logits", given.get("inputs")), given.get("targets")
    if (watch := local.watch) is None or not isinstance(targets, mx.array):
        return original(loss, reduction)
    if name in _UNCHECKED_SHAPES and _crossed(outputs, targets):
        raise watch.error(_crossing(outputs, targets))
    fault = watch.fault(_RULES[name], targets) if name in _RULES else None
    if name == "cross_entropy" and targets.ndim == given["logits"].ndim:
        fault = watch.fault(_shares(-1), targets if given["axis"] == -1 else mx.moveaxis(targets, given["axis"], -1))
    elif name in ("cross_entropy", "nll_loss"):
        assert outputs is not None
        count = outputs.shape[given["axis"]]
        if mx.issubdtype(targets.dtype, mx.floating) and count > 2 / mx.finfo(targets.dtype).eps:
            raise watch.error(f"labels of type {targets.dtype}, which cannot tell {count} classes apart; use integers")
        fault = watch.fault(_classes(name, count), targets)
        if fault or not mx.issubdtype(targets.dtype, mx.integer):
            options = {key: given[key] for key in ("weights", "axis", "label_smoothing") if key in given}
            safe = (mx.where(fault.places, 0, targets) if fault else targets).astype(mx.int32)
            local.watch = None
            try:
                loss = getattr(nn.losses, name)(outputs, safe, **options)
            finally:
                local.watch = watch
    return original(watch.unless_masked(loss, fault, is_loss=True) if fault else loss, reduction)


def _fault(watch: Watch, index: mx.array, count: int) -> Fault | None:
    """Raises for an index that is out of bounds. One below 0 counts from the end, and may be masked padding."""
    if not mx.issubdtype(index.dtype, mx.integer):
        raise watch.error(f"labels or indices of type {index.dtype}; the task's lookup needs integers")
    fault = watch.fault(_places(count), index)
    values = np.asarray(index).astype(np.int64) if fault else None
    if values is not None and len(outside := values[(values >= count) | (values < -count)]):
        raise watch.error(_places(count).complaint.format(outside[0]))
    return fault


def _looked_up(watch: Watch, source: mx.array, index: mx.array, axis: int, look: Callable[..., mx.array]) -> mx.array:
    """`look(source, index)`, checked."""
    result = look(source, index)
    if not (fault := _fault(watch, index, source.shape[axis])):
        return result
    # The same lookup, in an array whose entries are False and True, tells where in the result the fault lies.
    flags = mx.broadcast_to(mx.array([False, True]), (*mx.moveaxis(source, axis, -1).shape[:-1], 2))
    places = look(mx.moveaxis(flags, -1, axis), fault.places.astype(mx.int32))
    return watch.unless_masked(result, Fault(places, fault.error), is_loss=result.size == index.size)


def _watch() -> Watch | None:
    """For a wrapper to call, unless the wrapped function's caller is trusted."""
    return None if sys._getframe(3).f_globals.get("__name__", "").startswith(_TRUSTED) else local.watch


def _take(
    default_axis: int | None, original: Callable[..., mx.array], source: Any, indices: Any, *rest: Any, **options: Any
) -> mx.array:
    if not (isinstance(indices, mx.array) and isinstance(source, mx.array) and (watch := _watch())):
        return original(source, indices, *rest, **options)
    if (axis := rest[0] if rest else options.get("axis", default_axis)) is None:
        source = source.reshape(-1)
    original(source, indices, *rest, **options)  # which refuses a wrong axis
    return _looked_up(watch, source, indices, axis or 0, lambda *arrays: original(*arrays, *rest, **options))


def _put(
    original: Callable[..., mx.array], target: mx.array, indices: mx.array, *rest: Any, **options: Any
) -> mx.array:
    result = original(target, indices, *rest, **options)
    if watch := _watch():
        axis = rest[1] if len(rest) > 1 else options.get("axis")
        _fault(watch, indices, target.size if axis is None else target.shape[axis])
    return result


def _index_arrays(source: mx.array, parts: tuple[Any, ...]) -> list[tuple[int, int]]:
    """The place in a subscript of each array of integers, and the axis that it indexes."""
    found, axis = [], 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            axis = source.ndim - sum(later is not None for later in parts[place + 1 :])
        elif part is not None:
            if isinstance(part, mx.array) and part.dtype != mx.bool_ and 0 <= axis < source.ndim:
                found.append((place, axis))
            axis += 1
    return found


def _subscript(original: Callable[..., mx.array], source: mx.array, key: Any, *value: Any) -> mx.array:
    """`source[key]`, or `source[key] = value`."""
    parts = key if isinstance(key, tuple) else (key,)
    if mx.array not in map(type, parts) or not (found := _index_arrays(source, parts)) or not (watch := _watch()):
        return original(source, key, *value)
    for place, axis in found if value else found[:-1]:
        _fault(watch, parts[place], source.shape[axis])
    if value:
        return original(source, key, *value)
    place, axis = found[-1]

    def look(array: mx.array, index: mx.array) -> mx.array:
        return original(array, (*parts[:place], index, *parts[place + 1 :]) if parts is key else index)

    return _looked_up(watch, source, parts[place], axis, look)


def _crossed(one: Any, other: Any) -> bool:
    """Whether they are like [n, 1] and [n], of which MLX pairs every row with every other."""
    if not (isinstance(one, mx.array) and isinstance(other, mx.array)):
        return False
    short, long = sorted((one.shape, other.shape), key=len)
    return long == (*short, 1) and bool(short) and short[0] > 1


def _crossing(outputs: Any, targets: mx.array) -> str:
    return (
        f"labels of shape {list(targets.shape)}, which the task sets against outputs of shape {list(outputs.shape)}, "
        "so that each row meets every row's label; reshape one to match the other"
    )


def _compare(product: bool, original: Callable[..., Any], one: mx.array, other: Any) -> Any:
    if (watch := local.watch) and _crossed(one, other):
        for label, outputs in ((one, other), (other, one)):
            # Labels against themselves make pairs on purpose, and a column times a vector is a common outer product.
            meant = not any(label is part for part in local.batch) or (product and label.ndim > outputs.ndim)
            if not meant:
                same = mx.array_equal(label.reshape(-1), outputs.reshape(-1), equal_nan=True)
                if fault := watch.fault(Rule(np.logical_not, _crossing(outputs, label)), same):
                    raise fault.error
    return original(one, other)


_WRAPPERS: dict[Place, Callable[..., Any]] = {
    (nn.losses, END_OF_EVERY_LOSS): _reduce,
    (mx, "take"): partial(_take, None),
    (mx, "take_along_axis"): partial(_take, -1),
    (mx, "put_along_axis"): _put,
    (mx.array, "__getitem__"): _subscript,
    (mx.array, "__setitem__"): _subscript,
}


@contextmanager
def checking(data: Any, whose: str, training: bool) -> Iterator[Watch]:
    with wrapped(_WRAPPERS), label_checks.watching(Watch(data, whose, training)) as watch:
        yield watch


@contextmanager
def checking_shapes(batch: datasets.Batch) -> Iterator[None]:
    """For arithmetic that the task does on this batch's labels. It slows every operation, and one batch is enough."""
    names, local.batch = ("__sub__", "__eq__", "__ne__", "__mul__"), datasets.arrays(batch)[1:]
    try:
        with wrapped({(mx.array, name): partial(_compare, name == "__mul__") for name in names}):
            yield
    finally:
        local.batch = ()
