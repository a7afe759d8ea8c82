"""Judging the labels and indices that a task's code uses, before MLX computes with them.

MLX checks no bounds: a label past the last output is read, and its gradient written, outside the array. Only the task's
code knows what is a label, so `label_hooks` brings each one here from the place where it is used.
"""

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from fedmlx.errors import FedmlxError
from fedmlx.learning import datasets
from fedmlx.learning.runtime import compiling

T = TypeVar("T")

_MARK = 1e18  # added in evaluation to a doubtful label's loss: a mask takes it out exactly, and no mean hides it
_MARKED = 1e9


class _Local(threading.local):
    watch: "Watch | None" = None
    batch: Sequence[Any] = ()  # the arrays that may be labels, while shapes are being checked
    uncompiled = False


local = _Local()


class _Unseen(BaseException):
    """The data looks wrong, and the task's own `mx.compile` hides its values. It passes any `except Exception`."""


@dataclass(frozen=True)
class Rule:
    wrong: Callable[[np.ndarray], np.ndarray]
    complaint: str  # with a place for the first wrong value


class Fault(NamedTuple):
    places: mx.array
    error: FedmlxError


class Watch:
    """One pass of training or evaluation over `data`, which `whose` names."""

    def __init__(self, data: Any, whose: str, training: bool) -> None:
        self._data, self._whose, self._training = data, whose, training
        self._doubt: FedmlxError | None = None
        self.deferred: list[tuple[Rule, mx.array]] | None = None  # while the built-in step is traced

    def error(self, complaint: str) -> FedmlxError:
        return FedmlxError(f"{self._whose} has {complaint}")

    @cached_property
    def negatives(self) -> np.ndarray:
        """The numbers below 0 that the data's integer arrays hold. Any other such index is the code's own doing."""
        arrays = (np.asarray(part) for part in datasets.arrays(self._data) if "int" in str(part.dtype))
        return np.unique(np.concatenate([np.arange(0), *(part[part < 0] for part in arrays)]))

    def fault(self, rule: Rule, array: mx.array) -> Fault | None:
        if self.deferred is not None:
            self.deferred.append((rule, array))
            return None
        try:
            mx.eval(array)
        except ValueError:  # inside mx.compile or mx.vmap
            alike = (part for part in datasets.arrays(self._data) if _kind(part) == _kind(array))
            if not local.uncompiled and any(rule.wrong(_values(part)).any() for part in alike):
                raise _Unseen from None
            return None
        if not (wrong := rule.wrong(values := _values(array))).any():
            return None
        shown = np.array2string(np.asarray(values[wrong][0]), threshold=12, precision=4)
        return Fault(mx.array(wrong), self.error(rule.complaint.format(shown.removesuffix("."))))

    def unless_masked(self, result: mx.array, fault: Fault, is_loss: bool) -> mx.array:
        """`result`, which raises if it counts at the fault's places. Padding that the task masks out does not."""
        if not self._training:
            if not is_loss:
                return result
            self._doubt = self._doubt or fault.error
            return result + fault.places * _MARK

        def backward(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
            if mx.any(fault.places & (mx.abs(cotangent) > 0)):
                raise fault.error
            return cotangent

        guarded: Any = mx.custom_function(lambda value: value)
        guarded.vjp(backward)
        return guarded(result)  # type: ignore[no-any-return]

    def conclude(self, metrics: Mapping[str, float]) -> None:
        """Raise if a label shows in the numbers. NaN is looked for only now, so that sound data is never scanned."""
        if self._doubt and any(abs(value) > _MARKED for value in metrics.values()):
            raise self._doubt
        if np.isfinite(metrics.get("loss", 0)):
            return
        for values in map(_values, datasets.arrays(self._data)[1:]):
            if values.dtype.kind == "f" and len(missing := values[~np.isfinite(values)]):
                raise datasets.Unusable(
                    f"{self._whose} has the label {missing[0]}, which makes the loss NaN or infinity; "
                    "leave out the rows that have no label"
                )


def _values(array: Any) -> np.ndarray:
    return np.asarray(array.astype(mx.float32) if isinstance(array, mx.array) and array.dtype == mx.bfloat16 else array)


def _kind(array: Any) -> object:
    """What an array of the data shares with labels that are taken from it. Tokens may have lost a column."""
    shape = [length for length in array.shape[1:] if length > 1]
    return shape if "float" in str(array.dtype) else len(shape) if "int" in str(array.dtype) else None


@contextmanager
def watching(watch: Watch) -> Iterator[Watch]:
    outer, local.watch = local.watch, watch
    try:
        yield watch
    except ValueError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals is not vars(nn.losses) or "shape" not in str(error):
            raise
        raise watch.error(f"labels of a shape that {frame.f_code.co_name} cannot take: {error}") from None
    finally:
        local.watch = outer


@contextmanager
def deferring() -> Iterator[list[tuple[Rule, mx.array]]]:
    """While a step is traced its labels have no values, so they are gathered to be given to `Watch.fault` later."""
    watch = local.watch or Watch(None, "", training=True)
    watch.deferred = []
    try:
        yield watch.deferred
    finally:
        watch.deferred = None


def in_sight(work: Callable[[], T]) -> T:
    """Do `work`, and do it again with nothing compiled if that is what it takes to see its labels."""
    try:
        return work()
    except _Unseen:
        local.uncompiled = True
        try:
            with compiling.disabled():
                return work()
        finally:
            local.uncompiled = False
