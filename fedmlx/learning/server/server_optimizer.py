"""The server's optimizer. It works a bundle at a time, so that no copy of the whole model is needed twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np

from fedmlx.config.tables import Stepping
from fedmlx.learning import optimizers
from fedmlx.learning.server.bundles import Bundle, joined
from fedmlx.learning.server.threads import in_halves
from fedmlx.learning.tensors import Tensors

_SHAPED = ("adafactor", "muon")  # the others treat each number by itself
_STRETCH = 2**15  # numbers that stay in the processor's cache

# From a change, the weights and their state, which it changes, to the new weights.
_Step: TypeAlias = Callable[[np.ndarray, mx.array, Tensors], mx.array]


class Stepped(NamedTuple):
    masters: Tensors
    state: Tensors  # under its names in a checkpoint
    finite: bool  # whether all of the masters are
    metrics: dict[str, float | None]


def apply(
    settings: Stepping, rate: float, changes: dict[Bundle, np.ndarray], masters: Tensors, stored: Tensors
) -> Stepped:
    """One step, with the negated changes as the gradient. It uses up the three dicts, and the arrays in `stored`."""
    metrics: dict[str, float | None] = {}
    if settings.clip_norm or settings.optimizer in _SHAPED:
        apart = {name: part for bundle in list(changes) for name, part in bundle.split(changes.pop(bundle)).items()}
        if settings.clip_norm:
            clipped, norm = optim.clip_grad_norm({n: mx.array(apart.pop(n)) for n in masters}, settings.clip_norm)
            metrics["server_grad_norm"] = float(norm)
            mx.eval(clipped)
            apart = {name: np.asarray(clipped.pop(name)) for name in masters}
        changes = {Bundle({name: apart[name].shape}): apart.pop(name) for name in masters}

    optimizer, prefix = optimizers.build(settings, rate), f"optimizer/{settings.optimizer}/"
    optimizer.state["step"] = stored.get(prefix + "step", optimizer.step) + 1
    step = _adam(optimizer) if settings.optimizer == "adam" else _by_mlx(optimizer)
    stepped, state, finite = Tensors(), {prefix + key: value for key, value in optimizer.state.items()}, True
    for bundle in list(changes):
        weights, own = _gathered([masters.pop(name) for name in bundle.names]), Tensors()
        optimizer.init_single(weights, own)
        keys = {slot: [f"{prefix}tensors.{name}.{slot}" for name in bundle.names] for slot in own}
        for slot, initial in own.items():
            arrays = map(stored.pop, keys[slot]) if keys[slot][0] in stored else _parted(bundle, initial)
            state.update(zip(keys[slot], arrays, strict=True))
        with _bundled_state(state, keys, bundle) as own:
            weights = step(changes.pop(bundle).reshape(bundle.shape), weights, own)
            mx.eval(weights, own)
        finite = finite and bool(np.isfinite(np.asarray(weights)).all())
        stepped.update(zip(bundle.names, _parted(bundle, weights), strict=True))
    return Stepped(stepped, state, finite, metrics)


@contextmanager
def _bundled_state(state: Tensors, keys: Mapping[str, Sequence[str]], bundle: Bundle) -> Iterator[Tensors]:
    """An array for each of the optimizer's slots, whose changes go back into `state`."""
    if len(bundle.names) == 1:
        yield (own := {slot: state[key] for slot, (key,) in keys.items()})
        state |= {key: own[slot] for slot, (key,) in keys.items()}
    else:  # in place, which is twice as fast as making thousands of arrays anew
        views = {slot: [np.asarray(state[key]) for key in keys[slot]] for slot in keys}
        yield (own := {slot: _gathered(views[slot]) for slot in keys})
        for slot, value in own.items():
            for view, part in zip(views[slot], bundle.split(np.asarray(value)).values(), strict=True):
                view[...] = part


def _gathered(arrays: Sequence[Any]) -> mx.array:
    return mx.from_dlpack(joined(arrays), copy=True) if len(arrays) > 1 else arrays[0]


def _parted(bundle: Bundle, values: mx.array) -> list[mx.array]:
    """Copies, which MLX makes several times faster than it does slices."""
    if len(bundle.names) == 1:
        return [values]
    return [mx.from_dlpack(part, copy=True) for part in bundle.split(np.asarray(values)).values()]


def _by_mlx(optimizer: Any) -> _Step:
    return lambda change, weights, state: optimizer.apply_single(-mx.array(change), weights, state)


def _adam(adam: Any) -> _Step:
    """The default. It has the operations of MLX's Adam, and so its bits, but NumPy is several times faster at them."""
    (b1, b2), c1, c2 = adam.betas, float(adam.learning_rate), 1.0
    if adam.bias_correction:
        c1, c2 = float(adam.learning_rate / (1 - b1**adam.step)), float(mx.rsqrt(1 - b2**adam.step))

    def step(change: np.ndarray, weights: mx.array, state: Tensors) -> mx.array:
        stepped = mx.from_dlpack(np.asarray(weights, order="C"), copy=True)
        mx.eval(state)
        flat = [np.asarray(array).reshape(-1) for array in (change, stepped, state["m"], state["v"])]  # views

        @np.errstate(all="ignore")
        def work(starts: Sequence[int]) -> None:
            for start in starts:
                delta, w, m, v = (array[start : start + _STRETCH] for array in flat)
                m *= b1
                m -= (1 - b1) * delta
                v *= b2
                v += (1 - b2) * np.square(delta)
                w -= c1 * m / (np.sqrt(v) * c2 + adam.eps)

        in_halves(work, range(0, change.size, _STRETCH), at_once=change.size > 32 * _STRETCH)
        return stepped

    return step
